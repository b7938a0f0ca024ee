"""Features, computed once: kept in memory up to a bound, and on disk past it."""

import tempfile
import threading
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from sonant.audio.features import Features
from sonant.audio.reading import Audio, AudioError, read_audio
from sonant.corpus.utterance import Problem, Utterance
from sonant.errors import SonantError

_A = TypeVar("_A")
_B = TypeVar("_B")


@dataclass(slots=True)
class Example:
    """An utterance that is ready to go into batches."""

    utterance: Utterance
    seconds: float
    frames: int
    features: Callable[[], Features]
    checksum: int = 0
    """Of the decoded audio."""
    targets: dict[str, Any] = field(default_factory=dict)
    """What each head is to learn from it."""
    min_frames: int = 1
    """The fewest frames in which all its targets fit."""


class FeatureCache:
    """Holds features in half precision, so that memory and disk give the same numbers."""

    def __init__(self, memory_bytes: int, folder: Path) -> None:
        self._room = memory_bytes
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self.memory_bytes = self.disk_bytes = 0

    def add(self, features: Features) -> Callable[[], Features]:
        """Keep `features`, and return the function that fetches them."""
        stored = features.astype(np.float16)
        if self.memory_bytes + stored.nbytes <= self._room:
            self.memory_bytes += stored.nbytes
            return lambda: _widen(stored)
        start, shape = self.disk_bytes, stored.shape
        try:
            with self._lock:
                # A file with no name: the system removes it even if the run is killed.
                self._file = file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                file.seek(start)
                self.disk_bytes += file.write(stored.tobytes())
                file.flush()
        except OSError as error:
            raise SonantError(
                f"Cannot cache features in {self._folder}: {error.strerror}. "
                "Free some space there, or raise cache_megabytes."
            ) from None
        return lambda: self._read(file, start, shape)

    def _read(self, file: Any, start: int, shape: tuple[int, ...]) -> Features:
        stored = np.empty(shape, np.float16)
        with self._lock:
            file.seek(start)
            file.readinto(stored.data)
        return _widen(stored)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _widen(stored: NDArray[np.float16]) -> Features:
    return torch.from_numpy(stored).float().numpy()  # Several times as fast as NumPy's astype.


def load_examples(
    utterances: Iterable[Utterance],
    extract: Callable[[Audio], Features],
    cache: FeatureCache,
    objection: Callable[[Utterance, float], str | None],
) -> Generator[Example | Problem, None, None]:
    """Decode and cache each utterance, in order, unless there is an objection to its length."""

    def decode(utterance: Utterance) -> tuple[Utterance, float, int, Features] | Problem:
        try:
            audio = read_audio(utterance.audio)
        except AudioError as error:
            return utterance.problem(error)
        if reason := objection(utterance, audio.seconds):
            return utterance.problem(reason)
        return utterance, audio.seconds, zlib.crc32(audio.samples.data), extract(audio)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Each worker takes a whole utterance instead.
    try:
        for result in map_ahead(decode, utterances, workers=threads, ahead=4 * threads):
            if isinstance(result, tuple):
                utterance, seconds, checksum, features = result
                yield Example(utterance, seconds, len(features), cache.add(features), checksum)
            else:
                yield result
    finally:
        torch.set_num_threads(threads)


def map_ahead(
    function: Callable[[_A], _B], items: Iterable[_A], *, workers: int, ahead: int
) -> Generator[_B, None, None]:
    """`map` on other threads, never more than `ahead` results in front of the reader."""
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[_B]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
