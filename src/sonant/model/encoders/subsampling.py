"""A subsampling module lowers the frame rate and sets the width before an encoder's layers.

It is a patch embedding (the default), two strided 2-D convolutions, VGG blocks, or frame stacking.
"""

import math
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.audio.streaming import ReceptiveField
from sonant.kernels import PATCH_BINS
from sonant.model.encoders.base import EncoderSettings, Packing, Subsampling
from sonant.model.taps import Frames
from sonant.utils.devices import beside


class SubsampledEncoderSettings(EncoderSettings):
    """The settings of the encoders that begin with a subsampling module, and can stream."""

    front: Literal["patch", "convolutional", "vgg", "linear"] = "patch"
    """The subsampling module. `patch` is one strided 2-D convolution, `convolutional` is two, `vgg`
    is four with max pooling, and `linear` is a linear layer over stacked frames."""
    front_channels: PositiveInt = 16
    """The number of channels in the subsampling convolutions."""

    def validate_streaming(self) -> str | None:
        return None

    def build_subsampling(self, bins: int, width: int, stride: int) -> Subsampling:
        """Build the module that turns each `stride` frames of `bins` into a frame of `width`."""
        if self.front == "patch":
            return PatchSubsampling(bins, self.front_channels, width, stride)
        if self.front == "linear":
            return LinearSubsampling(bins, width, stride)
        return Conv2dSubsampling(bins, self.front_channels, width, stride, self.front == "vgg")


class PatchSubsampling(Subsampling):
    """One strided convolution over time and frequency, computed as a matrix product.

    A patch is `2 * stride` frames by `PATCH_BINS` bins, and the patches of a frame are two bins
    apart. The usual pair of 3×3 convolutions is no more accurate on little data, and its backward
    pass can cost as much as the rest of a small encoder.
    """

    def __init__(self, bins: int, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.receptive_field = ReceptiveField(stride, stride // 2, stride - stride // 2)
        self.patch_bins = min(PATCH_BINS, bins)
        self.patch = nn.Linear(2 * stride * self.patch_bins, channels)
        self.project = nn.Linear(channels * ((bins - self.patch_bins) // 2 + 1), width)

    def forward(self, inputs: Frames) -> tuple[Tensor, Packing]:
        field, stride = self.receptive_field, self.receptive_field.stride
        x = inputs.masked_values()  # (B, T, F)
        x = F.pad(x, (0, 0, field.left, field.right + -x.size(1) % stride))
        windows = x.unfold(1, 2 * stride, stride).transpose(2, 3)  # (B, T / stride, 2 * stride, F)
        packing = Packing((inputs.lengths + stride - 1) // stride, windows)
        patches = packing.pack(windows).unfold(2, self.patch_bins, 2).transpose(1, 2)
        hidden = self.patch(patches.flatten(2)).relu()  # (N, patches, channels)
        return self.project(hidden.flatten(1)), packing


class Conv2dSubsampling(Subsampling):
    """Two blocks that each halve the frequency bins, and share the stride in time between them.

    A block is one strided convolution or, as in VGG, two unstrided ones and max pooling.
    """

    def __init__(self, bins: int, channels: int, width: int, stride: int, is_vgg: bool) -> None:
        super().__init__()
        second_stride = max(n for n in range(1, math.isqrt(stride) + 1) if stride % n == 0)
        blocks = [
            (stride // second_stride, channels),
            (second_stride, 2 * channels if is_vgg else channels),
        ]
        self.convolutions = nn.ModuleList()
        self._pools: list[tuple[int, int] | None] = []  # The pooling after each convolution.
        inputs = 1
        spacing, context = 1, 0  # In input frames: a block's input's hop, and the left context.
        for step, outputs in blocks:
            if is_vgg:
                self.convolutions += [nn.Conv2d(n, outputs, 3, 1, 1) for n in (inputs, outputs)]
                self._pools += [None, (step, 2)]
                context += 2 * spacing
            else:
                half = max(step // 2, 1)
                kernel = 2 * half + 1, 3
                self.convolutions += [nn.Conv2d(inputs, outputs, kernel, (step, 2), (half, 1))]
                self._pools += [None]
                context += half * spacing
            inputs, spacing = outputs, spacing * step
        right_context = context if is_vgg else max(context + 1 - stride, 0)
        self.receptive_field = ReceptiveField(stride, context, right_context)
        for conv in self.convolutions:
            nn.init.kaiming_normal_(conv.get_parameter("weight"))
        self.project = nn.Linear(inputs * math.ceil(bins / 4), width)

    def forward(self, inputs: Frames) -> tuple[Tensor, Packing]:
        x = inputs.masked_values()[..., None].permute(0, 3, 1, 2)  # (B, C, T, F)
        lengths = inputs.lengths
        for conv, pool in zip(self.convolutions, self._pools, strict=True):
            assert isinstance(conv, nn.Conv2d)
            x = conv(x).contiguous(memory_format=torch.channels_last)
            lengths = -(-lengths // conv.stride[0])
            x = _zero_padding(x, lengths)
            if pool:
                x, lengths = F.max_pool2d(x, pool, ceil_mode=True), -(-lengths // pool[0])
            x = x.relu()
        packing = Packing(lengths, x, time_dim=2)
        return self.project(packing.pack(x.permute(0, 2, 3, 1).flatten(2))), packing


class LinearSubsampling(Subsampling):
    """Stacks each `stride` frames, and applies a linear layer."""

    def __init__(self, bins: int, width: int, stride: int) -> None:
        super().__init__()
        self.receptive_field = ReceptiveField(stride)
        self.project = nn.Linear(bins * stride, width)

    def forward(self, inputs: Frames) -> tuple[Tensor, Packing]:
        frames = stack_frames(inputs, self.receptive_field.stride)
        packing = Packing(frames.lengths, frames.values)
        return self.project(packing.pack(frames.values)), packing


def stack_frames(inputs: Frames, count: int) -> Frames:  # (B, T, D) → (B, ⌈T / count⌉, count · D)
    """Concatenate each `count` consecutive frames into one, padding the last with zeros."""
    x = F.pad(inputs.masked_values(), (0, 0, 0, -inputs.values.size(1) % count))
    return Frames(x.reshape(len(x), -1, count * x.size(2)), -(-inputs.lengths // count))


def _zero_padding(x: Tensor, lengths: Tensor) -> Tensor:  # (B, C, T, F)
    if torch.jit.is_tracing() or not x.is_cpu:
        return x.where(beside(torch.arange(x.size(2)) < lengths[:, None], x)[:, None, :, None], 0)
    # A mask would cost two more passes. Autograd need not know of these zeros, because the ReLU
    # that follows passes no gradient through them.
    for row, length in enumerate(lengths.tolist()):
        x.detach()[row, :, length:] = 0
    return x
