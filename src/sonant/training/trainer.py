"""The one training loop. It runs stages of tasks, and never asks what kind of head it trains."""

from collections.abc import Generator, Iterator
from dataclasses import asdict

import torch

from sonant.console import log
from sonant.corpus.utterance import warn_of
from sonant.errors import Interrupted, TrainingError
from sonant.recognition.model_file import save_model
from sonant.schedules import Clock, Clocks
from sonant.seeds import derive_seed
from sonant.training.checkpoints import Checkpoint, Checkpoints
from sonant.training.heartbeat import Heartbeat
from sonant.training.monitor import Monitor
from sonant.training.outcome import Outcome
from sonant.training.run import Run
from sonant.training.setup import Setup
from sonant.training.signals import DeferredSignals
from sonant.training.speedups import sped_up
from sonant.training.task import Task, TaskState
from sonant.training.timeline import Timeline
from sonant.training.validation import History, Result, Validation

_CLOSING_SECONDS = 2.5  # For the report, and for Python to exit.


class Trainer:
    def __init__(self, run: Run, setup: Setup, heartbeat: Heartbeat, started: float) -> None:
        self.run, self.setup, self.recipe, self.model = run, setup, setup.recipe, setup.model
        self.team = setup.data.team
        self.timeline = Timeline(self.recipe, setup.batches_per_epoch(), started, self.team)
        self._closing_seconds = _CLOSING_SECONDS
        self._closing_seconds += setup.language.seconds_to_tune if setup.language else 0
        self.timeline.reserved_seconds = self._closing_seconds
        self.history = History(setup.criterion, len(self.recipe.stages))
        self.checkpoints = Checkpoints(run, self.recipe.checkpoints, self.history)
        self.monitor = Monitor(run, self.recipe, self.timeline, heartbeat)
        self._tasks: dict[str, Task] = {}
        self._resting: dict[str, TaskState] = {}  # Tasks of earlier stages.
        self._in_charge: Task | None = None
        self._laps = {"validation": 0, "periodic": 0}
        self._skipped_in_a_row, self._problems = 0, set(setup.data.problems)
        self._saved_at = self.team.now()

    def train(self) -> Generator[Result, None, None]:
        """Run every stage that is left, and yield each validation's result."""
        with DeferredSignals() as signals, sped_up(self.model, self.recipe):
            self.save()
            while True:
                yield from self._run_stage(signals)
                if not self.timeline.next_stage():
                    break

    def _run_stage(self, signals: DeferredSignals) -> Iterator[Result]:
        stage, settings = self.timeline.stage, self.recipe.tasks[self.timeline.stage]
        if len(self.recipe.stages) > 1:
            log.info("Stage %d of %d: %s", stage + 1, len(self.recipe.stages), ", ".join(settings))
        for name, feed in self.setup.feeds(stage).items():
            state = self._resting.pop(name, TaskState())
            self._tasks[name] = Task(
                settings[name], self.model, self.recipe.objectives, feed, state, self.team
            )
        try:
            while not self.timeline.stage_is_over() and not self.has_stalled():
                clocks = self.timeline.clocks(self.history.scores)
                self._update(self.timeline.turn, clocks)
                yield from self._after_update(clocks.run)
                if number := self.team.signalled(signals.received or 0):
                    self.save()
                    raise Interrupted(
                        f"Saved at update {self.timeline.updates:,}. "
                        f"To go on: sonant resume {self.run.path}",
                        number,
                    )
            if self.has_stalled():
                log.info("Stopping early: validation has stopped improving.")
            if not self.history.covers(self.timeline.updates):
                yield self._validate()
        finally:
            for name in settings:
                self._resting[name] = self._tasks[name].state()
                self._tasks.pop(name).stream.close()

    def _update(self, name: str, clocks: Clocks) -> None:
        task = self._tasks[name]
        if task is not self._in_charge:
            task.take_over()
            self._in_charge = task
        rule = self.recipe.stages[self.timeline.stage].update
        outcome = task.update(rule, clocks, derive_seed(self.recipe.seed, clocks.run.update))
        self.timeline.tick()
        if self.team.leads:
            self.monitor.updated(name, outcome)
            self._report_problems(outcome)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if outcome.fault else 0
        if outcome.fault:
            self._report_skip(outcome)

    def _report_problems(self, outcome: Outcome) -> None:
        if new := [one for one in dict.fromkeys(outcome.problems) if one not in self._problems]:
            self._problems.update(new)
            self.setup.data.problems += new
            warn_of(new, "Left out of a batch, and listed in problems.jsonl")

    def _report_skip(self, outcome: Outcome) -> None:
        log.warning("Skipped update %d: %s", self.timeline.updates, outcome.fault)
        if self._skipped_in_a_row >= self.recipe.max_skipped:
            self.monitor.flush()
            cure = "Check that the data is still there, and resume"
            if outcome.too_large:
                cure = "Resume with --set recompute=true, or start again with a lower max_seconds"
            elif not outcome.is_finite:
                cure = "If the same utterances are named each time, check them; otherwise start "
                cure += "again with a lower optimizer.lr"
            raise TrainingError(
                f"Stopped: {self._skipped_in_a_row} updates in a row were skipped. {cure}. "
                f"What was saved in {self.run.path} is kept."
            )

    def _after_update(self, clock: Clock) -> Iterator[Result]:
        validation, checkpoints = self.recipe.validation, self.recipe.checkpoints
        save = self.team.now() - self._saved_at >= 60 * checkpoints.minutes
        if checkpoints.every is not None and self._is_due("periodic", clock, checkpoints.every):
            if self.team.leads:
                self.checkpoints.keep_periodic(self.model, clock.update)
            save = True
        if self._is_due("validation", clock, validation.every) and clock.laps(validation.start):
            yield self._validate()
        elif save:
            self.save()

    def _is_due(self, what: str, clock: Clock, every: int | str) -> bool:
        """A share of the minutes is an estimate, and can slip back over the line just crossed."""
        before, now = self._laps[what], clock.laps(every)
        self._laps[what] = before if now == before - 1 else now
        return before < now

    def has_stalled(self) -> bool:
        patience = self.recipe.validation.patience
        return bool(patience and self.history.stalled_for(self.timeline.stage) >= patience)

    def _validate(self) -> Result:
        started = self.team.now()
        self.team.copy_leader(self.model)
        result = self.setup.validate(self.model)
        self._in_charge = None  # The model is now in evaluation mode.
        self.history.add(Validation(self.timeline.updates, self.timeline.stage, result.metrics))
        if self.team.leads:
            self.monitor.validated(result.metrics, self.history.criterion)
            self.checkpoints.keep_if_best(self.model, self.setup.steering_tags)
        self.save()  # For a large model, that takes as long.
        closing = self.setup.validations_to_close * (self.team.now() - started)
        self.timeline.reserved_seconds = self._closing_seconds + closing
        return result

    def save(self, finished: bool = False) -> None:
        """Write all that resuming needs. No generator's state is among it: every random
        choice derives from the seed and the counters."""
        self._saved_at = self.team.now()
        if not self.team.leads:
            return
        self.monitor.flush()
        if self._problems:
            self.run._list_problems(self.setup.data.problems)
        if self.timeline.updates and not self.history.validations:
            save_model(self.model, self.run.model_path)  # The latest will do until one is best.
        tasks = self._resting | {name: task.state() for name, task in self._tasks.items()}
        tensors = {f"model/{name}": one for name, one in self.model.state_dict().items()}
        for name, state in tasks.items():
            tensors |= {f"tasks/{name}/{key}": one for key, one in state.tensors.items()}
        tensors |= {f"seconds/{k}": torch.tensor(v) for k, v in self.setup.data.measured.items()}
        header = {
            "finished": finished,
            "recipe": self.recipe.dump(),
            "inventories": self.model.inventories,
            "fingerprint": self.setup.fingerprint,
            "timeline": self.timeline.state(),
            "tasks": {name: [state.position, state.per_pass] for name, state in tasks.items()},
            "validations": [asdict(validation) for validation in self.history.validations],
            "laps": self._laps,
            "skipped_in_a_row": self._skipped_in_a_row,
            "metrics_bytes": self.monitor.metrics_bytes,
        }
        self.checkpoints.save_state(self.timeline.updates, header, tensors)

    def restore(self, checkpoint: Checkpoint) -> None:
        header = checkpoint.header
        self.timeline.restore(header["timeline"])
        for name, (position, per_pass) in header["tasks"].items():
            self._resting[name] = TaskState(position, per_pass, checkpoint.under(f"tasks/{name}/"))
        for validation in header["validations"]:
            self.history.add(Validation(**validation))
        self._laps, self._skipped_in_a_row = header["laps"], header["skipped_in_a_row"]
        self.monitor.metrics_bytes = header["metrics_bytes"]
        if self.team.leads:
            self.checkpoints.forget_after(self.timeline.updates)
