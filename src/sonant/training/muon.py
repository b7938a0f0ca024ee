"""Muon (Jordan et al., 2024): momentum, with each matrix's update made orthogonal.

`torch.optim.Muon` works in bfloat16, one matrix at a time, which is slow on most CPUs. This
one stays in float32 and does all the matrices of a shape at once.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:  # (N, rows, columns), rows ≤ columns
    """Push every singular value towards 1, by a quintic Newton-Schulz iteration."""
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], momentum: float, steps: int) -> None:
        defaults = {"lr": 0.0, "weight_decay": 0.0, "momentum": momentum, "steps": steps}
        super().__init__(matrices, defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape: dict[tuple[int, ...], list[Tensor]] = {}
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape.setdefault(tuple(sorted(matrix.shape)), []).append(matrix)
            for shape, matrices in by_shape.items():
                self._step(matrices, shape, group)

    def _step(self, matrices: list[Tensor], shape: tuple[int, ...], group: dict[str, Any]) -> None:
        momentum, lr = group["momentum"], group["lr"]
        directions = matrices[0].new_empty(len(matrices), *shape)
        for matrix, direction in zip(matrices, directions, strict=True):
            state, gradient = self.state[matrix], matrix.grad
            assert gradient is not None
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            state["momentum"].lerp_(gradient, 1 - momentum)
            _like(matrix, direction).copy_(gradient.lerp(state["momentum"], momentum))  # Nesterov.
        for matrix, update in zip(matrices, orthogonalise(directions, group["steps"]), strict=True):
            scale = max(1, matrix.size(0) / matrix.size(1)) ** 0.5
            matrix.mul_(1 - lr * group["weight_decay"]).sub_(
                _like(matrix, update), alpha=lr * scale
            )


def _like(matrix: Tensor, wide: Tensor) -> Tensor:
    return wide if wide.shape == matrix.shape else wide.T
