"""CTC prefix scores (Graves, 2008), for a search that goes a token at a time.

A prefix's state is (2, T + 1): the probability that the first t frames spell it, ending in its last
token and ending in a blank. Both are divided by the prefix's own probability, ψ. That keeps them in
range with no logarithms, and makes the score of a next token one dot product.
"""

from numba import njit

from sonant.kernels.compiling import OPTIONS, Array, compiled, kept

LOWEST_LOG = -80.0
"""Emissions are raised to this, and states below the next are dropped, so no number is denormal."""
_NEGLIGIBLE = 1e-250


@compiled
def start(blanks: Array, frames: int, state: Array) -> None:
    """Of the empty prefix."""
    state[0, 0], state[1, 0] = 0.0, 1.0
    for t in range(frames):
        blank = state[1, t] * blanks[t]
        state[0, t + 1], state[1, t + 1] = 0.0, blank if blank > _NEGLIGIBLE else 0.0


@kept(njit, fastmath={"reassoc", "contract"}, **OPTIONS)
def gain(state: Array, heard: Array, frames: int, is_repeat: bool) -> float:
    """ψ(prefix + token) / ψ(prefix), where `heard` has the token's probability in each frame."""
    total, share = 0.0, 0.0 if is_repeat else 1.0
    for t in range(frames):
        total += (state[1, t] + share * state[0, t]) * heard[t]
    return total


@compiled
def ending(state: Array, frames: int) -> float:
    """The same for the end, which is never quite impossible."""
    return float(max(state[0, frames] + state[1, frames], _NEGLIGIBLE))


@compiled
def advance(
    state: Array, heard: Array, blanks: Array, frames: int, is_repeat: bool, new: Array
) -> float:
    """Write the state of prefix + token in `new`, and return its `gain`."""
    gained = gain(state, heard, frames, is_repeat)
    share, scale = 0.0 if is_repeat else 1.0, 1 / gained if gained > 0 else 0.0
    token = blank = new[0, 0] = new[1, 0] = 0.0
    for t in range(frames):
        entering = (state[1, t] + share * state[0, t]) * scale
        token, blank = (token + entering) * heard[t], (blank + token) * blanks[t]
        token, blank = token if token > _NEGLIGIBLE else 0.0, blank if blank > _NEGLIGIBLE else 0.0
        new[0, t + 1], new[1, t + 1] = token, blank
    return float(gained)
