"""First-order MAML (Finn et al., 2017): meta-learning weights that adapt quickly to a new group."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from sonant.corpus.batch import Batch
from sonant.model.file_format import is_quantized
from sonant.training.methods.base import StepResult, TaskLike, UpdateRule
from sonant.utils.schedules import Clocks


class MamlUpdate(UpdateRule):
    """First-order MAML. For each group in a batch, it adapts the model on the support set, takes
    the gradient of the query set, and restores the weights. The optimiser gets the mean gradient.
    """

    kind: str = "meta"
    needs_groups: ClassVar[bool] = True

    lr: NonNegativeFloat = 0.03
    """The learning rate of SGD in the inner loop."""
    steps: PositiveInt = 1
    """The number of inner SGD steps on each support set."""
    clip_norm: PositiveFloat | None = None
    """The largest norm that a gradient may have in the inner loop."""

    def compute_gradients(self, task: TaskLike, clocks: Clocks, result: StepResult) -> None:
        for _ in range(task.accumulate):
            for support, query, weight in task.next_episodes(clocks, result):
                with self.adapted_to(task, support, result):
                    task.forward_backward(query, result, weight / task.accumulate)

    @contextmanager
    def adapted_to(
        self, task: TaskLike, support: Batch | None, result: StepResult
    ) -> Iterator[None]:
        """Adapt the model to `support` inside the block, and then restore its weights and buffers.

        The support set leaves no gradient behind.
        """
        tensors = [
            tensor.detach()
            for tensor in task.model.state_dict(keep_vars=True).values()
            if tensor.requires_grad
            or not (isinstance(tensor, torch.nn.Parameter) or is_quantized(tensor))
        ]
        originals = [tensor.clone() for tensor in tensors]
        try:
            if support:
                for _ in range(self.steps):
                    self._inner_step(task, support, result)
            yield
        finally:
            torch._foreach_copy_(tensors, originals)

    def _inner_step(self, task: TaskLike, support: Batch, result: StepResult) -> None:
        """Take one SGD step on the support set, keeping the outer gradients accumulated so far."""
        outer_grads = {param: param.grad for param in task.model.parameters()}
        task.model.zero_grad()
        with torch.enable_grad():
            task.forward_backward(support, result, 1, is_support=True)
        inner_grads = {param: param.grad for param in outer_grads if param.grad is not None}
        for param, grad in outer_grads.items():
            param.grad = grad
        if not inner_grads:
            return
        grads = list(inner_grads.values())
        with result.timed("backward"), torch.no_grad():
            if self.clip_norm:
                norm = torch.nn.utils.get_total_norm(grads) / task.loss_scale
                torch._foreach_mul_(grads, (self.clip_norm / norm).clamp(max=1))
            torch._foreach_add_(list(inner_grads), grads, alpha=-self.lr / task.loss_scale)
