"""The loops of `asg`, each over one utterance. `moves[to, from]` scores a change of state.

A sum over paths writes its gradient to `to_frames` and `to_moves`, which start as zeros.
"""

import math

import numpy as np
from numba import njit

from sonant.kernels.compiling import Array, kept

_compiled = kept(njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
_UNREACHED = -1e30
_NEGLIGIBLE = 1e-100  # Smaller shares would end as denormal numbers, which are slow.


@_compiled
def sum_all(frames: Array, moves: Array, to_frames: Array, to_moves: Array) -> float:
    """Each frame's sums are one product of a matrix and a vector, and not a logarithm a cell.
    The price is that a state over 700 below the frame's best counts as impossible."""
    length, size = frames.shape
    peaks, weights = np.empty(size), np.empty((size, size))
    for n in range(size):
        peaks[n] = moves[n].max()
        for m in range(size):
            weights[n, m] = math.exp(moves[n, m] - peaks[n])
    shares, sums = np.empty((length, size)), np.empty((length, size))
    scores, total, outward = np.empty(size), 0.0, weights.T.copy()
    for t in range(length):
        reach, best, mass = sums[t], -np.inf, 0.0
        reach[:] = t == 0
        for m in range(size if t else 0):
            share, row = shares[t - 1, m], outward[m]
            for n in range(size):
                reach[n] += share * row[n]
        for n in range(size):
            scores[n] = frames[t, n] + peaks[n] * (t > 0) if reach[n] else -np.inf
            best = max(best, scores[n])
        for n in range(size):
            shares[t, n] = reach[n] * math.exp(scores[n] - best)
            mass += shares[t, n]
        total += best + math.log(mass)
        for n in range(size):
            shares[t, n] /= mass
    posterior, pulled, ratios = shares[length - 1].copy(), np.empty(size), np.zeros((length, size))
    for t in range(length - 1, 0, -1):
        pulled[:] = 0
        for n in range(size):
            to_frames[t, n] = posterior[n]
            ratio, row = posterior[n] / max(sums[t, n], 1e-300), weights[n]
            ratios[t, n] = ratio
            for m in range(size):
                pulled[m] += ratio * row[m]
        for m in range(size):
            posterior[m] = pulled[m] * shares[t - 1, m]
    arrivals, departures = ratios[1:].T.copy(), shares[:-1].T.copy()  # (size, length - 1)
    for n in range(size):
        to_frames[0, n] = posterior[n]
        for m in range(size):
            count = 0.0
            for t in range(length - 1):
                count += arrivals[n, t] * departures[m, t]
            to_moves[n, m] = count * weights[n, m]
    return total


@_compiled
def follow_chain(
    frames: Array, moves: Array, chain: Array, is_max: bool, to_frames: Array, to_moves: Array
) -> float:
    """Over the paths that go through `chain` in order. There must be a frame for each state."""
    length, size = len(frames), len(chain)
    stay, enter = np.empty(size), np.zeros(size)
    for i in range(size):
        stay[i], enter[i] = moves[chain[i], chain[i]], moves[chain[i], chain[i - 1]]
    scores, joined = np.full(size + 1, _UNREACHED), np.empty(size)  # The first is before the chain.
    entered = np.zeros((length, size))  # The share of each cell that came from the state before.
    scores[1] = frames[0, chain[0]]
    for t in range(1, length):
        low, high = max(size - length + t, 0), min(t + 1, size)
        _join(scores[low:], stay[low:], enter[low:], is_max, joined[low:high], entered[t, low:])
        for i in range(np.uint64(low), np.uint64(high)):
            scores[1:][i] = joined[i] + frames[t, np.uint64(chain[i])]
    posterior, moved = np.zeros(size), np.zeros(size + 1)
    posterior[size - 1], stays, entries = 1, np.zeros(size), np.zeros(size)
    for t in range(length - 1, 0, -1):
        for i in range(np.uint64(max(size - length + t, 0)), np.uint64(min(t + 1, size))):
            to_frames[t, np.uint64(chain[i])] += posterior[i]
        for i in range(size):
            moved[i] = posterior[i] * entered[t, i]
        for i in range(size):
            stayed = posterior[i] - moved[i]
            stays[i], entries[i] = stays[i] + stayed, entries[i] + moved[i]
            posterior[i] = stayed + moved[i + 1] if stayed + moved[i + 1] > _NEGLIGIBLE else 0.0
    to_frames[0, chain[0]] += posterior[0]
    for i in range(size):
        to_moves[chain[i], chain[i]] += stays[i]
        to_moves[chain[i], chain[i - 1]] += entries[i]
    return float(scores[size])


@_compiled
def _join(
    scores: Array, stay: Array, enter: Array, is_max: bool, joined: Array, entered: Array
) -> None:
    """log(e^a + e^b) for a row of cells. The library's exp and log take one number at a time, so
    these are their series, which compile to vector instructions and are good to 1e-10."""
    for i in range(0 if is_max else len(joined)):  # The lesser over the greater, as (e^x)^128.
        x = -min(abs(scores[i + 1] + stay[i] - (scores[i] + enter[i])), 40.0) / 128
        y = x * x
        even = 1 + y * (1 / 2 + y * (1 / 24 + y * (1 / 720 + y * (1 / 40_320))))
        less = even + x * (1 + y * (1 / 6 + y * (1 / 120 + y * (1 / 5040))))
        for _ in range(7):
            less *= less
        entered[i] = less
    for i in range(len(joined)):  # log(1 + less) is 2 atanh(z).
        stayed, came, less = scores[i + 1] + stay[i], scores[i] + enter[i], entered[i]
        inverse, even, odd = 1 / ((1 + less) * (2 + less)), 0.0, 0.0
        z = less * (1 + less) * inverse
        y = z * z
        for term in range(17, 0, -4):
            even, odd = even * (y * y) + 2 / term, odd * (y * y) + 2 / (term + 2)
        joined[i] = max(stayed, came) + z * (even + y * odd)
        entered[i] = (1.0 if came > stayed else less) * (2 + less) * inverse


@_compiled
def best_path(frames: Array, moves: Array) -> Array:
    length, size = frames.shape
    came_from, scores = np.zeros((length, size), np.int32), frames[0].astype(np.float64)
    for t in range(1, length):
        before = scores.copy()
        for n in range(size):
            best = -np.inf
            for m in range(size):
                if before[m] + moves[n, m] > best:
                    best, came_from[t, n] = before[m] + moves[n, m], m
            scores[n] = best + frames[t, n]
    path = np.empty(length, np.int64)
    path[length - 1] = scores.argmax()
    for t in range(length - 1, 0, -1):
        path[t - 1] = came_from[t, path[t]]
    return path
