"""A subsampling front under a stack of layers: the frame of the encoders made of branches."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from sonant.kernels.fusing import can_fuse
from sonant.model.encoders.base import Encoder
from sonant.model.encoders.branches import (
    Branch,
    GatedConvolution,
    SelfAttention,
    check_heads,
    norm_steps,
)
from sonant.model.encoders.chunked import ChunkedEncoder, Past
from sonant.model.encoders.fronts import FrontedSettings
from sonant.model.encoders.packing import PackedFrames, Packing
from sonant.model.taps import Frames, Tap


class StackSettings(FrontedSettings):
    heads: PositiveInt = 2
    """Attention heads."""
    expansion: PositiveInt = 4
    """The feed-forward layers' inner width, as a multiple of `width`."""
    dropout: float = Field(0.1, ge=0, lt=1)
    history: NonNegativeInt = 64
    """In chunks, the frames before its own chunk that a frame attends to."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if "width" in self.model_fields_set:
            check_heads(self.width, self.heads)
        return self

    def attention(self, rotary: bool) -> Branch:
        return SelfAttention(self.width, self.heads, self.history, self.dropout, rotary)

    def layer(self, number: int) -> "Layer":
        """The layer with this number, counted from 1."""
        raise NotImplementedError

    def build(self, input_width: int) -> Encoder:
        return Stack(self, input_width)


class ConvolutionalSettings(StackSettings):
    kernel: PositiveInt = 15
    """Frames that each depthwise convolution covers,"""
    ahead: NonNegativeInt | None = None
    """and how many of those come after its own, if they are in its chunk. By default, half."""

    @model_validator(mode="after")
    def _check_kernel(self) -> Self:
        if self.ahead is None and self.kernel % 2 == 0:
            raise ValueError(f"a kernel of {self.kernel} has no centre. Make it odd.")
        if (self.ahead or 0) >= self.kernel:
            raise ValueError(f"ahead must be less than the kernel, {self.kernel}. Lower it.")
        return self

    def convolution(self, inner_norm: bool) -> Branch:
        ahead = self.kernel // 2 if self.ahead is None else self.ahead
        return GatedConvolution(self.width, self.kernel, ahead, self.dropout, inner_norm)


class Layer(nn.Module):
    def __init__(self, norm: nn.Module | None = None, **branches: Branch) -> None:
        super().__init__()
        for name, branch in branches.items():
            self.add_module(name, branch)
        self._branches = list(branches.values())
        self.norm = norm or nn.Identity()

    def forward(self, x: Tensor, place: Packing | Past) -> Tensor:
        if isinstance(place, Packing) and can_fuse(x, self._branches[0].expand, x.size(1)):
            from sonant.kernels.fused import through

            steps = [step for branch in self._branches for step in branch.steps(x, place)]
            return through([*steps, *norm_steps(self.norm)], x)
        for branch in self._branches:
            x = branch(x, place)
        return self.norm(x)


class Stack(ChunkedEncoder):
    def __init__(self, settings: StackSettings, input_width: int) -> None:
        super().__init__()
        width, stride = settings.width, settings.stride
        self.front = settings.build_front(input_width, width, stride)
        numbers = range(1, settings.layers + 1)
        self._layers = [settings.layer(number) for number in numbers]
        for number, layer in zip(numbers, self._layers, strict=True):
            self.add_module(f"layer{number}", layer)  # Named as its tap is.
        self.norm = nn.LayerNorm(width)
        self.layer_taps = [Tap(width, stride)] * settings.layers

    def forward(self, inputs: Frames, chunk: int = 0) -> list[Frames]:
        x, packing = self.front(inputs)
        packing.chunk = chunk
        return [PackedFrames(one, packing) for one in self._through(x, packing)]

    def step(self, fronted: Tensor, chunk: int, past: Past) -> list[Tensor]:
        return self._through(fronted, past)

    def _through(self, x: Tensor, place: Packing | Past) -> list[Tensor]:
        outputs = [x := layer(x, place) for layer in self._layers]
        return [*outputs[:-1], self.norm(x)]
