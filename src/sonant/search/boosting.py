"""Taking boosted phrases from one hypothesis into another, and nothing else.

A search that favours a phrase also bends the words around it, to make room. So the audio is
searched with and without the favour, and a phrase only ever replaces whole words that the plain
search heard in its place. No other word changes, and silence stays empty.
"""

import itertools
from collections.abc import Sequence

from sonant.search.base import Hypothesis, Spelt

_INSIDE, _OUTSIDE = 0.6, 0.35  # Shares of a word's tokens. Between them, the phrase splits it.


def splice(plain: Hypothesis, boosted: Hypothesis) -> Hypothesis:
    words = list(plain.words)
    others = [word for word in boosted.words if word.phrase is None]
    for number, group in itertools.groupby(boosted.words, lambda word: word.phrase):
        if number is None:
            continue
        phrase = list(group)
        shares = [_share_within(word, phrase) if word.phrase is None else 0 for word in words]
        inside = [at for at, share in enumerate(shares) if share > _OUTSIDE]
        if not inside or any(shares[at] < _INSIDE for at in inside):
            continue
        place = slice(inside[0], inside[-1] + 1)
        is_there = f" {_text(phrase)} " in f" {_text(words[place])} "
        before, after = words[: place.start][-1:], words[place.stop :][:1]
        is_there |= phrase[0].word == _text(before) or phrase[-1].word == _text(after)  # In part.
        is_heard = all(_share_within(word, words[place]) for word in phrase)
        if (
            is_heard
            and not is_there
            and all(_share_within(word, words[place]) < _INSIDE for word in others)
        ):
            words[place] = phrase
    return plain._replace(words=words)


def _share_within(word: Spelt, span: Sequence[Spelt]) -> float:
    start, end = span[0].tokens[0].start, span[-1].tokens[-1].end
    return sum(start < one.end and one.start < end for one in word.tokens) / len(word.tokens)


def _text(words: Sequence[Spelt]) -> str:
    return " ".join(one.word for one in words)
