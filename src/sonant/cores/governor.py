"""The background thread that notices a busy machine, and decides how to share it."""

import os
import random
import threading
import time
from collections import deque
from collections.abc import Set
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from sonant.cores import usage
from sonant.cores.affinity import Confinement, current_core
from sonant.cores.openmp import PassiveWaiting
from sonant.cores.usage import Counters, Usage

# The interval varies, so that two processes do not keep moving to the same core at the same time.
_INTERVAL_SECONDS = 0.15, 0.25
_REMEMBERED_INTERVALS = 5
_LINGER_SECONDS = 60.0
_TOLERATED_CORES = 0.25  # Losing less than this costs less than giving up a thread would.


class Claim(NamedTuple):
    """What one Python thread asks of the machine."""

    threads: int
    is_exact: bool
    """Whether it keeps its number of threads, so that its results do not change by a bit."""


class Governor:
    def __init__(self) -> None:
        self.share = 1.0
        """The fraction of the claimed threads for which there are cores."""
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._claims: dict[int, Claim] = {}
        self._peak_threads = self._wanted_threads = 0
        self._last_claimed = 0.0
        self._recently_available = deque[float](maxlen=_REMEMBERED_INTERVALS)
        self._allowed_cores: Set[int] = frozenset()
        self._best_cores: Set[int] = frozenset()  # Empty while there are enough.
        self._passive_waiting: PassiveWaiting | None = None
        self._confinement = Confinement()

    def granted(self, threads: int) -> int:
        """How many of a caller's threads can run at once."""
        return max(int(threads * self.share), 1)

    def unconfined(self, cores: Set[int]) -> Set[int]:
        """What a thread that has these cores would have on an idle machine."""
        return self._allowed_cores if self._confinement.imposed(cores) else cores

    def claim(self, claim: Claim | None) -> None:
        """Replace the calling thread's claim, or with None withdraw it."""
        with self._lock:
            callers = self._exact_callers()
            self._claims.pop(threading.get_native_id(), None)
            if claim:
                self._claims[threading.get_native_id()] = claim
                self._peak_threads = max(self._peak_threads, self._claimed_threads())
                if claim.threads > 1:
                    self._start()
            self._last_claimed = time.monotonic()
            if callers != self._exact_callers():
                self._confine()

    def _claimed_threads(self) -> int:
        return sum(claim.threads for claim in self._claims.values())

    def _exact_callers(self) -> set[int]:
        return {key for key, claim in self._claims.items() if claim.is_exact and claim.threads > 1}

    def _start(self) -> None:
        if not (self._thread and self._thread.is_alive()) and os.access(usage.STATISTICS, os.R_OK):
            self._thread = threading.Thread(target=self._watch, name="governor", daemon=True)
            self._thread.start()

    def _watch(self) -> None:
        before = Counters.read()
        while True:
            time.sleep(random.SystemRandom().uniform(*_INTERVAL_SECONDS))
            # The process may be out of files or threads for a moment, or about to exit.
            with suppress(OSError, RuntimeError), self._lock:
                if not self._claims and time.monotonic() > self._last_claimed + _LINGER_SECONDS:
                    self._adapt(None)
                    self._thread = None
                    return
                now = Counters.read()
                self._adapt(now.since(before, os.sched_getaffinity(0)))
                before = now

    def _adapt(self, usage: Usage | None) -> None:
        """Act on the last interval. With no measurement, the machine counts as idle."""
        if self._peak_threads > 1:  # During a pause, stay ready for the same work as before it.
            self._wanted_threads = self._peak_threads
        self._peak_threads = self._claimed_threads()
        if usage and (cores := self._usable_cores(usage)) < self._wanted_threads:
            self._allowed_cores = frozenset(usage.idle)
            self._passive_waiting = self._passive_waiting or PassiveWaiting(len(usage.idle))
            self.share = cores / self._wanted_threads
            self._best_cores = usage.freest(max(int(cores), 1), self._cores_in_use())
            self._confine()
            return
        self.share, self._best_cores = 1.0, frozenset()
        self._confine()  # First, since threads that spin must never share a core.
        if self._passive_waiting:
            self._passive_waiting.close()
            self._passive_waiting = None

    def _usable_cores(self, usage: Usage) -> float:
        """A core is given up at once, and taken back only when it has been free for a while."""
        self._recently_available.append(usage.available)
        return min(usage.available, fmean(self._recently_available)) + _TOLERATED_CORES

    def _cores_in_use(self) -> Set[int]:
        return self._confinement.cores or {*map(current_core, self._claims)} or self._best_cores

    def _confine(self) -> None:
        callers = self._exact_callers()
        cores = self._best_cores if callers else frozenset()
        self._confinement.apply(cores, callers, self._allowed_cores)
