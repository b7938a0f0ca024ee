"""The loops of `lattice`."""

import math

from sonant.kernels.compiling import Array, compiled, inlined

NEVER = -1e30
_NEGLIGIBLE = -40.0


@inlined
def _add(first: float, second: float) -> float:
    high, gap = max(first, second), -abs(first - second)
    return high + math.log1p(math.exp(gap)) if gap > _NEGLIGIBLE and high > NEVER else high


@compiled
def forward_backward(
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
                waited = reached[t - 1, u] + own[t - 1, u, 0] if t else NEVER * (u > 0)
                wrote = reached[t, u - 1] + own[t, u - 1, 1] if u else NEVER
                reached[t, u] = _add(waited, wrote)
        total = totals[row] = reached[last, count] + own[last, count, 0]
        for u in range(count + 2):
            left[u] = 0.0 if u == count else NEVER
        for t in range(last, -1, -1):
            for u in range(count, -1, -1):
                waiting = own[t, u, 0] + left[u]
                writing = own[t, u, 1] + left[u + 1] if u < count else NEVER
                left[u], before = _add(waiting, writing), reached[t, u] - total
                if not before + left[u] < _NEGLIGIBLE:  # A NaN must get through.
                    shares[row, t, u, 0] = math.exp(max(before + waiting, 2 * _NEGLIGIBLE))
                    shares[row, t, u, 1] = math.exp(max(before + writing, 2 * _NEGLIGIBLE))
            shares[row, t, count, 1] = 0
