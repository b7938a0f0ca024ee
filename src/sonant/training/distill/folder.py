"""What a student's run folder holds beyond that of any other run, in its subfolder `distillation`.

The request is written first, and marks the folder as a student's. The manifests and the teacher's
scores follow, and from then on the run is like any other and no longer needs the teacher.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import yaml
from pydantic import BaseModel

from sonant.training.config.loader import Overrides, to_yaml
from sonant.training.run_dir import Run
from sonant.utils.errors import SonantError
from sonant.utils.files import atomic_write
from sonant.utils.settings import RawConfig

_Document = TypeVar("_Document", bound=BaseModel)


class Request(BaseModel):
    """The arguments of `sonant.distill`, with absolute paths."""

    version: Literal[1] = 1
    teacher: str
    audio: list[str]
    valid: list[str]
    reading: RawConfig
    """The reading options that differ from their defaults."""
    confidence: float
    preset: str | None
    config: str | None
    overrides: list[str]
    lm_text: list[str]
    lexicon: str | None
    seed: int | None
    budget: dict[str, int | float]
    """The student's `minutes`, `updates` or `epochs`, if any was given."""
    hardware: RawConfig
    """Those of `threads`, `workers`, `device` and `deterministic` that were given."""

    def differences(self, other: "Request") -> list[str]:
        """Name the arguments that differ, and that cannot change once the student is training."""
        names = [name for name in type(self).model_fields if name not in ("budget", "hardware")]
        return [name for name in names if getattr(self, name) != getattr(other, name)]


class Measurement(BaseModel):
    """A model's error rates on the validation data, in percent, with its size and speed."""

    utterances: int
    wer: float
    wer_interval: tuple[float, float]
    cer: float
    cer_interval: tuple[float, float]
    bytes: int
    speed: float
    """The seconds of audio that it transcribes in a second."""
    hardware: str


@dataclass(frozen=True)
class DistillationFolder:
    """Reads and writes the files of one student's run."""

    run: Run

    @property
    def data_path(self) -> Path:
        """The folder of the manifests that the student is trained and validated on."""
        return self.run.distillation_path / "data"

    @property
    def validation_path(self) -> Path:
        """The manifest on which both the teacher and the student are measured."""
        return self.data_path / "valid.jsonl"

    @property
    def is_training(self) -> bool:
        """Whether the labelling is over, and the trainer has taken the run folder."""
        return (self.run.path / "run.json").exists()

    def read_request(self) -> Request | None:
        """Return the request, or `None` if the folder holds no distillation."""
        path = self.run.distillation_path / "request.yaml"
        return self._read(path, Request) if os.path.exists(path) else None

    def write_request(self, request: Request) -> None:
        """Write the request."""
        atomic_write(self.run.distillation_path / "request.yaml", to_yaml(request.model_dump()))

    def read_teacher(self) -> Measurement:
        """Return the teacher's scores, size and speed."""
        return self._read(self.data_path / "teacher.json", Measurement)

    def write_teacher(self, measurement: Measurement) -> None:
        """Write the teacher's scores, size and speed."""
        atomic_write(self.data_path / "teacher.json", measurement.model_dump_json())

    def _read(self, path: Path, schema: type[_Document]) -> _Document:
        try:
            parse = json.loads if path.suffix == ".json" else yaml.safe_load
            return schema.model_validate(parse(path.read_bytes()))
        except (OSError, ValueError, RecursionError, yaml.YAMLError):
            raise SonantError(
                f"{path} is missing, damaged or from a newer sonant. Restore it from a copy, or "
                "run sonant distill with another --out, which reuses the teacher's transcripts."
            ) from None


def overrides_as_text(overrides: Overrides) -> list[str]:
    """Return overrides in the command line's form, in which they can be stored and joined."""
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    plain = json.loads(json.dumps(dict(overrides), default=_to_json))
    texts = {key: yaml.safe_dump(plain[key], default_flow_style=True, width=1e9) for key in plain}
    return [f"{key}={text.strip().removesuffix('...').strip()}" for key, text in texts.items()]


def _to_json(value: object) -> object:
    """Convert a NumPy number or a path."""
    return value.item() if isinstance(value, np.generic) else str(value)
