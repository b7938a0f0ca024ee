"""Loading from the Hugging Face hub safely and with clear errors, and BERT-style text encoders."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sonant.model.file_format import HF_PREFIX
from sonant.utils.errors import SonantError, import_extra

_ALLOW_PICKLE_ENV = "SONANT_ALLOW_PICKLE"


def safe_load_options() -> dict[str, Any]:
    """Return the options of `from_pretrained` under which a model brings no code and no pickle."""
    use_safetensors = None if os.environ.get(_ALLOW_PICKLE_ENV) == "1" else True
    options = {"weights_only": True, "trust_remote_code": False, "dtype": torch.float32}
    return options | {"use_safetensors": use_safetensors}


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
def hf_loading(name: str) -> Iterator[Any]:
    """Yield a quiet `transformers`, and turn any failure to load `name` into a `SonantError`."""
    if name.startswith((".", os.sep)) and not os.path.isdir(name):
        raise SonantError(f"{HF_PREFIX}{name}: there is no such folder. Check the path.")
    try:
        with quiet_transformers() as transformers:
            yield transformers
    except SonantError:
        raise
    except Exception as error:  # They come from the hub's client, and from its HTTP library.
        reason = str(error).strip().partition("\n")[0][:300]
        cure = "Check the name or the folder, and the connection."
        if "safetensors" in reason:
            cure = f"If it has only pickled weights and you trust it, set {_ALLOW_PICKLE_ENV}=1."
        raise SonantError(f"Cannot open {HF_PREFIX}{name} ({reason}). {cure}") from None


class HfTextEncoder:
    """A pretrained text encoder, such as BERT, which gives contextual embeddings of tokens."""

    def __init__(self, name: str) -> None:
        with hf_loading(name) as transformers:
            load_tokenizer = transformers.AutoTokenizer.from_pretrained
            self._tokenizer = load_tokenizer(name, trust_remote_code=False)
            self._model = transformers.AutoModel.from_pretrained(name, **safe_load_options()).eval()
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
    return HfTextEncoder(os.path.expanduser(source.removeprefix(HF_PREFIX)))
