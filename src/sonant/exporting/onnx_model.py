"""Export to ONNX, for whole utterances or for streaming, with optional int8 weights.

The main graph goes from samples to the head's output. Each head says what that output is, and which
further graphs it needs, such as a decoder step (`TextHead.export`). docs/export.md describes the
graphs' inputs, outputs and metadata.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import sonant
from sonant.audio.streaming import ReceptiveField
from sonant.exporting import tracing
from sonant.exporting.tracing import GraphTracer, OnnxGraph, RunningNormStats, make_test_audio
from sonant.model.encoders.base import EncoderCache, StreamingEncoder
from sonant.model.encoders.blocks import SelfAttention
from sonant.model.file_format import redact_paths
from sonant.model.frontends.base import AudioFrontend, pad_to_length, traced_len
from sonant.model.heads.base import HeadExport, TensorDict, TextHead, name_tensors, select_tensors
from sonant.model.model import Model
from sonant.model.taps import Frames
from sonant.utils.errors import SonantError, import_extra
from sonant.utils.files import atomic_open, require_new_path

ONNX_FORMAT_VERSION = 1
"""The version of the graphs' inputs, outputs and metadata."""
_MAX_BYTES = 2_000_000_000  # A protocol buffer holds 2 GiB.
_TRACE_SECONDS = 0.713, 0.3
_OFFLINE_CHECK_SECONDS = 1.2371, 2.56, 0.0001, 0.0517
"""Lengths that differ from the traced ones, down to less than one frame."""
_STREAM_CHECK_SECONDS = 3.1  # This is longer than self-attention's usual history.

_INT8_MAX = 127
_SUMMED_AXES = {"MatMul": [0], "Gemm": [1], "Conv": [1, 2, 3], "LSTM": [2], "GRU": [2], "RNN": [2]}
"""The axes of each operator's weights that one output sums over. A Gemm is a linear layer."""
_UNQUANTIZED_NODES = re.compile(r"/frontend/|/front/(patch|project)/")
"""The layers that read samples or features. They are small, and lose the most by rounding."""

_BATCH_GRAPH = """
<ir_version: 8, opset_import: ["": {opset}]>
sonant (float[batch, count{channels}] samples, int64[batch] lengths)
    => (float[batch, time, {width}] {output}, int64[batch] frames) {{
  rows = SplitToSequence <keepdims = 0> (samples)
  counts = SplitToSequence <keepdims = 0> (lengths)
  results, sizes = SequenceMap <body = utterance () => () {{}}> (rows, counts)
  frames = ConcatFromSequence <axis = 0> (sizes)
  longest = ReduceMax (frames)
  padded = SequenceMap <body = pad (float[?, {width}] unpadded, int64[1] size, int64[1] max_size)
      => (float[?, {width}] padded_row) {{
    padding = Sub (max_size, size)
    zero = Constant <value = int64[1] {{0}}> ()
    widths = Concat <axis = 0> (zero, zero, padding, zero)
    padded_row = Pad (unpadded, widths)
  }}> (results, sizes, longest)
  {output} = ConcatFromSequence <axis = 0, new_axis = 1> (padded)
}}
"""
"""In ONNX's text syntax, a graph that maps a body over the rows of a batch and pads the results.
The empty body `utterance` is filled with the traced graph."""


def write_onnx(model: Model, head: TextHead, out: Path, int8: bool) -> list[Path]:
    """Write the main graph to `out` and the head's further graphs beside it. Return their paths."""
    onnx = import_extra("onnx", "onnx")
    import_extra("onnxruntime", "onnx")
    frontend = _validate_model(model)
    spec = head.export()
    paths = {name: out.with_name(f"{out.stem}.{name}{out.suffix}") for name in spec.subgraphs}
    for path in paths.values():
        require_new_path(path)

    exporter_class = StreamingExporter if model.chunk_frames() else OfflineExporter
    exporter = exporter_class(model, frontend, spec)
    traced = exporter.trace()
    graph = exporter.finish(traced, is_int8=False)
    if int8:
        del graph  # It holds a copy of the weights.
        _quantize_int8(traced)
        graph = exporter.finish(traced, is_int8=True)
    for name, constant in spec.constants.items():
        value = onnx.numpy_helper.from_array(constant.numpy())
        graph.graph.node.append(onnx.helper.make_node("Constant", [], [name], value=value))
        output = onnx.helper.make_tensor_value_info(name, value.data_type, value.dims)
        graph.graph.output.append(output)
    metadata = {
        "version": ONNX_FORMAT_VERSION,
        "kind": spec.kind,
        "units": head.units.tokens,
        "sample_rate": frontend.sample_rate,
        "channels": frontend.channels,
        "frame_seconds": head.frame_seconds,
        "parts": {name: path.name for name, path in paths.items()},
        "int8": int8,
        "head": head.name,
        "settings": redact_paths(model.settings.dump()),
    }
    metadata |= spec.metadata | exporter.metadata
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})

    graphs = {out: graph}
    for name, subgraph in spec.subgraphs.items():
        graphs[paths[name]] = GraphTracer(head, *subgraph).trace_and_check()
    with ExitStack() as files:  # No file appears until all are written, and `out` appears last.
        for path, graph in graphs.items():
            require_new_path(path)
            graph.producer_name, graph.producer_version = "sonant", sonant.__version__
            file = files.enter_context(atomic_open(path))
            file.write(graph.SerializeToString())
            file.flush()
    return list(graphs)


def _validate_model(model: Model) -> AudioFrontend:
    """Return the model's frontend, after checking that it reads audio and that the model fits."""
    if not isinstance(model.frontend, AudioFrontend):
        raise SonantError(
            f"model.frontend: it reads {model.settings.frontend}, and a graph takes a waveform. "
            "Train on audio, or run the model with sonant.load."
        )
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    if size > _MAX_BYTES:
        raise SonantError(
            f"The model's weights take {size:,} bytes, and one ONNX file holds {_MAX_BYTES:,}. "
            "Train with fewer model.encoder.layers, or try --format hf."
        )
    return model.frontend


class _Exporter(nn.Module):
    """What the two ways to make the main graph share."""

    def __init__(self, model: Model, frontend: AudioFrontend, head: HeadExport) -> None:
        super().__init__()
        self.model, self.frontend, self._head = model, frontend, head
        self._channel_features = frontend.traceable_features()
        self.metadata: dict[str, int] = {}

    def _features(self, samples: Tensor) -> Tensor:
        """Compute the features, (T, F), of samples, (N,) or (N, C), without normalising them."""
        channels = [samples] if samples.ndim == 1 else samples.unbind(1)
        return torch.cat([self._channel_features(channel) for channel in channels], dim=1)

    def _check(self, samples: Tensor, output: Any, is_int8: bool) -> None:
        """Raise an error unless the graph's `output` for one utterance is close to PyTorch's."""
        expected = self._head.compute(tracing.run_reference(self.model, samples))[0]
        tracing.check_close(self._head.output_name, output, expected, is_int8)


class OfflineExporter(_Exporter):
    """Makes the main graph of a model that takes whole utterances.

    The graph is traced for one utterance, and mapped over the batch. So padding costs nothing, and
    cannot change a result.
    """

    def trace(self) -> OnnxGraph:
        """Return the graph for one utterance."""
        rows = self._test_audio(*_TRACE_SECONDS)
        examples = [{"row": row, "length": torch.tensor(len(row))} for row in rows]
        return GraphTracer(self, self._forward_utterance, examples).trace()

    def finish(self, traced: OnnxGraph, is_int8: bool) -> OnnxGraph:
        """Return the graph for a batch, after checking it against PyTorch."""
        channels, output_name = self.frontend.channels, self._head.output_name
        text = _BATCH_GRAPH.format(
            opset=tracing.OPSET,
            channels=f", {channels}" if channels > 1 else "",
            width=traced.graph.output[0].type.tensor_type.shape.dim[1].dim_value,
            output=output_name,
        )
        graph = import_extra("onnx.parser", "onnx").parse_model(text)
        body = graph.graph.node[2].attribute[0].g
        for part in ("input", "node", "output"):
            getattr(body, part).extend(getattr(traced.graph, part))
        # The weights stay outside the body, where a runtime would hold several copies of them.
        graph.graph.initializer.extend(traced.graph.initializer)

        rows = self._test_audio(*_OFFLINE_CHECK_SECONDS)
        samples = pad_sequence(rows, batch_first=True, padding_value=9)  # It must not be read.
        lengths = torch.tensor(list(map(len, rows)))
        run = tracing.make_ort_runner(graph)
        outputs = run({"samples": samples.numpy(), "lengths": lengths.numpy()})
        for row, output, frames in zip(rows, outputs[output_name], outputs["frames"], strict=True):
            self._check(row, output[:frames], is_int8)
        return graph

    def _forward_utterance(self, inputs: TensorDict) -> TensorDict:
        features = self._features(inputs["row"][: inputs["length"]])
        features = tracing.normalize_features(self.frontend, features)
        frames = Frames.from_single(pad_to_length(features, self.frontend.min_input_frames))
        result = self._head.compute(self.model(frames.values, frames.lengths))[0]
        return {"result": result, "result_frames": traced_len(result)[None]}

    def _test_audio(self, *durations: float) -> list[Tensor]:
        lengths = (int(seconds * self.frontend.sample_rate) + 1 for seconds in durations)
        return [make_test_audio(self.frontend, length) for length in lengths]


class StreamingExporter(_Exporter):
    """Makes the main graph of a streaming model, which takes a chunk and passes its state on.

    Each call treats the end of the audio that it holds as the end of the utterance. That is right
    if it is the end, and harmless if it is not, since the chunk does not look so far ahead.
    """

    def __init__(self, model: Model, frontend: AudioFrontend, head: HeadExport) -> None:
        super().__init__(model, frontend, head)
        encoder = model.encoder
        assert isinstance(encoder, StreamingEncoder)
        self.encoder, self._chunk = encoder, model.chunk_frames()
        stride, hop = model.taps["encoder"].stride, frontend.receptive_field.stride
        self._input_frames = self._chunk * stride  # Feature frames in a chunk.
        self._inner_stride = stride // encoder.front.receptive_field.stride
        # Reading at least one frame ahead is what tells the graph that there is more.
        ahead = max(encoder.front.receptive_field.right + encoder.lookahead * stride, 1)
        self._chunk_samples = hop * self._input_frames
        self._first_samples = self._chunk_samples + hop * ahead + frontend.receptive_field.right
        self.metadata = {"first_samples": self._first_samples, "chunk_samples": self._chunk_samples}
        self._cache: EncoderCache = {}  # One call fills it, to show what each module keeps.
        one_frame = self._subsample(torch.zeros(1, frontend.width))
        encoder.forward_chunk(one_frame, self._chunk, self._cache)

    def trace(self) -> OnnxGraph:
        """Return the graph, traced on a second chunk so that no part of the state is empty."""
        examples = []
        for length in (self._first_samples + 2 * self._chunk_samples, 1):
            samples = make_test_audio(self.frontend, length)
            calls = self._run_chunks(self._step, samples, self._initial_state())
            examples += [inputs for inputs, _ in calls]
        return GraphTracer(self, self._step, [examples[1], *examples]).trace()

    def finish(self, traced: OnnxGraph, is_int8: bool) -> OnnxGraph:
        """Return the graph as it is, after checking it on streams from long to very short."""
        run = tracing.make_ort_runner(traced)
        state = {name: tensor.numpy() for name, tensor in self._initial_state().items()}
        two_chunks = self._first_samples + self._chunk_samples
        longest = two_chunks + int(_STREAM_CHECK_SECONDS * self.frontend.sample_rate)
        for length in (longest, two_chunks + 1, self._first_samples // 2, 2):
            samples = make_test_audio(self.frontend, length)
            chunks = [output for _, output in self._run_chunks(run, samples.numpy(), state)]
            self._check(samples, np.concatenate(chunks), is_int8)
        return traced

    def _initial_state(self) -> TensorDict:
        """Return the state before the first chunk. `_step` names its parts."""
        bins = self.frontend.width
        state = [torch.tensor(0), torch.zeros(0), torch.zeros(0, bins)]
        state += RunningNormStats.zeros(bins)
        for module, cached in self._cache.items():
            is_growing = isinstance(module, SelfAttention)  # Its keys and values start empty.
            state += [x[:0] if is_growing else torch.zeros_like(x) for x in _as_tuple(cached)]
        return name_tensors("state", state)

    def _step(self, inputs: TensorDict) -> TensorDict:
        """Take new samples and the state, and return one chunk's output and the next state."""
        frames_done, old_samples, old_features, *rest = select_tensors("state", inputs)
        stats, rest = RunningNormStats(*rest[:4]), rest[4:]
        cache: EncoderCache = {}
        for module, example in self._cache.items():
            tensors = tuple(rest.pop(0) for _ in _as_tuple(example))
            cache[module] = tensors if isinstance(example, tuple) else tensors[0]

        # The old samples are the left context. The frames that they repeat are dropped.
        window, step = self.frontend.receptive_field, self._input_frames
        num_repeated = frames_done.clamp(max=_left_context(window))
        next_repeated = (frames_done + step).clamp(max=_left_context(window))
        samples = torch.cat([old_samples, inputs["samples"]])
        end = num_repeated * window.stride + self._first_samples
        features = self._features(samples[:end])[num_repeated:]
        max_frames = self._first_samples // window.stride + 1
        features, stats = tracing.normalize_running(self.frontend, features, stats, max_frames)

        # The old features are the left context of the subsampling, in the same way.
        front = self.encoder.front.receptive_field
        x = self._subsample(torch.cat([old_features, features]))
        x = x[traced_len(old_features) // front.stride :]
        num_needed = self._inner_stride * (self._chunk + self.encoder.lookahead)
        layers = [features[:step], *self.encoder.forward_chunk(x[:num_needed], self._chunk, cache)]
        taps = self.model.to_taps(dict(enumerate(map(Frames.from_single, layers))))

        state = [
            frames_done + step,
            samples[(num_repeated + step - next_repeated) * window.stride :],
            torch.cat([old_features, features[:step]])[-_left_context(front) * front.stride :],
            *(values[:step][-1:] for values in stats),
            *(tensor for module in self._cache for tensor in _as_tuple(cache[module])),
        ]
        outputs = {self._head.output_name: self._head.compute(taps)[0]}
        return outputs | {"more": traced_len(features) > step} | name_tensors("next_state", state)

    def _subsample(self, features: Tensor) -> Tensor:
        return self.encoder.front(Frames.from_single(features))[0]

    def _run_chunks(
        self, step: Callable[[Any], Mapping[str, Any]], samples: Any, state: Mapping[str, Any]
    ) -> Iterator[tuple[Any, Any]]:
        """Stream tensors or arrays through `step`, and yield each call's inputs and main output."""
        start, end = 0, self._first_samples
        while True:
            inputs = {"samples": samples[start:end], **state}
            outputs = step(inputs)
            yield inputs, outputs[self._head.output_name]
            if not outputs["more"]:
                return
            state = {name: outputs[f"next_{name}"] for name in state}
            start, end = end, end + self._chunk_samples


def _left_context(field: ReceptiveField) -> int:
    """Return the number of earlier outputs whose inputs must be kept."""
    return 1 + field.left // field.stride


def _as_tuple(cached: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return cached if isinstance(cached, tuple) else (cached,)


def _quantize_int8(traced: OnnxGraph) -> None:
    """Store the graph's weights in 8 bits, in place, with a scale for each output channel.

    A runtime expands them when it opens the graph. Multiplying in 8 bits as well would be quicker
    for wav2vec 2.0, but moves its probabilities over ten times as far.
    """
    onnx, graph = import_extra("onnx", "onnx"), traced.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for node in list(graph.node):
        if node.op_type not in _SUMMED_AXES or _UNQUANTIZED_NODES.search(node.name):
            continue
        for name in node.input[1:3]:
            if name not in initializers or len(initializers[name].dims) == 1:  # Biases stay.
                continue
            stored = initializers.pop(name)
            weight = onnx.numpy_helper.to_array(stored)
            axes = tuple(axis for axis in _SUMMED_AXES[node.op_type] if axis < weight.ndim)
            scales = np.abs(weight).max(axis=axes, keepdims=True).clip(min=1e-20) / _INT8_MAX
            quantized = np.round(weight / scales).astype(np.int8)
            stored.CopyFrom(onnx.numpy_helper.from_array(quantized, f"{name}/int8"))
            graph.initializer.append(onnx.numpy_helper.from_array(scales, f"{name}/scales"))
            make, cast = onnx.helper.make_node, f"{name}/float"
            graph.node.insert(0, make("Mul", [cast, f"{name}/scales"], [name]))
            graph.node.insert(0, make("Cast", [stored.name], [cast], to=onnx.TensorProto.FLOAT))
