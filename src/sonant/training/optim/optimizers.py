"""The optimisers that a recipe can name, and mixed precision."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import nn, optim

from sonant.training.optim.muon import AuxiliaryAdam, Muon
from sonant.utils.schedules import ScheduledFloat
from sonant.utils.settings import Component, RawConfig

LearningRate = Annotated[float, Field(ge=0, le=1e9)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
NamedParams = Mapping[str, nn.Parameter]
Optimizer = optim.Optimizer | Muon | AuxiliaryAdam
Precision = Literal["float32", "bfloat16", "float16"]

_MIN_LOSS_SCALE = 2**-10
_LOSS_SCALE_GROWTH_LIMIT = 32_000  # A scale at or above this is not doubled again.
_LOSS_SCALE_GROWTH_INTERVAL = 2000  # The steps without an overflow before the scale doubles.


class OptimizerSettings(Component):
    """An optimiser. Its learning rate, weight decay and `eps` are set anew before every update."""

    lr: LearningRate = 1e-3
    """The peak learning rate, which the task's `schedule` multiplies."""
    weight_decay: ScheduledFloat = 0.0
    """The coefficient of weight decay, which is added to the gradient as an L2 penalty."""
    per_fan_in: bool = False
    """Divide each layer's learning rate by its fan-in, the number of inputs to one output."""

    def propose_defaults(self, width: int, updates: float) -> RawConfig:
        """Propose its own settings for training an encoder of this width for this many updates.

        The plan asks only if the recipe gives no `lr`.
        """
        return {}

    def finetuning_defaults(self, muon_lr: float) -> RawConfig:
        """Propose the same for the new layers over a pretrained encoder, which suit `muon_lr`."""
        return {}

    def build(self, parameters: NamedParams) -> list[Optimizer]:
        """Return PyTorch optimisers that between them cover `parameters`.

        A parameter group may hold `lr_scale` and `decay_scale`, which multiply its learning rate
        and its weight decay.
        """
        raise NotImplementedError


class SgdSettings(OptimizerSettings):
    """Stochastic gradient descent."""

    kind: str = "sgd"
    lr: LearningRate = 0.1
    momentum: Fraction = 0.0
    """The share of the previous step that is added to the next, or 0 for no momentum."""
    nesterov: bool = False
    """Use Nesterov momentum."""

    @model_validator(mode="after")
    def _check_nesterov(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs momentum. Add momentum: 0.9.")
        return self

    def build(self, parameters: NamedParams) -> list[Optimizer]:
        return [optim.SGD(parameters.values(), momentum=self.momentum, nesterov=self.nesterov)]


class AdamSettings(OptimizerSettings):
    """Adam, with any weight decay added to the gradient as an L2 penalty."""

    kind: str = "adam"
    lr: LearningRate = 3e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    """The decay factors of the moving averages of the gradient and of its square."""
    eps: ScheduledFloat = 1e-8
    """A small number added to the denominator, for numerical stability."""
    amsgrad: bool = False
    """Use AMSGrad, which divides by the largest second moment so far."""

    def build(self, parameters: NamedParams) -> list[Optimizer]:
        return [optim.Adam(parameters.values(), betas=self.betas, amsgrad=self.amsgrad, fused=True)]


class AdamWSettings(AdamSettings):
    """AdamW: Adam with decoupled weight decay."""

    kind: str = "adamw"
    weight_decay: ScheduledFloat = 0.01
    """Decoupled weight decay: each update shrinks the weights by this times the learning rate."""

    def build(self, parameters: NamedParams) -> list[Optimizer]:
        params = parameters.values()
        return [optim.AdamW(params, betas=self.betas, amsgrad=self.amsgrad, fused=True)]


class AdadeltaSettings(OptimizerSettings):
    """Adadelta, which scales each step by the ratio of recent steps to recent gradients."""

    kind: str = "adadelta"
    lr: LearningRate = 1.0
    """A factor on the step that Adadelta chooses, which the task's `schedule` multiplies."""
    rho: Fraction = 0.95
    """The decay factor of the moving averages of the squared gradients and steps."""
    eps: ScheduledFloat = 1e-6
    """A small number added to the denominator, for numerical stability."""

    def build(self, parameters: NamedParams) -> list[Optimizer]:
        return [optim.Adadelta(parameters.values(), rho=self.rho)]


class AdagradSettings(OptimizerSettings):
    """Adagrad, which divides each step by the root of the sum of all the squared gradients."""

    kind: str = "adagrad"
    lr: LearningRate = 0.01
    eps: ScheduledFloat = 1e-10
    """A small number added to the denominator, for numerical stability."""

    def build(self, parameters: NamedParams) -> list[Optimizer]:
        return [optim.Adagrad(parameters.values())]


class RmsPropSettings(OptimizerSettings):
    """RMSProp, which divides each step by the root of a moving average of squared gradients."""

    kind: str = "rmsprop"
    alpha: Fraction = 0.99
    """The decay factor of the moving average of the squared gradients."""
    momentum: Fraction = 0.0
    """The share of the previous step that is added to the next, or 0 for no momentum."""
    eps: ScheduledFloat = 1e-8
    """A small number added to the denominator, for numerical stability."""

    def build(self, parameters: NamedParams) -> list[Optimizer]:
        return [optim.RMSprop(parameters.values(), alpha=self.alpha, momentum=self.momentum)]


class MuonSettings(OptimizerSettings):
    """Muon for the hidden weight matrices, and Adam without weight decay for everything else."""

    kind: str = "muon"
    lr: LearningRate = 0.015
    """The peak learning rate of the hidden weight matrices, which the task's `schedule` multiplies.
    The plan sets it from the encoder's width and the length of the run."""
    weight_decay: ScheduledFloat = 0.02
    """Decoupled weight decay, of the hidden weight matrices only. The plan sets it with `lr`."""
    momentum: Fraction = 0.9
    """The decay factor of the moving average of gradients, for Muon's Nesterov momentum."""
    steps: PositiveInt = 4
    """The number of Newton-Schulz iterations that orthogonalise each update."""
    adam_scale: PositiveFloat = 0.3
    """Adam's learning rate, as a multiple of `lr`."""

    def propose_defaults(self, width: int, updates: float) -> RawConfig:
        """Wider encoders and longer runs get lower learning rates. The formulas are empirical."""
        updates = max(updates, 2000)
        lr = 0.023 * (96 / max(width, 80)) ** 0.5 * (2000 / updates) ** 0.15
        decay_updates = 10 * math.sqrt(updates)  # The time scale on which weight decay acts.
        return {"lr": round(lr, 4), "weight_decay": round(1 / (lr * decay_updates), 3)}

    def finetuning_defaults(self, muon_lr: float) -> RawConfig:
        return {"lr": muon_lr}

    def build(self, parameters: NamedParams) -> list[Optimizer]:
        matrices = [param for name, param in parameters.items() if _is_hidden_matrix(name, param)]
        others = [param for name, param in parameters.items() if not _is_hidden_matrix(name, param)]
        optimizers: list[Optimizer] = []
        if matrices:
            optimizers.append(Muon(matrices, self.momentum, self.steps))
        if others:
            optimizers.append(AuxiliaryAdam(others, self.adam_scale))
        return optimizers


def _is_hidden_matrix(name: str, param: nn.Parameter) -> bool:
    """Muon skips layers with a row for each token, which must be named `output` or `embedding`."""
    *_, module, attribute = f".{name}".split(".")
    is_weight = param.ndim == 2 and attribute.startswith("weight")
    return is_weight and module not in ("output", "embedding")


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    """Return a context for mixed precision, which does nothing for float32."""
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, precision))


def best_gpu_precision() -> Precision:
    """Return bfloat16 if the GPU has it in hardware, and otherwise float16."""
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


@dataclass
class LossScaler:
    """Dynamic loss scaling, so that float16 does not round small gradients to zero.

    `torch.amp.GradScaler` does not serve here. It drops a batch that overflows, where a task
    retries it. It has no bounds on the scale, and it waits for the GPU once for each optimiser,
    although the gradient norm already shows an overflow.
    """

    value: float = 4096.0
    good_steps: float = 0
    """The number of steps since the scale last changed."""

    def back_off(self) -> bool:
        """Halve the scale after an overflow, and return whether it is still worth retrying."""
        self.value, self.good_steps = self.value / 2, 0
        return self.value >= _MIN_LOSS_SCALE

    def record_good_step(self) -> None:
        """Count a step without an overflow, and double the scale after enough of them."""
        self.good_steps += 1
        if self.good_steps >= _LOSS_SCALE_GROWTH_INTERVAL and self.value < _LOSS_SCALE_GROWTH_LIMIT:
            self.value, self.good_steps = 2 * self.value, 0
