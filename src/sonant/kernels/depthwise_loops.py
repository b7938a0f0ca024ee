"""The loops of `fused.Mix`, in the manner of `fused_loops`.

One sum would wait for each of its own additions, so they keep several going. `bounds` has, for each
frame, the range of those that it may read.
"""

from sonant.kernels import LANES
from sonant.kernels.compiling import Array, inlined
from sonant.kernels.lanes import add_to, load, sigmoid, store, zeros
from sonant.kernels.threads import in_parallel


@inlined
def _filter(x: Array, row: int, first: int, kernel: Array, bounds: Array, out: Array) -> None:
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


@in_parallel
def mix(
    thread: int, at: int, end: int, x: Array, kernel: Array, bounds: Array, back: int, out: Array,
    room: Array,
) -> None:  # fmt: skip
    (size, width), gated, first = kernel.shape, room[thread], at - back
    for t in range(max(first, 0), min(end + size - 1 - back, len(x))):
        for d in range(0, width, LANES):
            values = load(x, t, d, LANES) * sigmoid(load(x, t, width + d, LANES))
            store(gated, t - first, d, values)
    _filter(gated, 0, first, kernel, bounds[at:end], out[at:end])


@inlined
def _correlate(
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


@in_parallel
def mix_back(
    thread: int, at: int, end: int, x: Array, flipped: Array, bounds: Array, ahead: int,
    to_out: Array, to_x: Array, to_kernel: Array, room: Array,
) -> None:  # fmt: skip
    """Here `bounds` has the frames that read each."""
    x, to_x, bounds, width = x[at:end], to_x[at:end], bounds[at:end], flipped.shape[1]
    gated, first, start = room[thread], at - ahead, 0
    _filter(to_out, first, first, flipped, bounds, to_x)
    for t in range(len(x)):
        for d in range(0, width, LANES):
            gate = sigmoid(load(x, t, width + d, LANES))
            values, above = load(x, t, d, LANES) * gate, load(to_x, t, d, LANES)
            store(gated, t, d, values)
            store(to_x, t, d, above * gate)
            store(to_x, t, width + d, above * values * (1 - gate))
    for t in range(1, len(x) + 1):
        if t == len(x) or bounds[t, 0] != bounds[start, 0]:
            _correlate(gated, first, bounds, to_out, start, t, to_kernel[thread])
            start = t
