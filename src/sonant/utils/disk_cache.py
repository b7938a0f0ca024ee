"""An on-disk cache of NumPy arrays that are slow to build. Entries are memory-mapped on loading."""

import hashlib
import json
import os
import threading
import zlib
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
_RESERVE_FRACTION = 0.05  # Each eviction frees this much of a store's limit for new entries.
_HEADER_BYTES = 512  # An entry is at most this much larger than its arrays.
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


def save_arrays(key: str, arrays: Arrays, subfolder: str = "", sync: bool = True) -> bool:
    """Cache one-dimensional arrays under `key`. If that fails, only warn, and return `False`.

    The least recently used entries are evicted, except in a `subfolder`. Only its owner may read a
    subfolder. `sync` is as for `atomic_open`.
    """
    try:
        path = _entry_path(key, subfolder)
        if subfolder:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
        _write_entry(path, arrays, sync)
        entries = () if subfolder else path.parent.glob("*.arrays")
        for stale in sorted(entries, key=lambda entry: -entry.stat().st_mtime)[_MAX_ENTRIES:]:
            stale.unlink()
    except (SonantError, OSError) as error:
        log.warning("%s Nothing was cached; SONANT_CACHE can name another folder.", error)
        return False
    return True


class BoundedStore:
    """A subfolder of the cache with many entries and a size limit. Threads can share it.

    To make room, it evicts the entries that were least recently used, but none that this instance
    has used. Entries have a checksum, and a damaged one counts as missing.
    """

    def __init__(self, subfolder: str, max_bytes: int) -> None:
        self._subfolder, self._max_bytes = subfolder, max_bytes
        self._lock = threading.Lock()
        self._used_bytes = self._free_bytes = 0
        self._can_write = True

    def load(self, key: str) -> Arrays:
        """Return the arrays that are stored under `key`, or an empty mapping."""
        entry = dict(load_arrays(key, self._subfolder))
        if not np.array_equal(entry.pop("checksum", ()), _checksum(entry)):
            return {}
        with self._lock:
            self._used_bytes += _stored_bytes(entry)
        return entry

    def save(self, key: str, arrays: Arrays) -> None:
        """Store one-dimensional arrays if there is room. If that fails, warn and store no more."""
        size, entry = _stored_bytes(arrays), {**arrays, "checksum": _checksum(arrays)}
        reserve = max(size, int(_RESERVE_FRACTION * self._max_bytes))
        with self._lock:
            if not self._can_write or self._used_bytes + reserve > self._max_bytes:
                return
            if size > self._free_bytes:
                self._trim(self._max_bytes - reserve)
                self._free_bytes = reserve
            self._used_bytes, self._free_bytes = self._used_bytes + size, self._free_bytes - size
            self._can_write = save_arrays(key, entry, self._subfolder, sync=False)

    def _trim(self, max_bytes: int) -> None:
        """Evict the least recently used entries, until the rest fit in `max_bytes`."""
        entries = []
        for path in (cache_dir() / self._subfolder).glob("*.arrays"):
            with suppress(OSError):  # Another process may be evicting too.
                entries.append((path.stat(), path))
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            max_bytes -= status.st_size
            if max_bytes < 0:
                with suppress(OSError):
                    path.unlink()


def _stored_bytes(arrays: Arrays) -> int:
    return _HEADER_BYTES + sum(array.nbytes for array in arrays.values())


def _checksum(arrays: Arrays) -> NDArray[np.int64]:
    checksum = 0
    for name, array in arrays.items():
        checksum = zlib.crc32(array.data, zlib.crc32(f"{name} {array.dtype}".encode(), checksum))
    return np.array([checksum], np.int64)


def _entry_path(key: str, subfolder: str) -> Path:
    return cache_dir() / subfolder / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.arrays"


def _write_entry(path: Path, arrays: Arrays, sync: bool) -> None:
    """Write a line of JSON with each array's dtype and length, and then the aligned arrays."""
    with atomic_open(path, sync) as file:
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
