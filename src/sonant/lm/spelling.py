"""How words that an LM lacks are likely to be spelt, and how often they occur."""

from collections.abc import Sequence

import numpy as np

from sonant.lm.kneser_ney import NgramSettings, estimate_from_ids
from sonant.lm.ngram import END, MARKERS, NEVER, START, NgramModel

_ORDER = 6
_MAX_WORDS = 30_000  # More would slow the loading of a model, and teach little.
_AS_RARE_LOG10 = 0.1  # A word this close to the rarest was probably seen as often.


def spelling_model(words: Sequence[Sequence[str]], alphabet: Sequence[str]) -> NgramModel:
    """Estimate a character n-gram model from words in the letters of `alphabet`.

    Each word counts once, because new words resemble the rare ones more than the common ones.
    In the model, the letter at index `i` has the id `i + len(MARKERS)`.
    """
    ids = {letter: index for index, letter in enumerate(alphabet, start=len(MARKERS))}
    tokens = [
        token
        for word in words[:: len(words) // _MAX_WORDS + 1]
        for token in (START, *map(ids.__getitem__, word), END)
    ]
    symbols = [*MARKERS, *alphabet]
    return estimate_from_ids(symbols, np.array(tokens, np.int32), NgramSettings(order=_ORDER)).model


def unknown_log10(lm: NgramModel) -> float:
    """The log10 probability that a word is out of vocabulary. As in Good-Turing estimation, that
    is taken to be the probability of all the rarest words together."""
    unigrams = lm.unigrams[len(MARKERS) :].astype(float)
    unigrams = unigrams[unigrams > NEVER]
    rarest = unigrams[unigrams <= unigrams.min(initial=0) + _AS_RARE_LOG10]
    return float(np.log10((10**rarest).sum())) if len(rarest) else 0.0
