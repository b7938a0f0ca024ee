"""The file format of models and checkpoints: safetensors with a JSON header, and no pickle."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, TensorSpec, safe_open
from torch import Tensor

from sonant.utils.errors import SonantError
from sonant.utils.files import atomic_open

_FIRST_VERSION_WITH_CHECKSUM = 2


@dataclass(frozen=True)
class TensorFileFormat:
    """Reads and writes one type of file, such as `model` or `checkpoint`, up to a given version."""

    name: str
    version: int

    def write(self, path: Path, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Write a header and tensors atomically, with the format's name, version and checksum."""
        # With a large lexicon, encoding the header takes most of the time, so it is done once.
        text = json.dumps({**header, "format": self.name, "version": self.version})
        stored = {key: value.detach().cpu() for key, value in tensors.items()}
        text = f'{text.removesuffix("}")}, "checksum": "{_checksum(text, stored)}"}}'
        with atomic_open(path) as file:
            _write_safetensors(file, stored, {"sonant": text})

    def read(self, path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Verify a file and return its header, which includes its `version`, and its tensors."""
        with self._open(path) as file:
            header = _parse_header(file)
            tensors = {key: _read_tensor(file, key) for key in file.keys()}  # noqa: SIM118
            name, version = header["format"], header["version"]
            needs_checksum = _FIRST_VERSION_WITH_CHECKSUM <= version <= self.version
        checksum = header.pop("checksum", None)
        has_checksum = needs_checksum or checksum is not None
        if has_checksum and checksum != _checksum(json.dumps(header), tensors):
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

    def read_header(self, path: Path) -> dict[str, Any]:
        """Return a file's header without reading its tensors, and so without verifying it."""
        with self._open(path) as file:
            return _parse_header(file)

    def read_tensors(self, path: Path, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield some tensors of a file of any type, with their names. Nothing is verified."""
        with self._open(path) as file:
            for name in names:
                yield name, _read_tensor(file, name)

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            # The pages of a memory-mapped file would double the memory that reading it takes.
            with safe_open(path, framework="pt", backend="pread") as file:
                yield file
        except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError):
            raise SonantError(
                f"{path} is not a sonant {self.name} file, or it is damaged. "
                "Check the path, or copy the file again."
            ) from None


def _parse_header(file: Any) -> dict[str, Any]:
    return {**json.loads((file.metadata() or {})["sonant"])}


def _read_tensor(file: Any, name: str) -> Tensor:
    """Read a tensor into memory that PyTorch has aligned, since rounding can depend on that."""
    return file.get_tensor(name).clone()


def _write_safetensors(
    file: BinaryIO, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> None:
    """Write the tensors straight from their memory.

    The library writes to an open file only by way of two copies, and refuses tied tensors.
    """
    # With the widest types first, every tensor is aligned to the size of its elements.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    index: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for name in names:
        tensor, end = tensors[name], start + tensors[name].nbytes
        dtype = str(tensor.dtype).removeprefix("torch.")
        spec = TensorSpec(dtype=dtype, shape=tensor.shape, data_ptr=0, data_len=tensor.nbytes)
        index[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(index, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(_raw_bytes(tensors[name]))


def _raw_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's values in row-major order. They are copied only if they are not so yet."""
    if not tensor.numel():
        return memoryview(b"")
    # A dimension of size 1 may have any stride, which `view` would refuse.
    values = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return values.view(torch.uint8).numpy().data


def _hashed_parts(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[bytes | memoryview]:
    for name, tensor in tensors:
        yield json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode()
        yield _raw_bytes(tensor)


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    """Compute a CRC-32 of the header's JSON and of each tensor's name, dtype, shape and values.

    It guards against accidents only, and is several times faster than a cryptographic hash.
    """
    crc = zlib.crc32(header.encode())
    for part in _hashed_parts(sorted(tensors.items())):
        crc = zlib.crc32(part, crc)
    return f"crc32:{crc:08x}"


def digest_tensors(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Compute the SHA-256 of each tensor's name, dtype, shape and values, in the order given."""
    digest = hashlib.sha256()
    for part in _hashed_parts(tensors):
        digest.update(part)
    return digest.hexdigest()
