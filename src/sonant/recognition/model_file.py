"""The self-contained model file."""

import os
from pathlib import Path

import torch

import sonant
from sonant.errors import SonantError
from sonant.lm.ngram import NgramModel
from sonant.model.model import Model, ModelSettings
from sonant.recognition import hub
from sonant.settings import Document, SettingError
from sonant.storage import FileFormat

MODEL_FORMAT = FileFormat("model", version=1)
_LM = "lm/"


def save_model(model: Model, path: Path, head: str | None = None, is_retuned: bool = False) -> None:
    """`head`, if given, becomes the head that the saved model transcribes with."""
    settings = model.settings.dump()
    settings["decode"]["head"] = head or settings["decode"]["head"]
    header: Document = {
        "written_by": sonant.__version__,
        "settings": settings,
        "inventories": model.inventories,
    }
    if is_retuned:  # Its run could not make it again.
        header["retuned"] = True
    tensors = dict(model.state_dict())
    if model.lexicon is not None:
        header["lexicon"] = model.lexicon
    if model.lm:
        tensors |= {_LM + key: torch.from_numpy(one) for key, one in model.lm.arrays().items()}
    MODEL_FORMAT.write(path, header, tensors)


def model_path(source: str | os.PathLike[str]) -> Path | None:
    """The file that `source` means, or `None` for a Hugging Face model."""
    if os.fspath(source).startswith(hub.PREFIX):
        return None
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / "model.sonant").exists():
            is_run = (path / "run.json").exists()
            cure = f"Train further: sonant resume {path}" if is_run else "Name a run folder."
            raise SonantError(f"{path} holds no model.sonant. {cure}")
        path /= "model.sonant"
    elif not path.exists():
        raise SonantError(f"{path} does not exist. Name a run folder or a .sonant file.")
    return path


def load_model(source: str | os.PathLike[str]) -> Model:
    """Open a model file, a run folder's best model or `hf:NAME`, in evaluation mode."""
    if not (path := model_path(source)):
        return hub.load_from_hub(os.fspath(source).removeprefix(hub.PREFIX))
    header, weights = MODEL_FORMAT.read(path)
    lm = {key[len(_LM) :]: weights.pop(key) for key in list(weights) if key.startswith(_LM)}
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
    try:
        model.lm = NgramModel.from_arrays({k: v.numpy() for k, v in lm.items()}) if lm else None
    except (ValueError, LookupError, TypeError):
        raise SonantError(f"{path}: its language model is damaged. Copy it again.") from None
    model.lexicon = header.get("lexicon")
    return model.eval()
