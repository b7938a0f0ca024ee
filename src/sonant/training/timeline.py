"""Where a run is in its budget: stage lengths, whose turn it is, and the clocks."""

from collections.abc import Mapping, Sequence

from sonant.schedules import Clock, Clocks
from sonant.settings import Document
from sonant.training.recipe import Recipe
from sonant.training.team import ALONE, Team

_FIRST_GUESS_SECONDS = 0.05  # For an update, before any has been timed.


class Timeline:
    """Counts everything in updates. A budget of minutes becomes a running estimate of them,
    from the pace of the current stage; no other budget ever reads the time."""

    def __init__(
        self,
        recipe: Recipe,
        batches_per_epoch: Sequence[Mapping[str, int]],
        started: float,
        team: Team = ALONE,
    ) -> None:
        self._now = team.now
        self._recipe, self._shares, self._started = recipe, recipe.shares, started
        self._turns = [
            [name for name, task in tasks.items() for _ in range(task.repeat)]
            for tasks in recipe.tasks
        ]
        self._task_epochs = [
            {name: batches[name] / task.accumulate for name, task in tasks.items()}
            for tasks, batches in zip(recipe.tasks, batches_per_epoch, strict=True)
        ]
        self._stage_epochs = [self._stage_epoch(stage) for stage in range(len(self._turns))]
        self._stage_started = self.elapsed
        self.stage = 0
        self.done = [0] * len(recipe.stages)
        self.reserved_seconds = 0.0
        """Kept back from a budget of minutes, for what follows the last update."""

    def _stage_epoch(self, stage: int) -> float:
        """A stage's epoch is that of its first task on the main data."""
        tasks = self._recipe.tasks[stage]
        name = min(tasks, key=lambda name: tasks[name].data != "train")
        return self._task_epochs[stage][name] * len(self._turns[stage]) / tasks[name].repeat

    @property
    def elapsed(self) -> float:
        return self._now() - self._started

    @property
    def updates(self) -> int:
        return sum(self.done)

    @property
    def epochs(self) -> float:
        return sum(done / size for done, size in zip(self.done, self._stage_epochs, strict=True))

    @property
    def turn(self) -> str:
        turns = self._turns[self.stage]
        return turns[self.done[self.stage] % len(turns)]

    @property
    def seconds_per_update(self) -> float:
        done = self.done[self.stage]
        return (self.elapsed - self._stage_started) / done if done else _FIRST_GUESS_SECONDS

    def tick(self) -> None:
        self.done[self.stage] += 1
        if self.done[self.stage] == 1:  # It may have compiled code, so it says nothing of the pace.
            self._stage_started = max(self._stage_started, self.elapsed - _FIRST_GUESS_SECONDS)

    def stage_is_over(self) -> bool:
        return self.updates > 0 and self.done[self.stage] >= self.lengths()[self.stage]

    def next_stage(self) -> bool:
        """Move on, unless this is the last stage, which a larger budget may later extend."""
        if self.stage + 1 == len(self.done):
            return False
        self.stage += 1
        self._stage_started = self.elapsed
        return True

    def lengths(self) -> list[int]:
        """Every stage's length in updates, as far as can be told now."""
        stages, now = self._recipe.stages, self.stage
        left, costs = self._budget()
        fixed = [
            stage.updates or max(round((stage.epochs or 0) * size), stage.is_fixed)
            for stage, size in zip(stages, self._stage_epochs, strict=True)
        ]
        lengths = self.done[:now]
        for at in range(now, len(stages)):
            if stages[at].is_fixed:
                length = round(min(fixed[at], left / costs[at]))
            else:
                spare = left - sum(fixed[s] * costs[s] for s in range(at + 1, len(stages)))
                length = round(spare * self._shares[at] / sum(self._shares[at:]) / costs[at])
            lengths.append(max(length, self.done[at], 0))
            left -= lengths[-1] * costs[at]
        return lengths

    def _budget(self) -> tuple[float, list[float]]:
        """What was left as this stage began, and the cost of an update in each stage."""
        budget, count = self._recipe.budget, len(self.done)
        if budget.minutes:
            left = 60 * budget.minutes - self.reserved_seconds - self._stage_started
            return left, [max(self.seconds_per_update, 1e-6)] * count
        costs = [1 / size for size in self._stage_epochs] if budget.epochs else [1.0] * count
        spent = sum(self.done[stage] * costs[stage] for stage in range(self.stage))
        return (budget.epochs or budget.updates or float("inf")) - spent, costs

    def clocks(self, scores: Sequence[Sequence[float]]) -> Clocks:
        """For the coming update, given each stage's validation scores so far."""
        lengths, now, name = self.lengths(), self.stage, self.turn
        lengths[now] = max(lengths[now], self.done[now] + 1)
        stages = range(len(lengths))

        def clock(
            done: Mapping[int, int], total: int, epoch_sizes: Mapping[int, float] | Sequence[float]
        ) -> Clock:
            update = sum(done.values()) + 1
            epochs = sum(n / epoch_sizes[stage] for stage, n in done.items()) + 1 / epoch_sizes[now]
            seen = tuple(score for stage in done for score in scores[stage])
            return Clock(update, total, update / epochs, seen)

        own = [stage for stage in stages if name in self._task_epochs[stage]]
        return Clocks(
            run=clock(dict(enumerate(self.done)), sum(lengths), self._stage_epochs),
            stage=clock({now: self.done[now]}, lengths[now], self._stage_epochs),
            task=clock(
                {stage: self._turns_of(name, stage, self.done[stage]) for stage in own},
                sum(self._turns_of(name, stage, lengths[stage]) for stage in own),
                {stage: self._task_epochs[stage][name] for stage in own},
            ),
        )

    def _turns_of(self, name: str, stage: int, updates: int) -> int:
        turns = self._turns[stage]
        rounds, rest = divmod(updates, len(turns))
        return rounds * turns.count(name) + turns[:rest].count(name)

    def state(self) -> Document:
        return {
            "stage": self.stage,
            "done": self.done,
            "elapsed": self.elapsed,
            "stage_started": self._stage_started,
        }

    def restore(self, state: Document) -> None:
        """The time spent getting back to this point is not charged to the budget."""
        self.stage, self.done = state["stage"], state["done"]
        self._started = self._now() - state["elapsed"]
        self._stage_started = state["stage_started"]
