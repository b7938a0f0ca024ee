"""Augmentation of features. Working on cached features spares decoding audio every epoch."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, field_validator

from sonant.audio.features import Features
from sonant.utils.schedules import Schedule, ScheduledFloat
from sonant.utils.settings import Component

_DRIFT_SECONDS, _NUM_KNOTS = (
    0.4,
    5,
)  # Between the turns of a curve in time; those of one in frequency.
_NO_DRIFT = np.zeros(2)
_NEPERS_PER_STD = 3.0  # Roughly, in the log spectrum of speech.
_MIN_STD = 1e-3
_MAX_EXPONENT = 80  # In float32, exp overflows soon after this.


@cache
def _kernels() -> Any:
    from sonant.kernels import audio  # It imports numba, which takes a while.

    return audio


@dataclass(frozen=True)
class FeatureAxes:
    """What the rows and columns of a frontend's features mean."""

    frame_seconds: float
    centres_hz: NDArray[np.floating] | None  # (F,), or `None` if the columns are not frequencies
    is_by_speech: bool = False
    """Whether the features are normalised by their speech, and not by all their frames."""


class Augmentation(Component):
    """A change to training utterances. Its name is its kind, unless it gives another."""

    probability: ScheduledFloat = 1.0
    """For each utterance. The plan sets it for `colour` and `specaugment`."""

    @field_validator("probability")
    @classmethod
    def _check_probability(cls, probability: float | Schedule) -> float | Schedule:
        if isinstance(probability, float) and probability > 1:
            raise ValueError(f"this should be from 0 to 1, not {probability:g}.")
        return probability

    def apply(self, features: Features, axes: FeatureAxes, rng: np.random.Generator) -> Features:
        """A changed copy of one utterance's features."""
        raise NotImplementedError


class SamplingGrid(NamedTuple):
    """Where each new frame and bin is read, between the old ones. Below 0 means that it is zero."""

    frames: NDArray[np.floating]
    bins: NDArray[np.floating]


class GridAugmentation(Augmentation):
    """One that can also be done to a whole batch at once, on any device, by `reread`."""

    def draw_grid(
        self, shape: tuple[int, ...], axes: FeatureAxes, rng: np.random.Generator
    ) -> SamplingGrid:
        """With the same draws as `apply` makes."""
        raise NotImplementedError


class SpeedPerturb(GridAugmentation):
    """Speed perturbation. Playing audio r times as fast divides its length by r and
    multiplies its frequencies by r; the two are drawn apart here, which gives more variety."""

    kind: str = "speed"
    tempo: float = Field(0.25, ge=0, lt=1)
    """Length is divided by a factor within 1 ± tempo."""
    pitch: float = Field(0.12, ge=0, lt=1)
    """Frequencies are multiplied by a factor within 1 ± pitch."""
    drift: float = Field(0.0, ge=0, le=1)
    """The deviation of the log of the tempo, as it wanders within an utterance."""
    warp: float = Field(0.0, ge=0, le=0.2)
    """The deviation of an uneven shift of the bins, as a share of them."""

    def apply(self, features: Features, axes: FeatureAxes, rng: np.random.Generator) -> Features:
        return _sample_grid(features, axes, self.draw_grid(features.shape, axes, rng))

    def draw_grid(
        self, shape: tuple[int, ...], axes: FeatureAxes, rng: np.random.Generator
    ) -> SamplingGrid:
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
    """Straight lines between evenly spaced knots, for each row of `knots`."""
    return knots @ _knot_weights(knots.shape[-1], bins)


@lru_cache
def _knot_weights(knots: int, bins: int) -> NDArray[np.floating]:  # (knots, bins)
    distances = np.linspace(0, knots - 1, bins) - np.arange(knots)[:, None]
    weights: NDArray[np.floating] = (1 - np.abs(distances)).clip(min=0)
    return weights


def _sample_grid(features: Features, axes: FeatureAxes, places: SamplingGrid) -> Features:
    """Linear interpolation between frames, and then between bins if they are frequencies."""
    stretched = np.empty((len(places.frames), features.shape[1]), np.float32)
    _kernels().interpolate_frames(
        np.ascontiguousarray(features, np.float32), places.frames, stretched
    )
    if axes.centres_hz is None:
        return stretched
    _kernels().interpolate_bins(stretched, places.bins, shifted := np.empty_like(stretched))
    return shifted


class SpectralColoring(Augmentation):
    """Another room and microphone, as normalised log spectra show them."""

    kind: str = "colour"
    noise: float = Field(0.5, ge=0, le=1)
    """The chance that noise buries the quieter parts."""
    contrast: float = Field(0.15, ge=0, le=1)
    """The deviation of each bin's gain and offset, which vary smoothly."""

    def apply(self, features: Features, axes: FeatureAxes, rng: np.random.Generator) -> Features:
        if axes.centres_hz is None:
            return features
        features = np.ascontiguousarray(features, np.float32)
        knots = rng.standard_normal((3, _NUM_KNOTS + 1))
        shape, gains, offsets = _interpolate_knots(knots, features.shape[1]).astype(np.float32)
        overall = _FeatureStats.measure(features, every_frame := np.ones(len(features), bool))
        gains, offsets = 1 + self.contrast * gains, self.contrast * overall.global_std * offsets
        if not (rng.random() < self.noise and overall.global_std > _MIN_STD):
            return _scale_and_shift(features, gains, offsets)

        noisy = _add_noise(features, overall, shape, rng)
        # The means and the deviation are put back. Measuring them over the louder frames stands in
        # for normalising by the speech again, which takes several times as long.
        if axes.is_by_speech:
            levels = np.einsum("tf->t", features)
            is_loud = levels >= min(levels.sum() / len(levels), levels.max())
            wanted, found = (
                _FeatureStats.measure(features, is_loud),
                _FeatureStats.measure(noisy, is_loud),
            )
            scale = wanted.std / (found.std + _MIN_STD)
        else:
            wanted, found = overall, _FeatureStats.measure(noisy, every_frame)
            scale = wanted.global_std / (found.std + _MIN_STD)
        offsets += gains * (wanted.means - scale * found.means)
        return _scale_and_shift(noisy, gains * scale, offsets)


class _FeatureStats(NamedTuple):
    """The statistics of some of an utterance's frames."""

    means: NDArray[np.float32]  # (F,)
    std: float
    """Of all the values, each from the mean of its bin."""
    global_std: float
    """The deviation of all the values from their one mean."""

    @classmethod
    def measure(cls, features: Features, is_counted: NDArray[np.bool_]) -> "_FeatureStats":
        means, squares = np.zeros(features.shape[1]), np.zeros(features.shape[1])
        deviation, spread = _kernels().moments(features, is_counted, means, squares)
        return cls(means.astype(np.float32), deviation, spread)


def _add_noise(
    features: Features, moments: _FeatureStats, shape: NDArray[np.float32], rng: np.random.Generator
) -> Features:
    """The log of the sum of two powers: the features', less their means, and that of grainy noise
    whose level in each bin follows `shape`."""
    grain = rng.random(features.shape, np.float32)
    floor = rng.uniform(-1.85, -0.35) + 0.35 * shape  # In deviations, as the grain's 0.7 is.
    nepers = np.full(len(shape), _NEPERS_PER_STD, np.float32)
    noise = _scale_and_shift(grain, 0.7 * nepers, floor * nepers)
    nepers /= moments.global_std
    powers = _scale_and_shift(features, nepers, -moments.means * nepers)
    # NumPy's exp and log use vector instructions, and those in a compiled loop would not.
    np.exp(np.minimum(powers, _MAX_EXPONENT, out=powers), out=powers)
    powers += np.exp(noise, out=noise)
    return np.log(powers, out=powers)


def _scale_and_shift(
    features: Features, gains: NDArray[np.float32], offsets: NDArray[np.float32]
) -> Features:
    _kernels().scale_and_shift(features, gains, offsets, scaled := np.empty_like(features))
    return scaled


class SpecAugment(GridAugmentation):
    """Zeroes bands of bins and stretches of frames (Park et al., 2019)."""

    kind: str = "specaugment"
    frequency_masks: NonNegativeInt = 2
    frequency_share: float = Field(0.1, ge=0, le=1)
    """The widest band, as a share of the bins."""
    time_masks: NonNegativeInt = 0
    """For any utterance, besides those for its length."""
    time_masks_per_second: NonNegativeFloat = 1.5
    time_seconds: NonNegativeFloat = 0.15
    """The longest stretch."""
    time_share: float = Field(0.2, ge=0, le=1)
    """No stretch covers more of the utterance than this, so a short word survives."""

    def apply(self, features: Features, axes: FeatureAxes, rng: np.random.Generator) -> Features:
        masked, (bands, stretches) = features.copy(), self._draw_masks(features.shape, axes, rng)
        for band in bands:
            masked[:, band] = 0
        for stretch in stretches:
            masked[stretch] = 0
        return masked

    def draw_grid(
        self, shape: tuple[int, ...], axes: FeatureAxes, rng: np.random.Generator
    ) -> SamplingGrid:
        (frames, bins), (bands, stretches) = shape, self._draw_masks(shape, axes, rng)
        return SamplingGrid(_masked_positions(frames, stretches), _masked_positions(bins, bands))

    def _draw_masks(
        self, shape: tuple[int, ...], axes: FeatureAxes, rng: np.random.Generator
    ) -> tuple[list[slice], list[slice]]:
        """The bands of bins and the stretches of frames."""
        frames, bins = shape
        bands = _random_slices(bins, self.frequency_masks, bins * self.frequency_share, rng)
        count = int(frames * axes.frame_seconds * self.time_masks_per_second + rng.random())
        widest = min(self.time_seconds / axes.frame_seconds, frames * self.time_share)
        return bands, _random_slices(frames, self.time_masks + count, widest, rng)


def _random_slices(length: int, count: int, widest: float, rng: np.random.Generator) -> list[slice]:
    slices = []
    for size, place in rng.random((count, 2)).tolist():
        width = int(size * (int(widest) + 1))
        start = int(place * (length - width + 1))
        slices.append(slice(start, start + width))
    return slices


def _masked_positions(length: int, gaps: list[slice]) -> NDArray[np.floating]:
    places = np.arange(float(length))
    for gap in gaps:
        places[gap] = -1
    return places
