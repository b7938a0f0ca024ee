"""What every decoder offers, and how the intact parts of a damaged file are described."""

import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

LENGTH_SLACK_SECONDS = 0.02
"""A file may be this much shorter than it says, as when its size counts its own header."""
_MIN_CACHED_BYTES = 1 << 17


class NotAudioError(Exception):
    """No audio can be decoded from the file."""


class SampleBlock(NamedTuple):
    """Samples, and the number of the first within the recording."""

    position: int
    samples: NDArray[np.float32]  # (N, channels)


@dataclass(frozen=True)
class Damage:
    """Says that the audio between the previous chunk and the next one is lost. If no chunk
    follows, the file is cut short. A gap between chunks without this is a pause."""

    expected_samples: int | None = None
    """The samples that the whole recording should have, if that is known."""


class AudioDecoder(Protocol):
    """An open file."""

    sample_rate: int
    channels: int
    num_samples: int | None
    """In samples, if it is known without decoding."""

    def read(self, start: int, stop: int, block: int) -> Iterator[SampleBlock | Damage]:
        """Yield the samples from `start` to `stop` in order, about `block` at a time or fewer.
        The chunks may reach beyond those bounds."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class IntactPart:
    """Consecutive frames or pages of a damaged file, which can be decoded on their own."""

    first_byte: int
    end_byte: int
    start_seconds: float | None
    """`None` if only decoding can tell."""
    end_seconds: float


@dataclass(frozen=True)
class FileScan:
    """What a scan of a file's frames or pages found."""

    parts: tuple[IntactPart, ...] = ()
    """Empty if nothing is damaged."""
    header_bytes: int = 0
    """The start of the file, which a decoder needs before each part."""
    is_truncated: bool = False
    header_seconds: float | None = None
    needs_ffmpeg: bool = False


class CFileAdapter:
    """A file for a C library to read, with a position of its own.

    A damaged header can ask for a place that does not exist. An exception could not pass through
    the library and would be printed, so that seek returns -1.
    """

    def __init__(self, file: BinaryIO, name: str = "") -> None:
        """The library may take the suffix of `name` as a hint."""
        self._file, self._position, self.name = file, 0, name

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            self._file.seek(self._position)
            self._position = self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1
        return self._position

    def read(self, size: int = -1) -> bytes:
        self._file.seek(self._position)
        content = self._file.read(size)
        self._position += len(content)
        return content


def path_of(file: BinaryIO) -> str | None:
    """`None` for a file in memory."""
    name = getattr(file, "name", None)
    return name if isinstance(name, str) else None


def cached_scan(file: BinaryIO, scan: Callable[[BinaryIO], FileScan]) -> FileScan:
    """Scan a file. The utterances of a long recording share one scan."""
    if (path := path_of(file)) and (status := os.stat(path)).st_size >= _MIN_CACHED_BYTES:
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _scan_path(path, version, scan)
    return scan(file)


@lru_cache(maxsize=4096)
def _scan_path(path: str, _version: object, scan: Callable[[BinaryIO], FileScan]) -> FileScan:
    with open(path, "rb") as file:
        return scan(file)


def find_bytes(file: BinaryIO, wanted: bytes, start: int) -> Iterator[int]:
    """Each place from `start` on where `wanted` occurs. The caller may move about in the file."""
    while True:
        file.seek(start)
        content = file.read(io.DEFAULT_BUFFER_SIZE)
        if len(content) < len(wanted):
            return
        place = content.find(wanted)
        while place >= 0:
            yield start + place
            place = content.find(wanted, place + 1)
        start += len(content) - len(wanted) + 1
