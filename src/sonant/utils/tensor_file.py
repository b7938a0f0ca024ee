"""The file format of models and checkpoints: safetensors with a JSON header, and no pickle."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sonant.utils.errors import SonantError
from sonant.utils.files import atomic_write

_FIRST_VERSION_WITH_CHECKSUM = 2


@dataclass(frozen=True)
class TensorFileFormat:
    """Reads and writes one type of file, such as `model` or `checkpoint`, up to a given version."""

    name: str
    version: int

    def write(self, path: Path, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Write a header and tensors atomically, with the format's name, version and checksum."""
        # The checksum is of the header as it will be read, with every key a string.
        versioned = {**header, "format": self.name, "version": self.version}
        full_header = json.loads(json.dumps(versioned))
        # Cloning separates tensors that share memory, which safetensors refuses to store.
        stored = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
        text = json.dumps(full_header | {"checksum": _checksum(full_header, stored)})
        atomic_write(path, save(stored, {"sonant": text}))

    def read(self, path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Verify a file and return its header, which includes its `version`, and its tensors."""
        try:
            with safe_open(path, framework="pt") as file:
                header = json.loads((file.metadata() or {})["sonant"])
                # Cloning lets go of the mapped file, which a running trainer may replace.
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            name, version = header["format"], header["version"]
            needs_checksum = _FIRST_VERSION_WITH_CHECKSUM <= version <= self.version
        except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError):
            raise SonantError(
                f"{path} is not a sonant {self.name} file, or it is damaged. "
                "Check the path, or copy the file again."
            ) from None
        checksum = header.pop("checksum", None)
        if (needs_checksum or checksum is not None) and checksum != _checksum(header, tensors):
            raise SonantError(
                f"{path} is damaged: its contents do not match its checksum. "
                "Copy the file again, or restore it from a backup."
            )
        if name != self.name:
            raise SonantError(f"{path} is a {name}, not a {self.name}. Name its run folder.")
        if version > self.version:
            raise SonantError(
                f"{path} has format version {version}, and this sonant reads up to "
                f"{self.version}. Upgrade sonant."
            )
        return header, tensors


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """Compute a CRC-32 of the header and of each tensor's name, dtype, shape and values.

    It guards against accidents only, and is several times faster than a cryptographic hash.
    """
    crc = zlib.crc32(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode(), crc)
        if tensor.numel():
            # A dimension of size 1 may have any stride, which `view` would refuse.
            values = tensor.as_strided((tensor.numel(),), (1,))
            crc = zlib.crc32(values.view(torch.uint8).numpy().data, crc)
    return f"crc32:{crc:08x}"
