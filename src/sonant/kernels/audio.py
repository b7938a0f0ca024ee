"""The passes over an utterance's features that its augmentation makes.

Augmentation runs on one thread while the others wait. In NumPy these passes took a tenth of a small
model's update, mostly in the overhead of many short operations.

The two parts of the sound effects in which each step depends on the one before.

The loop of `audio.running.Resampler`.
"""

import math

import numpy as np
from numba import njit

from sonant.kernels.runtime.jit import Array, compiled, with_cache


@compiled
def positions_at_pace(paces: Array, last: int, out: Array) -> None:
    """Fill `out` with positions from 0 to `last`. The steps between them are in proportion to
    straight lines through the `paces`, of which there are at least two, evenly spaced."""
    out[0] = 0
    for frame in range(1, len(out)):
        place = frame * ((len(paces) - 1) / (len(out) - 1))
        knot = min(int(place), len(paces) - 2)
        pace = paces[knot] + (place - knot) * (paces[knot + 1] - paces[knot])
        out[frame] = out[frame - 1] + pace
    total = out[len(out) - 1]
    for frame in range(1, len(out)):
        out[frame] = min(out[frame] * (last / total), last)


@compiled
def interpolate_frames(features: Array, positions: Array, out: Array) -> None:
    """Read each row of `out` (N, F) at its position between the frames of `features` (T, F)."""
    for frame in range(len(out)):
        below = int(positions[frame])
        lower, upper = features[below], features[min(below + 1, len(features) - 1)]
        fraction, row = np.float32(positions[frame] - below), out[frame]
        for column in range(len(row)):
            row[column] = lower[column] + fraction * (upper[column] - lower[column])


@compiled
def interpolate_bins(features: Array, positions: Array, out: Array) -> None:
    """Read each column of `out` (T, F) at its position between the bins of `features` (T, F)."""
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
    """Over the frames that are counted, the deviation from each bin's mean and from the mean of
    all bins. The first are left in `means`, which starts as zeros, as does `squares`."""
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
    within_bins, in_all = mean_square - square_of_means, mean_square - mean * mean
    return math.sqrt(max(within_bins, 0.0)), math.sqrt(max(in_all, 0.0))


@compiled
def scale_and_shift(features: Array, gains: Array, offsets: Array, out: Array) -> None:
    """Apply a gain and then an offset to each bin."""
    for frame in range(len(features)):
        row, target = features[frame], out[frame]
        for column in range(len(row)):
            target[column] = row[column] * gains[column] + offsets[column]


_fastmath = with_cache(njit, nogil=True, fastmath=True)


@_fastmath
def follow_envelope(samples: Array, attack: float, release: float) -> Array:
    """The envelope. Each rate is the share of the distance that it moves in one sample."""
    levels, level = np.empty_like(samples), 0.0
    for at in range(len(samples)):
        distance = abs(samples[at]) - level
        level += distance * (attack if distance > 0 else release)
        levels[at] = level
    return levels


@_fastmath
def wsola(samples: Array, starts: Array, window: Array, reach: int) -> Array:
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


@with_cache(njit, nogil=True, fastmath={"reassoc", "contract"})
def polyphase_filter(samples: Array, starts: Array, filters: Array, phases: Array) -> Array:
    outputs = np.empty(len(starts), np.float32)
    for at in range(len(starts)):
        window, weights, total = samples[starts[at] :], filters[phases[at]], np.float32(0)
        for tap in range(len(weights)):
            total += window[tap] * weights[tap]
        outputs[at] = total
    return outputs
