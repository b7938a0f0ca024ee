"""Threads: running a function over many items, and how many PyTorch may use."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from sonant.cores.sharing import allowed_cores, renew_claim, sharing_cores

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


def usual_threads() -> int:
    """PyTorch counts the host's cores."""
    import torch

    return min(torch.get_num_threads(), core_count())


def map_ahead(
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


def map_threaded(function: Callable[[_A], _B], items: Sequence[_A]) -> list[_B]:
    """`map`, on as many threads as PyTorch may use, for a function that releases the GIL."""
    import torch

    if (workers := min(torch.get_num_threads(), len(items))) < 2:
        return list(map(function, items))
    return list(map_ahead(function, items, workers=workers, ahead=len(items)))


@contextmanager
def using_threads(count: int | None) -> Iterator[int]:
    """Give PyTorch this many inside the block, and yield how many it had. On a busy machine they
    take turns on the free cores, which changes no result."""
    import torch  # The data commands use this module, and must not wait for it.

    before = torch.get_num_threads()
    torch.set_num_threads(count or usual_threads())
    try:
        with sharing_cores(exact=True):
            yield before
    finally:
        torch.set_num_threads(before)
        renew_claim()
