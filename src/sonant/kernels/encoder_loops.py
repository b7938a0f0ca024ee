"""The forward and backward kernels of the fused encoder layers in `encoder_ops`: layer norm, mean
normalisation, a residual branch's linear layers, attention, depthwise convolution and patches.

Each public kernel is a `parallel_for`. In most, a thread takes the frames from `start` to `end`
through every step, so that what one step writes is still in its cache for the next.

`x` is the input and `y` the output, and `dx` or `d_name` is a gradient. A parameter that is a
vector comes as a matrix of one row, and `weight_t` is a transposed weight. The gradients of
parameters, and all scratch space, have a first axis for the threads. `pairs` is the scratch space
of `mixed_matmul`, and has no columns if the products are to be in float32.
"""

import math

import numpy as np

from sonant.kernels import LANES, PATCH_BINS
from sonant.kernels.runtime import simd
from sonant.kernels.runtime.jit import Array, compiled, inlined
from sonant.kernels.runtime.matmul import matmul, mixed_matmul, transpose
from sonant.kernels.runtime.simd import add_to, load, store, zeros
from sonant.kernels.runtime.threads import parallel_for

_LOG_ZERO = np.float32(-1e30)
_ONE = np.float32(1)
_as_uint64 = np.uint64  # An unsigned index is not tested for being negative.


@inlined
def _normalize(x: Array, gain: Array, shift: Array, moments: Array, y: Array) -> None:
    for t in range(len(x)):
        mean, rstd = moments[t, 0], moments[t, 1]
        for d in range(0, x.shape[1], LANES):
            normed = (load(x, t, d, LANES) - mean) * rstd
            store(y, t, d, normed * load(gain, 0, d, LANES) + load(shift, 0, d, LANES))


@inlined
def _fill_moments(x: Array, moments: Array) -> None:
    for t in range(len(x)):
        moments[t, 0], moments[t, 1] = simd.mean_and_rstd(x, t)


@inlined
def _layer_norm_grads(
    x: Array, gain: Array, moments: Array, dy: Array, dx: Array, d_gain: Array, d_shift: Array,
) -> None:  # fmt: skip
    """Write `dx`, which may be the same array as `dy`, and add to the parameters' gradients."""
    inv_width = np.float32(1 / x.shape[1])
    for t in range(len(x)):
        mean, rstd = moments[t, 0], moments[t, 1]
        sums = dots = zeros(LANES)
        for d in range(0, x.shape[1], LANES):
            grad, normed = load(dy, t, d, LANES), (load(x, t, d, LANES) - mean) * rstd
            add_to(d_shift, 0, d, grad)
            add_to(d_gain, 0, d, grad * normed)
            grad *= load(gain, 0, d, LANES)
            sums, dots = sums + grad, dots + grad * normed
        offset, slope = simd.reduce_sum(sums) * inv_width, simd.reduce_sum(dots) * inv_width * rstd
        for d in range(0, x.shape[1], LANES):
            grad = load(dy, t, d, LANES) * load(gain, 0, d, LANES)
            store(dx, t, d, (grad - offset - (load(x, t, d, LANES) - mean) * slope) * rstd)


@inlined
def _add_linear_grads(x: Array, dy: Array, d_weight: Array, d_bias: Array, pairs: Array) -> None:
    """Add to the gradients of a linear layer's weight and bias."""
    for d in range(0, dy.shape[1], LANES):
        sums = zeros(LANES)
        for t in range(len(dy)):
            sums += load(dy, t, d, LANES)
        add_to(d_bias, 0, d, sums)
    mixed_matmul(dy.T, x, d_weight, d_weight, pairs)


@parallel_for
def layer_norm(
    _: int, start: int, end: int, x: Array, gain: Array, shift: Array, moments: Array, y: Array
) -> None:
    """Compute y = layer_norm(x), and save each frame's mean and 1 / deviation in `moments`."""
    _fill_moments(x[start:end], moments[start:end])
    _normalize(x[start:end], gain, shift, moments[start:end], y[start:end])


@parallel_for
def layer_norm_backward(
    thread: int, start: int, end: int, x: Array, gain: Array, moments: Array, dy: Array, dx: Array,
    d_gain: Array, d_shift: Array,
) -> None:  # fmt: skip
    """Compute the gradients of `layer_norm`."""
    x, moments, dy, dx = x[start:end], moments[start:end], dy[start:end], dx[start:end]
    _layer_norm_grads(x, gain, moments, dy, dx, d_gain[thread], d_shift[thread])


@parallel_for
def mean_norm(
    thread: int, b: int, _: int, x: Array, offsets: Array, gain: Array, means: Array, y: Array,
    input_means: Array, d_gain: Array,
) -> None:  # fmt: skip
    """Compute y = x - gain * mean(x) over utterance `b`, and save that mean in `means`.

    The same formula takes `dy` to `dx`. For that use, `input_means` has the forward pass's means,
    and otherwise it has no rows.
    """
    start, end = offsets[b], offsets[b + 1]
    for d in range(0, x.shape[1], LANES):
        sums = zeros(LANES)
        for t in range(start, end):
            sums += load(x, t, d, LANES)
        store(means, b, d, sums * np.float32(1 / (end - start)))
        if len(input_means):
            add_to(d_gain[thread], 0, d, zeros(LANES) - sums * load(input_means, b, d, LANES))
    for t in range(start, end):
        for d in range(0, x.shape[1], LANES):
            shift = load(gain, 0, d, LANES) * load(means, b, d, LANES)
            store(y, t, d, load(x, t, d, LANES) - shift)


@parallel_for
def transpose_weight(_thread: int, _start: int, _end: int, weight: Array, weight_t: Array) -> None:
    """Transpose a weight. This is a loop of one step, so that it can be recorded."""
    transpose(weight, weight_t)


@parallel_for
def expand(
    thread: int, start: int, end: int, x: Array, gain: Array, shift: Array, weight_t: Array,
    bias: Array, moments: Array, y: Array, scratch: Array, pairs: Array,
) -> None:  # fmt: skip
    """Compute y = linear(layer_norm(x)), and save the norm's statistics in `moments`."""
    _fill_moments(x[start:end], moments[start:end])
    _normalize(x[start:end], gain, shift, moments[start:end], scratch[thread])
    mixed_matmul(scratch[thread], weight_t, bias, y[start:end], pairs[thread])


@parallel_for
def expand_backward(
    thread: int, start: int, end: int, x: Array, gain: Array, shift: Array, weight: Array,
    moments: Array, dy: Array, d_skip: Array, dx: Array, d_gain: Array, d_shift: Array,
    d_weight: Array, d_bias: Array, pairs: Array,
) -> None:  # fmt: skip
    """Compute the gradients of `expand`, and add that of the skip connection to `dx`."""
    x, moments, dy, block = x[start:end], moments[start:end], dy[start:end], dx[start:end]
    _normalize(x, gain, shift, moments, block)  # `block` holds this, and then its gradient.
    _add_linear_grads(block, dy, d_weight[thread], d_bias[thread], pairs[thread])
    mixed_matmul(dy, weight, block[:0], block, pairs[thread])
    _layer_norm_grads(x, gain, moments, block, block, d_gain[thread], d_shift[thread])
    for t in range(start, end):
        for d in range(0, x.shape[1], LANES):
            add_to(dx, t, d, load(d_skip, t, d, LANES))


@parallel_for
def project(
    thread: int, start: int, end: int, x: Array, weight_t: Array, bias: Array, skip: Array,
    scales: Array, rows: Array, has_silu: bool, y: Array, scratch: Array, pairs: Array,
) -> None:  # fmt: skip
    """Compute y = skip + scales[rows] * linear(x), after a SiLU if `has_silu`."""
    x, activated = x[start:end], scratch[thread]
    for t in range(len(x) if has_silu else 0):
        for d in range(0, x.shape[1], LANES):
            values = load(x, t, d, LANES)
            store(activated, t, d, values * simd.sigmoid(values))
    mixed_matmul(activated if has_silu else x, weight_t, bias, y[start:end], pairs[thread])
    for t in range(start, end):
        for d in range(0, y.shape[1], LANES):
            branch = load(scales, rows[t], d, LANES) * load(y, t, d, LANES)
            store(y, t, d, load(skip, t, d, LANES) + branch)


@parallel_for
def project_backward(
    thread: int, start: int, end: int, x: Array, weight: Array, scales: Array, rows: Array,
    has_silu: bool, dy: Array, dx: Array, d_weight: Array, d_bias: Array, scratch: Array,
    pairs: Array,
) -> None:  # fmt: skip
    """Compute the gradients of `project`, apart from that of the skip connection."""
    x, dx, width = x[start:end], dx[start:end], len(weight)
    d_branch, d_silu = scratch[thread, : end - start, :width], scratch[thread, :, width:]
    for t in range(len(x)):
        for d in range(0, width, LANES):
            factors = load(scales, rows[start + t], d, LANES)
            store(d_branch, t, d, load(dy, start + t, d, LANES) * factors)
        for d in range(0, x.shape[1] if has_silu else 0, LANES):
            values = load(x, t, d, LANES)
            gate = simd.sigmoid(values)
            store(dx, t, d, values * gate)  # Only for the weight's gradient.
            store(d_silu, t, d, gate + values * gate * (1 - gate))
    inputs = dx if has_silu else x
    _add_linear_grads(inputs, d_branch, d_weight[thread], d_bias[thread], pairs[thread])
    mixed_matmul(d_branch, weight, dx[:0], dx, pairs[thread])
    for t in range(len(x) if has_silu else 0):
        for d in range(0, x.shape[1], LANES):
            store(dx, t, d, load(dx, t, d, LANES) * load(d_silu, t, d, LANES))


@inlined
def _round_to_lanes(count: int) -> int:
    return LANES * -(-count // LANES)


@compiled
def _copy_rotated(source: Array, rotary: Array, sign: float, scale: float, target: Array) -> None:
    """Copy `scale * source` to `target`, padded with zeros, and apply any rotary embedding. A
    `sign` of -1 rotates backwards."""
    half = _as_uint64(min(source.shape[1], target.shape[1]) // 2)
    for t in range(len(source)):
        values, row = source[t], target[t]
        if len(rotary):
            for d in range(half):
                cos, sin = rotary[t, d] * scale, rotary[t, half + d] * (sign * scale)
                left, right = values[d], values[half + d]
                row[d], row[half + d] = left * cos - right * sin, left * sin + right * cos
        else:
            for d in range(half + half):
                row[d] = values[d] * scale
        for d in range(half + half, _as_uint64(len(row))):
            row[d] = 0


@inlined
def _transpose_padded(source: Array, target: Array) -> None:
    transpose(source, target)
    target[:, len(source) :] = 0


@compiled
def _attention_weights(
    queries: Array, keys: Array, bias: Array, bounds: Array, first: int, weights: Array
) -> None:
    """Compute softmax(bias + queries @ keys), over the keys within each query's `bounds`. `keys` is
    transposed, `bias` may have no rows, and `first` is the packed index of the first key."""
    matmul(queries, keys, bias, weights)
    for t in range(len(weights)):
        row, low, high = weights[t], bounds[t, 0] - first, bounds[t, 1] - first
        row[:low] = row[high:] = _LOG_ZERO
        peaks, sums = zeros(LANES) + _LOG_ZERO, zeros(LANES)
        for s in range(0, len(row), LANES):
            peaks = simd.maximum(peaks, load(weights, t, s, LANES))
        peak = simd.reduce_max(peaks)
        for s in range(0, len(row), LANES):
            values = simd.exp(load(weights, t, s, LANES) - peak)
            store(weights, t, s, values)
            sums += values
        row[:low] = row[high:] = 0
        scale = _ONE / simd.reduce_sum(sums)
        for s in range(0, len(row), LANES):
            store(weights, t, s, load(weights, t, s, LANES) * scale)


@inlined
def _spread(by_distance: Array, origin: int, bias: Array) -> None:
    """Give each key the score of its distance from each query. Column `origin` of `by_distance` is
    for the first query and the first key."""
    last = by_distance.shape[1] - LANES
    for t in range(len(bias)):
        for s in range(0, bias.shape[1], LANES):
            store(bias, t, s, load(by_distance, t, min(max(origin + s - t, 0), last), LANES))


@parallel_for
def attention(
    thread: int, job: int, _: int, x: Array, offsets: Array, bounds: Array, rotary: Array,
    distances: Array, origin: int, y: Array, scratch: Array, wide_scratch: Array,
) -> None:  # fmt: skip
    """Compute self-attention for one head of one utterance, from `x` (N, 3, H, D / H).

    The queries, keys and values are first copied to scratch space, and padded to whole SIMD
    vectors. `rotary` has the cosines and then the sines for each position, or no rows.

    Unless `distances` has no rows, its columns are embeddings that are added to the keys, where
    column `origin` is for the query's own frame. The first `LANES` columns must be alike, as must
    the last, and they serve for all further distances.
    """
    b, head = divmod(job, x.shape[2])
    head_dim = x.shape[3]
    frames, scale = slice(offsets[b], offsets[b + 1]), np.float32(1 / math.sqrt(head_dim))
    x, bounds = x[frames, :, head], bounds[frames]
    tall = scratch[thread, :, : len(x)]
    wide = wide_scratch[thread, :, :, : _round_to_lanes(len(x))]
    queries, values, buffer, keys = tall[0], tall[1], tall[2], wide[0, :head_dim]
    _copy_rotated(x[:, 1], rotary, _ONE, _ONE, buffer)
    _transpose_padded(buffer, keys)
    _copy_rotated(x[:, 0], rotary, _ONE, scale, queries)
    _copy_rotated(x[:, 2], rotary[:0], _ONE, _ONE, values)
    for start in range(0, len(x), wide.shape[1]):
        rows = slice(start, start + wide.shape[1])
        weights = wide[1, : len(x) - start]
        bias = weights if len(distances) else weights[:0]
        if len(distances):
            by_distance = wide_scratch[thread, 2, : len(weights), : distances.shape[1]]
            matmul(queries[rows], distances, distances[:0], by_distance)
            _spread(by_distance, origin - start, bias)
        _attention_weights(queries[rows], keys, bias, bounds[rows], offsets[b], weights)
        matmul(weights, values, values[:0], buffer[rows])
    _copy_rotated(buffer, rotary[:0], _ONE, _ONE, y[frames, head])


@inlined
def _softmax_backward(weights: Array, d_weights: Array) -> None:
    """Turn the gradient of a softmax's output into that of its input, in place."""
    for t in range(len(weights)):
        sums = zeros(LANES)
        for s in range(0, weights.shape[1], LANES):
            sums += load(weights, t, s, LANES) * load(d_weights, t, s, LANES)
        mean = simd.reduce_sum(sums)
        for s in range(0, weights.shape[1], LANES):
            centred = load(d_weights, t, s, LANES) - mean
            store(d_weights, t, s, centred * load(weights, t, s, LANES))


@parallel_for
def attention_backward(
    thread: int, job: int, _: int, x: Array, offsets: Array, bounds: Array, rotary: Array,
    dy: Array, dx: Array, scratch: Array, wide_scratch: Array,
) -> None:  # fmt: skip
    """Compute the gradient of `attention`. The attention weights are computed again, not saved."""
    b, head = divmod(job, x.shape[2])
    head_dim = x.shape[3]
    frames, scale = slice(offsets[b], offsets[b + 1]), np.float32(1 / math.sqrt(head_dim))
    x, dx, bounds, empty = x[frames, :, head], dx[frames, :, head], bounds[frames], rotary[:0]
    tall = scratch[thread, :, : len(x)]
    wide = wide_scratch[thread, :, :, : _round_to_lanes(len(x))]
    queries, keys, d_out = tall[0], tall[1], tall[2]
    d_queries, d_keys, d_values = tall[3], tall[4], tall[5]
    _copy_rotated(x[:, 0], rotary, _ONE, scale, queries)
    _copy_rotated(x[:, 1], rotary, _ONE, _ONE, keys)
    _copy_rotated(dy[frames, head], empty, _ONE, _ONE, d_out)
    keys_t = wide[0, :head_dim]
    _transpose_padded(keys, keys_t)
    _transpose_padded(x[:, 2], wide[1, :head_dim])
    for start in range(0, len(x), wide.shape[1]):
        rows, summed = slice(start, start + wide.shape[1]), len(x) * (start > 0)
        weights, d_weights = wide[2, : len(x) - start], wide[3, : len(x) - start]
        _attention_weights(queries[rows], keys_t, weights[:0], bounds[rows], offsets[b], weights)
        matmul(d_out[rows], wide[1, :head_dim], empty, d_weights)
        _softmax_backward(weights, d_weights)
        matmul(weights.T, d_out[rows], d_values[:summed], d_values)
        matmul(d_weights.T, queries[rows], d_keys[:summed], d_keys)
        matmul(d_weights, keys, empty, d_queries[rows])
    _copy_rotated(d_queries, rotary, -_ONE, scale, dx[:, 0])
    _copy_rotated(d_keys, rotary, -_ONE, _ONE, dx[:, 1])
    _copy_rotated(d_values, empty, _ONE, _ONE, dx[:, 2])


@inlined
def _convolve(x: Array, row: int, first: int, kernel: Array, bounds: Array, y: Array) -> None:
    """Convolve each channel of `x`. Output frame t reads only the frames within `bounds[t]`.

    The first tap of the first output is on frame `first`, which `x` holds at `row`. Where no bound
    is in the way, four outputs are summed at once, since a single sum would wait for each of its
    own additions.
    """
    size, width = kernel.shape
    t = 0
    while t < len(y):
        low, high = max(bounds[t, 0] - first - t, 0), min(bounds[t, 1] - first - t, size)
        has_four = t + 4 <= len(y) and bounds[t + 3, 0] <= first + t
        if has_four and first + t + 3 + size <= bounds[t, 1]:
            for d in range(0, width, LANES):
                s0 = s1 = s2 = s3 = zeros(LANES)
                for k in range(size):
                    weights = load(kernel, k, d, LANES)
                    s0 += weights * load(x, row + t + k, d, LANES)
                    s1 += weights * load(x, row + t + k + 1, d, LANES)
                    s2 += weights * load(x, row + t + k + 2, d, LANES)
                    s3 += weights * load(x, row + t + k + 3, d, LANES)
                store(y, t, d, s0)
                store(y, t + 1, d, s1)
                store(y, t + 2, d, s2)
                store(y, t + 3, d, s3)
            t += 4
        else:
            for d in range(0, width, LANES):
                sums = zeros(LANES)
                for k in range(low, high):
                    sums += load(kernel, k, d, LANES) * load(x, row + t + k, d, LANES)
                store(y, t, d, sums)
            t += 1


@parallel_for
def glu_conv(
    thread: int, start: int, end: int, x: Array, kernel: Array, bounds: Array, left_context: int,
    y: Array, scratch: Array,
) -> None:  # fmt: skip
    """Compute y = depthwise_conv(glu(x)). `bounds` has the range of frames that each reads."""
    size, width = kernel.shape
    gated, first = scratch[thread], start - left_context
    for t in range(max(first, 0), min(end + size - 1 - left_context, len(x))):
        for d in range(0, width, LANES):
            values = load(x, t, d, LANES) * simd.sigmoid(load(x, t, width + d, LANES))
            store(gated, t - first, d, values)
    _convolve(gated, 0, first, kernel, bounds[start:end], y[start:end])


@inlined
def _add_kernel_grads(
    gated: Array, first: int, bounds: Array, dy: Array, start: int, end: int, d_kernel: Array
) -> None:
    """Add the kernel's gradient for the rows from `start` to `end`, which have the same bounds."""
    size, width = d_kernel.shape
    for k in range(size):
        shift = first + k
        low, high = max(start, bounds[start, 0] - shift), min(end, bounds[start, 1] - shift)
        for d in range(0, width, LANES):
            s0 = s1 = s2 = zeros(LANES)
            t = low
            while t + 3 <= high:
                s0 += load(gated, t, d, LANES) * load(dy, t + shift, d, LANES)
                s1 += load(gated, t + 1, d, LANES) * load(dy, t + shift + 1, d, LANES)
                s2 += load(gated, t + 2, d, LANES) * load(dy, t + shift + 2, d, LANES)
                t += 3
            for last in range(t, high):
                s0 += load(gated, last, d, LANES) * load(dy, last + shift, d, LANES)
            add_to(d_kernel, size - 1 - k, d, s0 + s1 + s2)


@parallel_for
def glu_conv_backward(
    thread: int, start: int, end: int, x: Array, flipped: Array, bounds: Array, right_context: int,
    dy: Array, dx: Array, d_kernel: Array, scratch: Array,
) -> None:  # fmt: skip
    """Compute the gradients of `glu_conv`. `flipped` is the kernel reversed in time, and `bounds`
    has the range of frames that read each."""
    x, dx, bounds, width = x[start:end], dx[start:end], bounds[start:end], flipped.shape[1]
    gated, first, run_start = scratch[thread], start - right_context, 0
    _convolve(dy, first, first, flipped, bounds, dx)
    for t in range(len(x)):
        for d in range(0, width, LANES):
            gate = simd.sigmoid(load(x, t, width + d, LANES))
            values, grad = load(x, t, d, LANES) * gate, load(dx, t, d, LANES)
            store(gated, t, d, values)
            store(dx, t, d, grad * gate)
            store(dx, t, width + d, grad * values * (1 - gate))
    for t in range(1, len(x) + 1):
        if t == len(x) or bounds[t, 0] != bounds[run_start, 0]:
            _add_kernel_grads(gated, first, bounds, dy, run_start, t, d_kernel[thread])
            run_start = t


@inlined
def _gather_patches(x: Array, starts: Array, count: int, patches: Array) -> None:
    """Copy `count` patches of each window to the rows of `patches`. A window is the rows of `x`
    from its entry in `starts`. A patch is `PATCH_BINS` of their columns, two after the last."""
    for t in range(len(starts)):
        for row in range(patches.shape[1] // PATCH_BINS):
            for patch in range(count):
                values = load(x, starts[t] + row, 2 * patch, PATCH_BINS)
                store(patches, t * count + patch, row * PATCH_BINS, values)


@parallel_for
def patch_embed(
    thread: int, start: int, end: int, x: Array, starts: Array, filters: Array, bias: Array,
    weight_t: Array, out_bias: Array, hidden: Array, y: Array, scratch: Array, pairs: Array,
) -> None:  # fmt: skip
    """Compute hidden = relu(linear(patches)) for each window, and y = linear(hidden)."""
    block, count = hidden[start:end], hidden.shape[1] // filters.shape[1]
    _gather_patches(x, starts[start:end], count, scratch[thread])
    matmul(scratch[thread], filters, bias, block.reshape(-1, filters.shape[1]))
    for t in range(len(block)):
        for d in range(0, block.shape[1], LANES):
            store(block, t, d, simd.maximum(0, load(block, t, d, LANES)))
    mixed_matmul(block, weight_t, out_bias, y[start:end], pairs[thread])


@parallel_for
def patch_embed_backward(
    thread: int, start: int, end: int, x: Array, starts: Array, weight: Array, hidden: Array,
    dy: Array, d_filters: Array, d_bias: Array, d_weight: Array, d_out_bias: Array, scratch: Array,
    grad_scratch: Array, pairs: Array,
) -> None:  # fmt: skip
    """Compute the gradients of the parameters of `patch_embed`."""
    block, d_block = hidden[start:end], grad_scratch[thread][: end - start]
    channels = d_bias.shape[2]
    _add_linear_grads(block, dy[start:end], d_weight[thread], d_out_bias[thread], pairs[thread])
    mixed_matmul(dy[start:end], weight, block[:0], d_block, pairs[thread])
    for t in range(len(block)):
        for d in range(0, block.shape[1], LANES):
            is_positive = simd.minimum(1, load(block, t, d, LANES) * 1e30)
            store(d_block, t, d, load(d_block, t, d, LANES) * is_positive)
    _gather_patches(x, starts[start:end], block.shape[1] // channels, scratch[thread])
    by_patch = d_block.reshape(-1, channels)
    patches = scratch[thread][: len(by_patch)]
    # This product is so narrow that rounding its factors would take longer than it saves.
    _add_linear_grads(patches, by_patch, d_filters[thread], d_bias[thread], pairs[thread][:0])
