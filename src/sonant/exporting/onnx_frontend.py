"""The fixed half of each frontend, which is NumPy elsewhere, as tensor operations on one
utterance. The filters and windows are the frontend's own.

A frontend's ways to normalise features, as tensor operations on one utterance.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.audio.features import (
    DYNAMIC_RANGE,
    MIN_POWER,
    LogMel,
    mfcc_from_log_mel,
    normalize_batch_by_speech,
)
from sonant.model.frontends import spectral
from sonant.model.frontends.base import AudioFrontend, SpectralSettings
from sonant.model.frontends.spectral import (
    LogMelSettings,
    MfccSettings,
    MfscSettings,
    PowerSpectrumSettings,
)
from sonant.model.frontends.waveform import WaveformFrontend
from sonant.utils.errors import SonantError

_MAX_WINDOW_SAMPLES = 8192  # Its transform is a matrix of 270 MB.

TensorFn = Callable[[Tensor], Tensor]


class TraceableFrontend(nn.Module):
    """Samples (N,) or (N, C) → features (T, F), not yet normalised."""

    def __init__(self, frontend: AudioFrontend) -> None:
        super().__init__()
        settings = frontend.settings
        if isinstance(settings, SpectralSettings) and settings.window_samples > _MAX_WINDOW_SAMPLES:
            raise SonantError(
                f"model.frontend: a graph takes windows of at most {_MAX_WINDOW_SAMPLES:,} samples. "  # noqa: E501
                "Train with a shorter window_seconds."
            )
        self._compute: TensorFn
        if isinstance(settings, LogMelSettings):
            self._compute = _make_log_mel(settings)
        elif isinstance(settings, PowerSpectrumSettings):
            self._compute = _make_classic_features(settings)
        elif isinstance(frontend, spectral.WhisperFrontend):
            self._compute = _make_whisper_features(frontend)
        elif isinstance(frontend, WaveformFrontend):
            self._compute = lambda samples: samples[:, None]
        else:
            raise SonantError(
                f"model.frontend: the {settings.kind} frontend has no form as a graph. "
                "Train with a built-in one, such as logmel, or run the model with sonant.load."
            )

    def forward(self, samples: Tensor) -> Tensor:
        channels = [samples] if samples.ndim == 1 else samples.unbind(1)
        return torch.cat([self._compute(one) for one in channels], dim=1)


def traced_len(x: Tensor) -> Tensor:
    """Its length, as a tensor, which a trace can compare with others."""
    return torch.full((), x.size(0), dtype=torch.long)


def pad_to_length(x: Tensor, least: int) -> Tensor:
    """With zeros after it, if it is shorter."""
    return torch.cat([x, x.new_zeros(least, *x.shape[1:])])[: traced_len(x).clamp(min=least)]


def _make_power_spectrum(shaping: NDArray[Any], fft_size: int, hop: int) -> TensorFn:
    """The spectrum of each window's product with `shaping`. Runtimes have slow FFTs, or none."""
    waves = np.fft.rfft(shaping.astype(float), fft_size)
    real, imaginary = (torch.tensor(one, dtype=torch.float32) for one in (waves.real, waves.imag))

    def compute(samples: Tensor) -> Tensor:
        windows = samples.unfold(0, len(shaping), hop)
        return (windows @ real).square() + (windows @ imaginary).square()

    return compute


def _make_log_mel(settings: LogMelSettings) -> TensorFn:
    mel = LogMel(settings.sample_rate, settings.bins, settings.window_samples, settings.hop_samples)
    power = _make_power_spectrum(np.diag(mel.window.numpy()), mel.fft_size, settings.hop_samples)
    before = mel.fft_size // 2 - (mel.fft_size - settings.window_samples) // 2

    def energies(samples: Tensor) -> Tensor:
        return power(F.pad(samples, (before, settings.window_samples - before))) @ mel.filters

    def relative(samples: Tensor) -> Tensor:
        own = energies(samples / _positive_or_one(samples.abs().max()))
        return (own + _positive_or_one(own.max() * DYNAMIC_RANGE)).log()

    def absolute(samples: Tensor) -> Tensor:
        return (energies(samples) + MIN_POWER).log()

    return absolute if settings.normalise == "running" else relative


def _positive_or_one(x: Tensor) -> Tensor:
    return x.where(x > 0, 1)


def _make_classic_features(settings: PowerSpectrumSettings) -> TensorFn:
    spectrum = settings.spectrum()
    power = _make_power_spectrum(
        spectrum.emphasize_and_window(np.eye(settings.window_samples)),
        spectrum.fft_size,
        settings.hop_samples,
    )
    steps: list[TensorFn] = [
        partial(pad_to_length, least=settings.window_samples),
        power,
        torch.sqrt,
    ]
    if isinstance(settings, MfscSettings):
        bank = settings.mel_filterbank()
        steps.append(lambda x: (x @ bank.filters).clamp(min=bank.floor).log())
        if isinstance(settings, MfccSettings):
            basis = torch.tensor(
                mfcc_from_log_mel(np.eye(settings.bins, dtype="f"), settings.coefficients)
            )
            steps.append(lambda x: x @ basis)
        if settings.deltas:
            steps.append(partial(_with_deltas, reach=settings.deltas))

    def compute(x: Tensor) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return compute


def _with_deltas(features: Tensor, reach: int) -> Tensor:
    steps, orders = torch.arange(-reach, reach + 1), [features]
    places = torch.arange(features.size(0))[:, None] + steps
    places, weights = places.clamp(min=0).minimum(traced_len(features) - 1), steps.float()[:, None]
    for _ in range(2):
        orders.append((orders[-1][places] * weights).sum(dim=1) / weights.square().sum())
    return torch.cat(orders, dim=1)


def _make_whisper_features(frontend: spectral.WhisperFrontend) -> TensorFn:
    size, hop, filters = (
        spectral.WHISPER_N_FFT,
        spectral.WHISPER_HOP,
        torch.tensor(frontend.filters.T),
    )
    power = _make_power_spectrum(np.diag(torch.hann_window(size).numpy()), size, hop)

    def compute(samples: Tensor) -> Tensor:
        padded = F.pad(samples, (0, size))
        own = power(torch.cat([padded[torch.arange(size // 2, 0, -1)], padded]))
        logs = (own[: (traced_len(samples) // hop).clamp(min=1)] @ filters).clamp(min=1e-10).log10()
        return logs.maximum(logs.max() - 8) / 4 + 1

    return compute


_NEG_INF = -1e30
_MAX_FRAMES = 1 << 24  # Nearly two days, at the usual hop.


class RunningNormStats(NamedTuple):
    """What the running normaliser knows after each frame. Before any, it is all zeros."""

    frames: Tensor  # (T, 1), those since the first sound
    peak: Tensor  # (T, 1)
    sums: Tensor  # (T, F)
    squares: Tensor  # (T, 1)

    @classmethod
    def zeros(cls, bins: int) -> "RunningNormStats":
        return cls(*(torch.zeros(1, size, dtype=torch.double) for size in (1, 1, bins, 1)))


def normalize_features(frontend: AudioFrontend, features: Tensor) -> Tensor:  # (T, F)
    x = features.double()  # A sum over many samples needs the bits.
    match frontend.settings.normalise:
        case "speech":
            is_real = torch.ones_like(features[None, :, :1], dtype=torch.bool)
            return normalize_batch_by_speech(features[None], is_real, frontend.axes.frame_seconds)[
                0
            ]
        case "bins":
            x = x - x.mean(dim=0)
            x = x / (x.square().mean().sqrt() + 1e-3)
        case "utterance":
            x = x - x.mean()
            x = x / (x.square().mean() + 1e-7).sqrt()
        case "peak":
            x = x - x.mean()
            x = x / (peak := x.abs().max()).where(peak > frontend.MIN_SCALE, 1)
        case "local":
            (left, right), frames = frontend.context_frames(), torch.arange(x.size(0))
            mean, variance = _span_moments(x, frames - left, frames + right + 1)
            x = (x - mean[:, None]) / (variance[:, None] + 1e-7).sqrt()
        case "windows":
            x = _normalize_windows(x, *frontend.context_frames(), frontend.MIN_SCALE)
        case "running":
            return normalize_running(
                frontend, features, RunningNormStats.zeros(int(x.size(1))), _MAX_FRAMES
            )[0]
    return x.float()


def normalize_running(
    frontend: AudioFrontend, features: Tensor, before: RunningNormStats, most_frames: int
) -> tuple[Tensor, RunningNormStats]:
    own, x = frontend.running_normalizer(), features.double()
    top = x.amax(dim=1, keepdim=True)
    is_sound = before.frames + (top > x.amin(dim=1, keepdim=True)).double().cumsum(0) > 0
    frames = before.frames + is_sound.double().cumsum(0)
    peak = top.where(is_sound, _NEG_INF).maximum(before.peak.where(before.frames > 0, _NEG_INF))
    times = torch.arange(x.size(0))
    for power in range(most_frames.bit_length()):  # ONNX has no cumulative maximum.
        peak = peak.maximum(peak[(times - (1 << power)).clamp(min=0)])
    x = (x.logaddexp(peak - own.log_range) if own.log_range < torch.inf else x).where(is_sound, 0)
    sums = before.sums + x.cumsum(0)
    level = sums.mean(dim=1, keepdim=True) / frames.where(is_sound, 1)
    x = x - (sums + own.prior_frames * level) / (frames + own.prior_frames)
    squares = before.squares + x.square().mean(dim=1, keepdim=True).cumsum(0)
    x = x / ((own.prior_squares + squares) / (frames + own.prior_frames)).sqrt()
    return x.float(), RunningNormStats(frames, peak, sums, squares)


def _normalize_windows(x: Tensor, size: int, hop: int, threshold: float) -> Tensor:
    count = ((traced_len(x) - size).clamp(min=0) + hop - 1) // hop + 1
    starts, frames = hop * torch.arange(count), torch.arange(x.size(0))  # type: ignore[call-overload]
    mean, variance = _span_moments(x, starts, starts + size)
    scale = 1 / variance.sqrt().where(variance > threshold**2, 1)
    first, last = (frames - size) // hop + 1, frames // hop + 1
    factor, shift = (_span_means(one, first, last)[:, None] for one in (scale, scale * mean))
    return x * factor - shift


def _span_moments(x: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    mean, square = (_span_means(one.mean(dim=1), starts, ends) for one in (x, x.square()))
    return mean, (variance := square - mean.square()).where(variance > 0, 0)


def _span_means(values: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Of so much of each span as exists."""
    starts, ends = starts.clamp(min=0), ends.minimum(traced_len(values))
    sums = F.pad(values.cumsum(0), (1, 0))
    return (sums[ends] - sums[starts]) / (ends - starts).clamp(min=1)
