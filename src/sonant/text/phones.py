"""Phones as units: from a lexicon, or from transcripts that are written in phones."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from sonant.text.characters import split_words
from sonant.text.g2p import predict_pronunciations
from sonant.text.lexicon import Lexicon, read_lexicon
from sonant.text.normalizer import TextPolicy
from sonant.text.tokenizer import Tokenizer, TokenizerSettings
from sonant.utils.errors import SonantError

_TIMIT_SILENCE = "h#"
# Lee and Hon's 39 classes (1989), and the phones that each absorbs.
_TIMIT_CLASSES = {
    "aa": "ao",
    "ah": "ax ax-h",
    "er": "axr",
    "hh": "hv",
    "ih": "ix",
    "l": "el",
    "m": "em",
    "n": "en nx",
    "ng": "eng",
    "sh": "zh",
    "uw": "ux",
    _TIMIT_SILENCE: "bcl dcl gcl kcl pcl tcl pau epi",
}
_TIMIT_FOLD = {old: new for new, absorbed in _TIMIT_CLASSES.items() for old in absorbed.split()}
TIMIT_SCORING = "TIMIT's phones folded from 61 to 39, with q deleted and repeats merged"


def fold_timit(phones: Iterable[str]) -> list[str]:
    folded = (_TIMIT_FOLD.get(phone, phone) for phone in phones if phone != "q")
    return [phone for phone, _ in itertools.groupby(folded)]


def _letters_of(text: str) -> set[str]:
    return set(filter(str.isalnum, set(unicodedata.normalize("NFD", text))))


class PhoneTokenizer(Tokenizer):
    """A search can turn them into the lexicon's words. Otherwise the model writes phones with
    spaces between them, and its word errors are phone errors."""

    is_phonetic = True

    def __init__(
        self,
        symbols: Sequence[str],
        settings: "PhoneSettings",
        lexicon: Lexicon,
        guessed: dict[str, str],
    ) -> None:
        super().__init__(symbols)
        self._settings, self.lexicon, self.guessed = settings, lexicon, guessed
        # `guessed` is part of the vocabulary, and is stored. A word that is only scored, aligned
        # or boosted must not join it, so its guess is merely remembered here.
        self._g2p_cache: dict[str, str] = {}
        self.outputs_words = bool(lexicon) and settings.writes == "words"
        self._is_timit = f" {_TIMIT_SILENCE}" in symbols and not self.outputs_words
        if not self.outputs_words:
            self.scored_as = TIMIT_SCORING if self._is_timit else "phones"
        self.can_sample = settings.sample > 0

    def predict_oov(self, words: Iterable[str]) -> dict[str, str]:
        """Guess a pronunciation for each of `words` that the vocabulary lacks."""
        new = [word for word in words if word not in self.lexicon and word not in self.guessed]
        if wanted := [word for word in dict.fromkeys(new) if word not in self._g2p_cache]:
            guesses = predict_pronunciations(self.lexicon, wanted)
            self._g2p_cache |= zip(wanted, guesses, strict=True)
        return {word: self._g2p_cache[word] for word in new}

    def add_words(self, words: Iterable[str]) -> None:
        """Make these words part of the vocabulary, guessing any pronunciation that is missing."""
        self.guessed |= self.predict_oov(words)

    def without_words(self, words: Collection[str]) -> "PhoneTokenizer":
        """The same phones, with these words taken out of the vocabulary."""
        lexicon = {word: own for word, own in self.lexicon.items() if word not in words}
        guessed = {word: own for word, own in self.guessed.items() if word not in words}
        return PhoneTokenizer(self.tokens, self._settings, lexicon, guessed)

    def pronunciations(self, word: str) -> list[str]:
        return self.lexicon.get(word) or [self.guessed.get(word) or self.predict_oov([word])[word]]

    def update_lexicon(self, lexicon: Lexicon) -> None:
        """Take these pronunciations from now on, where they are in its own phones."""
        phones = {symbol.strip() for symbol in self.tokens}
        usable = {
            word: [one for one in own if phones >= set(one.split())]
            for word, own in sorted(lexicon.items())
        }
        self.lexicon = self.lexicon | {word: own for word, own in usable.items() if own}

    def prefetch(self, texts: Iterable[str]) -> None:
        if self.lexicon:
            self.predict_oov(word for text in texts for word in self.split_words(text))

    def split_words(self, text: str) -> list[str]:
        """In a script without spaces, what the lexicon lacks is read a character at a time."""
        words = text.split()
        return [
            one for word in words for one in ([word] if word in self.lexicon else split_words(word))
        ]

    def read_lexicon(self, path: Path, policy: TextPolicy, encoding: str | None = None) -> Lexicon:
        return read_lexicon(
            path,
            policy,
            self._settings.keep_stress,
            bare_words=True,
            separator=self._settings.separator,
            encoding=encoding,
        )

    def token_level(self) -> Tokenizer:
        settings = self._settings.model_copy(update={"writes": "phones"})
        literal = PhoneTokenizer(self.tokens, settings, self.lexicon, self.guessed)
        literal._g2p_cache = self._g2p_cache
        return literal

    def normalize(self, text: str, policy: TextPolicy) -> str:
        return self._settings.normalize(text, policy)

    def tokenize(self, text: str, rng: np.random.Generator | None = None) -> list[str]:
        phones = []
        for word in self.split_words(text) if self.lexicon else text.split():
            spellings = self.pronunciations(word) if self.lexicon else [word]
            is_drawn = rng is not None and rng.random() < self._settings.sample
            phones += spellings[rng.integers(len(spellings)) if rng and is_drawn else 0].split()
        return [f" {phone}" for phone in (fold_timit(phones) if self._settings.fold else phones)]

    def sample_encoding(self, text: str, rng: np.random.Generator) -> list[int]:
        return [self._token_ids[symbol] for symbol in self.tokenize(text, rng)]

    def word_encodings(self, word: str) -> list[list[int]]:
        """A guess at digits, or at another alphabet, would be nonsense."""
        if self.lexicon and word not in self.lexicon and not self._letters >= _letters_of(word):
            return []
        if word not in self.lexicon or self._settings.fold:
            return super().word_encodings(word)
        return [
            [self._token_ids[f" {phone}"] for phone in one.split()] for one in self.lexicon[word]
        ]

    @cached_property
    def _letters(self) -> set[str]:
        return {letter for letter in _letters_of("".join(self.lexicon)) if not letter.isdigit()}

    def oov_tokens(self, text: str) -> set[str]:
        return set() if self.lexicon else super().oov_tokens(text)

    def expected_output(self, text: str) -> str:
        return text if self.outputs_words else "".join(self.tokenize(text)).strip()

    def for_scoring(self, text: str) -> str:
        return " ".join(fold_timit(text.split())) if self._is_timit else text

    def state(self) -> dict[str, Any]:
        guessed = dict(sorted(self.guessed.items()))  # Their order would spell out the sentences.
        return {**super().state(), "lexicon": self.lexicon, "guessed": guessed}


class PhoneSettings(TokenizerSettings):
    """Phones, from a lexicon or from transcripts in them."""

    kind: str = "phone"
    lexicon: str | None = None
    """A file. Without one, the head's transcript is already in phones."""
    encoding: str | None = None
    """Of that file, if it is not in Unicode."""
    writes: Literal["words", "phones"] = "words"
    """What a head with a lexicon transcribes into."""
    sample: float = Field(default=0.0, ge=0, le=1)
    """How often a word's pronunciation is drawn from all of its own, instead of the first."""
    keep_stress: bool = False
    """Keep ARPAbet's digits."""
    separator: str = "|"
    """A token of the lexicon that only parts words, and is no phone."""
    fold: bool = False
    """Train on TIMIT's 39 classes. Scoring is folded either way."""

    def normalize(self, text: str, policy: TextPolicy) -> str:
        return policy.apply(text) if self.lexicon else " ".join(text.split())

    def learn(self, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        lexicon: Lexicon = {}
        if self.lexicon:
            lexicon = read_lexicon(
                Path(self.lexicon),
                policy,
                self.keep_stress,
                separator=self.separator,
                encoding=self.encoding,
            )
        spellings = itertools.chain(*lexicon.values()) if lexicon else texts
        phones = {phone for spelling in spellings for phone in spelling.split()}
        phones = set(fold_timit(phones)) if self.fold else phones
        # With no LM to choose among homophones the first wins, so the commonest go first.
        counts = Counter(word for text in texts for word in text.split())
        lexicon = dict(sorted(lexicon.items(), key=lambda entry: (-counts[entry[0]], entry[0])))
        units = PhoneTokenizer([f" {phone}" for phone in sorted(phones)], self, lexicon, {})
        if lexicon and not any(
            word in lexicon for text in texts for word in units.split_words(text)
        ):
            raise SonantError(
                f"{self.lexicon} has no word of the transcripts. Check that it is for their "
                "language and alphabet, or make one: sonant data lexicon DATA --language CODE"
            )
        if lexicon:
            units.add_words(word for text in texts for word in units.split_words(text))
        return units

    def restore(self, state: dict[str, Any], policy: TextPolicy) -> Tokenizer:
        return PhoneTokenizer(
            state["symbols"], self, state["lexicon"], dict(state.get("guessed", {}))
        )

    @model_validator(mode="after")
    def _check_lexicon(self) -> Self:
        if not self.lexicon and (self.sample or self.keep_stress):
            raise ValueError("sample and keep_stress are about a lexicon. Name one too.")
        if self.lexicon and self.fold and self.writes == "words":
            raise ValueError("folded phones cannot be turned into words. Add writes: phones.")
        return self
