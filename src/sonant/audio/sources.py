"""Audio sources, which say where a recording's bytes are: in a file, an archive or memory.

`--help` imports this module, so it must not import NumPy.
"""

import io
import os
import tempfile
import threading
import unicodedata
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO

from sonant.utils.errors import SonantError

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".opus", ".ogg", ".mp3", ".m4a", ".aac", ".sph", ".oga", ".aif", ".aiff"),
    *(".au", ".caf", ".amr", ".wma", ".webm", ".mp4", ".m4v", ".mkv", ".mov", ".avi", ".3gp"),
    *(".mpg", ".mpeg", ".mpga", ".m4b", ".mka", ".mts", ".wmv", ".flv", ".ogv", ".wv", ".w64"),
)
MAX_SOURCE_BYTES = 1 << 30
"""The size limit for a recording that is read from an archive, a table or a command."""

_SEARCH_SUFFIXES = ("", *AUDIO_SUFFIXES, *(suffix.upper() for suffix in AUDIO_SUFFIXES[:8]))
"""The suffixes to try when a corpus names a recording without one."""


class AudioError(SonantError):
    """One recording cannot be used. The message is its name followed by the reason."""

    def __init__(self, name: object, reason: str) -> None:
        super().__init__(f"{name} {reason}")


class DamagedAudioError(AudioError):
    """Part of a recording cannot be decoded, or the file is cut short."""


class AudioSource:
    """The location of a recording's bytes. `str(source)` is its name in messages."""

    __slots__ = ()

    def open(self) -> BinaryIO:
        """Open the recording as a seekable binary file."""
        raise NotImplementedError

    @property
    def path(self) -> Path | None:
        """The path of the recording if it is a file of its own, and otherwise `None`."""
        return None


@dataclass(slots=True, unsafe_hash=True)  # Immutable, but `frozen` slows listing a large corpus.
class FileSource(AudioSource):
    """A file as a corpus names it. It is looked up only when needed, so that listing is fast."""

    name: str
    search_dirs: tuple[str, ...] = ()
    """The folders to search, likeliest first. If there are none, `name` is the exact path."""

    def find(self) -> str | None:
        """Return the path of the file, or `None` if it does not exist.

        The search allows for Windows separators, either Unicode normal form and a missing suffix.
        """
        if not self.search_dirs:
            return self.name if os.path.isfile(self.name) else None
        slashed = self.name.replace("\\", "/")
        normalized = [unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")]
        for suffix in ("",) if has_audio_suffix(self.name) else _SEARCH_SUFFIXES:
            for folder in self.search_dirs:
                for variant in dict.fromkeys([self.name, slashed, *normalized]):
                    path = os.path.join(folder, variant + suffix)
                    if os.path.isfile(path):
                        return path
        return None

    def __str__(self) -> str:
        is_windows_absolute = self.name[1:3] in (":\\", ":/")  # POSIX would take it as relative.
        folders = () if is_windows_absolute else self.search_dirs[:1]
        return self.find() or os.path.join(*folders, self.name)

    @property
    def path(self) -> Path:
        return Path(str(self))

    def open(self) -> BinaryIO:
        return open(str(self), "rb")


@dataclass(frozen=True, slots=True)
class BytesSource(AudioSource):
    """The content of an audio file that is already in memory, such as an upload."""

    content: bytes

    def __str__(self) -> str:
        return "the audio"

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content)


@dataclass(frozen=True, slots=True)
class TextSource(AudioSource):
    """The input of a text-to-text model, which takes the place of a recording."""

    content: str

    def __str__(self) -> str:
        return f"the text '{self.content[:30]}{'…' if len(self.content) > 30 else ''}'"

    def open(self) -> BinaryIO:
        raise AudioError(self, "is not a recording. Name a corpus of audio.")


@dataclass(frozen=True, slots=True)
class ArchiveSource(AudioSource):
    """A range of bytes inside a larger file, such as a tar shard or a Kaldi archive."""

    archive: FileSource
    offset: int
    size: int | None = None
    """The size in bytes, or `None` if the content states its own size, as in a Kaldi archive."""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.archive}:{self.name or self.offset}"

    def open(self) -> BinaryIO:
        with self.archive.open() as file:
            file.seek(self.offset)
            head = file.read(8)
            size = self.size if self.size is not None else 8 + int.from_bytes(head[4:], "little")
            if self.size is None and not head.startswith(b"RIFF"):
                raise AudioError(self, "is neither WAV audio nor a matrix. Check the offset.")
            check_byte_limit(size, self)
            file.seek(self.offset)
            return io.BytesIO(file.read(size))


@dataclass(frozen=True, slots=True, eq=False)
class LazySource(AudioSource):
    """Bytes that a function fetches on demand, such as a command's output or a table's cell."""

    name: str
    fetch: Callable[[], bytes]

    def __str__(self) -> str:
        return self.name

    def open(self) -> BinaryIO:
        return io.BytesIO(self.fetch())


class SpoolFile:
    """A temporary file for content that has no random access, as in a compressed archive.

    The file is deleted once nothing refers to any of its content.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._file: IO[bytes] | None = None
        self.size = 0

    def add(self, content: bytes) -> Callable[[], bytes]:
        """Append `content` to the file, and return a function that reads it back."""
        try:
            with self._lock:
                if not self._file:
                    # It has no name, so the system removes it even if the process is killed.
                    self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                start, size = self.size, len(content)
                self._file.seek(start)
                self.size += self._file.write(content)
                self._file.flush()
        except OSError as error:
            folder = self._folder or tempfile.gettempdir()
            raise SonantError(f"Cannot write in {folder}: {error.strerror}. Make room.") from None
        return lambda: self._read(start, size)

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            assert self._file
            self._file.seek(start)
            return self._file.read(size)

    def close(self) -> None:
        """Close the file, which deletes it."""
        if self._file:
            self._file.close()


_spools: weakref.WeakValueDictionary[None, SpoolFile] = weakref.WeakValueDictionary()


def shared_spool() -> SpoolFile:
    """Return the spool that all open corpora share. One per shard would use up file handles."""
    return _spools.setdefault(None, SpoolFile())


def has_audio_suffix(name: str) -> bool:
    """Return whether a file name ends in the suffix of an audio or video format."""
    return name.lower().endswith(AUDIO_SUFFIXES)


def has_audio_magic(start: bytes) -> bool:
    """Return whether a file's first bytes are the signature of a common audio format."""
    magic = (b"fLaC", b"OggS", b"NIST_1A", b"ID3", b"\xff\xfb", b"\xff\xf3", b"\x1aE\xdf\xa3")
    return start.startswith(magic) or start[8:12] == b"WAVE" or start[4:11] == b"ftypM4A"


def check_byte_limit(size: int, name: object) -> None:
    """Raise `AudioError` if the recording called `name` is larger than `MAX_SOURCE_BYTES`."""
    if size > MAX_SOURCE_BYTES:
        limit = f"{MAX_SOURCE_BYTES >> 20:,} MB"
        raise AudioError(name, f"is larger than the limit of {limit}. Keep it as a separate file.")
