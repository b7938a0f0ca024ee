"""Mixing channels to mono so that a channel wired the wrong way round cancels nothing.

Channels are averaged. One whose polarity is opposite to the loudest channel's is inverted first.
Polarity is judged in the band of speech, so that a hum or an offset cannot decide it.
"""

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]
Covariance = NDArray[np.float64]  # (..., channels, channels)

_BLOCK_SECONDS = 0.0005  # Differences between sums over this long pass about 300 to 1,500 Hz.
_OPPOSED = -0.3  # A correlation that unrelated channels do not reach over a recording,
_UNMISTAKABLE = 0.9  # and one that microphones set apart do not reach over a second.
_WINDOW_BLOCKS = 2000
_HOP_BLOCKS, _MEMORY = 20, 0.99  # A stream decides every 10 ms, by about its last second.
_OPPOSED_IN_STREAM = -0.5


def mix_to_mono(samples: Samples, rate: int) -> Samples:  # (N, channels) → (N,)
    """A stretch whose polarity plainly differs from the rest, as after an edit, follows its own."""
    block = _block_size(rate)
    if not len(band := _speech_band(samples, rate)):
        return samples.mean(axis=1)
    windows = np.array_split(band, max(len(band) // _WINDOW_BLOCKS, 1))
    covariances = np.stack([_covariance(window) for window in windows])
    total = covariances.sum(axis=0)
    loudest = int(total.diagonal().argmax())
    local = _correlations(covariances, loudest)
    is_inverted = np.where(
        np.abs(local) > _UNMISTAKABLE, local < 0, _correlations(total, loudest) < _OPPOSED
    )
    if not is_inverted.any():
        return samples.mean(axis=1)
    parts = np.split(samples, np.cumsum([block * len(window) for window in windows[:-1]]))
    return np.concatenate([_mixed(*pair) for pair in zip(parts, is_inverted, strict=True)])


class StreamMixer:
    """Mixes samples as they arrive, by those before them. How they are parted changes nothing."""

    def __init__(self, rate: int, channels: int) -> None:
        self.channels, self._rate, self._hop = channels, rate, _HOP_BLOCKS * _block_size(rate)
        self._covariance = np.zeros((channels, channels))
        self._is_inverted = np.zeros(channels, bool)
        self._held: Samples = np.zeros((0, channels), np.float32)  # Less than a hop.

    def __call__(self, samples: Samples) -> Samples:  # (N, channels) → (N,)
        mixed = []
        for part in np.split(samples, range(self._hop - len(self._held), len(samples), self._hop)):
            mixed.append(_mixed(part, self._is_inverted))
            self._held = np.concatenate([self._held, part])
            if len(self._held) == self._hop:
                self._decide()
        return np.concatenate(mixed)

    def _decide(self) -> None:
        band, self._held = _speech_band(self._held, self._rate), self._held[:0]
        self._covariance = _MEMORY * self._covariance + _covariance(band)
        loudest = int(self._covariance.diagonal().argmax())
        # An inverted channel stays so until it agrees with the loudest, so that it cannot flutter.
        was_opposed = self._is_inverted != self._is_inverted[loudest]
        limits = np.where(was_opposed, 0, _OPPOSED_IN_STREAM)
        self._is_inverted = _correlations(self._covariance, loudest) < limits


def _speech_band(samples: Samples, rate: int) -> Samples:  # (N, channels) → (about 2 kHz, channels)
    block, channels = _block_size(rate), samples.shape[1]
    blocks = samples[: len(samples) - len(samples) % block].reshape(-1, block * channels)
    return np.diff(blocks @ np.tile(np.eye(channels, dtype=np.float32), (block, 1)), axis=0)


def _block_size(rate: int) -> int:
    return max(round(_BLOCK_SECONDS * rate), 1)


def _covariance(band: Samples) -> Covariance:
    precise = band.astype(np.float64)
    return precise.T @ precise


def _correlations(covariance: Covariance, channel: int) -> NDArray[np.float64]:
    """Of each channel with this one, or 0 where either is silent."""
    deviations = np.sqrt(covariance.diagonal(axis1=-2, axis2=-1))
    return covariance[..., channel] / (deviations * deviations[..., [channel]]).clip(min=1e-30)


def _mixed(samples: Samples, is_inverted: NDArray[np.bool_]) -> Samples:
    """The first channel keeps its polarity."""
    signs = np.where(is_inverted == is_inverted[0], np.float32(1), np.float32(-1))
    return (samples * signs).mean(axis=1)
