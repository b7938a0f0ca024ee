"""What a search is given, and what it finds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from sonant.errors import SonantError
from sonant.search.language import Language
from sonant.settings import Component
from sonant.text.units import Units


class Token(NamedTuple):
    id: int
    start: int
    """Its first frame."""
    end: int
    """One past its last frame."""
    probability: float


class Spelt(NamedTuple):
    """A word, and the tokens that it was heard as."""

    word: str
    tokens: Sequence[Token]
    phrase: int | None = None
    """Words that were found together as one boosted phrase have the same number."""


class Hypothesis(NamedTuple):
    words: list[Spelt]
    score: float = 0.0


@dataclass(frozen=True)
class Emissions:
    """A score for each class in each frame of one utterance."""

    frames: NDArray[np.float32]  # (T, V), or with CTC's blank last, (T, V + 1)
    transitions: NDArray[np.float32] | None = None  # (V to, V from): ASG's, in place of a blank

    @property
    def blank(self) -> int:
        """-1 if there is none."""
        return self.frames.shape[1] - 1 if self.transitions is None else -1


class Scorer(Protocol):
    """One head's view of a batch."""

    def best_path(self) -> list[list[Token]]:
        """For each utterance, the tokens got by taking the likeliest step every time."""


@runtime_checkable
class FrameScorer(Scorer, Protocol):
    """A scorer whose frames do not depend on what was written before them."""

    def emissions(self) -> list[Emissions]: ...


def emissions_of(scorer: Scorer) -> list[Emissions]:
    if not isinstance(scorer, FrameScorer):
        raise SonantError("This head gives no scores by frame, which this needs. Use a CTC head.")
    return scorer.emissions()


Searcher = Callable[[Scorer], list[list[Hypothesis]]]
"""For each utterance of a batch, one hypothesis or more, the best first."""


class Search(Component):
    def prepare(self, language: Language) -> Searcher:
        raise NotImplementedError


class Greedy(Search):
    kind: str = "greedy"

    def prepare(self, language: Language) -> Searcher:
        return partial(_greedy, language.units)


def _greedy(units: Units, scorer: Scorer) -> list[list[Hypothesis]]:
    return [[Hypothesis(as_written(units, tokens))] for tokens in scorer.best_path()]


def as_written(units: Units, tokens: Sequence[Token]) -> list[Spelt]:
    words = units.words([token.id for token in tokens])
    return [Spelt(word, tokens[places.start : places.stop]) for word, places in words]
