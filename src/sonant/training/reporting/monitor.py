"""Logging during training: the progress bar, the console, `metrics.jsonl` and the trackers."""

import json
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any, BinaryIO

from sonant.training.config.schema import TRAIN_SAMPLE_TAG, Recipe
from sonant.training.methods.base import PHASES, StepResult, mean_by_key
from sonant.training.reporting.trackers import LogFn, RgbImage
from sonant.training.run_dir import Heartbeat, Run, read_run_info
from sonant.training.timeline import Timeline
from sonant.training.validation import MetricsBySet, SelectionMetric, format_metrics
from sonant.utils.console import ProgressBar, format_clock, log
from sonant.utils.errors import SonantError
from sonant.utils.settings import RawConfig

_SECONDS_BETWEEN_REDRAWS = 0.5
_RECENT_STEPS = 50  # The progress bar averages its speed and loss over this many.


class Monitor:
    """Sends the results of steps and validations to every place that shows them, from rank 0."""

    def __init__(self, run: Run, recipe: Recipe, timeline: Timeline, heartbeat: Heartbeat) -> None:
        self._run, self._recipe, self._timeline, self._heartbeat = run, recipe, timeline, heartbeat
        self._progress = ProgressBar("Training")
        self._trackers: list[LogFn] = []
        self._unlogged: dict[str, list[StepResult]] = {}  # By task.
        self._recent: deque[StepResult] = deque(maxlen=_RECENT_STEPS)
        self._latest_score, self._last_draw_time = "", 0.0
        self.metrics_bytes = 0
        """The length of the valid part of `metrics.jsonl`. A resumed run cuts off the rest."""

    @contextmanager
    def open(self) -> Iterator[None]:
        """Cut `metrics.jsonl` back to the checkpoint, and start the trackers and the bar."""
        with self._open_metrics_file() as file:
            self.metrics_bytes = file.truncate(min(self.metrics_bytes, file.tell()))
        run_id, first_update = read_run_info(self._run)["id"], self._timeline.updates + 1
        with ExitStack() as stack:
            for tracker in self._recipe.watch.trackers:
                opened = tracker.open(self._run.path, run_id, self._recipe.dump(), first_update)
                self._trackers.append(stack.enter_context(opened))
            stack.callback(self._trackers.clear)
            stack.enter_context(self._progress)
            yield

    def log_step(self, task: str, result: StepResult) -> None:
        """Record one training step. Steps are written out together, every `watch.every` updates."""
        self._heartbeat.set_status("training", self._timeline.updates)
        self._unlogged.setdefault(task, []).append(result)
        self._recent.append(result)
        if self._timeline.updates % self._recipe.watch.every == 0:
            self.flush()
        if time.monotonic() - self._last_draw_time >= _SECONDS_BETWEEN_REDRAWS:
            self._last_draw_time = time.monotonic()
            self._draw_progress()

    def _draw_progress(self) -> None:
        timeline, recent = self._timeline, self._recent
        total = max(sum(timeline.stage_lengths()), 1)
        busy_seconds = sum(sum(step.phase_seconds.values()) for step in recent)
        speed = sum(step.audio_seconds for step in recent) / busy_seconds
        details = [f"{speed:,.0f}× real time", self._latest_score, f"epoch {timeline.epochs:.1f}"]
        if all("total" in step.losses for step in recent):
            details.append(f"loss {fmean(step.losses['total'] for step in recent):.3f}")
        left = (total - timeline.updates) * timeline.seconds_per_update + timeline.reserved_seconds
        self._progress.update(timeline.updates / total, *filter(None, details), seconds_left=left)

    def flush(self) -> None:
        """Write a line of `metrics.jsonl` for each task, summarising its steps since the last."""
        for task, steps in self._unlogged.items():
            applied = [step for step in steps if not step.skip_reason]
            line: RawConfig = {"updates": len(steps), "skipped": len(steps) - len(applied)}
            if applied:
                line["losses"] = mean_by_key([step.losses for step in applied])
                if metrics := mean_by_key([step.metrics for step in applied]):
                    line["figures"] = metrics
                line["rates"] = applied[-1].lrs
                line["gradient_norm"] = fmean(step.grad_norm for step in applied)
            line["audio_seconds"] = sum(step.audio_seconds for step in steps)
            line["seconds"] = {key: sum(s.phase_seconds[key] for s in steps) for key in PHASES}
            self._write_metrics({"event": "train", "task": task}, line, task)
        self._unlogged.clear()

    def log_validation(
        self, metrics: MetricsBySet, selection: SelectionMetric, event: str = "valid"
    ) -> None:
        """Write a line of `metrics.jsonl` for each set and head, and a summary to the console."""
        self.flush()
        self._heartbeat.set_status("validating", self._timeline.updates)
        for tag, heads in metrics.items():
            for head, values in heads.items():
                labels = {"event": event, "set": tag, "head": head}
                self._write_metrics(labels, values, f"{event}/{tag}/{head}")
        if "wer" in metrics[selection.tag][selection.head]:
            self._latest_score = self._format_error_rate(metrics, selection.tag, selection.head)
        when = f"update {self._timeline.updates:,}" if event == "valid" else event
        summary = "; ".join(self._summarize(metrics, selection))
        log.info("%s  %s: %s", format_clock(self._timeline.elapsed), when, summary)

    def _summarize(self, metrics: MetricsBySet, selection: SelectionMetric) -> Iterator[str]:
        """Yield a phrase for each validation set, the groups, the training data and other heads."""
        model = self._recipe.model
        main = {tag: heads[selection.head] for tag, heads in metrics.items()}
        # Error rates say enough about a speech recogniser. Other models show all their metrics.
        is_asr = selection.head in model.text_heads and model.frontend.input_type != "text"
        for tag, values in main.items():
            if tag != TRAIN_SAMPLE_TAG and "/" not in tag:
                also = [selection.metric] if is_asr else list(values)
                yield f"{tag} {format_metrics(values, selection.head_settings, also)}"
        if groups := sorted((tag for tag in main if "/" in tag), key=lambda tag: main[tag]["wer"]):
            extremes = dict.fromkeys([groups[0], groups[-1]])
            yield " to ".join(f"{g.partition('/')[2]} {main[g]['wer']:.1f}%" for g in extremes)
        if "wer" in main.get(TRAIN_SAMPLE_TAG, {}):
            yield f"train {self._format_error_rate(metrics, TRAIN_SAMPLE_TAG, selection.head)}"
        for head, values in metrics[selection.tag].items():
            settings = model.heads[head]
            # A head like the main one, such as intermediate CTC, would add little.
            if "wer" in values and settings.kind != selection.head_settings.kind:
                yield f"{head} {self._format_error_rate(metrics, selection.tag, head)}"
            elif "wer" not in values and head != selection.head:
                for name, metric in settings.extra_metrics.items():
                    if metric.can_select and name in values:
                        yield f"{head} {metric.template.format(values[name])}"

    def _format_error_rate(self, metrics: MetricsBySet, tag: str, head: str) -> str:
        """Format only the head's first metric, which is its WER or PER."""
        return format_metrics(metrics[tag][head], self._recipe.model.heads[head]).partition(",")[0]

    def log_images(self, images: Mapping[str, RgbImage]) -> None:
        """Send named images to the trackers."""
        for log_values in self._trackers:
            log_values(self._timeline.updates, images)

    def _write_metrics(self, labels: RawConfig, values: Mapping[str, Any], prefix: str) -> None:
        """Append a line to `metrics.jsonl`, and send its values to the trackers under `prefix`."""
        timeline = self._timeline
        line = labels | {"update": timeline.updates, "stage": timeline.stage + 1}
        line |= {"epoch": timeline.epochs, "elapsed": timeline.elapsed, **values}
        with self._open_metrics_file() as file:
            self.metrics_bytes += file.write(json.dumps(_to_json_value(line)).encode() + b"\n")
        for log_values in self._trackers:
            log_values(timeline.updates, _flatten(values, prefix))

    @contextmanager
    def _open_metrics_file(self) -> Iterator[BinaryIO]:
        try:
            with self._run.metrics_path.open("ab") as file:
                yield file
        except OSError as error:
            raise SonantError(
                f"Cannot write {self._run.metrics_path}: {error.strerror}. "
                f"Fix that, and then run: sonant resume {self._run.path}"
            ) from None


def _to_json_value(value: Any) -> Any:
    """Round floats to six figures, and replace infinity and NaN, which JSON lacks, by `None`."""
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def _flatten(value: Any, name: str) -> dict[str, float]:
    """Flatten nested mappings into one, joining their keys with slashes after `name`."""
    if not isinstance(value, Mapping):
        return {name: value}
    return {k: v for key, item in value.items() for k, v in _flatten(item, f"{name}/{key}").items()}
