"""Streaming recognition: transcribing audio as it arrives, with partial and final results.

A `TranscriptStream` finds utterances with an endpoint detector, and runs the model on each a chunk
at a time. A final result comes from the same decoder as a file's, which is why the two agree.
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
from sonant.recognition.decoding import TranscriptDecoder, make_timed_words
from sonant.recognition.inference import SegmentOutputs, make_endpointer, merge_segments
from sonant.recognition.punctuation import TranscriptPunctuator
from sonant.recognition.transcript import LiveTranscript, Transcript
from sonant.search.base import DecodedWord, tokens_to_words
from sonant.search.beam import TokenSearchSettings, WordParser
from sonant.search.scorers import Token
from sonant.utils.errors import SonantError
from sonant.utils.parallel import adaptive_threads

_FEED_SECONDS = 0.02
"""How much audio a `StreamFeeder` feeds at a time, which is about what a sound card delivers."""


class StreamingDecoder:
    """The decoders for partial and final results, which all of a recogniser's streams share.

    With a frame-synchronous beam search, a partial result is its best path so far. Otherwise it is
    greedy, and a head that needs the whole utterance leaves partial results to the CTC head.
    """

    def __init__(self, model: Model, head: TextHead, final_decoder: TranscriptDecoder) -> None:
        partial_head = head if head.online_decoder() else model.search_heads(head).get("ctc")
        if not partial_head:
            raise SonantError(
                f"The head '{head.name}' cannot stream, and there is no CTC head to give its "
                "partial results. Name another --head, or train with --preset mocha."
            )
        self.model, self.head, self.final_decoder = model, head, final_decoder
        search, language = final_decoder.search, final_decoder.language
        self._partial_head, self._tokenizer = partial_head, language.tokenizer
        is_framewise = isinstance(partial_head.online_decoder(), OnlineFrameDecoder)
        self._start_search = search.build_online(language) if is_framewise else None
        self._parser = None
        if language.phone_tokenizer and not self._start_search:
            self._parser = WordParser(TokenSearchSettings(kind="parse"), language)

    def start_utterance(self) -> Callable[[Taps], list[DecodedWord]]:
        """Return a function that takes each chunk of an utterance, and gives the words so far."""
        online_decoder = self._partial_head.online_decoder()
        assert online_decoder
        if self._start_search and isinstance(online_decoder, OnlineFrameDecoder):
            search = self._start_search()
            return lambda taps: search(online_decoder.emissions(taps))
        return lambda taps: self._to_words(online_decoder(taps))

    def _to_words(self, tokens: Sequence[Token]) -> list[DecodedWord]:
        if not self._parser:
            return tokens_to_words(self._tokenizer, tokens)
        ids = [token.id for token in tokens]
        return self._parser.nbest([ids], np.zeros(1), lambda _: tokens)[0].words


class TranscriptStream:
    """Transcribes one source of live audio, as `Recognizer.stream` returns it.

    Only one thread may use it at a time.
    """

    def __init__(
        self, decoder: StreamingDecoder, sample_rate: int, punctuate: TranscriptPunctuator | None
    ) -> None:
        """`punctuate` is applied to final results. A partial one may end in mid-sentence."""
        self._decoder, self._sample_rate, self._punctuate = decoder, sample_rate, punctuate
        self._to_samples = PcmReader(sample_rate)
        self._endpointer = make_endpointer(decoder.model, sample_rate)
        self._utterance: _UtteranceState | None = None
        self._buffer: list[Samples] = []
        self._num_samples = 0
        self._last_text = ""
        self._is_closed = False
        self._next_result_time = 0.0  # No result can change before this, so samples are buffered.
        model_look_ahead = StreamingModel(decoder.model).look_ahead_seconds
        self.look_ahead_seconds = model_look_ahead + self._endpointer.delay_seconds
        """The most audio that the model waits for before it can recognise a sound."""

    @property
    def seconds(self) -> float:
        """The length of the audio that has been fed so far."""
        return self._num_samples / self._sample_rate

    def feed(self, samples: bytes | NDArray[Any] | torch.Tensor) -> list[LiveTranscript]:
        """Take any number of samples, as an array or as the bytes of 16-bit mono PCM.

        Return a final result for each utterance that ended in them, and then a partial result for
        the utterance in progress, if its text has changed.
        """
        if self._is_closed:
            raise SonantError("This stream is closed. Start another with recognizer.stream().")
        block = self._to_samples(samples.numpy(force=True) if torch.is_tensor(samples) else samples)
        self._num_samples += len(block)
        self._buffer.append(block)
        is_due = (self._num_samples + 1) / self._sample_rate > self._next_result_time
        return self._process() if is_due else []

    def close(self) -> list[LiveTranscript]:
        """End the audio, and return the final result of any utterance that was in progress."""
        was_closed, self._is_closed = self._is_closed, True
        return [] if was_closed else self._process(is_last=True)

    @adaptive_threads(exact=False)
    @torch.inference_mode()
    def _process(self, is_last: bool = False) -> list[LiveTranscript]:
        samples = np.concatenate([np.zeros(0, np.float32), *self._buffer])
        self._buffer.clear()
        results = []
        for speech in self._endpointer(samples, is_last):
            utterance = self._utterance or _UtteranceState(self._decoder, self._punctuate)
            self._utterance = None if speech.is_last else utterance
            hyp = utterance.feed(speech, self.seconds)
            if hyp and (hyp.text != self._last_text or (speech.is_last and hyp.text)):
                results.append(LiveTranscript(**vars(hyp), is_final=speech.is_last))
                self._last_text = "" if speech.is_last else hyp.text
        next_chunk_time = self._utterance.next_chunk_time if self._utterance else 0.0
        self._next_result_time = min(next_chunk_time, self._endpointer.earliest_end)
        return results


class _UtteranceState:
    """What a stream keeps of the utterance in progress: the encoder's caches and its outputs."""

    def __init__(self, decoder: StreamingDecoder, punctuate: TranscriptPunctuator | None) -> None:
        self._decoder, self._decode_partial = decoder, decoder.start_utterance()
        self._punctuate = punctuate
        self._network = StreamingModel(decoder.model)
        self._tap_names = {head.tap for head in decoder.model.search_heads(decoder.head).values()}
        self._chunks: list[dict[str, torch.Tensor]] = []  # Each tensor is (T, D).
        self._num_samples = 0
        self.next_chunk_time = 0.0
        """The time in the stream, in seconds, at which the next chunk will be complete."""

    def feed(self, speech: SpeechChunk, stream_seconds: float) -> Transcript | None:
        """Return the transcript so far, on the stream's clock, unless no chunk was completed."""
        decoder, samples, rate = self._decoder, speech.audio.samples, speech.audio.sample_rate
        self._num_samples += len(samples)
        seconds = self._num_samples / rate
        chunks = list(self._network(samples, speech.is_last))
        for taps in chunks:
            self._chunks.append({name: taps[name].values[0] for name in self._tap_names})
        self.next_chunk_time = speech.start + seconds + self._network.samples_needed / rate
        if speech.is_last:
            scorer = decoder.model.scorer(decoder.head, self._concat_last(len(self._chunks)))
            [hyp] = decoder.final_decoder(scorer, [seconds])
            hyp = self._punctuate(hyp) if self._punctuate else hyp
        elif chunks:
            taps = chunks[0] if len(chunks) == 1 else self._concat_last(len(chunks))
            words = decoder.final_decoder.written_words(self._decode_partial(taps))
            hyp = Transcript(make_timed_words(words, decoder.head.frame_seconds, seconds), seconds)
        else:
            return None
        span = speech.start, speech.start + seconds
        return merge_segments(SegmentOutputs(stream_seconds, [span], [hyp]))

    def _concat_last(self, num_chunks: int) -> Taps:
        chunks = self._chunks[-num_chunks:]
        return {
            name: Frames.from_single(torch.cat([chunk[name] for chunk in chunks]))
            for name in self._tap_names
        }


class StreamFeeder:
    """Feeds a recording or a live source to a stream, and iterates over the results.

    The audio goes in blocks as small as a sound card's, but as fast as the model can take them.
    """

    def __init__(
        self, open_stream: Callable[[int], TranscriptStream], blocks: Iterator[Signal]
    ) -> None:
        """`open_stream` is called with the sample rate of the first block."""
        self._gaps: list[LostSpan] = []
        self._open_stream, self._blocks = open_stream, collect_lost_spans(blocks, self._gaps)
        self.stream: TranscriptStream | None = None

    def __iter__(self) -> Iterator[LiveTranscript]:
        for block in resample_to_first(self._blocks):
            self.stream = self.stream or self._open_stream(block.sample_rate)
            size = round(_FEED_SECONDS * block.sample_rate)
            for start in range(0, len(block.samples), size):
                yield from self.stream.feed(block.samples[start : start + size])
        if self.stream:
            yield from self.stream.close()

    def transcribe(self, on_result: Callable[[LiveTranscript], object]) -> Transcript:
        """Return the transcript of all the audio. `on_result` sees each result as it comes."""
        finals: list[Transcript] = []
        for result in self:
            on_result(result)
            if result.is_final:
                finals.append(result)
        seconds = self.stream.seconds if self.stream else 0.0
        spans = [(0.0, 0.0)] * len(finals)  # The words are already on the stream's clock.
        return merge_segments(SegmentOutputs(seconds, spans, finals, self._gaps))
