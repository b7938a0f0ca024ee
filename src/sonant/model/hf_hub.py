"""Reaching Hugging Face's hub with clear errors, and its text encoders."""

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
    """The options of `from_pretrained` under which a model brings no code, and no pickle."""
    use_safetensors = None if os.environ.get(_ALLOW_PICKLE_ENV) == "1" else True
    options = {"weights_only": True, "trust_remote_code": False, "dtype": torch.float32}
    return options | {"use_safetensors": use_safetensors}


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    transformers = import_extra("transformers", "pretrained")
    logs = transformers.logging
    verbosity, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            yield transformers
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()


@contextmanager
def hf_loading(name: str) -> Iterator[Any]:
    """Yields `transformers`, kept quiet."""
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
    """A model such as BERT."""

    def __init__(self, name: str) -> None:
        with hf_loading(name) as transformers:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
            self._model = transformers.AutoModel.from_pretrained(name, **safe_load_options()).eval()
            self.width = self.embed([["a"]])[0].size(1)

    @torch.no_grad()
    def embed(self, texts: Sequence[Sequence[str]]) -> list[Tensor]:
        """Each text is given as pieces. A piece gets the mean of the encoder's own pieces that it
        overlaps, which is zero for a bare space, and past the encoder's longest input."""
        longest = getattr(self._model.config, "max_position_embeddings", 512) - 2
        inputs = self._tokenizer(
            ["".join(pieces) for pieces in texts],
            padding=True,
            truncation=True,
            max_length=longest,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        spans, found = inputs.pop("offset_mapping"), []
        encoded = self._model(**inputs).last_hidden_state
        for pieces, theirs, vectors in zip(texts, spans, encoded, strict=True):
            edges = torch.tensor([0, *map(len, pieces)]).cumsum(0)[:, None]
            overlaps = (edges[:-1] < theirs[:, 1]) & (theirs[:, 0] < edges[1:])
            found.append(overlaps.float() @ vectors / overlaps.sum(1, keepdim=True).clamp(min=1))
        return found


@cache
def load_text_encoder(source: str) -> HfTextEncoder:
    return HfTextEncoder(os.path.expanduser(source.removeprefix(HF_PREFIX)))
