"""What needs the optional `transformers` library: a quiet import of it, and text encoders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sonant.model.hf_hub import PICKLE_CURE, HfSource, is_pickle_allowed, summarize_error
from sonant.utils.errors import SonantError, import_extra


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yield `transformers` with its logging and progress bars off, and restore the RNG after."""
    transformers = import_extra("transformers", "pretrained")
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def _loading(source: HfSource) -> Iterator[Any]:
    """Yield a quiet `transformers`, and turn any failure to load `source` into a `SonantError`."""
    try:
        with quiet_transformers() as transformers:
            yield transformers
    except SonantError:
        raise
    except Exception as error:  # They come from the hub's client, and from its HTTP library.
        reason = summarize_error(error)
        cure = "Check the name or the folder, and the connection."
        raise SonantError(
            f"Cannot open {source} ({reason}). {PICKLE_CURE if 'safetensors' in reason else cure}"
        ) from None


class HfTextEncoder:
    """A pretrained text encoder, such as BERT, which gives contextual embeddings of tokens."""

    def __init__(self, source: HfSource) -> None:
        if source.language:
            raise SonantError(f"{source}: a text encoder has no language adapters. Leave that out.")
        options = {"revision": source.revision, "trust_remote_code": False}
        with _loading(source) as transformers:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(source.name, **options)
            self._model = transformers.AutoModel.from_pretrained(
                source.name,
                use_safetensors=None if is_pickle_allowed() else True,
                weights_only=True,
                dtype=torch.float32,
                **options,
            ).eval()
            self.width = self.embed([["a"]])[0].size(1)

    @torch.no_grad()
    def embed(self, texts: Sequence[Sequence[str]]) -> list[Tensor]:
        """Return an embedding for each token of each text, as a tensor of (U, D) for each text.

        A token gets the mean of the encoder's own subwords that it overlaps. That is zero for a
        bare space, and for a token past the encoder's longest input.
        """
        max_length = getattr(self._model.config, "max_position_embeddings", 512) - 2
        inputs = self._tokenizer(
            ["".join(tokens) for tokens in texts],
            padding=True,
            truncation=True,
            max_length=max_length,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        offsets, embeddings = inputs.pop("offset_mapping"), []  # (B, subwords, 2), in characters
        encoded = self._model(**inputs).last_hidden_state  # (B, subwords, D)
        for tokens, spans, vectors in zip(texts, offsets, encoded, strict=True):
            edges = torch.tensor([0, *map(len, tokens)]).cumsum(0)[:, None]
            overlaps = (edges[:-1] < spans[:, 1]) & (spans[:, 0] < edges[1:])  # (U, subwords)
            counts = overlaps.sum(1, keepdim=True).clamp(min=1)
            embeddings.append(overlaps.float() @ vectors / counts)
        return embeddings


@cache
def load_text_encoder(source: str) -> HfTextEncoder:
    """Load the text encoder `hf:NAME` from the hub or from a folder, once for each process."""
    return HfTextEncoder(HfSource.parse(source))
