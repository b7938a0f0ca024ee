"""Labelling untranscribed audio with a model, for distillation and self-training.

    recordings, _ = find_untranscribed(utterances, exclude=held_out)
    pieces, _ = cut_at_pauses(recordings)
    labelled, _ = Labeller(recognizer, name).label(pieces)

The first two steps are in `corpus.untranscribed`. Each also returns what it left out, and why.
A large model takes long, so each of its transcripts can be saved as soon as it is made.
"""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch

import sonant
from sonant.audio.io import AudioSpan
from sonant.audio.sources import AudioSource
from sonant.corpus.utterance import Problem, Utterance
from sonant.recognition.output.writer import hash_model_and_options
from sonant.recognition.recognizer import Recognizer
from sonant.recognition.transcript import Transcript, Word
from sonant.utils.console import ProgressBar
from sonant.utils.disk_cache import cache_dir
from sonant.utils.errors import SonantError

MIN_CONFIDENCE = 0.2
"""The default limit on a piece's mean word confidence. It is low, so that a student sees the
difficult speech too, and not only what its teacher finds easy."""
_MIN_LETTERS_PER_SECOND = 2.0  # Even Chinese, with a character for each syllable, has about four.
_PAUSE_ALLOWANCE_SECONDS = 2.0  # The time for a piece's margins, in which no letter is expected.
_HASH_BLOCK_BYTES = 1 << 20


def transcript_cache_path(model: str) -> Path:
    """Return the file that caches the transcripts that a model makes with its own decoding."""
    digest = hash_model_and_options(model, {"version": sonant.__version__})
    return cache_dir() / "transcripts" / f"{digest}.jsonl"


@dataclass
class Throughput:
    """How much audio a model has transcribed on some hardware, and how long that took."""

    hardware: str = ""
    audio_seconds: float = 0.0
    seconds: float = 0.0

    @property
    def speed(self) -> float:
        """The multiple of real time, or 0 if nothing has been transcribed."""
        return self.audio_seconds / max(self.seconds, 1e-9)


class Labeller:
    """A recogniser that writes transcripts to train on, and transcribes no audio twice."""

    def __init__(self, recognizer: Recognizer, name: str, cache: Path | None = None) -> None:
        """`name` becomes the label `labelled_by`. `cache` is the file that keeps the transcripts,
        which must be this model's alone. Without it they last only as long as this object."""
        self.recognizer, self.name, self._cache = recognizer, name, cache
        self.throughput = Throughput()
        """The model's speed on the hardware that it last ran on, perhaps in an earlier process."""
        self._transcripts: dict[str, Transcript] = {}
        self._digests: dict[AudioSource, str] = {}
        self._read_cache()

    def label(
        self, pieces: Sequence[Utterance], min_confidence: float = MIN_CONFIDENCE
    ) -> tuple[list[Utterance], list[Problem]]:
        """Return the pieces with the model's transcripts, and a problem for each that is dropped.

        A piece is dropped if it seems to hold no speech, or if the model is very unsure of it.
        """
        labelled, problems = [], []
        for piece, result in zip(pieces, self.transcribe(pieces, "Labelling"), strict=True):
            if isinstance(result, SonantError):
                problems.append(piece.problem(result))
            elif reason := _reason_to_drop(result, min_confidence):
                problems.append(piece.problem(reason, "skipped"))
            else:
                labels = {**piece.labels, "labelled_by": self.name}
                labelled.append(replace(piece, text=result.text, labels=labels))
        return labelled, problems

    def transcribe(
        self, utterances: Sequence[Utterance], title: str = "Transcribing"
    ) -> list[Transcript | SonantError]:
        """Return each utterance's transcript or error. `title` is that of the progress bar."""
        pending, errors = self.pending(utterances), {}
        if pending:
            self.recognizer.warm_up()  # Loading the kernels must not count as slowness.
        hardware, started = self._describe_hardware(), time.perf_counter()
        with ProgressBar(title) as progress:
            results = zip(pending, self.recognizer.transcribe_corpus(pending), strict=True)
            for count, (utterance, result) in enumerate(results, start=1):
                key = self._key(utterance.audio)
                if isinstance(result, SonantError):
                    errors[key] = result
                else:
                    self._save(key, result, time.perf_counter() - started, hardware)
                progress.update(count / len(pending))
                started = time.perf_counter()
        keys = (self._key(utterance.audio) for utterance in utterances)
        return [errors.get(key) or self._transcripts[key] for key in keys]

    def pending(self, utterances: Sequence[Utterance]) -> list[Utterance]:
        """Return the utterances that the model has yet to transcribe, each once."""
        by_key = {self._key(utterance.audio): utterance for utterance in utterances}
        return [utterance for key, utterance in by_key.items() if key not in self._transcripts]

    def _describe_hardware(self) -> str:
        if self.recognizer.model.device.type != "cpu":
            return "a GPU"
        threads = torch.get_num_threads()
        return f"{threads} CPU thread{'s' * (threads > 1)}"

    def _key(self, span: AudioSpan) -> str:
        """Identify a span by all of its recording's content, so that any edit is noticed."""
        if span.source not in self._digests:
            self._digests[span.source] = _hash_content(span.source)
        times = f"{span.offset:.4f} {span.duration} {span.speed:g}"
        return f"{self._digests[span.source]} {times} {span.channel}"

    def _remember(self, key: str, transcript: Transcript, seconds: float, hardware: str) -> None:
        if hardware != self.throughput.hardware:
            self.throughput = Throughput(hardware)
        self.throughput.seconds += seconds
        self.throughput.audio_seconds += transcript.duration
        self._transcripts[key] = transcript

    def _read_cache(self) -> None:
        if not (self._cache and self._cache.is_file()):
            return
        with self._cache.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):  # A crash may have cut the line short.
                    key, words, duration, lost, seconds, hardware = json.loads(line)
                    words, lost = tuple(Word(*word) for word in words), tuple(map(tuple, lost))
                    self._remember(key, Transcript(words, duration, lost=lost), seconds, hardware)

    def _save(self, key: str, transcript: Transcript, seconds: float, hardware: str) -> None:
        self._remember(key, transcript, seconds, hardware)
        if not self._cache:
            return
        words = [(word.word, word.start, word.end, word.confidence) for word in transcript.words]
        row = key, words, transcript.duration, transcript.lost, round(seconds, 6), hardware
        try:
            # The transcripts may be private, so only their owner can enter the folder.
            self._cache.parent.mkdir(0o700, parents=True, exist_ok=True)
            with self._cache.open("ab") as file:
                file.write(f"\n{json.dumps(row)}".encode())  # This also ends an unfinished line.
        except OSError as error:
            raise SonantError(
                f"Cannot save the transcripts in {self._cache.parent}: {error.strerror}. "
                "Make room, or name another folder with SONANT_CACHE."
            ) from None


def _hash_content(source: AudioSource) -> str:
    digest = hashlib.sha256()
    try:
        with source.open() as file:
            while block := file.read(_HASH_BLOCK_BYTES):
                digest.update(block)
    except (OSError, ValueError, SonantError):  # Transcribing it reports the error.
        return f"{source} {time.time_ns()}"
    return digest.hexdigest()[:32]


def _reason_to_drop(transcript: Transcript, min_confidence: float) -> str | None:
    """Say why a piece should not be trained on with this transcript, if it should not."""
    letters = [len(word.word) for word in transcript.words]
    if transcript.lost:
        return "part of its audio is damaged."
    expected = _MIN_LETTERS_PER_SECOND * (transcript.duration - _PAUSE_ALLOWANCE_SECONDS)
    if sum(letters) < max(expected, 1):
        return "the model hears few words or none in it, as in silence, noise or music."
    if fmean([word.confidence for word in transcript.words], letters) < min_confidence:
        return "the model is very unsure of its words."
    return None
