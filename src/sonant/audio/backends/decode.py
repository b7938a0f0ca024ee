"""Choosing a file's decoder, once, from its first bytes and its structure.

FFmpeg alone would be simpler, but it is much slower on short clips. In milliseconds of one core for
each clip of 3 seconds, libsndfile against FFmpeg: WAV 0.3 against 5.0 (0.9 with its probing cut
short), FLAC 0.8 against 1.1, and a length from a header 0.1 against 0.3. It also takes 0.14 s to
import, and decodes Opus only at 48 kHz. MP3 goes to FFmpeg all the same, because libsndfile's MP3
library prints its complaints on standard error and cannot be told not to.

A span of a file as blocks of samples. Silence takes the place of what is damaged, so that all
later audio keeps its time.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.audio.backends.base import (
    LENGTH_SLACK_SECONDS,
    AudioDecoder,
    Damage,
    FileScan,
    IntactPart,
    NotAudioError,
    SampleBlock,
    cached_scan,
)
from sonant.audio.backends.damage import scan_mpeg, scan_ogg
from sonant.audio.backends.libsndfile import LibsndfileDecoder, find_wav_data, is_mpeg_in_wav

# How WAV and its relatives, AIFF, AU, CAF, SPHERE and FLAC begin.
_LIBSNDFILE_MAGIC = (
    b"RIFF",
    b"RIFX",
    b"RF64",
    b"riff",
    b"FORM",
    b".snd",
    b"caff",
    b"NIST",
    b"fLaC",
)


def _open_decoder(file: BinaryIO) -> AudioDecoder:
    """Raises `NotAudioError` if no decoder takes the file."""
    mark, structure = file.read(4), FileScan()
    with suppress(NotAudioError):
        if mark == b"OggS" and not (structure := cached_scan(file, scan_ogg)).needs_ffmpeg:
            return (
                _DamagedFileDecoder(file, structure, LibsndfileDecoder)
                if structure.parts
                else LibsndfileDecoder(file)
            )
        if mark in _LIBSNDFILE_MAGIC and not is_mpeg_in_wav(file):
            data = find_wav_data(file)
            if not (data and data.has_extra_audio):
                return LibsndfileDecoder(file)

    from sonant.audio.backends.ffmpeg import FfmpegDecoder

    decoder = FfmpegDecoder(file)
    if decoder.is_mp3 or decoder.format_name == "aac":
        structure = cached_scan(file, scan_mpeg)
        if structure.header_seconds:
            decoder.num_samples = round(structure.header_seconds * decoder.sample_rate)
    if structure.parts:
        decoder.close()
        format_name = "mp3" if decoder.is_mp3 else "aac"
        return _DamagedFileDecoder(file, structure, partial(FfmpegDecoder, format_name=format_name))
    decoder.is_truncated = structure.is_truncated
    return decoder


class _DamagedFileDecoder:
    """A `Decoder` of a damaged file, which decodes each intact part as a file of its own."""

    num_samples: int | None = None

    def __init__(
        self, file: BinaryIO, structure: FileScan, decoder_of: Callable[[BinaryIO], AudioDecoder]
    ) -> None:
        self._file, self._scan, self._make_decoder = file, structure, decoder_of
        if not (first := next(filter(None, map(self._open, structure.parts)), None)):
            raise NotAudioError
        self.sample_rate, self.channels = first.sample_rate, first.channels
        first.close()

    def close(self) -> None:
        pass

    def read(self, start: int, stop: int, block: int) -> Iterator[SampleBlock | Damage]:
        structure, decoder = self._scan, None
        for number, part in enumerate(structure.parts):
            end = round(part.end_seconds * self.sample_rate)
            if end <= start:
                continue
            if number or part.first_byte > structure.header_bytes > 0:
                yield Damage()
            decoder = self._open(part)
            if not decoder or (decoder.sample_rate, decoder.channels) != (
                self.sample_rate,
                self.channels,
            ):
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
        if structure.is_truncated:
            yield Damage(round((structure.header_seconds or 0) * self.sample_rate) or None)

    def _start_sample(self, part: IntactPart, decoder: AudioDecoder) -> int:
        """Where the part starts in the recording."""
        if part.start_seconds is not None:
            return round(part.start_seconds * self.sample_rate)
        if part.first_byte == self._scan.header_bytes:
            return 0
        return max(round(part.end_seconds * self.sample_rate) - (decoder.num_samples or 0), 0)

    def _open(self, part: IntactPart) -> AudioDecoder | None:
        self._file.seek(0)
        header = self._file.read(self._scan.header_bytes)
        self._file.seek(part.first_byte)
        content = header + self._file.read(part.end_byte - part.first_byte)
        with suppress(NotAudioError):
            return self._make_decoder(io.BytesIO(content))
        return None


_TO_THE_END = 1 << 62
_MAX_SILENCE_BLOCK = 1 << 18


@dataclass(frozen=True)
class DecodeRequest:
    """Which part of a file to decode."""

    offset: float
    duration: float | None
    check_limits: Callable[[int, int, int], None]
    """Given samples, channels and rate, raises if that is too much to hold."""
    block_samples: int = _TO_THE_END
    """About the most samples, over all channels, to yield at a time."""


class LostSpan(NamedTuple):
    """Audio that cannot be decoded, in seconds from the start of the recording."""

    start: float
    end: float | None
    """`None` if the file is cut short and does not say how long it was."""
    is_at_end: bool = False
    """If so, no silence takes its place."""


class DecodedBlock(NamedTuple):
    """A block of a span."""

    samples: NDArray[np.float32]  # (N, channels)
    sample_rate: int
    lost_spans: list[LostSpan]
    """Those that start in it."""


def decode_blocks(file: BinaryIO, request: DecodeRequest) -> Iterator[DecodedBlock]:
    """Yield at least one block, which may be empty."""
    with closing(_open_decoder(file)) as decoder:
        rate, channels = decoder.sample_rate, decoder.channels
        start, block = round(request.offset * rate), max(request.block_samples // channels, 1)
        stop = _TO_THE_END if request.duration is None else start + round(request.duration * rate)
        request.check_limits(
            min(min(stop, decoder.num_samples or 0) - start, block), channels, rate
        )
        pieces: list[NDArray[np.float32]] = []
        losses: list[LostSpan] = []
        held = 0
        for item in _fill_gaps(decoder, start, stop, block):
            if held >= block and not (isinstance(item, LostSpan) and item.is_at_end):
                yield DecodedBlock(_concatenate(pieces, channels), rate, losses)
                pieces, losses, held = [], [], 0
            if isinstance(item, LostSpan):
                losses.append(item)
            else:
                pieces.append(item)
                held += len(item)
                request.check_limits(held, channels, rate)
        yield DecodedBlock(_concatenate(pieces, channels), rate, losses)


def read_header_seconds(file: BinaryIO) -> float | None:
    """The file's length, if that can be had without decoding it."""
    try:
        with closing(_open_decoder(file)) as decoder:
            return decoder.num_samples / decoder.sample_rate if decoder.num_samples else None
    except NotAudioError:
        return None


def _fill_gaps(
    decoder: AudioDecoder, start: int, stop: int, block: int
) -> Iterator[NDArray[np.float32] | LostSpan]:
    """Every sample from `start` to `stop` or the end of the file, and each loss where it begins."""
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
        if position < stop and len(samples := item.samples[position - resumed : stop - resumed]):
            yield samples
            position += len(samples)
        if position >= stop:
            return
    if damage:
        end = min(damage.expected_samples or _TO_THE_END, stop)
        if end - position > LENGTH_SLACK_SECONDS * rate:
            yield LostSpan(
                position / rate, None if end == _TO_THE_END else end / rate, is_at_end=True
            )


def _concatenate(pieces: list[NDArray[np.float32]], channels: int) -> NDArray[np.float32]:
    if len(pieces) == 1:
        return pieces[0]
    return np.concatenate([np.zeros((0, channels), np.float32), *pieces])
