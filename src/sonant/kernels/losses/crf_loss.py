"""The CTC-CRF loss (Xiang and Ou, 2019): CTC, normalised over all transcripts under a token LM."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sonant.kernels import LANES
from sonant.kernels.losses.ctc_loss import ctc_loss
from sonant.utils.devices import beside

BEAM = 3e-4
"""The denominator drops a state whose probability is less than this share of the best one's."""
_MIN_LOG_PROB = -30.0  # Smaller probabilities would soon make slow, subnormal numbers.


def crf_loss(
    log_probs: Tensor,  # (B, T, V + 1), from a log-softmax, with the blank last
    lengths: Tensor,  # (B,), each at least 1
    targets: Tensor,  # The token ids of all the utterances, end to end
    target_lengths: Tensor,  # (B,)
    trigram: Tensor,  # (V + 1, V + 1, V): the log weight of a token after two, where V is the start
    beam: float = BEAM,
) -> Tensor:  # (B,)
    """Return the negative log of each target's share of the weight of all paths.

    A path's weight is its probability under CTC, times the trigram's weights of its tokens. The
    denominator is computed on the CPU, whatever the device.
    """
    start = trigram.size(2)
    rows = torch.arange(len(lengths)).repeat_interleave(target_lengths)
    positions = torch.arange(len(targets)) - (target_lengths.cumsum(0) - target_lengths)[rows]
    older, last = (targets.roll(back).masked_fill(positions < back, start) for back in (2, 1))
    trigram = trigram.float().cpu()
    lm_scores = torch.zeros(len(lengths)).index_add_(0, rows, trigram[older, last, targets])
    all_paths = _Denominator.apply(log_probs.float().cpu(), lengths, trigram, beam)
    target_paths = -ctc_loss(log_probs, lengths, targets, target_lengths, start)
    return beside(all_paths - lm_scores, target_paths) - target_paths


class _Denominator(torch.autograd.Function):
    """Runs the kernel. The posteriors that it gives are the gradient, which `backward` scales."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, lengths: Tensor, trigram: Tensor, beam: float) -> Any:
        from sonant.kernels.losses.crf_loops import ACTIVE, NUM_TABLES, crf_denominator

        batch_size, num_frames, outputs = log_probs.shape
        threads, width = min(torch.get_num_threads(), batch_size), outputs + -outputs % LANES
        probs = log_probs.clamp(min=_MIN_LOG_PROB).exp_().contiguous()
        weights = F.pad(trigram.exp(), (0, width - trigram.size(2)))
        totals, posteriors = torch.empty(batch_size), torch.zeros(log_probs.shape)
        scratch = (
            torch.zeros(threads, NUM_TABLES, outputs, width).numpy(),
            np.empty((threads, 1 + num_frames * outputs**2), ACTIVE),  # Little of it is touched.
            np.empty((threads, num_frames, 2)),
        )
        inputs = probs.numpy(), lengths.numpy(), weights.numpy(), beam
        crf_denominator(batch_size, 1, *inputs, totals.numpy(), posteriors.numpy(), *scratch)
        ctx.save_for_backward(posteriors)
        return totals

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        return grad_output[:, None, None] * ctx.saved_tensors[0], None, None, None
