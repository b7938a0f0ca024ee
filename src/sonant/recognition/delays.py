"""How long after a word is said it appears in a stream."""

import copy
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from sonant.audio.reading import read_blocks
from sonant.console import Progress
from sonant.corpus.utterance import Timed, Utterance, warn_of
from sonant.errors import SonantError
from sonant.recognition.playback import Playback
from sonant.recognition.recognizer import Recognizer
from sonant.recognition.transcript import LiveTranscript, Transcript


class Appearances:
    """For each final word, the time from which every result has had it."""

    def __init__(self) -> None:
        self.words, self.times = list[str](), list[float]()
        self._shown, self._since = list[str](), list[float]()

    def watch(self, result: LiveTranscript) -> None:
        words = [one.word for one in result.words]
        kept = {new: self._since[old] for old, new in _matches(self._shown, words)}
        self._shown, self._since = (
            words,
            [kept.get(at, result.duration) for at in range(len(words))],
        )
        if result.is_final:
            self.words += self._shown
            self.times += self._since
            self._shown, self._since = [], []


def _matches(left: Sequence[str], right: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Of equal words, the earliest are paired, as a growing text needs."""
    for one, other, size in SequenceMatcher(
        None, left, right, autojunk=False
    ).get_matching_blocks():
        yield from zip(range(one, one + size), range(other, other + size), strict=True)


class DelayMeter:
    """Counts only the words that were heard rightly, and no time for computing."""

    def __init__(
        self, recognizer: Recognizer, aligner: Recognizer | None, utterances: Sequence[Utterance]
    ) -> None:
        recognizer.stream()  # One that cannot says so before any work is done.
        self._look_ahead = 0.0
        self._recognizer, self._utterances, self._delays = recognizer, utterances, list[float]()
        if not aligner and all("words" in one.timings for one in utterances):
            self._source, self._said = "corpus", [one.timings["words"] for one in utterances]
        else:
            self._source = "aligner" if aligner else "model"
            self._said = list(map(tuple, self._aligned(aligner or _offline(recognizer))))

    def _aligned(self, aligner: Recognizer) -> Iterator[Sequence[Timed]]:
        name, problems = self._recognizer._head.spelling.transcript, []
        results = aligner.align_each((u.audio, u.transcript(name) or "") for u in self._utterances)
        with Progress("Aligning") as progress:
            for count, (one, result) in enumerate(zip(self._utterances, results, strict=True), 1):
                progress.show(count / len(self._utterances))
                if isinstance(result, SonantError):
                    problems.append(one.problem(result))
                    yield ()
                else:
                    yield [Timed(w.start, w.end, w.word) for w in result.words if w.matched]
        warn_of(problems, "Utterances that could not be aligned, and so have no delays")

    def transcribe(self) -> Iterator[Transcript | SonantError]:
        normalise = self._recognizer._head.spelling.normalise
        for utterance, said in zip(self._utterances, self._said, strict=True):
            playback = Playback(self._recognizer.stream, read_blocks(utterance.audio))
            seen = Appearances()
            try:
                yield playback.transcript(seen.watch)
            except SonantError as error:
                yield error
            if playback.stream:
                self._look_ahead = max(self._look_ahead, playback.stream.look_ahead_seconds)
            pairs = _matches([normalise(one.label) for one in said], seen.words)
            self._delays += [seen.times[heard] - said[at].end for at, heard in pairs]

    def figures(self) -> dict[str, Any]:
        """Those of an `Evaluation`."""
        figures = {"look_ahead_seconds": round(self._look_ahead, 3), "word_ends": self._source}
        if self._delays:
            median, late = np.percentile(self._delays, [50, 90]).round(3).tolist()
            figures |= {"delay_median_seconds": median, "delay_p90_seconds": late}
        return figures | {"delay_words": len(self._delays)}


def _offline(recognizer: Recognizer) -> Recognizer:
    model = copy.copy(recognizer._model)
    model.decode_in_chunks(0)
    try:
        return Recognizer(model, model.frame_head(recognizer._head).name, greedy=True)
    except SonantError:
        reason = "This model has no CTC head to find where words end."
        raise SonantError(f"{reason} Name an offline model that has one with --aligner.") from None
