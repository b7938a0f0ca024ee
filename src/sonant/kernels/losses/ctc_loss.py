"""The CTC loss. PyTorch's takes as long on a CPU as a small encoder does."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sonant.kernels import LANES
from sonant.utils.devices import beside


def ctc_loss(
    log_probs: Tensor,  # (B, T, V), from a log-softmax
    frames: Tensor,  # (B,), each at least 1
    tokens: Tensor,  # The targets, end to end.
    counts: Tensor,  # (B,)
    blank: int,
) -> Tensor:  # (B,)
    if log_probs.is_cpu and log_probs.dtype == torch.float32:
        return _CtcFunction.apply(log_probs, frames, tokens, counts, blank)
    return ctc_loss_torch(log_probs, frames, tokens, counts, blank)


def ctc_loss_torch(
    log_probs: Tensor, frames: Tensor, tokens: Tensor, counts: Tensor, blank: int
) -> Tensor:
    by_time = log_probs.transpose(0, 1)
    if torch.are_deterministic_algorithms_enabled():  # On a GPU, its gradient is not.
        by_time = by_time.cpu()
    # Lengths that are tensors must be on the GPU whenever PyTorch profiles or compiles this call.
    lengths: Any = frames.tolist(), counts.tolist()
    values = F.ctc_loss(
        by_time, beside(tokens, by_time), lengths[0], lengths[1], blank, reduction="none"
    )
    return beside(values, log_probs)


class _CtcFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, log_probs: Tensor, frames: Tensor, tokens: Tensor, counts: Tensor, blank: int
    ) -> Tensor:
        from sonant.kernels.losses.loops import (
            ctc_forward_backward,  # Importing numba takes a while.
        )

        (rows, time, _), parts = log_probs.shape, min(torch.get_num_threads(), len(frames))
        out, gradient = torch.empty(rows), torch.zeros(log_probs.shape)
        room = torch.empty(parts, 3, time + 2, LANES * (2 * int(counts.max()) // LANES + 4))
        starts = F.pad(counts.cumsum(0), (1, 0))
        given = [one.numpy() for one in (log_probs.contiguous(), frames, tokens, starts)]
        ctc_forward_backward(rows, 1, *given, blank, out.numpy(), gradient.numpy(), room.numpy())
        ctx.save_for_backward(gradient)
        return out

    @staticmethod
    def backward(ctx: Any, to_out: Tensor) -> tuple[Tensor, None, None, None, None]:
        return to_out[:, None, None] * ctx.saved_tensors[0], None, None, None, None
