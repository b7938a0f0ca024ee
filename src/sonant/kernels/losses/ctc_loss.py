"""The CTC loss, with a compiled CPU kernel: there, PyTorch's takes as long as a small encoder."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sonant.kernels import LANES
from sonant.utils.devices import beside


def ctc_loss(
    log_probs: Tensor,  # (B, T, V), from a log-softmax
    lengths: Tensor,  # (B,), each at least 1
    targets: Tensor,  # The token ids of all the utterances, end to end
    target_lengths: Tensor,  # (B,)
    blank: int,
) -> Tensor:  # (B,)
    """Return each utterance's negative log-likelihood, which is inf if its target does not fit."""
    if log_probs.is_cpu and log_probs.dtype == torch.float32:
        return _CtcFunction.apply(log_probs, lengths, targets, target_lengths, blank)
    return ctc_loss_torch(log_probs, lengths, targets, target_lengths, blank)


def ctc_loss_torch(
    log_probs: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor, blank: int
) -> Tensor:
    """Compute `ctc_loss` with PyTorch's own, on any device."""
    by_time = log_probs.transpose(0, 1)
    if torch.are_deterministic_algorithms_enabled():  # Its gradient on a GPU is not deterministic.
        by_time = by_time.cpu()
    # Lengths that are tensors must be on the GPU whenever PyTorch profiles or compiles this call.
    sizes: Any = lengths.tolist(), target_lengths.tolist()
    losses = F.ctc_loss(by_time, beside(targets, by_time), sizes[0], sizes[1], blank, "none")
    return beside(losses, log_probs)


class _CtcFunction(torch.autograd.Function):
    """Runs the CPU kernel. That gives the gradient too, which `backward` only scales."""

    @staticmethod
    def forward(
        ctx: Any, log_probs: Tensor, lengths: Tensor, targets: Tensor, sizes: Tensor, blank: int
    ) -> Tensor:
        from sonant.kernels.losses.ctc_loops import NUM_ROWS, ctc_forward_backward

        batch_size, num_frames, _ = log_probs.shape
        losses, grad = torch.empty(batch_size), torch.zeros(log_probs.shape)
        counts = sizes.tolist()
        columns = LANES * (max(counts) // LANES + 3)  # The longest target and the margins fit.
        threads = min(torch.get_num_threads(), batch_size)
        scratch = torch.empty(threads, NUM_ROWS + 2 * num_frames, columns)
        starts = np.array([0, *itertools.accumulate(counts)], np.int64)
        inputs = log_probs.contiguous().numpy(), lengths.numpy(), targets.numpy(), starts
        outputs = losses.numpy(), grad.numpy()
        ctc_forward_backward(batch_size, 1, *inputs, blank, *outputs, scratch.numpy())
        ctx.save_for_backward(grad)
        return losses

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None, None]:
        return grad_output[:, None, None] * ctx.saved_tensors[0], None, None, None, None
