"""Word and character error rates (WER, CER), word alignment, confidence intervals and BLEU.

An error rate is the total edits over the total reference length, and never a mean of rates.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from rapidfuzz.distance import Levenshtein

from sonant.text.characters import UNSPACED_CHARACTER, UNSPACED_SCRIPTS, split_words
from sonant.utils.confidence_intervals import (
    BOOTSTRAP_DRAWS,
    Interval,
    bootstrap_interval,
    bootstrap_rates,
    central_95,
    wilson_interval,
)

AlignMethod = Literal["levenshtein", "sclite"]
WordPair = tuple[str | None, str | None]
"""A reference token and a hypothesis token. `None` marks an insertion or a deletion."""

_SUB_COST, _GAP_COST = 4, 3  # What sclite charges to substitute, and to insert or delete.
_OPTIONAL_SPACE = re.compile(f" (?=[{UNSPACED_SCRIPTS}])|(?<=[{UNSPACED_SCRIPTS}]) ")


def align_words(
    ref: list[str], hyp: list[str], method: AlignMethod = "levenshtein"
) -> list[WordPair]:
    """Align a hypothesis with its reference, by edit distance or as NIST's sclite would."""
    if ref == hyp:
        return list(zip(ref, hyp, strict=True))
    if method == "sclite":
        return _align_as_sclite(ref, hyp)
    pairs: list[WordPair] = []
    for _, start, end, hyp_start, hyp_end in Levenshtein.opcodes(ref, hyp).as_list():
        count = max(end - start, hyp_end - hyp_start)
        gap = [None] * count
        pairs += zip(ref[start:end] or gap, hyp[hyp_start:hyp_end] or gap, strict=True)
    return pairs


def _align_as_sclite(ref: list[str], hyp: list[str]) -> list[WordPair]:
    """Align with sclite's costs, which prefer a deletion and an insertion to two substitutions.

    They can even accept more errors in return for more matches.
    """
    costs = [[_GAP_COST * j for j in range(len(hyp) + 1)]]
    for word in ref:
        above, row = costs[-1], [costs[-1][0] + _GAP_COST]
        for j, other in enumerate(hyp):
            paired = above[j] + _SUB_COST * (word != other)
            row.append(min(paired, above[j + 1] + _GAP_COST, row[j] + _GAP_COST))
        costs.append(row)
    pairs: list[WordPair] = []
    i, j = len(ref), len(hyp)
    while i or j:
        cost = costs[i][j]
        if i and j and cost == costs[i - 1][j - 1] + _SUB_COST * (ref[i - 1] != hyp[j - 1]):
            i, j = i - 1, j - 1
            pairs.append((ref[i], hyp[j]))
        elif j and cost == costs[i][j - 1] + _GAP_COST:
            j -= 1
            pairs.append((None, hyp[j]))
        else:
            i -= 1
            pairs.append((ref[i], None))
    return pairs[::-1]


def corpus_bleu(pairs: Iterable[tuple[str, str]]) -> float:
    """Compute corpus BLEU (Papineni et al., 2002), from 0 to 100, of (reference, hypothesis) pairs.

    It is over words, with no smoothing. Orders longer than every hypothesis are left out.
    """
    from sacrebleu import BLEU  # Only scoring should pay for the import.

    texts = [[" ".join(split_words(text)) for text in pair] for pair in pairs]
    references, hypotheses = zip(*texts or [["", ""]], strict=True)
    metric = BLEU(tokenize="none", smooth_method="none", effective_order=True, force=True)
    return metric.corpus_score(hypotheses, [references]).score


@dataclass(frozen=True)
class UtteranceScore:
    """One utterance's reference and hypothesis, both normalised, and their word errors."""

    id: str
    reference: str
    hypothesis: str
    method: AlignMethod = "levenshtein"

    @cached_property
    def pairs(self) -> list[WordPair]:
        """The aligned pairs of reference and hypothesis words."""
        return align_words(split_words(self.reference), split_words(self.hypothesis), self.method)

    @property
    def num_words(self) -> int:
        """The number of words in the reference."""
        return sum(ref is not None for ref, _ in self.pairs)

    @property
    def word_errors(self) -> int:
        """The number of substitutions, deletions and insertions."""
        return sum(ref != hyp for ref, hyp in self.pairs)

    def diff(self) -> list[tuple[bool, str, str]]:
        """Return the alignment in runs, each as (whether it matches, reference, hypothesis)."""
        runs = []
        for agree, run in itertools.groupby(self.pairs, lambda pair: pair[0] == pair[1]):
            ref, hyp = (" ".join(filter(None, side)) for side in zip(*run, strict=True))
            runs.append((agree, ref, hyp))
        return runs


class ErrorRates:
    """Error rates of a set of utterances, in percent.

    The CER counts spaces, except next to a character of a script that has none, such as Chinese.
    """

    def __init__(self, comparisons: Iterable[UtteranceScore]) -> None:
        self.comparisons = list(comparisons)
        self.confusions = Counter(
            pair for utt in self.comparisons for pair in utt.pairs if pair[0] != pair[1]
        )
        self.insertions = sum(n for (ref, _), n in self.confusions.items() if ref is None)
        self.deletions = sum(n for (_, hyp), n in self.confusions.items() if hyp is None)
        self.substitutions = self.confusions.total() - self.insertions - self.deletions
        self._word_errors = np.array([utt.word_errors for utt in self.comparisons], dtype=np.int64)
        self._word_counts = np.array([utt.num_words for utt in self.comparisons], dtype=np.int64)
        self.words = int(self._word_counts.sum())
        self.wer = 100 * self.confusions.total() / max(self.words, 1)
        texts = [
            (_OPTIONAL_SPACE.sub("", utt.reference), _OPTIONAL_SPACE.sub("", utt.hypothesis))
            for utt in self.comparisons
        ]
        self._char_errors = np.array([Levenshtein.distance(*pair) for pair in texts], np.int64)
        self._char_counts = np.array([len(ref) for ref, _ in texts], dtype=np.int64)
        self.cer = 100 * int(self._char_errors.sum()) / max(int(self._char_counts.sum()), 1)

    @property
    def sentence_accuracy(self) -> float:
        """The percentage of utterances with no word error."""
        return 100 * int((self._word_errors == 0).sum()) / max(len(self._word_errors), 1)

    @property
    def bleu(self) -> float:
        """The corpus BLEU score, for a model that turns one text into another."""
        return corpus_bleu((utt.reference, utt.hypothesis) for utt in self.comparisons)

    @property
    def is_by_character(self) -> bool:
        """Whether most of the "words" are characters of a script without spaces."""
        text = "".join(utt.reference for utt in self.comparisons)
        return 2 * len(UNSPACED_CHARACTER.findall(text)) > self.words

    def wer_interval(self) -> Interval:
        """Return the WER's 95% interval: the bootstrap's, widened to cover Wilson's."""
        return bootstrap_interval(self._word_errors, self._word_counts)

    def cer_interval(self) -> Interval:
        """Return the CER's 95% interval, found in the same way as the WER's."""
        return bootstrap_interval(self._char_errors, self._char_counts)

    def compare(self, other: "ErrorRates") -> tuple[Interval, float]:
        """Compare with another system's scores on the same utterances, by paired bootstrap.

        Returns the 95% interval of this WER minus the other's, and the two-sided p-value for there
        being no difference.
        """
        differences = bootstrap_rates(self._word_errors - other._word_errors, self._word_counts)
        rarer = min((differences <= 0).sum(), (differences >= 0).sum())
        low, high = central_95(differences)
        if low == high:  # Other words might tell the systems apart, though these did not.
            unseen = wilson_interval(0, self.words)[1]
            low, high = low - unseen, high + unseen
        return (low, high), min(2 * (int(rarer) + 1) / (BOOTSTRAP_DRAWS + 1), 1.0)
