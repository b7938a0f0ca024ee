"""Scoring the model during training, and what follows from the scores.

Validation that first adapts to each group, as a user of a meta-learned model would.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch

from sonant.corpus.batch import Batch, Example, group_conversations, pad_features
from sonant.model.batched_inference import run_inference
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.model.taps import Frames
from sonant.recognition.decoding import TranscriptDecoder
from sonant.text.scoring import ErrorRates, UtteranceScore
from sonant.text.tokenizer import TextProcessor
from sonant.training.config.sections import MetaTestSettings
from sonant.training.data.sampler import group_by_label, group_name
from sonant.training.distributed import SINGLE_PROCESS, DistributedContext
from sonant.training.methods.base import StepResult
from sonant.training.methods.maml import MamlUpdate
from sonant.training.step import Task
from sonant.utils.errors import SonantError
from sonant.utils.schedules import FINAL_CLOCKS
from sonant.utils.seeds import derive_rng

MetricsBySet = dict[str, dict[str, dict[str, float]]]
"""By set, then head, then `loss`, `wer`, `cer` and so on."""
_HIGHER_IS_BETTER = ("accuracy", "bleu")
_METRIC_FORMATS = {key: key.upper() + " {:.1f}%" for key in ("per", "wer", "cer", "fer")} | {
    "perplexity": "perplexity {:.2f}",
    "bleu": "BLEU {:.1f}",
    "accuracy": "accuracy {:.1f}%",
    "loss": "loss {:.3f}",
}


@dataclass(frozen=True)
class SelectionMetric:
    """The one number that makes a model the best. Lower is better."""

    tag: str
    head: str
    metric: str

    def score(self, metrics: MetricsBySet) -> float:
        found = metrics.get(self.tag, {}).get(self.head, {})
        # Not every head has every figure, and one that does not transcribe has only its loss.
        metric = next((key for key in (self.metric, "cer") if key in found), "loss")
        score = found.get(metric, math.inf) * (-1 if metric in _HIGHER_IS_BETTER else 1)
        return score if math.isfinite(score) else math.inf


@dataclass(frozen=True)
class ValidationRecord:
    update: int
    stage: int
    metrics: MetricsBySet


class ValidationHistory:
    """Every validation so far. Selection, rate cuts and early stopping all derive from it."""

    def __init__(self, criterion: SelectionMetric, stages: int) -> None:
        self.selection_metric = criterion
        self.records: list[ValidationRecord] = []
        self.scores: list[list[float]] = [[] for _ in range(stages)]

    def add(self, validation: ValidationRecord) -> None:
        self.records.append(validation)
        self.scores[validation.stage].append(self.selection_metric.score(validation.metrics))

    def ranked(self, criterion: SelectionMetric | None = None) -> list[ValidationRecord]:
        """Best first. On a tie the later model wins, having trained for longer."""
        score = (criterion or self.selection_metric).score
        return sorted(self.records, key=lambda one: (score(one.metrics), -one.update))

    def num_since_best(self, stage: int) -> int:
        """Validations in this stage since its best."""
        scores = self.scores[stage]
        return len(scores) - 1 - scores.index(min(scores)) if scores else 0

    def has_validated(self, update: int) -> bool:
        return bool(self.records) and self.records[-1].update == update


@dataclass(frozen=True)
class ValidationResult:
    metrics: MetricsBySet
    comparisons: dict[str, dict[str, list[UtteranceScore]]]
    """By set, then head."""

    def __or__(self, other: "ValidationResult") -> "ValidationResult":
        return ValidationResult(self.metrics | other.metrics, self.comparisons | other.comparisons)


def run_validation(
    model: Model,
    tag: str,
    examples: Sequence[Example],
    heads: Sequence[str],
    decoder: TranscriptDecoder | None = None,
    label: str | None = None,
    team: DistributedContext = SINGLE_PROCESS,
) -> ValidationResult:
    """`decoder` is for the main head. Others are read greedily, and phones scored as phones.
    With a `label`, the main head's rates for each of its values are the set `TAG/VALUE`."""
    model.eval()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # A loss that samples then samples alike each time.
        tally = _collect_stats(model, _shard_examples(examples, model, team), heads, decoder)
    metrics, comparisons = _reduce_stats(
        model, team.all_gather_object(tally, "validation"), decoder
    )
    result = ValidationResult({tag: metrics}, {tag: comparisons})
    if label and (own := comparisons.get(main := model.settings.main_head)):
        groups = {one.utterance.id: group_name(one.utterance, label) for one in examples}
        for name in sorted({groups[one.id] for one in own}):
            scores = ErrorRates(one for one in own if groups[one.id] == name)
            result.metrics[f"{tag}/{name}"] = {main: {"wer": scores.wer, "cer": scores.cer}}
    return result


class _ValidationStats(NamedTuple):
    """By head."""

    sums: dict[str, list[tuple[str, float, int]]]
    """Each figure's name, and its total and count in one batch."""
    comparisons: dict[str, list[UtteranceScore]]


def _shard_examples(
    examples: Sequence[Example], model: Model, team: DistributedContext
) -> Sequence[Example]:
    """A conversation stays whole."""
    if not (label := model.settings.conversation_label) or team.world_size == 1:
        return examples[team.shard]
    groups = group_conversations([one.utterance for one in examples], label)[team.shard]
    return [examples[at] for group in groups for at in group]


def _collect_stats(
    model: Model,
    examples: Sequence[Example],
    heads: Sequence[str],
    decoder: TranscriptDecoder | None,
) -> _ValidationStats:
    sums: dict[str, list[tuple[str, float, int]]] = {name: [] for name in heads}
    comparisons: dict[str, list[UtteranceScore]] = {name: [] for name in heads}
    readers = {name: _decoder_for(model, name, decoder) for name in model.settings.text_heads}
    for name in heads:
        model.head(name).prepare_targets(example.utterance for example in examples)
    for whole, taps in run_inference(model, examples):
        chosen, inputs, lengths = whole.examples, whole.inputs, whole.lengths
        for name in heads:
            head = model.head(name)
            # An utterance that is too short for its text has no loss, but its errors count.
            if rows := [row for row, example in enumerate(chosen) if name in example.targets]:
                batch = Batch([chosen[row] for row in rows], inputs[rows], lengths[rows])
                own = taps
                if model.settings.masking and model.settings.heads[name].needs_masks:
                    own = model(
                        batch.inputs, batch.lengths, mask=model.settings.masking.probability
                    )
                elif len(rows) < len(chosen):
                    own = {tap: Frames(x.values[rows], x.lengths[rows]) for tap, x in taps.items()}
                for key, one in {
                    "loss": head.loss("", own, batch),
                    **head.metrics(own, batch),
                }.items():
                    sums[name].append((key, one.values.sum().item(), one.count))
            if isinstance(head, TextHead) and name in readers:
                decode, spelling = readers[name]
                transcripts = decode(model.scorer(head, taps), [one.seconds for one in chosen])
                for example, transcript in zip(chosen, transcripts, strict=True):
                    written = example.utterance.transcript(spelling.transcript)
                    if (reference := spelling.reference(written)) is not None:
                        heard = spelling.for_scoring(transcript.text)
                        comparisons[name].append(
                            UtteranceScore(example.utterance.id, reference, heard)
                        )
    return _ValidationStats(sums, comparisons)


def _reduce_stats(
    model: Model, tallies: Sequence[_ValidationStats], decoder: TranscriptDecoder | None
) -> tuple[dict[str, dict[str, float]], dict[str, list[UtteranceScore]]]:
    metrics: dict[str, dict[str, float]] = {}
    comparisons: dict[str, list[UtteranceScore]] = {}
    for name in tallies[0].sums:
        comparisons[name] = [one for tally in tallies for one in tally.comparisons[name]]
        totals, counts = defaultdict[str, float](float), Counter[str]()
        for key, total, count in (row for tally in tallies for row in tally.sums[name]):
            totals[key] += total
            counts[key] += count
        metrics[name] = {key: totals[key] / counts[key] for key in totals if counts[key]}
        is_lm = isinstance(model.head(name), TextHead) and name not in model.settings.text_heads
        if is_lm and metrics[name]:
            metrics[name]["perplexity"] = math.exp(min(metrics[name]["loss"], 100))
        if comparisons[name]:
            scores = ErrorRates(comparisons[name])
            metrics[name] |= {"wer": scores.wer, "cer": scores.cer, "bleu": scores.bleu}
            if "phones" in _spelling_for(model, name, decoder).tokenizer.scored_as:
                # Phones are the characters of such a head, however many letters name them.
                metrics[name] |= {"per": scores.wer, "cer": scores.wer}
    return metrics, comparisons


def _decoder_for(
    model: Model, name: str, decoder: TranscriptDecoder | None
) -> tuple[TranscriptDecoder, TextProcessor]:
    own = decoder if name == model.settings.main_head else None
    return own or TranscriptDecoder.greedy_tokens(model, model.text_head(name)), _spelling_for(
        model, name, decoder
    )


def _spelling_for(model: Model, name: str, decoder: TranscriptDecoder | None) -> TextProcessor:
    own = model.text_head(name).spelling
    return own if decoder and name == model.settings.main_head else own.token_level()


def format_metrics(metrics: Mapping[str, float], also: Collection[str] = ()) -> str:
    """`also` names figures that are usually left out."""
    hidden = {*_HIGHER_IS_BETTER}.difference(also) | ({"wer", "cer"} if "per" in metrics else set())
    shown = metrics.keys() - hidden
    return ", ".join(
        style.format(metrics[key]) for key, style in _METRIC_FORMATS.items() if key in shown
    )


MetaTestEpisode = tuple[list[Example], list[Example]]
"""Support and query."""


def sample_episodes(
    examples: Sequence[Example], label: str, heads: Sequence[str], settings: MetaTestSettings
) -> list[MetaTestEpisode]:
    """The groups take turns. No seed takes part, so every validation has the same episodes."""
    usable = [one for one in examples if one.targets.keys() >= {*heads}]
    groups = group_by_label((one.utterance for one in usable), label).values()
    if not (large := [own for own in groups if len(own) > settings.support]):
        raise SonantError(
            f"No {label} of the validation data has more than {settings.support} utterances. "
            "Lower validation.meta_test.support."
        )
    episodes = []
    for number in range(settings.episodes):
        own = [
            usable[at]
            for at in derive_rng("episode", number).permutation(large[number % len(large)])
        ]
        episodes.append((own[: settings.support], own[settings.support :][: settings.query]))
    return episodes


def run_meta_test(
    tag: str,
    episodes: Sequence[MetaTestEpisode],
    task: Task,
    rule: MamlUpdate,
    validate: Callable[[Sequence[Example]], ValidationResult],
) -> ValidationResult:
    """The means over the episodes of what `validate` gives for each query, as the set `tag`."""
    task.activate()
    task.model.eval()
    results = []
    for support, query in episodes:
        batch = Batch(support, *pad_features([one.features() for one in support]), FINAL_CLOCKS)
        with (
            torch.random.fork_rng(devices=[]),
            rule.adapted_to(task, batch, outcome := StepResult()),
        ):
            if outcome.oom_batches:
                raise MemoryError
            results.append(validate(query))
    merged = ValidationResult({}, {tag: {}})
    for name in dict.fromkeys(name for result in results for name in result.metrics):
        own = [result.metrics[name] for result in results if name in result.metrics]
        merged.metrics[name] = {
            head: {key: fmean(one[head][key] for one in own if key in one[head]) for key in figures}
            for head, figures in own[0].items()
        }
    for head in results[0].comparisons[tag]:
        merged.comparisons[tag][head] = [x for one in results for x in one.comparisons[tag][head]]
    return merged
