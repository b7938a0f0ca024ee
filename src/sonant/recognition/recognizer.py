"""`sonant.load` and the `Recognizer`, which transcribes, streams and aligns with a model."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, overload

import numpy as np

from sonant.audio.streaming import DEFAULT_SAMPLE_RATE
from sonant.corpus.batch import conversation_order
from sonant.corpus.utterance import Utterance
from sonant.model.encoders.fused import fused_inference, use_fused_kernels
from sonant.model.frontends.base import AudioFrontend
from sonant.model.io import load_model
from sonant.model.lora_linear import quantize_int8
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.alignment import align_each
from sonant.recognition.decoding import TranscriptDecoder
from sonant.recognition.inference import AudioInput, SegmentOutputs, merge_segments, run_inference
from sonant.recognition.punctuation import TranscriptPunctuator
from sonant.recognition.streaming import StreamingDecoder, TranscriptStream
from sonant.recognition.transcript import Alignment, Transcript
from sonant.search.hotwords import Hotwords, read_hotwords
from sonant.search.lexicon import MAX_HOTWORD_CHARS
from sonant.utils.devices import choose_device
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, StrPaths
from sonant.utils.parallel import adaptive_threads
from sonant.utils.plugins import load_plugins


@adaptive_threads(exact=False)  # The free cores are measured while the model loads.
def load(
    model: StrPath,
    *,
    head: str | None = None,
    punctuate: bool = False,
    greedy: bool = False,
    beam: int | None = None,
    lm: StrPaths | None = None,
    lexicon: StrPath | None = None,
    boost: Hotwords = (),
    search: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    chunk_seconds: float | None = None,
    pause_seconds: float | None = None,
    int8: bool = False,
    device: str = "cpu",
    plugins: StrPaths = (),
) -> "Recognizer":
    """Load a model for transcription. Its own head, search and LM are used unless overridden.

    Args:
        model: A run folder, a model file or `hf:NAME`.
        head: The name of the head to decode with.
        punctuate: Whether to restore capitals and punctuation, which changes no word or time.
        greedy: Whether to decode greedily, with no LM.
        beam: The beam size.
        lm: An ARPA file, a neural LM, or a list of them.
        lexicon: A word list or pronunciation lexicon.
        boost: Hotwords: phrases to favour, or a `Path` to a file with one on each line.
        search: Settings of the search, such as `lm_weight` or `nbest`.
        encoding: The encoding of any of those files that is not in Unicode.
        chunk_seconds: How much audio a streaming model takes at a time, or 0 for whole utterances.
        pause_seconds: The length of the pause at which a streaming model ends an utterance.
        int8: Whether to quantise a pretrained encoder, which speeds it up on a CPU.
        device: Where the network runs, which may be a GPU.
        plugins: The files or entry points that define any custom components of the model.
    """
    load_plugins(plugins)
    network = load_model(model)
    network.set_chunking(chunk_seconds, pause_seconds)
    network.move_to(choose_device(device))
    if int8:
        quantize_int8(network)
    options = {"greedy": greedy, "beam": beam, "lm": lm, "lexicon": lexicon, "search": search}
    hotwords = read_hotwords(boost, encoding)
    return Recognizer(network, head, punctuate, boost=hotwords, encoding=encoding, **options)


class Recognizer:
    """A model together with its decoder, as `sonant.load` returns it.

    It keeps no state between calls, so threads can share it.
    """

    def __init__(
        self, model: Model, head: str | None = None, punctuate: bool = False, **decode_options: Any
    ) -> None:
        self.model = model
        self.head = model.text_head(head)
        self._punctuate = TranscriptPunctuator(model, self.head) if punctuate else None
        self._decode_options = decode_options
        self._decoder = TranscriptDecoder.from_options(model, self.head, **decode_options)
        # The kernels do not repay importing numba for them alone, but a search imports it anyway.
        if not self._decoder.search.is_greedy or decode_options.get("boost"):
            use_fused_kernels(model)

    @overload
    def transcribe(self, audio: AudioInput, *, sample_rate: int | None = None) -> Transcript: ...

    @overload
    def transcribe(
        self, audio: list[Any] | tuple[Any, ...], *, sample_rate: int | None = None
    ) -> list[Transcript]: ...

    def transcribe(
        self, audio: AudioInput | list[Any] | tuple[Any, ...], *, sample_rate: int | None = None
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
        self,
        inputs: Iterable[AudioInput],
        *,
        sample_rate: int | None = None,
        conversations: Iterable[Hashable] | None = None,
    ) -> Iterator[Transcript | SonantError]:
        """Yield transcripts in order, in bounded memory. A bad input yields its error.

        For a model that carries context through a conversation, `conversations` has a name for
        each input, and consecutive inputs with the same name are one conversation.
        """
        if conversations is not None and not self.model.settings.conversation_label:
            raise SonantError("This model does not follow conversations. Leave them out.")
        for result in run_inference(self.model, inputs, sample_rate, self._decode, conversations):
            yield result if isinstance(result, SonantError) else self._merge(result)

    def transcribe_corpus(
        self, utterances: Sequence[Utterance]
    ) -> Iterator[Transcript | SonantError]:
        """Yield transcripts in the utterances' order, but decode conversations in time order."""
        label = self.model.settings.conversation_label
        order, names = conversation_order(utterances, label)
        inputs = (utterances[i].audio for i in order)
        results = self.transcribe_each(inputs, conversations=names if label else None)
        finished, next_index = {}, 0
        for index, result in zip(order, results, strict=True):
            finished[index] = result
            while next_index in finished:
                yield finished.pop(next_index)
                next_index += 1

    def stream(self, sample_rate: int = DEFAULT_SAMPLE_RATE) -> TranscriptStream:
        """Start transcribing audio that arrives a little at a time."""
        return TranscriptStream(self._streaming_decoder, sample_rate, self._punctuate)

    def align(self, audio: AudioInput, text: str, *, sample_rate: int | None = None) -> Alignment:
        """Find when each word of `text` is said, and where the text and the speech differ."""
        [result] = self.align_each([(audio, text)], sample_rate=sample_rate)
        if isinstance(result, SonantError):
            raise result
        return result

    def align_each(
        self, inputs: Iterable[tuple[AudioInput, str]], *, sample_rate: int | None = None
    ) -> Iterator[Alignment | SonantError]:
        """Yield the alignment of each recording with its text, in order, or else its error."""
        return align_each(self.model, self.model.alignment_head(self.head), inputs, sample_rate)

    @property
    def can_stream(self) -> bool:
        """Whether `stream` works with this model and head."""
        try:
            return bool(self._streaming_decoder)
        except SonantError:
            return False

    @property
    def punctuates(self) -> bool:
        """Whether it was asked to restore capitals and punctuation."""
        return bool(self._punctuate)

    @property
    def can_punctuate(self) -> bool:
        """Whether it has learned to restore capitals or punctuation for this head."""
        try:
            return bool(self.model.punctuator and TranscriptPunctuator(self.model, self.head))
        except SonantError:
            return False

    def can_boost(self, phrase: str) -> bool:
        """Return whether `phrase` can be a hotword: it is short, and the tokenizer can spell it."""
        text = self.head.spelling.normalize(phrase)
        return 0 < len(text) <= MAX_HOTWORD_CHARS and not self.head.units.oov_tokens(text)

    def with_options(self, boost: Sequence[str], nbest: int) -> "Recognizer":
        """Return a recogniser that shares these weights, with more hotwords or an n-best list."""
        options = dict(self._decode_options)
        options["boost"] = *options.get("boost", ()), *boost
        if nbest > 1:
            options.update(greedy=False, search={**(options.get("search") or {}), "nbest": nbest})
        if not boost and nbest <= 1:
            return self
        return Recognizer(self.model, self.head.name, self.punctuates, **options)

    def with_punctuation(self, punctuate: bool | None) -> "Recognizer":
        """Return a recogniser that shares this decoder, and punctuates or not. `None` keeps it."""
        if punctuate in (None, self.punctuates):
            return self
        other = copy.copy(self)
        other._punctuate = TranscriptPunctuator(self.model, self.head) if punctuate else None
        return other

    def warm_up(self) -> None:
        """Load the compiled kernels, which the first request would otherwise wait for."""
        if not isinstance(self.model.frontend, AudioFrontend):
            raise SonantError("This model does not read audio. Name one that does.")
        use_fused_kernels(self.model)
        time = np.arange(DEFAULT_SAMPLE_RATE) / DEFAULT_SAMPLE_RATE
        sweep = 0.3 * np.sin(2000 * time**2) * np.sin(20 * time)
        for seconds in (1, np.inf):  # Large batches have kernels of their own.
            with fused_inference(seconds):
                self.transcribe(sweep, sample_rate=DEFAULT_SAMPLE_RATE)
        if self.can_stream:
            self.stream().feed(sweep)

    @cached_property
    def _streaming_decoder(self) -> StreamingDecoder:
        self.model.require_streaming()
        return StreamingDecoder(self.model, self.head, self._decoder)

    def _merge(self, segments: SegmentOutputs[Transcript]) -> Transcript:
        if not self._punctuate:
            return merge_segments(segments)
        if self.model.chunk_frames():  # A stream punctuates each utterance alone, so its file must.
            outputs = list(map(self._punctuate, segments.outputs))
            return merge_segments(replace(segments, outputs=outputs))
        return self._punctuate(merge_segments(segments))

    def _decode(self, taps: Taps, durations: Sequence[float]) -> list[Transcript]:
        return self._decoder(self.model.scorer(self.head, taps), durations)
