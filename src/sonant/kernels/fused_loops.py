"""The loops of `fused`. Each thread takes a range of the frames, a block at a time, so that what
one step writes is still in its cache for the next.

A vector of parameters comes as one row. A name that starts with `to_` is a gradient. Those of
parameters, and `room` to work in, have a first axis for the threads.
"""

import math
from typing import Any

import numpy as np
from numba import prange

from sonant.kernels import LANES
from sonant.kernels.compiling import Array, compiled, whole
from sonant.kernels.lanes import add_to, inlined, load, sigmoid, store, total, zeros
from sonant.kernels.product_loops import ROWS, product
from sonant.kernels.threads import in_parallel

BLOCK = 16 * ROWS
_EPSILON = 1e-5


@inlined
def _share(count: int, part: int, parts: int) -> tuple[int, int]:
    size = ROWS * -(-count // (ROWS * parts))
    first = size * whole(part)
    return min(first, count), min(first + size, count)


@inlined
def _moments(x: Array, t: int) -> tuple[Any, Any]:
    """A frame's mean, and the inverse of its deviation."""
    sums = squares = zeros(LANES)
    share = np.float32(1 / x.shape[1])
    for d in range(0, x.shape[1], LANES):
        sums += load(x, t, d, LANES)
    mean = total(sums) * share
    for d in range(0, x.shape[1], LANES):
        centred = load(x, t, d, LANES) - mean
        squares += centred * centred
    return mean, np.float32(1) / math.sqrt(total(squares) * share + np.float32(_EPSILON))


@compiled
def _normalise(x: Array, gain: Array, shift: Array, out: Array) -> None:
    for t in range(len(x)):
        mean, scale = _moments(x, t)
        for d in range(0, x.shape[1], LANES):
            standard = (load(x, t, d, LANES) - mean) * scale
            store(out, t, d, standard * load(gain, 0, d, LANES) + load(shift, 0, d, LANES))


@compiled
def _through_norm(x: Array, gain: Array, to_x: Array, to_gain: Array, to_shift: Array) -> None:
    """`to_x` comes in as the gradient of the norm's output."""
    share = np.float32(1 / x.shape[1])
    for t in range(len(x)):
        mean, scale = _moments(x, t)
        level = slope = zeros(LANES)
        for d in range(0, x.shape[1], LANES):
            above, standard = load(to_x, t, d, LANES), (load(x, t, d, LANES) - mean) * scale
            add_to(to_shift, 0, d, above)
            add_to(to_gain, 0, d, above * standard)
            above *= load(gain, 0, d, LANES)
            level, slope = level + above, slope + above * standard
        offset, tilt = total(level) * share, total(slope) * share * scale
        for d in range(0, x.shape[1], LANES):
            above = load(to_x, t, d, LANES) * load(gain, 0, d, LANES)
            store(to_x, t, d, (above - offset - (load(x, t, d, LANES) - mean) * tilt) * scale)


@compiled
def _through_linear(
    x: Array, weight: Array, to_out: Array, to_x: Array, to_weight: Array, to_bias: Array
) -> None:
    """`to_x` may be `x`."""
    for t in range(len(to_out)):
        for d in range(0, to_out.shape[1], LANES):
            add_to(to_bias, 0, d, load(to_out, t, d, LANES))
    product(to_out.T, x, to_weight, to_weight)
    product(to_out, weight, to_x[:0], to_x)


@in_parallel
def expand(
    x: Array, gain: Array, shift: Array, transposed: Array, bias: Array, out: Array, room: Array
) -> None:
    for part in prange(len(room)):
        first, last = _share(len(x), part, len(room))
        for at in range(first, last, BLOCK):
            end = min(at + BLOCK, last)
            _normalise(x[at:end], gain, shift, room[part])
            product(room[part], transposed, bias, out[at:end])


@in_parallel
def expand_back(
    x: Array,
    gain: Array,
    shift: Array,
    weight: Array,
    to_out: Array,
    to_x: Array,
    to_gain: Array,
    to_shift: Array,
    to_weight: Array,
    to_bias: Array,
) -> None:
    for part in prange(len(to_bias)):
        first, last = _share(len(x), part, len(to_bias))
        for at in range(first, last, BLOCK):
            end = min(at + BLOCK, last)
            own = to_x[at:end]
            _normalise(x[at:end], gain, shift, own)
            _through_linear(own, weight, to_out[at:end], own, to_weight[part], to_bias[part])
            _through_norm(x[at:end], gain, own, to_gain[part], to_shift[part])


@compiled
def _activate(x: Array, out: Array) -> None:
    for t in range(len(x)):
        for d in range(0, x.shape[1], LANES):
            values = load(x, t, d, LANES)
            store(out, t, d, values * sigmoid(values))


@compiled
def _add_kept(x: Array, kept: Array, rows: Array, change: Array) -> None:
    for t in range(len(x)):
        for d in range(0, x.shape[1], LANES):
            factors = load(kept, rows[t], d, LANES)
            store(change, t, d, load(x, t, d, LANES) + factors * load(change, t, d, LANES))


@in_parallel
def project(
    x: Array,
    hidden: Array,
    transposed: Array,
    bias: Array,
    kept: Array,
    rows: Array,
    activates: bool,
    out: Array,
    room: Array,
) -> None:
    for part in prange(len(room)):
        first, last = _share(len(x), part, len(room))
        for at in range(first, last, BLOCK):
            end = min(at + BLOCK, last)
            if activates:
                _activate(hidden[at:end], room[part])
            product(room[part] if activates else hidden[at:end], transposed, bias, out[at:end])
            _add_kept(x[at:end], kept, rows[at:end], out[at:end])


@compiled
def _through_block(
    hidden: Array,
    weight: Array,
    kept: Array,
    rows: Array,
    activates: bool,
    to_out: Array,
    to_hidden: Array,
    to_weight: Array,
    to_bias: Array,
    to_change: Array,
    slopes: Array,
) -> None:
    for t in range(len(rows)):
        for d in range(0, to_out.shape[1], LANES):
            store(to_change, t, d, load(to_out, t, d, LANES) * load(kept, rows[t], d, LANES))
        for d in range(0, hidden.shape[1] * activates, LANES):
            values = load(hidden, t, d, LANES)
            gate = sigmoid(values)
            store(to_hidden, t, d, values * gate)
            store(slopes, t, d, gate + values * gate * (1 - gate))
    inputs = to_hidden if activates else hidden
    _through_linear(inputs, weight, to_change[: len(rows)], to_hidden, to_weight, to_bias)
    for t in range(len(rows) * activates):
        for d in range(0, hidden.shape[1], LANES):
            store(to_hidden, t, d, load(to_hidden, t, d, LANES) * load(slopes, t, d, LANES))


@in_parallel
def project_back(
    hidden: Array,
    weight: Array,
    kept: Array,
    rows: Array,
    activates: bool,
    to_out: Array,
    to_hidden: Array,
    to_weight: Array,
    to_bias: Array,
    room: Array,
    more_room: Array,
) -> None:
    for part in prange(len(room)):
        first, last = _share(len(rows), part, len(room))
        for at in range(first, last, BLOCK):
            own = slice(at, min(at + BLOCK, last))
            _through_block(
                hidden[own], weight, kept, rows[own], activates, to_out[own], to_hidden[own],
                to_weight[part], to_bias[part], room[part], more_room[part],
            )  # fmt: skip


@compiled
def _mix_block(
    x: Array, kernel: Array, spans: Array, back: int, out: Array, at: int, end: int, gated: Array
) -> None:
    size, width = kernel.shape
    for t in range(max(at - back, 0), min(end + size - 1 - back, len(x))):
        for d in range(0, width, LANES):
            values = load(x, t, d, LANES) * sigmoid(load(x, t, width + d, LANES))
            store(gated, t + back - at, d, values)
    for t in range(at, end):
        low, high = max(spans[t, 0] + back - t, 0), min(spans[t, 2] + back - t, size)
        for d in range(0, width, LANES):
            sums = zeros(LANES)
            for k in range(low, high):
                sums += load(gated, t - at + k, d, LANES) * load(kernel, k, d, LANES)
            store(out, t, d, sums)


@in_parallel
def mix(x: Array, kernel: Array, spans: Array, back: int, out: Array, room: Array) -> None:
    for part in prange(len(room)):
        first, last = _share(len(x), part, len(room))
        for at in range(first, last, BLOCK):
            _mix_block(x, kernel, spans, back, out, at, min(at + BLOCK, last), room[part])


@compiled
def _through_mix(
    x: Array,
    kernel: Array,
    spans: Array,
    back: int,
    to_out: Array,
    to_x: Array,
    to_kernel: Array,
    frames: tuple[int, int],
) -> None:
    size, width = kernel.shape
    for t in range(*frames):
        low, high = max(t + back + 1 - spans[t, 3], 0), min(t + back + 1 - spans[t, 1], size)
        for d in range(0, width, LANES):
            gate = sigmoid(load(x, t, width + d, LANES))
            gated, sums = load(x, t, d, LANES) * gate, zeros(LANES)
            for k in range(low, high):
                above = load(to_out, t + back - k, d, LANES)
                sums += above * load(kernel, k, d, LANES)
                add_to(to_kernel, k, d, above * gated)
            store(to_x, t, d, sums * gate)
            store(to_x, t, width + d, sums * gated * (1 - gate))


@in_parallel
def mix_back(
    x: Array, kernel: Array, spans: Array, back: int, to_out: Array, to_x: Array, to_kernel: Array
) -> None:
    for part in prange(len(to_kernel)):
        frames = _share(len(x), part, len(to_kernel))
        _through_mix(x, kernel, spans, back, to_out, to_x, to_kernel[part], frames)
