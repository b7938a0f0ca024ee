"""The loops of `fused` that treat each frame alone. A thread takes the block of frames from `at` to
`end`, so that what one part writes is still in its cache for the next.

A vector of parameters comes as one row. A name that starts with `to_` is a gradient. Those of
parameters, and `room` to work in, have a first axis for the threads.

The loops of `fused.Attend`, in the manner of `fused_loops`.

`x` is (N, 3, H, D / H). A thread takes one head of one utterance, and copies it into `room`, padded
to whole lanes. `turns` has the cosines and then the sines for each time, if there is rotation.

The loops of `fused.Mix`, in the manner of `fused_loops`.

One sum would wait for each of its own additions, so they keep several going. `bounds` has, for each
frame, the range of those that it may read.

The loops of `fused.Patches`, in the manner of `fused_loops`.

A frame's window is the rows of `x` from its place in `starts`. Each patch is `PATCH_BINS` of their
columns, and begins two after the one before.
"""

import math
from typing import Any

import numpy as np

from sonant.kernels import LANES, PATCH_BINS
from sonant.kernels.runtime.jit import Array, compiled, inlined
from sonant.kernels.runtime.matmul import matmul, transpose
from sonant.kernels.runtime.simd import (
    add_to,
    exp,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    sigmoid,
    store,
    zeros,
)
from sonant.kernels.runtime.threads import parallel_for

_EPSILON = 1e-5


@inlined
def _mean_and_rstd(x: Array, t: int) -> tuple[Any, Any]:
    """A frame's mean, and the inverse of its deviation."""
    sums = squares = zeros(LANES)
    share = np.float32(1 / x.shape[1])
    for d in range(0, x.shape[1], LANES):
        sums += load(x, t, d, LANES)
    mean = reduce_sum(sums) * share
    for d in range(0, x.shape[1], LANES):
        centred = load(x, t, d, LANES) - mean
        squares += centred * centred
    return mean, np.float32(1) / math.sqrt(reduce_sum(squares) * share + np.float32(_EPSILON))


@inlined
def _normalize(x: Array, gain: Array, shift: Array, moments: Array, out: Array) -> None:
    for t in range(len(x)):
        mean, scale = moments[t, 0], moments[t, 1]
        for d in range(0, x.shape[1], LANES):
            standard = (load(x, t, d, LANES) - mean) * scale
            store(out, t, d, standard * load(gain, 0, d, LANES) + load(shift, 0, d, LANES))


@inlined
def _fill_moments(x: Array, moments: Array) -> None:
    for t in range(len(x)):
        moments[t, 0], moments[t, 1] = _mean_and_rstd(x, t)


@inlined
def _layer_norm_grads(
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
        offset, tilt = reduce_sum(level) * share, reduce_sum(slope) * share * scale
        for d in range(0, x.shape[1], LANES):
            above = load(to_out, t, d, LANES) * load(gain, 0, d, LANES)
            store(to_x, t, d, (above - offset - (load(x, t, d, LANES) - mean) * tilt) * scale)


@inlined
def _add_linear_grads(x: Array, to_out: Array, to_weight: Array, to_bias: Array) -> None:
    """Of a linear layer's parameters."""
    for d in range(0, to_out.shape[1], LANES):
        sums = zeros(LANES)
        for t in range(len(to_out)):
            sums += load(to_out, t, d, LANES)
        add_to(to_bias, 0, d, sums)
    matmul(to_out.T, x, to_weight, to_weight)


@parallel_for
def layer_norm(
    _: int, at: int, end: int, x: Array, gain: Array, shift: Array, moments: Array, out: Array
) -> None:
    _fill_moments(x[at:end], moments[at:end])
    _normalize(x[at:end], gain, shift, moments[at:end], out[at:end])


@parallel_for
def layer_norm_backward(
    thread: int, at: int, end: int, x: Array, gain: Array, moments: Array, to_out: Array,
    to_x: Array, to_gain: Array, to_shift: Array,
) -> None:  # fmt: skip
    own = slice(at, end)
    _layer_norm_grads(
        x[own], gain, moments[own], to_out[own], to_x[own], to_gain[thread], to_shift[thread]
    )


@parallel_for
def expand(
    thread: int, at: int, end: int, x: Array, gain: Array, shift: Array, transposed: Array,
    bias: Array, moments: Array, out: Array, room: Array,
) -> None:  # fmt: skip
    _fill_moments(x[at:end], moments[at:end])
    _normalize(x[at:end], gain, shift, moments[at:end], room[thread])
    matmul(room[thread], transposed, bias, out[at:end])


@parallel_for
def expand_backward(
    thread: int, at: int, end: int, x: Array, gain: Array, shift: Array, weight: Array,
    moments: Array, to_out: Array, to_bypass: Array, to_x: Array, to_gain: Array, to_shift: Array,
    to_weight: Array, to_bias: Array,
) -> None:  # fmt: skip
    x, moments, to_out, own = x[at:end], moments[at:end], to_out[at:end], to_x[at:end]
    _normalize(x, gain, shift, moments, own)
    _add_linear_grads(own, to_out, to_weight[thread], to_bias[thread])
    matmul(to_out, weight, own[:0], own)
    _layer_norm_grads(x, gain, moments, own, own, to_gain[thread], to_shift[thread])
    for t in range(at, end):
        for d in range(0, x.shape[1], LANES):
            add_to(to_x, t, d, load(to_bypass, t, d, LANES))


@parallel_for
def project(
    thread: int, at: int, end: int, x: Array, transposed: Array, bias: Array, bypass: Array,
    kept: Array, rows: Array, activates: bool, out: Array, room: Array,
) -> None:  # fmt: skip
    x, activated = x[at:end], room[thread]
    for t in range(len(x) * activates):
        for d in range(0, x.shape[1], LANES):
            values = load(x, t, d, LANES)
            store(activated, t, d, values * sigmoid(values))
    matmul(activated if activates else x, transposed, bias, out[at:end])
    for t in range(at, end):
        for d in range(0, out.shape[1], LANES):
            change = load(kept, rows[t], d, LANES) * load(out, t, d, LANES)
            store(out, t, d, load(bypass, t, d, LANES) + change)


@parallel_for
def project_backward(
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
    _add_linear_grads(to_x if activates else x, to_change, to_weight[thread], to_bias[thread])
    matmul(to_change, weight, to_x[:0], to_x)
    for t in range(len(x) * activates):
        for d in range(0, x.shape[1], LANES):
            store(to_x, t, d, load(to_x, t, d, LANES) * load(slopes, t, d, LANES))


_LOG_ZERO, _ONE = np.float32(-1e30), np.float32(1)
_as_uint64 = np.uint64  # Spares an index its test for being negative.


@inlined
def _round_to_lanes(count: int) -> int:
    return LANES * -(-count // LANES)


@compiled
def _copy_rotated(source: Array, turns: Array, sign: float, scale: float, target: Array) -> None:
    half = _as_uint64(min(source.shape[1], target.shape[1]) // 2)
    for t in range(len(source)):
        given, row = source[t], target[t]
        if len(turns):
            for d in range(half):
                cos, sin = turns[t, d] * scale, turns[t, half + d] * (sign * scale)
                left, right = given[d], given[half + d]
                row[d], row[half + d] = left * cos - right * sin, left * sin + right * cos
        else:
            for d in range(half + half):
                row[d] = given[d] * scale
        for d in range(half + half, _as_uint64(len(row))):
            row[d] = 0


@inlined
def _transpose_padded(source: Array, target: Array) -> None:
    transpose(source, target)
    target[:, len(source) :] = 0


@compiled
def _attention_weights(
    queries: Array, keys: Array, bounds: Array, first: int, weights: Array
) -> None:
    """The softmax of the products, over the keys within each query's bounds."""
    matmul(queries, keys, keys[:0], weights)
    for t in range(len(weights)):
        row, low, high = weights[t], bounds[t, 0] - first, bounds[t, 1] - first
        row[:low] = row[high:] = _LOG_ZERO
        peaks, sums = zeros(LANES) + _LOG_ZERO, zeros(LANES)
        for s in range(0, len(row), LANES):
            peaks = maximum(peaks, load(weights, t, s, LANES))
        peak = reduce_max(peaks)
        for s in range(0, len(row), LANES):
            values = exp(load(weights, t, s, LANES) - peak)
            store(weights, t, s, values)
            sums += values
        row[:low] = row[high:] = 0
        share = _ONE / reduce_sum(sums)
        for s in range(0, len(row), LANES):
            store(weights, t, s, load(weights, t, s, LANES) * share)


@parallel_for
def attention(
    thread: int, item: int, _: int, x: Array, ends: Array, bounds: Array, turns: Array,
    out: Array, room: Array, tables: Array,
) -> None:  # fmt: skip
    (b, head), size = divmod(item, x.shape[2]), x.shape[3]
    frames, scale = slice(ends[b], ends[b + 1]), np.float32(1 / math.sqrt(size))
    x, bounds = x[frames, :, head], bounds[frames]
    own, wide = room[thread, :, : len(x)], tables[thread, :, :, : _round_to_lanes(len(x))]
    queries, values, spare, keys = own[0], own[1], own[2], wide[0, :size]
    _copy_rotated(x[:, 1], turns, _ONE, _ONE, spare)
    _transpose_padded(spare, keys)
    _copy_rotated(x[:, 0], turns, _ONE, scale, queries)
    _copy_rotated(x[:, 2], turns[:0], _ONE, _ONE, values)
    for at in range(0, len(x), wide.shape[1]):
        rows = slice(at, at + wide.shape[1])
        weights = wide[1, : len(x) - at]
        _attention_weights(queries[rows], keys, bounds[rows], ends[b], weights)
        matmul(weights, values, values[:0], spare[rows])
    _copy_rotated(spare, turns[:0], _ONE, _ONE, out[frames, head])


@inlined
def _softmax_backward(weights: Array, to_weights: Array) -> None:
    for t in range(len(weights)):
        sums = zeros(LANES)
        for s in range(0, weights.shape[1], LANES):
            sums += load(weights, t, s, LANES) * load(to_weights, t, s, LANES)
        mean = reduce_sum(sums)
        for s in range(0, weights.shape[1], LANES):
            above = load(to_weights, t, s, LANES) - mean
            store(to_weights, t, s, above * load(weights, t, s, LANES))


@parallel_for
def attention_backward(
    thread: int, item: int, _: int, x: Array, ends: Array, bounds: Array, turns: Array,
    to_out: Array, to_x: Array, room: Array, tables: Array,
) -> None:  # fmt: skip
    (b, head), size = divmod(item, x.shape[2]), x.shape[3]
    frames, scale = slice(ends[b], ends[b + 1]), np.float32(1 / math.sqrt(size))
    x, to_x, bounds, still = x[frames, :, head], to_x[frames, :, head], bounds[frames], turns[:0]
    own, wide = room[thread, :, : len(x)], tables[thread, :, :, : _round_to_lanes(len(x))]
    queries, keys, above = own[0], own[1], own[2]
    to_queries, to_keys, to_values = own[3], own[4], own[5]
    _copy_rotated(x[:, 0], turns, _ONE, scale, queries)
    _copy_rotated(x[:, 1], turns, _ONE, _ONE, keys)
    _copy_rotated(to_out[frames, head], still, _ONE, _ONE, above)
    _transpose_padded(keys, wide[0, :size])
    _transpose_padded(x[:, 2], wide[1, :size])
    for at in range(0, len(x), wide.shape[1]):
        rows, so_far = slice(at, at + wide.shape[1]), len(x) * (at > 0)
        weights, to_weights = wide[2, : len(x) - at], wide[3, : len(x) - at]
        _attention_weights(queries[rows], wide[0, :size], bounds[rows], ends[b], weights)
        matmul(above[rows], wide[1, :size], still, to_weights)
        _softmax_backward(weights, to_weights)
        matmul(weights.T, above[rows], to_values[:so_far], to_values)
        matmul(to_weights.T, queries[rows], to_keys[:so_far], to_keys)
        matmul(to_weights, keys, still, to_queries[rows])
    _copy_rotated(to_queries, turns, -_ONE, scale, to_x[:, 0])
    _copy_rotated(to_keys, turns, -_ONE, _ONE, to_x[:, 1])
    _copy_rotated(to_values, still, _ONE, _ONE, to_x[:, 2])


@inlined
def _convolve(x: Array, row: int, first: int, kernel: Array, bounds: Array, out: Array) -> None:
    """The first tap of the first output is on frame `first`, which `x` has at `row`."""
    (size, width), t = kernel.shape, 0
    while t < len(out):
        low, high = max(bounds[t, 0] - first - t, 0), min(bounds[t, 1] - first - t, size)
        is_four = t + 4 <= len(out) and bounds[t + 3, 0] <= first + t
        if is_four and first + t + 3 + size <= bounds[t, 1]:
            for d in range(0, width, LANES):
                s0 = s1 = s2 = s3 = zeros(LANES)
                for k in range(size):
                    weights = load(kernel, k, d, LANES)
                    s0 += weights * load(x, row + t + k, d, LANES)
                    s1 += weights * load(x, row + t + k + 1, d, LANES)
                    s2 += weights * load(x, row + t + k + 2, d, LANES)
                    s3 += weights * load(x, row + t + k + 3, d, LANES)
                store(out, t, d, s0)
                store(out, t + 1, d, s1)
                store(out, t + 2, d, s2)
                store(out, t + 3, d, s3)
            t += 4
        else:
            for d in range(0, width, LANES):
                sums = zeros(LANES)
                for k in range(low, high):
                    sums += load(kernel, k, d, LANES) * load(x, row + t + k, d, LANES)
                store(out, t, d, sums)
            t += 1


@parallel_for
def glu_conv(
    thread: int, at: int, end: int, x: Array, kernel: Array, bounds: Array, back: int, out: Array,
    room: Array,
) -> None:  # fmt: skip
    (size, width), gated, first = kernel.shape, room[thread], at - back
    for t in range(max(first, 0), min(end + size - 1 - back, len(x))):
        for d in range(0, width, LANES):
            values = load(x, t, d, LANES) * sigmoid(load(x, t, width + d, LANES))
            store(gated, t - first, d, values)
    _convolve(gated, 0, first, kernel, bounds[at:end], out[at:end])


@inlined
def _add_kernel_grads(
    gated: Array, first: int, bounds: Array, to_out: Array, start: int, end: int, to_kernel: Array
) -> None:
    """For the rows from `start` to `end`, which have the same bounds."""
    size, width = to_kernel.shape
    for k in range(size):
        shift = first + k
        low, high = max(start, bounds[start, 0] - shift), min(end, bounds[start, 1] - shift)
        for d in range(0, width, LANES):
            s0 = s1 = s2 = zeros(LANES)
            t = low
            while t + 3 <= high:
                s0 += load(gated, t, d, LANES) * load(to_out, t + shift, d, LANES)
                s1 += load(gated, t + 1, d, LANES) * load(to_out, t + shift + 1, d, LANES)
                s2 += load(gated, t + 2, d, LANES) * load(to_out, t + shift + 2, d, LANES)
                t += 3
            for last in range(t, high):
                s0 += load(gated, last, d, LANES) * load(to_out, last + shift, d, LANES)
            add_to(to_kernel, size - 1 - k, d, s0 + s1 + s2)


@parallel_for
def glu_conv_backward(
    thread: int, at: int, end: int, x: Array, flipped: Array, bounds: Array, ahead: int,
    to_out: Array, to_x: Array, to_kernel: Array, room: Array,
) -> None:  # fmt: skip
    """Here `bounds` has the frames that read each."""
    x, to_x, bounds, width = x[at:end], to_x[at:end], bounds[at:end], flipped.shape[1]
    gated, first, start = room[thread], at - ahead, 0
    _convolve(to_out, first, first, flipped, bounds, to_x)
    for t in range(len(x)):
        for d in range(0, width, LANES):
            gate = sigmoid(load(x, t, width + d, LANES))
            values, above = load(x, t, d, LANES) * gate, load(to_x, t, d, LANES)
            store(gated, t, d, values)
            store(to_x, t, d, above * gate)
            store(to_x, t, width + d, above * values * (1 - gate))
    for t in range(1, len(x) + 1):
        if t == len(x) or bounds[t, 0] != bounds[start, 0]:
            _add_kernel_grads(gated, first, bounds, to_out, start, t, to_kernel[thread])
            start = t


@inlined
def _gather_patches(x: Array, starts: Array, count: int, patches: Array) -> None:
    for t in range(len(starts)):
        for row in range(patches.shape[1] // PATCH_BINS):
            for patch in range(count):
                values = load(x, starts[t] + row, 2 * patch, PATCH_BINS)
                store(patches, t * count + patch, row * PATCH_BINS, values)


@parallel_for
def patch_embed(
    thread: int, at: int, end: int, x: Array, starts: Array, filters: Array, bias: Array,
    transposed: Array, last_bias: Array, hidden: Array, out: Array, room: Array,
) -> None:  # fmt: skip
    own, count = hidden[at:end], hidden.shape[1] // filters.shape[1]
    _gather_patches(x, starts[at:end], count, room[thread])
    matmul(room[thread], filters, bias, own.reshape(-1, filters.shape[1]))
    for t in range(len(own)):
        for d in range(0, own.shape[1], LANES):
            store(own, t, d, maximum(0, load(own, t, d, LANES)))
    matmul(own, transposed, last_bias, out[at:end])


@parallel_for
def patch_embed_backward(
    thread: int, at: int, end: int, x: Array, starts: Array, weight: Array, hidden: Array,
    to_out: Array, to_filters: Array, to_bias: Array, to_weight: Array, to_last_bias: Array,
    room: Array, more_room: Array,
) -> None:  # fmt: skip
    own, to_own, channels = hidden[at:end], more_room[thread][: end - at], to_bias.shape[2]
    _add_linear_grads(own, to_out[at:end], to_weight[thread], to_last_bias[thread])
    matmul(to_out[at:end], weight, own[:0], to_own)
    for t in range(len(own)):
        for d in range(0, own.shape[1], LANES):
            is_on = minimum(1, load(own, t, d, LANES) * 1e30)
            store(to_own, t, d, load(to_own, t, d, LANES) * is_on)
    _gather_patches(x, starts[at:end], own.shape[1] // channels, room[thread])
    by_patch = to_own.reshape(-1, channels)
    _add_linear_grads(room[thread][: len(by_patch)], by_patch, to_filters[thread], to_bias[thread])
