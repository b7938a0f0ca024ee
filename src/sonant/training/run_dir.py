"""The run folder: its paths, creating it, and its `run.json` and `heartbeat.json`."""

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
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import BaseModel, Field, ValidationError

import sonant
from sonant.training.config.loader import RecipeBuilder, check_value_size
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import LOCK_NAME, PARTIAL_SUFFIX, atomic_write, dir_lock
from sonant.utils.text_files import UTF8_ONLY, read_text

if TYPE_CHECKING:
    from sonant.corpus.utterance import Problem

RUN_VERSION = 1
_RECORDED_PACKAGES = ("torch", "numpy", "numba", "soundfile", "soxr", "av", "sentencepiece")
# What a run may write before its first checkpoint, apart from the files in `create_run`.
_SIDE_FILES = ("problems.jsonl", "skipped.jsonl", "guessed.dict", "heartbeat.json")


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
        """The best model so far, which is the final model once the run has finished."""
        return self.path / "model.sonant"

    @property
    def recipe_path(self) -> Path:
        """The complete recipe, with every default filled in."""
        return self.path / "recipe.yaml"

    @property
    def report_path(self) -> Path:
        """The HTML report, with scores, curves and the worst utterances."""
        return self.path / "report.html"

    @property
    def metrics_path(self) -> Path:
        """The log of training and validation metrics, with one JSON object on each line."""
        return self.path / "metrics.jsonl"

    @property
    def distillation_path(self) -> Path:
        """The folder in which `sonant distill` prepares a student's data. Other runs have none."""
        return self.path / "distillation"

    def metrics(self) -> list[dict[str, Any]]:
        """Read `metrics.jsonl`, skipping any line that a crash left unfinished or damaged."""
        content = self.metrics_path.read_bytes() if self.metrics_path.exists() else b""
        lines = []
        for number, line in enumerate(content.split(b"\n")[:-1], start=1):
            try:
                lines.append(dict(json.loads(line)))
            except (ValueError, TypeError, RecursionError):
                log.warning("%s:%d is damaged, and was passed over.", self.metrics_path, number)
        return lines


class Job(NamedTuple):
    """What rank 0 tells every worker to train, in one launch of a run."""

    run: Run
    builder: RecipeBuilder
    started: float
    """When the command began, on the monotonic clock."""
    allow_commands: bool
    resuming: bool


def write_problems(run: Run, problems: Sequence["Problem"], name: str = "problems.jsonl") -> Path:
    """Write one JSON line for each problem to a file in the run folder, and return its path."""
    path, keys = run.path / name, ("id", "where", "reason", "count")
    rows = ({key: getattr(problem, key) for key in keys} for problem in problems)
    atomic_write(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


class _RunInfoSchema(BaseModel):
    """The keys of `run.json` that resuming reads. It writes the others anew."""

    version: int
    id: str
    plugins: list[str]
    launches: list[dict[str, Any]] = Field(min_length=1)
    request: dict[str, Any]


def read_run_info(run: Run) -> dict[str, Any]:
    """Read and check `run.json`: the requested recipe, each launch, and the data's fingerprint."""
    path = run.path / "run.json"
    if not path.is_file():
        if run.distillation_path.is_dir():
            raise SonantError(
                f"The student in {run.path} has not begun to train. To go on labelling, run the "
                "same sonant distill command again."
            )
        raise SonantError(f"{run.path} is not a run folder. Start a run with: sonant train DATA")
    cure = "Restore it from a copy, or train on from the model: sonant train DATA --init"
    try:
        info = json.loads(read_text(path, UTF8_ONLY))
    except (ValueError, RecursionError):
        info = None
    if not isinstance(info, dict):
        raise SonantError(f"{path} is damaged. {cure} {run.path}")
    if isinstance(info.get("version"), int) and info["version"] > RUN_VERSION:
        raise SonantError(f"{run.path} was written by a newer sonant. Upgrade sonant.")
    try:
        _RunInfoSchema.model_validate(info, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        fault = "is missing" if first["type"] == "missing" else "has a wrong value"
        key = ".".join(map(str, first["loc"]))
        raise SonantError(f"{path} is damaged: '{key}' {fault}. {cure} {run.path}") from None
    check_value_size(info["request"], str(path))
    return info


def matches_request(run: Run, request: dict[str, Any]) -> bool:
    """Return whether the folder holds a run that was started with exactly this request."""
    exists = (run.path / "run.json").is_file()
    return exists and read_run_info(run)["request"] == json.loads(json.dumps(request))


def write_run_info(run: Run, info: dict[str, Any]) -> None:
    """Write the whole of `run.json`."""
    atomic_write(run.path / "run.json", json.dumps(info, indent=2) + "\n")


def launch_info(workers: int) -> dict[str, Any]:
    """Describe this launch for `run.json`: its time, command, system and package versions."""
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
    """Lock an empty folder and write `run.json` in it.

    If an error stops the run before its first checkpoint, the folder is emptied for another try.
    """
    _require_empty_dir(run, request)
    with dir_lock(run):
        _require_empty_dir(run, request)  # Another trainer may have come and gone meanwhile.
        info = {"version": RUN_VERSION, "id": uuid.uuid4().hex[:12], "plugins": plugins}
        write_run_info(run, info | {"launches": [launch_info(workers)], "request": request})
        try:
            yield
        except Exception:
            if not (run.path / "checkpoints").exists():
                for name in ("run.json", "recipe.yaml", "log.txt", "metrics.jsonl", *_SIDE_FILES):
                    (run.path / name).unlink(missing_ok=True)
                for path in run.path.glob("frozen-*.weights"):
                    path.unlink()
                for name in ("tensorboard", "wandb"):
                    shutil.rmtree(run.path / name, ignore_errors=True)
            raise


def _require_empty_dir(run: Run, request: dict[str, Any]) -> None:
    """Refuse a folder that holds anything but the data that `sonant distill` made for this run."""
    if os.path.exists(run.path / "run.json"):
        raise SonantError(
            f"{run.path} already holds a run, and is never overwritten. "
            f"Choose another --out, or continue it: sonant resume {run.path}"
        )
    prepared, allowed = os.path.abspath(run.distillation_path), {LOCK_NAME}
    sources = (source for source in request.get("data", {}).values() if isinstance(source, dict))
    if any(Path(str(source.get("path"))).is_relative_to(prepared) for source in sources):
        allowed.add(run.distillation_path.name)
    is_empty_dir = os.path.isdir(run.path) and all(
        file.name in allowed or file.suffix == PARTIAL_SUFFIX for file in run.path.iterdir()
    )
    if os.path.lexists(run.path) and not is_empty_dir:
        raise SonantError(f"{run.path} exists and is not an empty folder. Choose another --out.")


def unused_run_dir(name: str) -> Path:
    """Return `runs/NAME`, with a number after it if that is taken."""
    candidates = (Path("runs", name if n == 1 else f"{name}-{n}") for n in range(1, 1 << 30))
    return next(path for path in candidates if not path.exists())


class Heartbeat:
    """Rewrites `heartbeat.json` from a thread, so that a scheduler can tell how the run is.

    The file's `time` goes stale if the process dies, and `seconds_since_progress` grows if it
    hangs. With no `path`, nothing is written.
    """

    def __init__(self, path: Path | None, interval_seconds: float) -> None:
        self._path, self._interval = path, interval_seconds
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._write_periodically, daemon=True)
        self.set_status("preparing", 0)

    def set_status(self, status: str, update: int | None = None) -> None:
        """Record progress. Without `update`, the count of updates stays as it is."""
        update = self._latest[1] if update is None else update
        self._latest: tuple[str, int, float] = status, update, time.monotonic()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._stopped.set()
        self._thread.join()
        failure = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        self.set_status("finished" if error is None else failure)
        self._write()

    def _write_periodically(self) -> None:
        self._write()
        while not self._stopped.wait(self._interval):
            self._write()

    def _write(self) -> None:
        if not self._path:
            return
        status, update, progress_time = self._latest
        idle_seconds = round(time.monotonic() - progress_time, 1)
        beat = {"time": round(time.time(), 1), "pid": os.getpid(), "status": status}
        beat |= {"update": update, "seconds_since_progress": idle_seconds}
        with suppress(SonantError):  # A full disk is for the trainer's own writes to report.
            atomic_write(self._path, json.dumps(beat) + "\n")
