"""Augmentation of the sound itself. Each range is drawn from evenly, once for an utterance."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
import soxr
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from sonant.audio.augment import Augmentation
from sonant.audio.reading import Audio, Samples
from sonant.schedules import Scheduled

Rng = np.random.Generator
_GRAIN_SECONDS, _REACH_SECONDS = 0.03, 0.006


def _as_pair(value: Any) -> Any:
    return (value, value) if isinstance(value, int | float) else value


def within(low: float, high: float) -> AfterValidator:
    def check(pair: tuple[float, float]) -> tuple[float, float]:
        if not low <= pair[0] <= pair[1] <= high:
            raise ValueError(f"write a number or [least, most], from {low:g} to {high:g}.")
        return pair

    return AfterValidator(check)


Range = Annotated[tuple[float, float], BeforeValidator(_as_pair)]
Factors = Annotated[Range, within(0.25, 4)]
Share = Annotated[float, Field(ge=0, le=1)]


class Effect(Augmentation):
    """Effects come before the augmentations of features, in the order in which they are written."""

    probability: Scheduled = 0.5

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        """A changed copy of one channel."""
        raise NotImplementedError

    def check(self) -> None:
        """Refuse now whatever would fail later."""

    def play(self, audio: Audio, rng: Rng) -> Audio:
        """Every channel gets the same draws."""
        seed, changed = rng.integers(1 << 62), []
        for one in audio.channels():
            samples = self.process(one.samples, audio.rate, np.random.default_rng(seed))
            changed.append(samples.astype(np.float32, copy=False))
        return Audio.of_channels(changed, audio.rate)


def _read_at(samples: Samples, places: NDArray[Any]) -> Samples:
    """By linear interpolation, and with zeros outside."""
    padded, below = np.pad(samples, 1), np.floor(places).astype(np.intp)
    lower, upper = (padded.take(below + step, mode="clip") for step in (1, 2))
    return lower + (upper - lower) * (places - below).astype(np.float32)


def _retime(samples: Samples, rate: int, count: int, source: Callable[[Any], Any]) -> Samples:
    """`count` samples at the same pitch, each from about the place that `source` gives for it."""
    from sonant.kernels.effect_loops import overlap_add  # Importing numba takes a while.

    hop, reach = round(_GRAIN_SECONDS * rate / 2), round(_REACH_SECONDS * rate)
    centres = np.clip(source(np.arange(0, count + hop, hop)), 0, len(samples)).astype(np.intp)
    padded = np.pad(samples, (hop + reach, 2 * hop + reach))
    window = np.hanning(2 * hop + 1)[:-1].astype(np.float32)
    return overlap_add(padded, centres + reach, window, reach)[hop : hop + count]


class Bend(Effect):
    """The pitch glides from where it is to this many cents away. The timing stays."""

    kind: str = "bend"
    cents: Annotated[Range, within(-2400, 2400)] = (-400, 400)

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        count = len(samples)
        slope = math.log(2) * (rng.uniform(*self.cents) or 1e-6) / 1200 / count

        def played_at(place: Any) -> Any:  # When a tape that speeds up smoothly would reach it.
            return -np.expm1(-slope * place) / slope

        bent = _read_at(samples, -np.log1p(-slope * np.arange(played_at(count))) / slope)
        return _retime(bent, rate, count, played_at)


class Resample(Effect):
    """It is played this many times as fast, and so as high."""

    kind: str = "resample"
    factor: Factors = (0.9, 1.1)

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        played = soxr.resample(samples, rate * rng.uniform(*self.factor), rate, "LQ")
        return played if len(played) else samples


class Stretch(Effect):
    """It lasts this many times as long, at the same pitch."""

    kind: str = "stretch"
    factor: Factors = (0.8, 1.25)

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        factor = rng.uniform(*self.factor)
        return _retime(samples, rate, math.ceil(len(samples) * factor), lambda at: at / factor)


class Chorus(Effect):
    """Adds a late copy, whose delay sweeps up and down."""

    kind: str = "chorus"
    delay_seconds: Share = 0.055
    depth_seconds: Share = 0.002
    sweep_hz: float = Field(default=0.25, ge=0, le=100)
    gain: Share = 0.4

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        places = np.arange(len(samples))
        sweep = self.sweep(rng.random() + places * (self.sweep_hz / rate))
        copy = _read_at(samples, places - rate * (self.delay_seconds + self.depth_seconds * sweep))
        return (samples + self.gain * copy) / (1 + self.gain)

    def sweep(self, turns: NDArray[Any]) -> NDArray[Any]:
        return 2 * np.abs(turns - turns.round())


class Flanger(Chorus):
    """A chorus with hardly any delay."""

    kind: str = "flanger"
    delay_seconds: Share = 0.0
    sweep_hz: float = Field(default=0.5, ge=0, le=100)
    gain: Share = 0.71

    def sweep(self, turns: NDArray[Any]) -> NDArray[Any]:
        return np.sin(np.pi * turns.astype(np.float32)) ** 2


class Echo(Effect):
    """An echo for each decay. The later ones repeat the earlier too."""

    kind: str = "echo"
    delay_seconds: Annotated[Range, within(0.001, 10)] = (0.001, 0.1)
    decays: tuple[Share, ...] = Field(default=(0.25, 0.3), min_length=1, max_length=20)

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        heard: NDArray[np.floating] = samples
        for decay in self.decays:
            late = np.pad(heard, (round(rng.uniform(*self.delay_seconds) * rate), 0))
            heard = (heard + decay * late[: len(heard)]) / (1 + decay)
        return heard


class Reverb(Effect):
    """Adds the sound convolved with noise that fades by 60 dB in `rt60_seconds`."""

    kind: str = "reverb"
    rt60_seconds: Annotated[Range, within(0, 20)] = (0.2, 0.8)
    wet: Annotated[Range, within(0, 100)] = (0.2, 1.0)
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
    lift_db: Annotated[Range, within(0, 60)] = (1, 60)
    attack_seconds: float = Field(default=0.3, ge=0.001, le=100)
    release_seconds: float = Field(default=1.0, ge=0.001, le=100)
    gain_db: float = Field(default=-15.0, ge=-100, le=100)

    def process(self, samples: Samples, rate: int, rng: Rng) -> NDArray[np.floating]:
        from sonant.kernels.effect_loops import follow_level  # Importing numba takes a while.

        rates = (-math.expm1(-1 / (rate * s)) for s in (self.attack_seconds, self.release_seconds))
        level = 20 * np.log10(follow_level(samples, *rates) + np.float32(1e-9))
        lift = rng.uniform(*self.lift_db) * np.minimum((level + 70) / 10, level / -60).clip(0, 1)
        return (samples * np.exp((lift + self.gain_db) * (math.log(10) / 20))).clip(-1, 1)


class Gain(Effect):
    """Scales the samples."""

    kind: str = "gain"
    factor: Annotated[Range, within(0, 1000)] = (0.25, 2.0)

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        return samples * rng.uniform(*self.factor)


class Clamp(Effect):
    """Cuts off whatever passes `limit`, where 1 is full scale."""

    kind: str = "clamp"
    limit: Annotated[Range, within(1e-4, 1)] = (0.02, 0.3)

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        limit = rng.uniform(*self.limit)
        return samples.clip(-limit, limit)


class Peak(Effect):
    """Scales the sound so that its peak is full scale."""

    kind: str = "peak"
    only_down: bool = False

    def process(self, samples: Samples, rate: int, rng: Rng) -> Samples:
        return samples / max(float(np.abs(samples).max()), 1 if self.only_down else 1e-9)


class Noise(Effect):
    """Adds white or brown noise."""

    kind: str = "noise"
    amplitude: Annotated[Range, within(0, 1)] = (0.0, 0.03)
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
