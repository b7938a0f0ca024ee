"""No export gives away a path or a sentence, even if the model file holds them."""

import sys
from dataclasses import replace

import pytest
import torch

import sonant
from sonant.lm.ngram import NgramSettings, train_ngram
from sonant.model.file_format import MODEL_FORMAT
from sonant.model.io import load_model
from tests.exporting.test_onnx_model import make_model
from tests.helpers import ROOT, tiny_pretrained, write_text

SENTENCE, CORRECTION = "the witness lives upriver", "she named the informant"


def write_as_version_1(model, path, folder):
    """Models of format version 1 kept their paths, corrections and n-grams."""
    lesson = {"audio": str(folder / "taught.flac"), "text": CORRECTION}
    header = {"settings": model.settings.dump(), "inventories": model.inventories}
    tensors = dict(model.state_dict())
    lm = train_ngram([SENTENCE.split()] * 3, NgramSettings()).model
    tensors |= {f"lm/{key}": torch.from_numpy(array) for key, array in lm.to_arrays().items()}
    replace(MODEL_FORMAT, version=1).write(
        path, header | {"origins": {"lessons": [lesson]}}, tensors
    )
    assert b"upriver" in path.read_bytes()
    return path


def assert_nothing_private(out):
    content = b"".join(path.read_bytes() for path in out.iterdir())
    for secret in ("confidential", out.parent, ROOT, sys.prefix, "upriver", "informant"):
        assert str(secret).encode() not in content


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "confidential").mkdir()
    return tmp_path / "confidential"


@pytest.mark.parametrize("int8", [False, True])
def test_onnx_graphs_and_their_parts(folder, tmp_path, int8):
    layers = write_text(folder / "net.arch", f"# From {folder}/notes", "RO 1 0 3 2", "L NFEAT 16")
    head = {"kind": "attention", "init_lm": str(folder / "lm.sonant"), "decoder": {"width": 16}}
    model = make_model(encoder={"kind": "arch", "file": str(layers), "lines": ()}, head=head)
    path = write_as_version_1(model, folder / "model.sonant", folder)
    assert len(sonant.export(path, tmp_path / "out/model.onnx", int8=int8)) == 3
    assert_nothing_private(tmp_path / "out")


def test_a_folder_for_transformers(folder, tmp_path):
    tiny_pretrained(folder)
    path = write_as_version_1(load_model(f"hf:{folder}"), folder / "model.sonant", folder)
    sonant.export(path, tmp_path / "out", format="hf")
    assert_nothing_private(tmp_path / "out")
