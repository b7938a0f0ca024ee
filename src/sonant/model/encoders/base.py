"""What an encoder provides."""

from typing import ClassVar

from pydantic import PositiveInt
from torch import nn

from sonant.model.taps import Frames, Tap
from sonant.settings import Component


class Encoder(nn.Module):
    layer_taps: list[Tap]
    """The width and stride of each layer's output."""

    @property
    def middle(self) -> int:
        """The number of the layer that the tap of this name reads."""
        return max(len(self.layer_taps) // 2, 1)

    def forward(self, inputs: Frames) -> list[Frames]:
        """Every layer's output, the last being the encoder's. Padding must not affect them."""
        raise NotImplementedError


class EncoderSettings(Component):
    """The layers between the frontend and the heads. Their sizes and dropout are planned."""

    reads_samples: ClassVar[bool] = False
    """Whether it can take a waveform as it is."""

    width: PositiveInt = 96
    layers: PositiveInt = 4
    stride: PositiveInt = 4
    """Frontend frames to each output frame."""

    def stream_objection(self) -> str | None:
        """Why it cannot run a chunk at a time, if it cannot."""
        return f"the {self.kind} encoder cannot stream. Use lean, conformer, transformer or lstm."

    @property
    def is_causal(self) -> bool:
        """Whether its layers never read ahead, so that every size of chunk gives the same."""
        return False

    def build(self, input_width: int) -> Encoder:
        raise NotImplementedError

    def build_for(self, input_width: int, outputs: int) -> Encoder:
        """For an encoder that needs to know how many scores the main head gives for a frame."""
        return self.build(input_width)
