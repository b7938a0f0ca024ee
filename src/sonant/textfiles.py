"""Text files as people save them: in any common encoding, with any line ending, or compressed."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from sonant.console import log
from sonant.errors import SonantError

MAX_LINE_CHARACTERS = 1_000_000
MAX_DOCUMENT_CHARACTERS = 200_000_000
"""For a file that has to be read whole. One that is read by lines can be of any size."""

_CHUNK = 1 << 16
_BLOCK = 1 << 23
_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
}
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1256", "cp932", "gbk", "cp949", "cp850")
_WESTERN_SIGNS = "€£¥§©®°¿¡«»‘’“”„–—…•·\xa0´ºªµ½¼×™"


def numbered_lines(
    path: Path, encoding: str | None = None, longest: int = MAX_LINE_CHARACTERS
) -> Iterator[tuple[int, str]]:
    """Every line, without its ending. `encoding` is for a file that is not in Unicode."""
    number = 0
    with _opened(path) as file:
        codec = _unicode_codec(file) or encoding or _guess_code_page(path, file)
        file.seek(0)
        text = io.TextIOWrapper(file, codec, errors="surrogateescape")
        try:
            while line := text.readline(longest + 1):
                number += 1
                if len(line) > longest:
                    raise SonantError(
                        f"{path}:{number}: this line is longer than the limit of "
                        f"{longest:,} characters. Put one entry on each line."
                    )
                if "\0" in line or not line.isascii():
                    line = _checked(line)
                yield number, line.rstrip("\n")
        except UnicodeError:
            raise SonantError(
                f"{path}:{number or 1}: this is not {codec} text. "
                "Save the file as UTF-8, or name its encoding with --encoding."
            ) from None


def _checked(line: str) -> str:
    if "\0" in line:
        raise UnicodeError
    line.encode()  # Fails on the escapes that stand for undecodable bytes.
    return line.lstrip("\ufeff")  # Joining files leaves their byte-order marks inside.


def read_lines(
    path: Path, encoding: str | None = None, longest: int = MAX_LINE_CHARACTERS
) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, stripped, after its place as `file:line`."""
    name = str(path)
    for number, line in numbered_lines(path, encoding, longest):
        if line := line.strip():
            yield f"{name}:{number}", line


def read_text(path: Path, encoding: str | None = None) -> str:
    """The whole file, each line ending in a newline."""
    lines, size = [], 0
    for _, line in numbered_lines(path, encoding):
        lines.append(line + "\n")
        if (size := size + len(line) + 1) > MAX_DOCUMENT_CHARACTERS:
            limit = f"{MAX_DOCUMENT_CHARACTERS:,} characters"
            raise SonantError(f"{path} is longer than the limit of {limit}. Split it up.")
    return "".join(lines)


def byte_blocks(path: Path) -> Iterator[bytes]:
    """Many whole lines at a time, each ending in a newline. UTF-16 and UTF-32 become UTF-8."""
    with _opened(path) as file:
        codec = _wide_or_marked(file.read(_CHUNK))
        file.seek(0)
        decoder = codecs.getincrementaldecoder(codec)("replace") if codec else None
        rest = b""
        while block := file.read(_BLOCK):
            block = rest + (decoder.decode(block).encode() if decoder else block)
            end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
            if len(rest := block[end:]) > _BLOCK:
                raise SonantError(f"{path} has a line of over {_BLOCK:,} bytes. Is it text?")
            yield _with_newlines(block[:end])
        yield _with_newlines(rest + b"\n") if rest else b""


def _with_newlines(block: bytes) -> bytes:
    return block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def peek(path: Path) -> str:
    """A rough decoding of the start of a file, to tell its format by. Empty if it is not text."""
    try:
        with _opened(path) as file:
            start = file.read(_CHUNK)
    except SonantError:
        return ""
    text = start.decode(_wide_or_marked(start) or "utf-8", errors="replace")
    return "" if text.count("\0") > 2 else re.sub(r"\r\n?", "\n", text)


@contextmanager
def _opened(path: Path) -> Iterator[IO[Any]]:
    try:
        with path.open("rb") as file:
            start = file.read(10)
            file.seek(0)
            opener = next((f for mark, f in _COMPRESSIONS.items() if re.match(mark, start)), None)
            yield opener(file) if opener else file
    except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError):
        raise SonantError(f"{path} is cut short or damaged. Copy it again.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SonantError(f"Cannot read {path}: {reason}. Check the path.") from None


def _wide_or_marked(start: bytes) -> str | None:
    if marked := next((codec for mark, codec in _MARKS if start.startswith(mark)), None):
        return marked
    even, odd = start[0:400:2].count(0), start[1:400:2].count(0)
    if max(even, odd) > min(len(start), 400) / 8 and min(even, odd) * 8 < max(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _unicode_codec(file: IO[bytes]) -> str | None:
    """The first stretch that is not ASCII decides: a code page is almost never valid UTF-8."""
    chunk = file.read(_CHUNK)
    if codec := _wide_or_marked(chunk):
        return codec
    since_newline = 0
    while chunk and chunk.isascii() and since_newline <= MAX_LINE_CHARACTERS:
        since_newline = 0 if b"\n" in chunk or b"\r" in chunk else since_newline + len(chunk)
        chunk = file.read(_CHUNK)
    text = (chunk + file.read(3)).decode(errors="replace")[: len(chunk)]
    invalid = text.rstrip("\ufffd").count("\ufffd") if file.read(1) else text.count("\ufffd")
    return "utf-8" if 2 * invalid <= sum(not letter.isascii() for letter in text) else None


def _guess_code_page(path: Path, file: IO[bytes]) -> str:
    """Western European text can be recognised, and any other is for the user to name."""
    file.seek(0)
    found: list[tuple[int, bytes]] = []
    for number, line in enumerate(iter(lambda: file.readline(_CHUNK), b""), start=1):
        if not line.isascii():
            found.append((number, line.strip()))
        if len(found) == 200:
            break
    number, line = next((one for one in found if not _looks_western(one[1])), found[0])
    start = max(next(at for at, byte in enumerate(line) if byte > 127) - 12, 0)
    readings = {}
    for codec in _CODE_PAGES:
        with suppress(UnicodeError):
            readings[codec] = line.decode(codec)[start : start + 36]
    if _looks_western(line):
        log.warning(
            "%s:%d is not UTF-8, so it was read as cp1252: '%s'. If that is wrong, "
            "name the encoding with --encoding.",
            *(path, number, readings["cp1252"]),
        )
        return "cp1252"
    raise SonantError(
        f"{path}:{number}: this is not UTF-8, and its code page is ambiguous. Save it as UTF-8, "
        "or pass the one that reads right:"
        + "".join(f"\n  --encoding {codec:<7} {text}" for codec, text in readings.items())
    )


def _looks_western(line: bytes) -> bool:
    text = line.decode("cp1252", errors="replace")
    foreign = [letter for letter in text if not letter.isascii()]
    return (
        all(unicodedata.category(one) in ("Ll", "Lu") or one in _WESTERN_SIGNS for one in foreign)
        # Other scripts become runs of accents, and other code pages put signs inside words.
        and not re.search(r"[À-ÿŠšŽžŒœ]{3}|[a-z][À-ÖØ-ÞŠŽŒŸƒˆ‚„…†•“”¥£¿¡§©®][a-z]", text)
    )
