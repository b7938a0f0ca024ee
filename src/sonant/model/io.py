"""Saving and loading a model, and describing its file for `sonant info`.

A `.sonant` file is a safetensors file with a JSON header. It holds the settings, tokenizers,
weights, LMs, lexicon and training record. It is self-contained, unless it is one of many in a
folder that store their frozen weights once (see `frozen_file`).
"""

import hashlib
import json
import os
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml

import sonant
from sonant.corpus.compat_v1 import V1_GUESSED_ENCODING, read_guessed_encoding
from sonant.corpus.options import set_default_encoding
from sonant.lm.ngram import SPECIAL_WORDS, NgramModel
from sonant.model import file_format, hf_convert
from sonant.model.file_format import MODEL_FORMAT, find_model_file, redact_paths
from sonant.model.frozen_file import FrozenWeights, read_model_file
from sonant.model.heads.base import TextHead, TextHeadSettings
from sonant.model.heads.lm import build_lm
from sonant.model.model import Model, ModelSettings
from sonant.model.weights import (
    SkipRandomInit,
    assign_weights,
    changeable_weights,
    count_parameters,
)
from sonant.text.punctuation.restorer import Punctuator
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, atomic_write, find_run_dir
from sonant.utils.settings import RawConfig, SettingError

_LM_PREFIX, _NEURAL_LM_PREFIX, _RECORD_PREFIX = "lm/", "neural_lm{}/", "record/"
"""The prefixes of the tensors that are not in the model's state dict."""
_PUNCTUATOR_PREFIX = "punctuator/"
_BUILD_ERRORS = LookupError, RuntimeError, TypeError, ValueError, ArithmeticError, MemoryError
"""What building a network can raise, if the settings are nonsense or do not fit the weights."""


def save_model(
    model: Model,
    path: Path,
    head: str | None = None,
    is_retuned: bool = False,
    frozen: FrozenWeights | None = None,
) -> None:
    """Write a model file, and an adapted model's private state beside it.

    `head` becomes the head that the saved model transcribes with. `is_retuned` marks a model that
    `sonant tune` has changed, which its run could not make again. The file only refers to any
    `frozen` weights, which the caller has already stored in its folder or its run folder.
    """
    settings = model.settings.dump()
    if head:
        settings["decode"] |= {"head": head, "search": model.settings.search_for(head).dump()}
    header: RawConfig = {
        "written_by": sonant.__version__,
        "settings": redact_paths(settings),
        "inventories": model.inventories,
    }
    if is_retuned:
        header["retuned"] = True
    if frozen:
        header |= frozen.reference()
    tensors = changeable_weights(model, frozen.tensors if frozen else ())
    if model.lexicon is not None:
        header["lexicon"] = model.lexicon
    if model.record is not None:
        header["record"], hashes = model.record.dump()
        tensors |= {_RECORD_PREFIX + key: rows for key, rows in hashes.items()}
    if model.private_state is not None:
        private = json.dumps(model.private_state, indent=1).encode()
        header["private_digest"] = hashlib.sha256(private).hexdigest()
        atomic_write(private_state_path(path), private)
    if model.lm:
        for key, array in model.lm.to_arrays().items():
            tensors[_LM_PREFIX + key] = torch.from_numpy(array)
    if model.punctuator:
        for key, array in model.punctuator.to_arrays().items():
            tensors[_PUNCTUATOR_PREFIX + key] = torch.from_numpy(array)
    for index, neural_lm in enumerate(model.neural_lms):
        header.setdefault("neural_lms", []).append(redact_paths(neural_lm.settings.dump()))
        tensors |= neural_lm.state_dict(prefix=_NEURAL_LM_PREFIX.format(index))
    MODEL_FORMAT.write(path, header, tensors)


def load_model(
    source: str | os.PathLike[str],
    needs_head: bool = True,
    frozen: FrozenWeights | None = None,
    max_layers: int | None = None,
) -> Model:
    """Load a model file, a run folder's best model or `hf:NAME`, in evaluation mode.

    If `needs_head` is false, a Hugging Face model may be a bare encoder. Of such a model, no more
    than `max_layers` encoder layers are loaded. If a file refers to the `frozen` weights, the model
    shares their memory, and they are not read again.
    """
    if not (path := find_model_file(source)):
        return hf_convert.load_hf_model(os.fspath(source), needs_head, max_layers)
    header, tensors = read_model_file(path, frozen)
    file_format.validate_header(header, path)
    lm, hashes = _pop_prefixed(tensors, _LM_PREFIX), _pop_prefixed(tensors, _RECORD_PREFIX)
    punctuator = _pop_punctuator(tensors, path)
    try:
        model = _build_model(header, tensors, path)
    except SettingError as error:
        raise SonantError(f"{path}: {error}") from None
    except _BUILD_ERRORS as error:
        detail = textwrap.shorten(str(error), 300)  # PyTorch's can end in a C++ backtrace.
        raise SonantError(
            f"{path}: its weights do not fit its settings ({detail}). If it uses a plug-in, "
            "pass the version that it was trained with; otherwise copy the file again."
        ) from None
    try:
        if lm:
            model.lm = NgramModel.from_arrays({key: tensor.numpy() for key, tensor in lm.items()})
        if hashes:
            model.record = file_format.TrainingRecord.parse(header["record"], hashes)
    except (ValueError, LookupError, TypeError, SettingError):
        reason = "its language model or its record is damaged."
        raise SonantError(f"{path}: {reason} Copy it again.") from None
    model.path, model.lexicon = path.absolute(), header.get("lexicon")
    model.punctuator = punctuator
    # Version 1 kept the private state in the header, and named no text encoding that it guessed.
    v1_state = header.get("origins")
    set_default_encoding(v1_state, V1_GUESSED_ENCODING)
    model.private_state = v1_state or _read_private_state(path, header.get("private_digest"))
    return model.eval()


def _build_model(header: RawConfig, weights: dict[str, torch.Tensor], path: Path) -> Model:
    """Build the network and the neural LMs that the header describes, and load their weights."""
    raw_settings = header["settings"]
    if file_format.has_redacted_paths(raw_settings):
        raw_settings = file_format.restore_paths(raw_settings, find_run_recipe(path))
    settings = ModelSettings.parse(raw_settings)
    inventories = {name: header["inventories"][name] for name in settings.heads}
    for name, head in settings.heads.items():
        if isinstance(head, TextHeadSettings):
            file_format.validate_inventory(inventories[name], path)
    size_limit = file_format.limit_model_size(weights.values())
    with torch.random.fork_rng(devices=[]), size_limit, SkipRandomInit():
        model = Model(settings, inventories)
        model.neural_lms = [build_lm(model.text_head(), lm) for lm in header.get("neural_lms", ())]
    for index, neural_lm in enumerate(model.neural_lms):
        neural_lm.load_state_dict(_pop_prefixed(weights, _NEURAL_LM_PREFIX.format(index)))
    assign_weights(model, weights)
    return model


def _pop_prefixed(tensors: dict[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    """Remove the tensors whose names have this prefix, and return them without it."""
    keys = [key for key in tensors if key.startswith(prefix)]
    return {key.removeprefix(prefix): tensors.pop(key) for key in keys}


def read_training_record(path: Path) -> file_format.TrainingRecord | None:
    """Return a model file's record without building the model, or `None` if it has no valid one."""
    header, tensors = MODEL_FORMAT.read(path)
    with suppress(ValueError, LookupError, TypeError, SettingError):
        hashes = _pop_prefixed(tensors, _RECORD_PREFIX)
        return file_format.TrainingRecord.parse(header["record"], hashes)
    return None


def _pop_punctuator(tensors: dict[str, torch.Tensor], path: Path) -> Punctuator | None:
    stored = _pop_prefixed(tensors, _PUNCTUATOR_PREFIX)
    try:
        arrays = {key: tensor.numpy().copy() for key, tensor in stored.items()}
        return Punctuator.from_arrays(arrays) if arrays else None
    except (ValueError, LookupError, TypeError):
        raise SonantError(f"{path}: its punctuation model is damaged. Copy it again.") from None


def private_state_path(model: Path) -> Path:
    """Return the file in which an adapted model keeps what only its owner may see.

    That is the paths of its data and the text of its corrections. It can transcribe without them.
    """
    return model.with_name(f"{model.name}.private.json")


def _read_private_state(model: Path, digest: str | None) -> RawConfig | None:
    """Return the private state, unless it is missing or belongs to another model of this name."""
    with suppress(OSError, ValueError):
        content = private_state_path(model).read_bytes() if digest else b""
        if hashlib.sha256(content).hexdigest() == digest:
            return json.loads(content)
    return None


def find_run_recipe(model: Path) -> RawConfig | None:
    """Return the recipe of the run folder that a model file is in, if that run made the model."""
    folder = find_run_dir(model)
    if model.name == "model.sonant" or model.name.startswith("tuned-") or folder != model.parent:
        with suppress(OSError, yaml.YAMLError, RecursionError):
            recipe = yaml.safe_load((folder / "recipe.yaml").read_bytes())
            set_default_encoding(recipe, read_guessed_encoding(folder))
            return recipe if isinstance(recipe, dict) else None
    return None


@dataclass(frozen=True)
class ModelInfo:
    """What a model file holds, for someone who is deciding whether to use it or to share it.

    Its fields are those of `sonant info --json`.
    """

    file: str
    bytes: int
    format_version: int
    written_by: str
    network: str
    parameters: int
    heads: dict[str, str]
    search: str
    lm: str | None
    punctuation: str | None
    """What `--punctuate` restores, or `None` if the model has learned nothing of the kind."""
    words: int
    """The number of different words that are written out in the file."""
    trained_on: int | None
    """The number of training utterances, or `None` if the file has no record."""
    validated_on: int | None
    scores: list[RawConfig]
    reveals: list[str]
    """What someone who has the file can learn about its data, in sentences."""

    def table_rows(self) -> Iterator[tuple[str, str]]:
        """Yield the heading and text of each line to print. A continued row has no heading."""
        size = f"{self.bytes / 1e6:.1f} MB"
        yield "File", f"{self.file}, {size}, format {self.format_version}, from {self.written_by}"
        yield "Network", f"{self.network}, {self.parameters / 1e6:.2f}M parameters"
        yield "Heads", ", ".join(f"{name} ({text})" for name, text in self.heads.items())
        yield "Decoding", f"{self.search}, with {f'an LM ({self.lm})' if self.lm else 'no LM'}"
        if self.punctuation:
            yield "", f"With --punctuate, it writes {self.punctuation}"
        if self.trained_on is None:
            yield "Data", "The file does not record what it was trained on."
        else:
            counts = f"{self.trained_on:,} utterances, and validated on {self.validated_on:,}"
            yield "Data", f"It was trained on {counts}."
        scores = [str(file_format.RecordedScore.parse(score)) for score in self.scores]
        sections = {"Scores": scores or ["None is recorded."], "Reveals": self.reveals}
        for heading, lines in sections.items():
            yield from (("" if i else heading, line) for i, line in enumerate(lines))


def read_model_info(source: StrPath) -> ModelInfo:
    """Load a model file or a run folder's model, and describe it."""
    if not (path := find_model_file(source)):
        raise SonantError(f"{source} is a Hugging Face model. Name a run folder or a .sonant file.")
    model, header = load_model(path), MODEL_FORMAT.read_header(path)
    encoder, record, num_words = model.settings.encoder, model.record, len(_stored_words(model))
    return ModelInfo(
        file=str(path),
        bytes=path.stat().st_size,
        format_version=header["version"],
        written_by=f"sonant {header.get('written_by', '')}".strip(),
        network=f"{encoder.kind} {encoder.width} × {encoder.layers}" if encoder.layers else "an LM",
        parameters=count_parameters(model),
        heads={name: _describe_head(model, name) for name in model.heads},
        search=model.settings.decode.search.kind,
        lm=str(model.lm) if model.lm else None,
        punctuation=str(model.punctuator) if model.punctuator else None,
        words=num_words,
        trained_on=None if record is None else len(record.all_trained),
        validated_on=None if record is None else len(record.validated),
        scores=[score.dump() for score in record.scores] if record else [],
        reveals=list(_privacy_notes(model, header, num_words)),
    )


def _describe_head(model: Model, name: str) -> str:
    head, kind = model.head(name), model.settings.heads[name].kind
    if isinstance(head, TextHead):
        return f"{kind}, {len(head.units)} {head.settings.units.kind} tokens"
    return kind


def _stored_words(model: Model) -> set[str]:
    """Return every word that can be read in the model's LM, lexicons, tokenizers and punctuator."""
    words = {*(model.lm.words[len(SPECIAL_WORDS) :] if model.lm else ()), *(model.lexicon or ())}
    if model.punctuator:
        words.update(map(model.settings.text.fold, model.punctuator.words))
    for name, inventory in model.inventories.items():
        words.update(*(inventory.get(key, ()) for key in ("lexicon", "guessed", "spellings")))
        head = model.head(name)
        if isinstance(head, TextHead) and head.settings.units.kind == "word":
            words.update(token.strip() for token in head.units.tokens)
    return words


def _privacy_notes(model: Model, header: RawConfig, num_words: int) -> Iterator[str]:
    """Yield a sentence for each thing that the file shows about its training data."""
    if num_words:
        yield f"It lists {num_words:,} words, with any names among them, and how common each is."
    if model.lm:
        yield {
            "shared": "Its LM has no run of words that only one training sentence has.",
            "screened": "The transcripts that it was tuned with were taken out of its LM. "
            "Any other text that the LM was made from can be rebuilt from it.",
            "all": "Its LM has every n-gram of the transcripts, from which they can be rebuilt.",
        }.get(
            model.lm.transcript_ngrams,
            "If its LM was made from the transcripts, they can be rebuilt from it. "
            "sonant tune RUN DATA --out NEW.sonant writes a model that does not give them away.",
        )
    if model.punctuator:
        yield "It shows which words have capitals or stand near marks, but no run of words."
    if model.neural_lms or any("decoder" in head.dump() for head in model.settings.heads.values()):
        yield "It has a network that predicts text, which may have learned sentences by heart."
    for name, head in model.settings.heads.items():
        if head.is_group_classifier:
            yield f"Its head '{name}' lists the values of the label that it predicts."
    if header.get("origins"):
        yield "It holds the paths of its data, and the text of its corrections."
    elif redact_paths(header["settings"]) != header["settings"]:
        yield "It holds paths from the machine that it was trained on."
    else:
        yield "It holds no audio, no correction's text and no path."
    if model.record and model.record.all_trained:
        yield "It has hashes of its training audio, which show only whether a given file was used."
