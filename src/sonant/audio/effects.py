"""Waveform augmentation ("sound effects"): pitch, tempo, reverberation, noise and codecs.

A setting that is a range is sampled uniformly, once for each utterance. In this module, `rate` is
always the sample rate in Hz.
"""

import math
import os
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import soxr
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from sonant.audio.augment import Augmentation, Rng
from sonant.audio.io import Audio, AudioSpan, Samples, is_silent, read_blocks
from sonant.audio.sources import AudioError, FileSource, has_audio_suffix
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.schedules import ScheduledFloat
from sonant.utils.text_files import UTF8_ONLY, read_lines

_GRAIN_SECONDS = 0.03
"""The length of the frames that WSOLA overlaps and adds."""
_SEARCH_SECONDS = 0.006
"""How far WSOLA may move a frame, to align it with the previous one."""
_CLIP_SECONDS = 30.0
"""How much of each noise recording is used."""
_CLIP_CACHE_SIZE = 200


def _as_pair(value: Any) -> Any:
    return (value, value) if isinstance(value, int | float) else value


def _in_range(low: float, high: float) -> AfterValidator:
    def check(pair: tuple[float, float]) -> tuple[float, float]:
        if not low <= pair[0] <= pair[1] <= high:
            raise ValueError(f"write a number or [min, max], from {low:g} to {high:g}.")
        return pair

    return AfterValidator(check)


_Range = Annotated[tuple[float, float], BeforeValidator(_as_pair)]
_FactorRange = Annotated[_Range, _in_range(0.25, 4)]
_Fraction = Annotated[float, Field(ge=0, le=1)]


class Effect(Augmentation):
    """An augmentation of the waveform.

    Effects are applied in the order in which the recipe lists them, before any augmentation of the
    features.
    """

    probability: ScheduledFloat = 0.5
    """The probability of applying it to an utterance."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        """Return an augmented copy of one channel, whose sample rate is `rate`."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise an error before training starts if the effect would fail during it."""

    def process_audio(self, audio: Audio, rng: Rng) -> Audio:
        """Apply the effect to every channel, with the same random draws for each."""
        seed = rng.integers(1 << 62)
        channels = []
        for channel in audio.split_channels():
            samples = self.process(channel.samples, audio.sample_rate, np.random.default_rng(seed))
            channels.append(samples.astype(np.float32, copy=False))
        return Audio.from_channels(channels, audio.sample_rate)


def _interpolate(samples: Samples, positions: NDArray[Any]) -> Samples:
    """Read `samples` at fractional positions by linear interpolation, with zeros outside."""
    padded, below = np.pad(samples, 1), np.floor(positions).astype(np.intp)
    lower, upper = (padded.take(below + step, mode="clip") for step in (1, 2))
    return lower + (upper - lower) * (positions - below).astype(np.float32)


def _wsola(samples: Samples, rate: int, length: int, position_of: Callable[[Any], Any]) -> Samples:
    """Time-stretch to `length` samples without changing the pitch, by WSOLA.

    `position_of` maps the position of an output sample to its approximate position in the input.
    """
    from sonant.kernels.audio import wsola  # Importing numba takes a while.

    hop, search = round(_GRAIN_SECONDS * rate / 2), round(_SEARCH_SECONDS * rate)
    centres = np.clip(position_of(np.arange(0, length + hop, hop)), 0, len(samples)).astype(np.intp)
    padded = np.pad(samples, (hop + search, 2 * hop + search))
    window = np.hanning(2 * hop + 1)[:-1].astype(np.float32)
    return wsola(padded, centres + search, window, search)[hop : hop + length]


class PitchBend(Effect):
    """Glides the pitch from its original value to a shifted one, and keeps the timing."""

    kind: str = "bend"
    cents: Annotated[_Range, _in_range(-2400, 2400)] = (-400, 400)
    """The pitch shift at the end of the utterance, in cents (hundredths of a semitone)."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        count = len(samples)
        slope = math.log(2) * (rng.uniform(*self.cents) or 1e-6) / 1200 / count

        def played_at(position: Any) -> Any:
            """Return when a tape that speeds up smoothly would reach `position`."""
            return -np.expm1(-slope * position) / slope

        bent = _interpolate(samples, -np.log1p(-slope * np.arange(played_at(count))) / slope)
        return _wsola(bent, rate, count, played_at)


class Resample(Effect):
    """Changes the speed by resampling, which also changes the pitch."""

    kind: str = "resample"
    factor: _FactorRange = (0.9, 1.1)
    """The factor by which the speed and the pitch are multiplied."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        played = soxr.resample(samples, rate * rng.uniform(*self.factor), rate, "LQ")
        return played if len(played) else samples


class TimeStretch(Effect):
    """Changes the duration without changing the pitch."""

    kind: str = "stretch"
    factor: _FactorRange = (0.8, 1.25)
    """The factor by which the duration is multiplied."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        factor = rng.uniform(*self.factor)
        return _wsola(samples, rate, math.ceil(len(samples) * factor), lambda i: i / factor)


class Chorus(Effect):
    """Adds a delayed copy of the signal, whose delay sweeps up and down."""

    kind: str = "chorus"
    delay_seconds: _Fraction = 0.055
    """The minimum delay of the copy, in seconds."""
    depth_seconds: _Fraction = 0.002
    """How far the sweep lengthens the delay, in seconds."""
    sweep_hz: float = Field(default=0.25, ge=0, le=100)
    """The frequency of the sweep, in Hz."""
    gain: _Fraction = 0.4
    """The amplitude of the copy, relative to the original."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        positions = np.arange(len(samples))
        sweep = self.lfo(rng.random() + positions * (self.sweep_hz / rate))
        delays = rate * (self.delay_seconds + self.depth_seconds * sweep)
        return (samples + self.gain * _interpolate(samples, positions - delays)) / (1 + self.gain)

    def lfo(self, phases: NDArray[Any]) -> NDArray[Any]:
        """Return the low-frequency oscillator's values, from 0 to 1, at `phases` in cycles."""
        return 2 * np.abs(phases - phases.round())


class Flanger(Chorus):
    """A chorus with almost no delay and a sinusoidal sweep."""

    kind: str = "flanger"
    delay_seconds: _Fraction = 0.0
    """The minimum delay of the copy, in seconds."""
    sweep_hz: float = Field(default=0.5, ge=0, le=100)
    """The frequency of the sweep, in Hz."""
    gain: _Fraction = 0.71
    """The amplitude of the copy, relative to the original."""

    def lfo(self, phases: NDArray[Any]) -> NDArray[Any]:
        return np.sin(np.pi * phases.astype(np.float32)) ** 2


class Echo(Effect):
    """Adds a chain of echoes, in which each echo also repeats the earlier ones."""

    kind: str = "echo"
    delay_seconds: Annotated[_Range, _in_range(0.001, 10)] = (0.001, 0.1)
    """The delay of each echo, in seconds."""
    decays: tuple[_Fraction, ...] = Field(default=(0.25, 0.3), min_length=1, max_length=20)
    """The amplitude of each echo, relative to the signal that it repeats."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        output: NDArray[np.floating] = samples
        for decay in self.decays:
            delayed = np.pad(output, (round(rng.uniform(*self.delay_seconds) * rate), 0))
            output = (output + decay * delayed[: len(output)]) / (1 + decay)
        return output


class Reverb(Effect):
    """Adds reverberation, with a room impulse response made of exponentially decaying noise."""

    kind: str = "reverb"
    rt60_seconds: Annotated[_Range, _in_range(0, 20)] = (0.2, 0.8)
    """The reverberation time (RT60), in which the response decays by 60 dB, in seconds."""
    wet: Annotated[_Range, _in_range(0, 100)] = (0.2, 1.0)
    """The amplitude of the reverberation, relative to the direct sound."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        count = 1 + round(rng.uniform(*self.rt60_seconds) * rate)
        wet = rng.uniform(*self.wet)
        response = rng.standard_normal(count, np.float32)
        response *= np.exp(np.linspace(0, math.log(1e-3), count, dtype=np.float32))
        response *= wet / math.sqrt(np.square(response).sum())
        response[0] = 1
        size = 4096 * math.ceil((len(samples) + count) / 4096)
        # Round up to 2, 3 or 5 times a power of two, at which the FFT is fast.
        candidates = [base << (size // base).bit_length() for base in (2, 3, 5)]
        size = min(candidate for candidate in candidates if candidate >= size)
        output = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size), size)
        return output[: len(samples)] / math.hypot(1, wet)


class Compand(Effect):
    """Compresses the dynamic range, by making the quiet parts louder."""

    kind: str = "compand"
    lift_db: Annotated[_Range, _in_range(0, 60)] = (1, 60)
    """The gain at a level of -60 dB, in dB. It falls to nothing at 0 dB."""
    attack_seconds: float = Field(default=0.3, ge=0.001, le=100)
    """The time constant with which the measured level rises, in seconds."""
    release_seconds: float = Field(default=1.0, ge=0.001, le=100)
    """The time constant with which the measured level falls, in seconds."""
    gain_db: float = Field(default=-15.0, ge=-100, le=100)
    """A further gain for the whole signal, in dB."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        from sonant.kernels.audio import follow_envelope  # Importing numba takes a while.

        time_constants = self.attack_seconds, self.release_seconds
        coeffs = [-math.expm1(-1 / (rate * seconds)) for seconds in time_constants]
        level = 20 * np.log10(follow_envelope(samples, *coeffs) + np.float32(1e-9))
        lift = rng.uniform(*self.lift_db) * np.minimum((level + 70) / 10, level / -60).clip(0, 1)
        return (samples * np.exp((lift + self.gain_db) * (math.log(10) / 20))).clip(-1, 1)


class Gain(Effect):
    """Changes the volume."""

    kind: str = "gain"
    factor: Annotated[_Range, _in_range(0, 1000)] = (0.25, 2.0)
    """The factor by which the samples are multiplied."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        return samples * rng.uniform(*self.factor)


class Clamp(Effect):
    """Clips the waveform."""

    kind: str = "clamp"
    limit: Annotated[_Range, _in_range(1e-4, 1)] = (0.02, 0.3)
    """The amplitude at which the samples are clipped, where 1 is full scale."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        limit = rng.uniform(*self.limit)
        return samples.clip(-limit, limit)


class PeakNormalize(Effect):
    """Scales the waveform so that its peak is at full scale."""

    kind: str = "peak"
    only_down: bool = False
    """Whether to scale only the audio whose peak is above full scale."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        return samples / max(float(np.abs(samples).max()), 1 if self.only_down else 1e-9)


class SyntheticNoise(Effect):
    """Adds white or brown noise."""

    kind: str = "noise"
    amplitude: Annotated[_Range, _in_range(0, 1)] = (0.0, 0.03)
    """The peak amplitude of the noise, where 1 is full scale."""
    colours: tuple[Literal["white", "brown"], ...] = Field(default=("white", "brown"), min_length=1)
    """The kinds of noise, of which one is chosen for each utterance."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        amplitude, colour = rng.uniform(*self.amplitude), rng.choice(self.colours)
        noise = 2 * rng.random(len(samples), np.float32) - 1
        if colour == "brown":  # A random walk that reflects at -1 and 1.
            walk = (noise.cumsum(dtype=float) / 16 - 1) / 4
            noise = (4 * np.abs(walk - walk.round()) - 1).astype(np.float32)
        return samples + amplitude * noise


class Telephone(Effect):
    """Simulates a telephone line: the band from 300 to 3,400 Hz, in 8-bit µ-law at 8 kHz."""

    kind: str = "telephone"

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        narrow = soxr.resample(np.pad(samples, (0, rate // 100)), rate, 8000, "LQ")
        size = 1024 * math.ceil(len(narrow) / 1024)
        band = np.interp(np.fft.rfftfreq(size, 1 / 8000), (200, 300, 3400, 3600), (0, 1, 1, 0))
        filtered = np.fft.irfft(np.fft.rfft(narrow, size) * band.astype(np.float32)).clip(-1, 1)
        codes = (np.log1p(255 * np.abs(filtered)) * (127 / math.log(256))).round()
        decoded = np.sign(filtered) * np.expm1(codes * (math.log(256) / 127)) / 255
        return soxr.resample(decoded, 8000, rate, "LQ")[: len(samples)]


class BackgroundNoise(Effect):
    """Mixes in recorded background noise."""

    kind: str = "background"
    source: Annotated[str, AfterValidator(lambda path: os.path.abspath(os.path.expanduser(path)))]
    """A noise recording, a folder of them, or a text file that names one on each line."""
    snr_db: Annotated[_Range, _in_range(-40, 100)] = (5, 25)
    """The signal-to-noise ratio, in dB."""
    clips: Annotated[_Range, _in_range(0, 100)] = (1, 1)
    """The number of noise recordings that are mixed together."""
    share: _Fraction = 1.0
    """The fraction of the utterance that the noise covers."""

    def check(self) -> None:
        first_files = _list_noise_files(self.source)[:20]
        if all(_load_noise_clip(file, 16_000) is None for file in first_files):
            raise SonantError(f"{self.source} has no noise that can be read. Name recordings.")

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        files = _list_noise_files(self.source)
        count = max(round(self.share * len(samples)), 1)
        noise = np.zeros(count, np.float32)
        for _ in range(rng.integers(round(self.clips[0]), round(self.clips[1]) + 1)):
            clip = _load_noise_clip(files[rng.integers(len(files))], rate)
            if clip is not None:
                noise += clip.take(rng.integers(len(clip)) + np.arange(count), mode="wrap")
        mixed = samples.copy()
        start = rng.integers(len(samples) - count + 1)
        covered = mixed[start : start + count]
        ratio = float(np.square(covered).sum()) / (float(np.square(noise).sum()) or math.inf)
        covered += noise * (math.sqrt(ratio) * 10 ** (-rng.uniform(*self.snr_db) / 20))
        return mixed


@cache
def _list_noise_files(source: str) -> list[FileSource]:
    path = Path(source)
    if path.is_dir():
        names = sorted(str(file) for file in path.rglob("[!.]*") if has_audio_suffix(file.name))
        return [FileSource(name) for name in names]
    if has_audio_suffix(source):
        return [FileSource(source)]
    return [FileSource(line, ("", str(path.parent))) for _, line in read_lines(path, UTF8_ONLY)]


@lru_cache(maxsize=_CLIP_CACHE_SIZE)
def _load_noise_clip(file: FileSource, rate: int) -> Samples | None:
    """Load the start of a noise recording, or warn and return `None` if it is unusable."""
    try:
        parts, span = [], AudioSpan(file)
        for block in read_blocks(span):
            if isinstance(block, Audio):
                parts.append(block.resample(rate))
            if sum(map(len, parts)) >= _CLIP_SECONDS * rate:
                break
        clip = np.concatenate([np.zeros(0, np.float32), *parts])[: round(_CLIP_SECONDS * rate)]
        if is_silent(Audio(clip, rate)):
            raise AudioError(span, "is silent. Remove it.")
    except AudioError as error:
        log.warning("Noise that is left out: %s", error)
        return None
    return clip.copy()
