"""`sonant.export`: writing a model as ONNX graphs, or as a Hugging Face `transformers` folder."""

from pathlib import Path
from typing import Literal

import torch

from sonant.exporting.hf import write_hf_model
from sonant.exporting.onnx_model import write_onnx
from sonant.model.io import load_model
from sonant.model.lora_linear import multiply_in_floats
from sonant.utils.console import log
from sonant.utils.errors import SonantError, suggest
from sonant.utils.files import StrPath, StrPaths, file_lock, require_new_path
from sonant.utils.plugins import load_plugins

_FORMATS = "onnx", "hf"


def export(
    model: StrPath,
    out: StrPath,
    *,
    format: Literal["onnx", "hf"] = "onnx",
    head: str | None = None,
    int8: bool = False,
    chunk_seconds: float | None = None,
    plugins: StrPaths = (),
) -> list[Path]:
    """Write a model as ONNX or as a folder for `transformers`, and return the paths, `out` first.

    A transducer or attention head has further graphs, which are written beside `out`. The graph of
    a streaming model takes `chunk_seconds` of audio at a time, or whole utterances if that is 0.
    The result is checked against PyTorch before it is written, and never replaces a file.
    """
    if format not in _FORMATS:
        raise SonantError(f"There is no format '{format}'. {suggest(format, _FORMATS)}")
    if int8 and format == "hf":
        raise SonantError("--int8 is for ONNX. Remove either it or --format hf.")
    path = Path(out).expanduser()
    with file_lock(path):
        require_new_path(path)
        load_plugins(plugins)
        network = load_model(model)
        multiply_in_floats(network)
        network.set_chunking(chunk_seconds)
        text_head = network.text_head(head)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # The checks then always use the same inputs.
            if format == "hf":
                paths = write_hf_model(network, text_head, path)
            else:
                paths = write_onnx(network, text_head, path, int8)
    if network.lm or network.neural_lms or network.lexicon or text_head.units.is_phonetic:
        log.warning("No LM or lexicon is exported, so expect the head's own tokens as output.")
    return paths
