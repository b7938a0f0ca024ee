"""Adapting to the CPU cores that other programs leave free.

PyTorch gives each of its threads a fixed share of an operation, and the threads spin while they
wait for each other. That is fastest when each has a core, and many times slower than one thread
when another program takes one. `usage` measures what is free, `governor` decides what to do, and
`openmp` and `affinity` do it. This needs Linux. On other systems nothing is changed.

Measuring how many cores are available to this process.

Keeping threads that work together on the same few cores.

Controlling the OpenMP runtime that PyTorch is linked to.

The background thread that notices a busy machine, and decides how to share it.

Marking the work whose threads adapt to a busy machine.

Threads: running a function over many items, and how many PyTorch may use.
"""

import ctypes
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, ParamSpec, TypeVar

_PROC_STAT = Path("/proc/stat")
_TICKS_PER_SECOND = 100  # The unit of that file.
# Idle, waiting for a disk, and stolen by a hypervisor. Fewer threads would not win the last back.
_IDLE_COLUMNS = 3, 4, 7
# Another core must have been this much freer. Otherwise the system may already have moved the
# other program there, and this one would follow it back and forth.
_MIGRATION_MARGIN = 0.4


@dataclass(frozen=True)
class CpuUsage:
    """How the cores were used over an interval, as fractions of one core."""

    own: float
    """By all the threads of this process."""
    idle: dict[int, float]
    """By the number of each core that this process may use."""

    @property
    def available(self) -> float:
        return self.own + sum(self.idle.values())

    def least_busy_cores(self, count: int, in_use: Set[int]) -> frozenset[int]:
        """The cores that other programs used least, given those that this process ran on."""
        ours = self.own / max(len(in_use), 1) + _MIGRATION_MARGIN
        ranked = sorted(self.idle, key=lambda core: -self.idle[core] - ours * (core in in_use))
        return frozenset(ranked[:count])


@dataclass(frozen=True)
class CpuCounters:
    """The system's running totals at one moment."""

    wall_seconds: float
    own_seconds: float
    ticks: dict[int, list[int]]
    """Each core's row of /proc/stat."""

    @classmethod
    def read(cls) -> "CpuCounters":
        with _PROC_STAT.open("rb", buffering=0) as file:
            # Nothing between the clocks and the read may wait for Python's lock.
            wall_seconds, own_seconds, text = time.monotonic(), time.process_time(), file.read()
        rows = [line.split() for line in text.splitlines() if line.startswith(b"cpu")]
        ticks = {int(row[0][3:]): [*map(int, row[1:])] for row in rows if row[0] != b"cpu"}
        return cls(wall_seconds, own_seconds, ticks)

    def usage_since(self, before: "CpuCounters", cores: Set[int]) -> CpuUsage | None:
        """None if the system does not keep count of these cores, as some sandboxes do not."""
        if self.ticks == before.ticks or not cores <= self.ticks.keys() & before.ticks.keys():
            return None
        seconds = self.wall_seconds - before.wall_seconds

        def idle(core: int) -> float:
            ticks = sum(self.ticks[core][at] - before.ticks[core][at] for at in _IDLE_COLUMNS)
            return ticks / _TICKS_PER_SECOND / seconds

        own = (self.own_seconds - before.own_seconds) / seconds
        return CpuUsage(own, {core: idle(core) for core in cores})


_PROC_TASKS = Path("/proc/self/task")


def current_core(thread: int) -> int:
    """Where the thread with this native id last ran."""
    after_name = (_PROC_TASKS / str(thread) / "stat").read_bytes().rpartition(b")")[2]
    return int(after_name.split()[36])


class ThreadAffinity:
    """Restricts some Python threads, and all native threads such as OpenMP's, to certain cores.

    A thread that shares a core with another program waits milliseconds for its turn, and the rest
    of its team waits for it. On the same core, they hand over to each other in microseconds.
    """

    def __init__(self) -> None:
        self.cores: Set[int] = frozenset()
        """Empty while no thread is confined."""
        self._applied_masks: set[Set[int]] = set()
        self._batch_threads: set[int] = set()  # These had that policy already, and keep it.

    def was_applied(self, cores: Set[int]) -> bool:
        """Whether a thread may have these cores from here, or from a parent that was confined."""
        return frozenset(cores) in self._applied_masks

    def apply(self, cores: Set[int], callers: Set[int], allowed: Set[int]) -> None:
        """Confine the Python threads with the native ids `callers`, and give the others the
        `allowed` cores. With no `cores`, release all. Threads that the user has pinned are left."""
        if not (cores or self._applied_masks):
            return
        self._applied_masks.add(frozenset(cores))
        free = {thread.native_id for thread in threading.enumerate()} - callers
        for thread in map(int, os.listdir(_PROC_TASKS)):
            with suppress(OSError):  # It has just ended, or a sandbox forbids this.
                if (current := os.sched_getaffinity(thread)) == allowed or self.was_applied(
                    current
                ):
                    is_confined = bool(cores) and thread not in free
                    os.sched_setaffinity(thread, cores if is_confined else allowed)
                    self._set_policy(thread, is_confined)
        # A thread that started during the loop has the earlier cores, and is found next time.
        self._applied_masks = {frozenset(either) for either in (self.cores, cores) if either}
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


@cache
def find_torch_symbol(name: str) -> Any:
    """A C function of PyTorch's libraries, or None if it cannot be reached, as on Windows."""
    import torch

    try:
        # These calls are too short to let go of Python's lock, and then wait to get it back.
        return ctypes.PyDLL(torch._C.__file__)[name]
    except (OSError, AttributeError):
        return None


def set_omp_threads(count: int) -> None:
    """Set how many threads PyTorch's operations use when the calling thread runs them.

    `torch.set_num_threads` would also change the default of every thread that starts later, and
    empty oneDNN's cache.
    """
    import torch

    if torch.get_num_threads() == count:  # A thread's first call also applies that default.
        return
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        if setter := find_torch_symbol(name):
            setter(count)


@contextmanager
def single_threaded() -> Iterator[None]:
    """Run PyTorch's operations on the calling thread alone, for those too small to share out."""
    import torch

    before = torch.get_num_threads()
    set_omp_threads(1)
    try:
        yield
    finally:
        set_omp_threads(before)


class PassiveWaitPolicy:
    """Until this is closed, OpenMP's threads sleep when they wait, instead of spinning.

    OMP_WAIT_POLICY is read only once, when PyTorch is imported. But the runtime also stops spinning
    whenever it has more threads than there are cores (see GOMP_SPINCOUNT in libgomp's manual), so
    this keeps a team of that many asleep.
    """

    def __init__(self, cores: int) -> None:
        self._started, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._hold_idle_team, args=[cores + 1], daemon=True)
        self._thread.start()
        self._started.wait()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _hold_idle_team(self, size: int) -> None:
        """A team lasts as long as the thread that started it."""
        if start_team := find_torch_symbol("GOMP_parallel"):
            start_team(
                find_torch_symbol("omp_get_thread_num"), None, size, 0
            )  # Any harmless work will do.
        self._started.set()
        self._closed.wait()


# The interval varies, so that two processes do not keep moving to the same core at the same time.
_POLL_SECONDS = 0.15, 0.25
_HISTORY_POLLS = 5
_LINGER_SECONDS = 60.0
_CORE_TOLERANCE = 0.25  # Losing less than this costs less than giving up a thread would.


class ThreadRequest(NamedTuple):
    """What one Python thread asks of the machine."""

    threads: int
    is_deterministic: bool
    """Whether it keeps its number of threads, so that its results do not change by a bit."""


class CpuGovernor:
    def __init__(self) -> None:
        self.available_fraction = 1.0
        """The fraction of the claimed threads for which there are cores."""
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._requests: dict[int, ThreadRequest] = {}
        self._peak_threads = self._wanted_threads = 0
        self._last_request_time = 0.0
        self._recently_available = deque[float](maxlen=_HISTORY_POLLS)
        self._allowed_cores: Set[int] = frozenset()
        self._best_cores: Set[int] = frozenset()  # Empty while there are enough.
        self._passive_wait: PassiveWaitPolicy | None = None
        self._affinity = ThreadAffinity()

    def granted_threads(self, threads: int) -> int:
        """How many of a caller's threads can run at once."""
        return max(int(threads * self.available_fraction), 1)

    def unpinned_cores(self, cores: Set[int]) -> Set[int]:
        """What a thread that has these cores would have on an idle machine."""
        return self._allowed_cores if self._affinity.was_applied(cores) else cores

    def set_request(self, claim: ThreadRequest | None) -> None:
        """Replace the calling thread's claim, or with None withdraw it."""
        with self._lock:
            callers = self._deterministic_callers()
            self._requests.pop(threading.get_native_id(), None)
            if claim:
                self._requests[threading.get_native_id()] = claim
                self._peak_threads = max(self._peak_threads, self._requested_threads())
                if claim.threads > 1:
                    self._start()
            self._last_request_time = time.monotonic()
            if callers != self._deterministic_callers():
                self._apply_affinity()

    def _requested_threads(self) -> int:
        return sum(claim.threads for claim in self._requests.values())

    def _deterministic_callers(self) -> set[int]:
        return {
            key
            for key, claim in self._requests.items()
            if claim.is_deterministic and claim.threads > 1
        }

    def _start(self) -> None:
        if not (self._thread and self._thread.is_alive()) and os.access(_PROC_STAT, os.R_OK):
            self._thread = threading.Thread(target=self._poll, name="governor", daemon=True)
            self._thread.start()

    def _poll(self) -> None:
        before = CpuCounters.read()
        while True:
            time.sleep(random.SystemRandom().uniform(*_POLL_SECONDS))
            # The process may be out of files or threads for a moment, or about to exit.
            with suppress(OSError, RuntimeError), self._lock:
                if (
                    not self._requests
                    and time.monotonic() > self._last_request_time + _LINGER_SECONDS
                ):
                    self._adapt(None)
                    self._thread = None
                    return
                now = CpuCounters.read()
                self._adapt(now.usage_since(before, os.sched_getaffinity(0)))
                before = now

    def _adapt(self, usage: CpuUsage | None) -> None:
        """Act on the last interval. With no measurement, the machine counts as idle."""
        if self._peak_threads > 1:  # During a pause, stay ready for the same work as before it.
            self._wanted_threads = self._peak_threads
        self._peak_threads = self._requested_threads()
        if usage and (cores := self._usable_cores(usage)) < self._wanted_threads:
            self._allowed_cores = frozenset(usage.idle)
            self._passive_wait = self._passive_wait or PassiveWaitPolicy(len(usage.idle))
            self.available_fraction = cores / self._wanted_threads
            self._best_cores = usage.least_busy_cores(max(int(cores), 1), self._cores_in_use())
            self._apply_affinity()
            return
        self.available_fraction, self._best_cores = 1.0, frozenset()
        self._apply_affinity()  # First, since threads that spin must never share a core.
        if self._passive_wait:
            self._passive_wait.close()
            self._passive_wait = None

    def _usable_cores(self, usage: CpuUsage) -> float:
        """A core is given up at once, and taken back only when it has been free for a while."""
        self._recently_available.append(usage.available)
        return min(usage.available, fmean(self._recently_available)) + _CORE_TOLERANCE

    def _cores_in_use(self) -> Set[int]:
        return self._affinity.cores or {*map(current_core, self._requests)} or self._best_cores

    def _apply_affinity(self) -> None:
        callers = self._deterministic_callers()
        cores = self._best_cores if callers else frozenset()
        self._affinity.apply(cores, callers, self._allowed_cores)


_P = ParamSpec("_P")
_T = TypeVar("_T")


class _ThreadState(threading.local):
    request: ThreadRequest | None = None


_governor, _thread_state = CpuGovernor(), _ThreadState()


@contextmanager
def adaptive_threads(*, exact: bool) -> Iterator[None]:
    """Inside this block, the calling thread's work adapts to the cores that are free.

    Training is `exact`: every operation is still divided into as many shares, so no sum changes
    its order, and the shares take turns on fewer cores. Other work simply uses fewer threads,
    which are counted on entering a block. In nested blocks, the outermost decides which it is.
    """
    import torch

    is_outermost = _thread_state.request is None
    claim = _thread_state.request = _thread_state.request or ThreadRequest(
        torch.get_num_threads(), exact
    )
    try:
        refresh_threads()
        yield
    finally:
        if is_outermost:
            _thread_state.request = None
            _governor.set_request(None)
            set_omp_threads(claim.threads)


def refresh_threads() -> None:
    """Inside `sharing_cores`, follow a change in the free cores or in PyTorch's thread count."""
    import torch

    if (claim := _thread_state.request) is None:
        return
    if claim.is_deterministic:
        claim = _thread_state.request = ThreadRequest(
            torch.get_num_threads(), is_deterministic=True
        )
    else:
        set_omp_threads(_governor.granted_threads(claim.threads))
    _governor.set_request(claim)


def with_adaptive_threads(
    generator: Callable[_P, Iterator[_T]],
) -> Callable[_P, Iterator[_T]]:
    """`sharing_cores` for a generator that runs inference. Its reader's work is left alone."""

    @wraps(generator)
    def shared(*args: _P.args, **kwargs: _P.kwargs) -> Iterator[_T]:
        items = generator(*args, **kwargs)
        while True:
            with adaptive_threads(exact=False):
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item

    return shared


def spare_threads() -> int:
    """How many threads the caller may hand work to, while it keeps one free core for itself.

    One thread waits at no barrier, so it gains even from a core that it has to share. Training has
    none to spare, since its results must not depend on how its threads were divided.
    """
    claim = _thread_state.request
    if claim is None or claim.is_deterministic or claim.threads == 1:
        return 0
    return max(_governor.granted_threads(claim.threads) - 1, 1)


def has_one_core() -> bool:
    """Whether the calling thread may as well run all the shares of an operation by itself."""
    return (
        _thread_state.request is not None
        and _governor.granted_threads(_thread_state.request.threads) == 1
    )


def allowed_cores() -> Set[int]:
    """The cores that the calling thread may use, when it is not keeping out of the way (Linux)."""
    return _governor.unpinned_cores(os.sched_getaffinity(0))


_A = TypeVar("_A")
_B = TypeVar("_B")
_CGROUP = Path("/sys/fs/cgroup")


def core_count() -> int:
    """Those that this process may use, where the system tells. A container's quota counts."""
    count = len(allowed_cores()) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / one).read_text() for one in names).split())
            if quota > 0:
                count = min(count or 1, quota // period)
    return count or 1


def default_num_threads() -> int:
    """PyTorch counts the host's cores."""
    import torch

    return min(torch.get_num_threads(), core_count())


def prefetch_map(
    function: Callable[[_A], _B],
    items: Iterable[_A],
    *,
    workers: int | None = None,
    ahead: int | None = None,
) -> Generator[_B, None, None]:
    """`map`, never more than `ahead` results in front of the reader."""
    workers = workers or min(core_count(), 16)
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[_B]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > (ahead or 4 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def thread_map(function: Callable[[_A], _B], items: Sequence[_A]) -> list[_B]:
    """`map`, on as many threads as PyTorch may use, for a function that releases the GIL."""
    import torch

    if (workers := min(torch.get_num_threads(), len(items))) < 2:
        return list(map(function, items))
    return list(prefetch_map(function, items, workers=workers, ahead=len(items)))


@contextmanager
def torch_threads(count: int | None) -> Iterator[int]:
    """Give PyTorch this many inside the block, and yield how many it had. On a busy machine they
    take turns on the free cores, which changes no result."""
    import torch  # The data commands use this module, and must not wait for it.

    before = torch.get_num_threads()
    torch.set_num_threads(count or default_num_threads())
    try:
        with adaptive_threads(exact=True):
            yield before
    finally:
        torch.set_num_threads(before)
        refresh_threads()
