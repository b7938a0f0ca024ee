"""Loading model files whose headers are malformed or abbreviated."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch import nn

from sonant.model.file_format import MODEL_FORMAT, limit_model_size
from sonant.model.io import load_model, read_model_info
from sonant.utils.errors import SonantError


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("inventories", "x"),
        ("inventories.ctc", 0.5),
        ("inventories.ctc.symbols", True),
        ("inventories.ctc.symbols", [None, {}]),
        ("inventories.ctc.lexicon.cad", []),
        ("inventories.ctc.guessed", "x"),
        ("inventories.ctc.guessed.bad", ""),
        ("neural_lms", [0.5]),
        ("settings", None),
        ("settings.encoder.layers", 10**9),
        ("settings.encoder.width", 16_000),
        ("settings.encoder.width", 10**30),
    ],
)
def test_a_header_with_a_wrong_value_is_refused_quickly(tmp_path, key, value):
    header, tensors = MODEL_FORMAT.read(Path(__file__).parents[1] / "fixtures/phones-v1.sonant")
    *parents, last = key.split(".")
    functools.reduce(dict.get, parents, header)[last] = value
    MODEL_FORMAT.write(path := tmp_path / "model.sonant", header, tensors)
    with pytest.raises(SonantError, match=r"model\.sonant.* [Cc]opy the file again"):
        load_model(path)


@pytest.mark.parametrize("frontend", ["logmel", {"normalise": "bins"}])
def test_settings_in_a_header_may_be_as_short_as_in_a_recipe(tmp_path, frontend):
    header, tensors = MODEL_FORMAT.read(Path(__file__).parents[1] / "fixtures/phones-v1.sonant")
    header["settings"]["frontend"] = frontend
    MODEL_FORMAT.write(path := tmp_path / "model.sonant", header, tensors)
    assert list(read_model_info(path).heads) == list(header["settings"]["heads"])


def test_the_size_limit_holds_only_in_its_block_and_thread_and_leaves_no_hook():
    with limit_model_size([]):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(nn.Linear, 1100, 1000).result()
        with pytest.raises(RuntimeError, match="larger network"):
            nn.Linear(1100, 1000)
    hooks = nn.modules.module._global_parameter_registration_hooks.values()
    assert not [hook for hook in hooks if hook.__module__.startswith("sonant")]
