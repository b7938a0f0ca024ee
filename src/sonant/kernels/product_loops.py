"""A matrix product for use inside compiled loops.

Libraries first copy both matrices into their own order, and wake their threads for each product. At
a small model's sizes that takes longer than the multiplying.
"""

from typing import Any

from numba import float32, njit, void
from numba.core.codegen import get_host_cpu_features

from sonant.kernels import LANES
from sonant.kernels.compiling import OPTIONS, Array, inlined, kept
from sonant.kernels.lanes import element, load, store, transpose_eight, zeros

ROWS = 6
_HAS_WIDE_REGISTERS = "+avx512f" in get_host_cpu_features()


def _columns_of(count: int) -> Any:
    """`product`, for this many columns. The sums of six rows of them fill most of the registers."""

    @inlined
    def columns(left: Array, right: Array, start: Array, out: Array, at: int) -> None:
        last, given = len(out) - 1, len(start) - 1
        for r0 in range(0, len(out), ROWS):  # Past the end, the last row is done again.
            r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
            r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
            s0 = s1 = s2 = s3 = s4 = s5 = zeros(count)
            if given >= 0:
                s0 = load(start, min(r0, given), at, count)
                s1 = load(start, min(r1, given), at, count)
                s2 = load(start, min(r2, given), at, count)
                s3 = load(start, min(r3, given), at, count)
                s4 = load(start, min(r4, given), at, count)
                s5 = load(start, min(r5, given), at, count)
            for k in range(len(right)):
                row = load(right, k, at, count)
                s0 += row * element(left, r0, k)
                s1 += row * element(left, r1, k)
                s2 += row * element(left, r2, k)
                s3 += row * element(left, r3, k)
                s4 += row * element(left, r4, k)
                s5 += row * element(left, r5, k)
            store(out, r0, at, s0)
            store(out, r1, at, s1)
            store(out, r2, at, s2)
            store(out, r3, at, s3)
            store(out, r4, at, s4)
            store(out, r5, at, s5)

    return columns


_four, _two, _one = (_columns_of(count * LANES) for count in (4, 2, 1))
_matrix = float32[:, :]


@kept(njit, void(*[_matrix] * 4), **OPTIONS)
def product(left: Array, right: Array, start: Array, out: Array) -> None:
    """out = start + left @ right, whose width is a multiple of `LANES`. `start` may be `out`, one
    row or no rows, and only `left` may be a transposed view."""
    at, width = 0, out.shape[1]
    if _HAS_WIDE_REGISTERS:
        while width - at >= 4 * LANES:
            _four(left, right, start, out, at)
            at += 4 * LANES
        if width - at >= 2 * LANES:
            _two(left, right, start, out, at)
            at += 2 * LANES
    while at < width:
        _one(left, right, start, out, at)
        at += LANES


@kept(njit, void(_matrix, _matrix), **OPTIONS)
def transpose(source: Array, target: Array) -> None:
    """Of `source`, as many columns as `target` has rows."""
    rows, columns = len(source), len(target)
    for i in range(0, rows - 7, 8):
        for j in range(0, columns - 7, 8):
            transpose_eight(source, i, j, target)
    for j in range(columns):
        for i in range(rows - rows % 8 if j < columns - columns % 8 else 0, rows):
            target[j, i] = source[i, j]


@kept(njit, void(*[_matrix] * 3), **OPTIONS)
def symmetric_product(left: Array, right: Array, out: Array) -> None:
    """For one that is known to be so."""
    width = LANES * (1 + _HAS_WIDE_REGISTERS)
    for at in range(0, len(out), width):
        end = at + width
        product(left[at:], right[:, at:end], out[:0], out[at:, at:end])
        transpose(out[end:, at:end], out[at:end, end:])
