"""Mixing channels to mono so that a channel wired the wrong way round cancels nothing.

Channels are averaged. One whose polarity is opposite to the loudest channel's is inverted first.
Polarity is judged in the band of speech, so that a hum or an offset cannot decide it.

Any recording, at any rate and with any number of channels, as mono samples.
"""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from sonant.audio.backends.base import NotAudioError
from sonant.audio.backends.decode import (
    DecodedBlock,
    DecodeRequest,
    LostSpan,
    decode_blocks,
    read_header_seconds,
)
from sonant.audio.backends.libsndfile import needs_sph2pipe
from sonant.audio.kaldi_ark import read_kaldi_matrix
from sonant.audio.sources import (
    ArchiveSource,
    AudioError,
    AudioSource,
    BytesSource,
    DamagedAudioError,
    FileSource,
    TextSource,
    has_audio_suffix,
)
from sonant.utils.console import format_clock, format_first_few, log
from sonant.utils.errors import SonantError

Samples = NDArray[np.float32]
_Covariance = NDArray[np.float64]  # (..., channels, channels)

_BAND_BLOCK_SECONDS = 0.0005  # Differences between sums over this long pass about 300 to 1,500 Hz.
_INVERTED_CORRELATION = -0.3  # A correlation that unrelated channels do not reach over a recording,
_CERTAIN_CORRELATION = 0.9  # and one that microphones set apart do not reach over a second.
_WINDOW_BLOCKS = 2000
_HOP_BLOCKS, _COVARIANCE_DECAY = 20, 0.99  # A stream decides every 10 ms, by about its last second.
_STREAM_INVERTED_CORRELATION = -0.5


def _downmix(samples: Samples, rate: int) -> Samples:  # (N, channels) → (N,)
    """A stretch whose polarity plainly differs from the rest, as after an edit, follows its own."""
    block = _band_block_samples(rate)
    if not len(band := _speech_band(samples, rate)):
        return samples.mean(axis=1)
    windows = np.array_split(band, max(len(band) // _WINDOW_BLOCKS, 1))
    covariances = np.stack([_covariance(window) for window in windows])
    total = covariances.sum(axis=0)
    loudest = int(total.diagonal().argmax())
    local = _correlations(covariances, loudest)
    is_inverted = np.where(
        np.abs(local) > _CERTAIN_CORRELATION,
        local < 0,
        _correlations(total, loudest) < _INVERTED_CORRELATION,
    )
    if not is_inverted.any():
        return samples.mean(axis=1)
    parts = np.split(samples, np.cumsum([block * len(window) for window in windows[:-1]]))
    return np.concatenate(
        [_average_channels(*pair) for pair in zip(parts, is_inverted, strict=True)]
    )


class StreamingDownmixer:
    """Mixes samples as they arrive, by those before them. How they are parted changes nothing."""

    def __init__(self, rate: int, channels: int) -> None:
        self.channels, self._rate, self._hop = (
            channels,
            rate,
            _HOP_BLOCKS * _band_block_samples(rate),
        )
        self._covariance = np.zeros((channels, channels))
        self._is_inverted = np.zeros(channels, bool)
        self._buffer: Samples = np.zeros((0, channels), np.float32)  # Less than a hop.

    def __call__(self, samples: Samples) -> Samples:  # (N, channels) → (N,)
        mixed = []
        for part in np.split(
            samples, range(self._hop - len(self._buffer), len(samples), self._hop)
        ):
            mixed.append(_average_channels(part, self._is_inverted))
            self._buffer = np.concatenate([self._buffer, part])
            if len(self._buffer) == self._hop:
                self._update_polarity()
        return np.concatenate(mixed)

    def _update_polarity(self) -> None:
        band, self._buffer = _speech_band(self._buffer, self._rate), self._buffer[:0]
        self._covariance = _COVARIANCE_DECAY * self._covariance + _covariance(band)
        loudest = int(self._covariance.diagonal().argmax())
        # An inverted channel stays so until it agrees with the loudest, so that it cannot flutter.
        was_opposed = self._is_inverted != self._is_inverted[loudest]
        limits = np.where(was_opposed, 0, _STREAM_INVERTED_CORRELATION)
        self._is_inverted = _correlations(self._covariance, loudest) < limits


def _speech_band(samples: Samples, rate: int) -> Samples:  # (N, channels) → (about 2 kHz, channels)
    block, channels = _band_block_samples(rate), samples.shape[1]
    blocks = samples[: len(samples) - len(samples) % block].reshape(-1, block * channels)
    return np.diff(blocks @ np.tile(np.eye(channels, dtype=np.float32), (block, 1)), axis=0)


def _band_block_samples(rate: int) -> int:
    return max(round(_BAND_BLOCK_SECONDS * rate), 1)


def _covariance(band: Samples) -> _Covariance:
    precise = band.astype(np.float64)
    return precise.T @ precise


def _correlations(covariance: _Covariance, channel: int) -> NDArray[np.float64]:
    """Of each channel with this one, or 0 where either is silent."""
    deviations = np.sqrt(covariance.diagonal(axis1=-2, axis2=-1))
    return covariance[..., channel] / (deviations * deviations[..., [channel]]).clip(min=1e-30)


def _average_channels(samples: Samples, is_inverted: NDArray[np.bool_]) -> Samples:
    """The first channel keeps its polarity."""
    signs = np.where(is_inverted == is_inverted[0], np.float32(1), np.float32(-1))
    return (samples * signs).mean(axis=1)


MAX_READ_SECONDS = 1800.0
"""The longest stretch that is read as one utterance."""
MAX_READ_SAMPLES = 400_000_000
"""The most samples in that stretch, over all its channels."""
STORED_FRAME_SECONDS = 0.01
SECONDS_PER_CHAR = 0.0625
"""Text is batched and limited as if it were spoken at this pace."""
_MAX_TEXT_CHARS = 5000
_SILENCE_PEAK_TO_PEAK = 1e-4
"""From peak to peak: three steps of 16-bit audio."""
_SILENCE_24_BIT = 3e-7  # The same, for 24 bits.
_BLOCK_SAMPLES, _WHOLE_FILE = 1 << 19, 1 << 62  # The first is under the limit at any rate.
_OVERSHOOT_SECONDS = 0.5  # A segment may end this far past its recording, as in Kaldi.


@dataclass(slots=True, unsafe_hash=True)  # Never changed, but freezing slows a long listing.
class AudioSpan:
    """A recording, or a part of it."""

    source: AudioSource
    offset: float = 0.0
    duration: float | None = None
    """`None` runs to the end."""
    channel: int | None = None
    """Counted from 0. `None` mixes all the channels."""
    speed: float = 1.0
    """The recording is played this much faster, and the times count after that."""

    @classmethod
    def of(cls, recording: str | os.PathLike[str] | bytes) -> "AudioSpan":
        """All of a file, given its path or its content."""
        return cls(
            BytesSource(recording)
            if isinstance(recording, bytes)
            else FileSource(os.fspath(recording))
        )

    def __str__(self) -> str:
        return str(self.source)


@dataclass(frozen=True)
class Audio:
    samples: Samples  # (N,)
    sample_rate: int
    multichannel: Samples | None = None  # (N, channels), if there are several
    lost_spans: tuple[LostSpan, ...] = ()
    """The damage that starts in this block of a file, in seconds from the start of its span."""

    @classmethod
    def from_channels(cls, channels: Sequence[Samples] | Samples, rate: int) -> "Audio":
        if len(channels) == 1:
            return cls(channels[0], rate)
        return _to_mono(np.stack(list(channels), axis=1), rate, "the audio")

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def split_channels(self) -> list["Audio"]:
        if self.multichannel is None:
            return [self]
        return [Audio(np.ascontiguousarray(one), self.sample_rate) for one in self.multichannel.T]

    def resample(self, rate: int) -> Samples:
        return (
            self.samples
            if rate == self.sample_rate
            else soxr.resample(self.samples, self.sample_rate, rate)
        )

    def encode(self, kind: str = "FLAC") -> bytes:
        """As a file. FLAC has 16 bits if they lose nothing, and otherwise 24."""
        file, steps = io.BytesIO(), self.samples * 32768
        if kind == "FLAC" and np.array_equal(steps, steps.round().clip(-32768, 32767)):
            soundfile.write(file, steps.astype(np.int16), self.sample_rate, "PCM_16", format=kind)
        else:
            subtype = "PCM_24" if kind == "FLAC" else None
            soundfile.write(file, self.samples.clip(-1, 1), self.sample_rate, subtype, format=kind)
        return file.getvalue()


@dataclass(frozen=True)
class StoredFeatures:
    """What some corpora have in place of audio."""

    samples: NDArray[np.float32]  # (T, F)

    @property
    def seconds(self) -> float:
        return len(self.samples) * STORED_FRAME_SECONDS


@dataclass(frozen=True)
class TextInput:
    """What others have."""

    text: str

    @property
    def samples(self) -> Samples:
        return np.array(list(map(ord, self.text)), np.float32)

    @property
    def seconds(self) -> float:
        return len(self.text) * SECONDS_PER_CHAR


Signal = Audio | StoredFeatures | TextInput


def is_silent(signal: Signal) -> bool:
    if isinstance(signal, TextInput):
        return not signal.text.strip()
    return not signal.samples.size or bool(np.ptp(signal.samples) < _SILENCE_PEAK_TO_PEAK)


def is_digital_silence(samples: Samples) -> NDArray[np.bool_]:
    """Along the last axis, whether there is nothing, or only the dither of 16-bit audio. With more
    bits than that, far fainter sound can still be speech."""
    spread = samples.max(axis=-1, initial=-np.inf) - samples.min(axis=-1, initial=np.inf)
    if not (is_faint := np.asarray(spread < _SILENCE_PEAK_TO_PEAK)).any():
        return is_faint
    return is_faint & ((spread < _SILENCE_24_BIT) | (samples * 32768 % 1 == 0).all(axis=-1))


def read_signal(span: AudioSpan) -> Signal:
    """Decode all of `span`, as for training. If any of it is damaged, raise `AudioError`, since
    it would not match its transcript. The type of file is told by its content, not its name."""
    [signal] = read_blocks(span, _WHOLE_FILE, warn=False)
    if isinstance(signal, Audio) and signal.lost_spans:
        raise damage_error(span, signal.lost_spans)
    return signal


def read_blocks(
    span: AudioSpan, block: int = _BLOCK_SAMPLES, *, warn: bool = True
) -> Iterator[Signal]:
    """Decode what can be decoded of a span of any length, a part at a time. Silence takes the
    place of damage, which each block lists, and a warning at the end gives its times."""
    if isinstance(span.source, TextSource):
        if len(span.source.content) > _MAX_TEXT_CHARS:
            raise AudioError(
                span, f"is over the limit of {_MAX_TEXT_CHARS:,} characters. Split it."
            )
        yield TextInput(span.source.content)
        return
    seconds, losses = 0.0, list[LostSpan]()
    try:
        if isinstance(source := span.source, ArchiveSource) and source.size is None:
            with source.archive.open() as file:
                file.seek(source.offset)
                if (matrix := read_kaldi_matrix(file, span)) is not None:
                    yield _slice_features(matrix, span)
                    return
        for samples, rate, new_losses in _decode_span(span, block):
            seconds += len(samples) / rate
            if span.channel is not None:
                if span.channel >= samples.shape[1]:
                    raise AudioError(span, f"has no channel {span.channel}. Channels count from 0.")
                samples = samples[:, span.channel, None]
            audio = _to_mono(samples, rate, span)
            losses += new_losses
            if not seconds and losses:
                raise damage_error(span, losses)
            yield replace(audio, lost_spans=tuple(new_losses)) if new_losses else audio
    except FileNotFoundError:
        cure = "Check the path"
        if (
            isinstance(span.source, FileSource)
            and span.duration
            and not has_audio_suffix(str(span))
        ):
            cure += ", or give the transcript the name of its recording"
        raise AudioError(span, f"is missing. {cure}.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise AudioError(span, f"cannot be opened ({reason}). Check the path.") from None
    if losses and warn:
        log.warning("%s %s The rest is used.", span, _describe_damage(span, losses))
    if losses and losses[-1].is_at_end:
        return
    if (span.offset and not seconds and span.duration != 0) or (
        span.duration and seconds < span.duration - _OVERSHOOT_SECONDS
    ):
        cure = "Check its times, in seconds."
        if (span.duration or 0) > 100:
            cure += " If they are a table's milliseconds, name the columns start_ms and end_ms."
        raise AudioError(span, f"ends before this segment does. {cure}")


def damage_error(span: AudioSpan, losses: Sequence[LostSpan]) -> DamagedAudioError:
    return DamagedAudioError(
        span, f"{_describe_damage(span, losses)} Replace it with a whole copy."
    )


def collect_lost_spans(blocks: Iterable[Signal], losses: list[LostSpan]) -> Iterator[Signal]:
    """Pass the blocks on, and add their damage to `losses`."""
    for block in blocks:
        losses += block.lost_spans if isinstance(block, Audio) else ()
        yield block


def lost_times(losses: Iterable[LostSpan]) -> tuple[tuple[float, float], ...]:
    """Each one's start and end, as results give them."""
    return tuple((round(loss.start, 3), round(loss.end or loss.start, 3)) for loss in losses)


def _describe_damage(span: AudioSpan, losses: Sequence[LostSpan]) -> str:
    """The rest of a sentence about the file, with times as a player shows them."""

    def clock(seconds: float) -> str:
        whole, hundredths = divmod(round(100 * (span.offset + seconds)), 100)
        return f"{format_clock(whole)}.{hundredths:02}"

    stretches = [
        f"from {clock(loss.start)} " + ("on" if loss.end is None else f"to {clock(loss.end)}")
        for loss in losses
    ]
    fault = "is cut short" if losses[0].is_at_end else "is damaged"
    return f"{fault}: its audio {format_first_few(stretches)} is lost."


def measure_seconds(span: AudioSpan) -> float:
    """From the header, if that is sure. 0 for what cannot be read, which is reported later."""
    if span.duration is not None:
        return span.duration
    try:
        with span.source.open() as file:
            if (seconds := read_header_seconds(file)) is not None:
                return seconds / span.speed - span.offset
        return sum(block.seconds for block in read_blocks(span, warn=False))
    except (AudioError, OSError, ValueError):
        return 0.0


def count_channels(span: AudioSpan) -> int:
    """1 for what cannot be read, which is reported when it is used."""
    try:
        [block] = _decode_span(replace(span, offset=0, duration=0.01), _WHOLE_FILE)
        return int(block.samples.shape[1])
    except (AudioError, OSError, ValueError):
        return 1


def _decode_span(span: AudioSpan, block: int) -> Iterator[DecodedBlock]:
    duration = None if span.duration is None else span.duration * span.speed
    request = DecodeRequest(
        span.offset * span.speed, duration, partial(check_audio_limits, span), block
    )
    with span.source.open() as file:
        try:
            for samples, rate, losses in decode_blocks(file, request):
                yield DecodedBlock(
                    samples, round(rate * span.speed), [_relative_to_span(span, x) for x in losses]
                )
        except NotAudioError:
            raise AudioError(span, _explain_unreadable(file)) from None


def _relative_to_span(span: AudioSpan, loss: LostSpan) -> LostSpan:
    """On the span's own clock."""
    start = max(loss.start / span.speed - span.offset, 0)
    return loss._replace(start=start, end=loss.end and loss.end / span.speed - span.offset)


def _explain_unreadable(file: BinaryIO) -> str:
    if not file.seek(0, io.SEEK_END):
        return "is not readable as audio: the file is empty. Replace it with a whole copy."
    if needs_sph2pipe(file):
        return (
            "is SPHERE in a compression that only sph2pipe reads. Convert it with that, or name "
            "the sph2pipe command in Kaldi's wav.scp and pass --allow-commands."
        )
    return "is not readable as audio. It may be cut short or damaged: check that it plays."


def _slice_features(matrix: NDArray[np.float32], span: AudioSpan) -> StoredFeatures:
    if not np.isfinite(matrix).all():
        raise AudioError(span, "has values that are not numbers. Compute it again.")
    start = round(span.offset / STORED_FRAME_SECONDS)
    count = None if span.duration is None else round(span.duration / STORED_FRAME_SECONDS)
    frames = matrix[start:][:count]
    check_audio_limits(span, len(frames) * 160, 1, 16_000)
    return StoredFeatures(frames)


def read_array_blocks(array: object, rate: int | None) -> Iterator[Audio]:
    """Integer or float samples, shaped (samples), (samples, channels) or (channels, samples)."""
    if rate is None:
        raise SonantError("An array does not say its rate. Pass sample_rate=, in Hz.")
    samples = np.asarray(array)
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "iuf":
        raise AudioError(
            f"The {type(array).__name__} of {samples.dtype} with shape {samples.shape}",
            "is not audio. Pass a path, bytes, or an array of samples with one or two axes.",
        )
    if samples.dtype.kind != "f":
        bits = 8 * samples.itemsize
        if bits > 16 and np.abs(samples).max(initial=0) <= 32768:  # 16-bit audio in a wider type.
            samples = samples / 32768
        else:
            samples = samples / 2.0 ** (bits - 1) - (samples.dtype.kind == "u")
    if samples.ndim == 1 or not samples.size:
        samples = samples.reshape(-1, 1)
    elif samples.shape[0] < samples.shape[1]:
        samples = samples.T
    check_audio_limits("the array", 0, 1, rate)
    for at in range(0, max(len(samples), 1), _BLOCK_SAMPLES):
        yield _to_mono(samples[at : at + _BLOCK_SAMPLES].astype(np.float32), rate, "the array")


def _to_mono(samples: Samples, rate: int, name: object) -> Audio:
    if not np.isfinite(samples).all():
        raise AudioError(name, "has samples that are not numbers (NaN). Export it again.")
    mono = _downmix(samples, rate) if samples.shape[1] > 1 else samples[:, 0]
    return Audio(np.ascontiguousarray(mono), rate, samples if samples.shape[1] > 1 else None)


def check_audio_limits(name: object, samples: int, channels: int, rate: int) -> None:
    if not 1000 <= rate <= 768_000:
        raise AudioError(name, f"has a sample rate of {rate} Hz. Use 1,000 to 768,000 Hz.")
    if samples > MAX_READ_SECONDS * rate or samples * channels > MAX_READ_SAMPLES:
        limit = f"{MAX_READ_SECONDS / 60:.0f} minutes or {MAX_READ_SAMPLES:,} samples"
        raise AudioError(
            name, f"is longer than the limit of {limit}. Cut it up, as sonant align --cut does."
        )
