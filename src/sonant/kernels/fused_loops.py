"""The loops of `fused` that treat each frame alone. A thread takes the block of frames from `at` to
`end`, so that what one part writes is still in its cache for the next.

A vector of parameters comes as one row. A name that starts with `to_` is a gradient. Those of
parameters, and `room` to work in, have a first axis for the threads.
"""

import math
from typing import Any

import numpy as np

from sonant.kernels import LANES
from sonant.kernels.compiling import Array, inlined
from sonant.kernels.lanes import add_to, load, sigmoid, store, total, zeros
from sonant.kernels.product_loops import product
from sonant.kernels.threads import in_parallel

_EPSILON = 1e-5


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


@inlined
def _normalise(x: Array, gain: Array, shift: Array, moments: Array, out: Array) -> None:
    for t in range(len(x)):
        mean, scale = moments[t, 0], moments[t, 1]
        for d in range(0, x.shape[1], LANES):
            standard = (load(x, t, d, LANES) - mean) * scale
            store(out, t, d, standard * load(gain, 0, d, LANES) + load(shift, 0, d, LANES))


@inlined
def _measure(x: Array, moments: Array) -> None:
    for t in range(len(x)):
        moments[t, 0], moments[t, 1] = _moments(x, t)


@inlined
def _through_norm(
    x: Array, gain: Array, moments: Array, to_out: Array, to_x: Array, to_gain: Array,
    to_shift: Array,
) -> None:  # fmt: skip
    """`to_x` may be `to_out`."""
    share = np.float32(1 / x.shape[1])
    for t in range(len(x)):
        mean, scale = moments[t, 0], moments[t, 1]
        level = slope = zeros(LANES)
        for d in range(0, x.shape[1], LANES):
            above, standard = load(to_out, t, d, LANES), (load(x, t, d, LANES) - mean) * scale
            add_to(to_shift, 0, d, above)
            add_to(to_gain, 0, d, above * standard)
            above *= load(gain, 0, d, LANES)
            level, slope = level + above, slope + above * standard
        offset, tilt = total(level) * share, total(slope) * share * scale
        for d in range(0, x.shape[1], LANES):
            above = load(to_out, t, d, LANES) * load(gain, 0, d, LANES)
            store(to_x, t, d, (above - offset - (load(x, t, d, LANES) - mean) * tilt) * scale)


@inlined
def add_gradients(x: Array, to_out: Array, to_weight: Array, to_bias: Array) -> None:
    """Of a linear layer's parameters."""
    for d in range(0, to_out.shape[1], LANES):
        sums = zeros(LANES)
        for t in range(len(to_out)):
            sums += load(to_out, t, d, LANES)
        add_to(to_bias, 0, d, sums)
    product(to_out.T, x, to_weight, to_weight)


@in_parallel
def norm(
    _: int, at: int, end: int, x: Array, gain: Array, shift: Array, moments: Array, out: Array
) -> None:
    _measure(x[at:end], moments[at:end])
    _normalise(x[at:end], gain, shift, moments[at:end], out[at:end])


@in_parallel
def norm_back(
    thread: int, at: int, end: int, x: Array, gain: Array, moments: Array, to_out: Array,
    to_x: Array, to_gain: Array, to_shift: Array,
) -> None:  # fmt: skip
    own = slice(at, end)
    _through_norm(
        x[own], gain, moments[own], to_out[own], to_x[own], to_gain[thread], to_shift[thread]
    )


@in_parallel
def expand(
    thread: int, at: int, end: int, x: Array, gain: Array, shift: Array, transposed: Array,
    bias: Array, moments: Array, out: Array, room: Array,
) -> None:  # fmt: skip
    _measure(x[at:end], moments[at:end])
    _normalise(x[at:end], gain, shift, moments[at:end], room[thread])
    product(room[thread], transposed, bias, out[at:end])


@in_parallel
def expand_back(
    thread: int, at: int, end: int, x: Array, gain: Array, shift: Array, weight: Array,
    moments: Array, to_out: Array, to_bypass: Array, to_x: Array, to_gain: Array, to_shift: Array,
    to_weight: Array, to_bias: Array,
) -> None:  # fmt: skip
    x, moments, to_out, own = x[at:end], moments[at:end], to_out[at:end], to_x[at:end]
    _normalise(x, gain, shift, moments, own)
    add_gradients(own, to_out, to_weight[thread], to_bias[thread])
    product(to_out, weight, own[:0], own)
    _through_norm(x, gain, moments, own, own, to_gain[thread], to_shift[thread])
    for t in range(at, end):
        for d in range(0, x.shape[1], LANES):
            add_to(to_x, t, d, load(to_bypass, t, d, LANES))


@in_parallel
def project(
    thread: int, at: int, end: int, x: Array, transposed: Array, bias: Array, bypass: Array,
    kept: Array, rows: Array, activates: bool, out: Array, room: Array,
) -> None:  # fmt: skip
    x, activated = x[at:end], room[thread]
    for t in range(len(x) * activates):
        for d in range(0, x.shape[1], LANES):
            values = load(x, t, d, LANES)
            store(activated, t, d, values * sigmoid(values))
    product(activated if activates else x, transposed, bias, out[at:end])
    for t in range(at, end):
        for d in range(0, out.shape[1], LANES):
            change = load(kept, rows[t], d, LANES) * load(out, t, d, LANES)
            store(out, t, d, load(bypass, t, d, LANES) + change)


@in_parallel
def project_back(
    thread: int, at: int, end: int, x: Array, weight: Array, kept: Array, rows: Array,
    activates: bool, to_out: Array, to_x: Array, to_weight: Array, to_bias: Array, room: Array,
) -> None:  # fmt: skip
    x, to_x, width = x[at:end], to_x[at:end], len(weight)
    to_change, slopes = room[thread, : end - at, :width], room[thread, :, width:]
    for t in range(len(x)):
        for d in range(0, width, LANES):
            factors = load(kept, rows[at + t], d, LANES)
            store(to_change, t, d, load(to_out, at + t, d, LANES) * factors)
        for d in range(0, x.shape[1] * activates, LANES):
            values = load(x, t, d, LANES)
            gate = sigmoid(values)
            store(to_x, t, d, values * gate)  # Only for the weight's gradient.
            store(slopes, t, d, gate + values * gate * (1 - gate))
    add_gradients(to_x if activates else x, to_change, to_weight[thread], to_bias[thread])
    product(to_change, weight, to_x[:0], to_x)
    for t in range(len(x) * activates):
        for d in range(0, x.shape[1], LANES):
            store(to_x, t, d, load(to_x, t, d, LANES) * load(slopes, t, d, LANES))
