from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sonant.model.file_format import MODEL_FORMAT
from sonant.utils.errors import SonantError

HEADER = {"letters": {1: "é"}, "score": 0.1}
TENSORS = {
    "weights": torch.arange(6.0).reshape(2, 3).T,
    "column": torch.arange(3.0).reshape(1, 3)[:, 1],
    "half": torch.ones(2, dtype=torch.bfloat16),
    "count": torch.tensor(3),
    "mask": torch.zeros(2, dtype=torch.bool),
    "empty": torch.zeros(0, 2),
}


def test_damage_to_any_byte_is_found(tmp_path):
    MODEL_FORMAT.write(path := tmp_path / "model.sonant", HEADER, TENSORS)
    header, tensors = MODEL_FORMAT.read(path)
    assert header == {"letters": {"1": "é"}, "score": 0.1, "format": "model", "version": 3}
    assert all(torch.equal(tensors[name], TENSORS[name]) for name in TENSORS)
    content = path.read_bytes()
    for offset in range(len(content)):
        for flipped in (2, 7):  # They turn version 3 into 1 and into 4.
            path.write_bytes(
                content[:offset] + bytes([content[offset] ^ flipped]) + content[offset + 1 :]
            )
            with pytest.raises(SonantError, match="damaged"):
                MODEL_FORMAT.read(path)


def test_the_library_reads_what_is_written_even_if_tensors_share_memory(tmp_path):
    tensors = TENSORS | {"tied": TENSORS["weights"], "bytes": torch.arange(-2, 1).to(torch.int8)}
    MODEL_FORMAT.write(path := tmp_path / "model.sonant", HEADER, tensors)
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)


def test_a_file_from_before_checksums_opens_and_tells_its_version():
    header, tensors = MODEL_FORMAT.read(Path(__file__).parents[1] / "fixtures/run-v1/model.sonant")
    assert header["version"] == 1
    assert tensors
