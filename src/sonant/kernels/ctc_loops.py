"""The loops of `ctc`. A table has a row for each frame and a column for each state, which are the
tokens and the blanks around them, with a margin on every side."""

from typing import Any

import numpy as np

from sonant.kernels import LANES
from sonant.kernels.compiling import Array, inlined
from sonant.kernels.lanes import exp, larger, load, store
from sonant.kernels.threads import in_parallel

_NEVER = np.float32(-1e30)
_ROOT = 3**0.5
_LOG_ROOT = float(np.log(_ROOT))


@inlined
def _log_sum(first: Any, second: Any, third: Any) -> Any:
    most = larger(larger(first, second), third)
    sums = exp(first - most) + exp(second - most) + exp(third - most)
    z = (sums - _ROOT) / (sums + _ROOT)  # The sum is from 1 to 3, where this series is short.
    w = z * z
    series = 2 + w * (2 / 3 + w * (2 / 5 + w * (2 / 7 + w * (2 / 9 + w * (2 / 11)))))
    return most + (_LOG_ROOT + z * series)


@inlined
def _sweep(emitted: Array, frames: int, states: int, step: int, table: Array) -> None:
    """The log-probability of all the paths to each cell, from the start or else from the end."""
    t, end = 0 if step > 0 else frames + 1, LANES + states
    for row in range(frames + 2):
        for s in range(LANES):
            table[row, s] = table[row, end + s] = table[row, end + LANES + s] = _NEVER
    for s in range(LANES, end):
        table[t, s] = _NEVER
    table[t, LANES if step > 0 else end - 1] = 0
    for _ in range(frames):
        for s in range(LANES, end, LANES):
            skipped = load(table, t, s - 2 * step, LANES) + load(emitted, 0, s + 1 - step, LANES)
            paths = _log_sum(load(table, t, s, LANES), load(table, t, s - step, LANES), skipped)
            store(table, t + step, s, paths + load(emitted, t + step, s, LANES))
        t += step


@inlined
def _emit(log_probs: Array, tokens: Array, blank: int, emitted: Array) -> None:
    """Row 0 has the cost of coming to each state from two before it."""
    end = LANES + 2 * len(tokens) + 1
    for s in range(end + 2 * LANES):
        emitted[0, s] = _NEVER
    for u in range(1, len(tokens)):
        emitted[0, LANES + 2 * u + 1] = 0 if tokens[u] != tokens[u - 1] else _NEVER
    for t in range(len(log_probs)):
        row, own = emitted[t + 1], log_probs[t]
        for u in range(len(tokens)):
            row[LANES + 2 * u], row[LANES + 2 * u + 1] = own[blank], own[tokens[u]]
        row[end - 1] = own[blank]
        for s in range(LANES):
            row[end + s] = _NEVER
        for s in range(LANES, end, LANES):
            store(emitted, t + 1, s, larger(_NEVER, load(emitted, t + 1, s, LANES)))


@inlined
def _loss(log_probs: Array, tokens: Array, blank: int, gradient: Array, room: Array) -> float:
    frames, states = len(log_probs), 2 * len(tokens) + 1
    emitted, before, after = room[0], room[1], room[2]
    _emit(log_probs, tokens, blank, emitted)
    for step in (1, -1):
        _sweep(emitted, frames, states, step, before if step > 0 else after)
    every = np.logaddexp(after[1, LANES], after[1, LANES + 1])
    if every < _NEVER / 2:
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


@in_parallel
def losses(
    thread: int, b: int, _: int, log_probs: Array, frames: Array, tokens: Array, starts: Array,
    blank: int, out: Array, gradient: Array, room: Array,
) -> None:  # fmt: skip
    own, count = tokens[starts[b] : starts[b + 1]], frames[b]
    out[b] = _loss(log_probs[b, :count], own, blank, gradient[b, :count], room[thread])
