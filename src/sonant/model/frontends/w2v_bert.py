"""The frontend of w2v-BERT 2.0: Kaldi's log-mel filterbank, standardised in each bin."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features
from sonant.audio.io import Samples
from sonant.model.frontends import base
from sonant.model.frontends.base import AudioFrontend, Frontend, TensorFn, traced_len
from sonant.model.frontends.spectral import traceable_power

_SAMPLE_RATE, _WINDOW, _HOP, _FFT_SIZE = 16_000, 400, 160, 512
_FULL_SCALE = 32768  # Kaldi computes its features from 16-bit integer samples.
_PRE_EMPHASIS = 0.97
_POVEY_EXPONENT = 0.85  # Kaldi's window is the Hann window to this power.
_LOW_HZ, _MEL_KNEE_HZ = 20, 700
_MIN_POWER = float(np.finfo(np.float32).eps)
_MIN_VARIANCE = 1e-7


class W2vBertFrontendSettings(base.AudioFrontendSettings):
    """The log-mel features of w2v-BERT 2.0, which are Kaldi's."""

    kind: str = "w2v-bert"
    sample_rate: Literal[16_000] = 16_000
    """w2v-BERT reads audio at 16,000 Hz only."""
    channels: Literal[1] = 1
    """w2v-BERT reads one channel only."""
    normalise: Literal["none"] = "none"
    """Each bin always gets zero mean and unit variance, so it is not normalised further."""
    bins: int = Field(default=80, ge=2, le=128)
    """The number of mel bins."""

    def build(self) -> Frontend:
        return W2vBertFrontend(self)


class W2vBertFrontend(AudioFrontend):
    """Computes an even number of log-mel frames, since the encoder takes them in pairs."""

    def __init__(self, settings: W2vBertFrontendSettings) -> None:
        # The filters are triangles on the mel scale, whose constant factor does not matter here.
        low, high = np.log1p(np.array([_LOW_HZ, _SAMPLE_RATE / 2]) / _MEL_KNEE_HZ)
        edges, step = np.linspace(low, high, settings.bins + 2, retstep=True)
        centres = edges[1:-1]
        axes = FeatureAxes(_HOP / _SAMPLE_RATE, _MEL_KNEE_HZ * np.expm1(centres))
        super().__init__(settings, settings.bins, axes)
        mels = np.log1p(np.fft.rfftfreq(_FFT_SIZE, 1 / _SAMPLE_RATE) / _MEL_KNEE_HZ)
        filters = (1 - np.abs(mels[:, None] - centres) / step).clip(min=0)
        # Removing a frame's mean, pre-emphasis and the window are linear, and so make one matrix.
        centred = np.eye(_WINDOW) - 1 / _WINDOW
        emphasised = centred - _PRE_EMPHASIS * np.column_stack([centred[:, :1], centred[:, :-1]])
        shaping = emphasised * _FULL_SCALE * np.hanning(_WINDOW) ** _POVEY_EXPONENT
        with torch.device("cpu"):  # The model may be built on the meta device.
            self._filters = torch.tensor(filters, dtype=torch.float32)
            self._power = traceable_power(shaping, _FFT_SIZE, _HOP)

    def compute_features(self, samples: Samples) -> Features:
        return self._compute(torch.tensor(samples)).numpy()

    def traceable_features(self) -> TensorFn:
        return self._compute

    def _compute(self, samples: Tensor) -> Tensor:  # (N,) → (T, F)
        power = self._power(base.pad_to_length(samples, _WINDOW + _HOP))
        log_mel = (power @ self._filters).clamp(min=_MIN_POWER).log()
        centred = log_mel - log_mel.mean(dim=0)
        features = centred / (centred.var(dim=0) + _MIN_VARIANCE).sqrt()
        return features[: traced_len(features) // 2 * 2]
