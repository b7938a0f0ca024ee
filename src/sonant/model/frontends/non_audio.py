"""Frontends for inputs that are not audio: precomputed features, and text (for G2P, say)."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt
from torch import nn

from sonant.audio import io
from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features, normalize_utterance
from sonant.audio.sources import AudioError, TextSource
from sonant.corpus.utterance import Utterance
from sonant.model.frontends.base import Frontend, FrontendSettings, InputType
from sonant.model.taps import Frames
from sonant.search.scorers import MAX_TOKENS_PER_SECOND
from sonant.utils.console import format_first_few, log
from sonant.utils.settings import RawConfig

_ID_BASE = 1024  # Features are cached in float16, so a token id is stored as two such digits.
_MAX_VOCABULARY_SIZE = 100_000
_CHARS_PER_WORD = 6
_LENGTH_RATIO_MARGIN = 2  # How far a hypothesis may exceed the training data's length ratios.
_MAX_OOV_RATE = 0.05  # A larger share of unknown input tokens gets a warning.


class StoredFrontendSettings(FrontendSettings):
    """Precomputed features, 10 ms apart. This is the default for a corpus that has no audio."""

    kind: str = "stored"
    input_type: ClassVar[InputType] = "features"
    bins: int = Field(80, ge=1, le=8192)
    """The number of features in a frame. By default, it is taken from the corpus."""

    def build(self) -> Frontend:
        return StoredFrontend(self)

    def __str__(self) -> str:
        return f"{self.bins} stored features"


class StoredFrontend(Frontend):
    """Normalises the precomputed features of each utterance."""

    def __init__(self, settings: StoredFrontendSettings) -> None:
        super().__init__()
        self.width = settings.bins
        self.axes = FeatureAxes(io.STORED_FRAME_SECONDS, None)

    def extract(self, signal: io.Signal) -> Features:
        if not isinstance(signal, io.StoredFeatures) or signal.samples.shape[1] != self.width:
            reason = f"does not have the {self.width} stored features a frame that the model reads."
            raise AudioError("This input", reason)
        return normalize_utterance(signal.samples)


class TextFrontendSettings(FrontendSettings):
    """A learned embedding for each token of a text. This is the default for a corpus of text."""

    kind: str = "text"
    input_type: ClassVar[InputType] = "text"
    units: Literal["char", "word"] = "char"
    """Whether a token of the input is a character or a word."""
    width: PositiveInt = 64
    """The dimension of the embeddings."""
    symbols: tuple[str, ...] = ()
    """The input vocabulary, by default that of the training data. OOV tokens share an embedding."""

    @property
    def token_seconds(self) -> float:
        """The duration that a token counts as, since batches and limits are measured in seconds."""
        return io.SECONDS_PER_CHAR * (_CHARS_PER_WORD if self.units == "word" else 1)

    def tokenize(self, text: str) -> list[str]:
        """Split `text` into characters or words, after normalising its Unicode and spaces."""
        words = unicodedata.normalize("NFC", text).split()
        return words if self.units == "word" else list(" ".join(words))

    def model_defaults(self, utterances: Sequence[Utterance], heads: Iterable[str]) -> RawConfig:
        """Propose the vocabulary, a frame for each token, and a limit on the output's length."""
        counts: Counter[str] = Counter()
        length_ratios = [1.0]
        for utterance in utterances:
            if isinstance(utterance.audio.source, TextSource):
                tokens = self.tokenize(utterance.audio.source.content)
                counts.update(tokens)
                length_ratios.append(len(utterance.text or "") / max(len(tokens), 1))
        vocabulary = sorted(token for token, _ in counts.most_common(_MAX_VOCABULARY_SIZE))
        rate = _LENGTH_RATIO_MARGIN * np.percentile(length_ratios, 99) / self.token_seconds
        max_rate = min(math.ceil(rate), MAX_TOKENS_PER_SECOND)
        return {
            "frontend": {"symbols": vocabulary},
            "encoder": {"stride": 1, "front": "linear"},
            "heads": {name: {"max_rate": max_rate} for name in heads},
        }

    def check_inputs(self, utterances: Iterable[Utterance], set_name: str) -> None:
        """Warn if many of the input tokens are out of vocabulary (OOV)."""
        sources = (utterance.audio.source for utterance in utterances)
        texts = [source.content for source in sources if isinstance(source, TextSource)]
        tokens = [token for text in texts for token in self.tokenize(text)]
        vocabulary = set(self.symbols)
        unknown = [token for token in tokens if token not in vocabulary]
        if len(unknown) > _MAX_OOV_RATE * len(tokens):
            examples = format_first_few(list(dict.fromkeys(unknown)))
            log.warning(
                f"{set_name}: the model has no vector for {len(unknown) / len(tokens):.0%} of the "
                f"source's symbols, such as: {examples}. Check model.frontend.units and any --init."
            )

    def build(self) -> Frontend:
        return TextFrontend(self)

    def __str__(self) -> str:
        return f"text by {'character' if self.units == 'char' else 'word'}"


class TextFrontend(Frontend):
    """Turns text into token ids (`extract`), and those into embeddings (`forward`)."""

    def __init__(self, settings: TextFrontendSettings) -> None:
        super().__init__()
        self._settings = settings
        self.width = settings.width
        self.axes = FeatureAxes(settings.token_seconds, None)
        self._ids = {token: index for index, token in enumerate(settings.symbols, start=1)}
        self.embedding = nn.Embedding(len(settings.symbols) + 1, settings.width, padding_idx=0)

    def extract(self, signal: io.Signal) -> Features:  # (T, 2)
        if not isinstance(signal, io.TextInput):
            raise AudioError("This input", "is not text, which the model reads. Use source_text.")
        ids = [self._ids.get(token, 0) for token in self._settings.tokenize(signal.text)]
        return np.stack(np.divmod(ids, _ID_BASE), axis=1).astype(np.float32)

    def forward(self, inputs: Frames) -> Frames:
        high, low = inputs.masked_values().long().unbind(2)
        return Frames(self.embedding(high * _ID_BASE + low), inputs.lengths)
