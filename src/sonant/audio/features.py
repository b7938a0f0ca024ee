"""Log-mel features.

wav2letter's features, which follow HTK, and its ways to normalise them.

Feature normalisation that counts speech, and ignores however much silence surrounds it.

The tensor version serves batches on any device, and exported graphs. The NumPy version gives
the same for one utterance, in a fraction of the time.

Work on a sequence that arrives in parts, with the result that the whole would give.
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
"""(T, F): frames by bins."""

_MIN_HZ, _MIN_STD = 20.0, 1e-3
DYNAMIC_RANGE = 1e-8  # 80 dB.
MIN_POWER = 1e-12


def mel_filterbank(
    hz: NDArray[np.floating], bins: int, low_hz: float, high_hz: float
) -> tuple[torch.Tensor, NDArray[np.floating]]:
    """Their heights at each of `hz`, (frequencies, bins), and their centres."""
    low, high = 2595 * np.log10(1 + np.array([low_hz, high_hz]) / 700)
    edges = 700 * (10 ** (np.linspace(low, high, bins + 2) / 2595) - 1)
    rising = (hz[:, None] - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - hz[:, None]) / (edges[2:] - edges[1:-1])
    return torch.tensor(np.minimum(rising, falling).clip(min=0), dtype=torch.float32), edges[1:-1]


class LogMel:
    """Hann-windowed power in unit-height mel triangles. Frame t is centred on sample t · hop."""

    def __init__(
        self, rate: int, bins: int, window_samples: int, hop_samples: int, by_speech: bool = False
    ) -> None:
        """With `by_speech`, `of_batch` standardises by the speech and not by every frame."""
        self.hop_samples, self._by_speech, self._frame_seconds = (
            hop_samples,
            by_speech,
            hop_samples / rate,
        )
        self.window = torch.hann_window(window_samples)
        self.fft_size = 1 << (window_samples - 1).bit_length()
        spare = self.fft_size - window_samples
        self._padded_window = F.pad(self.window, (spare // 2, spare - spare // 2))
        hz = np.fft.rfftfreq(self.fft_size, 1 / rate)
        self.filters, self.centres_hz = mel_filterbank(hz, bins, _MIN_HZ, rate / 2)

    def __call__(self, samples: Samples) -> Features:
        """The result is relative to the peak sample, so gain makes no difference."""
        peak = max(float(samples.max(initial=0)), -float(samples.min(initial=0)))
        power = self._mel_power(samples, peak or 1.0)
        # A floor keeps digital silence from dominating the utterance's statistics.
        power += np.float32(float(power.max()) * DYNAMIC_RANGE or 1.0)
        return np.log(power, out=power)

    def extract_absolute(self, samples: Samples) -> Features:
        """Each frame depends on its own window alone."""
        return np.log(self._mel_power(samples) + np.float32(MIN_POWER))

    def extract_batch(self, samples: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
        """Standardised, on any device. `samples` (B, N) are zero past their ends, and `is_real`
        (B, T, 1) tells the frames that count. The others come out as zero."""
        peaks = samples.abs().amax(dim=1, keepdim=True)
        power = self._batch_mel_power(
            F.pad(samples / peaks.where(peaks > 0, 1), [self.fft_size // 2] * 2)
        )
        floors = (power * is_real).amax(dim=(1, 2), keepdim=True) * DYNAMIC_RANGE
        logs, counts = (power + floors.where(floors > 0, 1)).log(), is_real.sum(dim=1, keepdim=True)
        if self._by_speech:
            return normalize_batch_by_speech(logs, is_real, self._frame_seconds)
        centred = (logs - (logs * is_real).sum(dim=1, keepdim=True) / counts) * is_real
        variances = centred.square().mean(dim=2, keepdim=True).sum(dim=1, keepdim=True) / counts
        return centred / (variances.sqrt() + _MIN_STD)

    def _mel_power(self, samples: Samples, full_scale: float = 1.0) -> Features:
        """NumPy is the quicker at single elements, and PyTorch at the transform."""
        padded = np.zeros(len(samples) + self.fft_size, np.float32)
        np.divide(samples, np.float32(full_scale), out=padded[self.fft_size // 2 :][: len(samples)])
        magnitudes = np.abs(self._stft(torch.from_numpy(padded)).numpy())
        return (torch.from_numpy(np.square(magnitudes, out=magnitudes)) @ self.filters).numpy()

    def _batch_mel_power(self, padded: torch.Tensor) -> torch.Tensor:
        spectrum = self._stft(padded)
        return (spectrum.real.square() + spectrum.imag.square()) @ beside(self.filters, padded)

    def _stft(self, padded: torch.Tensor) -> torch.Tensor:  # (…, T, FFT bins)
        frames = padded.unfold(-1, self.fft_size, self.hop_samples) * beside(
            self._padded_window, padded
        )
        spectrum: torch.Tensor = torch.fft.rfft(frames)
        return spectrum


def normalize_utterance(features: Features) -> Features:
    """Remove each bin's mean, which is mostly the channel, and scale to unit deviation."""
    # These sums take a third of the time of `mean` and `std`.
    centred: Features = features - np.einsum("tf->f", features) / len(features)
    variance = np.einsum("tf,tf->t", centred, centred).sum() / centred.size
    centred /= np.sqrt(variance) + np.float32(_MIN_STD)
    return centred


_FULL_SCALE, _PRE_EMPHASIS, _LIFTER = 32768, 0.97, 22
_MIN_MEL_FLOOR = 1e-10


class HtkSpectrogram:
    """The magnitudes of Hamming windows, which are not padded unless there would be none."""

    def __init__(self, rate: int, window_samples: int, hop_samples: int) -> None:
        self._hop, self.fft_size = hop_samples, 1 << (window_samples - 1).bit_length()
        self._window = (_FULL_SCALE * np.hamming(window_samples)).astype(np.float32)
        self.freqs_hz = np.fft.rfftfreq(self.fft_size, 1 / rate)

    def __call__(self, samples: Samples) -> Features:
        samples = np.pad(samples, (0, max(len(self._window) - len(samples), 0)))
        frames = sliding_window_view(samples, len(self._window))[:: self._hop]
        spectrum = torch.fft.rfft(
            torch.from_numpy(self.emphasize_and_window(frames)), self.fft_size
        )
        return (spectrum.real.square() + spectrum.imag.square()).sqrt().numpy()

    def emphasize_and_window(self, frames: NDArray[Any]) -> NDArray[Any]:  # (T, window)
        emphasised = frames - _PRE_EMPHASIS * np.column_stack([frames[:, :1], frames[:, :-1]])
        return emphasised * self._window


class HtkLogMel:
    def __init__(
        self, spectrum: HtkSpectrogram, bins: int, low_hz: float, high_hz: float, floor: float
    ):
        self._spectrum, self.floor = spectrum, max(floor, _MIN_MEL_FLOOR)
        self.filters, self.centres_hz = mel_filterbank(spectrum.freqs_hz, bins, low_hz, high_hz)

    def __call__(self, samples: Samples) -> Features:
        energies = torch.from_numpy(self._spectrum(samples)) @ self.filters
        return energies.clamp(min=self.floor).log().numpy()


def mfcc_from_log_mel(log_mel: Features, count: int) -> Features:
    bins, orders = log_mel.shape[1], np.arange(count)
    basis = np.sqrt(2 / bins) * np.cos(np.pi * np.outer(np.arange(bins) + 0.5, orders) / bins)
    lifter = 1 + _LIFTER / 2 * np.sin(np.pi * orders / _LIFTER)
    return np.einsum("tm,mc->tc", log_mel, (basis * lifter).astype(np.float32))


def add_deltas(features: Features, reach: int) -> Features:
    """The features, their slopes over `reach` frames to each side, and the slopes of those."""
    steps, orders = np.arange(-reach, reach + 1, dtype=np.float32), [features]
    for _ in range(2 if reach else 0):
        padded = np.pad(orders[-1], ((reach, reach), (0, 0)), mode="edge")
        windows = sliding_window_view(padded, len(steps), axis=0)
        orders.append(np.einsum("tfk,k->tf", windows, steps / np.square(steps).sum()))
    return np.concatenate(orders, axis=1)


def normalize_scalar(features: Features) -> Features:
    return (features - features.mean()) / np.sqrt(features.var() + np.float32(1e-7))


def normalize_peak(features: Features, threshold: float) -> Features:
    centred = features - features.mean()
    return centred / peak if (peak := np.abs(centred).max()) > threshold else centred


def normalize_local(features: Features, left: int, right: int) -> Features:
    """Each frame by the statistics of all the values from `left` before it to `right` after."""
    frames = np.arange(len(features))
    mean, deviation = _window_stats(features, frames - left, frames + right + 1)
    return ((features - mean[:, None]) / np.sqrt(deviation**2 + 1e-7)[:, None]).astype(np.float32)


def normalize_windowed(features: Features, size: int, hop: int, threshold: float) -> Features:
    """Overlapping windows are standardised, and each frame is the mean of its windows'."""
    starts = np.arange(0, max(len(features) - size, 0) + hop, hop)
    mean, deviation = _window_stats(features, starts, starts + size)
    scale = 1 / np.where(deviation > threshold, deviation, 1)
    sums = np.cumsum([[0, *own] for own in (scale, scale * mean)], axis=1)
    frames = np.arange(len(features))
    first, last = starts.searchsorted(frames - size, "right"), starts.searchsorted(frames, "right")
    factor, shift = (sums[:, last] - sums[:, first]) / (last - first)
    return (features * factor[:, None] - shift[:, None]).astype(np.float32)


def _window_stats(features: Features, starts: NDArray[Any], ends: NDArray[Any]) -> tuple[Any, Any]:
    starts, ends, values = starts.clip(min=0), ends.clip(max=len(features)), features.astype(float)
    sums = (np.append(0, (values**power).mean(axis=1).cumsum()) for power in (1, 2))
    mean, square = ((one[ends] - one[starts]) / (ends - starts).clip(min=1) for one in sums)
    return mean, np.sqrt((square - mean**2).clip(min=0))


_FLOOR_SECONDS = 0.5  # A level that is held for this long is background.
_SMOOTHING_FRAMES = 3
# In nepers of power, which are 4.3 dB. Steady noise stays within the first of its background.
_MIN_SNR, _MAX_SNR = 0.6, 4.0
_MIN_WEIGHT = 1e-6  # If nothing stands out, all frames count alike.
_PRIOR_VARIANCE = 1.0  # Keeps steady noise from being scaled up to the contrast of speech.
_PAD_LEVEL = 1e4


def _floor_radius(frame_seconds: float) -> int:
    return max(round(_FLOOR_SECONDS / frame_seconds / 2), 1)


def normalize_by_speech(
    features: NDArray[np.float32], frame_seconds: float
) -> NDArray[np.float32]:  # (T, F)
    bins = features.shape[1]
    level = features @ np.full(bins, 1 / bins, np.float32)
    window = np.full(_SMOOTHING_FRAMES, 1 / _SMOOTHING_FRAMES, np.float32)
    level = np.convolve(level - level.min(), window)[None]  # This adds a frame at each end.
    rise = level - morphological_opening(
        level, _floor_radius(frame_seconds), np.zeros((1, 1), np.float32)
    )
    weights = np.maximum(np.minimum(rise[0, 1:-1], _MAX_SNR) - _MIN_SNR, _MIN_WEIGHT)
    shares = weights / weights.sum()
    centred: NDArray[np.float32] = features - shares @ features
    centred /= np.sqrt(np.einsum("tf,tf->t", centred, centred) @ shares / bins + _PRIOR_VARIANCE)
    return centred


def normalize_batch_by_speech(
    features: Tensor,  # (B, T, F) log spectra
    is_real: Tensor,  # (B, T, 1), false for padding, which comes out as zero
    frame_seconds: float,
) -> Tensor:
    """Remove each bin's mean and scale to about unit deviation, both measured over speech."""
    weights = _speech_weights(features, is_real, frame_seconds)
    shares = weights / weights.sum(dim=1, keepdim=True)
    centred = features - (features * shares).sum(dim=1, keepdim=True)
    variance = (centred.square().mean(dim=2, keepdim=True) * shares).sum(dim=1, keepdim=True)
    return centred * (is_real / (variance + _PRIOR_VARIANCE).sqrt())


def _speech_weights(features: Tensor, is_real: Tensor, frame_seconds: float) -> Tensor:  # (B, T, 1)
    """How far each frame's level rises above the background, up to a limit.

    The background is the morphological opening of the level: what is left when every peak
    narrower than `_BACKGROUND_SECONDS` is cut off. It follows steps exactly, so silence, hiss and
    hum get no weight, however loud or long they are.
    """
    reach = _floor_radius(frame_seconds)
    level, is_real = features.mean(dim=2)[:, None], is_real.transpose(1, 2)  # (B, 1, T)
    # Beyond its ends, an utterance is taken to be as quiet as it ever is.
    lowest = level.where(is_real, _PAD_LEVEL).amin(dim=2, keepdim=True)
    level = F.pad((level - lowest) * is_real, [2 * reach + _SMOOTHING_FRAMES // 2] * 2)
    level = F.avg_pool1d(level, _SMOOTHING_FRAMES, 1)
    background = F.max_pool1d(-F.max_pool1d(-level, 2 * reach + 1, 1), 2 * reach + 1, 1)
    rise = (level[:, :, 2 * reach : -2 * reach] - background).clamp(_MIN_SNR, _MAX_SNR)
    weights: Tensor = (rise - _MIN_SNR).clamp(min=_MIN_WEIGHT) * is_real
    return weights.transpose(1, 2)


_PRIOR_SECONDS, _PRIOR_STD = 1.0, 3.0


class OnlineCmvn:
    """Normalises each frame by the frames up to it.

    The level is removed from the first frame on. Each bin's own mean, which is mostly the channel,
    is removed only as evidence gathers, or the first sounds would lose their shape.
    """

    def __init__(self, frame_seconds: float, log_range: float = np.inf) -> None:
        """Logarithms are kept within `log_range` of the largest so far."""
        self.prior_frames, self.log_range = _PRIOR_SECONDS / frame_seconds, log_range
        self.prior_squares = self.prior_frames * _PRIOR_STD**2
        self._count, self._peak, self._squares = 0, -np.inf, self.prior_squares
        self._sums = np.zeros(1)

    def __call__(self, features: Features) -> Features:
        if not self._count and len(features) and not np.ptp(features[0]):
            # Digital silence at the start would pass for the level, and so counts for nothing.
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
