"""The two ways to add a training method, and the record of one training step.

An `Objective` is a loss that belongs to no single head, such as MBR or distillation. An
`UpdateRule` decides how a task's batches become one gradient, as MAML does.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import ClassVar, NamedTuple, Protocol, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from sonant.corpus.batch import Batch, Example
from sonant.corpus.utterance import Problem
from sonant.model.heads.autoregressive import AutoregressiveHead
from sonant.model.heads.base import Loss
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.search.lexicon import SearchLexicon
from sonant.utils.devices import beside
from sonant.utils.errors import SonantError
from sonant.utils.schedules import Clocks
from sonant.utils.settings import Component, RawConfig

PHASES = ("loading", "forward", "loss", "backward", "update")
"""The parts of a training step that are timed."""


class Objective(Component):
    """A loss that belongs to no single head. Name it here, and give it a weight in `losses`."""

    needs_transcripts: ClassVar[bool] = True
    """Whether the utterances that it trains on must have transcripts."""
    accepts_cached_layers: ClassVar[bool] = False
    """Whether a batch's inputs may be the cached outputs of frozen layers, and not features."""

    heads: tuple[str, ...] = ()
    """The heads whose targets the loss needs in the batch."""

    def check(self, model: Model) -> None:
        """Raise `SonantError` before training starts if the loss cannot work with this model."""

    def prepare(
        self, model: Model, examples: Iterable[Example], language: SearchLexicon | None
    ) -> RawConfig:
        """Work out, as JSON data, whatever the loss needs from the model as it is now.

        It is called once, before the first stage that uses the loss, with the data that it trains
        on there and the run's LM and lexicon. Checkpoints keep the result.
        """
        return {}

    def with_state(self, state: RawConfig) -> Self:
        """Return the objective to train with, given what `prepare` returned."""
        return self

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        """Compute the loss. `taps` is the model's output for `batch`, and it may be run again."""
        raise NotImplementedError


class DecoderObjective(Objective):
    """An objective that trains one autoregressive head."""

    heads: tuple[str, ...] = Field(default=("attention",), min_length=1, max_length=1)
    """The name of the attention head to train, as a list of one."""

    def check(self, model: Model) -> None:
        self.decoder_head(model)

    def decoder_head(self, model: Model) -> AutoregressiveHead:
        """Return the head that is trained, or raise `SonantError` if it is not autoregressive."""
        head = model.head(self.heads[0])
        if not isinstance(head, AutoregressiveHead):
            raise SonantError(f"'{head.name}' is not an attention head. Name one in heads.")
        return head


@contextmanager
def eval_mode(root: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, and afterwards give each submodule its own mode back."""
    modes = {module: module.training for module in root.modules()}
    root.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class PendingLoss(NamedTuple):
    """One loss on one batch, left on its device so that nothing waits for a GPU to compute it."""

    name: str
    loss: Loss
    ids: list[str]
    """The id of the utterance in each row."""
    mean_factor: float
    """Turns the sum of the values into their part of the step's mean. Zero means not to log it."""
    weight: float
    """The loss's weight in the total."""


@dataclass
class StepResult:
    """What happened in one training step. The task fills it in as the step goes on."""

    losses: dict[str, float] = field(default_factory=dict)
    """Each loss by name, before weighting, and their weighted `total`."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Anything else that the losses report, such as `contrastive.accuracy`."""
    lrs: dict[str, float] = field(default_factory=dict)
    """The learning rate of each parameter group."""
    grad_norm: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    audio_seconds: float = 0.0
    utterance_ids: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """Why any utterances were left out of their batch."""
    non_finite_ids: list[str] = field(default_factory=list)
    """The utterances whose loss was infinite or NaN."""
    oom_batches: list[list[str]] = field(default_factory=list)
    """The utterances of each micro-batch that ran out of memory."""
    pending_losses: list[PendingLoss] = field(default_factory=list)
    """The losses that `materialize` has yet to turn into numbers."""

    @property
    def is_finite(self) -> bool:
        """Whether all the losses and gradients are finite."""
        return not self.non_finite_ids and math.isfinite(self.grad_norm)

    @property
    def skip_reason(self) -> str | None:
        """Why the optimiser must skip this step, or `None` if it need not."""
        if self.oom_batches:
            smallest = min(self.oom_batches, key=len)
            return f"there is too little memory for {', '.join(smallest)}"
        if not self.is_finite:
            ids = ", ".join(dict.fromkeys(self.non_finite_ids or self.utterance_ids))
            return f"the {'loss' if self.non_finite_ids else 'gradient'} is not finite for {ids}"
        return None if self.utterance_ids else "none of its utterances could be used"

    def materialize(self, grad_norm: Tensor) -> None:
        """Turn the pending losses and the norm into numbers, in the step's only wait for a GPU."""
        pending, self.pending_losses = self.pending_losses, []
        metrics = {
            f"{item.name}.{key}": value
            for item in pending
            for key, value in item.loss.figures.items()
            if item.mean_factor
        }
        scalars = [grad_norm, *metrics.values(), *(item.loss.values.sum() for item in pending)]
        on_device = pending[0].loss.values if pending else grad_norm
        stacked = torch.stack([beside(torch.as_tensor(x).float(), on_device) for x in scalars])
        self.grad_norm, *numbers = stacked.tolist()
        self.metrics = dict(zip(metrics, numbers, strict=False))
        for item, total in zip(pending, numbers[len(metrics) :], strict=True):
            if not math.isfinite(total):
                rows = (~item.loss.values.isfinite()).nonzero()[:, 0].tolist()
                self.non_finite_ids += [item.ids[row] for row in rows] or item.ids
            if item.mean_factor:
                for key, weight in ((item.name, 1), ("total", item.weight)):
                    self.losses[key] = self.losses.get(key, 0.0) + weight * item.mean_factor * total

    @classmethod
    def merge(cls, results: Sequence["StepResult"]) -> "StepResult":
        """Combine the workers' results for one step. The gradient norm is rank 0's."""
        if len(results) == 1:
            return results[0]
        merged = cls(grad_norm=results[0].grad_norm)
        merged.metrics = mean_by_key([result.metrics for result in results])
        for result in results:
            for name, loss in result.losses.items():
                merged.losses[name] = merged.losses.get(name, 0.0) + loss
            merged.audio_seconds += result.audio_seconds
            for key in ("utterance_ids", "problems", "non_finite_ids", "oom_batches"):
                getattr(merged, key).extend(getattr(result, key))
        return merged

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the time that the block takes to one of `PHASES`."""
        started = time.perf_counter()
        yield
        self.phase_seconds[phase] += time.perf_counter() - started


def mean_by_key(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    """Average each key's value over the rows that have it."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: fmean(row[key] for row in rows if key in row) for key in keys}


class Episode(NamedTuple):
    """One group's data for meta-learning: a support to adapt on, and a query to score after."""

    support: Batch | None
    query: Batch
    weight: float
    """The episode's share of its batch's gradient."""


class TaskLike(Protocol):
    """The part of `step.Task` that an update rule may use."""

    model: Model
    accumulate: int
    """The number of batches that make up one update."""

    @property
    def loss_scale(self) -> float:
        """The factor that `forward_backward` puts on the gradients, and that the task removes."""

    def next_batch(self, clocks: Clocks, result: StepResult) -> Batch:
        """Load this worker's part of the next batch."""

    def next_episodes(self, clocks: Clocks, result: StepResult) -> list[Episode]:
        """Load the next batch, and return an episode for each of this worker's groups in it."""

    def forward_backward(
        self, batch: Batch, result: StepResult, weight: float, is_support: bool = False
    ) -> None:
        """Add the gradient of the task's losses on `batch`, times `weight * loss_scale`."""


class UpdateRule(Component):
    """How a stage computes the gradients of each update."""

    needs_groups: ClassVar[bool] = False
    """Whether it uses `next_episodes`, for which the utterances must be grouped by a label."""

    def compute_gradients(self, task: TaskLike, clocks: Clocks, result: StepResult) -> None:
        """Leave this worker's part of the gradient in `.grad` of each parameter to be updated."""
        raise NotImplementedError


class PlainUpdate(UpdateRule):
    """Ordinary backpropagation of the task's weighted losses, with gradient accumulation."""

    kind: str = "plain"

    def compute_gradients(self, task: TaskLike, clocks: Clocks, result: StepResult) -> None:
        for _ in range(task.accumulate):
            task.forward_backward(task.next_batch(clocks, result), result, 1 / task.accumulate)
