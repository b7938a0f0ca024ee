"""Precision, recall and F1 of restored capitals and punctuation, on the words of a reference."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from sonant.text.punctuation.labels import LabelledWord, LabelReader
from sonant.text.punctuation.restorer import Punctuator

CAPITALS = "capitals"
"""The name under which words with capitals are counted, beside the marks."""


@dataclass
class RestorationScores:
    """For capitals and for each mark, how many the reference has, were written, and were right."""

    expected: Counter[str] = field(default_factory=Counter)
    written: Counter[str] = field(default_factory=Counter)
    correct: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, punctuator: Punctuator, reader: LabelReader, references: Iterable[str]) -> Self:
        """Normalise each reference, restore it from its words alone, and compare the two."""
        scores = cls()
        for text in references:
            restored = punctuator.restore(reader.policy.apply(text).split(), reader)
            reference, hypothesis = reader.read(text), reader.read(" ".join(restored))
            if len(reference) == len(hypothesis):
                scores.add(reference, hypothesis)
        return scores

    def add(self, reference: Sequence[LabelledWord], hypothesis: Sequence[LabelledWord]) -> None:
        """Count two ways of writing the same words. A capital is right if the whole word is."""
        for ref, hyp in zip(reference, hypothesis, strict=True):
            self.expected.update(_labels(ref))
            self.written.update(_labels(hyp))
            is_right = {CAPITALS: ref.form == hyp.form, ref.mark: ref.mark == hyp.mark}
            self.correct.update(label for label in _labels(ref) if is_right[label])

    def f1(self, label: str) -> float:
        """Return the F1 of `CAPITALS` or of one mark, in percent."""
        return 200 * self.correct[label] / max(self.expected[label] + self.written[label], 1)


def _labels(word: LabelledWord) -> list[str]:
    return [label for label in (CAPITALS if word.form != word.word else "", word.mark) if label]
