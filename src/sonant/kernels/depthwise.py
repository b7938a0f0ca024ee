"""Depthwise convolution over time, on packed frames."""

import torch
from torch import Tensor
from torch.nn import functional as F

from sonant.devices import beside

_ROUND_FRAMES = 64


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
        length += -length % _ROUND_FRAMES
    row = inputs.new_zeros(length, width).index_copy(0, places, inputs)
    # As an image in channels-last order, which needs no copy and has the fast routine.
    image = row[None, None].permute(0, 3, 1, 2)  # (1, D, 1, N + gaps)
    outputs = F.conv2d(image, kernel.T[:, None, None], padding=(0, gap), groups=width)
    return outputs[0, :, 0].T.index_select(0, places + (gap - back))
