"""What a search is given, and what it finds."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Scorer, SearchRole, Token
from sonant.text.tokenizer import Tokenizer
from sonant.utils.settings import Component


class DecodedWord(NamedTuple):
    """A word, and the tokens that it was heard as."""

    word: str
    tokens: Sequence[Token]
    hotword: int | None = None
    """Words that were found together as one boosted phrase have the same number."""


class Hypothesis(NamedTuple):
    words: list[DecodedWord]
    score: float = 0.0


DEFAULT_SEARCH: dict[SearchRole, str] = {
    "ctc": "beam",
    "other": "beam",
    "forward": "joint",
    "backward": "joint",
    "transducer": "transducer",
}


Searcher = Callable[[Scorer], list[list[Hypothesis]]]
"""For each utterance of a batch, one hypothesis or more, the best first."""


class SearchSettings(Component):
    """How scores become words."""

    def validate_for(self, roles: Collection[SearchRole], language: SearchLexicon) -> str | None:
        """Why it cannot run with heads of these roles, if it cannot."""
        return None

    def unused_settings(
        self, roles: Collection[SearchRole], language: SearchLexicon
    ) -> dict[str, str]:
        """The settings that would do nothing, each with the reason."""
        return {}

    def build(self, language: SearchLexicon) -> Searcher:
        raise NotImplementedError


class GreedySettings(SearchSettings):
    """The main head alone, with no LM."""

    kind: str = "greedy"

    def build(self, language: SearchLexicon) -> Searcher:
        return partial(_greedy_search, language.tokenizer)


def _greedy_search(units: Tokenizer, scorer: Scorer) -> list[list[Hypothesis]]:
    return [[Hypothesis(tokens_to_words(units, tokens))] for tokens in scorer.best_path()]


def tokens_to_words(units: Tokenizer, tokens: Sequence[Token]) -> list[DecodedWord]:
    words = units.decode_words([token.id for token in tokens])
    return [DecodedWord(word, tokens[places.start : places.stop]) for word, places in words]
