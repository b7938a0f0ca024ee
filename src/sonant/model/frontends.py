"""Frontends turn audio into frames."""

from pydantic import Field
from torch import nn

from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features, LogMel, standardise
from sonant.audio.reading import Audio
from sonant.model.taps import Frames
from sonant.settings import Component


class Frontend(nn.Module):
    """Works in two halves: `extract` is fixed and can be cached, and `forward` may learn."""

    width: int
    axes: FeatureAxes

    def extract(self, audio: Audio) -> Features:
        raise NotImplementedError

    def forward(self, inputs: Frames) -> Frames:
        return inputs


class FrontendSettings(Component):
    sample_rate: int = Field(16_000, ge=1000, le=192_000)

    def build(self) -> Frontend:
        raise NotImplementedError


class LogMelSettings(FrontendSettings):
    kind: str = "logmel"
    bins: int = Field(40, ge=8, le=512)
    window_seconds: float = Field(0.025, ge=0.002, le=1)
    hop_seconds: float = Field(0.01, ge=0.001, le=1)

    def build(self) -> Frontend:
        return LogMelFrontend(self)


class LogMelFrontend(Frontend):
    def __init__(self, settings: LogMelSettings) -> None:
        super().__init__()
        self._rate = rate = settings.sample_rate
        hop_samples = round(settings.hop_seconds * rate)
        self._mel = LogMel(rate, settings.bins, round(settings.window_seconds * rate), hop_samples)
        self.width = settings.bins
        self.axes = FeatureAxes(hop_samples / rate, self._mel.centres_hz)

    def extract(self, audio: Audio) -> Features:
        return standardise(self._mel(audio.at_rate(self._rate)))
