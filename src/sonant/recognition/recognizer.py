"""Transcribing with a trained model."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import torch
from numpy.typing import NDArray

from sonant.audio.features import Features
from sonant.audio.reading import AudioSpan, audio_from_array, is_silent, read_signal
from sonant.audio.sources import AudioError
from sonant.corpus.batching import decoding_batches, pad
from sonant.errors import SonantError
from sonant.model.model import Model
from sonant.plugins import load_plugins
from sonant.recognition.decoding import decode
from sonant.recognition.model_file import load_model
from sonant.recognition.transcript import Transcript
from sonant.search.base import Greedy

Input = str | os.PathLike[str] | bytes | NDArray[Any] | torch.Tensor | AudioSpan

_CHUNK_SECONDS = 600.0  # Audio read ahead, so that similar lengths can be batched together.
_CHUNK_INPUTS = 1000


@dataclass(frozen=True)
class _Waiting:
    features: Features
    seconds: float


def load(
    model: str | os.PathLike[str],
    *,
    head: str | None = None,
    greedy: bool = False,
    plugins: Sequence[str | Path] = (),
) -> "Recognizer":
    """Open a run folder or a model file.

    `head` and `greedy` override the head and the search that the model names. `plugins` are
    the files or entry points that define its components, if it has any of a user's own.
    """
    load_plugins(plugins)
    return Recognizer(load_model(model), head=head, greedy=greedy)


class Recognizer:
    """Made by `sonant.load`. It keeps nothing between calls, so threads can share it."""

    def __init__(self, model: Model, *, head: str | None = None, greedy: bool = False) -> None:
        self._model = model
        self._head = model.text_head(head)
        self._search = Greedy() if greedy else model.settings.decode.search

    @overload
    def transcribe(self, audio: Input, *, sample_rate: int | None = None) -> Transcript: ...

    @overload
    def transcribe(
        self, audio: list[Any] | tuple[Any, ...], *, sample_rate: int | None = None
    ) -> list[Transcript]: ...

    def transcribe(
        self, audio: Input | list[Any] | tuple[Any, ...], *, sample_rate: int | None = None
    ) -> Transcript | list[Transcript]:
        """Transcribe a path, a file's bytes, an array at `sample_rate`, or a list of those."""
        if not isinstance(audio, list | tuple):
            return self.transcribe([audio], sample_rate=sample_rate)[0]
        transcripts = []
        for result in self.transcribe_each(audio, sample_rate=sample_rate):
            if isinstance(result, SonantError):
                raise result
            transcripts.append(result)
        return transcripts

    def transcribe_each(
        self, inputs: Iterable[Input], *, sample_rate: int | None = None
    ) -> Iterator[Transcript | SonantError]:
        """Yield transcripts in order, in bounded memory. A bad input yields its error."""
        chunk: list[_Waiting | Transcript | SonantError] = []
        seconds = 0.0
        for source in inputs:
            chunk.append(prepared := self._prepare(source, sample_rate))
            seconds += prepared.seconds if isinstance(prepared, _Waiting) else 0
            if seconds >= _CHUNK_SECONDS or len(chunk) >= _CHUNK_INPUTS:
                yield from self._decode(chunk)
                chunk, seconds = [], 0.0
        yield from self._decode(chunk)

    def _prepare(self, source: Input, rate: int | None) -> _Waiting | Transcript | SonantError:
        if isinstance(source, str | os.PathLike | bytes):
            source = AudioSpan.of(source)
        elif isinstance(source, torch.Tensor):
            source = source.numpy(force=True)
        try:
            if isinstance(source, AudioSpan):
                signal = read_signal(source)
            elif rate is None:
                raise SonantError("An array does not say its rate. Pass sample_rate=, in Hz.")
            else:
                signal = audio_from_array(source, rate)
            if is_silent(signal):
                return Transcript((), signal.seconds)
            return _Waiting(self._model.frontend.extract(signal), signal.seconds)
        except AudioError as error:
            return error

    @torch.inference_mode()
    def _decode(
        self, chunk: list[_Waiting | Transcript | SonantError]
    ) -> list[Transcript | SonantError]:
        waiting = [(at, one) for at, one in enumerate(chunk) if isinstance(one, _Waiting)]
        results = {at: one for at, one in enumerate(chunk) if not isinstance(one, _Waiting)}
        for indices in decoding_batches([one.seconds for _, one in waiting]):
            places, batch = zip(*(waiting[index] for index in indices), strict=True)
            taps = self._model(*pad([one.features for one in batch]))
            durations = [one.seconds for one in batch]
            transcripts = decode(self._model, self._head, self._search, taps, durations)
            results.update(zip(places, transcripts, strict=True))
        return [results[at] for at in range(len(chunk))]
