"""What a head writes in: characters, words or subwords.

Units that a file lists, as wav2letter's are: letters or word pieces, spelt by a lexicon.

A transcript's words as they are written, each with the ways in which a model would say it.
"""

import base64
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import sentencepiece
from pydantic import Field, PositiveInt

from sonant.text.characters import UNSPACED_SCRIPTS, split_words
from sonant.text.lexicon import Lexicon, read_lexicon
from sonant.text.normalizer import TextPolicy, TextSpan, mask_spans, strip_tags
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.settings import Component
from sonant.utils.text_files import UTF8_ONLY, read_lines


class Tokenizer:
    """An inventory of symbols. Joined, they give text: one that starts a word has a space."""

    scored_as = ""
    """What the "words" of its output are, if they are not words."""
    is_phonetic = False
    can_sample = False
    """Whether `vary` can give other ids than `encode`."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self.tokens = list(symbols)
        self._token_ids = {symbol: index for index, symbol in enumerate(symbols)}

    def __len__(self) -> int:
        return len(self.tokens)

    def normalize(self, text: str, policy: TextPolicy) -> str:
        return policy.apply(text)

    def tokenize(self, text: str) -> list[str]:
        """Normalised text as symbols, whether or not they are in the inventory."""
        raise NotImplementedError

    def encode(self, text: str) -> list[int]:
        """The ids of the symbols of `text`, less any that `unknown` lists."""
        return [
            self._token_ids[symbol] for symbol in self.tokenize(text) if symbol in self._token_ids
        ]

    def word_encodings(self, word: str) -> list[list[int]]:
        """Every way to say it, the usual one first."""
        return [self.encode(word)]

    def oov_tokens(self, text: str) -> set[str]:
        return {
            symbol.strip() or symbol
            for symbol in self.tokenize(text)
            if symbol not in self._token_ids
        }

    def sample_encoding(self, text: str, rng: np.random.Generator) -> list[int]:
        """One of the ways to encode `text`, at random."""
        return self.encode(text)

    def split_words(self, text: str) -> list[str]:
        return split_words(text)

    def prefetch(self, texts: Iterable[str]) -> None:
        """Get ready for these texts, where that is quicker for all at once than one by one."""

    def read_lexicon(self, path: Path, policy: TextPolicy, encoding: str | None = None) -> Lexicon:
        """A lexicon, or a plain list of words, to decode with."""
        return read_lexicon(path, policy, bare_words=True, encoding=encoding)

    def token_level(self) -> "Tokenizer":
        """These units, writing the very symbols that they hear."""
        return self

    def expected_output(self, text: str) -> str:
        """Normalised text as a perfect model would write it."""
        return text

    def for_scoring(self, text: str) -> str:
        return text

    def decode_words(self, ids: Sequence[int]) -> list[tuple[str, range]]:
        """Each word that `ids` spell, with the positions of its symbols."""
        words: list[tuple[str, range]] = []
        inside = False
        for position, index in enumerate(ids):
            symbol = self.tokens[index]
            letters = symbol.strip()
            if inside and symbol == letters:
                word, positions = words.pop()
                words.append((word + letters, range(positions.start, position + 1)))
            elif letters:
                words.append((letters, range(position, position + 1)))
            inside = bool(letters)
        return words

    def state(self) -> dict[str, Any]:
        """JSON from which `UnitsSettings.restore` rebuilds these units."""
        return {"symbols": self.tokens}


@dataclass(frozen=True)
class TextProcessor:
    """How one head's text is got from an utterance, and made ready for scoring."""

    policy: TextPolicy
    tokenizer: Tokenizer
    transcript: str = "text"

    def normalize(self, text: str) -> str:
        return self.tokenizer.normalize(text, self.policy)

    def for_scoring(self, output: str) -> str:
        """A head's output, less what does not count: tags, and distinctions that are folded."""
        return self.tokenizer.for_scoring(strip_tags(output))

    def token_level(self) -> "TextProcessor":
        return replace(self, tokenizer=self.tokenizer.token_level())

    def lm_sentences(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Text as the words that a language model for this head would count."""
        texts: Iterable[str] = map(self.normalize, lines)
        if self.tokenizer.scored_as:
            self.tokenizer.prefetch(texts := list(texts))
        return map(self.tokenizer.split_words, map(self.tokenizer.expected_output, texts))

    def reference(self, text: str | None) -> str | None:
        return (
            None
            if text is None
            else self.for_scoring(self.tokenizer.expected_output(self.normalize(text)))
        )


class TokenizerSettings(Component):
    """What a head writes in."""

    def normalize(self, text: str, policy: TextPolicy) -> str:
        return policy.apply(text)

    def learn(self, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        raise NotImplementedError

    def extend(
        self, units: Tokenizer, texts: Sequence[str], policy: TextPolicy
    ) -> Tokenizer | None:
        """The same symbols, followed by those that the texts also need, if that can be."""
        return None

    def restore(self, state: dict[str, Any], policy: TextPolicy) -> Tokenizer:
        raise NotImplementedError


class CharTokenizer(Tokenizer):
    """A tag, or a letter that the alphabet declares, is one symbol."""

    def __init__(self, symbols: Sequence[str], policy: TextPolicy) -> None:
        super().__init__(symbols)
        self._policy = policy

    def tokenize(self, text: str) -> list[str]:
        return self._policy.split_letters(text)


class CharacterSettings(TokenizerSettings):
    """Letters."""

    kind: str = "char"

    def learn(self, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        return CharTokenizer(sorted({" "}.union(*map(policy.split_letters, texts))), policy)

    def extend(self, units: Tokenizer, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        symbols = dict.fromkeys(units.tokens + self.learn(texts, policy).tokens)
        return CharTokenizer(list(symbols), policy)

    def restore(self, state: dict[str, Any], policy: TextPolicy) -> Tokenizer:
        return CharTokenizer(state["symbols"], policy)


class WordTokenizer(Tokenizer):
    UNK = " <unk>"

    def tokenize(self, text: str) -> list[str]:
        words = [f" {word}" for word in text.split()]
        if self.UNK not in self._token_ids:
            return words
        return [word if word in self._token_ids else self.UNK for word in words]


class WordSettings(TokenizerSettings):
    """Whole words."""

    kind: str = "word"
    size: PositiveInt | None = None
    """Keep this many of the commonest words, and train the rest as `<unk>`."""

    def learn(self, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        counts = Counter(f" {word}" for text in texts for word in text.split())
        kept = sorted(counts, key=lambda word: (-counts[word], word))[: self.size]
        return WordTokenizer(sorted(kept) + [WordTokenizer.UNK] * (len(kept) < len(counts)))

    def restore(self, state: dict[str, Any], policy: TextPolicy) -> Tokenizer:
        return WordTokenizer(state["symbols"])


class SubwordTokenizer(Tokenizer):
    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
        known = [index for index in range(len(pieces)) if not pieces.is_unknown(index)]
        super().__init__([pieces.id_to_piece(index).replace("▁", " ") for index in known])

    def tokenize(self, text: str) -> list[str]:
        return [piece.replace("▁", " ") for piece in self._processor.encode(text, out_type=str)]

    def state(self) -> dict[str, Any]:
        return {**super().state(), "sentencepiece": base64.b64encode(self._model).decode()}


class SubwordSettings(TokenizerSettings):
    """Pieces that SentencePiece learns."""

    kind: str = "subword"
    size: PositiveInt = 256
    """At most this many pieces. Little text gives fewer."""
    algorithm: Literal["unigram", "bpe"] = "unigram"

    def learn(self, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        whole = sorted(
            one for one in set().union(*map(policy.split_letters, texts)) if len(one) > 1
        )
        needed = len({" "}.union(*texts)) + len(whole)
        if self.size < needed:
            raise SonantError(
                f"{self.size} subwords cannot hold the text's {needed} different characters. "
                f"Raise units.size to at least {needed}, or use units: char."
            )
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type=self.algorithm,
            vocab_size=self.size + 1,  # SentencePiece counts its unknown piece.
            user_defined_symbols=whole,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",  # The text policy has done that already.
            max_sentence_length=1 << 20,
            bos_id=-1,
            eos_id=-1,
            num_threads=1,  # More threads sum in another order, and can learn other pieces.
            minloglevel=2,
        )
        return SubwordTokenizer(model.getvalue())

    def restore(self, state: dict[str, Any], policy: TextPolicy) -> Tokenizer:
        return SubwordTokenizer(base64.b64decode(state["sentencepiece"]))


def read_token_file(path: Path) -> list[list[str]]:
    """A line for each unit, with its aliases after it."""
    rows, seen = [], set[str]()
    for where, line in read_lines(path, UTF8_ONLY):
        rows.append(names := line.split())
        if repeated := seen.intersection(names):
            raise SonantError(f"{where}: '{repeated.pop()}' is listed twice. Remove one.")
        seen.update(names)
    if not rows:
        raise SonantError(f"{path} is empty. Write a token on each line.")
    return rows


def read_token_lexicon(path: Path) -> Lexicon:
    """Exactly as they are written."""
    lexicon: Lexicon = {}
    for where, line in read_lines(path, UTF8_ONLY):
        if len(fields := line.split()) < 2:
            raise SonantError(f"{where}: '{line[:40]}' has no tokens. Write them after the word.")
        lexicon.setdefault(fields[0], []).append(" ".join(fields[1:]))
    return lexicon


class TokenFileTokenizer(Tokenizer):
    def __init__(self, state: dict[str, Any], settings: "TokenFileSettings") -> None:
        super().__init__(state["symbols"])
        self._state, self._sample, self.can_sample = state, settings.sample, settings.sample > 0
        self._are_letters = not any(one[0] == " " and one != " " for one in self.tokens)
        self._aliases: dict[str, str] = state["aliases"]
        self._spellings: dict[str, list[list[str]]] = state["spellings"]

    def tokenize(self, text: str, rng: np.random.Generator | None = None) -> list[str]:
        """A word that the lexicon lacks is spelt a letter at a time."""
        symbols = []
        for word in text.split():
            own = self._spellings.get(word) or [[self._aliases.get(one, one) for one in word]]
            chosen = own[rng.integers(len(own)) if rng and rng.random() < self._sample else 0]
            if chosen[0][0] != " " and " " not in self._token_ids:
                chosen = [f" {chosen[0]}", *chosen[1:]]
            symbols += [" "] * (chosen[0][0] != " ") + chosen
        return symbols[1:] + self._state["ending"] if self._are_letters and symbols else symbols

    def read_lexicon(self, path: Path, policy: TextPolicy, encoding: str | None = None) -> Lexicon:
        """Only its words, whose spellings are those that were trained on."""
        words = super().read_lexicon(path, policy, encoding)
        return {word: [" ".join(self.tokenize(word)).strip()] for word in words}

    def sample_encoding(self, text: str, rng: np.random.Generator) -> list[int]:
        return [
            self._token_ids[symbol]
            for symbol in self.tokenize(text, rng)
            if symbol in self._token_ids
        ]

    def state(self) -> dict[str, Any]:
        return self._state


class TokenFileSettings(TokenizerSettings):
    """Those that a file lists, as in wav2letter."""

    kind: str = "tokens"
    file: str
    """One to a line, with its aliases."""
    lexicon: str | None = None
    """Spells words in them. Other words go by letters."""
    separator: str = Field(default="|", min_length=1)
    """The token that parts words, which may also begin a word piece."""
    sample: float = Field(default=0.0, ge=0, le=1)
    """How often training draws a spelling from all those of a word."""

    def learn(self, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        symbols: dict[str, str] = {}
        for names in read_token_file(Path(self.file)):
            symbols |= dict.fromkeys(names, self._to_token(names))
        if not any(symbol[0] == " " for symbol in symbols.values()):
            raise SonantError(f"{self.file} lacks the separator '{self.separator}'. Add it.")
        written = read_token_lexicon(Path(self.lexicon)) if self.lexicon else {}
        spellings = {}
        for word, own in written.items():
            if lacking := set(" ".join(own).split()) - symbols.keys():
                listed = format_first_few(sorted(lacking), " ")
                raise SonantError(
                    f"{self.lexicon}: '{word}' has tokens that {self.file} lacks: {listed}"
                )
            ways = [[symbols[token] for token in one.split()] for one in own]
            ways = [way[:-1] if way[-1] == " " and way[:-1] else way for way in ways]
            if ways != [list(key := policy.apply(word))]:  # Plain spellings need not be kept.
                spellings[key] = ways if self.sample else ways[:1]
        aliases = {
            name: symbol for name, symbol in symbols.items() if name != symbol and len(name) == 1
        }
        state: dict[str, Any] = {
            "symbols": list(dict.fromkeys(symbols.values())),
            "aliases": aliases,
        }
        last = [symbols[own[0].split()[-1]] for own in written.values()]
        state["ending"] = [" "] * (2 * last.count(" ") > len(last))  # After the last word too.
        units = TokenFileTokenizer(state | {"spellings": spellings}, self)
        words = set(itertools.chain.from_iterable(map(str.split, texts)))
        if missing := sorted(set().union(*map(units.oov_tokens, words))):
            log.warning(
                "Letters that %s lacks, which are not learned: %s",
                self.file,
                format_first_few(missing),
            )
        return units

    def _to_token(self, names: list[str]) -> str:
        name = self.separator if self.separator in names else names[0]
        rest = name.removeprefix(self.separator)
        if self.separator in rest:
            raise SonantError(
                f"{self.file}: '{name}' has the separator inside. It may only begin a token."
            )
        return name if rest == name else f" {rest}"

    def restore(self, state: dict[str, Any], policy: TextPolicy) -> Tokenizer:
        return TokenFileTokenizer(state, self)


_WORD = re.compile(r"\S+")
_PIECE = re.compile(rf"[{UNSPACED_SCRIPTS}]|[^{UNSPACED_SCRIPTS}]+")
_UNSPACED = re.compile(f"[{UNSPACED_SCRIPTS}]")


class WrittenWord(NamedTuple):
    start: int
    end: int
    """Places in the text. Punctuation belongs to the word that it touches."""
    encodings: list[list[int]]


def tokenize_transcript(text: str, spelling: TextProcessor) -> list[WrittenWord]:
    """What is not said, such as a dash or a dropped tag, is no word."""
    units, said = spelling.tokenizer, []
    by_character = not any(_UNSPACED.search(one) and len(one.strip()) > 1 for one in units.tokens)
    for line in re.finditer(r".+", text):
        # With letters in place of each tag, no word ends inside one.
        plain = mask_spans(line[0], spelling.policy.normalizer.tag_spans(line[0]), "x")
        spans = [
            (line.start() + start, line.start() + end)
            for start, end in _word_spans(plain, by_character)
        ]
        alone = [spelling.normalize(text[start:end]) for start, end in spans]
        # Only a whole line shows which apostrophes are quotation marks.
        whole, counts = spelling.normalize(line[0]).split(), [len(one.split()) for one in alone]
        if len(whole) == sum(counts):
            rest = iter(whole)
            alone = [" ".join(itertools.islice(rest, count)) for count in counts]
        said += [(span, word) for span, word in zip(spans, alone, strict=True) if word]
    units.prefetch(word for _, word in said)
    ways = {word: _trimmed_encodings(spelling, word) for word in {word for _, word in said}}
    return [WrittenWord(*span, ways[word]) for span, word in said]


def _word_spans(text: str, by_character: bool) -> Iterator[TextSpan]:
    for word in _WORD.finditer(text):
        cuts, has_letter = [word.start()], False
        if by_character and _UNSPACED.search(word[0]):
            for piece in _PIECE.finditer(text, *word.span()):
                is_letter = any(unicodedata.category(one)[0] in "LN" for one in piece[0])
                cuts += [piece.start()] * (is_letter and has_letter)
                has_letter |= is_letter
        yield from itertools.pairwise([*cuts, word.end()])


def _trimmed_encodings(spelling: TextProcessor, word: str) -> list[list[int]]:
    """Its spellings, without the unit that parts words at either end."""
    symbols, kept = spelling.tokenizer.tokens, []
    for ids in spelling.tokenizer.word_encodings(word):
        if places := [at for at, index in enumerate(ids) if symbols[index] != " "]:
            kept.append(ids[places[0] : places[-1] + 1])
    return kept
