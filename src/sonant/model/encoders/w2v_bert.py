"""The encoder of w2v-BERT 2.0 (Seamless Communication et al., 2023).

It is a Conformer with causal convolutions and relative position embeddings, which was pretrained
without transcripts on 4.5 million hours of speech in over 143 languages.

A quantised encoder already needs the compiled kernels, so on a CPU its attention and convolutions
use them too. They do so whatever the batch, since quantising magnifies differences in rounding.
"""

from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.kernels import LANES
from sonant.model.encoders.base import Packing
from sonant.model.encoders.blocks import depthwise_conv
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.model.encoders.subsampling import stack_frames
from sonant.model.int8 import Prologue, needs_gradient
from sonant.model.lora_linear import LoraLinear
from sonant.model.taps import Frames

_QUERY_BLOCK = 192
"""A longer utterance attends with this many queries at a time, which bounds its position bias."""


class W2vBertSettings(PretrainedSettings):
    """The architecture of w2v-BERT 2.0. `--init hf:NAME` sets its keys."""

    kind: str = "w2v-bert"
    embedding_cost: ClassVar[float] = 0.2e6
    stride: Literal[2] = 2
    """Always 2, since it stacks its input frames in pairs."""
    pre_norm: Literal[False] = False
    """Always false, since each layer ends in a layer norm of its own."""
    bottleneck: Literal[0] = 0
    """Always 0, since it has no language adapters."""
    buckets: Literal[0] = 0
    """Always 0, since its relative positions are not bucketed."""
    kernel: PositiveInt = 31
    """The kernel size of the causal depthwise convolutions, in frames."""
    left_positions: NonNegativeInt = 64
    """Frames further back than this share one relative position embedding."""
    right_positions: NonNegativeInt = 8
    """Frames further ahead than this share one relative position embedding."""

    @property
    def params_per_layer(self) -> int:
        return 7 * self.width**2 + 4 * self.width * self.inner_width

    def build_embedding(self, input_width: int) -> nn.Module:
        return FramePairProjection(input_width, self.width)

    def build_layer(self) -> nn.Module:
        return W2vBertBlock(self)


class FramePairProjection(nn.Module):
    """Stacks the frames in pairs, and projects each pair to the encoder's width."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(2 * inputs)
        self.project = nn.Linear(2 * inputs, width)

    def forward(self, inputs: Frames) -> Frames:
        """Embed log-mel frames (B, T, F) at half their frame rate."""
        return stack_frames(inputs, 2).map(self.norm).map(self.project)


class W2vBertBlock(nn.Module):
    """A Conformer layer, with a feed-forward module at half weight on either side."""

    def __init__(self, settings: W2vBertSettings) -> None:
        super().__init__()
        self.feed_forward_in = FeedForward(settings)
        self.attention = RelativeKeyAttention(settings)
        self.convolution = CausalConvModule(settings)
        self.feed_forward_out = FeedForward(settings)
        self.norm = nn.LayerNorm(settings.width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, packing: Packing, bias: Tensor | None) -> Tensor:
        """Run the layer on packed utterances (N, D). It takes no position bias from outside."""
        x = x.add(self.dropout(self.feed_forward_in(x)), alpha=0.5)
        x = x + self.dropout(self.attention(x, packing))
        x = x + self.dropout(self.convolution(x, packing))
        return self.norm(x.add(self.dropout(self.feed_forward_out(x)), alpha=0.5))


class FeedForward(nn.Module):
    """The position-wise feed-forward module."""

    def __init__(self, settings: W2vBertSettings) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings.width)
        self.expand = settings.build_linear(settings.width, settings.inner_width)
        self.project = settings.build_linear(settings.inner_width, settings.width)

    def forward(self, x: Tensor) -> Tensor:  # (N, D) → (N, D)
        """Return what the module adds to `x`."""
        return self.project(self.expand(x, Prologue(self.norm)), Prologue(silu=True))


class RelativeKeyAttention(nn.Module):
    """Self-attention that adds to each key an embedding of its distance (Shaw et al., 2018)."""

    def __init__(self, settings: W2vBertSettings) -> None:
        super().__init__()
        width, self._heads = settings.width, settings.heads
        self._left, self._right = settings.left_positions, settings.right_positions
        self.norm = nn.LayerNorm(width)
        self.split = settings.build_linear(width, 3 * width)  # The queries, keys and values.
        self.join = settings.build_linear(width, width)
        self.distances = nn.Embedding(self._left + 1 + self._right, width // self._heads)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:  # (N, D) → (N, D)
        """Return what the module adds to `x`. Each utterance attends only to itself."""
        qkv, embeddings = self.split(x, Prologue(self.norm)), self.distances.weight
        if not _can_use_kernels(self.split, qkv, embeddings):
            return self.join(torch.cat([self._attend(part) for part in packing.split(qkv)]))
        from sonant.kernels.encoder_ops import AttentionOp

        bounds = packing.spans[:, ::3].copy()  # The start and the end of each frame's utterance.
        no_rotary = np.empty((0, LANES), np.float32)
        attention = AttentionOp([], packing.offsets, self._heads, bounds, no_rotary)
        attended = attention.attend(qkv.numpy(), embeddings.detach().numpy(), self._left)
        return self.join(torch.from_numpy(attended))

    def _attend(self, qkv: Tensor) -> Tensor:  # (T, 3D) → (T, D)
        query, key, value = qkv.unflatten(1, (3, 1, self._heads, -1)).permute(1, 2, 3, 0, 4)
        embeddings = self.distances.weight * self.distances.embedding_dim**-0.5
        by_distance = query @ embeddings.T  # (1, H, T, distances)
        if torch.jit.is_tracing() or len(qkv) <= _QUERY_BLOCK:
            bias = self._spread(by_distance, 0, qkv.size(0))
            attended = F.scaled_dot_product_attention(query, key, value, bias)
        else:
            blocks = []
            for start in range(0, len(qkv), _QUERY_BLOCK):
                rows = slice(start, start + _QUERY_BLOCK)
                bias = self._block_bias(by_distance[:, :, rows], start, len(qkv))
                blocks.append(F.scaled_dot_product_attention(query[:, :, rows], key, value, bias))
            attended = torch.cat(blocks, dim=2)
        return attended[0].transpose(0, 1).flatten(1)  # (1, H, T, D / H) → (T, D)

    def _spread(self, by_distance: Tensor, start: int, num_keys: int) -> Tensor:  # (1, H, Q, keys)
        """Give each key the score of its distance from each query. The first is at key `start`."""
        queries = start + torch.arange(by_distance.size(2), device=by_distance.device)
        offsets = torch.arange(num_keys, device=by_distance.device) - queries[:, None]
        distances = offsets.clamp(-self._left, self._right) + self._left
        return by_distance.gather(3, distances.expand(1, self._heads, -1, -1))

    def _block_bias(self, by_distance: Tensor, start: int, num_keys: int) -> Tensor:
        """Compute `_spread` faster, since all the distant keys on one side have the same score."""
        first = max(start - self._left, 0)
        end = min(start + by_distance.size(2) + self._right, num_keys)
        before = by_distance[..., :1].expand(-1, -1, -1, first)
        after = by_distance[..., -1:].expand(-1, -1, -1, num_keys - end)
        return torch.cat([before, self._spread(by_distance, start - first, end - first), after], 3)


class CausalConvModule(nn.Module):
    """The Conformer's convolution module, whose depthwise convolution reads only the past."""

    def __init__(self, settings: W2vBertSettings) -> None:
        super().__init__()
        width, kernel = settings.width, settings.kernel
        self.norm = nn.LayerNorm(width)
        self.expand = settings.build_linear(width, 2 * width, bias=False)
        self.kernel = nn.Parameter(torch.empty(kernel, width).uniform_(-1, 1) / kernel**0.5)
        self.inner_norm = nn.LayerNorm(width)
        self.project = settings.build_linear(width, width, bias=False)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:  # (N, D) → (N, D)
        """Return what the module adds to `x`."""
        expanded, left_context = self.expand(x, Prologue(self.norm)), len(self.kernel) - 1
        if _can_use_kernels(self.expand, expanded, self.kernel):
            from sonant.kernels.encoder_ops import DepthwiseConvOp

            convolution = DepthwiseConvOp([], left_context, packing.spans)
            array, _ = convolution.forward(expanded.numpy(), [self.kernel.detach().numpy()])
            mixed = torch.from_numpy(array)
        else:
            mixed = depthwise_conv(F.glu(expanded), self.kernel, packing.lengths, left_context)
        return self.project(mixed, Prologue(self.inner_norm, silu=True))


def _can_use_kernels(layer: LoraLinear, output: Tensor, weight: Tensor) -> bool:
    """Return whether a kernel with this weight can take a layer's output."""
    is_supported = output.is_cpu and output.dtype == torch.float32 and weight.size(1) % LANES == 0
    return layer.uses_kernels and is_supported and not needs_gradient(output, weight)
