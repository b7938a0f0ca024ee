"""Muon's step: along a direction whose singular values are all pushed towards 1, by a quintic
Newton-Schulz iteration."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sonant.kernels import LANES

_LINEAR, _CUBIC, _QUINTIC = _COEFFICIENTS = 3.4445, -4.775, 2.0315
_MOST_COMPILED = 400_000  # Elements. The loops need a matrix to stay in a core's cache,
_MOST_COMPILED_STEPS = 5  # and their rounding errors grow with every step.


class Moving(NamedTuple):
    weight: Tensor
    gradient: Tensor
    average: Tensor
    """Of the gradients so far."""

    @property
    def suits_loops(self) -> bool:
        rows, columns = self.weight.shape
        is_plain = self.weight.is_cpu and self.weight.dtype == self.average.dtype == torch.float32
        is_whole = rows % LANES == columns % LANES == 0 and rows * columns <= _MOST_COMPILED
        is_alike = self.average.shape == self.weight.shape
        return is_plain and is_whole and is_alike and all(map(Tensor.is_contiguous, self))


class Descent(NamedTuple):
    rate: float
    decay: float
    momentum: float
    steps: int

    def move(self, matrices: Sequence[Moving]) -> None:
        compiled, by_shape = list[Moving](), dict[torch.Size, list[Moving]]()
        for one in matrices:
            is_compiled = one.suits_loops and self.steps <= _MOST_COMPILED_STEPS
            (compiled if is_compiled else by_shape.setdefault(one.weight.shape, [])).append(one)
        if compiled:
            self._move_compiled(compiled)
        for alike in by_shape.values():
            self.move_tensors(alike)

    def move_tensors(self, alike: Sequence[Moving]) -> None:
        """For matrices of one shape."""
        weights, gradients, averages = map(list, zip(*alike, strict=True))
        rows, columns = weights[0].shape
        torch._foreach_lerp_(averages, gradients, 1 - self.momentum)
        ahead = torch.stack(torch._foreach_lerp(gradients, averages, self.momentum))  # Nesterov.
        updates = orthogonalise(ahead, self.steps).unbind()
        torch._foreach_mul_(weights, 1 - self.rate * self.decay)
        torch._foreach_add_(weights, updates, alpha=-self.rate * max(1, rows / columns) ** 0.5)

    def _move_compiled(self, matrices: Sequence[Moving]) -> None:
        from sonant.kernels.orthogonal_loops import descend  # Importing numba takes a while.

        rows = [(*one.weight.shape, *map(Tensor.data_ptr, one)) for one in matrices]
        rows.sort(key=lambda row: -min(row[:2]) * row[0] * row[1])  # So the threads end together.
        most = max(2 * row[0] * row[1] + 4 * min(row[:2]) ** 2 for row in rows)
        room = torch.empty(torch.get_num_threads(), most).numpy()
        numbers = map(float, (self.momentum, self.rate, 1 - self.rate * self.decay))
        descend(
            len(rows), 1, np.array(rows), *numbers, np.array([_COEFFICIENTS] * self.steps), room
        )


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:  # (N, rows, columns)
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    is_wide = x.size(1) <= x.size(2)
    for _ in range(steps):
        gram = x @ x.mT if is_wide else x.mT @ x  # The smaller of the two.
        factor = gram.baddbmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        x = factor @ x if is_wide else x @ factor
    return x
