"""Error rates: total edits over total reference length, never a mean of rates."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Levenshtein


@dataclass(frozen=True)
class Comparison:
    """A hypothesis beside its reference, both normalised."""

    id: str
    reference: str
    hypothesis: str

    @property
    def word_errors(self) -> int:
        return Levenshtein.distance(self.reference.split(), self.hypothesis.split())

    def diff(self) -> list[tuple[str, str, str]]:
        """Runs of (`equal`, `replace`, `delete` or `insert`; reference; hypothesis)."""
        said, heard = self.reference.split(), self.hypothesis.split()
        return [
            (tag, " ".join(said[start:end]), " ".join(heard[heard_start:heard_end]))
            for tag, start, end, heard_start, heard_end in Levenshtein.opcodes(
                said, heard
            ).as_list()
        ]


class Scores:
    """Error rates of a set of utterances, in percent. CER counts the spaces between words."""

    def __init__(self, comparisons: Iterable[Comparison]) -> None:
        self.comparisons = pairs = list(comparisons)
        self._errors = np.array([pair.word_errors for pair in pairs], dtype=np.int64)
        self._words = np.array([len(pair.reference.split()) for pair in pairs], dtype=np.int64)
        self.words = int(self._words.sum())
        self.wer = 100 * int(self._errors.sum()) / max(self.words, 1)
        edits = sum(Levenshtein.distance(pair.reference, pair.hypothesis) for pair in pairs)
        self.cer = 100 * edits / max(sum(len(pair.reference) for pair in pairs), 1)

    def wer_interval(self, draws: int = 1000) -> tuple[float, float]:
        """The 95% interval of the WER, by resampling utterances (Bisani and Ney, 2004)."""
        rng = np.random.default_rng(0)
        rates = []
        for _ in range(draws):
            drawn = rng.integers(len(self._words), size=len(self._words))
            rates.append(100 * self._errors[drawn].sum() / max(self._words[drawn].sum(), 1))
        low, high = np.percentile(rates, [2.5, 97.5])
        return float(low), float(high)
