"""Augmentation of features. Working on cached features spares decoding audio every epoch."""

from dataclasses import dataclass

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


class Speed(Augmentation):
    """Speed perturbation. Playing audio r times as fast divides its length by r and
    multiplies its frequencies by r; the two are drawn apart here, which gives more variety."""

    kind: str = "speed"
    tempo: float = Field(0.25, ge=0, lt=1)
    """Length is divided by a factor within 1 ± tempo."""
    pitch: float = Field(0.12, ge=0, lt=1)
    """Frequencies are multiplied by a factor within 1 ± pitch."""

    def apply(self, features: Features, axes: FeatureAxes, rng: np.random.Generator) -> Features:
        tempo, pitch = 1 + rng.uniform(-1, 1, size=2) * (self.tempo, self.pitch)
        return change_speed(features, axes, tempo, pitch)


def change_speed(features: Features, axes: FeatureAxes, tempo: float, pitch: float) -> Features:
    frames, bins = features.shape
    count = max(round(frames / tempo), 1)
    rows = np.arange(count) * ((frames - 1) / max(count - 1, 1))
    stretched = _rows_at(features, rows)
    if axes.centres_hz is None:
        return stretched
    columns = np.interp(axes.centres_hz / pitch, axes.centres_hz, np.arange(bins))
    return _rows_at(stretched.T, columns).T


def _rows_at(array: Features, positions: NDArray[np.floating]) -> Features:
    """Linear interpolation between rows."""
    below = positions.astype(np.intp)
    lower, upper = array[below], array.take(below + 1, axis=0, mode="clip")
    upper -= lower
    upper *= (positions - below).astype(np.float32)[:, None]
    upper += lower
    return upper


class SpecAugment(Augmentation):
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
        masked = features.copy()
        frames, bins = masked.shape
        _zero_rows(masked.T, self.frequency_masks, bins * self.frequency_share, rng)
        count = int(frames * axes.frame_seconds * self.time_masks_per_second + rng.random())
        widest = min(self.time_seconds / axes.frame_seconds, frames * self.time_share)
        _zero_rows(masked, self.time_masks + count, widest, rng)
        return masked


def _zero_rows(array: Features, count: int, widest: float, rng: np.random.Generator) -> None:
    for size, place in rng.random((count, 2)).tolist():
        width = int(size * (int(widest) + 1))
        start = int(place * (len(array) - width + 1))
        array[start : start + width] = 0
