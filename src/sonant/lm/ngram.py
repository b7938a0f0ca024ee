"""A back-off n-gram model, as a trie in flat arrays that can be mapped from a file.

Estimating an n-gram model: interpolated, modified Kneser-Ney (Chen and Goodman, 1998).

How words that an LM lacks are likely to be spelt, and how often they occur.
"""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from sonant.utils.errors import SonantError
from sonant.utils.settings import Settings

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]

SPECIAL_WORDS = ("<unk>", "<s>", "</s>")
"""The first three words of every model."""
UNK_ID, BOS_ID, EOS_ID = range(3)
LOG10_ZERO = -99.0
"""What ARPA files write for a probability of zero."""
MAX_ORDER = 32
TranscriptNgrams = Literal["shared", "screened", "all", "unknown"]
"""Which n-grams of the user's transcripts an LM holds: only those that different sentences share,
or all of them. A `screened` LM lost those of the transcripts that were at hand, but was made from
other text too. It is unknown for an LM that was made elsewhere, or by an early release."""


class NgramTables(NamedTuple):
    """Node 0 is the empty context. Then come the n-grams, by order, then context, then word, so
    word w alone is node w + 1. Those below the highest order are contexts, which are the states."""

    word: NDArray[np.int32]  # (nodes,) the last word
    log10: NDArray[np.float32]  # (nodes,)
    backoff: NDArray[np.float32]  # (contexts,)
    shorter: NDArray[np.int32]  # (contexts,) its longest proper suffix
    children: NDArray[np.int32]  # (contexts + 1,) where its extensions begin


class NgramLevel(NamedTuple):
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
    def from_totals(cls, log10: float, sentences: int, words: int, unknown: int) -> Self:
        perplexity = 10 ** min(-log10 / max(words - unknown + sentences, 1), 300)
        return cls(perplexity, 100 * unknown / max(words, 1), sentences, words, unknown)


@dataclass(frozen=True, eq=False)
class NgramModel:
    words: Sequence[str]
    tables: NgramTables
    transcript_ngrams: TranscriptNgrams = "unknown"

    @classmethod
    def from_levels(cls, words: Sequence[str], levels: Sequence[NgramLevel]) -> Self:
        """A probability that is NaN is filled in by backing off."""
        from sonant.kernels.ngram import link_backoffs  # Importing numba takes a while.

        def joined(first: Sequence[int], parts: Iterable[NDArray[Any]], kind: type) -> Any:
            return np.concatenate([first, *parts], dtype=kind, casting="unsafe")

        pairs = itertools.pairwise(levels)
        fans = [np.bincount(upper.context, minlength=len(lower.word)) for lower, upper in pairs]
        backoff = joined([0], (level.backoff for level in levels[:-1]), np.float32)
        tables = NgramTables(
            joined([0], (level.word for level in levels), np.int32),
            joined([0], (level.log10 for level in levels), np.float32),
            backoff,
            np.zeros(len(backoff), np.int32),
            joined([1, len(words)], fans, np.int32).cumsum(dtype=np.int32),
        )
        link_backoffs(tables)
        return cls(words, tables)

    @classmethod
    def empty(cls) -> Self:
        """A model that knows no word, and gives every sentence a score of 0."""
        zeros = np.zeros(len(SPECIAL_WORDS))
        return cls.from_levels(
            SPECIAL_WORDS, [NgramLevel(zeros.astype(int), np.arange(3), zeros, zeros)]
        )

    @cached_property
    def word_ids(self) -> dict[str, int]:
        return dict(zip(self.words, itertools.count()))

    @property
    def unigrams(self) -> NDArray[np.float32]:
        return self.tables.log10[1 : len(self.words) + 1]

    @property
    def start_state(self) -> int:
        """The state in which a sentence begins."""
        return BOS_ID + 1 if len(self.tables.backoff) > 1 else 0

    @cached_property
    def order_nodes(self) -> list[range]:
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
        counts = (
            f"{len(self.words) - len(SPECIAL_WORDS):,} words, {len(self.tables.word) - 1:,} n-grams"
        )
        return f"{len(self.order_nodes)}-gram, {counts}"

    def score(self, sentence: Sequence[str]) -> NDArray[np.float64]:
        """The log10 probability of each word, and then of the sentence's end."""
        ids = np.array([*(self.word_ids.get(word, UNK_ID) for word in sentence), EOS_ID])
        return self.step(np.array([self.start_state] + [-1] * len(sentence)), ids)[0]

    def step(self, states: Ints, words: Ints) -> tuple[NDArray[np.float64], Ints]:
        """The log10 probability of each word in its state, and the state after it."""
        from sonant.kernels.ngram import lm_step_batch

        states, words = (
            np.array(one, np.int64, order="C") for one in np.broadcast_arrays(states, words)
        )
        scores = np.empty(words.shape)
        lm_step_batch(self.tables, states.reshape(-1), words.reshape(-1), scores.reshape(-1))
        return scores, states

    def perplexity(self, sentences: Iterable[Sequence[str]]) -> Perplexity:
        total, count, words, unknown = 0.0, 0, 0, 0
        for sentence in sentences:
            is_known = [*(self.word_ids.get(word, UNK_ID) != UNK_ID for word in sentence), True]
            total += float(self.score(sentence)[is_known].sum())
            count, words, unknown = (
                count + 1,
                words + len(sentence),
                unknown + is_known.count(False),
            )
        return Perplexity.from_totals(total, count, words, unknown)

    def with_words(self, new: Sequence[str]) -> Self:
        """Each is as likely as a typical word in a context that was never seen, and begins none."""
        word, log10, backoff, shorter, children = self.tables
        at, count = len(self.words) + 1, len(new)
        typical = np.median(self.unigrams[len(SPECIAL_WORDS) :])
        word = np.insert(word, at, np.arange(at - 1, at - 1 + count))
        log10 = np.insert(log10, at, [typical] * count)
        log10[1 : at + count] -= np.log10(1 + count * 10**typical)
        children = np.where(children >= at, children + count, children)
        if len(backoff) > 1:
            backoff = np.insert(backoff, at, np.zeros(count))
            shorter = np.insert(np.where(shorter >= at, shorter + count, shorter), at, [0] * count)
            children = np.insert(children, at, [children[at]] * count)
        tables = NgramTables(word, log10, backoff, shorter, children)
        return replace(self, words=[*self.words, *new], tables=tables)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        words = np.frombuffer(bytearray("\n".join(self.words).encode()), np.uint8)
        kind = np.frombuffer(bytearray(self.transcript_ngrams.encode()), np.uint8)
        return {"words": words, "transcript_ngrams": kind, **self.tables._asdict()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Raises `ValueError` for arrays that could lead compiled code out of their bounds."""
        words = arrays["words"].tobytes().decode().split("\n")
        tables = NgramTables(*(arrays[name] for name in NgramTables._fields))
        kind: Any = bytes(arrays.get("transcript_ngrams", b"unknown")).decode()
        word, log10, backoff, shorter, children = tables
        kinds = [one.dtype if one.ndim == 1 else None for one in tables]
        is_sound = (
            kinds == [np.int32, np.float32, np.float32, np.int32, np.int32]
            and kind in get_args(TranscriptNgrams)
            and tuple(words[:3]) == SPECIAL_WORDS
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


MAX_TEXT_WORDS = 300_000_000
"""Of text. It is all held in memory, at about 100 bytes a word for a trigram."""
PUBLIC_OWNER = -1
"""The owner of a token whose n-grams need not be kept secret."""
_DEFAULT_DISCOUNTS = (0.5, 1.0, 1.5)


class NgramSettings(Settings):
    order: int = Field(default=3, ge=1, le=MAX_ORDER)
    """The longest n-gram."""
    prune: tuple[NonNegativeInt, ...] = ()
    """For each order, drop n-grams seen at most this often. The last serves for higher orders."""
    vocabulary: PositiveInt | None = None
    """Keep this many of the commonest words, and count the others as `<unk>`."""

    @model_validator(mode="after")
    def _check_pruning(self) -> Self:
        if len(self.prune) > self.order or list(self.prune) != sorted(self.prune):
            raise ValueError(
                "prune has a count for each order, none smaller than the one before. "
                "For example, 0 0 1 drops the trigrams that were seen once."
            )
        return self

    def prune_threshold(self, order: int) -> int:
        return self.prune[min(order, len(self.prune)) - 1] if self.prune else 0


class NgramEstimate(NamedTuple):
    model: NgramModel
    warnings: list[str]
    """Where the text was too little for what was asked."""


class _NgramCounts(NamedTuple):
    """The n-grams of one order. `context` and `suffix` are rows of the order below."""

    context: Ints
    word: Ints
    suffix: Ints
    counts: Ints
    is_private: Any = np.False_


class WordIndexer:
    """Numbers words as they come."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = defaultdict(itertools.count(len(SPECIAL_WORDS)).__next__)
        self._ids |= dict.fromkeys(SPECIAL_WORDS, UNK_ID)

    @property
    def words(self) -> list[str]:
        return list(self._ids)

    def encode(self, sentences: Iterable[Sequence[str]]) -> Ints:
        """The text as ids, with each sentence between markers."""
        text, id_of = array("i"), self._ids.__getitem__
        for sentence in filter(None, sentences):
            text.fromlist([BOS_ID, *map(id_of, sentence), EOS_ID])
            if len(text) > MAX_TEXT_WORDS:
                raise SonantError(
                    f"The text is over the limit of {MAX_TEXT_WORDS:,} words. Use a part."
                )
        return np.frombuffer(text, np.int32)

    def limit_vocabulary(self, text: Ints, settings: NgramSettings) -> tuple[list[str], Ints]:
        """The vocabulary that the settings keep of an encoded text, sorted, and the text in it."""
        if not len(text):
            raise SonantError("The text has no words to learn from. Write a sentence on each line.")
        ids = self._ids
        counts = np.bincount(text, minlength=len(ids)).tolist()
        common = [
            word
            for word in list(ids)[len(SPECIAL_WORDS) :]
            if counts[ids[word]] > settings.prune_threshold(1)
        ]
        common.sort(key=lambda word: (-counts[ids[word]], word))
        if not (kept := sorted(common[: settings.vocabulary])) and settings.prune_threshold(1):
            raise SonantError("Pruning leaves no word. Start it with 0, as in --prune 0 1.")
        renumbered = np.full(len(ids), UNK_ID, np.int32)
        renumbered[[BOS_ID, EOS_ID, *map(ids.__getitem__, kept)]] = range(
            1, len(kept) + len(SPECIAL_WORDS)
        )
        return [*SPECIAL_WORDS, *kept], renumbered[text]


def train_ngram(sentences: Iterable[Sequence[str]], settings: NgramSettings) -> NgramEstimate:
    ids = WordIndexer()
    return train_ngram_from_ids(*ids.limit_vocabulary(ids.encode(sentences), settings), settings)


def train_ngram_from_ids(
    words: Sequence[str], tokens: Ints, settings: NgramSettings, owners: Ints | None = None
) -> NgramEstimate:
    """`owners` has a number for each token. An n-gram of two words or more is pruned if it always
    ends in a token of the same owner, unless that is `PUBLIC`."""
    orders = _count_ngrams(tokens, len(words), settings.order, owners)
    levels: list[NgramLevel] = []
    remarks, unestimated = [], []
    if len(orders) < settings.order:
        remarks.append(f"No sentence is long enough for more than order {len(orders)}.")
    lower: Floats = np.array([1 / (len(words) - 1)])  # Uniform, over every word but <s>.
    rows: Ints = np.zeros(1, int)  # Where each n-gram of the order below lies after pruning.
    was_kept = np.ones(1, bool)
    for order, counted in enumerate(orders, start=1):
        counts = counted.counts
        if order < len(orders):  # Count the words that it follows, unless it opens the sentence.
            follows = np.bincount(orders[order].suffix, minlength=len(counts))
            counts = np.where(follows > 0, follows, counts)
        if order == 1:
            counts = np.where(counted.word == BOS_ID, 0, counts)
        if (discounts := _kneser_ney_discounts(counts)) is None:
            discounts = _DEFAULT_DISCOUNTS
            unestimated.append(str(order))
        is_kept = counted.counts > (settings.prune_threshold(order) if order > 1 else -1)
        is_kept &= ~counted.is_private & was_kept[counted.context] & was_kept[counted.suffix]
        own = (counts - np.array([0, *discounts])[counts.clip(max=3)]) * is_kept
        totals = np.bincount(counted.context, counts, len(lower)).clip(min=1)
        left_over = 1 - np.bincount(counted.context, own, len(lower)) / totals
        lower = own / totals[counted.context] + left_over[counted.context] * lower[counted.suffix]
        if not is_kept.any():
            remarks.append(f"Pruning left nothing above order {order - 1}.")
            break
        if levels:
            levels[-1] = levels[-1]._replace(backoff=np.log10(left_over[was_kept]))
        context, log10 = rows[counted.context[is_kept]], np.log10(lower[is_kept])
        levels.append(NgramLevel(context, counted.word[is_kept], log10, np.zeros(0)))
        rows, was_kept = is_kept.cumsum() - 1, is_kept
    levels[0].log10[BOS_ID] = LOG10_ZERO
    if unestimated:
        remarks.append(
            f"The text is too small or too regular to estimate the discounts of order "
            f"{', '.join(unestimated)}, so the usual ones are used there (0.5, 1 and 1.5)."
        )
    return NgramEstimate(NgramModel.from_levels(words, levels), remarks)


def _count_ngrams(tokens: Ints, size: int, highest: int, owners: Ints | None) -> list[_NgramCounts]:
    zeros = np.zeros(size, np.int32)
    orders = [_NgramCounts(zeros, np.arange(size), zeros, np.bincount(tokens, minlength=size))]
    ending_at = tokens  # The row of the longest n-gram so far that ends at each place, or -1.
    while len(orders) < highest:
        places: Ints = np.flatnonzero((ending_at[:-1] >= 0) & (tokens[1:] != BOS_ID))
        places = places.astype(np.int32) + 1
        if not len(places):
            break
        keys: Ints = ending_at[places - 1].astype(np.int64) * size + tokens[places]
        keys, places = _sort_by_key(keys, places)
        is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
        firsts = np.flatnonzero(is_first)
        context, word = (part.astype(np.int32) for part in np.divmod(keys[firsts], size))
        counts = np.diff(firsts, append=len(keys)).astype(np.int32)
        orders.append(_NgramCounts(context, word, ending_at[places[firsts]], counts))
        if owners is not None:
            least, most = (how.reduceat(owners[places], firsts) for how in (np.minimum, np.maximum))
            orders[-1] = orders[-1]._replace(is_private=(least == most) & (least != PUBLIC_OWNER))
        if len(orders) < highest:
            ending_at = np.full(len(tokens), -1, np.int32)
            ending_at[places] = is_first.cumsum(dtype=np.int32) - 1
    return orders


def _sort_by_key(keys: Ints, places: Ints) -> tuple[Ints, Ints]:
    bits = int(places[-1]).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        order = keys.argsort()
        return keys[order], places[order]
    packed = keys << bits | places  # Sorting numbers is several times as fast as ranking them.
    packed.sort()
    return packed >> bits, packed & (1 << bits) - 1


def _kneser_ney_discounts(counts: Ints) -> tuple[float, ...] | None:
    """For n-grams seen once, twice and more often, if there are enough of each to tell."""
    seen = np.bincount(counts.clip(max=5), minlength=5).tolist()
    if not all(seen[1:5]):
        return None
    scale = seen[1] / (seen[1] + 2 * seen[2])
    discounts = tuple(n - (n + 1) * scale * seen[n + 1] / seen[n] for n in (1, 2, 3))
    return discounts if min(discounts) > 0 else None


_CHAR_ORDER = 6
_MAX_CHAR_LM_WORDS = 30_000  # More would slow the loading of a model, and teach little.
_RARE_MARGIN_LOG10 = 0.1  # A word this close to the rarest was probably seen as often.


def train_char_ngram(words: Sequence[Sequence[str]], alphabet: Sequence[str]) -> NgramModel:
    """Estimate a character n-gram model from words in the letters of `alphabet`.

    Each word counts once, because new words resemble the rare ones more than the common ones.
    In the model, the letter at index `i` has the id `i + len(MARKERS)`.
    """
    ids = {letter: index for index, letter in enumerate(alphabet, start=len(SPECIAL_WORDS))}
    tokens = [
        token
        for word in words[:: len(words) // _MAX_CHAR_LM_WORDS + 1]
        for token in (BOS_ID, *map(ids.__getitem__, word), EOS_ID)
    ]
    symbols = [*SPECIAL_WORDS, *alphabet]
    return train_ngram_from_ids(
        symbols, np.array(tokens, np.int32), NgramSettings(order=_CHAR_ORDER)
    ).model


def oov_log10(lm: NgramModel) -> float:
    """The log10 probability that a word is out of vocabulary. As in Good-Turing estimation, that
    is taken to be the probability of all the rarest words together."""
    unigrams = lm.unigrams[len(SPECIAL_WORDS) :].astype(float)
    unigrams = unigrams[unigrams > LOG10_ZERO]
    rarest = unigrams[unigrams <= unigrams.min(initial=0) + _RARE_MARGIN_LOG10]
    return float(np.log10((10**rarest).sum())) if len(rarest) else 0.0
