"""The decoder tuner, which `train` and `tune` share: finding the LM weight, word score and beam.

The model runs once over the validation data, and its scores are decoded again and again with
different settings. Each search declares which of its weights to tune, and in what steps
(`SearchSettings.tuning_steps`). The out-of-vocabulary (OOV) rate of the validation data decides
whether the vocabulary may be closed.
"""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from sonant.corpus.utterance import Utterance
from sonant.lm.ngram import oov_log10
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.decoding import TranscriptDecoder
from sonant.recognition.inference import SegmentOutputs, merge_segments
from sonant.recognition.scoring import ErrorCalculator
from sonant.search.base import GreedySettings, SearchSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Scorer
from sonant.text.scoring import ErrorRates
from sonant.utils.console import log
from sonant.utils.settings import SettingError

MAX_TUNING_SECONDS = 1800.0
"""The most validation audio to tune on. More would hardly change the weights."""
_KEYSTROKES_PER_WRONG_WORD = 2
"""The effort of finding a wrong word and getting to it, before its letters are corrected."""
_STANDARD_ERRORS = 1.5
"""The margin by which a search must beat greedy decoding, if OOV words can occur."""
_REFINEMENT_STANDARD_ERRORS = 1.5
"""The margin by which a change must beat settings that are known to be near the best."""
_FALLBACK_SCALES = 0.5, 0.25, 0.05
"""Factors on the initial LM weights, which are tried in turn if tuning finds nothing safe."""
_MAX_OOV_PENALTY = 4.0
"""A larger penalty on OOV words would in effect close the vocabulary."""
_RESERVED_TRIALS = 3
"""A trial starts only with time for this many: itself, and about two to score the final model."""
_WIDER_BEAM_COST_RATIO = 0.99
"""A wider beam is kept only if it brings the edit cost below this share of what it was."""
_MAX_CLOSED_OOV = 0.02
"""The highest OOV rate at which the vocabulary may be closed."""
_HIGH_OOV, _MIN_OOV_RATIO = 0.2, 0.25
"""If the expected OOV rate is as high as the first, new sentences would show at least the second's
share of it."""


@dataclass(frozen=True)
class TuningTrial:
    """One setting of the search, and its errors on the validation data."""

    search: SearchSettings
    scores: ErrorRates

    @cached_property
    def character_errors(self) -> NDArray[np.int64]:
        """The number of wrong characters in each utterance."""
        pairs = ((score.reference, score.hypothesis) for score in self.scores.comparisons)
        return np.array([Levenshtein.distance(*pair) for pair in pairs], np.int64)

    @cached_property
    def edit_costs(self) -> NDArray[np.int64]:
        """About how many keystrokes it would take to correct each hypothesis."""
        wrong_words = np.array([score.word_errors for score in self.scores.comparisons], np.int64)
        return self.character_errors + _KEYSTROKES_PER_WRONG_WORD * wrong_words

    @property
    def edit_cost(self) -> int:
        """The keystrokes for all the hypotheses together."""
        return int(self.edit_costs.sum())


class TuningResult(NamedTuple):
    """The tuned search beside greedy decoding, and whether the model should store it."""

    best: TuningTrial
    greedy: TuningTrial
    is_kept: bool
    summary: str
    """The tuned settings, in one line."""


class DecoderTuner:
    """Finds the search whose hypotheses take the least effort to correct.

    A search must also be safe: it may not get more characters wrong than greedy decoding does.
    Give the tuner the model's outputs with `add_batch` and `add_utterance`, and then call `tune`.
    """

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
        """A trial that would end after `seconds` is skipped, unless a safe result needs it.

        The time counts from the last `add_batch`, since a large model is slow to give its outputs.
        `training_sentences` and `is_fixed_commands` are for `estimate_oov_regime`.
        """
        self._model, self._head, self._language = model, head, language
        self._roles, self._basic_roles = model.search_roles(head), [*model.search_heads(head)]
        self._training_sentences, self._is_fixed_commands = training_sentences, is_fixed_commands
        self._budget_seconds, self._deadline = seconds, time.monotonic() + seconds
        self._seconds_per_cost: dict[str, float] = {}  # By kind of search.
        self._batches: list[tuple[Scorer, Sequence[float]]] = []
        self._segments: list[SegmentOutputs[Any]] = []
        self.utterances: list[Utterance] = []
        self.trials: dict[SearchSettings, TuningTrial] = {}

    def add_batch(self, taps: Taps, durations: Sequence[float]) -> range:
        """Keep the head's scores for a batch of segments, and return an index for each segment."""
        first = sum(len(durations) for _, durations in self._batches)
        self._batches.append((self._model.scorer(self._head, taps), durations))
        self._deadline = time.monotonic() + self._budget_seconds
        return range(first, first + len(durations))

    def add_utterance(self, utterance: Utterance, segments: SegmentOutputs[int]) -> None:
        """Add an utterance to tune on. Its segments are named by the indices from `add_batch`."""
        self.utterances.append(utterance)
        self._segments.append(segments)

    def tune(self, start: SearchSettings, always_keep: bool = False) -> TuningResult:
        """Tune a search of the kind of `start`. If the best is not safe, weight the LM less.

        The result is kept unless greedy decoding beats it. On a tie it is kept, since its LM may
        yet correct errors that the validation data does not show.
        """
        greedy = self.evaluate(GreedySettings())
        initial = self._initial_settings(start)
        is_leaked = self._oov_regime is OovRegime.LEAKED
        # CTC-CRF's scores depend on the LM, so with a poor LM the plain CTC scores may do better.
        basic = start.tuning_start(self._basic_roles, self._language, self._vocabulary_modes[0])
        if is_leaked or self._is_clearly_better(self.evaluate(basic), self.evaluate(initial)):
            initial = basic
        best = self.evaluate(initial) if is_leaked else self._find_best(initial)
        for scale in _FALLBACK_SCALES:
            if not (self._language.lm and self._excess_errors(best)):
                break
            changes = initial.scaled_lm_weights(scale)
            can_open = "open" in self._vocabulary_modes and "vocabulary" in initial.dump()
            if scale < _FALLBACK_SCALES[0] and can_open:
                changes["vocabulary"] = "open"
            trial = self.evaluate(initial.parse(initial.dump() | changes))
            best = min(best, trial, key=self._excess_errors)
        is_no_worse = best.character_errors.sum() <= greedy.character_errors.sum()
        is_no_worse &= best.edit_cost <= greedy.edit_cost
        is_kept = always_keep or bool(is_no_worse) or best.search.is_safer_than_greedy
        summary = best.search.describe(self._unused_keys(best.search))
        return TuningResult(best, greedy, is_kept, summary)

    def evaluate(self, search: SearchSettings) -> TuningTrial:
        """Decode and score the validation data with `search`, unless that has been done already."""
        if search not in self.trials:
            start_time = time.monotonic()
            language = self._language.without_lms() if search.is_greedy else self._language
            decode = TranscriptDecoder.for_head(self._model, self._head, search, language)
            parts = [transcript for batch in self._batches for transcript in decode(*batch)]
            hyps = [
                merge_segments(replace(segments, outputs=[parts[i] for i in segments.outputs])).text
                for segments in self._segments
            ]
            self.trials[search] = TuningTrial(search, ErrorRates(self._calculator.score(hyps)))
            log.debug("%s: %d keystrokes to correct", search, self.trials[search].edit_cost)
            seconds = time.monotonic() - start_time
            self._seconds_per_cost[search.kind] = seconds / search.relative_cost
        return self.trials[search]

    def _initial_settings(self, search: SearchSettings) -> SearchSettings:
        return search.tuning_start(self._roles, self._language, self._vocabulary_modes[0])

    def _find_best(self, initial: SearchSettings) -> TuningTrial:
        """Tune `initial`, and any other kind of search that it says may do better on this model."""
        greedy_wer = self.evaluate(GreedySettings()).scores.wer
        fallback = initial.fallback_search(self._roles, self._language, greedy_wer)
        if fallback is None:
            return self._hill_climb(self.evaluate(initial))
        best_fallback = self._hill_climb(self.evaluate(self._initial_settings(fallback)))
        starts = self.evaluate(initial), self.evaluate(initial.blend_with(best_fallback.search))
        best = self._hill_climb(min(starts, key=self._sort_key))
        return min(best, best_fallback, key=self._sort_key)

    def _hill_climb(self, best: TuningTrial) -> TuningTrial:
        """Tune the weights by coordinate descent, and then widen the beam while that pays.

        The steps are coarse, and are taken only while errors fall, so as not to fit the noise.
        """
        refinements = self._refinement_steps(best.search)
        if not refinements and (beam := best.search.tuning_beam()):
            best = self._widen(best, [beam])
        previous = None
        while best is not previous:
            previous = best
            for vocabulary in self._vocabulary_modes:
                best = self._try_change(best, {"vocabulary": vocabulary})
            for step in refinements or best.search.tuning_steps:
                moved = self._line_search(best, step)
                if not refinements or self._is_clearly_better(moved, best):
                    best = moved
        return self._widen(best, best.search.wider_beams())

    def _widen(self, best: TuningTrial, beams: Iterable[dict[str, Any]]) -> TuningTrial:
        """Take each of these beams in turn, for as long as it is worth its cost."""
        for changes in beams:
            wider = self._try_change(best, changes)
            if wider.edit_cost >= _WIDER_BEAM_COST_RATIO * best.edit_cost:
                break
            if self._refinement_steps(best.search) and not self._is_clearly_better(wider, best):
                break
            best = wider
        return best

    def _is_clearly_better(self, trial: TuningTrial, other: TuningTrial) -> bool:
        """Return whether only `trial` is safe, or its gain is more than noise, by a paired test."""
        if self._excess_errors(other) and not self._excess_errors(trial):
            return True
        gains = other.edit_costs - trial.edit_costs
        return bool(gains.sum() > _REFINEMENT_STANDARD_ERRORS * math.sqrt((gains**2).sum()))

    def _refinement_steps(self, search: SearchSettings) -> Sequence[Mapping[str, float]]:
        return search.refinement_steps(self._roles, self._language)

    def _line_search(self, start: TuningTrial, step: Mapping[str, float]) -> TuningTrial:
        """Repeat the step, forwards or else backwards, for as long as it helps."""
        best = start
        for sign in (1, -1):
            previous = None
            while best is not previous:
                previous, values = best, best.search.dump()
                changes = {key: round(values[key] + sign * size, 2) for key, size in step.items()}
                best = self._try_change(best, changes)
            if best is not start:
                break
        return best

    def _try_change(self, best: TuningTrial, changes: dict[str, Any]) -> TuningTrial:
        """Return the trial with these changes if it is allowed and better, and otherwise `best`."""
        main_key = next(iter(changes))
        if main_key in self._unused_keys(best.search) or not best.edit_cost:
            return best
        try:
            search = best.search.parse(best.search.dump() | changes)
        except SettingError:  # The value is out of range, or this search has no such setting.
            return best
        if self._vocabulary_modes == ("open",) and search.oov_penalty > _MAX_OOV_PENALTY:
            return best
        seconds = _RESERVED_TRIALS * self._seconds_per_cost[search.kind] * search.relative_cost
        if time.monotonic() + seconds > self._deadline and search not in self.trials:
            return best
        return min(best, self.evaluate(search), key=self._sort_key)

    def _sort_key(self, trial: TuningTrial) -> tuple[bool, int]:
        """Rank safe trials first, and then by the effort of correcting them."""
        return self._excess_errors(trial) > 0, trial.edit_cost

    def _excess_errors(self, trial: TuningTrial) -> float:
        """Return how many more characters than greedy decoding it may get wrong, or 0 if safe.

        The margin for the noise of a small validation set grows with the harm that was seen. A
        search that starts near the best needs none, since it would only throw real gains away.
        """
        changes = trial.character_errors - self.evaluate(GreedySettings()).character_errors
        noise = math.sqrt(2 * (changes.clip(min=0) ** 2).sum())
        is_risky = self._vocabulary_modes == ("open",) and not self._refinement_steps(trial.search)
        margin = _STANDARD_ERRORS * noise if is_risky else 0
        return max(float(changes.sum()) + margin, 0.0)

    def _unused_keys(self, search: SearchSettings) -> set[str]:
        unused = set(search.unused_settings(self._roles, self._language))
        return unused if self._language.lm else unused | {"unknown_score"}

    @cached_property
    def _calculator(self) -> ErrorCalculator:
        return ErrorCalculator(self._head.spelling, self.utterances)

    @cached_property
    def _vocabulary_modes(self) -> tuple[str, ...]:
        """The values of `vocabulary` that may be tried. The first wins a tie."""
        if self._language.lexicon and not self._language.phone_tokenizer:
            return ("closed",)
        if self._oov_regime is OovRegime.CLOSED:
            return "closed", "open"
        return ("open", "closed") if self._oov_regime is OovRegime.NEARLY_CLOSED else ("open",)

    @cached_property
    def _oov_regime(self) -> "OovRegime":
        sentences = map(self._head.units.split_words, filter(None, self._calculator.refs))
        training, is_fixed_commands = self._training_sentences, self._is_fixed_commands
        return estimate_oov_regime(self._language, sentences, training, is_fixed_commands)


class OovRegime(Enum):
    """What the validation sentences show about the OOV words that new recordings will have."""

    CLOSED = auto()
    """No word is OOV, and there are enough words to tell."""
    NEARLY_CLOSED = auto()
    """OOV words occur, but so seldom that a closed vocabulary may do better."""
    OPEN = auto()
    """OOV words occur, or too few new sentences were held out to show that they do not."""
    LEAKED = auto()
    """OOV words must be common, but the validation data has few, because its sentences are in the
    LM's text. Weights that were tuned on it would spoil new sentences."""


def estimate_oov_regime(
    language: SearchLexicon,
    validation: Iterable[Sequence[str]],
    training: Collection[str],
    is_fixed_commands: bool,
) -> OovRegime:
    """Judge from the words of each validation sentence how often new speech will have OOV words.

    `training` has the distinct training sentences, as far as they are known. `is_fixed_commands`
    says that the corpus repeats a small set of sentences, so that no others are expected.
    """
    sentences = set(map(" ".join, validation))

    def count_oov(texts: Iterable[str]) -> tuple[int, int]:
        words = [word for text in texts for word in text.split()]
        return sum(word not in language.lm_word_ids for word in words), len(words)

    num_oov, num_words = count_oov(sentences)
    if not (language.lm and num_words):
        return OovRegime.OPEN
    if is_fixed_commands and not num_oov:
        return OovRegime.CLOSED
    # Each estimate errs high: the first ignores the LM's other text, and the second takes any word
    # that always follows the same word for a rare one.
    expected = min(_singleton_rate(sentences.union(training)), 10 ** oov_log10(language.lm))
    if expected >= _HIGH_OOV and (num_oov + 1) / num_words < _MIN_OOV_RATIO * expected:
        return OovRegime.LEAKED
    num_oov, num_words = count_oov(sentences.difference(training))
    if num_oov + 1 > _MAX_CLOSED_OOV * num_words:  # The next word might have been OOV.
        return OovRegime.OPEN
    return OovRegime.NEARLY_CLOSED if num_oov else OovRegime.CLOSED


def _singleton_rate(sentences: Iterable[str]) -> float:
    """Return the share of running words that occur in only one sentence (as in Good-Turing)."""
    counts = Counter(word for sentence in sentences for word in set(sentence.split()))
    return sum(count == 1 for count in counts.values()) / counts.total()
