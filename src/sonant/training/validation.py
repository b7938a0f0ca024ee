"""Validation during training: losses and error rates, model selection, and MAML's meta-test."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sonant.corpus.batch import Batch, Example, group_conversations, pad_features
from sonant.model.batched_inference import run_inference
from sonant.model.heads.base import HeadSettings, Loss
from sonant.model.model import Model
from sonant.model.taps import Frames, Taps
from sonant.recognition.decoding import TranscriptDecoder
from sonant.recognition.scoring import ErrorCalculator, error_rates_by_group
from sonant.text.scoring import ErrorRates, UtteranceScore
from sonant.text.tokenizer import TextProcessor
from sonant.training.config.sections import MetaTestSettings
from sonant.training.data.sampler import group_by_label, group_name
from sonant.training.distributed import SINGLE_PROCESS, DistributedContext
from sonant.training.methods.base import StepResult, mean_by_key
from sonant.training.methods.maml import MamlUpdate
from sonant.training.step import Task
from sonant.utils.errors import SonantError
from sonant.utils.schedules import FINAL_CLOCKS
from sonant.utils.seeds import derive_rng

MetricsBySet = dict[str, dict[str, dict[str, float]]]
"""Values by validation set, then by head, then by metric, such as `loss`, `wer` or `cer`."""
MetaTestEpisode = tuple[list[Example], list[Example]]
"""A support set to adapt on, and a query set to score."""


@dataclass(frozen=True)
class SelectionMetric:
    """The metric that selects the best model: one metric of one head, on one validation set."""

    tag: str
    head: str
    metric: str
    head_settings: HeadSettings

    def score(self, metrics: MetricsBySet) -> float:
        """Return the metric's value, negated if need be so that lower is always better.

        A head that lacks the metric is scored by its CER, or failing that by its loss.
        """
        values = metrics.get(self.tag, {}).get(self.head, {})
        name = next((key for key in (self.metric, "cer") if key in values), "loss")
        score = values.get(name, math.inf)
        if not math.isfinite(score):
            return math.inf
        metric = self.head_settings.metrics.get(name)
        return -score if metric and metric.higher_is_better else score


@dataclass(frozen=True)
class ValidationRecord:
    """The metrics of one validation, and when it took place."""

    update: int
    stage: int
    metrics: MetricsBySet


class ValidationHistory:
    """Every validation so far, which drives model selection, plateau decay and early stopping."""

    def __init__(self, selection_metric: SelectionMetric, num_stages: int) -> None:
        self.selection_metric = selection_metric
        self.records: list[ValidationRecord] = []
        self.scores: list[list[float]] = [[] for _ in range(num_stages)]
        """The selection metric's score at each validation, by stage."""

    def add(self, record: ValidationRecord) -> None:
        """Append the latest validation."""
        self.records.append(record)
        self.scores[record.stage].append(self.selection_metric.score(record.metrics))

    def ranked(self, metric: SelectionMetric | None = None) -> list[ValidationRecord]:
        """Return the records, best first. On a tie the later model wins, having trained longer."""
        score = (metric or self.selection_metric).score
        return sorted(self.records, key=lambda record: (score(record.metrics), -record.update))

    def num_since_best(self, stage: int) -> int:
        """Count the stage's validations since its best one."""
        scores = self.scores[stage]
        return len(scores) - 1 - scores.index(min(scores)) if scores else 0

    def has_validated(self, update: int) -> bool:
        """Return whether the latest validation was at this update."""
        return bool(self.records) and self.records[-1].update == update


@dataclass(frozen=True)
class ValidationResult:
    """The results on one or more validation sets. `|` joins those of different sets."""

    metrics: MetricsBySet
    comparisons: dict[str, dict[str, list[UtteranceScore]]]
    """Each utterance's reference and hypothesis, by set and then by head."""

    def __or__(self, other: "ValidationResult") -> "ValidationResult":
        return ValidationResult(self.metrics | other.metrics, self.comparisons | other.comparisons)


class _HeadStats(NamedTuple):
    """What one worker has measured for one head."""

    sums: list[tuple[str, float, int]]
    """A metric's name, and its total and count in one batch."""
    scores: list[UtteranceScore]


def run_validation(
    model: Model,
    tag: str,
    examples: Sequence[Example],
    heads: Sequence[str],
    decoder: TranscriptDecoder | None = None,
    label: str | None = None,
    dist: DistributedContext = SINGLE_PROCESS,
) -> ValidationResult:
    """Compute the metrics of `heads` on the validation set called `tag`, shared among the workers.

    `decoder` is for the main head. Other heads are decoded greedily, with phones scored as phones.
    With a `label`, the main head's error rates for each of its values are added as `TAG/VALUE`.
    """
    model.eval()
    stats = {name: _HeadStats([], []) for name in heads}
    decoders = {name: _decoder_for(model, name, decoder) for name in model.settings.text_heads}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # A loss that samples gets the same draws each time.
        shard = _shard_examples(examples, model, dist)
        for name in heads:
            model.head(name).prepare_targets(example.utterance for example in shard)
        for batch, taps in run_inference(model, shard):
            for name in heads:
                for key, loss in _batch_metrics(model, name, taps, batch).items():
                    stats[name].sums.append((key, loss.values.sum().item(), loss.count))
                if name in decoders:
                    decode, spelling = decoders[name]
                    seconds = [example.seconds for example in batch.examples]
                    hyps = decode(model.scorer(model.text_head(name), taps), seconds)
                    calculator = ErrorCalculator(spelling, (ex.utterance for ex in batch.examples))
                    stats[name].scores.extend(calculator.score(hyp.text for hyp in hyps))

    workers = dist.all_gather_object(stats, "validation")
    result = ValidationResult({tag: {}}, {tag: {}})
    for name in heads:
        metrics = _mean_metrics([row for worker in workers for row in worker[name].sums])
        metrics |= model.head(name).derived_metrics(metrics)
        scores = [score for worker in workers for score in worker[name].scores]
        if scores:
            rates = ErrorRates(scores)
            metrics |= {"wer": rates.wer, "cer": rates.cer, "bleu": rates.bleu}
            if "phones" in decoders[name][1].tokenizer.scored_as:
                # Each phone is written as a word, and counts once however many letters name it.
                metrics |= {"per": rates.wer, "cer": rates.wer}
        result.metrics[tag][name], result.comparisons[tag][name] = metrics, scores

    if label:
        main_head = model.settings.main_head
        scores = result.comparisons[tag].get(main_head, [])
        groups = {ex.utterance.id: group_name(ex.utterance, label) for ex in examples}
        for group, rates in error_rates_by_group(scores, (groups[s.id] for s in scores)).items():
            result.metrics[f"{tag}/{group}"] = {main_head: {"wer": rates.wer, "cer": rates.cer}}
    return result


def _decoder_for(
    model: Model, name: str, main_decoder: TranscriptDecoder | None
) -> tuple[TranscriptDecoder, TextProcessor]:
    """Return a head's decoder, and the text processor that prepares its output for scoring."""
    head = model.text_head(name)
    if main_decoder and name == model.settings.main_head:
        return main_decoder, head.spelling
    return TranscriptDecoder.greedy_tokens(model, head), head.spelling.token_level()


def _shard_examples(
    examples: Sequence[Example], model: Model, dist: DistributedContext
) -> Sequence[Example]:
    """Return this worker's share of the examples, keeping each conversation whole."""
    label = model.settings.conversation_label
    if not label or dist.world_size == 1:
        return examples[dist.shard]
    conversations = group_conversations([example.utterance for example in examples], label)
    return [examples[index] for indices in conversations[dist.shard] for index in indices]


def _batch_metrics(model: Model, name: str, taps: Taps, batch: Batch) -> dict[str, Loss]:
    """Compute a head's loss and its own metrics, on the rows that have a target for it.

    An utterance that is too short for its text has no target. Its word errors still count.
    """
    rows = [row for row, example in enumerate(batch.examples) if name in example.targets]
    if not rows:
        return {}
    head, masking = model.head(name), model.settings.masking
    subset = Batch([batch.examples[row] for row in rows], batch.inputs[rows], batch.lengths[rows])
    if masking and model.settings.heads[name].needs_masks:
        taps = model(subset.inputs, subset.lengths, mask=masking.probability)
    elif len(rows) < len(batch.examples):
        taps = {key: Frames(tap.values[rows], tap.lengths[rows]) for key, tap in taps.items()}
    return {"loss": head.loss("", taps, subset), **head.metrics(taps, subset)}


def _mean_metrics(sums: Sequence[tuple[str, float, int]]) -> dict[str, float]:
    totals, counts = defaultdict[str, float](float), Counter[str]()
    for key, total, count in sums:
        totals[key] += total
        counts[key] += count
    return {key: totals[key] / counts[key] for key in totals if counts[key]}


def format_metrics(
    values: Mapping[str, float], head: HeadSettings, also: Collection[str] = ()
) -> str:
    """Format a head's metrics for the console. `also` names any that are usually hidden."""
    replaced = ("wer", "cer") if "per" in values else ()
    return ", ".join(
        metric.template.format(values[name])
        for name, metric in head.metrics.items()
        if name in values and name not in replaced and (metric.is_shown or name in also)
    )


def sample_episodes(
    examples: Sequence[Example], label: str, heads: Sequence[str], settings: MetaTestSettings
) -> list[MetaTestEpisode]:
    """Draw the meta-test's episodes from each group in turn. They do not depend on the seed."""
    usable = [example for example in examples if example.targets.keys() >= set(heads)]
    groups = group_by_label((example.utterance for example in usable), label).values()
    large_groups = [indices for indices in groups if len(indices) > settings.support]
    if not large_groups:
        raise SonantError(
            f"No {label} of the validation data has more than {settings.support} utterances. "
            "Lower validation.meta_test.support."
        )
    episodes = []
    for number in range(settings.episodes):
        order = derive_rng("episode", number).permutation(large_groups[number % len(large_groups)])
        shuffled = [usable[index] for index in order]
        support, rest = shuffled[: settings.support], shuffled[settings.support :]
        episodes.append((support, rest[: settings.query]))
    return episodes


def run_meta_test(
    tag: str,
    episodes: Sequence[MetaTestEpisode],
    task: Task,
    rule: MamlUpdate,
    validate: Callable[[Sequence[Example]], ValidationResult],
) -> ValidationResult:
    """Adapt to each episode's support set, as a user of the model would, and validate on its query.

    The metrics of the set `tag` are the means over the episodes.
    """
    task.activate()
    task.model.eval()
    results = []
    for support, query in episodes:
        batch = Batch(support, *pad_features([ex.features() for ex in support]), FINAL_CLOCKS)
        step = StepResult()
        with torch.random.fork_rng(devices=[]), rule.adapted_to(task, batch, step):
            if step.oom_batches:
                raise MemoryError
            results.append(validate(query))
    merged = ValidationResult({}, {tag: {}})
    for name in dict.fromkeys(name for result in results for name in result.metrics):
        rows = [result.metrics[name] for result in results if name in result.metrics]
        merged.metrics[name] = {head: mean_by_key([row[head] for row in rows]) for head in rows[0]}
    for result in results:
        for head, scores in result.comparisons[tag].items():
            merged.comparisons[tag].setdefault(head, []).extend(scores)
    return merged
