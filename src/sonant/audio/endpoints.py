"""Finding where utterances begin and end in audio that is still arriving."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.audio.pieces import Piece, whole_seconds
from sonant.audio.reading import Audio, Samples, Signal, is_digital_silence
from sonant.audio.running import Resampler
from sonant.audio.sources import AudioError
from sonant.seeds import derive_rng

_STEP_SECONDS = 0.01
_BANDS_HZ = 250, 1500  # Where each begins. Below is rumble; in hiss, only the first stands out.
_SMOOTHING = 0.25  # Each step's share in the power that is judged.
_FLOOR_RISE_DB, _PEAK_FALL_DB = 0.03, 0.02  # In a step.
_LEAST_DB, _MOST_DB, _RANGE_SHARE = 5.0, 12.0, 0.3  # By how much speech is above the floor.
_RANGE_DB = 45.0  # What is further below the peak is never speech.
_ROOM_DB = 35.0  # Made-up room noise is at least this far below the peak.
# These are in steps.
_OPENING = 50  # Speech this early may have been going on from the start.
_LEAST_PAUSE, _LEAST_MARGIN, _MARGIN = 10, 5, 40


class Stretch(NamedTuple):
    """The next samples of an utterance."""

    start: float
    """Of the utterance, in seconds."""
    audio: Audio
    is_last: bool


class _Band:
    """Judges each step's power against the quietest and the loudest of late."""

    def __init__(self) -> None:
        self._power, self._floor, self._peak, self._steps = 0.0, np.inf, -np.inf, 0

    def is_active(self, power: float) -> bool:
        self._steps += 1
        self._power += (power - self._power) * max(_SMOOTHING, 1 / self._steps)
        level = 10 * math.log10(self._power + 1e-20)
        floor = self._floor = min(level, self._floor + _FLOOR_RISE_DB if self._steps > 4 else level)
        peak = self._peak = max(level, self._peak - _PEAK_FALL_DB)
        if self._steps < _OPENING and peak - level > _MOST_DB:
            return True
        above = min(max(_RANGE_SHARE * (peak - floor), _LEAST_DB), _MOST_DB)
        return level > max(floor + above, peak - _RANGE_DB)


class _Room:
    """Remembers the quietest step of late, to make noise that is like it."""

    def __init__(self, size: int) -> None:
        self._step: Samples = np.zeros(size, np.float32)
        self._power, self._limit, self._peak = 1.0, math.inf, 0.0
        self.pause = 0
        """How many steps in a row have been only the room."""

    def hear(self, step: Samples, power: float) -> None:
        self._limit *= 10 ** (_FLOOR_RISE_DB / 10)
        self._peak = max(power, self._peak * 10 ** (-_PEAK_FALL_DB / 10))
        if 0 < power < self._limit:
            self._step, self._power, self._limit = step, power, power
        is_room = power < min(
            self._power * 10 ** (_MOST_DB / 10), self._peak / 10 ** (_MOST_DB / 10)
        )
        self.pause = self.pause + 1 if is_room else 0

    def noise(self, steps: int) -> Samples:
        """Well below the speech, even if there has been no pause to learn from."""
        size = len(self._step)
        response = (self._step - self._step.mean()) * np.hanning(size) / math.sqrt(0.375 * size)
        noise = np.convolve(
            derive_rng("room").standard_normal((steps + 1) * size - 1), response, "valid"
        )
        gain = min(math.sqrt(self._peak / self._power) * 10 ** (-_ROOM_DB / 20), 1)
        return (gain * noise).astype(np.float32)


class Endpointer:
    """Passes on the speech, with a margin of each pause. How the audio is parted changes nothing.

    Past `piece_seconds`, ever shorter pauses end an utterance, and in the end it is simply cut.
    """

    def __init__(self, heard: int, rate: int, piece_seconds: float, pause_seconds: float) -> None:
        """It takes audio at the rate `heard`, and gives it at `rate`."""
        self._resample, self._rate = Resampler(heard, rate), rate
        self._size = size = round(_STEP_SECONDS * rate)
        self.delay = self._resample.delay + _STEP_SECONDS
        """The longest that it holds speech back, in seconds."""
        self._window = np.hanning(size + 2)[1:-1]
        self._edges = [round(min(hz, rate / 4) * size / rate) for hz in _BANDS_HZ]
        self._usual, self._whole, self._pause = (
            round(seconds / _STEP_SECONDS)
            for seconds in (piece_seconds, whole_seconds(piece_seconds), pause_seconds)
        )
        self._margin = min(max(self._usual // 10, _LEAST_MARGIN), _MARGIN)
        self._bands = [_Band() for _ in _BANDS_HZ]
        self._room = _Room(size)
        self._rest: Samples = np.zeros(0, np.float32)  # Less than a step.
        self._held: deque[Samples] = deque()  # The latest steps, which may yet be passed on.
        self._passed: list[Samples] = []
        self._start: int | None = None
        self._now = self._quiet = self._sounding = 0

    def __call__(self, samples: Samples, is_last: bool = False) -> list[Stretch]:
        samples = np.concatenate([self._rest, self._resample(samples, is_last)])
        count = len(samples) // self._size
        steps, self._rest = np.split(samples, [count * self._size])
        stretches = list(self._through(steps.reshape(count, self._size))) if count else []
        if is_last and self._start is None and self._is_brief(len(self._held)):
            self._start = self._now - len(self._held)
        if is_last and self._start is not None:
            self._end_stream()
        return [*stretches, self._stretch(is_last)] if self._passed else stretches

    def close(self) -> list[Stretch]:
        return self(self._rest[:0], is_last=True)

    @property
    def earliest_end(self) -> float:
        """The second before which an utterance that is going on cannot end."""
        if self._start is None:
            return 0.0
        pause = self._pause_at(self._now - self._start + self._pause)
        steps = min(self._now + pause - self._quiet, self._start + 1.5 * self._whole)
        return steps * self._size / self._rate

    def _end_stream(self) -> None:
        rest = [*self._held, self._rest]
        while rest and is_digital_silence(rest[-1]):
            rest.pop()
        self._passed += rest or [self._rest[:0]]  # Even an empty stretch ends the utterance.
        self._fill_pause(self._margin)

    def _fill_pause(self, steps: int) -> None:
        """A model writes the end of a word only when it has heard some of the pause after it. So
        an utterance that ends in nothing, or in digital silence, is given the sound of a room."""
        if steps > 0 and self._room.pause < _LEAST_PAUSE:
            self._passed.append(self._room.noise(steps))

    def _through(self, steps: NDArray[np.float32]) -> Iterator[Stretch]:
        spectra = np.fft.rfft(steps * self._window)
        powers = np.add.reduceat(spectra.real**2 + spectra.imag**2, self._edges, axis=1).tolist()
        sounding = (~is_digital_silence(steps)).tolist()
        for step, own, is_sound in zip(steps, powers, sounding, strict=True):
            # Digital silence is unlike any room. It is no floor, and the model is spared it.
            is_active = is_sound and any([*map(_Band.is_active, self._bands, own)])
            self._now, self._quiet = self._now + 1, 0 if is_active else self._quiet + 1
            self._held.append(step)
            if is_sound:
                self._room.hear(step, sum(own))
            if self._start is None:
                self._wait(is_sound, is_active)
            elif not self._goes_on(self._now - self._start, is_sound):
                if not is_sound:  # No more than was withheld, so that utterances never overlap.
                    self._fill_pause(min(self._margin, len(self._held)))
                yield self._stretch(is_last=True)
            self._sounding = self._sounding + 1 if is_sound else 0

    def _is_brief(self, held: int) -> bool:
        """Whether that is all the sound since silence, and too short to tell from a pause."""
        return 0 < held == self._sounding < _OPENING

    def _wait(self, is_sound: bool, is_active: bool) -> None:
        is_active |= (
            not is_sound and self._is_brief(len(self._held) - 1) and self._sounding > _LEAST_PAUSE
        )
        most = self._margin if self._sounding >= _OPENING else _OPENING
        while len(self._held) > most * (is_sound or is_active):
            self._held.popleft()
        if is_active:
            self._start = self._now - len(self._held)
            self._pass_on()

    def _goes_on(self, length: int, is_sound: bool) -> bool:
        pause = self._pause_at(length)
        if is_sound and self._quiet <= min(self._margin, pause / 2):
            self._pass_on()
        return self._quiet < pause and length < 1.5 * self._whole

    def _pause_at(self, length: int) -> float:
        share = min(max((length - self._usual) / (self._whole - self._usual), 0), 1)
        return self._pause - share * max(self._pause - _LEAST_PAUSE, 0)

    def _pass_on(self) -> None:
        self._passed += self._held
        self._held.clear()

    def _stretch(self, is_last: bool) -> Stretch:
        assert self._start is not None
        samples, start = np.concatenate([self._rest[:0], *self._passed]), self._start
        self._passed, self._start = [], None if is_last else start
        return Stretch(start * self._size / self._rate, Audio(samples, self._rate), is_last)


class Utterances:
    """Like a `Cutter`, but it cuts where a stream would."""

    def __init__(self, blocks: Iterator[Signal], endpointer: Callable[[int], Endpointer]) -> None:
        self._blocks, self._endpointer, self.seconds = blocks, endpointer, 0.0

    def __iter__(self) -> Iterator[Piece]:
        parts = []
        for start, audio, is_last in self._stretches():
            parts.append(audio.samples)
            if is_last:
                yield Piece(start, Audio(np.concatenate(parts), audio.rate))
                parts = []

    def _stretches(self) -> Iterator[Stretch]:
        endpointer, count = None, 0
        for block in at_one_rate(self._blocks):
            endpointer = endpointer or self._endpointer(block.rate)
            self.seconds = (count := count + len(block.samples)) / block.rate
            yield from endpointer(block.samples)
        yield from endpointer.close() if endpointer else ()


def at_one_rate(blocks: Iterator[Signal]) -> Iterator[Audio]:
    """That of the first, since some containers can change theirs."""
    rate = 0
    for block in blocks:
        if not isinstance(block, Audio):
            raise AudioError("This input", "is stored features or text, but the model reads audio.")
        yield Audio(block.at_rate(rate := rate or block.rate), rate)
