"""Lining a hypothesis up with its reference.

BLEU (Papineni et al., 2002), for a model that turns one text into another.

Error rates: total edits over total reference length, never a mean of rates.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from sonant.text.characters import UNSPACED_SCRIPTS, split_words
from sonant.utils.confidence_intervals import Interval, widen_to_wilson, wilson_interval

AlignMethod = Literal["levenshtein", "sclite"]
WordPair = tuple[str | None, str | None]
"""A reference token and a hypothesis token. `None` marks an insertion or a deletion."""
_SUB_COST, _GAP_COST = 4, 3  # sclite's costs.


def align_words(
    said: list[str], heard: list[str], method: AlignMethod = "levenshtein"
) -> list[WordPair]:
    if said == heard:
        return list(zip(said, heard, strict=True))
    if method == "sclite":
        return _align_as_sclite(said, heard)
    pairs: list[WordPair] = []
    for _, start, end, heard_start, heard_end in Levenshtein.opcodes(said, heard).as_list():
        count = max(end - start, heard_end - heard_start)
        gap = [None] * count
        pairs += zip(said[start:end] or gap, heard[heard_start:heard_end] or gap, strict=True)
    return pairs


def _align_as_sclite(said: list[str], heard: list[str]) -> list[WordPair]:
    """Its costs favour a deletion and an insertion over two substitutions, and can even
    accept more errors for more matches."""
    costs = [[_GAP_COST * j for j in range(len(heard) + 1)]]
    for word in said:
        above, row = costs[-1], [costs[-1][0] + _GAP_COST]
        for j, other in enumerate(heard):
            paired = above[j] + _SUB_COST * (word != other)
            row.append(min(paired, above[j + 1] + _GAP_COST, row[j] + _GAP_COST))
        costs.append(row)
    pairs: list[WordPair] = []
    i, j = len(said), len(heard)
    while i or j:
        cost = costs[i][j]
        if i and j and cost == costs[i - 1][j - 1] + _SUB_COST * (said[i - 1] != heard[j - 1]):
            pairs.append((said[i := i - 1], heard[j := j - 1]))
        elif j and cost == costs[i][j - 1] + _GAP_COST:
            pairs.append((None, heard[j := j - 1]))
        else:
            pairs.append((said[i := i - 1], None))
    return pairs[::-1]


def corpus_bleu(pairs: Iterable[tuple[str, str]]) -> float:
    """Of a whole set of (reference, hypothesis), from 0 to 100, over words and with no smoothing.
    Orders longer than every hypothesis are left out."""
    from sacrebleu import BLEU  # Only scoring should pay for the import.

    texts = [[" ".join(split_words(text)) for text in pair] for pair in pairs]
    references, hypotheses = zip(*texts or [["", ""]], strict=True)
    metric = BLEU(tokenize="none", smooth_method="none", effective_order=True, force=True)
    return metric.corpus_score(hypotheses, [references]).score


_OPTIONAL_SPACE = re.compile(f" (?=[{UNSPACED_SCRIPTS}])|(?<=[{UNSPACED_SCRIPTS}]) ")
_BOOTSTRAP_DRAWS = 2000

_Counts = NDArray[np.int64]


@dataclass(frozen=True)
class UtteranceScore:
    """A hypothesis beside its reference, both normalised."""

    id: str
    reference: str
    hypothesis: str
    method: AlignMethod = "levenshtein"

    @cached_property
    def pairs(self) -> list[WordPair]:
        return align_words(split_words(self.reference), split_words(self.hypothesis), self.method)

    @property
    def num_words(self) -> int:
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


class ErrorRates:
    """Error rates of a set of utterances, in percent. CER counts the spaces between words."""

    def __init__(self, comparisons: Iterable[UtteranceScore]) -> None:
        self.comparisons = list(comparisons)
        self.confusions = Counter(
            pair for one in self.comparisons for pair in one.pairs if pair[0] != pair[1]
        )
        self.insertions = sum(n for (said, _), n in self.confusions.items() if said is None)
        self.deletions = sum(n for (_, heard), n in self.confusions.items() if heard is None)
        self.substitutions = self.confusions.total() - self.insertions - self.deletions
        self._word_errors = np.array([one.word_errors for one in self.comparisons], dtype=np.int64)
        self._word_counts = np.array([one.num_words for one in self.comparisons], dtype=np.int64)
        self.words = int(self._word_counts.sum())
        self.wer = 100 * self.confusions.total() / max(self.words, 1)
        texts = [
            (_OPTIONAL_SPACE.sub("", one.reference), _OPTIONAL_SPACE.sub("", one.hypothesis))
            for one in self.comparisons
        ]
        self._char_errors = np.array(
            [Levenshtein.distance(*pair) for pair in texts], dtype=np.int64
        )
        self._char_counts = np.array([len(said) for said, _ in texts], dtype=np.int64)
        self.cer = 100 * int(self._char_errors.sum()) / max(int(self._char_counts.sum()), 1)

    @property
    def sentence_accuracy(self) -> float:
        return 100 * int((self._word_errors == 0).sum()) / max(len(self._word_errors), 1)

    @property
    def bleu(self) -> float:
        return corpus_bleu((one.reference, one.hypothesis) for one in self.comparisons)

    @property
    def is_by_character(self) -> bool:
        """Whether most of the "words" are characters of a script without spaces."""
        text = "".join(one.reference for one in self.comparisons)
        return 2 * len(re.findall(f"[{UNSPACED_SCRIPTS}]", text)) > self.words

    def wer_interval(self) -> Interval:
        """The 95% interval of the WER, by resampling utterances (Bisani and Ney, 2004)."""
        return _confidence_interval(self._word_errors, self._word_counts)

    def cer_interval(self) -> Interval:
        return _confidence_interval(self._char_errors, self._char_counts)

    def compare(self, other: "ErrorRates") -> tuple[Interval, float]:
        """By paired bootstrap: the 95% interval of this WER minus the other's, and the
        two-sided p-value of there being no difference."""
        differences = _bootstrap(self._word_errors - other._word_errors, self._word_counts)
        rarer = min((differences <= 0).sum(), (differences >= 0).sum())
        low, high = _central_95(differences)
        if low == high:  # Other words might tell the systems apart, though these did not.
            unseen = wilson_interval(0, self.words)[1]
            low, high = low - unseen, high + unseen
        return (low, high), min(2 * (int(rarer) + 1) / (_BOOTSTRAP_DRAWS + 1), 1.0)


def _confidence_interval(errors: _Counts, lengths: _Counts) -> Interval:
    resampled = _central_95(_bootstrap(errors, lengths))
    return widen_to_wilson(resampled, int(errors.sum()), int(lengths.sum()))


def _bootstrap(errors: _Counts, lengths: _Counts) -> NDArray[np.float64]:
    # Utterances with the same counts are alike, so a draw need only say how many of each.
    kinds, counts = np.unique(np.stack([errors, lengths], 1), axis=0, return_counts=True)
    draws = np.random.default_rng(0).multinomial(
        len(errors), counts / len(errors), _BOOTSTRAP_DRAWS
    )
    totals = draws @ kinds  # (draws, 2)
    return 100 * totals[:, 0] / np.maximum(totals[:, 1], 1)


def _central_95(values: NDArray[np.float64]) -> Interval:
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
