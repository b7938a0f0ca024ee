"""CTC's probabilities of prefixes and of whole sequences, laid out for `kernels.prefix_loops`."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.search.emissions import Emissions
from sonant.search.sequences import RULED_OUT, Floats, Ints, Sequences


class Prefixes(NamedTuple):
    """Of a batch's beams. With no weight, it holds nothing."""

    weight: float
    heard: NDArray[np.float32]  # (B, V + 1, T) probabilities
    frames: Ints  # (B,)
    states: Floats  # (2, B, size, 2, T + 1), before and after a step by turns


def start_prefixes(
    weight: float, emissions: Sequence[Emissions], decoder: Sequences, size: int
) -> Prefixes:
    """Each utterance has the empty prefix, and is heard in the decoder's direction."""
    from sonant.kernels.prefix_loops import start  # Importing numba takes a while.

    frames, emissions = decoder.frames, emissions if weight else ()
    length = frames.max() if emissions else 0
    heard = np.zeros((len(frames), decoder.size + 1, length), np.float32)
    states = np.empty((2, len(frames), size, 2, length + 1))
    for row, one in enumerate(emissions):
        heard[row, :, : frames[row]] = _heard(one.frames[:: -1 if decoder.is_backward else 1])
        start(heard[row, -1], frames[row], states[0, row, 0])
    return Prefixes(float(weight * bool(emissions)), heard, frames, states)


def score_by_ctc(emissions: Emissions, sequences: Sequence[Sequence[int]]) -> Floats:
    """The log-probability of each, over all its paths."""
    from sonant.kernels import prefix_loops as loops

    heard, frames = _heard(emissions.frames), len(emissions.frames)
    states, totals = np.empty((2, 2, frames + 1)), np.zeros(len(sequences))
    for at, ids in enumerate(sequences):
        loops.start(heard[-1], frames, states[0])
        for turn, (last, token) in enumerate(itertools.pairwise([-1, *ids])):
            state, new = states[turn & 1], states[~turn & 1]
            gained = loops.advance(state, heard[token], heard[-1], frames, token == last, new)
            totals[at] += math.log(gained) if gained > 0 else RULED_OUT
        totals[at] += math.log(loops.ending(states[len(ids) & 1], frames))
    return totals


def _heard(log_probs: NDArray[np.float32]) -> NDArray[np.float32]:  # (T, V + 1) → (V + 1, T)
    from sonant.kernels.prefix_loops import LOWEST_LOG

    return np.exp(np.fmax(log_probs.T, LOWEST_LOG), order="C", dtype=np.float32)
