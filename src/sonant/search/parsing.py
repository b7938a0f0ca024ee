"""What the searches that find whole sequences of tokens share: their settings, and making words."""

from collections.abc import Callable, Sequence

import numpy as np
from pydantic import Field

from sonant.search.base import Hypothesis
from sonant.search.beam import Beam, BeamSearcher, WordSearch
from sonant.search.emissions import Token
from sonant.search.language import Language
from sonant.search.sequences import Floats

MAX_SIZE = 1000
_PARSING = {"size": 20, "threshold": 100.0, "nbest": 1}


class TokenSearch(WordSearch):
    """For a head that knows something of the words already."""

    size: int = Field(default=10, ge=1, le=MAX_SIZE)
    nbest: int = Field(default=1, ge=1, le=MAX_SIZE)
    lm_weight: float = Field(default=0.6, ge=0, le=1000)
    neural_weight: float = Field(default=0.3, ge=0, le=1000)
    """For each neural LM."""
    token_score: float = Field(default=0.0, ge=-1000, le=1000)
    """Added for each token."""


class Parser:
    def __init__(self, settings: TokenSearch, language: Language) -> None:
        shared = settings.model_dump(include=WordSearch.model_fields.keys() - {"kind"})
        self.words, self._nbest = (
            BeamSearcher(Beam.parse(shared | _PARSING), language),
            settings.nbest,
        )

    def best(
        self,
        sequences: Sequence[Sequence[int]],
        scores: Floats,
        timed: Callable[[int], Sequence[Token]],
        length_power: float = 0.0,
    ) -> list[Hypothesis]:
        """One utterance's best distinct texts, once the words' scores are added to `scores`.
        `timed` gives the tokens of the sequence at a place."""
        parsed = [self.words.parse(ids) for ids in sequences]
        totals = scores + [one.score for one in parsed]
        totals /= np.array([len(ids) + 1 for ids in sequences]) ** length_power
        best: dict[tuple[str, ...], Hypothesis] = {}
        for at in (-totals).argsort(kind="stable").tolist():
            text = tuple(one.word for one in parsed[at].words)
            if text not in best and len(best) < self._nbest:
                tokens = timed(at)
                words = [
                    one._replace(tokens=[tokens[token.start] for token in one.tokens])
                    for one in parsed[at].words
                ]
                best[text] = Hypothesis(words, float(totals[at]))
        return list(best.values())
