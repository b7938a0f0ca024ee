"""Reading audio of any format, sample rate and number of channels as mono float32 samples.

`read_signal` reads a whole utterance, and `read_blocks` reads a long recording block by block. Both
also return stored features and text, for the corpora that have those in place of audio.

Channels are downmixed by averaging. A channel whose polarity is opposite to that of the loudest one
is inverted first, so that the two do not cancel. Polarity is judged in the speech band, so that
mains hum or a DC offset cannot decide it.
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

from sonant.audio import sources
from sonant.audio.backends import decode
from sonant.audio.backends.base import NotAudioError
from sonant.audio.backends.decode import LostSpan
from sonant.audio.backends.libsndfile import needs_sph2pipe
from sonant.audio.kaldi_ark import read_kaldi_matrix
from sonant.audio.sources import AudioError
from sonant.utils.console import format_clock, format_first_few, log
from sonant.utils.errors import SonantError

Samples = NDArray[np.float32]
_Covariance = NDArray[np.float64]  # (..., channels, channels)

MAX_READ_SECONDS = 1800.0
"""The longest audio that is read as one utterance."""
MAX_READ_SAMPLES = 400_000_000
"""The most samples that are read as one utterance, counted over all channels."""
STORED_FRAME_SECONDS = 0.01
"""The frame shift that is assumed for stored features."""
SECONDS_PER_CHAR = 0.0625
"""Text input is batched and limited as if it were spoken at this pace."""
_MAX_TEXT_CHARS = 5000
_SILENCE_PEAK_TO_PEAK = 1e-4
"""Audio with a smaller range is silent. This is three quantisation steps of 16-bit audio."""
_SILENCE_24_BIT = 3e-7
"""The same threshold for 24-bit audio."""
_BLOCK_SAMPLES = 1 << 19
"""The default block size, which is under `MAX_READ_SECONDS` at any sample rate."""
_WHOLE_FILE = 1 << 62
"""A block size that holds any file."""
_OVERSHOOT_SECONDS = 0.5
"""A segment may end this far past the end of its recording, as in Kaldi."""

_BAND_BLOCK_SECONDS = 0.0005
"""Differences between sums over blocks of this length pass about 300 to 1,500 Hz."""
_WINDOW_BLOCKS = 2000
"""The window (one second) over which `_downmix` measures the local correlation of channels."""
_INVERTED_CORRELATION = -0.3
"""Unrelated channels never fall below this correlation over a whole recording."""
_CERTAIN_CORRELATION = 0.9
"""Microphones that are set apart never reach this correlation over one window."""
_HOP_BLOCKS = 20
"""A stream decides its polarities every 10 ms."""
_COVARIANCE_DECAY = 0.99
"""The decay per hop, with which a stream remembers about its last second."""
_STREAM_INVERTED_CORRELATION = -0.5
"""A stream inverts a channel whose correlation with the loudest one falls below this."""


@dataclass(slots=True, unsafe_hash=True)  # Immutable, but `frozen` slows listing a large corpus.
class AudioSpan:
    """A reference to a recording or to a part of it. Times are in seconds."""

    source: sources.AudioSource
    offset: float = 0.0
    duration: float | None = None
    """The length of the part, or `None` to read to the end of the recording."""
    channel: int | None = None
    """The channel to read, counted from 0, or `None` to mix all the channels."""
    speed: float = 1.0
    """The speed factor at which the recording is played. `offset` and `duration` apply after it."""

    @classmethod
    def of(cls, recording: str | os.PathLike[str] | bytes) -> "AudioSpan":
        """Return the span of a whole file, given its path or its content."""
        if isinstance(recording, bytes):
            return cls(sources.BytesSource(recording))
        return cls(sources.FileSource(os.fspath(recording)))

    def __str__(self) -> str:
        return str(self.source)


@dataclass(frozen=True)
class Audio:
    """Decoded mono samples between -1 and 1, and the original channels if there were several."""

    samples: Samples  # (N,)
    sample_rate: int
    multichannel: Samples | None = None  # (N, channels), if there are several
    lost_spans: tuple[LostSpan, ...] = ()
    """The damaged parts that start in this block, in seconds from the start of the `AudioSpan`."""

    @classmethod
    def from_channels(cls, channels: Sequence[Samples] | Samples, sample_rate: int) -> "Audio":
        """Build audio from one array of samples for each channel."""
        if len(channels) == 1:
            return cls(channels[0], sample_rate)
        return _to_mono(np.stack(list(channels), axis=1), sample_rate, "the audio")

    @property
    def seconds(self) -> float:
        """The duration in seconds."""
        return len(self.samples) / self.sample_rate

    def split_channels(self) -> list["Audio"]:
        """Return each channel as mono audio."""
        if self.multichannel is None:
            return [self]
        return [Audio(np.ascontiguousarray(row), self.sample_rate) for row in self.multichannel.T]

    def resample(self, sample_rate: int) -> Samples:
        """Return the mono samples at `sample_rate`."""
        if sample_rate == self.sample_rate:
            return self.samples
        return soxr.resample(self.samples, self.sample_rate, sample_rate)

    def encode(self, kind: str = "FLAC") -> bytes:
        """Encode the mono samples as a file. FLAC has 16 bits if that is lossless, or else 24."""
        file, pcm = io.BytesIO(), self.samples * 32768
        if kind == "FLAC" and np.array_equal(pcm, pcm.round().clip(-32768, 32767)):
            soundfile.write(file, pcm.astype(np.int16), self.sample_rate, "PCM_16", format=kind)
        else:
            subtype = "PCM_24" if kind == "FLAC" else None
            soundfile.write(file, self.samples.clip(-1, 1), self.sample_rate, subtype, format=kind)
        return file.getvalue()


@dataclass(frozen=True)
class StoredFeatures:
    """Precomputed features, which some corpora have in place of audio."""

    samples: NDArray[np.float32]  # (T, F)

    @property
    def seconds(self) -> float:
        """The duration in seconds of the audio that the features stand for."""
        return len(self.samples) * STORED_FRAME_SECONDS


@dataclass(frozen=True)
class TextInput:
    """The source text of a text-to-text example, which takes the place of audio."""

    text: str

    @property
    def samples(self) -> Samples:
        """The Unicode code points of the text."""
        return np.array(list(map(ord, self.text)), np.float32)

    @property
    def seconds(self) -> float:
        """A nominal duration in seconds, for batching."""
        return len(self.text) * SECONDS_PER_CHAR


Signal = Audio | StoredFeatures | TextInput
"""Anything that a frontend can take as input."""


def is_silent(signal: Signal) -> bool:
    """Return whether a signal is empty, constant or blank."""
    if isinstance(signal, TextInput):
        return not signal.text.strip()
    return not signal.samples.size or bool(np.ptp(signal.samples) < _SILENCE_PEAK_TO_PEAK)


def is_digital_silence(samples: Samples) -> NDArray[np.bool_]:
    """Return, along the last axis, whether the samples hold nothing but 16-bit dither.

    Audio with more than 16 bits can hold speech that is far fainter, so it has a lower threshold.
    """
    spread = samples.max(axis=-1, initial=-np.inf) - samples.min(axis=-1, initial=np.inf)
    is_faint = np.asarray(spread < _SILENCE_PEAK_TO_PEAK)
    if not is_faint.any():
        return is_faint
    return is_faint & ((spread < _SILENCE_24_BIT) | (samples * 32768 % 1 == 0).all(axis=-1))


def read_signal(span: AudioSpan) -> Signal:
    """Decode all of `span` at once, as training does.

    Damaged audio raises `AudioError`, since it would not match its transcript. The format is
    detected from the file's content, not from its name.
    """
    [signal] = read_blocks(span, _WHOLE_FILE, warn=False)
    if isinstance(signal, Audio) and signal.lost_spans:
        raise damage_error(span, signal.lost_spans)
    return signal


def read_blocks(
    span: AudioSpan, block_samples: int = _BLOCK_SAMPLES, *, warn: bool = True
) -> Iterator[Signal]:
    """Decode a span of any length, about `block_samples` at a time.

    Damaged audio is replaced with silence and listed in each block's `lost_spans`. If `warn` is
    true, a warning at the end gives its times.
    """
    source = span.source
    if isinstance(source, sources.TextSource):
        if len(source.content) > _MAX_TEXT_CHARS:
            limit = f"{_MAX_TEXT_CHARS:,} characters"
            raise AudioError(span, f"is over the limit of {limit}. Split it.")
        yield TextInput(source.content)
        return
    seconds = 0.0
    lost_spans: list[LostSpan] = []
    try:
        if isinstance(source, sources.ArchiveSource) and source.size is None:
            with source.archive.open() as file:
                file.seek(source.offset)
                matrix = read_kaldi_matrix(file, span)
                if matrix is not None:
                    yield _slice_features(matrix, span)
                    return
        for samples, sample_rate, new_lost in _decode_span(span, block_samples):
            seconds += len(samples) / sample_rate
            if span.channel is not None:
                if span.channel >= samples.shape[1]:
                    raise AudioError(span, f"has no channel {span.channel}. Channels count from 0.")
                samples = samples[:, span.channel, None]
            audio = _to_mono(samples, sample_rate, span)
            lost_spans += new_lost
            if not seconds and lost_spans:
                raise damage_error(span, lost_spans)
            yield replace(audio, lost_spans=tuple(new_lost)) if new_lost else audio
    except FileNotFoundError:
        advice = "Check the path"
        is_segment_of_file = isinstance(source, sources.FileSource) and span.duration
        if is_segment_of_file and not sources.has_audio_suffix(str(span)):
            advice += ", or give the transcript the name of its recording"
        raise AudioError(span, f"is missing. {advice}.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise AudioError(span, f"cannot be opened ({reason}). Check the path.") from None
    if lost_spans and warn:
        log.warning("%s %s The rest is used.", span, _describe_damage(span, lost_spans))
    if lost_spans and lost_spans[-1].is_at_end:
        return
    starts_too_late = span.offset and not seconds and span.duration != 0
    ends_too_late = span.duration and seconds < span.duration - _OVERSHOOT_SECONDS
    if starts_too_late or ends_too_late:
        advice = "Check its times, in seconds."
        if (span.duration or 0) > 100:
            advice += " If they are a table's milliseconds, name the columns start_ms and end_ms."
        raise AudioError(span, f"ends before this segment does. {advice}")


def damage_error(span: AudioSpan, lost_spans: Sequence[LostSpan]) -> sources.DamagedAudioError:
    """Return the error that tells the user which parts of `span` are damaged."""
    reason = f"{_describe_damage(span, lost_spans)} Replace it with a whole copy."
    return sources.DamagedAudioError(span, reason)


def collect_lost_spans(blocks: Iterable[Signal], lost_spans: list[LostSpan]) -> Iterator[Signal]:
    """Yield `blocks` unchanged, and append their damaged parts to `lost_spans`."""
    for block in blocks:
        if isinstance(block, Audio):
            lost_spans += block.lost_spans
        yield block


def lost_times(lost_spans: Iterable[LostSpan]) -> tuple[tuple[float, float], ...]:
    """Return the start and end of each damaged part, rounded as they appear in results."""
    return tuple((round(lost.start, 3), round(lost.end or lost.start, 3)) for lost in lost_spans)


def _describe_damage(span: AudioSpan, lost_spans: Sequence[LostSpan]) -> str:
    """Describe the damage as the predicate of a sentence, with times as a player shows them."""

    def clock(seconds: float) -> str:
        whole, hundredths = divmod(round(100 * (span.offset + seconds)), 100)
        return f"{format_clock(whole)}.{hundredths:02}"

    ranges = [
        f"from {clock(lost.start)} " + ("on" if lost.end is None else f"to {clock(lost.end)}")
        for lost in lost_spans
    ]
    fault = "is cut short" if lost_spans[0].is_at_end else "is damaged"
    return f"{fault}: its audio {format_first_few(ranges)} is lost."


def measure_seconds(span: AudioSpan) -> float:
    """Return the duration of `span`, from the file's header if that is reliable.

    An unreadable file gives 0 here, and is reported when it is used.
    """
    if span.duration is not None:
        return span.duration
    try:
        with span.source.open() as file:
            seconds = decode.read_header_seconds(file)
            if seconds is not None:
                return seconds / span.speed - span.offset
        return sum(block.seconds for block in read_blocks(span, warn=False))
    except (AudioError, OSError, ValueError):
        return 0.0


def count_channels(span: AudioSpan) -> int:
    """Return the number of channels. An unreadable file gives 1, and is reported when used."""
    try:
        [block] = _decode_span(replace(span, offset=0, duration=0.01), _WHOLE_FILE)
        return int(block.samples.shape[1])
    except (AudioError, OSError, ValueError):
        return 1


def _decode_span(span: AudioSpan, block_samples: int) -> Iterator[decode.DecodedBlock]:
    """Decode the span's channels. Its speed is applied by scaling the reported sample rate."""
    duration = None if span.duration is None else span.duration * span.speed
    check_limits = partial(check_audio_limits, span)
    request = decode.DecodeRequest(span.offset * span.speed, duration, check_limits, block_samples)
    with span.source.open() as file:
        try:
            for samples, sample_rate, lost_spans in decode.decode_blocks(file, request):
                lost_spans = [_relative_to_span(span, lost) for lost in lost_spans]
                yield decode.DecodedBlock(samples, round(sample_rate * span.speed), lost_spans)
        except NotAudioError:
            raise AudioError(span, _explain_unreadable(file)) from None


def _relative_to_span(span: AudioSpan, lost: LostSpan) -> LostSpan:
    """Convert the times of `lost` from the recording's timeline to the span's."""
    start = max(lost.start / span.speed - span.offset, 0)
    return lost._replace(start=start, end=lost.end and lost.end / span.speed - span.offset)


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
    check_audio_limits(span, len(frames) * 160, 1, 16_000)  # As if they were audio at 16 kHz.
    return StoredFeatures(frames)


def read_array_blocks(array: object, sample_rate: int | None) -> Iterator[Audio]:
    """Yield an array of integer or float samples as blocks of mono audio.

    The array's shape is (samples), (samples, channels) or (channels, samples).
    """
    if sample_rate is None:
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
    check_audio_limits("the array", 0, 1, sample_rate)
    for start in range(0, max(len(samples), 1), _BLOCK_SAMPLES):
        block = samples[start : start + _BLOCK_SAMPLES].astype(np.float32)
        yield _to_mono(block, sample_rate, "the array")


def _to_mono(samples: Samples, sample_rate: int, name: object) -> Audio:
    if not np.isfinite(samples).all():
        raise AudioError(name, "has samples that are not numbers (NaN). Export it again.")
    if samples.shape[1] > 1:
        return Audio(np.ascontiguousarray(_downmix(samples, sample_rate)), sample_rate, samples)
    return Audio(np.ascontiguousarray(samples[:, 0]), sample_rate)


def check_audio_limits(name: object, samples: int, channels: int, sample_rate: int) -> None:
    """Raise `AudioError` if the sample rate is out of range, or the audio is too long to hold."""
    if not 1000 <= sample_rate <= 768_000:
        raise AudioError(name, f"has a sample rate of {sample_rate} Hz. Use 1,000 to 768,000 Hz.")
    if samples > MAX_READ_SECONDS * sample_rate or samples * channels > MAX_READ_SAMPLES:
        limit = f"{MAX_READ_SECONDS / 60:.0f} minutes or {MAX_READ_SAMPLES:,} samples"
        raise AudioError(
            name, f"is longer than the limit of {limit}. Cut it up, as sonant align --cut does."
        )


def _downmix(samples: Samples, sample_rate: int) -> Samples:
    """Mix (N, channels) to (N,), inverting the channels that have the opposite polarity.

    A window whose polarity clearly differs from the rest, as after an edit, is treated on its own.
    """
    block = _band_block_samples(sample_rate)
    band = _speech_band(samples, sample_rate)
    if not len(band):
        return samples.mean(axis=1)
    windows = np.array_split(band, max(len(band) // _WINDOW_BLOCKS, 1))
    covariances = np.stack([_covariance(window) for window in windows])
    total = covariances.sum(axis=0)
    loudest = int(total.diagonal().argmax())
    local = _correlations(covariances, loudest)
    is_inverted_overall = _correlations(total, loudest) < _INVERTED_CORRELATION
    is_inverted = np.where(np.abs(local) > _CERTAIN_CORRELATION, local < 0, is_inverted_overall)
    if not is_inverted.any():
        return samples.mean(axis=1)
    parts = np.split(samples, np.cumsum([block * len(window) for window in windows[:-1]]))
    mixed = [_average_channels(*pair) for pair in zip(parts, is_inverted, strict=True)]
    return np.concatenate(mixed)


class StreamingDownmixer:
    """Mixes a stream to mono, judging the polarity of each channel from past samples only.

    The output does not depend on how the stream is divided into chunks.
    """

    def __init__(self, sample_rate: int, channels: int) -> None:
        self.channels = channels
        self._sample_rate = sample_rate
        self._hop = _HOP_BLOCKS * _band_block_samples(sample_rate)
        self._covariance = np.zeros((channels, channels))
        self._is_inverted = np.zeros(channels, bool)
        self._buffer: Samples = np.zeros((0, channels), np.float32)  # The unfinished hop.

    def __call__(self, samples: Samples) -> Samples:  # (N, channels) → (N,)
        mixed = []
        hop_ends = range(self._hop - len(self._buffer), len(samples), self._hop)
        for part in np.split(samples, hop_ends):
            mixed.append(_average_channels(part, self._is_inverted))
            self._buffer = np.concatenate([self._buffer, part])
            if len(self._buffer) == self._hop:
                self._update_polarity()
        return np.concatenate(mixed)

    def _update_polarity(self) -> None:
        band = _speech_band(self._buffer, self._sample_rate)
        self._buffer = self._buffer[:0]
        self._covariance = _COVARIANCE_DECAY * self._covariance + _covariance(band)
        loudest = int(self._covariance.diagonal().argmax())
        # Hysteresis: an inverted channel stays inverted until it agrees with the loudest.
        was_opposed = self._is_inverted != self._is_inverted[loudest]
        thresholds = np.where(was_opposed, 0, _STREAM_INVERTED_CORRELATION)
        self._is_inverted = _correlations(self._covariance, loudest) < thresholds


def _speech_band(samples: Samples, sample_rate: int) -> Samples:
    """Band-pass (N, channels) samples to the speech band, decimated to about 2 kHz."""
    block, channels = _band_block_samples(sample_rate), samples.shape[1]
    blocks = samples[: len(samples) - len(samples) % block].reshape(-1, block * channels)
    return np.diff(blocks @ np.tile(np.eye(channels, dtype=np.float32), (block, 1)), axis=0)


def _band_block_samples(sample_rate: int) -> int:
    return max(round(_BAND_BLOCK_SECONDS * sample_rate), 1)


def _covariance(band: Samples) -> _Covariance:
    band64 = band.astype(np.float64)
    return band64.T @ band64


def _correlations(covariance: _Covariance, channel: int) -> NDArray[np.float64]:
    """Return the correlation of each channel with `channel`, or 0 where either is silent."""
    stds = np.sqrt(covariance.diagonal(axis1=-2, axis2=-1))
    return covariance[..., channel] / (stds * stds[..., [channel]]).clip(min=1e-30)


def _average_channels(samples: Samples, is_inverted: NDArray[np.bool_]) -> Samples:
    """Average the channels after flipping those whose polarity differs from the first channel's."""
    signs = np.where(is_inverted == is_inverted[0], np.float32(1), np.float32(-1))
    return (samples * signs).mean(axis=1)
