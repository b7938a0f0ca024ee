"""Telling a decoder that is stuck from speech that repeats itself."""

from sonant.kernels.compiling import Array, compiled

_COPIES, _FEWEST_TOKENS = 3, 8
_FRAMES_A_TOKEN = 0.25


@compiled
def looped(trail: Array, length: int) -> int:
    """If the last tokens are the same few three times over, while the attention has not moved on,
    how many come after the first copy. Each row of `trail` begins with a token and its peak."""
    for period in range(1, length // _COPIES + 1):
        span = max(_COPIES, -(-_FEWEST_TOKENS // period)) * period
        first = at = length - span
        while 0 <= at < length - period and trail[at, 0] == trail[at + period, 0]:
            at += 1
        if at == length - period:
            moved = 0.0  # From the first copy to the last, summed over a copy's tokens.
            for offset in range(period):
                moved += trail[at + offset, 1] - trail[first + offset, 1]
            if abs(moved) < _FRAMES_A_TOKEN * (span - period) * period:
                return span - period
    return 0
