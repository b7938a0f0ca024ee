"""Running a model over any number of inputs, each of any length, in bounded memory."""

import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray

from sonant.audio.endpoints import Endpointer, Utterances
from sonant.audio.features import Features
from sonant.audio.pieces import Cutter
from sonant.audio.reading import (
    Audio,
    AudioSpan,
    Signal,
    array_blocks,
    is_digital_silence,
    is_silent,
    read_blocks,
)
from sonant.audio.sources import AudioError, Text
from sonant.console import SECONDS_BETWEEN_LINES, format_seconds, log
from sonant.cores.sharing import sharing_cores_between_yields
from sonant.errors import SonantError
from sonant.kernels.fusing import inference_on
from sonant.model.conversations import Conversations
from sonant.model.frontends.base import AudioFrontend
from sonant.model.frontends.text import TextFrontend
from sonant.model.model import Model
from sonant.model.taps import Taps

Input = str | os.PathLike[str] | bytes | NDArray[Any] | torch.Tensor | AudioSpan | Audio
_T = TypeVar("_T")

# Audio is read ahead, so that similar lengths share a batch. The first results come sooner.
_FIRST_CHUNK_SECONDS, _CHUNK_SECONDS = 15.0, 300.0
_CHUNK_INPUTS = 1000
_LONG_SECONDS = 600.0
_NO_NAME = object()


@dataclass
class Heard(Generic[_T]):
    """What was made of each piece of one input, and when those start and end."""

    duration: float = 0.0
    spans: list[tuple[float, float]] = field(default_factory=list)
    pieces: list[_T] = field(default_factory=list)


@dataclass(frozen=True)
class _Piece(Generic[_T]):
    owner: Heard[_T]
    features: Features
    seconds: float
    conversation: int


@sharing_cores_between_yields
def listen(
    model: Model,
    inputs: Iterable[Input],
    sample_rate: int | None,
    read: Callable[[Taps, Sequence[float]], Sequence[_T]],
    conversations: Iterable[Hashable] | None = None,
) -> Iterator[Heard[_T] | AudioError]:
    """`read` is given a batch's taps and durations, and returns something for each piece.
    Inputs in a row are one conversation if they have the same item of `conversations`."""
    finished: deque[Heard[_T] | AudioError] = deque()
    waiting: list[_Piece[_T]] = []
    carried, reads_text = Conversations(model), isinstance(model.frontend, TextFrontend)
    seconds, limit, told = 0.0, _FIRST_CHUNK_SECONDS, time.monotonic()

    def catch_up() -> Iterator[Heard[_T] | AudioError]:
        nonlocal seconds, limit
        _run(carried, waiting, read)
        waiting.clear()
        seconds, limit = 0.0, min(2 * limit, _CHUNK_SECONDS)
        while finished:
            yield finished.popleft()

    for source, number in _numbered(inputs, conversations):
        heard: Heard[_T] = Heard()
        try:
            cutter = _cutter(model, _blocks(source, sample_rate, reads_text))
            for piece in cutter:
                if _is_empty(piece.signal):
                    continue
                heard.spans.append((piece.start, piece.start + piece.signal.seconds))
                features = model.frontend.extract(piece.signal)
                waiting.append(_Piece(heard, features, piece.signal.seconds, number))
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


def endpointer_of(model: Model, rate: int) -> Endpointer:
    """For audio at this rate."""
    assert isinstance(model.frontend, AudioFrontend)
    decode = model.settings.decode
    return Endpointer(rate, model.frontend.rate, decode.piece_seconds, decode.pause_seconds)


def _is_empty(signal: Signal) -> bool:
    return bool(
        is_digital_silence(signal.samples) if isinstance(signal, Audio) else is_silent(signal)
    )


def _cutter(model: Model, blocks: Iterator[Signal]) -> Cutter | Utterances:
    if model.chunk():
        return Utterances(blocks, partial(endpointer_of, model))
    frontend, piece_seconds = model.frontend, model.settings.decode.piece_seconds
    counts_silence = not frontend.axes.is_by_speech
    return Cutter(blocks, piece_seconds, frontend.channels > 1, keep_usual_pauses=counts_silence)


def _numbered(
    inputs: Iterable[Input], names: Iterable[Hashable] | None
) -> Iterator[tuple[Input, int]]:
    def paired(names: Iterator[Hashable], ends: bool) -> Iterator[tuple[Input, Hashable]]:
        for source in inputs:
            if (name := next(names, _NO_NAME)) is _NO_NAME:
                raise SonantError("There are fewer conversations than inputs. Name one for each.")
            yield source, name
        if ends and next(names, _NO_NAME) is not _NO_NAME:
            raise SonantError("There are more conversations than inputs. Name one for each.")

    pairs = paired(itertools.count() if names is None else iter(names), names is not None)
    for number, (_, run) in enumerate(itertools.groupby(pairs, lambda pair: pair[1])):
        yield from ((source, number) for source, _ in run)


def _blocks(source: Input, rate: int | None, reads_text: bool) -> Iterator[Signal]:
    if isinstance(source, Audio):
        return iter([source])
    if reads_text and isinstance(source, str):
        source = AudioSpan(Text(source))
    if isinstance(source, str | os.PathLike | bytes):
        source = AudioSpan.of(source)
    if isinstance(source, AudioSpan):
        return read_blocks(source)
    return array_blocks(
        source.numpy(force=True) if isinstance(source, torch.Tensor) else source, rate
    )


def _run(
    carried: Conversations,
    pieces: Sequence[_Piece[_T]],
    read: Callable[[Taps, Sequence[float]], Sequence[_T]],
) -> None:
    """Add its result to each piece's owner. Only the last conversation can go on afterwards."""
    results: dict[int, _T] = {}
    durations, names = [one.seconds for one in pieces], [one.conversation for one in pieces]
    with inference_on(sum(durations)):
        for indices, _, _, taps in carried.run(lambda at: pieces[at].features, durations, names):
            results.update(zip(indices, read(taps, [durations[at] for at in indices]), strict=True))
    for at, piece in enumerate(pieces):
        piece.owner.pieces.append(results[at])
    carried.forget(set(names) - set(names[-1:]))
