"""Controlling the OpenMP runtime that PyTorch is linked to."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


@cache
def function(name: str) -> Any:
    """A C function of PyTorch's libraries, or None if it cannot be reached, as on Windows."""
    import torch

    try:
        # These calls are too short to let go of Python's lock, and then wait to get it back.
        return ctypes.PyDLL(torch._C.__file__)[name]
    except (OSError, AttributeError):
        return None


def set_threads(count: int) -> None:
    """Set how many threads PyTorch's operations use when the calling thread runs them.

    `torch.set_num_threads` would also change the default of every thread that starts later, and
    empty oneDNN's cache.
    """
    import torch

    if torch.get_num_threads() == count:  # A thread's first call also applies that default.
        return
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        if setter := function(name):
            setter(count)


@contextmanager
def single_threaded() -> Iterator[None]:
    """Run PyTorch's operations on the calling thread alone, for those too small to share out."""
    import torch

    before = torch.get_num_threads()
    set_threads(1)
    try:
        yield
    finally:
        set_threads(before)


class PassiveWaiting:
    """Until this is closed, OpenMP's threads sleep when they wait, instead of spinning.

    OMP_WAIT_POLICY is read only once, when PyTorch is imported. But the runtime also stops spinning
    whenever it has more threads than there are cores (see GOMP_SPINCOUNT in libgomp's manual), so
    this keeps a team of that many asleep.
    """

    def __init__(self, cores: int) -> None:
        self._started, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_team, args=[cores + 1], daemon=True)
        self._thread.start()
        self._started.wait()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _keep_team(self, size: int) -> None:
        """A team lasts as long as the thread that started it."""
        if start_team := function("GOMP_parallel"):
            start_team(function("omp_get_thread_num"), None, size, 0)  # Any harmless work will do.
        self._started.set()
        self._closed.wait()
