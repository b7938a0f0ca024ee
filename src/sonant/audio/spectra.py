"""wav2letter's features, which follow HTK, and its ways to normalise them."""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sonant.audio.features import Features, mel_triangles
from sonant.audio.reading import Samples

_FULL_SCALE, _PRE_EMPHASIS, _LIFTER = 32768, 0.97, 22
_LEAST = 1e-10


class Spectrum:
    """The magnitudes of Hamming windows, which are not padded unless there would be none."""

    def __init__(self, rate: int, window_samples: int, hop_samples: int) -> None:
        self._hop, self.fft_size = hop_samples, 1 << (window_samples - 1).bit_length()
        self._window = (_FULL_SCALE * np.hamming(window_samples)).astype(np.float32)
        self.hz = np.fft.rfftfreq(self.fft_size, 1 / rate)

    def __call__(self, samples: Samples) -> Features:
        samples = np.pad(samples, (0, max(len(self._window) - len(samples), 0)))
        frames = sliding_window_view(samples, len(self._window))[:: self._hop]
        spectrum = torch.fft.rfft(torch.from_numpy(self.shaped(frames)), self.fft_size)
        return (spectrum.real.square() + spectrum.imag.square()).sqrt().numpy()

    def shaped(self, frames: NDArray[Any]) -> NDArray[Any]:  # (T, window)
        emphasised = frames - _PRE_EMPHASIS * np.column_stack([frames[:, :1], frames[:, :-1]])
        return emphasised * self._window


class MelBank:
    def __init__(self, spectrum: Spectrum, bins: int, low_hz: float, high_hz: float, floor: float):
        self._spectrum, self.floor = spectrum, max(floor, _LEAST)
        self.filters, self.centres_hz = mel_triangles(spectrum.hz, bins, low_hz, high_hz)

    def __call__(self, samples: Samples) -> Features:
        energies = torch.from_numpy(self._spectrum(samples)) @ self.filters
        return energies.clamp(min=self.floor).log().numpy()


def cepstra(log_mel: Features, count: int) -> Features:
    bins, orders = log_mel.shape[1], np.arange(count)
    basis = np.sqrt(2 / bins) * np.cos(np.pi * np.outer(np.arange(bins) + 0.5, orders) / bins)
    lifter = 1 + _LIFTER / 2 * np.sin(np.pi * orders / _LIFTER)
    return np.einsum("tm,mc->tc", log_mel, (basis * lifter).astype(np.float32))


def with_deltas(features: Features, reach: int) -> Features:
    """The features, their slopes over `reach` frames to each side, and the slopes of those."""
    steps, orders = np.arange(-reach, reach + 1, dtype=np.float32), [features]
    for _ in range(2 if reach else 0):
        padded = np.pad(orders[-1], ((reach, reach), (0, 0)), mode="edge")
        windows = sliding_window_view(padded, len(steps), axis=0)
        orders.append(np.einsum("tfk,k->tf", windows, steps / np.square(steps).sum()))
    return np.concatenate(orders, axis=1)


def by_utterance(features: Features) -> Features:
    return (features - features.mean()) / np.sqrt(features.var() + np.float32(1e-7))


def by_peak(features: Features, threshold: float) -> Features:
    centred = features - features.mean()
    return centred / peak if (peak := np.abs(centred).max()) > threshold else centred


def by_context(features: Features, left: int, right: int) -> Features:
    """Each frame by the statistics of all the values from `left` before it to `right` after."""
    frames = np.arange(len(features))
    mean, deviation = _moments(features, frames - left, frames + right + 1)
    return ((features - mean[:, None]) / np.sqrt(deviation**2 + 1e-7)[:, None]).astype(np.float32)


def by_windows(features: Features, size: int, hop: int, threshold: float) -> Features:
    """Overlapping windows are standardised, and each frame is the mean of its windows'."""
    starts = np.arange(0, max(len(features) - size, 0) + hop, hop)
    mean, deviation = _moments(features, starts, starts + size)
    scale = 1 / np.where(deviation > threshold, deviation, 1)
    sums = np.cumsum([[0, *own] for own in (scale, scale * mean)], axis=1)
    frames = np.arange(len(features))
    first, last = starts.searchsorted(frames - size, "right"), starts.searchsorted(frames, "right")
    factor, shift = (sums[:, last] - sums[:, first]) / (last - first)
    return (features * factor[:, None] - shift[:, None]).astype(np.float32)


def _moments(features: Features, starts: NDArray[Any], ends: NDArray[Any]) -> tuple[Any, Any]:
    starts, ends, values = starts.clip(min=0), ends.clip(max=len(features)), features.astype(float)
    sums = (np.append(0, (values**power).mean(axis=1).cumsum()) for power in (1, 2))
    mean, square = ((one[ends] - one[starts]) / (ends - starts).clip(min=1) for one in sums)
    return mean, np.sqrt((square - mean**2).clip(min=0))
