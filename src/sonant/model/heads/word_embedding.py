"""Word vectors in fastText's text format.

Predicting each token's word vector too, and decoding by that (Liu et al., 2020).
"""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.file_format import HF_PREFIX, AbsolutePath
from sonant.model.heads.autoregressive import TeacherForced
from sonant.model.heads.base import Loss
from sonant.model.hf_hub import load_text_encoder
from sonant.utils.console import format_first_few, log
from sonant.utils.devices import beside
from sonant.utils.errors import SonantError
from sonant.utils.settings import Settings
from sonant.utils.text_files import UTF8_ONLY, read_lines

MAX_VECTOR_DIM = 10_000


def read_vector_dim(path: Path) -> int:
    """From the header, `count width`, or in a file without one, from the first vector."""
    where, line = next(read_lines(path, UTF8_ONLY), (f"{path}:1", ""))
    fields = line.split()
    width = int(fields[1][:9]) if _is_vector_header(fields) else len(fields) - 1
    if not 1 <= width <= MAX_VECTOR_DIM:
        raise SonantError(
            f"{where}: this does not start a file of vectors with 1 to {MAX_VECTOR_DIM:,} numbers each. "  # noqa: E501
            "Name fastText's .vec file, not its .bin."
        )
    return width


def read_word_vectors(path: Path, wanted: Collection[str]) -> dict[str, NDArray[np.float32]]:
    """The vectors of those of `wanted` that it has, if need be in another letter case."""
    width, folded = read_vector_dim(path), {word.casefold() for word in wanted}
    found: dict[str, NDArray[np.float32]] = {}
    for number, (where, line) in enumerate(read_lines(path, UTF8_ONLY)):
        word, *rest = line.split(maxsplit=1)
        if word.casefold() not in folded or (not number and _is_vector_header(line.split())):
            continue
        try:
            with np.errstate(over="ignore"):
                vector = np.array("".join(rest).split(), np.float32)
        except ValueError:
            vector = np.zeros(0, np.float32)
        if len(vector) != width or not np.isfinite(vector).all():
            raise SonantError(f"{where}: '{word}' needs {width} numbers after it. Mend the line.")
        found.setdefault(word, vector)
    by_fold = {word.casefold(): found[word] for word in reversed(found)}  # The commonest is first.
    known = (word for word in wanted if word.casefold() in by_fold)
    return {word: found.get(word, by_fold[word.casefold()]) for word in known}


def _is_vector_header(fields: list[str]) -> bool:
    return len(fields) == 2 and all(map(str.isdecimal, fields))


ParameterMode = Literal["fixed", "learned", "per_token"]


class WordEmbeddingSettings(Settings):
    """The decoder also predicts each token's word vector."""

    vectors: AbsolutePath
    """A file in fastText's text format, or `hf:NAME` for a text encoder's vectors in context."""
    width: int = Field(default=1, ge=1, le=MAX_VECTOR_DIM)
    """Of a vector. It is filled in."""
    distance: Literal["cosine", "squared"] = "cosine"
    trainable: bool = False
    """Whether the table learns."""
    share: float = Field(default=0.0, ge=0, lt=1)
    """Of each token's probability, that which comes from the vectors."""
    share_is: ParameterMode = "fixed"
    sharpness: PositiveFloat = 1.0
    """Multiplies the products of the predicted vector and the tokens'."""
    sharpness_is: ParameterMode = "fixed"
    unit_length: bool = False
    """Whether those products are cosines."""

    @property
    def is_contextual(self) -> bool:
        return self.vectors.startswith(HF_PREFIX)

    @model_validator(mode="after")
    def _check_fusion(self) -> Self:
        if self.is_contextual and (self.share or self.trainable):
            raise ValueError("a text encoder has no table to share in or to train. Name a file.")
        own = self.share_is, self.sharpness_is, self.sharpness, self.unit_length
        if not self.share and own != ("fixed", "fixed", 1, False):
            raise ValueError("the vectors have no share in decoding. Add one, such as share: 0.3.")
        return self

    def read_width(self) -> int:
        if self.is_contextual:
            return load_text_encoder(self.vectors).width
        return read_vector_dim(Path(self.vectors))


class WordEmbeddingPredictor(nn.Module):
    table: Tensor  # (V + 1, E), zero for a token that has no vector
    share: Tensor  # Before a sigmoid,
    sharpness: Tensor  # and before a ReLU.

    def __init__(self, settings: WordEmbeddingSettings, symbols: Sequence[str], width: int) -> None:
        super().__init__()
        self._settings, self._symbols = settings, symbols
        inner, size = (width + settings.width) // 2, len(symbols) + 1
        self.predict = nn.Sequential(
            nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, settings.width)
        )
        if not settings.is_contextual:
            self._register("table", torch.zeros(size, settings.width), settings.trainable)
        if share := settings.share:
            for name, value, how in (
                ("share", math.log(share / (1 - share)), settings.share_is),
                ("sharpness", settings.sharpness, settings.sharpness_is),
            ):
                self._register(
                    name, torch.full([size if how == "per_token" else 1], value), how != "fixed"
                )

    def _register(self, name: str, tensor: Tensor, is_learned: bool) -> None:
        setattr(self, name, nn.Parameter(tensor) if is_learned else nn.Buffer(tensor))

    @torch.no_grad()
    def load_vectors(self) -> None:
        settings = self._settings
        if (width := settings.read_width()) != settings.width:
            raise SonantError(f"{settings.vectors} has a width of {width}. Leave out the width.")
        if settings.is_contextual:
            return
        names = [[one.replace(" ", "▁"), one.strip()] for one in self._symbols] + [["</s>"]]
        found = read_word_vectors(Path(settings.vectors), {name for own in names for name in own})
        for row, own in zip(self.table.zero_(), names, strict=True):
            if name := next((name for name in own if name in found), None):
                row.copy_(torch.from_numpy(found[name]))
        lacking = [own[0] for row, own in zip(self.table, names, strict=True) if not row.any()]
        if len(lacking) >= len(self._symbols):
            raise SonantError(
                f"{settings.vectors} has a vector for none of the units, such as "
                f"{format_first_few(lacking)}. Name vectors of such units, or try units: word."
            )
        if lacking:
            log.warning(
                "Units with no word vector (%d): %s", len(lacking), format_first_few(lacking)
            )

    def fuse(self, log_probs: Tensor, features: Tensor) -> Tensor:  # (N, U, V + 1)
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

    def loss(self, taught: TeacherForced, is_backward: bool) -> Loss:
        """The mean distance in each utterance, over the tokens that have a vector."""
        predicted, wanted = (
            self.predict(taught.output.features),
            self._target_vectors(taught, is_backward),
        )
        if self._settings.distance == "cosine":
            distances = 1 - F.cosine_similarity(predicted, wanted, dim=2)
        else:
            distances = (predicted - wanted).square().mean(dim=2)
        counts = taught.is_real & wanted.any(dim=2)
        return Loss(distances.where(counts, 0).sum(1) / counts.sum(1).clamp(min=1), len(counts))

    def _target_vectors(self, taught: TeacherForced, is_backward: bool) -> Tensor:  # (N, U, E)
        if not self._settings.is_contextual:
            return self.table[taught.targets]
        symbols, step = self._symbols, -1 if is_backward else 1
        texts = [
            [symbols[at] for at in row if at < len(symbols)] for row in taught.targets.tolist()
        ]
        found = load_text_encoder(self._settings.vectors).embed([text[::step] for text in texts])
        wanted = taught.log_probs.new_zeros(*taught.targets.shape, self._settings.width)
        for row, vectors in zip(wanted, found, strict=True):
            row[: len(vectors)] = beside(vectors.flip(0) if is_backward else vectors, row)
        return wanted

    def fusion_weights(self) -> dict[str, Tensor]:
        """The means of those that are learned."""
        if not self._settings.share:
            return {}
        both = {"share": self.share.sigmoid(), "sharpness": self.sharpness.relu()}
        learned = (name for name in both if isinstance(getattr(self, name), nn.Parameter))
        return {f"embedding_{name}": both[name].mean() for name in learned}
