"""Streaming latency: how long after a word is said it appears in the results of a stream."""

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


class LatencyMeter:
    """Streams utterances through a recogniser, and measures the emission delay of each word.

    Only correctly recognised words count. Times are positions in the audio, so they do not include
    the time that computing takes.
    """

    def __init__(
        self, recognizer: Recognizer, aligner: Recognizer | None, utterances: Sequence[Utterance]
    ) -> None:
        recognizer.stream()  # A model that cannot stream raises here, before any work is done.
        self._recognizer, self._utterances = recognizer, utterances
        self._look_ahead = 0.0
        self._delays: list[float] = []
        self._ref_words: list[Sequence[TimedLabel]]
        if not aligner and all("words" in utt.timings for utt in utterances):
            self._timing_source = "corpus"
            self._ref_words = [utt.timings["words"] for utt in utterances]
        else:
            self._timing_source = "aligner" if aligner else "model"
            self._ref_words = list(self._align_references(aligner or _offline_aligner(recognizer)))

    def transcribe(self) -> Iterator[Transcript | SonantError]:
        """Stream each utterance, record its words' delays, and yield its transcript or error."""
        normalize = self._recognizer.head.spelling.normalize
        for utt, ref_words in zip(self._utterances, self._ref_words, strict=True):
            feeder = StreamFeeder(self._recognizer.stream, read_blocks(utt.audio))
            emitted = WordEmissionTimes()
            try:
                yield feeder.transcribe(emitted.update)
            except SonantError as error:
                yield error
            if feeder.stream:
                self._look_ahead = max(self._look_ahead, feeder.stream.look_ahead_seconds)
            pairs = _match_words([normalize(word.label) for word in ref_words], emitted.words)
            self._delays += [emitted.times[hyp] - ref_words[ref].end for ref, hyp in pairs]

    def metrics(self) -> dict[str, Any]:
        """Return the streaming fields of an `Evaluation`."""
        metrics = {
            "look_ahead_seconds": round(self._look_ahead, 3),
            "word_ends": self._timing_source,
            "delay_words": len(self._delays),
        }
        if self._delays:
            median, p90 = np.percentile(self._delays, [50, 90]).round(3).tolist()
            metrics |= {"delay_median_seconds": median, "delay_p90_seconds": p90}
        return metrics

    def _align_references(self, aligner: Recognizer) -> Iterator[Sequence[TimedLabel]]:
        """Yield the times of each utterance's reference words, by forced alignment."""
        name, problems = self._recognizer.head.spelling.transcript, []
        inputs = ((utt.audio, utt.transcript(name) or "") for utt in self._utterances)
        results = aligner.align_each(inputs)
        with ProgressBar("Aligning") as progress:
            for count, (utt, result) in enumerate(zip(self._utterances, results, strict=True), 1):
                progress.update(count / len(self._utterances))
                if isinstance(result, SonantError):
                    problems.append(utt.problem(result))
                    yield ()
                else:
                    yield [TimedLabel(w.start, w.end, w.word) for w in result.words if w.matched]
        log_problems(problems, "Utterances that could not be aligned, and so have no delays")


class WordEmissionTimes:
    """Records, for each final word of a stream, the time since which every result has had it."""

    def __init__(self) -> None:
        self.words, self.times = list[str](), list[float]()
        self._partial_words, self._partial_times = list[str](), list[float]()

    def update(self, result: LiveTranscript) -> None:
        """Take the stream's next result. A word that the last one had too keeps its time."""
        words = [word.word for word in result.words]
        times = [result.duration] * len(words)
        for old, new in _match_words(self._partial_words, words):
            times[new] = self._partial_times[old]
        if result.is_final:
            self.words += words
            self.times += times
            words, times = [], []
        self._partial_words, self._partial_times = words, times


def _match_words(left: Sequence[str], right: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the indices of matching words.

    A repeated word matches its first occurrence, so it keeps its time as a partial result grows.
    """
    for i, j, size in SequenceMatcher(None, left, right, autojunk=False).get_matching_blocks():
        yield from zip(range(i, i + size), range(j, j + size), strict=True)


def _offline_aligner(recognizer: Recognizer) -> Recognizer:
    """Return the same model as an aligner that is given whole utterances, not chunks."""
    model = copy.copy(recognizer.model)
    model.set_chunking(0)
    try:
        return Recognizer(model, model.alignment_head(recognizer.head).name, greedy=True)
    except SonantError:
        reason = "This model has no CTC head to find where words end."
        raise SonantError(f"{reason} Name an offline model that has one with --aligner.") from None
