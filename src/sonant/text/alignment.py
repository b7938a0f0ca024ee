"""Lining a hypothesis up with its reference."""

import re
from typing import Literal

from rapidfuzz.distance import Levenshtein

Method = Literal["levenshtein", "sclite"]
Pair = tuple[str | None, str | None]
"""A reference token and a hypothesis token. `None` marks an insertion or a deletion."""

# Scripts that are written without spaces: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff"
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
)
_TOKEN = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_SUBSTITUTION, _GAP = 4, 3  # sclite's costs.


def tokens_of(text: str) -> list[str]:
    """Words, except that each character of a script without spaces stands alone."""
    return text.split() if text.isascii() else _TOKEN.findall(text)


def align(said: list[str], heard: list[str], method: Method = "levenshtein") -> list[Pair]:
    if said == heard:
        return list(zip(said, heard, strict=True))
    if method == "sclite":
        return _align_as_sclite(said, heard)
    pairs: list[Pair] = []
    for _, start, end, heard_start, heard_end in Levenshtein.opcodes(said, heard).as_list():
        count = max(end - start, heard_end - heard_start)
        gap = [None] * count
        pairs += zip(said[start:end] or gap, heard[heard_start:heard_end] or gap, strict=True)
    return pairs


def _align_as_sclite(said: list[str], heard: list[str]) -> list[Pair]:
    """Its costs favour a deletion and an insertion over two substitutions, and can even
    accept more errors for more matches."""
    costs = [[_GAP * j for j in range(len(heard) + 1)]]
    for word in said:
        above, row = costs[-1], [costs[-1][0] + _GAP]
        for j, other in enumerate(heard):
            paired = above[j] + _SUBSTITUTION * (word != other)
            row.append(min(paired, above[j + 1] + _GAP, row[j] + _GAP))
        costs.append(row)
    pairs: list[Pair] = []
    i, j = len(said), len(heard)
    while i or j:
        cost = costs[i][j]
        if i and j and cost == costs[i - 1][j - 1] + _SUBSTITUTION * (said[i - 1] != heard[j - 1]):
            pairs.append((said[i := i - 1], heard[j := j - 1]))
        elif j and cost == costs[i][j - 1] + _GAP:
            pairs.append((None, heard[j := j - 1]))
        else:
            pairs.append((said[i := i - 1], None))
    return pairs[::-1]
