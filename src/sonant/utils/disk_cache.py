"""Arrays that are slow to make, kept between commands and mapped into memory."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_dir

from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import atomic_open

Arrays = Mapping[str, NDArray[Any]]
_T = TypeVar("_T")

_MAX_ENTRIES = 12
_ALIGNMENT_BYTES = 64
_CORRUPTION_ERRORS = OSError, ValueError, LookupError, TypeError


def cache_dir() -> Path:
    return Path(os.environ.get("SONANT_CACHE") or user_cache_dir("sonant", appauthor=False))


def load_or_build(key: str, make: Callable[[], Arrays], use: Callable[[Arrays], _T]) -> _T:
    """`use(make())`, where `key` names all that `make` depends on. An entry that is damaged, or
    at which `use` raises `ValueError`, is made again."""
    with suppress(*_CORRUPTION_ERRORS):
        if arrays := load_arrays(key):
            return use(arrays)
    save_arrays(key, arrays := make())
    return use(arrays)


def load_arrays(key: str, shelf: str = "") -> Arrays:
    """Nothing, if it is not there or is damaged."""
    with suppress(*_CORRUPTION_ERRORS):
        arrays = _mmap_entry(path := _entry_path(key, shelf))
        with suppress(OSError):
            path.touch()
        return arrays
    return {}


def save_arrays(key: str, arrays: Arrays, shelf: str = "") -> None:
    """Only the latest few entries stay, except on a `shelf`, where all do."""
    try:
        _write_entry(path := _entry_path(key, shelf), arrays)
        entries = () if shelf else path.parent.glob("*.arrays")
        for stale in sorted(entries, key=lambda one: -one.stat().st_mtime)[_MAX_ENTRIES:]:
            stale.unlink()
    except (SonantError, OSError) as error:
        log.warning("%s Nothing was cached; SONANT_CACHE can name another folder.", error)


def _entry_path(key: str, shelf: str) -> Path:
    return cache_dir() / shelf / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.arrays"


def _write_entry(path: Path, arrays: Arrays) -> None:
    """A line of JSON with each array's type and length, then the arrays."""
    with atomic_open(path) as file:
        index = {name: [array.dtype.str, len(array)] for name, array in arrays.items()}
        file.write(json.dumps(index).encode() + b"\n")
        for array in arrays.values():
            file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            file.write(array.data)


def _mmap_entry(path: Path) -> Arrays:
    with path.open("rb") as file:
        index, at = json.loads(file.readline(1 << 16)), file.tell()
        content = np.memmap(file, mode="c")  # Read-only arrays would be compiled for separately.
    arrays = {}
    for name, (kind, length) in dict(index).items():
        at += -at % _ALIGNMENT_BYTES
        arrays[name] = np.frombuffer(content, kind, length, at)
        at += arrays[name].nbytes
    return arrays
