"""Predicting each token's word vector too, and decoding by that (Liu et al., 2020)."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.console import log, some_of
from sonant.devices import beside
from sonant.errors import SonantError
from sonant.model.files import HUB_PREFIX, FileSetting
from sonant.model.heads.base import Loss
from sonant.model.heads.sequences import Taught
from sonant.model.hub import text_encoder
from sonant.settings import Settings
from sonant.text.vectors import MAX_WIDTH, read_vectors, vector_width

Learned = Literal["fixed", "learned", "per_token"]


class EmbeddingSettings(Settings):
    """The decoder also predicts each token's word vector."""

    vectors: FileSetting
    """A file in fastText's text format, or `hf:NAME` for a text encoder's vectors in context."""
    width: int = Field(default=1, ge=1, le=MAX_WIDTH)
    """Of a vector. It is filled in."""
    distance: Literal["cosine", "squared"] = "cosine"
    trainable: bool = False
    """Whether the table learns."""
    share: float = Field(default=0.0, ge=0, lt=1)
    """Of each token's probability, that which comes from the vectors."""
    share_is: Learned = "fixed"
    sharpness: PositiveFloat = 1.0
    """Multiplies the products of the predicted vector and the tokens'."""
    sharpness_is: Learned = "fixed"
    unit_length: bool = False
    """Whether those products are cosines."""

    @property
    def is_contextual(self) -> bool:
        return self.vectors.startswith(HUB_PREFIX)

    @model_validator(mode="after")
    def _check_fusion(self) -> Self:
        if self.is_contextual and (self.share or self.trainable):
            raise ValueError("a text encoder has no table to share in or to train. Name a file.")
        own = self.share_is, self.sharpness_is, self.sharpness, self.unit_length
        if not self.share and own != ("fixed", "fixed", 1, False):
            raise ValueError("the vectors have no share in decoding. Add one, such as share: 0.3.")
        return self

    def find_width(self) -> int:
        if self.is_contextual:
            return text_encoder(self.vectors).width
        return vector_width(Path(self.vectors))


class Embedding(nn.Module):
    table: Tensor  # (V + 1, E), zero for a token that has no vector
    share: Tensor  # Before a sigmoid,
    sharpness: Tensor  # and before a ReLU.

    def __init__(self, settings: EmbeddingSettings, symbols: Sequence[str], width: int) -> None:
        super().__init__()
        self._settings, self._symbols = settings, symbols
        inner, size = (width + settings.width) // 2, len(symbols) + 1
        self.predict = nn.Sequential(
            nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, settings.width)
        )
        if not settings.is_contextual:
            self._hold("table", torch.zeros(size, settings.width), settings.trainable)
        if share := settings.share:
            for name, value, how in (
                ("share", math.log(share / (1 - share)), settings.share_is),
                ("sharpness", settings.sharpness, settings.sharpness_is),
            ):
                self._hold(
                    name, torch.full([size if how == "per_token" else 1], value), how != "fixed"
                )

    def _hold(self, name: str, tensor: Tensor, is_learned: bool) -> None:
        setattr(self, name, nn.Parameter(tensor) if is_learned else nn.Buffer(tensor))

    @torch.no_grad()
    def read_table(self) -> None:
        settings = self._settings
        if (width := settings.find_width()) != settings.width:
            raise SonantError(f"{settings.vectors} has a width of {width}. Leave out the width.")
        if settings.is_contextual:
            return
        names = [[one.replace(" ", "▁"), one.strip()] for one in self._symbols] + [["</s>"]]
        found = read_vectors(Path(settings.vectors), {name for own in names for name in own})
        for row, own in zip(self.table.zero_(), names, strict=True):
            if name := next((name for name in own if name in found), None):
                row.copy_(torch.from_numpy(found[name]))
        lacking = [own[0] for row, own in zip(self.table, names, strict=True) if not row.any()]
        if len(lacking) >= len(self._symbols):
            raise SonantError(
                f"{settings.vectors} has a vector for none of the units, such as "
                f"{some_of(lacking)}. Name vectors of such units, or try units: word."
            )
        if lacking:
            log.warning("Units with no word vector (%d): %s", len(lacking), some_of(lacking))

    def fused(self, log_probs: Tensor, features: Tensor) -> Tensor:  # (N, U, V + 1)
        if not self._settings.share:
            return log_probs
        predicted, table = self.predict(features), self.table
        if self._settings.unit_length:
            predicted, table = F.normalize(predicted, dim=2), F.normalize(table, dim=1)
        by_vector = (self.sharpness.relu() * (predicted @ table.T)).log_softmax(dim=2)
        mixed = (F.logsigmoid(-self.share) + log_probs).logaddexp(
            F.logsigmoid(self.share) + by_vector
        )
        return mixed - mixed.logsumexp(dim=2, keepdim=True)  # Shares by token do not sum to 1.

    def loss(self, taught: Taught, is_backward: bool) -> Loss:
        """The mean distance in each utterance, over the tokens that have a vector."""
        predicted, wanted = self.predict(taught.decoded.features), self._wanted(taught, is_backward)
        if self._settings.distance == "cosine":
            distances = 1 - F.cosine_similarity(predicted, wanted, dim=2)
        else:
            distances = (predicted - wanted).square().mean(dim=2)
        counts = taught.is_real & wanted.any(dim=2)
        return Loss(distances.where(counts, 0).sum(1) / counts.sum(1).clamp(min=1), len(counts))

    def _wanted(self, taught: Taught, is_backward: bool) -> Tensor:  # (N, U, E)
        if not self._settings.is_contextual:
            return self.table[taught.targets]
        symbols, step = self._symbols, -1 if is_backward else 1
        texts = [
            [symbols[at] for at in row if at < len(symbols)] for row in taught.targets.tolist()
        ]
        found = text_encoder(self._settings.vectors).vectors([text[::step] for text in texts])
        wanted = taught.log_probs.new_zeros(*taught.targets.shape, self._settings.width)
        for row, vectors in zip(wanted, found, strict=True):
            row[: len(vectors)] = beside(vectors.flip(0) if is_backward else vectors, row)
        return wanted

    def weights(self) -> dict[str, Tensor]:
        """The means of those that are learned."""
        if not self._settings.share:
            return {}
        both = {"share": self.share.sigmoid(), "sharpness": self.sharpness.relu()}
        learned = (name for name in both if isinstance(getattr(self, name), nn.Parameter))
        return {f"embedding_{name}": both[name].mean() for name in learned}
