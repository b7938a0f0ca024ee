"""For a model that reads text in place of audio."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import numpy as np
from pydantic import PositiveInt
from torch import nn

from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features
from sonant.audio.reading import CHARACTER_SECONDS, Sentence, Signal
from sonant.audio.sources import AudioError
from sonant.model.frontends.base import Frontend, FrontendSettings
from sonant.model.taps import Frames

_BASE = 1024  # Features are cached in half precision, so an id is written as two such digits.
_MOST_SYMBOLS = 100_000
_WORD_CHARACTERS = 6


class TextSettings(FrontendSettings):
    """A learned vector for each symbol of a text. The plan takes it for a corpus of text."""

    kind: str = "text"
    units: Literal["char", "word"] = "char"
    width: PositiveInt = 64
    symbols: tuple[str, ...] = ()
    """Those of the training data. All others share one vector."""

    @property
    def symbol_seconds(self) -> float:
        return CHARACTER_SECONDS * (_WORD_CHARACTERS if self.units == "word" else 1)

    def split(self, text: str) -> list[str]:
        words = unicodedata.normalize("NFC", text).split()
        return words if self.units == "word" else list(" ".join(words))

    def commonest(self, texts: Iterable[str]) -> list[str]:
        counts = Counter(symbol for text in texts for symbol in self.split(text))
        return sorted(symbol for symbol, _ in counts.most_common(_MOST_SYMBOLS))

    def build(self) -> Frontend:
        return TextFrontend(self)

    def __str__(self) -> str:
        return f"text by {'character' if self.units == 'char' else 'word'}"


class TextFrontend(Frontend):
    def __init__(self, settings: TextSettings) -> None:
        super().__init__()
        self._settings, self.width = settings, settings.width
        self.axes = FeatureAxes(settings.symbol_seconds, None)
        self._ids = {symbol: index for index, symbol in enumerate(settings.symbols, start=1)}
        self.embedding = nn.Embedding(len(settings.symbols) + 1, settings.width, padding_idx=0)

    def extract(self, signal: Signal) -> Features:
        if not isinstance(signal, Sentence):
            raise AudioError("This input", "is not text, which the model reads. Use source_text.")
        ids = [self._ids.get(symbol, 0) for symbol in self._settings.split(signal.text)]
        return np.stack(np.divmod(ids, _BASE), axis=1).astype(np.float32)

    def forward(self, inputs: Frames) -> Frames:
        high, low = inputs.zeroed().long().unbind(2)
        return Frames(self.embedding(high * _BASE + low), inputs.lengths)
