"""Pushing every singular value of a matrix towards 1, by a quintic Newton-Schulz iteration."""

import torch
from torch import Tensor

from sonant.kernels import LANES

_LINEAR, _CUBIC, _QUINTIC = _COEFFICIENTS = 3.4445, -4.775, 2.0315
_MOST_COMPILED = 400_000  # Elements. The loops need a matrix to stay in a core's cache.


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:  # (N, rows, columns)
    short, long = sorted(matrices.shape[1:])
    is_plain = matrices.is_cpu and matrices.dtype == torch.float32
    if not is_plain or short % LANES or short * long > _MOST_COMPILED:
        return orthogonalise_tensor(matrices, steps)
    from sonant.kernels.orthogonal_loops import iterate  # Importing numba takes a while.
    from sonant.kernels.threads import run

    parts, out = min(torch.get_num_threads(), len(matrices)), torch.empty(matrices.shape)
    room = torch.empty(parts, 2, long + short, short)
    run(iterate, matrices.contiguous(), _COEFFICIENTS, steps, out, room)
    return out


def orthogonalise_tensor(matrices: Tensor, steps: int) -> Tensor:
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    is_wide = x.size(1) <= x.size(2)
    for _ in range(steps):
        gram = x @ x.mT if is_wide else x.mT @ x  # The smaller of the two.
        factor = gram.baddbmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        x = factor @ x if is_wide else x @ factor
    return x
