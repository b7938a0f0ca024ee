"""The loop of `audio.running.Resampler`."""

import numpy as np
from numba import njit

from sonant.kernels.compiling import Array, kept


@kept(njit, nogil=True, fastmath={"reassoc", "contract"})
def interpolate(samples: Array, starts: Array, filters: Array, phases: Array) -> Array:
    outputs = np.empty(len(starts), np.float32)
    for at in range(len(starts)):
        window, weights, total = samples[starts[at] :], filters[phases[at]], np.float32(0)
        for tap in range(len(weights)):
            total += window[tap] * weights[tap]
        outputs[at] = total
    return outputs
