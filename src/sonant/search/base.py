"""What a search is given, and what it finds."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, Protocol

from sonant.errors import SonantError
from sonant.search.emissions import Emissions, FrameScores, Token
from sonant.search.language import Language
from sonant.search.sequences import Sequences
from sonant.settings import Component
from sonant.text.units import Units


class Spelt(NamedTuple):
    """A word, and the tokens that it was heard as."""

    word: str
    tokens: Sequence[Token]
    phrase: int | None = None
    """Words that were found together as one boosted phrase have the same number."""


class Hypothesis(NamedTuple):
    words: list[Spelt]
    score: float = 0.0


class Scorer(Protocol):
    """One head's view of a batch."""

    def best_path(self) -> list[list[Token]]:
        """For each utterance, the tokens got by taking the likeliest step every time."""


Role = Literal["ctc", "forward", "backward", "transducer", "other"]
"""The part that a head can play in a search."""
USUAL_SEARCH: dict[Role, str] = {
    "ctc": "beam",
    "other": "beam",
    "forward": "joint",
    "backward": "joint",
    "transducer": "transducer",
}


@dataclass(frozen=True)
class Panel:
    """The scorers of the heads that write the same units. The lead is the one asked for."""

    lead: Scorer
    ctc: FrameScores | None = None
    forward: Sequences | None = None
    backward: Sequences | None = None

    @classmethod
    def of(cls, scorer: Scorer) -> "Panel":
        if isinstance(scorer, Sequences):
            return cls(scorer, None, *((None, scorer) if scorer.is_backward else (scorer, None)))
        return scorer if isinstance(scorer, Panel) else cls(scorer)

    @property
    def decoders(self) -> list[Sequences]:
        """The lead first, if it is one."""
        both = filter(None, (self.forward, self.backward))
        return sorted(both, key=lambda one: one is not self.lead)

    def best_path(self) -> list[list[Token]]:
        return self.lead.best_path()


def emissions_of(scorer: Scorer) -> Sequence[Emissions]:
    if isinstance(scorer, Panel):
        scorer = scorer.ctc or scorer.lead
    if not isinstance(scorer, FrameScores):
        raise SonantError("This head gives no scores by frame. Use a CTC or ASG head.")
    return scorer.emissions


Searcher = Callable[[Scorer], list[list[Hypothesis]]]
"""For each utterance of a batch, one hypothesis or more, the best first."""


class Search(Component):
    """How scores become words."""

    def objection(self, roles: Collection[Role], language: Language) -> str | None:
        """Why it cannot run with heads of these roles, if it cannot."""
        return None

    def idle(self, roles: Collection[Role], language: Language) -> dict[str, str]:
        """The settings that would do nothing, each with the reason."""
        return {}

    def prepare(self, language: Language) -> Searcher:
        raise NotImplementedError


class Greedy(Search):
    """The main head alone, with no LM."""

    kind: str = "greedy"

    def prepare(self, language: Language) -> Searcher:
        return partial(_greedy, language.units)


def _greedy(units: Units, scorer: Scorer) -> list[list[Hypothesis]]:
    return [[Hypothesis(as_written(units, tokens))] for tokens in scorer.best_path()]


def as_written(units: Units, tokens: Sequence[Token]) -> list[Spelt]:
    words = units.words([token.id for token in tokens])
    return [Spelt(word, tokens[places.start : places.stop]) for word, places in words]
