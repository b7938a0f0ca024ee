"""The loops of `asg`, each over one utterance. `moves[to, from]` scores a change of state.

A sum over paths writes its gradient to `to_frames` and `to_moves`, which start as zeros.
"""

import math

import numpy as np
from numba import njit

from sonant.kernels.compiling import Array

_compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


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
    scores, total = frames[0].astype(np.float64), 0.0
    for t in range(length):
        for n in range(size if t else 0):
            reach = 0.0
            for m in range(size):
                reach += weights[n, m] * shares[t - 1, m]
            sums[t, n], scores[n] = reach, math.log(reach) + peaks[n] + frames[t, n]
        best = scores.max()
        total += best
        for n in range(size):
            shares[t, n] = math.exp(scores[n] - best)
    mass = shares[length - 1].sum()
    posterior, pulled, counts = shares[length - 1] / mass, np.empty(size), np.zeros((size, size))
    for t in range(length - 1, 0, -1):
        pulled[:] = 0
        for n in range(size):
            to_frames[t, n] = posterior[n]
            ratio = posterior[n] / max(sums[t, n], 1e-300)
            for m in range(size):
                pulled[m] += ratio * weights[n, m]
                counts[n, m] += ratio * shares[t - 1, m]
        for m in range(size):
            posterior[m] = pulled[m] * shares[t - 1, m]
    for n in range(size):
        to_frames[0, n] = posterior[n]
        for m in range(size):
            to_moves[n, m] = counts[n, m] * weights[n, m]
    return total + math.log(mass)


@_compiled
def follow_chain(
    frames: Array, moves: Array, chain: Array, is_max: bool, to_frames: Array, to_moves: Array
) -> float:
    """Over the paths that go through `chain` in order. There must be a frame for each state."""
    length, size = len(frames), len(chain)
    stay, enter, scores = np.empty(size), np.zeros(size), np.full(size, -np.inf)
    for i in range(size):
        stay[i], enter[i] = moves[chain[i], chain[i]], moves[chain[i], chain[i - 1]]
    entered = np.empty((length, size))  # The share of each cell that came from the state before.
    scores[0] = frames[0, chain[0]]
    for t in range(1, length):
        for i in range(min(t, size - 1), max(size - length + t, 0) - 1, -1):
            stayed, came = scores[i] + stay[i], scores[i - 1] + enter[i] if i else -np.inf
            less = 0.0 if is_max else math.exp(-abs(stayed - came))
            entered[t, i] = (1.0 if came > stayed else less) / (1 + less)
            scores[i] = max(stayed, came) + math.log(1 + less) + frames[t, chain[i]]
    posterior, stays, entries = np.zeros(size), np.zeros(size), np.zeros(size)
    posterior[size - 1] = 1
    for t in range(length - 1, 0, -1):
        for i in range(max(size - length + t, 0), min(t, size - 1) + 1):
            to_frames[t, chain[i]] += posterior[i]
            moved = posterior[i] * entered[t, i]
            posterior[i] -= moved
            posterior[i - 1] += moved  # Nothing moves into the first state.
            stays[i], entries[i] = stays[i] + posterior[i], entries[i] + moved
    to_frames[0, chain[0]] += posterior[0]
    for i in range(size):
        to_moves[chain[i], chain[i]] += stays[i]
        to_moves[chain[i], chain[i - 1]] += entries[i]
    return float(scores[size - 1])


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
