"""The run folder.

heartbeat.json, by which a scheduler can tell a live run from a hung or dead one.
"""

import json
import os
import platform
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, Field, ValidationError

import sonant
from sonant.training.config.loader import check_value_size
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import LOCK_NAME, PARTIAL_SUFFIX, atomic_write, dir_lock
from sonant.utils.text_files import UTF8_ONLY, read_text

if TYPE_CHECKING:
    from sonant.corpus.utterance import Problem

RUN_VERSION = 1
_RECORDED_PACKAGES = ("torch", "numpy", "numba", "soundfile", "soxr", "av", "sentencepiece")


@dataclass(frozen=True)
class Run:
    """A run folder. It can be passed wherever a path can, such as to `sonant.load`."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path))

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def model_path(self) -> Path:
        return self.path / "model.sonant"

    @property
    def recipe_path(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def report_path(self) -> Path:
        return self.path / "report.html"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    def metrics(self) -> list[dict[str, Any]]:
        """The whole lines of metrics.jsonl. A crash can leave others, which are passed over."""
        content = self.metrics_path.read_bytes() if self.metrics_path.exists() else b""
        lines = []
        for number, line in enumerate(content.split(b"\n")[:-1], start=1):
            try:
                lines.append(dict(json.loads(line)))
            except (ValueError, TypeError, RecursionError):
                log.warning("%s:%d is damaged, and was passed over.", self.metrics_path, number)
        return lines


def write_problems(run: Run, problems: Sequence["Problem"], name: str = "problems.jsonl") -> Path:
    """Write one JSON line for each problem to a file in the run folder, and return its path."""
    path, keys = run.path / name, ("id", "where", "reason", "count")
    rows = ({key: getattr(problem, key) for key in keys} for problem in problems)
    atomic_write(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


class _RunInfoSchema(BaseModel):
    """What resuming reads from run.json. It writes the other keys anew."""

    version: int
    id: str
    plugins: list[str]
    launches: list[dict[str, Any]] = Field(min_length=1)
    request: dict[str, Any]


def read_run_info(run: Run) -> dict[str, Any]:
    """run.json: what was asked for, with which versions, on what data."""
    path = run.path / "run.json"
    if not path.is_file():
        raise SonantError(f"{run.path} is not a run folder. Start a run with: sonant train DATA")
    cure = "Restore it from a copy, or train on from the model: sonant train DATA --init"
    try:
        record = json.loads(read_text(path, UTF8_ONLY))
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise SonantError(f"{path} is damaged. {cure} {run.path}")
    if isinstance(record.get("version"), int) and record["version"] > RUN_VERSION:
        raise SonantError(f"{run.path} was written by a newer sonant. Upgrade sonant.")
    try:
        _RunInfoSchema.model_validate(record, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        fault = "is missing" if first["type"] == "missing" else "has a wrong value"
        key = ".".join(map(str, first["loc"]))
        raise SonantError(f"{path} is damaged: '{key}' {fault}. {cure} {run.path}") from None
    check_value_size(record["request"], str(path))
    return record


def matches_request(run: Run, request: dict[str, Any]) -> bool:
    """Whether the folder has a run that was begun with this very request."""
    exists = (run.path / "run.json").is_file()
    return exists and read_run_info(run)["request"] == json.loads(json.dumps(request))


def update_run_info(run: Run, **changes: Any) -> None:
    _write_run_info(run, read_run_info(run) | changes)


def _write_run_info(run: Run, record: dict[str, Any]) -> None:
    atomic_write(run.path / "run.json", json.dumps(record, indent=2) + "\n")


def launch_info(workers: int) -> dict[str, Any]:
    versions = {"sonant": sonant.__version__, "python": platform.python_version()}
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": sys.argv,
        "workers": workers,
        "system": platform.platform(),
        "versions": versions | {name: metadata.version(name) for name in _RECORDED_PACKAGES},
    }


@contextmanager
def create_run(
    run: Run, request: dict[str, Any], plugins: Sequence[str], workers: int
) -> Iterator[None]:
    """Claim an empty folder. If a mistake stops the run before it trains, give the folder back."""
    _require_empty_dir(run)
    with dir_lock(run):
        _require_empty_dir(run)  # Another trainer may have come and gone meanwhile.
        record = {"version": RUN_VERSION, "id": uuid.uuid4().hex[:12], "plugins": plugins}
        _write_run_info(run, record | {"launches": [launch_info(workers)], "request": request})
        try:
            yield
        except Exception:
            if not (run.path / "checkpoints").exists():
                for name in ("run.json", "recipe.yaml", "log.txt", "metrics.jsonl", *_SIDE_FILES):
                    (run.path / name).unlink(missing_ok=True)
                for name in ("tensorboard", "wandb"):
                    shutil.rmtree(run.path / name, ignore_errors=True)
            raise


_SIDE_FILES = ("problems.jsonl", "skipped.jsonl", "guessed.dict", "heartbeat.json")


def _require_empty_dir(run: Run) -> None:
    if os.path.exists(run.path / "run.json"):
        raise SonantError(
            f"{run.path} already holds a run, and is never overwritten. "
            f"Choose another --out, or continue it: sonant resume {run.path}"
        )
    if os.path.lexists(run.path) and (
        not run.path.is_dir()
        or any(
            file.name != LOCK_NAME and file.suffix != PARTIAL_SUFFIX for file in run.path.iterdir()
        )
    ):
        raise SonantError(f"{run.path} exists and is not an empty folder. Choose another --out.")


def unused_run_dir(name: str) -> Path:
    """`runs/NAME`, with a number after it if that is taken."""
    candidates = (Path("runs", name if n == 1 else f"{name}-{n}") for n in range(1, 1 << 30))
    return next(path for path in candidates if not path.exists())


class Heartbeat:
    """A thread rewrites the file. `time` goes stale if the process dies, and
    `seconds_since_progress` grows if it hangs."""

    def __init__(self, path: Path | None, interval_seconds: float) -> None:
        """With no path, nothing is written."""
        self._path, self._interval = path, interval_seconds
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._write_periodically, daemon=True)
        self.set_status("preparing", 0)

    def set_status(self, status: str, update: int | None = None) -> None:
        update = self._latest[1] if update is None else update
        self._latest: tuple[str, int, float] = status, update, time.monotonic()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._stopped.set()
        self._thread.join()
        interrupted = kind is not None and issubclass(kind, KeyboardInterrupt)
        self.set_status("interrupted" if interrupted else "failed" if kind else "finished")
        self._write()

    def _write_periodically(self) -> None:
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
            atomic_write(self._path, json.dumps(beat) + "\n")
