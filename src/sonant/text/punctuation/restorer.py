"""The `Punctuator`, which gives normalised words their capitals and punctuation.

Three small linear classifiers decide in turn where clauses and sentences end, which mark ends each
sentence, and which words have capitals. The first also weighs the pause after each word.
"""

import itertools
import math
import statistics
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from sonant.text.normalizer import TAG
from sonant.text.punctuation import features
from sonant.text.punctuation.classifier import Classifier
from sonant.text.punctuation.labels import OPENING_MARKS, LabelReader, can_restore, split_joined

STOP = "stop"
"""The label of a place where a sentence ends, with whichever mark."""
START = "start"
"""Stands for the start of a text, among the marks that a capital follows."""
YES, NO = "yes", "no"
"""The labels of a word that has a capital, and of one that has none."""

_CLASSIFIERS = ("gaps", "stops", "capitals")
# Text has no pauses to learn from, so their evidence is fixed. For a pause that is so many seconds
# longer than the usual one, these are the log-likelihood ratios of a clause's end and of a
# sentence's end to no mark. They are smoothed counts from aligned Kichwa validation data.
_PAUSE_SECONDS = (-0.03, 0.03, 0.15, 0.35, 0.6, 1.2, 2.0)
_CLAUSE_EVIDENCE = (-1.1, -0.5, 1.0, 1.8, 3.0, 3.0, 3.0)
_STOP_EVIDENCE = (-2.2, -1.2, 0.9, 2.0, 4.0, 5.5, 7.0)
_MIN_INNER_STOP_SHARE = 0.05  # A long pause can then still end a sentence in a short recording.
_CLAUSE_BONUS = 0.5  # Commas are uncertain, so the likeliest label alone would write too few.
# A short recording's usual pause is drawn towards this length, as if by so many more pauses.
_USUAL_PAUSE_SECONDS, _USUAL_PAUSE_WEIGHT = 0.1, 5

_Token = Annotated[str, StringConstraints(pattern=r"^\S*$")]


class Conventions(BaseModel):
    """What a `Punctuator` knows by counting, as opposed to its classifiers."""

    model_config = ConfigDict(defer_build=True, frozen=True)
    opened: tuple[_Token, ...] = ()
    """The marks whose sentences also have one of the `OPENING_MARKS`."""
    utterance_words: int = Field(default=1, ge=1, le=10**9)
    """The number of words that few lines of its text exceed."""
    inner_stop_share: float = Field(default=1.0, ge=0, le=1)
    """The share of its text's sentences that end inside a line."""
    capital_after: tuple[_Token, ...] = ()
    """The marks that a capital follows, and perhaps `START`."""
    forms: dict[_Token, _Token] = {}
    """The usual form of each word that has a capital even in the middle of a sentence."""
    digraphs: tuple[_Token, ...] = ()
    """Pairs of letters that are capitalised together, as IJ is in Dutch."""


class _Header(BaseModel):
    """All of a stored `Punctuator` but its weights."""

    model_config = ConfigDict(defer_build=True)
    conventions: Conventions
    labels: dict[str, tuple[_Token, ...]]
    features: dict[str, tuple[str, ...]]


@dataclass(frozen=True, eq=False)
class Punctuator:
    """A truecasing and punctuation model. It lacks the classifiers that its text had no use for."""

    conventions: Conventions
    gaps: Classifier | None = None
    """Labels the place after a word with "", `STOP`, or a mark such as the comma."""
    stops: Classifier | None = None
    """Labels a sentence with the mark that ends it."""
    capitals: Classifier | None = None
    """Says whether a word that is not in `conventions.forms` has a capital."""

    @property
    def marks(self) -> list[str]:
        """The marks that it can write after a word."""
        labels = (label for part in (self.stops, self.gaps) if part for label in part.labels)
        return [label for label in labels if label not in ("", STOP)]

    @property
    def words(self) -> set[str]:
        """Every word that can be read in it."""
        names = (name for part in self._classifiers().values() for name in part.features)
        return {*self.conventions.forms, *filter(None, map(features.word_in, names))}

    def __str__(self) -> str:
        openings = sorted(OPENING_MARKS[mark[0]] for mark in self.conventions.opened)
        marks = " ".join(dict.fromkeys([*self.marks, *openings]))
        parts = ["capitals" if self.capitals else "", f"the marks {marks}" if marks else ""]
        return " and ".join(filter(None, parts))

    def restore(
        self, words: Sequence[str], reader: LabelReader, pauses: Sequence[float] | None = None
    ) -> list[str]:
        """Return each of a recogniser's words with its capitals and marks.

        `pauses` has the seconds between each word and the next. Whatever the reader's text policy
        keeps, the recogniser has written itself, and that is left as it is. So are tags.
        """
        policy = reader.policy
        spoken = [i for i, word in enumerate(words) if word.strip() and not TAG.fullmatch(word)]
        if not spoken:
            return list(words)
        # In a script without spaces, one of the recogniser's words may be a whole clause.
        pieces = [(i, *piece) for i in spoken for piece in split_joined(words[i])]
        indices, texts, is_joined = map(list, zip(*pieces, strict=True))
        if policy.punctuation == "keep":
            marks, openings = [text[len(_strip_marks(text)) :] for text in texts], dict[int, str]()
            texts = list(map(_strip_marks, texts))
        keys = list(map(reader.fold, texts))
        if policy.punctuation == "drop":
            after = None
            if pauses is not None:
                between = [sum(pauses[i:j]) for i, j in itertools.pairwise(indices)]
                after = _unusual_pauses(between, is_joined)
            marks, openings = self._place_marks(keys, is_joined, after)
        if self.capitals and policy.case != "keep":
            texts = list(self._truecase(keys, marks, reader))
        restored = [*words]
        for i in spoken:
            restored[i] = ""
        for n, i in enumerate(indices):
            space = " " if not is_joined[n] and indices[n + 1 : n + 2] == [i] else ""
            restored[i] += openings.get(n, "") + texts[n] + marks[n] + space
        return restored

    def _place_marks(
        self, words: Sequence[str], is_joined: Sequence[bool], pauses: Sequence[float] | None
    ) -> tuple[list[str], dict[int, str]]:
        """Return the mark after each word, and the opening marks by the index of their words."""
        marks, openings, start = [""] * len(words), {}, 0
        if not self.gaps:
            return marks, {}
        labels = self.gaps.labels
        stop_prior = self._stop_prior(len(words)) * (np.array(labels) == STOP)
        for i in range(len(words)):
            logits = self.gaps.logits(features.gap_features(words, i, is_joined[i]))
            if i + 1 < len(words):
                if unicodedata.category(words[i + 1][0])[0] == "M":  # It is part of this letter.
                    continue
                logits += stop_prior + _pause_evidence(
                    labels, None if pauses is None else pauses[i]
                )
            marks[i] = labels[logits.argmax()]
            if marks[i] == STOP and self.stops:
                marks[i] = self.stops.predict(features.sentence_features(words[start : i + 1]))
                if marks[i] in self.conventions.opened:
                    openings[start] = OPENING_MARKS[marks[i][0]]
                start = i + 1
        return marks, openings

    def _stop_prior(self, num_words: int) -> float:
        """Return what the length of a recording adds to the log-probability of a stop inside it.

        One that is as short as a line of the text has as few. A long one is like running text.
        """
        share = max(self.conventions.inner_stop_share, _MIN_INNER_STOP_SHARE)
        length = num_words / self.conventions.utterance_words
        return float(np.interp(length, (1, 3), (math.log(share), 0)))

    def _truecase(
        self, words: Sequence[str], marks: Sequence[str], reader: LabelReader
    ) -> Iterator[str]:
        assert self.capitals
        conventions = self.conventions
        for i, word in enumerate(words):
            form = conventions.forms.get(word, word)
            starts_sentence = (marks[i - 1] if i else START) in conventions.capital_after
            if starts_sentence or (
                form == word and self.capitals.predict(features.case_features(words, i)) == YES
            ):
                form = capitalise(form, reader.policy.dotless_i, conventions.digraphs)
            # Some letters, such as ß, have no capital that reads back as the same letter.
            yield form if reader.fold(form) == word else word

    def _classifiers(self) -> dict[str, Classifier]:
        return {name: part for name in _CLASSIFIERS if (part := getattr(self, name))}

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays from which `from_arrays` rebuilds it."""
        parts = self._classifiers()
        header = _Header(
            conventions=self.conventions,
            labels={name: part.labels for name, part in parts.items()},
            features={name: part.features for name, part in parts.items()},
        )
        encoded = np.frombuffer(bytearray(header.model_dump_json().encode()), np.uint8)
        return {"header": encoded} | {name: part.weights for name, part in parts.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Rebuild a stored model. Raise `ValueError` or `LookupError` if it is damaged."""
        header = _Header.model_validate_json(arrays["header"].tobytes())
        parts = {
            name: Classifier(header.labels[name], header.features[name], arrays[name])
            for name in _CLASSIFIERS
            if name in header.labels
        }
        model = cls(header.conventions, **parts)
        if (
            any(p.weights.shape != (len(p.features), len(p.labels) or -1) for p in parts.values())
            or not all(map(can_restore, "".join(model.marks)))
            or not all(mark[:1] in OPENING_MARKS for mark in header.conventions.opened)
            or (model.gaps and STOP in model.gaps.labels and not model.stops)
        ):
            raise ValueError("the parts of the punctuation model do not fit together")
        return model


def capitalise(word: str, dotless_i: bool, digraphs: Sequence[str] = ()) -> str:
    """Capitalise a word's first letter that has a capital, as in 'Tis and ʻŌlelo, but not 3rd."""
    for i, letter in enumerate(word):
        if letter.isdigit() or letter.isupper():
            break
        if letter.islower() and letter.title() != letter:
            if word[i : i + 2] in digraphs:
                return word[:i] + word[i : i + 2].upper() + word[i + 2 :]
            capital = "İ" if dotless_i and letter == "i" else letter.title()
            return unicodedata.normalize("NFC", word[:i] + capital + word[i + 1 :])
    return word


def _strip_marks(word: str) -> str:
    """Remove the marks at a word's end, unless it has nothing else."""
    return word.rstrip("".join(filter(can_restore, word))) or word


def _unusual_pauses(pauses: Sequence[float], is_joined: Sequence[bool]) -> list[float]:
    """Return how much longer each pause is than the median, which allows for slow speech."""
    between_words = [pause for pause, joined in zip(pauses, is_joined, strict=False) if not joined]
    usual = statistics.median([*between_words, *[_USUAL_PAUSE_SECONDS] * _USUAL_PAUSE_WEIGHT])
    return [pause - usual for pause in pauses]


def _pause_evidence(labels: Sequence[str], pause: float | None) -> list[float]:
    """Return what a pause adds to the log-probability of each label of the place that it is in."""
    clause = stop = 0.0
    if pause is not None:
        clause = float(np.interp(pause, _PAUSE_SECONDS, _CLAUSE_EVIDENCE))
        stop = float(np.interp(pause, _PAUSE_SECONDS, _STOP_EVIDENCE))
    return [stop if label == STOP else clause + _CLAUSE_BONUS if label else 0.0 for label in labels]
