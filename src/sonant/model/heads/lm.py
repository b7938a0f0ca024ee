"""A neural language model: a head that listens to nothing. And opening one for another head."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from sonant.lm.ngram import Perplexity
from sonant.model.decoders.base import DecoderMemory, DecoderState, NetworkPredictor
from sonant.model.file_format import (
    MODEL_FORMAT,
    find_model_file,
    limit_model_size,
    validate_inventory,
)
from sonant.model.heads.autoregressive import (
    AutoregressiveHead,
    AutoregressiveSettings,
    DecoderScorer,
)
from sonant.model.heads.base import ACCURACY, HeadContext, Metric, TextHead
from sonant.model.taps import Frames, Taps
from sonant.text.characters import split_words
from sonant.utils.console import format_first_few
from sonant.utils.errors import SonantError
from sonant.utils.settings import RawConfig, SettingError

_PERPLEXITY_BATCH_SIZE = 32


class LmHeadSettings(AutoregressiveSettings):
    """A neural language model, which reads no frames."""

    kind: str = "lm"
    transcribes: ClassVar[bool] = False
    extra_metrics: ClassVar = {
        "perplexity": Metric("perplexity {:.2f}", can_select=False),
        "accuracy": ACCURACY,
    }

    @model_validator(mode="after")
    def _check_decoder(self) -> Self:
        self.decoder.check_no_attention()
        return self

    def build(self, context: HeadContext) -> "LmHead":
        return LmHead(self, context, frame_width=None)


class LmHead(AutoregressiveHead):
    def init_decoder(self, taps: Taps) -> tuple[DecoderState, DecoderMemory]:
        return self.decoder.init_state(len(taps[self.tap].lengths), ()), ()

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], 100))} if means else {}

    @property
    def is_backward(self) -> bool:
        return self.settings.backward

    def batch_scorer(self, count: int) -> DecoderScorer:
        """Its view of any batch of `count` utterances."""
        return self.scorer({self.tap: Frames(torch.empty(count, 0, 0), torch.zeros(count))})

    def predictor(self) -> NetworkPredictor | None:
        if self.is_backward or not self.settings.decoder.is_recurrent:
            return None
        return NetworkPredictor(self.decoder, lambda features: self.output(features).log_softmax(1))

    @torch.no_grad()
    def perplexity(self, lines: Iterable[str]) -> Perplexity:
        """By word, as an n-gram model's is. A word that the units cannot spell is left out."""
        nats, sentences, words, unknown = 0.0, 0, 0, 0
        texts = filter(None, map(self.spelling.normalize, lines))
        while batch := list(itertools.islice(texts, _PERPLEXITY_BATCH_SIZE)):
            known = [
                [w for w in text.split() if not self.tokenizer.oov_tokens(w)] for text in batch
            ]
            sequences = [self.tokenizer.encode(" ".join(own)) for own in known]
            nats -= float(self.batch_scorer(1).score([sequences])[0].sum())
            count = sum(len(split_words(text)) for text in batch)
            unknown += count - sum(len(split_words(" ".join(own))) for own in known)
            sentences, words = sentences + len(batch), words + count
        return Perplexity.from_totals(-nats / math.log(10), sentences, words, unknown)


def build_lm(head: TextHead, settings: RawConfig) -> LmHead:
    """An untrained LM with the units of `head`."""
    with torch.random.fork_rng(devices=[]):
        own = LmHeadSettings.parse(settings | {"units": head.settings.units, "tap": "encoder"})
        return own.build(head.context).eval()


class NeuralLmFile:
    """The LM in a model file or a run folder."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        path, self._source = find_model_file(source), os.fspath(source)
        header, weights = MODEL_FORMAT.read(path) if path else ({}, {})
        try:
            heads = header["settings"]["heads"]
            name = next(name for name in heads if heads[name]["kind"] == "lm")
            self.settings = LmHeadSettings.parse(heads[name])
            self._inventory: RawConfig = header["inventories"][name]
            validate_inventory({"symbols": self._inventory["symbols"]}, Path(source))
        except (LookupError, TypeError, StopIteration, SettingError):
            raise SonantError(
                f"{source} is not a neural language model. Make one: sonant lm train TEXT --neural"
            ) from None
        prefix = f"heads.{name}."
        self._weights = {
            k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)
        }

    def load_for(self, head: TextHead) -> LmHead:
        """It then predicts the units of `head`, in their order, and no others."""
        rows = map_token_ids(self._inventory, self.settings.units.kind, head, self._source)
        by_token = ("decoder.embedding.", "output.")
        try:
            with limit_model_size(self._weights.values()):
                lm = build_lm(head, self.settings.dump())
            own = {k: v[rows] if k.startswith(by_token) else v for k, v in self._weights.items()}
            lm.load_state_dict(own)
        except (IndexError, RuntimeError, TypeError):
            raise SonantError(f"{self._source} is damaged. Copy it again.") from None
        return lm


def map_token_ids(inventory: RawConfig, kind: str, head: TextHead, source: str) -> Tensor:
    """The number that another model gives each of the head's units, and the end."""
    theirs = {symbol: row for row, symbol in enumerate(inventory["symbols"])}
    cure = "Give both the same units, by training one with --units-of the other."
    own = head.settings.units.kind, head.context.inventory.get("sentencepiece")
    if (kind, inventory.get("sentencepiece")) != own:
        raise SonantError(f"{source} divides text in another way than '{head.name}' does. {cure}")
    if lacking := [f"'{one}'" for one in head.tokenizer.tokens if one not in theirs]:
        raise SonantError(
            f"{source} lacks units of '{head.name}': {format_first_few(lacking)}. {cure}"
        )
    return torch.tensor([*map(theirs.__getitem__, head.tokenizer.tokens), len(theirs)])
