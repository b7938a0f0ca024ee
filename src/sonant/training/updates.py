"""Update rules: how a task's batches become one gradient."""

from typing import ClassVar, NamedTuple, Protocol

from torch import nn

from sonant.corpus.batching import Batch
from sonant.schedules import Clocks
from sonant.settings import Component
from sonant.training.outcome import Outcome


class Episode(NamedTuple):
    support: Batch | None
    query: Batch
    share: float
    """Of its batch's gradient."""


class Trainable(Protocol):
    """A task, as an update rule sees it."""

    accumulate: int

    @property
    def model(self) -> nn.Module: ...

    @property
    def scale(self) -> float:
        """What `learn` multiplies gradients by."""

    def next_batch(self, clocks: Clocks, outcome: Outcome) -> Batch: ...

    def next_episodes(self, clocks: Clocks, outcome: Outcome) -> list[Episode]: ...

    def learn(
        self, batch: Batch, outcome: Outcome, share: float, is_support: bool = False
    ) -> None: ...


class Rule(Protocol):
    def find_gradients(self, task: Trainable, clocks: Clocks, outcome: Outcome) -> None: ...


class UpdateRule(Component):
    """How a stage finds each update's gradients."""

    needs_groups: ClassVar[bool] = False

    def find_gradients(self, task: Trainable, clocks: Clocks, outcome: Outcome) -> None:
        """Leave this worker's part of the gradient on each parameter that is to move."""
        raise NotImplementedError


class Plain(UpdateRule):
    """Those of the task's losses."""

    kind: str = "plain"

    def find_gradients(self, task: Trainable, clocks: Clocks, outcome: Outcome) -> None:
        for _ in range(task.accumulate):
            task.learn(task.next_batch(clocks, outcome), outcome, 1 / task.accumulate)
