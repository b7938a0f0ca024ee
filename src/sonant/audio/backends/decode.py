"""Decoding a span of a file into blocks of samples, with libsndfile or FFmpeg.

Damaged audio is replaced with silence, so that all later audio keeps its time.

The decoder is chosen once, from the file's first bytes and its structure. FFmpeg alone would be
simpler, but it is much slower on short clips. For a clip of 3 seconds on one core, libsndfile
against FFmpeg takes 0.3 against 5.0 ms for WAV (0.9 with its probing cut short), 0.8 against 1.1 ms
for FLAC, and 0.1 against 0.3 ms to read a length from a header. FFmpeg also takes 0.14 s to import,
and decodes Opus only at 48 kHz. MP3 goes to FFmpeg all the same, because libsndfile's MP3 library
prints warnings to standard error and cannot be silenced.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.audio.backends import base
from sonant.audio.backends.base import AudioDecoder, Damage, NotAudioError, SampleBlock
from sonant.audio.backends.damage import scan_mpeg, scan_ogg
from sonant.audio.backends.libsndfile import LibsndfileDecoder, find_wav_data, is_mpeg_in_wav

_LIBSNDFILE_MAGIC = b"RIFF RIFX RF64 riff FORM .snd caff NIST fLaC".split()
"""The first bytes of WAV and its relatives, AIFF, AU, CAF, SPHERE and FLAC."""
_TO_THE_END = 1 << 62
"""A number of samples that is past the end of any file."""
_MAX_SILENCE_BLOCK = 1 << 18


@dataclass(frozen=True)
class DecodeRequest:
    """The part of a file to decode, in seconds, and the limits on how much to hold in memory."""

    offset: float
    duration: float | None
    check_limits: Callable[[int, int, int], None]
    """Called with the samples, channels and sample rate. It raises if they are too much to hold."""
    block_samples: int = _TO_THE_END
    """The approximate maximum size of a block, counted over all channels."""


class LostSpan(NamedTuple):
    """Audio that cannot be decoded, in seconds from the start of the recording."""

    start: float
    end: float | None
    """The end time, or `None` if the file is truncated and does not state its length."""
    is_at_end: bool = False
    """Whether the file is truncated here. If so, no silence replaces the lost audio."""


class DecodedBlock(NamedTuple):
    """A block of decoded audio, with silence in place of any damage."""

    samples: NDArray[np.float32]  # (N, channels)
    sample_rate: int
    lost_spans: list[LostSpan]
    """The damaged parts that start in this block."""


def decode_blocks(file: BinaryIO, request: DecodeRequest) -> Iterator[DecodedBlock]:
    """Decode the requested part of `file`.

    There is always at least one block, which may be empty.
    """
    with closing(_open_decoder(file)) as decoder:
        rate, channels = decoder.sample_rate, decoder.channels
        block = max(request.block_samples // channels, 1)
        start = round(request.offset * rate)
        stop = _TO_THE_END if request.duration is None else start + round(request.duration * rate)
        expected = min(stop, decoder.num_samples or 0) - start
        request.check_limits(min(expected, block), channels, rate)
        arrays: list[NDArray[np.float32]] = []
        lost_spans: list[LostSpan] = []
        num_samples = 0
        for item in _fill_gaps(decoder, start, stop, block):
            if num_samples >= block and not (isinstance(item, LostSpan) and item.is_at_end):
                yield DecodedBlock(_concatenate(arrays, channels), rate, lost_spans)
                arrays, lost_spans, num_samples = [], [], 0
            if isinstance(item, LostSpan):
                lost_spans.append(item)
            else:
                arrays.append(item)
                num_samples += len(item)
                request.check_limits(num_samples, channels, rate)
        yield DecodedBlock(_concatenate(arrays, channels), rate, lost_spans)


def read_header_seconds(file: BinaryIO) -> float | None:
    """Return the file's duration, or `None` if it cannot be known without decoding."""
    try:
        with closing(_open_decoder(file)) as decoder:
            return decoder.num_samples / decoder.sample_rate if decoder.num_samples else None
    except NotAudioError:
        return None


def _fill_gaps(
    decoder: AudioDecoder, start: int, stop: int, block: int
) -> Iterator[NDArray[np.float32] | LostSpan]:
    """Yield every sample from `start` to `stop` or the end of the file, with zeros in the gaps.

    A `LostSpan` is yielded at the point where each damaged part begins.
    """
    rate, position, damage = decoder.sample_rate, start, None
    for item in decoder.read(start, stop, block):
        if isinstance(item, Damage):
            damage = item
            continue
        resumed = min(item.position, stop)
        if damage and resumed > start:
            yield LostSpan(position / rate, max(resumed, position) / rate)
        damage = None
        while position < resumed:
            count = min(resumed - position, block, _MAX_SILENCE_BLOCK)
            yield np.zeros((count, decoder.channels), np.float32)
            position += count
        samples = item.samples[position - resumed : stop - resumed]
        if position < stop and len(samples):
            yield samples
            position += len(samples)
        if position >= stop:
            return
    if damage:
        end = min(damage.expected_samples or _TO_THE_END, stop)
        if end - position > base.LENGTH_SLACK_SECONDS * rate:
            end_seconds = None if end == _TO_THE_END else end / rate
            yield LostSpan(position / rate, end_seconds, is_at_end=True)


def _concatenate(arrays: list[NDArray[np.float32]], channels: int) -> NDArray[np.float32]:
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate([np.zeros((0, channels), np.float32), *arrays])


def _open_decoder(file: BinaryIO) -> AudioDecoder:
    """Open the right decoder for `file`, or raise `NotAudioError` if there is none."""
    magic = file.read(4)
    scan = base.cached_scan(file, scan_ogg) if magic == b"OggS" else base.FileScan()
    with suppress(NotAudioError):
        if magic == b"OggS" and not scan.needs_ffmpeg:
            if scan.parts:
                return _DamagedFileDecoder(file, scan, LibsndfileDecoder)
            return LibsndfileDecoder(file)
        if magic in _LIBSNDFILE_MAGIC and not is_mpeg_in_wav(file):
            data = find_wav_data(file)
            if not (data and data.has_extra_audio):
                return LibsndfileDecoder(file)

    from sonant.audio.backends.ffmpeg import FfmpegDecoder

    decoder = FfmpegDecoder(file)
    if decoder.is_mp3 or decoder.format_name == "aac":
        scan = base.cached_scan(file, scan_mpeg)
        if scan.header_seconds:
            decoder.num_samples = round(scan.header_seconds * decoder.sample_rate)
    if scan.parts:
        decoder.close()
        format_name = "mp3" if decoder.is_mp3 else "aac"
        return _DamagedFileDecoder(file, scan, partial(FfmpegDecoder, format_name=format_name))
    decoder.is_truncated = scan.is_truncated
    return decoder


class _DamagedFileDecoder:
    """An `AudioDecoder` for a damaged file, which decodes each intact part as a separate file."""

    num_samples: int | None = None

    def __init__(
        self, file: BinaryIO, scan: base.FileScan, make_decoder: Callable[[BinaryIO], AudioDecoder]
    ) -> None:
        self._file, self._scan, self._make_decoder = file, scan, make_decoder
        first = next(filter(None, map(self._open, scan.parts)), None)
        if not first:
            raise NotAudioError
        self.sample_rate, self.channels = first.sample_rate, first.channels
        first.close()

    def close(self) -> None:
        pass

    def read(self, start: int, stop: int, block: int) -> Iterator[SampleBlock | Damage]:
        scan, layout = self._scan, (self.sample_rate, self.channels)
        for index, part in enumerate(scan.parts):
            end = round(part.end_seconds * self.sample_rate)
            if end <= start:
                continue
            if index or part.first_byte > scan.header_bytes > 0:
                yield Damage()
            decoder = self._open(part)
            if not decoder or (decoder.sample_rate, decoder.channels) != layout:
                yield Damage()
                continue
            origin = self._start_sample(part, decoder)
            # Unless it has to seek, libsndfile starts a part of an Opus stream 6 ms too early.
            first = max(start - origin, 1 if origin else 0)
            with closing(decoder), suppress(NotAudioError):
                yield SampleBlock(origin, np.zeros((0, self.channels), np.float32))
                for item in decoder.read(first, stop - origin, block):
                    if isinstance(item, SampleBlock):
                        yield SampleBlock(origin + item.position, item.samples)
        if scan.is_truncated:
            yield Damage(round((scan.header_seconds or 0) * self.sample_rate) or None)

    def _start_sample(self, part: base.IntactPart, decoder: AudioDecoder) -> int:
        """Return the position of the part's first sample in the recording."""
        if part.start_seconds is not None:
            return round(part.start_seconds * self.sample_rate)
        if part.first_byte == self._scan.header_bytes:
            return 0
        return max(round(part.end_seconds * self.sample_rate) - (decoder.num_samples or 0), 0)

    def _open(self, part: base.IntactPart) -> AudioDecoder | None:
        """Open a decoder for the file's header followed by `part`, or return `None`."""
        self._file.seek(0)
        header = self._file.read(self._scan.header_bytes)
        self._file.seek(part.first_byte)
        content = header + self._file.read(part.end_byte - part.first_byte)
        with suppress(NotAudioError):
            return self._make_decoder(io.BytesIO(content))
        return None
