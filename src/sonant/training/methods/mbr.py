"""Minimum Bayes risk (MBR, or minimum word error rate) training over an n-best list."""

import torch
from pydantic import Field, PositiveFloat

from sonant.corpus.batch import Batch
from sonant.model.heads.autoregressive import AutoregressiveHead
from sonant.model.heads.base import Loss
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.search.joint import JointSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import ScorerSet, TokenIds
from sonant.text.scoring import UtteranceScore
from sonant.training.methods.base import DecoderObjective, eval_mode

_NO_PRUNING_THRESHOLD = 1e4  # So wide that only the beam's size limits the search.


class MbrObjective(DecoderObjective):
    """Minimum Bayes risk: the expected number of word errors over the decoder's n-best list."""

    kind: str = "mbr"
    nbest: int = Field(default=4, ge=2, le=100)
    """The number of hypotheses for each utterance, which is also the beam size."""
    scale: PositiveFloat = 0.8
    """Multiplies the hypotheses' log-probabilities before the softmax over the list."""

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        head = self.decoder_head(model)
        return self.expected_errors(head, taps, batch, self.decode_nbest(head, taps))

    def decode_nbest(self, head: AutoregressiveHead, taps: Taps) -> list[list[TokenIds]]:
        """Return each utterance's best hypotheses, from a beam search with no LM or dropout."""
        settings = JointSettings(size=self.nbest, threshold=_NO_PRUNING_THRESHOLD)
        search = settings.build(SearchLexicon(head.units.token_level(), head.spelling.policy))
        with eval_mode(head):
            beams = search.search_tokens(ScorerSet.wrap(head.scorer(taps)))
        return [[hyp.ids for hyp in beam[: self.nbest]] for beam in beams]

    def expected_errors(
        self, head: AutoregressiveHead, taps: Taps, batch: Batch, nbest: list[list[TokenIds]]
    ) -> Loss:
        """Rescore each utterance's hypotheses, and weight their word errors by probability."""

        def to_text(ids: TokenIds) -> str:
            return " ".join(word for word, _ in head.units.decode_words(list(ids)))

        risks, refs = [], batch.targets(head.name)
        for ref, hyps, scores in zip(refs, nbest, head.score(taps, nbest), strict=True):
            errors = [UtteranceScore("", to_text(ref), to_text(hyp)).word_errors for hyp in hyps]
            risks.append((self.scale * scores).softmax(dim=0) @ scores.new_tensor(errors))
        return Loss(torch.stack(risks), len(risks))
