"""Acoustic features (log-mel, spectrograms, MFCCs, deltas) and their normalisation (CMVN).

`LogMel` is the default. The `Htk` classes and `normalize_scalar`, `normalize_peak`,
`normalize_local` and `normalize_windowed` reproduce wav2letter, whose features follow HTK.
`normalize_by_speech` ignores however much silence surrounds the speech, and `OnlineCmvn` is causal,
for streaming.
"""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from sonant.audio.io import Samples
from sonant.audio.vad import morphological_opening
from sonant.utils.devices import beside

Features = NDArray[np.float32]
"""The features of one utterance, shaped (T, F): frames by bins."""

DYNAMIC_RANGE = 1e-8
"""The floor of the mel power, relative to the utterance's peak (80 dB)."""
MIN_POWER = 1e-12
"""The absolute floor of the mel power, for when the peak is not known."""
_MIN_HZ = 20.0
_MIN_STD = 1e-3

_FULL_SCALE = 32768
"""HTK computes its features from 16-bit integer samples."""
_PRE_EMPHASIS = 0.97
_LIFTER = 22
_MIN_MEL_FLOOR = 1e-10

_FLOOR_SECONDS = 0.5
"""A level that is sustained for this long counts as background noise."""
_SMOOTHING_FRAMES = 3
_MIN_SNR, _MAX_SNR = 0.6, 4.0
"""The range over which a frame's speech weight grows, in nepers of power (4.3 dB each).

Steady noise stays within `_MIN_SNR` of its own background.
"""
_MIN_WEIGHT = 1e-6
"""The weight of a frame with no speech. If nothing stands out, all frames count equally."""
_PRIOR_VARIANCE = 1.0
"""Added to the variance, so that steady noise is not scaled up to the contrast of speech."""
_PAD_LEVEL = 1e4
"""A level above any real one, which keeps padding out of a minimum."""

_PRIOR_SECONDS, _PRIOR_STD = 1.0, 3.0
"""`OnlineCmvn` starts as if it had seen this much audio, with this standard deviation."""


def mel_filterbank(
    hz: NDArray[np.floating], bins: int, low_hz: float, high_hz: float
) -> tuple[Tensor, NDArray[np.floating]]:
    """Return triangular mel filters (len(hz), bins) evaluated at `hz`, and their centres in Hz."""
    low, high = 2595 * np.log10(1 + np.array([low_hz, high_hz]) / 700)
    edges = 700 * (10 ** (np.linspace(low, high, bins + 2) / 2595) - 1)
    rising = (hz[:, None] - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - hz[:, None]) / (edges[2:] - edges[1:-1])
    return torch.tensor(np.minimum(rising, falling).clip(min=0), dtype=torch.float32), edges[1:-1]


class LogMel:
    """Log-mel filterbank features, from a Hann window and triangular filters of unit height.

    Frame t is centred on sample t · `hop_samples`.
    """

    def __init__(
        self,
        sample_rate: int,
        bins: int,
        window_samples: int,
        hop_samples: int,
        by_speech: bool = False,
    ) -> None:
        """With `by_speech`, `extract_batch` normalises over the speech frames, not over all."""
        self.hop_samples = hop_samples
        self._by_speech = by_speech
        self._frame_seconds = hop_samples / sample_rate
        self.window = torch.hann_window(window_samples)
        self.fft_size = 1 << (window_samples - 1).bit_length()
        padding = self.fft_size - window_samples
        self._padded_window = F.pad(self.window, (padding // 2, padding - padding // 2))
        hz = np.fft.rfftfreq(self.fft_size, 1 / sample_rate)
        self.filters, self.centres_hz = mel_filterbank(hz, bins, _MIN_HZ, sample_rate / 2)

    def __call__(self, samples: Samples) -> Features:
        """Compute (T, F) features relative to the peak sample, so that gain has no effect."""
        peak = max(float(samples.max(initial=0)), -float(samples.min(initial=0)))
        power = self._mel_power(samples, peak or 1.0)
        # A floor keeps digital silence from dominating the utterance's statistics.
        power += np.float32(float(power.max()) * DYNAMIC_RANGE or 1.0)
        return np.log(power, out=power)

    def extract_absolute(self, samples: Samples) -> Features:
        """Compute (T, F) features in which each frame depends only on its own window."""
        return np.log(self._mel_power(samples) + np.float32(MIN_POWER))

    def extract_batch(self, samples: Tensor, is_real: Tensor) -> Tensor:
        """Compute normalised (B, T, F) features for a batch, on any device.

        `samples` (B, N) is padded with zeros. `is_real` (B, T, 1) is false for the frames of
        padding, which are zero in the result.
        """
        peaks = samples.abs().amax(dim=1, keepdim=True)
        padded = F.pad(samples / peaks.where(peaks > 0, 1), [self.fft_size // 2] * 2)
        spectrum = self._stft(padded)
        power = (spectrum.real.square() + spectrum.imag.square()) @ beside(self.filters, padded)
        floors = (power * is_real).amax(dim=(1, 2), keepdim=True) * DYNAMIC_RANGE
        logs = (power + floors.where(floors > 0, 1)).log()
        if self._by_speech:
            return normalize_batch_by_speech(logs, is_real, self._frame_seconds)
        counts = is_real.sum(dim=1, keepdim=True)
        centred = (logs - (logs * is_real).sum(dim=1, keepdim=True) / counts) * is_real
        variances = centred.square().mean(dim=2, keepdim=True).sum(dim=1, keepdim=True) / counts
        return centred / (variances.sqrt() + _MIN_STD)

    def _mel_power(self, samples: Samples, full_scale: float = 1.0) -> Features:
        """Compute the mel power. NumPy is faster for elementwise work, and PyTorch for the FFT."""
        padded = np.zeros(len(samples) + self.fft_size, np.float32)
        np.divide(samples, np.float32(full_scale), out=padded[self.fft_size // 2 :][: len(samples)])
        magnitudes = np.abs(self._stft(torch.from_numpy(padded)).numpy())
        return (torch.from_numpy(np.square(magnitudes, out=magnitudes)) @ self.filters).numpy()

    def _stft(self, padded: Tensor) -> Tensor:  # (…, N) → (…, T, FFT bins)
        frames = padded.unfold(-1, self.fft_size, self.hop_samples)
        spectrum: Tensor = torch.fft.rfft(frames * beside(self._padded_window, padded))
        return spectrum


def normalize_utterance(features: Features) -> Features:
    """Subtract each bin's mean, which is mostly the channel, and scale to unit variance."""
    # These sums take a third of the time of `mean` and `std`.
    centred: Features = features - np.einsum("tf->f", features) / len(features)
    variance = np.einsum("tf,tf->t", centred, centred).sum() / centred.size
    centred /= np.sqrt(variance) + np.float32(_MIN_STD)
    return centred


class HtkSpectrogram:
    """A magnitude spectrogram with pre-emphasis and a Hamming window, as in HTK.

    The audio is padded only if it is shorter than one window.
    """

    def __init__(self, sample_rate: int, window_samples: int, hop_samples: int) -> None:
        self._hop = hop_samples
        self.fft_size = 1 << (window_samples - 1).bit_length()
        self._window = (_FULL_SCALE * np.hamming(window_samples)).astype(np.float32)
        self.freqs_hz = np.fft.rfftfreq(self.fft_size, 1 / sample_rate)

    def __call__(self, samples: Samples) -> Features:
        samples = np.pad(samples, (0, max(len(self._window) - len(samples), 0)))
        frames = sliding_window_view(samples, len(self._window))[:: self._hop]
        windowed = torch.from_numpy(self.emphasize_and_window(frames))
        spectrum = torch.fft.rfft(windowed, self.fft_size)
        return (spectrum.real.square() + spectrum.imag.square()).sqrt().numpy()

    def emphasize_and_window(self, frames: NDArray[Any]) -> NDArray[Any]:
        """Apply pre-emphasis within each of the (T, window) frames, and then the window."""
        emphasised = frames - _PRE_EMPHASIS * np.column_stack([frames[:, :1], frames[:, :-1]])
        return emphasised * self._window


class HtkLogMel:
    """wav2letter's MFSC features: the log of mel-filtered magnitudes, clamped at `floor`."""

    def __init__(
        self, spectrum: HtkSpectrogram, bins: int, low_hz: float, high_hz: float, floor: float
    ):
        self._spectrum, self.floor = spectrum, max(floor, _MIN_MEL_FLOOR)
        self.filters, self.centres_hz = mel_filterbank(spectrum.freqs_hz, bins, low_hz, high_hz)

    def __call__(self, samples: Samples) -> Features:
        energies = torch.from_numpy(self._spectrum(samples)) @ self.filters
        return energies.clamp(min=self.floor).log().numpy()


def mfcc_from_log_mel(log_mel: Features, count: int) -> Features:
    """Compute `count` liftered MFCCs for each frame, with a DCT of the log-mel features."""
    bins, orders = log_mel.shape[1], np.arange(count)
    basis = np.sqrt(2 / bins) * np.cos(np.pi * np.outer(np.arange(bins) + 0.5, orders) / bins)
    lifter = 1 + _LIFTER / 2 * np.sin(np.pi * orders / _LIFTER)
    return np.einsum("tm,mc->tc", log_mel, (basis * lifter).astype(np.float32))


def add_deltas(features: Features, radius: int) -> Features:
    """Append deltas and delta-deltas over `radius` frames on each side. With 0, append nothing."""
    steps, orders = np.arange(-radius, radius + 1, dtype=np.float32), [features]
    for _ in range(2 if radius else 0):
        padded = np.pad(orders[-1], ((radius, radius), (0, 0)), mode="edge")
        windows = sliding_window_view(padded, len(steps), axis=0)
        orders.append(np.einsum("tfk,k->tf", windows, steps / np.square(steps).sum()))
    return np.concatenate(orders, axis=1)


def normalize_scalar(features: Features) -> Features:
    """Normalise by a single mean and variance over all frames and bins."""
    return (features - features.mean()) / np.sqrt(features.var() + np.float32(1e-7))


def normalize_peak(features: Features, threshold: float) -> Features:
    """Subtract the overall mean, and divide by the peak magnitude if that exceeds `threshold`."""
    centred = features - features.mean()
    peak = np.abs(centred).max()
    return centred / peak if peak > threshold else centred


def normalize_local(features: Features, left: int, right: int) -> Features:
    """Normalise each frame over a window from `left` frames before it to `right` after it."""
    frames = np.arange(len(features))
    mean, std = _window_stats(features, frames - left, frames + right + 1)
    return ((features - mean[:, None]) / np.sqrt(std**2 + 1e-7)[:, None]).astype(np.float32)


def normalize_windowed(features: Features, size: int, hop: int, threshold: float) -> Features:
    """Normalise overlapping windows of `size` frames, and average each frame over its windows.

    A window whose standard deviation is not above `threshold` is not scaled.
    """
    starts = np.arange(0, max(len(features) - size, 0) + hop, hop)
    mean, std = _window_stats(features, starts, starts + size)
    scale = 1 / np.where(std > threshold, std, 1)
    sums = np.cumsum([[0, *row] for row in (scale, scale * mean)], axis=1)
    frames = np.arange(len(features))
    first, last = starts.searchsorted(frames - size, "right"), starts.searchsorted(frames, "right")
    factor, shift = (sums[:, last] - sums[:, first]) / (last - first)
    return (features * factor[:, None] - shift[:, None]).astype(np.float32)


def _window_stats(features: Features, starts: NDArray[Any], ends: NDArray[Any]) -> tuple[Any, Any]:
    """Return the mean and standard deviation of all the values in each window of frames."""
    starts, ends = starts.clip(min=0), ends.clip(max=len(features))
    values = features.astype(float)
    cumsums = (np.append(0, (values**power).mean(axis=1).cumsum()) for power in (1, 2))
    mean, square = ((sums[ends] - sums[starts]) / (ends - starts).clip(min=1) for sums in cumsums)
    return mean, np.sqrt((square - mean**2).clip(min=0))


def _floor_radius(frame_seconds: float) -> int:
    return max(round(_FLOOR_SECONDS / frame_seconds / 2), 1)


def normalize_by_speech(features: Features, frame_seconds: float) -> Features:
    """Normalise one utterance over its speech frames, as `normalize_batch_by_speech` does.

    This NumPy version takes a fraction of the time of the tensor version.
    """
    bins = features.shape[1]
    level = features @ np.full(bins, 1 / bins, np.float32)
    window = np.full(_SMOOTHING_FRAMES, 1 / _SMOOTHING_FRAMES, np.float32)
    level = np.convolve(level - level.min(), window)[None]  # This adds a frame at each end.
    silence = np.zeros((1, 1), np.float32)
    snr = level - morphological_opening(level, _floor_radius(frame_seconds), silence)
    weights = np.maximum(np.minimum(snr[0, 1:-1], _MAX_SNR) - _MIN_SNR, _MIN_WEIGHT)
    shares = weights / weights.sum()
    centred: Features = features - shares @ features
    centred /= np.sqrt(np.einsum("tf,tf->t", centred, centred) @ shares / bins + _PRIOR_VARIANCE)
    return centred


def normalize_batch_by_speech(features: Tensor, is_real: Tensor, frame_seconds: float) -> Tensor:
    """Subtract each bin's mean and scale to about unit variance, both measured over speech.

    `features` (B, T, F) holds log spectra. `is_real` (B, T, 1) is false for padding, which is zero
    in the result. This version runs on any device and in exported graphs.
    """
    weights = _speech_weights(features, is_real, frame_seconds)
    shares = weights / weights.sum(dim=1, keepdim=True)
    centred = features - (features * shares).sum(dim=1, keepdim=True)
    variance = (centred.square().mean(dim=2, keepdim=True) * shares).sum(dim=1, keepdim=True)
    return centred * (is_real / (variance + _PRIOR_VARIANCE).sqrt())


def _speech_weights(features: Tensor, is_real: Tensor, frame_seconds: float) -> Tensor:
    """Return (B, T, 1) weights: how far each frame's level is above the background, up to a limit.

    The background is the morphological opening of the level, which is what is left when every peak
    narrower than `_FLOOR_SECONDS` is cut off. It follows steps exactly, so silence, hiss and hum
    get no weight, however loud or long they are.
    """
    radius = _floor_radius(frame_seconds)
    level, is_real = features.mean(dim=2)[:, None], is_real.transpose(1, 2)  # (B, 1, T)
    # Beyond its ends, an utterance is taken to be as quiet as it ever is.
    lowest = level.where(is_real, _PAD_LEVEL).amin(dim=2, keepdim=True)
    level = F.pad((level - lowest) * is_real, [2 * radius + _SMOOTHING_FRAMES // 2] * 2)
    level = F.avg_pool1d(level, _SMOOTHING_FRAMES, 1)
    background = F.max_pool1d(-F.max_pool1d(-level, 2 * radius + 1, 1), 2 * radius + 1, 1)
    snr = (level[:, :, 2 * radius : -2 * radius] - background).clamp(_MIN_SNR, _MAX_SNR)
    weights: Tensor = (snr - _MIN_SNR).clamp(min=_MIN_WEIGHT) * is_real
    return weights.transpose(1, 2)


class OnlineCmvn:
    """Causal mean and variance normalisation, which uses only the frames seen so far.

    The overall level is subtracted from the first frame on. Each bin's own mean, which is mostly
    the channel, is subtracted only as evidence accumulates; otherwise the first sounds would lose
    their spectral shape.
    """

    def __init__(self, frame_seconds: float, log_range: float = np.inf) -> None:
        """Log features are floored at `log_range` below the largest value so far."""
        self.prior_frames = _PRIOR_SECONDS / frame_seconds
        self.log_range = log_range
        self.prior_squares = self.prior_frames * _PRIOR_STD**2
        self._count, self._peak, self._squares = 0, -np.inf, self.prior_squares
        self._sums = np.zeros(1)

    def __call__(self, features: Features) -> Features:
        """Normalise the next (T, F) frames of the stream."""
        if not self._count and len(features) and not np.ptp(features[0]):
            # Leading digital silence would be mistaken for the level, so it is not counted.
            silent = int((np.ptp(features, axis=1) == 0).cumprod().sum())
            return np.concatenate([np.zeros_like(features[:silent]), self(features[silent:])])
        if not len(features):
            return features
        peaks = np.maximum.accumulate(features.max(axis=1, initial=self._peak, keepdims=True))
        values = np.logaddexp(features, peaks - self.log_range).astype(float)
        counts = self._count + np.arange(1, len(values) + 1)[:, None]
        sums = self._sums + values.cumsum(axis=0)
        level = sums.mean(axis=1, keepdims=True) / counts
        values -= (sums + self.prior_frames * level) / (counts + self.prior_frames)
        squares = self._squares + np.square(values).mean(axis=1, keepdims=True).cumsum(axis=0)
        self._count, self._peak, self._squares = counts[-1, 0], peaks[-1, 0], squares[-1, 0]
        self._sums = sums[-1]
        return (values / np.sqrt(squares / (counts + self.prior_frames))).astype(np.float32)
