"""The self-contained model file."""

import os
from pathlib import Path

import torch

import sonant
from sonant.errors import SonantError
from sonant.lm.ngram import NgramModel
from sonant.model.files import HUB_PREFIX, MODEL_FORMAT, model_path
from sonant.model.heads.lm import lm_for
from sonant.model.model import Model, ModelSettings
from sonant.recognition import hub
from sonant.settings import Document, SettingError

_LM, _NEURAL_LM = "lm/", "neural_lm{}/"


def save_model(model: Model, path: Path, head: str | None = None, is_retuned: bool = False) -> None:
    """`head`, if given, becomes the head that the saved model transcribes with."""
    settings = model.settings.dump()
    if head:
        settings["decode"] |= {"head": head, "search": model.settings.search_for(head).dump()}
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
    if model.origins is not None:
        header["origins"] = model.origins
    if model.lm:
        tensors |= {_LM + key: torch.from_numpy(one) for key, one in model.lm.arrays().items()}
    for number, neural in enumerate(model.neural_lms):
        header.setdefault("neural_lms", []).append(neural.settings.dump())
        tensors |= neural.state_dict(prefix=_NEURAL_LM.format(number))
    MODEL_FORMAT.write(path, header, tensors)


def load_model(source: str | os.PathLike[str], needs_head: bool = True) -> Model:
    """Open a model file, a run folder's best model or `hf:NAME`, in evaluation mode. Unless it
    `needs_head`, the last may be a bare encoder."""
    if not (path := model_path(source)):
        return hub.load_from_hub(os.fspath(source).removeprefix(HUB_PREFIX), needs_head)
    header, weights = MODEL_FORMAT.read(path)

    def take(prefix: str) -> dict[str, torch.Tensor]:
        keys = [key for key in weights if key.startswith(prefix)]
        return {key.removeprefix(prefix): weights.pop(key) for key in keys}

    lm = take(_LM)
    try:
        with torch.random.fork_rng(devices=[]):
            model = Model(ModelSettings.parse(header["settings"]), header["inventories"])
        for number, settings in enumerate(header.get("neural_lms", ())):
            model.neural_lms.append(lm_for(model.text_head(), settings))
            model.neural_lms[-1].load_state_dict(take(_NEURAL_LM.format(number)))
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
    model.lexicon, model.origins = header.get("lexicon"), header.get("origins")
    return model.eval()
