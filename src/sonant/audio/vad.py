"""Voice activity detection by energy, for recordings that are already whole.

It tells sound from pauses, and makes no attempt to tell speech from other sound, which is the
model's job. Levels are judged only against their surroundings, so neither the gain of a recording
nor the loudness of its hiss or hum makes any difference.
"""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray

from sonant.audio.io import Samples

STEP_SECONDS = 0.01
StepSpan = tuple[int, int]
"""In steps."""
Levels = NDArray[np.float32]
Mask = NDArray[np.bool_]

_MIN_POWER, _DIGITAL_SILENCE_DB = 1e-16, -140.0
_LOW_BAND_BLOCKS = 20  # In a step. Differences between their sums pass about 300 to 1,500 Hz.
# Steady noise stays this close to its background, in the high band and in the narrower low one.
_MIN_SNR_DB = np.array([[3.0], [6.0]], np.float32)
_CLEAR_SNR_DB, _CLEAR_FRACTION = 12.0, 0.3
_TAIL_DB, _LOUDEST_DB, _SLOPE_DB = 35.0, 3.0, 9.0
_MIN_NOISE_STEPS = 25  # Steps. No sound of speech is steady for so long.
_PITCH_HZ, _APERIODICITY = (70, 500), 0.25
# These are in steps, to each side.
_SMOOTH_STEPS, _FLOOR_STEPS, _WIDE_STEPS, _TAIL_STEPS, _SLOPE_STEPS = 2, 75, 150, 50, 12


@dataclass(frozen=True)
class EnergyVad:
    """Of each step of a recording. Levels are in dB, shaped (2, T): a high band and a low one."""

    step_levels: Levels
    levels: Levels
    """Smoothed over 50 ms."""
    noise_floor: Levels
    """What is left of `levels` when every peak shorter than 1.5 s is cut off. This morphological
    opening follows a step exactly, as from a quiet room to loud hiss."""

    @classmethod
    def from_samples(cls, samples: Samples, step: int) -> "EnergyVad":
        """There must be at least five whole steps, and what is left over is not judged."""
        steps = samples[: len(samples) - len(samples) % step].reshape(-1, step)
        block = max(step // _LOW_BAND_BLOCKS, 1)
        # A matrix product would wake the BLAS library's threads for a long recording.
        sums = np.einsum("ij->i", steps[:, : step - step % block].reshape(-1, block))
        low = (sums / np.float32(block)).reshape(len(steps), -1)
        powers = np.array([_diff_power(steps), _diff_power(low)])
        width = 2 * _SMOOTH_STEPS + 1
        shifted = [powers[:, at : at + len(steps) + 1 - width] for at in range(width)]
        smooth = reduce(np.add, shifted) / width
        levels = 10 * np.log10(_pad(smooth, _SMOOTH_STEPS, smooth[:, :1], smooth[:, -1:]))
        # Beyond its ends, a recording is taken to be as quiet as it ever is.
        background = morphological_opening(levels, _FLOOR_STEPS, levels.min(axis=1, keepdims=True))
        return cls(10 * np.log10(powers), levels, background)

    @cached_property
    def snr_db(self) -> Levels:
        return self.levels - self.noise_floor

    def is_digital_silence(self) -> Mask:
        return self.step_levels[0] < _DIGITAL_SILENCE_DB

    def is_sound(self) -> Mask:
        """Whatever might be speech, however faint. None of it may be left out."""
        is_sound = (self.snr_db > _MIN_SNR_DB).any(axis=0)
        if np.ptp(self.noise_floor, axis=1).max() > _CLEAR_SNR_DB:
            is_sound |= self._is_sustained() | self._is_onset_or_decay()
        return is_sound & ~self.is_digital_silence()

    def _is_sustained(self) -> Mask:
        """A level that is held for long is still a sound, such as a sung note, if it has just
        begun or is about to end, and nothing near it is louder."""
        low = self.levels[1:]
        is_raised = low > _local_extreme(np.minimum, low, _WIDE_STEPS) + _CLEAR_SNR_DB
        is_loudest = low > _local_extreme(np.maximum, low, 2 * _WIDE_STEPS) - _LOUDEST_DB
        return np.asarray((is_raised & is_loudest).any(axis=0))

    def _is_onset_or_decay(self) -> Mask:
        """The onset and decay of speech that has no pauses, and so raises its own background."""
        levels, count = self.levels, self.levels.shape[1]
        padded = _pad(levels, 2 * _SLOPE_STEPS, levels[:, :1], levels[:, -1:])
        lowest = _sliding_extreme(np.minimum, padded, _SLOPE_STEPS) + _SLOPE_DB
        highest = _sliding_extreme(np.maximum, padded, _SLOPE_STEPS) - _SLOPE_DB
        is_rising = (lowest[:, :count] < levels) & (levels < highest[:, -count:])
        is_falling = (highest[:, :count] > levels) & (levels > lowest[:, -count:])
        return np.asarray((is_rising | is_falling).any(axis=0))

    def edge_noise_steps(self, direction: int) -> int:
        """How many steps at the start (1) or the end (-1) are steady noise that then stops. It may
        be too brief to count as background, but it is not the loudest sound, as a note would be."""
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
        """What stands well out of the background. Its gaps are the places to cut at."""
        span = _local_extreme(np.maximum, self.levels, _WIDE_STEPS) - self.noise_floor
        needed = np.minimum(np.maximum(_CLEAR_FRACTION * span, _MIN_SNR_DB), _CLEAR_SNR_DB)
        return np.asarray((self.snr_db > needed).any(axis=0))

    def is_tail(self) -> Mask:
        """What is far below a sound close by, such as its echo or a breath."""
        return np.asarray(
            (self.levels < _local_extreme(np.maximum, self.levels, _TAIL_STEPS) - _TAIL_DB).all(
                axis=0
            )
        )


def is_voiced(samples: Samples, step: int, places: NDArray[np.intp]) -> Mask:
    """Whether the sound at each of these steps has a pitch, as a vowel has and a breath has not.
    The measure is that of YIN (de Cheveigné and Kawahara, 2002)."""
    longest, shortest = (round(step / STEP_SECONDS / hz) for hz in _PITCH_HZ)
    starts = ((places - 1) * step).clip(min=0)
    windows = samples.take(starts[:, None] + np.arange(2 * step + longest), mode="clip")
    windows = windows - windows.mean(axis=1, keepdims=True)  # (places, samples)
    size, lags = 1 << windows.shape[1].bit_length(), np.arange(1, longest + 1)
    spectra = np.fft.rfft(windows, size) * np.fft.rfft(windows[:, : 2 * step], size).conj()
    products = np.fft.irfft(spectra, size)[:, : longest + 1]
    energies = np.square(windows).cumsum(axis=1)
    shifted = energies[:, lags + 2 * step - 1] - energies[:, lags - 1]
    differences = products[:, :1] + shifted - 2 * products[:, 1:]  # (places, lags)
    is_dip = differences * lags < _APERIODICITY * differences.cumsum(axis=1)
    return is_dip[:, shortest:].any(axis=1)


def find_runs(flags: Mask) -> list[StepSpan]:
    padded = np.zeros(len(flags) + 2, bool)
    padded[1:-1] = flags
    edges = (padded[1:] != padded[:-1]).nonzero()[0].tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def morphological_opening(levels: Levels, reach: int, beyond: Levels) -> Levels:
    """Without the peaks that are narrower than 2 · reach + 1. `beyond` lies past both ends."""
    floors = _sliding_extreme(np.minimum, _pad(levels, 2 * reach, beyond, beyond), reach)
    return _sliding_extreme(np.maximum, floors, reach)


def _local_extreme(extreme: np.ufunc, levels: Levels, reach: int) -> Levels:
    """`np.minimum` or `np.maximum` of each level and those within `reach` of it."""
    return _sliding_extreme(extreme, _pad(levels, reach, levels[:, :1], levels[:, -1:]), reach)


def _sliding_extreme(extreme: np.ufunc, levels: Levels, reach: int) -> Levels:
    """Over each whole window of 2 · reach + 1, by doubling a window until it is that wide."""
    width, wanted = 1, 2 * reach + 1
    while shift := min(width, wanted - width):
        levels, width = extreme(levels[:, :-shift], levels[:, shift:]), width + shift
    return levels


def _pad(levels: Levels, count: int, before: Levels, after: Levels) -> Levels:
    """`np.pad` would take longer than all the rest, for a short utterance."""
    padded = np.empty((len(levels), levels.shape[1] + 2 * count), np.float32)
    padded[:, :count], padded[:, count:-count], padded[:, -count:] = before, levels, after
    return padded


def _diff_power(steps: Samples) -> Levels:
    """Taking differences leaves out rumble and any offset, which are not speech."""
    samples, differences = steps.ravel(), np.empty(steps.shape, np.float32)
    np.subtract(samples[1:], samples[:-1], out=differences.ravel()[1:])  # Quicker than by rows.
    differences[:, 0] = 0  # No sound spills into a step of digital silence.
    power = np.vecdot(differences, differences) / (steps.shape[1] - 1)
    return power + np.float32(_MIN_POWER)
