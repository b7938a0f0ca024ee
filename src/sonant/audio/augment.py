"""Data augmentation of features: speed perturbation, spectral colouring and SpecAugment.

These work on cached features, so the audio need not be decoded again in every epoch. Augmentations
of the waveform are in `audio/effects`.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, field_validator

from sonant.audio.features import Features
from sonant.utils.schedules import Schedule, ScheduledFloat
from sonant.utils.settings import Component

Rng = np.random.Generator

_DRIFT_SECONDS = 0.4
"""The spacing of the knots of a random tempo curve."""
_NUM_KNOTS = 5
"""The number of knots in a random curve across frequency."""
_NO_DRIFT = np.zeros(2)
"""The log tempos at the knots of a curve that stays constant."""
_NEPERS_PER_STD = 3.0
"""The approximate standard deviation of the log power spectrum of speech."""
_MIN_STD = 1e-3
_MAX_EXPONENT = 80
"""In float32, `exp` overflows a little above this."""


@cache
def _kernels() -> Any:
    from sonant.kernels import audio  # It imports numba, which takes a while.

    return audio


@dataclass(frozen=True)
class FeatureAxes:
    """The time and frequency axes of a frontend's features."""

    frame_seconds: float
    centres_hz: NDArray[np.floating] | None  # (F,), or `None` if the columns are not frequencies
    is_by_speech: bool = False
    """Whether the features were normalised over their speech frames only, not over all frames."""


class Augmentation(Component):
    """A random change to training utterances. Its `kind` defaults to its name in the recipe."""

    probability: ScheduledFloat = 1.0
    """The probability of applying it to an utterance.

    The plan sets it for `colour` and `specaugment`.
    """

    @field_validator("probability")
    @classmethod
    def _check_probability(cls, probability: float | Schedule) -> float | Schedule:
        if isinstance(probability, float) and probability > 1:
            raise ValueError(f"this should be from 0 to 1, not {probability:g}.")
        return probability

    def apply(self, features: Features, axes: FeatureAxes, rng: Rng) -> Features:
        """Return an augmented copy of one utterance's (T, F) features."""
        raise NotImplementedError


class SamplingGrid(NamedTuple):
    """The fractional input position that each output frame and bin is interpolated from.

    A negative position means that the frame or bin is masked to zero.
    """

    frames: NDArray[np.floating]
    bins: NDArray[np.floating]


class GridAugmentation(Augmentation):
    """An augmentation that is a `SamplingGrid`, so it can be applied to a batch on any device."""

    def draw_grid(self, shape: tuple[int, ...], axes: FeatureAxes, rng: Rng) -> SamplingGrid:
        """Draw the grid for features of `shape`, using `rng` exactly as `apply` does."""
        raise NotImplementedError


class SpeedPerturb(GridAugmentation):
    """Speed perturbation, applied to the features.

    Playing audio r times as fast divides its length by r and multiplies its frequencies by r. Here
    the two factors are drawn independently, which gives more variety.
    """

    kind: str = "speed"
    tempo: float = Field(0.25, ge=0, lt=1)
    """The length is divided by a random factor within 1 ± tempo."""
    pitch: float = Field(0.12, ge=0, lt=1)
    """The frequencies are multiplied by a random factor within 1 ± pitch."""
    drift: float = Field(0.0, ge=0, le=1)
    """The standard deviation of the log tempo, as it drifts within an utterance."""
    warp: float = Field(0.0, ge=0, le=0.2)
    """The standard deviation of a smooth frequency warp, as a fraction of the number of bins."""

    def apply(self, features: Features, axes: FeatureAxes, rng: Rng) -> Features:
        return _sample_grid(features, axes, self.draw_grid(features.shape, axes, rng))

    def draw_grid(self, shape: tuple[int, ...], axes: FeatureAxes, rng: Rng) -> SamplingGrid:
        frames, bins = shape
        tempo_change, pitch_change = rng.uniform(-1, 1, size=2).tolist()
        rows = np.empty(max(round(frames / (1 + self.tempo * tempo_change)), 1))
        log_paces = _NO_DRIFT
        if self.drift and len(rows) > 1:
            knots = int(frames * axes.frame_seconds / _DRIFT_SECONDS) + 2
            log_paces = rng.normal(0, self.drift, knots)
        _kernels().positions_at_pace(np.exp(log_paces), frames - 1, rows)
        columns = np.arange(float(bins))
        if axes.centres_hz is not None:
            pitch = 1 + self.pitch * pitch_change
            columns = np.interp(axes.centres_hz / pitch, axes.centres_hz, columns)
            if self.warp:
                columns += _interpolate_knots(rng.normal(0, self.warp * bins, _NUM_KNOTS), bins)
                columns = np.minimum(np.maximum(columns, 0), bins - 1)
        return SamplingGrid(rows, columns)


def _interpolate_knots(knots: NDArray[np.floating], bins: int) -> NDArray[np.floating]:
    """Interpolate each row of evenly spaced `knots` linearly, to `bins` values."""
    return knots @ _knot_weights(knots.shape[-1], bins)


@lru_cache
def _knot_weights(knots: int, bins: int) -> NDArray[np.floating]:  # (knots, bins)
    distances = np.linspace(0, knots - 1, bins) - np.arange(knots)[:, None]
    weights: NDArray[np.floating] = (1 - np.abs(distances)).clip(min=0)
    return weights


def _sample_grid(features: Features, axes: FeatureAxes, grid: SamplingGrid) -> Features:
    """Interpolate linearly between frames, and then between bins if they are frequencies."""
    features = np.ascontiguousarray(features, np.float32)
    stretched = np.empty((len(grid.frames), features.shape[1]), np.float32)
    _kernels().interpolate_frames(features, grid.frames, stretched)
    if axes.centres_hz is None:
        return stretched
    shifted = np.empty_like(stretched)
    _kernels().interpolate_bins(stretched, grid.bins, shifted)
    return shifted


class SpectralColoring(Augmentation):
    """Simulates another room and microphone, by adding noise and a smooth gain to each bin."""

    kind: str = "colour"
    noise: float = Field(0.5, ge=0, le=1)
    """The probability of adding a noise floor, which masks the quieter parts."""
    contrast: float = Field(0.15, ge=0, le=1)
    """The standard deviation of each bin's gain and offset, which vary smoothly with frequency."""

    def apply(self, features: Features, axes: FeatureAxes, rng: Rng) -> Features:
        if axes.centres_hz is None:
            return features
        features = np.ascontiguousarray(features, np.float32)
        knots = rng.standard_normal((3, _NUM_KNOTS + 1))
        curves = _interpolate_knots(knots, features.shape[1]).astype(np.float32)
        noise_shape, gains, offsets = curves
        all_frames = np.ones(len(features), bool)
        overall = _FeatureStats.measure(features, all_frames)
        gains = 1 + self.contrast * gains
        offsets = self.contrast * overall.global_std * offsets
        if not (rng.random() < self.noise and overall.global_std > _MIN_STD):
            return _scale_and_shift(features, gains, offsets)

        noisy = _add_noise(features, overall, noise_shape, rng)
        # Restore the means and the standard deviation. Measuring them over the louder frames
        # approximates `normalize_by_speech`, which takes several times as long.
        if axes.is_by_speech:
            levels = np.einsum("tf->t", features)
            is_loud = levels >= min(levels.sum() / len(levels), levels.max())
            target = _FeatureStats.measure(features, is_loud)
            actual = _FeatureStats.measure(noisy, is_loud)
            scale = target.std / (actual.std + _MIN_STD)
        else:
            target, actual = overall, _FeatureStats.measure(noisy, all_frames)
            scale = target.global_std / (actual.std + _MIN_STD)
        offsets += gains * (target.means - scale * actual.means)
        return _scale_and_shift(noisy, gains * scale, offsets)


class _FeatureStats(NamedTuple):
    """The statistics of a subset of an utterance's frames."""

    means: NDArray[np.float32]  # (F,)
    std: float
    """The standard deviation of all the values, each taken from the mean of its own bin."""
    global_std: float
    """The standard deviation of all the values from their common mean."""

    @classmethod
    def measure(cls, features: Features, is_counted: NDArray[np.bool_]) -> "_FeatureStats":
        means, squares = np.zeros(features.shape[1]), np.zeros(features.shape[1])
        std, global_std = _kernels().moments(features, is_counted, means, squares)
        return cls(means.astype(np.float32), std, global_std)


def _add_noise(
    features: Features, stats: _FeatureStats, noise_shape: NDArray[np.float32], rng: Rng
) -> Features:
    """Add noise in the power domain to the mean-subtracted features, and return the log of the sum.

    The noise level of each bin follows `noise_shape` (F,), with uniform jitter in every frame.
    """
    jitter = rng.random(features.shape, np.float32)
    # The floor, and the jitter's range of 0.7, are in standard deviations of the features.
    floor = rng.uniform(-1.85, -0.35) + 0.35 * noise_shape
    nepers = np.full(len(noise_shape), _NEPERS_PER_STD, np.float32)
    noise = _scale_and_shift(jitter, 0.7 * nepers, floor * nepers)
    nepers /= stats.global_std
    powers = _scale_and_shift(features, nepers, -stats.means * nepers)
    # NumPy's exp and log use vector instructions, and those in a compiled loop would not.
    np.exp(np.minimum(powers, _MAX_EXPONENT, out=powers), out=powers)
    powers += np.exp(noise, out=noise)
    return np.log(powers, out=powers)


def _scale_and_shift(
    features: Features, gains: NDArray[np.float32], offsets: NDArray[np.float32]
) -> Features:
    scaled = np.empty_like(features)
    _kernels().scale_and_shift(features, gains, offsets, scaled)
    return scaled


class SpecAugment(GridAugmentation):
    """SpecAugment, which masks random frequency bands and time spans (Park et al., 2019)."""

    kind: str = "specaugment"
    frequency_masks: NonNegativeInt = 2
    """The number of frequency masks in each utterance."""
    frequency_share: float = Field(0.1, ge=0, le=1)
    """The maximum width of a frequency mask, as a fraction of the bins."""
    time_masks: NonNegativeInt = 0
    """A fixed number of time masks in each utterance, added to those that depend on its length."""
    time_masks_per_second: NonNegativeFloat = 1.5
    """The average number of time masks for each second of audio."""
    time_seconds: NonNegativeFloat = 0.15
    """The maximum length of a time mask, in seconds."""
    time_share: float = Field(0.2, ge=0, le=1)
    """The maximum length of a time mask as a fraction of the utterance, to spare short words."""

    def apply(self, features: Features, axes: FeatureAxes, rng: Rng) -> Features:
        freq_masks, time_masks = self._draw_masks(features.shape, axes, rng)
        masked = features.copy()
        for mask in freq_masks:
            masked[:, mask] = 0
        for mask in time_masks:
            masked[mask] = 0
        return masked

    def draw_grid(self, shape: tuple[int, ...], axes: FeatureAxes, rng: Rng) -> SamplingGrid:
        freq_masks, time_masks = self._draw_masks(shape, axes, rng)
        return SamplingGrid(_mask_axis(shape[0], time_masks), _mask_axis(shape[1], freq_masks))

    def _draw_masks(
        self, shape: tuple[int, ...], axes: FeatureAxes, rng: Rng
    ) -> tuple[list[slice], list[slice]]:
        """Draw the frequency masks and the time masks."""
        frames, bins = shape
        freq_masks = _random_slices(bins, self.frequency_masks, bins * self.frequency_share, rng)
        count = int(frames * axes.frame_seconds * self.time_masks_per_second + rng.random())
        max_width = min(self.time_seconds / axes.frame_seconds, frames * self.time_share)
        return freq_masks, _random_slices(frames, self.time_masks + count, max_width, rng)


def _random_slices(length: int, count: int, max_width: float, rng: Rng) -> list[slice]:
    slices = []
    for width_draw, start_draw in rng.random((count, 2)).tolist():
        width = int(width_draw * (int(max_width) + 1))
        start = int(start_draw * (length - width + 1))
        slices.append(slice(start, start + width))
    return slices


def _mask_axis(length: int, masks: list[slice]) -> NDArray[np.floating]:
    """Return the positions along one axis of a `SamplingGrid`, with -1 inside the masks."""
    positions = np.arange(float(length))
    for mask in masks:
        positions[mask] = -1
    return positions
