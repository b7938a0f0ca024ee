"""Muon (Jordan et al., 2024): momentum, with each matrix's update made orthogonal.

`torch.optim.Muon` works in bfloat16, one matrix at a time, which is slow on most CPUs. This
one stays in float32 and does all the matrices of a shape at once.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sonant.kernels.orthogonal import orthogonalise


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
                    by_shape.setdefault(matrix.shape, []).append(matrix)
            for matrices in by_shape.values():
                self._step(matrices, group)

    def _step(self, matrices: list[Tensor], group: dict[str, Any]) -> None:
        momentum, lr, (rows, columns) = group["momentum"], group["lr"], matrices[0].shape
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        gradients = [matrix.grad for matrix in matrices if matrix.grad is not None]
        averages = [self.state[matrix]["momentum"] for matrix in matrices]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        directions = torch.stack(torch._foreach_lerp(gradients, averages, momentum))  # Nesterov.
        updates = orthogonalise(directions, group["steps"]).unbind()
        torch._foreach_mul_(matrices, 1 - lr * group["weight_decay"])
        torch._foreach_add_(matrices, updates, alpha=-lr * max(1, rows / columns) ** 0.5)
