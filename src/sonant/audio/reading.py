"""Any recording, at any rate and with any number of channels, as mono samples."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from sonant.errors import SonantError

Samples = NDArray[np.float32]

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".opus", ".ogg", ".mp3", ".m4a", ".aac", ".sph"),
    *(".aif", ".aiff", ".au", ".wma", ".webm", ".mp4", ".mkv", ".mov"),
)
MAX_SECONDS = 1800.0
"""The longest stretch that is read as one utterance."""
_OVERSHOOT_SECONDS = 0.5  # A segment may end this far past its recording, as in Kaldi.


class AudioError(SonantError):
    """One recording cannot be used."""

    def __init__(self, name: object, reason: str) -> None:
        super().__init__(f"{name} {reason}")


@dataclass(frozen=True, slots=True)
class AudioSpan:
    """A recording, or a part of it."""

    source: Path | bytes
    offset: float = 0.0
    duration: float | None = None
    """`None` runs to the end."""
    channel: int | None = None
    """Counted from 0. `None` mixes all the channels."""

    def __str__(self) -> str:
        return "the audio" if isinstance(self.source, bytes) else str(self.source)


@dataclass(frozen=True)
class Audio:
    samples: Samples  # (N,)
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at_rate(self, rate: int) -> Samples:
        return self.samples if rate == self.rate else soxr.resample(self.samples, self.rate, rate)


def read_audio(span: AudioSpan) -> Audio:
    """Decode `span`. The type of file is told by its content, not its name."""
    try:
        file = io.BytesIO(span.source) if isinstance(span.source, bytes) else span.source.open("rb")
    except FileNotFoundError:
        raise AudioError(span, "is missing. Check the path.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise AudioError(span, f"cannot be opened ({reason}). Check the path.") from None
    with file:
        try:
            samples, rate = _read_with_libsndfile(file, span)
        except soundfile.SoundFileError:
            file.seek(0)
            samples, rate = _read_with_ffmpeg(file, span)
    if (span.offset and not len(samples)) or (
        span.duration and len(samples) / rate < span.duration - _OVERSHOOT_SECONDS
    ):
        raise AudioError(span, "ends before this segment does. Check its times, in seconds.")
    if span.channel is not None:
        if span.channel >= samples.shape[1]:
            raise AudioError(span, f"has no channel {span.channel}. Channels count from 0.")
        samples = samples[:, span.channel, None]
    return _to_mono(samples, rate, span)


def audio_from_array(array: object, rate: int) -> Audio:
    """Integer or float samples, shaped (samples), (samples, channels) or (channels, samples)."""
    samples = np.asarray(array)
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "iuf":
        raise AudioError(
            f"The {type(array).__name__} of {samples.dtype} with shape {samples.shape}",
            "is not audio. Pass a path, bytes, or an array of samples with one or two axes.",
        )
    if samples.dtype.kind != "f":
        middle = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / middle - (samples.dtype.kind == "u")
    if samples.ndim == 1 or not samples.size:
        samples = samples.reshape(-1, 1)
    elif samples.shape[0] < samples.shape[1]:
        samples = samples.T
    _check_length(len(samples), rate, "the array")
    return _to_mono(samples.astype(np.float32), rate, "the array")


def _to_mono(samples: Samples, rate: int, name: object) -> Audio:
    mono = samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)
    if not np.isfinite(mono).all():
        raise AudioError(name, "has samples that are not numbers. Export it again.")
    return Audio(np.ascontiguousarray(mono), rate)


def _check_length(samples: int, rate: int, name: object) -> None:
    if not 1000 <= rate <= 768_000:
        raise AudioError(name, f"has a sample rate of {rate} Hz. Use 1,000 to 768,000 Hz.")
    if samples > MAX_SECONDS * rate:
        limit = f"{MAX_SECONDS / 60:.0f} minutes"
        raise AudioError(name, f"is longer than the limit of {limit}. Cut it into pieces.")


def _read_with_libsndfile(file: BinaryIO, span: AudioSpan) -> tuple[Samples, int]:
    with soundfile.SoundFile(_Nameless(file)) as sound:
        rate = sound.samplerate
        start = min(round(span.offset * rate), sound.frames)
        count = sound.frames - start
        if span.duration is not None:
            count = min(count, round(span.duration * rate))
        _check_length(count, rate, span)
        if start:
            sound.seek(start)
        return sound.read(count, dtype="float32", always_2d=True), rate


class _Nameless:
    """Hides a file's name from soundfile, which would trust a suffix such as `.raw`."""

    def __init__(self, file: BinaryIO) -> None:
        self.seek, self.tell, self.read = file.seek, file.tell, file.read


def _read_with_ffmpeg(file: BinaryIO, span: AudioSpan) -> tuple[Samples, int]:
    import av  # Slow to import, and most corpora never need it.

    pieces, rate, position = [], 0, 0
    try:
        # With no protocol allowed, a playlist cannot lead to another file or an address.
        with av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
            to_float = av.AudioResampler(format="fltp")
            for decoded in container.decode(audio=0):
                rate = decoded.sample_rate
                start = round(span.offset * rate)
                end = None if span.duration is None else start + round(span.duration * rate)
                for frame in to_float.resample(decoded):
                    stop = None if end is None else max(end - position, 0)
                    pieces.append(frame.to_ndarray().T[max(start - position, 0) : stop].copy())
                    position += frame.samples
                _check_length(position - start, rate, span)
                if end is not None and position >= end:
                    break
        return np.concatenate(pieces).astype(np.float32, copy=False), rate
    except (av.FFmpegError, OSError, IndexError, ValueError):
        raise AudioError(span, "is not readable as audio. Check that it plays.") from None
