"""Depthwise convolution over time, on packed frames.

The residual branches that the lean encoder, the Conformer and the Transformer are made of.

A subsampling front under a stack of layers: the frame of the encoders made of branches.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.kernels.encoder import can_fuse
from sonant.model.encoders.base import EncoderCache, Packing
from sonant.utils.devices import beside

if TYPE_CHECKING:
    from sonant.kernels.encoder.fused import FusedOp

_LENGTH_MULTIPLE = 64


def depthwise_conv(
    inputs: Tensor,  # (N, D): the utterances end to end, with no padding
    kernel: Tensor,  # (K, D)
    lengths: Tensor,  # (B,)
    back: int,
) -> Tensor:  # (N, D)
    """A filter for each channel, whose first tap is `back` frames before the output. It reads zeros
    past either end of an utterance."""
    # One long row, with enough zeros between the utterances to keep them apart.
    (frames, width), gap = inputs.shape, max(back, len(kernel) - 1 - back)
    gaps = (gap * torch.arange(len(lengths))).repeat_interleave(lengths)
    places = beside(torch.arange(frames) + gaps, inputs)  # (N,)
    length = frames + gap * len(lengths)
    if not torch.jit.is_tracing():  # oneDNN compiles and keeps a routine for each length.
        length += -length % _LENGTH_MULTIPLE
    row = inputs.new_zeros(length, width).index_copy(0, places, inputs)
    # As an image in channels-last order, which needs no copy and has the fast routine.
    image = row[None, None].permute(0, 3, 1, 2)  # (1, D, 1, N + gaps)
    outputs = F.conv2d(image, kernel.T[:, None, None], padding=(0, gap), groups=width)
    return outputs[0, :, 0].T.index_select(0, places + (gap - back))


class ResidualBranch(nn.Module):
    """x + scale · dropout(project(silu(mix(expand(norm(x)))))), on a packed batch or on a stream's
    next chunk."""

    expand: nn.Linear
    project: nn.Linear
    has_silu = True
    """Whether it has the SiLU."""

    def __init__(self, width: int, dropout: float, scale: float = 1.0) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self._keep_prob, self._scale = 1 - dropout, scale

    def mix_frames(self, x: Tensor, place: Packing | EncoderCache) -> Tensor:
        """What it does between frames."""
        return x

    def mixing_ops(self, packing: Packing) -> "list[FusedOp]":
        return []

    def streaming_kernel(self) -> Callable[[Any], Any] | None:
        """If it has them, loops that give the change to each of one stream's arrays in turn."""
        return None

    def _numpy_params(self) -> list[Any]:
        return [one.detach().numpy() for one in self.parameters()]

    def forward(self, x: Tensor, place: Packing | EncoderCache) -> Tensor:  # (N, D)
        if not isinstance(place, Packing) and _is_cpu_inference(x):
            if self.norm not in place:
                place[self.norm] = self.streaming_kernel()
            if loops := place[self.norm]:
                return torch.from_numpy((array := x.numpy()) + self._scale * loops(array))
        mixed = self.mix_frames(self.expand(self.norm(x)), place)
        change = self.project(F.silu(mixed) if self.has_silu else mixed)
        if not (self.training and self._keep_prob < 1 and isinstance(place, Packing)):
            return x.add(change, alpha=self._scale)
        return x.addcmul(change, self._dropout_scales(x, place).index_select(0, place.batch_index))

    def _dropout_scales(
        self, x: Tensor, packing: Packing
    ) -> Tensor:  # (B, D), the factor of each change
        """Whole channels drop: on a CPU, a mask for every frame would cost more than the layer."""
        kept = x.new_empty(len(packing.lengths), x.size(1))
        if self.training and self._keep_prob < 1:
            return kept.bernoulli_(self._keep_prob).mul_(self._scale / self._keep_prob)
        return kept.fill_(self._scale)

    def fused_ops(self, x: Tensor, packing: Packing) -> "list[FusedOp]":
        """`forward`, compiled, for inputs like `x`."""
        from sonant.kernels.encoder.fused import (
            ExpandOp,
            ProjectOp,  # Importing numba takes a while.
        )

        norm, first, last = self.norm, self.expand, self.project
        start = ExpandOp([norm.weight, norm.bias, first.weight, first.bias])
        kept, rows = self._dropout_scales(x, packing).numpy(), packing.batch_index.numpy()
        end = ProjectOp([last.weight, last.bias], start, kept, rows, self.has_silu)
        return [start, *self.mixing_ops(packing), end]


def _norm_ops(norm: nn.Module) -> "list[FusedOp]":
    from sonant.kernels.encoder.fused import LayerNormOp

    return [LayerNormOp([norm.weight, norm.bias])] if isinstance(norm, nn.LayerNorm) else []


def _is_cpu_inference(x: Tensor) -> bool:
    """Exporting also goes a chunk at a time, but must see every operation."""
    return torch.is_inference_mode_enabled() and x.is_cpu and x.dtype == torch.float32


class FeedForward(ResidualBranch):
    def __init__(self, width: int, expansion: int, dropout: float, scale: float = 1.0) -> None:
        super().__init__(width, dropout, scale)
        self.expand = nn.Linear(width, expansion * width)
        self.project = nn.Linear(expansion * width, width)

    def streaming_kernel(self) -> Callable[[Any], Any]:
        from sonant.kernels.encoder.streaming import feed_forward  # Importing numba takes a while.

        return partial(feed_forward, parameters=self._numpy_params())


class ConvModule(ResidualBranch):
    def __init__(
        self, width: int, kernel: int, ahead: int, dropout: float, inner_norm: bool = False
    ) -> None:
        super().__init__(width, dropout)
        self._left_context, self._right_context = kernel - 1 - ahead, ahead
        self.expand = nn.Linear(width, 2 * width)
        self.kernel = nn.Parameter(torch.empty(kernel, width).uniform_(-1, 1) / kernel**0.5)
        # The Conformer's batch norm would let padding and batch size change a transcript.
        self.inner_norm = nn.LayerNorm(width) if inner_norm else nn.Identity()
        self.project = nn.Linear(width, width)

    def mix_frames(self, x: Tensor, place: Packing | EncoderCache) -> Tensor:
        x = F.glu(x)
        mixed = (
            self._conv_packed(x, place)
            if isinstance(place, Packing)
            else self._conv_chunk(x, place)
        )
        return self.inner_norm(mixed)

    def mixing_ops(self, packing: Packing) -> "list[FusedOp]":
        from sonant.kernels.encoder.fused import DepthwiseConvOp

        return [
            DepthwiseConvOp([self.kernel], self._left_context, packing.spans),
            *_norm_ops(self.inner_norm),
        ]

    def streaming_kernel(self) -> Callable[[Any], Any]:
        from sonant.kernels.encoder.streaming import gated_convolution

        behind = np.zeros((self._left_context, self.kernel.size(1)), np.float32)
        return partial(gated_convolution, parameters=self._numpy_params(), behind=behind)

    def _conv_packed(self, x: Tensor, packing: Packing) -> Tensor:
        if not (packing.chunk and self._right_context):
            return depthwise_conv(x, self.kernel, packing.lengths, self._left_context)
        behind, ahead = self.kernel.split([self._left_context + 1, self._right_context])
        mixed = depthwise_conv(x, behind, packing.lengths, self._left_context)
        return mixed + depthwise_conv(x, ahead, packing.chunk_lengths, -1)

    def _conv_chunk(self, x: Tensor, past: EncoderCache) -> Tensor:
        known = (
            torch.cat([past[self], x]) if self in past else F.pad(x, (0, 0, self._left_context, 0))
        )
        past[self] = known[x.size(0) :]
        windows = F.pad(known, (0, 0, 0, self._right_context)).unfold(0, len(self.kernel), 1)
        return (windows.mT * self.kernel).sum(dim=1)


class SelfAttention(ResidualBranch):
    has_silu = False

    def __init__(
        self, width: int, heads: int, history: int, dropout: float, rotary: bool = False
    ) -> None:
        super().__init__(width, dropout)
        self._heads, self._left_context, self._rotary = heads, history, rotary
        self.expand = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)

    def mix_frames(self, x: Tensor, place: Packing | EncoderCache) -> Tensor:
        if isinstance(place, Packing):
            return place.pack(
                self._attend(place.unpack(x), 0, place.attention_mask(self._left_context))
            )
        known = torch.cat([place[self], x]) if self in place else x
        place[self] = known[-self._left_context :] if self._left_context else known[:0]
        return self._attend(known[None], known.size(0) - x.size(0))[0]

    def mixing_ops(self, packing: Packing) -> "list[FusedOp]":
        from sonant.kernels.encoder.fused import AttentionOp

        start, chunk_start, chunk_end, _ = packing.spans.T
        bounds = np.stack([np.maximum(start, chunk_start - self._left_context), chunk_end], axis=1)
        frames, size = (
            packing.is_real.size(1) * self._rotary,
            self.norm.weight.size(0) // self._heads,
        )
        return [AttentionOp([], packing.offsets, self._heads, bounds, _rotary_table(frames, size))]

    def _attend(self, expanded: Tensor, first: int, visible: Tensor | None = None) -> Tensor:
        """For the frames from `first` on: (B, T, 3 · D) → (B, T − first, D)."""
        parts = expanded.unflatten(2, (3, self._heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)  # (B, H, T, D / H)
        query = query[:, :, first:] if first else query
        if self._rotary:
            query, key = apply_rotary(query, first), apply_rotary(key)
        return F.scaled_dot_product_attention(query, key, value, visible).transpose(1, 2).flatten(2)


def validate_heads(width: int, heads: int) -> None:
    if width % (2 * heads):
        raise ValueError(
            f"a width of {width} cannot be shared by {heads} attention heads. "
            f"Make it a multiple of {2 * heads}."
        )


def apply_rotary(x: Tensor, first: int = 0) -> Tensor:  # (..., T, D), D even
    """Rotary positions (Su et al., 2021): products then depend on distance, not on place."""
    positions = torch.arange(first, first + x.size(-2), device=x.device)
    # In half precision, the angles of late frames would be off by whole radians.
    angles = _rotary_angles(positions, x.size(-1), torch.promote_types(x.dtype, torch.float32))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    left, right = x.chunk(2, dim=-1)
    return torch.cat([left * cos - right * sin, left * sin + right * cos], dim=-1)


def _rotary_angles(times: Tensor, size: int, dtype: torch.dtype) -> Tensor:  # (T, size / 2)
    half = size // 2
    return times[:, None] * 10_000 ** -(torch.arange(half, device=times.device, dtype=dtype) / half)


@lru_cache(maxsize=1)
def _rotary_table(frames: int, size: int) -> Any:
    angles = _rotary_angles(torch.arange(frames), size, torch.float32)
    return torch.cat([angles.cos(), angles.sin()], dim=1).numpy()


class EncoderBlock(nn.Module):
    def __init__(self, norm: nn.Module | None = None, **branches: ResidualBranch) -> None:
        super().__init__()
        for name, branch in branches.items():
            self.add_module(name, branch)
        self._branches = list(branches.values())
        self.norm = norm or nn.Identity()

    def forward(self, x: Tensor, place: Packing | EncoderCache) -> Tensor:
        if isinstance(place, Packing) and can_fuse(x, self._branches[0].expand, x.size(1)):
            from sonant.kernels.encoder.fused import run_fused

            steps = [step for branch in self._branches for step in branch.fused_ops(x, place)]
            return run_fused([*steps, *_norm_ops(self.norm)], x)
        for branch in self._branches:
            x = branch(x, place)
        return self.norm(x)
