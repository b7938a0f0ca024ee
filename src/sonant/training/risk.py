"""Minimum Bayes risk: lowering the expected word errors of the model's own best few."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from pydantic import Field, PositiveFloat
from torch import nn

from sonant.corpus.batching import Batch
from sonant.model.heads.base import Loss
from sonant.model.heads.sequences import SequenceHead
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.search.base import Panel
from sonant.search.joint import Joint
from sonant.search.language import Language
from sonant.search.sequences import Ids
from sonant.text.scoring import Comparison
from sonant.training.objectives import DecoderObjective

_ANY_SCORE = 1e4


class MinimumRisk(DecoderObjective):
    """The expected word errors of the decoder's own best few."""

    kind: str = "mbr"
    nbest: int = Field(default=4, ge=2, le=100)
    """How many."""
    scale: PositiveFloat = 0.8
    """Multiplies the hypotheses' log-probabilities before they are normalised."""

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        head = self.decoder(model)
        return self.risk(head, taps, batch, self.hypotheses(head, taps))

    def hypotheses(self, head: SequenceHead, taps: Taps) -> list[list[Ids]]:
        search = Joint(size=self.nbest, threshold=_ANY_SCORE)
        searcher = search.prepare(Language(head.units.literal(), head.spelling.policy))
        with _evaluating(head):
            found = searcher.tokens(Panel.of(head.scorer(taps)))
        return [[one.ids for one in own[: self.nbest]] for own in found]

    def risk(self, head: SequenceHead, taps: Taps, batch: Batch, lists: list[list[Ids]]) -> Loss:
        def text(ids: Ids) -> str:
            return " ".join(word for word, _ in head.units.words(list(ids)))

        risks = []
        for target, own, scores in zip(
            batch.targets(head.name), lists, head.score(taps, lists), strict=True
        ):
            errors = [Comparison("", text(target), text(ids)).word_errors for ids in own]
            risks.append((self.scale * scores).softmax(dim=0) @ scores.new_tensor(errors))
        return Loss(torch.stack(risks), len(risks))


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {one: one.training for one in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for one, mode in modes.items():
            one.training = mode
