"""Learning one recording while disturbing all else as little as can be.

It is a natural-gradient step, with each linear layer's curvature taken as the product of the
covariances of its inputs and of its outputs' gradients on old data (Martens and Grosse, 2015).
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sonant.training.methods.base import PlainUpdate, StepResult, TaskLike
from sonant.utils.schedules import Clocks
from sonant.utils.settings import RawConfig

KFAC_TASK: RawConfig = {"optimizer": {"kind": "sgd", "lr": 0.5}, "augment": {}, "clip_norm": None}
"""The rate is the share of the loss that a step is to take away."""
_DAMPING, _MIN_LINEAR_FRACTION, _MAX_PARAMETERS = 0.03, 0.7, 5e6


def supports_kfac(model: nn.Module) -> bool:
    """Only linear layers move, and their covariances must be quick to invert."""
    total = sum(one.numel() for one in model.parameters())
    linear = sum(one.weight.numel() for one in _linear_layers(model))
    return linear >= _MIN_LINEAR_FRACTION * total and total <= _MAX_PARAMETERS


def _linear_layers(model: nn.Module) -> list[nn.Linear]:
    return [one for one in model.modules() if isinstance(one, nn.Linear)]


class KfacUpdate:
    """An update rule. While it surveys, its updates only measure."""

    def __init__(self) -> None:
        self._covariances: dict[tuple[nn.Module, str], Tensor] = {}
        self._inverses: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def estimate_curvature(self, model: nn.Module) -> Iterator[None]:
        def watch(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            if output.requires_grad:
                self._add_covariance(layer, "in", inputs[0].detach())
                output.register_hook(lambda gradient: self._add_covariance(layer, "out", gradient))

        with ExitStack() as stack:
            for layer in _linear_layers(model):
                stack.enter_context(layer.register_forward_hook(watch))
            yield
        self._inverses = {
            layer: (_damped_inverse(total), _damped_inverse(self._covariances[layer, "in"]))
            for (layer, side), total in self._covariances.items()
            if side == "out" and total.trace() > 0
        }

    def _add_covariance(self, layer: nn.Module, side: str, values: Tensor) -> None:
        rows = values.reshape(-1, values.size(-1)).float()
        self._covariances[layer, side] = rows.T @ rows + self._covariances.get((layer, side), 0)

    def compute_gradients(self, task: TaskLike, clocks: Clocks, outcome: StepResult) -> None:
        PlainUpdate().compute_gradients(task, clocks, outcome)
        loss = sum(
            one.mean_factor * one.weight * float(one.loss.values.sum())
            for one in outcome.pending_losses
        )
        steps, slope = dict[Any, Tensor](), 0.0
        for layer, (left, right) in self._inverses.items():
            if (gradient := layer.get_parameter("weight").grad) is not None:
                steps[layer.weight] = left @ gradient @ right
                slope += float((steps[layer.weight] * gradient).sum())
        task.model.zero_grad()
        for weight, step in steps.items() if slope else ():
            weight.grad = step * (loss / slope)


def _damped_inverse(covariance: Tensor) -> Tensor:
    damping = _DAMPING * covariance.diagonal().mean().clamp(min=1e-20)
    return (covariance + damping * torch.eye(len(covariance))).inverse()
