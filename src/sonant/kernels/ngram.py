"""Looking things up in a back-off n-gram model. `lm.ngram.Tables` describes its arrays.

Reading and writing the millions of lines of an ARPA file.
"""

from typing import Any

import numpy as np

from sonant.kernels.runtime.jit import Array, as_int64, compiled, inlined


@inlined
def binary_search(values: Array, low: int, high: int, wanted: int) -> int:
    """The place of `wanted` in the sorted `values[low:high]`, or -1."""
    low, count = as_int64(low), as_int64(high - low)
    while count > 1:
        half = count >> 1
        low += half if values[low + half] <= wanted else 0
        count -= half
    return low if count and values[low] == wanted else -1


@inlined
def _back_off(lm: Any, state: int, word: int) -> tuple[float, int, int]:
    """The back-offs paid on the way to a context that `word` follows, that, and the n-gram."""
    paid = 0.0
    while state:
        node = binary_search(lm.word, lm.children[state], lm.children[state + 1], word)
        if node >= 0:
            return paid, state, node
        paid, state = paid + lm.backoff[state], as_int64(lm.shorter[state])
    return paid, state, word + 1


@compiled
def lm_step(lm: Any, state: int, word: int) -> tuple[float, int]:
    """The log10 probability of `word` in `state`, and the state after it."""
    paid, state, node = _back_off(lm, state, word)
    score = paid + lm.log10[node]
    if node >= len(lm.backoff):  # An n-gram of the highest order is no context.
        node = _back_off(lm, as_int64(lm.shorter[state]), word)[2]
        node = node if node < len(lm.backoff) else 0
    # Histories that predict alike share one state, so that a search can merge them.
    while node and lm.children[node] == lm.children[node + 1] and lm.backoff[node] == 0:
        node = as_int64(lm.shorter[node])
    return score, node


@compiled
def link_backoffs(lm: Any) -> None:
    """Fill in `shorter`, and the probabilities of n-grams that are there only as contexts."""
    for parent in range(1, len(lm.backoff)):
        for node in range(lm.children[parent], lm.children[parent + 1]):
            if node < len(lm.backoff):
                paid, _, found = _back_off(
                    lm, as_int64(lm.shorter[parent]), as_int64(lm.word[node])
                )
                lm.shorter[node] = found
                if np.isnan(lm.log10[node]):
                    lm.log10[node] = lm.backoff[parent] + paid + lm.log10[found]


@compiled
def lm_step_batch(lm: Any, states: Array, words: Array, scores: Array) -> None:
    """Move each state on by its word. A state of -1 goes on from the one before it, and a word
    of -1 is impossible."""
    for at in range(len(words)):
        state = states[at] if states[at] >= 0 else states[at - 1]
        scores[at], states[at] = (
            lm_step(lm, state, words[at]) if words[at] >= 0 else (-np.inf, state)
        )


_TAB, _NEWLINE, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _E = b"\t\n +-.0e"
_DECIMALS = 6


@compiled
def _next_field(text: Array, at: int) -> tuple[int, int]:
    """The start and end of the next field. They are equal at the end of a line."""
    while text[at] == _SPACE or text[at] == _TAB:
        at += 1
    end = at
    while text[end] != _SPACE and text[end] != _TAB and text[end] != _NEWLINE:
        end += 1
    return at, end


@compiled
def _parse_float(text: Array, start: int, end: int) -> float:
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
def _find_slot(text: Array, start: int, end: int, hashes: Array) -> tuple[int, int]:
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
        start, end = _next_field(text, at)
        slot, key = _find_slot(text, start, end, hashes)
        hashes[slot], table[slot], at = key, word, end + 1


@compiled
def parse_arpa_lines(
    text: Array, at: int, hashes: Array, table: Array, words: Array, spans: Array, values: Array
) -> tuple[int, int]:
    """Read n-grams from `at` until a line is not one, and return their count and that place.

    Each gives a row of `words` (-1 where the table lacks one), of `spans` (where its last word
    is in `text`) and of `values` (probability and back-off).
    """
    count = 0
    while at < len(text):
        start, end = _next_field(text, at)
        if start < end:
            values[count, 0] = _parse_float(text, start, end)
            for column in range(words.shape[1]):
                start, end = _next_field(text, end)
                if start == end:
                    return count, at
                words[count, column] = table[_find_slot(text, start, end, hashes)[0]]
            spans[count, 0], spans[count, 1] = start, end
            start, end = _next_field(text, end)
            values[count, 1] = _parse_float(text, start, end) if start < end else 0
            start, end = _next_field(text, end)
            if start < end or np.isnan(values[count, 0] + values[count, 1]):
                return count, at
            count += 1
        at = end + 1
    return count, at


@compiled
def _write_float(out: Array, at: int, value: float) -> int:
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
def format_arpa_lines(
    words: Array, log10: Array, backoff: Array, letters: Array, starts: Array, out: Array
) -> int:
    """Write a line for each row of `words`, and return the bytes used. `backoff` may be empty."""
    at = 0
    for row in range(len(words)):
        at = _write_float(out, at, log10[row])
        for column in range(words.shape[1]):
            out[at], at = _SPACE if column else _TAB, at + 1
            for place in range(starts[words[row, column]], starts[words[row, column] + 1]):
                out[at], at = letters[place], at + 1
        if len(backoff) and backoff[row] != 0:
            out[at] = _TAB
            at = _write_float(out, at + 1, backoff[row])
        out[at], at = _NEWLINE, at + 1
    return at
