"""Scoring a recogniser on a corpus."""

import time
from dataclasses import dataclass
from pathlib import Path

from sonant.console import Progress
from sonant.corpus.reading import Corpus, read_corpus
from sonant.corpus.utterance import warn_of
from sonant.errors import SonantError
from sonant.recognition.recognizer import Recognizer
from sonant.text.scoring import Comparison, Scores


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
    """The 95% bootstrap interval."""


def evaluate(recognizer: Recognizer, data: str | Path) -> Evaluation:
    """Score on the split that `data` names; without one, on its test split, or all of it."""
    return evaluate_corpus(recognizer, read_corpus(data, "test"))


def evaluate_corpus(recognizer: Recognizer, corpus: Corpus) -> Evaluation:
    data, head = corpus.source, recognizer._head
    labelled, unscored, failures = [], [], []
    for utterance in corpus.utterances:
        if (reference := head.reference(utterance)) is None:
            unscored.append(utterance.problem("it has no transcript. Add one."))
        else:
            labelled.append((utterance, reference))
    if not any(reference for _, reference in labelled):
        raise SonantError(f"{data} has no transcripts to score against. Add a 'text' column.")

    comparisons = []
    for problem in corpus.problems:
        if problem.text:
            reference = recognizer._model.settings.text.apply(problem.text)
            comparisons.append(Comparison(problem.id, reference, ""))
            failures.append(problem)
        else:
            unscored.append(problem)
    started, audio_seconds = time.monotonic(), 0.0
    results = recognizer.transcribe_each(utterance.audio for utterance, _ in labelled)
    with Progress("Scoring") as progress:
        for done, ((utterance, reference), result) in enumerate(
            zip(labelled, results, strict=True)
        ):
            if isinstance(result, SonantError):
                failures.append(utterance.problem(result))
                comparisons.append(Comparison(utterance.id, reference, ""))
            else:
                audio_seconds += result.duration
                comparisons.append(Comparison(utterance.id, reference, result.text))
            progress.show((done + 1) / len(labelled))
    decode_seconds = time.monotonic() - started
    warn_of(unscored, "Entries that cannot be scored")
    warn_of(failures, "Utterances that could not be decoded, and count as deleted")
    scores = Scores(comparisons)
    return Evaluation(
        data,
        scores.wer,
        scores.cer,
        len(comparisons),
        scores.words,
        len(failures),
        audio_seconds,
        decode_seconds,
        scores.wer_interval(),
    )
