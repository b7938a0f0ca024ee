"""The two terms of the auto-segmentation criterion (ASG; Collobert et al., 2016).

The loss is `full_connect` minus `force_align`. `emissions` is (B, T, K), `lengths` is (B,), and
`trans[to, from]` (K, K) has the transition scores. Each term is a score for each utterance (B,):
the log-sum over its paths or, with `is_max`, the best path's. A CPU runs compiled kernels, and any
other device runs PyTorch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from sonant.utils.devices import beside
from sonant.utils.parallel import thread_map

LOG_ZERO = -1e9
"""The score of the impossible. With -inf, a sum over no paths would have a gradient of NaN."""
_MIN_PARALLEL_SIZE = 100_000  # A batch with fewer emissions than this runs on one thread.


def full_connect(emissions: Tensor, lengths: Tensor, trans: Tensor, is_max: bool = False) -> Tensor:
    """Score all possible paths."""
    if not _can_use_kernel(emissions):
        return full_connect_torch(emissions, beside(lengths, emissions), trans, is_max)
    from sonant.kernels.losses import loops  # Importing numba takes a while.

    if not is_max:
        return _AsgFunction.apply(
            emissions, lengths, trans, lambda _, *args: loops.asg_full_connect(*args)
        )
    paths = torch.zeros(emissions.shape[:2], dtype=torch.long)
    scores, matrix = _to_numpy(emissions), _to_numpy(trans)
    for row, length in enumerate(lengths.tolist()):
        paths.numpy()[row, :length] = loops.asg_viterbi(scores[row, :length], matrix)
    return path_score(emissions, lengths, trans, paths)


def force_align(
    emissions: Tensor,
    lengths: Tensor,
    trans: Tensor,
    chains: Tensor,  # (B, L): the states that spell each target
    sizes: Tensor,  # (B,): the length of each chain, from 1 to that of its utterance
    is_max: bool = False,
) -> Tensor:
    """Score the paths that stay in each state of a chain in turn, for one frame or more."""
    if not _can_use_kernel(emissions):
        lengths, chains, sizes = (beside(x, emissions) for x in (lengths, chains, sizes))
        return force_align_torch(emissions, lengths, trans, chains, sizes, is_max)
    from sonant.kernels.losses.loops import asg_force_align

    targets = [chain[:size] for chain, size in zip(_to_numpy(chains), sizes.tolist(), strict=True)]

    def kernel(row: int, scores: Any, matrix: Any, *gradients: Any) -> float:
        return float(asg_force_align(scores, matrix, targets[row], is_max, *gradients))

    return _AsgFunction.apply(emissions, lengths, trans, kernel)


def path_score(emissions: Tensor, lengths: Tensor, trans: Tensor, paths: Tensor) -> Tensor:
    """Score one given path for each utterance: `paths` (B, T) has the state of each frame."""
    lengths, paths = beside(lengths, emissions), beside(paths, emissions)
    scores = emissions.gather(2, paths[..., None])[..., 0]
    scores = scores + F.pad(_gather_transitions(trans, paths[:, 1:], paths[:, :-1]), (1, 0))
    is_padding = torch.arange(emissions.size(1), device=emissions.device) >= lengths[:, None]
    return scores.masked_fill(is_padding, 0).sum(dim=1)


def full_connect_torch(emissions: Tensor, lengths: Tensor, trans: Tensor, is_max: bool) -> Tensor:
    """Compute `full_connect` in PyTorch, on any device."""
    reduce = torch.amax if is_max else torch.logsumexp
    scores, *rest = emissions.unbind(1)
    for t, frame in enumerate(rest, start=1):
        scores = (reduce(scores[:, None] + trans, 2) + frame).where(t < lengths[:, None], scores)
    return reduce(scores, 1)


def force_align_torch(
    emissions: Tensor, lengths: Tensor, trans: Tensor, chains: Tensor, sizes: Tensor, is_max: bool
) -> Tensor:
    """Compute `force_align` in PyTorch, on any device."""
    first, *rest = emissions.gather(2, chains[:, None].expand(-1, emissions.size(1), -1)).unbind(1)
    stay = _gather_transitions(trans, chains, chains)
    enter = _gather_transitions(trans, chains[:, 1:], chains[:, :-1])
    scores = F.pad(first[:, :1], (0, chains.size(1) - 1), value=LOG_ZERO)  # (B, L)
    for t, frame in enumerate(rest, start=1):
        arcs = scores + stay, F.pad(scores[:, :-1] + enter, (1, 0), value=LOG_ZERO)
        joined = torch.maximum(*arcs) if is_max else torch.logaddexp(*arcs)
        scores = (joined + frame).where(t < lengths[:, None], scores)
    return scores.gather(1, sizes[:, None] - 1)[:, 0]


def _gather_transitions(trans: Tensor, to: Tensor, source: Tensor) -> Tensor:
    """Return `trans[to, source]`. Plain indexing would sum its gradient in a varying order."""
    return trans.flatten().index_select(0, (to * len(trans) + source).flatten()).view(to.shape)


def _can_use_kernel(emissions: Tensor) -> bool:
    return emissions.is_cpu and emissions.dtype in (torch.float32, torch.float64)


def _to_numpy(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().numpy()


class _AsgFunction(torch.autograd.Function):
    """Runs a kernel on each utterance. It gives the gradient too, which `backward` scales."""

    @staticmethod
    def forward(
        ctx: Any, emissions: Tensor, lengths: Tensor, trans: Tensor, kernel: Callable[..., float]
    ) -> Tensor:
        grads = emissions.new_zeros(emissions.shape), trans.new_zeros(len(emissions), *trans.shape)
        scores, matrix, d_emissions, d_trans = map(_to_numpy, (emissions, trans, *grads))
        rows = list(enumerate(lengths.tolist()))

        def run(job: tuple[int, int]) -> float:
            row, length = job
            return kernel(row, scores[row, :length], matrix, d_emissions[row], d_trans[row])

        is_large = emissions.numel() >= _MIN_PARALLEL_SIZE
        ctx.save_for_backward(*grads)
        return emissions.new_tensor(thread_map(run, rows) if is_large else list(map(run, rows)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, Tensor, None]:
        d_emissions, d_trans = (grad * grad_output[:, None, None] for grad in ctx.saved_tensors)
        return d_emissions, None, d_trans.sum(dim=0), None
