"""A run's progress through its budget: the stages' lengths, the next task, and the clocks."""

import math
from collections.abc import Mapping, Sequence

from sonant.training.config.schema import Recipe
from sonant.training.distributed import SINGLE_PROCESS, DistributedContext
from sonant.utils.schedules import Clock, Clocks
from sonant.utils.settings import RawConfig

_DEFAULT_UPDATE_SECONDS = 0.05  # The assumed time of an update, until one has been timed.


class Timeline:
    """Counts a run's progress in updates.

    A budget of minutes becomes a running estimate of updates, from the current stage's speed. No
    other budget depends on the time. `batches_per_epoch[stage][task]` is a task's epoch length.
    """

    def __init__(
        self,
        recipe: Recipe,
        batches_per_epoch: Sequence[Mapping[str, int]],
        started: float,
        dist: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self._recipe, self._shares = recipe, recipe.stage_shares
        self._now, self._started = dist.now, started
        self._task_order: list[list[str]] = []  # For each stage, one round of its tasks' turns.
        self._task_epoch_sizes: list[dict[str, float]] = []  # In the task's own updates.
        self._stage_epoch_sizes: list[float] = []  # In the updates of all the stage's tasks.
        for tasks, batches in zip(recipe.tasks, batches_per_epoch, strict=True):
            order = [name for name, task in tasks.items() for _ in range(task.repeat)]
            sizes = {name: batches[name] / task.accumulate for name, task in tasks.items()}
            # A stage's epoch is that of its first task on the main data, or else of its first task.
            main = next((name for name in tasks if tasks[name].data == "train"), order[0])
            self._task_order.append(order)
            self._task_epoch_sizes.append(sizes)
            self._stage_epoch_sizes.append(sizes[main] * len(order) / tasks[main].repeat)
        self._stage_started = self.elapsed
        self.stage = 0
        self.stage_updates = [0] * len(recipe.stages)
        """The number of updates done in each stage."""
        self.reserved_seconds = 0.0
        """The time kept back from a budget of minutes, for the work after the last update."""

    @property
    def elapsed(self) -> float:
        """The seconds that the run has taken, over all its launches."""
        return self._now() - self._started

    @property
    def updates(self) -> int:
        """The number of updates done in all stages, including skipped ones."""
        return sum(self.stage_updates)

    @property
    def epochs(self) -> float:
        """The number of epochs done in all stages."""
        stages = zip(self.stage_updates, self._stage_epoch_sizes, strict=True)
        return sum(updates / epoch_size for updates, epoch_size in stages)

    @property
    def current_task(self) -> str:
        """The name of the task that takes the next update."""
        order = self._task_order[self.stage]
        return order[self.stage_updates[self.stage] % len(order)]

    @property
    def seconds_per_update(self) -> float:
        """The mean time of an update in the current stage."""
        done = self.stage_updates[self.stage]
        return (self.elapsed - self._stage_started) / done if done else _DEFAULT_UPDATE_SECONDS

    def advance(self) -> None:
        """Count one more update."""
        self.stage_updates[self.stage] += 1
        # A stage's first update may have compiled code, so its time says nothing of the speed.
        if self.stage_updates[self.stage] == 1:
            self._stage_started = max(self._stage_started, self.elapsed - _DEFAULT_UPDATE_SECONDS)

    def is_stage_over(self) -> bool:
        """Return whether the stage has had all its updates. A run always gets at least one."""
        done = self.stage_updates[self.stage]
        return self.updates > 0 and done >= self.stage_lengths()[self.stage]

    def next_stage(self) -> bool:
        """Move to the next stage, or return `False` in the last, which a new budget may extend."""
        if self.stage + 1 == len(self.stage_updates):
            return False
        self.stage += 1
        self._stage_started = self.elapsed
        return True

    def stage_lengths(self) -> list[int]:
        """Return the current estimate of every stage's length in updates.

        A stage with a fixed length gets that, if the budget allows. The others share the rest.
        """
        stages, shares = self._recipe.stages, self._shares
        budget, costs = self._remaining_budget()
        fixed = [  # At least 1 for a stage with a fixed length, and 0 for the others.
            stage.updates or max(round((stage.epochs or 0) * size), int(stage.has_fixed_length))
            for stage, size in zip(stages, self._stage_epoch_sizes, strict=True)
        ]
        lengths = self.stage_updates[: self.stage]
        for i in range(self.stage, len(stages)):
            if stages[i].has_fixed_length:
                length = round(min(fixed[i], budget / costs[i]))
            else:
                spare = budget - sum(fixed[j] * costs[j] for j in range(i + 1, len(stages)))
                length = round(spare * shares[i] / sum(shares[i:]) / costs[i])
                if max_epochs := self._recipe.budget.max_epochs:
                    epochs = max_epochs * shares[i] / sum(shares)
                    length = min(length, round(epochs * self._stage_epoch_sizes[i]))
            lengths.append(max(length, self.stage_updates[i]))
            budget -= lengths[-1] * costs[i]
        return lengths

    def _remaining_budget(self) -> tuple[float, list[float]]:
        """Return the budget that was left when this stage began, and an update's cost by stage.

        Both are in the budget's own unit: seconds, epochs or updates.
        """
        budget, count = self._recipe.budget, len(self.stage_updates)
        if budget.minutes:
            seconds = 60 * budget.minutes - self.reserved_seconds - self._stage_started
            return seconds, [max(self.seconds_per_update, 1e-6)] * count
        costs = [1 / size for size in self._stage_epoch_sizes] if budget.epochs else [1.0] * count
        spent = sum(self.stage_updates[stage] * costs[stage] for stage in range(self.stage))
        return (budget.epochs or budget.updates or math.inf) - spent, costs

    def clocks(self, scores: Sequence[Sequence[float]]) -> Clocks:
        """Return the clocks for the next update, given each stage's validation scores so far."""
        stage, task = self.stage, self.current_task
        lengths = self.stage_lengths()
        lengths[stage] = max(lengths[stage], self.stage_updates[stage] + 1)

        def make_clock(done: dict[int, int], total: int, sizes: dict[int, float]) -> Clock:
            """`done` and `sizes` hold the updates done and the updates in an epoch, by stage."""
            update = sum(done.values()) + 1
            epochs = sum(done[i] / sizes[i] for i in done) + 1 / sizes[stage]
            return Clock(update, total, update / epochs, tuple(x for i in done for x in scores[i]))

        done, sizes = dict(enumerate(self.stage_updates)), dict(enumerate(self._stage_epoch_sizes))
        task_sizes = {i: row[task] for i, row in enumerate(self._task_epoch_sizes) if task in row}
        task_done = {i: self._count_task_updates(task, i, done[i]) for i in task_sizes}
        task_total = sum(self._count_task_updates(task, i, lengths[i]) for i in task_sizes)
        return Clocks(
            run=make_clock(done, sum(lengths), sizes),
            stage=make_clock({stage: done[stage]}, lengths[stage], sizes),
            task=make_clock(task_done, task_total, task_sizes),
        )

    def _count_task_updates(self, task: str, stage: int, updates: int) -> int:
        """Count how many of a stage's first `updates` belong to `task`."""
        order = self._task_order[stage]
        rounds, rest = divmod(updates, len(order))
        return rounds * order.count(task) + order[:rest].count(task)

    def state_dict(self) -> RawConfig:
        """Return the counters for a checkpoint's header."""
        counters = {"stage": self.stage, "done": self.stage_updates}
        return {**counters, "elapsed": self.elapsed, "stage_started": self._stage_started}

    def load_state_dict(self, state: RawConfig) -> None:
        """Restore the counters. The time spent on resuming is not charged to the budget."""
        self.stage, self.stage_updates = state["stage"], state["done"]
        self._started = self._now() - state["elapsed"]
        self._stage_started = state["stage_started"]
