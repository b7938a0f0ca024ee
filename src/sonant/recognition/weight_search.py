"""What validation sentences show about the words that new recordings will have.

Finding the weights of a search, by decoding the same scores again and again.
"""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from sonant.lm.ngram import oov_log10
from sonant.model.heads.base import TextHead
from sonant.model.heads.lm import LmHead
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.decoding import TranscriptDecoder
from sonant.recognition.inference import SegmentOutputs, merge_segments
from sonant.search.base import GreedySettings, SearchSettings
from sonant.search.beam import BeamSettings, WordSearchSettings
from sonant.search.joint import JointSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.rescoring import RescoreSettings
from sonant.search.scorers import Scorer
from sonant.text.scoring import ErrorRates, UtteranceScore
from sonant.utils.console import log
from sonant.utils.settings import SettingError

_MAX_CLOSED_OOV = 0.02  # The out-of-vocabulary rate of a vocabulary that may be closed.
_HIGH_OOV = 0.2
_MIN_OOV_RATIO = (
    0.25  # A rate under this share of a high expected one cannot be that of new sentences.
)


class OovRegime(Enum):
    CLOSED = auto()
    """No word is out of vocabulary, and there are enough to tell."""
    NEARLY_CLOSED = auto()
    OPEN = auto()
    """New words occur, or too few new sentences were held out to show that they do not."""
    LEAKED = auto()
    """New words must be common, but the validation data has few, because its sentences are in the
    LM's text. Weights that were tuned on it would spoil new sentences."""


def estimate_oov_regime(
    language: SearchLexicon,
    validation: Iterable[Sequence[str]],
    training: Collection[str],
    is_fixed_commands: bool,
) -> OovRegime:
    """`training` has the distinct training sentences, as far as they are known."""
    sentences = set(map(" ".join, validation))
    known = language.lm_word_ids

    def count_words(texts: Iterable[str]) -> tuple[int, int]:
        words = [word for text in texts for word in text.split()]
        return sum(word not in known for word in words), len(words)

    unknown, total = count_words(sentences)
    if not (language.lm and total):
        return OovRegime.OPEN
    if is_fixed_commands and not unknown:
        return OovRegime.CLOSED
    # Each estimate errs high: the first ignores the LM's other text, and the second takes any word
    # that always follows the same word for a rare one.
    expected = min(_singleton_rate(sentences.union(training)), 10 ** oov_log10(language.lm))
    if expected >= _HIGH_OOV and (unknown + 1) / total < _MIN_OOV_RATIO * expected:
        return OovRegime.LEAKED
    unknown, total = count_words(sentences.difference(training))
    if unknown + 1 > _MAX_CLOSED_OOV * total:  # The next word might have been a new one.
        return OovRegime.OPEN
    return OovRegime.NEARLY_CLOSED if unknown else OovRegime.CLOSED


def _singleton_rate(sentences: Iterable[str]) -> float:
    """The share of running words that no other sentence has."""
    counts = Counter(word for sentence in sentences for word in set(sentence.split()))
    return sum(count == 1 for count in counts.values()) / counts.total()


MAX_TUNING_SECONDS = 1800.0
"""Of validation audio. More would hardly change the weights."""
_RESET_KEYS = {
    "lm_weight",
    "prior_weight",
    "size",
    "threshold",
    "word_score",
    "unknown_score",
    "vocabulary",
}
_INITIAL_LM_WEIGHT = 1.6  # For a search by frames. A decoder knows something of the words already.
_INITIAL_PRIOR_WEIGHT = 0.3
_KEYSTROKES_PER_WRONG_WORD = 2  # To find it and get there, before its letters are corrected.
_STANDARD_ERRORS = 1.5  # By which a search must beat greedy decoding, if new words can occur.
_FALLBACK_SCALES = (
    0.5,
    0.25,
    0.05,
)  # Shares of the first weights, for when tuning finds nothing safe.
_MAX_UNKNOWN_PENALTY = 4.0  # Any more would close the vocabulary in effect.
_BEAM_FACTORS = (3, 10)  # Of the beam, once the weights are found. Each adds 4 to the threshold.
_RESERVED_TRIALS = 3  # Its own, and about two for scoring the model that keeps it.
_WEAK_DECODER_WER = 50.0
_WIDER_BEAM_COST_RATIO = 0.99  # The share of the effort that may remain.
_WEIGHT_STEPS = (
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
_WEIGHT_KEYS = ("ctc_weight", "attention_weight", "backward_weight", "neural_weight", "lm_weight")
_SCORE_KEYS = ("word_score", "unknown_score")


class TuningExample(NamedTuple):
    """One utterance to tune on."""

    id: str
    reference: str
    segments: SegmentOutputs[int]
    """Its pieces, by the numbers that `Tuner.hear` gave them."""


@dataclass(frozen=True)
class TuningTrial:
    search: SearchSettings
    scores: ErrorRates

    @cached_property
    def character_errors(self) -> NDArray[np.int64]:
        """For each utterance."""
        pairs = ((pair.reference, pair.hypothesis) for pair in self.scores.comparisons)
        return np.array([Levenshtein.distance(*pair) for pair in pairs], np.int64)

    @cached_property
    def edit_cost(self) -> int:
        """About how many keystrokes it would take to correct the hypotheses."""
        wrong_words = sum(pair.word_errors for pair in self.scores.comparisons)
        return int(self.character_errors.sum()) + _KEYSTROKES_PER_WRONG_WORD * wrong_words


class DecoderTuner:
    """Finds the search whose drafts take the least effort to correct, among those that write no
    more wrong characters than greedy decoding does."""

    def __init__(
        self,
        model: Model,
        head: TextHead,
        language: SearchLexicon,
        seconds: float = math.inf,
        *,
        training_sentences: Collection[str] = (),
        is_fixed_commands: bool = False,
    ) -> None:
        """Only the trials that a safe result needs are begun if they would end after `seconds`.
        Those count from when it has heard the last batch, which a large model is slow to give."""
        self._training_sentences, self._is_fixed_commands = training_sentences, is_fixed_commands
        self._model, self._head, self._language = model, head, language
        self._budget_seconds, self._deadline = seconds, time.monotonic() + seconds
        self._seconds_per_path = dict[str, float]()  # By kind of search.
        self._batches: list[tuple[Scorer, Sequence[float]]] = []
        self.examples: list[TuningExample] = []
        self.trials: dict[SearchSettings, TuningTrial] = {}

    def add_batch(self, taps: Taps, durations: Sequence[float]) -> range:
        """Keep a batch's scores, and return a number for each of its rows."""
        first = sum(len(one) for _, one in self._batches)
        self._batches.append((self._model.scorer(self._head, taps), durations))
        self._deadline = time.monotonic() + self._budget_seconds
        return range(first, first + len(durations))

    def evaluate(self, search: SearchSettings) -> TuningTrial:
        if search not in self.trials:
            started = time.monotonic()
            language = (
                self._language.without_lms() if search == GreedySettings() else self._language
            )
            decode = TranscriptDecoder.for_head(self._model, self._head, search, language)
            pieces = [one for batch in self._batches for one in decode(*batch)]
            comparisons = []
            for name, reference, heard in self.examples:
                own = [pieces[number] for number in heard.outputs]
                text = merge_segments(SegmentOutputs(heard.duration, heard.spans, own)).text
                comparisons.append(
                    UtteranceScore(name, reference, self._head.spelling.for_scoring(text))
                )
            self.trials[search] = TuningTrial(search, ErrorRates(comparisons))
            log.debug("%s: %d keystrokes to correct", search, self.trials[search].edit_cost)
            if isinstance(search, WordSearchSettings):
                self._seconds_per_path[search.kind] = (time.monotonic() - started) / search.size
        return self.trials[search]

    def tune(self, start: WordSearchSettings) -> TuningTrial:
        """The best search, or if that might do harm, the same with less weight on the LM."""
        self.evaluate(GreedySettings())
        best = (
            self._initial_trial(start)
            if self._oov_regime is OovRegime.LEAKED
            else self._find_best(start)
        )
        if not self._language.lm:
            return best
        first = self._initial_settings(start)
        for share in _FALLBACK_SCALES:
            if not self._excess_errors(best):
                break
            weights = {"lm_weight", "prior_weight", "neural_weight"} & first.keys()
            gentler = first | {key: round(share * first[key], 2) for key in weights}
            if share < _FALLBACK_SCALES[0] and "open" in self._vocabulary_modes:
                gentler["vocabulary"] = "open"
            best = min(best, self.evaluate(type(start).parse(gentler)), key=self._excess_errors)
        return best

    def is_worth_keeping(self, trial: TuningTrial) -> bool:
        """Whether the search does no harm. On a tie, its LM may yet mend what validation lacked."""
        greedy = self.evaluate(GreedySettings())
        is_no_worse = trial.character_errors.sum() <= greedy.character_errors.sum()
        # A decoder on its own can lose its place, which a little validation may not show.
        return bool(is_no_worse and trial.edit_cost <= greedy.edit_cost) or isinstance(
            trial.search, JointSettings
        )

    @cached_property
    def _oov_regime(self) -> OovRegime:
        sentences = (self._head.tokenizer.split_words(case.reference) for case in self.examples)
        return estimate_oov_regime(
            self._language, sentences, self._training_sentences, self._is_fixed_commands
        )

    @property
    def _vocabulary_modes(self) -> tuple[str, ...]:
        """Those that may be tried. The first wins a tie."""
        if self._language.lexicon and not self._language.phone_tokenizer:
            return ("closed",)
        if self._oov_regime is OovRegime.CLOSED:
            return "closed", "open"
        return ("open", "closed") if self._oov_regime is OovRegime.NEARLY_CLOSED else ("open",)

    def _excess_errors(self, trial: TuningTrial) -> float:
        """How many more characters than greedy decoding it may get wrong, or 0 if it is safe. The
        margin for the noise of a small validation set grows with the harm that was seen."""
        changes = trial.character_errors - self.evaluate(GreedySettings()).character_errors
        noise = math.sqrt(2 * (changes.clip(min=0) ** 2).sum())
        margin = _STANDARD_ERRORS * noise if self._vocabulary_modes == ("open",) else 0
        return max(float(changes.sum()) + margin, 0.0)

    def _sort_key(self, trial: TuningTrial) -> tuple[bool, int]:
        return self._excess_errors(trial) > 0, trial.edit_cost

    def _find_best(self, start: WordSearchSettings) -> TuningTrial:
        """Another kind of search may win, if `start` leans on a decoder that has learned little."""
        if not (
            isinstance(start, JointSettings)
            and "ctc" in self._model.search_heads(self._head)
            and self._language.lm
            and self.evaluate(GreedySettings()).scores.wer > _WEAK_DECODER_WER
        ):
            return self._hill_climb(self._initial_trial(start))
        by_frames = self._hill_climb(self._initial_trial(BeamSettings()))
        own = by_frames.search.dump() | {"kind": "rescore", "attention_weight": 0.5}
        rivals = self._initial_trial(start), self.evaluate(RescoreSettings.parse(own))
        return min(self._hill_climb(min(rivals, key=self._sort_key)), by_frames, key=self._sort_key)

    def _initial_trial(self, start: WordSearchSettings) -> TuningTrial:
        return self.evaluate(type(start).parse(self._initial_settings(start)))

    def _initial_settings(self, start: WordSearchSettings) -> dict[str, Any]:
        first = {key: value for key, value in start.dump().items() if key not in _RESET_KEYS}
        first |= {"vocabulary": self._vocabulary_modes[0], "spelling": "ngram"}
        if isinstance(start, BeamSettings):
            first["lm_weight"] = _INITIAL_LM_WEIGHT
            if "prior_weight" not in self._unused_keys(start):
                first["prior_weight"] = _INITIAL_PRIOR_WEIGHT
        return type(start).parse(first).dump()

    def _hill_climb(self, best: TuningTrial) -> TuningTrial:
        """The steps are coarse, and taken only while errors fall, so as not to fit the noise."""
        start, before = best.search.dump(), None
        while best is not before:
            before = best
            for vocabulary in self._vocabulary_modes:
                best = self._try_change(best, vocabulary=vocabulary)
            for move in _WEIGHT_STEPS:
                best = self._line_search(best, move)
        for number, factor in enumerate(_BEAM_FACTORS, start=1):
            size, threshold = factor * start["size"], start["threshold"] + 4 * number
            wider = self._try_change(best, size=size, threshold=threshold)
            if wider.edit_cost >= _WIDER_BEAM_COST_RATIO * best.edit_cost:
                break
            best = wider
        return best

    def _line_search(self, best: TuningTrial, move: dict[str, float]) -> TuningTrial:
        """Repeat the move, forwards or else backwards, for as long as it helps."""
        first = best
        for sign in (1, -1) if move.keys() <= best.search.dump().keys() else ():
            before = None
            while best is not before:
                before, now = best, best.search.dump()
                changes = {key: round(now[key] + sign * size, 2) for key, size in move.items()}
                best = self._try_change(best, **changes)
            if best is not first:
                break
        return best

    def _try_change(self, best: TuningTrial, **changes: Any) -> TuningTrial:
        if next(iter(changes)) in self._unused_keys(best.search) or not best.edit_cost:
            return best
        try:
            search = type(best.search).parse(best.search.dump() | changes)
        except SettingError:  # The move has left the setting's range.
            return best
        settings = search.dump()
        penalty = settings["word_score"] - settings["unknown_score"]
        if self._vocabulary_modes == ("open",) and penalty > _MAX_UNKNOWN_PENALTY:
            return best
        cost = _RESERVED_TRIALS * self._seconds_per_path[search.kind] * settings["size"]
        if time.monotonic() + cost > self._deadline and search not in self.trials:
            return best
        return min(best, self.evaluate(search), key=self._sort_key)

    def _unused_keys(self, search: SearchSettings) -> set[str]:
        idle = set(search.unused_settings(self._model.search_heads(self._head), self._language))
        return idle if self._language.lm else idle | {"unknown_score"}

    def describe(self, search: SearchSettings) -> str:
        own = {
            key: one for key, one in search.dump().items() if key not in self._unused_keys(search)
        }
        numbers = [key for key in (*_WEIGHT_KEYS, "prior_weight", *_SCORE_KEYS) if key in own]
        parts = [f"{key} {own[key]:g}" for key in numbers]
        vocabulary = [f"{own['vocabulary']} vocabulary"] if "vocabulary" in own else []
        return ", ".join([f"{search.kind} {own['size']}", *parts, *vocabulary])


def set_decoder(
    model: Model, head: TextHead, language: SearchLexicon, search: SearchSettings
) -> None:
    """Make this the way that the model decodes."""
    decode = model.settings.decode.model_copy(update={"head": head.name, "search": search})
    model.settings = model.settings.model_copy(update={"decode": decode})
    model.lm = language.lm
    # A list in the order in which its words were first said would spell out the sentences.
    model.lexicon = language.lexicon and dict(sorted(language.lexicon.items()))
    model.neural_lms = [lm for lm in language.neural_lms if isinstance(lm, LmHead)]
    set_pronunciations(model, head, language)


def set_pronunciations(model: Model, head: TextHead, language: SearchLexicon) -> None:
    """Give the language's vocabulary to the head, and to each that has the same lexicon."""
    if not (phones := language.phone_tokenizer):
        return
    phones.update_lexicon(language.lexicon or {})  # For `--greedy` and for aligning, too.
    phones.add_words([*language.lm_word_ids, *(language.lexicon or ())])
    before = model.inventories[head.name]
    for name, inventory in model.inventories.items():
        if inventory == before:
            model.inventories[name] = phones.state()
