"""Batched inference over any number of inputs, each of any length, in bounded memory.

`run_inference` reads each input, cuts long audio into segments with a VAD, and computes their
features. `InferencePipeline` runs the model on those in batches. `merge_segments` then joins the
segments' transcripts, without losing or doubling a word where they overlap.
"""

import itertools
import math
import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray

from sonant.audio import io as audio_io
from sonant.audio.backends.decode import LostSpan
from sonant.audio.features import Features
from sonant.audio.io import Audio, AudioSpan, Signal
from sonant.audio.segmentation import VadSegmenter
from sonant.audio.sources import AudioError, TextSource
from sonant.audio.streaming import Endpointer, EndpointSegmenter
from sonant.model.batched_inference import ConversationStates, run_batches
from sonant.model.encoders.fused import fused_inference
from sonant.model.frontends.base import AudioFrontend
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.transcript import Transcript, Word
from sonant.utils import parallel
from sonant.utils.console import LOG_INTERVAL_SECONDS, format_clock, log
from sonant.utils.errors import SonantError

_T = TypeVar("_T")
AudioInput = str | os.PathLike[str] | bytes | NDArray[Any] | torch.Tensor | AudioSpan | Audio
Postprocess = Callable[[Taps, Sequence[float]], Sequence[_T]]
"""Turns the model's outputs for a batch, and its rows' durations, into a result for each row."""

_FIRST_CHUNK_SECONDS, _MAX_CHUNK_SECONDS = 15.0, 300.0
"""How much audio is read ahead, so that segments of similar length can share a batch. The amount
starts small and doubles, so that the first results come soon."""
_MAX_MODEL_TO_READ_RATIO = 3.0
"""A model that takes this many times as long as the reading gains more from the reader's core
than from running in the background."""
_MAX_BACKGROUND_SECONDS = 1.0
"""The longest that a chunk may be expected to run in the background, where Ctrl-C waits for it."""
_MAX_PENDING_INPUTS = 2000
"""A chunk runs once this many inputs are waiting, as brief or silent ones might never fill it."""
_LOG_AFTER_SECONDS = 600.0
"""Progress within a recording is logged only beyond this point in it."""


@dataclass
class SegmentOutputs(Generic[_T]):
    """The result for each segment of one input."""

    duration: float = 0.0
    spans: list[tuple[float, float]] = field(default_factory=list)
    """The start and end of each segment, in seconds."""
    outputs: list[_T] = field(default_factory=list)
    gaps: list[LostSpan] = field(default_factory=list)
    """The stretches of a damaged file that could not be decoded."""


@parallel.with_adaptive_threads
def run_inference(
    model: Model,
    inputs: Iterable[AudioInput],
    sample_rate: int | None,
    postprocess: Postprocess[_T],
    conversations: Iterable[Hashable] | None = None,
) -> Iterator[SegmentOutputs[_T] | AudioError]:
    """Run the model on each input, and yield its results or its error, in order.

    `sample_rate` is that of any inputs that are arrays. `conversations` has a name for each input,
    and consecutive inputs with the same name are one conversation.
    """
    pending: deque[SegmentOutputs[_T] | AudioError] = deque()
    reads_text = model.settings.frontend.input_type == "text"
    last_log_time = time.monotonic()
    with closing(InferencePipeline(model, postprocess)) as pipeline:
        for source, conversation in _with_conversation_ids(inputs, conversations):
            result: SegmentOutputs[_T] = SegmentOutputs()
            try:
                blocks = _read_input(source, sample_rate, reads_text)
                segmenter = _make_segmenter(model, audio_io.collect_lost_spans(blocks, result.gaps))
                for segment in segmenter:
                    start, signal = segment.start, segment.signal
                    if _is_empty(signal):
                        continue
                    result.spans.append((start, start + signal.seconds))
                    with parallel.single_threaded():  # These operations are too small to share.
                        features = model.frontend.extract(signal)
                    pipeline.add(SegmentJob(features, signal.seconds, conversation, result.outputs))
                    yield from _pop_finished(pending)
                    is_log_due = time.monotonic() > last_log_time + LOG_INTERVAL_SECONDS
                    if start > _LOG_AFTER_SECONDS and is_log_due:
                        last_log_time = time.monotonic()
                        log.info("Processing: %s into the recording", format_clock(start))
                result.duration = segmenter.seconds
                pending.append(result)
            except AudioError as error:
                pending.append(error)
            if len(pending) >= _MAX_PENDING_INPUTS:
                pipeline.flush()
            yield from _pop_finished(pending)
        pipeline.flush()
    yield from pending


def _pop_finished(
    pending: deque[SegmentOutputs[_T] | AudioError],
) -> Iterator[SegmentOutputs[_T] | AudioError]:
    """Remove and yield the leading inputs whose segments have all been through the model."""
    while pending:
        first = pending[0]
        if isinstance(first, SegmentOutputs) and len(first.outputs) < len(first.spans):
            return
        yield pending.popleft()


def _with_conversation_ids(
    inputs: Iterable[AudioInput], names: Iterable[Hashable] | None
) -> Iterator[tuple[AudioInput, int]]:
    """Pair each input with a number that goes up whenever the conversation's name changes."""
    if names is None:
        yield from zip(inputs, itertools.count())
        return
    missing: Any = object()
    number, previous = -1, missing
    for source, name in itertools.zip_longest(inputs, names, fillvalue=missing):
        if name is missing or source is missing:
            amount = "fewer" if name is missing else "more"
            raise SonantError(f"There are {amount} conversations than inputs. Name one for each.")
        if name is not previous and name != previous:
            number, previous = number + 1, name
        yield source, number


def _read_input(source: AudioInput, sample_rate: int | None, reads_text: bool) -> Iterator[Signal]:
    """Read an input in blocks. For a model that reads text, a string is the input, not a path."""
    if isinstance(source, Audio):
        return iter([source])
    if reads_text and isinstance(source, str):
        source = AudioSpan(TextSource(source))
    if isinstance(source, str | os.PathLike | bytes):
        source = AudioSpan.of(source)
    if isinstance(source, AudioSpan):
        return audio_io.read_blocks(source)
    samples = source.numpy(force=True) if isinstance(source, torch.Tensor) else source
    return audio_io.read_array_blocks(samples, sample_rate)


def _is_empty(signal: Signal) -> bool:
    if isinstance(signal, Audio):
        return bool(audio_io.is_digital_silence(signal.samples))
    return bool(audio_io.is_silent(signal))


def make_endpointer(model: Model, sample_rate: int) -> Endpointer:
    """Make the endpoint detector of a streaming model, for input at `sample_rate`."""
    assert isinstance(model.frontend, AudioFrontend)
    model_rate, decode = model.frontend.sample_rate, model.settings.decode
    return Endpointer(sample_rate, model_rate, decode.piece_seconds, decode.pause_seconds)


def _make_segmenter(model: Model, blocks: Iterator[Signal]) -> VadSegmenter | EndpointSegmenter:
    if model.chunk_frames():  # A file is cut where its stream would be, so that the two agree.
        return EndpointSegmenter(blocks, partial(make_endpointer, model))
    seconds, is_multichannel = model.settings.decode.piece_seconds, model.frontend.channels > 1
    # Features that are normalised over silence too need the pauses that training had.
    keep_pauses = not model.frontend.axes.is_by_speech
    return VadSegmenter(blocks, seconds, is_multichannel, keep_usual_pauses=keep_pauses)


@dataclass(frozen=True)
class SegmentJob(Generic[_T]):
    """One segment of audio that is waiting for the model."""

    features: Features
    seconds: float
    conversation: int
    results: list[_T]
    """The segment's result is appended to this list, after those of all earlier jobs."""


class InferencePipeline(Generic[_T]):
    """Gathers segments into chunks, and runs the model on one chunk while the next is being read.

    With a small model, reading files and computing features take as long as the network and the
    search. Two threads that each do one half seldom wait for each other, whereas threads that share
    every operation wait at the end of each, and all stall when another program interrupts one.

    So a chunk runs in the background if the caller may use several threads and the model was quick
    with the last chunk. Otherwise it runs on the calling thread, with all of its PyTorch threads.
    """

    def __init__(self, model: Model, postprocess: Postprocess[_T]) -> None:
        self._model, self._postprocess, self._states = model, postprocess, ConversationStates(model)
        self._jobs: list[SegmentJob[_T]] = []
        self._seconds, self._chunk_seconds = 0.0, _FIRST_CHUNK_SECONDS
        self._executor = ThreadPoolExecutor(1, "model")
        self._future: Future[None] | None = None
        self._read_start = time.perf_counter()
        self._real_time_factor = math.inf  # The model's, as measured on the last chunk.

    def add(self, job: SegmentJob[_T]) -> None:
        """Queue a segment, and start the model if that fills the chunk."""
        self._jobs.append(job)
        self._seconds += job.seconds
        if self._seconds >= self._chunk_seconds:
            self._start_chunk(reading_seconds=time.perf_counter() - self._read_start)

    def flush(self) -> None:
        """Run the jobs that are left, and return only when every job has its result."""
        self._start_chunk(reading_seconds=0.0)

    def close(self) -> None:
        """Drop the jobs that have not begun, and end the background thread."""
        self._executor.shutdown()

    def _start_chunk(self, reading_seconds: float) -> None:
        """Run the queued jobs. The caller expects the next chunk to take `reading_seconds`."""
        if self._future:
            self._future.result()
        jobs, threads = self._jobs, parallel.spare_threads()
        limit = min(_MAX_MODEL_TO_READ_RATIO * reading_seconds, _MAX_BACKGROUND_SECONDS)
        if threads and self._real_time_factor * self._seconds < limit:
            self._executor.submit(parallel.set_omp_threads, threads)
            self._future = self._executor.submit(self._run, jobs)
        elif jobs:
            self._run(jobs)
        self._jobs, self._seconds = [], 0.0
        self._chunk_seconds = min(2 * self._chunk_seconds, _MAX_CHUNK_SECONDS)
        self._read_start = time.perf_counter()

    def _run(self, jobs: Sequence[SegmentJob[_T]]) -> None:
        start_time = time.perf_counter()
        results: dict[int, _T] = {}
        durations, ids = [job.seconds for job in jobs], [job.conversation for job in jobs]
        with fused_inference(sum(durations)):
            batches = run_batches(
                self._model, lambda i: jobs[i].features, durations, ids, self._states
            )
            for indices, _, _, taps in batches:
                rows = self._postprocess(taps, [durations[i] for i in indices])
                results.update(zip(indices, rows, strict=True))
        for i, job in enumerate(jobs):
            job.results.append(results[i])
        # Only the last job's conversation can go on in the next chunk.
        self._states.drop(set(ids) - set(ids[-1:]))
        self._real_time_factor = (time.perf_counter() - start_time) / sum(durations)


def merge_segments(segments: SegmentOutputs[Transcript]) -> Transcript:
    """Join the segments' transcripts. Each alternative differs from the best in one segment."""
    parts, duration = segments.outputs, segments.duration
    lost = audio_io.lost_times(segments.gaps)
    best = Transcript(_merge_words(segments, parts), duration, lost=lost)
    num_alternatives = max((len(part.alternatives) for part in parts), default=0)
    swaps = [(i, other) for i, part in enumerate(parts) for other in part.alternatives]
    by_text = {best.text: best}
    for i, other in sorted(swaps, key=lambda swap: -swap[1].score):
        if len(by_text) <= num_alternatives:
            words = _merge_words(segments, [*parts[:i], other, *parts[i + 1 :]])
            alternative = Transcript(words, duration, score=other.score)
            by_text.setdefault(alternative.text, alternative)
    return replace(best, alternatives=tuple(by_text.values())[1:])


def _merge_words(segments: SegmentOutputs[Any], parts: Sequence[Transcript]) -> tuple[Word, ...]:
    """Put each segment's words on the input's clock, keeping one reading of each overlap."""
    words: list[Word] = []
    previous_end = 0.0
    for (start, end), part in zip(segments.spans, parts, strict=True):
        new_words = [_shift(word, start) for word in part.words]
        if start < previous_end - 1e-6:
            first = len(words)  # It becomes the first earlier word that reaches into the overlap.
            while first and words[first - 1].end > start:
                first -= 1
            num_kept, num_dropped = _split_overlap(words[first:], new_words, start, previous_end)
            del words[first + num_kept :], new_words[:num_dropped]
        words += new_words
        previous_end = end
    end = 0.0
    for i, word in enumerate(words):  # No word may overlap the last, or pass the end of the input.
        start = min(max(word.start, end), segments.duration)
        end = min(max(word.end, start), segments.duration)
        if (start, end) != (word.start, word.end):
            words[i] = replace(word, start=start, end=end)
    return tuple(words)


def _shift(word: Word, seconds: float) -> Word:
    start, end = round(seconds + word.start, 3), round(seconds + word.end, 3)
    return Word(word.word, start, end, word.confidence)


def _split_overlap(
    left: list[Word], right: list[Word], start: float, end: float
) -> tuple[int, int]:
    """Choose where to change over between two transcripts of the audio from `start` to `end`.

    That is after a word on which they agree, or else in a gap, as near the middle as possible.
    Return how many words of each transcript come before that point.
    """
    middle, max_distance = (start + end) / 2, (end - start) / 3
    agreements = [
        (abs(word.end - middle), i + 1, j + 1)
        for i, word in enumerate(left)
        for j, other in enumerate(right)
        if word.word == other.word and word.start < other.end and other.start < word.end
    ]
    if agreements and min(agreements)[0] < max_distance:
        return min(agreements)[1:]
    words = left + right
    times = [middle, *(word.end for word in words if abs(word.end - middle) < max_distance)]
    # Prefer the time that falls inside the fewest words.
    cut = min(times, key=lambda t: (sum(w.start < t < w.end for w in words), abs(t - middle)))
    num_left, num_right = (sum(w.start + w.end < 2 * cut for w in side) for side in (left, right))
    return num_left, num_right
