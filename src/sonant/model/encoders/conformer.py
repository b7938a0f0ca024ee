"""A subsampling front under a stack of layers: the frame of the encoders made of branches.

The Conformer (Gulati et al., 2020), with rotary positions.

The default encoder: a Conformer cut down to what pays its way on a CPU.

The pre-norm Transformer, with rotary positions.
"""

from typing import Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from sonant.model.encoders.base import (
    Encoder,
    EncoderCache,
    PackedFrames,
    Packing,
    StreamingEncoder,
)
from sonant.model.encoders.blocks import (
    ConvModule,
    EncoderBlock,
    FeedForward,
    ResidualBranch,
    SelfAttention,
    validate_heads,
)
from sonant.model.encoders.subsampling import SubsampledEncoderSettings
from sonant.model.taps import Frames, Tap
from sonant.utils.settings import RawConfig

_MAX_THREADS = 8  # More would get too few of a batch's frames to pay for summing their gradients.
_FUSED_UTILIZATION = 0.55


class BlockEncoderSettings(SubsampledEncoderSettings):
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
            validate_heads(self.width, self.heads)
        return self

    def build_attention(self, rotary: bool) -> ResidualBranch:
        return SelfAttention(self.width, self.heads, self.history, self.dropout, rotary)

    def build_block(self, number: int) -> "EncoderBlock":
        """The layer with this number, counted from 1."""
        raise NotImplementedError

    def build(self, input_width: int) -> Encoder:
        return BlockEncoder(self, input_width)

    def hardware_defaults(self, device: torch.device) -> RawConfig:
        threads = min(torch.get_num_threads(), _MAX_THREADS)
        return {"threads": threads} if device.type == "cpu" else {}

    def flops_utilization(self, device: torch.device) -> float:
        return _FUSED_UTILIZATION if device.type == "cpu" else super().flops_utilization(device)

    def estimate_parameters(self, width: int, layers: int) -> float:
        with torch.device("meta"):
            block = self.model_copy(update={"width": width}).build_block(1)
        return layers * sum(param.numel() for param in block.parameters())


class ConvBlockSettings(BlockEncoderSettings):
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

    def build_conv(self, inner_norm: bool) -> ResidualBranch:
        ahead = self.kernel // 2 if self.ahead is None else self.ahead
        return ConvModule(self.width, self.kernel, ahead, self.dropout, inner_norm)


class BlockEncoder(StreamingEncoder):
    def __init__(self, settings: BlockEncoderSettings, input_width: int) -> None:
        super().__init__()
        width, stride = settings.width, settings.stride
        self.front = settings.build_subsampling(input_width, width, stride)
        numbers = range(1, settings.layers + 1)
        self._blocks = [settings.build_block(number) for number in numbers]
        for number, layer in zip(numbers, self._blocks, strict=True):
            self.add_module(f"layer{number}", layer)  # Named as its tap is.
        self.norm = nn.LayerNorm(width)
        self.layer_taps = [Tap(width, stride)] * settings.layers

    def forward(self, inputs: Frames, chunk: int = 0) -> list[Frames]:
        x, packing = self.front(inputs)
        packing.chunk = chunk
        return [PackedFrames(one, packing) for one in self._run_blocks(x, packing)]

    def forward_chunk(self, fronted: Tensor, chunk: int, past: EncoderCache) -> list[Tensor]:
        return self._run_blocks(fronted, past)

    def _run_blocks(self, x: Tensor, place: Packing | EncoderCache) -> list[Tensor]:
        outputs = [x := layer(x, place) for layer in self._blocks]
        return [*outputs[:-1], self.norm(x)]


class ConformerSettings(ConvBlockSettings):
    """Conformer blocks, with rotary positions and layer norm."""

    kind: str = "conformer"

    def build_block(self, number: int) -> EncoderBlock:
        return EncoderBlock(
            feed_forward_in=FeedForward(self.width, self.expansion, self.dropout, scale=0.5),
            attention=self.build_attention(rotary=True),
            convolution=self.build_conv(inner_norm=True),
            feed_forward_out=FeedForward(self.width, self.expansion, self.dropout, scale=0.5),
            norm=nn.LayerNorm(self.width) if number < self.layers else None,  # The stack has one.
        )


class LeanSettings(ConvBlockSettings):
    """Each layer is a gated convolution and one narrow feed-forward branch. Only some layers
    attend, and they need no positions, because the convolutions have supplied them."""

    kind: str = "lean"
    expansion: PositiveInt = 2
    attention_every: NonNegativeInt = 2
    """Every this many layers has attention; 0 for none."""

    @property
    def is_causal(self) -> bool:
        return self.ahead == 0 and not self.attention_every

    def build_block(self, number: int) -> EncoderBlock:
        branches = {"convolution": self.build_conv(inner_norm=False)}
        if self.attention_every and number % self.attention_every == 0:
            branches["attention"] = self.build_attention(rotary=False)
        branches["feed_forward"] = FeedForward(self.width, self.expansion, self.dropout)
        return EncoderBlock(**branches)


class TransformerSettings(BlockEncoderSettings):
    """Pre-norm attention with rotary positions, and a feed-forward branch."""

    kind: str = "transformer"

    def build_block(self, number: int) -> EncoderBlock:
        return EncoderBlock(
            attention=self.build_attention(rotary=True),
            feed_forward=FeedForward(self.width, self.expansion, self.dropout),
        )
