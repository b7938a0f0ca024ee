"""wav2letter's frontends: the power spectrum, MFSC and MFCC."""

from collections.abc import Callable
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features
from sonant.audio.reading import Samples
from sonant.audio.running import Reach
from sonant.audio.spectra import MelBank, Spectrum, cepstra, with_deltas
from sonant.model.frontends.base import AudioFrontend, Frontend, WindowedSettings


class PowerSettings(WindowedSettings):
    """Despite the name, magnitudes."""

    kind: str = "power"

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.kind == "power" and self.normalise == "none":
            raise ValueError("magnitudes are too large to be cached as they are. Normalise them.")
        return self

    def spectrum(self) -> Spectrum:
        return Spectrum(self.sample_rate, self.window, self.hop)

    def build(self) -> Frontend:
        spectrum = self.spectrum()
        return _Computed(self, spectrum, spectrum.hz)


class MfscSettings(PowerSettings):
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

    def bank(self) -> MelBank:
        high_hz = self.high_hz or self.sample_rate / 2
        return MelBank(self.spectrum(), self.bins, self.low_hz, high_hz, self.floor)

    def build(self) -> Frontend:
        bank = self.bank()
        centres = None if self.deltas else bank.centres_hz
        return _Computed(
            self, lambda samples: with_deltas(bank(samples), self.deltas), centres, self.deltas
        )


class MfccSettings(MfscSettings):
    """The liftered cepstrum of `mfsc`."""

    kind: str = "mfcc"
    bins: int = Field(default=20, ge=2, le=512)
    coefficients: int = Field(default=13, ge=1, le=512)
    deltas: int = Field(default=2, ge=0, le=100)

    def build(self) -> Frontend:
        bank, count = self.bank(), self.coefficients
        return _Computed(
            self, lambda one: with_deltas(cepstra(bank(one), count), self.deltas), None, self.deltas
        )


class _Computed(AudioFrontend):
    def __init__(
        self,
        settings: WindowedSettings,
        compute: Callable[[Samples], Features],
        centres_hz: NDArray[np.floating] | None,
        deltas: int = 0,
    ) -> None:
        axes = FeatureAxes(settings.hop / settings.sample_rate, centres_hz)
        super().__init__(settings, compute(np.zeros(1, np.float32)).shape[1], axes)
        self._compute, slopes = compute, 2 * deltas * settings.hop
        self.reach = Reach(settings.hop, slopes, slopes + max(settings.window - settings.hop, 0))

    def features(self, samples: Samples) -> Features:
        return self._compute(samples)
