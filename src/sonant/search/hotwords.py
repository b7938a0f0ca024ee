"""Taking boosted phrases from one hypothesis into another, and nothing else.

A search that favours a phrase also bends the words around it, to make room. So the audio is
searched with and without the favour, and a phrase only ever replaces whole words that the plain
search heard in its place, and only if they sound like it. No other word changes, and silence stays
empty.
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

_INSIDE_RATIO, _OUTSIDE_RATIO = (
    0.6,
    0.35,
)  # Shares of a word's tokens. Between them, the phrase splits it.
_MAX_TOTAL_DISTANCE, _MAX_PART_DISTANCE = 0.35, 0.5  # Shares of the letters or phones.


def read_hotwords(given: Hotwords, encoding: str | None = None) -> list[str]:
    phrases = []
    for item in [given] if isinstance(given, str | os.PathLike) else given:
        if isinstance(item, str):
            phrases.append(item)
        elif lines := [line for _, line in read_lines(Path(item).expanduser(), encoding)]:
            phrases += lines
        else:
            raise SonantError(f"{item} has no phrases to boost. Write one on each line.")
    return phrases


def splice_hotwords(plain: Hypothesis, boosted: Hypothesis, units: Tokenizer) -> Hypothesis:
    words = list(plain.words)
    others = [word for word in boosted.words if word.hotword is None]
    for number, group in itertools.groupby(boosted.words, lambda word: word.hotword):
        if number is None:
            continue
        phrase = list(group)
        shares = [_overlap_ratio(word, phrase) if word.hotword is None else 0 for word in words]
        inside = [at for at, share in enumerate(shares) if share > _OUTSIDE_RATIO]
        # A word that is only partly inside is split, unless the boosted search heard nothing in
        # the rest of it. A closed vocabulary makes such words, by adding a letter in the silence.
        neighbours = [word for word in boosted.words if word.hotword != number]
        partly = [words[at] for at in inside if shares[at] < _INSIDE_RATIO]
        if not inside or any(_overlap_ratio(word, [x]) for word in partly for x in neighbours):
            continue
        place = slice(inside[0], inside[-1] + 1)
        is_there = f" {_text(phrase)} " in f" {_text(words[place])} "
        before, after = words[: place.start][-1:], words[place.stop :][:1]
        is_there |= phrase[0].word == _text(before) or phrase[-1].word == _text(after)  # In part.
        is_heard = all(_overlap_ratio(word, words[place]) for word in phrase)
        if (
            is_heard
            and not is_there
            and _sounds_alike(phrase, words[place], units)
            and all(_overlap_ratio(word, words[place]) < _INSIDE_RATIO for word in others)
        ):
            words[place] = phrase
    return plain._replace(words=words)


def _sounds_alike(
    phrase: Sequence[DecodedWord], heard: Sequence[DecodedWord], units: Tokenizer
) -> bool:
    """Whether their letters or phones are close, as a whole and wherever their words differ. A
    long phrase must not carry an unrelated word in with those that match."""

    def sounds(words: Sequence[DecodedWord]) -> Sequence[str]:
        symbols = [units.tokens[token.id].strip() for word in words for token in word.tokens]
        return list(filter(None, symbols)) if units.is_phonetic else "".join(symbols)

    def is_within(share: float, least: int, *pair: Sequence[DecodedWord]) -> bool:
        first, second = map(sounds, pair)
        allowed = max(share * max(len(first), len(second)), least)
        return Levenshtein.distance(first, second) <= allowed

    start = heard_start = 0
    texts = ([word.word for word in words] for words in (phrase, heard))
    for same in Levenshtein.editops(*texts).as_matching_blocks():  # The last is empty.
        if not is_within(
            _MAX_PART_DISTANCE, 1, phrase[start : same.a], heard[heard_start : same.b]
        ):
            return False
        start, heard_start = same.a + same.size, same.b + same.size
    return is_within(_MAX_TOTAL_DISTANCE, 0, phrase, heard)


def _overlap_ratio(word: DecodedWord, span: Sequence[DecodedWord]) -> float:
    start, end = span[0].tokens[0].start, span[-1].tokens[-1].end
    return sum(start < one.end and one.start < end for one in word.tokens) / len(word.tokens)


def _text(words: Sequence[DecodedWord]) -> str:
    return " ".join(one.word for one in words)
