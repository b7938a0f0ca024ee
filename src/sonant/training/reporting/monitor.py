"""Everything that shows a run's progress: the bar, metrics.jsonl and the trackers."""

import json
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from statistics import fmean
from typing import Any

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


class Monitor:
    def __init__(self, run: Run, recipe: Recipe, timeline: Timeline, heartbeat: Heartbeat) -> None:
        self._run, self._recipe, self._timeline = run, recipe, timeline
        self._heartbeat = heartbeat
        self._progress = ProgressBar("Training")
        self._trackers: list[LogFn] = []
        self._unlogged: dict[str, list[StepResult]] = {}
        self._recent: deque[StepResult] = deque(maxlen=50)
        self._latest_score, self._drawn_at = "", 0.0
        self.metrics_bytes = 0
        """How much of metrics.jsonl is valid. A resumed run cuts off the rest."""

    @contextmanager
    def open(self) -> Iterator[None]:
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

    def log_step(self, task: str, outcome: StepResult) -> None:
        self._heartbeat.set_status("training", self._timeline.updates)
        self._unlogged.setdefault(task, []).append(outcome)
        self._recent.append(outcome)
        if self._timeline.updates % self._recipe.watch.every == 0:
            self.flush()
        if time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_REDRAWS:
            self._drawn_at = time.monotonic()
            self._draw_progress()

    def _draw_progress(self) -> None:
        timeline, recent = self._timeline, self._recent
        total = max(sum(timeline.stage_lengths()), 1)
        busy = sum(sum(outcome.phase_seconds.values()) for outcome in recent)
        speed = sum(outcome.audio_seconds for outcome in recent) / busy
        details = [f"{speed:,.0f}× real time", self._latest_score, f"epoch {timeline.epochs:.1f}"]
        with suppress(KeyError):
            details.append(f"loss {fmean(outcome.losses['total'] for outcome in recent):.3f}")
        left = (total - timeline.updates) * timeline.seconds_per_update + timeline.reserved_seconds
        self._progress.update(timeline.updates / total, *filter(None, details), seconds_left=left)

    def flush(self) -> None:
        """Write a line for each task's updates since its last."""
        for task, outcomes in self._unlogged.items():
            applied = [outcome for outcome in outcomes if not outcome.skip_reason]
            line: RawConfig = {"updates": len(outcomes), "skipped": len(outcomes) - len(applied)}
            if applied:
                line["losses"] = mean_by_key([outcome.losses for outcome in applied])
                if figures := mean_by_key([outcome.metrics for outcome in applied]):
                    line["figures"] = figures
                line["rates"] = applied[-1].lrs
                line["gradient_norm"] = fmean(outcome.grad_norm for outcome in applied)
            line["audio_seconds"] = sum(outcome.audio_seconds for outcome in outcomes)
            line["seconds"] = {
                key: sum(one.phase_seconds[key] for one in outcomes) for key in PHASES
            }
            self._write_metrics({"event": "train", "task": task}, line, task)
        self._unlogged.clear()

    def log_validation(
        self, metrics: MetricsBySet, criterion: SelectionMetric, event: str = "valid"
    ) -> None:
        self.flush()
        self._heartbeat.set_status("validating", self._timeline.updates)
        for tag, heads in metrics.items():
            for head, values in heads.items():
                labels = {"event": event, "set": tag, "head": head}
                self._write_metrics(labels, values, f"{event}/{tag}/{head}")
        main = {tag: heads[criterion.head] for tag, heads in metrics.items()}
        if "wer" in main[criterion.tag]:
            self._latest_score = _format_error_rate(main[criterion.tag])
        is_text = self._recipe.model.frontend.kind == "text"
        also = ("bleu", "accuracy") if is_text else [criterion.metric]
        own = self._recipe.model.heads
        also = also if criterion.head in self._recipe.model.text_heads else [*also, "accuracy"]
        parts = [
            f"{tag} {format_metrics(main[tag], also)}"
            for tag in main
            if tag != TRAIN_SAMPLE_TAG and "/" not in tag
        ]
        if groups := sorted((one for one in main if "/" in one), key=lambda one: main[one]["wer"]):
            ends = dict.fromkeys([groups[0], groups[-1]])
            parts.append(
                " to ".join(f"{tag.partition('/')[2]} {main[tag]['wer']:.1f}%" for tag in ends)
            )
        if "wer" in main.get(TRAIN_SAMPLE_TAG, {}):
            parts.append(f"train {_format_error_rate(main[TRAIN_SAMPLE_TAG])}")
        for name, values in metrics[criterion.tag].items():
            if "wer" in values and own[name].kind != own[criterion.head].kind:
                parts.append(f"{name} {_format_error_rate(values)}")
            elif "accuracy" in values and "wer" not in values and name != criterion.head:
                parts.append(f"{name} accuracy {values['accuracy']:.1f}%")
        when = f"update {self._timeline.updates:,}" if event == "valid" else event
        log.info("%s  %s: %s", format_clock(self._timeline.elapsed), when, "; ".join(parts))

    def log_images(self, images: Mapping[str, RgbImage]) -> None:
        for record in self._trackers:
            record(self._timeline.updates, images)

    def _write_metrics(self, labels: RawConfig, values: Mapping[str, Any], prefix: str) -> None:
        timeline = self._timeline
        place = {"update": timeline.updates, "stage": timeline.stage + 1}
        line = labels | place | {"epoch": timeline.epochs, "elapsed": timeline.elapsed, **values}
        with self._open_metrics_file() as file:
            self.metrics_bytes += file.write(json.dumps(_to_json_value(line)).encode() + b"\n")
        for record in self._trackers:
            record(timeline.updates, _flatten(values, prefix))

    @contextmanager
    def _open_metrics_file(self) -> Iterator[Any]:
        try:
            with self._run.metrics_path.open("ab") as file:
                yield file
        except OSError as error:
            raise SonantError(
                f"Cannot write {self._run.metrics_path}: {error.strerror}. "
                f"Mend that, then: sonant resume {self._run.path}"
            ) from None


def _format_error_rate(metrics: Mapping[str, float]) -> str:
    return format_metrics(metrics).partition(",")[0]


def _to_json_value(value: Any) -> Any:
    """Six figures are plenty, and JSON has no way to write a number that is not finite."""
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def _flatten(value: Any, name: str) -> dict[str, float]:
    if not isinstance(value, Mapping):
        return {name: value}
    return {k: v for key, item in value.items() for k, v in _flatten(item, f"{name}/{key}").items()}
