"""Writing a model as ONNX files."""

import json
from contextlib import ExitStack
from pathlib import Path

import torch

import sonant
from sonant.errors import SonantError, import_extra
from sonant.files import refuse_to_replace, writing_atomically
from sonant.model.frontends.base import AudioFrontend
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.model.privacy import without_paths
from sonant.recognition.exporting.graphs import Graph
from sonant.recognition.exporting.heads import ending_of
from sonant.recognition.exporting.quantising import quantise
from sonant.recognition.exporting.streams import Stream
from sonant.recognition.exporting.utterances import Utterances

VERSION = 1
"""Of the graphs' inputs, outputs and metadata."""
_MOST_PARAMETERS = 500_000_000  # A protocol buffer holds 2 GiB.


def write_onnx(model: Model, head: TextHead, out: Path, int8: bool) -> list[Path]:
    onnx = import_extra("onnx", "onnx")
    import_extra("onnxruntime", "onnx")
    frontend, ending = _audio_frontend(model), ending_of(head)
    paths = {name: out.with_name(f"{out.stem}.{name}{out.suffix}") for name in ending.parts}
    for path in paths.values():
        refuse_to_replace(path)

    main = (Stream if model.chunk() else Utterances)(model, frontend, ending)
    main.check(graph := main.finish(traced := main.trace()), is_int8=False)
    if int8:
        del graph
        quantise(traced)
        main.check(graph := main.finish(traced), is_int8=True)
    for name, constant in ending.constants.items():
        _add_output(graph, name, constant)
    metadata = {
        "version": VERSION,
        "kind": ending.kind,
        "units": head.units.symbols,
        "sample_rate": frontend.rate,
        "channels": frontend.channels,
        "frame_seconds": head.frame_seconds,
        "parts": {name: path.name for name, path in paths.items()},
        "int8": int8,
        "head": head.name,
        "settings": without_paths(model.settings.dump()),
    }
    metadata |= ending.metadata | main.metadata
    onnx.helper.set_model_props(graph, {key: json.dumps(one) for key, one in metadata.items()})
    _write({out: graph} | {paths[name]: part.checked() for name, part in ending.parts.items()})
    return [out, *paths.values()]


def _audio_frontend(model: Model) -> AudioFrontend:
    if not isinstance(model.frontend, AudioFrontend):
        raise SonantError(
            f"model.frontend: it reads {model.settings.frontend}, and a graph takes a waveform. "
            "Train on audio, or run the model with sonant.load."
        )
    if (size := sum(one.numel() for one in model.parameters())) > _MOST_PARAMETERS:
        raise SonantError(
            f"The model has {size:,} parameters, and one ONNX file holds {_MOST_PARAMETERS:,}. "
            "Train with fewer model.encoder.layers, or try --format hf."
        )
    return model.frontend


def _add_output(graph: Graph, name: str, constant: torch.Tensor) -> None:
    onnx = import_extra("onnx", "onnx")
    value = onnx.numpy_helper.from_array(constant.numpy())
    graph.graph.node.append(onnx.helper.make_node("Constant", [], [name], value=value))
    graph.graph.output.append(onnx.helper.make_tensor_value_info(name, value.data_type, value.dims))


def _write(graphs: dict[Path, Graph]) -> None:
    """None appears until all are written, and the first appears last."""
    with ExitStack() as files:
        for path, graph in graphs.items():
            refuse_to_replace(path)
            graph.producer_name, graph.producer_version = "sonant", sonant.__version__
            file = files.enter_context(writing_atomically(path))
            file.write(graph.SerializeToString())
            file.flush()
