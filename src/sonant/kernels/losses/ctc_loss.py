"""The CTC loss, with a compiled CPU kernel: there, PyTorch's takes as long as a small encoder."""

from typing import Any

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
        from sonant.kernels.losses.loops import ctc_forward_backward

        batch_size, num_frames, _ = log_probs.shape
        losses, grad = torch.empty(batch_size), torch.zeros(log_probs.shape)
        # Each thread has three tables, with room for the longest target's states and the margins.
        columns = LANES * (2 * int(sizes.max()) // LANES + 4)
        scratch = torch.empty(min(torch.get_num_threads(), batch_size), 3, num_frames + 2, columns)
        starts = F.pad(sizes.cumsum(0), (1, 0))
        inputs = [x.numpy() for x in (log_probs.contiguous(), lengths, targets, starts)]
        outputs = losses.numpy(), grad.numpy()
        ctc_forward_backward(batch_size, 1, *inputs, blank, *outputs, scratch.numpy())
        ctx.save_for_backward(grad)
        return losses

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None, None]:
        return grad_output[:, None, None] * ctx.saved_tensors[0], None, None, None, None
