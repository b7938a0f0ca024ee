"""Depthwise convolution over time.

PyTorch's backward pass for it costs more on a CPU than the matrix products around it, so
training uses compiled loops. Inference uses the tensor version, and never waits for numba.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sonant.devices import beside


def depthwise_conv(
    inputs: Tensor,  # (N, D): the utterances end to end, with no padding
    kernel: Tensor,  # (K, D)
    lengths: Tensor,  # (B,)
    back: int,
) -> Tensor:  # (N, D)
    """A filter for each channel, whose first tap is `back` frames before the output. It reads zeros
    past either end of an utterance."""
    learning = torch.is_grad_enabled() and (inputs.requires_grad or kernel.requires_grad)
    is_plain = inputs.is_cpu and not torch.compiler.is_compiling()
    if learning and is_plain and inputs.dtype in (torch.float32, torch.float64):
        return _Compiled.apply(inputs, kernel, lengths, back)
    return depthwise_conv_tensor(inputs, kernel, lengths, back)


def depthwise_conv_tensor(inputs: Tensor, kernel: Tensor, lengths: Tensor, back: int) -> Tensor:
    # One long row, with enough zeros between the utterances to keep them apart.
    (frames, width), gap = inputs.shape, max(back, len(kernel) - 1 - back)
    gaps = (gap * torch.arange(len(lengths))).repeat_interleave(lengths)
    places = beside(torch.arange(frames) + gaps, inputs)  # (N,)
    row = inputs.new_zeros(frames + gap * len(lengths), width).index_copy(0, places, inputs)
    # As an image in channels-last order, which needs no copy and has the fast routine.
    image = row[None, None].permute(0, 3, 1, 2)  # (1, D, 1, N + gaps)
    outputs = F.conv2d(image, kernel.T[:, None, None], padding=(0, gap), groups=width)
    return outputs[0, :, 0].T.index_select(0, places + (gap - back))


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, kernel: Tensor, lengths: Tensor, back: int) -> Tensor:
        from sonant.kernels.depthwise_loops import convolve

        inputs, ctx.back = inputs.contiguous(), back
        ctx.save_for_backward(inputs, kernel, lengths)
        outputs = torch.empty_like(inputs)
        convolve(back, *_arrays(inputs, kernel, lengths, outputs))
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        from sonant.kernels.depthwise_loops import convolve, correlate

        inputs, kernel, lengths = ctx.saved_tensors
        gradient = gradient.contiguous()
        to_inputs, to_kernel = torch.empty_like(inputs), kernel.new_zeros(kernel.shape)
        convolve(len(kernel) - 1 - ctx.back, *_arrays(gradient, kernel.flip(0), lengths, to_inputs))
        correlate(ctx.back, *_arrays(inputs, gradient, lengths, to_kernel))
        return to_inputs, to_kernel, None, None


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().numpy() for tensor in tensors]
