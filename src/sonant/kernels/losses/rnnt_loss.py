"""The RNN-T (transducer) loss: the sum over all alignments of the target (Graves, 2012).

At frame t, with u tokens emitted, there are two arcs: the blank, to the next frame, and the next
token. `arcs` (B, T, U + 1, 2) has their log-probabilities. A path ends with the last frame's blank.
`lengths` (B,) counts each utterance's frames, and `num_tokens` (B,) its target's tokens.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

LOG_ZERO = -1e30


def rnnt_log_likelihood(arcs: Tensor, lengths: Tensor, num_tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return each utterance's log-likelihood (B,), and the posterior probability of each arc, which
    has no gradient. A CPU runs a compiled kernel."""
    if arcs.is_cpu and arcs.dtype in (torch.float32, torch.float64):
        totals, posteriors = _RnntFunction.apply(arcs, lengths, num_tokens)
        return totals, posteriors
    return rnnt_log_likelihood_torch(arcs, lengths, num_tokens)


def rnnt_log_likelihood_torch(
    arcs: Tensor, lengths: Tensor, num_tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `rnnt_log_likelihood` in PyTorch, on any device."""
    with torch.enable_grad():
        leaf = arcs.detach().requires_grad_()
        totals = _forward_by_diagonals(leaf, lengths, num_tokens)
        [posteriors] = torch.autograd.grad(totals.sum(), leaf)
    # These add nothing to the totals, but give them the posteriors as their gradient.
    zeros = (arcs - arcs.detach()).where(posteriors > 0, 0)
    return totals.detach() + (posteriors * zeros).sum(dim=(1, 2, 3)), posteriors


def _forward_by_diagonals(arcs: Tensor, lengths: Tensor, num_tokens: Tensor) -> Tensor:
    """Run the forward algorithm a diagonal at a time: the nodes with the same t + u depend only on
    those of the diagonal before."""
    batch_size, length, height, _ = arcs.shape
    us = torch.arange(height, device=arcs.device)
    ts = torch.arange(length + height - 1, device=arcs.device)[:, None] - us  # (diagonals, U + 1)
    is_inside = (ts >= 0) & (ts < lengths[:, None, None]) & (us <= num_tokens[:, None, None])
    skewed = arcs[:, ts.clamp(0, length - 1), us].where(is_inside[..., None], LOG_ZERO)
    alphas = [F.pad(arcs.new_zeros(batch_size, 1), (0, height - 1), value=LOG_ZERO)]
    for diagonal in skewed.unbind(1):
        by_blank, by_token = (alphas[-1][..., None] + diagonal).clamp(min=LOG_ZERO).unbind(2)
        alphas.append(by_blank.logaddexp(F.pad(by_token[:, :-1], (1, 0), value=LOG_ZERO)))
    rows = torch.arange(batch_size, device=us.device)
    return torch.stack(alphas, dim=1)[rows, lengths + num_tokens, num_tokens]


class _RnntFunction(torch.autograd.Function):
    """Runs the CPU kernel. The arcs' posteriors are also the gradient of the log-likelihood."""

    @staticmethod
    def forward(
        ctx: Any, arcs: Tensor, lengths: Tensor, num_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        from sonant.kernels.losses.loops import rnnt_forward_backward

        totals, posteriors = arcs.new_empty(len(arcs)), arcs.new_zeros(arcs.shape)
        inputs = (x.detach().contiguous().numpy() for x in (arcs, lengths, num_tokens))
        scratch = np.empty(arcs.shape[1:3]), np.empty(arcs.size(2) + 1)
        rnnt_forward_backward(*inputs, *scratch, totals.numpy(), posteriors.numpy())
        ctx.mark_non_differentiable(posteriors)
        ctx.save_for_backward(posteriors)
        return totals, posteriors

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        return grad_output[:, None, None, None] * ctx.saved_tensors[0], None, None
