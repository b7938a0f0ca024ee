"""Transcribing audio as it arrives."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sonant.audio.endpoints import Stretch
from sonant.audio.live import SampleReader
from sonant.audio.reading import Samples
from sonant.cores.sharing import sharing_cores
from sonant.errors import SonantError
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.model.streaming import ModelStream
from sonant.model.taps import Frames, Taps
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
        self.next_chunk = 0.0
        """The second of the stream at which it will be whole."""
        self._taps = {one.tap for one in model.panel(head).values()}
        self._chunks: list[dict[str, torch.Tensor]] = []

    def hear(self, stretch: Stretch, now: float) -> Transcript | None:
        """On the stream's clock, which is at `now`, if there is a new chunk to tell of."""
        self._count += len(stretch.audio.samples)
        seconds = self._count / stretch.audio.rate
        chunks = list(self._network(stretch.audio.samples, stretch.is_last))
        self._chunks += [{name: taps[name].values[0] for name in self._taps} for taps in chunks]
        self.next_chunk = stretch.start + seconds + self._network.lacking / stretch.audio.rate
        if stretch.is_last:
            scorer = self._model.scorer(self._head, self._joined(len(self._chunks)))
            [own] = self._decoder(scorer, [seconds])
        elif not chunks:
            return None
        else:
            words = self._follow(chunks[0] if len(chunks) == 1 else self._joined(len(chunks)))
            timed = (timed_word(w.word, w.tokens, self._head.frame_seconds, seconds) for w in words)
            own = Transcript(tuple(timed), seconds)
        return stitch(Heard(now, [(stretch.start, stretch.start + seconds)], [own]))

    def _joined(self, count: int) -> Taps:
        """The last so many chunks."""
        chunks = self._chunks[-count:]
        return {name: Frames.of(torch.cat([one[name] for one in chunks])) for name in self._taps}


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
        self._waiting: list[Samples] = []
        self._due = 0.0  # Before this second there can be nothing to tell, so pieces only gather.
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
        self._waiting.append(own)
        return self._hear() if (self._count + 1) / self._rate > self._due else []

    def close(self) -> list[LiveTranscript]:
        """End the audio, and return the utterance that was going on, if there was one."""
        was_closed, self._is_closed = self._is_closed, True
        return [] if was_closed else self._hear(is_last=True)

    @sharing_cores(exact=False)
    @torch.inference_mode()
    def _hear(self, is_last: bool = False) -> list[LiveTranscript]:
        samples, results = np.concatenate([np.zeros(0, np.float32), *self._waiting]), []
        self._waiting.clear()
        for stretch in self._endpointer(samples, is_last):
            utterance = self._utterance or self._begin()
            self._utterance = None if stretch.is_last else utterance
            heard = utterance.hear(stretch, self.seconds)
            if heard and (heard.text != self._shown or (stretch.is_last and heard.text)):
                results.append(LiveTranscript(**vars(heard), is_final=stretch.is_last))
                self._shown = "" if stretch.is_last else heard.text
        chunk = self._utterance.next_chunk if self._utterance else 0.0
        self._due = min(chunk, self._endpointer.earliest_end)
        return results
