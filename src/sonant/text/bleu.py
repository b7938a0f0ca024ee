"""BLEU (Papineni et al., 2002), for a model that turns one text into another."""

import math
from collections import Counter
from collections.abc import Iterable

from sonant.text.alignment import tokens_of

_ORDERS = 4


def bleu(pairs: Iterable[tuple[str, str]]) -> float:
    """Of a whole set of (reference, hypothesis), from 0 to 100, over words and with no smoothing.
    Orders longer than every hypothesis are left out."""
    matches, totals, wanted = Counter[int](), Counter[int](), 0
    for reference, hypothesis in pairs:
        said, heard = tokens_of(reference), tokens_of(hypothesis)
        wanted += len(said)
        for order in range(1, min(_ORDERS, len(heard)) + 1):
            matches[order] += (_grams(said, order) & _grams(heard, order)).total()
            totals[order] += len(heard) - order + 1
    if not totals or not all(matches.values()):
        return 0.0
    precision = sum(math.log(matches[order] / totals[order]) for order in totals) / len(totals)
    return 100 * math.exp(precision + min(1 - wanted / totals[1], 0))


def _grams(words: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[at : at + order]) for at in range(len(words) - order + 1))
