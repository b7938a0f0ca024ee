"""Scoring the model during training, and what follows from the scores."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sonant.corpus.batching import Batch
from sonant.corpus.cache import Example
from sonant.corpus.conversations import conversations_in
from sonant.corpus.groups import group_of
from sonant.model.conversations import run_over
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.model.taps import Frames
from sonant.recognition.decoding import Decoder
from sonant.text.scoring import Comparison, Scores
from sonant.text.units import Spelling
from sonant.training.team import ALONE, Team

Metrics = dict[str, dict[str, dict[str, float]]]
"""By set, then head, then `loss`, `wer`, `cer` and so on."""
_HIGHER_IS_BETTER = ("accuracy", "bleu")
_STYLES = {key: key.upper() + " {:.1f}%" for key in ("per", "wer", "cer", "fer")} | {
    "perplexity": "perplexity {:.2f}",
    "bleu": "BLEU {:.1f}",
    "accuracy": "accuracy {:.1f}%",
    "loss": "loss {:.3f}",
}


@dataclass(frozen=True)
class Criterion:
    """The one number that makes a model the best. Lower is better."""

    tag: str
    head: str
    metric: str

    def score(self, metrics: Metrics) -> float:
        found = metrics.get(self.tag, {}).get(self.head, {})
        # Not every head has every figure, and one that does not transcribe has only its loss.
        metric = next((key for key in (self.metric, "cer") if key in found), "loss")
        score = found.get(metric, math.inf) * (-1 if metric in _HIGHER_IS_BETTER else 1)
        return score if math.isfinite(score) else math.inf


@dataclass(frozen=True)
class Validation:
    update: int
    stage: int
    metrics: Metrics


class History:
    """Every validation so far. Selection, rate cuts and early stopping all derive from it."""

    def __init__(self, criterion: Criterion, stages: int) -> None:
        self.criterion = criterion
        self.validations: list[Validation] = []
        self.scores: list[list[float]] = [[] for _ in range(stages)]

    def add(self, validation: Validation) -> None:
        self.validations.append(validation)
        self.scores[validation.stage].append(self.criterion.score(validation.metrics))

    def ranked(self, criterion: Criterion | None = None) -> list[Validation]:
        """Best first. On a tie the later model wins, having trained for longer."""
        score = (criterion or self.criterion).score
        return sorted(self.validations, key=lambda one: (score(one.metrics), -one.update))

    def stalled_for(self, stage: int) -> int:
        """Validations in this stage since its best."""
        scores = self.scores[stage]
        return len(scores) - 1 - scores.index(min(scores)) if scores else 0

    def covers(self, update: int) -> bool:
        return bool(self.validations) and self.validations[-1].update == update


@dataclass(frozen=True)
class Result:
    metrics: Metrics
    comparisons: dict[str, dict[str, list[Comparison]]]
    """By set, then head."""

    def __or__(self, other: "Result") -> "Result":
        return Result(self.metrics | other.metrics, self.comparisons | other.comparisons)


def validate(
    model: Model,
    tag: str,
    examples: Sequence[Example],
    heads: Sequence[str],
    decoder: Decoder | None = None,
    label: str | None = None,
    team: Team = ALONE,
) -> Result:
    """`decoder` is for the main head. Others are read greedily, and phones scored as phones.
    With a `label`, the main head's rates for each of its values are the set `TAG/VALUE`."""
    model.eval()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # A loss that samples then samples alike each time.
        tally = _tally(model, _share_of(examples, model, team), heads, decoder)
    metrics, comparisons = _summarise(model, team.gather(tally, "validation"), decoder)
    result = Result({tag: metrics}, {tag: comparisons})
    if label and (own := comparisons.get(main := model.settings.main_head)):
        groups = {one.utterance.id: group_of(one.utterance, label) for one in examples}
        for name in sorted({groups[one.id] for one in own}):
            scores = Scores(one for one in own if groups[one.id] == name)
            result.metrics[f"{tag}/{name}"] = {main: {"wer": scores.wer, "cer": scores.cer}}
    return result


class _Tally(NamedTuple):
    """By head."""

    sums: dict[str, list[tuple[str, float, int]]]
    """Each figure's name, and its total and count in one batch."""
    comparisons: dict[str, list[Comparison]]


def _share_of(examples: Sequence[Example], model: Model, team: Team) -> Sequence[Example]:
    """A conversation stays whole."""
    if not (label := model.settings.conversation) or team.size == 1:
        return examples[team.share]
    groups = conversations_in([one.utterance for one in examples], label)[team.share]
    return [examples[at] for group in groups for at in group]


def _tally(
    model: Model, examples: Sequence[Example], heads: Sequence[str], decoder: Decoder | None
) -> _Tally:
    sums: dict[str, list[tuple[str, float, int]]] = {name: [] for name in heads}
    comparisons: dict[str, list[Comparison]] = {name: [] for name in heads}
    readers = {name: _reader(model, name, decoder) for name in model.settings.text_heads}
    for name in heads:
        model.head(name).expect(example.utterance for example in examples)
    for whole, taps in run_over(model, examples):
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
                    **head.measures(own, batch),
                }.items():
                    sums[name].append((key, one.values.sum().item(), one.count))
            if isinstance(head, TextHead) and name in readers:
                decode, spelling = readers[name]
                transcripts = decode(model.scorer(head, taps), [one.seconds for one in chosen])
                for example, transcript in zip(chosen, transcripts, strict=True):
                    written = example.utterance.transcript(spelling.transcript)
                    if (reference := spelling.reference(written)) is not None:
                        heard = spelling.scored(transcript.text)
                        comparisons[name].append(Comparison(example.utterance.id, reference, heard))
    return _Tally(sums, comparisons)


def _summarise(
    model: Model, tallies: Sequence[_Tally], decoder: Decoder | None
) -> tuple[dict[str, dict[str, float]], dict[str, list[Comparison]]]:
    metrics: dict[str, dict[str, float]] = {}
    comparisons: dict[str, list[Comparison]] = {}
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
            scores = Scores(comparisons[name])
            metrics[name] |= {"wer": scores.wer, "cer": scores.cer, "bleu": scores.bleu}
            if "phones" in _spelling(model, name, decoder).units.scored_as:
                # Phones are the characters of such a head, however many letters name them.
                metrics[name] |= {"per": scores.wer, "cer": scores.wer}
    return metrics, comparisons


def _reader(model: Model, name: str, decoder: Decoder | None) -> tuple[Decoder, Spelling]:
    own = decoder if name == model.settings.main_head else None
    return own or Decoder.literal(model, model.text_head(name)), _spelling(model, name, decoder)


def _spelling(model: Model, name: str, decoder: Decoder | None) -> Spelling:
    own = model.text_head(name).spelling
    return own if decoder and name == model.settings.main_head else own.literal()


def describe(metrics: Mapping[str, float], also: Collection[str] = ()) -> str:
    """`also` names figures that are usually left out."""
    hidden = {*_HIGHER_IS_BETTER}.difference(also) | ({"wer", "cer"} if "per" in metrics else set())
    shown = metrics.keys() - hidden
    return ", ".join(style.format(metrics[key]) for key, style in _STYLES.items() if key in shown)
