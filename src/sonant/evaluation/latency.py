"""How long after a word is said it appears in a stream."""

import copy
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from sonant.audio.io import read_blocks
from sonant.corpus.utterance import TimedLabel, Utterance, log_problems
from sonant.recognition.recognizer import Recognizer
from sonant.recognition.streaming import StreamFeeder
from sonant.recognition.transcript import LiveTranscript, Transcript
from sonant.utils.console import ProgressBar
from sonant.utils.errors import SonantError


class WordEmissionTimes:
    """For each final word, the time from which every result has had it."""

    def __init__(self) -> None:
        self.words, self.times = list[str](), list[float]()
        self._partial_words, self._partial_times = list[str](), list[float]()

    def update(self, result: LiveTranscript) -> None:
        words = [one.word for one in result.words]
        kept = {
            new: self._partial_times[old] for old, new in _match_words(self._partial_words, words)
        }
        self._partial_words, self._partial_times = (
            words,
            [kept.get(at, result.duration) for at in range(len(words))],
        )
        if result.is_final:
            self.words += self._partial_words
            self.times += self._partial_times
            self._partial_words, self._partial_times = [], []


def _match_words(left: Sequence[str], right: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Of equal words, the earliest are paired, as a growing text needs."""
    for one, other, size in SequenceMatcher(
        None, left, right, autojunk=False
    ).get_matching_blocks():
        yield from zip(range(one, one + size), range(other, other + size), strict=True)


class LatencyMeter:
    """Counts only the words that were heard rightly, and no time for computing."""

    def __init__(
        self, recognizer: Recognizer, aligner: Recognizer | None, utterances: Sequence[Utterance]
    ) -> None:
        recognizer.stream()  # One that cannot says so before any work is done.
        self._look_ahead_seconds = 0.0
        self._recognizer, self._utterances, self._delays = recognizer, utterances, list[float]()
        if not aligner and all("words" in one.timings for one in utterances):
            self._timing_source, self._ref_words = (
                "corpus",
                [one.timings["words"] for one in utterances],
            )
        else:
            self._timing_source = "aligner" if aligner else "model"
            self._ref_words = list(
                map(tuple, self._align_references(aligner or _offline_aligner(recognizer)))
            )

    def _align_references(self, aligner: Recognizer) -> Iterator[Sequence[TimedLabel]]:
        name, problems = self._recognizer.head.spelling.transcript, []
        results = aligner.align_each((u.audio, u.transcript(name) or "") for u in self._utterances)
        with ProgressBar("Aligning") as progress:
            for count, (one, result) in enumerate(zip(self._utterances, results, strict=True), 1):
                progress.update(count / len(self._utterances))
                if isinstance(result, SonantError):
                    problems.append(one.problem(result))
                    yield ()
                else:
                    yield [TimedLabel(w.start, w.end, w.word) for w in result.words if w.matched]
        log_problems(problems, "Utterances that could not be aligned, and so have no delays")

    def transcribe(self) -> Iterator[Transcript | SonantError]:
        normalise = self._recognizer.head.spelling.normalize
        for utterance, said in zip(self._utterances, self._ref_words, strict=True):
            playback = StreamFeeder(self._recognizer.stream, read_blocks(utterance.audio))
            seen = WordEmissionTimes()
            try:
                yield playback.transcribe(seen.update)
            except SonantError as error:
                yield error
            if playback.stream:
                self._look_ahead_seconds = max(
                    self._look_ahead_seconds, playback.stream.look_ahead_seconds
                )
            pairs = _match_words([normalise(one.label) for one in said], seen.words)
            self._delays += [seen.times[heard] - said[at].end for at, heard in pairs]

    def metrics(self) -> dict[str, Any]:
        """Those of an `Evaluation`."""
        figures = {
            "look_ahead_seconds": round(self._look_ahead_seconds, 3),
            "word_ends": self._timing_source,
        }
        if self._delays:
            median, late = np.percentile(self._delays, [50, 90]).round(3).tolist()
            figures |= {"delay_median_seconds": median, "delay_p90_seconds": late}
        return figures | {"delay_words": len(self._delays)}


def _offline_aligner(recognizer: Recognizer) -> Recognizer:
    model = copy.copy(recognizer.model)
    model.set_chunking(0)
    try:
        return Recognizer(model, model.alignment_head(recognizer.head).name, greedy=True)
    except SonantError:
        reason = "This model has no CTC head to find where words end."
        raise SonantError(f"{reason} Name an offline model that has one with --aligner.") from None
