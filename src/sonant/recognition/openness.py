"""What validation sentences show about the words that new recordings will have."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto

from sonant.lm.spelling import unknown_log10
from sonant.search.language import Language

_MAX_CLOSED_OOV = 0.02  # The out-of-vocabulary rate of a vocabulary that may be closed.
_HIGH_OOV = 0.2
_TOO_LOW = 0.25  # A rate under this share of a high expected one cannot be that of new sentences.


class Openness(Enum):
    CLOSED = auto()
    """No word is out of vocabulary, and there are enough to tell."""
    NEARLY_CLOSED = auto()
    OPEN = auto()
    """New words occur, or too few new sentences were held out to show that they do not."""
    HIDDEN = auto()
    """New words must be common, but the validation data has few, because its sentences are in the
    LM's text. Weights that were tuned on it would spoil new sentences."""


def openness(
    language: Language,
    validation: Iterable[Sequence[str]],
    training: Collection[str],
    is_fixed_commands: bool,
) -> Openness:
    """`training` has the distinct training sentences, as far as they are known."""
    sentences = set(map(" ".join, validation))
    known = language.lm_words

    def count_words(texts: Iterable[str]) -> tuple[int, int]:
        words = [word for text in texts for word in text.split()]
        return sum(word not in known for word in words), len(words)

    unknown, total = count_words(sentences)
    if not (language.lm and total):
        return Openness.OPEN
    if is_fixed_commands and not unknown:
        return Openness.CLOSED
    # Each estimate errs high: the first ignores the LM's other text, and the second takes any word
    # that always follows the same word for a rare one.
    expected = min(_singleton_share(sentences.union(training)), 10 ** unknown_log10(language.lm))
    if expected >= _HIGH_OOV and (unknown + 1) / total < _TOO_LOW * expected:
        return Openness.HIDDEN
    unknown, total = count_words(sentences.difference(training))
    if unknown + 1 > _MAX_CLOSED_OOV * total:  # The next word might have been a new one.
        return Openness.OPEN
    return Openness.NEARLY_CLOSED if unknown else Openness.CLOSED


def _singleton_share(sentences: Iterable[str]) -> float:
    """The share of running words that no other sentence has."""
    counts = Counter(word for sentence in sentences for word in set(sentence.split()))
    return sum(count == 1 for count in counts.values()) / counts.total()
