"""For a corpus that has features, 10 ms apart, in place of audio.

For a model that reads text in place of audio.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt
from torch import nn

from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features, normalize_utterance
from sonant.audio.io import (
    SECONDS_PER_CHAR,
    STORED_FRAME_SECONDS,
    Signal,
    StoredFeatures,
    TextInput,
)
from sonant.audio.sources import AudioError
from sonant.model.frontends.base import Frontend, FrontendSettings
from sonant.model.taps import Frames


class StoredFrontendSettings(FrontendSettings):
    """A corpus's own features. The plan takes them, with their `bins`, if it has no audio."""

    kind: str = "stored"
    bins: int = Field(80, ge=1, le=8192)

    def build(self) -> Frontend:
        return StoredFrontend(self)

    def __str__(self) -> str:
        return f"{self.bins} stored features"


class StoredFrontend(Frontend):
    def __init__(self, settings: StoredFrontendSettings) -> None:
        super().__init__()
        self.width, self.axes = settings.bins, FeatureAxes(STORED_FRAME_SECONDS, None)

    def extract(self, signal: Signal) -> Features:
        if not isinstance(signal, StoredFeatures) or signal.samples.shape[1] != self.width:
            wanted = f"{self.width} stored features a frame"
            raise AudioError("This input", f"does not have the {wanted} that the model reads.")
        return normalize_utterance(signal.samples)


_ID_BASE = 1024  # Features are cached in half precision, so an id is written as two such digits.
_MAX_SYMBOLS = 100_000
_CHARS_PER_WORD = 6


class TextFrontendSettings(FrontendSettings):
    """A learned vector for each symbol of a text. The plan takes it for a corpus of text."""

    kind: str = "text"
    units: Literal["char", "word"] = "char"
    width: PositiveInt = 64
    symbols: tuple[str, ...] = ()
    """Those of the training data. All others share one vector."""

    @property
    def symbol_seconds(self) -> float:
        return SECONDS_PER_CHAR * (_CHARS_PER_WORD if self.units == "word" else 1)

    def split(self, text: str) -> list[str]:
        words = unicodedata.normalize("NFC", text).split()
        return words if self.units == "word" else list(" ".join(words))

    def build_vocabulary(self, texts: Iterable[str]) -> list[str]:
        counts = Counter(symbol for text in texts for symbol in self.split(text))
        return sorted(symbol for symbol, _ in counts.most_common(_MAX_SYMBOLS))

    def build(self) -> Frontend:
        return TextFrontend(self)

    def __str__(self) -> str:
        return f"text by {'character' if self.units == 'char' else 'word'}"


class TextFrontend(Frontend):
    def __init__(self, settings: TextFrontendSettings) -> None:
        super().__init__()
        self._settings, self.width = settings, settings.width
        self.axes = FeatureAxes(settings.symbol_seconds, None)
        self._ids = {symbol: index for index, symbol in enumerate(settings.symbols, start=1)}
        self.embedding = nn.Embedding(len(settings.symbols) + 1, settings.width, padding_idx=0)

    def extract(self, signal: Signal) -> Features:
        if not isinstance(signal, TextInput):
            raise AudioError("This input", "is not text, which the model reads. Use source_text.")
        ids = [self._ids.get(symbol, 0) for symbol in self._settings.split(signal.text)]
        return np.stack(np.divmod(ids, _ID_BASE), axis=1).astype(np.float32)

    def forward(self, inputs: Frames) -> Frames:
        high, low = inputs.masked_values().long().unbind(2)
        return Frames(self.embedding(high * _ID_BASE + low), inputs.lengths)
