"""Detecting damage in audio files, which the decoding libraries would pass over silently.

- MP3 and ADTS AAC frames carry no timestamps. FFmpeg skips to the next readable frame, which shifts
  all later audio earlier. `scan_mpeg` finds the missing frames.
- libsndfile and FFmpeg both skip damaged Ogg pages (RFC 3533), with the same result. `scan_ogg`
  finds them.
- WAV and SPHERE have no checksums, so a file with overwritten bytes is still valid. Zeros become
  digital silence, which `find_dropout` finds. Other bytes become white noise at full scale, which
  `find_garbled` finds.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.audio.backends.base import FileScan, IntactPart, find_bytes

_MPEG1_KILOBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MP3_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
"""The sample rates for each value of an MP3 header's version field."""
_AAC_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000)
_MIN_SYNC_FRAMES = 3
"""Random bytes often look like one frame header, but not like this many in a row."""
_PADDING_BYTES, _END_PADDING_BYTES = 8, 1024
"""This much data that is not audio is harmless between frames, and at the end of a file."""
_DECODER_DELAY = 529
"""The delay of an MP3 decoder, in samples."""
_TAG = re.compile(rb"\0{0,8}(ID3|TAG|APETAGEX|LYRICSBEGIN)")
_XING = re.compile(rb"(?s)(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](....)")
"""Matches a Xing header that has a frame count, and captures the count."""
_LAME = re.compile(rb"(?s)(?:LAME|Lavf|Lavc).{17}(...)")
"""Matches the encoder's tag after a Xing header, and captures its delay and padding."""

_OGG_HEADER = struct.Struct("<4sxBqIIIB")
_CONTINUES_PACKET, _BEGINS_STREAM, _ENDS_STREAM = 1, 2, 4
"""The flags of an Ogg page."""
_OPUS_CLOCK_HZ = 48_000
_OPUS_FRAME_SAMPLES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4
"""The samples in an Opus frame, by the top five bits of a packet's first byte (RFC 6716, 3.1)."""
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

_Samples = NDArray[np.float32]
_FRAME_SECONDS = 0.01
_MIN_RUN_FRAMES = 8
"""The shortest burst of noise or silence that counts as overwritten audio."""
_NOISE_POWER, _NOISE_POWER_RANGE = 1 / 3, 0.04
"""The power of samples that are uniform from -1 to 1, and how far a burst may differ from it."""
_NOISE_CORRELATION = 0.4
"""Neighbouring samples of noise correlate less than this. In loud speech it is nearly 1."""
_MAX_SILENCES = 2
"""More digital silences than this are taken to be how the recording was made."""
_EDGE_POWER = 0.25
"""A deliberate edit falls where the power is below this fraction of the recording's mean."""
_BACKGROUND_POWER = 0.05
"""A frame below this fraction of the mean power is a natural pause.

If a recording has few such frames, digital silence is its only kind of pause, and is not damage.
"""


class _MpegFrame(NamedTuple):
    """The size in bytes, number of samples and sample rate of an MP3 or AAC frame."""

    size: int
    samples: int
    sample_rate: int


@dataclass
class _FrameRun:
    """Consecutive frames with nothing between them."""

    first_byte: int
    end_byte: int
    seconds: float
    last_frame: _MpegFrame


def scan_mpeg(file: BinaryIO) -> FileScan:
    """Follow the frame headers of an MP3 or AAC file, and estimate the duration of each gap."""
    size = file.seek(0, io.SEEK_END)
    runs = _find_frame_runs(file, size)
    if not runs:
        return FileScan()
    frame_seconds = runs[0].last_frame.samples / runs[0].last_frame.sample_rate
    stated_seconds, delay, padding = _read_xing_header(file, runs[0])
    if stated_seconds is not None:
        runs[0].seconds -= frame_seconds  # The Xing frame itself has no audio.
    found_seconds = sum(run.seconds for run in runs)
    if stated_seconds is not None and found_seconds > stated_seconds + 2 * frame_seconds:
        stated_seconds = None  # Several files were concatenated.

    ends = [run.first_byte for run in runs[1:]] + [size]
    gaps = zip((run.end_byte for run in runs), ends, strict=True)
    *holes, tail = (_lost_bytes(file, start, end) for start, end in gaps)
    is_truncated = tail > _END_PADDING_BYTES or _frame_at(file, runs[-1].end_byte) is not None
    seconds_per_byte = found_seconds / sum(run.end_byte - run.first_byte for run in runs)
    if stated_seconds is not None:
        slack = frame_seconds / 2 + (0 if any(holes) or tail else frame_seconds)
        if stated_seconds - found_seconds < slack:
            holes, is_truncated = [], False
        elif any(holes) and not is_truncated:
            seconds_per_byte = (stated_seconds - found_seconds) / sum(holes)
        else:
            is_truncated = True
    if not any(holes) and not is_truncated:
        return FileScan(header_seconds=found_seconds - delay - padding if len(runs) == 1 else None)

    parts, start = [], -delay
    for run, hole in zip(runs, [*holes, 0], strict=True):
        end = start + run.seconds
        # The damage starts somewhere in the frame before the hole, so that frame is dropped too.
        end_byte = run.end_byte - run.last_frame.size if hole else run.end_byte
        parts.append(IntactPart(run.first_byte, end_byte, max(start, 0), end))
        start = end + round(hole * seconds_per_byte / frame_seconds) * frame_seconds
    return FileScan(
        tuple(parts), 0, is_truncated, stated_seconds and stated_seconds - delay - padding
    )


def _read_xing_header(file: BinaryIO, run: _FrameRun) -> tuple[float | None, float, float]:
    """Read a Xing header: the total duration, and the encoder's delay and padding, in seconds."""
    file.seek(run.first_byte)
    _, samples, rate = run.last_frame
    content = file.read(200)
    xing = _XING.search(content, 0, 64)
    if not xing:
        return None, 0.0, 0.0
    seconds = int.from_bytes(xing[1]) * samples / rate
    lame = _LAME.search(content, xing.end())
    if not lame:
        return seconds, 0.0, 0.0
    delay, padding = divmod(int.from_bytes(lame[1]), 1 << 12)
    return seconds, (delay + _DECODER_DELAY) / rate, max(padding - _DECODER_DELAY, 0) / rate


def _lost_bytes(file: BinaryIO, start: int, end: int) -> int:
    """Return the size of the gap between two runs of frames, or 0 if it is tags or padding."""
    if end - start <= _PADDING_BYTES:
        return 0
    file.seek(start)
    opening = file.read(32)
    file.seek(max(end - 160, start))  # An APE tag may have only a footer, and then an ID3v1 tag.
    return 0 if _TAG.match(opening) or b"APETAGEX" in file.read(160) else end - start


def _find_frame_runs(file: BinaryIO, size: int) -> list[_FrameRun]:
    runs, position = list[_FrameRun](), 0
    while True:
        offsets = find_bytes(file, b"\xff", position)
        first_byte = next((offset for offset in offsets if _starts_run(file, offset, size)), None)
        if first_byte is None:
            return runs
        position, seconds = first_byte, 0.0
        while (frame := _frame_at(file, position)) and position + frame.size <= size:
            position += frame.size
            seconds += frame.samples / frame.sample_rate
            last_frame = frame
        runs.append(_FrameRun(first_byte, position, seconds, last_frame))


def _starts_run(file: BinaryIO, offset: int, size: int) -> bool:
    """Return whether several valid frames with one sample rate start at `offset`."""
    rates = set()
    for _ in range(_MIN_SYNC_FRAMES):
        if offset == size:
            break
        frame = _frame_at(file, offset)
        if not frame:
            return False
        rates.add(frame.sample_rate)
        offset += frame.size
    return len(rates) == 1 and offset <= size


def _frame_at(file: BinaryIO, offset: int) -> _MpegFrame | None:
    """Parse the frame header at `offset`, or return `None` if there is none."""
    file.seek(offset)
    header = file.read(7)
    if len(header) < 7 or header[0] != 0xFF:
        return None
    return _aac_frame(header) if header[1] & 0xF6 == 0xF0 else _mp3_frame(header[1], header[2])


def _aac_frame(header: bytes) -> _MpegFrame | None:
    rate_index, size = header[2] >> 2 & 15, int.from_bytes(header[3:6]) >> 5 & 0x1FFF
    if rate_index >= len(_AAC_RATES) or size < len(header):
        return None
    return _MpegFrame(size, 1024 * (1 + (header[6] & 3)), _AAC_RATES[rate_index])


@lru_cache(maxsize=1024)
def _mp3_frame(second_byte: int, third_byte: int) -> _MpegFrame | None:
    version, bitrate_index, rate_index = second_byte >> 3 & 3, third_byte >> 4, third_byte >> 2 & 3
    if second_byte & 0xE6 != 0xE2 or version == 1 or bitrate_index in (0, 15) or rate_index == 3:
        return None
    kilobits, samples = (_MPEG1_KILOBITS, 1152) if version == 3 else (_MPEG2_KILOBITS, 576)
    rate, padding = _MP3_RATES[version][rate_index], third_byte >> 1 & 1
    return _MpegFrame(125 * kilobits[bitrate_index - 1] * samples // rate + padding, samples, rate)


class _OggPage(NamedTuple):
    """The position and the header fields of an Ogg page."""

    first_byte: int
    end_byte: int
    flags: int
    granule: int
    """The granule position at the end of the page: 0 in headers, and -1 if no packet ends here."""
    serial: int
    number: int


def scan_ogg(file: BinaryIO) -> FileScan:
    """Check the checksum and sequence number of each Ogg page.

    Files with several streams are left to FFmpeg.
    """
    pages, size = list(_intact_pages(file)), file.seek(0, io.SEEK_END)
    if not pages:
        return FileScan()
    # Many recorders never mark the last page, so only a broken page shows that more was to come.
    is_truncated = pages[-1].end_byte < size and not pages[-1].flags & _ENDS_STREAM
    file.seek(pages[-1].end_byte)
    is_truncated &= not file.read(8).startswith((b"TAG", b"ID3", b"APETAGEX"))
    file.seek(0)
    first_page = file.read(pages[0].end_byte)
    runs = _consecutive_runs(pages)
    is_single_stream = all(
        page.serial == pages[0].serial and not page.flags & _BEGINS_STREAM for page in pages[1:]
    )
    is_opus = b"OpusHead" in first_page
    if not is_single_stream or (is_opus and any(_granule_lags(file, run) for run in runs)):
        return FileScan(is_truncated=is_truncated, needs_ffmpeg=True)
    if len(runs) == 1 and not is_truncated:
        return FileScan()
    skipped, clock_hz = _granule_clock(first_page)
    header_bytes = max((page.end_byte for page in runs[0] if page.granule == 0), default=0)
    parts = []
    for run in runs:
        end = max(page.granule for page in run) - skipped
        if end > 0 and clock_hz:
            first_byte = max(run[0].first_byte, header_bytes)
            parts.append(IntactPart(first_byte, run[-1].end_byte, None, end / clock_hz))
    return FileScan(tuple(parts), header_bytes, is_truncated, needs_ffmpeg=not parts)


def _consecutive_runs(pages: list[_OggPage]) -> list[list[_OggPage]]:
    """Group the pages into runs whose sequence numbers are consecutive."""
    runs = [pages[:1]]
    for page in pages[1:]:
        previous = runs[-1][-1]
        # A capture of a live stream has the headers, and then starts at any page.
        joins_late = previous.granule == 0 and previous.end_byte == page.first_byte
        if page.number == previous.number + 1 or joins_late:
            runs[-1].append(page)
        else:
            runs.append([page])
    return runs


def _granule_lags(file: BinaryIO, run: list[_OggPage]) -> bool:
    """Return whether an Opus page holds more samples than its granule position allows.

    libsndfile stops at such a page. FFmpeg writes them when the timestamps of its input are
    imprecise.
    """
    granule, samples, size = 0, 0, 0
    for page in run:
        file.seek(page.first_byte + _OGG_HEADER.size - 1)
        body = file.read(page.end_byte - file.tell()) + bytes(2)
        offset, finished = 1 + body[0], 0
        size = size or page.flags & _CONTINUES_PACKET
        for segment in body[1:offset]:
            if segment and not size:
                count = (1, 2, 2, body[offset + 1] & 63)[body[offset] & 3]
                samples = count * _OPUS_FRAME_SAMPLES[body[offset] >> 3]
            offset, size = offset + segment, size + segment
            if segment < 255:  # It ends a packet.
                finished, samples, size = finished + samples, 0, 0
        is_checked = granule > 0 and not page.flags & _ENDS_STREAM
        if is_checked and 0 <= page.granule < granule + finished:
            return True
        granule = max(granule, page.granule)
    return False


def _granule_clock(first_page: bytes) -> tuple[int, int]:
    """Return the granule at which the audio starts, and the granules per second (0 if unknown)."""
    opus = first_page.partition(b"OpusHead")[2]
    if opus:
        return int.from_bytes(opus[2:4], "little"), _OPUS_CLOCK_HZ
    return 0, int.from_bytes(first_page.partition(b"\x01vorbis")[2][5:9], "little")


def _intact_pages(file: BinaryIO) -> Iterator[_OggPage]:
    page = _page_at(file, 0)
    while page:
        yield page
        later = (_page_at(file, offset) for offset in find_bytes(file, b"OggS", page.end_byte))
        page = _page_at(file, page.end_byte) or next(filter(None, later), None)


def _page_at(file: BinaryIO, offset: int) -> _OggPage | None:
    """Parse the page at `offset`, or return `None` if there is none or its checksum is wrong."""
    file.seek(offset)
    header = file.read(_OGG_HEADER.size)
    if len(header) < _OGG_HEADER.size:
        return None
    magic, flags, granule, serial, number, checksum, segments = _OGG_HEADER.unpack(header)
    sizes = file.read(segments)
    page = b"".join([header[:22], bytes(4), header[26:], sizes, file.read(sum(sizes))])
    if magic != b"OggS" or _ogg_crc(page) != checksum:
        return None
    return _OggPage(offset, offset + len(page), flags, granule, serial, number)


def _ogg_crc(page: bytes) -> int:
    """Compute Ogg's CRC, which is zlib's with the bits reversed and without its two inversions."""
    mirrored = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_REVERSED_BITS))


def find_garbled(samples: _Samples, sample_rate: int) -> list[tuple[int, int]]:
    """Return the start and end, in samples, of each burst of random samples."""
    frames, powers = _frames_and_powers(samples, sample_rate)
    is_loud = powers > _NOISE_POWER / 2
    if np.count_nonzero(is_loud) < _MIN_RUN_FRAMES:
        return []
    size = frames.shape[1]
    correlations = np.einsum("ij,ij->i", frames[:, 1:], frames[:, :-1]) / size
    return [
        (max(start - 1, 0) * size, min((end + 1) * size, len(samples)))
        for start, end in _long_runs(is_loud & (np.abs(correlations) < _NOISE_CORRELATION * powers))
        if abs(powers[start:end].mean() - _NOISE_POWER) < _NOISE_POWER_RANGE
    ]


def find_dropout(samples: _Samples, sample_rate: int) -> float | None:
    """Return the time in seconds at which digital silence first interrupts a sound, if it does.

    A muted name or a join of two clips leaves the same trace, so this is only a reason to listen.
    """
    _, powers = _frames_and_powers(samples, sample_rate)
    silences = [] if powers.all() else _long_runs(powers == 0)
    if not 0 < len(silences) <= _MAX_SILENCES:
        return None
    nonzero = powers[powers > 0]
    for start, end in silences:
        if start > 1 and end + 1 < len(powers):
            is_abrupt = max(powers[start - 1], powers[end]) > _EDGE_POWER * nonzero.mean()
            if is_abrupt and (nonzero < _BACKGROUND_POWER * powers.mean()).mean() > 0.1:
                return start * _FRAME_SECONDS
    return None


def _frames_and_powers(samples: _Samples, sample_rate: int) -> tuple[_Samples, _Samples]:
    size = max(round(_FRAME_SECONDS * sample_rate), 1)
    frames = samples[: len(samples) // size * size].reshape(-1, size)  # (T, size)
    return frames, np.einsum("ij,ij->i", frames, frames) / size


def _long_runs(mask: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Return the start and end of each run of at least `_MIN_RUN_FRAMES` true values."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return [(start, end) for start, end in edges.tolist() if end - start >= _MIN_RUN_FRAMES]
