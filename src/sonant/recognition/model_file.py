"""The self-contained model file."""

import os
from pathlib import Path

import torch

import sonant
from sonant.errors import SonantError
from sonant.model.model import Model, ModelSettings
from sonant.settings import SettingError
from sonant.storage import FileFormat

MODEL_FORMAT = FileFormat("model", version=1)


def save_model(model: Model, path: Path, head: str | None = None) -> None:
    """`head`, if given, becomes the head that the saved model transcribes with."""
    settings = model.settings.dump()
    settings["decode"]["head"] = head or settings["decode"]["head"]
    header = {
        "written_by": sonant.__version__,
        "settings": settings,
        "inventories": model.inventories,
    }
    MODEL_FORMAT.write(path, header, model.state_dict())


def load_model(source: str | os.PathLike[str]) -> Model:
    """Open a model file, or a run folder's best model, in evaluation mode."""
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / "model.sonant").exists():
            is_run = (path / "run.json").exists()
            cure = f"Train further: sonant resume {path}" if is_run else "Name a run folder."
            raise SonantError(f"{path} holds no model.sonant. {cure}")
        path /= "model.sonant"
    elif not path.exists():
        raise SonantError(f"{path} does not exist. Name a run folder or a .sonant file.")
    header, weights = MODEL_FORMAT.read(path)
    try:
        with torch.random.fork_rng(devices=[]):
            model = Model(ModelSettings.parse(header["settings"]), header["inventories"])
        model.load_state_dict(weights)
    except SettingError as error:
        raise SonantError(f"{path}: {error}") from None
    except (KeyError, RuntimeError) as error:
        raise SonantError(
            f"{path}: its weights do not fit its settings ({error}). If it uses a plug-in, "
            "pass the version that it was trained with; otherwise copy the file again."
        ) from None
    return model.eval()
