"""Compiled loops on as many threads as PyTorch has.

Where both use OpenMP, they use the same threads. Python's own would have to compete with those,
which spin while they wait.
"""

import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

from sonant.kernels.compiling import OPTIONS

in_parallel = numba.njit(cache=True, parallel=True, **OPTIONS)
_one_at_a_time = threading.Lock()  # Without OpenMP, numba aborts if two threads start loops.
_told = threading.local()  # numba keeps a number for each thread, and is slow to take it.


def run(loops: Callable[..., None], *given: Any) -> None:
    """They are given each tensor's own memory, so gradients must be off."""
    arrays = [one.numpy() if isinstance(one, torch.Tensor) else one for one in given]
    with _one_at_a_time:
        if (threads := torch.get_num_threads()) != getattr(_told, "threads", 0):
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            torch.set_num_threads(threads)  # Starting numba's can change OpenMP's number.
            _told.threads = threads
        loops(*arrays)
