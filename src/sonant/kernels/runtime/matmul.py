"""Matrix products (GEMM) for use inside compiled kernels, in float32 or from bfloat16 factors.

BLAS libraries first pack both matrices into their own layout, and wake their threads for each
product. At a small model's sizes, that takes longer than the multiplication.

The processor multiplies bfloat16 numbers in pairs, and adds both products to one float32 sum. So
here a pair is held in the bits of one float32, and the same loop serves both precisions.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, float32, types, void
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from sonant.kernels import LANES
from sonant.kernels.runtime.jit import Array, inlined, linked
from sonant.kernels.runtime.simd import SimdVector, broadcast, load, matrix_at, store, transpose_8x8

TILE_ROWS = 6
"""The number of output rows that are computed together."""
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES
"""Whether `mixed_matmul` can multiply in bfloat16."""
_MAX_VECTORS = 4 if "+avx512f" in _FEATURES else 1  # In a row of a tile, for it to fit in registers
_PANEL_WIDTH = _MAX_VECTORS * LANES
_MATRIX = float32[:, :]
_VECTOR = SimdVector(LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_INDEX = ir.IntType(64)


def _add_float32_product(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    return builder.fadd(sums, builder.fmul(left, right, flags=("contract",)), flags=("contract",))


def _add_bfloat16_products(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    kind = ir.FunctionType(sums.type, [sums.type, _WORDS, _WORDS])
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    pairs = [builder.bitcast(factor, _WORDS) for factor in (left, right)]
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [sums, *pairs])


class _Matrix:
    """Generates the code that reads and writes a float32 matrix, from some column on."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any, column: Any) -> None:
        array, self._builder = context.make_array(kind)(context, builder, value), builder
        self.rows = builder.extract_value(array.shape, 0)
        self._strides = cgutils.unpack_tuple(builder, array.strides)
        self._start = cgutils.pointer_add(builder, array.data, builder.mul(column, _INDEX(4)))

    def element(self, row: Any, column: Any) -> Any:
        """Return a pointer to one element. The matrix may be a transposed view."""
        parts = map(self._builder.mul, (row, column), self._strides)
        return cgutils.pointer_add(self._builder, self._start, self._builder.add(*parts))

    def vectors(self, row: Any, count: int) -> list[Any]:
        """Return pointers to the first `count` vectors of a row, which must be contiguous."""
        first = self._builder.bitcast(self.element(row, _INDEX(0)), _VECTOR.vector.as_pointer())
        return [self._builder.gep(first, [_INDEX(number)]) for number in range(count)]


def _emit_tiles(
    context: Any, builder: Any, matrices: list[_Matrix], count: int, add_product: Callable[..., Any]
) -> None:
    """Generate the product for `count` vectors of columns, `TILE_ROWS` rows at a time."""
    left, right, init, out = matrices

    def clamp(row: Any, matrix: _Matrix) -> Any:
        last = builder.sub(matrix.rows, _INDEX(1))
        return builder.select(builder.icmp_signed("<", row, last), row, last)

    with cgutils.for_range_slice(builder, _INDEX(0), out.rows, _INDEX(TILE_ROWS)) as (first, _):
        # Past the end, the last row is done again.
        rows = [clamp(builder.add(first, _INDEX(number)), out) for number in range(TILE_ROWS)]
        zero = _VECTOR.vector(None)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(count)] for _ in rows]
        with builder.if_then(builder.icmp_signed(">", init.rows, _INDEX(0))):
            for row, slots in zip(rows, sums, strict=True):
                for source, slot in zip(init.vectors(clamp(row, init), count), slots, strict=True):
                    builder.store(builder.load(source, align=4), slot)
        with cgutils.for_range(builder, right.rows) as loop:
            columns = [builder.load(p, align=4) for p in right.vectors(loop.index, count)]
            for row, slots in zip(rows, sums, strict=True):
                factor = builder.load(left.element(row, loop.index))
                factors = broadcast(context, builder, factor, float32, _VECTOR)
                for values, slot in zip(columns, slots, strict=True):
                    builder.store(add_product(builder, builder.load(slot), factors, values), slot)
        for row, slots in zip(rows, sums, strict=True):
            for target, slot in zip(out.vectors(row, count), slots, strict=True):
                builder.store(builder.load(slot), target, align=4)


def _make_panel_product(add_product: Callable[..., Any]) -> Any:
    """Return a function that computes the `width` columns of `out` from `column` on.

    They are those of `init`, plus `left` times the first `width` columns of `panel`.
    """

    @intrinsic
    def multiply(
        typing: Any, left: Any, panel: Any, init: Any, out: Any, column: Any, width: Any
    ) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
            starts = _INDEX(0), _INDEX(0), args[4], args[4]
            parts = zip(signature.args, args, starts, strict=False)
            matrices = [_Matrix(context, builder, *part) for part in parts]
            for count in range(1, _MAX_VECTORS + 1):
                with builder.if_then(builder.icmp_signed("==", args[5], _INDEX(count * LANES))):
                    _emit_tiles(context, builder, matrices, count, add_product)

        return types.none(left, panel, init, out, types.int64, types.int64), codegen

    return multiply


_multiply_float32 = _make_panel_product(_add_float32_product)
_multiply_bfloat16 = _make_panel_product(_add_bfloat16_products)


@inlined
def _panel_width(columns: int) -> int:
    """Return how many of the remaining columns to take next. A narrow last panel would be slow."""
    if _PANEL_WIDTH < columns <= _PANEL_WIDTH + _PANEL_WIDTH // 2:
        return _PANEL_WIDTH - LANES
    return min(columns, _PANEL_WIDTH)


@linked(void(*[_MATRIX] * 4))
def matmul(left: Array, right: Array, init: Array, out: Array) -> None:
    """Compute out = init + left @ right, whose width must be a multiple of `LANES`.

    `init` may be `out` itself, one row (a bias) or no rows (zero). Only `left` may be a transposed
    view.
    """
    column = 0
    while column < out.shape[1]:
        width = _panel_width(out.shape[1] - column)
        _multiply_float32(left, right[:, column:], init, out, column, width)
        column += width


def _rounded_bits(builder: Any, values: Any) -> Any:
    """Return a vector's bits, changed so that their upper halves are the nearest bfloat16."""
    return builder.add(builder.bitcast(values, _WORDS), _WORDS(0x8000))


@intrinsic
def _pair_vectors(typing: Any, first: Any, second: Any) -> Any:
    """Round two vectors to bfloat16, and return a vector with a pair of them in each lane."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low, high = (_rounded_bits(builder, values) for values in args)
        pairs = builder.or_(builder.lshr(low, _WORDS(16)), builder.and_(high, _WORDS(-0x10000)))
        return builder.bitcast(pairs, _VECTOR.vector)

    return _VECTOR(first, second), codegen


@intrinsic
def _pair_lanes(typing: Any, values: Any) -> Any:
    """Round a vector to bfloat16, and return one of half the length that pairs its neighbours."""
    kind = SimdVector(LANES // 2)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        upper_halves = builder.lshr(_rounded_bits(builder, args[0]), _WORDS(16))
        halves = builder.trunc(upper_halves, ir.VectorType(ir.IntType(16), LANES))
        return builder.bitcast(halves, kind.vector)

    return kind(values), codegen


@linked(void(_MATRIX, _MATRIX, types.int64))
def _pair_rows(source: Array, target: Array, width: int) -> None:
    """Write the first `width` columns of each two rows as one row of bfloat16 pairs."""
    for row in range(len(source) // 2):
        for column in range(0, width, LANES):
            first = load(source, 2 * row, column, LANES)
            second = load(source, 2 * row + 1, column, LANES)
            store(target, row, column, _pair_vectors(first, second))
    for column in range(0, width if len(source) % 2 else 0, LANES):
        first = load(source, len(source) - 1, column, LANES)
        store(target, len(source) // 2, column, _pair_vectors(first, first * 0))


def mixed_scratch_size(rows: int, width: int) -> int:
    """Return the scratch space that `mixed_matmul` needs, if `left` or its transpose has at most
    these rows and this width."""
    size = (rows + 1 + _PANEL_WIDTH) * (width + LANES + _PANEL_WIDTH) // 2
    return size + -size % LANES


@linked(void(*[_MATRIX] * 4, float32[::1]))
def mixed_matmul(left: Array, right: Array, init: Array, out: Array, scratch: Array) -> None:
    """Compute `matmul` with both factors rounded to bfloat16, and the sums in float32.

    The contiguous axis of `left` must be a multiple of `LANES` long. If `scratch` is empty, or the
    processor lacks the instruction, nothing is rounded.
    """
    if not HAS_BFLOAT16:
        return matmul(left, right, init, out)
    if not len(scratch):
        return matmul(left, right, init, out)
    rows, depth, address = len(out), (len(right) + 1) // 2, np.int64(scratch.ctypes.data)
    panel_size = 4 * depth * _PANEL_WIDTH
    if left.strides[1] == 4:
        pairs = matrix_at(address + panel_size, (rows, depth))
        for row in range(rows):
            for column in range(0, len(right), LANES):
                store(pairs, row, column // 2, _pair_lanes(load(left, row, column, LANES)))
    else:  # Rows that are a power of two apart would collide in the processor's cache.
        transposed = matrix_at(address + panel_size, (depth, rows + LANES))
        _pair_rows(left.T, transposed, rows)
        pairs = transposed.T
    column = 0
    while column < out.shape[1]:
        width = _panel_width(out.shape[1] - column)
        panel = matrix_at(address, (depth, width))
        _pair_rows(right[:, column:], panel, width)
        _multiply_bfloat16(pairs, panel, init, out, column, width)
        column += width
    return None


@linked(void(_MATRIX, _MATRIX))
def transpose(source: Array, target: Array) -> None:
    """Write the transpose of the first `len(target)` columns of `source` to `target`."""
    rows, columns = len(source), len(target)
    for i in range(0, rows - 7, 8):
        for j in range(0, columns - 7, 8):
            transpose_8x8(source, i, j, target)
    for j in range(columns):
        for i in range(rows - rows % 8 if j < columns - columns % 8 else 0, rows):
            target[j, i] = source[i, j]


@linked(void(*[_MATRIX] * 3))
def symmetric_matmul(left: Array, right: Array, out: Array) -> None:
    """Compute a product that is known to be symmetric, from its lower triangle alone."""
    width = min(2 * LANES, _PANEL_WIDTH)
    for col in range(0, len(out), width):
        end = col + width
        matmul(left[col:], right[:, col:end], out[:0], out[col:, col:end])
        transpose(out[end:, col:end], out[col:end, end:])
