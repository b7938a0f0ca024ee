"""SIMD vectors of float32 for compiled kernels, which LLVM maps to any processor's registers.

numba vectorises only the simplest loops by itself, and none that calls `exp`. A `SimdVector` does
arithmetic with other vectors and with scalars. No index is checked, and none may be negative. Most
functions here are numba intrinsics, which callers call without the first parameter, `typing`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

from sonant.kernels import LANES
from sonant.kernels.runtime.jit import inlined

_EPSILON = 1e-5  # That of `nn.LayerNorm`.


class SimdVector(types.Type):
    """The numba type of a vector of `count` floats."""

    def __init__(self, count: int) -> None:
        super().__init__(f"SimdVector({count})")
        self.vector = ir.VectorType(ir.FloatType(), count)


@register_model(SimdVector)
class _SimdDataModel(models.PrimitiveModel):
    """Tells numba to hold a `SimdVector` as an LLVM vector."""

    def __init__(self, manager: Any, kind: SimdVector) -> None:
        super().__init__(manager, kind, kind.vector)


def element_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Return a pointer to the element named by the first three arguments: array, row, column."""
    array_type, *index_types = signature.args[:3]
    pairs = zip(args[1:3], index_types, strict=True)
    indices = [context.cast(builder, *pair, types.intp) for pair in pairs]
    array = context.make_array(array_type)(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, array_type, array, indices)


def broadcast(context: Any, builder: Any, value: Any, kind: Any, target: SimdVector) -> Any:
    """Return a vector as it is, and a scalar repeated in every lane."""
    if kind == target:
        return value
    value, index = context.cast(builder, value, kind, types.float32), ir.IntType(32)
    first = builder.insert_element(target.vector(None), value, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, target.vector.count)(None))


def _call_intrinsic(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    name = f"llvm.{name}.v{args[-1].type.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **options)


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, row: Any, column: Any, count: Any) -> Any:
    """Load `count` elements of a row, which must be contiguous. `count` must be a constant."""
    kind = SimdVector(count.literal_value)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = element_pointer(context, builder, signature, args)
        return builder.load(builder.bitcast(address, kind.vector.as_pointer()), align=4)

    return kind(array, row, column, count), codegen


@intrinsic
def store(typing: Any, array: Any, row: Any, column: Any, values: Any) -> Any:
    """Store a vector in a row, from `column` on."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = element_pointer(context, builder, signature, args)
        builder.store(args[3], builder.bitcast(address, values.vector.as_pointer()), align=4)

    return types.none(array, row, column, values), codegen


@intrinsic(prefer_literal=True)
def zeros(typing: Any, count: Any) -> Any:
    """Return a vector of `count` zeros. `count` must be a constant."""
    kind = SimdVector(count.literal_value)
    return kind(count), lambda *_: kind.vector(None)


@intrinsic
def reduce_sum(typing: Any, values: Any) -> Any:
    """Return the sum of a vector's lanes."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name, zero = "vector.reduce.fadd", ir.FloatType()(0)
        return _call_intrinsic(builder, name, zero.type, zero, args[0], fastmath=("reassoc",))

    return types.float32(values), codegen


@intrinsic
def reduce_max(typing: Any, values: Any) -> Any:
    """Return the largest of a vector's lanes."""
    return types.float32(values), lambda _, builder, __, args: _call_intrinsic(
        builder, "vector.reduce.fmax", ir.FloatType(), *args, fastmath=("nnan",)
    )


@intrinsic
def transpose_8x8(typing: Any, source: Any, row: Any, column: Any, target: Any) -> Any:
    """Write the transpose of the 8×8 block at `source[row, column]` to `target[column, row]`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row_of(arg: int, first: int, second: int, offset: int) -> Any:
            array = context.make_array(signature.args[arg])(context, builder, args[arg])
            indices = [builder.add(args[first], args[first].type(offset)), args[second]]
            address = cgutils.get_item_pointer(
                context, builder, signature.args[arg], array, indices
            )
            return builder.bitcast(address, SimdVector(8).vector.as_pointer())

        rows, index = [builder.load(row_of(0, 1, 2, n), align=4) for n in range(8)], ir.IntType(32)
        for bit in (1, 2, 4):  # Each round exchanges one bit of the row with that of the column.
            low = ir.VectorType(index, 8)([n + (8 - bit) * bool(n & bit) for n in range(8)])
            high = ir.VectorType(index, 8)([n + (8 if n & bit else bit) for n in range(8)])
            rows = [
                builder.shuffle_vector(rows[n & ~bit], rows[n | bit], high if n & bit else low)
                for n in range(8)
            ]
        for n, values in enumerate(rows):
            builder.store(values, row_of(3, 2, 1, n), align=4)

    return types.none(source, types.intp, types.intp, target), codegen


@intrinsic
def matrix_at(typing: Any, address: Any, shape: Any) -> Any:
    """Return a contiguous float32 matrix over the memory at `address`, which it does not own."""
    kind = types.float32[:, ::1]

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, size = context.make_array(kind)(context, builder), args[0].type(4)
        data = builder.inttoptr(args[0], array.data.type)
        strides = [builder.mul(builder.extract_value(args[1], 1), size), size]
        populate_array(array, data, args[1], strides, size, None)
        return array._getvalue()

    return kind(address, shape), codegen


@intrinsic
def _rint(typing: Any, values: Any) -> Any:
    """Round each lane to the nearest whole number."""
    return values(values), lambda _, builder, __, args: _call_intrinsic(
        builder, "rint", values.vector, *args
    )


@intrinsic
def _exp2_int(typing: Any, powers: Any) -> Any:
    """Return 2 to the given whole powers, by writing them into the bits of the exponent."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ints = ir.VectorType(ir.IntType(32), powers.vector.count)
        biased = builder.add(builder.fptosi(args[0], ints), ints(127))
        return builder.bitcast(builder.shl(biased, ints(23)), powers.vector)

    return powers(powers), codegen


def maximum(left: Any, right: Any) -> Any:
    """Return the larger of each pair of lanes, or `right` for NaN. Only kernels can call it."""
    raise NotImplementedError


def minimum(left: Any, right: Any) -> Any:
    """Return the smaller of each pair of lanes, or `right` for NaN. Only kernels can call it."""
    raise NotImplementedError


def _define_binary_op(function: Any, instruction: Callable[..., Any]) -> None:
    """Make numba compile `function`, on a vector and a vector or scalar, to `instruction`."""

    def result(left: Any, right: Any) -> Any:
        return next((operand for operand in (left, right) if isinstance(operand, SimdVector)), None)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs, kind = zip(args, signature.args, strict=True), signature.return_type
        return instruction(builder, *(broadcast(context, builder, *pair, kind) for pair in pairs))

    type_callable(function)(lambda context: result)
    for kinds in ((SimdVector, SimdVector), (SimdVector, types.Number), (types.Number, SimdVector)):
        lower_builtin(function, *kinds)(codegen)


def _arithmetic_op(name: str) -> Callable[..., Any]:
    return lambda builder, *pair: getattr(builder, name)(*pair, flags=("contract",))


def _select_op(sign: str) -> Callable[..., Any]:
    return lambda builder, *pair: builder.select(builder.fcmp_ordered(sign, *pair), *pair)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_binary_op(getattr(operator, _name), _arithmetic_op(_instruction))
    _define_binary_op(getattr(operator, f"i{_name}"), _arithmetic_op(_instruction))
_define_binary_op(maximum, _select_op(">"))
_define_binary_op(minimum, _select_op("<"))


@inlined
def exp(x: Any) -> Any:
    """Return e to the power of each lane, as 2^n times a Taylor series.

    The input is clamped to ±40, so that products of a few results are not slow, subnormal numbers.
    """
    x = minimum(40, maximum(-40, x))
    powers = _rint(x * 1.44269504)  # That is 1 / log 2.
    x = x - powers * 0.693359375 + powers * 2.12194440e-4  # log 2, in two parts.
    series = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return series * _exp2_int(powers)


@inlined
def sigmoid(x: Any) -> Any:
    """Return the logistic function of each lane."""
    return 1 / (1 + exp(0 - x))


@inlined
def logaddexp(first: Any, second: Any) -> Any:
    """Return log(exp(first) + exp(second)) for each lane, by a series for 2 atanh(z)."""
    smaller = exp(minimum(first - second, second - first))
    z = smaller / (2 + smaller)  # It is at most 1 / 3, where this series is short.
    w = z * z
    series = 2 + w * (2 / 3 + w * (2 / 5 + w * (2 / 7 + w * (2 / 9 + w * (2 / 11)))))
    return maximum(first, second) + z * series


@inlined
def add_to(array: Any, row: int, column: int, values: Any) -> None:
    """Add a vector of `LANES` values to a row, from `column` on."""
    store(array, row, column, load(array, row, column, LANES) + values)


@inlined
def mean_and_rstd(x: Any, t: int) -> tuple[Any, Any]:
    """Return the mean of row `t`, and the reciprocal of its deviation, as a layer norm does."""
    sums = squares = zeros(LANES)
    inv_width = np.float32(1 / x.shape[1])
    for d in range(0, x.shape[1], LANES):
        sums += load(x, t, d, LANES)
    mean = reduce_sum(sums) * inv_width
    for d in range(0, x.shape[1], LANES):
        centred = load(x, t, d, LANES) - mean
        squares += centred * centred
    variance = reduce_sum(squares) * inv_width
    return mean, np.float32(1) / math.sqrt(variance + np.float32(_EPSILON))
