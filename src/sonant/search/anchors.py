"""Roughly where a long text lies in what was heard, so that an alignment need look nowhere else."""

import bisect

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_LONGEST_RUN = 64
_PAIRS_PER_TOKEN = 2


def find_anchors(heard: Ints, written: Ints) -> tuple[Ints, Ints]:
    """Places in each, both rising, where the same run of tokens begins.

    Runs are as short as they can be without matching everywhere by chance, so that a weak
    model still gets some right. The longest rising chain of matches is then the true one.
    """
    tokens = np.concatenate([heard, written])
    runs, base = tokens, int(tokens.max(initial=0)) + 1
    for length in range(1, _LONGEST_RUN + 1):
        ours, theirs = runs[: len(heard)], runs[len(heard) :]
        order = theirs.argsort(kind="stable")
        first, last = (theirs[order].searchsorted(ours, side) for side in ("left", "right"))
        if (last - first).sum() <= _PAIRS_PER_TOKEN * len(tokens) or length == _LONGEST_RUN:
            break
        runs = np.unique(runs * base + np.roll(tokens, -length), return_inverse=True)[1]
    counts = np.where(last - first <= _LONGEST_RUN, last - first, 0)
    places = np.repeat(np.arange(len(heard)), counts)
    # One place's matches are listed falling, so that a rising chain takes at most one of them.
    matches = order[np.repeat(last - 1 + counts.cumsum() - counts, counts) - np.arange(len(places))]
    chain = _longest_rise(matches.tolist())
    return places[chain], matches[chain]


def _longest_rise(values: list[int]) -> list[int]:
    """The places of a longest strictly rising subsequence."""
    lowest_ends: list[int] = []
    lengths = []
    for value in values:
        lengths.append(length := bisect.bisect_left(lowest_ends, value))
        lowest_ends[length : length + 1] = [value]
    chain: list[int] = []
    for place in reversed(range(len(values))):
        if lengths[place] == len(lowest_ends) - 1 - len(chain):
            chain.append(place)
    return chain[::-1]
