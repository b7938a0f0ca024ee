"""Whisper's log-mel features, without its padding to 30 seconds."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field

from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features
from sonant.audio.reading import Samples
from sonant.model.frontends.base import AudioFrontend, AudioSettings, Frontend

_RATE, WINDOW, HOP = 16_000, 400, 160
_KNEE_HZ, _KNEE_MELS, _MELS_A_NEPER = 1000, 15, 27 / np.log(6.4)  # Of Slaney's scale.


class WhisperFeatureSettings(AudioSettings):
    """Whisper's log-mel features."""

    kind: str = "whisper"
    sample_rate: Literal[16_000] = 16_000
    channels: Literal[1] = 1
    normalise: Literal["none"] = "none"
    bins: int = Field(default=80, ge=2, le=128)

    def build(self) -> Frontend:
        return WhisperFeatures(self)


class WhisperFeatures(AudioFrontend):
    def __init__(self, settings: WhisperFeatureSettings) -> None:
        top = _KNEE_MELS + _MELS_A_NEPER * np.log(_RATE / 2 / _KNEE_HZ)
        mels = np.linspace(-_KNEE_MELS, top - _KNEE_MELS, settings.bins + 2)
        edges = _KNEE_HZ * np.where(mels < 0, 1 + mels / _KNEE_MELS, np.exp(mels / _MELS_A_NEPER))
        super().__init__(settings, settings.bins, FeatureAxes(HOP / _RATE, edges[1:-1]))
        hertz, corners = (
            np.fft.rfftfreq(WINDOW, 1 / _RATE),
            zip(edges, edges[1:], edges[2:], strict=False),
        )
        filters = [np.interp(hertz, own, (0, 2 / (own[2] - own[0]), 0)) for own in corners]
        self.filters = np.array(filters, np.float32)

    def features(self, samples: Samples) -> Features:
        padded, window = torch.from_numpy(np.pad(samples, (0, WINDOW))), torch.hann_window(WINDOW)
        spectrum = torch.stft(padded, WINDOW, HOP, window=window, return_complex=True)
        power = spectrum[:, : max(len(samples) // HOP, 1)].abs().square()
        logs = (torch.from_numpy(self.filters) @ power).T.clamp(min=1e-10).log10()
        return (logs.maximum(logs.max() - 8) / 4 + 1).contiguous().numpy()
