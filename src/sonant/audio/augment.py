"""Augmentation of features. Working on cached features spares decoding audio every epoch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, field_validator

from sonant.audio.features import Features
from sonant.schedules import Schedule, Scheduled
from sonant.settings import Component


@dataclass(frozen=True)
class FeatureAxes:
    """What the rows and columns of a frontend's features mean."""

    frame_seconds: float
    centres_hz: NDArray[np.floating] | None  # (F,), or `None` if the columns are not frequencies


class Augmentation(Component):
    probability: Scheduled = 1.0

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

    def apply(self, features: Features, axes: FeatureAxes, rng: np.random.Generator) -> Features:
        return change_speed(features, axes, *self._factors(rng))

    def places(self, shape: tuple[int, ...], axes: FeatureAxes, rng: np.random.Generator) -> Places:
        return _at_speed(shape, axes, *self._factors(rng))

    def _factors(self, rng: np.random.Generator) -> NDArray[np.float64]:
        return 1 + rng.uniform(-1, 1, size=2) * (self.tempo, self.pitch)


def change_speed(features: Features, axes: FeatureAxes, tempo: float, pitch: float) -> Features:
    rows, columns = _at_speed(features.shape, axes, tempo, pitch)
    stretched = _rows_at(features, rows)
    return stretched if axes.centres_hz is None else _rows_at(stretched.T, columns).T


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
