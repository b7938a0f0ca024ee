"""Estimating an n-gram model: interpolated, modified Kneser-Ney (Chen and Goodman, 1998)."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from sonant.errors import SonantError
from sonant.lm.ngram import (
    END,
    MARKERS,
    MAX_ORDER,
    NEVER,
    START,
    UNKNOWN,
    Floats,
    Ints,
    Level,
    NgramModel,
)
from sonant.settings import Settings

MAX_WORDS = 300_000_000
"""Of text. It is all held in memory, at about 100 bytes a word for a trigram."""
PUBLIC = -1
"""The owner of a token whose n-grams need not be kept secret."""
_USUAL_DISCOUNTS = (0.5, 1.0, 1.5)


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

    def threshold(self, order: int) -> int:
        return self.prune[min(order, len(self.prune)) - 1] if self.prune else 0


class Estimate(NamedTuple):
    model: NgramModel
    remarks: list[str]
    """Where the text was too little for what was asked."""


class _Counted(NamedTuple):
    """The n-grams of one order. `context` and `suffix` are rows of the order below."""

    context: Ints
    word: Ints
    suffix: Ints
    seen: Ints
    is_secret: Any = np.False_


class WordIds:
    """Numbers words as they come."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = defaultdict(itertools.count(len(MARKERS)).__next__)
        self._ids |= dict.fromkeys(MARKERS, UNKNOWN)

    @property
    def words(self) -> list[str]:
        return list(self._ids)

    def encode(self, sentences: Iterable[Sequence[str]]) -> Ints:
        """The text as ids, with each sentence between markers."""
        text, id_of = array("i"), self._ids.__getitem__
        for sentence in filter(None, sentences):
            text.fromlist([START, *map(id_of, sentence), END])
            if len(text) > MAX_WORDS:
                raise SonantError(f"The text is over the limit of {MAX_WORDS:,} words. Use a part.")
        return np.frombuffer(text, np.int32)

    def select(self, text: Ints, settings: NgramSettings) -> tuple[list[str], Ints]:
        """The vocabulary that the settings keep of an encoded text, sorted, and the text in it."""
        if not len(text):
            raise SonantError("The text has no words to learn from. Write a sentence on each line.")
        ids = self._ids
        counts = np.bincount(text, minlength=len(ids)).tolist()
        common = [
            word for word in list(ids)[len(MARKERS) :] if counts[ids[word]] > settings.threshold(1)
        ]
        common.sort(key=lambda word: (-counts[ids[word]], word))
        if not (kept := sorted(common[: settings.vocabulary])) and settings.threshold(1):
            raise SonantError("Pruning leaves no word. Start it with 0, as in --prune 0 1.")
        renumbered = np.full(len(ids), UNKNOWN, np.int32)
        renumbered[[START, END, *map(ids.__getitem__, kept)]] = range(1, len(kept) + len(MARKERS))
        return [*MARKERS, *kept], renumbered[text]


def estimate(sentences: Iterable[Sequence[str]], settings: NgramSettings) -> Estimate:
    ids = WordIds()
    return estimate_from_ids(*ids.select(ids.encode(sentences), settings), settings)


def estimate_from_ids(
    words: Sequence[str], tokens: Ints, settings: NgramSettings, owners: Ints | None = None
) -> Estimate:
    """`owners` has a number for each token. An n-gram of two words or more is pruned if it always
    ends in a token of the same owner, unless that is `PUBLIC`."""
    orders = _count(tokens, len(words), settings.order, owners)
    levels: list[Level] = []
    remarks, unestimated = [], []
    if len(orders) < settings.order:
        remarks.append(f"No sentence is long enough for more than order {len(orders)}.")
    lower: Floats = np.array([1 / (len(words) - 1)])  # Uniform, over every word but <s>.
    rows: Ints = np.zeros(1, int)  # Where each n-gram of the order below lies after pruning.
    was_kept = np.ones(1, bool)
    for order, counted in enumerate(orders, start=1):
        counts = counted.seen
        if order < len(orders):  # Count the words that it follows, unless it opens the sentence.
            follows = np.bincount(orders[order].suffix, minlength=len(counts))
            counts = np.where(follows > 0, follows, counts)
        if order == 1:
            counts = np.where(counted.word == START, 0, counts)
        if (discounts := _discounts(counts)) is None:
            discounts = _USUAL_DISCOUNTS
            unestimated.append(str(order))
        is_kept = counted.seen > (settings.threshold(order) if order > 1 else -1)
        is_kept &= ~counted.is_secret & was_kept[counted.context] & was_kept[counted.suffix]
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
        levels.append(Level(context, counted.word[is_kept], log10, np.zeros(0)))
        rows, was_kept = is_kept.cumsum() - 1, is_kept
    levels[0].log10[START] = NEVER
    if unestimated:
        remarks.append(
            f"The text is too small or too regular to estimate the discounts of order "
            f"{', '.join(unestimated)}, so the usual ones are used there (0.5, 1 and 1.5)."
        )
    return Estimate(NgramModel.from_levels(words, levels), remarks)


def _count(tokens: Ints, size: int, highest: int, owners: Ints | None) -> list[_Counted]:
    zeros = np.zeros(size, np.int32)
    orders = [_Counted(zeros, np.arange(size), zeros, np.bincount(tokens, minlength=size))]
    ending_at = tokens  # The row of the longest n-gram so far that ends at each place, or -1.
    while len(orders) < highest:
        places: Ints = np.flatnonzero((ending_at[:-1] >= 0) & (tokens[1:] != START))
        places = places.astype(np.int32) + 1
        if not len(places):
            break
        keys: Ints = ending_at[places - 1].astype(np.int64) * size + tokens[places]
        keys, places = _sorted_together(keys, places)
        is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
        firsts = np.flatnonzero(is_first)
        context, word = (part.astype(np.int32) for part in np.divmod(keys[firsts], size))
        counts = np.diff(firsts, append=len(keys)).astype(np.int32)
        orders.append(_Counted(context, word, ending_at[places[firsts]], counts))
        if owners is not None:
            least, most = (how.reduceat(owners[places], firsts) for how in (np.minimum, np.maximum))
            orders[-1] = orders[-1]._replace(is_secret=(least == most) & (least != PUBLIC))
        if len(orders) < highest:
            ending_at = np.full(len(tokens), -1, np.int32)
            ending_at[places] = is_first.cumsum(dtype=np.int32) - 1
    return orders


def _sorted_together(keys: Ints, places: Ints) -> tuple[Ints, Ints]:
    bits = int(places[-1]).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        order = keys.argsort()
        return keys[order], places[order]
    packed = keys << bits | places  # Sorting numbers is several times as fast as ranking them.
    packed.sort()
    return packed >> bits, packed & (1 << bits) - 1


def _discounts(counts: Ints) -> tuple[float, ...] | None:
    """For n-grams seen once, twice and more often, if there are enough of each to tell."""
    seen = np.bincount(counts.clip(max=5), minlength=5).tolist()
    if not all(seen[1:5]):
        return None
    scale = seen[1] / (seen[1] + 2 * seen[2])
    discounts = tuple(n - (n + 1) * scale * seen[n + 1] / seen[n] for n in (1, 2, 3))
    return discounts if min(discounts) > 0 else None
