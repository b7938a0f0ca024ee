"""Fronts: what lowers the frame rate, and sets the width, before an encoder's layers."""

import math
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.audio.streaming import ReceptiveField
from sonant.kernels import PATCH_BINS
from sonant.kernels.encoder import can_fuse
from sonant.model.encoders.base import EncoderSettings, Packing, Subsampling
from sonant.model.taps import Frames
from sonant.utils.devices import beside


class SubsampledEncoderSettings(EncoderSettings):
    front: Literal["patch", "convolutional", "vgg", "linear"] = "patch"
    """What lowers the frame rate: one convolution, two, four with pooling, or a linear map."""
    front_channels: PositiveInt = 16

    def validate_streaming(self) -> str | None:
        return None

    def build_subsampling(self, bins: int, width: int, stride: int) -> Subsampling:
        if self.front == "patch":
            return PatchSubsampling(bins, self.front_channels, width, stride)
        if self.front == "linear":
            return LinearSubsampling(bins, width, stride)
        return Conv2dSubsampling(
            bins, self.front_channels, width, stride, is_vgg=self.front == "vgg"
        )


def stack_frames(inputs: Frames, count: int) -> Frames:
    """Each `count` frames side by side, as one."""
    x = F.pad(inputs.masked_values(), (0, 0, 0, -inputs.values.size(1) % count))
    return Frames(x.reshape(len(x), -1, count * x.size(2)), -(-inputs.lengths // count))


class LinearSubsampling(Subsampling):
    def __init__(self, bins: int, width: int, stride: int) -> None:
        super().__init__()
        self.receptive_field, self.project = ReceptiveField(stride), nn.Linear(bins * stride, width)

    def forward(self, inputs: Frames) -> tuple[Tensor, Packing]:
        frames = stack_frames(inputs, self.receptive_field.stride)
        packing = Packing(frames.lengths, frames.values)
        return self.project(packing.pack(frames.values)), packing


class PatchSubsampling(Subsampling):
    """One strided convolution over time and frequency, done as a matrix product.

    The usual pair of 3×3 convolutions is no more accurate on little data, and its backward
    pass can cost as much as the rest of a small encoder.
    """

    def __init__(self, bins: int, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.receptive_field, self._patch_bins = (
            ReceptiveField(stride, stride // 2, stride - stride // 2),
            min(PATCH_BINS, bins),
        )
        self.patch = nn.Linear(2 * stride * self._patch_bins, channels)
        self.project = nn.Linear(channels * ((bins - self._patch_bins) // 2 + 1), width)

    def forward(self, inputs: Frames) -> tuple[Tensor, Packing]:
        stride, widths = (
            self.receptive_field.stride,
            (self.patch.out_features, self.project.out_features),
        )
        is_fixed = self._patch_bins == PATCH_BINS and not inputs.values.requires_grad
        if is_fixed and can_fuse(inputs.values, self.patch, *widths):
            return self._forward_fused(inputs)
        x = inputs.masked_values()  # (B, T, F)
        x = F.pad(
            x, (0, 0, self.receptive_field.left, self.receptive_field.right + -x.size(1) % stride)
        )
        windows = x.unfold(1, 2 * stride, stride).transpose(2, 3)  # (B, T / s, 2s, F)
        packing = Packing((inputs.lengths + stride - 1) // stride, windows)
        patches = (
            packing.pack(windows).unfold(2, self._patch_bins, 2).transpose(1, 2)
        )  # (N, F', 2s, 8)
        return self.project(self.patch(patches.flatten(2)).relu().flatten(1)), packing

    def _forward_fused(self, inputs: Frames) -> tuple[Tensor, Packing]:
        from sonant.kernels.encoder.fused import PatchEmbedOp, run_fused

        stride, before, first, last = (
            self.receptive_field.stride,
            self.receptive_field.left,
            self.patch,
            self.project,
        )
        packing = Packing((inputs.lengths + stride - 1) // stride, inputs.values[:, ::stride])
        # End to end, with a stride of zeros for the windows at each end to share.
        rows, places = (
            packing.batch_index.numpy(),
            (packing.offsets + np.arange(len(packing.offsets))) * stride,
        )
        x = np.zeros((places[-1], inputs.values.size(2)), np.float32)
        for own, at, length in zip(
            inputs.values.numpy(), places, inputs.lengths.tolist(), strict=False
        ):
            x[at + before :][:length] = own[:length]
        starts = (np.arange(len(rows)) + rows) * stride
        step = PatchEmbedOp([first.weight, first.bias, last.weight, last.bias], starts)
        return run_fused([step], torch.from_numpy(x)), packing


class Conv2dSubsampling(Subsampling):
    """Two blocks that each halve the bins, and share the stride between them. A block is one
    strided convolution, or as in VGG, two plain ones and max pooling."""

    def __init__(self, bins: int, channels: int, width: int, stride: int, is_vgg: bool) -> None:
        super().__init__()
        second = max(one for one in range(1, math.isqrt(stride) + 1) if stride % one == 0)
        self.convolutions = nn.ModuleList()
        self._pools: list[tuple[int, int] | None] = []
        inputs, spacing, reach = 1, 1, 0
        for step, outputs in ((stride // second, channels), (second, channels * (1 + is_vgg))):
            if is_vgg:
                self.convolutions += [nn.Conv2d(n, outputs, 3, 1, 1) for n in (inputs, outputs)]
                self._pools += [None, (step, 2)]
                reach += 2 * spacing
            else:
                half = max(step // 2, 1)
                kernel = 2 * half + 1, 3
                self.convolutions += [nn.Conv2d(inputs, outputs, kernel, (step, 2), (half, 1))]
                self._pools += [None]
                reach += half * spacing
            inputs, spacing = outputs, spacing * step
        self.receptive_field = ReceptiveField(
            stride, reach, reach if is_vgg else max(reach + 1 - stride, 0)
        )
        for convolution in self.convolutions:
            nn.init.kaiming_normal_(convolution.get_parameter("weight"))
        self.project = nn.Linear(inputs * -(-bins // 4), width)

    def forward(self, inputs: Frames) -> tuple[Tensor, Packing]:
        x, lengths = (
            inputs.masked_values()[..., None].permute(0, 3, 1, 2),
            inputs.lengths,
        )  # (B, C, T, F)
        for convolution, pool in zip(self.convolutions, self._pools, strict=True):
            assert isinstance(convolution, nn.Conv2d)
            x = convolution(x).contiguous(memory_format=torch.channels_last)
            lengths = -(-lengths // convolution.stride[0])
            x = _zero_padding(x, lengths)
            if pool:
                x, lengths = F.max_pool2d(x, pool, ceil_mode=True), -(-lengths // pool[0])
            x = x.relu()
        packing = Packing(lengths, x, time=2)
        return self.project(packing.pack(x.permute(0, 2, 3, 1).flatten(2))), packing


def _zero_padding(x: Tensor, lengths: Tensor) -> Tensor:  # (B, C, T, F)
    if torch.jit.is_tracing() or not x.is_cpu:
        return x.where(beside(torch.arange(x.size(2)) < lengths[:, None], x)[:, None, :, None], 0)
    for row, length in enumerate(lengths.tolist()):
        # The ReLU then passes no gradient there. A mask would cost two more passes.
        x.detach()[row, :, length:] = 0
    return x
