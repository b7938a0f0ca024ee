"""Augmentation of the sound itself. Each range is drawn from evenly, once for an utterance.

The effect that adds recorded noise.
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

from sonant.audio.augment import Augmentation
from sonant.audio.io import Audio, AudioSpan, Samples, is_silent, read_blocks
from sonant.audio.sources import AudioError, FileSource, has_audio_suffix
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.schedules import ScheduledFloat
from sonant.utils.text_files import UTF8_ONLY, read_lines

Rng = np.random.Generator
_GRAIN_SECONDS, _SEARCH_SECONDS = 0.03, 0.006


def _as_pair(value: Any) -> Any:
    return (value, value) if isinstance(value, int | float) else value


def _in_range(low: float, high: float) -> AfterValidator:
    def check(pair: tuple[float, float]) -> tuple[float, float]:
        if not low <= pair[0] <= pair[1] <= high:
            raise ValueError(f"write a number or [least, most], from {low:g} to {high:g}.")
        return pair

    return AfterValidator(check)


_Range = Annotated[tuple[float, float], BeforeValidator(_as_pair)]
_FactorRange = Annotated[_Range, _in_range(0.25, 4)]
_Fraction = Annotated[float, Field(ge=0, le=1)]


class Effect(Augmentation):
    """Effects come before the augmentations of features, in the order in which they are written."""

    probability: ScheduledFloat = 0.5

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        """A changed copy of one channel."""
        raise NotImplementedError

    def check(self) -> None:
        """Refuse now whatever would fail later."""

    def process_audio(self, audio: Audio, rng: Rng) -> Audio:
        """Every channel gets the same draws."""
        seed, changed = rng.integers(1 << 62), []
        for one in audio.split_channels():
            samples = self.process(one.samples, audio.sample_rate, np.random.default_rng(seed))
            changed.append(samples.astype(np.float32, copy=False))
        return Audio.from_channels(changed, audio.sample_rate)


def _interpolate(samples: Samples, places: NDArray[Any]) -> Samples:
    """By linear interpolation, and with zeros outside."""
    padded, below = np.pad(samples, 1), np.floor(places).astype(np.intp)
    lower, upper = (padded.take(below + step, mode="clip") for step in (1, 2))
    return lower + (upper - lower) * (places - below).astype(np.float32)


def _wsola(samples: Samples, rate: int, count: int, source: Callable[[Any], Any]) -> Samples:
    """`count` samples at the same pitch, each from about the place that `source` gives for it."""
    from sonant.kernels.audio import wsola  # Importing numba takes a while.

    hop, reach = round(_GRAIN_SECONDS * rate / 2), round(_SEARCH_SECONDS * rate)
    centres = np.clip(source(np.arange(0, count + hop, hop)), 0, len(samples)).astype(np.intp)
    padded = np.pad(samples, (hop + reach, 2 * hop + reach))
    window = np.hanning(2 * hop + 1)[:-1].astype(np.float32)
    return wsola(padded, centres + reach, window, reach)[hop : hop + count]


class PitchBend(Effect):
    """The pitch glides from where it is to this many cents away. The timing stays."""

    kind: str = "bend"
    cents: Annotated[_Range, _in_range(-2400, 2400)] = (-400, 400)

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        count = len(samples)
        slope = math.log(2) * (rng.uniform(*self.cents) or 1e-6) / 1200 / count

        def played_at(place: Any) -> Any:  # When a tape that speeds up smoothly would reach it.
            return -np.expm1(-slope * place) / slope

        bent = _interpolate(samples, -np.log1p(-slope * np.arange(played_at(count))) / slope)
        return _wsola(bent, rate, count, played_at)


class Resample(Effect):
    """It is played this many times as fast, and so as high."""

    kind: str = "resample"
    factor: _FactorRange = (0.9, 1.1)

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        played = soxr.resample(samples, rate * rng.uniform(*self.factor), rate, "LQ")
        return played if len(played) else samples


class TimeStretch(Effect):
    """It lasts this many times as long, at the same pitch."""

    kind: str = "stretch"
    factor: _FactorRange = (0.8, 1.25)

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        factor = rng.uniform(*self.factor)
        return _wsola(samples, rate, math.ceil(len(samples) * factor), lambda at: at / factor)


class Chorus(Effect):
    """Adds a late copy, whose delay sweeps up and down."""

    kind: str = "chorus"
    delay_seconds: _Fraction = 0.055
    depth_seconds: _Fraction = 0.002
    sweep_hz: float = Field(default=0.25, ge=0, le=100)
    gain: _Fraction = 0.4

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        places = np.arange(len(samples))
        sweep = self.lfo(rng.random() + places * (self.sweep_hz / rate))
        copy = _interpolate(
            samples, places - rate * (self.delay_seconds + self.depth_seconds * sweep)
        )
        return (samples + self.gain * copy) / (1 + self.gain)

    def lfo(self, turns: NDArray[Any]) -> NDArray[Any]:
        return 2 * np.abs(turns - turns.round())


class Flanger(Chorus):
    """A chorus with hardly any delay."""

    kind: str = "flanger"
    delay_seconds: _Fraction = 0.0
    sweep_hz: float = Field(default=0.5, ge=0, le=100)
    gain: _Fraction = 0.71

    def lfo(self, turns: NDArray[Any]) -> NDArray[Any]:
        return np.sin(np.pi * turns.astype(np.float32)) ** 2


class Echo(Effect):
    """An echo for each decay. The later ones repeat the earlier too."""

    kind: str = "echo"
    delay_seconds: Annotated[_Range, _in_range(0.001, 10)] = (0.001, 0.1)
    decays: tuple[_Fraction, ...] = Field(default=(0.25, 0.3), min_length=1, max_length=20)

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        heard: NDArray[np.floating] = samples
        for decay in self.decays:
            late = np.pad(heard, (round(rng.uniform(*self.delay_seconds) * rate), 0))
            heard = (heard + decay * late[: len(heard)]) / (1 + decay)
        return heard


class Reverb(Effect):
    """Adds the sound convolved with noise that fades by 60 dB in `rt60_seconds`."""

    kind: str = "reverb"
    rt60_seconds: Annotated[_Range, _in_range(0, 20)] = (0.2, 0.8)
    wet: Annotated[_Range, _in_range(0, 100)] = (0.2, 1.0)
    """Its amplitude, against the direct sound's."""

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        count, wet = 1 + round(rng.uniform(*self.rt60_seconds) * rate), rng.uniform(*self.wet)
        response = rng.standard_normal(count, np.float32)
        response *= np.exp(np.linspace(0, math.log(1e-3), count, dtype=np.float32))
        response *= wet / math.sqrt(np.square(response).sum())
        response[0] = 1
        size = 4096 * math.ceil((len(samples) + count) / 4096)
        size = min(
            one for base in (2, 3, 5) if (one := base << (size // base).bit_length()) >= size
        )
        heard = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size), size)
        return heard[: len(samples)] / math.hypot(1, wet)


class Compand(Effect):
    """Makes quiet stretches louder: -60 dB is raised by `lift_db`, and 0 dB not at all."""

    kind: str = "compand"
    lift_db: Annotated[_Range, _in_range(0, 60)] = (1, 60)
    attack_seconds: float = Field(default=0.3, ge=0.001, le=100)
    release_seconds: float = Field(default=1.0, ge=0.001, le=100)
    gain_db: float = Field(default=-15.0, ge=-100, le=100)

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        from sonant.kernels.audio import follow_envelope  # Importing numba takes a while.

        rates = (-math.expm1(-1 / (rate * s)) for s in (self.attack_seconds, self.release_seconds))
        level = 20 * np.log10(follow_envelope(samples, *rates) + np.float32(1e-9))
        lift = rng.uniform(*self.lift_db) * np.minimum((level + 70) / 10, level / -60).clip(0, 1)
        return (samples * np.exp((lift + self.gain_db) * (math.log(10) / 20))).clip(-1, 1)


class Gain(Effect):
    """Scales the samples."""

    kind: str = "gain"
    factor: Annotated[_Range, _in_range(0, 1000)] = (0.25, 2.0)

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        return samples * rng.uniform(*self.factor)


class Clamp(Effect):
    """Cuts off whatever passes `limit`, where 1 is full scale."""

    kind: str = "clamp"
    limit: Annotated[_Range, _in_range(1e-4, 1)] = (0.02, 0.3)

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        limit = rng.uniform(*self.limit)
        return samples.clip(-limit, limit)


class PeakNormalize(Effect):
    """Scales the sound so that its peak is full scale."""

    kind: str = "peak"
    only_down: bool = False

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        return samples / max(float(np.abs(samples).max()), 1 if self.only_down else 1e-9)


class SyntheticNoise(Effect):
    """Adds white or brown noise."""

    kind: str = "noise"
    amplitude: Annotated[_Range, _in_range(0, 1)] = (0.0, 0.03)
    """Its peak, where 1 is full scale."""
    colours: tuple[Literal["white", "brown"], ...] = Field(default=("white", "brown"), min_length=1)

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        amplitude, colour = rng.uniform(*self.amplitude), rng.choice(self.colours)
        noise = 2 * rng.random(len(samples), np.float32) - 1
        if colour == "brown":  # A random walk between two walls, which it reflects from.
            walk = (noise.cumsum(dtype=float) / 16 - 1) / 4
            noise = (4 * np.abs(walk - walk.round()) - 1).astype(np.float32)
        return samples + amplitude * noise


class Telephone(Effect):
    """The band from 300 to 3,400 Hz, in 8-bit µ-law at 8 kHz."""

    kind: str = "telephone"

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        narrow = soxr.resample(np.pad(samples, (0, rate // 100)), rate, 8000, "LQ")
        size = 1024 * math.ceil(len(narrow) / 1024)
        band = np.interp(np.fft.rfftfreq(size, 1 / 8000), (200, 300, 3400, 3600), (0, 1, 1, 0))
        line = np.fft.irfft(np.fft.rfft(narrow, size) * band.astype(np.float32)).clip(-1, 1)
        steps = (np.log1p(255 * np.abs(line)) * (127 / math.log(256))).round()
        coded = np.sign(line) * np.expm1(steps * (math.log(256) / 127)) / 255
        return soxr.resample(coded, 8000, rate, "LQ")[: len(samples)]


_CLIP_SECONDS, _CLIP_CACHE_SIZE = 30.0, 200


class BackgroundNoise(Effect):
    """Adds recorded noise."""

    kind: str = "background"
    source: Annotated[str, AfterValidator(lambda path: os.path.abspath(os.path.expanduser(path)))]
    """A recording, a folder of them, or a file that names one on each line."""
    snr_db: Annotated[_Range, _in_range(-40, 100)] = (5, 25)
    clips: Annotated[_Range, _in_range(0, 100)] = (1, 1)
    """How many recordings are mixed."""
    share: _Fraction = 1.0
    """Of the utterance, which they cover."""

    def check(self) -> None:
        if all(
            _load_noise_clip(file, 16_000) is None for file in _list_noise_files(self.source)[:20]
        ):
            raise SonantError(f"{self.source} has no noise that can be read. Name recordings.")

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        files, count = _list_noise_files(self.source), max(round(self.share * len(samples)), 1)
        noise = np.zeros(count, np.float32)
        for _ in range(rng.integers(round(self.clips[0]), round(self.clips[1]) + 1)):
            if (clip := _load_noise_clip(files[rng.integers(len(files))], rate)) is not None:
                noise += clip.take(rng.integers(len(clip)) + np.arange(count), mode="wrap")
        mixed, start = samples.copy(), rng.integers(len(samples) - count + 1)
        covered = mixed[start : start + count]
        ratio = float(np.square(covered).sum()) / (float(np.square(noise).sum()) or math.inf)
        covered += noise * (math.sqrt(ratio) * 10 ** (-rng.uniform(*self.snr_db) / 20))
        return mixed


@cache
def _list_noise_files(source: str) -> list[FileSource]:
    if (path := Path(source)).is_dir():
        found = sorted(str(one) for one in path.rglob("[!.]*") if has_audio_suffix(one.name))
        return [FileSource(name) for name in found]
    if has_audio_suffix(source):
        return [FileSource(source)]
    return [FileSource(line, ("", str(path.parent))) for _, line in read_lines(path, UTF8_ONLY)]


@lru_cache(maxsize=_CLIP_CACHE_SIZE)
def _load_noise_clip(file: FileSource, rate: int) -> Samples | None:
    """Its start. One that cannot be used is reported, and adds nothing."""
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
