"""Energy-based voice activity detection (VAD) for complete recordings.

It tells sound from pauses. It makes no attempt to tell speech from other sounds, which is the
model's job. Levels are judged only against their surroundings, so neither the gain of a recording
nor the loudness of its hiss or hum makes any difference. The VAD for live audio is in
`audio/streaming`.

Time is counted in steps of 10 ms.
"""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray

from sonant.audio.io import Samples

Levels = NDArray[np.float32]
Mask = NDArray[np.bool_]
StepSpan = tuple[int, int]
"""A start and an exclusive end, in steps."""

STEP_SECONDS = 0.01
_MIN_POWER = 1e-16
_DIGITAL_SILENCE_DB = -140.0
_LOW_BAND_BLOCKS = 20
"""The blocks in a step. Differences between their sums pass about 300 to 1,500 Hz."""
_MIN_SNR_DB = np.array([[3.0], [6.0]], np.float32)
"""Steady noise stays this close to its floor, in the high band and in the narrower low band."""
_CLEAR_SNR_DB = 12.0
"""A level this far above the noise floor always stands out."""
_CLEAR_FRACTION = 0.3
"""In noisy audio, a level stands out at this fraction of the way from the floor to the peak."""
_TAIL_DB = 35.0
"""A level this far below a nearby sound is an echo or a breath."""
_LOUDEST_DB = 3.0
"""A level this close to the peak counts as the loudest."""
_SLOPE_DB = 9.0
"""An onset or a decay changes the level by more than this on both sides of a step."""
_MIN_NOISE_STEPS = 25
"""No speech sound is steady for this many steps."""
_PITCH_HZ = 70, 500
_APERIODICITY = 0.25
"""YIN's threshold on the normalised difference function."""
_SMOOTH_STEPS, _FLOOR_STEPS, _WIDE_STEPS, _TAIL_STEPS, _SLOPE_STEPS = 2, 75, 150, 50, 12
"""The radii of the windows for smoothing, the noise floor, nearby peaks, tails and slopes."""


@dataclass(frozen=True)
class EnergyVad:
    """The energy of each step of a recording, and the decisions that follow from it.

    Levels are in dB and shaped (2, T), with a high band in row 0 and a low band in row 1.
    """

    step_levels: Levels
    """The level of each step on its own."""
    levels: Levels
    """The levels smoothed over 50 ms."""
    noise_floor: Levels
    """What is left of `levels` when every peak shorter than 1.5 s is cut off.

    This morphological opening follows a sudden change exactly, as from a quiet room to loud hiss.
    """

    @classmethod
    def from_samples(cls, samples: Samples, step: int) -> "EnergyVad":
        """Measure `samples` in steps of `step` samples.

        There must be at least five whole steps. A final partial step is ignored.
        """
        steps = samples[: len(samples) - len(samples) % step].reshape(-1, step)
        block = max(step // _LOW_BAND_BLOCKS, 1)
        # A matrix product would wake the BLAS library's threads for a long recording.
        sums = np.einsum("ij->i", steps[:, : step - step % block].reshape(-1, block))
        low = (sums / np.float32(block)).reshape(len(steps), -1)
        powers = np.array([_diff_power(steps), _diff_power(low)])
        width = 2 * _SMOOTH_STEPS + 1
        shifted = [powers[:, i : i + len(steps) + 1 - width] for i in range(width)]
        smooth = reduce(np.add, shifted) / width
        levels = 10 * np.log10(_pad(smooth, _SMOOTH_STEPS, smooth[:, :1], smooth[:, -1:]))
        # Beyond its ends, a recording is taken to be as quiet as it ever is.
        background = morphological_opening(levels, _FLOOR_STEPS, levels.min(axis=1, keepdims=True))
        return cls(10 * np.log10(powers), levels, background)

    @cached_property
    def snr_db(self) -> Levels:
        """The height of `levels` above the noise floor."""
        return self.levels - self.noise_floor

    def is_digital_silence(self) -> Mask:
        """Return a (T,) mask of the steps that have no signal at all."""
        return self.step_levels[0] < _DIGITAL_SILENCE_DB

    def is_sound(self) -> Mask:
        """Return a (T,) mask of whatever might be speech, however faint, and so must be kept."""
        is_sound = (self.snr_db > _MIN_SNR_DB).any(axis=0)
        if np.ptp(self.noise_floor, axis=1).max() > _CLEAR_SNR_DB:
            is_sound |= self._is_sustained() | self._is_onset_or_decay()
        return is_sound & ~self.is_digital_silence()

    def _is_sustained(self) -> Mask:
        """Find sustained sounds, such as a sung note, which the noise floor would absorb.

        A steady level is a sound if it has just begun or is about to end, and nothing near it is
        louder.
        """
        low = self.levels[1:]
        is_raised = low > _local_extreme(np.minimum, low, _WIDE_STEPS) + _CLEAR_SNR_DB
        is_loudest = low > _local_extreme(np.maximum, low, 2 * _WIDE_STEPS) - _LOUDEST_DB
        return np.asarray((is_raised & is_loudest).any(axis=0))

    def _is_onset_or_decay(self) -> Mask:
        """Find the onset and decay of speech that has no pauses, and so raises its own floor."""
        levels, count = self.levels, self.levels.shape[1]
        padded = _pad(levels, 2 * _SLOPE_STEPS, levels[:, :1], levels[:, -1:])
        lowest = _sliding_extreme(np.minimum, padded, _SLOPE_STEPS) + _SLOPE_DB
        highest = _sliding_extreme(np.maximum, padded, _SLOPE_STEPS) - _SLOPE_DB
        is_rising = (lowest[:, :count] < levels) & (levels < highest[:, -count:])
        is_falling = (highest[:, :count] > levels) & (levels > lowest[:, -count:])
        return np.asarray((is_rising | is_falling).any(axis=0))

    def edge_noise_steps(self, direction: int) -> int:
        """Count the steps of steady noise at the start (`direction` 1) or the end (-1).

        The noise must stop abruptly. It may be too brief to raise the noise floor, but it must not
        be the loudest sound, as a note would be.
        """
        levels = self.levels[:, ::direction]
        edge = levels[0, :_MIN_NOISE_STEPS].tolist()
        if max(edge) - min(edge) > _MIN_SNR_DB[0, 0]:
            return 0
        noise = levels[:, :_MIN_NOISE_STEPS].mean(axis=1, keepdims=True)
        count = int((np.abs(levels - noise) > _MIN_SNR_DB).any(axis=0).argmax())
        has_stopped = (levels[:, count : count + _SLOPE_STEPS] < noise - 2 * _MIN_SNR_DB).any()
        is_loudest = levels[1].max() < noise[1, 0] + _LOUDEST_DB
        return count if count >= _MIN_NOISE_STEPS and has_stopped and not is_loudest else 0

    def is_prominent(self) -> Mask:
        """Return a (T,) mask of what is well above the noise floor. Its gaps are good cuts."""
        dynamic_range = _local_extreme(np.maximum, self.levels, _WIDE_STEPS) - self.noise_floor
        threshold = (_CLEAR_FRACTION * dynamic_range).clip(_MIN_SNR_DB, _CLEAR_SNR_DB)
        return np.asarray((self.snr_db > threshold).any(axis=0))

    def is_tail(self) -> Mask:
        """Return a (T,) mask of what is far below a nearby sound, such as its echo or a breath."""
        peaks = _local_extreme(np.maximum, self.levels, _TAIL_STEPS)
        return np.asarray((self.levels < peaks - _TAIL_DB).all(axis=0))


def is_voiced(samples: Samples, step: int, indices: NDArray[np.intp]) -> Mask:
    """Return whether each step in `indices` has a pitch, as a vowel does and a breath does not.

    The measure is that of YIN (de Cheveigné and Kawahara, 2002).
    """
    max_lag, min_lag = (round(step / STEP_SECONDS / hz) for hz in _PITCH_HZ)
    starts = ((indices - 1) * step).clip(min=0)
    windows = samples.take(starts[:, None] + np.arange(2 * step + max_lag), mode="clip")
    windows = windows - windows.mean(axis=1, keepdims=True)  # (indices, samples)
    size, lags = 1 << windows.shape[1].bit_length(), np.arange(1, max_lag + 1)
    spectra = np.fft.rfft(windows, size) * np.fft.rfft(windows[:, : 2 * step], size).conj()
    products = np.fft.irfft(spectra, size)[:, : max_lag + 1]
    energies = np.square(windows).cumsum(axis=1)
    shifted = energies[:, lags + 2 * step - 1] - energies[:, lags - 1]
    differences = products[:, :1] + shifted - 2 * products[:, 1:]  # (indices, lags)
    is_dip = differences * lags < _APERIODICITY * differences.cumsum(axis=1)
    return is_dip[:, min_lag:].any(axis=1)


def find_runs(mask: Mask) -> list[StepSpan]:
    """Return the start and exclusive end of each run of true values."""
    padded = np.zeros(len(mask) + 2, bool)
    padded[1:-1] = mask
    edges = (padded[1:] != padded[:-1]).nonzero()[0].tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def morphological_opening(levels: Levels, radius: int, pad_level: Levels) -> Levels:
    """Remove the peaks that are narrower than 2 · `radius` + 1. `pad_level` pads both ends."""
    floors = _sliding_extreme(np.minimum, _pad(levels, 2 * radius, pad_level, pad_level), radius)
    return _sliding_extreme(np.maximum, floors, radius)


def _local_extreme(extreme: np.ufunc, levels: Levels, radius: int) -> Levels:
    """Apply `np.minimum` or `np.maximum` over a window of `radius` around each level."""
    return _sliding_extreme(extreme, _pad(levels, radius, levels[:, :1], levels[:, -1:]), radius)


def _sliding_extreme(extreme: np.ufunc, levels: Levels, radius: int) -> Levels:
    """Apply `extreme` over each full window of 2 · `radius` + 1, by repeated doubling."""
    width, full_width = 1, 2 * radius + 1
    while width < full_width:
        shift = min(width, full_width - width)
        levels = extreme(levels[:, :-shift], levels[:, shift:])
        width += shift
    return levels


def _pad(levels: Levels, count: int, before: Levels, after: Levels) -> Levels:
    """Pad the time axis. For a short utterance, `np.pad` would take longer than the whole VAD."""
    padded = np.empty((len(levels), levels.shape[1] + 2 * count), np.float32)
    padded[:, :count], padded[:, count:-count], padded[:, -count:] = before, levels, after
    return padded


def _diff_power(steps: Samples) -> Levels:
    """Return the power of each step's first differences, which removes rumble and DC offset."""
    samples, differences = steps.ravel(), np.empty(steps.shape, np.float32)
    np.subtract(samples[1:], samples[:-1], out=differences.ravel()[1:])  # Quicker than by rows.
    differences[:, 0] = 0  # No sound spills into a step of digital silence.
    power = np.vecdot(differences, differences) / (steps.shape[1] - 1)
    return power + np.float32(_MIN_POWER)
