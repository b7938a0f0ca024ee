"""The samples themselves, for an encoder that reads them or through filters that are learned."""

import numpy as np
import torch
from pydantic import Field
from torch import nn
from torch.nn import functional as F

from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features, mel_triangles
from sonant.audio.reading import Samples
from sonant.devices import beside
from sonant.model.frontends.base import AudioFrontend, AudioSettings, Frontend
from sonant.model.taps import Frames

_WINDOW_SECONDS, _HOP_SECONDS, _FLOOR = 0.025, 0.01, 1e-3


class WaveformSettings(AudioSettings):
    """The samples, or the log energy of learned filters every 10 ms."""

    kind: str = "waveform"
    filters: int = Field(default=0, ge=0, le=1024)
    """With any, they make a frame every 10 ms. With 0, each sample is a frame."""

    def build(self) -> Frontend:
        return Filterbank(self) if self.filters else Waveform(self)


class Waveform(AudioFrontend):
    def __init__(self, settings: AudioSettings) -> None:
        super().__init__(settings, 1, FeatureAxes(1 / settings.sample_rate, None))

    def features(self, samples: Samples) -> Features:
        return samples[:, None] if len(samples) else np.zeros((1, 1), np.float32)


class Filterbank(Waveform):
    """A strided convolution, with the log energy of each pair of its outputs. They start as Gabor
    filters on the mel scale (Zeghidour et al., 2018), so a few minutes of training can use them."""

    def __init__(self, settings: WaveformSettings) -> None:
        super().__init__(settings)
        rate, count, self.width = settings.sample_rate, settings.filters, settings.filters
        self._size, self.stride = round(_WINDOW_SECONDS * rate), round(_HOP_SECONDS * rate)
        _, centres = mel_triangles(np.zeros(1), count + 1, 0, rate / 2)
        time = (np.arange(self._size) - self._size / 2) / rate
        envelopes = np.exp(-((1.5 * np.diff(centres)[:, None] * time) ** 2)) * np.hanning(
            self._size
        )
        waves = envelopes * np.exp(2j * np.pi * centres[:-1, None] * time)
        pairs = np.concatenate([waves.real, waves.imag])[:, None].repeat(settings.channels, axis=1)
        self.filters = nn.Parameter(torch.tensor(pairs, dtype=torch.float32))  # (2F, C, window)

    def forward(self, inputs: Frames) -> Frames:
        samples = inputs.zeroed()  # (B, N, C)
        samples = F.pad(samples, (0, 0, self._size // 2, (self._size - 1) // 2))
        windows = samples.unfold(1, self._size, self.stride).flatten(2)
        energies = F.linear(windows, self.filters.flatten(1)).square().unflatten(2, (2, -1)).sum(2)
        logs = Frames((energies + _FLOOR).log(), -(-inputs.lengths // self.stride))
        values = logs.zeroed()
        mean = values.sum(dim=1, keepdim=True) / beside(logs.lengths, values)[:, None, None]
        return Frames((values - mean) / 3, logs.lengths)  # That leaves a deviation of about 1.
