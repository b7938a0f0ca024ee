"""Update rules: how a task's batches become one gradient."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from sonant.corpus.batching import Batch
from sonant.schedules import Clocks
from sonant.settings import Component

PHASES = ("loading", "forward", "loss", "backward", "update")


@dataclass
class Outcome:
    """What happened in one update."""

    losses: dict[str, float] = field(default_factory=dict)
    """Each loss by name, before weighting, and their weighted `total`."""
    figures: dict[str, float] = field(default_factory=dict)
    """What else the losses report, such as `contrastive.accuracy`."""
    rates: dict[str, float] = field(default_factory=dict)
    gradient_norm: float = 0.0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    audio_seconds: float = 0.0
    utterances: list[str] = field(default_factory=list)
    not_finite: list[str] = field(default_factory=list)
    """The utterances whose own loss was infinite or not a number."""

    @property
    def is_finite(self) -> bool:
        return not self.not_finite and math.isfinite(self.gradient_norm)

    def add_loss(self, name: str, value: float) -> None:
        self.losses[name] = self.losses.get(name, 0.0) + value

    def backward(self, loss: Tensor) -> None:
        if loss.requires_grad:  # Every weight may be scheduled to zero just now.
            with self.timing("backward"):
                torch.autograd.backward(loss)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - started


class Learner(Protocol):
    """A task, as an update rule sees it."""

    accumulate: int

    @property
    def model(self) -> nn.Module: ...

    def next_batch(self, clocks: Clocks, outcome: Outcome) -> Batch: ...

    def next_episodes(
        self, clocks: Clocks, outcome: Outcome
    ) -> list[tuple[Batch | None, Batch]]: ...

    def loss(
        self, batch: Batch, outcome: Outcome, share: float, is_support: bool = False
    ) -> Tensor: ...


class UpdateRule(Component):
    needs_groups: ClassVar[bool] = False

    def find_gradients(self, task: Learner, clocks: Clocks, outcome: Outcome) -> None:
        """Leave a gradient on each parameter that is to move. The trainer takes the step."""
        raise NotImplementedError


class Plain(UpdateRule):
    kind: str = "plain"

    def find_gradients(self, task: Learner, clocks: Clocks, outcome: Outcome) -> None:
        for _ in range(task.accumulate):
            loss = task.loss(task.next_batch(clocks, outcome), outcome, 1 / task.accumulate)
            outcome.backward(loss)
