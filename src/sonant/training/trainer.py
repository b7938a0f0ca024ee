"""The training loop.

`Trainer` runs a recipe's stages. In each, the tasks take turns at a training step (see `step`),
and between steps the trainer validates, saves checkpoints, and checks whether to stop.
"""

import signal
import threading
from collections.abc import Generator, Iterator
from dataclasses import asdict
from typing import Any, Self

import torch

from sonant.corpus.utterance import log_problems
from sonant.model.frozen_file import FrozenWeights
from sonant.model.weights import frozen_names
from sonant.training.checkpoint import Checkpoint, CheckpointManager
from sonant.training.methods.base import Objective, StepResult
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
from sonant.utils.settings import RawConfig

_FINALIZE_SECONDS = 2.5  # Kept back from a time budget, to write the report and exit Python.
_FINAL_SAVES = 3  # The end of a run reads and writes about this many times as much as a validation.
# Under a budget of minutes, validations are skipped so that they take at most the first share of
# the time. They are never skipped for longer than the second share, in case one was slow by chance.
_MAX_VALIDATION_SHARE, _MAX_VALIDATION_GAP = 0.1, 0.3
_SAVED_BYTES_PER_SECOND = 200e6  # For the time that writing and checking the final model takes.


class DeferredSignals:
    """Records Ctrl-C or SIGTERM in `received`, so that the trainer can save before it stops.

    A further signal after Ctrl-C interrupts at once. With several workers, the launcher passes a
    second Ctrl-C on as SIGTERM.
    """

    def __init__(self) -> None:
        self.received = 0
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other may handle signals.
            for signum in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[signum] = signal.signal(signum, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for signum, handler in self._previous_handlers.items():
            signal.signal(signum, handler or signal.SIG_DFL)

    def _handle(self, signum: int, frame: object) -> None:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = signum


class Trainer:
    """Trains a prepared run, whatever its encoder, heads and update rules are.

    Every worker runs the same loop, but only rank 0 logs and saves. `started` is the
    `time.monotonic()` from which a budget of minutes counts.
    """

    def __init__(self, run: Run, setup: PreparedRun, heartbeat: Heartbeat, started: float) -> None:
        self.run, self.setup, self.recipe, self.model = run, setup, setup.recipe, setup.model
        self.dist = setup.data.dist
        self.timeline = Timeline(self.recipe, setup.batches_per_epoch(), started, self.dist)
        tuning_seconds = setup.decoding.tuning_seconds if setup.decoding else 0
        self.frozen_names = frozen_names(self.model, (t.freeze for t in self.recipe.all_tasks))
        weights = self.model.state_dict()
        saving_seconds = sum(weights[n].nbytes for n in self.frozen_names) / _SAVED_BYTES_PER_SECOND
        self._finalize_seconds = _FINALIZE_SECONDS + tuning_seconds + saving_seconds
        self.timeline.reserved_seconds = self._finalize_seconds
        self._resumed_frozen: FrozenWeights | None = None
        self.history = ValidationHistory(setup.selection_metric, len(self.recipe.stages))
        self.checkpoints = CheckpointManager(run, self.recipe.checkpoints, self.history)
        self.monitor = Monitor(run, self.recipe, self.timeline, heartbeat)
        self._tasks: dict[str, Task] = {}
        self._idle_task_states: dict[str, TaskState] = {}  # From earlier stages, or a checkpoint.
        self._active_task: Task | None = None
        self._objective_states: dict[str, RawConfig] = {}
        self._periods_done = {"validation": 0, "periodic": 0}
        self._consecutive_skips = 0
        self._known_problems = set(setup.data.problems)
        self._last_save_time = self._next_validation_time = self.dist.now()

    def train(self) -> Generator[ValidationResult, None, None]:
        """Run the remaining stages, and yield the result of each validation."""
        with DeferredSignals() as signals, wrap_encoder_blocks(self.model, self.recipe):
            if self.dist.is_main:
                frozen = self._resumed_frozen
                frozen = frozen or FrozenWeights.from_model(self.model, self.frozen_names)
                self.checkpoints.store_frozen(frozen)
            self.save_checkpoint()
            yield from self._run_stage(signals)
            while self.timeline.next_stage():
                yield from self._run_stage(signals)

    def _run_stage(self, signals: DeferredSignals) -> Iterator[ValidationResult]:
        recipe, timeline = self.recipe, self.timeline
        stage, settings = timeline.stage, recipe.tasks[timeline.stage]
        if len(recipe.stages) > 1:
            log.info("Stage %d of %d: %s", stage + 1, len(recipe.stages), ", ".join(settings))
        objectives = self._prepare_objectives(stage)
        for name, data in self.setup.task_data(stage).items():
            state = self._idle_task_states.pop(name, TaskState())
            task = Task(settings[name], self.model, objectives, data, state, self.dist)
            self._tasks[name] = task
        try:
            while not timeline.is_stage_over() and not self.should_stop_early():
                clocks = timeline.clocks(self.history.scores)
                self._train_step(timeline.current_task, clocks)
                yield from self._validate_or_save(clocks.run)
                if signum := self.dist.sync_signal(signals.received):
                    self.save_checkpoint()
                    cure = f"To go on: sonant resume {self.run.path}"
                    message = f"Saved at update {timeline.updates:,}. {cure}"
                    raise TrainingInterrupted(message, signum)
            if self.should_stop_early():
                log.info("Stopping early: validation has stopped improving.")
            if not self.history.has_validated(timeline.updates):
                yield self._validate()
        finally:
            for name in settings:
                self._idle_task_states[name] = self._tasks[name].state()
                self._tasks.pop(name).loader.close()

    def _prepare_objectives(self, stage: int) -> dict[str, Objective]:
        """Return the objectives that a stage uses, each with its state."""
        states, objectives = self._objective_states, self.recipe.objectives
        losses = {name for task in self.recipe.tasks[stage].values() for name in task.losses}
        names = [name for name in objectives if name in losses]
        for name in names:
            if name not in states:
                state = self.setup.prepare_objective(name, stage) if self.dist.is_main else {}
                states[name] = self.dist.broadcast_object(state, f"the objective '{name}'")
        return {name: objectives[name].with_state(states[name]) for name in names}

    def _train_step(self, task_name: str, clocks: Clocks) -> None:
        task = self._tasks[task_name]
        if task is not self._active_task:
            task.activate()
            self._active_task = task
        rule = self.recipe.stages[self.timeline.stage].update
        result = task.train_step(rule, clocks, derive_seed(self.recipe.seed, clocks.run.update))
        self.timeline.advance()
        if self.dist.is_main:
            self.monitor.log_step(task_name, result)
            self._report_problems(result)
        self._consecutive_skips = self._consecutive_skips + 1 if result.skip_reason else 0
        if result.skip_reason:
            self._report_skip(result)

    def _report_problems(self, result: StepResult) -> None:
        """Warn, once each, about the utterances that were left out of their batch."""
        new = [p for p in dict.fromkeys(result.problems) if p not in self._known_problems]
        if new:
            self._known_problems.update(new)
            self.setup.data.problems += new
            log_problems(new, "Left out of a batch, and listed in problems.jsonl")

    def _report_skip(self, result: StepResult) -> None:
        """Warn of a skipped update, and stop the run if there have been too many in a row."""
        log.warning("Skipped update %d: %s", self.timeline.updates, result.skip_reason)
        if self._consecutive_skips < self.recipe.max_skipped:
            return
        self.monitor.flush()
        cure = "Check that the data is still there, and resume"
        if result.oom_batches:
            cure = "Resume with --set recompute=true, or start again with a lower max_seconds"
        elif not result.is_finite:
            cure = "If the same utterances are named each time, check them; otherwise start "
            cure += "again with a lower learning rate (optimizer.lr)"
        raise TrainingError(
            f"Stopped: {self._consecutive_skips} updates in a row were skipped. {cure}. "
            f"What was saved in {self.run.path} is kept."
        )

    def should_stop_early(self) -> bool:
        """Return whether this stage has had `validation.patience` validations since its best."""
        patience = self.recipe.validation.patience
        return bool(patience and self.history.num_since_best(self.timeline.stage) >= patience)

    def _validate_or_save(self, clock: Clock) -> Iterator[ValidationResult]:
        """Do whichever of a periodic model, a validation and a checkpoint are due."""
        validation, checkpoints = self.recipe.validation, self.recipe.checkpoints
        is_save_due = self.dist.now() - self._last_save_time >= 60 * checkpoints.minutes
        if checkpoints.every is not None and self._is_due("periodic", clock, checkpoints.every):
            if self.dist.is_main:
                self.checkpoints.save_periodic(self.model, clock.update)
            is_save_due = True
        has_started = clock.num_periods(validation.start) > 0
        is_due = self._is_due("validation", clock, validation.every) and has_started
        may_skip = validation.every == type(validation)().every  # Only at the default interval.
        if is_due and not (may_skip and self.dist.now() < self._next_validation_time):
            yield self._validate()
        elif is_save_due:
            self.save_checkpoint()

    def _is_due(self, event: str, clock: Clock, interval: int | str) -> bool:
        """Return whether another `interval` has been completed since the last call for `event`.

        Under a time budget, a percentage rests on an estimate of the run's length. The count can
        therefore slip back by one, which must not make the event happen twice.
        """
        previous, current = self._periods_done[event], clock.num_periods(interval)
        self._periods_done[event] = previous if current == previous - 1 else current
        return previous < current

    def _validate(self) -> ValidationResult:
        """Validate and save, and set aside the time that the final validations will take."""
        timeline, started = self.timeline, self.dist.now()
        self.dist.broadcast_weights(self.model, self.frozen_names)
        result = self.setup.validate(self.model)
        scoring_seconds = self.dist.now() - started
        self._active_task = None  # Validation has put the model in evaluation mode.
        self.history.add(ValidationRecord(timeline.updates, timeline.stage, result.metrics))
        if self.dist.is_main:
            self.monitor.log_validation(result.metrics, self.history.selection_metric)
            self.checkpoints.save_if_best(self.model, self.setup.data.selection_tags)
        self.save_checkpoint()
        seconds = self.dist.now() - started
        longest_gap = _MAX_VALIDATION_GAP * 60 * (self.recipe.budget.minutes or 0)
        self._next_validation_time = started + min(seconds / _MAX_VALIDATION_SHARE, longest_gap)
        final_seconds = self.setup.final_validation_cost * scoring_seconds
        final_seconds += _FINAL_SAVES * (seconds - scoring_seconds)
        timeline.reserved_seconds = self._finalize_seconds + final_seconds
        return result

    def save_checkpoint(self, finished: bool = False) -> None:
        """Write all that is needed to resume exactly.

        No random generator's state is saved: every random draw derives from the seed and counters.
        """
        self._last_save_time = self.dist.now()
        if not self.dist.is_main:
            return
        self.monitor.flush()
        if self._known_problems:
            write_problems(self.run, self.setup.data.problems)
        if self.timeline.updates and not self.history.records:
            # Before any validation, the latest model is kept.
            self.checkpoints.save_model(self.model, self.run.model_path)
        tasks = self._idle_task_states | {name: task.state() for name, task in self._tasks.items()}
        tensors = dict[str, torch.Tensor]()
        for name, state in tasks.items():
            tensors |= {f"tasks/{name}/{key}": tensor for key, tensor in state.tensors.items()}
        for name, durations in self.setup.data.lazy_durations.items():
            tensors[f"seconds/{name}"] = torch.tensor(durations)
        header = {
            "finished": finished,
            "recipe": self.recipe.dump(),
            "inventories": self.model.inventories,
            "fingerprint": self.setup.fingerprint,
            "timeline": self.timeline.state_dict(),
            "tasks": {name: [s.position, s.batches_per_pass] for name, s in tasks.items()},
            "objectives": self._objective_states,
            "validations": [asdict(record) for record in self.history.records],
            "laps": self._periods_done,
            "skipped_in_a_row": self._consecutive_skips,
            "metrics_bytes": self.monitor.metrics_bytes,
        }
        self.checkpoints.save_state(self.timeline.updates, self.model, header, tensors)

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore the counters, tasks and validation history. `prepare` has loaded the weights."""
        header, self._resumed_frozen = checkpoint.header, checkpoint.frozen
        self.timeline.load_state_dict(header["timeline"])
        for name, (position, batches_per_epoch) in header["tasks"].items():
            tensors = checkpoint.tensors_under(f"tasks/{name}/")
            self._idle_task_states[name] = TaskState(position, batches_per_epoch, tensors)
        self._objective_states = header.get("objectives", {})
        for record in header["validations"]:
            self.history.add(ValidationRecord(**record))
        self._periods_done, self._consecutive_skips = header["laps"], header["skipped_in_a_row"]
        self.monitor.metrics_bytes = header["metrics_bytes"]
        if self.dist.is_main:
            self.checkpoints.delete_after(self.timeline.updates)
