"""N-gram LM kernels: scoring with a back-off model, and parsing and writing the millions of lines
of an ARPA file.

`lm` is an `NgramTables`, which `lm/ngram` describes. An n-gram is a node of its trie, and a state
is the node of a context, where 0 is the empty one. `text` is an array of bytes that ends in a
newline.
"""

from typing import Any

import numpy as np

from sonant.kernels.runtime.jit import Array, as_int64, compiled, inlined

_TAB, _NEWLINE, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _E = b"\t\n +-.0e"
_DECIMALS = 6
_LOWER_CASE = 32  # The bit that makes an ASCII letter lower case.


@inlined
def binary_search(values: Array, low: int, high: int, key: int) -> int:
    """Return the index of `key` in the sorted `values[low:high]`, or -1."""
    low, count = as_int64(low), as_int64(high - low)
    while count > 1:
        half = count >> 1
        low += half if values[low + half] <= key else 0
        count -= half
    return low if count and values[low] == key else -1


@inlined
def _back_off(lm: Any, state: int, word: int) -> tuple[float, int, int]:
    """Back off to the longest context that `word` follows. Return the sum of the back-off weights
    on the way, that context, and the n-gram's node."""
    backoff = 0.0
    while state:
        node = binary_search(lm.word, lm.children[state], lm.children[state + 1], word)
        if node >= 0:
            return backoff, state, node
        backoff, state = backoff + lm.backoff[state], as_int64(lm.shorter[state])
    return backoff, state, word + 1


@compiled
def lm_step(lm: Any, state: int, word: int) -> tuple[float, int]:
    """Return the log10 probability of `word` in `state`, and the state after it."""
    backoff, state, node = _back_off(lm, state, word)
    score = backoff + lm.log10[node]
    if node >= len(lm.backoff):  # An n-gram of the highest order is no context.
        node = _back_off(lm, as_int64(lm.shorter[state]), word)[2]
        node = node if node < len(lm.backoff) else 0
    # Histories that predict alike share one state, so that a search can merge them.
    while node and lm.children[node] == lm.children[node + 1] and lm.backoff[node] == 0:
        node = as_int64(lm.shorter[node])
    return score, node


@compiled
def link_backoffs(lm: Any) -> None:
    """Fill in each node's back-off link (`lm.shorter`), and the probabilities of the n-grams that
    are there only as contexts."""
    for parent in range(1, len(lm.backoff)):
        for node in range(lm.children[parent], lm.children[parent + 1]):
            if node < len(lm.backoff):
                context = as_int64(lm.shorter[parent])
                backoff, _, suffix = _back_off(lm, context, as_int64(lm.word[node]))
                lm.shorter[node] = suffix
                if np.isnan(lm.log10[node]):
                    lm.log10[node] = lm.backoff[parent] + backoff + lm.log10[suffix]


@compiled
def lm_step_batch(lm: Any, states: Array, words: Array, scores: Array) -> None:
    """Score each word and advance its state, in place. A state of -1 continues from the one before
    it, and a word of -1 is impossible."""
    for i in range(len(words)):
        state = states[i] if states[i] >= 0 else states[i - 1]
        scores[i], states[i] = lm_step(lm, state, words[i]) if words[i] >= 0 else (-np.inf, state)


@compiled
def _next_field(text: Array, pos: int) -> tuple[int, int]:
    """Return the start and end of the next field. They are equal at the end of a line."""
    while text[pos] == _SPACE or text[pos] == _TAB:
        pos += 1
    end = pos
    while text[end] != _SPACE and text[end] != _TAB and text[end] != _NEWLINE:
        end += 1
    return pos, end


@compiled
def _parse_float(text: Array, start: int, end: int) -> float:
    """Parse a decimal number or -inf. Return NaN for anything else."""
    pos = start + (text[start] == _MINUS or text[start] == _PLUS)
    if (
        end - pos == 3
        and text[pos] | _LOWER_CASE == ord("i")
        and text[pos + 2] | _LOWER_CASE == ord("f")
    ):
        return -np.inf if text[start] == _MINUS else np.nan
    value, scale, digits, is_fraction = 0.0, 1.0, 0, False
    while pos < end and text[pos] | _LOWER_CASE != _E:
        if text[pos] == _POINT and not is_fraction:
            is_fraction = True
        elif _ZERO <= text[pos] <= _ZERO + 9:
            value, digits = 10 * value + (text[pos] - _ZERO), digits + 1
            scale *= 10 if is_fraction else 1
        else:
            return np.nan
        pos += 1
    if pos < end:
        exponent = 0.0
        for i in range(pos + 1 + (text[pos + 1] == _MINUS or text[pos + 1] == _PLUS), end):
            if not _ZERO <= text[i] <= _ZERO + 9:
                return np.nan
            exponent = 10 * exponent + (text[i] - _ZERO)
        scale *= 10.0 ** (exponent if text[pos + 1] == _MINUS else -exponent)
    return (-value if text[start] == _MINUS else value) / scale if digits else np.nan


@compiled
def _find_slot(text: Array, start: int, end: int, hashes: Array) -> tuple[int, int]:
    """Return a word's slot (perhaps still empty) in an open-addressed table, and its FNV hash."""
    key = 0x4BF29CE484222325
    for pos in range(start, end):
        key = (key ^ text[pos]) * 0x100000001B3
    key |= 1
    slot = (key ^ key >> 29) & (len(hashes) - 1)
    while hashes[slot] and hashes[slot] != key:
        slot = (slot + 1) & (len(hashes) - 1)
    return slot, key


@compiled
def index_words(text: Array, ids: Array, hashes: Array, table: Array) -> None:
    """Enter the words of `text`, one on each line, in the hash table, under their `ids`."""
    pos = 0
    for word in ids:
        start, end = _next_field(text, pos)
        slot, key = _find_slot(text, start, end, hashes)
        hashes[slot], table[slot], pos = key, word, end + 1


@compiled
def parse_arpa_lines(
    text: Array, pos: int, hashes: Array, table: Array, words: Array, spans: Array, values: Array
) -> tuple[int, int]:
    """Parse n-gram lines from `pos` until one is not valid. Return their count and where that is.

    Each fills a row of `words` (ids, or -1 for a word that the table lacks), of `spans` (where its
    last word is in `text`) and of `values` (its probability and back-off weight).
    """
    count = 0
    while pos < len(text):
        start, end = _next_field(text, pos)
        if start < end:
            values[count, 0] = _parse_float(text, start, end)
            for column in range(words.shape[1]):
                start, end = _next_field(text, end)
                if start == end:
                    return count, pos
                words[count, column] = table[_find_slot(text, start, end, hashes)[0]]
            spans[count, 0], spans[count, 1] = start, end
            start, end = _next_field(text, end)
            values[count, 1] = _parse_float(text, start, end) if start < end else 0
            start, end = _next_field(text, end)
            if start < end or np.isnan(values[count, 0] + values[count, 1]):
                return count, pos
            count += 1
        pos = end + 1
    return count, pos


@compiled
def _write_float(out: Array, pos: int, value: float) -> int:
    """Write `value` with `_DECIMALS` decimals at `pos`, and return the position after it."""
    units = int(min(abs(value), 1e6) * 10.0**_DECIMALS + 0.5)
    if value < 0 and units:
        out[pos], pos = _MINUS, pos + 1
    width = _DECIMALS + 2
    while units >= 10 ** (width - 1):
        width += 1
    for i in range(width):
        if i == _DECIMALS:
            out[pos + width - 1 - i] = _POINT
        else:
            out[pos + width - 1 - i], units = _ZERO + units % 10, units // 10
    return pos + width


@compiled
def format_arpa_lines(
    words: Array, log10: Array, backoff: Array, letters: Array, starts: Array, out: Array
) -> int:
    """Write an ARPA line for each row of `words`, and return the number of bytes used. Word i is
    spelt by `letters[starts[i] : starts[i + 1]]`. `backoff` may be empty."""
    pos = 0
    for row in range(len(words)):
        pos = _write_float(out, pos, log10[row])
        for column in range(words.shape[1]):
            out[pos], pos = _SPACE if column else _TAB, pos + 1
            for i in range(starts[words[row, column]], starts[words[row, column] + 1]):
                out[pos], pos = letters[i], pos + 1
        if len(backoff) and backoff[row] != 0:
            out[pos] = _TAB
            pos = _write_float(out, pos + 1, backoff[row])
        out[pos], pos = _NEWLINE, pos + 1
    return pos
