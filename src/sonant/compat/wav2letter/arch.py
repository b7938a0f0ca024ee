"""Networks that are written as wav2letter's architecture files.

What each line of an architecture file builds.

An encoder made from the lines of an architecture file.

wav2letter's two encoders, each written as the architecture file that it would be.

A learned frontend made from the lines of an architecture file, which reads the samples.
"""

import re
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from pydantic import Field, ModelWrapValidatorHandler, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.compat.wav2letter import arch_layers, arch_sequence_layers
from sonant.compat.wav2letter.arch_layers import (
    ArchActivation,
    ArchConv,
    ArchLayer,
    ArchTensor,
    ArchWeightLayer,
    ConvWindow,
    stride_and_shrink,
)
from sonant.model.encoders.base import Encoder, EncoderSettings
from sonant.model.frontends.base import Frontend
from sonant.model.frontends.waveform import LearnedFrontend, LearnedFrontendSettings
from sonant.model.taps import Frames, Tap
from sonant.utils.errors import SonantError, suggest
from sonant.utils.text_files import UTF8_ONLY, read_text

_MAX_LAYERS = 5000
_MAX_INT = 1_000_000


class ArchLine(NamedTuple):
    where: str
    text: str
    words: list[str]


def _int_parser(low: int, high: int = _MAX_INT) -> Callable[[str], int]:
    def parse(word: str) -> int:
        if not word.removeprefix("-").isdecimal() or not low <= int(word[:9]) <= high:
            raise ValueError(f"'{word[:20]}' should be a whole number from {low} to {high:,}")
        return int(word)

    return parse


def _float_parser(low: float, high: float) -> Callable[[str], float]:
    def parse(word: str) -> float:
        try:
            if low <= float(word) <= high:
                return float(word)
        except ValueError:
            pass
        raise ValueError(f"'{word[:20]}' should be a number from {low:g} to {high:g}")

    return parse


_ARG_PARSERS: dict[str, Callable[[str], Any]] = {
    "n": _int_parser(1),
    "z": _int_parser(0),
    "s": _int_parser(-1),  # A size to infer, or the padding that keeps the length.
    "a": _int_parser(0, 3),  # An axis.
    "l": _int_parser(1, 100),
    "b": lambda word: bool(_int_parser(0, 1)(word)),
    "p": _float_parser(0, 1),
    "x": _float_parser(-1e9, 1e9),
    "w": str,
}


def _conv1d(
    inputs: int, outputs: int, kernel: int, stride: int, pad: int = 0, dilation: int = 1, *rest: Any
) -> ArchLayer:
    return ArchConv(
        inputs, outputs, ConvWindow((kernel, 1), (stride, 1), (pad, 0), (dilation, 1)), *rest
    )


def _asymmetric_conv(
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int,
    pad: int = 0,
    future: float = 1,
    gap: int = 1,
) -> ArchLayer:
    return ArchConv(
        inputs, outputs, ConvWindow((kernel, 1), (stride, 1), (pad, 0), (gap, 1), future)
    )


def _window(*numbers: int) -> ConvWindow:
    """Kernel, stride, padding and dilation, each in x and then in y."""
    full = [*numbers, *(0, 0, 0, 0, 0, 0, 1, 1)[len(numbers) :]]
    return ConvWindow(*zip(full[::2], full[1::2], strict=True))  # type: ignore[arg-type]


def _reorder(*order: int) -> ArchLayer:
    if len(set(order)) < 4:
        raise ValueError("it must name each of the four axes once")
    return arch_layers.ArchLambda(lambda flow: flow.permute(order))


def _view(*sizes: int) -> ArchLayer:
    if sizes.count(-1) > 1:
        raise ValueError("only one size can be -1")
    return arch_layers.ArchLambda(lambda flow: flow.view(sizes))


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return x.where(x >= 0, x * slope)


def _pair_norms(x: Tensor, dim: int) -> Tensor:
    return (x.square().unfold(dim, 2, 2).sum(dim=-1) + 1e-12).sqrt()


# By code: the kinds of its arguments, those after the space being optional, and its maker.
_LAYER_TYPES: dict[str, tuple[str, Callable[..., ArchLayer]]] = {
    "V": ("ssss", _view),
    "RO": ("aaaa", _reorder),
    "PD": ("xzz zzzzzz", arch_layers.ArchPad),
    "C": ("nnnn snbn", _conv1d),
    "C1": ("nnnn snbn", _conv1d),
    "C2": (
        "nnnnnn ssnn",
        lambda inputs, outputs, *rest: ArchConv(inputs, outputs, _window(*rest)),
    ),
    "AC": ("nnnn spn", _asymmetric_conv),
    "TDS": ("nnn pzsb", arch_layers.TdsBlock),
    "L": ("nn b", arch_layers.ArchLinear),
    "TR": ("nnnzp pbb", arch_sequence_layers.ArchTransformer),
    "CFR": ("nnnznp p", arch_sequence_layers.ArchConformer),
    "POSEMB": ("nn p", arch_sequence_layers.ArchPositionEmbedding),
    "SINPOSEMB": ("n x", arch_sequence_layers.ArchSinusoidalEmbedding),
    "RNN": ("nn lbp", partial(arch_sequence_layers.ArchRnn, partial(nn.RNN, nonlinearity="relu"))),
    "GRU": ("nn lbp", partial(arch_sequence_layers.ArchRnn, nn.GRU)),
    "LSTM": ("nn lbp", partial(arch_sequence_layers.ArchRnn, nn.LSTM)),
    "BN": ("na aa", arch_layers.ArchBatchNorm),
    "LN": ("a aa", arch_layers.ArchLayerNorm),
    "M": ("nnnn ss", lambda *numbers: arch_layers.ArchPool(True, _window(*numbers))),
    "A": ("nnnn ss", lambda *numbers: arch_layers.ArchPool(False, _window(*numbers))),
    "DO": ("p", lambda share: ArchActivation(nn.Dropout(share))),
    "GLU": ("a", partial(ArchActivation, F.glu)),
    "LSM": ("a", partial(ArchActivation, F.log_softmax)),
    "R": ("", partial(ArchActivation, F.relu)),
    "R6": ("", partial(ArchActivation, F.relu6)),
    "ELU": ("", partial(ArchActivation, F.elu)),
    "T": ("", partial(ArchActivation, torch.tanh)),
    "HT": ("", partial(ArchActivation, F.hardtanh)),
    "LG": ("", partial(ArchActivation, lambda x: x.clamp(min=1e-20).log())),
    "PR": (" nx", lambda size=1, slope=0.25: arch_layers.ArchParamActivation(_prelu, size, slope)),
    "SH": (" x", lambda beta=1.0: ArchActivation(lambda x: x * torch.sigmoid(beta * x))),
    "SAUG": (
        "zzzzpz",
        lambda _warp, *rest: arch_layers.ArchSpecAugment(*rest),
    ),  # There is no warping.
    "PC": ("w", lambda _precision: ArchActivation(nn.Identity())),
    "AD": ("z", lambda _size: arch_layers.ArchParamActivation(torch.add, 1, 0.0)),
    "FLP": ("", partial(ArchActivation, _pair_norms, 2)),
}
_UNSUPPORTED = dict.fromkeys(
    ("E", "ADAPTIVEE"), "it embeds token ids, for an LM, and this reads audio"
)
_UNSUPPORTED |= dict.fromkeys(
    ("SKIP", "SKIPL"), "it is outside a RES block. Check that block's counts"
)
_UNSUPPORTED["HL"] = "its definition was never published. Use H or HT"


def parse_arch(
    name: str, text: Sequence[str], features: int, labels: int, project: int | None = None
) -> list[ArchLine]:
    """In flashlight's dialect, with the sizes filled in. Lua's never changes a shape."""
    sizes = {"NFEAT": str(features), "NCHANNEL": str(features), "NLABEL": str(labels)}
    sizes = dict.fromkeys(sizes, str(project)) if project else sizes
    lines = [
        ArchLine(f"{name}:{number}", line.strip(), [sizes.get(word, word) for word in words])
        for number, line in enumerate(text, start=1)
        if (words := line.partition("#")[0].split())
    ]
    if not lines:
        raise SonantError(f"{name} has no layers. Write one on each line.")
    if project:
        first = ["RO", "1", "0", "3", "2"], ["L", str(features), str(project)]
        return [*(lines[0]._replace(text="", words=words) for words in first), *lines]
    if any(line.words[0] in ("V", "RO") for line in lines):
        return lines
    opening = lines[0]._replace(text="", words=["V", "-1", "1", str(features), "0"])
    return [opening, *(line._replace(words=_from_lua(line.words)) for line in lines)]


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
    try:
        yield
    except (ValueError, RuntimeError, IndexError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise SonantError(f"{line.where}: '{line.text[:60]}': {reason}.{detail}") from None


def _build_layers(lines: Sequence[ArchLine]) -> list[tuple[ArchLine, ArchLayer]]:
    rest = iter(lines)
    return [(line, _build_layer(line, rest, 0)) for line in rest]


def _build_layer(line: ArchLine, rest: Iterator[ArchLine], depth: int) -> ArchLayer:
    """A block takes its further lines from `rest`."""
    code, *words = line.words
    with _errors_at(line):
        if code == "RES":
            return _build_residual(line, rest, depth)
        if code == "WN":
            layer = _build_layer(line._replace(words=words[1:] or ["R"]), rest, depth)
            if not isinstance(layer, arch_layers.ArchWeightLayer):
                raise ValueError("write an axis, and then a convolution or a linear layer")
            layer.add_weight_norm(*_parse_args("a", words[:1]))
            return layer
        if code not in _LAYER_TYPES:
            raise ValueError(
                _UNSUPPORTED.get(code) or f"there is no such layer. {suggest(code, _LAYER_TYPES)}"
            )
        return _LAYER_TYPES[code][1](*_parse_args(_LAYER_TYPES[code][0], words))


def _build_residual(line: ArchLine, rest: Iterator[ArchLine], depth: int) -> ArchLayer:
    """Each repeat has weights of its own, and so reads the block's lines afresh."""
    count, skip_count, repeats = [*_parse_args("nz l", line.words[1:]), 1][:3]
    taken: list[ArchLine] = []

    def take() -> Iterator[ArchLine]:
        for one in rest:
            taken.append(one)
            yield one

    def build(own: Iterator[ArchLine]) -> ArchLayer:
        def following() -> ArchLine:
            if depth > 1 or not (one := next(own, None)):
                raise ValueError("the file ends inside this block, or blocks are nested too deep")
            return one

        inner, skips = [], []
        for one in (following() for _ in range(count + skip_count)):
            if one.words[0] not in ("SKIP", "SKIPL"):
                inner.append(_build_layer(one, own, depth + 1))
                continue
            with _errors_at(one):
                words = (
                    one.words[1:]
                    if one.words[0] == "SKIPL"
                    else [*one.words[1:3], "0", *one.words[3:]]
                )
                start, end, size, scale = (_parse_args("znz x", words) + [1.0])[:4]  # noqa: RUF005
                projection = arch_layers.ArchSequential(
                    [_build_layer(following(), own, depth + 1) for _ in range(size)]
                )
            skips.append((start, end, scale, projection))
        return arch_layers.ArchResidual(inner, skips)

    return arch_layers.ArchSequential(
        [build(take()), *(build(iter(taken)) for _ in range(repeats - 1))]
    )


def _parse_args(kinds: str, words: Sequence[str]) -> list[Any]:
    needed, _, optional = kinds.partition(" ")
    if not len(needed) <= len(words) <= len(needed + optional):
        more = f" to {len(needed + optional)}" * bool(optional)
        raise ValueError(f"it takes {len(needed)}{more} arguments, and has {len(words)}")
    return [_ARG_PARSERS[kind](word) for kind, word in zip(needed + optional, words, strict=False)]


_MAX_PARAMETERS = 2_000_000_000
_MAX_PADDING = 1_000_000
_ANY_SIZE = 720_720  # Stands in for NFEAT and NLABEL, since many numbers divide it.


class ArchEncoderSettings(EncoderSettings):
    """The layers of a wav2letter file. The width, layers and stride only describe its lines."""

    kind: str = "arch"
    accepts_waveform: ClassVar[bool] = True
    file: str | None = None
    """It is read into `lines`, so that a model never needs it again."""
    name: str = "model.encoder.lines"
    """What messages call the lines."""
    lines: tuple[str, ...] = ()
    project: PositiveInt | None = None
    """The lines then read a linear map of the input to this width, as (features, time, batch)."""

    @classmethod
    def _read(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(value, cls):
            return value
        own = super()._read(value, handler)
        name, lines = own.name, own.lines
        if own.file:
            name, lines = (
                own.file,
                tuple(read_text(Path(own.file).expanduser(), UTF8_ONLY).splitlines()),
            )
        sizes = _infer_sizes(parse_arch(name, lines, _ANY_SIZE, _ANY_SIZE, own.project))
        for key in sizes.keys() & own.model_fields_set if not (own.file and own.lines) else ():
            if getattr(own, key) != sizes[key]:
                raise ValueError(f"its {key} follows from its lines. Change those instead.")
        return handler(
            {"kind": own.kind, "name": name, "lines": lines, "project": own.project, **sizes}
        )

    def build_with_outputs(self, input_width: int, outputs: int) -> Encoder:
        return ArchEncoder(
            parse_arch(self.name, self.lines, input_width, outputs, self.project), input_width
        )


def _infer_sizes(lines: Sequence[ArchLine]) -> dict[str, int]:
    layers = [layer for _, layer in _build_on_meta(lines)]
    weights = [one for layer in layers for one in layer.parameters() if one.ndim == 2]
    widths = [len(one) for one in weights if len(one) != _ANY_SIZE] or [1]
    width = statistics.median_low(widths)
    return {"width": width, "layers": len(widths), "stride": stride_and_shrink(layers)[0]}


def _build_on_meta(lines: Sequence[ArchLine]) -> list[tuple[ArchLine, ArchLayer]]:
    """The layers without their memory."""
    if len(lines) > _MAX_LAYERS:
        raise SonantError(f"{lines[_MAX_LAYERS].where}: the limit is {_MAX_LAYERS:,} layers.")
    with torch.device("meta"):
        return _build_layers(lines)


class ArchEncoder(Encoder):
    """What the layers would lose at the ends of an input is added to it first, as zeros."""

    def __init__(self, lines: Sequence[ArchLine], input_width: int, tapped: Collection[int] = ()):
        """The last layer gives a tap, as do those at the places in `tapped`."""
        super().__init__()
        sketch = [layer for _, layer in _build_on_meta(lines)]
        self._shrink = stride_and_shrink(sketch)[1]
        size = sum(one.numel() for layer in sketch for one in layer.parameters())
        if size > _MAX_PARAMETERS or abs(self._shrink) > _MAX_PADDING:
            limit = f"{_MAX_PARAMETERS:,} parameters and {_MAX_PADDING:,} frames of context"
            raise SonantError(f"{lines[0].where}: the network is over the limit of {limit}.")
        self._layers, self._tap_indices = _build_layers(lines), {*tapped, len(sketch) - 1}
        scoring = [
            at for at, (line, _) in enumerate(self._layers) if re.search(r"\bNLABEL\b", line.text)
        ]
        for at, (_, layer) in enumerate(self._layers):
            is_output = (
                at in scoring and isinstance(layer, ArchWeightLayer) and not hasattr(self, "output")
            )
            self.add_module("output" if is_output else f"line{at + 1}", layer)
        strides = [stride_and_shrink(sketch[: at + 1])[0] for at in sorted(self._tap_indices)]
        self.layer_taps = [Tap(0, stride) for stride in strides]
        with torch.no_grad():  # Any mistake in the sizes shows now.
            outputs = self.eval()(Frames(torch.ones(1, 1, input_width), torch.ones(1).long()))
        widths = [frames.values.size(2) for frames in outputs]
        self.layer_taps = [
            Tap(*pair, is_scores=bool(scoring)) for pair in zip(widths, strides, strict=True)
        ]
        self.train()

    def forward(self, inputs: Frames) -> list[Frames]:
        values, lost = inputs.masked_values(), max(self._shrink, 0)
        values = F.pad(values.mT[:, None], (lost // 2, lost - lost // 2))  # (B, 1, F, T)
        flow, outputs = ArchTensor(values, inputs.lengths + lost), list[Frames]()
        for at, (line, layer) in enumerate(self._layers):
            if self.training:
                flow = layer(flow)
            else:
                with _errors_at(line, f" Its input is {_format_shape(flow)}."):
                    flow = layer(flow)
            if at in self._tap_indices:
                stride = self.layer_taps[len(outputs)].stride
                first, count = (
                    (lost - self._shrink) // 2 // stride,
                    -(-inputs.values.size(1) // stride),
                )
                outputs.append(
                    Frames(
                        flow.to_frames().values[:, first : first + count],
                        -(-inputs.lengths // stride),
                    )
                )
        return outputs


def _format_shape(flow: ArchTensor) -> str:
    names = {flow.time_axis: "time", flow.batch_axis: "batch"}
    return f"({', '.join(names.get(axis, str(size)) for axis, size in enumerate(flow.sizes))})"


class GatedConvSettings(EncoderSettings):
    """Convolutions with gated linear units (Liptchinsky et al., 2017), the last of one frame."""

    kind: str = "gated"
    kernel: PositiveInt = 5
    dropout: float = Field(default=0.1, ge=0, lt=1)
    weight_norm: bool = True
    kernel_growth: NonNegativeInt = 0
    """What each layer adds to the kernel of the one before."""
    width_growth: float = Field(default=1.0, ge=0.5, le=2)
    """A factor from each layer to the next."""
    dropout_growth: float = Field(default=1.0, ge=0.5, le=2)
    """A factor from each layer to the next."""

    def build(self, input_width: int) -> Encoder:
        blocks, inputs, width = [], input_width, self.width
        for at in range(self.layers):
            depth, stride = min(at, self.layers - 2) if at else 0, 1 if at else self.stride
            width = max(int(width * self.width_growth + 1e-6), 1) if 0 < at == depth else width
            kernel = max(self.kernel + at * self.kernel_growth, 2 * stride) if at == depth else 1
            dropout = min(self.dropout * self.dropout_growth**depth, 0.9)
            line = f"{'WN 3 ' * self.weight_norm}C {inputs} {2 * width} {kernel} {stride} -1"
            blocks.append([line, "GLU 2", f"DO {dropout:f}"])
            inputs = width
        return _encoder_from_blocks("V -1 1 NFEAT 0", blocks, input_width)


class TdsSettings(EncoderSettings):
    """Time-depth separable blocks. The width is rounded up to whole channels of the input's."""

    kind: str = "tds"
    kernel: PositiveInt = 9
    expansion: PositiveInt = 2
    dropout: float = Field(default=0.1, ge=0, lt=1)

    def build(self, input_width: int) -> Encoder:
        channels = -(-self.width // input_width)
        inner, kernel = self.expansion * channels * input_width, max(self.kernel, 2 * self.stride)
        block = f"TDS {channels} {self.kernel} {input_width} {self.dropout:f} {inner} -1 0"
        first = [f"C2 1 {channels} {kernel} 1 {self.stride} 1 -1 0", "R", "LN 1 2", block]
        return _encoder_from_blocks(
            "V -1 NFEAT 1 0", [first, *[[block]] * (self.layers - 1)], input_width
        )


def _encoder_from_blocks(
    opening: str, blocks: Sequence[Sequence[str]], input_width: int
) -> ArchEncoder:
    text, ends = [opening], []
    for block in blocks:
        text += block
        ends.append(len(text) - 1)
    return ArchEncoder(parse_arch("model.encoder", text, input_width, 0), input_width, ends)


class ArchFrontendSettings(LearnedFrontendSettings):
    """The layers of a wav2letter file. The width is what `NLABEL` stands for."""

    kind: str = "arch"
    file: str | None = None
    """It is read into `lines`, so that a model never needs it again."""
    name: str = "model.frontend.lines"
    """What messages call the lines."""
    lines: tuple[str, ...] = ()

    @classmethod
    def _read(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not (own := super()._read(value, handler)).file:
            return own
        read = ArchEncoderSettings.parse({"file": own.file})
        return handler({**value, "file": None, "name": read.name, "lines": read.lines})

    def build(self) -> Frontend:
        return ArchFrontend(self)


class ArchFrontend(LearnedFrontend):
    def __init__(self, settings: ArchFrontendSettings) -> None:
        network = ArchEncoder(parse_arch(settings.name, settings.lines, 1, settings.width), 1)
        super().__init__(settings, network.layer_taps[-1].width)
        self.network, self.stride = network, network.layer_taps[-1].stride

    def encode(self, inputs: Frames) -> Frames:
        return self.network(inputs)[-1]
