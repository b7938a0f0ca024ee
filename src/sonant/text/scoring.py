"""Error rates: total edits over total reference length, never a mean of rates."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from sonant.intervals import Interval, at_least_binomial, binomial_interval
from sonant.text.alignment import UNSPACED, Method, Pair, align, tokens_of
from sonant.text.bleu import bleu

_IDLE_SPACE = re.compile(f" (?=[{UNSPACED}])|(?<=[{UNSPACED}]) ")
_DRAWS = 2000

Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Comparison:
    """A hypothesis beside its reference, both normalised."""

    id: str
    reference: str
    hypothesis: str
    method: Method = "levenshtein"

    @cached_property
    def pairs(self) -> list[Pair]:
        return align(tokens_of(self.reference), tokens_of(self.hypothesis), self.method)

    @property
    def words(self) -> int:
        return sum(said is not None for said, _ in self.pairs)

    @property
    def word_errors(self) -> int:
        return sum(said != heard for said, heard in self.pairs)

    def diff(self) -> list[tuple[bool, str, str]]:
        """Runs of (whether they agree, reference, hypothesis)."""
        runs = []
        for agree, run in itertools.groupby(self.pairs, lambda pair: pair[0] == pair[1]):
            said, heard = (" ".join(filter(None, side)) for side in zip(*run, strict=True))
            runs.append((agree, said, heard))
        return runs


class Scores:
    """Error rates of a set of utterances, in percent. CER counts the spaces between words."""

    def __init__(self, comparisons: Iterable[Comparison]) -> None:
        self.comparisons = list(comparisons)
        self.confusions = Counter(
            pair for one in self.comparisons for pair in one.pairs if pair[0] != pair[1]
        )
        self.insertions = sum(n for (said, _), n in self.confusions.items() if said is None)
        self.deletions = sum(n for (_, heard), n in self.confusions.items() if heard is None)
        self.substitutions = self.confusions.total() - self.insertions - self.deletions
        self._errors = np.array([one.word_errors for one in self.comparisons], dtype=np.int64)
        self._words = np.array([one.words for one in self.comparisons], dtype=np.int64)
        self.words = int(self._words.sum())
        self.wer = 100 * self.confusions.total() / max(self.words, 1)
        texts = [
            (_IDLE_SPACE.sub("", one.reference), _IDLE_SPACE.sub("", one.hypothesis))
            for one in self.comparisons
        ]
        self._edits = np.array([Levenshtein.distance(*pair) for pair in texts], dtype=np.int64)
        self._characters = np.array([len(said) for said, _ in texts], dtype=np.int64)
        self.cer = 100 * int(self._edits.sum()) / max(int(self._characters.sum()), 1)

    @property
    def sentence_accuracy(self) -> float:
        return 100 * int((self._errors == 0).sum()) / max(len(self._errors), 1)

    @property
    def bleu(self) -> float:
        return bleu((one.reference, one.hypothesis) for one in self.comparisons)

    @property
    def is_by_character(self) -> bool:
        """Whether most of the "words" are characters of a script without spaces."""
        text = "".join(one.reference for one in self.comparisons)
        return 2 * len(re.findall(f"[{UNSPACED}]", text)) > self.words

    def wer_interval(self) -> Interval:
        """The 95% interval of the WER, by resampling utterances (Bisani and Ney, 2004)."""
        return _interval(self._errors, self._words)

    def cer_interval(self) -> Interval:
        return _interval(self._edits, self._characters)

    def compare(self, other: "Scores") -> tuple[Interval, float]:
        """By paired bootstrap: the 95% interval of this WER minus the other's, and the
        two-sided p-value of there being no difference."""
        differences = _resample(self._errors - other._errors, self._words)
        rarer = min((differences <= 0).sum(), (differences >= 0).sum())
        low, high = _middle_95(differences)
        if low == high:  # Other words might tell the systems apart, though these did not.
            unseen = binomial_interval(0, self.words)[1]
            low, high = low - unseen, high + unseen
        return (low, high), min(2 * (int(rarer) + 1) / (_DRAWS + 1), 1.0)


def _interval(errors: Counts, lengths: Counts) -> Interval:
    resampled = _middle_95(_resample(errors, lengths))
    return at_least_binomial(resampled, int(errors.sum()), int(lengths.sum()))


def _resample(errors: Counts, lengths: Counts) -> NDArray[np.float64]:
    # Utterances with the same counts are alike, so a draw need only say how many of each.
    kinds, counts = np.unique(np.stack([errors, lengths], 1), axis=0, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(errors), counts / len(errors), _DRAWS)
    totals = draws @ kinds  # (draws, 2)
    return 100 * totals[:, 0] / np.maximum(totals[:, 1], 1)


def _middle_95(values: NDArray[np.float64]) -> Interval:
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
