"""Short vectors of float32 for compiled loops, which LLVM maps to any processor's registers.

numba vectorises only the simplest loops by itself, and none that calls `exp`. A `Lanes` value does
arithmetic with others and with numbers. No index is checked, or may be negative.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

from sonant.kernels import LANES
from sonant.kernels.runtime.jit import inlined


class SimdVector(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"Lanes({count})")
        self.vector = ir.VectorType(ir.FloatType(), count)


@register_model(SimdVector)
class _SimdDataModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: SimdVector) -> None:
        super().__init__(manager, kind, kind.vector)


def _element_pointer(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    """Of the element that the first three arguments name."""
    kind, *kinds = signature.args[:3]
    place = [
        context.cast(builder, *pair, types.intp) for pair in zip(given[1:3], kinds, strict=True)
    ]
    array = context.make_array(kind)(context, builder, given[0])
    return cgutils.get_item_pointer(context, builder, kind, array, place)


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, wanted: SimdVector) -> Any:
    if kind == wanted:
        return value
    value, index = context.cast(builder, value, kind, types.float32), ir.IntType(32)
    first = builder.insert_element(wanted.vector(None), value, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, wanted.vector.count)(None))


def _call_intrinsic(builder: Any, name: str, result: Any, *given: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [one.type for one in given])
    name = f"llvm.{name}.v{given[-1].type.count}f32"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, name), given, **options
    )


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, row: Any, column: Any, count: Any) -> Any:
    """`count`, a constant, elements of a row, which must lie side by side."""
    kind = SimdVector(count.literal_value)

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        address = _element_pointer(context, builder, signature, given)
        return builder.load(builder.bitcast(address, kind.vector.as_pointer()), align=4)

    return kind(array, row, column, count), build


@intrinsic
def load_scalar(typing: Any, array: Any, row: Any, column: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(_element_pointer(context, builder, signature, given))

    return array.dtype(array, row, column), build


@intrinsic
def store(typing: Any, array: Any, row: Any, column: Any, values: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> None:
        address = _element_pointer(context, builder, signature, given)
        builder.store(given[3], builder.bitcast(address, values.vector.as_pointer()), align=4)

    return types.none(array, row, column, values), build


@intrinsic(prefer_literal=True)
def zeros(typing: Any, count: Any) -> Any:
    kind = SimdVector(count.literal_value)
    return kind(count), lambda *_: kind.vector(None)


@intrinsic
def reduce_sum(typing: Any, values: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        start, fast = ir.FloatType()(0), ("reassoc",)
        return _call_intrinsic(
            builder, "vector.reduce.fadd", start.type, start, given[0], fastmath=fast
        )

    return types.float32(values), build


@intrinsic
def reduce_max(typing: Any, values: Any) -> Any:
    return types.float32(values), lambda _, builder, __, given: _call_intrinsic(
        builder, "vector.reduce.fmax", ir.FloatType(), *given, fastmath=("nnan",)
    )


@intrinsic
def transpose_8x8(typing: Any, source: Any, row: Any, column: Any, target: Any) -> Any:
    """The square of eight by eight that begins there, to its mirror place."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> None:
        def row_of(at: int, first: int, second: int, offset: int) -> Any:
            array = context.make_array(signature.args[at])(context, builder, given[at])
            place = [builder.add(given[first], given[first].type(offset)), given[second]]
            address = cgutils.get_item_pointer(context, builder, signature.args[at], array, place)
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

    return types.none(source, types.intp, types.intp, target), build


@intrinsic
def matrix_at(typing: Any, address: Any, shape: Any) -> Any:
    kind = types.float32[:, ::1]

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        array, size = context.make_array(kind)(context, builder), given[0].type(4)
        data = builder.inttoptr(given[0], array.data.type)
        strides = [builder.mul(builder.extract_value(given[1], 1), size), size]
        populate_array(array, data, given[1], strides, size, None)
        return array._getvalue()

    return kind(address, shape), build


@intrinsic
def _rint(typing: Any, values: Any) -> Any:
    return values(values), lambda _, builder, __, given: _call_intrinsic(
        builder, "rint", values.vector, *given
    )


@intrinsic
def _exp2_int(typing: Any, powers: Any) -> Any:
    """For whole powers, written straight into the exponent's bits."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        whole = ir.VectorType(ir.IntType(32), powers.vector.count)
        biased = builder.add(builder.fptosi(given[0], whole), whole(127))
        return builder.bitcast(builder.shl(biased, whole(23)), powers.vector)

    return powers(powers), build


def maximum(left: Any, right: Any) -> Any:
    """`right`, where either is not a number."""
    raise NotImplementedError


def minimum(left: Any, right: Any) -> Any:
    """`right`, where either is not a number."""
    raise NotImplementedError


def _define_binary_op(function: Any, instruction: Callable[..., Any]) -> None:
    def result(left: Any, right: Any) -> Any:
        return next((one for one in (left, right) if isinstance(one, SimdVector)), None)

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        pairs, kind = zip(given, signature.args, strict=True), signature.return_type
        return instruction(builder, *(_broadcast(context, builder, *pair, kind) for pair in pairs))

    type_callable(function)(lambda context: result)
    for kinds in ((SimdVector, SimdVector), (SimdVector, types.Number), (types.Number, SimdVector)):
        lower_builtin(function, *kinds)(build)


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
    """Of x held within ±40, so that products of a few results are not slow, subnormal numbers."""
    x = minimum(40, maximum(-40, x))
    powers = _rint(x * 1.44269504)
    x = x - powers * 0.693359375 + powers * 2.12194440e-4  # log 2, in two parts.
    series = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return series * _exp2_int(powers)


@inlined
def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(0 - x))


@inlined
def add_to(array: Any, row: int, column: int, values: Any) -> None:
    store(array, row, column, load(array, row, column, LANES) + values)
