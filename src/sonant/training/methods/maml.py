"""First-order MAML (Finn et al., 2017): learning weights from which a group is quickly learned."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from sonant.corpus.batch import Batch
from sonant.training.methods.base import StepResult, TaskLike, UpdateRule
from sonant.utils.schedules import Clocks


class MamlUpdate(UpdateRule):
    """For each group of a batch: adapt on its support, take the gradient of its query there, and
    go back. The task's optimiser gets the mean of those gradients."""

    kind: str = "meta"
    needs_groups: ClassVar[bool] = True

    lr: NonNegativeFloat = 0.03
    """Of the inner SGD."""
    steps: PositiveInt = 1
    """Of SGD on each support."""
    clip_norm: PositiveFloat | None = None
    """Of each inner gradient."""

    def compute_gradients(self, task: TaskLike, clocks: Clocks, outcome: StepResult) -> None:
        for _ in range(task.accumulate):
            for support, query, share in task.next_episodes(clocks, outcome):
                with self.adapted_to(task, support, outcome):
                    task.forward_backward(query, outcome, share / task.accumulate)

    @contextmanager
    def adapted_to(
        self, task: TaskLike, support: Batch | None, outcome: StepResult
    ) -> Iterator[None]:
        """Afterwards every weight and buffer is as it was. No gradient is left by the support."""
        state = task.model.state_dict()
        kept = {name: one.clone() for name, one in state.items()}
        try:
            for _ in range(self.steps if support else 0):
                assert support
                self._inner_step(task, support, outcome)
            yield
        finally:
            torch._foreach_copy_(list(state.values()), list(kept.values()))

    def _inner_step(self, task: TaskLike, support: Batch, outcome: StepResult) -> None:
        outer = {one: one.grad for one in task.model.parameters()}
        task.model.zero_grad()
        with torch.enable_grad():
            task.forward_backward(support, outcome, 1, is_support=True)
        inner = {one: one.grad for one in outer if one.grad is not None}
        for one, gradient in outer.items():
            one.grad = gradient
        if not (gradients := list(inner.values())):
            return
        with outcome.timed("backward"), torch.no_grad():
            if self.clip_norm:
                norm = torch.nn.utils.get_total_norm(gradients) / task.loss_scale
                torch._foreach_mul_(gradients, (self.clip_norm / norm).clamp(max=1))
            torch._foreach_add_(list(inner), gradients, alpha=-self.lr / task.loss_scale)
