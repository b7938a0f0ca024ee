"""Losses that belong to no one head.

What happened in one update.

Update rules: how a task's batches become one gradient.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import ClassVar, NamedTuple, Protocol

import torch
from pydantic import Field
from torch import Tensor, nn

from sonant.corpus.batch import Batch
from sonant.corpus.utterance import Problem
from sonant.model.heads.autoregressive import AutoregressiveHead
from sonant.model.heads.base import Loss
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.utils.devices import beside
from sonant.utils.errors import SonantError
from sonant.utils.schedules import Clocks
from sonant.utils.settings import Component


class Objective(Component):
    """Named under a recipe's `objectives`, and then weighted in `losses` like any other."""

    heads: tuple[str, ...] = ()
    """The heads whose targets it needs in the batch."""

    def check(self, model: Model) -> None:
        """Raise `SonantError` now for what would fail when its stage begins."""

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        """It is given the model, and may run it again."""
        raise NotImplementedError


class DecoderObjective(Objective):
    """One that trains a head which predicts a token at a time."""

    heads: tuple[str, ...] = Field(default=("attention",), min_length=1, max_length=1)

    def check(self, model: Model) -> None:
        self.decoder_head(model)

    def decoder_head(self, model: Model) -> AutoregressiveHead:
        if not isinstance(head := model.head(self.heads[0]), AutoregressiveHead):
            raise SonantError(f"'{head.name}' is not an attention head. Name one in heads.")
        return head


PHASES = ("loading", "forward", "loss", "backward", "update")


class PendingLoss(NamedTuple):
    """A loss that may still be being computed."""

    name: str
    loss: Loss
    ids: list[str]
    mean_factor: float
    """What the sum of its values adds to the update's mean."""
    weight: float


@dataclass
class StepResult:
    losses: dict[str, float] = field(default_factory=dict)
    """Each loss by name, before weighting, and their weighted `total`."""
    metrics: dict[str, float] = field(default_factory=dict)
    """What else the losses report, such as `contrastive.accuracy`."""
    lrs: dict[str, float] = field(default_factory=dict)
    grad_norm: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    audio_seconds: float = 0.0
    utterance_ids: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """Of utterances that were left out of their batch."""
    non_finite_ids: list[str] = field(default_factory=list)
    """The utterances whose own loss was infinite or not a number."""
    oom_batches: list[list[str]] = field(default_factory=list)
    """Those that were together when memory ran out."""
    pending_losses: list[PendingLoss] = field(default_factory=list)

    @property
    def is_finite(self) -> bool:
        return not self.non_finite_ids and math.isfinite(self.grad_norm)

    @property
    def skip_reason(self) -> str | None:
        """Why it cannot be applied, if it cannot."""
        if self.oom_batches:
            fewest = min(self.oom_batches, key=len)
            return f"there is too little memory for {', '.join(fewest)}"
        if not self.is_finite:
            names = ", ".join(dict.fromkeys(self.non_finite_ids or self.utterance_ids))
            return f"the {'loss' if self.non_finite_ids else 'gradient'} is not finite for {names}"
        return None if self.utterance_ids else "none of its utterances could be used"

    def materialize(self, gradient_norm: Tensor) -> None:
        """Turn tensors into numbers. On a GPU, this is the update's one wait."""
        figures = {
            f"{one.name}.{key}": value
            for one in self.pending_losses
            for key, value in one.loss.figures.items()
            if one.mean_factor
        }
        wanted = [*figures.values(), *(one.loss.values.sum() for one in self.pending_losses)]
        like = self.pending_losses[0].loss.values if self.pending_losses else gradient_norm
        scalars = [beside(torch.as_tensor(one).float(), like) for one in (gradient_norm, *wanted)]
        self.grad_norm, *numbers = torch.stack(scalars).tolist()
        self.metrics = dict(zip(figures, numbers, strict=False))
        for one, total in zip(self.pending_losses, numbers[len(figures) :], strict=True):
            if not math.isfinite(total):
                rows = (~one.loss.values.isfinite()).nonzero()[:, 0].tolist()
                self.non_finite_ids += [one.ids[row] for row in rows] or one.ids
            for name, factor in ((one.name, 1), ("total", one.weight)) if one.mean_factor else ():
                self.losses[name] = self.losses.get(name, 0.0) + factor * one.mean_factor * total
        self.pending_losses = []

    @classmethod
    def merge(cls, outcomes: Sequence["StepResult"]) -> "StepResult":
        """Of the whole team. The gradient's norm is the leader's."""
        if len(outcomes) == 1:
            return outcomes[0]
        whole = cls(grad_norm=outcomes[0].grad_norm)
        losses = Counter[str]()
        for one in outcomes:
            losses.update(one.losses)
            whole.audio_seconds += one.audio_seconds
            for key in ("utterance_ids", "problems", "non_finite_ids", "oom_batches"):
                getattr(whole, key).extend(getattr(one, key))
        whole.losses, whole.metrics = dict(losses), mean_by_key([one.metrics for one in outcomes])
        return whole

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.phase_seconds[phase] += time.perf_counter() - started


def mean_by_key(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: fmean(row[name] for row in rows if name in row) for name in names}


class Episode(NamedTuple):
    support: Batch | None
    query: Batch
    weight: float
    """Of its batch's gradient."""


class TaskLike(Protocol):
    """A task, as an update rule sees it."""

    accumulate: int

    @property
    def model(self) -> nn.Module: ...

    @property
    def loss_scale(self) -> float:
        """What `learn` multiplies gradients by."""

    def next_batch(self, clocks: Clocks, outcome: StepResult) -> Batch: ...

    def next_episodes(self, clocks: Clocks, outcome: StepResult) -> list[Episode]: ...

    def forward_backward(
        self, batch: Batch, outcome: StepResult, share: float, is_support: bool = False
    ) -> None: ...


class UpdateRuleLike(Protocol):
    def compute_gradients(self, task: TaskLike, clocks: Clocks, outcome: StepResult) -> None: ...


class UpdateRule(Component):
    """How a stage finds each update's gradients."""

    needs_groups: ClassVar[bool] = False

    def compute_gradients(self, task: TaskLike, clocks: Clocks, outcome: StepResult) -> None:
        """Leave this worker's part of the gradient on each parameter that is to move."""
        raise NotImplementedError


class PlainUpdate(UpdateRule):
    """Those of the task's losses."""

    kind: str = "plain"

    def compute_gradients(self, task: TaskLike, clocks: Clocks, outcome: StepResult) -> None:
        for _ in range(task.accumulate):
            task.forward_backward(task.next_batch(clocks, outcome), outcome, 1 / task.accumulate)
