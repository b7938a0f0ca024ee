"""Running a function over many items on other threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_A = TypeVar("_A")
_B = TypeVar("_B")


def map_ahead(
    function: Callable[[_A], _B],
    items: Iterable[_A],
    *,
    workers: int | None = None,
    ahead: int | None = None,
) -> Generator[_B, None, None]:
    """`map`, never more than `ahead` results in front of the reader."""
    workers = workers or min(os.cpu_count() or 1, 16)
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
