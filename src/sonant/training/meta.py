"""First-order MAML (Finn et al., 2017): learning weights from which a group is quickly learned."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from sonant.corpus.batching import Batch
from sonant.schedules import Clocks
from sonant.training.updates import Learner, Outcome, UpdateRule


class Meta(UpdateRule):
    """For each group of a batch: adapt on its support, take the gradient of its query there, and
    go back. The task's optimiser gets the mean of those gradients."""

    kind: str = "meta"
    needs_groups: ClassVar[bool] = True

    lr: NonNegativeFloat = 0.03
    """Of the inner SGD."""
    steps: PositiveInt = 1
    clip_norm: PositiveFloat | None = None
    """Of each inner gradient."""

    def find_gradients(self, task: Learner, clocks: Clocks, outcome: Outcome) -> None:
        for _ in range(task.accumulate):
            episodes = task.next_episodes(clocks, outcome)
            for support, query in episodes:
                with self.adapted(task, support, outcome):
                    loss = task.loss(query, outcome, 1 / (task.accumulate * len(episodes)))
                    outcome.backward(loss)

    @contextmanager
    def adapted(self, task: Learner, support: Batch | None, outcome: Outcome) -> Iterator[None]:
        """Afterwards every weight and buffer is as it was. No gradient is left by the support."""
        state = task.model.state_dict()
        kept = {name: one.clone() for name, one in state.items()}
        try:
            for _ in range(self.steps if support else 0):
                assert support
                self._step(task, support, outcome)
            yield
        finally:
            torch._foreach_copy_(list(state.values()), list(kept.values()))

    def _step(self, task: Learner, support: Batch, outcome: Outcome) -> None:
        learning = [one for one in task.model.parameters() if one.requires_grad]
        inner = Outcome(seconds=outcome.seconds, not_finite=outcome.not_finite)
        with torch.enable_grad():
            loss = task.loss(support.rows(range(len(support.examples))), inner, 1, is_support=True)
        if not loss.requires_grad:
            return
        with outcome.timing("backward"), torch.no_grad():
            found = zip(
                learning, torch.autograd.grad(loss, learning, allow_unused=True), strict=True
            )
            weights, gradients = zip(*(pair for pair in found if pair[1] is not None), strict=True)
            norm = float(torch.nn.utils.get_total_norm(gradients)) if self.clip_norm else 0.0
            scale = self.clip_norm / norm if self.clip_norm and norm > self.clip_norm else 1.0
            torch._foreach_add_(weights, gradients, alpha=-self.lr * scale)
