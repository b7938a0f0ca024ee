"""What each kind of head adds to the main graph, and the further graphs that it needs.

The main graph of a model that hears whole utterances.

It is traced for one utterance, and mapped over the batch. So padding costs nothing, and cannot
change a result.

The main graph of a model that streams: a chunk at a time, with its state passed in and out.

Each call takes the end of the audio that it holds for the end of the utterance. That is right if
it is, and harmless if it is not, since the chunk does not look so far ahead.

Storing a graph's weights in 8 bits, with a scale for each output.

A runtime expands them when it opens the graph. Multiplying in 8 bits as well would be quicker for
wav2vec 2.0, but moves its probabilities over ten times as far.

Writing a model as ONNX files.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import sonant
from sonant.audio.streaming import ReceptiveField
from sonant.exporting.onnx_frontend import (
    RunningNormStats,
    TraceableFrontend,
    normalize_features,
    normalize_running,
    pad_to_length,
    traced_len,
)
from sonant.exporting.tracing import (
    OPSET,
    GraphSpec,
    OnnxGraph,
    TensorDict,
    check_close,
    make_ort_runner,
    make_test_audio,
    name_tensors,
    run_reference,
    select_tensors,
)
from sonant.model.encoders.base import EncoderCache, StreamingEncoder
from sonant.model.encoders.blocks import SelfAttention
from sonant.model.file_format import redact_paths
from sonant.model.frontends.base import AudioFrontend
from sonant.model.heads.asg import AsgHead
from sonant.model.heads.attention import AttentionHead
from sonant.model.heads.base import TextHead
from sonant.model.heads.ctc import CtcHead
from sonant.model.heads.transducer import TransducerHead
from sonant.model.model import Model
from sonant.model.taps import Frames, Taps
from sonant.search.scorers import MAX_TOKENS_PER_FRAME
from sonant.utils.errors import SonantError, import_extra
from sonant.utils.files import atomic_open, require_new_path
from sonant.utils.settings import RawConfig


@dataclass(frozen=True)
class HeadExport:
    kind: str
    output_name: str
    compute: Callable[[Taps], Tensor]  # (B, T, D)
    metadata: RawConfig
    subgraphs: dict[str, GraphSpec] = field(default_factory=dict)
    constants: TensorDict = field(default_factory=dict)
    """Further outputs of the main graph."""


def export_head(head: TextHead) -> HeadExport:
    if isinstance(head, CtcHead):
        return HeadExport("ctc", "log_probs", head, {"blank": head.blank})
    if isinstance(head, AsgHead):
        return _export_asg(head)
    if isinstance(head, TransducerHead):
        return _export_transducer(head)
    if isinstance(head, AttentionHead):
        return _export_attention(head)
    raise SonantError(
        f"The head '{head.name}' is of the kind {head.settings.kind}, which has no form as a "
        "graph. Name a ctc, asg, transducer or attention head with --head."
    )


def _export_asg(head: AsgHead) -> HeadExport:
    writing, layout = head.labels.output_map, head.labels.layout

    def read(taps: Taps) -> Tensor:
        return head.logits(taps).log_softmax(dim=-1)[..., torch.tensor(layout.output_index)]

    metadata = {
        "state_units": writing.token_ids.tolist(),
        "state_copies": writing.repeats.tolist(),
        "may_start": layout.is_initial.tolist(),
        "may_end": layout.is_final.tolist(),
    }
    constants = {"transitions": torch.tensor(head.transition_matrix())}
    return HeadExport("asg", "log_probs", read, metadata, constants=constants)


def _export_transducer(head: TransducerHead) -> HeadExport:
    def read(taps: Taps) -> Tensor:
        return head.joiner.hear(head.norm(taps[head.tap].values))

    def start(given: TensorDict, count: int = 1) -> TensorDict:
        return name_tensors("state", head.decoder.init_state(count, ()))

    def step(given: TensorDict) -> TensorDict:
        decoded = head.decoder(given["tokens"][:, None], select_tensors("state", given), ())
        predicted = head.joiner.recall(decoded.features[:, 0])
        return {"predicted": predicted} | name_tensors("next_state", decoded.state)

    def join(given: TensorDict) -> TensorDict:
        return {"log_probs": head.joiner(given["encoded"], given["predicted"])}

    width, counts = head.joiner.hear.out_features, (3, 1)
    steps = [one for n in counts for one in _decoder_examples(step, start({}, n), n, head.blank)]
    pairs = [{name: torch.randn(n, width) for name in ("encoded", "predicted")} for n in counts]
    parts = {
        "start": GraphSpec(start, head, [{}]),
        "decoder": GraphSpec(step, head, steps),
        "joiner": GraphSpec(join, head, pairs),
    }
    metadata = {"blank": head.blank, "max_frame_tokens": MAX_TOKENS_PER_FRAME}
    return HeadExport("transducer", "encoded", read, metadata, parts)


def _export_attention(head: AttentionHead) -> HeadExport:
    def start(given: TensorDict) -> TensorDict:
        state, memory = head.init_decoder({head.tap: Frames(given["encoded"], given["frames"])})
        return name_tensors("state", state) | name_tensors("memory", memory)

    def step(given: TensorDict) -> TensorDict:
        state, memory = select_tensors("state", given), select_tensors("memory", given)
        log_probs, decoded = head(given["tokens"][:, None], state, memory)
        outputs = {"log_probs": log_probs[:, 0], "attention": decoded.attention[:, 0]}
        return outputs | name_tensors("next_state", decoded.state)

    width, heard, steps = head.context.taps[head.tap].width, [], []
    for frames, rows in (([7, 5], 3), ([40, 1, 13], 1), ([1], 2)):
        encoded = torch.randn(len(frames), max(frames), width)
        heard.append({"encoded": encoded, "frames": torch.tensor(frames)})
        state = select_tensors("state", begun := start(heard[-1]))
        begun |= name_tensors("state", [one.repeat_interleave(rows, 0) for one in state])
        steps += _decoder_examples(step, begun, rows * len(frames), head.eos_id)
    own = head.settings
    metadata = {"end": head.eos_id, "backward": own.backward, "max_rate": own.max_rate}
    parts = {"start": GraphSpec(start, head, heard), "decoder": GraphSpec(step, head, steps)}
    return HeadExport("attention", "encoded", lambda taps: taps[head.tap].values, metadata, parts)


def _decoder_examples(
    step: Callable[[TensorDict], TensorDict], begun: TensorDict, rows: int, first: int
) -> list[TensorDict]:
    """The inputs of a decoder's first few steps, the latest first."""
    steps = [{"tokens": torch.full([rows], first)} | begun]
    for _ in range(2):
        state = name_tensors("state", select_tensors("next_state", step(steps[0])))
        steps.insert(0, steps[0] | {"tokens": torch.randint(first + 1, [rows])} | state)
    return steps


_TRACE_SECONDS = 0.713, 0.3
_OFFLINE_CHECK_SECONDS = 1.2371, 2.56, 0.0001, 0.0517
_BATCH_GRAPH = """
<ir_version: 8, opset_import: ["": {opset}]>
sonant (float[batch, count{channels}] samples, int64[batch] lengths)
    => (float[batch, time, {width}] {output}, int64[batch] frames) {{
  rows = SplitToSequence <keepdims = 0> (samples)
  counts = SplitToSequence <keepdims = 0> (lengths)
  results, sizes = SequenceMap <body = heard () => () {{}}> (rows, counts)
  frames = ConcatFromSequence <axis = 0> (sizes)
  longest = ReduceMax (frames)
  padded = SequenceMap <body = pad (float[?, {width}] own, int64[1] size, int64[1] most)
      => (float[?, {width}] whole) {{
    lacking = Sub (most, size)
    zero = Constant <value = int64[1] {{0}}> ()
    widths = Concat <axis = 0> (zero, zero, lacking, zero)
    whole = Pad (own, widths)
  }}> (results, sizes, longest)
  {output} = ConcatFromSequence <axis = 0, new_axis = 1> (padded)
}}
"""


class OfflineExporter(nn.Module):
    def __init__(self, model: Model, frontend: AudioFrontend, ending: HeadExport) -> None:
        super().__init__()
        self.model, self.frontend, self.features = model, frontend, TraceableFrontend(frontend)
        self._head = ending
        self.metadata: RawConfig = {}

    def _forward_utterance(self, given: TensorDict) -> TensorDict:
        features = normalize_features(self.frontend, self.features(given["row"][: given["length"]]))
        inputs = Frames.from_single(pad_to_length(features, self.frontend.min_input_frames))
        result = self._head.compute(self.model(inputs.values, inputs.lengths))[0]
        return {"result": result, "result_frames": traced_len(result)[None]}

    def trace(self) -> OnnxGraph:
        rows = self._test_inputs(*_TRACE_SECONDS)
        examples = [{"row": row, "length": torch.tensor(len(row))} for row in rows]
        return GraphSpec(self._forward_utterance, self, examples).trace()

    def wrap_graph(self, traced: OnnxGraph) -> OnnxGraph:
        channels = self.frontend.channels
        text = _BATCH_GRAPH.format(
            opset=OPSET,
            channels=f", {channels}" * (channels > 1),
            width=traced.graph.output[0].type.tensor_type.shape.dim[1].dim_value,
            output=self._head.output_name,
        )
        graph = import_extra("onnx.parser", "onnx").parse_model(text)
        body = graph.graph.node[2].attribute[0].g
        for part in ("input", "node", "output"):
            getattr(body, part).extend(getattr(traced.graph, part))
        # Inside the body, a runtime would hold several copies of them.
        graph.graph.initializer.extend(traced.graph.initializer)
        return graph

    def check(self, graph: OnnxGraph, is_int8: bool) -> None:
        rows, name = self._test_inputs(*_OFFLINE_CHECK_SECONDS), self._head.output_name
        samples = pad_sequence(rows, batch_first=True, padding_value=9)
        lengths = torch.tensor(list(map(len, rows)))
        found = make_ort_runner(graph)({"samples": samples.numpy(), "lengths": lengths.numpy()})
        for row, own, frames in zip(rows, found[name], found["frames"], strict=True):
            check_close(
                name, own[:frames], self._head.compute(run_reference(self.model, row))[0], is_int8
            )

    def _test_inputs(self, *seconds: float) -> list[torch.Tensor]:
        return [
            make_test_audio(self.frontend, int(one * self.frontend.sample_rate) + 1)
            for one in seconds
        ]


_STREAM_CHECK_SECONDS = 3.1  # Longer than attention's usual history.


class StreamingExporter(nn.Module):
    def __init__(self, model: Model, frontend: AudioFrontend, ending: HeadExport) -> None:
        super().__init__()
        encoder = model.encoder
        assert isinstance(encoder, StreamingEncoder)
        self.model, self.frontend, self.features = model, frontend, TraceableFrontend(frontend)
        self.encoder, self._head, self._chunk = encoder, ending, model.chunk_frames()
        stride, hop = model.taps["encoder"].stride, frontend.receptive_field.stride
        self._input_frames, self._inner_stride = (
            self._chunk * stride,
            stride // encoder.front.receptive_field.stride,
        )
        # Reading at least a frame ahead is what tells it that there is more.
        ahead = max(encoder.front.receptive_field.right + encoder.lookahead * stride, 1)
        self._chunk_samples = hop * self._input_frames
        self._first_samples = self._chunk_samples + hop * ahead + frontend.receptive_field.right
        self.metadata = {"first_samples": self._first_samples, "chunk_samples": self._chunk_samples}
        self._cache: EncoderCache = {}
        encoder.forward_chunk(
            self._subsample(torch.zeros(1, frontend.width)), self._chunk, self._cache
        )

    def _initial_state(self) -> TensorDict:
        bins = self.frontend.width
        state = [
            torch.tensor(0),
            torch.zeros(0),
            torch.zeros(0, bins),
            *RunningNormStats.zeros(bins),
        ]
        for module, kept in self._cache.items():
            is_growing = isinstance(module, SelfAttention)
            state += [one[:0] if is_growing else torch.zeros_like(one) for one in _as_tuple(kept)]
        return name_tensors("state", state)

    def _step(self, given: TensorDict) -> TensorDict:
        done, held, earlier, *rest = select_tensors("state", given)
        totals, rest = RunningNormStats(*rest[:4]), rest[4:]
        past: EncoderCache = {}
        for module, like in self._cache.items():
            own = tuple(rest.pop(0) for _ in _as_tuple(like))
            past[module] = own if isinstance(like, tuple) else own[0]

        hop, front = self.frontend.receptive_field.stride, self.encoder.front.receptive_field
        old, next_old = (
            one.clamp(max=_left_context(self.frontend.receptive_field))
            for one in (done, done + self._input_frames)
        )
        held = torch.cat([held, given["samples"]])
        raw = self.features(held[: old * hop + self._first_samples])[old:]
        new, totals = normalize_running(self.frontend, raw, totals, self._first_samples // hop + 1)
        fronted = self._subsample(torch.cat([earlier, new]))[traced_len(earlier) // front.stride :]
        needed = self._inner_stride * (self._chunk + self.encoder.lookahead)
        layers = self.encoder.forward_chunk(fronted[:needed], self._chunk, past)
        taps = self.model.to_taps(
            dict(enumerate(map(Frames.from_single, [new[: self._input_frames], *layers])))
        )

        state = [
            done + self._input_frames,
            held[(old + self._input_frames - next_old) * hop :],
            torch.cat([earlier, new[: self._input_frames]])[-_left_context(front) * front.stride :],
            *(one[: self._input_frames][-1:] for one in totals),
            *(one for module in self._cache for one in _as_tuple(past[module])),
        ]
        outputs = {self._head.output_name: self._head.compute(taps)[0]}
        return (
            outputs
            | {"more": traced_len(new) > self._input_frames}
            | name_tensors("next_state", state)
        )

    def _subsample(self, features: Tensor) -> Tensor:
        return self.encoder.front(Frames.from_single(features))[0]

    def _run_chunks(
        self, step: Callable[[Any], Mapping[str, Any]], samples: Any, state: Mapping[str, Any]
    ) -> Iterator[tuple[Any, Any]]:
        """The inputs and the frames of each call, as tensors or as arrays."""
        start, end = 0, self._first_samples
        while True:
            found = step(given := {"samples": samples[start:end], **state})
            yield given, found[self._head.output_name]
            if not found["more"]:
                return
            state = {name: found[f"next_{name}"] for name in state}
            start, end = end, end + self._chunk_samples

    def trace(self) -> OnnxGraph:
        examples = []
        for count in (self._first_samples + 2 * self._chunk_samples, 1):
            calls = self._run_chunks(
                self._step, make_test_audio(self.frontend, count), self._initial_state()
            )
            examples += [given for given, _ in calls]
        return GraphSpec(self._step, self, [examples[1], *examples]).trace()

    def wrap_graph(self, traced: OnnxGraph) -> OnnxGraph:
        return traced

    def check(self, graph: OnnxGraph, is_int8: bool) -> None:
        run, start = (
            make_ort_runner(graph),
            {name: one.numpy() for name, one in self._initial_state().items()},
        )
        longest = (
            self._first_samples
            + self._chunk_samples
            + int(_STREAM_CHECK_SECONDS * self.frontend.sample_rate)
        )
        for count in (
            longest,
            self._first_samples + self._chunk_samples + 1,
            self._first_samples // 2,
            2,
        ):
            samples = make_test_audio(self.frontend, count)
            found = np.concatenate(
                [own for _, own in self._run_chunks(run, samples.numpy(), start)]
            )
            wanted = self._head.compute(run_reference(self.model, samples))[0]
            check_close(self._head.output_name, found, wanted, is_int8)


def _left_context(reach: ReceptiveField) -> int:
    """How many earlier outputs' inputs must be kept."""
    return 1 + reach.left // reach.stride


def _as_tuple(kept: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return kept if isinstance(kept, tuple) else (kept,)


_INT8_MAX = 127
_REDUCTION_AXES = {
    "MatMul": [0],
    "Gemm": [1],
    "Conv": [1, 2, 3],
    "LSTM": [2],
    "GRU": [2],
    "RNN": [2],
}
"""The axes of each operator's weights that one output sums over. A Gemm is a linear layer's."""
_UNQUANTIZED_NODES = re.compile(r"/frontend/|/front/(patch|project)/")
"""What reads samples or features is small, and loses the most by rounding."""


def _quantize_int8(graph: OnnxGraph) -> None:
    onnx, own = import_extra("onnx", "onnx"), graph.graph
    weights, nodes = {one.name: one for one in own.initializer}, list(own.node)
    for node in nodes:
        if node.op_type not in _REDUCTION_AXES or _UNQUANTIZED_NODES.search(node.name):
            continue
        for name in node.input[1:3]:
            if name not in weights or len(weights[name].dims) == 1:  # Or it is a bias.
                continue
            weight = onnx.numpy_helper.to_array(stored := weights.pop(name))
            axes = tuple(at for at in _REDUCTION_AXES[node.op_type] if at < weight.ndim)
            scales = np.abs(weight).max(axis=axes, keepdims=True).clip(min=1e-20) / _INT8_MAX
            whole = np.round(weight / scales).astype(np.int8)
            stored.CopyFrom(onnx.numpy_helper.from_array(whole, f"{name}/int8"))
            own.initializer.append(onnx.numpy_helper.from_array(scales, f"{name}/scales"))
            make = onnx.helper.make_node
            own.node.insert(0, make("Mul", [f"{name}/whole", f"{name}/scales"], [name]))
            own.node.insert(
                0, make("Cast", [stored.name], [f"{name}/whole"], to=onnx.TensorProto.FLOAT)
            )


ONNX_FORMAT_VERSION = 1
"""Of the graphs' inputs, outputs and metadata."""
_MAX_PARAMETERS = 500_000_000  # A protocol buffer holds 2 GiB.


def write_onnx(model: Model, head: TextHead, out: Path, int8: bool) -> list[Path]:
    onnx = import_extra("onnx", "onnx")
    import_extra("onnxruntime", "onnx")
    frontend, ending = _validate_frontend(model), export_head(head)
    paths = {name: out.with_name(f"{out.stem}.{name}{out.suffix}") for name in ending.subgraphs}
    for path in paths.values():
        require_new_path(path)

    main = (StreamingExporter if model.chunk_frames() else OfflineExporter)(model, frontend, ending)
    main.check(graph := main.wrap_graph(traced := main.trace()), is_int8=False)
    if int8:
        del graph
        _quantize_int8(traced)
        main.check(graph := main.wrap_graph(traced), is_int8=True)
    for name, constant in ending.constants.items():
        _add_constant_output(graph, name, constant)
    metadata = {
        "version": ONNX_FORMAT_VERSION,
        "kind": ending.kind,
        "units": head.tokenizer.tokens,
        "sample_rate": frontend.sample_rate,
        "channels": frontend.channels,
        "frame_seconds": head.frame_seconds,
        "parts": {name: path.name for name, path in paths.items()},
        "int8": int8,
        "head": head.name,
        "settings": redact_paths(model.settings.dump()),
    }
    metadata |= ending.metadata | main.metadata
    onnx.helper.set_model_props(graph, {key: json.dumps(one) for key, one in metadata.items()})
    _write_graphs(
        {out: graph}
        | {paths[name]: part.trace_and_check() for name, part in ending.subgraphs.items()}
    )
    return [out, *paths.values()]


def _validate_frontend(model: Model) -> AudioFrontend:
    if not isinstance(model.frontend, AudioFrontend):
        raise SonantError(
            f"model.frontend: it reads {model.settings.frontend}, and a graph takes a waveform. "
            "Train on audio, or run the model with sonant.load."
        )
    if (size := sum(one.numel() for one in model.parameters())) > _MAX_PARAMETERS:
        raise SonantError(
            f"The model has {size:,} parameters, and one ONNX file holds {_MAX_PARAMETERS:,}. "
            "Train with fewer model.encoder.layers, or try --format hf."
        )
    return model.frontend


def _add_constant_output(graph: OnnxGraph, name: str, constant: torch.Tensor) -> None:
    onnx = import_extra("onnx", "onnx")
    value = onnx.numpy_helper.from_array(constant.numpy())
    graph.graph.node.append(onnx.helper.make_node("Constant", [], [name], value=value))
    graph.graph.output.append(onnx.helper.make_tensor_value_info(name, value.data_type, value.dims))


def _write_graphs(graphs: dict[Path, OnnxGraph]) -> None:
    """None appears until all are written, and the first appears last."""
    with ExitStack() as files:
        for path, graph in graphs.items():
            require_new_path(path)
            graph.producer_name, graph.producer_version = "sonant", sonant.__version__
            file = files.enter_context(atomic_open(path))
            file.write(graph.SerializeToString())
            file.flush()
