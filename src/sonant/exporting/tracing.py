"""Simpler forms of the operations that the ONNX exporter lacks, or fixes to one size.

Making an ONNX graph by tracing a function of a model, and holding it to PyTorch.

A trace keeps whatever Python decided for its example, so no graph is trusted until it has given
the right answers at other sizes.

The audio that an export is checked on, and what PyTorch makes of it.
"""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sonant.audio.io import Audio
from sonant.model.frontends.base import AudioFrontend
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.utils.errors import SonantError, import_extra


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    places = torch.arange(0, x.size(dim) - size + 1, step)[:, None] + torch.arange(size)
    windows = _unflatten(x.index_select(dim, places.flatten()), dim, (-1, size))
    return windows.movedim(dim % x.ndim + 1, -1)


def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim %= x.ndim
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _fold(columns: Tensor, size: Sequence[int], kernel: Sequence[int]) -> Tensor:
    """For one row of one channel."""
    rows = (F.pad(columns[:, at], (at, kernel[1] - 1 - at)) for at in range(kernel[1]))
    return torch.stack(list(rows)).sum(dim=0)[:, None, None]


def _repeat_interleave(x: Tensor, counts: Tensor) -> Tensor:
    is_past = torch.arange(counts.sum())[:, None] >= counts.cumsum(0)  # type: ignore[call-overload]
    return x[is_past.long().sum(dim=1)]


def _pad_sequence(rows: Sequence[Tensor], *_: Any) -> Tensor:
    [row] = rows  # A graph hears one utterance at a time.
    return row[None]


def _covariance(x: Tensor, correction: int) -> Tensor:
    centred = x - x.mean(dim=1, keepdim=True)
    return centred @ centred.transpose(0, 1) / (x.size(1) - correction)


def _lstm_cell(x: Tensor, state: Sequence[Tensor], *weights: Tensor) -> tuple[Tensor, Tensor]:
    gates = F.linear(x, *weights[::2]) + F.linear(state[0], *weights[1::2])
    entering, staying, new, leaving = gates.split(weights[1].size(1), dim=1)
    cells = staying.sigmoid() * state[1] + entering.sigmoid() * new.tanh()
    return leaving.sigmoid() * cells.tanh(), cells


_OP_REWRITES: dict[str, Callable[..., Any]] = {
    "__floordiv__": lambda a, b: torch.div(a, b, rounding_mode="floor"),  # It would truncate.
    "__or__": lambda a, b: a | torch.as_tensor(b),
    "T": lambda x: x.transpose(0, 1),
    "mT": lambda x: x.transpose(-2, -1),
    "cov": _covariance,
    "cumsum": lambda x, dim: (x.long() if x.dtype == torch.bool else x).cumsum(dim),
    "fold": lambda x, output_size, kernel_size, **_: _fold(x, output_size, kernel_size),
    "layer_norm": lambda x, shape, **rest: F.layer_norm(x, list(map(int, shape)), **rest),
    "logaddexp": lambda a, b: a.maximum(b) + (1 + (-(a - b).abs()).exp()).log(),
    "logspace": lambda a, b, count, **_: torch.tensor(np.logspace(a, b, int(count), dtype="f")),
    "lstm_cell": _lstm_cell,
    "pad_sequence": _pad_sequence,
    "repeat_interleave": _repeat_interleave,
    "rsqrt": lambda x: x.sqrt().reciprocal(),  # ONNX Runtime breaks a loop that has 1 / x * w.
    "tolist": lambda x: list(x.unbind()),  # Numbers would be constants.
    "unflatten": _unflatten,
    "unfold": _unfold,
}


class OnnxOpRewriter(TorchFunctionMode):
    """Each form covers only the ways that the models call it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        return _OP_REWRITES.get(name, func)(*args, **kwargs or {})


OPSET = 17
_TOLERANCE, _INT8_TOLERANCE = 5e-3, 0.25
_MIN_LOG_PROB = -1e4

OnnxGraph = Any  # An `onnx.ModelProto`.
TensorDict = dict[str, Tensor]
ArrayDict = Mapping[str, NDArray[Any]]


class ExportError(SonantError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"Nothing was exported: {cause}. If the model has a plug-in, keep its sizes and "
            "lengths as tensors (x.size(0), not len(x)). Otherwise, run it with sonant.load."
        )


@dataclass(frozen=True)
class GraphSpec:
    function: Callable[[TensorDict], TensorDict]
    owner: nn.Module
    """It holds every weight that the function uses."""
    examples: Sequence[TensorDict]
    """The first is traced. An axis is left open if its size differs in the others."""

    def trace(self) -> OnnxGraph:
        calls = [one | self.function(one) for one in self.examples]
        inputs, axes = list(self.examples[0]), {}
        for name in calls[0]:
            sizes = enumerate(zip(*(call[name].shape for call in calls), strict=True))
            axes[name] = {at: f"{name}_{at}" for at, own in sizes if len(set(own)) > 1}
        with as_export_error("it cannot be traced"), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _TraceWrapper(self).eval(),
                tuple(self.examples[0].values()),
                file := io.BytesIO(),  # type: ignore[arg-type]
                input_names=inputs,
                output_names=list(calls[0])[len(inputs) :],
                dynamic_axes=axes,
                opset_version=OPSET,
                dynamo=False,
            )
        return import_extra("onnx", "onnx").load_from_string(file.getvalue())

    def trace_and_check(self) -> OnnxGraph:
        run = make_ort_runner(graph := self.trace())
        for example in self.examples:
            found = run({name: one.numpy() for name, one in example.items()})
            for name, wanted in self.function(example).items():
                check_close(name, found[name], wanted)
        return graph


class _TraceWrapper(nn.Module):
    def __init__(self, traceable: GraphSpec) -> None:
        super().__init__()
        self.owner, self._spec = traceable.owner, traceable

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self._spec.examples[0], inputs, strict=True))
        with OnnxOpRewriter():
            # Without the copy, an output that is also an input would lose one of its names.
            return tuple(one.clone() for one in self._spec.function(named).values())


def make_ort_runner(graph: OnnxGraph) -> Callable[[ArrayDict], ArrayDict]:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    with as_export_error("ONNX Runtime cannot open its graph"):
        session = runtime.InferenceSession(
            graph.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    names = [one.name for one in session.get_outputs()]

    def run(inputs: ArrayDict) -> ArrayDict:
        with as_export_error("its graph fails on an input of another size"):
            return dict(zip(names, session.run(names, inputs), strict=True))

    return run


def check_close(name: str, found: NDArray[Any], wanted: Tensor, is_int8: bool = False) -> None:
    """Rounding to 8 bits is judged on average, and otherwise every value is."""
    if found.shape != wanted.shape:
        raise ExportError(f"its {name} would be {found.shape}, and not {tuple(wanted.shape)}")
    ours, theirs = (np.maximum(one, _MIN_LOG_PROB) for one in (found, wanted.numpy()))
    errors = np.abs(ours - theirs) / (1 + np.abs(theirs))
    if is_int8 and not errors.mean() < _INT8_TOLERANCE:
        raise SonantError(f"In 8 bits, {name} is off by {errors.mean():.0%}. Leave out --int8.")
    if not (is_int8 or (worst := errors.max(initial=0)) < _TOLERANCE):
        raise ExportError(f"its {name} would differ from the model's, by {worst:.1%}")


def name_tensors(prefix: str, tensors: Sequence[Tensor]) -> TensorDict:
    return {f"{prefix}{at}": one for at, one in enumerate(tensors)}


def select_tensors(prefix: str, named: TensorDict) -> tuple[Tensor, ...]:
    return tuple(one for name, one in named.items() if name.startswith(prefix))


@contextmanager
def as_export_error(cause: str) -> Iterator[None]:
    try:
        yield
    except SonantError:
        raise
    except Exception as error:  # These libraries' errors have no narrower base.
        reason = str(error).strip().partition("\n")[0][:300]
        raise ExportError(f"{cause} ({reason})") from error


def make_test_audio(frontend: AudioFrontend, count: int) -> Tensor:  # (N,) or (N, C)
    """A buzz that swells and fades, in noise."""
    time = np.arange(count) / frontend.sample_rate
    buzz = (140 * time + 5 * np.sin(7 * time)) % 1 - 0.5
    noise = np.random.default_rng(count).normal(0, 0.01, (count, frontend.channels))
    samples = (0.3 * buzz * np.sin(9 * time) ** 2)[:, None] + noise
    return torch.tensor(samples, dtype=torch.float32).squeeze(1)


def run_reference(model: Model, samples: Tensor) -> Taps:
    frontend = model.frontend
    assert isinstance(frontend, AudioFrontend)
    channels = samples.view(len(samples), -1).T.contiguous().numpy()
    features = frontend.extract(Audio.from_channels(list(channels), frontend.sample_rate))
    return model(torch.from_numpy(features)[None], torch.tensor([len(features)]))
