"""Transcribing with a trained model."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np

from sonant.audio.streaming import DEFAULT_SAMPLE_RATE
from sonant.corpus.batch import conversation_order
from sonant.corpus.utterance import Utterance
from sonant.kernels.encoder import fused_inference
from sonant.model.frontends.base import AudioFrontend
from sonant.model.io import load_model
from sonant.model.lora_linear import quantize_int8
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.alignment import align_each
from sonant.recognition.decoding import TranscriptDecoder
from sonant.recognition.inference import AudioInput, merge_segments, run_inference
from sonant.recognition.streaming import PartialDecoder, TranscriptStream
from sonant.recognition.transcript import Alignment, Transcript
from sonant.search.hotwords import Hotwords, read_hotwords
from sonant.search.lexicon import MAX_HOTWORD_CHARS
from sonant.utils.devices import choose_device
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, StrPaths
from sonant.utils.parallel import adaptive_threads
from sonant.utils.plugins import load_plugins


@adaptive_threads(exact=False)  # By the time that it returns, the free cores are known.
def load(
    model: StrPath,
    *,
    head: str | None = None,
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
    """Open a run folder, a model file or `hf:NAME`.

    The model names its own head, search and LM, and the other arguments change them: `greedy`
    decodes with no LM, `lm` is an ARPA file or a neural LM or a list of them, `boost` has phrases
    to favour or a `Path` to a file with one on each line, and `search` has settings of the search,
    such as `lm_weight` or `nbest`. `encoding` is that of any of those files that is not in Unicode.
    A model that streams hears `chunk_seconds` at a time, or with 0 whole utterances, and ends one
    after `pause_seconds`. `int8` speeds up a pretrained encoder on the CPU, and `device` may be a
    GPU. `plugins` are the files or entry points that define its components, if it has any of a
    user's own.
    """
    load_plugins(plugins)
    network = load_model(model)
    network.set_chunking(chunk_seconds, pause_seconds)
    network.move_to(choose_device(device))
    if int8:
        quantize_int8(network)
    options = {
        "beam": beam,
        "lm": lm,
        "lexicon": lexicon,
        "boost": read_hotwords(boost, encoding),
        "encoding": encoding,
        "search": search,
    }
    return Recognizer(network, head, greedy=greedy, **options)


class Recognizer:
    """Made by `sonant.load`. It keeps nothing between calls, so threads can share it."""

    def __init__(self, model: Model, head: str | None = None, **decoding: Any) -> None:
        self.model = model
        self.head = model.text_head(head)
        self._decode_options, self._decoder = (
            decoding,
            TranscriptDecoder.from_options(model, self.head, **decoding),
        )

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

        For a model that follows conversations, `conversations` has a name for each input, and
        inputs in a row with the same name are heard as one.
        """
        if conversations is not None and not self.model.settings.conversation_label:
            raise SonantError("This model does not follow conversations. Leave them out.")
        for heard in run_inference(self.model, inputs, sample_rate, self._decode, conversations):
            yield heard if isinstance(heard, SonantError) else merge_segments(heard)

    def transcribe_corpus(
        self, utterances: Sequence[Utterance]
    ) -> Iterator[Transcript | SonantError]:
        """In their own order, though a conversation is heard in the order of time."""
        order, names = conversation_order(utterances, self.model.settings.conversation_label)
        inputs, ready, wanted = (utterances[at].audio for at in order), {}, 0
        for at, heard in zip(
            order, run_inference(self.model, inputs, None, self._decode, names), strict=True
        ):
            ready[at] = heard
            while wanted in ready:
                heard, wanted = ready.pop(wanted), wanted + 1
                yield heard if isinstance(heard, SonantError) else merge_segments(heard)

    def stream(self, sample_rate: int = DEFAULT_SAMPLE_RATE) -> TranscriptStream:
        """Start transcribing audio that arrives in pieces."""
        return TranscriptStream(
            self.model, self.head, self._decoder, self._partial_decoder, sample_rate
        )

    @cached_property
    def _partial_decoder(self) -> PartialDecoder:
        self.model.require_streaming()
        return PartialDecoder(self.model, self.head, self._decoder.search, self._decoder.language)

    @property
    def can_stream(self) -> bool:
        try:
            return bool(self._partial_decoder)
        except SonantError:
            return False

    def can_boost(self, phrase: str) -> bool:
        text = self.head.spelling.normalize(phrase)
        return 0 < len(text) <= MAX_HOTWORD_CHARS and not self.head.tokenizer.oov_tokens(text)

    def with_options(self, boost: Sequence[str], nbest: int) -> "Recognizer":
        """The same weights, with more phrases to favour or with alternatives."""
        own = dict(self._decode_options)
        own["boost"] = *own.get("boost", ()), *boost
        if nbest > 1:
            own |= {"greedy": False, "search": {**(own.get("search") or {}), "nbest": nbest}}
        return Recognizer(self.model, self.head.name, **own) if boost or nbest > 1 else self

    def warm_up(self) -> None:
        """Load the compiled loops, which the first caller would otherwise wait for."""
        if not isinstance(self.model.frontend, AudioFrontend):
            raise SonantError("This model does not read audio. Name one that does.")
        time = np.arange(DEFAULT_SAMPLE_RATE) / DEFAULT_SAMPLE_RATE
        sweep = 0.3 * np.sin(2000 * time**2) * np.sin(20 * time)
        for seconds in (1, np.inf):  # Large batches have loops of their own.
            with fused_inference(seconds):
                self.transcribe(sweep, sample_rate=DEFAULT_SAMPLE_RATE)
        if self.can_stream:
            self.stream().feed(sweep)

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

    def _decode(self, taps: Taps, durations: Sequence[float]) -> list[Transcript]:
        return self._decoder(self.model.scorer(self.head, taps), durations)
