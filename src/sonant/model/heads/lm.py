"""A neural language model (LSTM or Transformer), as a head that ignores the audio.

`NeuralLmFile` loads a trained one in another head's vocabulary, for fusion or rescoring.
"""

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
from sonant.model import file_format
from sonant.model.decoders.base import DecoderMemory, DecoderState, NetworkPredictor
from sonant.model.frozen_file import read_model_file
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
_PER_TOKEN_WEIGHTS = ("decoder.embedding.", "output.")  # These have a row for each token.


class LmHeadSettings(AutoregressiveSettings):
    """A neural language model, which predicts the text without the audio."""

    kind: str = "lm"
    transcribes = False
    needs_encoder = False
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
    """A decoder without attention. It is also the `NeuralLm` that the searches take."""

    def init_decoder(self, taps: Taps) -> tuple[DecoderState, DecoderMemory]:
        return self.decoder.init_state(len(taps[self.tap].lengths), ()), ()

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], 100))} if means else {}

    @property
    def is_backward(self) -> bool:
        """Whether it reads from right to left."""
        return self.settings.backward

    def batch_scorer(self, count: int) -> DecoderScorer:
        """Return its scorer for any batch of `count` utterances."""
        return self.scorer({self.tap: Frames(torch.empty(count, 0, 0), torch.zeros(count))})

    def predictor(self) -> NetworkPredictor | None:
        """Return a predictor of log-probabilities, if the LM is forward and recurrent."""
        if self.is_backward or not self.settings.decoder.is_recurrent:
            return None
        return NetworkPredictor(self.decoder, lambda features: self.output(features).log_softmax(1))

    @torch.no_grad()
    def perplexity(self, lines: Iterable[str]) -> Perplexity:
        """Compute the perplexity per word, so that it compares with an n-gram model's.

        A word that the tokens cannot spell counts as OOV, and is left out.
        """
        log_prob = 0.0
        num_sentences = num_words = num_oov = 0
        texts = filter(None, map(self.spelling.normalize, lines))
        while batch := list(itertools.islice(texts, _PERPLEXITY_BATCH_SIZE)):
            has_oov = self.units.oov_tokens
            kept = [" ".join(word for word in text.split() if not has_oov(word)) for text in batch]
            sequences = [self.units.encode(text) for text in kept]
            log_prob += float(self.batch_scorer(1).score([sequences])[0].sum())
            batch_words = sum(len(split_words(text)) for text in batch)
            num_sentences += len(batch)
            num_words += batch_words
            num_oov += batch_words - sum(len(split_words(text)) for text in kept)
        return Perplexity.from_totals(log_prob / math.log(10), num_sentences, num_words, num_oov)


def build_lm(head: TextHead, settings: RawConfig) -> LmHead:
    """Create an untrained LM with the vocabulary of `head`, leaving the random state as it was."""
    with torch.random.fork_rng(devices=[]):
        settings = settings | {"units": head.settings.units, "tap": "encoder"}
        return LmHeadSettings.parse(settings).build(head.context).eval()


class NeuralLmFile:
    """The neural LM that a model file or a run folder holds."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        path, self._source = file_format.find_model_file(source), os.fspath(source)
        header, weights = read_model_file(path) if path else ({}, {})
        try:
            heads = header["settings"]["heads"]
            name = next(name for name in heads if heads[name]["kind"] == "lm")
            self.settings = LmHeadSettings.parse(heads[name])
            self._inventory: RawConfig = header["inventories"][name]
            file_format.validate_inventory({"symbols": self._inventory["symbols"]}, Path(source))
        except (LookupError, TypeError, StopIteration, SettingError):
            raise SonantError(
                f"{source} is not a neural language model. Make one: sonant lm train TEXT --neural"
            ) from None
        prefix = f"heads.{name}."
        self._weights = {
            key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)
        }

    def load_for(self, head: TextHead) -> LmHead:
        """Load the LM so that it predicts only the tokens of `head`, under that head's ids."""
        rows = map_token_ids(self._inventory, self.settings.units.kind, head, self._source)
        try:
            with file_format.limit_model_size(self._weights.values()):
                lm = build_lm(head, self.settings.dump())
            per_token = [key for key in self._weights if key.startswith(_PER_TOKEN_WEIGHTS)]
            lm.load_state_dict(self._weights | {key: self._weights[key][rows] for key in per_token})
        except (IndexError, RuntimeError, TypeError):
            raise SonantError(f"{self._source} is damaged. Copy it again.") from None
        return lm


def map_token_ids(inventory: RawConfig, kind: str, head: TextHead, source: str) -> Tensor:
    """Return the id that another model gives each of the head's tokens, and then its EOS id.

    `inventory` and `kind` describe that model's tokenizer, and `source` names it in errors.
    """
    source_ids = {token: i for i, token in enumerate(inventory["symbols"])}
    cure = "Give both the same tokenizer, by training one with --units-of the other."
    expected = head.settings.units.kind, head.context.inventory.get("sentencepiece")
    if (kind, inventory.get("sentencepiece")) != expected:
        raise SonantError(f"{source} has another tokenizer than '{head.name}' has. {cure}")
    if missing := [f"'{token}'" for token in head.units.tokens if token not in source_ids]:
        examples = format_first_few(missing)
        raise SonantError(f"{source} lacks tokens of '{head.name}': {examples}. {cure}")
    return torch.tensor([*(source_ids[token] for token in head.units.tokens), len(source_ids)])
