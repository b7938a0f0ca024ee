"""Allocating the arrays that kernels work in."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from sonant.kernels.runtime.jit import Array

_Pool = defaultdict[tuple[int, ...], list[tuple[Tensor, weakref.ref[Array]]]]
"""For each shape: the memory of the arrays made so far, each with the array that last used it."""
_pool = ContextVar[_Pool | None]("pool", default=None)


def aligned_empty(*shape: int) -> Array:
    """Allocate an array that starts on a cache line, unlike NumPy's, so no vector straddles two."""
    return torch.empty(shape, dtype=torch.float32).numpy()


def temporary(*shape: int) -> Array:
    """Return an aligned array. Within `reusing_temporaries`, its memory may have had other uses."""
    if (pool := _pool.get()) is None:
        return aligned_empty(*shape)
    entries = pool[shape]
    free = [index for index, (_, user) in enumerate(entries) if user() is None]
    memory = entries.pop(free[-1])[0] if free else torch.empty(shape, dtype=torch.float32)
    array = memory.numpy()
    entries.append((memory, weakref.ref(array)))
    return array


@contextmanager
def reusing_temporaries() -> Iterator[None]:
    """Give the memory of a `temporary` to a later one, once nothing refers to the array.

    A recording of kernel calls keeps the memory of all their arguments. With this, it needs no more
    than the calls themselves would, and what it writes to is likely to be in the processor's cache.
    """
    token = _pool.set(defaultdict(list))
    try:
        yield
    finally:
        _pool.reset(token)
