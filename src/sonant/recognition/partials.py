"""The words of an utterance that is not over yet."""

from collections.abc import Callable, Sequence

import numpy as np

from sonant.errors import SonantError
from sonant.model.heads.base import TextHead
from sonant.model.heads.following import FrameFollower
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.search.base import Search, Spelt, as_written
from sonant.search.beam import Beam, BeamSearcher
from sonant.search.emissions import Token
from sonant.search.language import Language
from sonant.search.parsing import Parser, TokenSearch


class Partials:
    """A search by frames gives its best path so far. Any other head is followed greedily, and one
    that needs the whole utterance leaves that to its CTC partner."""

    def __init__(self, model: Model, lead: TextHead, search: Search, language: Language) -> None:
        heads = model.panel(lead)
        if not (head := lead if lead.follower() else heads.get("ctc")):
            raise SonantError(
                f"The head '{lead.name}' cannot stream, and no CTC head writes for it "
                "meanwhile. Name another --head, or train with --preset mocha."
            )
        self._head, self._units = head, language.units
        self._beam, self._parser = None, None
        if isinstance(search, Beam) and isinstance(head.follower(), FrameFollower):
            self._beam = BeamSearcher(search, language)
        elif language.pronouncer:
            self._parser = Parser(TokenSearch(kind="parse"), language)

    def follow(self) -> Callable[[Taps], list[Spelt]]:
        """For one utterance: from each chunk in turn, all the words so far."""
        follower = self._head.follower()
        assert follower
        if self._beam and isinstance(follower, FrameFollower):
            search = self._beam.follow()
            return lambda taps: search(follower.emissions(taps))
        return lambda taps: self._words(follower(taps))

    def _words(self, tokens: Sequence[Token]) -> list[Spelt]:
        if not self._parser:
            return as_written(self._units, tokens)
        ids = [token.id for token in tokens]
        return self._parser.best([ids], np.zeros(1), lambda _: tokens)[0].words
