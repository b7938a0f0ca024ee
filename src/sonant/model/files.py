"""Where a model's file is, and what it is stored as. `recognition.model_file` opens it whole."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from sonant.errors import SonantError
from sonant.storage import FileFormat

MODEL_FORMAT = FileFormat("model", version=2)
HUB_PREFIX = "hf:"


def _absolute(source: str) -> str:
    return source if source.startswith(HUB_PREFIX) else os.path.abspath(os.path.expanduser(source))


FileSetting = Annotated[str, AfterValidator(_absolute)]
"""A path in a recipe, which must mean the same when the run is resumed from another folder."""


def model_path(source: str | os.PathLike[str]) -> Path | None:
    """The file that `source` means, or `None` for a Hugging Face model."""
    if os.fspath(source).startswith(HUB_PREFIX):
        return None
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / "model.sonant").exists():
            is_run = (path / "run.json").exists()
            cure = f"Train further: sonant resume {path}" if is_run else "Name a run folder."
            if (path / "config.json").exists():
                cure = f"If it is a Hugging Face model, write {HUB_PREFIX}{path}"
            raise SonantError(f"{path} holds no model.sonant. {cure}")
        path /= "model.sonant"
    elif not path.exists():
        raise SonantError(f"{path} does not exist. Name a run folder or a .sonant file.")
    return path
