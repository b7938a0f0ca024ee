"""Scoring a recogniser, or another system's output, on a corpus."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sonant.audio.reading import AudioSpan
from sonant.console import Progress, log
from sonant.corpus.holdout import is_pseudo_labelled
from sonant.corpus.labels import label_values
from sonant.corpus.options import Reading
from sonant.corpus.reading import Corpus, read_corpus
from sonant.corpus.splits import role_of
from sonant.corpus.utterance import Problem, Utterance, warn_of
from sonant.errors import SonantError
from sonant.files import parse_source
from sonant.recognition.hypotheses import read_hypotheses
from sonant.text.alignment import Method
from sonant.text.policy import TextPolicy
from sonant.text.scoring import Comparison, Scores
from sonant.text.units import Spelling, Units

if TYPE_CHECKING:  # Scoring a file needs no PyTorch.
    from sonant.recognition.recognizer import Recognizer


@dataclass(frozen=True)
class Evaluation:
    """Rates are in percent."""

    data: str
    wer: float
    cer: float
    utterances: int
    words: int
    failed: int
    """Utterances that could not be decoded. All their words count as deleted."""
    audio_seconds: float
    decode_seconds: float
    wer_interval: tuple[float, float]
    """The 95% interval, as is `cer_interval`."""
    cer_interval: tuple[float, float]
    substitutions: int
    deletions: int
    insertions: int
    sentence_accuracy: float
    """The share of the utterances that have no error."""
    bleu: float
    scored_as: str
    """What the "words" are: words, characters, or phones, whose WER is the PER."""
    left_out: int = 0
    """Utterances of the corpus that are not scored, because the model was trained on them or on
    another reading of their sentence."""
    trained_on: int = 0
    """Those that are scored although it was trained on them, as is done only on request."""
    validated_on: int = 0
    """Those that are scored, and that it was selected or tuned on."""
    by: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """For each label that was asked for, each value's scores."""
    look_ahead_seconds: float | None = None
    """This and the rest are known only for a stream."""
    delay_median_seconds: float | None = None
    """From a word's end until it appears for good."""
    delay_p90_seconds: float | None = None
    delay_words: int | None = None
    word_ends: str | None = None
    """Where they came from: the `aligner`, the `corpus`, or the `model` with whole utterances."""


def evaluate(
    recognizer: "Recognizer",
    data: str | os.PathLike[str],
    *,
    by: Sequence[str] = (),
    reading: Reading | None = None,
    stream: bool = False,
    aligner: "Recognizer | None" = None,
    include_training: bool = False,
) -> Evaluation:
    """Score on the split that `data` names; without one, on its test split, or all of it.
    What the model was trained on is scored only with `include_training`, or as `DATA:train`.
    With `stream`, also time the words against their ends, which an offline `aligner` finds."""
    references = References.for_model(
        read_corpus(data, "test", reading), recognizer, include_training
    )
    scored = references.score_recognizer(recognizer, stream, aligner)
    return scored.summary([by] if isinstance(by, str) else by)


@dataclass(frozen=True)
class Scored:
    """One system's output on one corpus."""

    references: "References"
    scores: Scores
    failed: int
    audio_seconds: float = 0.0
    decode_seconds: float = 0.0
    delays: dict[str, Any] = field(default_factory=dict)

    def groups(self, label: str) -> dict[str, Scores]:
        utterances = self.references.utterances
        groups: dict[str, list[Comparison]] = {}
        values = label_values(utterances, label, f"--by {label}")
        for value, comparison in zip(values, self.scores.comparisons, strict=True):
            groups.setdefault(value, []).append(comparison)
        return {value: Scores(groups[value]) for value in sorted(groups)}

    def summary(self, by: Sequence[str] = ()) -> Evaluation:
        units = self.references.spelling.units
        return Evaluation(
            data=self.references.source,
            failed=self.failed,
            audio_seconds=self.audio_seconds,
            decode_seconds=self.decode_seconds,
            scored_as=units.scored_as or ("characters" if self.scores.is_by_character else "words"),
            by={
                label: {value: _figures(one) for value, one in self.groups(label).items()}
                for label in by
            },
            **_figures(self.scores),
            **self.references.familiar,
            **self.delays,
        )


def _figures(scores: Scores) -> dict[str, Any]:
    names = (
        "wer",
        "cer",
        "words",
        "substitutions",
        "deletions",
        "insertions",
        "sentence_accuracy",
        "bleu",
    )
    figures = {name: getattr(scores, name) for name in names}
    intervals = {"wer_interval": scores.wer_interval(), "cer_interval": scores.cer_interval()}
    return figures | {"utterances": len(scores.comparisons), **intervals}


class References:
    """A corpus's transcripts, normalised once for every system that is scored on them."""

    def __init__(
        self, corpus: Corpus, spelling: Spelling | TextPolicy, method: Method = "levenshtein"
    ) -> None:
        if isinstance(spelling, TextPolicy):
            spelling = Spelling(spelling, Units([]))
        self.source, self.spelling, self._method = corpus.source, spelling, method
        self.familiar: dict[str, Any] = {}
        """The counts `left_out`, `trained_on` and `validated_on` of an `Evaluation`."""
        self._left_out: list[Utterance] = []
        self._unreachable: dict[str, Problem] = {}
        candidates, unscored = list(corpus.utterances), []
        for number, problem in enumerate(corpus.problems):
            if problem.text:  # It has a transcript, so it counts even though it has no audio.
                name = problem.id or f"entry-{number}"
                candidates.append(Utterance(name, AudioSpan.of(b""), problem.text))
                self._unreachable[name] = problem
            else:
                unscored.append(problem)
        if spelling.units.scored_as:
            written = (one.transcript(spelling.transcript) or "" for one in candidates)
            spelling.units.expect(map(spelling.normalise, written))
        self.utterances, self._texts = [], []
        for utterance in candidates:
            if (text := spelling.reference(utterance.transcript(spelling.transcript))) is None:
                unscored.append(utterance.problem("it has no transcript. Add one."))
            else:
                self.utterances.append(utterance)
                self._texts.append(text)
        if not any(self._texts):
            raise SonantError(f"{self.source} has no transcripts to score against. Add them.")
        warn_of(unscored, "Entries that cannot be scored")

    @classmethod
    def for_model(
        cls,
        corpus: Corpus,
        recognizer: "Recognizer",
        include_training: bool = False,
        method: Method = "levenshtein",
    ) -> "References":
        """Of the utterances that are new to the model, unless its training data is asked for."""
        from sonant.recognition.familiarity import Familiarity, record_of

        found = Familiarity.of(record_of(recognizer._model), corpus.utterances)
        is_asked = include_training or role_of(parse_source(corpus.source)[1] or "") == "train"
        left_out = [] if is_asked else found.trained + found.known_sentences
        if left_out and not any(utterance.text or utterance.labels for utterance in found.new):
            raise SonantError(
                f"The model was trained on all of {corpus.source}, so a score on it would say "
                "nothing about new speech. Name other recordings, or pass --include-training."
            )
        if len(left_out) > len(found.new):  # An entry with no audio was then meant for training.
            corpus = replace(
                corpus, problems=[replace(item, text=None) for item in corpus.problems]
            )
        if left_out:
            corpus = replace(corpus, utterances=found.new)
        if count := sum(map(is_pseudo_labelled, corpus.utterances)):
            log.warning("A model wrote %d of the references, so they may be wrong too.", count)
        references = cls(corpus, recognizer._head.spelling, method)
        references._left_out = left_out
        references.familiar = {
            "left_out": len(left_out),
            "trained_on": len(found.trained) * is_asked,
            "validated_on": len(found.validated),
        }
        return references

    def _score(self, heard: Sequence[str | Problem], heading: str) -> Scored:
        failures = [one for one in heard if isinstance(one, Problem)]
        warn_of(failures, f"{heading}, which count as deleted")
        texts = ("" if isinstance(one, Problem) else self.spelling.scored(one) for one in heard)
        rows = zip(self.utterances, self._texts, texts, strict=True)
        scores = Scores(Comparison(one.id, said, text, self._method) for one, said, text in rows)
        return Scored(self, scores, len(failures))

    def score_recognizer(
        self, recognizer: "Recognizer", stream: bool = False, aligner: "Recognizer | None" = None
    ) -> Scored:
        from sonant.recognition.delays import DelayMeter

        if aligner and not stream:
            raise SonantError("An aligner is for timing a stream. Add --stream, or leave it out.")
        meter = DelayMeter(recognizer, aligner, self.utterances) if stream else None
        started, audio_seconds = time.monotonic(), 0.0
        heard: list[str | Problem] = []
        results = meter.transcribe() if meter else recognizer._transcribe_corpus(self.utterances)
        with Progress("Scoring") as progress:
            for utterance, result in zip(self.utterances, results, strict=True):
                if isinstance(result, SonantError):
                    heard.append(self._unreachable.get(utterance.id) or utterance.problem(result))
                else:
                    heard.append(result.text)
                    audio_seconds += result.duration
                progress.show(len(heard) / len(self.utterances))
        seconds = time.monotonic() - started
        scored = self._score(heard, "Utterances that could not be decoded")
        delays = meter.figures() if meter else {}
        return replace(scored, audio_seconds=audio_seconds, decode_seconds=seconds, delays=delays)

    def score_file(self, path: Path, encoding: str | None = None) -> Scored:
        texts = read_hypotheses(path, self.utterances + self._left_out, encoding)
        if not self.spelling.units.scored_as:  # Phones are taken as they are written.
            texts = {name: self.spelling.normalise(text) for name, text in texts.items()}
        reason = f"{path} has nothing for it."
        heard = [texts.get(one.id, one.problem(reason)) for one in self.utterances]
        return self._score(heard, "Utterances with no hypothesis")
