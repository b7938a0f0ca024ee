"""A matrix product (GEMM) for use inside compiled kernels.

BLAS libraries first pack both matrices into their own layout, and wake their threads for each
product. At a small model's sizes, that takes longer than the multiplication.
"""

from typing import Any

from numba import float32, njit, void
from numba.core.codegen import get_host_cpu_features

from sonant.kernels import LANES
from sonant.kernels.runtime.jit import JIT_OPTIONS, Array, inlined, with_cache
from sonant.kernels.runtime.simd import load, load_scalar, store, transpose_8x8, zeros

TILE_ROWS = 6
"""The number of output rows that are computed together."""
_HAS_AVX512 = "+avx512f" in get_host_cpu_features()
_MATRIX = float32[:, :]


def _make_tile_kernel(count: int) -> Any:
    """Return `matmul` for the `count` columns from `col` on. It sums six rows at a time, which
    fills most of the registers."""

    @inlined
    def tile(left: Array, right: Array, init: Array, out: Array, col: int) -> None:
        last, last_init = len(out) - 1, len(init) - 1
        for r0 in range(0, len(out), TILE_ROWS):  # Past the end, the last row is done again.
            r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
            r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
            s0 = s1 = s2 = s3 = s4 = s5 = zeros(count)
            if last_init >= 0:
                s0 = load(init, min(r0, last_init), col, count)
                s1 = load(init, min(r1, last_init), col, count)
                s2 = load(init, min(r2, last_init), col, count)
                s3 = load(init, min(r3, last_init), col, count)
                s4 = load(init, min(r4, last_init), col, count)
                s5 = load(init, min(r5, last_init), col, count)
            for k in range(len(right)):
                row = load(right, k, col, count)
                s0 += row * load_scalar(left, r0, k)
                s1 += row * load_scalar(left, r1, k)
                s2 += row * load_scalar(left, r2, k)
                s3 += row * load_scalar(left, r3, k)
                s4 += row * load_scalar(left, r4, k)
                s5 += row * load_scalar(left, r5, k)
            store(out, r0, col, s0)
            store(out, r1, col, s1)
            store(out, r2, col, s2)
            store(out, r3, col, s3)
            store(out, r4, col, s4)
            store(out, r5, col, s5)

    return tile


_tile_x4, _tile_x2, _tile_x1 = (_make_tile_kernel(count * LANES) for count in (4, 2, 1))


@with_cache(njit, void(*[_MATRIX] * 4), **JIT_OPTIONS)
def matmul(left: Array, right: Array, init: Array, out: Array) -> None:
    """Compute out = init + left @ right, whose width must be a multiple of `LANES`.

    `init` may be `out` itself, one row (a bias) or no rows (zero). Only `left` may be a transposed
    view.
    """
    col, width = 0, out.shape[1]
    if _HAS_AVX512:
        while width - col >= 4 * LANES:
            _tile_x4(left, right, init, out, col)
            col += 4 * LANES
        if width - col >= 2 * LANES:
            _tile_x2(left, right, init, out, col)
            col += 2 * LANES
    while col < width:
        _tile_x1(left, right, init, out, col)
        col += LANES


@with_cache(njit, void(_MATRIX, _MATRIX), **JIT_OPTIONS)
def transpose(source: Array, target: Array) -> None:
    """Write the transpose of the first `len(target)` columns of `source` to `target`."""
    rows, columns = len(source), len(target)
    for i in range(0, rows - 7, 8):
        for j in range(0, columns - 7, 8):
            transpose_8x8(source, i, j, target)
    for j in range(columns):
        for i in range(rows - rows % 8 if j < columns - columns % 8 else 0, rows):
            target[j, i] = source[i, j]


@with_cache(njit, void(*[_MATRIX] * 3), **JIT_OPTIONS)
def symmetric_matmul(left: Array, right: Array, out: Array) -> None:
    """Compute a product that is known to be symmetric, from its lower triangle alone."""
    width = LANES * (1 + _HAS_AVX512)
    for col in range(0, len(out), width):
        end = col + width
        matmul(left[col:], right[:, col:end], out[:0], out[col:, col:end])
        transpose(out[end:, col:end], out[col:end, end:])
