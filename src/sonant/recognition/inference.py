"""Running a model on one chunk of audio while the next is being read.

With a small model, reading files and computing features take as long as the network and the
search. Two threads that each do one half seldom wait for each other, whereas threads that share
every operation wait at the end of each, and all stall when another program interrupts one.

Running a model over any number of inputs, each of any length, in bounded memory.

Joining the transcripts of a recording's pieces, without losing or doubling a word.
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

from sonant.audio.backends.decode import LostSpan
from sonant.audio.features import Features
from sonant.audio.io import (
    Audio,
    AudioSpan,
    Signal,
    collect_lost_spans,
    is_digital_silence,
    is_silent,
    lost_times,
    read_array_blocks,
    read_blocks,
)
from sonant.audio.segmentation import VadSegmenter
from sonant.audio.sources import AudioError, TextSource
from sonant.audio.streaming import Endpointer, EndpointSegmenter
from sonant.kernels.encoder import fused_inference
from sonant.model.batched_inference import BatchRunner
from sonant.model.frontends.base import AudioFrontend
from sonant.model.frontends.non_audio import TextFrontend
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.transcript import Transcript, Word
from sonant.utils.console import LOG_INTERVAL_SECONDS, format_clock, log
from sonant.utils.errors import SonantError
from sonant.utils.parallel import (
    set_omp_threads,
    single_threaded,
    spare_threads,
    with_adaptive_threads,
)

_T = TypeVar("_T")

# Audio is read ahead, so that similar lengths share a batch. The first results come sooner.
_FIRST_CHUNK_SECONDS, _CHUNK_SECONDS = 15.0, 300.0
# A model that takes this many times as long as the reading gains more from the reader's core.
_MAX_MODEL_TO_READ_RATIO = 3.0
_MAX_BACKGROUND_SECONDS = 1.0  # For a chunk. Ctrl-C has to wait for one that is in the background.


@dataclass(frozen=True)
class SegmentJob(Generic[_T]):
    """One piece of audio for the model."""

    features: Features
    seconds: float
    conversation: int
    results: list[_T]
    """Its result is appended to this list, after those of all earlier jobs."""


class InferencePipeline(Generic[_T]):
    """Gathers jobs into chunks, and runs the model on one chunk at a time.

    A chunk runs in the background if the caller may use several threads, and the model was quick
    with the last one. Otherwise it runs on the calling thread, with all of its PyTorch threads.
    """

    def __init__(self, model: Model, read: Callable[[Taps, Sequence[float]], Sequence[_T]]) -> None:
        """`read` is given a batch's taps and durations, and returns a result for each row."""
        self._conversations, self._postprocess = BatchRunner(model), read
        self._jobs: list[SegmentJob[_T]] = []
        self._seconds, self._chunk_seconds = 0.0, _FIRST_CHUNK_SECONDS
        self._executor = ThreadPoolExecutor(1, "model")
        self._future: Future[None] | None = None
        self._read_start = time.perf_counter()
        self._real_time_factor = math.inf  # Of the model, on the last chunk.

    def add(self, job: SegmentJob[_T]) -> None:
        self._jobs.append(job)
        self._seconds += job.seconds
        if self._seconds >= self._chunk_seconds:
            self._start_chunk(reading_seconds=time.perf_counter() - self._read_start)

    def flush(self) -> None:
        """Return only when every job has its result."""
        self._start_chunk(reading_seconds=0.0)

    def close(self) -> None:
        """Drop the jobs that have not begun, and end the background thread."""
        self._executor.shutdown()

    def _start_chunk(self, reading_seconds: float) -> None:
        """`reading_seconds` is how long the caller is expected to be busy with the next chunk."""
        if self._future:
            self._future.result()
        jobs, threads = self._jobs, spare_threads()
        limit = min(_MAX_MODEL_TO_READ_RATIO * reading_seconds, _MAX_BACKGROUND_SECONDS)
        if threads and self._real_time_factor * self._seconds < limit:
            self._executor.submit(set_omp_threads, threads)
            self._future = self._executor.submit(self._run, jobs)
        elif jobs:
            self._run(jobs)
        self._jobs, self._seconds = [], 0.0
        self._chunk_seconds = min(2 * self._chunk_seconds, _CHUNK_SECONDS)
        self._read_start = time.perf_counter()

    def _run(self, jobs: Sequence[SegmentJob[_T]]) -> None:
        """Only the last job's conversation can go on afterwards."""
        began, results = time.perf_counter(), dict[int, _T]()
        durations, names = [job.seconds for job in jobs], [job.conversation for job in jobs]
        with fused_inference(sum(durations)):
            batches = self._conversations.run(lambda at: jobs[at].features, durations, names)
            for indices, _, _, taps in batches:
                rows = self._postprocess(taps, [durations[at] for at in indices])
                results.update(zip(indices, rows, strict=True))
        for at, job in enumerate(jobs):
            job.results.append(results[at])
        self._conversations.drop_states(set(names) - set(names[-1:]))
        self._real_time_factor = (time.perf_counter() - began) / sum(durations)


AudioInput = str | os.PathLike[str] | bytes | NDArray[Any] | torch.Tensor | AudioSpan | Audio

_MAX_PENDING_INPUTS = 2000  # Inputs. Very many brief or silent ones would not fill a chunk.
_LOG_AFTER_SECONDS = 600.0
_MISSING = object()


@dataclass
class SegmentOutputs(Generic[_T]):
    """What was made of each piece of one input, and when those start and end."""

    duration: float = 0.0
    spans: list[tuple[float, float]] = field(default_factory=list)
    outputs: list[_T] = field(default_factory=list)
    gaps: list[LostSpan] = field(default_factory=list)


@with_adaptive_threads
def run_inference(
    model: Model,
    inputs: Iterable[AudioInput],
    sample_rate: int | None,
    read: Callable[[Taps, Sequence[float]], Sequence[_T]],
    conversations: Iterable[Hashable] | None = None,
) -> Iterator[SegmentOutputs[_T] | AudioError]:
    """`read` is given a batch's taps and durations, and returns something for each piece.
    Inputs in a row are one conversation if they have the same item of `conversations`."""
    unreported: deque[SegmentOutputs[_T] | AudioError] = deque()
    reads_text, told = isinstance(model.frontend, TextFrontend), time.monotonic()
    with closing(InferencePipeline(model, read)) as pipeline:
        for source, number in _with_conversation_ids(inputs, conversations):
            heard: SegmentOutputs[_T] = SegmentOutputs()
            try:
                blocks = collect_lost_spans(
                    _read_input(source, sample_rate, reads_text), heard.gaps
                )
                cutter = _make_segmenter(model, blocks)
                for piece in cutter:
                    if _is_empty(piece.signal):
                        continue
                    heard.spans.append((piece.start, piece.start + piece.signal.seconds))
                    with single_threaded():  # These operations are too small to share out.
                        features = model.frontend.extract(piece.signal)
                    pipeline.add(SegmentJob(features, piece.signal.seconds, number, heard.outputs))
                    yield from _pop_finished(unreported)
                    is_due = time.monotonic() > told + LOG_INTERVAL_SECONDS
                    if piece.start > _LOG_AFTER_SECONDS and is_due:
                        told = time.monotonic()
                        log.info("Listening: %s into the recording", format_clock(piece.start))
                heard.duration = cutter.seconds
                unreported.append(heard)
            except AudioError as error:
                unreported.append(error)
            if len(unreported) >= _MAX_PENDING_INPUTS:
                pipeline.flush()
            yield from _pop_finished(unreported)
        pipeline.flush()
    yield from unreported


def _pop_finished(
    results: deque[SegmentOutputs[_T] | AudioError],
) -> Iterator[SegmentOutputs[_T] | AudioError]:
    """Take the leading inputs whose pieces have all been through the model."""
    while results:
        if isinstance(first := results[0], SegmentOutputs) and len(first.outputs) < len(
            first.spans
        ):
            return
        yield results.popleft()


def make_endpointer(model: Model, rate: int) -> Endpointer:
    """For audio at this rate."""
    assert isinstance(model.frontend, AudioFrontend)
    decode = model.settings.decode
    return Endpointer(rate, model.frontend.sample_rate, decode.piece_seconds, decode.pause_seconds)


def _is_empty(signal: Signal) -> bool:
    return bool(
        is_digital_silence(signal.samples) if isinstance(signal, Audio) else is_silent(signal)
    )


def _make_segmenter(model: Model, blocks: Iterator[Signal]) -> VadSegmenter | EndpointSegmenter:
    if model.chunk_frames():
        return EndpointSegmenter(blocks, partial(make_endpointer, model))
    frontend, piece_seconds = model.frontend, model.settings.decode.piece_seconds
    counts_silence = not frontend.axes.is_by_speech
    return VadSegmenter(
        blocks, piece_seconds, frontend.channels > 1, keep_usual_pauses=counts_silence
    )


def _with_conversation_ids(
    inputs: Iterable[AudioInput], names: Iterable[Hashable] | None
) -> Iterator[tuple[AudioInput, int]]:
    def paired(names: Iterator[Hashable], ends: bool) -> Iterator[tuple[AudioInput, Hashable]]:
        for source in inputs:
            if (name := next(names, _MISSING)) is _MISSING:
                raise SonantError("There are fewer conversations than inputs. Name one for each.")
            yield source, name
        if ends and next(names, _MISSING) is not _MISSING:
            raise SonantError("There are more conversations than inputs. Name one for each.")

    pairs = paired(itertools.count() if names is None else iter(names), names is not None)
    for number, (_, run) in enumerate(itertools.groupby(pairs, lambda pair: pair[1])):
        yield from ((source, number) for source, _ in run)


def _read_input(source: AudioInput, rate: int | None, reads_text: bool) -> Iterator[Signal]:
    if isinstance(source, Audio):
        return iter([source])
    if reads_text and isinstance(source, str):
        source = AudioSpan(TextSource(source))
    if isinstance(source, str | os.PathLike | bytes):
        source = AudioSpan.of(source)
    if isinstance(source, AudioSpan):
        return read_blocks(source)
    return read_array_blocks(
        source.numpy(force=True) if isinstance(source, torch.Tensor) else source, rate
    )


def merge_segments(heard: SegmentOutputs[Transcript]) -> Transcript:
    """Each alternative differs from the best transcript in one piece."""
    best = Transcript(
        _merge_words(heard, heard.outputs), heard.duration, lost=lost_times(heard.gaps)
    )
    wanted = max((len(piece.alternatives) for piece in heard.outputs), default=0)
    swaps = [(at, one) for at, piece in enumerate(heard.outputs) for one in piece.alternatives]
    found = {best.text: best}
    for at, other in sorted(swaps, key=lambda swap: -swap[1].score):
        if len(found) <= wanted:
            words = _merge_words(heard, [*heard.outputs[:at], other, *heard.outputs[at + 1 :]])
            alternative = Transcript(words, heard.duration, score=other.score)
            found.setdefault(alternative.text, alternative)
    return replace(best, alternatives=tuple(found.values())[1:])


def _merge_words(
    heard: SegmentOutputs[Transcript], pieces: Sequence[Transcript]
) -> tuple[Word, ...]:
    words: list[Word] = []
    reached = 0.0
    for (start, end), piece in zip(heard.spans, pieces, strict=True):
        new = [_with_times(word, start + word.start, start + word.end) for word in piece.words]
        if start < reached - 1e-6:
            first = len(words)
            while first and words[first - 1].end > start:
                first -= 1
            kept, dropped = _split_overlap(words[first:], new, start, reached)
            del words[first + kept :], new[:dropped]
        words += new
        reached = end
    latest = 0.0
    for at, word in enumerate(words):
        start = min(max(word.start, latest), heard.duration)
        latest = min(max(word.end, start), heard.duration)
        if (start, latest) != (word.start, word.end):
            words[at] = replace(word, start=start, end=latest)
    return tuple(words)


def _with_times(word: Word, start: float, end: float) -> Word:
    return Word(word.word, round(start, 3), round(end, 3), word.confidence)


def _split_overlap(
    left: list[Word], right: list[Word], start: float, end: float
) -> tuple[int, int]:
    """Of two readings of an overlap, how many words of each come before the change-over.

    That is at a word on which they agree, or else in a gap, as near the middle as can be.
    """
    middle, reach = (start + end) / 2, (end - start) / 3
    agreements = [
        (abs(one.end - middle), i + 1, j + 1)
        for i, one in enumerate(left)
        for j, other in enumerate(right)
        if one.word == other.word and one.start < other.end and other.start < one.end
    ]
    if agreements and min(agreements)[0] < reach:
        return min(agreements)[1:]
    both = left + right
    times = [middle, *(word.end for word in both if abs(word.end - middle) < reach)]
    time = min(times, key=lambda t: (sum(w.start < t < w.end for w in both), abs(t - middle)))
    kept, dropped = (sum(w.start + w.end < 2 * time for w in side) for side in (left, right))
    return kept, dropped
