"""Frontends turn audio into frames."""

import numpy as np
from pydantic import Field
from torch import nn

from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features, LogMel, standardise
from sonant.audio.reading import STORED_FRAME_SECONDS, Audio, Samples, Signal, StoredFeatures
from sonant.audio.sources import AudioError
from sonant.model.taps import Frames
from sonant.settings import Component


class Frontend(nn.Module):
    """Works in two halves: `extract` is fixed and can be cached, and `forward` may learn."""

    width: int
    axes: FeatureAxes

    def extract(self, signal: Signal) -> Features:
        """Raises `AudioError` for an input of the wrong kind."""
        raise NotImplementedError

    def forward(self, inputs: Frames) -> Frames:
        return inputs


class FrontendSettings(Component):
    def build(self) -> Frontend:
        raise NotImplementedError


class LogMelSettings(FrontendSettings):
    kind: str = "logmel"
    sample_rate: int = Field(16_000, ge=1000, le=192_000)
    bins: int = Field(40, ge=8, le=512)
    window_seconds: float = Field(0.025, ge=0.002, le=1)
    hop_seconds: float = Field(0.01, ge=0.001, le=1)

    def build(self) -> Frontend:
        return LogMelFrontend(self)

    def __str__(self) -> str:
        return f"{self.sample_rate / 1000:g} kHz"


class LogMelFrontend(Frontend):
    def __init__(self, settings: LogMelSettings) -> None:
        super().__init__()
        self._rate = rate = settings.sample_rate
        hop_samples = round(settings.hop_seconds * rate)
        self._mel = LogMel(rate, settings.bins, round(settings.window_seconds * rate), hop_samples)
        self.width = settings.bins
        self.axes = FeatureAxes(hop_samples / rate, self._mel.centres_hz)

    def extract(self, signal: Signal) -> Features:
        return standardise(self._mel(_samples(signal, self._rate)))


def _samples(signal: Signal, rate: int) -> Samples:
    if not isinstance(signal, Audio):
        raise AudioError("This input", "is stored features, but the model reads audio.")
    return signal.at_rate(rate)


class WaveformSettings(FrontendSettings):
    """The samples themselves, each a frame."""

    kind: str = "waveform"
    sample_rate: int = Field(16_000, ge=1000, le=192_000)
    normalise: bool = True
    """To zero mean and unit variance."""

    def build(self) -> Frontend:
        return WaveformFrontend(self)

    def __str__(self) -> str:
        return f"samples at {self.sample_rate / 1000:g} kHz"


class WaveformFrontend(Frontend):
    def __init__(self, settings: WaveformSettings) -> None:
        super().__init__()
        self._settings = settings
        self.width, self.axes = 1, FeatureAxes(1 / settings.sample_rate, None)

    def extract(self, signal: Signal) -> Features:
        samples = _samples(signal, self._settings.sample_rate)[:, None]
        if self._settings.normalise and len(samples):
            return (samples - samples.mean()) / np.sqrt(samples.var() + np.float32(1e-7))
        return samples if len(samples) else np.zeros((1, 1), np.float32)


class StoredSettings(FrontendSettings):
    """For a corpus that has features, 10 ms apart, in place of audio."""

    kind: str = "stored"
    bins: int = Field(80, ge=1, le=8192)

    def build(self) -> Frontend:
        return StoredFrontend(self)

    def __str__(self) -> str:
        return f"{self.bins} stored features"


class StoredFrontend(Frontend):
    def __init__(self, settings: StoredSettings) -> None:
        super().__init__()
        self.width, self.axes = settings.bins, FeatureAxes(STORED_FRAME_SECONDS, None)

    def extract(self, signal: Signal) -> Features:
        if not isinstance(signal, StoredFeatures) or signal.samples.shape[1] != self.width:
            wanted = f"{self.width} stored features a frame"
            raise AudioError("This input", f"does not have the {wanted} that the model reads.")
        return standardise(signal.samples)
