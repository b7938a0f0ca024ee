"""`sonant.export`."""

from pathlib import Path
from typing import Literal

import torch

from sonant.console import log
from sonant.errors import SonantError, suggest
from sonant.files import Location, Locations, refuse_to_replace
from sonant.locking import locked
from sonant.plugins import load_plugins
from sonant.recognition.exporting.hub_folder import write_hub_folder
from sonant.recognition.exporting.onnx_files import write_onnx
from sonant.recognition.model_file import load_model

_FORMATS = "onnx", "hf"


def export(
    model: Location,
    out: Location,
    *,
    format: Literal["onnx", "hf"] = "onnx",
    head: str | None = None,
    int8: bool = False,
    chunk_seconds: float | None = None,
    plugins: Locations = (),
) -> list[Path]:
    """Write a model as ONNX or as a folder for `transformers`, and return the paths, `out` first.

    A transducer or attention head has further graphs, which are written beside `out`. A model that
    streams hears `chunk_seconds` at a time, or with 0 whole utterances. The result is checked
    against PyTorch before it is written, and never replaces a file.
    """
    if format not in _FORMATS:
        raise SonantError(f"There is no format '{format}'. {suggest(format, _FORMATS)}")
    if int8 and format == "hf":
        raise SonantError("--int8 is for ONNX. Leave out it, or --format hf.")
    with locked(path := Path(out).expanduser()):
        refuse_to_replace(path)
        load_plugins(plugins)
        network = load_model(model)
        network.decode_in_chunks(chunk_seconds)
        own = network.text_head(head)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            if format == "hf":
                paths = write_hub_folder(network, own, path)
            else:
                paths = write_onnx(network, own, path, int8)
    if network.lm or network.neural_lms or network.lexicon or own.units.are_phones:
        log.warning("No LM or lexicon is exported, so expect the units that the head hears.")
    return paths
