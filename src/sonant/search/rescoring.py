"""N-best rescoring: a CTC or ASG beam search, then one pass of attention decoders and neural LMs.

This is much faster than the joint search, which runs the networks at every step.
"""

import numpy as np
from pydantic import Field, PositiveFloat

from sonant.search.base import Hypothesis, Searcher
from sonant.search.beam import MAX_TOKEN_BEAM_SIZE, BeamSearcher, BeamSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Scorer, ScorerSet, SearchRoles, add_weighted_scores


class RescoreSettings(BeamSettings):
    """A CTC or ASG beam search, whose N-best list the attention heads and neural LMs rescore."""

    kind: str = "rescore"
    uses_networks = True
    tuning_steps = (
        {"attention_weight": 0.5},
        {"neural_weight": 0.2},
        {"backward_weight": 0.2},
        *BeamSettings.tuning_steps,
    )

    candidates: int = Field(default=5, ge=1, le=MAX_TOKEN_BEAM_SIZE)
    """How many hypotheses of the first pass are rescored."""
    margin: PositiveFloat = 6.0
    """A candidate whose score is this far below the best is dropped, unless `nbest` needs it."""
    nbest: int = Field(default=1, ge=1, le=MAX_TOKEN_BEAM_SIZE)
    """How many hypotheses are returned for each utterance."""
    attention_weight: float = Field(default=1.0, ge=0, le=1000)
    """The weight of the attention decoders' log-probability."""
    backward_weight: float = Field(default=0.3, ge=0, le=1)
    """The backward decoder's share of `attention_weight`, if there is a forward one too."""
    neural_weight: float = Field(default=0.3, ge=0, le=1000)
    """The weight of each neural LM's log-probability."""

    def validate_for(self, roles: SearchRoles, language: SearchLexicon) -> str | None:
        if not (language.neural_lms or "forward" in roles or "backward" in roles):
            return "there is no attention head or neural LM to rescore with. Use kind=beam."
        return super().validate_for(roles, language)

    def unused_settings(self, roles: SearchRoles, language: SearchLexicon) -> dict[str, str]:
        unused = super().unused_settings(roles, language)
        directions = {"forward", "backward"}.intersection(roles)
        if not directions:
            unused["attention_weight"] = "no attention head joins the search."
        if len(directions) < 2:
            unused["backward_weight"] = "there is not a decoder of each direction."
        return unused

    def build(self, language: SearchLexicon) -> Searcher:
        return RescoringSearcher(self, language)


class RescoringSearcher:
    """Runs the first pass, and reorders its hypotheses by their combined scores."""

    def __init__(self, settings: RescoreSettings, language: SearchLexicon) -> None:
        self._settings, self._language = settings, language
        nbest = max(settings.candidates, settings.nbest)
        self._first_pass = BeamSearcher(settings.model_copy(update={"nbest": nbest}), language)

    def __call__(self, scorer: Scorer) -> list[list[Hypothesis]]:
        settings, decoders = self._settings, ScorerSet.wrap(scorer).decoders
        nbests = [self._prune(hyps) for hyps in self._first_pass(scorer)]
        lms = self._language.neural_lms
        rescorers = [(settings.neural_weight, lm.batch_scorer(len(nbests))) for lm in lms]
        backward_share = settings.backward_weight
        for decoder in decoders:
            weight = settings.attention_weight
            if len(decoders) > 1:
                weight *= backward_share if decoder.is_backward else 1 - backward_share
            rescorers.append((weight, decoder))

        scores = [np.array([hyp.score for hyp in hyps]) for hyps in nbests]
        sequences = [[self._token_ids(hyp) for hyp in hyps] for hyps in nbests]
        scores = add_weighted_scores(scores, sequences, rescorers)
        results = []
        for hyps, totals in zip(nbests, scores, strict=True):
            best = (-totals).argsort(kind="stable")[: settings.nbest]
            results.append([hyps[i]._replace(score=float(totals[i])) for i in best])
        return results

    def _prune(self, hyps: list[Hypothesis]) -> list[Hypothesis]:
        nbest, min_score = self._settings.nbest, hyps[0].score - self._settings.margin
        return hyps[:nbest] + [hyp for hyp in hyps[nbest:] if hyp.score >= min_score]

    def _token_ids(self, hyp: Hypothesis) -> list[int]:
        """Tokenize a hypothesis as training would, whichever tokens the first pass chose."""
        tokenizer = self._language.tokenizer
        if not self._language.phone_tokenizer:
            return tokenizer.encode(" ".join(word.word for word in hyp.words))
        separator = [tokenizer.tokens.index(" ")] if " " in tokenizer.tokens else []
        ids: list[int] = []
        for word in hyp.words:
            ids += separator + [token.id for token in word.tokens]
        return ids[len(separator) :]
