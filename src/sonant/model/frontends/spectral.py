"""The spectral frontends compute features from a short-time Fourier transform.

They are log-mel filterbanks (the default), Whisper's variant of them, and wav2letter's power
spectrum, MFSC and MFCC.

Each has its features twice: `compute_features` for training and inference, and
`traceable_features`, in the operations that ONNX has, for export.
"""

import math
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor
from torch.nn import functional as F

from sonant.audio import features as dsp
from sonant.audio.augment import FeatureAxes
from sonant.audio.features import Features
from sonant.audio.io import Samples
from sonant.audio.streaming import ReceptiveField
from sonant.model.frontends import base
from sonant.model.frontends.base import AudioFrontend, Frontend, TensorFn, traced_len
from sonant.utils.errors import SonantError
from sonant.utils.settings import RawConfig

_WHISPER_FFT = 400
_WHISPER_HOP = 160
_WHISPER_SAMPLE_RATE = 16_000
# Slaney's mel scale is linear below a knee, and logarithmic above it.
_KNEE_HZ, _KNEE_MELS = 1000, 15
_MELS_PER_NEPER = 27 / np.log(6.4)
_MAX_EXPORT_WINDOW = 8192  # Samples. The DFT of such a window is a matrix of 270 MB.


class LogMelSettings(base.SpectralSettings):
    """Log-mel filterbank features (fbank): the log of the power in each mel bin."""

    kind: str = "logmel"
    bins: int = Field(default=40, ge=8, le=512)
    """The number of mel bins."""
    normalise: base.Normalization = "bins"
    """How each utterance's features are normalised. Training chooses `speech`, which takes the
    mean and variance of the speech alone, so that silence does not affect them."""

    def audio_defaults(self, sample_rate: int, encoder_accepts_waveform: bool) -> RawConfig:
        return {"sample_rate": sample_rate, "normalise": "speech"}

    def build(self) -> Frontend:
        return LogMelFrontend(self)


class LogMelFrontend(AudioFrontend):
    """Computes log-mel features, relative to the utterance's peak unless the model streams."""

    settings: LogMelSettings

    def __init__(self, settings: LogMelSettings) -> None:
        window, hop = settings.window_samples, settings.hop_samples
        by_speech = settings.normalise == "speech"
        mel = dsp.LogMel(settings.sample_rate, settings.bins, window, hop, by_speech)
        axes = FeatureAxes(hop / settings.sample_rate, mel.centres_hz)
        super().__init__(settings, settings.bins, axes)
        self._mel = mel
        self._is_absolute = settings.normalise == "running"
        if settings.normalise in ("speech", "bins") and settings.channels == 1:
            self.batch_extractor = mel
        self.receptive_field = ReceptiveField(hop, window // 2 + 1, max(window // 2 - hop, 0))

    def compute_features(self, samples: Samples) -> Features:
        return self._mel.extract_absolute(samples) if self._is_absolute else self._mel(samples)

    def running_normalizer(self) -> dsp.OnlineCmvn:
        return dsp.OnlineCmvn(self.axes.frame_seconds, -math.log(dsp.DYNAMIC_RANGE))

    def traceable_features(self) -> TensorFn:
        mel, window = self._mel, self.settings.window_samples
        _check_export_window(window)
        power = traceable_power(
            np.diag(mel.window.numpy()), mel.fft_size, self.settings.hop_samples
        )
        left = mel.fft_size // 2 - (mel.fft_size - window) // 2

        def mel_power(samples: Tensor) -> Tensor:
            return power(F.pad(samples, (left, window - left))) @ mel.filters

        def relative(samples: Tensor) -> Tensor:
            energies = mel_power(samples / _positive_or_one(samples.abs().max()))
            return (energies + _positive_or_one(energies.max() * dsp.DYNAMIC_RANGE)).log()

        def absolute(samples: Tensor) -> Tensor:
            return (mel_power(samples) + dsp.MIN_POWER).log()

        return absolute if self._is_absolute else relative


class PowerSpectrumSettings(base.SpectralSettings):
    """wav2letter's power spectrum, which despite its name is the magnitude of the FFT."""

    kind: str = "power"

    @model_validator(mode="after")
    def _check_normalized(self) -> Self:
        if self.kind == "power" and self.normalise == "none":
            raise ValueError("magnitudes are too large to be cached as they are. Normalise them.")
        return self

    def spectrum(self) -> dsp.HtkSpectrogram:
        """Return the function from samples to FFT magnitudes."""
        return dsp.HtkSpectrogram(self.sample_rate, self.window_samples, self.hop_samples)

    def build(self) -> Frontend:
        return HtkFrontend(self)


class MfscSettings(PowerSpectrumSettings):
    """wav2letter's MFSC features: the log of the FFT magnitudes in each mel bin."""

    kind: str = "mfsc"
    bins: int = Field(default=40, ge=2, le=512)
    """The number of mel bins."""
    low_hz: NonNegativeFloat = 0.0
    """The lower edge of the mel filterbank, in Hz."""
    high_hz: PositiveFloat | None = None
    """The upper edge of the mel filterbank, in Hz. By default, half the sample rate."""
    floor: NonNegativeFloat = 1.0
    """The least value of a bin before its logarithm is taken, on the scale of 16-bit samples."""
    deltas: int = Field(default=0, ge=0, le=100)
    """Append deltas and delta-deltas, computed over this many frames to each side. 0 for none."""

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if not self.low_hz < (self.high_hz or self.sample_rate / 2) <= self.sample_rate / 2:
            raise ValueError("low_hz must be below high_hz, and that at most half the rate.")
        return self

    def mel_filterbank(self) -> dsp.HtkLogMel:
        """Return the function from samples to log mel magnitudes."""
        high_hz = self.high_hz or self.sample_rate / 2
        return dsp.HtkLogMel(self.spectrum(), self.bins, self.low_hz, high_hz, self.floor)

    def build(self) -> Frontend:
        return HtkFrontend(self, self.mel_filterbank(), deltas=self.deltas)


class MfccSettings(MfscSettings):
    """wav2letter's MFCC features: the liftered cepstrum of `mfsc`."""

    kind: str = "mfcc"
    bins: int = Field(default=20, ge=2, le=512)
    """The number of mel bins."""
    coefficients: int = Field(default=13, ge=1, le=512)
    """The number of cepstral coefficients."""
    deltas: int = Field(default=2, ge=0, le=100)
    """Append deltas and delta-deltas, computed over this many frames to each side. 0 for none."""

    def build(self) -> Frontend:
        return HtkFrontend(self, self.mel_filterbank(), self.coefficients, self.deltas)


class HtkFrontend(AudioFrontend):
    """HTK-style features: FFT magnitudes, then optionally a mel filterbank, a DCT and deltas."""

    def __init__(
        self,
        settings: PowerSpectrumSettings,
        filterbank: dsp.HtkLogMel | None = None,
        cepstra: int = 0,
        deltas: int = 0,
    ) -> None:
        self._spectrum, self._filterbank = settings.spectrum(), filterbank
        self._cepstra, self._deltas = cepstra, deltas
        self._window, self._hop = settings.window_samples, settings.hop_samples
        centres_hz = filterbank.centres_hz if filterbank else self._spectrum.freqs_hz
        is_spectrum = not (cepstra or deltas)
        axes = FeatureAxes(self._hop / settings.sample_rate, centres_hz if is_spectrum else None)
        super().__init__(settings, self.compute_features(np.zeros(1, np.float32)).shape[1], axes)
        context = 2 * deltas * self._hop
        overhang = max(self._window - self._hop, 0)
        self.receptive_field = ReceptiveField(self._hop, context, context + overhang)

    def compute_features(self, samples: Samples) -> Features:
        if not self._filterbank:
            return self._spectrum(samples)
        features = self._filterbank(samples)
        if self._cepstra:
            features = dsp.mfcc_from_log_mel(features, self._cepstra)
        return dsp.add_deltas(features, self._deltas)

    def traceable_features(self) -> TensorFn:
        _check_export_window(self._window)
        shaping = self._spectrum.emphasize_and_window(np.eye(self._window))
        power = traceable_power(shaping, self._spectrum.fft_size, self._hop)
        bank, dct = self._filterbank, None
        if bank and self._cepstra:
            identity = np.eye(bank.filters.shape[1], dtype=np.float32)
            dct = torch.tensor(dsp.mfcc_from_log_mel(identity, self._cepstra))

        def compute(samples: Tensor) -> Tensor:
            x = power(base.pad_to_length(samples, self._window)).sqrt()
            if bank:
                x = (x @ bank.filters).clamp(min=bank.floor).log()
            if dct is not None:
                x = x @ dct
            return _traceable_deltas(x, self._deltas) if self._deltas else x

        return compute


class WhisperFrontendSettings(base.AudioFrontendSettings):
    """Whisper's log-mel features, without its padding to 30 seconds."""

    kind: str = "whisper"
    sample_rate: Literal[16_000] = 16_000
    """Whisper reads audio at 16,000 Hz only."""
    channels: Literal[1] = 1
    """Whisper reads one channel only."""
    normalise: Literal["none"] = "none"
    """Whisper scales its features in a fixed way, so they are not normalised further."""
    bins: int = Field(default=80, ge=2, le=128)
    """The number of mel bins."""

    def build(self) -> Frontend:
        return WhisperFrontend(self)


class WhisperFrontend(AudioFrontend):
    """Computes Whisper's log-mel features, with triangular filters on Slaney's mel scale."""

    def __init__(self, settings: WhisperFrontendSettings) -> None:
        top_mel = _KNEE_MELS + _MELS_PER_NEPER * np.log(_WHISPER_SAMPLE_RATE / 2 / _KNEE_HZ)
        mels = np.linspace(-_KNEE_MELS, top_mel - _KNEE_MELS, settings.bins + 2)  # From the knee.
        edges = _KNEE_HZ * np.where(mels < 0, 1 + mels / _KNEE_MELS, np.exp(mels / _MELS_PER_NEPER))
        axes = FeatureAxes(_WHISPER_HOP / _WHISPER_SAMPLE_RATE, edges[1:-1])
        super().__init__(settings, settings.bins, axes)
        freqs_hz = np.fft.rfftfreq(_WHISPER_FFT, 1 / _WHISPER_SAMPLE_RATE)
        filters = [
            np.interp(freqs_hz, (low, centre, high), (0, 2 / (high - low), 0))
            for low, centre, high in zip(edges, edges[1:], edges[2:], strict=False)
        ]
        self.filters = np.array(filters, np.float32)  # (bins, FFT bins)

    def compute_features(self, samples: Samples) -> Features:
        padded = torch.from_numpy(np.pad(samples, (0, _WHISPER_FFT)))
        window = torch.hann_window(_WHISPER_FFT)
        stft = torch.stft(padded, _WHISPER_FFT, _WHISPER_HOP, window=window, return_complex=True)
        power = stft[:, : max(len(samples) // _WHISPER_HOP, 1)].abs().square()
        return _whisper_log((torch.from_numpy(self.filters) @ power).T).contiguous().numpy()

    def traceable_features(self) -> TensorFn:
        window = torch.hann_window(_WHISPER_FFT).numpy()
        power = traceable_power(np.diag(window), _WHISPER_FFT, _WHISPER_HOP)
        filters = torch.tensor(self.filters.T)

        def compute(samples: Tensor) -> Tensor:
            padded = F.pad(samples, (0, _WHISPER_FFT))
            reflection = padded[torch.arange(_WHISPER_FFT // 2, 0, -1)]
            num_frames = (traced_len(samples) // _WHISPER_HOP).clamp(min=1)
            return _whisper_log(power(torch.cat([reflection, padded]))[:num_frames] @ filters)

        return compute


def _whisper_log(mel_power: Tensor) -> Tensor:
    """Take the logarithm, keep the top 80 dB, and scale that to about [-1, 1], as Whisper does."""
    log_mel = mel_power.clamp(min=1e-10).log10()
    return log_mel.maximum(log_mel.max() - 8) / 4 + 1


def _check_export_window(window_samples: int) -> None:
    if window_samples > _MAX_EXPORT_WINDOW:
        raise SonantError(
            f"model.frontend: a graph takes windows of at most {_MAX_EXPORT_WINDOW:,} samples. "
            "Train with a shorter window_seconds."
        )


def traceable_power(shaping: NDArray[Any], fft_size: int, hop: int) -> TensorFn:
    """Return a function from samples (N,) to their power spectrogram (T, fft_size / 2 + 1).

    Each frame is multiplied by the matrix `shaping`, which holds the window and any pre-emphasis.
    The DFT is a matrix product too, because ONNX runtimes have slow FFTs, or none.
    """
    dft = np.fft.rfft(shaping.astype(float), fft_size)
    real, imaginary = (torch.tensor(part, dtype=torch.float32) for part in (dft.real, dft.imag))

    def compute(samples: Tensor) -> Tensor:
        frames = samples.unfold(0, len(shaping), hop)
        return (frames @ real).square() + (frames @ imaginary).square()

    return compute


def _traceable_deltas(features: Tensor, context: int) -> Tensor:  # (T, F) → (T, 3F)
    """Append deltas and delta-deltas, by regression over `context` frames to each side."""
    offsets = torch.arange(-context, context + 1)
    neighbours = torch.arange(features.size(0))[:, None] + offsets
    neighbours = neighbours.clamp(min=0).minimum(traced_len(features) - 1)
    weights = offsets.float()[:, None]
    orders = [features]
    for _ in range(2):
        orders.append((orders[-1][neighbours] * weights).sum(dim=1) / weights.square().sum())
    return torch.cat(orders, dim=1)


def _positive_or_one(x: Tensor) -> Tensor:
    return x.where(x > 0, 1)
