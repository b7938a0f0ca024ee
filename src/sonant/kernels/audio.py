"""Audio kernels: the passes of feature augmentation (time and frequency warping, colouring), the
sequential parts of the sound effects (envelope following, WSOLA), and polyphase resampling.

Augmentation runs on one thread while the others wait. In NumPy these passes took a tenth of a small
model's update, mostly in the overhead of many short operations.
"""

import math

import numpy as np
from numba import njit

from sonant.kernels.runtime.jit import Array, compiled, with_cache

_fastmath = with_cache(njit, nogil=True, fastmath=True)


@compiled
def positions_at_pace(paces: Array, last: int, out: Array) -> None:
    """Fill `out` with rising positions from 0 to `last`, for a time warp. The steps between them
    are proportional to the linear interpolation of `paces`, which are two or more, evenly
    spaced."""
    out[0] = 0
    for frame in range(1, len(out)):
        x = frame * ((len(paces) - 1) / (len(out) - 1))
        knot = min(int(x), len(paces) - 2)
        pace = paces[knot] + (x - knot) * (paces[knot + 1] - paces[knot])
        out[frame] = out[frame - 1] + pace
    total = out[len(out) - 1]
    for frame in range(1, len(out)):
        out[frame] = min(out[frame] * (last / total), last)


@compiled
def interpolate_frames(features: Array, positions: Array, out: Array) -> None:
    """Fill `out` (N, F) by interpolating `features` (T, F) at the fractional frame `positions`."""
    for frame in range(len(out)):
        below = int(positions[frame])
        lower, upper = features[below], features[min(below + 1, len(features) - 1)]
        fraction, row = np.float32(positions[frame] - below), out[frame]
        for column in range(len(row)):
            row[column] = lower[column] + fraction * (upper[column] - lower[column])


@compiled
def interpolate_bins(features: Array, positions: Array, out: Array) -> None:
    """Fill `out` (T, F) by interpolating `features` (T, F) at the fractional bin `positions`."""
    for column in range(len(positions)):
        below = int(positions[column])
        lower, upper = features[:, below], features[:, min(below + 1, features.shape[1] - 1)]
        fraction, target = np.float32(positions[column] - below), out[:, column]
        for frame in range(len(target)):
            target[frame] = lower[frame] + fraction * (upper[frame] - lower[frame])


@compiled
def moments(
    features: Array, is_counted: Array, means: Array, squares: Array
) -> tuple[float, float]:
    """Return two standard deviations of the counted frames: about each bin's own mean, and about
    the mean of all the bins.

    `means` and `squares` must start as zeros. Each bin's mean is left in `means`.
    """
    frames, bins = 0, len(means)
    for frame in range(len(features)):
        if is_counted[frame]:
            frames, row = frames + 1, features[frame]
            for column in range(bins):
                value = np.float64(row[column])
                means[column] += value
                squares[column] += value * value
    mean = mean_square = square_of_means = 0.0
    for column in range(bins):
        means[column] /= frames
        mean += means[column] / bins
        mean_square += squares[column] / (frames * bins)
        square_of_means += means[column] * means[column] / bins
    within_bins, overall = mean_square - square_of_means, mean_square - mean * mean
    return math.sqrt(max(within_bins, 0.0)), math.sqrt(max(overall, 0.0))


@compiled
def scale_and_shift(features: Array, gains: Array, offsets: Array, out: Array) -> None:
    """Apply a gain and then an offset to each bin."""
    for frame in range(len(features)):
        row, target = features[frame], out[frame]
        for column in range(len(row)):
            target[column] = row[column] * gains[column] + offsets[column]


@_fastmath
def follow_envelope(samples: Array, attack: float, release: float) -> Array:
    """Return the amplitude envelope. `attack` and `release` are the shares of the distance that it
    rises or falls in one sample."""
    levels, level = np.empty_like(samples), 0.0
    for i in range(len(samples)):
        distance = abs(samples[i]) - level
        level += distance * (attack if distance > 0 else release)
        levels[i] = level
    return levels


@_fastmath
def wsola(samples: Array, starts: Array, window: Array, tolerance: int) -> Array:
    """Change the tempo by waveform-similarity overlap-add (Verhelst and Roelands, 1993).

    The output has a grain every half window. Each comes from the position, within `tolerance` of
    its entry in `starts`, that best continues the grain before. `samples` must be padded for that.
    """
    hop = len(window) // 2
    out, chosen = np.zeros((len(starts) + 1) * hop, samples.dtype), starts[0]
    for grain in range(len(starts)):
        continuation, best = samples[chosen + hop : chosen + 2 * hop], -1e30
        for pos in range(starts[grain] - tolerance, starts[grain] + tolerance + 1 if grain else 0):
            candidate = samples[pos : pos + hop]
            similarity, energy = np.float32(0), np.float32(1e-9)
            for i in range(hop):
                similarity += candidate[i] * continuation[i]
                energy += candidate[i] * candidate[i]
            if similarity / np.sqrt(energy) > best:
                best, chosen = similarity / np.sqrt(energy), pos
        for i in range(len(window)):
            out[grain * hop + i] += window[i] * samples[chosen + i]
    return out


@with_cache(njit, nogil=True, fastmath={"reassoc", "contract"})
def polyphase_filter(samples: Array, starts: Array, filters: Array, phases: Array) -> Array:
    """Resample: output i applies `filters[phases[i]]` to the samples from `starts[i]` on."""
    outputs = np.empty(len(starts), np.float32)
    for i in range(len(starts)):
        window, weights, total = samples[starts[i] :], filters[phases[i]], np.float32(0)
        for tap in range(len(weights)):
            total += window[tap] * weights[tap]
        outputs[i] = total
    return outputs
