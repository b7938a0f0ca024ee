"""Where a recording's bytes are: in a file, inside an archive, or yet to be made."""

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
"""For one recording inside an archive or a table, or from a command."""

_SEARCH_SUFFIXES = ("", *AUDIO_SUFFIXES, *(suffix.upper() for suffix in AUDIO_SUFFIXES[:8]))


class AudioError(SonantError):
    """One recording cannot be used."""

    def __init__(self, name: object, reason: str) -> None:
        super().__init__(f"{name} {reason}")


class DamagedAudioError(AudioError):
    """Part of a recording cannot be decoded, or the file is cut short."""


class AudioSource:
    """Its text is how the user would know it."""

    __slots__ = ()

    def open(self) -> BinaryIO:
        raise NotImplementedError

    @property
    def path(self) -> Path | None:
        """If it is a whole file."""
        return None


@dataclass(slots=True, unsafe_hash=True)  # Never changed, but freezing slows a long listing.
class FileSource(AudioSource):
    """A file as a corpus names it. It is looked for only when needed, so listing is quick."""

    name: str
    search_dirs: tuple[str, ...] = ()
    """Where it may be, likeliest first. With none, `name` is taken exactly."""

    def find(self) -> str | None:
        if not self.search_dirs:
            return self.name if os.path.isfile(self.name) else None
        slashed = self.name.replace("\\", "/")
        forms = [self.name, slashed, *(unicodedata.normalize(f, slashed) for f in ("NFC", "NFD"))]
        for suffix in ("",) if has_audio_suffix(self.name) else _SEARCH_SUFFIXES:
            for folder in self.search_dirs:
                for form in dict.fromkeys(forms):
                    if os.path.isfile(path := os.path.join(folder, form + suffix)):
                        return path
        return None

    def __str__(self) -> str:
        has_drive = self.name[1:3] in (":\\", ":/")  # Only Windows knows that to be absolute.
        return self.find() or os.path.join(*self.search_dirs[: 0 if has_drive else 1], self.name)

    @property
    def path(self) -> Path:
        return Path(str(self))

    def open(self) -> BinaryIO:
        return open(str(self), "rb")


@dataclass(frozen=True, slots=True)
class BytesSource(AudioSource):
    content: bytes

    def __str__(self) -> str:
        return "the audio"

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content)


@dataclass(frozen=True, slots=True)
class TextSource(AudioSource):
    """What a model that reads text has in place of a recording."""

    content: str

    def __str__(self) -> str:
        return f"the text '{self.content[:30]}{'…' * (len(self.content) > 30)}'"

    def open(self) -> BinaryIO:
        raise AudioError(self, "is not a recording. Name a corpus of audio.")


@dataclass(frozen=True, slots=True)
class ArchiveSource(AudioSource):
    """A stretch of a larger file."""

    archive: FileSource
    offset: int
    size: int | None = None
    """`None` where the content tells its own size, as in a Kaldi archive."""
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
    """Bytes that a function fetches, such as a command's output or a table's cell."""

    name: str
    fetch: Callable[[], bytes]

    def __str__(self) -> str:
        return self.name

    def open(self) -> BinaryIO:
        return io.BytesIO(self.fetch())


class SpoolFile:
    """A temporary file for what cannot be reached at random where it is, such as the members
    of a compressed archive. It goes when the last thing that was put in it does."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._file: IO[bytes] | None = None
        self.size = 0

    def add(self, content: bytes) -> Callable[[], bytes]:
        """Keep `content`, and return the function that fetches it."""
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
        if self._file:
            self._file.close()


_spools: weakref.WeakValueDictionary[None, SpoolFile] = weakref.WeakValueDictionary()


def shared_spool() -> SpoolFile:
    """One for all the corpora that are open, since one for each shard would use up file handles."""
    return _spools.setdefault(None, SpoolFile())


def has_audio_suffix(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def has_audio_magic(start: bytes) -> bool:
    marks = (b"fLaC", b"OggS", b"NIST_1A", b"ID3", b"\xff\xfb", b"\xff\xf3", b"\x1aE\xdf\xa3")
    return start.startswith(marks) or start[8:12] == b"WAVE" or start[4:11] == b"ftypM4A"


def check_byte_limit(size: int, name: object) -> None:
    if size > MAX_SOURCE_BYTES:
        limit = f"{MAX_SOURCE_BYTES >> 20:,} MB"
        raise AudioError(
            name, f"is larger than the limit of {limit}. Keep it as a file of its own."
        )
