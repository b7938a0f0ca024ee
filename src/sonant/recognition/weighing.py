"""Finding the weights of a search, by decoding the same scores again and again."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sonant.console import log
from sonant.model.heads.base import TextHead
from sonant.model.heads.lm import LmHead
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.decoding import Decoder
from sonant.recognition.listening import Heard
from sonant.recognition.stitching import stitch
from sonant.search.base import Greedy, Scorer, Search
from sonant.search.beam import Beam, WordSearch
from sonant.search.joint import Joint
from sonant.search.language import Language
from sonant.search.rescoring import Rescore
from sonant.settings import SettingError
from sonant.text.scoring import Comparison, Scores

MAX_TUNING_SECONDS = 1800.0
"""Of validation audio. More would hardly change the weights."""
_RESET = {
    "lm_weight",
    "prior_weight",
    "size",
    "threshold",
    "word_score",
    "unknown_score",
    "vocabulary",
}
_FIRST_LM_WEIGHT = 1.6  # For a search by frames. A decoder knows something of the words already.
_WIDENINGS = (3, 10)  # Of the beam, once the weights are found. Each adds 4 to the threshold.
_TRIALS_TO_CLOSE = 3  # Its own, and about two for scoring the model that keeps it.
_WER_OF_A_WEAK_DECODER = 50.0
_WORTH_WIDENING = 0.99  # The share of the errors that may remain.
_MOVES = (
    {"ctc_weight": 0.2},
    {"attention_weight": 0.5},
    {"neural_weight": 0.2},
    {"backward_weight": 0.2},
    {
        "prior_weight": 0.25,
        "lm_weight": 0.3,
    },  # The first favours more tokens, and the second fewer.
    {"lm_weight": 0.4, "word_score": 1.0, "unknown_score": 1.0},  # Every word then costs more.
    {"word_score": 1.0, "unknown_score": 1.0},
    {"unknown_score": 4.0},
    {"lm_weight": 0.4},
)
_WEIGHTS = ("ctc_weight", "attention_weight", "backward_weight", "neural_weight", "lm_weight")
_SCORES = ("word_score", "unknown_score")


class Case(NamedTuple):
    """One utterance to tune on."""

    id: str
    reference: str
    heard: Heard[int]
    """Its pieces, by the numbers that `Tuner.hear` gave them."""


@dataclass(frozen=True)
class Trial:
    search: Search
    scores: Scores


def _errors(trial: Trial) -> tuple[float, float]:
    return trial.scores.wer, trial.scores.cer


class Tuner:
    def __init__(
        self, model: Model, head: TextHead, language: Language, seconds: float = math.inf
    ) -> None:
        """No trial but the first of each kind is begun that would end after `seconds`. Those
        count from when it has heard the last batch, which a large model is slow to give."""
        self._model, self._head, self._language = model, head, language
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._seconds_per_path = dict[str, float]()  # By kind of search.
        is_listed = language.lexicon and not language.pronouncer
        self._vocabularies = ("closed",) if is_listed else ("open", "closed")
        self._batches: list[tuple[Scorer, Sequence[float]]] = []
        self.cases: list[Case] = []
        self.trials: dict[Search, Trial] = {}

    def hear(self, taps: Taps, durations: Sequence[float]) -> range:
        """Keep a batch's scores, and return a number for each of its rows."""
        first = sum(len(one) for _, one in self._batches)
        self._batches.append((self._model.scorer(self._head, taps), durations))
        self._deadline = time.monotonic() + self._seconds
        return range(first, first + len(durations))

    def score(self, search: Search) -> Trial:
        if search not in self.trials:
            started = time.monotonic()
            language = self._language.without_lms() if search == Greedy() else self._language
            decode = Decoder.for_head(self._model, self._head, search, language)
            pieces = [one for batch in self._batches for one in decode(*batch)]
            comparisons = []
            for name, reference, heard in self.cases:
                own = [pieces[number] for number in heard.pieces]
                text = stitch(Heard(heard.duration, heard.spans, own)).text
                comparisons.append(Comparison(name, reference, self._head.spelling.scored(text)))
            self.trials[search] = Trial(search, Scores(comparisons))
            log.debug("%s: WER %.2f%%", search, self.trials[search].scores.wer)
            if isinstance(search, WordSearch):
                self._seconds_per_path[search.kind] = (time.monotonic() - started) / search.size
        return self.trials[search]

    def tune(self, start: WordSearch) -> Trial:
        """Another kind of search may win, if `start` leans on a decoder that has learned little."""
        if not (
            isinstance(start, Joint)
            and "ctc" in self._model.panel(self._head)
            and self._language.lm
            and self.score(Greedy()).scores.wer > _WER_OF_A_WEAK_DECODER
        ):
            return self._climb(self._first(start))
        by_frames = self._climb(self._first(Beam()))
        own = by_frames.search.dump() | {"kind": "rescore", "attention_weight": 0.5}
        rivals = self._first(start), self.score(Rescore.parse(own))
        return min(self._climb(min(rivals, key=_errors)), by_frames, key=_errors)

    def _first(self, start: WordSearch) -> Trial:
        first = {key: value for key, value in start.dump().items() if key not in _RESET}
        first |= {"lm_weight": _FIRST_LM_WEIGHT} if isinstance(start, Beam) else {}
        return self.score(type(start).parse(first | {"vocabulary": self._vocabularies[0]}))

    def _climb(self, best: Trial) -> Trial:
        """The steps are coarse, and taken only while errors fall, so as not to fit the noise."""
        start, before = best.search.dump(), None
        while best is not before:
            before = best
            for vocabulary in self._vocabularies:
                best = self._better(best, vocabulary=vocabulary)
            for move in _MOVES:
                best = self._follow(best, move)
        for number, factor in enumerate(_WIDENINGS, start=1):
            size, threshold = factor * start["size"], start["threshold"] + 4 * number
            wider = self._better(best, size=size, threshold=threshold)
            if wider.scores.wer >= _WORTH_WIDENING * best.scores.wer:
                break
            best = wider
        return best

    def _follow(self, best: Trial, move: dict[str, float]) -> Trial:
        """Repeat the move, forwards or else backwards, for as long as it helps."""
        first = best
        for sign in (1, -1) if move.keys() <= best.search.dump().keys() else ():
            before = None
            while best is not before:
                before, now = best, best.search.dump()
                changes = {key: round(now[key] + sign * size, 2) for key, size in move.items()}
                best = self._better(best, **changes)
            if best is not first:
                break
        return best

    def _better(self, best: Trial, **changes: Any) -> Trial:
        if next(iter(changes)) in self._idle(best.search) or not best.scores.cer:
            return best
        try:
            search = type(best.search).parse(best.search.dump() | changes)
        except SettingError:  # The move has left the setting's range.
            return best
        cost = _TRIALS_TO_CLOSE * self._seconds_per_path[search.kind] * search.dump()["size"]
        if time.monotonic() + cost > self._deadline and search not in self.trials:
            return best
        return min(best, self.score(search), key=_errors)

    def _idle(self, search: Search) -> set[str]:
        idle = set(search.idle(self._model.panel(self._head), self._language))
        return idle if self._language.lm else idle | {"unknown_score"}

    def describe(self, search: Search) -> str:
        own = {key: one for key, one in search.dump().items() if key not in self._idle(search)}
        numbers = [key for key in (*_WEIGHTS, "prior_weight", *_SCORES) if key in own]
        parts = [f"{key} {own[key]:g}" for key in numbers]
        vocabulary = [f"{own['vocabulary']} vocabulary"] if "vocabulary" in own else []
        return ", ".join([f"{search.kind} {own['size']}", *parts, *vocabulary])


def is_needed(search: Search) -> bool:
    """A decoder on its own can lose its place, which a little validation may not show."""
    return isinstance(search, Joint)


def store(model: Model, head: TextHead, language: Language, search: Search) -> None:
    """Make this the way that the model decodes."""
    decode = model.settings.decode.model_copy(update={"head": head.name, "search": search})
    model.settings = model.settings.model_copy(update={"decode": decode})
    model.lm, model.lexicon = language.lm, language.lexicon
    model.neural_lms = [lm for lm in language.neural if isinstance(lm, LmHead)]
    if language.pronouncer and language.lexicon:  # For `--greedy` and for aligning, too.
        language.pronouncer.amend(language.lexicon)
    model.inventories[head.name] = language.units.state()  # With the pronunciations it guessed.
