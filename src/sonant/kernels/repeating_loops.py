"""Telling a decoder that is stuck from speech that repeats itself.

A token is stale if it was written before, after the same two tokens and with the attention's peak
on the same frame. A search can steer round any test for an exact period, but not round this.
"""

from sonant.kernels.compiling import Array, compiled, inlined

_RECENT, _FEWEST_FRESH = 20, 5


@inlined
def _is_stale(trail: Array, at: int) -> bool:
    for before in range(2, at):
        is_same = trail[before, 1] == trail[at, 1]
        for back in range(3 * is_same):
            is_same &= trail[before - back, 0] == trail[at - back, 0]
        if is_same:
            return True
    return False


@compiled
def looped(trail: Array, length: int) -> int:
    """If nearly all the recent tokens are stale, how many to drop to be rid of those; or else 0.
    Each of the first `length` rows of `trail` begins with a token and its peak."""
    fresh = surplus = 0
    for back in range(1, _RECENT + 1):
        if back <= length and _is_stale(trail, length - back):
            surplus = back
        elif (fresh := fresh + 1) == _FEWEST_FRESH:
            return 0
    return surplus
