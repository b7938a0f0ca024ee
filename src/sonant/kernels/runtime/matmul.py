"""A matrix product for use inside compiled loops.

Libraries first copy both matrices into their own order, and wake their threads for each product. At
a small model's sizes that takes longer than the multiplying.
"""

from typing import Any

from numba import float32, njit, void
from numba.core.codegen import get_host_cpu_features

from sonant.kernels import LANES
from sonant.kernels.runtime.jit import JIT_OPTIONS, Array, inlined, with_cache
from sonant.kernels.runtime.simd import load, load_scalar, store, transpose_8x8, zeros

TILE_ROWS = 6
_HAS_AVX512 = "+avx512f" in get_host_cpu_features()


def _make_tile_kernel(count: int) -> Any:
    """`product`, for this many columns. The sums of six rows of them fill most of the registers."""

    @inlined
    def columns(left: Array, right: Array, start: Array, out: Array, at: int) -> None:
        last, given = len(out) - 1, len(start) - 1
        for r0 in range(0, len(out), TILE_ROWS):  # Past the end, the last row is done again.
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
                s0 += row * load_scalar(left, r0, k)
                s1 += row * load_scalar(left, r1, k)
                s2 += row * load_scalar(left, r2, k)
                s3 += row * load_scalar(left, r3, k)
                s4 += row * load_scalar(left, r4, k)
                s5 += row * load_scalar(left, r5, k)
            store(out, r0, at, s0)
            store(out, r1, at, s1)
            store(out, r2, at, s2)
            store(out, r3, at, s3)
            store(out, r4, at, s4)
            store(out, r5, at, s5)

    return columns


_tile_x4, _tile_x2, _tile_x1 = (_make_tile_kernel(count * LANES) for count in (4, 2, 1))
_MATRIX = float32[:, :]


@with_cache(njit, void(*[_MATRIX] * 4), **JIT_OPTIONS)
def matmul(left: Array, right: Array, start: Array, out: Array) -> None:
    """out = start + left @ right, whose width is a multiple of `LANES`. `start` may be `out`, one
    row or no rows, and only `left` may be a transposed view."""
    at, width = 0, out.shape[1]
    if _HAS_AVX512:
        while width - at >= 4 * LANES:
            _tile_x4(left, right, start, out, at)
            at += 4 * LANES
        if width - at >= 2 * LANES:
            _tile_x2(left, right, start, out, at)
            at += 2 * LANES
    while at < width:
        _tile_x1(left, right, start, out, at)
        at += LANES


@with_cache(njit, void(_MATRIX, _MATRIX), **JIT_OPTIONS)
def transpose(source: Array, target: Array) -> None:
    """Of `source`, as many columns as `target` has rows."""
    rows, columns = len(source), len(target)
    for i in range(0, rows - 7, 8):
        for j in range(0, columns - 7, 8):
            transpose_8x8(source, i, j, target)
    for j in range(columns):
        for i in range(rows - rows % 8 if j < columns - columns % 8 else 0, rows):
            target[j, i] = source[i, j]


@with_cache(njit, void(*[_MATRIX] * 3), **JIT_OPTIONS)
def symmetric_matmul(left: Array, right: Array, out: Array) -> None:
    """For one that is known to be so."""
    width = LANES * (1 + _HAS_AVX512)
    for at in range(0, len(out), width):
        end = at + width
        matmul(left[at:], right[:, at:end], out[:0], out[at:, at:end])
        transpose(out[end:, at:end], out[at:end, end:])
