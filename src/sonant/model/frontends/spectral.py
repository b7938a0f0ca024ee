"""The default frontend.

wav2letter's frontends: the power spectrum, MFSC and MFCC.

Whisper's log-mel features, without its padding to 30 seconds.
"""

import math
from collections.abc import Callable
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from sonant.audio.augment import FeatureAxes
from sonant.audio.features import (
    DYNAMIC_RANGE,
    Features,
    HtkLogMel,
    HtkSpectrogram,
    LogMel,
    OnlineCmvn,
    add_deltas,
    mfcc_from_log_mel,
)
from sonant.audio.io import Samples
from sonant.audio.streaming import ReceptiveField
from sonant.model.frontends.base import (
    AudioFrontend,
    AudioFrontendSettings,
    Frontend,
    Normalization,
    SpectralSettings,
)


class LogMelSettings(SpectralSettings):
    """The log of the power in mel bins."""

    kind: str = "logmel"
    bins: int = Field(default=40, ge=8, le=512)
    normalise: Normalization = "bins"
    """How each utterance is normalised. The plan chooses `speech`, which ignores silence."""

    def build(self) -> Frontend:
        return LogMelFrontend(self)


class LogMelFrontend(AudioFrontend):
    def __init__(self, settings: LogMelSettings) -> None:
        by_speech = settings.normalise == "speech"
        mel = LogMel(
            settings.sample_rate,
            settings.bins,
            settings.window_samples,
            settings.hop_samples,
            by_speech,
        )
        axes = FeatureAxes(settings.hop_samples / settings.sample_rate, mel.centres_hz)
        super().__init__(settings, settings.bins, axes)
        self._mel = mel.extract_absolute if settings.normalise == "running" else mel
        can_batch = settings.normalise in ("speech", "bins") and settings.channels == 1
        self.batch_extractor = mel if can_batch else None
        half = settings.window_samples // 2
        self.receptive_field = ReceptiveField(
            settings.hop_samples, half + 1, max(half - settings.hop_samples, 0)
        )

    def compute_features(self, samples: Samples) -> Features:
        return self._mel(samples)

    def running_normalizer(self) -> OnlineCmvn:
        return OnlineCmvn(self.axes.frame_seconds, -math.log(DYNAMIC_RANGE))


class PowerSpectrumSettings(SpectralSettings):
    """Despite the name, magnitudes."""

    kind: str = "power"

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.kind == "power" and self.normalise == "none":
            raise ValueError("magnitudes are too large to be cached as they are. Normalise them.")
        return self

    def spectrum(self) -> HtkSpectrogram:
        return HtkSpectrogram(self.sample_rate, self.window_samples, self.hop_samples)

    def build(self) -> Frontend:
        spectrum = self.spectrum()
        return _SpectralFrontend(self, spectrum, spectrum.freqs_hz)


class MfscSettings(PowerSpectrumSettings):
    """The log of the FFT magnitudes in mel bins, as in wav2letter."""

    kind: str = "mfsc"
    bins: int = Field(default=40, ge=2, le=512)
    low_hz: NonNegativeFloat = 0.0
    high_hz: PositiveFloat | None = None
    """By default, half the sample rate."""
    floor: NonNegativeFloat = 1.0
    """Of each bin before its logarithm, for samples of 16 bits."""
    deltas: int = Field(default=0, ge=0, le=100)
    """The frames to each side that slopes are taken over. With 0 there are none."""

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if not self.low_hz < (self.high_hz or self.sample_rate / 2) <= self.sample_rate / 2:
            raise ValueError("low_hz must be below high_hz, and that at most half the rate.")
        return self

    def mel_filterbank(self) -> HtkLogMel:
        high_hz = self.high_hz or self.sample_rate / 2
        return HtkLogMel(self.spectrum(), self.bins, self.low_hz, high_hz, self.floor)

    def build(self) -> Frontend:
        bank = self.mel_filterbank()
        centres = None if self.deltas else bank.centres_hz
        return _SpectralFrontend(
            self, lambda samples: add_deltas(bank(samples), self.deltas), centres, self.deltas
        )


class MfccSettings(MfscSettings):
    """The liftered cepstrum of `mfsc`."""

    kind: str = "mfcc"
    bins: int = Field(default=20, ge=2, le=512)
    coefficients: int = Field(default=13, ge=1, le=512)
    deltas: int = Field(default=2, ge=0, le=100)

    def build(self) -> Frontend:
        bank, count = self.mel_filterbank(), self.coefficients
        return _SpectralFrontend(
            self,
            lambda one: add_deltas(mfcc_from_log_mel(bank(one), count), self.deltas),
            None,
            self.deltas,
        )


class _SpectralFrontend(AudioFrontend):
    def __init__(
        self,
        settings: SpectralSettings,
        compute: Callable[[Samples], Features],
        centres_hz: NDArray[np.floating] | None,
        deltas: int = 0,
    ) -> None:
        axes = FeatureAxes(settings.hop_samples / settings.sample_rate, centres_hz)
        super().__init__(settings, compute(np.zeros(1, np.float32)).shape[1], axes)
        self._compute, slopes = compute, 2 * deltas * settings.hop_samples
        self.receptive_field = ReceptiveField(
            settings.hop_samples,
            slopes,
            slopes + max(settings.window_samples - settings.hop_samples, 0),
        )

    def compute_features(self, samples: Samples) -> Features:
        return self._compute(samples)


_WHISPER_SAMPLE_RATE, WHISPER_N_FFT, WHISPER_HOP = 16_000, 400, 160
_KNEE_HZ, _KNEE_MELS, _MELS_PER_NEPER = 1000, 15, 27 / np.log(6.4)  # Of Slaney's scale.


class WhisperFrontendSettings(AudioFrontendSettings):
    """Whisper's log-mel features."""

    kind: str = "whisper"
    sample_rate: Literal[16_000] = 16_000
    channels: Literal[1] = 1
    normalise: Literal["none"] = "none"
    bins: int = Field(default=80, ge=2, le=128)

    def build(self) -> Frontend:
        return WhisperFrontend(self)


class WhisperFrontend(AudioFrontend):
    def __init__(self, settings: WhisperFrontendSettings) -> None:
        top = _KNEE_MELS + _MELS_PER_NEPER * np.log(_WHISPER_SAMPLE_RATE / 2 / _KNEE_HZ)
        mels = np.linspace(-_KNEE_MELS, top - _KNEE_MELS, settings.bins + 2)
        edges = _KNEE_HZ * np.where(mels < 0, 1 + mels / _KNEE_MELS, np.exp(mels / _MELS_PER_NEPER))
        super().__init__(
            settings, settings.bins, FeatureAxes(WHISPER_HOP / _WHISPER_SAMPLE_RATE, edges[1:-1])
        )
        hertz, corners = (
            np.fft.rfftfreq(WHISPER_N_FFT, 1 / _WHISPER_SAMPLE_RATE),
            zip(edges, edges[1:], edges[2:], strict=False),
        )
        filters = [np.interp(hertz, own, (0, 2 / (own[2] - own[0]), 0)) for own in corners]
        self.filters = np.array(filters, np.float32)

    def compute_features(self, samples: Samples) -> Features:
        padded, window = (
            torch.from_numpy(np.pad(samples, (0, WHISPER_N_FFT))),
            torch.hann_window(WHISPER_N_FFT),
        )
        spectrum = torch.stft(
            padded, WHISPER_N_FFT, WHISPER_HOP, window=window, return_complex=True
        )
        power = spectrum[:, : max(len(samples) // WHISPER_HOP, 1)].abs().square()
        logs = (torch.from_numpy(self.filters) @ power).T.clamp(min=1e-10).log10()
        return (logs.maximum(logs.max() - 8) / 4 + 1).contiguous().numpy()
