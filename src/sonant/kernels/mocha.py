"""The loops of `monotonic`. Every array is (N, T), and those that are written start at 0."""

import math

from sonant.kernels.runtime.jit import Array, compiled, inlined

_FLUSH_BELOW = 1e-18  # Smaller numbers would soon be subnormal, and slow all that follows.


@inlined
def _flush_to_zero(value: float) -> float:
    return 0.0 if abs(value) < _FLUSH_BELOW else value


@compiled
def mocha_forward(
    stops: Array,
    energies: Array,
    previous: Array,
    reached: Array,  # The chance that the scan gets to a frame.
    shares: Array,  # (N, T, window): the softmax that ends at a frame, counted backwards.
    alignment: Array,
    weights: Array,
) -> None:
    for row in range(len(stops)):
        chance = 0.0
        for t in range(stops.shape[1]):
            chance = reached[row, t] = _flush_to_zero(chance + previous[row, t])
            alignment[row, t] = _flush_to_zero(chance * stops[row, t])
            chance *= 1 - stops[row, t]
            size, top, total = min(shares.shape[2], t + 1), energies[row, t], 0.0
            for back in range(size):
                top = max(top, energies[row, t - back])
            for back in range(size):
                shares[row, t, back] = _flush_to_zero(math.exp(energies[row, t - back] - top))
                total += shares[row, t, back]
            for back in range(size):
                shares[row, t, back] /= total
                weights[row, t - back] += _flush_to_zero(alignment[row, t] * shares[row, t, back])


@compiled
def mocha_backward(
    stops: Array,
    reached: Array,
    shares: Array,
    from_alignment: Array,
    from_weights: Array,
    to_stops: Array,
    to_energies: Array,
    to_previous: Array,
) -> None:
    for row in range(len(stops)):
        passing = 0.0  # The worth of going on to the next frame.
        for t in range(stops.shape[1] - 1, -1, -1):
            size, mean = min(shares.shape[2], t + 1), 0.0
            for back in range(size):
                mean += shares[row, t, back] * from_weights[row, t - back]
            for back in range(size):
                weight = stops[row, t] * reached[row, t] * shares[row, t, back]
                to_energies[row, t - back] += _flush_to_zero(
                    weight * (from_weights[row, t - back] - mean)
                )
            gain = from_alignment[row, t] + mean - passing
            to_stops[row, t] = _flush_to_zero(reached[row, t] * gain)
            passing = to_previous[row, t] = _flush_to_zero(passing + stops[row, t] * gain)
