"""Losses that belong to no one head."""

from pydantic import Field

from sonant.corpus.batching import Batch
from sonant.errors import SonantError
from sonant.model.heads.base import Loss
from sonant.model.heads.sequences import SequenceHead
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.settings import Component


class Objective(Component):
    """Named under a recipe's `objectives`, and then weighted in `losses` like any other."""

    heads: tuple[str, ...] = ()
    """The heads whose targets it needs in the batch."""

    def check(self, model: Model) -> None:
        """Raise `SonantError` now for what would fail when its stage begins."""

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        """It is given the model, and may run it again."""
        raise NotImplementedError


class DecoderObjective(Objective):
    """One that trains a head which predicts a token at a time."""

    heads: tuple[str, ...] = Field(default=("attention",), min_length=1, max_length=1)

    def check(self, model: Model) -> None:
        self.decoder(model)

    def decoder(self, model: Model) -> SequenceHead:
        if not isinstance(head := model.head(self.heads[0]), SequenceHead):
            raise SonantError(f"'{head.name}' is not an attention head. Name one in heads.")
        return head
