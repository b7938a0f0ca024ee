"""Keeping threads that work together on the same few cores."""

import os
import threading
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

_THREADS = Path("/proc/self/task")


def current_core(thread: int) -> int:
    """Where the thread with this native id last ran."""
    after_name = (_THREADS / str(thread) / "stat").read_bytes().rpartition(b")")[2]
    return int(after_name.split()[36])


class Confinement:
    """Restricts some Python threads, and all native threads such as OpenMP's, to certain cores.

    A thread that shares a core with another program waits milliseconds for its turn, and the rest
    of its team waits for it. On the same core, they hand over to each other in microseconds.
    """

    def __init__(self) -> None:
        self.cores: Set[int] = frozenset()
        """Empty while no thread is confined."""
        self._imposed: set[Set[int]] = set()
        self._batch_threads: set[int] = set()  # These had that policy already, and keep it.

    def imposed(self, cores: Set[int]) -> bool:
        """Whether a thread may have these cores from here, or from a parent that was confined."""
        return frozenset(cores) in self._imposed

    def apply(self, cores: Set[int], callers: Set[int], allowed: Set[int]) -> None:
        """Confine the Python threads with the native ids `callers`, and give the others the
        `allowed` cores. With no `cores`, release all. Threads that the user has pinned are left."""
        if not (cores or self._imposed):
            return
        self._imposed.add(frozenset(cores))
        free = {thread.native_id for thread in threading.enumerate()} - callers
        for thread in map(int, os.listdir(_THREADS)):
            with suppress(OSError):  # It has just ended, or a sandbox forbids this.
                if (current := os.sched_getaffinity(thread)) == allowed or self.imposed(current):
                    is_confined = bool(cores) and thread not in free
                    os.sched_setaffinity(thread, cores if is_confined else allowed)
                    self._set_policy(thread, is_confined)
        # A thread that started during the loop has the earlier cores, and is found next time.
        self._imposed = {frozenset(either) for either in (self.cores, cores) if either}
        self.cores = cores

    def _set_policy(self, thread: int, is_confined: bool) -> None:
        """A batch thread does not interrupt the one that wakes it, which halves the switches."""
        policy = os.sched_getscheduler(thread)
        if policy == os.SCHED_OTHER and is_confined:
            os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
        elif policy == os.SCHED_BATCH and not self.cores:
            self._batch_threads.add(thread)
        elif policy == os.SCHED_BATCH and not is_confined and thread not in self._batch_threads:
            os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))
