"""Timed words as subtitles that can be read: two short lines at a time, parted at pauses."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from rich.cells import cell_len

from sonant.corpus.annotations.base import Segment
from sonant.recognition.parting import part
from sonant.recognition.transcript import Word
from sonant.text.script import join_words

LINE_COLUMNS = 42
_LONGEST_SECONDS, _SHORTEST_SECONDS, _LINGER_SECONDS = 7.0, 1.0, 0.3
_SURE_PAUSE_SECONDS = 1.0
_MERITS = {r"[.?!…。？！।؟]\W*$": 0.6, r"[,;:—，、；،]\W*$": 0.2}  # As seconds of pause.


def make_cues(words: Sequence[Word], duration: float) -> list[Segment]:
    if not (words := [piece for word in words for piece in _short_enough(word)]):
        return []
    texts = [word.word for word in words]
    pauses = np.array([word.start for word in words[1:]]) - [word.end for word in words[:-1]]
    marks = [sum(merit for mark, merit in _MERITS.items() if re.search(mark, one)) for one in texts]

    def is_too_long(first: int, last: int) -> bool:
        return (
            words[last - 1].end - words[first].start > _LONGEST_SECONDS
            or pauses[first : last - 1].max() >= _SURE_PAUSE_SECONDS
            or not _lines(texts[first:last])
        )

    cues = []
    for first, last in part(pauses + marks[:-1], is_too_long):
        start, end = words[first].start, words[last - 1].end
        limit = words[last].start if last < len(words) else duration
        end = max(end, min(max(end + _LINGER_SECONDS, start + _SHORTEST_SECONDS), limit))
        cues.append(Segment(start, end, _lines(texts[first:last]) or texts[first]))
    return cues


def _lines(words: list[str]) -> str | None:
    """One line, or the two most even, or `None` if they do not fit."""
    if (width := cell_len(whole := join_words(words))) <= LINE_COLUMNS:
        return whole
    if width > 2 * LINE_COLUMNS + 1 or len(words) == 1:
        return None
    pairs = ((join_words(words[:at]), join_words(words[at:])) for at in range(1, len(words)))
    best = min(pairs, key=lambda pair: max(map(cell_len, pair)))
    return "\n".join(best) if max(map(cell_len, best)) <= LINE_COLUMNS else None


def _short_enough(word: Word) -> Iterator[Word]:
    """In a script without spaces a "word" can be a sentence. Its pieces share its time evenly."""
    text, count = word.word, math.ceil(cell_len(word.word) / (LINE_COLUMNS // 2))
    if count <= 2:
        yield word
        return
    cuts = [
        at for at, letter in enumerate(text) if not at or unicodedata.category(letter)[0] != "M"
    ]
    bounds = [*cuts[:: max(len(cuts) // count, 1)], len(text)]
    times = np.interp(bounds, (0, len(text)), (word.start, word.end)).round(3).tolist()
    for at in range(len(bounds) - 1):
        yield Word(text[bounds[at] : bounds[at + 1]], times[at], times[at + 1], word.confidence)
