"""The two terms of the auto-segmentation criterion, over any matrix of moves between states.

`frames` is (B, T, K), `lengths` is (B,), and `moves[to, from]` is (K, K). Each function gives a
score for each utterance: the log of the sum over its paths or, with `is_max`, that of the best.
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
"""For what cannot happen. With -inf, a sum over nothing would have a gradient of NaN."""
_MIN_PARALLEL_SIZE = 100_000


def full_connect(frames: Tensor, lengths: Tensor, moves: Tensor, is_max: bool = False) -> Tensor:
    """Over every path."""
    if not _can_use_kernel(frames):
        return full_connect_torch(frames, beside(lengths, frames), moves, is_max)
    from sonant.kernels.losses import loops  # Importing numba takes a while.

    if not is_max:
        return _AsgFunction.apply(
            frames, lengths, moves, lambda _, *one: loops.asg_full_connect(*one)
        )
    paths = torch.zeros(frames.shape[:2], dtype=torch.long)
    for path, own, length in zip(paths.numpy(), _to_numpy(frames), lengths.tolist(), strict=True):
        path[:length] = loops.asg_viterbi(own[:length], _to_numpy(moves))
    return path_score(frames, lengths, moves, paths)


def force_align(
    frames: Tensor,
    lengths: Tensor,
    moves: Tensor,
    chains: Tensor,  # (B, L)
    sizes: Tensor,  # (B,), each from 1 to the utterance's length
    is_max: bool = False,
) -> Tensor:
    """Over the paths that stay in each state of a chain, in turn, for a frame or more."""
    if not _can_use_kernel(frames):
        lengths, chains, sizes = (beside(one, frames) for one in (lengths, chains, sizes))
        return force_align_torch(frames, lengths, moves, chains, sizes, is_max)
    from sonant.kernels.losses.loops import asg_force_align

    own = [chain[:size] for chain, size in zip(_to_numpy(chains), sizes.tolist(), strict=True)]

    def follow(row: int, scores: Any, matrix: Any, *gradients: Any) -> float:
        return float(asg_force_align(scores, matrix, own[row], is_max, *gradients))

    return _AsgFunction.apply(frames, lengths, moves, follow)


def path_score(frames: Tensor, lengths: Tensor, moves: Tensor, paths: Tensor) -> Tensor:
    """Of the one path in `paths`, which is (B, T)."""
    lengths, paths = beside(lengths, frames), beside(paths, frames)
    scores = frames.gather(2, paths[..., None])[..., 0]
    scores = scores + F.pad(_gather_transitions(moves, paths[:, 1:], paths[:, :-1]), (1, 0))
    is_padding = torch.arange(frames.size(1), device=frames.device) >= lengths[:, None]
    return scores.masked_fill(is_padding, 0).sum(dim=1)


def full_connect_torch(frames: Tensor, lengths: Tensor, moves: Tensor, is_max: bool) -> Tensor:
    (scores, *rest), join = frames.unbind(1), torch.amax if is_max else torch.logsumexp
    for t, frame in enumerate(rest, start=1):
        scores = (join(scores[:, None] + moves, 2) + frame).where(t < lengths[:, None], scores)
    return join(scores, 1)


def force_align_torch(
    frames: Tensor, lengths: Tensor, moves: Tensor, chains: Tensor, sizes: Tensor, is_max: bool
) -> Tensor:
    first, *rest = frames.gather(2, chains[:, None].expand(-1, frames.size(1), -1)).unbind(1)
    stay, enter = (
        _gather_transitions(moves, chains, chains),
        _gather_transitions(moves, chains[:, 1:], chains[:, :-1]),
    )
    scores = F.pad(first[:, :1], (0, chains.size(1) - 1), value=LOG_ZERO)  # (B, L)
    for t, frame in enumerate(rest, start=1):
        ways = scores + stay, F.pad(scores[:, :-1] + enter, (1, 0), value=LOG_ZERO)
        joined = torch.maximum(*ways) if is_max else torch.logaddexp(*ways)
        scores = (joined + frame).where(t < lengths[:, None], scores)
    return scores.gather(1, sizes[:, None] - 1)[:, 0]


def _gather_transitions(moves: Tensor, to: Tensor, start: Tensor) -> Tensor:
    """Plain indexing would sum its gradient in an order that varies."""
    return moves.flatten().index_select(0, (to * len(moves) + start).flatten()).view(to.shape)


def _can_use_kernel(frames: Tensor) -> bool:
    return frames.is_cpu and frames.dtype in (torch.float32, torch.float64)


def _to_numpy(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().numpy()


class _AsgFunction(torch.autograd.Function):
    """The loops find the gradient along with the score, so the backward pass only weighs it."""

    @staticmethod
    def forward(
        ctx: Any, frames: Tensor, lengths: Tensor, moves: Tensor, loop: Callable[..., float]
    ) -> Tensor:
        gradients = frames.new_zeros(frames.shape), moves.new_zeros(len(frames), *moves.shape)
        scores, matrix, to_frames, to_moves = map(_to_numpy, (frames, moves, *gradients))
        rows = list(enumerate(lengths.tolist()))

        def run(job: tuple[int, int]) -> float:
            row, length = job
            return loop(row, scores[row, :length], matrix, to_frames[row], to_moves[row])

        is_large = frames.numel() >= _MIN_PARALLEL_SIZE
        ctx.save_for_backward(*gradients)
        return frames.new_tensor(thread_map(run, rows) if is_large else list(map(run, rows)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, None]:
        to_frames, to_moves = (one * gradient[:, None, None] for one in ctx.saved_tensors)
        return to_frames, None, to_moves.sum(dim=0), None
