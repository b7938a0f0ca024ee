"""Putting a graph's weights, and its matrix products, into 8 bits.

As in `kernels.products`, each frame has a scale of its own. ONNX Runtime's quantiser has one for
all, which can double wav2vec 2.0's errors.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sonant.errors import import_extra
from sonant.recognition.exporting.graphs import Graph

_TOP = 127
_PRODUCT_TOP = 64  # Without VNNI, a processor adds pairs of products in 16 bits.
_FLOAT = 1  # Its number among ONNX's types.
_RECURRENT = "LSTM", "GRU", "RNN"
_EXACT = re.compile(r"/frontend/[^/]+$|/front/(patch|project)/")
"""The products that read samples or features are small, and lose the most by rounding."""


def quantise(graph: Graph) -> None:
    """Convolutions and recurrent layers only store their weights so: they would get no quicker."""
    weights = {one.name: one for one in graph.graph.initializer}
    built, copies, stored = _Builder(), dict[str, str](), dict[str, str]()
    for node in graph.graph.node:
        node.input[:] = [copies.get(name, name) for name in node.input]
        if node.op_type == "Identity" and node.input[0] in weights:  # It is used more than once.
            copies[node.output[0]] = node.input[0]
            continue
        own = {} if _EXACT.search(node.name) else weights
        if node.op_type in ("MatMul", "Gemm") and node.input[1] in own:
            _product(built, node, built.read(own[node.input[1]]))
            continue
        for at in (1, 2) if node.op_type in _RECURRENT else (1,) * (node.op_type == "Conv"):
            if (name := node.input[at]) in own and name not in stored:
                weight = built.read(own[name])
                axes = tuple(range(1 if node.op_type == "Conv" else 2, weight.ndim))
                whole, scales = map(built.hold, _rounded(weight, axes, _TOP))
                stored[name] = built.add("Mul", built.add("Cast", whole, to=_FLOAT), scales)
            node.input[at] = stored.get(name, name)
        built.nodes.append(node)
    used = {name for node in built.nodes for name in node.input}
    kept = [one for one in [*weights.values(), *built.weights] if one.name in used]
    for field, values in (("node", built.nodes), ("initializer", kept)):
        graph.graph.ClearField(field)
        getattr(graph.graph, field).extend(values)


class _Builder:
    def __init__(self) -> None:
        self._onnx = import_extra("onnx", "onnx")
        self.read = self._onnx.numpy_helper.to_array
        self.nodes: list[Any] = []
        self.weights: list[Any] = []

    def hold(self, value: Any) -> str:
        name = f"int8/weight{len(self.weights)}"
        self.weights.append(self._onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"int8/value{len(self.nodes)}"
        self.nodes.append(self._onnx.helper.make_node(kind, inputs, [name], **attributes))
        return name


def _product(built: _Builder, node: Any, weight: NDArray[np.float32]) -> None:
    """A Gemm is what a linear layer makes of a matrix: x · weightᵀ + bias."""
    add, hold, (x, _, *bias) = built.add, built.hold, node.input
    whole, scales = _rounded(weight.T if node.op_type == "Gemm" else weight, (0,), _PRODUCT_TOP)
    largest = add("Max", add("ReduceMax", add("Abs", x), axes=[-1]), hold(np.float32(1e-20)))
    step, zero = hold(np.float32(1 / _TOP)), hold(np.uint8(128))
    rounded = add("QuantizeLinear", add("Div", x, largest), step, zero)
    product = add("Cast", add("MatMulInteger", rounded, hold(whole), zero), to=_FLOAT)
    product = add("Mul", add("Mul", product, largest), hold(scales[0] / _TOP))
    if bias:
        add("Add", product, *bias)
    built.nodes[-1].output[0] = node.output[0]


def _rounded(
    weight: NDArray[np.float32], axes: tuple[int, ...], top: int
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    scales = np.abs(weight).max(axis=axes, keepdims=True).clip(min=1e-20) / np.float32(top)
    return np.round(weight / scales).astype(np.int8), scales
