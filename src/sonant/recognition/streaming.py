"""The words of an utterance that is not over yet.

Transcribing audio as it arrives.

Feeding a recording or a live source to a stream.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sonant.audio.backends.decode import LostSpan
from sonant.audio.io import Samples, Signal, collect_lost_spans
from sonant.audio.streaming import PcmReader, SpeechChunk, resample_to_first
from sonant.model.heads.base import OnlineFrameDecoder, TextHead
from sonant.model.model import Model
from sonant.model.streaming import StreamingModel
from sonant.model.taps import Frames, Taps
from sonant.recognition.decoding import TranscriptDecoder, make_timed_word
from sonant.recognition.inference import SegmentOutputs, make_endpointer, merge_segments
from sonant.recognition.transcript import LiveTranscript, Transcript
from sonant.search.base import DecodedWord, SearchSettings, tokens_to_words
from sonant.search.beam import BeamSearcher, BeamSettings, TokenSearchSettings, WordParser
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Token
from sonant.utils.errors import SonantError
from sonant.utils.parallel import adaptive_threads


class PartialDecoder:
    """A search by frames gives its best path so far. Any other head is followed greedily, and one
    that needs the whole utterance leaves that to its CTC partner."""

    def __init__(
        self, model: Model, lead: TextHead, search: SearchSettings, language: SearchLexicon
    ) -> None:
        heads = model.search_heads(lead)
        if not (head := lead if lead.online_decoder() else heads.get("ctc")):
            raise SonantError(
                f"The head '{lead.name}' cannot stream, and no CTC head writes for it "
                "meanwhile. Name another --head, or train with --preset mocha."
            )
        self._head, self._tokenizer = head, language.tokenizer
        self._beam, self._parser = None, None
        if isinstance(search, BeamSettings) and isinstance(
            head.online_decoder(), OnlineFrameDecoder
        ):
            self._beam = BeamSearcher(search, language)
        elif language.phone_tokenizer:
            self._parser = WordParser(TokenSearchSettings(kind="parse"), language)

    def start_utterance(self) -> Callable[[Taps], list[DecodedWord]]:
        """For one utterance: from each chunk in turn, all the words so far."""
        follower = self._head.online_decoder()
        assert follower
        if self._beam and isinstance(follower, OnlineFrameDecoder):
            search = self._beam.online_decoder()
            return lambda taps: search(follower.emissions(taps))
        return lambda taps: self._to_words(follower(taps))

    def _to_words(self, tokens: Sequence[Token]) -> list[DecodedWord]:
        if not self._parser:
            return tokens_to_words(self._tokenizer, tokens)
        ids = [token.id for token in tokens]
        return self._parser.nbest([ids], np.zeros(1), lambda _: tokens)[0].words


class _UtteranceState:
    """All that a stream keeps, until the utterance ends."""

    def __init__(
        self, model: Model, head: TextHead, decoder: TranscriptDecoder, partials: PartialDecoder
    ) -> None:
        self._model, self._head, self._decoder = model, head, decoder
        self._model_stream, self._decode_partial, self._num_samples = (
            StreamingModel(model),
            partials.start_utterance(),
            0,
        )
        self.next_chunk_time = 0.0
        """The second of the stream at which it will be whole."""
        self._tap_names = {one.tap for one in model.search_heads(head).values()}
        self._chunks: list[dict[str, torch.Tensor]] = []

    def feed(self, stretch: SpeechChunk, now: float) -> Transcript | None:
        """On the stream's clock, which is at `now`, if there is a new chunk to tell of."""
        self._num_samples += len(stretch.audio.samples)
        seconds = self._num_samples / stretch.audio.sample_rate
        chunks = list(self._model_stream(stretch.audio.samples, stretch.is_last))
        self._chunks += [
            {name: taps[name].values[0] for name in self._tap_names} for taps in chunks
        ]
        self.next_chunk_time = (
            stretch.start + seconds + self._model_stream.samples_needed / stretch.audio.sample_rate
        )
        if stretch.is_last:
            scorer = self._model.scorer(self._head, self._concat_chunks(len(self._chunks)))
            [own] = self._decoder(scorer, [seconds])
        elif not chunks:
            return None
        else:
            words = self._decode_partial(
                chunks[0] if len(chunks) == 1 else self._concat_chunks(len(chunks))
            )
            timed = (
                make_timed_word(w.word, w.tokens, self._head.frame_seconds, seconds) for w in words
            )
            own = Transcript(tuple(timed), seconds)
        return merge_segments(
            SegmentOutputs(now, [(stretch.start, stretch.start + seconds)], [own])
        )

    def _concat_chunks(self, count: int) -> Taps:
        """The last so many chunks."""
        chunks = self._chunks[-count:]
        return {
            name: Frames.from_single(torch.cat([one[name] for one in chunks]))
            for name in self._tap_names
        }


class TranscriptStream:
    """Made by `Recognizer.stream`, for one source of audio and one thread at a time."""

    def __init__(
        self,
        model: Model,
        head: TextHead,
        decoder: TranscriptDecoder,
        partials: PartialDecoder,
        rate: int,
    ) -> None:
        self._to_samples, self._sample_rate = PcmReader(rate), rate
        self._endpointer = make_endpointer(model, rate)
        self._new_utterance = lambda: _UtteranceState(model, head, decoder, partials)
        self._utterance: _UtteranceState | None = None
        self._num_samples, self._last_text, self._is_closed = 0, "", False
        self._buffer: list[Samples] = []
        self._next_result_time = (
            0.0  # Before this second there can be nothing to tell, so pieces only gather.
        )
        self.look_ahead_seconds = (
            StreamingModel(model).look_ahead_seconds + self._endpointer.delay_seconds
        )
        """How much audio, at most, the model waits for before it hears a sound."""

    @property
    def seconds(self) -> float:
        """Of the audio so far."""
        return self._num_samples / self._sample_rate

    def feed(self, samples: bytes | NDArray[Any] | torch.Tensor) -> list[LiveTranscript]:
        """Take any number of samples, as an array or as the bytes of 16-bit mono PCM. Return each
        utterance that ended in them, and then that which goes on, if its text has changed."""
        if self._is_closed:
            raise SonantError("This stream is closed. Start another with recognizer.stream().")
        own = self._to_samples(samples.numpy(force=True) if torch.is_tensor(samples) else samples)
        self._num_samples += len(own)
        self._buffer.append(own)
        return (
            self._process()
            if (self._num_samples + 1) / self._sample_rate > self._next_result_time
            else []
        )

    def close(self) -> list[LiveTranscript]:
        """End the audio, and return the utterance that was going on, if there was one."""
        was_closed, self._is_closed = self._is_closed, True
        return [] if was_closed else self._process(is_last=True)

    @adaptive_threads(exact=False)
    @torch.inference_mode()
    def _process(self, is_last: bool = False) -> list[LiveTranscript]:
        samples, results = np.concatenate([np.zeros(0, np.float32), *self._buffer]), []
        self._buffer.clear()
        for stretch in self._endpointer(samples, is_last):
            utterance = self._utterance or self._new_utterance()
            self._utterance = None if stretch.is_last else utterance
            heard = utterance.feed(stretch, self.seconds)
            if heard and (heard.text != self._last_text or (stretch.is_last and heard.text)):
                results.append(LiveTranscript(**vars(heard), is_final=stretch.is_last))
                self._last_text = "" if stretch.is_last else heard.text
        chunk = self._utterance.next_chunk_time if self._utterance else 0.0
        self._next_result_time = min(chunk, self._endpointer.earliest_end)
        return results


_FEED_SECONDS = 0.02


class StreamFeeder:
    """In the small pieces of a sound card, though as fast as the model can go."""

    def __init__(self, start: Callable[[int], TranscriptStream], blocks: Iterator[Signal]) -> None:
        self._gaps: list[LostSpan] = []
        self._open_stream, self._blocks = start, collect_lost_spans(blocks, self._gaps)
        self.stream: TranscriptStream | None = None

    def __iter__(self) -> Iterator[LiveTranscript]:
        for block in resample_to_first(self._blocks):
            stream = self.stream = self.stream or self._open_stream(block.sample_rate)
            size = round(_FEED_SECONDS * block.sample_rate)
            for at in range(0, len(block.samples), size):
                yield from stream.feed(block.samples[at : at + size])
        yield from self.stream.close() if self.stream else ()

    def transcribe(self, watch: Callable[[LiveTranscript], object]) -> Transcript:
        """Of all the audio. `watch` sees each result as it comes."""
        finals: list[Transcript] = []
        for result in self:
            watch(result)
            finals += [result] * result.is_final
        seconds = self.stream.seconds if self.stream else 0.0
        return merge_segments(
            SegmentOutputs(seconds, [(0.0, 0.0)] * len(finals), finals, self._gaps)
        )
