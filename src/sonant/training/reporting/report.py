"""What a run tells its user: the plan at the start, the summary at the end, and `report.html`.

The summary gives the scores, says what they mean in plain words, and suggests a next step.
"""

import json
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from sonant.audio.io import SECONDS_PER_CHAR
from sonant.audio.sources import TextSource
from sonant.corpus.batch import Example
from sonant.model.batched_inference import run_inference
from sonant.model.file_format import RecordedScore
from sonant.model.heads.base import Head, Heatmap, TextHead
from sonant.model.model import Model, ModelSettings
from sonant.model.streaming import StreamingModel
from sonant.model.weights import count_parameters
from sonant.recognition.decoding import load_language
from sonant.text.characters import split_words
from sonant.text.scoring import ErrorRates
from sonant.text.spelling_report import SpellingReport, describe_homoglyph
from sonant.training.autoconfig.resolve import transcripts_to_normalize
from sonant.training.autoconfig.route import MAX_PRETRAINED_HOURS, PRETRAINED_PRESET
from sonant.training.config.loader import to_yaml
from sonant.training.config.schema import TRAIN_SAMPLE_TAG, Recipe, TaskSettings
from sonant.training.config.sections import DataSource
from sonant.training.data.splits import Dataset
from sonant.training.methods.base import PHASES
from sonant.training.punctuation import describe_run_punctuator
from sonant.training.run_dir import read_run_info
from sonant.training.trainer import Trainer
from sonant.training.validation import ValidationResult, format_metrics
from sonant.utils.console import format_clock, format_duration
from sonant.utils.files import atomic_write
from sonant.utils.pages import render_page
from sonant.utils.settings import RawConfig

Curves = dict[str, list[tuple[float, float]]]
"""The (update, value) points of each curve in a chart, by name."""

_MAX_REVIEWED_LINES = 5000  # Each report checks the transcripts' spelling again, which takes time.

# Thresholds for the summary's advice. Error rates are in percent.
_GOOD_WER, _GOOD_CER, _USELESS_CER = 10.0, 3.0, 50.0
_UPDATES_TO_LEAVE_BLANK = 300  # For about this long, a healthy CTC model may output only blanks.
_UNDERFIT_RATIO = 0.75  # A training CER above this share of the validation CER is underfitting.
_HIGH_OOV_RATE = 0.1  # A share of the validation words.
_NUMBER_WORDS = dict(enumerate("two three four five six seven eight nine ten".split(), start=2))
_NUMBER_WORDS |= {11: "eleven", 12: "twelve"}

# Limits on the size of the HTML report.
_MAX_WORST_UTTERANCES = 20
_MAX_CURVE_POINTS = 300
_MAX_CHARTED_GROUPS = 10
_ERROR_CHART, _GROUP_CHART = "Error rate (%)", "WER by group (%)"


def describe_plan(trainer: Trainer) -> list[tuple[str, str]]:
    """Describe the run's data, model, tasks and length, as rows of a label and a line of text."""
    setup, recipe, model = trainer.setup, trainer.recipe, trainer.model
    hardware = f"CPU threads: {torch.get_num_threads()}"
    if model.device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(model.device)}, {hardware}"
    if trainer.dist.world_size > 1:
        hardware = f"{trainer.dist.world_size} workers, each with {hardware}"
    rows = [("Run", f"{trainer.run.path}, seed {recipe.seed}, {hardware}")]
    for name, dataset in setup.data.training.items():
        rows.append(("Data", _describe_dataset(name, dataset, is_trained=True)))
    rows += [("Validation", _describe_dataset(*item)) for item in setup.data.validation.items()]
    rows += [("Text", line) for line in _describe_text(recipe, setup.data.training.values())]
    if summary := _route_note(trainer, "summary"):
        rows.append(("Start", summary))
    rows.append(("Model", _describe_model(model, setup.data.main.examples[0].cached_layers)))
    rows.append(("Heads", ", ".join(_describe_head(model, name) for name in recipe.model.heads)))
    if setup.decoding and setup.decoding.language.lm:
        source = recipe.lm.file or ", ".join(["the transcripts", *recipe.lm.text])
        rows.append(("LM", f"{setup.decoding.language.lm}, from {source}"))
    lengths = trainer.timeline.stage_lengths()
    for index, tasks in enumerate(recipe.tasks):
        label = f"Stage {index + 1}" if len(recipe.stages) > 1 else "Task"
        is_empty = not lengths[index] and not recipe.budget.minutes
        rule = recipe.stages[index].update.kind
        note = " (skipped: the budget leaves it nothing)" if is_empty else ""
        note += f"; by {recipe.group_by}" if recipe.group_by else ""
        note += f", {rule} updates" if rule != "plain" else ""
        rows += [(label, f"{name}: {_describe_task(task)}{note}") for name, task in tasks.items()]
    return [*rows, ("Length", _describe_length(trainer, sum(lengths)))]


def _route_note(trainer: Trainer, key: str) -> str:
    """Return what the plan said when it chose the encoder, or "" if the user chose it."""
    note = read_run_info(trainer.run).get("route")
    return str(note.get(key, "")) if isinstance(note, dict) else ""


def _describe_dataset(name: str, dataset: Dataset, is_trained: bool = False) -> str:
    utterances = dataset.used_utterances
    count = len(utterances) + len(dataset.untranscribed)
    parts = [f"{count:,} utterances", format_duration(dataset.seconds)]
    unusable = len(dataset.untranscribed)
    if not dataset.is_lazy:
        unusable += sum(not example.targets for example in dataset.examples)
    if is_trained and 0 < unusable < count:
        parts[0] += f" ({unusable:,} of them left out)"
    if isinstance(dataset.examples[0].utterance.audio.source, TextSource):
        parts[1] = f"{dataset.seconds / SECONDS_PER_CHAR:,.0f} characters"
    if speakers := {utt.labels.get("speaker") for utt in utterances} - {None}:
        parts.append(f"{len(speakers):,} {'speakers' if len(speakers) > 1 else 'speaker'}")
    if weight := getattr(dataset.source, "weight", None):
        parts.append(f"weight {weight:g}")
    parts += [f"where {condition}" for condition in dataset.source.where]
    if len(utterances) == dataset.source.max_utterances:
        parts.append("capped by max_utterances")
    if dataset.is_lazy:
        parts.append("read during training" if dataset.on_demand_reader else "streamed")
    origin = dataset.origin + (f": {dataset.novelty}" if dataset.novelty else "")
    origin += "; only reported on" if dataset.report_only else ""
    return f"{name}: {', '.join(parts)} ({origin})"


def _describe_text(recipe: Recipe, datasets: Iterable[Dataset]) -> list[str]:
    """Say how the transcripts are normalised, and point out look-alike letters in them."""
    utterances = [utterance for dataset in datasets for utterance in dataset.used_utterances]
    texts, policy = transcripts_to_normalize(recipe, utterances), recipe.model.text
    if not texts:
        return []
    report = SpellingReport(policy, texts, _MAX_REVIEWED_LINES)
    case = "letter case as written" if policy.case == "keep" else f"{policy.case} case"
    basics = f"{case}, {'with' if policy.punctuation == 'keep' else 'without'} punctuation"
    return [basics, *report.decisions(), *map(describe_homoglyph, report.homoglyphs)]


def _describe_model(model: Model, cached_layers: Sequence[int]) -> str:
    encoder = model.settings.encoder
    size = f"{count_parameters(model) / 1e6:.2f}M parameters"
    frame_ms = 1000 * (model.frontend.axes.frame_seconds * model.taps["encoder"].stride)
    text = f"{size}, and no encoder"
    if encoder.layers:
        shape = f"{encoder.kind} {encoder.width} × {encoder.layers}"
        text = f"{shape}, {size}, {model.settings.frontend}, {frame_ms:.0f} ms frames"
    if model.chunk_frames():
        text += f", {1000 * StreamingModel(model).look_ahead_seconds:.0f} ms of look-ahead"
    if cached_layers:
        last = f"layer {cached_layers[-1]}" if cached_layers[-1] else "the frontend"
        text += f"; frozen outputs are stored up to {last}"
    return text


def _describe_head(model: Model, name: str) -> str:
    head = model.head(name)
    text = head.describe() if isinstance(head, TextHead) else model.settings.heads[name].kind
    return f"{name} ({text})"


def _describe_task(task: TaskSettings) -> str:
    losses = " + ".join(
        f"{weight:.3g} × {name}" if isinstance(weight, float) else f"{weight.kind} × {name}"
        for name, weight in task.losses.items()
    )
    limits = [(task.batch.seconds, "s"), (task.batch.utterances, "utterances")]
    if task.batch.per_group:
        limits = [(task.batch.per_group, "from each group")]
    batch = task.batch_of or " or ".join(f"{limit:g} {unit}" for limit, unit in limits if limit)
    optimizer = f"{task.optimizer.kind} at a learning rate of {task.optimizer.lr:g}"
    parts = [losses, optimizer, f"batches of {batch}"]
    for index, group in enumerate(task.groups):
        parts.append(f"{_format_patterns(group.match)} at {task.group_settings(index)[0].lr:g}")
    if task.freeze:
        parts.append(f"frozen: {_format_patterns(task.freeze)}")
    if task.precision != "float32":
        parts.append(task.precision)
    return "; ".join(parts)


def _format_patterns(patterns: Sequence[str]) -> str:
    """Join parameter patterns, shortening a run of layers to "encoder.layer1 to 8"."""
    return re.sub(r"(encoder\.layer1)(?:, encoder\.layer(\d+))+", r"\1 to \2", ", ".join(patterns))


def _describe_length(trainer: Trainer, updates: int) -> str:
    """Say how long the run is, and which metric selects its model."""
    recipe, selection = trainer.recipe, trainer.history.selection_metric
    length = str(recipe.budget)
    if not (recipe.budget.minutes or recipe.budget.updates == updates):
        length += f" ({updates:,} updates)"
    if any(recipe.budget.dump().values()) and not any(recipe.stage_shares):
        length = f"at most {length}, as the stages have fixed lengths"
    elif recipe.budget.max_epochs:
        length = f"at most {length} or {recipe.budget.max_epochs:g} epochs"
    metrics = selection.head_settings.metrics
    name = selection.metric if selection.metric in metrics else "loss"
    decoding = trainer.setup.decoding
    if decoding and decoding.language.phone_tokenizer and not recipe.validation.decoder:
        name = "per" if name in ("wer", "cer") else name
    label = metrics[name].template.partition("{")[0].strip() or name
    return f"{length}; the best {label} on '{selection.tag}' is kept"


@dataclass(frozen=True)
class RunSummary:
    """What a finished run tells its user."""

    scores: tuple[RecordedScore, ...]
    """The score on each validation set that is not training data, the selecting set first."""
    lines: list[str]
    diagnosis: str | None
    """Why the model outputs nothing, if that is so. It takes the place of a next step."""


def summarize_run(
    trainer: Trainer, model: Model, result: ValidationResult, diagnosis: str | None
) -> RunSummary:
    """Give the final model's scores, explain them, and suggest what to do next."""
    selection, datasets = trainer.history.selection_metric, trainer.setup.data.validation
    metrics, dataset = result.metrics[selection.tag][selection.head], datasets[selection.tag]
    if dataset.is_training_data:
        lines = [
            "There were too few utterances to hold any out, so nothing shows how good it is.",
            "Next, transcribe more speech, and train again. Twenty utterances give a rough score.",
        ]
        return RunSummary((), lines, diagnosis)
    if not result.comparisons[selection.tag][selection.head]:  # The model does not transcribe.
        run = shlex.quote(str(trainer.run.path))
        next_step = f"It cannot transcribe yet. Next, teach it to: sonant train DATA --init {run}"
        if not model.settings.encoder.layers:
            next_step = f"Next, give it to a recogniser: sonant tune MODEL DATA --lm {run}"
        values = format_metrics(metrics, selection.head_settings, also=metrics)
        return RunSummary((), [f"{selection.tag}: {values}", next_step], diagnosis)

    scores, lines = [], []
    for tag in dict.fromkeys([selection.tag, *datasets]):
        if comparisons := result.comparisons[tag][selection.head]:
            data = str(datasets[tag].novelty or "held-out data")
            score = RecordedScore.from_scores(data, ErrorRates(comparisons), "per" in metrics)
            scores.append(score)
            lines.append(f"{tag}: {score}")
    if not diagnosis:
        caveat = dataset.novelty.caveat if dataset.novelty else ""
        lines.append(f"{_explain_score(scores[0])} {caveat}".strip())
        lines += describe_run_punctuator(trainer.setup)
        lines.append(_suggest_next_step(trainer, model, result, scores[0]))
    return RunSummary(tuple(scores), lines, diagnosis)


def diagnose_blank_output(trainer: Trainer, result: ValidationResult) -> str | None:
    """Give the likely cause if every validation hypothesis is empty, and otherwise `None`."""
    selection = trainer.history.selection_metric
    comparisons = result.comparisons[selection.tag][selection.head]
    if not comparisons or any(comparison.hypothesis for comparison in comparisons):
        return None
    lines = [line for line in trainer.run.metrics() if selection.head in line.get("losses", {})]
    updates = sum(line["updates"] - line["skipped"] for line in lines)
    losses = [line["losses"][selection.head] for line in lines]
    has_diverged = len(losses) > 2 and fmean(losses[-2:]) > 2 * min(losses)
    optimizer = list(trainer.recipe.tasks[-1].values())[-1].optimizer
    lr, default_lr = optimizer.lr, type(optimizer).model_fields["lr"].default
    if lr > 10 * default_lr or has_diverged:
        lower_lr = min(default_lr, lr / 4)
        why = f"A learning rate of {lr:g} seems too high. Try --set optimizer.lr={lower_lr:g}."
    elif lr < default_lr / 10:
        why = f"A learning rate of {lr:g} seems too low. Try --set optimizer.lr={default_lr:g}."
    elif updates < _UPDATES_TO_LEAVE_BLANK:
        why = (
            "Every model starts that way and takes a few hundred updates to stop, and this one "
            f"had {updates}. Train for longer, with more --minutes, --updates or --epochs."
        )
    else:
        why = (
            f"In {updates:,} updates it found nothing in the audio that predicts the text. Check "
            "that each transcript belongs to its recording, and that the recordings hold speech."
        )
    return f"The model outputs only blanks or silence, so greedy decoding finds no words. {why}"


def _explain_score(score: RecordedScore) -> str:
    """Put a score in plain words. A score with no CER is a phone error rate."""
    if not score.wer:
        bound = _format_fraction(score.wer_interval[1], "phone" if score.cer is None else "word")
        return f"It made no errors there, though so small a test could miss as many as {bound}."
    if score.cer is None:
        return f"It gets {_about(_format_fraction(score.wer, 'phone'))} wrong."
    letters, words = _format_fraction(score.cer, "letter"), _format_fraction(score.wer, "word")
    warning = " Its drafts will not be worth correcting." if score.cer >= _USELESS_CER else ""
    return f"It gets {_about(letters)} wrong, and {words}.{warning}"


def _about(fraction: str) -> str:
    return fraction if fraction.startswith("nearly") else f"about {fraction}"


def _format_fraction(percent: float, unit: str) -> str:
    """Write a percentage as a phrase such as "one letter in seven"."""
    if percent >= 95:
        return f"nearly every {unit}"
    if 45 <= percent < 55:
        return f"half of the {unit}s"
    if percent >= 37:
        return f"{_NUMBER_WORDS[round(percent / 10)]} {unit}s in ten"
    count = round(100 / max(percent, 0.01))
    count = round(count, 1 - math.floor(math.log10(count)))  # To two significant figures.
    return f"one {unit} in {_NUMBER_WORDS.get(count, f'{count:,}')}"


def _suggest_next_step(
    trainer: Trainer, model: Model, result: ValidationResult, score: RecordedScore
) -> str:
    """Return the advice that is likely to help most, with its command."""
    recipe, run = trainer.recipe, shlex.quote(str(trainer.run.path))
    input_type = recipe.model.frontend.input_type
    cer = score.wer if score.cer is None else score.cer
    if score.wer <= _GOOD_WER or cer <= _GOOD_CER:
        placeholder = "TEXT" if input_type == "text" else "RECORDING"
        return f"Next, use it: sonant transcribe {run} {placeholder}"
    oov_rate = _oov_rate(trainer, model, result)
    if oov_rate >= _HIGH_OOV_RATE and load_language(model, model.text_head()).phone_tokenizer:
        return (
            f"A phone model writes only the words of its lexicon, which lacks {oov_rate:.0%} of "
            f"these. Next, let it spell: {_train_command(trainer)}"
        )
    if advice := _route_note(trainer, "advice"):
        return f"A better encoder will help most. {advice}"
    if _is_underfitted(trainer):
        unit, amount = next(item for item in recipe.budget.dump().items() if item[1])
        command = f"sonant resume {run} --{unit} {3 * amount:.10g}"
        return f"It has not yet learned its training data. Next, train it for longer: {command}"
    hours = sum(dataset.seconds for dataset in trainer.setup.data.training.values()) / 3600
    is_low_resource = input_type == "audio" and hours <= MAX_PRETRAINED_HOURS
    is_student = trainer.run.distillation_path.exists()  # It is meant to be small.
    if is_low_resource and not (recipe.model.encoder.is_pretrained or is_student):
        return (
            "A pretrained encoder usually removes a quarter to a half of the wrong letters. "
            f"Next, run: {_train_command(trainer)} --preset {PRETRAINED_PRESET}"
        )
    if oov_rate >= _HIGH_OOV_RATE and not recipe.lm.text:
        source = trainer.setup.data.validation[trainer.history.selection_metric.tag].source
        data = shlex.join([source.path, *_reading_flags(source)])
        return (
            f"{oov_rate:.0%} of these words are not in the training transcripts. Next, give it "
            f"more text in this language: sonant tune {run} {data} --lm-text TEXT"
        )
    return (
        "More transcribed speech will help most. Next, draft some, correct it and train again: "
        f"sonant transcribe {run} RECORDING --out drafts"
    )


def _is_underfitted(trainer: Trainer) -> bool:
    """Return whether the model does hardly better on its training data, and can train longer."""
    selection, recipe = trainer.history.selection_metric, trainer.recipe
    metrics = trainer.history.ranked()[0].metrics
    train_cer = metrics.get(TRAIN_SAMPLE_TAG, {}).get(selection.head, {}).get("cer", 0)
    is_close = train_cer > _UNDERFIT_RATIO * metrics[selection.tag][selection.head]["cer"]
    can_extend = any(recipe.budget.dump().values()) and not recipe.stages[-1].has_fixed_length
    return is_close and can_extend and not trainer.should_stop_early()


def _oov_rate(trainer: Trainer, model: Model, result: ValidationResult) -> float:
    """Return the share of the validation words that are in neither the LM nor the lexicon."""
    selection, language = trainer.history.selection_metric, load_language(model, model.text_head())
    known = {*language.lm_word_ids, *(language.lexicon or ())}
    known.update(model.inventories[selection.head].get("lexicon", ()))
    comparisons = result.comparisons[selection.tag][selection.head]
    words = [word for comparison in comparisons for word in split_words(comparison.reference)]
    return sum(word not in known for word in words) / max(len(words), 1) if known else 0.0


def _train_command(trainer: Trainer) -> str:
    """Return a command that trains on the same data and text, and validates in the same way."""
    recipe, info = trainer.recipe, read_run_info(trainer.run)
    main = recipe.data.get("train") or next(iter(recipe.data.values()))
    sources = [main, *(source for source in recipe.data.values() if source.mix_into)]
    args = ["sonant", "train", *(source.path for source in sources), *_reading_flags(main)]
    args += [f"--weight={source.weight:g}" for source in sources if source.weight]
    for tag, source in recipe.validation.sets.items():
        args += ["--valid", source.path if tag == "valid" else f"{tag}={source.path}"]
    args += [f"--lm-text={text}" for text in recipe.lm.text]
    args += [f"--plugin={plugin}" for plugin in info["plugins"]]
    request = info["request"]
    keys = {f"model.text.{key}": value for key, value in request["model"].get("text", {}).items()}
    for key in request.get("validation", {}).keys() & {"hold_out", "split_by", "new_sentences"}:
        keys[f"validation.{key}"] = request["validation"][key]
    args += [f"--set={key}={json.dumps(keys[key], ensure_ascii=False)}" for key in sorted(keys)]
    return shlex.join(args)


def _reading_flags(source: DataSource) -> list[str]:
    """Return the command-line options that read a corpus as `source` does."""
    flags = [f"--tier={tier}" for tier in source.tiers]
    flags += [f"--where={condition}" for condition in source.where]
    flags += [f"--column={field}={name}" for field, name in source.columns.items()]
    flags += [f"--split={role}={names}" for role, names in source.splits.items()]
    optional = {"transcript-suffix": source.transcript_suffix, "encoding": source.encoding}
    flags += [f"--{name}={value}" for name, value in optional.items() if value]
    return flags if source.channel == "mix" else [*flags, f"--channel={source.channel}"]


def write_report(
    trainer: Trainer,
    model: Model,
    result: ValidationResult,
    model_name: str,
    summary: RunSummary | None = None,
) -> None:
    """Write `report.html` for `model`, whose validation gave `result`."""
    from sonant.training.reporting import plots  # Matplotlib is slow to import.

    selection, lines = trainer.history.selection_metric, trainer.run.metrics()
    train_lines = [line for line in lines if line["event"] == "train"]
    seconds = {phase: sum(line["seconds"][phase] for line in train_lines) for phase in PHASES}
    scores = result.comparisons[selection.tag][selection.head]
    worst_first = sorted(scores, key=lambda score: (-score.word_errors, len(score.reference)))
    examples = {ex.utterance.id: ex for ex in trainer.setup.validation_sets[selection.tag]}
    # Heat maps show the worst utterance, and the longest of the best.
    pictured = dict.fromkeys([*worst_first[:1], *worst_first[-1:]])
    page = render_page(
        "training.html",
        title=trainer.run.path.resolve().name,
        model_name=model_name,
        verdict=summary,
        criterion=selection,
        metrics=result.metrics,
        updates=trainer.timeline.updates,
        elapsed=format_clock(trainer.timeline.elapsed),
        speed=sum(line["audio_seconds"] for line in train_lines) / (sum(seconds.values()) or 1),
        seconds=seconds,
        plan=describe_plan(trainer),
        curves=[
            (title, plots.plot_curves(curves, logarithmic=title in ("Loss", "Gradient norm")))
            for title, curves in _training_curves(lines, trainer.recipe.model)
        ],
        worst=[score for score in worst_first[:_MAX_WORST_UTTERANCES] if score.word_errors],
        pictures=[
            (score, heatmap.title, plots.plot_heat_map(heatmap, head.frame_seconds))
            for score in pictured
            for head, heatmap in _head_heat_maps(model, examples[score.id])
        ],
        problems=list(dict.fromkeys(trainer.setup.data.problems)),
        recipe=to_yaml(trainer.recipe.dump()),
    )
    atomic_write(trainer.run.report_path, page)


def _training_curves(lines: list[RawConfig], model: ModelSettings) -> Iterator[tuple[str, Curves]]:
    """Yield the title and the curves of each chart, from the lines of `metrics.jsonl`."""
    first_titles = _ERROR_CHART, "Loss", "Learning rate", "Gradient norm"
    charts: dict[str, Curves] = {title: {} for title in first_titles}
    for line in lines:
        for title, name, value in _chart_values(line, model):
            if value is not None:
                charts.setdefault(title, {}).setdefault(name, []).append((line["update"], value))
    for title, curves in charts.items():
        if curves and (title != _GROUP_CHART or len(curves) <= _MAX_CHARTED_GROUPS):
            yield title, {name: _downsample(points) for name, points in curves.items()}


def _chart_values(line: RawConfig, model: ModelSettings) -> Iterator[tuple[str, str, float | None]]:
    """Yield the chart, the curve and the value of all that one line of `metrics.jsonl` plots."""
    if line["event"] == "train":
        for name, loss in line.get("losses", {}).items():
            if name != "total":
                yield "Loss", f"{line['task']}: {name}", loss
        for name, lr in line.get("rates", {}).items():
            yield "Learning rate", f"{line['task']}: {name}", lr
        for name, value in line.get("figures", {}).items():
            yield f"Training: {name}", line["task"], value
        yield "Gradient norm", line["task"], line.get("gradient_norm")
    elif line["event"] == "valid":
        tag, head = line["set"], line["head"]
        is_held_out = tag != TRAIN_SAMPLE_TAG
        if is_held_out:
            for key, title in model.heads[head].metric_charts.items():
                yield title, f"{head}: {key}", line.get(key)
        if "/" in tag:
            yield _GROUP_CHART, tag.partition("/")[2], line.get("wer")
        elif head == model.main_head:
            yield _ERROR_CHART, f"{tag} WER", line.get("wer")
            if is_held_out:
                yield _ERROR_CHART, f"{tag} CER", line.get("cer")
                yield "Loss", f"{tag}: {head}", line.get("loss")
        elif is_held_out:
            yield _ERROR_CHART, f"{tag} WER: {head}", line.get("wer")


def _downsample(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Average neighbouring points, to leave at most `_MAX_CURVE_POINTS`."""
    size = math.ceil(len(points) / _MAX_CURVE_POINTS)
    chunks = (points[start : start + size] for start in range(0, len(points), size))
    return [(chunk[-1][0], fmean(value for _, value in chunk)) for chunk in chunks]


@torch.no_grad()
def _head_heat_maps(model: Model, example: Example) -> Iterator[tuple[Head, Heatmap]]:
    """Yield the main head's heat map of an utterance, and those of heads that show other things."""
    [(_, taps)] = run_inference(model, [example])
    titles = set()
    for head in map(model.head, dict.fromkeys([model.settings.main_head, *model.heads])):
        heatmap = head.heatmap(taps)
        if heatmap and heatmap.title not in titles:
            titles.add(heatmap.title)
            yield head, heatmap


def log_heat_maps(trainer: Trainer) -> None:
    """Send the current model's heat maps to the trackers, always of the same utterance."""
    from sonant.training.reporting.plots import heat_map_pixels

    tag = trainer.history.selection_metric.tag
    heatmaps = _head_heat_maps(trainer.model, trainer.setup.validation_sets[tag][0])
    images = {f"{tag}/{h.name}": heat_map_pixels(image, h.frame_seconds) for h, image in heatmaps}
    trainer.monitor.log_images(images)
