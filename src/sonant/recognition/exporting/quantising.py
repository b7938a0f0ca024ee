"""Storing a graph's weights in 8 bits, with a scale for each output.

A runtime expands them when it opens the graph. Multiplying in 8 bits as well would be quicker for
wav2vec 2.0, but moves its probabilities over ten times as far.
"""

import re

import numpy as np

from sonant.errors import import_extra
from sonant.recognition.exporting.graphs import Graph

_TOP = 127
_SUMMED = {"MatMul": [0], "Gemm": [1], "Conv": [1, 2, 3], "LSTM": [2], "GRU": [2], "RNN": [2]}
"""The axes of each operator's weights that one output sums over. A Gemm is a linear layer's."""
_EXACT = re.compile(r"/frontend/|/front/(patch|project)/")
"""What reads samples or features is small, and loses the most by rounding."""


def quantise(graph: Graph) -> None:
    onnx, own = import_extra("onnx", "onnx"), graph.graph
    weights, nodes = {one.name: one for one in own.initializer}, list(own.node)
    for node in nodes:
        if node.op_type not in _SUMMED or _EXACT.search(node.name):
            continue
        for name in node.input[1:3]:
            if name not in weights or len(weights[name].dims) == 1:  # Or it is a bias.
                continue
            weight = onnx.numpy_helper.to_array(stored := weights.pop(name))
            axes = tuple(at for at in _SUMMED[node.op_type] if at < weight.ndim)
            scales = np.abs(weight).max(axis=axes, keepdims=True).clip(min=1e-20) / _TOP
            whole = np.round(weight / scales).astype(np.int8)
            stored.CopyFrom(onnx.numpy_helper.from_array(whole, f"{name}/int8"))
            own.initializer.append(onnx.numpy_helper.from_array(scales, f"{name}/scales"))
            make = onnx.helper.make_node
            own.node.insert(0, make("Mul", [f"{name}/whole", f"{name}/scales"], [name]))
            own.node.insert(
                0, make("Cast", [stored.name], [f"{name}/whole"], to=onnx.TensorProto.FLOAT)
            )
