"""The container of models and checkpoints: safetensors, with a JSON header and no pickle."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sonant.errors import SonantError
from sonant.files import write_atomically


@dataclass(frozen=True)
class FileFormat:
    name: str
    version: int

    def write(self, path: Path, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        text = json.dumps({"format": self.name, "version": self.version, **header})
        # Cloning parts tensors that share memory, which safetensors refuses to store.
        stored = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
        write_atomically(path, save(stored, {"sonant": text}))

    def read(self, path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        try:
            with safe_open(path, framework="pt") as file:
                header = json.loads((file.metadata() or {})["sonant"])
                # Cloning lets go of the mapped file, which a running trainer may replace.
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            name, is_newer = header["format"], header["version"] > self.version
        except (OSError, SafetensorError, KeyError, TypeError, ValueError):
            raise SonantError(
                f"{path} is not a sonant {self.name} file, or it is damaged. "
                "Check the path, or copy the file again."
            ) from None
        if name != self.name:
            raise SonantError(f"{path} is a {name}, not a {self.name}. Name its run folder.")
        if is_newer:
            raise SonantError(
                f"{path} has format version {header['version']}, and this sonant reads up to "
                f"{self.version}. Upgrade sonant."
            )
        return header, tensors
