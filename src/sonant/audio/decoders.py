"""The two decoders: libsndfile, which is quick to start, and FFmpeg for everything else."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

Decoded = tuple[NDArray[np.float32], int]
"""Samples (N, channels), and their rate."""

_INDEXED_CONTAINERS = ("mov", "matroska", "ogg", "mp3")  # Where a seek knows where it landed.
_RUN_UP_SECONDS = 1.0  # A lossy codec needs some audio before the start to settle.
_UNKNOWN_LENGTH = 1 << 60
_LARGEST_OGG_PAGE = 65_307
_MP3_TAIL_BYTES = 512  # Room for a tag after the audio.


@dataclass(frozen=True)
class Request:
    offset: float
    duration: float | None
    check: Callable[[int, int, int], None]
    """Given samples, channels and rate, raises if that is too much to hold."""
    block: int = 1 << 62
    """About the most samples, over all channels, to yield at a time."""


class NotAudioError(Exception):
    pass


def decode(file: BinaryIO, request: Request) -> Iterator[Decoded]:
    """At least one block, which may be empty."""
    done = None
    try:
        for samples, rate in _with_libsndfile(file, request):
            done = (done or 0) + len(samples) / rate
            yield samples, rate
        if done is not None:
            return
    except soundfile.SoundFileError:
        pass
    if done:
        left = None if request.duration is None else request.duration - done
        request = replace(request, offset=request.offset + done, duration=left)
    yield from _with_ffmpeg(file, request)


def stated_seconds(file: BinaryIO) -> float | None:
    """Its length, if the header gives one that is sure."""
    try:
        with soundfile.SoundFile(_Mended(file)) as sound:
            is_sure = sound.frames < _UNKNOWN_LENGTH and not _may_run_on(file, sound.format)
            return sound.frames / sound.samplerate if is_sure else None
    except soundfile.SoundFileError:
        return None


def _with_libsndfile(file: BinaryIO, request: Request) -> Iterator[Decoded]:
    """Nothing, for a file that it would not read whole and right."""
    with _Onward(_Mended(file)) as sound:
        if sound.frames >= _UNKNOWN_LENGTH:  # As when a FLAC file was written to a pipe.
            return
        rate = sound.samplerate
        start = min(round(request.offset * rate), sound.frames)
        count = sound.frames - start
        if request.duration is not None:
            count = min(count, round(request.duration * rate))
        block = max(request.block // sound.channels, 1)
        request.check(min(count, block), sound.channels, rate)
        if start + count >= sound.frames and _may_run_on(file, sound.format):
            return
        if start and sound.format == "MP3":  # Its run-up is too short, and it prints errors.
            return
        if start:
            sound.seek(start)
        for at in range(0, max(count, 1), block):
            samples = sound.read(wanted := min(block, count - at), "float32", always_2d=True)
            yield samples, rate
            if len(samples) < wanted:
                break


def _may_run_on(file: BinaryIO, kind: str) -> bool:
    """Whether there may be audio past the end that libsndfile sees: in an MP3 whose length is
    only estimated, or in files that were joined end to end."""
    if kind not in ("MP3", "OGG"):
        return False
    position, size = file.tell(), file.seek(0, io.SEEK_END)
    try:
        file.seek(0)
        head = file.read(18)
        if kind == "OGG":  # Every page of one stream has the same serial number.
            file.seek(max(size - _LARGEST_OGG_PAGE, 0))
            return file.read().rpartition(b"OggS\0")[2][9:13] != head[14:18]
        tag = sum(byte << 7 * (3 - at) for at, byte in enumerate(head[6:10])) + 10
        start = file.seek(tag if head.startswith(b"ID3") else 0)
        # The first frame may hold the stream's true frame and byte counts.
        counts = re.search(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", file.read(64))
        return not counts or size - start - int.from_bytes(counts[1]) > _MP3_TAIL_BYTES
    finally:
        file.seek(position)


class _Onward(soundfile.SoundFile):
    """Keeps soundfile from seeking after each read, which would restart an MP3's decoder."""

    def seekable(self) -> bool:
        return False


class _Mended:
    """A file with no name, since soundfile would trust a suffix, and with a true WAV length."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self._patches = _wav_length_patches(file)
        file.seek(0)

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), self._file.readinto(buffer)  # type: ignore[attr-defined]
        for place, patch in self._patches.items():
            if start <= place <= start + count - 4:
                buffer[place - start : place - start + 4] = patch
        return int(count)


def _wav_length_patches(file: BinaryIO) -> dict[int, bytes]:
    """A recorder that crashed or streamed leaves too small a length, which would lose audio."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if (head := file.read(12))[:4] != b"RIFF" or head[8:] != b"WAVE" or size >= 1 << 32:
        return {}
    for _ in range(64):
        if len(chunk := file.read(8)) < 8:
            break
        start, length = file.tell(), int.from_bytes(chunk[4:], "little")
        end = start + length
        if chunk[:4] == b"data":
            if end < size - 8 and not any(_starts_chunk(file, at, size) for at in (end, end + 1)):
                lengths = {4: size - 8, start - 4: size - start}
                return {place: value.to_bytes(4, "little") for place, value in lengths.items()}
            break
        file.seek(end + length % 2)
    return {}


def _starts_chunk(file: BinaryIO, place: int, size: int) -> bool:
    file.seek(place)
    chunk = file.read(8)
    fits = place + 8 + int.from_bytes(chunk[4:], "little") <= size + 1
    is_tag = chunk.startswith((b"ID3", b"TAG"))
    return is_tag or (fits and all(32 <= byte < 127 for byte in chunk[:4]))


def _frames(packets: Iterable[Any]) -> Iterator[Any]:
    """Where two MP3 files were joined, the second one's tag is a packet that cannot be decoded.

    A seek counts that packet's time, so it is read as silence.
    """
    import av

    for packet in packets:
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if not (codec := packet.stream.codec_context).name.startswith("mp3"):
                raise
            zeros = np.zeros((codec.layout.nb_channels, codec.frame_size), np.float32)
            silence = av.AudioFrame.from_ndarray(zeros, "fltp", codec.layout.name)
            silence.sample_rate, silence.pts = codec.sample_rate, packet.pts
            yield silence


def _with_ffmpeg(file: BinaryIO, request: Request) -> Iterator[Decoded]:
    import av  # Slow to import, and most corpora never need it.

    file.seek(0)
    pieces: list[NDArray[Any]] = []
    rate, held, position = 0, 0, None
    try:
        # With no protocol allowed, a playlist cannot lead to another file or an address.
        options = {"protocol_whitelist": "none"}
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            stream = container.streams.audio[0]
            origin, tick = stream.start_time or 0, stream.time_base or 0
            skipped = request.offset - _RUN_UP_SECONDS
            if skipped > 0 and tick and container.format.name.startswith(_INDEXED_CONTAINERS):
                container.seek(origin + int(skipped / tick), stream=stream)
            else:
                position = 0
            to_float = av.AudioResampler(format="fltp")
            for decoded in _frames(container.demux(stream)):
                rate = decoded.sample_rate
                if position is None:
                    position = round(((decoded.pts or 0) - origin) * tick * rate)
                start = round(request.offset * rate)
                end = None if request.duration is None else start + round(request.duration * rate)
                for frame in to_float.resample(decoded):
                    if pieces and held * pieces[-1].shape[1] >= request.block:
                        yield np.concatenate(pieces, dtype=np.float32), rate
                        pieces, held = [], 0
                    stop = None if end is None else max(end - position, 0)
                    pieces.append(frame.to_ndarray().T[max(start - position, 0) : stop].copy())
                    position, held = position + frame.samples, held + len(pieces[-1])
                    request.check(held, pieces[-1].shape[1], rate)
                if end is not None and position >= end:
                    break
        yield np.concatenate(pieces, dtype=np.float32), rate
    except (av.FFmpegError, OSError, IndexError, ValueError):
        raise NotAudioError from None
