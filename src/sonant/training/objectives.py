"""Losses that belong to no one head."""

from sonant.corpus.batching import Batch
from sonant.model.heads.base import Loss
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.settings import Component


class Objective(Component):
    """Named under a recipe's `objectives`, and then weighted in `losses` like any other."""

    heads: tuple[str, ...] = ()
    """The heads whose targets it needs in the batch."""

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        """It is given the model, and may run it again."""
        raise NotImplementedError
