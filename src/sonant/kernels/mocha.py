"""The expected alignment of monotonic chunkwise attention (MoChA; Chiu and Raffel, 2018), and its
gradient. `model/decoders/attention` has the PyTorch version.

Arrays are (N, T) unless noted. Outputs must start as zeros. A name that begins with `d_` is a
gradient.
"""

import math

from sonant.kernels.runtime.jit import Array, compiled, inlined

_FLUSH_BELOW = 1e-18  # Smaller numbers would soon be subnormal, and slow all that follows.


@inlined
def _flush(value: float) -> float:
    """Return the value, or zero if it is tiny."""
    return 0.0 if abs(value) < _FLUSH_BELOW else value


@compiled
def mocha_forward(
    p_stop: Array,  # The probability that the scan stops at a frame, once it is there.
    energies: Array,  # The logits of the soft attention within a chunk.
    previous: Array,  # The alignment of the previous decoder step.
    reached: Array,  # Output: the probability that the scan gets to a frame.
    softmax: Array,  # Output (N, T, window): over the chunk that ends at a frame, backwards.
    alignment: Array,
    weights: Array,
) -> None:
    """Compute where this decoder step's scan stops (`alignment`), and the attention `weights`."""
    for row in range(len(p_stop)):
        prob = 0.0
        for t in range(p_stop.shape[1]):
            prob = reached[row, t] = _flush(prob + previous[row, t])
            alignment[row, t] = _flush(prob * p_stop[row, t])
            prob *= 1 - p_stop[row, t]
            size, peak, total = min(softmax.shape[2], t + 1), energies[row, t], 0.0
            for k in range(size):
                peak = max(peak, energies[row, t - k])
            for k in range(size):
                softmax[row, t, k] = _flush(math.exp(energies[row, t - k] - peak))
                total += softmax[row, t, k]
            for k in range(size):
                softmax[row, t, k] /= total
                weights[row, t - k] += _flush(alignment[row, t] * softmax[row, t, k])


@compiled
def mocha_backward(
    p_stop: Array,
    reached: Array,
    softmax: Array,
    d_alignment: Array,
    d_weights: Array,
    d_stop: Array,
    d_energies: Array,
    d_previous: Array,
) -> None:
    """Compute the gradients of the three inputs of `mocha_forward`, from those of its outputs."""
    for row in range(len(p_stop)):
        d_next = 0.0  # The gradient of the probability of reaching the next frame.
        for t in range(p_stop.shape[1] - 1, -1, -1):
            size, mean = min(softmax.shape[2], t + 1), 0.0
            for k in range(size):
                mean += softmax[row, t, k] * d_weights[row, t - k]
            for k in range(size):
                weight = p_stop[row, t] * reached[row, t] * softmax[row, t, k]
                d_energies[row, t - k] += _flush(weight * (d_weights[row, t - k] - mean))
            d_prob = d_alignment[row, t] + mean - d_next
            d_stop[row, t] = _flush(reached[row, t] * d_prob)
            d_next = d_previous[row, t] = _flush(d_next + p_stop[row, t] * d_prob)
