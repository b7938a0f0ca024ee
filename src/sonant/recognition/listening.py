"""Running a model over any number of inputs, each of any length, in bounded memory."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray

from sonant.audio.features import Features
from sonant.audio.pieces import Cutter
from sonant.audio.reading import AudioSpan, Signal, array_blocks, is_silent, read_blocks
from sonant.audio.sources import AudioError
from sonant.console import SECONDS_BETWEEN_LINES, format_seconds, log
from sonant.corpus.batching import decoding_batches, pad
from sonant.errors import SonantError
from sonant.model.model import Model
from sonant.model.taps import Taps

Input = str | os.PathLike[str] | bytes | NDArray[Any] | torch.Tensor | AudioSpan
_T = TypeVar("_T")

# Audio is read ahead, so that similar lengths share a batch. The first results come sooner.
_FIRST_CHUNK_SECONDS, _CHUNK_SECONDS = 15.0, 300.0
_CHUNK_INPUTS = 1000
_LONG_SECONDS = 600.0


@dataclass
class Heard(Generic[_T]):
    """What was made of each piece of one input, and when those start and end."""

    duration: float = 0.0
    spans: list[tuple[float, float]] = field(default_factory=list)
    pieces: list[_T] = field(default_factory=list)


def listen(
    model: Model,
    inputs: Iterable[Input],
    sample_rate: int | None,
    read: Callable[[Taps, Sequence[float]], Sequence[_T]],
) -> Iterator[Heard[_T] | AudioError]:
    """`read` is given a batch's taps and durations, and returns something for each piece."""
    finished: deque[Heard[_T] | AudioError] = deque()
    waiting: list[tuple[Heard[_T], Features, float]] = []
    seconds, limit, told = 0.0, _FIRST_CHUNK_SECONDS, time.monotonic()

    def catch_up() -> Iterator[Heard[_T] | AudioError]:
        nonlocal seconds, limit
        results = _run(model, [one[1] for one in waiting], [one[2] for one in waiting], read)
        for (owner, _, _), result in zip(waiting, results, strict=True):
            owner.pieces.append(result)
        waiting.clear()
        seconds, limit = 0.0, min(2 * limit, _CHUNK_SECONDS)
        while finished:
            yield finished.popleft()

    for source in inputs:
        heard: Heard[_T] = Heard()
        try:
            cutter = Cutter(
                _blocks(source, sample_rate),
                model.settings.decode.piece_seconds,
                model.frontend.channels > 1,
            )
            for piece in cutter:
                if is_silent(piece.signal):
                    continue
                heard.spans.append((piece.start, piece.start + piece.signal.seconds))
                waiting.append((heard, model.frontend.extract(piece.signal), piece.signal.seconds))
                if (seconds := seconds + piece.signal.seconds) >= limit:
                    yield from catch_up()
                if piece.start > _LONG_SECONDS and time.monotonic() > told + SECONDS_BETWEEN_LINES:
                    told = time.monotonic()
                    log.info("Listening: %s into the recording", format_seconds(piece.start))
            heard.duration = cutter.seconds
            finished.append(heard)
        except AudioError as error:
            finished.append(error)
        if not waiting or len(finished) >= _CHUNK_INPUTS:
            yield from catch_up()
    yield from catch_up()


def _blocks(source: Input, rate: int | None) -> Iterator[Signal]:
    if isinstance(source, str | os.PathLike | bytes):
        source = AudioSpan.of(source)
    if isinstance(source, AudioSpan):
        return read_blocks(source)
    if rate is None:
        raise SonantError("An array does not say its rate. Pass sample_rate=, in Hz.")
    return array_blocks(
        source.numpy(force=True) if isinstance(source, torch.Tensor) else source, rate
    )


@torch.inference_mode()
def _run(
    model: Model,
    features: Sequence[Features],
    durations: Sequence[float],
    read: Callable[[Taps, Sequence[float]], Sequence[_T]],
) -> list[_T]:
    results: dict[int, _T] = {}
    for indices in decoding_batches(durations):
        taps = model(*pad([features[at] for at in indices]))
        results.update(zip(indices, read(taps, [durations[at] for at in indices]), strict=True))
    return [results[at] for at in range(len(features))]
