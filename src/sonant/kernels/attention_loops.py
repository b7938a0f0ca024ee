"""The loops of `fused.Attend`, in the manner of `fused_loops`.

`x` is (N, 3, H, D / H). A thread takes one head of one utterance, and copies it into `room`, padded
to whole lanes. `turns` has the cosines and then the sines for each time, if there is rotation.
"""

import math

import numpy as np

from sonant.kernels import LANES
from sonant.kernels.compiling import Array, compiled, inlined
from sonant.kernels.lanes import exp, larger, largest, load, store, total, zeros
from sonant.kernels.product_loops import product, transpose
from sonant.kernels.threads import in_parallel

_NEVER, _ONE = np.float32(-1e30), np.float32(1)
_unsigned = np.uint64  # Spares an index its test for being negative.


@inlined
def _whole(count: int) -> int:
    return LANES * -(-count // LANES)


@compiled
def _turn(source: Array, turns: Array, sign: float, scale: float, target: Array) -> None:
    half = _unsigned(min(source.shape[1], target.shape[1]) // 2)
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
        for d in range(half + half, _unsigned(len(row))):
            row[d] = 0


@inlined
def _transpose(source: Array, target: Array) -> None:
    transpose(source, target)
    target[:, len(source) :] = 0


@compiled
def _weigh(queries: Array, keys: Array, bounds: Array, first: int, weights: Array) -> None:
    """The softmax of the products, over the keys within each query's bounds."""
    product(queries, keys, keys[:0], weights)
    for t in range(len(weights)):
        row, low, high = weights[t], bounds[t, 0] - first, bounds[t, 1] - first
        row[:low] = row[high:] = _NEVER
        peaks, sums = zeros(LANES) + _NEVER, zeros(LANES)
        for s in range(0, len(row), LANES):
            peaks = larger(peaks, load(weights, t, s, LANES))
        peak = largest(peaks)
        for s in range(0, len(row), LANES):
            values = exp(load(weights, t, s, LANES) - peak)
            store(weights, t, s, values)
            sums += values
        row[:low] = row[high:] = 0
        share = _ONE / total(sums)
        for s in range(0, len(row), LANES):
            store(weights, t, s, load(weights, t, s, LANES) * share)


@in_parallel
def attend(
    thread: int, item: int, _: int, x: Array, ends: Array, bounds: Array, turns: Array,
    out: Array, room: Array, tables: Array,
) -> None:  # fmt: skip
    (b, head), size = divmod(item, x.shape[2]), x.shape[3]
    frames, scale = slice(ends[b], ends[b + 1]), np.float32(1 / math.sqrt(size))
    x, bounds = x[frames, :, head], bounds[frames]
    own, wide = room[thread, :, : len(x)], tables[thread, :, :, : _whole(len(x))]
    queries, values, spare, keys = own[0], own[1], own[2], wide[0, :size]
    _turn(x[:, 1], turns, _ONE, _ONE, spare)
    _transpose(spare, keys)
    _turn(x[:, 0], turns, _ONE, scale, queries)
    _turn(x[:, 2], turns[:0], _ONE, _ONE, values)
    for at in range(0, len(x), wide.shape[1]):
        rows = slice(at, at + wide.shape[1])
        weights = wide[1, : len(x) - at]
        _weigh(queries[rows], keys, bounds[rows], ends[b], weights)
        product(weights, values, values[:0], spare[rows])
    _turn(spare, turns[:0], _ONE, _ONE, out[frames, head])


@inlined
def _through_softmax(weights: Array, to_weights: Array) -> None:
    for t in range(len(weights)):
        sums = zeros(LANES)
        for s in range(0, weights.shape[1], LANES):
            sums += load(weights, t, s, LANES) * load(to_weights, t, s, LANES)
        mean = total(sums)
        for s in range(0, weights.shape[1], LANES):
            above = load(to_weights, t, s, LANES) - mean
            store(to_weights, t, s, above * load(weights, t, s, LANES))


@in_parallel
def attend_back(
    thread: int, item: int, _: int, x: Array, ends: Array, bounds: Array, turns: Array,
    to_out: Array, to_x: Array, room: Array, tables: Array,
) -> None:  # fmt: skip
    (b, head), size = divmod(item, x.shape[2]), x.shape[3]
    frames, scale = slice(ends[b], ends[b + 1]), np.float32(1 / math.sqrt(size))
    x, to_x, bounds, still = x[frames, :, head], to_x[frames, :, head], bounds[frames], turns[:0]
    own, wide = room[thread, :, : len(x)], tables[thread, :, :, : _whole(len(x))]
    queries, keys, above = own[0], own[1], own[2]
    to_queries, to_keys, to_values = own[3], own[4], own[5]
    _turn(x[:, 0], turns, _ONE, scale, queries)
    _turn(x[:, 1], turns, _ONE, _ONE, keys)
    _turn(to_out[frames, head], still, _ONE, _ONE, above)
    _transpose(keys, wide[0, :size])
    _transpose(x[:, 2], wide[1, :size])
    for at in range(0, len(x), wide.shape[1]):
        rows, so_far = slice(at, at + wide.shape[1]), len(x) * (at > 0)
        weights, to_weights = wide[2, : len(x) - at], wide[3, : len(x) - at]
        _weigh(queries[rows], wide[0, :size], bounds[rows], ends[b], weights)
        product(above[rows], wide[1, :size], still, to_weights)
        _through_softmax(weights, to_weights)
        product(weights.T, above[rows], to_values[:so_far], to_values)
        product(to_weights.T, queries[rows], to_keys[:so_far], to_keys)
        product(to_weights, keys, still, to_queries[rows])
    _turn(to_queries, turns, -_ONE, scale, to_x[:, 0])
    _turn(to_keys, turns, -_ONE, _ONE, to_x[:, 1])
    _turn(to_values, still, _ONE, _ONE, to_x[:, 2])
