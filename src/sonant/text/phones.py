"""The phone tokenizer, for transcripts that have a lexicon or are written in phones."""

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
    """Map TIMIT's 61 phones to the standard 39, deleting `q` and merging repeats."""
    folded = (_TIMIT_FOLD.get(phone, phone) for phone in phones if phone != "q")
    return [phone for phone, _ in itertools.groupby(folded)]


def _letters_of(text: str) -> set[str]:
    return set(filter(str.isalnum, set(unicodedata.normalize("NFD", text))))


class PhoneTokenizer(Tokenizer):
    """Splits text into phones, using a lexicon and G2P for out-of-vocabulary (OOV) words.

    With a lexicon, a search can turn the phones back into words. Otherwise the model writes phones
    with spaces between them, and its word error rate is a phone error rate.
    """

    is_phonetic = True

    def __init__(
        self,
        tokens: Sequence[str],
        settings: "PhoneSettings",
        lexicon: Lexicon,
        guessed: dict[str, str],
    ) -> None:
        super().__init__(tokens)
        self._settings, self.lexicon, self.guessed = settings, lexicon, guessed
        # `guessed` is part of the vocabulary, and is stored in the model. A word that is only
        # scored, aligned or boosted must not join it, so its pronunciation is only cached here.
        self._g2p_cache: dict[str, str] = {}
        self.outputs_words = bool(lexicon) and settings.writes == "words"
        self._is_timit = f" {_TIMIT_SILENCE}" in tokens and not self.outputs_words
        if not self.outputs_words:
            self.scored_as = TIMIT_SCORING if self._is_timit else "phones"
        self.can_sample = settings.sample > 0

    def predict_oov(self, words: Iterable[str]) -> dict[str, str]:
        """Predict by G2P a pronunciation for each of the words that the vocabulary lacks."""
        new = [word for word in words if word not in self.lexicon and word not in self.guessed]
        uncached = [word for word in dict.fromkeys(new) if word not in self._g2p_cache]
        if uncached:
            guesses = predict_pronunciations(self.lexicon, uncached)
            self._g2p_cache |= zip(uncached, guesses, strict=True)
        return {word: self._g2p_cache[word] for word in new}

    def add_words(self, words: Iterable[str]) -> None:
        """Add words to the vocabulary, predicting any pronunciation that the lexicon lacks."""
        self.guessed |= self.predict_oov(words)

    def without_words(self, words: Collection[str]) -> "PhoneTokenizer":
        """Return a tokenizer with the same phones, whose vocabulary lacks these words."""
        lexicon = {word: prons for word, prons in self.lexicon.items() if word not in words}
        guessed = {word: prons for word, prons in self.guessed.items() if word not in words}
        return PhoneTokenizer(self.tokens, self._settings, lexicon, guessed)

    def pronunciations(self, word: str) -> list[str]:
        """Return a word's pronunciations in the lexicon, or else the one that G2P predicts."""
        return self.lexicon.get(word) or [self.guessed.get(word) or self.predict_oov([word])[word]]

    def update_lexicon(self, lexicon: Lexicon) -> None:
        """Add or replace pronunciations, ignoring any that use phones that the model lacks."""
        phones = {token.strip() for token in self.tokens}
        usable = {
            word: [pron for pron in prons if phones >= set(pron.split())]
            for word, prons in sorted(lexicon.items())
        }
        self.lexicon = self.lexicon | {word: prons for word, prons in usable.items() if prons}

    def prefetch(self, texts: Iterable[str]) -> None:
        if self.lexicon:
            self.predict_oov(word for text in texts for word in self.split_words(text))

    def split_words(self, text: str) -> list[str]:
        """Split into words. In a script without spaces, an OOV word is split into characters."""
        pieces = ([word] if word in self.lexicon else split_words(word) for word in text.split())
        return list(itertools.chain.from_iterable(pieces))

    def read_lexicon(self, path: Path, policy: TextPolicy, encoding: str | None = None) -> Lexicon:
        keep_stress, separator = self._settings.keep_stress, self._settings.separator
        return read_lexicon(
            path, policy, keep_stress, bare_words=True, separator=separator, encoding=encoding
        )

    def token_level(self) -> Tokenizer:
        settings = self._settings.model_copy(update={"writes": "phones"})
        tokenizer = PhoneTokenizer(self.tokens, settings, self.lexicon, self.guessed)
        tokenizer._g2p_cache = self._g2p_cache
        return tokenizer

    def normalize(self, text: str, policy: TextPolicy) -> str:
        return self._settings.normalize(text, policy)

    def tokenize(self, text: str, rng: np.random.Generator | None = None) -> list[str]:
        """Split text into phones. With `rng`, pronunciations are sometimes sampled."""
        phones = []
        words = self.split_words(text) if self.lexicon else text.split()
        for word in words:
            prons = self.pronunciations(word) if self.lexicon else [word]
            is_drawn = rng is not None and rng.random() < self._settings.sample
            phones += prons[rng.integers(len(prons)) if rng and is_drawn else 0].split()
        return [f" {phone}" for phone in (fold_timit(phones) if self._settings.fold else phones)]

    def sample_encoding(self, text: str, rng: np.random.Generator) -> list[int]:
        return [self._token_ids[token] for token in self.tokenize(text, rng)]

    def word_encodings(self, word: str) -> list[list[int]]:
        """An OOV word with digits or foreign letters has none, since G2P would give nonsense."""
        if self.lexicon and word not in self.lexicon and not self._letters >= _letters_of(word):
            return []
        if word not in self.lexicon or self._settings.fold:
            return super().word_encodings(word)
        ids = self._token_ids
        return [[ids[f" {phone}"] for phone in pron.split()] for pron in self.lexicon[word]]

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
        guessed = dict(sorted(self.guessed.items()))  # Unsorted, they would reveal the sentences.
        return {**super().state(), "lexicon": self.lexicon, "guessed": guessed}


class PhoneSettings(TokenizerSettings):
    """Tokens are phones, from a pronunciation lexicon or from transcripts written in phones."""

    kind: str = "phone"
    can_grow = True

    lexicon: str | None = None
    """The pronunciation lexicon's file. Words that it lacks are pronounced by a G2P model trained
    on it. Without a lexicon, the head's transcript must already be in phones."""
    encoding: str | None = None
    """The text encoding of the lexicon, if it is not in Unicode."""
    writes: Literal["words", "phones"] = "words"
    """Whether a head with a lexicon outputs words or phones."""
    sample: float = Field(default=0.0, ge=0, le=1)
    """The probability that training samples one of a word's pronunciations, instead of taking the
    first."""
    keep_stress: bool = False
    """Whether to keep ARPAbet's stress digits, so that `AH0` and `AH1` are different phones."""
    separator: str = "|"
    """A token in the lexicon that only marks word boundaries, and is not a phone."""
    fold: bool = False
    """Whether to train on TIMIT's 39 phone classes instead of its 61 phones. Scoring uses the 39
    either way."""

    @property
    def uses_text_policy(self) -> bool:
        return bool(self.lexicon)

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
        prons = itertools.chain(*lexicon.values()) if lexicon else texts
        phones = {phone for pron in prons for phone in pron.split()}
        phones = set(fold_timit(phones)) if self.fold else phones
        # With no LM to choose among homophones the first wins, so the commonest words go first.
        counts = Counter(word for text in texts for word in text.split())
        lexicon = dict(sorted(lexicon.items(), key=lambda entry: (-counts[entry[0]], entry[0])))
        tokenizer = PhoneTokenizer([f" {phone}" for phone in sorted(phones)], self, lexicon, {})
        if lexicon:
            words = [word for text in texts for word in tokenizer.split_words(text)]
            if lexicon.keys().isdisjoint(words):
                raise SonantError(
                    f"{self.lexicon} has no word of the transcripts. Check that it is for their "
                    "language and alphabet, or make one: sonant data lexicon DATA --language CODE"
                )
            tokenizer.add_words(words)
        return tokenizer

    def restore(self, state: dict[str, Any], policy: TextPolicy) -> Tokenizer:
        guessed = dict(state.get("guessed", {}))
        return PhoneTokenizer(state["symbols"], self, state["lexicon"], guessed)

    @model_validator(mode="after")
    def _check_lexicon(self) -> Self:
        if not self.lexicon and (self.sample or self.keep_stress):
            raise ValueError("sample and keep_stress apply only to a lexicon. Set lexicon too.")
        if self.lexicon and self.fold and self.writes == "words":
            raise ValueError("folded phones cannot be turned into words. Add writes: phones.")
        return self
