"""wav2letter's two encoders, each written as the architecture file that it would be."""

from collections.abc import Sequence

from pydantic import Field, NonNegativeInt, PositiveInt

from sonant.model.encoders.arch.codes import read_lines
from sonant.model.encoders.arch.network import Network
from sonant.model.encoders.base import Encoder, EncoderSettings


class GatedSettings(EncoderSettings):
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
        return _network("V -1 1 NFEAT 0", blocks, input_width)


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
        return _network("V -1 NFEAT 1 0", [first, *[[block]] * (self.layers - 1)], input_width)


def _network(opening: str, blocks: Sequence[Sequence[str]], input_width: int) -> Network:
    text, ends = [opening], []
    for block in blocks:
        text += block
        ends.append(len(text) - 1)
    return Network(read_lines("model.encoder", text, input_width, 0), input_width, ends)
