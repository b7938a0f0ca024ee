"""K-FAC natural-gradient steps, which learn one correction while disturbing little else.

Each linear layer's curvature is approximated by the Kronecker product of two covariances, measured
on old data: that of its inputs, and that of its output gradients (Martens and Grosse, 2015).
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from pydantic import PrivateAttr
from torch import Tensor, nn

from sonant.model.weights import count_parameters
from sonant.training.methods.base import StepResult, TaskLike, UpdateRule
from sonant.utils.schedules import Clocks
from sonant.utils.settings import RawConfig

KFAC_TASK: RawConfig = {"optimizer": {"kind": "sgd", "lr": 0.5}, "augment": {}, "clip_norm": None}
"""Task settings for `KfacUpdate`. The learning rate is the share of the loss to remove per step."""
_DAMPING = 0.03  # Added to a covariance's diagonal, as a share of the diagonal's mean.
_MIN_LINEAR_FRACTION = 0.7  # Of the parameters. Only the weights of linear layers are updated.
_MAX_PARAMETERS = 5e6  # The covariances must be quick to invert.


def supports_kfac(model: nn.Module) -> bool:
    """Return whether the model is small, and consists mostly of linear layers."""
    total = count_parameters(model)
    linear = sum(layer.weight.numel() for layer in _linear_layers(model))
    return linear >= _MIN_LINEAR_FRACTION * total and total <= _MAX_PARAMETERS


def _linear_layers(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


class KfacUpdate(UpdateRule):
    """Preconditions each linear layer's gradient by its inverse curvature.

    No checkpoint could hold its state, so it has no default `kind` by which recipes could name it.
    """

    _inverses: dict[nn.Linear, tuple[Tensor, Tensor]] = PrivateAttr(default_factory=dict)

    @contextmanager
    def estimate_curvature(self, model: nn.Module) -> Iterator[None]:
        """Measure the curvature on the steps taken in this block, which update no weights."""
        input_covs: dict[nn.Linear, Tensor] = {}
        output_covs: dict[nn.Linear, Tensor] = {}

        def add(covariances: dict[nn.Linear, Tensor], layer: nn.Linear, values: Tensor) -> None:
            rows = values.reshape(-1, values.size(-1)).float()
            covariances[layer] = rows.T @ rows + covariances.get(layer, 0)

        def hook(layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            if output.requires_grad:
                add(input_covs, layer, inputs[0].detach())
                output.register_hook(lambda grad: add(output_covs, layer, grad))

        with ExitStack() as stack:
            for layer in _linear_layers(model):
                stack.enter_context(layer.register_forward_hook(hook))
            yield
        for layer, output_cov in output_covs.items():
            if output_cov.trace() > 0:
                self._inverses[layer] = _invert(output_cov), _invert(input_covs[layer])

    def compute_gradients(self, task: TaskLike, clocks: Clocks, result: StepResult) -> None:
        """Set each linear layer's gradient to its natural gradient.

        It is scaled so that, to first order, a step with a learning rate of 1 zeroes the loss.
        """
        task.forward_backward(task.next_batch(clocks, result), result, 1.0)
        pending = result.pending_losses
        loss = sum(p.mean_factor * p.weight * float(p.loss.values.sum()) for p in pending)
        directions, slope = {}, 0.0
        for layer, (output_inverse, input_inverse) in self._inverses.items():
            if layer.weight.grad is not None:
                directions[layer] = output_inverse @ layer.weight.grad @ input_inverse
                slope += float((directions[layer] * layer.weight.grad).sum())
        task.model.zero_grad()
        if slope:
            for layer, direction in directions.items():
                layer.weight.grad = direction * (loss / slope)


def _invert(covariance: Tensor) -> Tensor:
    """Return the inverse of a covariance matrix, after damping it."""
    damping = _DAMPING * covariance.diagonal().mean().clamp(min=1e-20)
    return (covariance + damping * torch.eye(len(covariance))).inverse()
