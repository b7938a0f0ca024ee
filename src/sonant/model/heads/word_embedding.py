"""Word embedding regularisation and fused decoding for an attention head (Liu et al., 2020).

The decoder learns to predict each token's pretrained word vector too, and may mix a softmax over
those vectors into its output. They come from a fastText file, or from a text encoder such as BERT.
"""

import itertools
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
from sonant.model.hf_transformers import load_text_encoder
from sonant.utils.console import format_first_few, warn_of_items
from sonant.utils.devices import beside
from sonant.utils.errors import SonantError
from sonant.utils.settings import Settings
from sonant.utils.text_files import UTF8_ONLY, read_lines

MAX_VECTOR_DIM = 10_000
ParameterMode = Literal["fixed", "learned", "per_token"]


class WordEmbeddingSettings(Settings):
    """Pretrained word vectors, which the decoder learns to predict along with the tokens."""

    vectors: AbsolutePath
    """A file in fastText's text format, or `hf:NAME` for a text encoder's contextual vectors."""
    width: int = Field(default=1, ge=1, le=MAX_VECTOR_DIM)
    """The dimension of the vectors, which is filled in from `vectors`."""
    distance: Literal["cosine", "squared"] = "cosine"
    """How the `embedding` loss compares a predicted vector with its target."""
    trainable: bool = False
    """Whether the table of vectors is trained too."""
    share: float = Field(default=0.0, ge=0, lt=1)
    """Fused decoding: the share of each token's probability that comes from the vectors."""
    share_is: ParameterMode = "fixed"
    """Whether `share` is fixed, learned as one number, or learned for each token."""
    sharpness: PositiveFloat = 1.0
    """The inverse temperature of the softmax over the predicted vector's dot products."""
    sharpness_is: ParameterMode = "fixed"
    """Whether `sharpness` is fixed, learned as one number, or learned for each token."""
    unit_length: bool = False
    """Whether fused decoding normalises the vectors, so that their dot products are cosines."""

    @property
    def is_contextual(self) -> bool:
        """Whether the vectors come from a text encoder, and not from a table."""
        return self.vectors.startswith(HF_PREFIX)

    @model_validator(mode="after")
    def _check_fusion(self) -> Self:
        if self.is_contextual and (self.share or self.trainable):
            raise ValueError("a text encoder has no table to share in or to train. Name a file.")
        fusion = self.share_is, self.sharpness_is, self.sharpness, self.unit_length
        if not self.share and fusion != ("fixed", "fixed", 1, False):
            raise ValueError("the vectors have no share in decoding. Add one, such as share: 0.3.")
        return self

    def read_width(self) -> int:
        """Read the dimension of the vectors from their file or model."""
        if self.is_contextual:
            return load_text_encoder(self.vectors).width
        return read_vector_dim(Path(self.vectors))


class WordEmbeddingPredictor(nn.Module):
    """Predicts word vectors from a decoder's features, for the loss and for fused decoding."""

    table: Tensor  # (V + 1, E), zero for a token that has no vector
    share: Tensor  # Before a sigmoid.
    sharpness: Tensor  # Before a ReLU.

    def __init__(self, settings: WordEmbeddingSettings, tokens: Sequence[str], width: int) -> None:
        super().__init__()
        self._settings, self._tokens = settings, tokens
        inner, vocab_size = (width + settings.width) // 2, len(tokens) + 1
        self.predict = nn.Sequential(
            nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, settings.width)
        )
        if not settings.is_contextual:
            self._register("table", torch.zeros(vocab_size, settings.width), settings.trainable)
        if share := settings.share:
            for name, value, mode in (
                ("share", math.log(share / (1 - share)), settings.share_is),
                ("sharpness", settings.sharpness, settings.sharpness_is),
            ):
                initial = torch.full([vocab_size if mode == "per_token" else 1], value)
                self._register(name, initial, is_learned=mode != "fixed")

    def _register(self, name: str, tensor: Tensor, is_learned: bool) -> None:
        setattr(self, name, nn.Parameter(tensor) if is_learned else nn.Buffer(tensor))

    @torch.no_grad()
    def load_vectors(self) -> None:
        """Fill the table from the file, and warn about the tokens that it lacks."""
        settings = self._settings
        if (width := settings.read_width()) != settings.width:
            raise SonantError(f"{settings.vectors} has a width of {width}. Leave out the width.")
        if settings.is_contextual:
            return
        # A token is looked up with SentencePiece's word marker first, and then without it.
        spellings = [[token.replace(" ", "▁"), token.strip()] for token in self._tokens]
        spellings.append(["</s>"])
        vectors = read_word_vectors(Path(settings.vectors), set(itertools.chain(*spellings)))
        missing = []
        for row, names in zip(self.table.zero_(), spellings, strict=True):
            if name := next((name for name in names if name in vectors), None):
                row.copy_(torch.from_numpy(vectors[name]))
            if not row.any():
                missing.append(names[0])
        if len(missing) >= len(self._tokens):
            raise SonantError(
                f"{settings.vectors} has a vector for none of the tokens, such as "
                f"{format_first_few(missing)}. Name vectors of such tokens, or try units: word."
            )
        warn_of_items("Tokens with no word vector", missing)

    def fuse(self, log_probs: Tensor, features: Tensor) -> Tensor:
        """Mix the softmax over the vectors into the decoder's log-probabilities, (N, U, V + 1)."""
        if not self._settings.share:
            return log_probs
        predicted, table = self.predict(features), self.table
        if self._settings.unit_length:
            predicted, table = F.normalize(predicted, dim=2), F.normalize(table, dim=1)
        by_vector = (self.sharpness.relu() * (predicted @ table.T)).log_softmax(dim=2)
        from_decoder = F.logsigmoid(-self.share) + log_probs
        mixed = from_decoder.logaddexp(F.logsigmoid(self.share) + by_vector)
        return mixed - mixed.logsumexp(dim=2, keepdim=True)  # Per-token shares do not sum to 1.

    def loss(self, forced: TeacherForced, is_backward: bool) -> Loss:
        """Compute each utterance's mean distance, over the tokens that have a vector."""
        predicted = self.predict(forced.output.features)
        targets = self._target_vectors(forced, is_backward)
        if self._settings.distance == "cosine":
            distances = 1 - F.cosine_similarity(predicted, targets, dim=2)
        else:
            distances = (predicted - targets).square().mean(dim=2)
        mask = forced.is_real & targets.any(dim=2)
        return Loss(distances.where(mask, 0).sum(1) / mask.sum(1).clamp(min=1), len(mask))

    def _target_vectors(self, forced: TeacherForced, is_backward: bool) -> Tensor:  # (N, U, E)
        if not self._settings.is_contextual:
            return self.table[forced.targets]
        tokens, step = self._tokens, -1 if is_backward else 1
        texts = [[tokens[i] for i in ids if i < len(tokens)] for ids in forced.targets.tolist()]
        embedded = load_text_encoder(self._settings.vectors).embed([text[::step] for text in texts])
        targets = forced.log_probs.new_zeros(*forced.targets.shape, self._settings.width)
        for row, vectors in zip(targets, embedded, strict=True):
            row[: len(vectors)] = beside(vectors.flip(0) if is_backward else vectors, row)
        return targets

    def fusion_weights(self) -> dict[str, Tensor]:
        """Return the mean share and sharpness, if they are learned, for validation to report."""
        if not self._settings.share:
            return {}
        weights = {"share": self.share.sigmoid(), "sharpness": self.sharpness.relu()}
        learned = (name for name in weights if isinstance(getattr(self, name), nn.Parameter))
        return {f"embedding_{name}": weights[name].mean() for name in learned}


def read_vector_dim(path: Path) -> int:
    """Read a fastText file's dimension from its header, `count width`, or its first vector."""
    where, line = next(read_lines(path, UTF8_ONLY), (f"{path}:1", ""))
    fields = line.split()
    width = int(fields[1][:9]) if _is_vector_header(fields) else len(fields) - 1
    if not 1 <= width <= MAX_VECTOR_DIM:
        raise SonantError(
            f"{where}: this does not start a file of vectors with 1 to {MAX_VECTOR_DIM:,} numbers "
            "each. Name fastText's .vec file, not its .bin."
        )
    return width


def read_word_vectors(path: Path, words: Collection[str]) -> dict[str, NDArray[np.float32]]:
    """Read the vectors of `words` from a fastText file, falling back to another letter case."""
    width, folded = read_vector_dim(path), {word.casefold() for word in words}
    vectors: dict[str, NDArray[np.float32]] = {}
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
            raise SonantError(f"{where}: '{word}' needs {width} numbers after it. Fix the line.")
        vectors.setdefault(word, vector)
    # The file is sorted by frequency, so the most common casing wins.
    any_case = {word.casefold(): vectors[word] for word in reversed(vectors)}
    known = (word for word in words if word.casefold() in any_case)
    return {word: vectors.get(word, any_case[word.casefold()]) for word in known}


def _is_vector_header(fields: list[str]) -> bool:
    return len(fields) == 2 and all(map(str.isdecimal, fields))
