"""The fast route: the frame-by-frame search's best few, judged again by networks in one pass."""

from collections.abc import Collection
from typing import ClassVar

import numpy as np
from pydantic import Field, PositiveFloat

from sonant.search.base import Hypothesis, Searcher
from sonant.search.beam import MAX_TOKEN_BEAM_SIZE, BeamSearcher, BeamSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Scorer, ScorerSet, SearchRole, add_weighted_scores


class RescoreSettings(BeamSettings):
    """Adds the weighted log-probabilities of the attention heads and neural LMs."""

    kind: str = "rescore"
    uses_networks: ClassVar[bool] = True
    tuning_steps = (
        {"attention_weight": 0.5},
        {"neural_weight": 0.2},
        {"backward_weight": 0.2},
        *BeamSettings.tuning_steps,
    )

    candidates: int = Field(default=5, ge=1, le=MAX_TOKEN_BEAM_SIZE)
    """How many are rescored."""
    margin: PositiveFloat = 6.0
    """A candidate that is this far behind the best is dropped, unless `nbest` needs it."""
    nbest: int = Field(default=1, ge=1, le=MAX_TOKEN_BEAM_SIZE)
    attention_weight: float = Field(default=1.0, ge=0, le=1000)
    """Of the decoders' scores."""
    backward_weight: float = Field(default=0.3, ge=0, le=1)
    """The backward head's share of that, where there is one of each direction."""
    neural_weight: float = Field(default=0.3, ge=0, le=1000)
    """For each neural LM."""

    def validate_for(self, roles: Collection[SearchRole], language: SearchLexicon) -> str | None:
        if not (language.neural_lms or {"forward", "backward"} & set(roles)):
            return "there is no attention head or neural LM to rescore with. Use kind=beam."
        return super().validate_for(roles, language)

    def unused_settings(
        self, roles: Collection[SearchRole], language: SearchLexicon
    ) -> dict[str, str]:
        idle, directions = (
            super().unused_settings(roles, language),
            {"forward", "backward"} & set(roles),
        )
        if not directions:
            idle["attention_weight"] = "no attention head joins the search."
        if len(directions) < 2:
            idle["backward_weight"] = "there is not a decoder of each direction."
        return idle

    def build(self, language: SearchLexicon) -> Searcher:
        return RescoringSearcher(self, language)


class RescoringSearcher:
    def __init__(self, settings: RescoreSettings, language: SearchLexicon) -> None:
        wider = settings.model_copy(update={"nbest": max(settings.candidates, settings.nbest)})
        self._settings, self._language = settings, language
        self._first_pass = BeamSearcher(wider, language)

    def __call__(self, scorer: Scorer) -> list[list[Hypothesis]]:
        settings, panel = self._settings, ScorerSet.wrap(scorer)
        found = [
            own[: settings.nbest]
            + [one for one in own[settings.nbest :] if one.score >= own[0].score - settings.margin]
            for own in self._first_pass(scorer)
        ]
        judges = [
            (settings.neural_weight, lm.batch_scorer(len(found)))
            for lm in self._language.neural_lms
        ]
        for decoder in panel.decoders:
            share = (
                settings.backward_weight if decoder.is_backward else 1 - settings.backward_weight
            )
            judges.append(
                (settings.attention_weight * (share if panel.decoders[1:] else 1), decoder)
            )
        totals = [np.array([one.score for one in own]) for own in found]
        sequences = [list(map(self._token_ids, own)) for own in found]
        return [
            [own[at]._replace(score=float(total[at])) for at in (-total).argsort(kind="stable")][
                : settings.nbest
            ]
            for own, total in zip(
                found, add_weighted_scores(totals, sequences, judges), strict=True
            )
        ]

    def _token_ids(self, hypothesis: Hypothesis) -> list[int]:
        """Spelt as in training, however the frames divided it."""
        units = self._language.tokenizer
        if not self._language.phone_tokenizer:
            return units.encode(" ".join(one.word for one in hypothesis.words))
        gap = [units.tokens.index(" ")] if " " in units.tokens else []
        ids = [at for one in hypothesis.words for at in [*gap, *(token.id for token in one.tokens)]]
        return ids[len(gap) :]
