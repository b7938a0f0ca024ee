"""Muon (Jordan et al., 2024): momentum, with each matrix's update made orthogonal.

`torch.optim.Muon` works in bfloat16, one matrix at a time, which is slow on most CPUs. This
one stays in float32 and does many at once.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sonant.kernels.orthogonal import Descent, Moving


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], momentum: float, steps: int) -> None:
        defaults = {"lr": 0.0, "weight_decay": 0.0, "momentum": momentum, "steps": steps}
        super().__init__(matrices, defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices = [one for one in group["params"] if one.grad is not None]
            for one in matrices:
                if not self.state[one]:
                    self.state[one]["momentum"] = torch.zeros_like(one)
            descent = Descent(group["lr"], group["weight_decay"], group["momentum"], group["steps"])
            descent.move([Moving(one, one.grad, self.state[one]["momentum"]) for one in matrices])
