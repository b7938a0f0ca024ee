"""Networks written as wav2letter's architecture (`.arch`) files, in flashlight's or Lua's dialect.

The `arch` encoder and frontend run such a file. wav2letter's gated ConvNet (`gated`) and time-depth
separable (`tds`) encoders are built by writing one. `parse_arch` reads the lines, and
`_LAYER_TYPES` says which layer each builds. This module is imported when a recipe first names one
of its kinds.
"""

import math
import re
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from pydantic import Field, ModelWrapValidatorHandler, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.compat.wav2letter import arch_layers as layers
from sonant.compat.wav2letter import arch_sequence_layers as sequence_layers
from sonant.compat.wav2letter.arch_layers import ArchActivation, ArchLayer, ArchTensor, ConvWindow
from sonant.model.encoders.base import Encoder, EncoderSettings
from sonant.model.frontends.base import Frontend
from sonant.model.frontends.waveform import LearnedFrontend, LearnedFrontendSettings
from sonant.model.taps import Frames, Tap
from sonant.utils.errors import SonantError, suggest
from sonant.utils.text_files import UTF8_ONLY, read_text

# Limits that keep a mistaken file from exhausting the memory.
_MAX_LAYERS = 5000
_MAX_INT = 1_000_000
_MAX_PARAMETERS = 2_000_000_000
_MAX_PADDING = 1_000_000

_ANY_SIZE = 720_720  # It stands for NFEAT and NLABEL until they are known. It has many divisors.
_UNSUPPORTED = {
    **dict.fromkeys(("E", "ADAPTIVEE"), "it embeds token ids, for an LM, and this reads audio"),
    **dict.fromkeys(("SKIP", "SKIPL"), "it is outside a RES block. Check that block's counts"),
    "HL": "its definition was never published. Use H or HT",
}


class ArchEncoderSettings(EncoderSettings):
    """The network in a wav2letter architecture file. Its `width`, `layers` and `stride` are worked
    out from the file, and cannot be set."""

    kind: str = "arch"
    accepts_waveform: ClassVar[bool] = True
    file: str | None = None
    """The path of the `.arch` file. It is read into `lines`, so the model never needs it again."""
    name: str = "model.encoder.lines"
    """The name that error messages give to `lines`. It is set to the file's, if there is one."""
    lines: tuple[str, ...] = ()
    """The lines of the architecture, which can be given here in place of a `file`."""
    project: PositiveInt | None = None
    """First project the input linearly to this width, with the axes (features, time, batch)."""

    @classmethod
    def _read(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(value, cls):
            return value
        settings = super()._read(value, handler)
        name, lines, project = settings.name, settings.lines, settings.project
        if settings.file:
            name = settings.file
            lines = tuple(read_text(Path(name).expanduser(), UTF8_ONLY).splitlines())
        sizes = _infer_sizes(parse_arch(name, lines, _ANY_SIZE, _ANY_SIZE, project))
        # If a file replaces earlier lines, any sizes are those of the earlier lines.
        if not (settings.file and settings.lines):
            for key in sizes.keys() & settings.model_fields_set:
                if getattr(settings, key) != sizes[key]:
                    raise ValueError(f"its {key} follows from its lines. Change those instead.")
        source = {"kind": settings.kind, "name": name, "lines": lines, "project": project}
        return handler(source | sizes)

    def build_with_outputs(self, input_width: int, outputs: int) -> Encoder:
        lines = parse_arch(self.name, self.lines, input_width, outputs, self.project)
        return ArchEncoder(lines, input_width)


class GatedConvSettings(EncoderSettings):
    """wav2letter's gated ConvNet (Liptchinsky et al., 2017): 1-D convolutions with gated linear
    units (GLU). The first has the stride, and the last has a kernel of one frame."""

    kind: str = "gated"
    kernel: PositiveInt = 5
    """The kernel size, in frames. A strided layer's is at least twice the stride."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """The dropout probability after the first layer."""
    weight_norm: bool = True
    """Whether the convolutions use weight normalisation."""
    kernel_growth: NonNegativeInt = 0
    """The frames by which the kernel grows from each layer to the next."""
    width_growth: float = Field(default=1.0, ge=0.5, le=2)
    """The factor by which the width grows from each layer to the next."""
    dropout_growth: float = Field(default=1.0, ge=0.5, le=2)
    """The factor by which the dropout grows from each layer to the next, up to 0.9."""

    def build(self, input_width: int) -> Encoder:
        blocks, inputs, width = [], input_width, self.width
        prefix = "WN 3 " if self.weight_norm else ""
        for i in range(self.layers):
            stride = self.stride if i == 0 else 1
            if 0 < i == self.layers - 1:  # The last layer keeps the width and dropout before it.
                kernel, depth = 1, i - 1
            else:
                kernel, depth = max(self.kernel + i * self.kernel_growth, 2 * stride), i
                width = max(int(width * self.width_growth + 1e-6), 1) if i else width
            dropout = min(self.dropout * self.dropout_growth**depth, 0.9)
            conv = f"{prefix}C {inputs} {2 * width} {kernel} {stride} -1"
            blocks.append([conv, "GLU 2", f"DO {dropout:f}"])
            inputs = width
        return _encoder_from_blocks("V -1 1 NFEAT 0", blocks, input_width)


class TdsSettings(EncoderSettings):
    """Time-depth separable (TDS) convolution blocks (Hannun et al., 2019). The width is rounded up
    to a multiple of the number of input features."""

    kind: str = "tds"
    kernel: PositiveInt = 9
    """The kernel size of the convolutions over time, in frames."""
    expansion: PositiveInt = 2
    """The inner width of each block's linear layers, as a multiple of `width`."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """The dropout probability within each block."""

    def build(self, input_width: int) -> Encoder:
        channels = math.ceil(self.width / input_width)
        inner = self.expansion * channels * input_width
        tds = f"TDS {channels} {self.kernel} {input_width} {self.dropout:f} {inner} -1 0"
        conv = f"C2 1 {channels} {max(self.kernel, 2 * self.stride)} 1 {self.stride} 1 -1 0"
        blocks = [[conv, "R", "LN 1 2", tds]] + [[tds]] * (self.layers - 1)
        return _encoder_from_blocks("V -1 NFEAT 1 0", blocks, input_width)


class ArchFrontendSettings(LearnedFrontendSettings):
    """The network in a wav2letter architecture file, as a learned frontend over the raw waveform.
    `NLABEL` in the file stands for `width`."""

    kind: str = "arch"
    file: str | None = None
    """The path of the `.arch` file. It is read into `lines`, so the model never needs it again."""
    name: str = "model.frontend.lines"
    """The name that error messages give to `lines`. It is set to the file's, if there is one."""
    lines: tuple[str, ...] = ()
    """The lines of the architecture, which can be given here in place of a `file`."""

    @classmethod
    def _read(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        settings = super()._read(value, handler)
        if not settings.file:
            return settings
        arch = ArchEncoderSettings.parse({"file": settings.file})
        return handler({**value, "file": None, "name": arch.name, "lines": arch.lines})

    def build(self) -> Frontend:
        return ArchFrontend(self)


class ArchLine(NamedTuple):
    """One line of an architecture file."""

    location: str
    """`FILE:NUMBER`, for error messages."""
    text: str
    """The line as it was written."""
    words: list[str]
    """The layer's code and its arguments, in flashlight's dialect and with the sizes filled in."""


class ArchEncoder(Encoder):
    """Runs the layers of an architecture file.

    The input is first padded with as many zeros as the layers would lose at its ends, so that T
    frames give ⌈T / stride⌉. The last layer gives a tap, as do those at the indices in `tapped`.
    """

    def __init__(self, lines: Sequence[ArchLine], input_width: int, tapped: Collection[int] = ()):
        super().__init__()
        meta_layers = _build_on_meta(lines)
        self._shrink = layers.stride_and_shrink(meta_layers)[1]
        size = sum(param.numel() for layer in meta_layers for param in layer.parameters())
        if size > _MAX_PARAMETERS or abs(self._shrink) > _MAX_PADDING:
            limit = f"{_MAX_PARAMETERS:,} parameters and {_MAX_PADDING:,} frames of context"
            raise SonantError(f"{lines[0].location}: the network is over the limit of {limit}.")
        self._layers = _build_layers(lines)
        self._tap_strides = {
            index: layers.stride_and_shrink(meta_layers[: index + 1])[0]
            for index in sorted({*tapped, len(meta_layers) - 1})
        }
        is_scores = False  # Whether the file has its own output layer, of size NLABEL.
        for number, (line, layer) in enumerate(self._layers, start=1):
            has_labels = bool(re.search(r"\bNLABEL\b", line.text))
            is_scores |= has_labels
            is_output = has_labels and isinstance(layer, layers.ArchWeightLayer)
            name = "output" if is_output and not hasattr(self, "output") else f"line{number}"
            self.add_module(name, layer)
        with torch.no_grad():  # A trial finds the taps' widths, and any mistake in the sizes.
            outputs = self.eval()(Frames(torch.ones(1, 1, input_width), torch.ones(1).long()))
        self.layer_taps = [
            Tap(frames.values.size(2), stride, is_scores)
            for frames, stride in zip(outputs, self._tap_strides.values(), strict=True)
        ]
        self.train()

    def forward(self, inputs: Frames) -> list[Frames]:
        padding = max(self._shrink, 0)
        values = inputs.masked_values().mT[:, None]  # (B, 1, F, T)
        values = F.pad(values, (padding // 2, padding - padding // 2))
        x = ArchTensor(values, inputs.lengths + padding)
        outputs = []
        for index, (line, layer) in enumerate(self._layers):
            if self.training:
                x = layer(x)
            else:
                with _errors_at(line, f" Its input is {_format_shape(x)}."):
                    x = layer(x)
            if stride := self._tap_strides.get(index):
                # Layers that pad more than they lose leave a surplus, which is cut off.
                start = (padding - self._shrink) // 2 // stride
                end = start + -(-inputs.values.size(1) // stride)
                lengths = -(-inputs.lengths // stride)
                outputs.append(Frames(x.to_frames().values[:, start:end], lengths))
        return outputs


class ArchFrontend(LearnedFrontend):
    """Runs the layers of an architecture file on the samples."""

    def __init__(self, settings: ArchFrontendSettings) -> None:
        network = ArchEncoder(parse_arch(settings.name, settings.lines, 1, settings.width), 1)
        super().__init__(settings, network.layer_taps[-1].width)
        self.network, self.stride = network, network.layer_taps[-1].stride

    def encode(self, inputs: Frames) -> Frames:
        return self.network(inputs)[-1]


def _encoder_from_blocks(view: str, blocks: Sequence[Sequence[str]], bins: int) -> ArchEncoder:
    """Build an encoder from a `V` line and blocks of lines, with a tap at the end of each block."""
    text, ends = [view], []
    for block in blocks:
        text += block
        ends.append(len(text) - 1)
    return ArchEncoder(parse_arch("model.encoder", text, bins, 0), bins, ends)


def _infer_sizes(lines: Sequence[ArchLine]) -> dict[str, int]:
    """Return the median width and the number of a network's weight matrices, and its stride."""
    modules = _build_on_meta(lines)
    weights = [param for layer in modules for param in layer.parameters() if param.ndim == 2]
    widths = [len(weight) for weight in weights if len(weight) != _ANY_SIZE] or [1]
    stride, _ = layers.stride_and_shrink(modules)
    return {"width": statistics.median_low(widths), "layers": len(widths), "stride": stride}


def _format_shape(x: ArchTensor) -> str:
    names = {x.time_axis: "time", x.batch_axis: "batch"}
    return f"({', '.join(names.get(axis, str(size)) for axis, size in enumerate(x.sizes))})"


def parse_arch(
    name: str, text: Sequence[str], features: int, labels: int, project: int | None = None
) -> list[ArchLine]:
    """Split the lines into words, fill in NFEAT, NCHANNEL and NLABEL, and translate Lua's dialect.

    A file that never changes a shape, with `V` or `RO`, is taken to be in Lua's dialect. With
    `project`, a linear layer of that width is put first, and all three names stand for the width.
    """
    sizes = {"NFEAT": str(features), "NCHANNEL": str(features), "NLABEL": str(labels)}
    if project:
        sizes = dict.fromkeys(sizes, str(project))
    lines = []
    for number, line in enumerate(text, start=1):
        words = [sizes.get(word, word) for word in line.partition("#")[0].split()]
        if words:
            lines.append(ArchLine(f"{name}:{number}", line.strip(), words))
    if not lines:
        raise SonantError(f"{name} has no layers. Write one on each line.")

    def implied(line: str) -> ArchLine:
        return ArchLine(lines[0].location, "", line.split())

    if project:
        return [implied("RO 1 0 3 2"), implied(f"L {features} {project}"), *lines]
    if any(line.words[0] in ("V", "RO") for line in lines):
        return lines
    translated = [line._replace(words=_from_lua(line.words)) for line in lines]
    return [implied(f"V -1 1 {features} 0"), *translated]


def _from_lua(words: list[str]) -> list[str]:
    match words:
        case ["L", inputs, outputs]:
            return ["C", inputs, outputs, "1", "1"]
        case ["M" | "A" as code, kernel, stride]:
            return [code, kernel, "1", stride, "1"]
        case ["GLU" | "LSM" as code]:
            return [code, "2"]
        case ["H" | "L" as code]:
            return ["T" if code == "H" else "LG"]
    return words


@contextmanager
def _errors_at(line: ArchLine, detail: str = "") -> Iterator[None]:
    """Report a layer's errors, or PyTorch's, as a mistake in this line."""
    try:
        yield
    except (ValueError, RuntimeError, IndexError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise SonantError(f"{line.location}: '{line.text[:60]}': {reason}.{detail}") from None


def _build_on_meta(lines: Sequence[ArchLine]) -> list[ArchLayer]:
    """Build the layers on PyTorch's meta device, where their weights take no memory."""
    if len(lines) > _MAX_LAYERS:
        raise SonantError(f"{lines[_MAX_LAYERS].location}: the limit is {_MAX_LAYERS:,} layers.")
    with torch.device("meta"):
        return [layer for _, layer in _build_layers(lines)]


def _build_layers(lines: Sequence[ArchLine]) -> list[tuple[ArchLine, ArchLayer]]:
    rest = iter(lines)
    return [(line, _build_layer(line, rest, 0)) for line in rest]


def _build_layer(line: ArchLine, rest: Iterator[ArchLine], depth: int) -> ArchLayer:
    """Build one line's layer, inside `depth` blocks. A `RES` block consumes lines from `rest`."""
    code, *words = line.words
    with _errors_at(line):
        if code == "RES":
            return _build_repeats(line, rest, depth)
        if code == "WN":
            layer = _build_layer(line._replace(words=words[1:] or ["R"]), rest, depth)
            if not isinstance(layer, layers.ArchWeightLayer):
                raise ValueError("write an axis, and then a convolution or a linear layer")
            layer.add_weight_norm(*_parse_args("a", words[:1]))
            return layer
        if code in _UNSUPPORTED:
            raise ValueError(_UNSUPPORTED[code])
        if code not in _LAYER_TYPES:
            raise ValueError(f"there is no such layer. {suggest(code, _LAYER_TYPES)}")
        signature, build = _LAYER_TYPES[code]
        return build(*_parse_args(signature, words))


def _build_repeats(line: ArchLine, rest: Iterator[ArchLine], depth: int) -> ArchLayer:
    """Build `RES layers skips [repeats]`. Each repeat has its own weights, from the same lines."""
    num_layers, num_skips, *optional = _parse_args("nz l", line.words[1:])
    block_lines: list[ArchLine] = []

    def record() -> Iterator[ArchLine]:
        for block_line in rest:
            block_lines.append(block_line)
            yield block_line

    blocks = [_build_residual(record(), num_layers + num_skips, depth)]
    for _ in range(1, optional[0] if optional else 1):
        blocks.append(_build_residual(iter(block_lines), num_layers + num_skips, depth))
    return layers.ArchSequential(blocks)


def _build_residual(lines: Iterator[ArchLine], count: int, depth: int) -> ArchLayer:
    """Build one residual block from the next `count` layers and skip connections in `lines`."""

    def next_line() -> ArchLine:
        line = next(lines, None)
        if line is None or depth > 1:
            raise ValueError("the file ends inside this block, or blocks are nested too deep")
        return line

    inner, skips = [], []
    for _ in range(count):
        line = next_line()
        code, *words = line.words
        if code not in ("SKIP", "SKIPL"):
            inner.append(_build_layer(line, lines, depth + 1))
            continue
        if code == "SKIP":  # It is a `SKIPL start end layers [scale]` with no projection layers.
            words.insert(2, "0")
        with _errors_at(line):
            start, end, size, *optional = _parse_args("znz x", words)
            projection = [_build_layer(next_line(), lines, depth + 1) for _ in range(size)]
        scale = optional[0] if optional else 1.0
        skips.append(layers.Skip(start, end, scale, layers.ArchSequential(projection)))
    return layers.ArchResidual(inner, skips)


def _parse_args(signature: str, words: Sequence[str]) -> list[Any]:
    """Parse a line's arguments. `signature` has a key of `_ARG_PARSERS` for each, and a space
    before those that are optional."""
    required, _, optional = signature.partition(" ")
    keys = required + optional
    if not len(required) <= len(words) <= len(keys):
        expected = f"{len(required)} to {len(keys)}" if optional else len(required)
        raise ValueError(f"it takes {expected} arguments, and has {len(words)}")
    return [_ARG_PARSERS[key](word) for key, word in zip(keys, words, strict=False)]


def _parse_int(low: int, high: int, word: str) -> int:
    if not word.removeprefix("-").isdecimal() or not low <= int(word[:9]) <= high:
        raise ValueError(f"'{word[:20]}' should be a whole number from {low} to {high:,}")
    return int(word)


def _parse_float(low: float, high: float, word: str) -> float:
    with suppress(ValueError):
        if low <= float(word) <= high:
            return float(word)
    raise ValueError(f"'{word[:20]}' should be a number from {low:g} to {high:g}")


def _conv1d(
    inputs: int, outputs: int, kernel: int, stride: int, pad: int = 0, dilation: int = 1, *rest: Any
) -> ArchLayer:
    window = ConvWindow((kernel, 1), (stride, 1), (pad, 0), (dilation, 1))
    return layers.ArchConv(inputs, outputs, window, *rest)


def _asymmetric_conv(
    inputs: int, outputs: int, kernel: int, stride: int, pad: int = 0, future: float = 1,
    dilation: int = 1,
) -> ArchLayer:  # fmt: skip
    window = ConvWindow((kernel, 1), (stride, 1), (pad, 0), (dilation, 1), future)
    return layers.ArchConv(inputs, outputs, window)


def _window(*numbers: int) -> ConvWindow:
    """Make a window from its kernel, stride, padding and dilation, each in time and in height."""
    full = [*numbers, *(0, 0, 0, 0, 0, 0, 1, 1)[len(numbers) :]]
    return ConvWindow(*zip(full[::2], full[1::2], strict=True))  # type: ignore[arg-type]


def _reorder(*order: int) -> ArchLayer:
    if len(set(order)) < 4:
        raise ValueError("it must name each of the four axes once")
    return layers.ArchLambda(lambda x: x.permute(order))


def _view(*sizes: int) -> ArchLayer:
    if sizes.count(-1) > 1:
        raise ValueError("only one size can be -1")
    return layers.ArchLambda(lambda x: x.view(sizes))


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return x.where(x >= 0, x * slope)


def _l2_pool_pairs(x: Tensor, dim: int) -> Tensor:
    return (x.square().unfold(dim, 2, 2).sum(dim=-1) + 1e-12).sqrt()


_ARG_PARSERS: dict[str, Callable[[str], Any]] = {
    "n": partial(_parse_int, 1, _MAX_INT),  # A positive number.
    "z": partial(_parse_int, 0, _MAX_INT),  # The same, or zero.
    "s": partial(_parse_int, -1, _MAX_INT),  # A size or padding, which -1 leaves to be inferred.
    "a": partial(_parse_int, 0, 3),  # An axis.
    "l": partial(_parse_int, 1, 100),  # A number of layers.
    "b": lambda word: bool(_parse_int(0, 1, word)),
    "p": partial(_parse_float, 0, 1),  # A probability.
    "x": partial(_parse_float, -1e9, 1e9),
    "w": str,
}

# For each code: the signature of its arguments (see `_parse_args`), and what builds its layer.
_LAYER_TYPES: dict[str, tuple[str, Callable[..., ArchLayer]]] = {
    "V": ("ssss", _view),
    "RO": ("aaaa", _reorder),
    "PD": ("xzz zzzzzz", layers.ArchPad),
    "C": ("nnnn snbn", _conv1d),
    "C1": ("nnnn snbn", _conv1d),
    "C2": ("nnnnnn ssnn", lambda n_in, n_out, *rest: layers.ArchConv(n_in, n_out, _window(*rest))),
    "AC": ("nnnn spn", _asymmetric_conv),
    "TDS": ("nnn pzsb", layers.TdsBlock),
    "L": ("nn b", layers.ArchLinear),
    "TR": ("nnnzp pbb", sequence_layers.ArchTransformer),
    "CFR": ("nnnznp p", sequence_layers.ArchConformer),
    "POSEMB": ("nn p", sequence_layers.ArchPositionEmbedding),
    "SINPOSEMB": ("n x", sequence_layers.ArchSinusoidalEmbedding),
    "RNN": ("nn lbp", partial(sequence_layers.ArchRnn, partial(nn.RNN, nonlinearity="relu"))),
    "GRU": ("nn lbp", partial(sequence_layers.ArchRnn, nn.GRU)),
    "LSTM": ("nn lbp", partial(sequence_layers.ArchRnn, nn.LSTM)),
    "BN": ("na aa", layers.ArchBatchNorm),
    "LN": ("a aa", layers.ArchLayerNorm),
    "M": ("nnnn ss", lambda *numbers: layers.ArchPool(True, _window(*numbers))),
    "A": ("nnnn ss", lambda *numbers: layers.ArchPool(False, _window(*numbers))),
    "DO": ("p", lambda probability: ArchActivation(nn.Dropout(probability))),
    "GLU": ("a", partial(ArchActivation, F.glu)),
    "LSM": ("a", partial(ArchActivation, F.log_softmax)),
    "R": ("", partial(ArchActivation, F.relu)),
    "R6": ("", partial(ArchActivation, F.relu6)),
    "ELU": ("", partial(ArchActivation, F.elu)),
    "T": ("", partial(ArchActivation, torch.tanh)),
    "HT": ("", partial(ArchActivation, F.hardtanh)),
    "LG": ("", partial(ArchActivation, lambda x: x.clamp(min=1e-20).log())),
    "PR": (" nx", lambda size=1, slope=0.25: layers.ArchParamActivation(_prelu, size, slope)),
    "SH": (" x", lambda beta=1.0: ArchActivation(lambda x: x * torch.sigmoid(beta * x))),
    "SAUG": ("zzzzpz", lambda _unused_warp, *rest: layers.ArchSpecAugment(*rest)),
    "PC": ("w", lambda _precision: ArchActivation(nn.Identity())),
    "AD": ("z", lambda _size: layers.ArchParamActivation(torch.add, 1, 0.0)),
    "FLP": ("", partial(ArchActivation, _l2_pool_pairs, 2)),
}
