"""The fixed half of each frontend, which is NumPy elsewhere, as tensor operations on one
utterance. The filters and windows are the frontend's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.audio.features import DYNAMIC_RANGE, LEAST_POWER, LogMel
from sonant.audio.spectra import cepstra
from sonant.errors import SonantError
from sonant.model.frontends import whisper
from sonant.model.frontends.base import AudioFrontend, WindowedSettings
from sonant.model.frontends.classic import MfccSettings, MfscSettings, PowerSettings
from sonant.model.frontends.logmel import LogMelSettings
from sonant.model.frontends.waveform import Waveform

_LONGEST_WINDOW = 8192  # Its transform is a matrix of 270 MB.

Compute = Callable[[Tensor], Tensor]


class Extractor(nn.Module):
    """Samples (N,) or (N, C) → features (T, F), not yet normalised."""

    def __init__(self, frontend: AudioFrontend) -> None:
        super().__init__()
        settings = frontend.settings
        if isinstance(settings, WindowedSettings) and settings.window > _LONGEST_WINDOW:
            raise SonantError(
                f"model.frontend: a graph takes windows of at most {_LONGEST_WINDOW:,} samples. "
                "Train with a shorter window_seconds."
            )
        self._compute: Compute
        if isinstance(settings, LogMelSettings):
            self._compute = _log_mel(settings)
        elif isinstance(settings, PowerSettings):
            self._compute = _classic(settings)
        elif isinstance(frontend, whisper.WhisperFeatures):
            self._compute = _whisper(frontend)
        elif isinstance(frontend, Waveform):
            self._compute = lambda samples: samples[:, None]
        else:
            raise SonantError(
                f"model.frontend: the {settings.kind} frontend has no form as a graph. "
                "Train with a built-in one, such as logmel, or run the model with sonant.load."
            )

    def forward(self, samples: Tensor) -> Tensor:
        channels = [samples] if samples.ndim == 1 else samples.unbind(1)
        return torch.cat([self._compute(one) for one in channels], dim=1)


def count_of(x: Tensor) -> Tensor:
    """Its length, as a tensor, which a trace can compare with others."""
    return torch.full((), x.size(0), dtype=torch.long)


def lengthened(x: Tensor, least: int) -> Tensor:
    """With zeros after it, if it is shorter."""
    return torch.cat([x, x.new_zeros(least, *x.shape[1:])])[: count_of(x).clamp(min=least)]


def _power(shaping: NDArray[Any], fft_size: int, hop: int) -> Compute:
    """The spectrum of each window's product with `shaping`. Runtimes have slow FFTs, or none."""
    waves = np.fft.rfft(shaping.astype(float), fft_size)
    real, imaginary = (torch.tensor(one, dtype=torch.float32) for one in (waves.real, waves.imag))

    def compute(samples: Tensor) -> Tensor:
        windows = samples.unfold(0, len(shaping), hop)
        return (windows @ real).square() + (windows @ imaginary).square()

    return compute


def _log_mel(settings: LogMelSettings) -> Compute:
    mel = LogMel(settings.sample_rate, settings.bins, settings.window, settings.hop)
    power = _power(np.diag(mel.window.numpy()), mel.fft_size, settings.hop)
    before = mel.fft_size // 2 - (mel.fft_size - settings.window) // 2

    def energies(samples: Tensor) -> Tensor:
        return power(F.pad(samples, (before, settings.window - before))) @ mel.filters

    def relative(samples: Tensor) -> Tensor:
        own = energies(samples / _or_one(samples.abs().max()))
        return (own + _or_one(own.max() * DYNAMIC_RANGE)).log()

    def absolute(samples: Tensor) -> Tensor:
        return (energies(samples) + LEAST_POWER).log()

    return absolute if settings.normalise == "running" else relative


def _or_one(x: Tensor) -> Tensor:
    return x.where(x > 0, 1)


def _classic(settings: PowerSettings) -> Compute:
    spectrum = settings.spectrum()
    power = _power(spectrum.shaped(np.eye(settings.window)), spectrum.fft_size, settings.hop)
    steps: list[Compute] = [partial(lengthened, least=settings.window), power, torch.sqrt]
    if isinstance(settings, MfscSettings):
        bank = settings.bank()
        steps.append(lambda x: (x @ bank.filters).clamp(min=bank.floor).log())
        if isinstance(settings, MfccSettings):
            basis = torch.tensor(cepstra(np.eye(settings.bins, dtype="f"), settings.coefficients))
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
    places, weights = places.clamp(min=0).minimum(count_of(features) - 1), steps.float()[:, None]
    for _ in range(2):
        orders.append((orders[-1][places] * weights).sum(dim=1) / weights.square().sum())
    return torch.cat(orders, dim=1)


def _whisper(frontend: whisper.WhisperFeatures) -> Compute:
    size, hop, filters = whisper.WINDOW, whisper.HOP, torch.tensor(frontend.filters.T)
    power = _power(np.diag(torch.hann_window(size).numpy()), size, hop)

    def compute(samples: Tensor) -> Tensor:
        padded = F.pad(samples, (0, size))
        own = power(torch.cat([padded[torch.arange(size // 2, 0, -1)], padded]))
        logs = (own[: (count_of(samples) // hop).clamp(min=1)] @ filters).clamp(min=1e-10).log10()
        return logs.maximum(logs.max() - 8) / 4 + 1

    return compute
