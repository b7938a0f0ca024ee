"""Where a run is in its budget: stage lengths, whose turn it is, and the clocks."""

from collections.abc import Mapping, Sequence

from sonant.training.config.schema import Recipe
from sonant.training.distributed import SINGLE_PROCESS, DistributedContext
from sonant.utils.schedules import Clock, Clocks
from sonant.utils.settings import RawConfig

_DEFAULT_UPDATE_SECONDS = 0.05  # For an update, before any has been timed.


class Timeline:
    """Counts everything in updates. A budget of minutes becomes a running estimate of them,
    from the pace of the current stage; no other budget ever reads the time."""

    def __init__(
        self,
        recipe: Recipe,
        batches_per_epoch: Sequence[Mapping[str, int]],
        started: float,
        team: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self._now = team.now
        self._recipe, self._stage_fractions, self._started = recipe, recipe.stage_shares, started
        self._task_order = [
            [name for name, task in tasks.items() for _ in range(task.repeat)]
            for tasks in recipe.tasks
        ]
        self._task_epoch_sizes = [
            {name: batches[name] / task.accumulate for name, task in tasks.items()}
            for tasks, batches in zip(recipe.tasks, batches_per_epoch, strict=True)
        ]
        self._stage_epoch_sizes = [
            self._stage_epoch_size(stage) for stage in range(len(self._task_order))
        ]
        self._stage_started = self.elapsed
        self.stage = 0
        self.stage_updates = [0] * len(recipe.stages)
        self.reserved_seconds = 0.0
        """Kept back from a budget of minutes, for what follows the last update."""

    def _stage_epoch_size(self, stage: int) -> float:
        """A stage's epoch is that of its first task on the main data."""
        tasks = self._recipe.tasks[stage]
        name = min(tasks, key=lambda name: tasks[name].data != "train")
        return (
            self._task_epoch_sizes[stage][name] * len(self._task_order[stage]) / tasks[name].repeat
        )

    @property
    def elapsed(self) -> float:
        return self._now() - self._started

    @property
    def updates(self) -> int:
        return sum(self.stage_updates)

    @property
    def epochs(self) -> float:
        return sum(
            done / size
            for done, size in zip(self.stage_updates, self._stage_epoch_sizes, strict=True)
        )

    @property
    def current_task(self) -> str:
        turns = self._task_order[self.stage]
        return turns[self.stage_updates[self.stage] % len(turns)]

    @property
    def seconds_per_update(self) -> float:
        done = self.stage_updates[self.stage]
        return (self.elapsed - self._stage_started) / done if done else _DEFAULT_UPDATE_SECONDS

    def advance(self) -> None:
        self.stage_updates[self.stage] += 1
        if (
            self.stage_updates[self.stage] == 1
        ):  # It may have compiled code, so it says nothing of the pace.
            self._stage_started = max(self._stage_started, self.elapsed - _DEFAULT_UPDATE_SECONDS)

    def is_stage_over(self) -> bool:
        return (
            self.updates > 0 and self.stage_updates[self.stage] >= self.stage_lengths()[self.stage]
        )

    def next_stage(self) -> bool:
        """Move on, unless this is the last stage, which a larger budget may later extend."""
        if self.stage + 1 == len(self.stage_updates):
            return False
        self.stage += 1
        self._stage_started = self.elapsed
        return True

    def stage_lengths(self) -> list[int]:
        """Every stage's length in updates, as far as can be told now."""
        stages, now = self._recipe.stages, self.stage
        left, costs = self._remaining_budget()
        fixed = [
            stage.updates or max(round((stage.epochs or 0) * size), stage.has_fixed_length)
            for stage, size in zip(stages, self._stage_epoch_sizes, strict=True)
        ]
        lengths = self.stage_updates[:now]
        for at in range(now, len(stages)):
            if stages[at].has_fixed_length:
                length = round(min(fixed[at], left / costs[at]))
            else:
                spare = left - sum(fixed[s] * costs[s] for s in range(at + 1, len(stages)))
                length = round(
                    spare * self._stage_fractions[at] / sum(self._stage_fractions[at:]) / costs[at]
                )
            lengths.append(max(length, self.stage_updates[at], 0))
            left -= lengths[-1] * costs[at]
        return lengths

    def _remaining_budget(self) -> tuple[float, list[float]]:
        """What was left as this stage began, and the cost of an update in each stage."""
        budget, count = self._recipe.budget, len(self.stage_updates)
        if budget.minutes:
            left = 60 * budget.minutes - self.reserved_seconds - self._stage_started
            return left, [max(self.seconds_per_update, 1e-6)] * count
        costs = [1 / size for size in self._stage_epoch_sizes] if budget.epochs else [1.0] * count
        spent = sum(self.stage_updates[stage] * costs[stage] for stage in range(self.stage))
        return (budget.epochs or budget.updates or float("inf")) - spent, costs

    def clocks(self, scores: Sequence[Sequence[float]]) -> Clocks:
        """For the coming update, given each stage's validation scores so far."""
        lengths, now, name = self.stage_lengths(), self.stage, self.current_task
        lengths[now] = max(lengths[now], self.stage_updates[now] + 1)
        stages = range(len(lengths))

        def clock(
            done: Mapping[int, int], total: int, epoch_sizes: Mapping[int, float] | Sequence[float]
        ) -> Clock:
            update = sum(done.values()) + 1
            epochs = sum(n / epoch_sizes[stage] for stage, n in done.items()) + 1 / epoch_sizes[now]
            seen = tuple(score for stage in done for score in scores[stage])
            return Clock(update, total, update / epochs, seen)

        own = [stage for stage in stages if name in self._task_epoch_sizes[stage]]
        return Clocks(
            run=clock(dict(enumerate(self.stage_updates)), sum(lengths), self._stage_epoch_sizes),
            stage=clock({now: self.stage_updates[now]}, lengths[now], self._stage_epoch_sizes),
            task=clock(
                {
                    stage: self._count_task_updates(name, stage, self.stage_updates[stage])
                    for stage in own
                },
                sum(self._count_task_updates(name, stage, lengths[stage]) for stage in own),
                {stage: self._task_epoch_sizes[stage][name] for stage in own},
            ),
        )

    def _count_task_updates(self, name: str, stage: int, updates: int) -> int:
        turns = self._task_order[stage]
        rounds, rest = divmod(updates, len(turns))
        return rounds * turns.count(name) + turns[:rest].count(name)

    def state_dict(self) -> RawConfig:
        return {
            "stage": self.stage,
            "done": self.stage_updates,
            "elapsed": self.elapsed,
            "stage_started": self._stage_started,
        }

    def load_state_dict(self, state: RawConfig) -> None:
        """The time spent getting back to this point is not charged to the budget."""
        self.stage, self.stage_updates = state["stage"], state["done"]
        self._started = self._now() - state["elapsed"]
        self._stage_started = state["stage_started"]
