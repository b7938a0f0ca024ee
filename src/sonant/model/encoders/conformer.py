"""This module has the Conformer, the Transformer, and the default `lean` encoder.

`lean` is a Conformer cut down for a CPU. Each is a subsampling module under a stack of layers made
from `blocks`.
"""

from typing import Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from sonant.kernels import LANES
from sonant.model.encoders import blocks
from sonant.model.encoders.base import Encoder, EncoderCache, PackedFrames, StreamingEncoder
from sonant.model.encoders.blocks import EncoderBlock, FeedForward, ResidualBranch
from sonant.model.encoders.fused import gains_from_bfloat16
from sonant.model.encoders.subsampling import SubsampledEncoderSettings
from sonant.model.taps import Frames, Tap
from sonant.utils.settings import RawConfig

_MAX_THREADS = 8  # More would get too few of a batch's frames to pay for summing their gradients.
_FUSED_UTILIZATION = 0.6  # The share of the peak matrix-multiply speed that fused kernels reach.
_BFLOAT16_SPEEDUP = 1.8
_MIN_ATTENTION_WIDTH = 192  # In equal time, self-attention did not lower a smaller model's error.
_DEEPER_SIZES: dict[int, RawConfig] = {
    80: {"width": 64, "layers": 12, "expansion": 1},
    128: {"width": 96, "layers": 12, "expansion": 1},
    160: {"width": 128, "layers": 16, "expansion": 1},
}
"""For the width of each of the plan's smaller sizes: a lean encoder that has about as many
parameters, and makes fewer errors."""


class BlockEncoderSettings(SubsampledEncoderSettings):
    """The settings that all the encoders made of `EncoderBlock`s share."""

    heads: PositiveInt = 2
    """The number of attention heads."""
    expansion: PositiveInt = 4
    """The inner width of the feed-forward modules, as a multiple of `width`."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """The dropout probability of each module's output. It drops a channel for a whole utterance."""
    history: NonNegativeInt = 64
    """When streaming, the left context of attention: how many output frames before its own chunk a
    frame attends to."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if "width" in self.model_fields_set:
            blocks.validate_heads(self.width, self.heads)
        return self

    def build(self, input_width: int) -> Encoder:
        return BlockEncoder(self, input_width)

    def build_block(self, number: int) -> EncoderBlock:
        """Build the layer with this number, counted from 1."""
        raise NotImplementedError

    def build_attention(self, rotary: bool) -> ResidualBranch:
        """Build a self-attention module, with or without rotary position embeddings."""
        return blocks.SelfAttention(self.width, self.heads, self.history, self.dropout, rotary)

    def hardware_defaults(self, device: torch.device) -> RawConfig:
        if device.type != "cpu":
            return {}
        is_mixed = gains_from_bfloat16() and self.front == "patch" and self.width % LANES == 0
        proposal: RawConfig = {"threads": min(torch.get_num_threads(), _MAX_THREADS)}
        return proposal | ({"precision": "bfloat16"} if is_mixed else {})

    def flops_utilization(self, device: torch.device) -> float:
        return _FUSED_UTILIZATION if device.type == "cpu" else super().flops_utilization(device)

    def mixed_precision_speedup(self, device: torch.device) -> float:
        return _BFLOAT16_SPEEDUP if device.type == "cpu" and gains_from_bfloat16() else 1.0

    def estimate_parameters(self, width: int, layers: int) -> float:
        with torch.device("meta"):
            block = self.model_copy(update={"width": width}).build_block(1)
        return layers * sum(param.numel() for param in block.parameters())


class BlockEncoder(StreamingEncoder):
    """Subsampling, a stack of `EncoderBlock`s on packed frames, and a final layer norm."""

    def __init__(self, settings: BlockEncoderSettings, input_width: int) -> None:
        super().__init__()
        width, stride = settings.width, settings.stride
        self.front = settings.build_subsampling(input_width, width, stride)
        layers = [settings.build_block(n) for n in range(1, settings.layers + 1)]
        for number, block in enumerate(layers, start=1):
            self.add_module(f"layer{number}", block)  # Its tap has the same name.
        self.norm = nn.LayerNorm(width)
        self.stack = blocks.BlockStack(layers)
        self.layer_taps = [Tap(width, stride)] * settings.layers

    def forward(self, inputs: Frames, chunk: int = 0) -> list[Frames]:
        x, packing = self.front(inputs)
        packing.chunk = chunk
        return [PackedFrames(output, packing) for output in self._run_blocks(x, packing)]

    def forward_chunk(self, x: Tensor, chunk: int, cache: EncoderCache) -> list[Tensor]:
        return self._run_blocks(x, cache)

    def _run_blocks(self, x: Tensor, context: blocks.Context) -> list[Tensor]:
        *lower, last = self.stack(x, context)
        return [*lower, self.norm(last)]


class ConvBlockSettings(BlockEncoderSettings):
    """The settings of the encoders whose layers have a convolution module."""

    kernel: PositiveInt = 15
    """The kernel size of the depthwise convolutions, in output frames."""
    ahead: NonNegativeInt | None = None
    """How many of the kernel's frames are in the future. By default, half; 0 makes it causal. When
    streaming, it never reads past the end of a chunk."""

    @model_validator(mode="after")
    def _check_kernel(self) -> Self:
        if self.ahead is None and self.kernel % 2 == 0:
            raise ValueError(f"a kernel of {self.kernel} has no centre. Make it odd.")
        if (self.ahead or 0) >= self.kernel:
            raise ValueError(f"ahead must be less than the kernel, {self.kernel}. Lower it.")
        return self

    def build_conv(self, inner_norm: bool) -> ResidualBranch:
        """Build a convolution module, with or without a layer norm after the convolution."""
        ahead = self.kernel // 2 if self.ahead is None else self.ahead
        return blocks.ConvModule(self.width, self.kernel, ahead, self.dropout, inner_norm)


class ConformerSettings(ConvBlockSettings):
    """The Conformer (Gulati et al., 2020), with rotary position embeddings, and with layer norm in
    place of batch norm."""

    kind: str = "conformer"

    def build_block(self, number: int) -> EncoderBlock:
        return EncoderBlock(
            feed_forward_in=FeedForward(self.width, self.expansion, self.dropout, scale=0.5),
            attention=self.build_attention(rotary=True),
            convolution=self.build_conv(inner_norm=True),
            feed_forward_out=FeedForward(self.width, self.expansion, self.dropout, scale=0.5),
            # The encoder's final norm follows the last layer.
            norm=nn.LayerNorm(self.width) if number < self.layers else None,
        )


class LeanSettings(ConvBlockSettings):
    """A Conformer cut down for a CPU. Each layer has a convolution module and one narrow
    feed-forward module. Only some layers have self-attention, which needs no position embeddings
    because the convolutions supply the order."""

    kind: str = "lean"
    whole_utterance_keys = ("mean_norm_every",)

    expansion: PositiveInt = 2
    """The inner width of the feed-forward modules, as a multiple of `width`."""
    attention_every: NonNegativeInt = 2
    """One layer in this many has self-attention. With 0, none has."""
    mean_norm_every: NonNegativeInt = 0
    """One layer in this many first subtracts a learned share of its input's mean over the
    utterance, which normalises for the speaker. With 0, none does, as streaming requires. The plan
    sets it to 2 for a model that does not stream."""

    def validate_streaming(self) -> str | None:
        if self.mean_norm_every:
            return "a stream has no mean over the utterance. Set model.encoder.mean_norm_every=0."
        return None

    def size_defaults(self, width: int, layers: int, may_stream: bool) -> RawConfig:
        proposal = super().size_defaults(width, layers, may_stream)
        if width < _MIN_ATTENTION_WIDTH:
            proposal["attention_every"] = 0
        if may_stream:  # Each further layer would add to the fixed cost of every chunk.
            return proposal
        shape_keys = {"width", "layers", "heads", "expansion", "attention_every"}
        if width in _DEEPER_SIZES and not self.model_fields_set & shape_keys:
            proposal |= _DEEPER_SIZES[width]
        return proposal | {"mean_norm_every": 2}

    def lm_decoding_defaults(self) -> RawConfig:
        """Propose a small receptive field, so that the encoder overfits its transcripts less."""
        is_deep = self.layers >= _DEEPER_SIZES[80]["layers"] and not self.attention_every
        return {"kernel": 5} if is_deep and self.ahead is None else {}

    @property
    def is_causal(self) -> bool:
        return self.ahead == 0 and not self.attention_every

    def build_block(self, number: int) -> EncoderBlock:
        branches = {"convolution": self.build_conv(inner_norm=False)}
        if self.attention_every and number % self.attention_every == 0:
            branches["attention"] = self.build_attention(rotary=False)
        branches["feed_forward"] = FeedForward(self.width, self.expansion, self.dropout)
        block = EncoderBlock(**branches)
        if self.mean_norm_every and number % self.mean_norm_every == 0:
            block.mean_norm = blocks.MeanNorm(self.width)
        return block


class TransformerSettings(BlockEncoderSettings):
    """A pre-norm Transformer, with rotary position embeddings."""

    kind: str = "transformer"

    def build_block(self, number: int) -> EncoderBlock:
        return EncoderBlock(
            attention=self.build_attention(rotary=True),
            feed_forward=FeedForward(self.width, self.expansion, self.dropout),
        )
