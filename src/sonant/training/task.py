"""A task: a data stream, weighted losses and an optimiser."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sonant.corpus.batching import Batch
from sonant.corpus.groups import groups_in
from sonant.model.conversations import Conversations
from sonant.model.heads.base import Loss
from sonant.model.model import Model, select_names
from sonant.model.taps import Taps
from sonant.schedules import Clocks, current
from sonant.seeds import derive_seed
from sonant.settings import SettingError
from sonant.training.feeding import Feed
from sonant.training.objectives import Objective
from sonant.training.optimization import Optimization
from sonant.training.precision import computing_in
from sonant.training.recipe import TaskSettings
from sonant.training.updates import Outcome, UpdateRule

_CARRIED = "carried/"


@dataclass(frozen=True)
class TaskState:
    """What a task carries into its next stage, or through a checkpoint."""

    position: int = 0
    per_pass: int = 1
    tensors: dict[str, Tensor] = field(default_factory=dict)


class Task:
    def __init__(
        self,
        settings: TaskSettings,
        model: Model,
        objectives: Mapping[str, Objective],
        feed: Feed,
        state: TaskState,
    ) -> None:
        self._weights, self.model, self._objectives = settings.losses, model, objectives
        self._frozen = select_names(dict(model.named_parameters()), settings.freeze, "freeze")
        self.accumulate, self._chunks = settings.accumulate, settings.chunk_seconds or (None,)
        self._mask, self._precision = settings.mask or 0.0, settings.precision
        self.stream = stream = feed.stream
        self._queries, self._label = feed.queries, feed.label
        self._turns, self._carried = feed.turns, Conversations(model, feed.heads)
        # With another batch size, the same place in the data is another number of batches.
        stream.position = state.position * stream.sampler.per_pass // state.per_pass
        self.optimization = Optimization(model, settings)
        self.optimization.restore(state.tensors)
        carried = [key for key in state.tensors if key.startswith(_CARRIED)]
        self._carried.states = {key.removeprefix(_CARRIED): state.tensors[key] for key in carried}

    def state(self) -> TaskState:
        stream, carried = self.stream, self._carried.states
        tensors = self.optimization.state() | {_CARRIED + key: carried[key] for key in carried}
        return TaskState(stream.position, stream.sampler.per_pass, tensors)

    def take_over(self) -> None:
        """Set the model up for this task's updates."""
        self.model.train()
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name not in self._frozen)
        # A wholly frozen module also stops dropping out, and its running statistics stay put.
        for module in self.model.modules() if self._frozen else ():
            learning = [parameter.requires_grad for parameter in module.parameters()]
            if learning and not any(learning):
                module.eval()

    def update(self, rule: UpdateRule, clocks: Clocks, outcome: Outcome) -> Outcome:
        """A gradient that is not finite moves nothing."""
        rule.find_gradients(self, clocks, outcome)
        with outcome.timing("update"):
            outcome.gradient_norm = self.optimization.clip()
            if outcome.is_finite:
                outcome.rates = self.optimization.step(clocks)
            self.optimization.clear()
        return outcome

    def next_batch(self, clocks: Clocks, outcome: Outcome) -> Batch:
        with outcome.timing("loading"):
            batch = self.stream.take(clocks)
        outcome.audio_seconds += sum(example.seconds for example in batch.examples)
        outcome.utterances += [example.utterance.id for example in batch.examples]
        return batch

    def next_episodes(self, clocks: Clocks, outcome: Outcome) -> list[tuple[Batch | None, Batch]]:
        """Each group of the next batch as support and query, which have no utterance in common.
        With data for the queries, a group is all support, and gets a share of a batch of that."""
        batch = self.next_batch(clocks, outcome)
        groups = list(groups_in((one.utterance for one in batch.examples), self._label).values())
        if not self._queries:
            halves = ((own[: len(own) // 2], own[len(own) // 2 :]) for own in groups)
            return [
                (batch.rows(first) if first else None, batch.rows(rest)) for first, rest in halves
            ]
        with outcome.timing("loading"):
            queries = self._queries.batch_at(self.stream.position - 1, clocks)
        count = len(queries.examples)
        return [
            (batch.rows(own), queries.rows(range(at % count, count, len(groups))))
            for at, own in enumerate(groups)
        ]

    def loss(
        self, batch: Batch, outcome: Outcome, share: float, is_support: bool = False
    ) -> Tensor:
        """`share` of the weighted sum of the losses. A support has none that tell groups apart."""
        assert batch.clocks
        turns = [self._turns[one.utterance.id] for one in batch.examples] if self._turns else []
        names = [turn.conversation for turn in turns]
        with outcome.timing("forward"):
            taps = self._carried.recall(self._forward(batch, batch.clocks), names)
        total = torch.zeros(())
        with outcome.timing("loss"):
            for name, scheduled in self._weights.items():
                head = self.model.settings.heads.get(name.partition(".")[0])
                weight = current(scheduled, batch.clocks)
                if not weight or (is_support and head and head.learns_groups):
                    continue
                loss = self._named_loss(name, taps, batch)
                mean = loss.mean()
                total = total + share * weight * mean
                outcome.add_loss(name, share * (value := mean.item()))
                outcome.figures |= {f"{name}.{key}": one for key, one in loss.figures.items()}
                outcome.add_loss("total", share * weight * value)
                if not math.isfinite(value):
                    ids = [example.utterance.id for example in batch.examples]
                    rows = (~loss.values.isfinite()).nonzero()[:, 0].tolist()
                    outcome.not_finite += [ids[row] for row in rows] or ids
            self._carried.keep(taps, names, batch)
            self._carried.forget(turn.conversation for turn in turns if turn.is_last)
        if outcome.losses and not total.requires_grad:
            reason = "all that these losses depend on is frozen. Leave something to learn."
            raise SettingError(("freeze",), reason)
        return total

    def _forward(self, batch: Batch, clocks: Clocks) -> Taps:
        chunk = self._chunks[derive_seed("chunk", *batch.seeds[:1]) % len(self._chunks)]
        mask, stored = current(self._mask, clocks), batch.examples[0].stored
        with computing_in(self._precision):
            taps = self.model(batch.inputs, batch.lengths, chunk, mask, stored)
        return {  # Heads and losses keep the full precision.
            name: one.through(Tensor.float) if one.values.dtype == torch.bfloat16 else one
            for name, one in taps.items()
        }

    def _named_loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        if objective := self._objectives.get(name):
            return objective.loss(self.model, taps, batch)
        head, _, loss = name.partition(".")
        return self.model.head(head).loss(loss, taps, batch)
