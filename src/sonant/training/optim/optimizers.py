"""Muon's step: along a direction whose singular values are all pushed towards 1, by a quintic
Newton-Schulz iteration.

Muon (Jordan et al., 2024): momentum, with each matrix's update made orthogonal.

`torch.optim.Muon` works in bfloat16, one matrix at a time, which is slow on most CPUs. This
one stays in float32 and does many at once.

The kinds of optimiser.

The numbers in which training multiplies matrices.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn, optim

from sonant.kernels import LANES
from sonant.utils.schedules import ScheduledFloat
from sonant.utils.settings import Component

_LINEAR, _CUBIC, _QUINTIC = _COEFFICIENTS = 3.4445, -4.775, 2.0315
_MAX_KERNEL_SIZE = 400_000  # Elements. The loops need a matrix to stay in a core's cache,
_MAX_KERNEL_STEPS = 5  # and their rounding errors grow with every step.


class MuonParam(NamedTuple):
    weight: Tensor
    grad: Tensor
    momentum: Tensor
    """Of the gradients so far."""

    @property
    def can_use_kernel(self) -> bool:
        rows, columns = self.weight.shape
        is_plain = self.weight.is_cpu and self.weight.dtype == self.momentum.dtype == torch.float32
        is_whole = rows % LANES == columns % LANES == 0 and rows * columns <= _MAX_KERNEL_SIZE
        is_alike = self.momentum.shape == self.weight.shape
        return is_plain and is_whole and is_alike and all(map(Tensor.is_contiguous, self))


class MuonUpdate(NamedTuple):
    lr: float
    weight_decay: float
    momentum: float
    ns_steps: int

    def apply(self, matrices: Sequence[MuonParam]) -> None:
        compiled, by_shape = list[MuonParam](), dict[torch.Size, list[MuonParam]]()
        for one in matrices:
            is_compiled = one.can_use_kernel and self.ns_steps <= _MAX_KERNEL_STEPS
            (compiled if is_compiled else by_shape.setdefault(one.weight.shape, [])).append(one)
        if compiled:
            self._apply_kernel(compiled)
        for alike in by_shape.values():
            self.apply_torch(alike)

    def apply_torch(self, alike: Sequence[MuonParam]) -> None:
        """For matrices of one shape."""
        weights, gradients, averages = map(list, zip(*alike, strict=True))
        rows, columns = weights[0].shape
        torch._foreach_lerp_(averages, gradients, 1 - self.momentum)
        ahead = torch.stack(torch._foreach_lerp(gradients, averages, self.momentum))  # Nesterov.
        updates = newton_schulz(ahead, self.ns_steps).unbind()
        torch._foreach_mul_(weights, 1 - self.lr * self.weight_decay)
        torch._foreach_add_(weights, updates, alpha=-self.lr * max(1, rows / columns) ** 0.5)

    def _apply_kernel(self, matrices: Sequence[MuonParam]) -> None:
        from sonant.kernels.muon import muon_step  # Importing numba takes a while.

        rows = [(*one.weight.shape, *map(Tensor.data_ptr, one)) for one in matrices]
        rows.sort(key=lambda row: -min(row[:2]) * row[0] * row[1])  # So the threads end together.
        most = max(2 * row[0] * row[1] + 4 * min(row[:2]) ** 2 for row in rows)
        room = torch.empty(torch.get_num_threads(), most).numpy()
        numbers = map(float, (self.momentum, self.lr, 1 - self.lr * self.weight_decay))
        muon_step(
            len(rows), 1, np.array(rows), *numbers, np.array([_COEFFICIENTS] * self.ns_steps), room
        )


def newton_schulz(matrices: Tensor, steps: int) -> Tensor:  # (N, rows, columns)
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    is_wide = x.size(1) <= x.size(2)
    for _ in range(steps):
        gram = x @ x.mT if is_wide else x.mT @ x  # The smaller of the two.
        factor = gram.baddbmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        x = factor @ x if is_wide else x @ factor
    return x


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
            descent = MuonUpdate(
                group["lr"], group["weight_decay"], group["momentum"], group["steps"]
            )
            descent.apply(
                [MuonParam(one, one.grad, self.state[one]["momentum"]) for one in matrices]
            )


LearningRate = Annotated[float, Field(ge=0, le=1e9)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Component):
    """The rate, the decay and any `eps` are set again before every update."""

    lr: LearningRate = 1e-3
    weight_decay: ScheduledFloat = 0.0
    per_fan_in: bool = False
    """Divide each layer's rate by the number of inputs to one of its outputs."""

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        """Optimisers that cover `parameters` between them. A parameter group may hold
        `lr_scale` and `decay_scale`, which multiply the rate and the decay."""
        raise NotImplementedError


class SgdSettings(OptimizerSettings):
    """Stochastic gradient descent."""

    kind: str = "sgd"
    lr: LearningRate = 0.1
    momentum: Fraction = 0.0
    nesterov: bool = False

    @model_validator(mode="after")
    def _check_nesterov(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs momentum. Add momentum: 0.9.")
        return self

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        return [optim.SGD(parameters.values(), momentum=self.momentum, nesterov=self.nesterov)]


class AdamSettings(OptimizerSettings):
    """Adam."""

    kind: str = "adam"
    lr: LearningRate = 3e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    eps: ScheduledFloat = 1e-8
    amsgrad: bool = False

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        return [optim.Adam(parameters.values(), betas=self.betas, amsgrad=self.amsgrad, fused=True)]


class AdamWSettings(AdamSettings):
    """Adam with decoupled weight decay."""

    kind: str = "adamw"
    weight_decay: ScheduledFloat = 0.01

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        return [
            optim.AdamW(parameters.values(), betas=self.betas, amsgrad=self.amsgrad, fused=True)
        ]


class AdadeltaSettings(OptimizerSettings):
    """Adadelta."""

    kind: str = "adadelta"
    lr: LearningRate = 1.0
    rho: Fraction = 0.95
    eps: ScheduledFloat = 1e-6

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        return [optim.Adadelta(parameters.values(), rho=self.rho)]


class AdagradSettings(OptimizerSettings):
    """Adagrad."""

    kind: str = "adagrad"
    lr: LearningRate = 0.01
    eps: ScheduledFloat = 1e-10

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        return [optim.Adagrad(parameters.values())]


class RmsPropSettings(OptimizerSettings):
    """RMSProp."""

    kind: str = "rmsprop"
    alpha: Fraction = 0.99
    momentum: Fraction = 0.0
    eps: ScheduledFloat = 1e-8

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        return [optim.RMSprop(parameters.values(), alpha=self.alpha, momentum=self.momentum)]


class MuonSettings(OptimizerSettings):
    """Muon for the hidden weight matrices, and Adam without decay for everything else."""

    kind: str = "muon"
    lr: LearningRate = 0.015
    weight_decay: ScheduledFloat = 0.02
    momentum: Fraction = 0.9
    steps: PositiveInt = 4
    """Of the Newton-Schulz iteration."""
    adam_scale: PositiveFloat = 0.3
    """Adam's rate, as a multiple of `lr`."""

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        matrices = [one for name, one in parameters.items() if _is_hidden_matrix(name, one)]
        others = [one for name, one in parameters.items() if not _is_hidden_matrix(name, one)]
        built: list[optim.Optimizer] = []
        if matrices:
            built.append(Muon(matrices, self.momentum, self.steps))
        if others:
            group = {"params": others, "lr_scale": self.adam_scale, "decay_scale": 0.0}
            built.append(optim.AdamW([group], betas=(0.9, 0.98), fused=True))
        return built


def _is_hidden_matrix(name: str, parameter: nn.Parameter) -> bool:
    """Layers with a row for each token are left out: name them `output` or `embedding`."""
    *_, module, attribute = f".{name}".split(".")
    is_weight = parameter.ndim == 2 and attribute.startswith("weight")
    return is_weight and module not in ("output", "embedding")


Precision = Literal["float32", "bfloat16", "float16"]
_INIT_SCALE = 4096.0
_MIN_SCALE, _GROWTH_LIMIT, _GROWTH_INTERVAL = 2**-10, 32_000, 2000


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, precision))


def best_gpu_precision() -> Precision:
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


@dataclass
class LossScaler:
    """Multiplies a task's loss, so that float16 does not round its small gradients to zero."""

    value: float = _INIT_SCALE
    good_steps: float = 0
    """Updates since it changed."""

    def back_off(self) -> bool:
        """Whether there is any point in trying again."""
        self.value, self.good_steps = self.value / 2, 0
        return self.value >= _MIN_SCALE

    def record_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps >= _GROWTH_INTERVAL and self.value < _GROWTH_LIMIT:
            self.value, self.good_steps = 2 * self.value, 0
