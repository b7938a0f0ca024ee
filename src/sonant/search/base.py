"""What a search is given, and what it finds."""

from dataclasses import dataclass
from typing import Protocol

from sonant.settings import Component


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    start: int
    """Its first frame."""
    end: int
    """One past its last frame."""
    probability: float


class Scorer(Protocol):
    """One head's view of a batch."""

    def best_path(self) -> list[list[Token]]:
        """For each utterance, the tokens got by taking the likeliest step every time."""


class Search(Component):
    def run(self, scorer: Scorer) -> list[list[Token]]:
        raise NotImplementedError


class Greedy(Search):
    kind: str = "greedy"

    def run(self, scorer: Scorer) -> list[list[Token]]:
        return scorer.best_path()
