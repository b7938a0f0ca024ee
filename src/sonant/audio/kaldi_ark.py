"""Stored features: the matrices of a Kaldi archive.

Libraries that read these also unpickle some entries, so they are read here.
"""

import struct
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from sonant.audio.sources import AudioError, check_byte_limit

_MAX_TEXT_BYTES = 1 << 26


def read_kaldi_matrix(file: BinaryIO, name: object) -> NDArray[np.float32] | None:
    """The matrix (T, F) at the file's position, or `None` if something else is there."""
    start, head = file.tell(), file.read(2)
    try:
        if head == b"\0B":
            return _read_binary(file, name).astype(np.float32)
        if head.strip() == b"[":
            file.seek(start)
            return _read_text(file)
    except (ValueError, struct.error):
        raise AudioError(name, "is not a whole Kaldi matrix. Check the archive.") from None
    return None


def _read_binary(file: BinaryIO, name: object) -> NDArray[np.floating]:
    def take(count: int, dtype: str) -> NDArray[np.float32]:
        size = count * np.dtype(dtype).itemsize
        check_byte_limit(size, name)
        return np.frombuffer(file.read(max(size, 0)), dtype, count)

    kind = file.read(3)
    if kind in (b"FM ", b"DM "):
        _, rows, _, columns = struct.unpack("<bIbI", file.read(10))
        return take(rows * columns, "<f4" if kind == b"FM " else "<f8").reshape(rows, columns)
    if kind not in (b"CM ", b"CM2", b"CM3"):
        raise ValueError
    file.read(kind != b"CM ")
    least, span, rows, columns = struct.unpack("<ffII", file.read(16))
    if kind != b"CM ":
        dtype, top = ("<u2", 65535) if kind == b"CM2" else ("u1", 255)
        return least + take(rows * columns, dtype).reshape(rows, columns) * (span / top)
    # Each column has its quartiles, and each byte lies on the line between two of them.
    quartiles = least + take(4 * columns, "<u2").reshape(columns, 4) * (span / 65535)
    codes = take(rows * columns, "u1").reshape(columns, rows)
    pairs = zip(codes, quartiles, strict=True)
    return np.stack([np.interp(column, (0, 64, 192, 255), own) for column, own in pairs], axis=1)


def _read_text(file: BinaryIO) -> NDArray[np.float32]:
    rows, size = [], 0
    while line := file.readline(_MAX_TEXT_BYTES):
        if (size := size + len(line)) > _MAX_TEXT_BYTES:
            break
        if numbers := line.translate(None, b"[]").split():
            rows.append([float(number) for number in numbers])
        if b"]" in line:
            return np.array(rows, np.float32).reshape(len(rows), -1)
    raise ValueError
