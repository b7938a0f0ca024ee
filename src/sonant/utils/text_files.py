"""Reading text files in Unicode or a named encoding, with any line ending and compression."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

import webencodings
from xopen import xopen

from sonant.utils.errors import SonantError

MAX_LINE_CHARS = 1_000_000
MAX_FILE_CHARS = 200_000_000
"""The limit for a file that is read whole. A file that is read by lines can be of any size."""
UTF8_ONLY = "utf-8"
"""The `encoding` to pass for a file to which `--encoding` does not apply, such as a recipe."""

_CODE_PAGE_HINT = (
    "cp1252 for Western European languages, cp1250 for Central European, cp1257 for Baltic, cp1254 "
    "for Turkish or cp1251 for Cyrillic. A wrong one gives wrong letters and no error, so look at "
    "the alphabet that `sonant data check` shows"
)
_PEEK_CHARS = 1 << 16
_BLOCK_CHARS = 1 << 23
_BYTE_ORDER_MARK = "\ufeff"
_NULL_CHAR = "\0"
# Undecodable bytes are replaced by this, so that one search for a null character finds both faults.
_UNDECODABLE = _NULL_CHAR + "\ufffd"
_ASCII_IN_UTF16 = re.compile(r"\0?([\t-~]\0){8}")
_files_read: ContextVar[set[str] | None] = ContextVar("files_read", default=None)


class NotTextError(SonantError):
    """A file has bytes that its encoding cannot decode, or null characters."""


def _mark_undecodable(error: Any) -> tuple[str, int]:
    return _UNDECODABLE, error.end


codecs.register_error("sonant.mark", _mark_undecodable)


def check_encoding(encoding: str | None) -> str | None:
    """Return `encoding`, or raise an error if Python has no text encoding of that name."""
    try:
        "a".encode(encoding or "utf-8").decode(encoding or "utf-8", "replace")
    except (LookupError, ValueError):
        raise SonantError(
            f"--encoding {encoding}: there is no such encoding. Write one like cp1251."
        ) from None
    return encoding


@contextmanager
def track_files_read() -> Iterator[set[str]]:
    """Yield a set that collects the path of each file whose lines are read inside the block."""
    token = _files_read.set(paths := set[str]())
    try:
        yield paths
    finally:
        _files_read.reset(token)


def read_numbered_lines(
    path: Path, encoding: str | None = None, max_chars: int = MAX_LINE_CHARS
) -> Iterator[tuple[int, str]]:
    """Yield each line's number, from 1, and its text without the line ending.

    `encoding` applies only if the file is not in Unicode. A line longer than `max_chars` is an
    error.
    """
    if (files_read := _files_read.get()) is not None:
        files_read.add(str(path))
    number = 0
    with _open_text(path, encoding) as file:
        while line := file.readline(max_chars + 1):
            number += 1
            if _NULL_CHAR in line:
                raise _not_text_error(f"{path}:{number}", line, encoding)
            if len(line) > max_chars:
                raise _long_line_error(f"{path}:{number}", max_chars)
            # Joining files leaves their byte-order marks inside.
            yield number, line.lstrip(_BYTE_ORDER_MARK).rstrip("\n")


def read_lines(
    path: Path, encoding: str | None = None, max_chars: int = MAX_LINE_CHARS
) -> Iterator[tuple[str, str]]:
    """Yield the location, as `file:line`, and the stripped text of each line that is not blank."""
    name = str(path)
    for number, line in read_numbered_lines(path, encoding, max_chars):
        line = line.strip()
        if line:
            yield f"{name}:{number}", line


def read_text(path: Path, encoding: str | None = None) -> str:
    """Read a whole file. Every line of the result ends in a newline."""
    lines, size = [], 0
    for _, line in read_numbered_lines(path, encoding, MAX_FILE_CHARS):
        lines.append(line + "\n")
        size += len(line) + 1
        if size > MAX_FILE_CHARS:
            limit = f"{MAX_FILE_CHARS:,} characters"
            raise SonantError(f"{path} is longer than the limit of {limit}. Split it up.")
    return "".join(lines)


def read_byte_blocks(path: Path, encoding: str | None = None) -> Iterator[bytes]:
    """Yield a large file in blocks of whole lines, as UTF-8. Every line ends in a newline."""
    lines_before = 0
    with _open_text(path, encoding) as file:
        while block := file.read(_BLOCK_CHARS):
            rest_of_line = file.readline(MAX_LINE_CHARS)
            block += rest_of_line
            if (fault := block.find(_NULL_CHAR)) >= 0:
                number = lines_before + block.count("\n", 0, fault) + 1
                raise _not_text_error(f"{path}:{number}", block[fault : fault + 2], encoding)
            lines_before += block.count("\n")
            if len(rest_of_line) == MAX_LINE_CHARS:
                raise _long_line_error(f"{path}:{lines_before + 1}", MAX_LINE_CHARS)
            ending = b"" if block.endswith("\n") else b"\n"
            yield block.lstrip(_BYTE_ORDER_MARK).encode() + ending


def peek_text(path: Path, encoding: str | None = None) -> str:
    """Return the start of a file, for detecting its format, or an empty string if it is not text.

    Bytes that cannot be decoded are replaced.
    """
    try:
        with _open_text(path, encoding, errors="replace") as file:
            start = file.read(_PEEK_CHARS).lstrip(_BYTE_ORDER_MARK)
    except SonantError:
        return ""
    if _ASCII_IN_UTF16.match(start):  # Its reader can then ask for --encoding.
        return start.replace(_NULL_CHAR, "")
    return "" if start.count(_NULL_CHAR) > 2 else start


@contextmanager
def _open_decompressed(path: Path) -> Iterator[Any]:
    """Open a file for reading bytes, whether it is plain, gzip, bzip2, xz or Zstandard."""
    try:
        with path.open("rb") as file:
            # Without a name xopen goes by the content. Browsers unpack a .gz and keep its name.
            file.raw.name = None  # type: ignore[attr-defined]
            yield xopen(file, "rb", threads=0)
    except SonantError:
        raise
    except UnicodeError as error:  # As from utf-16, which does not say which byte comes first.
        raise SonantError(f"{path}: {error}. Give another --encoding, such as utf-16-le.") from None
    except Exception as error:  # Each of xopen's decompressors has errors of its own.
        if (reason := getattr(error, "strerror", None)) or not os.path.exists(path):
            raise SonantError(f"Cannot read {path}: {reason or error}. Check the path.") from None
        raise SonantError(f"{path} is cut short or damaged. Copy it again.") from None


@contextmanager
def _open_text(path: Path, encoding: str | None, errors: str = "sonant.mark") -> Iterator[IO[str]]:
    """Open a text file. A byte-order mark decides its encoding; else it is UTF-8 or `encoding`."""
    # One --encoding serves all of a command's files. Applied to those in UTF-8 as well, such as
    # the corpus beside an old lexicon, it would garble them with no error.
    name = check_encoding(encoding) or "utf-8"
    if name != "utf-8" and _is_unicode(path):
        name = "utf-8"
    fallback = webencodings.Encoding(name, codecs.lookup(name))
    with _open_decompressed(path) as file:
        _, detected = webencodings.decode(file.peek(3)[:3], fallback)
        name = detected.codec_info.name
        if file.peek(4).startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            name = "utf-32"  # webencodings takes this mark for that of UTF-16, or for none.
        with io.TextIOWrapper(file, name, errors) as text:
            yield text


def _is_unicode(path: Path) -> bool:
    with _open_text(path, None) as file:
        blocks = iter(lambda: file.read(_PEEK_CHARS), "")
        return not any(_NULL_CHAR in block for block in blocks)


def _long_line_error(where: str, max_chars: int) -> SonantError:
    limit = f"the limit of {max_chars:,} characters"
    return SonantError(f"{where}: this line is longer than {limit}. Put one entry on each line.")


def _not_text_error(where: str, line: str, encoding: str | None) -> NotTextError:
    tried = "UTF-8" if encoding in (None, UTF8_ONLY) else f"UTF-8 or {encoding}"
    cause, cure, example = "", "Save the file as UTF-8", _CODE_PAGE_HINT
    if _UNDECODABLE not in line:
        cause, example = ", as it has a null character", "utf-16-le"
        cure += " without any"
    if encoding is None:
        cure += f", or name its encoding, as in --encoding {example}"
    elif encoding != UTF8_ONLY:
        cure += ", or give another --encoding"
    return NotTextError(f"{where}: this is not {tried} text{cause}. {cure}.")
