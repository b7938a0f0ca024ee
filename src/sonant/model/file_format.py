"""Where a model's file is, and what it is stored as. `recognition.model_file` opens it whole.

Checks on a model file's header. Its checksum shows only that it is as it was written.

Keeping the paths of the user's machine out of the settings that a model file holds.

A model has taken all that it needs from the files that its settings name. A path matters again
only when a new run starts from the model, to tell whether it names the same file. So each is stored
as the file's name and a short tag, which the recipe that had the path can turn back into it.

What a model was trained on and what it scored. Every model file holds one such record.
"""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor, nn

from sonant.corpus.hashing import AudioHashes
from sonant.text.scoring import ErrorRates
from sonant.utils.confidence_intervals import format_interval
from sonant.utils.errors import SonantError
from sonant.utils.settings import RawConfig, Settings
from sonant.utils.tensor_file import TensorFileFormat

MODEL_FORMAT = TensorFileFormat("model", version=2)
HF_PREFIX = "hf:"


def _to_absolute(source: str) -> str:
    return source if source.startswith(HF_PREFIX) else os.path.abspath(os.path.expanduser(source))


AbsolutePath = Annotated[str, AfterValidator(_to_absolute)]
"""A path in a recipe, which must mean the same when the run is resumed from another folder."""


def find_model_file(source: str | os.PathLike[str]) -> Path | None:
    """The file that `source` means, or `None` for a Hugging Face model."""
    if os.fspath(source).startswith(HF_PREFIX):
        return None
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / "model.sonant").exists():
            is_run = (path / "run.json").exists()
            cure = f"Train further: sonant resume {path}" if is_run else "Name a run folder."
            if (path / "config.json").exists():
                cure = f"If it is a Hugging Face model, write {HF_PREFIX}{path}"
            raise SonantError(f"{path} holds no model.sonant. {cure}")
        path /= "model.sonant"
    elif not path.exists():
        raise SonantError(f"{path} does not exist. Name a run folder or a .sonant file.")
    return path


_NonEmptyStr = Annotated[str, Field(min_length=1)]
_EXTRA_TENSORS, _EXTRA_VALUES = 200, 1_000_000


class _InventorySchema(BaseModel):
    """The keys that the built-in units store. A plug-in may have others."""

    model_config = ConfigDict(defer_build=True)
    symbols: list[_NonEmptyStr] = []
    lexicon: dict[_NonEmptyStr, Annotated[list[_NonEmptyStr], Field(min_length=1)]] = {}
    guessed: dict[_NonEmptyStr, _NonEmptyStr] = {}
    spellings: dict[str, list[Annotated[list[_NonEmptyStr], Field(min_length=1)]]] = {}
    aliases: dict[_NonEmptyStr, _NonEmptyStr] = {}
    ending: list[_NonEmptyStr] = []


class _HeaderSchema(BaseModel):
    model_config = ConfigDict(defer_build=True)
    written_by: Annotated[str, Field(max_length=100)] = ""
    settings: RawConfig
    inventories: dict[str, RawConfig]
    lexicon: dict[_NonEmptyStr, list[str]] | None = None
    neural_lms: list[RawConfig] = []
    origins: RawConfig | None = None


def validate_header(header: RawConfig, path: Path) -> None:
    """Check the types of all that settings do not check for themselves."""
    _validate_schema(_HeaderSchema, header, path)


def validate_inventory(inventory: RawConfig, path: Path) -> None:
    """The same for the inventory of a head that writes text."""
    _validate_schema(_InventorySchema, inventory, path)


def _validate_schema(shape: type[BaseModel], document: RawConfig, path: Path) -> None:
    try:
        shape.model_validate(document, strict=True)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise SonantError(
            f"{path} is damaged: '{key}' is missing from its header, or has a wrong value. "
            "Copy the file again."
        ) from None


@dataclass
class _ParameterBudget:
    tensors: int
    values: int


_parameter_budget: ContextVar[_ParameterBudget | None] = ContextVar("allowance", default=None)


@contextmanager
def limit_model_size(weights: Collection[Tensor]) -> Iterator[None]:
    """Stop building a network as soon as it is far larger than the weights that are to fill it.

    A header of a few bytes could otherwise ask for any amount of time and memory. There is room
    for parameters that are made and then replaced, as tied ones are.
    """
    values = sum(tensor.numel() for tensor in weights)
    allowance = _ParameterBudget(3 * len(weights) + _EXTRA_TENSORS, 3 * values + _EXTRA_VALUES)
    token = _parameter_budget.set(allowance)
    try:
        yield
    finally:
        _parameter_budget.reset(token)


def _count_parameter(module: nn.Module, name: str, parameter: Any) -> None:
    """PyTorch calls this before it initialises a parameter, so its memory is not yet in use."""
    if allowance := _parameter_budget.get():
        allowance.tensors -= 1
        allowance.values -= parameter.numel()
        if min(allowance.tensors, allowance.values) < 0:
            raise RuntimeError("they describe a larger network")


nn.modules.module.register_module_parameter_registration_hook(_count_parameter)


_PATH_KEYS = ("file", "init_lm", "lexicon", "lm", "name", "vectors")
_PUNCTUATION_KEYS = ("initial_marks", "final_marks", "separators")  # They may begin with a slash.
_PATH_TAG = re.compile(r"#[0-9a-f]{6}$")
_PATH_SEPARATOR = re.compile(r"[/\\]")


def redact_paths(settings: Any) -> Any:
    """The comments of an architecture file go too, since they often say where it came from."""
    settings = _map_strings(settings, _redact_path)
    for part in (settings.get("frontend"), settings.get("encoder")):
        if isinstance(part, dict) and part.get("kind") == "arch" and part.get("lines"):
            part["lines"] = [line.partition("#")[0] for line in part["lines"]]
    return settings


def restore_paths(settings: Any, recipe: Any) -> Any:
    """`settings` with those of the paths back that `recipe` also names."""
    paths: dict[str, str] = {}
    _map_strings(recipe, lambda key, value: paths.setdefault(_redact_path(key, value), value))

    def restored(key: str, value: str) -> str:
        return paths.get(_redact_path(key, value), value) if _PATH_TAG.search(value) else value

    return _map_strings(settings, restored)


def has_redacted_paths(settings: Any) -> bool:
    return bool(settings != _map_strings(settings, lambda _, value: _PATH_TAG.sub("", value)))


def _redact_path(key: str, value: str) -> str:
    prefix = HF_PREFIX if value.startswith(HF_PREFIX) else ""
    path = os.path.expanduser(value.removeprefix(prefix))
    *folders, name = _PATH_SEPARATOR.split(path.rstrip("/\\"))
    # The last two tests are for a plug-in's keys, and for a folder in place of a name on the hub.
    is_path = (key in _PATH_KEYS and not prefix) or os.path.isabs(path) or os.path.exists(path)
    if not (folders and is_path):
        return value
    tag = hashlib.sha256(path.encode(errors="surrogatepass")).hexdigest()[:6]
    return prefix + (name if _PATH_TAG.search(name) else f"{name}#{tag}")


def _map_strings(document: Any, change: Callable[[str, str], str]) -> Any:
    """With `change` applied to each key that holds a string."""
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


_HASH_FIELDS = ("trained", "inherited", "validated", "known_sentences")


class RecordedScore(Settings):
    """Rates are in percent."""

    data: str
    """What was scored, such as "new sentences from 3 new speakers"."""
    utterances: int
    wer: float
    wer_interval: tuple[float, float]
    cer: float | None
    """`None` if the "words" are phones."""
    cer_interval: tuple[float, float] | None

    @classmethod
    def from_scores(cls, data: str, scores: ErrorRates, is_phones: bool = False) -> Self:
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
        return (
            f"{rates} on {self.utterances:,} utterance{'s' * (self.utterances != 1)}: {self.data}"
        )


@dataclass(frozen=True)
class TrainingRecord:
    """Hashes of audio only. A hash of a transcript would let anyone confirm a guess at it."""

    trained: AudioHashes = field(default_factory=AudioHashes)
    """The transcribed audio that its run, or a later adaptation, learned from."""
    inherited: AudioHashes = field(default_factory=AudioHashes)
    """The same for the models that its run started from."""
    validated: AudioHashes = field(default_factory=AudioHashes)
    """What selected it, or tuned its search."""
    known_sentences: AudioHashes = field(default_factory=AudioHashes)
    """Held-out readings of sentences that it was trained on."""
    scores: tuple[RecordedScore, ...] = ()

    @property
    def all_trained(self) -> AudioHashes:
        """All that has gone into its weights."""
        return self.trained | self.inherited

    def with_trained(self, more: AudioHashes) -> Self:
        """The old scores are those of other weights, and so are dropped."""
        validated = self.validated.without(more)
        return replace(self, trained=self.trained | more, validated=validated, scores=())

    def dump(self) -> tuple[RawConfig, dict[str, torch.Tensor]]:
        header = {"scores": [score.dump() for score in self.scores]}
        return header, {name: torch.from_numpy(getattr(self, name).rows) for name in _HASH_FIELDS}

    @classmethod
    def parse(cls, header: RawConfig, tensors: Mapping[str, torch.Tensor]) -> Self:
        rows = {
            name: tensors[name].numpy().astype(np.int64).reshape(-1, 4) for name in _HASH_FIELDS
        }
        scores = tuple(RecordedScore.parse(score) for score in header["scores"])
        return cls(scores=scores, **{name: AudioHashes(rows[name]) for name in _HASH_FIELDS})
