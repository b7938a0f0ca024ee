"""Quantising to 8-bit integers, and their matrix product on x86 processors that have AVX2.

`model/int8` describes the method. AVX2 multiplies bytes at four times the rate of floats, but only
into 16-bit sums. The usual routines widen every sum to 32 bits at once, which halves that rate.
This one widens once for each `INT8_CHUNK` inputs. No sum can overflow, because of the
Cauchy-Schwarz inequality: `quantize` limits the norm of the values that go into one sum.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sonant.kernels import INT8_CHUNK, LANES
from sonant.kernels.runtime.jit import Array, inlined
from sonant.kernels.runtime.simd import (
    SimdVector,
    element_pointer,
    load,
    maximum,
    mean_and_rstd,
    reduce_max,
    reduce_sum,
    sigmoid,
    store,
    transpose_8x8,
    zeros,
)
from sonant.kernels.runtime.threads import parallel_for

TILE_ROWS = 6
"""The number of output rows that are summed together, in 12 of the 16 registers."""
INPUT_OFFSET = 128
"""What `matmul` expects to be added to its left matrix, since AVX2 wants one factor unsigned."""
_STEPS = INT8_CHUNK // 4  # Each instruction takes four consecutive inputs.
_ROUNDING_NORM = 0.5 * (INT8_CHUNK / 2) ** 0.5  # The most that rounding can add to a sum's norm.
_MAX_BLOCK_ROWS = 384  # This many rows of the left matrix stay in the cache.

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_BYTES, _SHORTS, _INTS = ir.VectorType(_I8, 32), ir.VectorType(_I16, 16), ir.VectorType(_I32, 8)
_FLOATS = ir.VectorType(ir.FloatType(), 8)


@intrinsic
def _hadamard_lanes(typing: Any, values: Any) -> Any:
    """Return the unnormalised Walsh-Hadamard transform of a vector's lanes."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, lanes = args[0], range(LANES)
        for bit in (1 << power for power in range(LANES.bit_length() - 1)):
            partners = ir.VectorType(_I32, LANES)([lane ^ bit for lane in lanes])
            signs = values.vector([-1.0 if lane & bit else 1.0 for lane in lanes])
            x = builder.fadd(builder.shuffle_vector(x, x, partners), builder.fmul(x, signs))
        return x

    return values(values), codegen


@intrinsic
def _first_pairs(typing: Any) -> Any:
    """Return a vector with ones in the first two of each four lanes, and zeros in the others."""
    kind = SimdVector(LANES)
    return kind(), lambda *_: kind.vector([float(lane % 4 < 2) for lane in range(LANES)])


@intrinsic
def _store_bytes(typing: Any, array: Any, row: Any, column: Any, values: Any) -> Any:
    """Store the lowest byte of each lane's bits."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        bits = builder.bitcast(args[3], ir.VectorType(_I32, LANES))
        low = builder.trunc(bits, ir.VectorType(_I8, LANES))
        address = element_pointer(context, builder, signature, args)
        builder.store(low, builder.bitcast(address, low.type.as_pointer()), align=1)

    return types.none(array, row, column, values), codegen


@intrinsic
def _int_bits_to_floats(typing: Any, values: Any) -> Any:
    """Read each lane's bits as a 32-bit integer, and convert that to a float."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(builder.bitcast(args[0], ir.VectorType(_I32, LANES)), values.vector)

    return values(values), codegen


@inlined
def _prepare(
    x: Array, row: int, gain: Array, shift: Array, silu: bool, scratch: Array, thread: int
) -> None:
    """Copy a row to a thread's scratch row, through a layer norm if `gain` has a row, and then
    through a SiLU if that is asked for."""
    mean, rstd = mean_and_rstd(x, row) if len(gain) else (np.float32(0), np.float32(1))
    for i in range(0, x.shape[1], LANES):
        values = load(x, row, i, LANES)
        if len(gain):
            values = (values - mean) * rstd * load(gain, 0, i, LANES) + load(shift, 0, i, LANES)
        store(scratch, thread, i, values * sigmoid(values) if silu else values)


@inlined
def _rotate(factors: Array, scratch: Array, thread: int) -> None:
    """Multiply a thread's scratch row by `factors`, and apply the Walsh-Hadamard transform."""
    width = scratch.shape[1]
    for i in range(0, width, LANES):
        scaled = load(scratch, thread, i, LANES) * load(factors, 0, i, LANES)
        store(scratch, thread, i, _hadamard_lanes(scaled))
    step = LANES
    while width % (4 * step) == 0:  # Two stages at once halve the loads and stores.
        for first in range(0, width, 4 * step):
            for i in range(first, first + step, LANES):
                a, b = load(scratch, thread, i, LANES), load(scratch, thread, i + step, LANES)
                c = load(scratch, thread, i + 2 * step, LANES)
                d = load(scratch, thread, i + 3 * step, LANES)
                store(scratch, thread, i, (a + b) + (c + d))
                store(scratch, thread, i + step, (a - b) + (c - d))
                store(scratch, thread, i + 2 * step, (a + b) - (c + d))
                store(scratch, thread, i + 3 * step, (a - b) - (c - d))
        step *= 4
    if width % (2 * step) == 0:
        for first in range(0, width, 2 * step):
            for i in range(first, first + step, LANES):
                low, high = load(scratch, thread, i, LANES), load(scratch, thread, i + step, LANES)
                store(scratch, thread, i, low + high)
                store(scratch, thread, i + step, low - high)


@parallel_for
def quantize(
    thread: int,
    start: int,
    end: int,
    x: Array,  # (N, D)
    gain: Array,  # (1, D) for a layer norm, or (0, D) for none
    shift: Array,  # The same.
    silu: bool,
    factors: Array,  # (1, D)
    max_value: float,
    max_norm: float,
    offset: int,
    ints: Array,  # (N, D or more), the result
    scales: Array,  # (N,), the result
    scratch: Array,  # (threads, D)
) -> None:
    """Rotate rows, and round each at the finest scale that keeps it within both limits.

    `max_norm` applies to the half of a chunk that `matmul` sums in one 16-bit integer.
    """
    for row in range(start, end):
        _prepare(x, row, gain, shift, silu, scratch, thread)
        _rotate(factors, scratch, thread)
        peaks, energy = zeros(LANES), np.float32(0)
        for chunk in range(0, x.shape[1], INT8_CHUNK):
            sums = zeros(LANES)
            for i in range(chunk, chunk + INT8_CHUNK, LANES):
                values = load(scratch, thread, i, LANES)
                squares = values * values
                sums, peaks = sums + squares, maximum(peaks, squares)
            first = reduce_sum(sums * _first_pairs())
            energy = max(energy, first, reduce_sum(sums) - first)
        by_norm = np.sqrt(energy) / (max_norm - _ROUNDING_NORM)
        scale = max(np.sqrt(reduce_max(peaks)) / max_value, by_norm, 1e-30)
        scales[row] = scale + 0 * reduce_sum(load(scratch, thread, 0, LANES))  # NaN stays NaN.
        # Adding 1.5 * 2^23 rounds a float, and leaves that integer in its lowest bits.
        inverse, rounder = np.float32(1 / scale), np.float32((3 << 22) + offset)
        for i in range(0, x.shape[1], LANES):
            _store_bytes(ints, row, i, load(scratch, thread, i, LANES) * inverse + rounder)


@parallel_for
def rescale(
    _: int, start: int, end: int, sums: Array, row_scales: Array, column_scales: Array, bias: Array
) -> None:
    """Turn a product's 32-bit integers, which `sums` views as floats, into its result, in place."""
    for row in range(start, end):
        for i in range(0, sums.shape[1], LANES):
            values = _int_bits_to_floats(load(sums, row, i, LANES)) * row_scales[row]
            store(sums, row, i, values * load(column_scales, 0, i, LANES) + load(bias, 0, i, LANES))


def _call_avx2(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.avx2.{name}")
    return builder.call(function, args)


def _load_at(builder: Any, kind: Any, address: Any, offset: Any) -> Any:
    """Load a value of an LLVM type from `offset` bytes after an integer address."""
    return builder.load(builder.inttoptr(builder.add(address, offset), kind.as_pointer()), align=1)


def _repeat(builder: Any, value: Any) -> Any:
    """Return a vector of eight copies of a 32-bit value."""
    vector = builder.insert_element(ir.VectorType(value.type, 8)(None), value, _I32(0))
    return builder.shuffle_vector(vector, vector, _INTS(None))


@intrinsic
def _write_offset_sums(typing: Any, panel: Any, chunks: Any, target: Any) -> Any:
    """For each chunk of a panel, write the 16-bit sums that cancel `INPUT_OFFSET`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        panel, chunks, target = args
        offsets = _BYTES(INPUT_OFFSET)
        with cgutils.for_range(builder, chunks) as chunk:
            weights = builder.add(panel, builder.mul(chunk.index, _I64(64 * _STEPS)))
            for half in (0, 32):
                total = _SHORTS(0)
                for step in range(_STEPS):
                    values = _load_at(builder, _BYTES, weights, _I64(64 * step + half))
                    products = _call_avx2(builder, "pmadd.ub.sw", _SHORTS, offsets, values)
                    total = builder.sub(total, products)
                offset = builder.add(builder.mul(chunk.index, _I64(64)), _I64(half))
                address = builder.inttoptr(builder.add(target, offset), _SHORTS.as_pointer())
                builder.store(total, address, align=1)

    return types.none(types.int64, types.int64, types.int64), codegen


@intrinsic
def _sum_tile(
    typing: Any, rows: Any, stride: Any, panel: Any, starts: Any, chunks: Any, target: Any
) -> Any:
    """Multiply `TILE_ROWS` rows, `stride` bytes apart, by a panel, and write the sums as floats.

    All but `stride` and `chunks` are addresses. The 16-bit sums begin at `starts`. They may wrap
    around on the way, which does no harm since their final values fit.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first_row, stride, panel, starts, chunks, target = args
        rows = [builder.add(first_row, builder.mul(stride, _I64(n))) for n in range(TILE_ROWS)]
        totals = [cgutils.alloca_once_value(builder, _INTS(0)) for _ in range(2 * TILE_ROWS)]
        sums = [cgutils.alloca_once(builder, _SHORTS) for _ in totals]
        with cgutils.for_range(builder, chunks) as chunk:
            start = builder.add(starts, builder.mul(chunk.index, _I64(64)))
            for index, slot in enumerate(sums):
                builder.store(_load_at(builder, _SHORTS, start, _I64(index % 2 * 32)), slot)
            first_step = builder.mul(chunk.index, _I64(_STEPS))
            last_step = builder.add(first_step, _I64(_STEPS))
            with cgutils.for_range_slice(builder, first_step, last_step, _I64(1)) as (step, _):
                address = builder.add(panel, builder.mul(step, _I64(64)))
                weights = [_load_at(builder, _BYTES, address, _I64(half)) for half in (0, 32)]
                for number, row in enumerate(rows):
                    four = _load_at(builder, _I32, row, builder.mul(step, _I64(4)))
                    inputs = builder.bitcast(_repeat(builder, four), _BYTES)
                    for slot, values in zip(sums[2 * number :], weights, strict=False):
                        products = _call_avx2(builder, "pmadd.ub.sw", _SHORTS, inputs, values)
                        builder.store(builder.add(builder.load(slot), products), slot)
            for total, slot in zip(totals, sums, strict=True):
                widened = _call_avx2(builder, "pmadd.wd", _INTS, builder.load(slot), _SHORTS(1))
                builder.store(builder.add(builder.load(total), widened), total)
        for index, total in enumerate(totals):
            address = builder.inttoptr(builder.add(target, _I64(32 * index)), _FLOATS.as_pointer())
            builder.store(builder.sitofp(builder.load(total), _FLOATS), address, align=4)

    return types.none(*[types.int64] * 6), codegen


@parallel_for
def matmul(
    thread: int,
    start: int,
    end: int,
    left: Array,  # (N rounded up to `TILE_ROWS`, D or more): bytes, plus `INPUT_OFFSET`
    row_scales: Array,  # (N,)
    right: Array,  # (E, D / 4): bytes, viewed as floats so that four of them move together
    column_scales: Array,  # (1, E)
    bias: Array,  # (1, E)
    out: Array,  # (N, E), the result
    scratch: Array,  # (threads, D / 4 + D / INT8_CHUNK + TILE_ROWS, LANES)
) -> None:
    """Compute `left @ right.T`, scaled and plus `bias`, for a range of the groups of 16 columns."""
    steps, own = right.shape[1], scratch[thread]
    chunks, address = steps // _STEPS, own.ctypes.data
    starts, sums = address + 64 * steps, address + 64 * (steps + chunks)
    tiles = len(left) // TILE_ROWS
    block_rows = TILE_ROWS * -(-tiles // -(-len(left) // _MAX_BLOCK_ROWS))
    for block in range(0, len(out), block_rows):
        for column in range(start * LANES, end * LANES, LANES):
            for half in (0, 8):  # A panel has these columns' weights, in the order of their use.
                weights, panel = right[column:], own
                for step in range(0, steps, 8):
                    transpose_8x8(weights, half, step, panel)
            _write_offset_sums(address, chunks, starts)
            scales, offsets = load(column_scales, 0, column, LANES), load(bias, 0, column, LANES)
            for first in range(block, min(block + block_rows, len(out)), TILE_ROWS):
                rows = left.ctypes.data + first * left.strides[0]
                _sum_tile(rows, left.strides[0], address, starts, chunks, sums)
                for row in range(first, min(first + TILE_ROWS, len(out))):
                    values = load(own, steps + chunks + row - first, 0, LANES) * row_scales[row]
                    store(out, row, column, values * scales + offsets)
