"""The kinds of optimiser."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import nn, optim

from sonant.schedules import Scheduled
from sonant.settings import Component
from sonant.training.muon import Muon

Rate = Annotated[float, Field(ge=0, le=1e9)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Component):
    """The rate, the decay and any `eps` are set again before every update."""

    lr: Rate = 1e-3
    weight_decay: Scheduled = 0.0
    per_fan_in: bool = False
    """Divide each layer's rate by the number of inputs to one of its outputs."""

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        """Optimisers that cover `parameters` between them. A parameter group may hold
        `lr_scale` and `decay_scale`, which multiply the rate and the decay."""
        raise NotImplementedError


class Sgd(OptimizerSettings):
    """Stochastic gradient descent."""

    kind: str = "sgd"
    lr: Rate = 0.1
    momentum: Fraction = 0.0
    nesterov: bool = False

    @model_validator(mode="after")
    def _check_nesterov(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs momentum. Add momentum: 0.9.")
        return self

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        return [optim.SGD(parameters.values(), momentum=self.momentum, nesterov=self.nesterov)]


class Adam(OptimizerSettings):
    """Adam."""

    kind: str = "adam"
    lr: Rate = 3e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    eps: Scheduled = 1e-8
    amsgrad: bool = False

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        return [optim.Adam(parameters.values(), betas=self.betas, amsgrad=self.amsgrad, fused=True)]


class AdamW(Adam):
    """Adam with decoupled weight decay."""

    kind: str = "adamw"
    weight_decay: Scheduled = 0.01

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        return [
            optim.AdamW(parameters.values(), betas=self.betas, amsgrad=self.amsgrad, fused=True)
        ]


class Adadelta(OptimizerSettings):
    """Adadelta."""

    kind: str = "adadelta"
    lr: Rate = 1.0
    rho: Fraction = 0.95
    eps: Scheduled = 1e-6

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        return [optim.Adadelta(parameters.values(), rho=self.rho)]


class Adagrad(OptimizerSettings):
    """Adagrad."""

    kind: str = "adagrad"
    lr: Rate = 0.01
    eps: Scheduled = 1e-10

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        return [optim.Adagrad(parameters.values())]


class RmsProp(OptimizerSettings):
    """RMSProp."""

    kind: str = "rmsprop"
    alpha: Fraction = 0.99
    momentum: Fraction = 0.0
    eps: Scheduled = 1e-8

    def build(self, parameters: Mapping[str, nn.Parameter]) -> list[optim.Optimizer]:
        return [optim.RMSprop(parameters.values(), alpha=self.alpha, momentum=self.momentum)]


class MuonSettings(OptimizerSettings):
    """Muon for the hidden weight matrices, and Adam without decay for everything else."""

    kind: str = "muon"
    lr: Rate = 0.015
    weight_decay: Scheduled = 0.02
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
