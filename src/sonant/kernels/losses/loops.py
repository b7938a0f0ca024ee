"""The compiled forward-backward algorithms of the RNN-T and ASG losses.

`rnnt_loss` and `asg_loss` wrap them for autograd. Each computes the gradient along with the loss.

The ASG kernels take one utterance's `emissions` (T, K) and `transitions[to, from]` (K, K), and
write their gradients to arrays that must start as zeros.
"""

import math

import numpy as np
from numba import njit

from sonant.kernels.runtime.jit import Array, compiled, inlined, with_cache

_LOG_ZERO = -1e30
_MIN_LOG_PROB = -40.0  # RNN-T ignores whatever is this far below the total.
_MIN_POSTERIOR = 1e-100  # Smaller ASG posteriors would end as subnormal numbers, which are slow.

_fastmath = with_cache(njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@inlined
def _logaddexp(first: float, second: float) -> float:
    high, gap = max(first, second), -abs(first - second)
    return high + math.log1p(math.exp(gap)) if gap > _MIN_LOG_PROB and high > _LOG_ZERO else high


@compiled
def rnnt_forward_backward(
    log_probs: Array,  # (B, T, U + 1, 2): of the blank, and of the next token
    lengths: Array,  # (B,)
    target_lengths: Array,  # (B,)
    alpha: Array,  # Scratch (T, U + 1)
    beta: Array,  # Scratch (U + 2,), for one frame at a time
    totals: Array,  # Output (B,)
    posteriors: Array,  # Output (B, T, U + 1, 2), which must start as zeros
) -> None:
    """Compute each utterance's RNN-T log-likelihood, and the posterior of each arc."""
    for row in range(len(log_probs)):
        arcs, last, count = log_probs[row], lengths[row] - 1, target_lengths[row]
        for t in range(last + 1):
            for u in range(count + 1):
                by_blank = alpha[t - 1, u] + arcs[t - 1, u, 0] if t else _LOG_ZERO * (u > 0)
                by_token = alpha[t, u - 1] + arcs[t, u - 1, 1] if u else _LOG_ZERO
                alpha[t, u] = _logaddexp(by_blank, by_token)
        total = totals[row] = alpha[last, count] + arcs[last, count, 0]
        for u in range(count + 2):
            beta[u] = 0.0 if u == count else _LOG_ZERO
        for t in range(last, -1, -1):
            for u in range(count, -1, -1):
                blank = arcs[t, u, 0] + beta[u]
                emit = arcs[t, u, 1] + beta[u + 1] if u < count else _LOG_ZERO
                beta[u], prefix = _logaddexp(blank, emit), alpha[t, u] - total
                if not prefix + beta[u] < _MIN_LOG_PROB:  # A NaN must get through.
                    posteriors[row, t, u, 0] = math.exp(max(prefix + blank, 2 * _MIN_LOG_PROB))
                    posteriors[row, t, u, 1] = math.exp(max(prefix + emit, 2 * _MIN_LOG_PROB))
            posteriors[row, t, count, 1] = 0


@_fastmath
def asg_full_connect(
    emissions: Array, transitions: Array, d_emissions: Array, d_transitions: Array
) -> float:
    """Return the log-sum of the scores of all paths, which is the denominator of ASG.

    Each frame's sums are one matrix-vector product, and not a logarithm for each cell. The price is
    that a state over 700 below the frame's best counts as impossible.
    """
    length, size = emissions.shape
    peaks, weights = np.empty(size), np.empty((size, size))
    for n in range(size):
        peaks[n] = transitions[n].max()
        for m in range(size):
            weights[n, m] = math.exp(transitions[n, m] - peaks[n])
    # The forward pass, in which each frame's α is normalised to sum to 1.
    alpha, sums = np.empty((length, size)), np.empty((length, size))
    scores, total, weights_t = np.empty(size), 0.0, weights.T.copy()
    for t in range(length):
        incoming, best, mass = sums[t], -np.inf, 0.0
        incoming[:] = t == 0
        for m in range(size if t else 0):
            prob, row = alpha[t - 1, m], weights_t[m]
            for n in range(size):
                incoming[n] += prob * row[n]
        for n in range(size):
            scores[n] = emissions[t, n] + peaks[n] * (t > 0) if incoming[n] else -np.inf
            best = max(best, scores[n])
        for n in range(size):
            alpha[t, n] = incoming[n] * math.exp(scores[n] - best)
            mass += alpha[t, n]
        total += best + math.log(mass)
        for n in range(size):
            alpha[t, n] /= mass
    # The backward pass.
    posterior, beta, ratios = alpha[length - 1].copy(), np.empty(size), np.zeros((length, size))
    for t in range(length - 1, 0, -1):
        beta[:] = 0
        for n in range(size):
            d_emissions[t, n] = posterior[n]
            ratio, row = posterior[n] / max(sums[t, n], 1e-300), weights[n]
            ratios[t, n] = ratio
            for m in range(size):
                beta[m] += ratio * row[m]
        for m in range(size):
            posterior[m] = beta[m] * alpha[t - 1, m]
    arrivals, departures = ratios[1:].T.copy(), alpha[:-1].T.copy()  # (size, length - 1)
    for n in range(size):
        d_emissions[0, n] = posterior[n]
        for m in range(size):
            count = 0.0
            for t in range(length - 1):
                count += arrivals[n, t] * departures[m, t]
            d_transitions[n, m] = count * weights[n, m]
    return total


@_fastmath
def asg_force_align(
    emissions: Array,
    transitions: Array,
    chain: Array,
    is_max: bool,
    d_emissions: Array,
    d_transitions: Array,
) -> float:
    """Return the log-sum of the scores of the paths through the states of `chain`, in order, or
    with `is_max`, the best score. This is the numerator of ASG. There must be a frame for each
    state."""
    length, size = len(emissions), len(chain)
    stay, enter = np.empty(size), np.zeros(size)
    for i in range(size):
        stay[i], enter[i] = transitions[chain[i], chain[i]], transitions[chain[i], chain[i - 1]]
    scores, joined = np.full(size + 1, _LOG_ZERO), np.empty(size)  # The first is before the chain.
    entered = np.zeros((length, size))  # The share of each cell that came from the state before.
    scores[1] = emissions[0, chain[0]]
    for t in range(1, length):
        low, high = max(size - length + t, 0), min(t + 1, size)
        _logaddexp_row(
            scores[low:], stay[low:], enter[low:], is_max, joined[low:high], entered[t, low:]
        )
        for i in range(np.uint64(low), np.uint64(high)):
            scores[1:][i] = joined[i] + emissions[t, np.uint64(chain[i])]
    posterior, moved = np.zeros(size), np.zeros(size + 1)
    posterior[size - 1], stays, entries = 1, np.zeros(size), np.zeros(size)
    for t in range(length - 1, 0, -1):
        for i in range(np.uint64(max(size - length + t, 0)), np.uint64(min(t + 1, size))):
            d_emissions[t, np.uint64(chain[i])] += posterior[i]
        for i in range(size):
            moved[i] = posterior[i] * entered[t, i]
        for i in range(size):
            stayed = posterior[i] - moved[i]
            stays[i], entries[i] = stays[i] + stayed, entries[i] + moved[i]
            posterior[i] = stayed + moved[i + 1] if stayed + moved[i + 1] > _MIN_POSTERIOR else 0.0
    d_emissions[0, chain[0]] += posterior[0]
    for i in range(size):
        d_transitions[chain[i], chain[i]] += stays[i]
        d_transitions[chain[i], chain[i - 1]] += entries[i]
    return float(scores[size])


@_fastmath
def _logaddexp_row(
    scores: Array, stay: Array, enter: Array, is_max: bool, joined: Array, entered: Array
) -> None:
    """Advance a row of cells by one frame: `joined` is the log-sum of staying and of entering, and
    `entered` is the share that entered.

    The library's exp and log take one number at a time. These are their series, which compile to
    SIMD instructions and are accurate to 1e-10.
    """
    for i in range(0 if is_max else len(joined)):  # The lesser over the greater, as (e^x)^128.
        x = -min(abs(scores[i + 1] + stay[i] - (scores[i] + enter[i])), 40.0) / 128
        y = x * x
        even = 1 + y * (1 / 2 + y * (1 / 24 + y * (1 / 720 + y * (1 / 40_320))))
        ratio = even + x * (1 + y * (1 / 6 + y * (1 / 120 + y * (1 / 5040))))
        for _ in range(7):
            ratio *= ratio
        entered[i] = ratio
    for i in range(len(joined)):  # log(1 + ratio) is 2 atanh(z).
        stayed, came, ratio = scores[i + 1] + stay[i], scores[i] + enter[i], entered[i]
        inverse, even, odd = 1 / ((1 + ratio) * (2 + ratio)), 0.0, 0.0
        z = ratio * (1 + ratio) * inverse
        y = z * z
        for term in range(17, 0, -4):
            even, odd = even * (y * y) + 2 / term, odd * (y * y) + 2 / (term + 2)
        joined[i] = max(stayed, came) + z * (even + y * odd)
        entered[i] = (1.0 if came > stayed else ratio) * (2 + ratio) * inverse


@_fastmath
def asg_viterbi(emissions: Array, transitions: Array) -> Array:
    """Return the state of each frame (T,) on the best of all paths."""
    length, size = emissions.shape
    backpointers, scores = np.zeros((length, size), np.int32), emissions[0].astype(np.float64)
    for t in range(1, length):
        previous = scores.copy()
        for n in range(size):
            best = -np.inf
            for m in range(size):
                if previous[m] + transitions[n, m] > best:
                    best, backpointers[t, n] = previous[m] + transitions[n, m], m
            scores[n] = best + emissions[t, n]
    path = np.empty(length, np.int64)
    path[length - 1] = scores.argmax()
    for t in range(length - 1, 0, -1):
        path[t - 1] = backpointers[t, path[t]]
    return path
