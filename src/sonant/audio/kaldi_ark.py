"""Reading precomputed features from the matrices of a Kaldi archive (`.ark`).

The libraries that read this format also unpickle some entries, which is unsafe, so we parse it
here.
"""

import struct
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from sonant.audio.sources import AudioError, check_byte_limit

_MAX_TEXT_BYTES = 1 << 26


def read_kaldi_matrix(file: BinaryIO, name: object) -> NDArray[np.float32] | None:
    """Read the (T, F) matrix at the file's position, or return `None` if none starts there."""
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
    """Read a float (FM), double (DM) or compressed (CM, CM2, CM3) matrix."""

    def read_array(count: int, dtype: str) -> NDArray[np.float32]:
        size = count * np.dtype(dtype).itemsize
        check_byte_limit(size, name)
        return np.frombuffer(file.read(max(size, 0)), dtype, count)

    kind = file.read(3)
    if kind in (b"FM ", b"DM "):
        _, rows, _, columns = struct.unpack("<bIbI", file.read(10))
        return read_array(rows * columns, "<f4" if kind == b"FM " else "<f8").reshape(rows, columns)
    if kind not in (b"CM ", b"CM2", b"CM3"):
        raise ValueError
    if kind != b"CM ":
        file.read(1)  # The space that ends the three-letter token.
    minimum, value_range, rows, columns = struct.unpack("<ffII", file.read(16))
    if kind != b"CM ":
        dtype, max_code = ("<u2", 65535) if kind == b"CM2" else ("u1", 255)
        codes = read_array(rows * columns, dtype).reshape(rows, columns)
        return minimum + codes * (value_range / max_code)
    # Each column stores its 0th, 25th, 75th and 100th percentiles, which its bytes interpolate.
    percentiles = minimum + read_array(4 * columns, "<u2").reshape(columns, 4) * (
        value_range / 65535
    )
    pairs = zip(read_array(rows * columns, "u1").reshape(columns, rows), percentiles, strict=True)
    return np.stack([np.interp(codes, (0, 64, 192, 255), knots) for codes, knots in pairs], axis=1)


def _read_text(file: BinaryIO) -> NDArray[np.float32]:
    """Read a text matrix, which has one row on each line between square brackets."""
    rows, size = [], 0
    while line := file.readline(_MAX_TEXT_BYTES):
        size += len(line)
        if size > _MAX_TEXT_BYTES:
            break
        numbers = line.translate(None, b"[]").split()
        if numbers:
            rows.append([float(number) for number in numbers])
        if b"]" in line:
            return np.array(rows, np.float32).reshape(len(rows), -1)
    raise ValueError
