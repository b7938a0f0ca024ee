"""The plan in a few lines, for the console and the report.

Why a run's model says nothing.

What a finished run tells its user: the scores, what they mean, and what to do next.

A run's report.html.
"""

import importlib.util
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
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.model.file_format import RecordedScore
from sonant.model.heads.base import Heatmap, TextHead
from sonant.model.model import Model
from sonant.model.streaming import StreamingModel
from sonant.recognition.decoding import load_language
from sonant.text.characters import split_words
from sonant.text.scoring import ErrorRates
from sonant.text.spelling_report import SpellingReport, describe_homoglyph
from sonant.training.autoconfig.defaults import transcripts_to_normalize
from sonant.training.config.loader import to_yaml
from sonant.training.config.schema import TRAIN_SAMPLE_TAG, Recipe, TaskSettings
from sonant.training.config.sections import DataSource
from sonant.training.data.splits import Dataset
from sonant.training.methods.base import PHASES
from sonant.training.run_dir import read_run_info
from sonant.training.trainer import Trainer
from sonant.training.validation import ValidationResult, format_metrics
from sonant.utils.console import format_clock, format_duration
from sonant.utils.files import atomic_write
from sonant.utils.pages import render_page
from sonant.utils.settings import RawConfig

_MAX_REVIEWED_LINES = 5000  # The plan is written again for each report, within the run's time.


def describe_plan(trainer: Trainer) -> list[tuple[str, str]]:
    setup, recipe, model = trainer.setup, trainer.recipe, trainer.model
    hardware = f"CPU threads: {torch.get_num_threads()}"
    if model.device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(model.device)}, {hardware}"
    if trainer.dist.world_size > 1:
        hardware = f"{trainer.dist.world_size} workers, each with {hardware}"
    rows = [("Run", f"{trainer.run.path}, seed {recipe.seed}, {hardware}")]
    rows += [
        ("Data", _describe_dataset(name, one, is_trained=True))
        for name, one in setup.data.training.items()
    ]
    rows += [
        ("Validation", _describe_dataset(tag, one)) for tag, one in setup.data.validation.items()
    ]

    encoder, criterion = recipe.model.encoder, setup.selection_metric
    parameters = sum(parameter.numel() for parameter in model.parameters())
    frame_seconds = model.frontend.axes.frame_seconds * model.taps["encoder"].stride
    shape = (
        f"{encoder.kind} {encoder.width} × {encoder.layers}, {parameters / 1e6:.2f}M parameters, "
        f"{recipe.model.frontend}, {1000 * frame_seconds:.0f} ms frames"
    )
    if not encoder.layers:
        shape = f"{parameters / 1e6:.2f}M parameters, and no encoder"
    heads = [
        f"{name} ({len(head.tokenizer)} {head.settings.units.kind} units{_describe_decoder(head)})"
        if isinstance(head := model.head(name), TextHead)
        else f"{name} ({settings.kind})"
        for name, settings in recipe.model.heads.items()
    ]
    if model.chunk_frames():
        shape += f", {1000 * StreamingModel(model).look_ahead_seconds:.0f} ms of look-ahead"
    if stored := setup.data.main.examples[0].cached_layers:
        shape += f"; stored up to {f'layer {stored[-1]}' if stored[-1] else 'the frontend'}"
    rows += [
        ("TextSource", sentence)
        for sentence in _describe_text(recipe, setup.data.training.values())
    ]
    rows += [("Model", shape), ("Heads", ", ".join(heads))]

    if setup.decoding and (lm := setup.decoding.language.lm):
        rows.append(
            (
                "LM",
                f"{lm}, from {recipe.lm.file or ', '.join(['the transcripts', *recipe.lm.text])}",
            )
        )

    lengths = trainer.timeline.stage_lengths()
    for index, tasks in enumerate(recipe.tasks):
        label = f"Stage {index + 1}" if len(recipe.stages) > 1 else "Task"
        is_empty = not lengths[index] and not recipe.budget.minutes
        note = " (skipped: the budget leaves it nothing)" if is_empty else ""
        note += f"; by {recipe.group_by}" if recipe.group_by else ""
        note += f", {kind} updates" if (kind := recipe.stages[index].update.kind) != "plain" else ""
        rows += [(label, f"{name}: {_describe_task(task)}{note}") for name, task in tasks.items()]
    length = str(recipe.budget)
    if not (recipe.budget.minutes or recipe.budget.updates == sum(lengths)):
        length += f" ({sum(lengths):,} updates)"
    if any(recipe.budget.dump().values()) and not any(recipe.stage_shares):
        length = f"at most {length}, as the stages have fixed lengths"
    metric = criterion.metric if setup.decoding or criterion.metric == "accuracy" else "loss"
    if setup.decoding and setup.decoding.language.phone_tokenizer and not recipe.validation.decoder:
        metric = "per" if metric in ("wer", "cer") else metric
    metric = metric if metric in ("loss", "accuracy") else metric.upper()
    return [*rows, ("Length", f"{length}; the best {metric} on '{criterion.tag}' is kept")]


def _describe_text(recipe: Recipe, datasets: Iterable[Dataset]) -> list[str]:
    utterances = [utterance for dataset in datasets for utterance in dataset.used_utterances]
    if not (texts := transcripts_to_normalize(recipe, utterances)):
        return []
    policy = recipe.model.text
    review = SpellingReport(policy, texts, _MAX_REVIEWED_LINES)
    case = "letter case as written" if policy.case == "keep" else f"{policy.case} case"
    usual = f"{case}, {'with' if policy.punctuation == 'keep' else 'without'} punctuation"
    return [usual, *review.decisions(), *map(describe_homoglyph, review.homoglyphs)]


def _describe_decoder(head: TextHead) -> str:
    own = head.settings.dump().get("decoder")
    return f", {own['kind']} {own['width']} × {own['layers']}" if own else ""


def _describe_dataset(name: str, dataset: Dataset, is_trained: bool = False) -> str:
    used = dataset.used_utterances
    parts = [f"{len(used):,} utterances", format_duration(dataset.seconds)]
    unusable = sum(not example.targets for example in dataset.examples)
    if is_trained and not dataset.is_lazy and 0 < unusable < len(used):
        parts[0] += f" ({unusable:,} of them left out)"
    if isinstance(dataset.examples[0].utterance.audio.source, TextSource):
        parts[1] = f"{dataset.seconds / SECONDS_PER_CHAR:,.0f} characters"
    if speakers := {one.labels.get("speaker") for one in used} - {None}:
        parts.append(f"{len(speakers):,} speaker{'s' * (len(speakers) > 1)}")
    if weight := getattr(dataset.source, "weight", None):
        parts.append(f"weight {weight:g}")
    parts += [f"where {condition}" for condition in dataset.source.where]
    if len(used) == dataset.source.max_utterances:
        parts.append("capped by max_utterances")
    parts += ["read during training" if dataset.on_demand_reader else "streamed"] * dataset.is_lazy
    origin = dataset.origin + (f": {dataset.novelty}" if dataset.novelty else "")
    origin += "; only reported on" if dataset.report_only else ""
    return f"{name}: {', '.join(parts)} ({origin})"


def _describe_task(task: TaskSettings) -> str:
    weights = {
        name: f"{weight:.3g}" if isinstance(weight, float) else weight.kind
        for name, weight in task.losses.items()
    }
    limits = [(task.batch.seconds, "s"), (task.batch.utterances, "utterances")]
    limits = [(task.batch.per_group, "from each group")] if task.batch.per_group else limits
    sizes = " or ".join(f"{limit:g} {unit}" for limit, unit in limits if limit)
    return "; ".join(
        [
            " + ".join(f"{weight} × {name}" for name, weight in weights.items()),
            f"{task.optimizer.kind} at {task.optimizer.lr:g}",
            f"batches of {task.batch_of or sizes}",
            *(
                f"{_format_patterns(one.match)} at {task.group_settings(at)[0].lr:g}"
                for at, one in enumerate(task.groups)
            ),
            *([f"frozen: {_format_patterns(task.freeze)}"] if task.freeze else []),
            *([task.precision] if task.precision != "float32" else []),
        ]
    )


def _format_patterns(parts: Sequence[str]) -> str:
    return re.sub(r"(encoder\.layer1)(?:, encoder\.layer(\d+))+", r"\1 to \2", ", ".join(parts))


_UPDATES_TO_LEAVE_BLANK = 300


def diagnose_blank_output(trainer: Trainer, result: ValidationResult) -> str | None:
    """An explanation if the kept model gives no words for any validation utterance."""
    criterion, recipe = trainer.history.selection_metric, trainer.recipe
    comparisons = result.comparisons[criterion.tag][criterion.head]
    if not comparisons or any(comparison.hypothesis for comparison in comparisons):
        return None
    lines = [line for line in trainer.run.metrics() if criterion.head in line.get("losses", {})]
    updates = sum(line["updates"] - line["skipped"] for line in lines)
    losses = [line["losses"][criterion.head] for line in lines]
    optimizer = next(reversed(recipe.tasks[-1].values())).optimizer
    usual = type(optimizer)().lr  # type: ignore[call-arg]
    lower = min(usual, optimizer.lr / 4)
    if optimizer.lr > 10 * usual or (len(losses) > 2 and fmean(losses[-2:]) > 2 * min(losses)):
        why = f"A rate of {optimizer.lr:g} seems too high. Try --set optimizer.lr={lower:g}."
    elif optimizer.lr < usual / 10:
        why = f"A rate of {optimizer.lr:g} seems too low. Try --set optimizer.lr={usual:g}."
    elif updates < _UPDATES_TO_LEAVE_BLANK:
        why = (
            f"Every model starts that way and takes a few hundred updates to stop, and this one "
            f"had {updates}. Train for longer, with more --minutes, --updates or --epochs."
        )
    else:
        why = (
            f"In {updates:,} updates it found nothing in the audio that predicts the text. Check "
            "that each transcript belongs to its recording, and that the recordings hold speech."
        )
    return f"The model outputs only blanks or silence, so greedy decoding finds no words. {why}"


_GOOD_WER, _GOOD_CER, _USELESS_CER = 10.0, 3.0, 50.0
_UNDERFIT_RATIO = (
    0.75  # The training error as a share of the validation error, above which it is so.
)
_HIGH_OOV_RATE = 0.1  # Of the validation words.
_LOW_RESOURCE_HOURS = 20.0  # With more speech, a frozen pretrained encoder has little to add.
_NUMBER_WORDS = "two three four five six seven eight nine ten eleven twelve".split()


@dataclass(frozen=True)
class RunSummary:
    scores: tuple[RecordedScore, ...]
    """On each validation set that is not training data, from the one that selects."""
    lines: list[str]
    diagnosis: str | None
    """Why the model says nothing, if it does. That takes the place of a next step."""


def summarize_run(
    trainer: Trainer, model: Model, result: ValidationResult, diagnosis: str | None
) -> RunSummary:
    criterion, sets = trainer.history.selection_metric, trainer.setup.data.validation
    figures, selecting = result.metrics[criterion.tag][criterion.head], sets[criterion.tag]
    if selecting.is_training_data:
        lines = [
            "There were too few utterances to hold any out, so nothing shows how good it is.",
            "Next, transcribe more speech, and train again. Twenty utterances give a rough score.",
        ]
        return RunSummary((), lines, diagnosis)
    if not result.comparisons[criterion.tag][criterion.head]:
        lines = [
            f"{criterion.tag}: {format_metrics(figures, ['accuracy'])}",
            _suggest_use(trainer, model),
        ]
        return RunSummary((), lines, diagnosis)

    scores, lines = [], []
    for tag in dict.fromkeys([criterion.tag, *sets]):
        if comparisons := result.comparisons[tag][criterion.head]:
            data = str(sets[tag].novelty or "held-out data")
            scores.append(
                RecordedScore.from_scores(data, ErrorRates(comparisons), "per" in figures)
            )
            lines.append(f"{tag}: {scores[-1]}")
    if not diagnosis:
        caveat = selecting.novelty.caveat if selecting.novelty else ""
        lines.append(f"{_explain_score(scores[0])} {caveat}".strip())
        lines.append(_suggest_next_step(trainer, model, result, scores[0]))
    return RunSummary(tuple(scores), lines, diagnosis)


def _explain_score(score: RecordedScore) -> str:
    if not score.wer:
        most = _format_fraction(score.wer_interval[1], "phone" if score.cer is None else "word")
        return f"It made no errors there, though so small a test could miss as many as {most}."
    if score.cer is None:
        return f"It gets about {_format_fraction(score.wer, 'phone')} wrong."
    plain = f"It gets about {_format_fraction(score.cer, 'letter')} wrong, and {_format_fraction(score.wer, 'word')}."  # noqa: E501
    return plain + " Its drafts will not be worth correcting." * (score.cer >= _USELESS_CER)


def _format_fraction(percent: float, unit: str) -> str:
    """Such as "one letter in seven"."""
    if percent >= 95:
        return f"nearly every {unit}"
    if 45 <= percent < 55:
        return f"half of the {unit}s"
    if percent >= 37:
        return f"{_NUMBER_WORDS[round(percent / 10) - 2]} {unit}s in ten"
    count = round(100 / max(percent, 0.01))
    count = round(count, 1 - math.floor(math.log10(count)))  # To two figures.
    return f"one {unit} in {_NUMBER_WORDS[count - 2] if count - 2 < len(_NUMBER_WORDS) else f'{count:,}'}"  # noqa: E501


def _suggest_next_step(
    trainer: Trainer, model: Model, result: ValidationResult, score: RecordedScore
) -> str:
    recipe, run = trainer.recipe, shlex.quote(str(trainer.run.path))
    cer, hears = score.wer if score.cer is None else score.cer, recipe.model.frontend.kind
    if score.wer <= _GOOD_WER or cer <= _GOOD_CER:
        return f"Next, use it: sonant transcribe {run} {'TEXT' if hears == 'text' else 'RECORDING'}"
    unknown = _oov_rate(trainer, model, result)
    if unknown >= _HIGH_OOV_RATE and load_language(model, model.text_head()).phone_tokenizer:
        return (
            f"A phone model writes only the words of its lexicon, which lacks {unknown:.0%} of "
            f"these. Next, let it spell: {_train_command(trainer)}"
        )
    if _is_underfitted(trainer):
        [(unit, amount), *_] = [item for item in recipe.budget.dump().items() if item[1]]
        longer = f"sonant resume {run} --{unit} {3 * amount:.10g}"
        return f"It has not yet learned its training data. Next, train it for longer: {longer}"
    hours = sum(dataset.seconds for dataset in trainer.setup.data.training.values()) / 3600
    is_from_scratch = not isinstance(recipe.model.encoder, PretrainedSettings)
    if is_from_scratch and hears not in ("text", "stored") and hours <= _LOW_RESOURCE_HOURS:
        install = (
            ""
            if importlib.util.find_spec("transformers")
            else " (after installing sonant[pretrained])"
        )
        return (
            "A pretrained encoder usually removes a quarter to a half of the wrong letters. "
            f"Next, run{install}: {_train_command(trainer)} --preset low-resource"
        )
    if unknown >= _HIGH_OOV_RATE and not recipe.lm.text:
        return (
            f"{unknown:.0%} of these words are not in the training transcripts. Next, give it more "
            f"text in this language: {_tune_command(trainer)} --lm-text TEXT"
        )
    return (
        "More transcribed speech will help most. Next, draft some, correct it and train again: "
        f"sonant transcribe {run} RECORDING --out drafts"
    )


def _is_underfitted(trainer: Trainer) -> bool:
    """Whether it does hardly better on its training data, and a larger budget can change that."""
    criterion, recipe = trainer.history.selection_metric, trainer.recipe
    metrics = trainer.history.ranked()[0].metrics
    trained = metrics.get(TRAIN_SAMPLE_TAG, {}).get(criterion.head, {}).get("cer", 0)
    can_go_on = any(recipe.budget.dump().values()) and not recipe.stages[-1].has_fixed_length
    is_close = trained > _UNDERFIT_RATIO * metrics[criterion.tag][criterion.head]["cer"]
    return can_go_on and is_close and not trainer.should_stop_early()


def _oov_rate(trainer: Trainer, model: Model, result: ValidationResult) -> float:
    """Of the validation words, those that neither the model's LM nor its lexicon has."""
    criterion, language = trainer.history.selection_metric, load_language(model, model.text_head())
    known = {*language.lm_word_ids, *(language.lexicon or ())}
    known.update(model.inventories[criterion.head].get("lexicon", ()))
    comparisons = result.comparisons[criterion.tag][criterion.head]
    words = [word for item in comparisons for word in split_words(item.reference)]
    return sum(word not in known for word in words) / max(len(words), 1) if known else 0.0


def _suggest_use(trainer: Trainer, model: Model) -> str:
    """For a model that transcribes nothing."""
    run = shlex.quote(str(trainer.run.path))
    if not model.settings.encoder.layers:
        return f"Next, give it to a recogniser: sonant tune MODEL DATA --lm {run}"
    return f"It cannot transcribe yet. Next, teach it to: sonant train DATA --init {run}"


def _train_command(trainer: Trainer) -> str:
    """The command that trains on the same data and text, and validates in the same way."""
    recipe, record = trainer.recipe, read_run_info(trainer.run)
    main = recipe.data.get("train") or next(iter(recipe.data.values()))
    mixed = [main, *(source for source in recipe.data.values() if source.mix_into)]
    words = ["sonant", "train", *(source.path for source in mixed), *_reading_flags(main)]
    words += [f"--weight={source.weight:g}" for source in mixed if source.weight]
    for tag, source in recipe.validation.sets.items():
        words += ["--valid", source.path if tag == "valid" else f"{tag}={source.path}"]
    words += [f"--lm-text={text}" for text in recipe.lm.text]
    words += [f"--plugin={plugin}" for plugin in record["plugins"]]
    request = record["request"]
    given = {f"model.text.{key}": value for key, value in request["model"].get("text", {}).items()}
    for key in request.get("validation", {}).keys() & {"hold_out", "split_by", "new_sentences"}:
        given[f"validation.{key}"] = request["validation"][key]
    words += [f"--set={key}={json.dumps(given[key], ensure_ascii=False)}" for key in sorted(given)]
    return shlex.join(words)


def _tune_command(trainer: Trainer) -> str:
    source = trainer.setup.data.validation[trainer.history.selection_metric.tag].source
    return shlex.join(
        ["sonant", "tune", str(trainer.run.path), source.path, *_reading_flags(source)]
    )


def _reading_flags(source: DataSource) -> list[str]:
    words = [f"--tier={tier}" for tier in source.tiers]
    words += [f"--where={condition}" for condition in source.where]
    words += [f"--column={field}={name}" for field, name in source.columns.items()]
    words += [f"--split={role}={names}" for role, names in source.splits.items()]
    words += [f"--transcript-suffix={source.transcript_suffix}"] * bool(source.transcript_suffix)
    words += [f"--encoding={source.encoding}"] * bool(source.encoding)
    return words + [f"--channel={source.channel}"] * (source.channel != "mix")


_MAX_WORST_SHOWN = 20
_MAX_POINTS = 300
_GROUP_CHART_TITLE, _MAX_GROUPS = "WER by group (%)", 10


def write_report(
    trainer: Trainer,
    model: Model,
    result: ValidationResult,
    name: str,
    verdict: RunSummary | None = None,
) -> None:
    """Report on `model`, whose validation gave `result`, and which the page calls `name`."""
    from sonant.training.reporting import plots  # Matplotlib is slow to import.

    criterion, lines = trainer.history.selection_metric, trainer.run.metrics()
    updates = [line for line in lines if line["event"] == "train"]
    seconds = {phase: sum(line["seconds"][phase] for line in updates) for phase in PHASES}
    ranked = sorted(
        result.comparisons[criterion.tag][criterion.head],
        key=lambda one: (-one.word_errors, len(one.reference)),
    )
    examples = {one.utterance.id: one for one in trainer.setup.validation_sets[criterion.tag]}
    pictured = dict.fromkeys([*ranked[:1], *ranked[-1:]])  # The worst, and a long right one.
    page = render_page(
        "training.html",
        title=trainer.run.path.resolve().name,
        model_name=name,
        verdict=verdict,
        criterion=criterion,
        metrics=result.metrics,
        updates=trainer.timeline.updates,
        elapsed=format_clock(trainer.timeline.elapsed),
        speed=sum(line["audio_seconds"] for line in updates) / (sum(seconds.values()) or 1),
        seconds=seconds,
        plan=describe_plan(trainer),
        curves=list(_training_curves(lines, criterion.head)),
        worst=[one for one in ranked[:_MAX_WORST_SHOWN] if one.word_errors],
        pictures=[
            (one, picture.title, plots.plot_heat_map(picture, frame_seconds))
            for one in pictured
            for _, picture, frame_seconds in _head_heat_maps(model, examples[one.id])
        ],
        problems=list(dict.fromkeys(trainer.setup.data.problems)),
        recipe=to_yaml(trainer.recipe.dump()),
    )
    atomic_write(trainer.run.report_path, page)


def _training_curves(lines: Sequence[RawConfig], head: str) -> Iterator[tuple[str, str]]:
    from sonant.training.reporting import plots

    charts: dict[str, dict[str, list[tuple[float, float]]]] = {
        title: {} for title in ("Error rate (%)", "Loss", "Learning rate", "Gradient norm")
    }

    def add(title: str, name: str, line: RawConfig, value: float | None) -> None:
        if value is not None:
            charts.setdefault(title, {}).setdefault(name, []).append((line["update"], value))

    for line in lines:
        if line["event"] == "valid" and line["set"] != TRAIN_SAMPLE_TAG:
            for key in filter(lambda key: key.startswith("embedding_"), line):
                add("Fusion weights", f"{line['head']}: {key}", line, line[key])
        if line["event"] == "valid" and "/" in line["set"]:
            add(_GROUP_CHART_TITLE, line["set"].partition("/")[2], line, line.get("wer"))
        elif line["event"] == "valid" and line["head"] == head:
            add("Error rate (%)", f"{line['set']} WER", line, line.get("wer"))
            if line["set"] != TRAIN_SAMPLE_TAG:
                add("Error rate (%)", f"{line['set']} CER", line, line.get("cer"))
                add("Loss", f"{line['set']}: {head}", line, line.get("loss"))
        elif line["event"] == "valid" and line["set"] != TRAIN_SAMPLE_TAG:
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
        if series and (title != _GROUP_CHART_TITLE or len(series) <= _MAX_GROUPS):
            thinned = {name: _downsample(points) for name, points in series.items()}
            yield title, plots.plot_curves(thinned, logarithmic=title in ("Loss", "Gradient norm"))


def _downsample(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    size = -(-len(points) // _MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]


@torch.no_grad()
def _head_heat_maps(model: Model, example: Example) -> Iterator[tuple[str, Heatmap, float]]:
    """The name, the picture and the frame's length of the main head, and of each other sort."""
    [(_, taps)], titles = run_inference(model, [example]), set()
    for head in map(model.head, dict.fromkeys([model.settings.main_head, *model.heads])):
        if (picture := head.heatmap(taps)) and picture.title not in titles:
            titles.add(picture.title)
            yield head.name, picture, head.frame_seconds


def log_heat_maps(trainer: Trainer) -> None:
    """To the trackers: the same utterance each time, as the model just validated hears it."""
    from sonant.training.reporting import plots

    tag = trainer.history.selection_metric.tag
    pictures = _head_heat_maps(trainer.model, trainer.setup.validation_sets[tag][0])
    images = {f"{tag}/{name}": plots.heat_map_pixels(one, hop) for name, one, hop in pictures}
    trainer.monitor.log_images(images)
