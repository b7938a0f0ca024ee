"""The interface of the audio decoders, and the types that describe a damaged file."""

import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

LENGTH_SLACK_SECONDS = 0.02
"""A file may be this much shorter than it claims, as when its size includes its own header."""
_MIN_CACHED_BYTES = 1 << 17
"""`cached_scan` does not cache the scan of a smaller file."""


class NotAudioError(Exception):
    """No audio can be decoded from the file."""


class SampleBlock(NamedTuple):
    """Decoded samples, and the position of the first one in the recording."""

    position: int
    samples: NDArray[np.float32]  # (N, channels)


@dataclass(frozen=True)
class Damage:
    """A marker that the audio between the previous block and the next one is lost.

    If no block follows, the file is truncated. A gap between blocks without this marker is a pause.
    """

    expected_samples: int | None = None
    """The number of samples that the whole recording should have, if that is known."""


class AudioDecoder(Protocol):
    """An audio file that is open for decoding."""

    sample_rate: int
    channels: int
    num_samples: int | None
    """The length of the recording, if it is known without decoding."""

    def read(self, start: int, stop: int, block: int) -> Iterator[SampleBlock | Damage]:
        """Yield the samples from `start` to `stop` in order, at most about `block` at a time.

        The blocks may extend beyond those bounds.
        """

    def close(self) -> None:
        """Release the decoder, and leave the underlying file open."""


@dataclass(frozen=True)
class IntactPart:
    """Consecutive frames or pages of a damaged file, which can be decoded on their own."""

    first_byte: int
    end_byte: int
    start_seconds: float | None
    """The start time in the recording, or `None` if only decoding can tell."""
    end_seconds: float


@dataclass(frozen=True)
class FileScan:
    """The result of scanning a file's MPEG frames or Ogg pages for damage."""

    parts: tuple[IntactPart, ...] = ()
    """The intact parts of a damaged file. This is empty if nothing is damaged."""
    header_bytes: int = 0
    """The size of the file's header, which a decoder needs in front of each part."""
    is_truncated: bool = False
    header_seconds: float | None = None
    """The duration that the headers imply, if it is known."""
    needs_ffmpeg: bool = False


class CFileAdapter:
    """A view of a file for a C library to read, with a position of its own.

    A damaged header can make the library seek to a position that does not exist. An exception
    cannot pass through the library, and would only be printed, so such a seek returns -1.
    """

    def __init__(self, file: BinaryIO, name: str = "") -> None:
        """The library may take the suffix of `name` as a hint of the format."""
        self._file, self._position, self.name = file, 0, name

    def tell(self) -> int:
        """Return the current position."""
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to a position and return it, or return -1 on failure."""
        try:
            self._file.seek(self._position)
            self._position = self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1
        return self._position

    def read(self, size: int = -1) -> bytes:
        """Read up to `size` bytes from the current position."""
        self._file.seek(self._position)
        content = self._file.read(size)
        self._position += len(content)
        return content


def path_of(file: BinaryIO) -> str | None:
    """Return the path of an open file, or `None` if it is in memory."""
    name = getattr(file, "name", None)
    return name if isinstance(name, str) else None


def cached_scan(file: BinaryIO, scan: Callable[[BinaryIO], FileScan]) -> FileScan:
    """Return `scan(file)`, cached so that the utterances of a long recording share one scan."""
    path = path_of(file)
    status = os.stat(path) if path else None
    if path and status and status.st_size >= _MIN_CACHED_BYTES:
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _scan_path(path, version, scan)
    return scan(file)


@lru_cache(maxsize=4096)
def _scan_path(path: str, _version: object, scan: Callable[[BinaryIO], FileScan]) -> FileScan:
    with open(path, "rb") as file:
        return scan(file)


def find_bytes(file: BinaryIO, pattern: bytes, start: int) -> Iterator[int]:
    """Yield each offset of `pattern` from `start` on. The caller may seek between results."""
    while True:
        file.seek(start)
        content = file.read(io.DEFAULT_BUFFER_SIZE)
        if len(content) < len(pattern):
            return
        index = content.find(pattern)
        while index >= 0:
            yield start + index
            index = content.find(pattern, index + 1)
        start += len(content) - len(pattern) + 1
