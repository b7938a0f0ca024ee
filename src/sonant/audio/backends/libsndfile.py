"""Decoding uncompressed files, FLAC and Ogg with libsndfile.

If a header states a different length from what the file holds, libsndfile silently reads the
shorter one. So this module also parses WAV and SPHERE headers, to detect truncated files.
"""

import bisect
import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile

from sonant.audio.backends import base
from sonant.audio.backends.base import Damage, NotAudioError, SampleBlock
from sonant.audio.backends.damage import find_garbled

_MAX_CHUNKS = 64
"""How many chunks of a WAV file are searched for its audio."""
_MPEG_FORMAT_CHUNK = re.compile(rb"(?s)fmt ....(?:[\x50\x55]\0|\0[\x50\x55])")
_HEADER_BYTES = 4096
_PLACEHOLDER_SIZES = (
    range(0x7F00_0000, 0x8010_0000),
    range(0xFFF0_0000, 0x1_0010_0000),
    range(1 << 62, 1 << 65),
)
"""The sizes that programs write while the real one is unknown: about 2 GB, 4 GB, or huge."""
_UNKNOWN_LENGTH = 1 << 60
"""libsndfile reports at least this many frames when it does not know the length."""
_PROBE_SAMPLES = 256
"""The size of the small reads that locate damage."""
_WRONG_SIZE = re.compile(r"(?:SSND|Data Size|riff|Riff size|data) *: (\d+) \(should be (\d+)\)")
"""Matches libsndfile's log of too large a size, in AIFF, AU, Wave64, RF64 and big-endian WAV."""


class WavDataChunk(NamedTuple):
    """The declared and actual sizes of the `data` chunk of a WAV file."""

    declared_bytes: int
    actual_bytes: int
    """The bytes from the start of the audio to the end of the file."""
    has_extra_audio: bool
    """Whether audio follows the declared end, as when a recorder crashed or was streaming."""


def _is_placeholder_size(size: int) -> bool:
    return any(size in sizes for sizes in _PLACEHOLDER_SIZES)


def is_mpeg_in_wav(file: BinaryIO) -> bool:
    """Return whether the file is MPEG audio, such as MP3, in a WAV container."""
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    return header.startswith((b"RIFF", b"RIFX")) and bool(_MPEG_FORMAT_CHUNK.search(header))


def find_wav_data(file: BinaryIO) -> WavDataChunk | None:
    """Find the `data` chunk of a WAV file, or return `None` for any other kind of file."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    head = file.read(12)
    if head[:4] != b"RIFF" or head[8:] != b"WAVE":
        return None
    for _ in range(_MAX_CHUNKS):
        chunk = file.read(8)
        if len(chunk) < 8:
            break
        start, length = file.tell(), int.from_bytes(chunk[4:], "little")
        end = start + length
        if chunk[:4] == b"data":
            following = (_starts_chunk(file, offset, size) for offset in (end, end + 1))
            return WavDataChunk(length, size - start, end < size - 8 and not any(following))
        file.seek(end + length % 2)
    return None


def _starts_chunk(file: BinaryIO, offset: int, size: int) -> bool:
    """Return whether the bytes at `offset` look like a RIFF chunk or a tag, and not like audio."""
    file.seek(offset)
    chunk = file.read(8)
    fits = offset + 8 + int.from_bytes(chunk[4:], "little") <= size + 1
    is_tag = chunk.startswith((b"ID3", b"TAG", b"APETAGEX", b"LIST", b"id3 "))
    return is_tag or (fits and all(32 <= byte < 127 for byte in chunk[:4]))


def _sphere_field(file: BinaryIO, name: str) -> str:
    """Return a field of a NIST SPHERE header, or "" if it is absent or the file is not SPHERE."""
    file.seek(0)
    header = file.read(_HEADER_BYTES).partition(b"end_head")[0].decode("latin-1")
    field = re.search(rf"(?m)^{name} +-\w+ +(\S+)", header)
    return field[1] if field and header.startswith("NIST_1A") else ""


def needs_sph2pipe(file: BinaryIO) -> bool:
    """Return whether the file is SPHERE in a compression that FFmpeg lacks, like mu-law shorten."""
    coding = _sphere_field(file, "sample_coding").lower()
    return "embedded-" in coding and not coding.startswith("pcm,embedded-shorten")


class _SequentialSoundFile(soundfile.SoundFile):
    """A `SoundFile` that does not seek after each read, since seeking restarts the codec."""

    def seekable(self) -> bool:
        return False


class LibsndfileDecoder:
    """An `AudioDecoder` that uses libsndfile.

    The constructor raises `NotAudioError` for a file whose length libsndfile cannot tell.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._sound = file, _open_soundfile(file)
        self.sample_rate: int = self._sound.samplerate
        self.channels: int = self._sound.channels
        self._frames: int = self._sound.frames
        self.num_samples: int | None = self._frames
        self._format = self._sound.format
        self._log = "" if self._format in ("FLAC", "OGG") else self._sound.extra_info
        self._is_pcm = self._format != "FLAC" and self._sound.subtype.startswith("PCM")
        self._has_failed = False
        self._can_seek = soundfile.SoundFile.seekable(self._sound)  # Not in GSM, for example.
        if not 0 < self._frames < _UNKNOWN_LENGTH:  # As when the file was written to a pipe.
            self.close()
            raise NotAudioError

    def close(self) -> None:
        """Close libsndfile's handle."""
        self._sound.close()

    def read(self, start: int, stop: int, block: int) -> Iterator[SampleBlock | Damage]:
        """Yield the samples from `start` to `stop`, with a `Damage` wherever audio is lost."""
        position = start if self._can_seek else 0
        end = min(stop, self._frames)
        while position < end:
            # An error spoils a whole block, so that is read again in small steps.
            for size in (block, _PROBE_SAMPLES):
                for chunk in self._read_until_error(position, end, size):
                    position += len(chunk.samples)
                    yield from self._skip_garbled(chunk) if self._is_pcm else [chunk]
                # An Ogg file's length includes any pauses in its timestamps, so it can end sooner.
                if self._format == "OGG" and not self._has_failed:
                    return
                if position == end:
                    break
            else:
                yield Damage(self._frames)
                position = self._end_of_damage(position)
                if position < self._frames:
                    yield SampleBlock(position, np.zeros((0, self.channels), np.float32))
        if stop > self._frames:
            stated = self._expected_samples()
            if stated > self._frames + base.LENGTH_SLACK_SECONDS * self.sample_rate:
                yield Damage(stated)

    def _read_until_error(self, position: int, end: int, size: int) -> Iterator[SampleBlock]:
        """Yield blocks of `size` samples up to `end`, and set `_has_failed` after an error."""
        self._has_failed = True
        with suppress(soundfile.SoundFileError, NotAudioError):
            if self._sound.closed:
                self._sound = _open_soundfile(self._file)
            if not position or self._sound.seek(position) == position:
                while position < end:
                    samples = self._sound.read(min(size, end - position), "float32", True)
                    if not len(samples):
                        break
                    yield SampleBlock(position, samples)
                    position += len(samples)
                self._has_failed = False
        self._sound.close()  # It does not recover from an error.

    def _skip_garbled(self, chunk: SampleBlock) -> Iterator[SampleBlock | Damage]:
        """Yield `chunk`, with a `Damage` in place of each burst of overwritten samples."""
        bursts = find_garbled(chunk.samples[:, 0], self.sample_rate)
        if bursts and self._starts_with_noise:
            bursts = []
        kept_from = 0
        for start, end in bursts:
            yield SampleBlock(chunk.position + kept_from, chunk.samples[kept_from:start])
            yield Damage()
            kept_from = end
        yield SampleBlock(chunk.position + kept_from, chunk.samples[kept_from:])

    @cached_property
    def _starts_with_noise(self) -> bool:
        """Whether the file starts with full-scale noise, and so is taken to be a test signal."""
        with _open_soundfile(self._file) as sound:
            opening = sound.read(min(self.sample_rate, self._frames), "float32", True)[:, 0]
        return any(start == 0 for start, _ in find_garbled(opening, self.sample_rate))

    def _end_of_damage(self, position: int) -> int:
        """Find where a FLAC file can be read again, in growing steps and then by bisection."""

        def is_readable(offset: int) -> bool:
            return bool(list(self._read_until_error(offset, offset + 1, 1)))

        low, high = position, position + _PROBE_SAMPLES
        while high < self._frames and not is_readable(high):
            low, high = high, high + max((high - position) // 4, _PROBE_SAMPLES)
        offsets = range(low + 1, min(high, self._frames))
        return low + 1 + bisect.bisect_left(offsets, True, key=is_readable)

    def _expected_samples(self) -> int:
        """Return the number of samples that the header declares, or 0 if that is a placeholder."""
        if self._format in ("FLAC", "OGG"):
            return self._frames
        count = _sphere_field(self._file, "sample_count") if self._format == "NIST" else ""
        if count.isdecimal():
            return 0 if _is_placeholder_size(int(count) * self.channels * 2) else int(count)
        data = find_wav_data(self._file)
        if data:
            stated_bytes, present_bytes = data.declared_bytes, data.actual_bytes
        else:
            stated_bytes, present_bytes = map(int, (_WRONG_SIZE.findall(self._log) or [(0, 1)])[-1])
        if _is_placeholder_size(stated_bytes):
            return 0
        return self._frames * stated_bytes // max(present_bytes, 1)


def _open_soundfile(file: BinaryIO) -> _SequentialSoundFile:
    """Open by path if there is one, since reading through Python is slower and holds the GIL."""
    path = base.path_of(file)
    try:
        if path and not path.lower().endswith(".raw"):  # soundfile would believe that suffix.
            return _SequentialSoundFile(path if os.name == "nt" else os.fsencode(path))
        return _SequentialSoundFile(base.CFileAdapter(file))
    except soundfile.SoundFileError:
        raise NotAudioError from None
