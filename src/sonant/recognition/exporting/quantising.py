"""Putting a graph's large products into 8 bits."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from sonant.errors import import_extra
from sonant.recognition.exporting.graphs import Graph

_KINDS = ["MatMul", "LSTM", "Conv"]
_READS_SAMPLES = re.compile(r"/features/|(/model)?/frontend/[^/]+$")


def quantised(graph: Graph) -> Graph:
    """Weights are rounded now, and each product's inputs by their range when it runs."""
    onnx, tools = import_extra("onnx", "onnx"), import_extra("onnxruntime.quantization", "onnx")
    exact = [node.name for node in graph.graph.node if _stays_exact(node)]
    tools.quant_utils.add_pre_process_metadata(graph)  # The exporter has folded its constants.
    with TemporaryDirectory() as folder:
        tools.quantize_dynamic(
            graph,
            path := Path(folder, "graph.onnx"),
            op_types_to_quantize=_KINDS,
            nodes_to_exclude=exact + [f"{name}_MatMul" for name in exact],  # As a Gemm is renamed.
            per_channel=True,
            reduce_range=True,  # Without VNNI, sums of full 8-bit products overflow.
        )
        return onnx.load(path)


def _stays_exact(node: Graph) -> bool:
    """Samples need more bits, and a grouped convolution would only get slower."""
    is_grouped = any(one.name == "group" and one.i > 1 for one in node.attribute)
    return is_grouped or bool(_READS_SAMPLES.match(node.name))
