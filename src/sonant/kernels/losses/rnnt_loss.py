"""The sum over a transducer's alignments (Graves, 2012).

At frame t with u tokens written there are two moves: the blank, to the next frame, and the next
token. `moves` (B, T, U + 1, 2) has their log-probabilities. A path ends with the last blank.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

LOG_ZERO = -1e30


def rnnt_log_likelihood(moves: Tensor, frames: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-probability (B,), and with no gradient, the share that takes each move."""
    if moves.is_cpu and moves.dtype in (torch.float32, torch.float64):
        totals, shares = _RnntFunction.apply(moves, frames, tokens)
        return totals, shares
    return rnnt_log_likelihood_torch(moves, frames, tokens)


def rnnt_log_likelihood_torch(
    moves: Tensor, frames: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        own = moves.detach().requires_grad_()
        totals = _forward_by_diagonals(own, frames, tokens)
        [shares] = torch.autograd.grad(totals.sum(), own)
    change = (moves - moves.detach()).where(shares > 0, 0)  # Zero, with the shares as its gradient.
    return totals.detach() + (shares * change).sum(dim=(1, 2, 3)), shares


def _forward_by_diagonals(moves: Tensor, frames: Tensor, tokens: Tensor) -> Tensor:
    """The nodes with the same t + u depend only on those of the diagonal before."""
    count, length, height, _ = moves.shape
    us = torch.arange(height, device=moves.device)
    ts = torch.arange(length + height - 1, device=moves.device)[:, None] - us  # (diagonals, U + 1)
    is_inside = (ts >= 0) & (ts < frames[:, None, None]) & (us <= tokens[:, None, None])
    skewed = moves[:, ts.clamp(0, length - 1), us].where(is_inside[..., None], LOG_ZERO)
    reached = [F.pad(moves.new_zeros(count, 1), (0, height - 1), value=LOG_ZERO)]
    for diagonal in skewed.unbind(1):
        waited, wrote = (reached[-1][..., None] + diagonal).clamp(min=LOG_ZERO).unbind(2)
        reached.append(waited.logaddexp(F.pad(wrote[:, :-1], (1, 0), value=LOG_ZERO)))
    return torch.stack(reached, dim=1)[
        torch.arange(count, device=us.device), frames + tokens, tokens
    ]


class _RnntFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, moves: Tensor, frames: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        from sonant.kernels.losses.loops import rnnt_forward_backward

        totals, shares = moves.new_empty(len(moves)), moves.new_zeros(moves.shape)
        given = (one.detach().contiguous().numpy() for one in (moves, frames, tokens))
        room = np.empty(moves.shape[1:3]), np.empty(moves.size(2) + 1)
        rnnt_forward_backward(*given, *room, totals.numpy(), shares.numpy())
        ctx.mark_non_differentiable(shares)
        ctx.save_for_backward(shares)
        return totals, shares

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        return gradient[:, None, None, None] * ctx.saved_tensors[0], None, None
