"""The two parts of the sound effects in which each step depends on the one before."""

import numpy as np
from numba import njit

from sonant.kernels.compiling import Array, kept

_compiled = kept(njit, nogil=True, fastmath=True)


@_compiled
def follow_level(samples: Array, attack: float, release: float) -> Array:
    """The envelope. Each rate is the share of the distance that it moves in one sample."""
    levels, level = np.empty_like(samples), 0.0
    for at in range(len(samples)):
        distance = abs(samples[at]) - level
        level += distance * (attack if distance > 0 else release)
        levels[at] = level
    return levels


@_compiled
def overlap_add(samples: Array, starts: Array, window: Array, reach: int) -> Array:
    """WSOLA (Verhelst and Roelands, 1993): grains half a window apart, each from the place within
    `reach` of its start that best continues the one before. The samples have room for that."""
    hop = len(window) // 2
    out, taken = np.zeros((len(starts) + 1) * hop, samples.dtype), starts[0]
    for grain in range(len(starts)):
        natural, best = samples[taken + hop : taken + 2 * hop], -1e30
        for place in range(starts[grain] - reach, starts[grain] + reach + 1 if grain else 0):
            candidate, likeness, energy = (
                samples[place : place + hop],
                np.float32(0),
                np.float32(1e-9),
            )
            for at in range(hop):
                likeness += candidate[at] * natural[at]
                energy += candidate[at] * candidate[at]
            if likeness / np.sqrt(energy) > best:
                best, taken = likeness / np.sqrt(energy), place
        for at in range(len(window)):
            out[grain * hop + at] += window[at] * samples[taken + at]
    return out
