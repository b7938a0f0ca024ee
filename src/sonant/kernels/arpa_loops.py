"""Reading and writing the millions of lines of an ARPA file."""

import numpy as np

from sonant.kernels.compiling import Array, compiled

_TAB, _NEWLINE, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _E = b"\t\n +-.0e"
_DECIMALS = 6


@compiled
def _field(text: Array, at: int) -> tuple[int, int]:
    """The start and end of the next field. They are equal at the end of a line."""
    while text[at] == _SPACE or text[at] == _TAB:
        at += 1
    end = at
    while text[end] != _SPACE and text[end] != _TAB and text[end] != _NEWLINE:
        end += 1
    return at, end


@compiled
def _number(text: Array, start: int, end: int) -> float:
    """NaN if it is not one."""
    at = start + (text[start] == _MINUS or text[start] == _PLUS)
    if end - at == 3 and text[at] | 32 == ord("i") and text[at + 2] | 32 == ord("f"):
        return -np.inf if text[start] == _MINUS else np.nan
    value, scale, digits, is_fraction = 0.0, 1.0, 0, False
    while at < end and text[at] | 32 != _E:
        if text[at] == _POINT and not is_fraction:
            is_fraction = True
        elif _ZERO <= text[at] <= _ZERO + 9:
            value, digits = 10 * value + (text[at] - _ZERO), digits + 1
            scale *= 10 if is_fraction else 1
        else:
            return np.nan
        at += 1
    if at < end:
        exponent = 0.0
        for place in range(at + 1 + (text[at + 1] == _MINUS or text[at + 1] == _PLUS), end):
            if not _ZERO <= text[place] <= _ZERO + 9:
                return np.nan
            exponent = 10 * exponent + (text[place] - _ZERO)
        scale *= 10.0 ** (exponent if text[at + 1] == _MINUS else -exponent)
    return (-value if text[start] == _MINUS else value) / scale if digits else np.nan


@compiled
def _slot(text: Array, start: int, end: int, hashes: Array) -> tuple[int, int]:
    """Where a word is in an open-addressed table, or would go, and its FNV hash."""
    key = 0x4BF29CE484222325
    for at in range(start, end):
        key = (key ^ text[at]) * 0x100000001B3
    key |= 1
    slot = (key ^ key >> 29) & (len(hashes) - 1)
    while hashes[slot] and hashes[slot] != key:
        slot = (slot + 1) & (len(hashes) - 1)
    return slot, key


@compiled
def index_words(text: Array, ids: Array, hashes: Array, table: Array) -> None:
    """Enter the words of `text`, one on each line, under `ids`."""
    at = 0
    for word in ids:
        start, end = _field(text, at)
        slot, key = _slot(text, start, end, hashes)
        hashes[slot], table[slot], at = key, word, end + 1


@compiled
def parse_lines(
    text: Array, at: int, hashes: Array, table: Array, words: Array, spans: Array, values: Array
) -> tuple[int, int]:
    """Read n-grams from `at` until a line is not one, and return their count and that place.

    Each gives a row of `words` (-1 where the table lacks one), of `spans` (where its last word
    is in `text`) and of `values` (probability and back-off).
    """
    count = 0
    while at < len(text):
        start, end = _field(text, at)
        if start < end:
            values[count, 0] = _number(text, start, end)
            for column in range(words.shape[1]):
                start, end = _field(text, end)
                if start == end:
                    return count, at
                words[count, column] = table[_slot(text, start, end, hashes)[0]]
            spans[count, 0], spans[count, 1] = start, end
            start, end = _field(text, end)
            values[count, 1] = _number(text, start, end) if start < end else 0
            start, end = _field(text, end)
            if start < end or np.isnan(values[count, 0] + values[count, 1]):
                return count, at
            count += 1
        at = end + 1
    return count, at


@compiled
def _put_number(out: Array, at: int, value: float) -> int:
    units = int(min(abs(value), 1e6) * 10.0**_DECIMALS + 0.5)
    if value < 0 and units:
        out[at], at = _MINUS, at + 1
    width = _DECIMALS + 2
    while units >= 10 ** (width - 1):
        width += 1
    for place in range(width):
        if place == _DECIMALS:
            out[at + width - 1 - place] = _POINT
        else:
            out[at + width - 1 - place], units = _ZERO + units % 10, units // 10
    return at + width


@compiled
def format_lines(
    words: Array, log10: Array, backoff: Array, letters: Array, starts: Array, out: Array
) -> int:
    """Write a line for each row of `words`, and return the bytes used. `backoff` may be empty."""
    at = 0
    for row in range(len(words)):
        at = _put_number(out, at, log10[row])
        for column in range(words.shape[1]):
            out[at], at = _SPACE if column else _TAB, at + 1
            for place in range(starts[words[row, column]], starts[words[row, column] + 1]):
                out[at], at = letters[place], at + 1
        if len(backoff) and backoff[row] != 0:
            out[at] = _TAB
            at = _put_number(out, at + 1, backoff[row])
        out[at], at = _NEWLINE, at + 1
    return at
