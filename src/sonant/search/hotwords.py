"""Hotwords (contextual biasing): splicing boosted phrases into a hypothesis, and nothing else.

A search that boosts a phrase also distorts the words around it, to make room. So the audio is
searched with and without the boost. A hotword then replaces only whole words that the plain search
recognised at the same time, and only if they sound like it. No other word changes, and silence
stays empty.
"""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from sonant.search.base import DecodedWord, Hypothesis
from sonant.text.tokenizer import Tokenizer
from sonant.utils.errors import SonantError
from sonant.utils.text_files import read_lines

Hotwords = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""A string is a phrase, and a `Path` is a file with a phrase on each line."""
Words = Sequence[DecodedWord]

# A word is inside or outside a hotword by the share of its tokens that overlap it in time.
_INSIDE_RATIO, _OUTSIDE_RATIO = 0.6, 0.35
# The edit distances, as shares of the letters or phones, up to which two texts sound alike.
_MAX_TOTAL_DISTANCE, _MAX_PART_DISTANCE = 0.35, 0.5


def read_hotwords(hotwords: Hotwords, encoding: str | None = None) -> list[str]:
    """Return the phrases, with each file replaced by its lines."""
    phrases = []
    for item in [hotwords] if isinstance(hotwords, str | os.PathLike) else hotwords:
        if isinstance(item, str):
            phrases.append(item)
        elif lines := [line for _, line in read_lines(Path(item).expanduser(), encoding)]:
            phrases += lines
        else:
            raise SonantError(f"{item} has no phrases to boost. Write one on each line.")
    return phrases


def splice_hotwords(plain: Hypothesis, boosted: Hypothesis, tokenizer: Tokenizer) -> Hypothesis:
    """Return `plain`, with the hotwords of `boosted` in place of the words that sound like them."""
    words = list(plain.words)
    ordinary = [word for word in boosted.words if word.hotword is None]
    for number, group in itertools.groupby(boosted.words, lambda word: word.hotword):
        if number is None:
            continue
        phrase = list(group)
        overlaps = [_overlap_ratio(word, phrase) if word.hotword is None else 0 for word in words]
        inside = [i for i, overlap in enumerate(overlaps) if overlap > _OUTSIDE_RATIO]
        # The hotword would split a word that is only partly inside it, unless the boosted search
        # found nothing in the rest of that word. A closed vocabulary makes such words, by adding a
        # letter in the silence.
        others = [word for word in boosted.words if word.hotword != number]
        partial = [words[i] for i in inside if overlaps[i] < _INSIDE_RATIO]
        if not inside or any(_overlap_ratio(word, [other]) for word in partial for other in others):
            continue
        start, stop = inside[0], inside[-1] + 1
        replaced, before, after = words[start:stop], words[:start][-1:], words[stop:][:1]
        is_present = f" {_text(phrase)} " in f" {_text(replaced)} "
        repeats_neighbour = phrase[0].word == _text(before) or phrase[-1].word == _text(after)
        if (
            not (is_present or repeats_neighbour)
            and all(_overlap_ratio(word, replaced) for word in phrase)
            and _sounds_alike(phrase, replaced, tokenizer)
            and all(_overlap_ratio(word, replaced) < _INSIDE_RATIO for word in ordinary)
        ):
            words[start:stop] = phrase
    return plain._replace(words=words)


def _sounds_alike(phrase: Words, replaced: Words, tokenizer: Tokenizer) -> bool:
    """Return whether their letters or phones are close, both overall and where the words differ.

    The second test keeps a long phrase from carrying in an unrelated word with those that match.
    """

    def sounds(words: Words) -> Sequence[str]:
        symbols = [tokenizer.tokens[token.id].strip() for word in words for token in word.tokens]
        return list(filter(None, symbols)) if tokenizer.is_phonetic else "".join(symbols)

    def is_close(left: Words, right: Words, max_ratio: float, free_edits: int) -> bool:
        a, b = sounds(left), sounds(right)
        return Levenshtein.distance(a, b) <= max(max_ratio * max(len(a), len(b)), free_edits)

    edits = Levenshtein.editops([word.word for word in phrase], [word.word for word in replaced])
    i = j = 0
    for match in edits.as_matching_blocks():  # The last block is empty, and lies at both ends.
        if not is_close(phrase[i : match.a], replaced[j : match.b], _MAX_PART_DISTANCE, 1):
            return False
        i, j = match.a + match.size, match.b + match.size
    return is_close(phrase, replaced, _MAX_TOTAL_DISTANCE, 0)


def _overlap_ratio(word: DecodedWord, span: Words) -> float:
    """Return the share of the word's tokens that overlap the words of `span` in time."""
    start, end = span[0].tokens[0].start, span[-1].tokens[-1].end
    return sum(start < token.end and token.start < end for token in word.tokens) / len(word.tokens)


def _text(words: Words) -> str:
    return " ".join(word.word for word in words)
