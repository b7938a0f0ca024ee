"""The features from which capitals and punctuation are predicted.

Each feature holds one word, or the beginning or ending of one. None holds two words, so a model
that lists its features shows nothing of which word followed which.
"""

from collections.abc import Iterable, Sequence

from sonant.text.characters import UNSPACED_CHARACTER

WINDOW = {"this": 0, "previous": -1, "next": 1, "second": 2}
"""The words around a place that features describe, by the features' names, with their offsets."""

_MAX_SENTENCE_WORDS = 40


def _affixes(name: str, word: str, suffixes: Iterable[int], prefixes: Iterable[int]) -> list[str]:
    """Describe a word by itself, and by its endings and beginnings of the given lengths."""
    return [
        f"{name}={word}",
        *(f"{name}>{word[-n:]}" for n in suffixes if n < len(word)),
        *(f"{name}<{word[:n]}" for n in prefixes if n <= len(word)),
    ]


def gap_features(words: Sequence[str], i: int, is_joined: bool) -> list[str]:
    """Describe the place after word `i`, to predict whether a mark stands there."""
    word = words[i]
    if i + 1 == len(words):
        return ["last", *_affixes("last", word, (2, 3), ())]
    features = [
        "inside",
        *_affixes("this", word, (1, 2, 3, 4, 5), (4,)),
        *_affixes("next", words[i + 1], (2, 3), (3, 5)),
        f"length:{min(len(word) // 2, 8)}",
    ]
    if i > 0:
        features += _affixes("previous", words[i - 1], (2, 3), ())
    if i + 2 < len(words):
        features += _affixes("second", words[i + 2], (2, 3), ())
    if word == words[i + 1]:
        features.append("repeated")
    if UNSPACED_CHARACTER.match(word):  # A recogniser learns to write a space for a mark there.
        features.append("joined" if is_joined else "spaced")
    return features


def sentence_features(words: Sequence[str]) -> list[str]:
    """Describe a sentence, to predict which mark ends it."""
    anywhere = (_affixes("any", word, (2, 3), (3,)) for word in words[-_MAX_SENTENCE_WORDS:])
    return [
        *_affixes("first", words[0], (2, 3), (3,)),
        *_affixes("last", words[-1], (1, 2, 3, 4), ()),
        *dict.fromkeys(name for names in anywhere for name in names),
        f"words:{len(words).bit_length()}",
    ]


def case_features(words: Sequence[str], i: int) -> list[str]:
    """Describe word `i`, to predict whether it has a capital in the middle of a sentence."""
    features = _affixes("this", words[i], (2, 3, 4), (3, 4, 5, 6, 7))
    if i > 0:
        features += _affixes("previous", words[i - 1], (2,), ())
    if i + 1 < len(words):
        features += _affixes("next", words[i + 1], (), (4,))
    return features


def place_in_window(feature: str) -> int:
    """Return the index in `WINDOW` of the word that a feature describes."""
    return next((i for i, name in enumerate(WINDOW) if feature.startswith(name)), 0)


def word_in(feature: str) -> str:
    """Return the whole word that a feature holds, or "" if it holds none."""
    name, _, word = feature.partition("=")
    return word if name.isalpha() else ""
