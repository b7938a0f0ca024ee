"""Reading the weights and the CTC vocabulary of a Hugging Face model, without `transformers`."""

import zipfile
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from sonant.model.hf_hub import HfFiles
from sonant.utils.errors import suggest
from sonant.utils.settings import RawConfig

_SPECIAL_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
"""The defaults of `transformers`. To it, the padding token is the CTC blank."""
_PHONEME_TOKENIZER = "Wav2Vec2PhonemeCTCTokenizer"


def read_weights(files: HfFiles) -> dict[str, Tensor]:
    """Return every stored tensor, with those of a chosen language adapter in place of the model's.

    The tensors are memory-mapped, so none is read from the disk until it is used.
    """
    weights: dict[str, Tensor] = {}
    for name in files.weight_files():
        path = files.folder / name
        try:
            if path.suffix == ".safetensors":
                weights |= safetensors.torch.load_file(path)
            else:
                stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                weights |= {str(key): tensor.detach() for key, tensor in stored.items()}
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise files.damaged(name, error) from None
    return weights


@dataclass(frozen=True)
class CtcVocabulary:
    """What the rows of a CTC model's output layer stand for."""

    token_ids: dict[str, int]
    """The row of each token, in order. The word delimiter is a space, and special tokens are left
    out."""
    blank: int
    is_phonetic: bool
    """Whether the tokens are phonemes, which are written with spaces between them."""


def read_vocabulary(files: HfFiles) -> CtcVocabulary:
    """Read a CTC model's tokenizer files, for the chosen language if it has several."""
    config, options = (
        files.read_json("config.json"),
        files.read_json("tokenizer_config.json", False),
    )
    if "added_tokens_decoder" not in options:  # Older versions kept these in files of their own.
        options |= files.read_json("special_tokens_map.json", required=False)
    tokens = _tokens_by_id(files, options)
    is_phonetic = (options.get("tokenizer_class") or config.get("tokenizer_class")) == (
        _PHONEME_TOKENIZER
    )
    defaults = {f"{role}_token": token for role, token in _SPECIAL_TOKENS.items()}
    options = defaults | {"word_delimiter_token": None if is_phonetic else "|"} | options
    named = {key: _content(value) for key, value in options.items() if key.endswith("_token")}
    delimiter = named["word_delimiter_token"]
    special = {token for key, token in named.items() if key != "phone_delimiter_token"}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(extra := options.get(key), list | dict):
            special.update(map(_content, extra.values() if isinstance(extra, dict) else extra))

    ids = {token: index for index, token in sorted(tokens.items(), reverse=True)}
    blank = ids.get(named["pad_token"] or "", config.get("pad_token_id", 0))
    if type(blank) is not int or blank < 0:
        raise files.error("its tokenizer has no padding token to be the CTC blank. Add pad_token.")
    kept = {token: i for token, i in ids.items() if token and token not in special and i != blank}
    if delimiter in ids:
        kept[" "] = ids[delimiter]
    return CtcVocabulary(dict(sorted(kept.items(), key=lambda item: item[1])), blank, is_phonetic)


def _tokens_by_id(files: HfFiles, options: RawConfig) -> dict[int, str]:
    """Return the vocabulary, with the tokens that were added to it where their ids are free."""
    vocabulary = _choose_language(files, files.read_json("vocab.json"), options.get("target_lang"))
    added = files.read_json("added_tokens.json", required=False)
    if isinstance(decoder := options.get("added_tokens_decoder"), dict):
        added = {_content(x) or "": int(key) for key, x in decoder.items() if key.isdecimal()}
    added = {token: index for token, index in added.items() if token not in vocabulary}
    for name, ids in (("vocab.json", vocabulary), ("added_tokens.json", added)):
        if not all(type(index) is int and index >= 0 for index in ids.values()):
            raise files.damaged(name, "each token should have a number")
    return {index: token for token, index in (added | vocabulary).items()}


def _choose_language(files: HfFiles, vocabulary: RawConfig, default: object) -> RawConfig:
    """Return one language's vocabulary, if there is one for each language as in MMS."""
    language = files.source.language
    if not vocabulary or not all(isinstance(nested, dict) for nested in vocabulary.values()):
        if language:
            raise files.error(f"it has no language adapters. Leave out :{language}.")
        return vocabulary
    # Unless one is chosen, the main weights are used, whose language the tokenizer names.
    code = language or default or (next(iter(vocabulary)) if len(vocabulary) == 1 else None)
    if isinstance(code, str) and code in vocabulary:
        return dict(vocabulary[code])
    problem = f"it has no language '{language}'" if language else "it has no default language"
    hint = suggest(language, vocabulary) if language else ""
    raise files.error(
        f"{problem}. Its languages are: {', '.join(sorted(vocabulary))}. "
        f"Write one of these codes after the model's name and a colon. "
        f"{hint if hint.endswith('?') else ''}".strip()
    )


def _content(token: Any) -> str | None:
    """Return a token's text. It is stored either bare, or with options for how it is matched."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
