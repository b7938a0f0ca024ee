"""Synthetic non-speech sounds (clicks, tones, music, hum and noise) as negative examples.

A model that has been trained only on speech hallucinates words for any sound. Training therefore
adds a few of these sounds, with empty transcripts. They are mixed in with the user's own examples,
so whatever the user's data calls speech is still learned as speech.

In this module, `rate` is the sample rate in Hz, and `length` is a number of samples.
"""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from sonant.audio.augment import Augmentation, Rng
from sonant.audio.io import Samples
from sonant.utils.schedules import Clocks, ConstantSchedule, ScheduledFloat, UpdateSpan, value_at

_Wave = NDArray[np.floating]

_TABLE_SIZE = 1 << 14
"""The samples in one period of a wavetable, which are enough to need no interpolation."""
_FFT_BLOCK = 4096
"""The FFT is fast at multiples of this size."""
_NEPERS_PER_DB = math.log(10) / 20
_MAJOR_SCALE = np.array([0, 2, 4, 5, 7, 9, 11, 12, 14, 16])
"""The notes of a major scale, in semitones above the tonic."""


class NonSpeech(Augmentation):
    """Adds synthetic clicks, tones, music and noise to batches, with empty transcripts."""

    DEFAULT_PROBABILITY: ClassVar[float] = 0.3

    kind: str = "non_speech"
    probability: ScheduledFloat = DEFAULT_PROBABILITY
    """The probability that an utterance adds one such sound to its batch. The plan sets it."""
    warmup: UpdateSpan = Field(default="80%", validate_default=True)
    """How long the probability takes to rise from zero. Early examples are mostly forgotten."""

    def probability_at(self, clocks: Clocks) -> float:
        """Return the probability that an utterance adds a sound in the current update."""
        return ConstantSchedule(warmup=self.warmup).at(clocks, value_at(self.probability, clocks))


def synthesize_non_speech(seconds: float, rate: int, rng: Rng) -> Samples:
    """Synthesise one or two random sound sources, usually over a steady background."""
    length = max(round(seconds * rate), 2)
    sources = _clicks, _glide, _swelling_noise, *[_notes] * 6  # Notes are the most like speech.
    sound: _Wave = np.zeros(length)
    for _ in range(1 + (rng.random() < 0.25)):
        source = sources[rng.integers(len(sources))](length, rate, rng)
        sound += _scale_to_peak(source, rng.uniform(-15, 0))
    if rng.random() < 0.2:
        sound = _add_reverb(sound, rate, rng)
    if rng.random() < 0.75:
        background = _background(length, rate, rng)
        sound = _scale_to_peak(sound, 0) + _scale_to_peak(background, rng.uniform(-70, -5))
    return _scale_to_peak(sound, rng.uniform(-35, -1)).astype(np.float32)


def _scale_to_peak(wave: _Wave, decibels: float) -> _Wave:
    """Scale `wave` so that its peak is at `decibels` relative to full scale."""
    return wave * (10 ** (decibels / 20) / (float(np.abs(wave).max()) or 1))


def _log_uniform(low: float, high: float, rng: Rng) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _colored_noise(length: int, rate: int, rng: Rng) -> _Wave:
    """Generate white noise, or noise with a tilted and uneven spectrum."""
    size = -(-length // _FFT_BLOCK) * _FFT_BLOCK
    noise = rng.standard_normal(size, np.float32)
    if rng.random() < 0.25:
        return noise[:length]
    octaves = np.log2(np.fft.rfftfreq(size, 1 / rate).clip(min=30) / 30)
    knots = rng.normal(0, rng.uniform(0, 10), 9) + rng.uniform(-8, 4) * np.arange(9)
    gains = np.exp(np.interp(octaves, np.arange(9), knots * _NEPERS_PER_DB).astype(np.float32))
    return np.fft.irfft(np.fft.rfft(noise) * gains, size)[:length]


def _background(length: int, rate: int, rng: Rng) -> _Wave:
    """Generate steady noise, sometimes under a hum."""
    noise = _scale_to_peak(_colored_noise(length, rate, rng), 0)
    if rng.random() < 0.8:
        return noise
    hz = rng.uniform(45, 125)
    hum = _oscillator(_harmonics(rng), hz, rate)(np.arange(length) * (hz / rate))
    return hum + _scale_to_peak(noise, rng.uniform(-40, 0))


def _harmonics(rng: Rng) -> _Wave:
    """Draw the harmonic amplitudes of a timbre: a pure tone, sawtooth, square wave or string."""
    numbers = np.arange(1, rng.choice([1, 1, 2, 3, 5, 7, 10, 15, 25, 50, 80]) + 1)
    unevenness = np.exp(rng.normal(0, rng.choice([0, 0.3, 0.7]), len(numbers)))
    amplitudes = numbers ** -rng.uniform(0, 1.8) * unevenness
    return amplitudes * (numbers % 2 if rng.random() < 0.15 else 1)


def _oscillator(harmonics: _Wave, highest_hz: float, rate: int) -> Callable[[_Wave], _Wave]:
    """Return a wavetable oscillator, which maps phases in cycles to samples.

    Harmonics that would alias at `highest_hz` are left out.
    """
    audible = harmonics[: max(int(rate / 2 / highest_hz), 1)]
    period = _scale_to_peak(np.fft.irfft(np.append(0, -1j * audible), _TABLE_SIZE), 0)
    return lambda phases: period[(phases * _TABLE_SIZE).astype(np.intp) & (_TABLE_SIZE - 1)]


def _repeat_event(length: int, gap: float, event: Callable[[], _Wave], rng: Rng) -> _Wave:
    """Repeat `event` about every `gap` samples, evenly or not. The first one may be cut off."""
    sound, unevenness = np.zeros(length), rng.choice([0, 0, 0.3, 0.7])
    start = int(min(gap, length) * rng.uniform(-0.3, 0.6))
    while start < length:
        wave = event()[max(-start, 0) : length - start]
        sound[max(start, 0) :][: len(wave)] += wave
        start += int(gap * math.exp(unevenness * rng.normal())) + 1
    return sound


def _clicks(length: int, rate: int, rng: Rng) -> _Wave:
    """Generate ticks, knocks, claps, steps or drums, as decaying bursts of noise or ringing."""
    decay = _log_uniform(0.0003, 0.08, rng) * rate
    time = np.arange(int(8 * decay) + 2, dtype=np.float32)
    timbres = []
    for _ in range(rng.integers(1, 4)):
        timbre = _colored_noise(len(time), rate, rng)
        if rng.random() < 0.45:
            partials = [_log_uniform(60, 0.45 * rate, rng) for _ in range(rng.integers(1, 4))]
            ringing = np.sin(2 * np.pi / rate * np.outer(partials, time)).sum(axis=0)
            timbre = ringing + _scale_to_peak(timbre, rng.uniform(-50, 0))
        envelope = np.exp(-time / decay) if rng.random() < 0.8 else time < 2 * decay
        timbres.append(_scale_to_peak(timbre, 0) * envelope)

    def click() -> _Wave:
        return timbres[rng.integers(len(timbres))] * rng.uniform(0.4, 1)

    return _repeat_event(length, _log_uniform(0.06, 1.5, rng) * rate, click, rng)


def _notes(length: int, rate: int, rng: Rng) -> _Wave:
    """Generate beeps, a melody or chords on one instrument."""
    harmonics, gap = _harmonics(rng), _log_uniform(0.12, 1.0, rng)
    seconds = gap * rng.choice([1, 1, rng.uniform(0.15, 1), rng.uniform(1, 2)])
    time = np.arange(int(seconds * rate), dtype=np.float32) / rate
    envelope = _envelope(time / seconds, rng)
    depth = rng.uniform(0, 0.02) * (rng.random() < 0.2)
    vibrato = 2 * np.pi * rng.uniform(4, 7)
    clock = np.arange(len(time)) / rate + depth / vibrato * np.sin(vibrato * time)
    tonic = _log_uniform(*((130, 3000) if len(harmonics) < 3 else (60, 600)), rng)
    scale = _MAJOR_SCALE[: 1 if rng.random() < 0.15 else None]
    pitches = (tonic * 2 ** (scale / 12)).clip(max=0.45 * rate)
    play = _instrument(harmonics, time, pitches[-1], rate, rng)
    voices = rng.choice([1, 1, 1, 2, 3])

    def note() -> _Wave:
        waves = [play(hz * clock) for hz in rng.choice(pitches, voices)]
        return np.sum(waves, axis=0) * envelope * rng.uniform(0.6, 1)

    return _repeat_event(length, gap * rate, note, rng)


def _envelope(progress: _Wave, rng: Rng) -> _Wave:
    """Draw a note's amplitude (struck, gated or swelling) as `progress` goes from 0 to 1."""
    attack, release = (_log_uniform(0.001, 0.2, rng) for _ in range(2))
    if rng.random() < 0.3:
        attack, release = rng.uniform(0.1, 0.6, 2).tolist()
    shape = np.minimum(progress / attack, (1 - progress) / release).clip(max=1)
    return np.sin(np.pi / 2 * shape) ** 2 * np.exp(-progress * max(rng.uniform(-5, 6), 0))


def _instrument(
    harmonics: _Wave, time: _Wave, highest_hz: float, rate: int, rng: Rng
) -> Callable[[_Wave], _Wave]:
    """Return a function from a note's phases, in cycles, to its samples.

    The timbre may become duller as the note goes on.
    """
    bright, kind = _oscillator(harmonics, highest_hz, rate), rng.random()
    if kind < 0.55:
        return bright
    fading = np.exp(-time / _log_uniform(0.03, 0.6, rng))
    if kind < 0.85:  # A string loses its higher partials first.
        damping = np.exp(-np.arange(len(harmonics)) / _log_uniform(1, 12, rng))
        dull = _oscillator(harmonics * damping, highest_hz, rate)
        return lambda phases: bright(phases) * fading + 0.6 * dull(phases) * (1 - fading)
    # Frequency modulation gives the partials of a bell or an electric piano.
    sine, ratio = _oscillator(np.ones(1), highest_hz, rate), rng.uniform(0.5, 4)
    depth = rng.uniform(0.1, 0.8) * fading
    return lambda phases: sine(phases + 1 + depth * sine(ratio * phases))


def _random_curve(length: int, step: float, rng: Rng) -> _Wave:
    """Draw a curve between -1 and 1 that turns every `step` samples, regularly or at random."""
    phases = np.arange(length) / step + rng.random()
    if rng.random() < 0.4:
        return np.sin(np.pi * (phases + rng.integers(2)))
    knots = rng.uniform(-1, 1, int(phases[-1]) + 2)
    return np.interp(phases, np.arange(len(knots)), knots)


def _glide(length: int, rate: int, rng: Rng) -> _Wave:
    """Generate a siren, a whistle or a bird call, mostly above the pitch of a voice."""
    octaves = rng.uniform(0, 0.8) * _random_curve(length, _log_uniform(0.05, 3, rng) * rate, rng)
    hz = (_log_uniform(350, 4000, rng) * 2**octaves).clip(max=0.45 * rate)
    loudness = _random_curve(length, _log_uniform(0.05, 1, rng) * rate, rng) + rng.uniform(0, 3)
    play = _oscillator(_harmonics(rng)[:6], hz.max(), rate)
    return play(hz.cumsum() / rate) * loudness.clip(0, 1)


def _swelling_noise(length: int, rate: int, rng: Rng) -> _Wave:
    """Generate wind, traffic, breath, or a machine that starts and stops."""
    curve = _random_curve(length, _log_uniform(0.08, 2, rng) * rate, rng)
    curve = np.sign(curve) if rng.random() < 0.3 else curve
    return _background(length, rate, rng) * np.exp(curve * (rng.uniform(0, 25) * _NEPERS_PER_DB))


def _add_reverb(sound: _Wave, rate: int, rng: Rng) -> _Wave:
    decay = rng.uniform(0.02, 0.15) * rate
    time = np.arange(int(6 * decay))
    response = rng.standard_normal(len(time)) * np.exp(-time / decay)
    response[0] = math.sqrt(decay) * rng.uniform(0.3, 3)
    size = -(-(len(sound) + len(time)) // _FFT_BLOCK) * _FFT_BLOCK
    return np.fft.irfft(np.fft.rfft(sound, size) * np.fft.rfft(response, size), size)[: len(sound)]
