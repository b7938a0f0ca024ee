"""A task: a data stream, weighted losses and an optimiser."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace

import torch
from torch import Tensor

from sonant.console import log
from sonant.cores.openmp import set_threads
from sonant.cores.sharing import sharing_cores
from sonant.corpus.batching import Batch
from sonant.corpus.groups import groups_in
from sonant.devices import seed_with
from sonant.errors import TrainingError
from sonant.model.model import Model, select_names
from sonant.schedules import Clocks
from sonant.training.feeding import Feed
from sonant.training.gradients import Gradients
from sonant.training.objectives import Objective
from sonant.training.optimization import Optimization
from sonant.training.outcome import Outcome
from sonant.training.precision import LossScale
from sonant.training.recipe import TaskSettings
from sonant.training.team import ALONE, Team
from sonant.training.updates import Episode, Rule

_CARRIED, _SCALE = "carried/", "loss_scale"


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
        team: Team = ALONE,
    ) -> None:
        self.model, self.accumulate, self._team = model, settings.accumulate, team
        self._frozen = select_names(dict(model.named_parameters()), settings.freeze, "freeze")
        self._gradients, self._losses = (
            Gradients(settings, model, objectives, feed),
            settings.losses,
        )
        self.stream, self._queries, self._label = feed.stream, feed.queries, feed.label
        self._is_shared_whole = feed.sharing.size < team.size
        # With another batch size, the same place in the data is another number of batches.
        self.stream.position = state.position * self.stream.sampler.per_pass // state.per_pass
        self.optimization, saved = Optimization(model, settings), state.tensors
        self.optimization.restore(saved)
        self._carried = self._gradients.carried
        self._carried.states = {
            key.removeprefix(_CARRIED): saved[key] for key in saved if key.startswith(_CARRIED)
        }
        self._scale, self._has_split = None, False
        if settings.precision == "float16":
            self._scale = LossScale(*saved[_SCALE].tolist()) if _SCALE in saved else LossScale()

    def state(self) -> TaskState:
        stream, carried = self.stream, self._carried.states
        tensors = self.optimization.state() | {_CARRIED + key: carried[key] for key in carried}
        tensors |= {_SCALE: torch.tensor(astuple(self._scale))} if self._scale else {}
        return TaskState(stream.position, stream.sampler.per_pass, tensors)

    @property
    def scale(self) -> float:
        return self._scale.value if self._scale else 1.0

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

    @sharing_cores(exact=True)
    def update(self, rule: Rule, clocks: Clocks, seed: int) -> Outcome:
        """One that has a fault moves nothing. The outcome is the same for every worker."""
        position, carried = self.stream.position, dict(self._carried.states)
        threads = torch.get_num_threads()
        while self._can_retry(outcome := self._attempt(rule, clocks, seed)):
            set_threads(threads)  # The backward pass may have failed inside `run_serially`.
            self.optimization.clear()
            self.stream.close()
            self.stream.position, self._carried.states = position, dict(carried)
        with outcome.timing("update"):
            if not outcome.fault:
                self.optimization.clip(outcome.gradient_norm)
                outcome.rates = self.optimization.step(clocks)
                self._review(outcome)
            self.optimization.clear()
        return outcome

    def _attempt(self, rule: Rule, clocks: Clocks, seed: int) -> Outcome:
        seed_with(seed + self._team.rank, self.model.device)
        rule.find_gradients(self, clocks, outcome := Outcome())
        with outcome.timing("update"):
            self._team.sum_gradients(self.optimization.parameters)
            outcome.read(self.optimization.unscaled_norm(self.scale))
            everyones = self._team.gather(outcome, "an update")
        return replace(Outcome.joined(everyones), seconds=outcome.seconds)

    def _can_retry(self, outcome: Outcome) -> bool:
        if outcome.too_large:
            if (
                can_split := all(len(one) > 1 for one in outcome.too_large)
            ) and not self._has_split:
                log.warning("Out of memory, so large batches are now split. That is slower.")
                self._has_split = True
            return can_split
        if outcome.is_finite or not self._scale:
            return False
        if not self._scale.lower():
            raise TrainingError(
                f"Stopped: in float16, at any scale, {outcome.fault}. Check those, or resume with "
                "--set precision=bfloat16 or float32."
            )
        return True

    def _review(self, outcome: Outcome) -> None:
        if self._scale:
            outcome.figures[_SCALE] = self._scale.value
            self._scale.held()
        for name in self.model.heads.keys() & outcome.losses.keys() if outcome.figures else ():
            parts = ((key.partition("."), value) for key, value in outcome.figures.items())
            if own := {key: value for (head, _, key), value in parts if head == name}:
                self.model.head(name).review(own)

    def next_batch(self, clocks: Clocks, outcome: Outcome) -> Batch:
        with outcome.timing("loading"):
            batch = self.stream.take(clocks)
        outcome.problems += batch.problems
        if self._team.leads or not self._is_shared_whole:
            outcome.audio_seconds += sum(example.seconds for example in batch.examples)
            outcome.utterances += [example.utterance.id for example in batch.examples]
        return batch

    def next_episodes(self, clocks: Clocks, outcome: Outcome) -> list[Episode]:
        """This worker's groups of the next batch, as support and query with no utterance in common.
        With data for the queries, a group is all support, and gets a share of a batch of that."""
        batch = self.next_batch(clocks, outcome)
        groups = list(groups_in((one.utterance for one in batch.examples), self._label).values())
        mine, share = list(enumerate(groups))[self._team.share], 1 / max(len(groups), 1)
        if not self._queries:
            halves = ((own[: len(own) // 2], own[len(own) // 2 :]) for _, own in mine)
            return [
                Episode(batch.rows(first) if first else None, batch.rows(rest), share)
                for first, rest in halves
            ]
        with outcome.timing("loading"):
            queries = self._queries.batch_at(self.stream.position - 1, clocks)
        outcome.problems += queries.problems
        return [
            Episode(batch.rows(own), queries.rows(range(at % count, count, len(groups))), share)
            for at, own in mine
            if (count := len(queries.examples))
        ]

    def learn(self, batch: Batch, outcome: Outcome, share: float, is_support: bool = False) -> None:
        """Add `share` of the gradient of the weighted losses, times `scale`."""
        self._gradients.add(batch, outcome, share, self.scale, is_support)
