"""Augmentation of features. Working on cached features spares decoding audio every epoch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, field_validator

from sonant.audio.features import Features, standardise
from sonant.schedules import Schedule, Scheduled
from sonant.settings import Component

_DRIFT_SECONDS, _KNOTS = 0.4, 5  # Between the turns of a curve in time; those of one in frequency.


@dataclass(frozen=True)
class FeatureAxes:
    """What the rows and columns of a frontend's features mean."""

    frame_seconds: float
    centres_hz: NDArray[np.floating] | None  # (F,), or `None` if the columns are not frequencies
    is_by_speech: bool = False
    """Whether the features are normalised by their speech, and not by all their frames."""


class Augmentation(Component):
    """A change to training utterances. Its name is its kind, unless it gives another."""

    probability: Scheduled = 1.0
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


class Places(NamedTuple):
    """Where each new frame and bin is read, between the old ones. Below 0 means that it is zero."""

    rows: NDArray[np.floating]
    columns: NDArray[np.floating]


class Rereading(Augmentation):
    """One that can also be done to a whole batch at once, on any device, by `reread`."""

    def places(self, shape: tuple[int, ...], axes: FeatureAxes, rng: np.random.Generator) -> Places:
        """With the same draws as `apply` makes."""
        raise NotImplementedError


class Speed(Rereading):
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
        return _read_at(features, axes, self.places(features.shape, axes, rng))

    def places(self, shape: tuple[int, ...], axes: FeatureAxes, rng: np.random.Generator) -> Places:
        tempo, pitch = 1 + rng.uniform(-1, 1, size=2) * (self.tempo, self.pitch)
        (rows, columns), (frames, bins) = _at_speed(shape, axes, tempo, pitch), shape
        if self.drift and len(rows) > 1:
            knots = rng.normal(0, self.drift, int(frames * axes.frame_seconds / _DRIFT_SECONDS) + 2)
            passed = _through(np.exp(knots), len(rows)).cumsum()
            rows = np.minimum(
                (passed - passed[0]) * (rows[-1] / (passed[-1] - passed[0])), frames - 1
            )
        if self.warp and axes.centres_hz is not None:
            shifts = _through(rng.normal(0, self.warp * bins, _KNOTS), bins)
            columns = (columns + shifts).clip(0, bins - 1)
        return Places(rows, columns)


def _through(knots: NDArray[np.floating], count: int) -> NDArray[np.floating]:
    """Straight lines between evenly spaced knots."""
    places = np.arange(count) * ((len(knots) - 1) / max(count - 1, 1))
    return np.interp(places, np.arange(len(knots)), knots)


def _read_at(features: Features, axes: FeatureAxes, places: Places) -> Features:
    stretched = _rows_at(features, places.rows)
    return stretched if axes.centres_hz is None else _rows_at(stretched.T, places.columns).T


def _at_speed(shape: tuple[int, ...], axes: FeatureAxes, tempo: float, pitch: float) -> Places:
    frames, bins = shape
    count, columns = max(round(frames / tempo), 1), np.arange(float(bins))
    if axes.centres_hz is not None:
        columns = np.interp(axes.centres_hz / pitch, axes.centres_hz, columns)
    return Places(np.arange(count) * ((frames - 1) / max(count - 1, 1)), columns)


def _rows_at(array: Features, positions: NDArray[np.floating]) -> Features:
    """Linear interpolation between rows."""
    below = positions.astype(np.intp)
    lower, upper = array[below], array.take(below + 1, axis=0, mode="clip")
    upper -= lower
    upper *= (positions - below).astype(np.float32)[:, None]
    upper += lower
    return upper


class Colour(Augmentation):
    """Another room and microphone, as normalised log spectra show them."""

    kind: str = "colour"
    noise: float = Field(0.5, ge=0, le=1)
    """The chance that noise buries the quieter parts."""
    contrast: float = Field(0.15, ge=0, le=1)
    """The deviation of each bin's gain and offset, which vary smoothly."""

    def apply(self, features: Features, axes: FeatureAxes, rng: np.random.Generator) -> Features:
        if axes.centres_hz is None:
            return features
        spread, knots = features.std(), rng.standard_normal((3, _KNOTS + 1))
        shape, gain, offset = (_through(one, features.shape[1]).astype(np.float32) for one in knots)
        if rng.random() < self.noise and spread > 1e-3:
            mean, grain = features.mean(axis=0), rng.random(features.shape, np.float32)
            floor = rng.uniform(-1.85, -0.35) + 0.35 * shape + 0.7 * grain
            # A deviation is about three nepers, and powers add.
            powers = np.exp(((features - mean) * (3 / spread)).clip(max=80)) + np.exp(3 * floor)
            if axes.is_by_speech:
                features = _matched_in_speech(np.log(powers), features)
            else:
                features = standardise(np.log(powers)) * spread + mean
        return features * (1 + self.contrast * gain) + self.contrast * spread * offset


def _matched_in_speech(changed: Features, original: Features) -> Features:
    """`changed`, with the original's means and deviation over the louder frames. This stands in for
    normalising by the speech again, which takes several times as long."""
    levels = original.sum(axis=1)
    is_loud = levels >= min(levels.mean(), levels.max())
    before, after = original[is_loud], changed[is_loud]
    mean, wanted = after.mean(axis=0), before.mean(axis=0)
    scale = (before - wanted).std() / ((after - mean).std() + np.float32(1e-3))
    return (changed - mean) * scale + wanted


class SpecAugment(Rereading):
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
        masked, (rows, columns) = features.copy(), self.places(features.shape, axes, rng)
        masked[rows < 0], masked[:, columns < 0] = 0, 0
        return masked

    def places(self, shape: tuple[int, ...], axes: FeatureAxes, rng: np.random.Generator) -> Places:
        frames, bins = shape
        columns = _with_gaps(bins, self.frequency_masks, bins * self.frequency_share, rng)
        count = int(frames * axes.frame_seconds * self.time_masks_per_second + rng.random())
        widest = min(self.time_seconds / axes.frame_seconds, frames * self.time_share)
        return Places(_with_gaps(frames, self.time_masks + count, widest, rng), columns)


def _with_gaps(
    length: int, count: int, widest: float, rng: np.random.Generator
) -> NDArray[np.floating]:
    places = np.arange(float(length))
    for size, place in rng.random((count, 2)).tolist():
        width = int(size * (int(widest) + 1))
        start = int(place * (length - width + 1))
        places[start : start + width] = -1
    return places
