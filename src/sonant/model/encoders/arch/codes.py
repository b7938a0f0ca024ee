"""What each line of an architecture file builds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.errors import SonantError, suggest
from sonant.model.encoders.arch import layers, sequences
from sonant.model.encoders.arch.layers import Convolution, Each, Layer, Window

MAX_LAYERS = 5000
_LARGEST = 1_000_000


class Line(NamedTuple):
    where: str
    written: str
    words: list[str]


def _whole(low: int, high: int = _LARGEST) -> Callable[[str], int]:
    def parse(word: str) -> int:
        if not word.removeprefix("-").isdecimal() or not low <= int(word[:9]) <= high:
            raise ValueError(f"'{word[:20]}' should be a whole number from {low} to {high:,}")
        return int(word)

    return parse


def _real(low: float, high: float) -> Callable[[str], float]:
    def parse(word: str) -> float:
        try:
            if low <= float(word) <= high:
                return float(word)
        except ValueError:
            pass
        raise ValueError(f"'{word[:20]}' should be a number from {low:g} to {high:g}")

    return parse


_KINDS: dict[str, Callable[[str], Any]] = {
    "n": _whole(1),
    "z": _whole(0),
    "s": _whole(-1),  # A size to infer, or the padding that keeps the length.
    "a": _whole(0, 3),  # An axis.
    "l": _whole(1, 100),
    "b": lambda word: bool(_whole(0, 1)(word)),
    "p": _real(0, 1),
    "x": _real(-1e9, 1e9),
    "w": str,
}


def _convolution(
    inputs: int, outputs: int, kernel: int, stride: int, pad: int = 0, dilation: int = 1, *rest: Any
) -> Layer:
    return Convolution(
        inputs, outputs, Window((kernel, 1), (stride, 1), (pad, 0), (dilation, 1)), *rest
    )


def _asymmetric(
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int,
    pad: int = 0,
    future: float = 1,
    gap: int = 1,
) -> Layer:
    return Convolution(
        inputs, outputs, Window((kernel, 1), (stride, 1), (pad, 0), (gap, 1), future)
    )


def _window(*numbers: int) -> Window:
    """Kernel, stride, padding and dilation, each in x and then in y."""
    full = [*numbers, *(0, 0, 0, 0, 0, 0, 1, 1)[len(numbers) :]]
    return Window(*zip(full[::2], full[1::2], strict=True))  # type: ignore[arg-type]


def _reorder(*order: int) -> Layer:
    if len(set(order)) < 4:
        raise ValueError("it must name each of the four axes once")
    return layers.Apply(lambda flow: flow.reordered(order))


def _view(*sizes: int) -> Layer:
    if sizes.count(-1) > 1:
        raise ValueError("only one size can be -1")
    return layers.Apply(lambda flow: flow.viewed(sizes))


def _leaky(x: Tensor, slope: Tensor) -> Tensor:
    return x.where(x >= 0, x * slope)


def _pair_norms(x: Tensor, dim: int) -> Tensor:
    return (x.square().unfold(dim, 2, 2).sum(dim=-1) + 1e-12).sqrt()


# By code: the kinds of its arguments, those after the space being optional, and its maker.
_CODES: dict[str, tuple[str, Callable[..., Layer]]] = {
    "V": ("ssss", _view),
    "RO": ("aaaa", _reorder),
    "PD": ("xzz zzzzzz", layers.Pad),
    "C": ("nnnn snbn", _convolution),
    "C1": ("nnnn snbn", _convolution),
    "C2": (
        "nnnnnn ssnn",
        lambda inputs, outputs, *rest: Convolution(inputs, outputs, _window(*rest)),
    ),
    "AC": ("nnnn spn", _asymmetric),
    "TDS": ("nnn pzsb", layers.TimeDepthSeparable),
    "L": ("nn b", layers.Linear),
    "TR": ("nnnzp pbb", sequences.Transformer),
    "CFR": ("nnnznp p", sequences.Conformer),
    "POSEMB": ("nn p", sequences.Positions),
    "SINPOSEMB": ("n x", sequences.Sinusoids),
    "RNN": ("nn lbp", partial(sequences.Recurrent, partial(nn.RNN, nonlinearity="relu"))),
    "GRU": ("nn lbp", partial(sequences.Recurrent, nn.GRU)),
    "LSTM": ("nn lbp", partial(sequences.Recurrent, nn.LSTM)),
    "BN": ("na aa", layers.BatchNorm),
    "LN": ("a aa", layers.LayerNorm),
    "M": ("nnnn ss", lambda *numbers: layers.Pool(True, _window(*numbers))),
    "A": ("nnnn ss", lambda *numbers: layers.Pool(False, _window(*numbers))),
    "DO": ("p", lambda share: Each(nn.Dropout(share))),
    "GLU": ("a", partial(Each, F.glu)),
    "LSM": ("a", partial(Each, F.log_softmax)),
    "R": ("", partial(Each, F.relu)),
    "R6": ("", partial(Each, F.relu6)),
    "ELU": ("", partial(Each, F.elu)),
    "T": ("", partial(Each, torch.tanh)),
    "HT": ("", partial(Each, F.hardtanh)),
    "LG": ("", partial(Each, lambda x: x.clamp(min=1e-20).log())),
    "PR": (" nx", lambda size=1, slope=0.25: layers.Learned(_leaky, size, slope)),
    "SH": (" x", lambda beta=1.0: Each(lambda x: x * torch.sigmoid(beta * x))),
    "SAUG": ("zzzzpz", lambda _warp, *rest: layers.Masks(*rest)),  # There is no warping.
    "PC": ("w", lambda _precision: Each(nn.Identity())),
    "AD": ("z", lambda _size: layers.Learned(torch.add, 1, 0.0)),
    "FLP": ("", partial(Each, _pair_norms, 2)),
}
_REFUSED = dict.fromkeys(("E", "ADAPTIVEE"), "it embeds token ids, for an LM, and this reads audio")
_REFUSED |= dict.fromkeys(("SKIP", "SKIPL"), "it is outside a RES block. Check that block's counts")
_REFUSED["HL"] = "its definition was never published. Use H or HT"


def read_lines(
    name: str, text: Sequence[str], features: int, labels: int, project: int | None = None
) -> list[Line]:
    """In flashlight's dialect, with the sizes filled in. Lua's never changes a shape."""
    sizes = {"NFEAT": str(features), "NCHANNEL": str(features), "NLABEL": str(labels)}
    sizes = dict.fromkeys(sizes, str(project)) if project else sizes
    lines = [
        Line(f"{name}:{number}", line.strip(), [sizes.get(word, word) for word in words])
        for number, line in enumerate(text, start=1)
        if (words := line.partition("#")[0].split())
    ]
    if not lines:
        raise SonantError(f"{name} has no layers. Write one on each line.")
    if project:
        first = ["RO", "1", "0", "3", "2"], ["L", str(features), str(project)]
        return [*(lines[0]._replace(written="", words=words) for words in first), *lines]
    if any(line.words[0] in ("V", "RO") for line in lines):
        return lines
    opening = lines[0]._replace(written="", words=["V", "-1", "1", str(features), "0"])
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
def blaming(line: Line, detail: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, IndexError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise SonantError(f"{line.where}: '{line.written[:60]}': {reason}.{detail}") from None


def build_layers(lines: Sequence[Line]) -> list[tuple[Line, Layer]]:
    rest = iter(lines)
    return [(line, _build(line, rest, 0)) for line in rest]


def _build(line: Line, rest: Iterator[Line], depth: int) -> Layer:
    """A block takes its further lines from `rest`."""
    code, *words = line.words
    with blaming(line):
        if code == "RES":
            return _block(line, rest, depth)
        if code == "WN":
            layer = _build(line._replace(words=words[1:] or ["R"]), rest, depth)
            if not isinstance(layer, layers.Weighted):
                raise ValueError("write an axis, and then a convolution or a linear layer")
            layer.normalise(*_arguments("a", words[:1]))
            return layer
        if code not in _CODES:
            raise ValueError(
                _REFUSED.get(code) or f"there is no such layer. {suggest(code, _CODES)}"
            )
        return _CODES[code][1](*_arguments(_CODES[code][0], words))


def _block(line: Line, rest: Iterator[Line], depth: int) -> Layer:
    """Each repeat has weights of its own, and so reads the block's lines afresh."""
    count, skip_count, repeats = [*_arguments("nz l", line.words[1:]), 1][:3]
    taken: list[Line] = []

    def take() -> Iterator[Line]:
        for one in rest:
            taken.append(one)
            yield one

    def build(own: Iterator[Line]) -> Layer:
        def following() -> Line:
            if depth > 1 or not (one := next(own, None)):
                raise ValueError("the file ends inside this block, or blocks are nested too deep")
            return one

        inner, skips = [], []
        for one in (following() for _ in range(count + skip_count)):
            if one.words[0] not in ("SKIP", "SKIPL"):
                inner.append(_build(one, own, depth + 1))
                continue
            with blaming(one):
                words = (
                    one.words[1:]
                    if one.words[0] == "SKIPL"
                    else [*one.words[1:3], "0", *one.words[3:]]
                )
                start, end, size, scale = (_arguments("znz x", words) + [1.0])[:4]  # noqa: RUF005
                projection = layers.Chain(
                    [_build(following(), own, depth + 1) for _ in range(size)]
                )
            skips.append((start, end, scale, projection))
        return layers.Residual(inner, skips)

    return layers.Chain([build(take()), *(build(iter(taken)) for _ in range(repeats - 1))])


def _arguments(kinds: str, words: Sequence[str]) -> list[Any]:
    needed, _, optional = kinds.partition(" ")
    if not len(needed) <= len(words) <= len(needed + optional):
        more = f" to {len(needed + optional)}" * bool(optional)
        raise ValueError(f"it takes {len(needed)}{more} arguments, and has {len(words)}")
    return [_KINDS[kind](word) for kind, word in zip(needed + optional, words, strict=False)]
