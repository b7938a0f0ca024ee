"""Muon, and the Adam that goes with it for the parameters that are not hidden weight matrices.

Neither derives from `torch.optim.Optimizer`, which imports PyTorch's compiler. That takes about as
long as importing PyTorch itself, and every run would wait for it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from sonant.kernels import LANES

_NS_COEFFICIENTS = 3.4445, -4.775, 2.0315  # Of x, x³ and x⁵ in Muon's Newton-Schulz iteration.
_ADAM_BETAS, _ADAM_EPS = (0.9, 0.98), 1e-8
_MAX_ADAM_NUMEL = 400_000  # Adam's CPU kernel runs on one thread, so PyTorch takes any more.
_MAX_KERNEL_NUMEL = 400_000  # Muon's CPU kernel needs a matrix to fit in one core's cache.
_MAX_KERNEL_STEPS = 5  # The kernel's rounding errors grow with every Newton-Schulz step.


class _Optimizer:
    """Holds one group of parameters and their state, as a PyTorch optimiser does."""

    def __init__(self, parameters: Iterable[Tensor], **options: Any) -> None:
        self.defaults: dict[str, Any] = {"lr": 0.0, "weight_decay": 0.0, **options}
        self.param_groups = [{"params": list(parameters), **self.defaults}]
        self.state = defaultdict[Tensor, Any](dict)

    def _with_gradients(self) -> list[Any]:
        return [param for param in self.param_groups[0]["params"] if param.grad is not None]


class AuxiliaryAdam(_Optimizer):
    """Adam with no weight decay, whose learning rate is `lr_scale` times that of Muon."""

    def __init__(self, parameters: Iterable[Tensor], lr_scale: float) -> None:
        super().__init__(parameters, lr_scale=lr_scale, fused=True)

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient."""
        params = self._with_gradients()
        states = [self.state[param] for param in params]
        for param, state in zip(params, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
                state["exp_avg"], state["exp_avg_sq"] = map(torch.zeros_like, (param, param))
        keys = "exp_avg", "exp_avg_sq", "step"
        means, squares, steps = ([state[key] for state in states] for key in keys)
        grads, lr = [param.grad for param in params], float(self.param_groups[0]["lr"])
        if params and params[0].is_cpu and sum(map(Tensor.numel, params)) <= _MAX_ADAM_NUMEL:
            from sonant.kernels.optim import adam_step, address_table, are_plain

            is_sized = [*map(Tensor.numel, means + squares)] == [*map(Tensor.numel, params * 2)]
            if is_sized and are_plain(params + grads + means + squares + steps):
                table = address_table(params, grads, means, squares, steps)
                adam_step(table, lr, *_ADAM_BETAS, _ADAM_EPS)
                return
        adam(
            *(params, grads, means, squares, [], steps),
            fused=True,
            amsgrad=False,
            beta1=_ADAM_BETAS[0],
            beta2=_ADAM_BETAS[1],
            lr=lr,
            weight_decay=0.0,
            eps=_ADAM_EPS,
            maximize=False,
        )


class Muon(_Optimizer):
    """Muon (Jordan et al., 2024): Nesterov momentum, with each matrix's update orthogonalised.

    `torch.optim.Muon` works in bfloat16, one matrix at a time, which is slow on most CPUs. This
    version stays in float32, and updates many matrices at once.
    """

    def __init__(self, matrices: Iterable[Tensor], momentum: float, steps: int) -> None:
        super().__init__(matrices, momentum=momentum, steps=steps)

    @torch.no_grad()
    def step(self) -> None:
        """Update the matrices that have a gradient."""
        group, params = self.param_groups[0], []
        for matrix in self._with_gradients():
            state = self.state[matrix]
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            params.append(MuonParam(matrix, matrix.grad, state["momentum"]))
        rule = MuonUpdate(group["lr"], group["weight_decay"], group["momentum"], group["steps"])
        rule.apply(params)


class MuonParam(NamedTuple):
    """A weight matrix, with its gradient and the moving average of its gradients."""

    weight: Tensor
    grad: Tensor
    momentum: Tensor

    @property
    def can_use_kernel(self) -> bool:
        """Whether the CPU kernel, which reads raw memory in whole SIMD vectors, can update it."""
        rows, columns = self.weight.shape
        is_float = self.weight.is_cpu and self.weight.dtype == self.momentum.dtype == torch.float32
        fits = rows % LANES == columns % LANES == 0 and rows * columns <= _MAX_KERNEL_NUMEL
        is_same_shape = self.momentum.shape == self.weight.shape
        return is_float and fits and is_same_shape and all(map(Tensor.is_contiguous, self))


class MuonUpdate(NamedTuple):
    """One Muon step with fixed hyperparameters, in PyTorch or in the fused CPU kernel."""

    lr: float
    weight_decay: float
    momentum: float
    ns_steps: int

    def apply(self, params: Sequence[MuonParam]) -> None:
        """Update the weights and their momenta in place, with the kernel wherever it applies."""
        for_kernel, by_shape = [], defaultdict(list)
        for param in params:
            if param.can_use_kernel and self.ns_steps <= _MAX_KERNEL_STEPS:
                for_kernel.append(param)
            else:
                by_shape[param.weight.shape].append(param)
        if for_kernel:
            self._apply_kernel(for_kernel)
        for same_shape in by_shape.values():
            self.apply_torch(same_shape)

    def apply_torch(self, params: Sequence[MuonParam]) -> None:
        """Update matrices that all have one shape, as a batch."""
        weights, grads, momenta = map(list, zip(*params, strict=True))
        rows, columns = weights[0].shape
        torch._foreach_lerp_(momenta, grads, 1 - self.momentum)
        nesterov = torch.stack(torch._foreach_lerp(grads, momenta, self.momentum))
        updates = newton_schulz(nesterov, self.ns_steps).unbind()
        torch._foreach_mul_(weights, 1 - self.lr * self.weight_decay)
        torch._foreach_add_(weights, updates, alpha=-self.lr * max(1, rows / columns) ** 0.5)

    def _apply_kernel(self, params: Sequence[MuonParam]) -> None:
        from sonant.kernels.muon import muon_step  # Importing numba takes a while.

        # A job is a matrix's rows and columns, and the addresses of its three tensors. The
        # costliest go first, so that the threads finish together.
        jobs = [(*param.weight.shape, *map(Tensor.data_ptr, param)) for param in params]
        jobs.sort(key=lambda job: -min(job[:2]) * job[0] * job[1])
        scratch_size = max(2 * job[0] * job[1] + 4 * min(job[:2]) ** 2 for job in jobs)
        scratch = torch.empty(torch.get_num_threads(), scratch_size).numpy()
        scalars = map(float, (self.momentum, self.lr, 1 - self.lr * self.weight_decay))
        coefficients = np.array([_NS_COEFFICIENTS] * self.ns_steps)
        muon_step(len(jobs), 1, np.array(jobs), *scalars, coefficients, scratch)


def newton_schulz(matrices: Tensor, steps: int) -> Tensor:
    """Push the singular values of each of the (N, rows, columns) matrices towards 1."""
    linear, cubic, quintic = _NS_COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    is_wide = x.size(1) <= x.size(2)
    for _ in range(steps):
        gram = x @ x.mT if is_wide else x.mT @ x  # The smaller of the two Gram matrices.
        factor = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        x = factor @ x if is_wide else x @ factor
    return x
