"""A subsampling front under a stack of layers: the frame of all the built-in encoders."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.encoders.base import Encoder, EncoderSettings
from sonant.model.encoders.branches import Branch
from sonant.model.encoders.packing import Packing
from sonant.model.taps import Frames, Tap

_PATCH_BINS = 8


class StackSettings(EncoderSettings):
    front_channels: PositiveInt = 16
    heads: PositiveInt = 2
    """Attention heads."""
    expansion: PositiveInt = 4
    """The feed-forward layers' inner width, as a multiple of `width`."""
    dropout: float = Field(0.1, ge=0, lt=1)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if "width" in self.model_fields_set and self.width % (2 * self.heads):
            raise ValueError(
                f"a width of {self.width} cannot be shared by {self.heads} attention heads. "
                f"Make it a multiple of {2 * self.heads}."
            )
        return self

    def layer(self, number: int) -> "Layer":
        """The layer with this number, counted from 1."""
        raise NotImplementedError

    def build(self, input_width: int) -> Encoder:
        return Stack(self, input_width)


class ConvolutionalSettings(StackSettings):
    kernel: PositiveInt = 15
    """Frames that each depthwise convolution covers."""

    @model_validator(mode="after")
    def _check_kernel(self) -> Self:
        if self.kernel % 2 == 0:
            raise ValueError(f"a kernel of {self.kernel} has no centre. Make it odd.")
        return self


class Layer(nn.Module):
    def __init__(self, norm: nn.Module | None = None, **branches: Branch) -> None:
        super().__init__()
        for name, branch in branches.items():
            self.add_module(name, branch)
        self._branches = list(branches.values())
        self.norm = norm or nn.Identity()

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        for branch in self._branches:
            x = branch(x, packing)
        return self.norm(x)


class PatchFront(nn.Module):
    """One strided convolution over time and frequency, done as a matrix product.

    The usual pair of 3×3 convolutions is no more accurate on little data, and its backward
    pass can cost as much as the rest of a small encoder.
    """

    def __init__(self, bins: int, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self._stride, self._bins = stride, min(_PATCH_BINS, bins)
        self.patch = nn.Linear(2 * stride * self._bins, channels)
        self.project = nn.Linear(channels * ((bins - self._bins) // 2 + 1), width)

    def forward(self, inputs: Frames) -> tuple[Tensor, Packing]:
        stride = self._stride
        x = inputs.zeroed()  # (B, T, F)
        x = F.pad(x, (0, 0, stride // 2, stride - stride // 2 + -x.size(1) % stride))
        windows = x.unfold(1, 2 * stride, stride).transpose(2, 3)  # (B, T / s, 2s, F)
        packing = Packing((inputs.lengths + stride - 1) // stride, windows.size(1))
        patches = (
            packing.pack(windows).unfold(2, self._bins, 2).transpose(1, 2)
        )  # (N, F', 2s, bins)
        return self.project(self.patch(patches.flatten(2)).relu().flatten(1)), packing


class Stack(Encoder):
    def __init__(self, settings: StackSettings, input_width: int) -> None:
        super().__init__()
        width, stride = settings.width, settings.stride
        self.front = PatchFront(input_width, settings.front_channels, width, stride)
        numbers = range(1, settings.layers + 1)
        self._layers = [settings.layer(number) for number in numbers]
        for number, layer in zip(numbers, self._layers, strict=True):
            self.add_module(f"layer{number}", layer)  # Named as its tap is.
        self.norm = nn.LayerNorm(width)
        self.layer_taps = [Tap(width, stride)] * settings.layers

    def forward(self, inputs: Frames) -> list[Frames]:
        x, packing = self.front(inputs)
        outputs = []
        for layer in self._layers:
            x = layer(x, packing)
            outputs.append(x)
        outputs[-1] = self.norm(x)
        return [Frames(packing.unpack(output), packing.lengths) for output in outputs]
