"""Paths and files: atomic writes, and text as people save it."""

import codecs
import os
import re
from pathlib import Path

from sonant.errors import SonantError

PARTIAL = ".partial"
"""Ends the name of a file that is still being written."""


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` in one step: a crash leaves the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise SonantError(
            f"Cannot write {path}: {error.strerror}. Check the folder's permissions and free space."
        ) from None


def read_text(path: Path) -> str:
    """Read UTF-8, or UTF-16 with a byte-order mark. Every line ending becomes a newline."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise SonantError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise SonantError(f"{path}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise SonantError(f"{path}: this is not UTF-8 text. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def read_lines(path: Path) -> list[tuple[str, str]]:
    """Each line that is not blank, stripped, after its place as `file:line`."""
    lines = enumerate(read_text(path).split("\n"), start=1)
    return [(f"{path}:{number}", line.strip()) for number, line in lines if line.strip()]


def parse_source(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The absolute path and the split of `PATH[:split]`. A path that exists is taken whole."""
    text = os.fspath(source)
    path, colon, split = text.rpartition(":")
    if not text.strip():
        raise SonantError("The path of the data is empty. Name a file or folder.")
    if os.path.exists(whole := _absolute(text)):  # noqa: PTH110 (never raises on odd names)
        return whole, None
    if colon and path and os.path.exists(_absolute(path)):  # noqa: PTH110
        return _absolute(path), split or None
    raise SonantError(f"{text} does not exist. Check the path.")


def absolute_source(source: str | os.PathLike[str]) -> str:
    path, split = parse_source(source)
    return f"{path}:{split}" if split else str(path)


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (keeps links)
