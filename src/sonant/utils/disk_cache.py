"""An on-disk cache of NumPy arrays that are slow to build. Entries are memory-mapped on loading."""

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
    """Return sonant's cache folder: `SONANT_CACHE`, or else the platform's default."""
    return Path(os.environ.get("SONANT_CACHE") or user_cache_dir("sonant", appauthor=False))


def load_or_build(key: str, build: Callable[[], Arrays], parse: Callable[[Arrays], _T]) -> _T:
    """Return `parse(build())`, with the result of `build` cached under `key`.

    The key must cover everything that `build` depends on. An entry is rebuilt if it is damaged, or
    if `parse` raises `ValueError` on it.
    """
    with suppress(*_CORRUPTION_ERRORS):
        if arrays := load_arrays(key):
            return parse(arrays)
    arrays = build()
    save_arrays(key, arrays)
    return parse(arrays)


def load_arrays(key: str, subfolder: str = "") -> Arrays:
    """Return the arrays cached under `key`, or an empty mapping if they are missing or damaged."""
    with suppress(*_CORRUPTION_ERRORS):
        path = _entry_path(key, subfolder)
        arrays = _mmap_entry(path)
        with suppress(OSError):
            path.touch()  # Eviction goes by the time of last use.
        return arrays
    return {}


def has_entry(key: str, subfolder: str = "") -> bool:
    """Return whether anything is cached under `key`, without reading it."""
    return os.path.isfile(_entry_path(key, subfolder))


def save_arrays(key: str, arrays: Arrays, subfolder: str = "") -> bool:
    """Cache one-dimensional arrays under `key`. If that fails, only warn, and return `False`.

    The least recently used entries are evicted, except in a `subfolder`, which is left to `trim`.
    Only its owner may read a subfolder.
    """
    try:
        path = _entry_path(key, subfolder)
        if subfolder:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
        _write_entry(path, arrays)
        entries = () if subfolder else path.parent.glob("*.arrays")
        for stale in sorted(entries, key=lambda entry: -entry.stat().st_mtime)[_MAX_ENTRIES:]:
            stale.unlink()
    except (SonantError, OSError) as error:
        log.warning("%s Nothing was cached; SONANT_CACHE can name another folder.", error)
        return False
    return True


def trim(subfolder: str, max_bytes: int) -> None:
    """Evict the least recently used entries of a subfolder, until the rest fit in `max_bytes`."""
    entries = []
    for path in (cache_dir() / subfolder).glob("*.arrays"):
        with suppress(OSError):  # Another process may be evicting too.
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        max_bytes -= status.st_size
        if max_bytes < 0:
            with suppress(OSError):
                path.unlink()


def _entry_path(key: str, subfolder: str) -> Path:
    return cache_dir() / subfolder / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.arrays"


def _write_entry(path: Path, arrays: Arrays) -> None:
    """Write a line of JSON with each array's dtype and length, and then the aligned arrays."""
    with atomic_open(path) as file:
        index = {name: [array.dtype.str, len(array)] for name, array in arrays.items()}
        file.write(json.dumps(index).encode() + b"\n")
        for array in arrays.values():
            file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            file.write(array.data)


def _mmap_entry(path: Path) -> Arrays:
    with path.open("rb") as file:
        index = json.loads(file.readline(1 << 16))
        offset = file.tell()
        content = np.memmap(file, mode="c")  # numba would recompile for read-only arrays.
    arrays = {}
    for name, (dtype, length) in dict(index).items():
        offset += -offset % _ALIGNMENT_BYTES
        arrays[name] = np.frombuffer(content, dtype, length, offset)
        offset += arrays[name].nbytes
    return arrays
