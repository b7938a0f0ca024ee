"""Tokenizers: characters, words, SentencePiece subwords (unigram or BPE) and wav2letter's tokens.

Each kind has a settings class, which is a head's `units` in a recipe, and which learns a
`Tokenizer` from the training text. Phones are in `phones`. `TextProcessor` pairs a tokenizer with
the text policy, and `tokenize_transcript` encodes a transcript word by word for forced alignment.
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
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import sentencepiece
from pydantic import Field, PositiveInt

from sonant.text.characters import UNSPACED_CHARACTER, UNSPACED_SCRIPTS, split_words
from sonant.text.lexicon import Lexicon, read_lexicon
from sonant.text.normalizer import TextPolicy, TextSpan, mask_spans, strip_tags
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.settings import Component
from sonant.utils.text_files import UTF8_ONLY, read_lines

_WORD = re.compile(r"\S+")
_PIECE = re.compile(rf"[{UNSPACED_SCRIPTS}]|[^{UNSPACED_SCRIPTS}]+")


class Tokenizer:
    """Converts between normalised text and token ids.

    Concatenating tokens gives the text back: a token that starts a word begins with a space, and
    a token that is only a space separates words.
    """

    scored_as = ""
    """What the "words" of the output are, such as phones, or "" if they are real words."""
    is_phonetic = False
    can_sample = False
    """Whether `sample_encoding` can return other ids than `encode`."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._token_ids = {token: index for index, token in enumerate(tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def normalize(self, text: str, policy: TextPolicy) -> str:
        """Normalise a raw transcript for this tokenizer."""
        return policy.apply(text)

    def tokenize(self, text: str) -> list[str]:
        """Split normalised text into tokens, whether or not they are in the vocabulary."""
        raise NotImplementedError

    def encode(self, text: str) -> list[int]:
        """Return the token ids of normalised text, leaving out any `oov_tokens`."""
        return [self._token_ids[token] for token in self.tokenize(text) if token in self._token_ids]

    def word_encodings(self, word: str) -> list[list[int]]:
        """Return each token sequence that a word can be encoded as, the likeliest first."""
        return [self.encode(word)]

    def oov_tokens(self, text: str) -> set[str]:
        """Return the tokens of a text that are out of vocabulary (OOV)."""
        oov = set(self.tokenize(text)).difference(self._token_ids)
        return {token.strip() or token for token in oov}

    def sample_encoding(self, text: str, rng: np.random.Generator) -> list[int]:
        """Sample one of the ways to encode a text, as augmentation."""
        return self.encode(text)

    def split_words(self, text: str) -> list[str]:
        """Split normalised text into the words that a lexicon or language model would have."""
        return split_words(text)

    def prefetch(self, texts: Iterable[str]) -> None:
        """Prepare to tokenize these texts, where one batch is quicker, as it is for G2P."""

    def read_lexicon(self, path: Path, policy: TextPolicy, encoding: str | None = None) -> Lexicon:
        """Read a lexicon, or a plain list of words, to decode with."""
        return read_lexicon(path, policy, bare_words=True, encoding=encoding)

    def token_level(self) -> "Tokenizer":
        """Return a tokenizer that outputs the tokens themselves, such as phones, and not words."""
        return self

    def expected_output(self, text: str) -> str:
        """Return what a perfect model would output for a normalised transcript."""
        return text

    def for_scoring(self, text: str) -> str:
        """Merge any distinctions in an output that scoring ignores, such as TIMIT's allophones."""
        return text

    def decode_words(self, ids: Sequence[int]) -> list[tuple[str, range]]:
        """Return each word that `ids` spell, with the range of its tokens' positions."""
        words: list[tuple[str, range]] = []
        in_word = False
        for position, index in enumerate(ids):
            token = self.tokens[index]
            letters = token.strip()
            if in_word and token == letters:
                word, positions = words.pop()
                words.append((word + letters, range(positions.start, position + 1)))
            elif letters:
                words.append((letters, range(position, position + 1)))
            in_word = bool(letters)
        return words

    def state(self) -> dict[str, Any]:
        """Return the JSON state from which `TokenizerSettings.restore` rebuilds the tokenizer."""
        return {"symbols": self.tokens}


@dataclass(frozen=True)
class TextProcessor:
    """One head's text policy and tokenizer, and the name of the transcript that it learns."""

    policy: TextPolicy
    tokenizer: Tokenizer
    transcript: str = "text"

    def normalize(self, text: str) -> str:
        """Normalise a raw transcript."""
        return self.tokenizer.normalize(text, self.policy)

    def for_scoring(self, output: str) -> str:
        """Remove from a head's output what scoring ignores: tags and folded distinctions."""
        return self.tokenizer.for_scoring(strip_tags(output))

    def token_level(self) -> "TextProcessor":
        """Return a processor that outputs the tokens themselves, such as phones, and not words."""
        return replace(self, tokenizer=self.tokenizer.token_level())

    def lm_sentences(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Convert raw lines into the word lists on which a language model for this head trains."""
        texts: Iterable[str] = map(self.normalize, lines)
        if self.tokenizer.scored_as:
            texts = list(texts)
            self.tokenizer.prefetch(texts)
        return map(self.tokenizer.split_words, map(self.tokenizer.expected_output, texts))

    def reference(self, text: str | None) -> str | None:
        """Convert a raw transcript into the reference that the head's output is scored against."""
        if text is None:
            return None
        return self.for_scoring(self.tokenizer.expected_output(self.normalize(text)))


class TokenizerSettings(Component):
    """The tokenizer of a head, which decides what its output tokens are."""

    can_grow: ClassVar[bool] = False
    """Whether `extend` can add tokens to a trained vocabulary."""

    @property
    def uses_text_policy(self) -> bool:
        """Whether the text policy applies to its transcripts. It does not if they are in phones."""
        return True

    def normalize(self, text: str, policy: TextPolicy) -> str:
        """Normalise a raw transcript for this kind of tokenizer."""
        return policy.apply(text) if self.uses_text_policy else " ".join(text.split())

    def learn(self, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        """Build a tokenizer from the normalised training transcripts."""
        raise NotImplementedError

    def extend(self, base: Tokenizer, texts: Sequence[str], policy: TextPolicy) -> Tokenizer | None:
        """Append the tokens that the texts need to `base`. Return `None` if this kind cannot."""
        return None

    def convert_case(self, state: dict[str, Any], policy: TextPolicy) -> dict[str, Any]:
        """Return `state` with its tokens in the policy's case, if this kind can convert them."""
        return state

    def restore(self, state: dict[str, Any], policy: TextPolicy) -> Tokenizer:
        """Rebuild a tokenizer from its `Tokenizer.state`, as stored in a model."""
        raise NotImplementedError


class CharTokenizer(Tokenizer):
    """Splits text into characters. A tag, or a letter that the alphabet declares, is one token."""

    def __init__(self, tokens: Sequence[str], policy: TextPolicy) -> None:
        super().__init__(tokens)
        self._policy = policy

    def tokenize(self, text: str) -> list[str]:
        return self._policy.split_letters(text)


class CharacterSettings(TokenizerSettings):
    """Tokens are the characters, or the alphabet's letters, of the training text."""

    kind: str = "char"
    can_grow = True

    def learn(self, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        return CharTokenizer(sorted({" "}.union(*map(policy.split_letters, texts))), policy)

    def extend(self, base: Tokenizer, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        tokens = dict.fromkeys(base.tokens + self.learn(texts, policy).tokens)
        return CharTokenizer(list(tokens), policy)

    def convert_case(self, state: dict[str, Any], policy: TextPolicy) -> dict[str, Any]:
        """Nothing is converted if two letters would become one."""
        symbols = [policy.fold(symbol) for symbol in state["symbols"]]
        return state | {"symbols": symbols} if len(set(symbols)) == len(symbols) else state

    def restore(self, state: dict[str, Any], policy: TextPolicy) -> Tokenizer:
        return CharTokenizer(state["symbols"], policy)


class WordTokenizer(Tokenizer):
    """Splits text into whole words. OOV words become `<unk>`, if the vocabulary has that token."""

    UNK = " <unk>"

    def tokenize(self, text: str) -> list[str]:
        words = [f" {word}" for word in text.split()]
        if self.UNK not in self._token_ids:
            return words
        return [word if word in self._token_ids else self.UNK for word in words]


class WordSettings(TokenizerSettings):
    """Tokens are the whole words of the training text."""

    kind: str = "word"
    size: PositiveInt | None = None
    """The vocabulary size. Only the commonest words are kept, and the rest are trained as `<unk>`.
    By default, all are kept."""

    def learn(self, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        counts = Counter(f" {word}" for text in texts for word in text.split())
        kept = sorted(counts, key=lambda word: (-counts[word], word))[: self.size]
        unknown = [WordTokenizer.UNK] if len(kept) < len(counts) else []
        return WordTokenizer(sorted(kept) + unknown)

    def restore(self, state: dict[str, Any], policy: TextPolicy) -> Tokenizer:
        return WordTokenizer(state["symbols"])


class SubwordTokenizer(Tokenizer):
    """Splits text into subwords with a serialised SentencePiece model."""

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
    """Tokens are subwords that SentencePiece learns from the training text."""

    kind: str = "subword"
    size: PositiveInt = 256
    """The largest vocabulary size, in tokens. A small text gives fewer."""
    algorithm: Literal["unigram", "bpe"] = "unigram"
    """SentencePiece's algorithm: a unigram language model, or byte-pair encoding (BPE)."""

    def learn(self, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        letters = set().union(*map(policy.split_letters, texts))
        multicharacter = sorted(letter for letter in letters if len(letter) > 1)
        needed = len({" "}.union(*texts)) + len(multicharacter)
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
            user_defined_symbols=multicharacter,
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
    """Read wav2letter's tokens file, in which each line has a token and then its aliases."""
    rows, seen = [], set[str]()
    for where, line in read_lines(path, UTF8_ONLY):
        names = line.split()
        rows.append(names)
        if repeated := seen.intersection(names):
            raise SonantError(f"{where}: '{repeated.pop()}' is listed twice. Remove one.")
        seen.update(names)
    if not rows:
        raise SonantError(f"{path} is empty. Write a token on each line.")
    return rows


def read_token_lexicon(path: Path) -> Lexicon:
    """Read a lexicon that spells words in tokens, without normalising either."""
    lexicon: Lexicon = {}
    for where, line in read_lines(path, UTF8_ONLY):
        fields = line.split()
        if len(fields) < 2:
            raise SonantError(f"{where}: '{line[:40]}' has no tokens. Write them after the word.")
        lexicon.setdefault(fields[0], []).append(" ".join(fields[1:]))
    return lexicon


class TokenFileTokenizer(Tokenizer):
    """Splits text into the letters or word pieces that a file lists, spelling by a lexicon."""

    def __init__(self, state: dict[str, Any], settings: "TokenFileSettings") -> None:
        super().__init__(state["symbols"])
        self._state, self._sample = state, settings.sample
        self.can_sample = settings.sample > 0
        self._are_letters = not any(token[0] == " " and token != " " for token in self.tokens)
        self._aliases: dict[str, str] = state["aliases"]
        self._spellings: dict[str, list[list[str]]] = state["spellings"]

    def tokenize(self, text: str, rng: np.random.Generator | None = None) -> list[str]:
        """Split text into tokens. A word that the lexicon lacks is spelt a letter at a time."""
        tokens = []
        for word in text.split():
            spellings = self._spellings.get(word) or [[self._aliases.get(c, c) for c in word]]
            index = rng.integers(len(spellings)) if rng and rng.random() < self._sample else 0
            first, *rest = spellings[index]
            if first[0] == " ":
                tokens += [first, *rest]
            elif " " in self._token_ids:
                tokens += [" ", first, *rest]
            else:
                tokens += [f" {first}", *rest]
        return tokens[1:] + self._state["ending"] if self._are_letters and tokens else tokens

    def read_lexicon(self, path: Path, policy: TextPolicy, encoding: str | None = None) -> Lexicon:
        """Take only the file's words, and spell them as they were spelt in training."""
        words = super().read_lexicon(path, policy, encoding)
        return {word: [" ".join(self.tokenize(word)).strip()] for word in words}

    def sample_encoding(self, text: str, rng: np.random.Generator) -> list[int]:
        tokens = self.tokenize(text, rng)
        return [self._token_ids[token] for token in tokens if token in self._token_ids]

    def state(self) -> dict[str, Any]:
        return self._state


class TokenFileSettings(TokenizerSettings):
    """Tokens are the letters or word pieces that a file lists, as in wav2letter."""

    kind: str = "tokens"
    file: str
    """The file of tokens. Each line has one token, followed by any aliases of it."""
    lexicon: str | None = None
    """A file that spells words in these tokens. Other words are spelt letter by letter."""
    separator: str = Field(default="|", min_length=1)
    """The token that marks word boundaries. It may also be the prefix of a word piece."""
    sample: float = Field(default=0.0, ge=0, le=1)
    """The probability that training samples one of a word's spellings, instead of taking the
    first."""

    def learn(self, texts: Sequence[str], policy: TextPolicy) -> Tokenizer:
        by_name: dict[str, str] = {}  # From each name or alias in the file to its token.
        for names in read_token_file(Path(self.file)):
            by_name |= dict.fromkeys(names, self._to_token(names))
        if not any(token[0] == " " for token in by_name.values()):
            raise SonantError(f"{self.file} lacks the separator '{self.separator}'. Add it.")
        lexicon = read_token_lexicon(Path(self.lexicon)) if self.lexicon else {}
        spellings = {}
        for word, entries in lexicon.items():
            if lacking := set(" ".join(entries).split()) - by_name.keys():
                reason = f"'{word}' has tokens that {self.file} lacks"
                raise SonantError(
                    f"{self.lexicon}: {reason}: {format_first_few(sorted(lacking), ' ')}"
                )
            variants = [[by_name[name] for name in entry.split()] for entry in entries]
            variants = [v[:-1] if len(v) > 1 and v[-1] == " " else v for v in variants]
            normalised = policy.apply(word)
            if variants != [list(normalised)]:  # A letter-by-letter spelling need not be stored.
                spellings[normalised] = variants if self.sample else variants[:1]
        # If most of the lexicon's words end in the separator, so does a whole transcript.
        last_tokens = [by_name[entries[0].split()[-1]] for entries in lexicon.values()]
        state = {
            "symbols": list(dict.fromkeys(by_name.values())),
            "aliases": {k: token for k, token in by_name.items() if k != token and len(k) == 1},
            "ending": [" "] if 2 * last_tokens.count(" ") > len(last_tokens) else [],
            "spellings": spellings,
        }
        tokenizer = TokenFileTokenizer(state, self)
        words = set(itertools.chain.from_iterable(map(str.split, texts)))
        if missing := sorted(set().union(*map(tokenizer.oov_tokens, words))):
            listed = format_first_few(missing)
            log.warning("Letters that %s lacks, which are not learned: %s", self.file, listed)
        return tokenizer

    def _to_token(self, names: list[str]) -> str:
        """Convert a line of the file into a token, in which a space stands for the separator."""
        name = self.separator if self.separator in names else names[0]
        rest = name.removeprefix(self.separator)
        if self.separator in rest:
            raise SonantError(
                f"{self.file}: '{name}' has the separator inside. It may only begin a token."
            )
        return name if rest == name else f" {rest}"

    def restore(self, state: dict[str, Any], policy: TextPolicy) -> Tokenizer:
        return TokenFileTokenizer(state, self)


class WrittenWord(NamedTuple):
    """A word of a raw transcript, with each token sequence that it can be encoded as."""

    start: int
    end: int
    """The word's character offsets in the transcript, with any punctuation that touches it."""
    encodings: list[list[int]]


def tokenize_transcript(text: str, processor: TextProcessor) -> list[WrittenWord]:
    """Encode a raw transcript word by word. What is not spoken, such as a dash, is left out."""
    tokenizer, words = processor.tokenizer, []
    by_character = not any(
        UNSPACED_CHARACTER.search(t) and len(t.strip()) > 1 for t in tokenizer.tokens
    )
    for line in re.finditer(r".+", text):
        # With letters in place of each tag, no word ends inside one.
        masked = mask_spans(line[0], processor.policy.normalizer.tag_spans(line[0]), "x")
        offset = line.start()
        spans = [(offset + start, offset + end) for start, end in _word_spans(masked, by_character)]
        normalised = [processor.normalize(text[start:end]) for start, end in spans]
        # Only a whole line shows which apostrophes are quotation marks, so prefer its words.
        in_context = processor.normalize(line[0]).split()
        counts = [len(word.split()) for word in normalised]
        if len(in_context) == sum(counts):
            rest = iter(in_context)
            normalised = [" ".join(itertools.islice(rest, count)) for count in counts]
        words += [(span, word) for span, word in zip(spans, normalised, strict=True) if word]
    tokenizer.prefetch(word for _, word in words)
    encodings = {word: _trimmed_encodings(tokenizer, word) for word in {word for _, word in words}}
    return [WrittenWord(*span, encodings[word]) for span, word in words]


def _word_spans(text: str, by_character: bool) -> Iterator[TextSpan]:
    """Yield each word's span. With `by_character`, a script without spaces is cut at letters."""
    for word in _WORD.finditer(text):
        cuts, has_letter = [word.start()], False
        if by_character and UNSPACED_CHARACTER.search(word[0]):
            for piece in _PIECE.finditer(text, *word.span()):
                is_letter = any(unicodedata.category(char)[0] in "LN" for char in piece[0])
                if is_letter and has_letter:
                    cuts.append(piece.start())
                has_letter |= is_letter
        yield from itertools.pairwise([*cuts, word.end()])


def _trimmed_encodings(tokenizer: Tokenizer, word: str) -> list[list[int]]:
    """Return a word's encodings, without any word separators at their ends."""
    trimmed = []
    for ids in tokenizer.word_encodings(word):
        if kept := [i for i, token_id in enumerate(ids) if tokenizer.tokens[token_id] != " "]:
            trimmed.append(ids[kept[0] : kept[-1] + 1])
    return trimmed
