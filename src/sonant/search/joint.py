"""Joint CTC/attention beam search (Watanabe et al., 2017)."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from sonant.search.aligning import align_tokens
from sonant.search.base import Hypothesis, Panel, Role, Scorer
from sonant.search.beam import Beam, BeamSearcher
from sonant.search.emissions import Token
from sonant.search.language import Language
from sonant.search.parsing import Parser, TokenSearch
from sonant.search.prefixes import score_by_ctc
from sonant.search.sequences import MAX_RATE, Floats, Sequences, by_attention, with_opinions
from sonant.search.splicing import splices
from sonant.search.stepping import TOKEN, Found, Stepper


class Joint(TokenSearch):
    """A token at a time, with an attention head and its partners."""

    kind: str = "joint"
    threshold: PositiveFloat = 10.0
    ctc_weight: float = Field(default=0.5, ge=0, le=1)
    """CTC's share of the acoustic score. The decoders have the rest,"""
    backward_weight: float = Field(default=0.3, ge=0, le=1)
    """and of that, the one that goes the other way has this share when it rescores."""
    splice: bool = False
    """Search in both directions, and rescore the joins of their hypotheses too."""
    length_power: float = Field(default=1.0, ge=0, le=1)
    """Finished hypotheses are ranked by their score over their length to this power."""
    min_rate: NonNegativeFloat = 0.0
    """The fewest tokens a second."""
    max_rate: float | None = Field(default=None, ge=0, le=MAX_RATE)
    """In tokens a second. By default, the head's."""
    end_threshold: NonNegativeFloat = 0.0
    """A hypothesis ends only if that has at least this times the log-probability of any token."""

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if 0 < self.end_threshold < 1:
            raise ValueError("below 1, end_threshold lets nothing end. Use 0, or 1 or more.")
        if self.max_rate is not None and self.min_rate > self.max_rate:
            raise ValueError("min_rate is above max_rate. Change one.")
        return self

    def objection(self, roles: Collection[Role], language: Language) -> str | None:
        if not {"forward", "backward"} & set(roles):
            return "the joint search needs an attention head. Use kind=beam."
        if self.splice and not {"forward", "backward"} <= set(roles):
            return "splicing needs a forward and a backward attention head. Leave out splice."
        return None

    def idle(self, roles: Collection[Role], language: Language) -> dict[str, str]:
        idle = super().idle(roles, language)
        if "ctc" not in roles:
            idle["ctc_weight"] = "no CTC head joins the search."
        if not {"forward", "backward"} <= set(roles):
            idle["backward_weight"] = "no decoder of the other direction rescores."
        return idle

    def prepare(self, language: Language) -> "JointSearcher":
        return JointSearcher(self, language)


class JointSearcher:
    def __init__(self, settings: Joint, language: Language) -> None:
        self._settings, self._language = settings, language
        self._parser = Parser(settings, language)
        # Words can be followed only forwards. A backward search is told of them afterwards.
        self._no_words = BeamSearcher(Beam(), Language(language.units.literal(), language.policy))

    def __call__(self, scorer: Scorer) -> list[list[Hypothesis]]:
        panel = Panel.of(scorer)
        candidates, results = self.tokens(panel), []
        for row, added in enumerate(self._second_opinions(panel, candidates)):
            own, timed = candidates[row], partial(_timed, panel, row, candidates[row])
            scores, power = added + [one.score for one in own], self._settings.length_power
            results.append(self._parser.best([one.ids for one in own], scores, timed, power))
        return results

    def tokens(self, panel: Panel) -> list[list[Found]]:
        """For each utterance, distinct sequences in reading order."""
        if not self._settings.splice:
            return self._search(panel, panel.decoders[0])
        assert panel.forward and panel.backward
        pooled, both = [], (self._search(panel, one) for one in (panel.forward, panel.backward))
        for forward, backward in zip(*both, strict=True):
            size = self._settings.size
            joined = self._best(splices(forward[:size], backward[:size]))[:size]
            pooled.append(self._best([*forward, *backward, *joined]))
        return self._scored_afresh(panel, pooled)

    def _scored_afresh(self, panel: Panel, pooled: list[list[Found]]) -> list[list[Found]]:
        """As the lead's own search would. A join that leaves out some speech sums too well."""
        settings, lead = self._settings, panel.decoders[0]
        sequences = [[one.ids for one in own] for own in pooled]
        totals = [
            settings.token_score * np.array([len(ids) for ids in own], float) for own in sequences
        ]
        for row, emissions in enumerate(panel.ctc.emissions if panel.ctc else ()):
            totals[row] += settings.ctc_weight * score_by_ctc(emissions, sequences[row])
        judges = [(settings.neural_weight, lm) for lm in self._lms(len(pooled), lead.is_backward)]
        judges.append((1 - settings.ctc_weight * bool(panel.ctc), lead))
        return [
            [Found(one.trail, score) for one, score in zip(own, scores.tolist(), strict=True)]
            for own, scores in zip(pooled, with_opinions(totals, sequences, judges), strict=True)
        ]

    def _search(self, panel: Panel, decoder: Sequences) -> list[list[Found]]:
        backward, emissions = decoder.is_backward, panel.ctc.emissions if panel.ctc else ()
        lms = self._lms(len(decoder.frames), backward)
        words = self._no_words if backward else self._parser.words
        found = Stepper(self._settings, words, decoder, lms, emissions).run()
        step = -1 if backward else 1
        return [self._best([Found(trail[::step], score) for trail, score in own]) for own in found]

    def _best(self, found: Iterable[Found]) -> list[Found]:
        """Distinct, and the best first."""
        settings, best = self._settings, dict[bytes, Found]()
        power = settings.length_power
        for one in sorted(found, key=lambda one: -one.score / (len(one.trail) + 1) ** power):
            best.setdefault(one.trail[:, TOKEN].tobytes(), one)
        return list(best.values())[: 3 * max(settings.size, settings.nbest)]

    def _lms(self, count: int, is_backward: bool) -> list[Sequences]:
        lms = self._language.neural if self._settings.neural_weight else ()
        return [lm.sequences(count) for lm in lms if lm.is_backward == is_backward]

    def _second_opinions(self, panel: Panel, candidates: list[list[Found]]) -> list[Floats]:
        """What the decoder and the LM of the other direction add to each score."""
        settings, (lead, *others) = self._settings, panel.decoders
        sequences = [[one.ids for one in own] for own in candidates]
        judges = [
            (settings.neural_weight, lm) for lm in self._lms(len(sequences), not lead.is_backward)
        ]
        share = settings.backward_weight * (1 - settings.ctc_weight * bool(panel.ctc))
        judges += [(share, others[0]), (-share, lead)] if others and share else []
        return with_opinions([np.zeros(len(own)) for own in sequences], sequences, judges)


def _timed(panel: Panel, row: int, candidates: Sequence[Found], at: int) -> list[Token]:
    """CTC knows better than attention when a token is said."""
    aligned = align_tokens(panel.ctc.emissions[row], candidates[at].ids) if panel.ctc else None
    return aligned or by_attention(candidates[at].trail, int(panel.decoders[0].frames[row]))
