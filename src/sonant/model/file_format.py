"""The parts of the `.sonant` file format that need no model. `sonant.model.io` saves and loads one.

This file finds a model's file, defines the record of what a model was trained on, checks a header
that may be malformed, and keeps the paths of the user's machine out of the stored settings.
"""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor, nn

from sonant.corpus.hashing import AudioHashes
from sonant.text.scoring import ErrorRates
from sonant.utils.console import format_interval
from sonant.utils.errors import SonantError
from sonant.utils.settings import RawConfig, Settings
from sonant.utils.tensor_file import TensorFileFormat

MODEL_FORMAT = TensorFileFormat("model", version=3)
HF_PREFIX = "hf:"

_HASH_FIELDS = ("trained", "inherited", "validated", "known_sentences")
_EXTRA_TENSORS, _EXTRA_VALUES = 200, 1_000_000
"""What a network may have beyond three times its stored weights, while it is being built."""
_SIZE_LIMIT_LOCK = threading.RLock()
"""PyTorch's table of hooks is global, and two threads must not change it while either uses it."""
_PATH_KEYS = ("file", "init_lm", "lexicon", "lm", "name", "vectors")
_PUNCTUATION_KEYS = ("initial_marks", "final_marks", "separators")  # They may begin with a slash.
_PATH_TAG = re.compile(r"#[0-9a-f]{6}$")


def _to_absolute(source: str) -> str:
    return source if source.startswith(HF_PREFIX) else os.path.abspath(os.path.expanduser(source))


AbsolutePath = Annotated[str, AfterValidator(_to_absolute)]
"""A path in a recipe, which must mean the same when the run is resumed from another folder."""
_NonEmptyStr = Annotated[str, Field(min_length=1)]
_NonEmptyList = Annotated[list[_NonEmptyStr], Field(min_length=1)]


def find_model_file(source: str | os.PathLike[str]) -> Path | None:
    """Return the file that a model's path or run folder means, or `None` for `hf:NAME`."""
    if os.fspath(source).startswith(HF_PREFIX):
        return None
    path = Path(source).expanduser()
    if not path.exists():
        raise SonantError(f"{path} does not exist. Name a run folder or a .sonant file.")
    if not path.is_dir():
        return path
    if (path / "model.sonant").exists():
        return path / "model.sonant"
    cure = "Name a run folder."
    if (path / "config.json").exists():
        cure = f"If it is a Hugging Face model, write {HF_PREFIX}{path}"
    elif (path / "run.json").exists():
        cure = f"Train further: sonant resume {path}"
    raise SonantError(f"{path} holds no model.sonant. {cure}")


def model_digest(source: str) -> str:
    """Return the SHA-256 of a model's file, or the name of a Hugging Face model."""
    path = find_model_file(source)
    if not path:
        return source
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class RecordedScore(Settings):
    """A score that a model file records. Rates are in percent, and intervals are 95% intervals."""

    data: str
    """What was scored, such as "new sentences from 3 new speakers"."""
    utterances: int
    wer: float
    wer_interval: tuple[float, float]
    cer: float | None
    """This is `None` if the output is phones, in which case `wer` is the PER."""
    cer_interval: tuple[float, float] | None

    @classmethod
    def from_scores(cls, data: str, scores: ErrorRates, is_phones: bool = False) -> Self:
        """Summarise `scores`, which are of the data that `data` describes."""
        return cls(
            data=data,
            utterances=len(scores.comparisons),
            wer=scores.wer,
            wer_interval=scores.wer_interval(),
            cer=None if is_phones else scores.cer,
            cer_interval=None if is_phones else scores.cer_interval(),
        )

    def __str__(self) -> str:
        rates = f"{self.wer:.1f}% (95% interval {format_interval(self.wer_interval)})"
        if self.cer is None or self.cer_interval is None:
            rates = f"PER {rates}"
        else:
            rates = f"WER {rates}, CER {self.cer:.1f}% ({format_interval(self.cer_interval)})"
        noun = "utterance" if self.utterances == 1 else "utterances"
        return f"{rates} on {self.utterances:,} {noun}: {self.data}"


@dataclass(frozen=True)
class TrainingRecord:
    """What a model was trained and validated on, and what it scored. Every model file holds one.

    It has hashes of audio only. A hash of a transcript would let anyone confirm a guess at it.
    """

    trained: AudioHashes = field(default_factory=AudioHashes)
    """The transcribed audio that the model's run, or a later adaptation, learned from."""
    inherited: AudioHashes = field(default_factory=AudioHashes)
    """The audio that the models which its run started from were trained on."""
    validated: AudioHashes = field(default_factory=AudioHashes)
    """The audio that it was selected on, or that its search was tuned on."""
    known_sentences: AudioHashes = field(default_factory=AudioHashes)
    """Held-out readings of sentences that it was trained on."""
    scores: tuple[RecordedScore, ...] = ()

    @property
    def all_trained(self) -> AudioHashes:
        """All the audio that has gone into the weights."""
        return self.trained | self.inherited

    def with_trained(self, hashes: AudioHashes) -> Self:
        """Return the record after training on more audio. The scores are of the old weights, so
        they are dropped."""
        validated = self.validated.without(hashes)
        return replace(self, trained=self.trained | hashes, validated=validated, scores=())

    def dump(self) -> tuple[RawConfig, dict[str, Tensor]]:
        """Return the record's part of a file's header, and its hashes as tensors of (N, 4)."""
        header = {"scores": [score.dump() for score in self.scores]}
        return header, {name: torch.from_numpy(getattr(self, name).rows) for name in _HASH_FIELDS}

    @classmethod
    def parse(cls, header: RawConfig, tensors: Mapping[str, Tensor]) -> Self:
        """Rebuild a record from what `dump` returned."""
        rows = (tensors[name].numpy().astype(np.int64).reshape(-1, 4) for name in _HASH_FIELDS)
        hashes = dict(zip(_HASH_FIELDS, map(AudioHashes, rows), strict=True))
        return cls(scores=tuple(map(RecordedScore.parse, header["scores"])), **hashes)


class _HeaderSchema(BaseModel):
    """The types of a header's keys. `origins` is the private state of a version 1 model."""

    model_config = ConfigDict(defer_build=True)
    written_by: Annotated[str, Field(max_length=100)] = ""
    settings: RawConfig
    inventories: dict[str, RawConfig]
    lexicon: dict[_NonEmptyStr, list[str]] | None = None
    neural_lms: list[RawConfig] = []
    origins: RawConfig | None = None


class _InventorySchema(BaseModel):
    """The types of the keys that the built-in tokenizers store. A plug-in may have other keys."""

    model_config = ConfigDict(defer_build=True)
    symbols: list[_NonEmptyStr] = []
    lexicon: dict[_NonEmptyStr, _NonEmptyList] = {}
    guessed: dict[_NonEmptyStr, _NonEmptyStr] = {}
    spellings: dict[str, list[_NonEmptyList]] = {}
    aliases: dict[_NonEmptyStr, _NonEmptyStr] = {}
    ending: list[_NonEmptyStr] = []


class _FrozenSchema(BaseModel):
    """How a header refers to frozen weights that are stored in another file."""

    model_config = ConfigDict(defer_build=True)
    digest: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    names: _NonEmptyList


class _FrozenHeaderSchema(BaseModel):
    """The header of a model or checkpoint that leaves out frozen weights."""

    model_config = ConfigDict(defer_build=True)
    frozen: _FrozenSchema


def validate_header(header: RawConfig, path: Path) -> None:
    """Check the types in a header. Its checksum shows only that it is as it was written."""
    _validate_schema(_HeaderSchema, header, path)


def validate_inventory(inventory: RawConfig, path: Path) -> None:
    """Check the types in the stored state of a head's tokenizer."""
    _validate_schema(_InventorySchema, inventory, path)


def validate_frozen_reference(header: RawConfig, path: Path) -> None:
    """Check a header's `frozen`, part of which goes into a file's name."""
    _validate_schema(_FrozenHeaderSchema, header, path)


def _validate_schema(schema: type[BaseModel], document: RawConfig, path: Path) -> None:
    try:
        schema.model_validate(document, strict=True)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise SonantError(
            f"{path} is damaged: '{key}' is missing from its header, or has a wrong value. "
            "Copy the file again."
        ) from None


def is_quantized(tensor: Tensor) -> bool:
    """Return whether a parameter or buffer holds 8-bit weights, which no training changes."""
    return tensor.dtype in (torch.int8, torch.uint8)


@contextmanager
def limit_model_size(weights: Collection[Tensor]) -> Iterator[None]:
    """Stop building a network as soon as it is far larger than the weights that are to fill it.

    A header of a few bytes could otherwise ask for any amount of time and memory. There is room
    for parameters that are made and then replaced, as tied ones are. Quantised weights count as
    parameters even if they are buffers. The limit holds only in this thread, and PyTorch has the
    hooks that enforce it only while the block runs.
    """
    tensors_left = 3 * len(weights) + _EXTRA_TENSORS
    values_left = 3 * sum(tensor.numel() for tensor in weights) + _EXTRA_VALUES
    thread = threading.current_thread()

    def count(module: nn.Module, name: str, param: Any) -> None:
        """PyTorch calls this before it initialises a parameter, so its memory is not yet in use."""
        nonlocal tensors_left, values_left
        if threading.current_thread() is thread:
            tensors_left -= 1
            values_left -= param.numel()
            if min(tensors_left, values_left) < 0:
                raise RuntimeError("they describe a larger network")

    def count_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if buffer is not None and is_quantized(buffer):
            count(module, name, buffer)

    with (
        _SIZE_LIMIT_LOCK,
        nn.modules.module.register_module_parameter_registration_hook(count),
        nn.modules.module.register_module_buffer_registration_hook(count_buffer),
    ):
        yield


def redact_paths(settings: Any) -> Any:
    """Return a copy of the settings with each path cut to `NAME#TAG`, for storing in a model.

    A model has taken all that it needs from the files that its settings name. A path matters again
    only when a new run starts from the model, to tell whether it names the same file. The tag is a
    short hash of the path, by which `restore_paths` can find it again in a recipe.
    """
    settings = _map_strings(settings, _redact_path)
    # The comments of an architecture file go too, since they often say where it came from.
    for part in (settings.get("frontend"), settings.get("encoder")):
        if isinstance(part, dict) and part.get("kind") == "arch" and part.get("lines"):
            part["lines"] = [line.partition("#")[0] for line in part["lines"]]
    return settings


def restore_paths(settings: Any, recipe: Any) -> Any:
    """Return a copy of the settings with each redacted path that `recipe` names put back."""
    paths: dict[str, str] = {}
    _map_strings(recipe, lambda key, value: paths.setdefault(_redact_path(key, value), value))

    def restore(key: str, value: str) -> str:
        return paths.get(_redact_path(key, value), value) if _PATH_TAG.search(value) else value

    return _map_strings(settings, restore)


def has_redacted_paths(settings: Any) -> bool:
    """Return whether any string in the settings ends in the tag that `redact_paths` adds."""
    return bool(settings != _map_strings(settings, lambda _, value: _PATH_TAG.sub("", value)))


def _redact_path(key: str, value: str) -> str:
    prefix = HF_PREFIX if value.startswith(HF_PREFIX) else ""
    path = os.path.expanduser(value.removeprefix(prefix))
    *folders, name = re.split(r"[/\\]", path.rstrip("/\\"))
    # The last two tests are for a plug-in's keys, and for a folder in place of a name on the hub.
    is_path = (key in _PATH_KEYS and not prefix) or os.path.isabs(path) or os.path.exists(path)
    if not (folders and is_path):
        return value
    tag = hashlib.sha256(path.encode(errors="surrogatepass")).hexdigest()[:6]
    return prefix + (name if _PATH_TAG.search(name) else f"{name}#{tag}")


def _map_strings(document: Any, change: Callable[[str, str], str]) -> Any:
    """Return a copy of nested dicts and lists, with `change(key, value)` for each string value."""
    if isinstance(document, list | tuple):
        return [_map_strings(item, change) for item in document]
    if not isinstance(document, dict):
        return document
    return {
        key: change(key, value)
        if isinstance(value, str) and key not in _PUNCTUATION_KEYS
        else _map_strings(value, change)
        for key, value in document.items()
    }
