"""CPU threads: parallel maps, PyTorch's thread count, and adapting it to a busy machine.

PyTorch gives each of its OpenMP threads a fixed share of an operation, and the threads spin while
they wait for each other. That is fastest when each has a core, and many times slower than one
thread when another program takes a core.

So work inside `adaptive_threads` is watched by a `CpuGovernor`, which measures the free cores
(`CpuCounters`, `CpuUsage`). If there are too few, it stops the spinning (`PassiveWaitPolicy`), and
grants fewer threads or pins them to the free cores (`ThreadAffinity`). This needs Linux. On other
systems nothing adapts.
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

_P = ParamSpec("_P")
_T = TypeVar("_T")
_R = TypeVar("_R")

_CGROUP = Path("/sys/fs/cgroup")
_PROC_TASKS = Path("/proc/self/task")
_PROC_STAT = Path("/proc/stat")
_TICKS_PER_SECOND = 100  # The unit of /proc/stat.
_IDLE_COLUMNS = 3, 4, 7
"""The columns of /proc/stat for idle, I/O wait and steal time. Time that a hypervisor steals counts
as idle, since using fewer threads would not win it back."""
_MIGRATION_MARGIN = 0.4
"""How much freer another core must be before threads move to it. With no margin, the system may
already have moved the other program there, and this one would follow it back and forth."""
_POLL_SECONDS = 0.15, 0.25
"""The range of the governor's polling interval. It is random, so that two processes do not keep
moving to the same core at the same time."""
_HISTORY_POLLS = 5  # The number of polls over which the free cores are averaged.
_LINGER_SECONDS = 60.0  # The governor's thread ends after this long with no work.
_CORE_TOLERANCE = 0.25  # Losing this much of a core costs less than giving up a thread would.


@dataclass(frozen=True)
class CpuUsage:
    """The use of the CPU over an interval, in fractions of one core."""

    process: float
    """The use by all the threads of this process."""
    idle: dict[int, float]
    """The idle fraction of each core that this process may use, by the core's number."""

    @property
    def available(self) -> float:
        """The number of cores that other programs left to this process."""
        return self.process + sum(self.idle.values())

    def least_busy_cores(self, count: int, in_use: Set[int]) -> frozenset[int]:
        """Return the `count` cores that other programs used least. This process ran on `in_use`."""
        bonus = self.process / max(len(in_use), 1) + _MIGRATION_MARGIN
        free = {core: idle + (bonus if core in in_use else 0) for core, idle in self.idle.items()}
        ranked = sorted(free, key=lambda core: -free[core])
        return frozenset(ranked[:count])


@dataclass(frozen=True)
class CpuCounters:
    """A snapshot of the system's cumulative CPU counters."""

    wall_seconds: float
    process_seconds: float
    ticks: dict[int, list[int]]
    """Each core's row of /proc/stat."""

    @classmethod
    def read(cls) -> "CpuCounters":
        """Read the clocks and /proc/stat at the same moment."""
        with _PROC_STAT.open("rb", buffering=0) as file:
            # Nothing between the clocks and the read may wait for the GIL.
            wall_seconds, process_seconds = time.monotonic(), time.process_time()
            text = file.read()
        rows = [line.split() for line in text.splitlines() if line.startswith(b"cpu")]
        ticks = {int(row[0][3:]): [*map(int, row[1:])] for row in rows if row[0] != b"cpu"}
        return cls(wall_seconds, process_seconds, ticks)

    def usage_since(self, before: "CpuCounters", cores: Set[int]) -> CpuUsage | None:
        """Return the usage of `cores` since an earlier snapshot.

        The result is `None` if the system keeps no count of these cores, as in some sandboxes.
        """
        if self.ticks == before.ticks or not cores <= self.ticks.keys() & before.ticks.keys():
            return None
        seconds = self.wall_seconds - before.wall_seconds

        def idle(core: int) -> float:
            ticks = sum(self.ticks[core][i] - before.ticks[core][i] for i in _IDLE_COLUMNS)
            return ticks / _TICKS_PER_SECOND / seconds

        process = (self.process_seconds - before.process_seconds) / seconds
        return CpuUsage(process, {core: idle(core) for core in cores})


def current_core(thread: int) -> int:
    """Return the core on which the thread with this native id last ran."""
    after_name = (_PROC_TASKS / str(thread) / "stat").read_bytes().rpartition(b")")[2]
    return int(after_name.split()[36])  # Field 39, `processor`, in proc(5).


class ThreadAffinity:
    """Pins some Python threads, and all native threads such as OpenMP's, to certain cores.

    A thread that shares a core with another program waits milliseconds for its turn, and the rest
    of its OpenMP team waits for it. Threads that share a core only with each other hand over in
    microseconds.
    """

    def __init__(self) -> None:
        self.cores: Set[int] = frozenset()
        """The cores to which threads are pinned. It is empty while none are."""
        self._applied_masks: set[Set[int]] = set()
        self._batch_threads: set[int] = set()  # These had SCHED_BATCH already, and keep it.

    def was_applied(self, cores: Set[int]) -> bool:
        """Return whether a thread may have got this mask from here, or from a pinned parent."""
        return frozenset(cores) in self._applied_masks

    def apply(self, cores: Set[int], callers: Set[int], allowed: Set[int]) -> None:
        """Pin all native threads, and the Python threads in `callers`, to `cores`.

        `callers` holds native ids. Other Python threads get the `allowed` cores. If `cores` is
        empty, all threads are released. Threads that the user has pinned are left alone.
        """
        if not (cores or self._applied_masks):
            return
        self._applied_masks.add(frozenset(cores))
        unpinned = {thread.native_id for thread in threading.enumerate()} - callers
        for thread in map(int, os.listdir(_PROC_TASKS)):
            with suppress(OSError):  # It has just ended, or a sandbox forbids this.
                current = os.sched_getaffinity(thread)
                if current == allowed or self.was_applied(current):
                    is_pinned = bool(cores) and thread not in unpinned
                    os.sched_setaffinity(thread, cores if is_pinned else allowed)
                    self._set_policy(thread, is_pinned)
        # A thread that started during the loop has the earlier cores, and is found next time.
        self._applied_masks = {frozenset(mask) for mask in (self.cores, cores) if mask}
        self.cores = cores

    def _set_policy(self, thread: int, is_pinned: bool) -> None:
        """Schedule pinned threads as SCHED_BATCH, which halves the context switches.

        Such a thread does not pre-empt the thread that wakes it.
        """
        policy = os.sched_getscheduler(thread)
        if policy == os.SCHED_OTHER and is_pinned:
            os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
        elif policy == os.SCHED_BATCH and not self.cores:
            self._batch_threads.add(thread)
        elif policy == os.SCHED_BATCH and not is_pinned and thread not in self._batch_threads:
            os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))


@cache
def find_torch_symbol(name: str) -> Any:
    """Return a C function from PyTorch's libraries, or `None` if unreachable, as on Windows."""
    import torch

    try:
        # PyDLL keeps the GIL. These calls are too short to be worth waiting to get it back.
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
    """Run PyTorch's operations on the calling thread alone, for work too small to parallelise."""
    import torch

    previous = torch.get_num_threads()
    set_omp_threads(1)
    try:
        yield
    finally:
        set_omp_threads(previous)


class PassiveWaitPolicy:
    """Makes OpenMP's threads sleep instead of spinning when they wait, until it is closed.

    OMP_WAIT_POLICY is read only once, when PyTorch is imported. But the runtime also stops spinning
    whenever it has more threads than there are cores (see GOMP_SPINCOUNT in libgomp's manual), so
    this keeps an OpenMP team of that many threads asleep.
    """

    def __init__(self, cores: int) -> None:
        self._started, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._hold_idle_team, args=[cores + 1], daemon=True)
        self._thread.start()
        self._started.wait()

    def close(self) -> None:
        """Let OpenMP's threads spin again."""
        self._closed.set()
        self._thread.join()

    def _hold_idle_team(self, size: int) -> None:
        """Start an OpenMP team and wait, as a team lasts as long as the thread that started it."""
        if start_team := find_torch_symbol("GOMP_parallel"):
            harmless_work = find_torch_symbol("omp_get_thread_num")
            start_team(harmless_work, None, size, 0)
        self._started.set()
        self._closed.wait()


class ThreadRequest(NamedTuple):
    """The number of PyTorch threads that one Python thread wants to use."""

    threads: int
    is_deterministic: bool
    """Whether the thread count must stay the same, so that results are bit-identical."""


class CpuGovernor:
    """Watches the machine's load from a background thread, and fits sonant's threads to it."""

    def __init__(self) -> None:
        self.available_fraction = 1.0
        """The fraction of the requested threads for which there are free cores."""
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
        """Return how many of a caller's threads can run at once."""
        return max(int(threads * self.available_fraction), 1)

    def unpinned_cores(self, cores: Set[int]) -> Set[int]:
        """Return the cores that a thread with this affinity mask would have on an idle machine."""
        return self._allowed_cores if self._affinity.was_applied(cores) else cores

    def set_request(self, request: ThreadRequest | None) -> None:
        """Replace the calling thread's request, or withdraw it by passing `None`."""
        with self._lock:
            callers = self._deterministic_callers()
            self._requests.pop(threading.get_native_id(), None)
            if request:
                self._requests[threading.get_native_id()] = request
                self._peak_threads = max(self._peak_threads, self._requested_threads())
                if request.threads > 1:
                    self._start()
            self._last_request_time = time.monotonic()
            if callers != self._deterministic_callers():
                self._apply_affinity()

    def _requested_threads(self) -> int:
        return sum(request.threads for request in self._requests.values())

    def _deterministic_callers(self) -> set[int]:
        return {
            thread_id
            for thread_id, request in self._requests.items()
            if request.is_deterministic and request.threads > 1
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
                deadline = self._last_request_time + _LINGER_SECONDS
                if not self._requests and time.monotonic() > deadline:
                    self._adapt(None)
                    self._thread = None
                    return
                now = CpuCounters.read()
                self._adapt(now.usage_since(before, os.sched_getaffinity(0)))
                before = now

    def _adapt(self, usage: CpuUsage | None) -> None:
        """React to the usage in the last interval. With no measurement, assume an idle machine."""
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
        """Count the free cores. A core is given up at once, but taken back only after a while."""
        self._recently_available.append(usage.available)
        return min(usage.available, fmean(self._recently_available)) + _CORE_TOLERANCE

    def _cores_in_use(self) -> Set[int]:
        return self._affinity.cores or {*map(current_core, self._requests)} or self._best_cores

    def _apply_affinity(self) -> None:
        callers = self._deterministic_callers()
        cores = self._best_cores if callers else frozenset()
        self._affinity.apply(cores, callers, self._allowed_cores)


class _ThreadState(threading.local):
    """The request of the current Python thread, while it is inside `adaptive_threads`."""

    request: ThreadRequest | None = None


_governor, _thread_state = CpuGovernor(), _ThreadState()


@contextmanager
def adaptive_threads(*, exact: bool) -> Iterator[None]:
    """Adapt the calling thread's PyTorch work to the free cores, inside the block.

    Training is `exact`: every operation is still divided among the same number of threads, so no
    sum changes its order, and those threads take turns on fewer cores. Other work simply uses fewer
    threads, which are counted on entering a block. In nested blocks, the outermost decides.
    """
    import torch

    is_outermost = _thread_state.request is None
    request = _thread_state.request or ThreadRequest(torch.get_num_threads(), exact)
    _thread_state.request = request
    try:
        refresh_threads()
        yield
    finally:
        if is_outermost:
            _thread_state.request = None
            _governor.set_request(None)
            set_omp_threads(request.threads)


def refresh_threads() -> None:
    """Inside `adaptive_threads`, follow a change in the free cores or PyTorch's thread count."""
    import torch

    request = _thread_state.request
    if request is None:
        return
    if request.is_deterministic:
        request = ThreadRequest(torch.get_num_threads(), is_deterministic=True)
        _thread_state.request = request
    else:
        set_omp_threads(_governor.granted_threads(request.threads))
    _governor.set_request(request)


def with_adaptive_threads(generator: Callable[_P, Iterator[_T]]) -> Callable[_P, Iterator[_T]]:
    """Decorate an inference generator so that it runs in `adaptive_threads`, but its caller not."""

    @wraps(generator)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> Iterator[_T]:
        items = generator(*args, **kwargs)
        while True:
            with adaptive_threads(exact=False):
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item

    return wrapper


def spare_threads() -> int:
    """Return how many threads the caller may hand work to, while it keeps a free core for itself.

    A single thread waits at no barrier, so it gains even from a core that it has to share. Training
    has none to spare, since its results must not depend on how its threads were divided.
    """
    request = _thread_state.request
    if request is None or request.is_deterministic or request.threads == 1:
        return 0
    return max(_governor.granted_threads(request.threads) - 1, 1)


def has_one_core() -> bool:
    """Return whether only one core is free, so that the caller may as well work alone."""
    request = _thread_state.request
    return request is not None and _governor.granted_threads(request.threads) == 1


def allowed_cores() -> Set[int]:
    """Return the cores that the calling thread may use when it is not pinned. This needs Linux."""
    return _governor.unpinned_cores(os.sched_getaffinity(0))


def core_count() -> int:
    """Return the number of cores that this process may use, counting a container's CPU quota."""
    count = len(allowed_cores()) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            text = " ".join((_CGROUP / name).read_text() for name in names)  # cgroup v2, then v1.
            quota, period = map(int, text.split())
            if quota > 0:
                count = min(count or 1, quota // period)
    return count or 1


def default_num_threads() -> int:
    """Return PyTorch's thread count, capped at `core_count` as PyTorch sees the whole host."""
    import torch

    return min(torch.get_num_threads(), core_count())


def prefetch_map(
    function: Callable[[_T], _R],
    items: Iterable[_T],
    *,
    workers: int | None = None,
    ahead: int | None = None,
) -> Generator[_R, None, None]:
    """Map a function over items on a thread pool, in order, at most `ahead` results in advance."""
    workers = workers or min(core_count(), 16)
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[_R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > (ahead or 4 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def thread_map(function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
    """Map a function that releases the GIL over items, on as many threads as PyTorch may use."""
    import torch

    workers = min(torch.get_num_threads(), len(items))
    if workers < 2:
        return list(map(function, items))
    return list(prefetch_map(function, items, workers=workers, ahead=len(items)))


@contextmanager
def torch_threads(count: int | None) -> Iterator[int]:
    """Set PyTorch's thread count inside the block, and yield the previous count.

    On a busy machine the threads take turns on the free cores, which changes no result.
    """
    import torch  # The data commands use this module, and must not wait for it.

    previous = torch.get_num_threads()
    torch.set_num_threads(count or default_num_threads())
    try:
        with adaptive_threads(exact=True):
            yield previous
    finally:
        torch.set_num_threads(previous)
        refresh_threads()
