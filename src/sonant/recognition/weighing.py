"""Finding the weights of a search, by decoding the same scores again and again."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from sonant.console import log
from sonant.model.heads.base import TextHead
from sonant.model.heads.lm import LmHead
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.decoding import Decoder
from sonant.recognition.listening import Heard
from sonant.recognition.openness import Openness, openness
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
_FIRST_PRIOR_WEIGHT = 0.3
_KEYSTROKES_PER_WRONG_WORD = 2  # To find it and get there, before its letters are corrected.
_STANDARD_ERRORS = 1.5  # By which a search must beat greedy decoding, if new words can occur.
_GENTLER = (0.5, 0.25, 0.05)  # Shares of the first weights, for when tuning finds nothing safe.
_MAX_UNKNOWN_PENALTY = 4.0  # Any more would close the vocabulary in effect.
_WIDENINGS = (3, 10)  # Of the beam, once the weights are found. Each adds 4 to the threshold.
_TRIALS_TO_CLOSE = 3  # Its own, and about two for scoring the model that keeps it.
_WER_OF_A_WEAK_DECODER = 50.0
_WORTH_WIDENING = 0.99  # The share of the effort that may remain.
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
    {"unknown_score": 2.0},
    {"lm_weight": 0.4},
    {"prior_weight": 0.15},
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

    @cached_property
    def character_errors(self) -> NDArray[np.int64]:
        """For each utterance."""
        pairs = ((pair.reference, pair.hypothesis) for pair in self.scores.comparisons)
        return np.array([Levenshtein.distance(*pair) for pair in pairs], np.int64)

    @cached_property
    def effort(self) -> int:
        """About how many keystrokes it would take to correct the hypotheses."""
        wrong_words = sum(pair.word_errors for pair in self.scores.comparisons)
        return int(self.character_errors.sum()) + _KEYSTROKES_PER_WRONG_WORD * wrong_words


class Tuner:
    """Finds the search whose drafts take the least effort to correct, among those that write no
    more wrong characters than greedy decoding does."""

    def __init__(
        self,
        model: Model,
        head: TextHead,
        language: Language,
        seconds: float = math.inf,
        *,
        training_sentences: Collection[str] = (),
        is_fixed_commands: bool = False,
    ) -> None:
        """Only the trials that a safe result needs are begun if they would end after `seconds`.
        Those count from when it has heard the last batch, which a large model is slow to give."""
        self._training_sentences, self._is_fixed_commands = training_sentences, is_fixed_commands
        self._model, self._head, self._language = model, head, language
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._seconds_per_path = dict[str, float]()  # By kind of search.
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
            log.debug("%s: %d keystrokes to correct", search, self.trials[search].effort)
            if isinstance(search, WordSearch):
                self._seconds_per_path[search.kind] = (time.monotonic() - started) / search.size
        return self.trials[search]

    def tune(self, start: WordSearch) -> Trial:
        """The best search, or if that might do harm, the same with less weight on the LM."""
        self.score(Greedy())
        best = self._first(start) if self._openness is Openness.HIDDEN else self._best(start)
        if not self._language.lm:
            return best
        first = self._first_settings(start)
        for share in _GENTLER:
            if not self._risk(best):
                break
            weights = {"lm_weight", "prior_weight", "neural_weight"} & first.keys()
            gentler = first | {key: round(share * first[key], 2) for key in weights}
            if share < _GENTLER[0] and "open" in self._vocabularies:
                gentler["vocabulary"] = "open"
            best = min(best, self.score(type(start).parse(gentler)), key=self._risk)
        return best

    def is_worth_keeping(self, trial: Trial) -> bool:
        """Whether the search does no harm. On a tie, its LM may yet mend what validation lacked."""
        greedy = self.score(Greedy())
        is_no_worse = trial.character_errors.sum() <= greedy.character_errors.sum()
        # A decoder on its own can lose its place, which a little validation may not show.
        return bool(is_no_worse and trial.effort <= greedy.effort) or isinstance(
            trial.search, Joint
        )

    @cached_property
    def _openness(self) -> Openness:
        sentences = (self._head.units.words_of(case.reference) for case in self.cases)
        return openness(
            self._language, sentences, self._training_sentences, self._is_fixed_commands
        )

    @property
    def _vocabularies(self) -> tuple[str, ...]:
        """Those that may be tried. The first wins a tie."""
        if self._language.lexicon and not self._language.pronouncer:
            return ("closed",)
        if self._openness is Openness.CLOSED:
            return "closed", "open"
        return ("open", "closed") if self._openness is Openness.NEARLY_CLOSED else ("open",)

    def _risk(self, trial: Trial) -> float:
        """How many more characters than greedy decoding it may get wrong, or 0 if it is safe. The
        margin for the noise of a small validation set grows with the harm that was seen."""
        changes = trial.character_errors - self.score(Greedy()).character_errors
        noise = math.sqrt(2 * (changes.clip(min=0) ** 2).sum())
        margin = _STANDARD_ERRORS * noise if self._vocabularies == ("open",) else 0
        return max(float(changes.sum()) + margin, 0.0)

    def _rank(self, trial: Trial) -> tuple[bool, int]:
        return self._risk(trial) > 0, trial.effort

    def _best(self, start: WordSearch) -> Trial:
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
        return min(self._climb(min(rivals, key=self._rank)), by_frames, key=self._rank)

    def _first(self, start: WordSearch) -> Trial:
        return self.score(type(start).parse(self._first_settings(start)))

    def _first_settings(self, start: WordSearch) -> dict[str, Any]:
        first = {key: value for key, value in start.dump().items() if key not in _RESET}
        first |= {"vocabulary": self._vocabularies[0], "spelling": "ngram"}
        if isinstance(start, Beam):
            first["lm_weight"] = _FIRST_LM_WEIGHT
            if "prior_weight" not in self._idle(start):
                first["prior_weight"] = _FIRST_PRIOR_WEIGHT
        return type(start).parse(first).dump()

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
            if wider.effort >= _WORTH_WIDENING * best.effort:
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
        if next(iter(changes)) in self._idle(best.search) or not best.effort:
            return best
        try:
            search = type(best.search).parse(best.search.dump() | changes)
        except SettingError:  # The move has left the setting's range.
            return best
        settings = search.dump()
        penalty = settings["word_score"] - settings["unknown_score"]
        if self._vocabularies == ("open",) and penalty > _MAX_UNKNOWN_PENALTY:
            return best
        cost = _TRIALS_TO_CLOSE * self._seconds_per_path[search.kind] * settings["size"]
        if time.monotonic() + cost > self._deadline and search not in self.trials:
            return best
        return min(best, self.score(search), key=self._rank)

    def _idle(self, search: Search) -> set[str]:
        idle = set(search.idle(self._model.panel(self._head), self._language))
        return idle if self._language.lm else idle | {"unknown_score"}

    def describe(self, search: Search) -> str:
        own = {key: one for key, one in search.dump().items() if key not in self._idle(search)}
        numbers = [key for key in (*_WEIGHTS, "prior_weight", *_SCORES) if key in own]
        parts = [f"{key} {own[key]:g}" for key in numbers]
        vocabulary = [f"{own['vocabulary']} vocabulary"] if "vocabulary" in own else []
        return ", ".join([f"{search.kind} {own['size']}", *parts, *vocabulary])


def store(model: Model, head: TextHead, language: Language, search: Search) -> None:
    """Make this the way that the model decodes."""
    decode = model.settings.decode.model_copy(update={"head": head.name, "search": search})
    model.settings = model.settings.model_copy(update={"decode": decode})
    model.lm = language.lm
    # A list in the order in which its words were first said would spell out the sentences.
    model.lexicon = language.lexicon and dict(sorted(language.lexicon.items()))
    model.neural_lms = [lm for lm in language.neural if isinstance(lm, LmHead)]
    store_pronunciations(model, head, language)


def store_pronunciations(model: Model, head: TextHead, language: Language) -> None:
    """Give the language's vocabulary to the head, and to each that has the same lexicon."""
    if not (phones := language.pronouncer):
        return
    phones.amend(language.lexicon or {})  # For `--greedy` and for aligning, too.
    phones.add_words([*language.lm_words, *(language.lexicon or ())])
    before = model.inventories[head.name]
    for name, inventory in model.inventories.items():
        if inventory == before:
            model.inventories[name] = phones.state()
