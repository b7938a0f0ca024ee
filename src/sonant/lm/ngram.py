"""A back-off n-gram model, as a trie in flat arrays that can be mapped from a file."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]

MARKERS = ("<unk>", "<s>", "</s>")
"""The first three words of every model."""
UNKNOWN, START, END = range(3)
NEVER = -99.0
"""What ARPA files write for a probability of zero."""
MAX_ORDER = 32
TranscriptNgrams = Literal["shared", "screened", "all", "unknown"]
"""Which n-grams of the user's transcripts an LM holds: only those that different sentences share,
or all of them. A `screened` LM lost those of the transcripts that were at hand, but was made from
other text too. It is unknown for an LM that was made elsewhere, or by an early release."""


class Tables(NamedTuple):
    """Node 0 is the empty context. Then come the n-grams, by order, then context, then word, so
    word w alone is node w + 1. Those below the highest order are contexts, which are the states."""

    word: NDArray[np.int32]  # (nodes,) the last word
    log10: NDArray[np.float32]  # (nodes,)
    backoff: NDArray[np.float32]  # (contexts,)
    shorter: NDArray[np.int32]  # (contexts,) its longest proper suffix
    children: NDArray[np.int32]  # (contexts + 1,) where its extensions begin


class Level(NamedTuple):
    """The n-grams of one order, sorted. Each context is a row of the level before."""

    context: Ints
    word: Ints
    log10: Floats
    backoff: Floats


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    """Over known words and sentence ends. Leaving out unknown words makes LMs comparable."""
    unknown_rate: float
    """In percent of the words."""
    sentences: int
    words: int
    unknown: int

    @classmethod
    def of(cls, log10: float, sentences: int, words: int, unknown: int) -> Self:
        perplexity = 10 ** min(-log10 / max(words - unknown + sentences, 1), 300)
        return cls(perplexity, 100 * unknown / max(words, 1), sentences, words, unknown)


@dataclass(frozen=True, eq=False)
class NgramModel:
    words: Sequence[str]
    tables: Tables
    transcript_ngrams: TranscriptNgrams = "unknown"

    @classmethod
    def from_levels(cls, words: Sequence[str], levels: Sequence[Level]) -> Self:
        """A probability that is NaN is filled in by backing off."""
        from sonant.kernels.ngram_loops import link  # Importing numba takes a while.

        def joined(first: Sequence[int], parts: Iterable[NDArray[Any]], kind: type) -> Any:
            return np.concatenate([first, *parts], dtype=kind, casting="unsafe")

        pairs = itertools.pairwise(levels)
        fans = [np.bincount(upper.context, minlength=len(lower.word)) for lower, upper in pairs]
        backoff = joined([0], (level.backoff for level in levels[:-1]), np.float32)
        tables = Tables(
            joined([0], (level.word for level in levels), np.int32),
            joined([0], (level.log10 for level in levels), np.float32),
            backoff,
            np.zeros(len(backoff), np.int32),
            joined([1, len(words)], fans, np.int32).cumsum(dtype=np.int32),
        )
        link(tables)
        return cls(words, tables)

    @classmethod
    def empty(cls) -> Self:
        """A model that knows no word, and gives every sentence a score of 0."""
        zeros = np.zeros(len(MARKERS))
        return cls.from_levels(MARKERS, [Level(zeros.astype(int), np.arange(3), zeros, zeros)])

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.words, itertools.count()))

    @property
    def unigrams(self) -> NDArray[np.float32]:
        return self.tables.log10[1 : len(self.words) + 1]

    @property
    def start(self) -> int:
        """The state in which a sentence begins."""
        return START + 1 if len(self.tables.backoff) > 1 else 0

    @cached_property
    def orders(self) -> list[range]:
        """The nodes of each order."""
        bounds = [1, len(self.words) + 1]
        while bounds[-2] < bounds[-1] < len(self.tables.children):
            bounds.append(int(self.tables.children[bounds[-1]]))
        return [range(*pair) for pair in itertools.pairwise(bounds)]

    @cached_property
    def parents(self) -> Ints:
        """Each node's context, which for node 0 is -1."""
        contexts = np.arange(-1, len(self.tables.backoff), dtype=np.int32)
        return np.repeat(contexts, np.diff(self.tables.children, prepend=0))

    def __str__(self) -> str:
        counts = f"{len(self.words) - len(MARKERS):,} words, {len(self.tables.word) - 1:,} n-grams"
        return f"{len(self.orders)}-gram, {counts}"

    def score(self, sentence: Sequence[str]) -> NDArray[np.float64]:
        """The log10 probability of each word, and then of the sentence's end."""
        ids = np.array([*(self.ids.get(word, UNKNOWN) for word in sentence), END])
        return self.step(np.array([self.start] + [-1] * len(sentence)), ids)[0]

    def step(self, states: Ints, words: Ints) -> tuple[NDArray[np.float64], Ints]:
        """The log10 probability of each word in its state, and the state after it."""
        from sonant.kernels.ngram_loops import step_each

        states, words = (
            np.array(one, np.int64, order="C") for one in np.broadcast_arrays(states, words)
        )
        scores = np.empty(words.shape)
        step_each(self.tables, states.reshape(-1), words.reshape(-1), scores.reshape(-1))
        return scores, states

    def perplexity(self, sentences: Iterable[Sequence[str]]) -> Perplexity:
        total, count, words, unknown = 0.0, 0, 0, 0
        for sentence in sentences:
            is_known = [*(self.ids.get(word, UNKNOWN) != UNKNOWN for word in sentence), True]
            total += float(self.score(sentence)[is_known].sum())
            count, words, unknown = (
                count + 1,
                words + len(sentence),
                unknown + is_known.count(False),
            )
        return Perplexity.of(total, count, words, unknown)

    def with_words(self, new: Sequence[str]) -> Self:
        """Each is as likely as a typical word in a context that was never seen, and begins none."""
        word, log10, backoff, shorter, children = self.tables
        at, count = len(self.words) + 1, len(new)
        typical = np.median(self.unigrams[len(MARKERS) :])
        word = np.insert(word, at, np.arange(at - 1, at - 1 + count))
        log10 = np.insert(log10, at, [typical] * count)
        log10[1 : at + count] -= np.log10(1 + count * 10**typical)
        children = np.where(children >= at, children + count, children)
        if len(backoff) > 1:
            backoff = np.insert(backoff, at, np.zeros(count))
            shorter = np.insert(np.where(shorter >= at, shorter + count, shorter), at, [0] * count)
            children = np.insert(children, at, [children[at]] * count)
        tables = Tables(word, log10, backoff, shorter, children)
        return replace(self, words=[*self.words, *new], tables=tables)

    def arrays(self) -> dict[str, NDArray[Any]]:
        words = np.frombuffer(bytearray("\n".join(self.words).encode()), np.uint8)
        kind = np.frombuffer(bytearray(self.transcript_ngrams.encode()), np.uint8)
        return {"words": words, "transcript_ngrams": kind, **self.tables._asdict()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Raises `ValueError` for arrays that could lead compiled code out of their bounds."""
        words = arrays["words"].tobytes().decode().split("\n")
        tables = Tables(*(arrays[name] for name in Tables._fields))
        kind: Any = bytes(arrays.get("transcript_ngrams", b"unknown")).decode()
        word, log10, backoff, shorter, children = tables
        kinds = [one.dtype if one.ndim == 1 else None for one in tables]
        is_sound = (
            kinds == [np.int32, np.float32, np.float32, np.int32, np.int32]
            and kind in get_args(TranscriptNgrams)
            and tuple(words[:3]) == MARKERS
            and len(word) == len(log10) == children[-1]
            and len(backoff) == len(shorter) == len(children) - 1 <= len(word)
            and (len(backoff) == 1 or len(backoff) > len(words))
            and children[:2].tolist() == [1, len(words) + 1]
            and (np.diff(children) >= 0).all()
            and ((shorter >= 0) & (shorter < np.arange(len(shorter)).clip(min=1))).all()
        )
        if not is_sound:
            raise ValueError("its language model is damaged")
        return cls(words, tables, kind)
