"""Finding the weights of the beam search, by decoding the same emissions again and again."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sonant.console import log
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.parallel import map_threaded
from sonant.recognition.decoding import Decoder
from sonant.search.base import Greedy, Scorer, Search
from sonant.search.beam import Beam
from sonant.search.language import Language
from sonant.text.scoring import Comparison, Scores

MAX_TUNING_SECONDS = 1800.0
"""Of validation audio. More would hardly change the weights."""
_FIRST = {"lm_weight": 1.6, "word_score": 0.0, "unknown_score": 0.0, "vocabulary": "open"}
_FIRST |= {"size": Beam().size, "threshold": Beam().threshold}
_WIDER = ((150, 18.0), (500, 22.0))  # Sizes and thresholds to try, once the weights are found.
_TRIALS_TO_CLOSE = 3  # Its own, and about two for scoring the model that keeps it.
_WORTH_WIDENING = 0.99  # The share of the errors that may remain.
_MOVES = (
    {"lm_weight": 0.4, "word_score": 1.0, "unknown_score": 1.0},  # Every word then costs more.
    {"word_score": 1.0, "unknown_score": 1.0},
    {"unknown_score": 4.0},
    {"lm_weight": 0.4},
)


class Case(NamedTuple):
    """One utterance to tune on."""

    id: str
    reference: str
    scorer: Scorer
    """Of a batch of one."""


@dataclass(frozen=True)
class Trial:
    search: Search
    scores: Scores

    @property
    def errors(self) -> tuple[float, float]:
        return self.scores.wer, self.scores.cer


class Tuner:
    def __init__(
        self, head: TextHead, language: Language, cases: Sequence[Case], deadline: float = math.inf
    ) -> None:
        """No trial but the first is begun that would end after `deadline`."""
        self._head, self._language, self._cases = head, language, cases
        self._deadline, self._seconds_per_path = deadline, 0.0
        self.trials: dict[Search, Trial] = {}

    def score(self, search: Search) -> Trial:
        if search not in self.trials:
            started = time.monotonic()
            language = replace(self._language, lm=None) if search == Greedy() else self._language
            decoder = Decoder(search, language, frame_seconds=0.0)

            def compare(case: Case) -> Comparison:
                [transcript] = decoder(case.scorer, [0.0])
                return Comparison(
                    case.id, case.reference, self._head.spelling.scored(transcript.text)
                )

            self.trials[search] = Trial(search, Scores(map_threaded(compare, self._cases)))
            log.debug("%s: WER %.2f%%", search, self.trials[search].scores.wer)
            if isinstance(search, Beam):
                self._seconds_per_path = (time.monotonic() - started) / search.size
        return self.trials[search]

    def tune(self, start: Beam) -> Trial:
        """The steps are coarse, and taken only while errors fall, so as not to fit the noise."""
        is_listed = bool(self._language.lexicon) and not self._language.pronouncer
        best = self.score(
            Beam.parse(start.dump() | _FIRST | ({"vocabulary": "closed"} if is_listed else {}))
        )
        vocabularies = () if is_listed else ("open", "closed")
        before = None
        while best is not before:
            before = best
            for vocabulary in vocabularies:
                best = self._better(best, vocabulary=vocabulary)
            for move in _MOVES:
                best = self._follow(best, move)
        for size, threshold in _WIDER:
            wider = self._better(best, size=size, threshold=threshold)
            if wider.scores.wer >= _WORTH_WIDENING * best.scores.wer:
                break
            best = wider
        return best

    def _follow(self, best: Trial, move: dict[str, float]) -> Trial:
        """Repeat the move, forwards or else backwards, for as long as it helps."""
        first = best
        for sign in (1, -1):
            before = None
            while best is not before:
                before, now = best, best.search.dump()
                changes = {key: round(now[key] + sign * size, 2) for key, size in move.items()}
                is_idle = changes.keys() == {"unknown_score"} and now["vocabulary"] == "closed"
                if changes.get("lm_weight", 0) >= 0 and not is_idle:
                    best = self._better(best, **changes)
            if best is not first:
                break
        return best

    def _better(self, best: Trial, **changes: Any) -> Trial:
        beam = Beam.parse(best.search.dump() | changes)
        is_late = (
            time.monotonic() + _TRIALS_TO_CLOSE * self._seconds_per_path * beam.size
            > self._deadline
        )
        if not best.scores.cer or (is_late and beam not in self.trials):
            return best
        return min(best, self.score(beam), key=lambda trial: trial.errors)


def store(model: Model, head: TextHead, language: Language, search: Search) -> None:
    """Make this the way that the model decodes."""
    decode = model.settings.decode.model_copy(update={"head": head.name, "search": search})
    model.settings = model.settings.model_copy(update={"decode": decode})
    model.lm, model.lexicon = language.lm, language.lexicon
    if language.pronouncer and language.lexicon:  # For `--greedy` and for aligning, too.
        language.pronouncer.amend(language.lexicon)
    model.inventories[head.name] = language.units.state()  # With the pronunciations it guessed.


def describe_search(beam: Search) -> str:
    assert isinstance(beam, Beam)
    unknown = f", unknown_score {beam.unknown_score:g}" * (beam.vocabulary == "open")
    return (
        f"beam {beam.size}, lm_weight {beam.lm_weight:g}, word_score {beam.word_score:g}, "
        f"{beam.vocabulary} vocabulary{unknown}"
    )
