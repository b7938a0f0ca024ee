"""Transcribing audio as it arrives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray

from sonant.audio.endpoints import Stretch
from sonant.audio.live import SampleReader
from sonant.errors import SonantError
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.model.streaming import ModelStream
from sonant.model.taps import Frames
from sonant.recognition.decoding import Decoder, timed_word
from sonant.recognition.listening import Heard, endpointer_of
from sonant.recognition.partials import Partials
from sonant.recognition.stitching import stitch
from sonant.recognition.transcript import LiveTranscript, Transcript


class _Utterance:
    """All that a stream keeps, until the utterance ends."""

    def __init__(self, model: Model, head: TextHead, decoder: Decoder, partials: Partials) -> None:
        self._model, self._head, self._decoder = model, head, decoder
        self._network, self._follow, self._count = ModelStream(model), partials.follow(), 0
        self._frames = {one.tap: list[torch.Tensor]() for one in model.panel(head).values()}

    def hear(self, stretch: Stretch) -> Transcript | None:
        """On the stream's clock, if there is a new chunk to tell of."""
        self._count, words = self._count + len(stretch.audio.samples), None
        seconds = self._count / stretch.audio.rate
        for taps in self._network(stretch.audio.samples, stretch.is_last):
            for name, frames in self._frames.items():
                frames.append(taps[name].values[0])
            words = None if stretch.is_last else self._follow(taps)
        if stretch.is_last:
            taps = {name: Frames.of(torch.cat(frames)) for name, frames in self._frames.items()}
            [own] = self._decoder(self._model.scorer(self._head, taps), [seconds])
        elif words is None:
            return None
        else:
            timed = (timed_word(w.word, w.tokens, self._head.frame_seconds, seconds) for w in words)
            own = Transcript(tuple(timed), seconds)
        return stitch(Heard(end := stretch.start + seconds, [(stretch.start, end)], [own]))


class TranscriptStream:
    """Made by `Recognizer.stream`, for one source of audio and one thread at a time."""

    def __init__(
        self, model: Model, head: TextHead, decoder: Decoder, partials: Partials, rate: int
    ) -> None:
        self._read, self._rate = SampleReader(rate), rate
        self._endpointer = endpointer_of(model, rate)
        self._begin = lambda: _Utterance(model, head, decoder, partials)
        self._utterance: _Utterance | None = None
        self._count, self._shown, self._is_closed = 0, "", False
        self.look_ahead_seconds = ModelStream(model).look_ahead_seconds + self._endpointer.delay
        """How much audio, at most, the model waits for before it hears a sound."""

    @property
    def seconds(self) -> float:
        """Of the audio so far."""
        return self._count / self._rate

    def feed(self, samples: bytes | NDArray[Any] | torch.Tensor) -> list[LiveTranscript]:
        """Take any number of samples, as an array or as the bytes of 16-bit mono PCM. Return each
        utterance that ended in them, and then that which goes on, if its text has changed."""
        if self._is_closed:
            raise SonantError("This stream is closed. Start another with recognizer.stream().")
        own = self._read(samples.numpy(force=True) if torch.is_tensor(samples) else samples)
        self._count += len(own)
        return self._hear(self._endpointer(own))

    def close(self) -> list[LiveTranscript]:
        """End the audio, and return the utterance that was going on, if there was one."""
        was_closed, self._is_closed = self._is_closed, True
        return [] if was_closed else self._hear(self._endpointer.close())

    @torch.inference_mode()
    def _hear(self, stretches: Sequence[Stretch]) -> list[LiveTranscript]:
        results = []
        for stretch in stretches:
            utterance = self._utterance or self._begin()
            self._utterance = None if stretch.is_last else utterance
            heard = utterance.hear(stretch)
            if heard and (heard.text != self._shown or (stretch.is_last and heard.text)):
                own = vars(replace(heard, duration=self.seconds))
                results.append(LiveTranscript(**own, is_final=stretch.is_last))
                self._shown = "" if stretch.is_last else heard.text
        return results
