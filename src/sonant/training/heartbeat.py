"""heartbeat.json, by which a scheduler can tell a live run from a hung or dead one."""

import json
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from sonant.errors import SonantError
from sonant.files import write_atomically


class Heartbeat:
    """A thread rewrites the file. `time` goes stale if the process dies, and
    `seconds_since_progress` grows if it hangs."""

    def __init__(self, path: Path | None, interval_seconds: float) -> None:
        """With no path, nothing is written."""
        self._path, self._interval = path, interval_seconds
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self.report("preparing", 0)

    def report(self, status: str, update: int | None = None) -> None:
        update = self._latest[1] if update is None else update
        self._latest: tuple[str, int, float] = status, update, time.monotonic()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._stopped.set()
        self._thread.join()
        interrupted = kind is not None and issubclass(kind, KeyboardInterrupt)
        self.report("interrupted" if interrupted else "failed" if kind else "finished")
        self._write()

    def _beat(self) -> None:
        self._write()
        while not self._stopped.wait(self._interval):
            self._write()

    def _write(self) -> None:
        if not self._path:
            return
        status, update, moved = self._latest
        beat = {"time": round(time.time(), 1), "pid": os.getpid(), "status": status}
        beat |= {"update": update, "seconds_since_progress": round(time.monotonic() - moved, 1)}
        with suppress(SonantError):  # A full disk is for the trainer's own writes to report.
            write_atomically(self._path, json.dumps(beat) + "\n")
