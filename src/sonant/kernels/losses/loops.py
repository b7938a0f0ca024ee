"""The loops of `ctc`. A table has a row for each frame and a column for each state, which are the
tokens and the blanks around them, with a margin on every side.

The loops of `lattice`.

The loops of `asg`, each over one utterance. `moves[to, from]` scores a change of state.

A sum over paths writes its gradient to `to_frames` and `to_moves`, which start as zeros.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from sonant.kernels import LANES
from sonant.kernels.runtime.jit import Array, compiled, inlined, with_cache
from sonant.kernels.runtime.simd import exp, load, maximum, store
from sonant.kernels.runtime.threads import parallel_for

_CTC_LOG_ZERO = np.float32(-1e30)
_SQRT3 = 3**0.5
_LOG_SQRT3 = float(np.log(_SQRT3))


@inlined
def _logsumexp3(first: Any, second: Any, third: Any) -> Any:
    most = maximum(maximum(first, second), third)
    sums = exp(first - most) + exp(second - most) + exp(third - most)
    z = (sums - _SQRT3) / (sums + _SQRT3)  # The sum is from 1 to 3, where this series is short.
    w = z * z
    series = 2 + w * (2 / 3 + w * (2 / 5 + w * (2 / 7 + w * (2 / 9 + w * (2 / 11)))))
    return most + (_LOG_SQRT3 + z * series)


@inlined
def _ctc_sweep(emitted: Array, frames: int, states: int, step: int, table: Array) -> None:
    """The log-probability of all the paths to each cell, from the start or else from the end."""
    t, end = 0 if step > 0 else frames + 1, LANES + states
    for row in range(frames + 2):
        for s in range(LANES):
            table[row, s] = table[row, end + s] = table[row, end + LANES + s] = _CTC_LOG_ZERO
    for s in range(LANES, end):
        table[t, s] = _CTC_LOG_ZERO
    table[t, LANES if step > 0 else end - 1] = 0
    for _ in range(frames):
        for s in range(LANES, end, LANES):
            skipped = load(table, t, s - 2 * step, LANES) + load(emitted, 0, s + 1 - step, LANES)
            paths = _logsumexp3(load(table, t, s, LANES), load(table, t, s - step, LANES), skipped)
            store(table, t + step, s, paths + load(emitted, t + step, s, LANES))
        t += step


@inlined
def _ctc_emissions(log_probs: Array, tokens: Array, blank: int, emitted: Array) -> None:
    """Row 0 has the cost of coming to each state from two before it."""
    end = LANES + 2 * len(tokens) + 1
    for s in range(end + 2 * LANES):
        emitted[0, s] = _CTC_LOG_ZERO
    for u in range(1, len(tokens)):
        emitted[0, LANES + 2 * u + 1] = 0 if tokens[u] != tokens[u - 1] else _CTC_LOG_ZERO
    for t in range(len(log_probs)):
        row, own = emitted[t + 1], log_probs[t]
        for u in range(len(tokens)):
            row[LANES + 2 * u], row[LANES + 2 * u + 1] = own[blank], own[tokens[u]]
        row[end - 1] = own[blank]
        for s in range(LANES):
            row[end + s] = _CTC_LOG_ZERO
        for s in range(LANES, end, LANES):
            store(emitted, t + 1, s, maximum(_CTC_LOG_ZERO, load(emitted, t + 1, s, LANES)))


@inlined
def _ctc_utterance_loss(
    log_probs: Array, tokens: Array, blank: int, gradient: Array, room: Array
) -> float:
    frames, states = len(log_probs), 2 * len(tokens) + 1
    emitted, before, after = room[0], room[1], room[2]
    _ctc_emissions(log_probs, tokens, blank, emitted)
    for step in (1, -1):
        _ctc_sweep(emitted, frames, states, step, before if step > 0 else after)
    every = np.logaddexp(after[1, LANES], after[1, LANES + 1])
    if every < _CTC_LOG_ZERO / 2:
        return np.inf
    for t in range(1, len(gradient) + 1):
        for s in range(LANES, LANES + states, LANES):
            through = load(before, t, s, LANES) + load(after, t, s, LANES)
            store(after, t, s, exp(through - load(emitted, t, s, LANES) - every))
        own, shares = gradient[t - 1], after[t]
        blanks = shares[LANES + states - 1]
        for u in range(len(tokens)):
            blanks += shares[LANES + 2 * u]
            own[tokens[u]] -= shares[LANES + 2 * u + 1]
        own[blank] -= blanks
    return -every


@parallel_for
def ctc_forward_backward(
    thread: int, b: int, _: int, log_probs: Array, frames: Array, tokens: Array, starts: Array,
    blank: int, out: Array, gradient: Array, room: Array,
) -> None:  # fmt: skip
    own, count = tokens[starts[b] : starts[b + 1]], frames[b]
    out[b] = _ctc_utterance_loss(
        log_probs[b, :count], own, blank, gradient[b, :count], room[thread]
    )


_LOG_ZERO = -1e30
_MIN_LOG_PROB = -40.0


@inlined
def _logaddexp(first: float, second: float) -> float:
    high, gap = max(first, second), -abs(first - second)
    return high + math.log1p(math.exp(gap)) if gap > _MIN_LOG_PROB and high > _LOG_ZERO else high


@compiled
def rnnt_forward_backward(
    moves: Array,  # (B, T, U + 1, 2)
    frames: Array,  # (B,)
    tokens: Array,  # (B,)
    reached: Array,  # (T, U + 1), room to work in
    left: Array,  # (U + 2,), the same
    totals: Array,  # (B,) is given each log-probability,
    shares: Array,  # (B, T, U + 1, 2), all 0, and the share of it that takes each move.
) -> None:
    for row in range(len(moves)):
        own, last, count = moves[row], frames[row] - 1, tokens[row]
        for t in range(last + 1):
            for u in range(count + 1):
                waited = reached[t - 1, u] + own[t - 1, u, 0] if t else _LOG_ZERO * (u > 0)
                wrote = reached[t, u - 1] + own[t, u - 1, 1] if u else _LOG_ZERO
                reached[t, u] = _logaddexp(waited, wrote)
        total = totals[row] = reached[last, count] + own[last, count, 0]
        for u in range(count + 2):
            left[u] = 0.0 if u == count else _LOG_ZERO
        for t in range(last, -1, -1):
            for u in range(count, -1, -1):
                waiting = own[t, u, 0] + left[u]
                writing = own[t, u, 1] + left[u + 1] if u < count else _LOG_ZERO
                left[u], before = _logaddexp(waiting, writing), reached[t, u] - total
                if not before + left[u] < _MIN_LOG_PROB:  # A NaN must get through.
                    shares[row, t, u, 0] = math.exp(max(before + waiting, 2 * _MIN_LOG_PROB))
                    shares[row, t, u, 1] = math.exp(max(before + writing, 2 * _MIN_LOG_PROB))
            shares[row, t, count, 1] = 0


_fastmath = with_cache(njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
_UNREACHED = -1e30
_MIN_POSTERIOR = 1e-100  # Smaller shares would end as denormal numbers, which are slow.


@_fastmath
def asg_full_connect(frames: Array, moves: Array, to_frames: Array, to_moves: Array) -> float:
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


@_fastmath
def asg_force_align(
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
        _logaddexp_row(
            scores[low:], stay[low:], enter[low:], is_max, joined[low:high], entered[t, low:]
        )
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
            posterior[i] = stayed + moved[i + 1] if stayed + moved[i + 1] > _MIN_POSTERIOR else 0.0
    to_frames[0, chain[0]] += posterior[0]
    for i in range(size):
        to_moves[chain[i], chain[i]] += stays[i]
        to_moves[chain[i], chain[i - 1]] += entries[i]
    return float(scores[size])


@_fastmath
def _logaddexp_row(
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


@_fastmath
def asg_viterbi(frames: Array, moves: Array) -> Array:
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
