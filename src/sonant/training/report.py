"""A run's report.html."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import torch

from sonant.console import format_seconds
from sonant.corpus.cache import Example
from sonant.files import write_atomically
from sonant.model.conversations import run_over
from sonant.model.heads.base import Picture
from sonant.model.model import Model
from sonant.pages import render
from sonant.settings import Document
from sonant.training.documents import to_yaml
from sonant.training.outcome import PHASES
from sonant.training.overview import describe_plan
from sonant.training.recipe import TRAINING_SAMPLE
from sonant.training.trainer import Trainer
from sonant.training.validation import Result
from sonant.training.verdict import Verdict

_WORST_SHOWN = 20
_POINTS_PLOTTED = 300
_BY_GROUP, _GROUPS_PLOTTED = "WER by group (%)", 10


def write_report(
    trainer: Trainer, model: Model, result: Result, name: str, verdict: Verdict | None = None
) -> None:
    """Report on `model`, whose validation gave `result`, and which the page calls `name`."""
    from sonant.training import plots  # Matplotlib is slow to import.

    criterion, lines = trainer.history.criterion, trainer.run.metrics()
    updates = [line for line in lines if line["event"] == "train"]
    seconds = {phase: sum(line["seconds"][phase] for line in updates) for phase in PHASES}
    ranked = sorted(
        result.comparisons[criterion.tag][criterion.head],
        key=lambda one: (-one.word_errors, len(one.reference)),
    )
    examples = {one.utterance.id: one for one in trainer.setup.validation_sets[criterion.tag]}
    pictured = dict.fromkeys([*ranked[:1], *ranked[-1:]])  # The worst, and a long right one.
    page = render(
        "training.html",
        title=trainer.run.path.resolve().name,
        model_name=name,
        verdict=verdict,
        criterion=criterion,
        metrics=result.metrics,
        updates=trainer.timeline.updates,
        elapsed=format_seconds(trainer.timeline.elapsed),
        speed=sum(line["audio_seconds"] for line in updates) / (sum(seconds.values()) or 1),
        seconds=seconds,
        plan=describe_plan(trainer),
        curves=list(_curves(lines, criterion.head)),
        worst=[one for one in ranked[:_WORST_SHOWN] if one.word_errors],
        pictures=[
            (one, picture.title, plots.heat_map(picture, frame_seconds))
            for one in pictured
            for _, picture, frame_seconds in _pictures(model, examples[one.id])
        ],
        problems=list(dict.fromkeys(trainer.setup.data.problems)),
        recipe=to_yaml(trainer.recipe.dump()),
    )
    write_atomically(trainer.run.report_path, page)


def _curves(lines: Sequence[Document], head: str) -> Iterator[tuple[str, str]]:
    from sonant.training import plots

    charts: dict[str, dict[str, list[tuple[float, float]]]] = {
        title: {} for title in ("Error rate (%)", "Loss", "Learning rate", "Gradient norm")
    }

    def add(title: str, name: str, line: Document, value: float | None) -> None:
        if value is not None:
            charts.setdefault(title, {}).setdefault(name, []).append((line["update"], value))

    for line in lines:
        if line["event"] == "valid" and line["set"] != TRAINING_SAMPLE:
            for key in filter(lambda key: key.startswith("embedding_"), line):
                add("Fusion weights", f"{line['head']}: {key}", line, line[key])
        if line["event"] == "valid" and "/" in line["set"]:
            add(_BY_GROUP, line["set"].partition("/")[2], line, line.get("wer"))
        elif line["event"] == "valid" and line["head"] == head:
            add("Error rate (%)", f"{line['set']} WER", line, line.get("wer"))
            if line["set"] != TRAINING_SAMPLE:
                add("Error rate (%)", f"{line['set']} CER", line, line.get("cer"))
                add("Loss", f"{line['set']}: {head}", line, line.get("loss"))
        elif line["event"] == "valid" and line["set"] != TRAINING_SAMPLE:
            add("Error rate (%)", f"{line['set']} WER: {line['head']}", line, line.get("wer"))
        elif line["event"] == "train":
            for name, value in line.get("losses", {}).items():
                add("Loss", f"{line['task']}: {name}", line, None if name == "total" else value)
            for name, value in line.get("rates", {}).items():
                add("Learning rate", f"{line['task']}: {name}", line, value)
            for name, value in line.get("figures", {}).items():
                add(f"Training: {name}", line["task"], line, value)
            add("Gradient norm", line["task"], line, line.get("gradient_norm"))
    for title, series in charts.items():
        if series and (title != _BY_GROUP or len(series) <= _GROUPS_PLOTTED):
            thinned = {name: _thin(points) for name, points in series.items()}
            yield title, plots.curves(thinned, logarithmic=title in ("Loss", "Gradient norm"))


def _thin(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    size = -(-len(points) // _POINTS_PLOTTED)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]


@torch.no_grad()
def _pictures(model: Model, example: Example) -> Iterator[tuple[str, Picture, float]]:
    """The name, the picture and the frame's length of the main head, and of each other sort."""
    [(_, taps)], titles = run_over(model, [example]), set()
    for head in map(model.head, dict.fromkeys([model.settings.main_head, *model.heads])):
        if (picture := head.picture(taps)) and picture.title not in titles:
            titles.add(picture.title)
            yield head.name, picture, head.frame_seconds


def send_pictures(trainer: Trainer) -> None:
    """To the trackers: the same utterance each time, as the model just validated hears it."""
    from sonant.training import plots

    tag = trainer.history.criterion.tag
    pictures = _pictures(trainer.model, trainer.setup.validation_sets[tag][0])
    images = {f"{tag}/{name}": plots.heat_map_pixels(one, hop) for name, one, hop in pictures}
    trainer.monitor.pictured(images)
