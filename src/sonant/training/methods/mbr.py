"""Minimum Bayes risk: lowering the expected word errors of the model's own best few."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from pydantic import Field, PositiveFloat
from torch import nn

from sonant.corpus.batch import Batch
from sonant.model.heads.autoregressive import AutoregressiveHead
from sonant.model.heads.base import Loss
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.search.joint import JointSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import ScorerSet, TokenIds
from sonant.text.scoring import UtteranceScore
from sonant.training.methods.base import DecoderObjective

_NO_PRUNING_THRESHOLD = 1e4


class MbrObjective(DecoderObjective):
    """The expected word errors of the decoder's own best few."""

    kind: str = "mbr"
    nbest: int = Field(default=4, ge=2, le=100)
    """How many."""
    scale: PositiveFloat = 0.8
    """Multiplies the hypotheses' log-probabilities before they are normalised."""

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        head = self.decoder_head(model)
        return self.expected_errors(head, taps, batch, self.decode_nbest(head, taps))

    def decode_nbest(self, head: AutoregressiveHead, taps: Taps) -> list[list[TokenIds]]:
        search = JointSettings(size=self.nbest, threshold=_NO_PRUNING_THRESHOLD)
        searcher = search.build(SearchLexicon(head.tokenizer.token_level(), head.spelling.policy))
        with _eval_mode(head):
            found = searcher.search_tokens(ScorerSet.wrap(head.scorer(taps)))
        return [[one.ids for one in own[: self.nbest]] for own in found]

    def expected_errors(
        self, head: AutoregressiveHead, taps: Taps, batch: Batch, lists: list[list[TokenIds]]
    ) -> Loss:
        def text(ids: TokenIds) -> str:
            return " ".join(word for word, _ in head.tokenizer.decode_words(list(ids)))

        risks = []
        for target, own, scores in zip(
            batch.targets(head.name), lists, head.score(taps, lists), strict=True
        ):
            errors = [UtteranceScore("", text(target), text(ids)).word_errors for ids in own]
            risks.append((self.scale * scores).softmax(dim=0) @ scores.new_tensor(errors))
        return Loss(torch.stack(risks), len(risks))


@contextmanager
def _eval_mode(module: nn.Module) -> Iterator[None]:
    modes = {one: one.training for one in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for one, mode in modes.items():
            one.training = mode
