"""Holding Ctrl-C and SIGTERM back until the trainer has saved.

The one training loop. It runs stages of tasks, and never asks what kind of head it trains.
"""

import signal
import threading
from collections.abc import Generator, Iterator
from dataclasses import asdict
from typing import Any, Self

import torch

from sonant.corpus.utterance import log_problems
from sonant.model.io import save_model
from sonant.training.checkpoint import Checkpoint, CheckpointManager
from sonant.training.methods.base import StepResult
from sonant.training.prepare import PreparedRun
from sonant.training.reporting.monitor import Monitor
from sonant.training.run_dir import Heartbeat, Run, write_problems
from sonant.training.step import Task, TaskState, wrap_encoder_blocks
from sonant.training.timeline import Timeline
from sonant.training.validation import ValidationHistory, ValidationRecord, ValidationResult
from sonant.utils.console import log
from sonant.utils.errors import TrainingError, TrainingInterrupted
from sonant.utils.schedules import Clock, Clocks
from sonant.utils.seeds import derive_seed


class DeferredSignals:
    """Notes a signal in `received`. Only a second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other may handle signals.
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, frame: object) -> None:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number


_FINALIZE_SECONDS = 2.5  # For the report, and for Python to exit.


class Trainer:
    def __init__(self, run: Run, setup: PreparedRun, heartbeat: Heartbeat, started: float) -> None:
        self.run, self.setup, self.recipe, self.model = run, setup, setup.recipe, setup.model
        self.dist = setup.data.dist
        self.timeline = Timeline(self.recipe, setup.batches_per_epoch(), started, self.dist)
        self._finalize_seconds = _FINALIZE_SECONDS
        self._finalize_seconds += setup.decoding.tuning_seconds if setup.decoding else 0
        self.timeline.reserved_seconds = self._finalize_seconds
        self.history = ValidationHistory(setup.selection_metric, len(self.recipe.stages))
        self.checkpoints = CheckpointManager(run, self.recipe.checkpoints, self.history)
        self.monitor = Monitor(run, self.recipe, self.timeline, heartbeat)
        self._tasks: dict[str, Task] = {}
        self._idle_task_states: dict[str, TaskState] = {}  # Tasks of earlier stages.
        self._active_task: Task | None = None
        self._periods_done = {"validation": 0, "periodic": 0}
        self._consecutive_skips, self._problems = 0, set(setup.data.problems)
        self._saved_at = self.dist.now()

    def train(self) -> Generator[ValidationResult, None, None]:
        """Run every stage that is left, and yield each validation's result."""
        with DeferredSignals() as signals, wrap_encoder_blocks(self.model, self.recipe):
            self.save_checkpoint()
            while True:
                yield from self._run_stage(signals)
                if not self.timeline.next_stage():
                    break

    def _run_stage(self, signals: DeferredSignals) -> Iterator[ValidationResult]:
        stage, settings = self.timeline.stage, self.recipe.tasks[self.timeline.stage]
        if len(self.recipe.stages) > 1:
            log.info("Stage %d of %d: %s", stage + 1, len(self.recipe.stages), ", ".join(settings))
        for name, feed in self.setup.task_data(stage).items():
            state = self._idle_task_states.pop(name, TaskState())
            self._tasks[name] = Task(
                settings[name], self.model, self.recipe.objectives, feed, state, self.dist
            )
        try:
            while not self.timeline.is_stage_over() and not self.should_stop_early():
                clocks = self.timeline.clocks(self.history.scores)
                self._train_step(self.timeline.current_task, clocks)
                yield from self._validate_or_save(clocks.run)
                if number := self.dist.sync_signal(signals.received or 0):
                    self.save_checkpoint()
                    raise TrainingInterrupted(
                        f"Saved at update {self.timeline.updates:,}. "
                        f"To go on: sonant resume {self.run.path}",
                        number,
                    )
            if self.should_stop_early():
                log.info("Stopping early: validation has stopped improving.")
            if not self.history.has_validated(self.timeline.updates):
                yield self._validate()
        finally:
            for name in settings:
                self._idle_task_states[name] = self._tasks[name].state()
                self._tasks.pop(name).loader.close()

    def _train_step(self, name: str, clocks: Clocks) -> None:
        task = self._tasks[name]
        if task is not self._active_task:
            task.activate()
            self._active_task = task
        rule = self.recipe.stages[self.timeline.stage].update
        outcome = task.train_step(rule, clocks, derive_seed(self.recipe.seed, clocks.run.update))
        self.timeline.advance()
        if self.dist.is_main:
            self.monitor.log_step(name, outcome)
            self._report_problems(outcome)
        self._consecutive_skips = self._consecutive_skips + 1 if outcome.skip_reason else 0
        if outcome.skip_reason:
            self._report_skip(outcome)

    def _report_problems(self, outcome: StepResult) -> None:
        if new := [one for one in dict.fromkeys(outcome.problems) if one not in self._problems]:
            self._problems.update(new)
            self.setup.data.problems += new
            log_problems(new, "Left out of a batch, and listed in problems.jsonl")

    def _report_skip(self, outcome: StepResult) -> None:
        log.warning("Skipped update %d: %s", self.timeline.updates, outcome.skip_reason)
        if self._consecutive_skips >= self.recipe.max_skipped:
            self.monitor.flush()
            cure = "Check that the data is still there, and resume"
            if outcome.oom_batches:
                cure = "Resume with --set recompute=true, or start again with a lower max_seconds"
            elif not outcome.is_finite:
                cure = "If the same utterances are named each time, check them; otherwise start "
                cure += "again with a lower optimizer.lr"
            raise TrainingError(
                f"Stopped: {self._consecutive_skips} updates in a row were skipped. {cure}. "
                f"What was saved in {self.run.path} is kept."
            )

    def _validate_or_save(self, clock: Clock) -> Iterator[ValidationResult]:
        validation, checkpoints = self.recipe.validation, self.recipe.checkpoints
        save = self.dist.now() - self._saved_at >= 60 * checkpoints.minutes
        if checkpoints.every is not None and self._is_due("periodic", clock, checkpoints.every):
            if self.dist.is_main:
                self.checkpoints.save_periodic(self.model, clock.update)
            save = True
        if self._is_due("validation", clock, validation.every) and clock.num_periods(
            validation.start
        ):
            yield self._validate()
        elif save:
            self.save_checkpoint()

    def _is_due(self, what: str, clock: Clock, every: int | str) -> bool:
        """A share of the minutes is an estimate, and can slip back over the line just crossed."""
        before, now = self._periods_done[what], clock.num_periods(every)
        self._periods_done[what] = before if now == before - 1 else now
        return before < now

    def should_stop_early(self) -> bool:
        patience = self.recipe.validation.patience
        return bool(patience and self.history.num_since_best(self.timeline.stage) >= patience)

    def _validate(self) -> ValidationResult:
        started = self.dist.now()
        self.dist.broadcast_weights(self.model)
        result = self.setup.validate(self.model)
        self._active_task = None  # The model is now in evaluation mode.
        self.history.add(
            ValidationRecord(self.timeline.updates, self.timeline.stage, result.metrics)
        )
        if self.dist.is_main:
            self.monitor.log_validation(result.metrics, self.history.selection_metric)
            self.checkpoints.save_if_best(self.model, self.setup.selection_tags)
        self.save_checkpoint()  # For a large model, that takes as long.
        closing = self.setup.final_validation_cost * (self.dist.now() - started)
        self.timeline.reserved_seconds = self._finalize_seconds + closing
        return result

    def save_checkpoint(self, finished: bool = False) -> None:
        """Write all that resuming needs. No generator's state is among it: every random
        choice derives from the seed and the counters."""
        self._saved_at = self.dist.now()
        if not self.dist.is_main:
            return
        self.monitor.flush()
        if self._problems:
            write_problems(self.run, self.setup.data.problems)
        if self.timeline.updates and not self.history.records:
            save_model(self.model, self.run.model_path)  # The latest will do until one is best.
        tasks = self._idle_task_states | {name: task.state() for name, task in self._tasks.items()}
        tensors = {f"model/{name}": one for name, one in self.model.state_dict().items()}
        for name, state in tasks.items():
            tensors |= {f"tasks/{name}/{key}": one for key, one in state.tensors.items()}
        tensors |= {
            f"seconds/{k}": torch.tensor(v) for k, v in self.setup.data.lazy_durations.items()
        }
        header = {
            "finished": finished,
            "recipe": self.recipe.dump(),
            "inventories": self.model.inventories,
            "fingerprint": self.setup.fingerprint,
            "timeline": self.timeline.state_dict(),
            "tasks": {
                name: [state.position, state.batches_per_epoch] for name, state in tasks.items()
            },
            "validations": [asdict(validation) for validation in self.history.records],
            "laps": self._periods_done,
            "skipped_in_a_row": self._consecutive_skips,
            "metrics_bytes": self.monitor.metrics_bytes,
        }
        self.checkpoints.save_state(self.timeline.updates, header, tensors)

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        header = checkpoint.header
        self.timeline.load_state_dict(header["timeline"])
        for name, (position, per_pass) in header["tasks"].items():
            self._idle_task_states[name] = TaskState(
                position, per_pass, checkpoint.tensors_under(f"tasks/{name}/")
            )
        for validation in header["validations"]:
            self.history.add(ValidationRecord(**validation))
        self._periods_done, self._consecutive_skips = header["laps"], header["skipped_in_a_row"]
        self.monitor.metrics_bytes = header["metrics_bytes"]
        if self.dist.is_main:
            self.checkpoints.delete_after(self.timeline.updates)
