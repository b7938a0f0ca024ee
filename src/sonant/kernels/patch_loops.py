"""The loops of `fused.Patches`, in the manner of `fused_loops`.

A frame's window is the rows of `x` from its place in `starts`. Each patch is `PATCH_BINS` of their
columns, and begins two after the one before.
"""

from sonant.kernels import LANES, PATCH_BINS
from sonant.kernels.compiling import Array, inlined
from sonant.kernels.fused_loops import add_gradients
from sonant.kernels.lanes import larger, load, smaller, store
from sonant.kernels.product_loops import product
from sonant.kernels.threads import in_parallel


@inlined
def _gather(x: Array, starts: Array, count: int, patches: Array) -> None:
    for t in range(len(starts)):
        for row in range(patches.shape[1] // PATCH_BINS):
            for patch in range(count):
                values = load(x, starts[t] + row, 2 * patch, PATCH_BINS)
                store(patches, t * count + patch, row * PATCH_BINS, values)


@in_parallel
def patches(
    thread: int, at: int, end: int, x: Array, starts: Array, filters: Array, bias: Array,
    transposed: Array, last_bias: Array, hidden: Array, out: Array, room: Array,
) -> None:  # fmt: skip
    own, count = hidden[at:end], hidden.shape[1] // filters.shape[1]
    _gather(x, starts[at:end], count, room[thread])
    product(room[thread], filters, bias, own.reshape(-1, filters.shape[1]))
    for t in range(len(own)):
        for d in range(0, own.shape[1], LANES):
            store(own, t, d, larger(0, load(own, t, d, LANES)))
    product(own, transposed, last_bias, out[at:end])


@in_parallel
def patches_back(
    thread: int, at: int, end: int, x: Array, starts: Array, weight: Array, hidden: Array,
    to_out: Array, to_filters: Array, to_bias: Array, to_weight: Array, to_last_bias: Array,
    room: Array, more_room: Array,
) -> None:  # fmt: skip
    own, to_own, channels = hidden[at:end], more_room[thread][: end - at], to_bias.shape[2]
    add_gradients(own, to_out[at:end], to_weight[thread], to_last_bias[thread])
    product(to_out[at:end], weight, own[:0], to_own)
    for t in range(len(own)):
        for d in range(0, own.shape[1], LANES):
            is_on = smaller(1, load(own, t, d, LANES) * 1e30)
            store(to_own, t, d, load(to_own, t, d, LANES) * is_on)
    _gather(x, starts[at:end], own.shape[1] // channels, room[thread])
    by_patch = to_own.reshape(-1, channels)
    add_gradients(room[thread][: len(by_patch)], by_patch, to_filters[thread], to_bias[thread])
