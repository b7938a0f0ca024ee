"""Tracing PyTorch code into ONNX graphs, and checking the graphs against PyTorch.

A trace keeps whatever Python decided for its example input, so no graph is trusted until it has
given the right answers at other sizes. Some code cannot be traced as it is, so this file also has
traceable forms of several PyTorch operations, and of feature normalisation (CMVN), which is
NumPy elsewhere.
"""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sonant.audio.features import normalize_batch_by_speech
from sonant.audio.io import Audio
from sonant.model.frontends.base import AudioFrontend, traced_len
from sonant.model.heads.base import TensorDict
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.utils.errors import SonantError, import_extra

OnnxGraph = Any
"""An `onnx.ModelProto`, from a package that is optional."""
ArrayDict = Mapping[str, NDArray[Any]]

OPSET = 17
_TOLERANCE, _INT8_TOLERANCE = 5e-3, 0.25
"""The largest relative error that a float32 graph may have, and the mean one of an int8 graph."""
_MIN_LOG_PROB = -1e4
"""Outputs are clipped to this before they are compared, since all lower ones mean impossible."""
_NEG_INF = -1e30
_MAX_FRAMES = 1 << 24
"""The longest input that running normalisation can take: nearly two days, at the usual hop."""


class ExportError(SonantError):
    """The model could not be traced, or its graph does not give PyTorch's results."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"Nothing was exported: {cause}. If the model has a plug-in, keep its sizes and "
            "lengths as tensors (x.size(0), not len(x)). Otherwise, run it with sonant.load."
        )


@contextmanager
def as_export_error(cause: str) -> Iterator[None]:
    """Turn a library's exception into an `ExportError` that gives `cause` and its first line."""
    try:
        yield
    except SonantError:
        raise
    except Exception as error:  # These libraries' errors have no narrower base.
        reason = str(error).strip().partition("\n")[0][:300]
        raise ExportError(f"{cause} ({reason})") from error


class GraphTracer(nn.Module):
    """Traces a function from named tensors to named tensors into an ONNX graph."""

    def __init__(
        self,
        owner: nn.Module,
        function: Callable[[TensorDict], TensorDict],
        examples: Sequence[TensorDict],
    ) -> None:
        """`owner` holds every weight that `function` uses. The first of the `examples` is traced,
        and an axis is dynamic if its size differs in the others."""
        super().__init__()
        self.owner, self._function, self._examples = owner, function, examples

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Call the function with positional tensors, as `torch.onnx.export` does."""
        named_inputs = dict(zip(self._examples[0], inputs, strict=True))
        with _OpRewriter():
            # Without the copy, an output that is also an input would lose one of its names.
            return tuple(output.clone() for output in self._function(named_inputs).values())

    def trace(self) -> OnnxGraph:
        """Return the graph, without checking it."""
        calls = [inputs | self._function(inputs) for inputs in self._examples]
        input_names, axes = list(self._examples[0]), {}
        for name in calls[0]:
            by_axis = enumerate(zip(*(call[name].shape for call in calls), strict=True))
            axes[name] = {axis: f"{name}_{axis}" for axis, sizes in by_axis if len(set(sizes)) > 1}
        file = io.BytesIO()
        with as_export_error("it cannot be traced"), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self.eval(),
                tuple(self._examples[0].values()),
                file,  # type: ignore[arg-type]
                input_names=input_names,
                output_names=list(calls[0])[len(input_names) :],
                dynamic_axes=axes,
                opset_version=OPSET,
                dynamo=False,
            )
        return import_extra("onnx", "onnx").load_from_string(file.getvalue())

    def trace_and_check(self) -> OnnxGraph:
        """Return the graph, after checking that it gives the function's outputs on each example."""
        graph = self.trace()
        run = make_ort_runner(graph)
        for inputs in self._examples:
            outputs = run({name: tensor.numpy() for name, tensor in inputs.items()})
            for name, expected in self._function(inputs).items():
                check_close(name, outputs[name], expected)
        return graph


def make_ort_runner(graph: OnnxGraph) -> Callable[[ArrayDict], ArrayDict]:
    """Open the graph in ONNX Runtime, and return a function from its inputs to its outputs."""
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Only fatal errors are logged.
    with as_export_error("ONNX Runtime cannot open its graph"):
        serialized = graph.SerializeToString()
        session = runtime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(inputs: ArrayDict) -> ArrayDict:
        with as_export_error("its graph fails on an input of another size"):
            return dict(zip(names, session.run(names, inputs), strict=True))

    return run


def check_close(name: str, actual: NDArray[Any], expected: Tensor, is_int8: bool = False) -> None:
    """Raise an error unless an export's output is close to PyTorch's.

    Every value of a float32 graph must be close. An int8 graph is judged by its mean error.
    """
    if actual.shape != expected.shape:
        raise ExportError(f"its {name} would be {actual.shape}, and not {tuple(expected.shape)}")
    reference = np.maximum(expected.numpy(), _MIN_LOG_PROB)
    errors = np.abs(np.maximum(actual, _MIN_LOG_PROB) - reference) / (1 + np.abs(reference))
    # The comparisons are written so that NaN fails them.
    if is_int8 and not errors.mean() < _INT8_TOLERANCE:
        raise SonantError(f"In 8 bits, {name} is off by {errors.mean():.0%}. Leave out --int8.")
    if not is_int8 and not errors.max(initial=0) < _TOLERANCE:
        raise ExportError(f"its {name} would differ from the model's, by {errors.max():.1%}")


def make_test_audio(frontend: AudioFrontend, num_samples: int) -> Tensor:  # (N,) or (N, C)
    """Return audio to check an export on: a buzz near 140 Hz that swells and fades, in noise."""
    time = np.arange(num_samples) / frontend.sample_rate
    buzz = (140 * time + 5 * np.sin(7 * time)) % 1 - 0.5
    noise = np.random.default_rng(num_samples).normal(0, 0.01, (num_samples, frontend.channels))
    samples = (0.3 * buzz * np.sin(9 * time) ** 2)[:, None] + noise
    return torch.tensor(samples, dtype=torch.float32).squeeze(1)


def run_reference(model: Model, samples: Tensor) -> Taps:
    """Run the PyTorch model on one utterance, (N,) or (N, C), as transcription would."""
    frontend = model.frontend
    assert isinstance(frontend, AudioFrontend)
    channels = samples.view(len(samples), -1).T.contiguous().numpy()
    features = frontend.extract(Audio.from_channels(list(channels), frontend.sample_rate))
    return model(torch.from_numpy(features)[None], torch.tensor([len(features)]))


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    indices = torch.arange(0, x.size(dim) - size + 1, step)[:, None] + torch.arange(size)
    windows = _unflatten(x.index_select(dim, indices.flatten()), dim, (-1, size))
    return windows.movedim(dim % x.ndim + 1, -1)


def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim %= x.ndim
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _fold(columns: Tensor, kernel_size: Sequence[int]) -> Tensor:
    """Overlap-add, for an output of one row and one channel."""
    width = kernel_size[1]
    shifted = [F.pad(columns[:, i], (i, width - 1 - i)) for i in range(width)]
    return torch.stack(shifted).sum(dim=0)[:, None, None]


def _repeat_interleave(x: Tensor, counts: Tensor) -> Tensor:
    is_past = torch.arange(counts.sum())[:, None] >= counts.cumsum(0)  # type: ignore[call-overload]
    return x[is_past.long().sum(dim=1)]


def _pad_sequence(rows: Sequence[Tensor], *_: Any) -> Tensor:
    [row] = rows  # A graph is traced for one utterance at a time.
    return row[None]


def _covariance(x: Tensor, correction: int) -> Tensor:
    centred = x - x.mean(dim=1, keepdim=True)
    return centred @ centred.transpose(0, 1) / (x.size(1) - correction)


def _lstm_cell(x: Tensor, state: Sequence[Tensor], *weights: Tensor) -> tuple[Tensor, Tensor]:
    gates = F.linear(x, *weights[::2]) + F.linear(state[0], *weights[1::2])
    input_gate, forget_gate, candidate, output_gate = gates.split(weights[1].size(1), dim=1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


_OP_REWRITES: dict[str, Callable[..., Any]] = {
    "__floordiv__": lambda a, b: torch.div(a, b, rounding_mode="floor"),  # It would truncate.
    "__or__": lambda a, b: a | torch.as_tensor(b),
    "T": lambda x: x.transpose(0, 1),
    "mT": lambda x: x.transpose(-2, -1),
    "cov": _covariance,
    "cumsum": lambda x, dim: (x.long() if x.dtype == torch.bool else x).cumsum(dim),
    "fold": lambda x, output_size, kernel_size, **_: _fold(x, kernel_size),
    "layer_norm": lambda x, shape, **rest: F.layer_norm(x, list(map(int, shape)), **rest),
    "logaddexp": lambda a, b: a.maximum(b) + (1 + (-(a - b).abs()).exp()).log(),
    "logspace": lambda a, b, count, **_: torch.tensor(np.logspace(a, b, int(count), dtype="f")),
    "lstm_cell": _lstm_cell,
    "pad_sequence": _pad_sequence,
    "repeat_interleave": _repeat_interleave,
    "rsqrt": lambda x: x.sqrt().reciprocal(),  # ONNX Runtime breaks a loop that has 1 / x * w.
    "tolist": lambda x: list(x.unbind()),  # Python numbers would become constants.
    "unflatten": _unflatten,
    "unfold": _unfold,
}
"""Simpler forms of the operations that the ONNX exporter lacks, or fixes to one size. Each covers
only the ways in which the models call it."""


class _OpRewriter(TorchFunctionMode):
    """While it is active, the operations in `_OP_REWRITES` run in their simpler forms."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A property, such as `T`, arrives as its descriptor's `__get__`.
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        return _OP_REWRITES.get(name, func)(*args, **kwargs or {})


class RunningNormStats(NamedTuple):
    """The state of running (causal) normalisation after each frame."""

    frames: Tensor  # (T, 1), the number of frames since the first sound
    peak: Tensor  # (T, 1)
    sums: Tensor  # (T, F)
    squares: Tensor  # (T, 1)

    @classmethod
    def zeros(cls, bins: int) -> "RunningNormStats":
        """Return the state before the first frame."""
        return cls(*(torch.zeros(1, size, dtype=torch.double) for size in (1, 1, bins, 1)))


def normalize_features(frontend: AudioFrontend, features: Tensor) -> Tensor:  # (T, F)
    """Normalise one utterance's features as `frontend` does, in operations that can be traced."""
    x = features.double()  # A sum over many samples needs the precision.
    match frontend.settings.normalise:
        case "speech":
            is_real = torch.ones_like(features[None, :, :1], dtype=torch.bool)
            frame_seconds = frontend.axes.frame_seconds
            return normalize_batch_by_speech(features[None], is_real, frame_seconds)[0]
        case "bins":
            x = x - x.mean(dim=0)
            x = x / (x.square().mean().sqrt() + 1e-3)
        case "utterance":
            x = x - x.mean()
            x = x / (x.square().mean() + 1e-7).sqrt()
        case "peak":
            x = x - x.mean()
            peak = x.abs().max()
            x = x / peak.where(peak > frontend.MIN_SCALE, 1)
        case "local":
            left, right = frontend.context_frames()
            frames = torch.arange(x.size(0))
            mean, variance = _span_moments(x, frames - left, frames + right + 1)
            x = (x - mean[:, None]) / (variance[:, None] + 1e-7).sqrt()
        case "windows":
            x = _normalize_windows(x, *frontend.context_frames(), frontend.MIN_SCALE)
        case "running":
            initial = RunningNormStats.zeros(int(x.size(1)))
            return normalize_running(frontend, features, initial, _MAX_FRAMES)[0]
    return x.float()


def normalize_running(
    frontend: AudioFrontend, features: Tensor, before: RunningNormStats, max_frames: int
) -> tuple[Tensor, RunningNormStats]:
    """Normalise up to `max_frames` of features, (T, F), by the statistics of all frames so far.

    `before` is the state after the previous frame. Return the features, and the state after each.
    """
    norm, x = frontend.running_normalizer(), features.double()
    frame_max = x.amax(dim=1, keepdim=True)
    # Digital silence, whose bins are all equal, does not count until there has been a sound.
    is_sound = before.frames + (frame_max > x.amin(dim=1, keepdim=True)).double().cumsum(0) > 0
    frames = before.frames + is_sound.double().cumsum(0)
    earlier_peak = before.peak.where(before.frames > 0, _NEG_INF)
    peak = frame_max.where(is_sound, _NEG_INF).maximum(earlier_peak)
    times = torch.arange(x.size(0))
    for power in range(max_frames.bit_length()):  # ONNX has no cumulative maximum.
        peak = peak.maximum(peak[(times - (1 << power)).clamp(min=0)])
    x = (x.logaddexp(peak - norm.log_range) if norm.log_range < torch.inf else x).where(is_sound, 0)
    sums = before.sums + x.cumsum(0)
    level = sums.mean(dim=1, keepdim=True) / frames.where(is_sound, 1)
    x = x - (sums + norm.prior_frames * level) / (frames + norm.prior_frames)
    squares = before.squares + x.square().mean(dim=1, keepdim=True).cumsum(0)
    x = x / ((norm.prior_squares + squares) / (frames + norm.prior_frames)).sqrt()
    return x.float(), RunningNormStats(frames, peak, sums, squares)


def _normalize_windows(x: Tensor, size: int, hop: int, min_scale: float) -> Tensor:
    """Normalise overlapping windows separately, and average the results for each frame."""
    num_windows = ((traced_len(x) - size).clamp(min=0) + hop - 1) // hop + 1
    starts = hop * torch.arange(num_windows)  # type: ignore[call-overload]
    mean, variance = _span_moments(x, starts, starts + size)
    scale = 1 / variance.sqrt().where(variance > min_scale**2, 1)
    frames = torch.arange(x.size(0))
    windows = (frames - size) // hop + 1, frames // hop + 1  # The span that covers each frame.
    return x * _span_means(scale, *windows)[:, None] - _span_means(scale * mean, *windows)[:, None]


def _span_moments(x: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of the features, (T, F), in each span of frames."""
    mean = _span_means(x.mean(dim=1), starts, ends)
    variance = _span_means(x.square().mean(dim=1), starts, ends) - mean.square()
    return mean, variance.where(variance > 0, 0)


def _span_means(values: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Return the mean of `values`, (T,), over the part of each span that lies inside them."""
    starts, ends = starts.clamp(min=0), ends.minimum(traced_len(values))
    sums = F.pad(values.cumsum(0), (1, 0))
    return (sums[ends] - sums[starts]) / (ends - starts).clamp(min=1)
