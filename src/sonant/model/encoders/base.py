"""What an encoder provides."""

from pydantic import PositiveInt
from torch import nn

from sonant.model.taps import Frames, Tap
from sonant.settings import Component


class Encoder(nn.Module):
    layer_taps: list[Tap]
    """The width and stride of each layer's output."""

    def forward(self, inputs: Frames) -> list[Frames]:
        """Every layer's output, the last being the encoder's. Padding must not affect them."""
        raise NotImplementedError


class EncoderSettings(Component):
    """Where a recipe leaves these three out, they are planned from the data and the budget."""

    width: PositiveInt = 96
    layers: PositiveInt = 4
    stride: PositiveInt = 4
    """Frontend frames to each output frame."""

    def build(self, input_width: int) -> Encoder:
        raise NotImplementedError
