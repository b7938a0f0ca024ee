"""File system helpers: data paths, atomic writes, locks, and outputs that appear only when whole.

A lock lets one command at a time write a file or a folder. The operating system holds it, so a
command that is killed blocks nobody. Locks are not re-entrant: a second writer is refused even in
the same thread.
"""

import glob
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sonant.utils.errors import SonantError

StrPath = str | os.PathLike[str]
StrPaths = StrPath | Sequence[StrPath]

PARTIAL_SUFFIX = ".partial"
"""The suffix of a file that is still being written."""
LOCK_NAME = ".lock"
"""The name of a folder's lock file, which is there only while a command writes the folder."""
STAGING_DIR = ".sonant-partial"
"""The name of a subfolder whose presence says that a folder is not yet completely written."""
_SHARD_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_RETRY_DELAYS_SECONDS = (0.05, 0.2, 1, 3) if os.name == "nt" else ()
_IN_USE_MESSAGE = (
    "is in use by another sonant command, which is writing it. "
    "Wait for that to finish, stop it, or write somewhere else."
)


def as_path_list(paths: StrPaths | None) -> list[StrPath]:
    """Return one path, several paths or `None` as a list."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths or ())


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` inside the block into a `SonantError` about writing `path`."""
    try:
        yield
    except OSError as error:
        raise SonantError(
            f"Cannot write {path}: {error.strerror}. Check the folder's permissions and free space."
        ) from None


@contextmanager
def atomic_open(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` on closing. A crash leaves the old file or the new one.

    Without `sync` it does not wait for the disk, so a power cut may leave a damaged file.
    """
    # The process id keeps apart workers that write to a shared cache.
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with wrap_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            _replace_with_retries(partial, path)
    finally:
        if os.path.exists(partial):
            partial.unlink()


def _replace_with_retries(partial: Path, path: Path) -> None:
    """Rename a file. Windows refuses while a virus scanner or the like has either one open."""
    for seconds in _RETRY_DELAYS_SECONDS:
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(seconds)
    partial.replace(path)


def atomic_write(path: Path, content: bytes | str) -> None:
    """Write bytes, or text as UTF-8, to `path` atomically."""
    with atomic_open(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def find_run_dir(model: Path) -> Path:
    """Return the folder that is a model file's run folder, if the file belongs to a run."""
    return model.parent.parent if model.parent.name == "checkpoints" else model.parent


def require_empty_dir(out: Path, option: str = "--out") -> None:
    """Raise an error unless `out` is missing or is a folder with only sonant's temporary files."""
    is_empty = os.path.isdir(out) and set(os.listdir(out)) <= {LOCK_NAME, STAGING_DIR}
    if os.path.lexists(out) and not is_empty:
        raise SonantError(f"{out} exists and is not an empty folder. Choose another {option}.")


def require_new_path(out: Path, option: str = "--out") -> None:
    """Raise an error if `out` exists. The message refers to the command's `option`."""
    if os.path.lexists(out):
        raise SonantError(f"{out} exists. Choose another {option}, or remove it.")


class UniqueFileNames:
    """Turns users' names into safe file stems that are distinct, ignoring case, within a folder."""

    def __init__(self) -> None:
        self._taken: dict[str, int] = {}

    def allocate(self, name: str) -> str:
        """Return a stem for `name`, with a suffix such as `-2` if it is already taken."""
        from pathvalidate import sanitize_filename  # Most commands name no files.

        text = name.encode(errors="replace").decode()  # A name from the disk may not be Unicode.
        stem = sanitize_filename(text, "_", max_len=200, fs_encoding="utf-8")
        stem = unique = re.sub(r"^[.-]|^$", "_", stem)  # Not hidden, and not like an option.
        while unique.casefold() in self._taken:
            self._taken[stem.casefold()] += 1
            unique = f"{stem}-{self._taken[stem.casefold()]}"
        self._taken[unique.casefold()] = 1
        return unique


def parse_data_path(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Split `PATH[:split]` into an absolute path and a split. A path that exists is not split."""
    text = os.fspath(source)
    path, colon, split = text.rpartition(":")
    if not text.strip():
        raise SonantError("The path of the data is empty. Name a file or folder.")
    if os.path.exists(next(expand_shard_range(_absolute_path(text)))):
        return _absolute_path(text), None
    if colon and path and os.path.exists(next(expand_shard_range(_absolute_path(path)))):
        return _absolute_path(path), split or None
    raise SonantError(f"{text} does not exist. Check the path.")


def expand_shard_range(path: Path) -> Iterator[Path]:
    """Yield the files meant by a name such as `train-{000..015}.tar`, or else the path itself."""
    match = _SHARD_RANGE.search(path.name)
    if not match or os.path.exists(path) or int(match[2]) < int(match[1]):
        yield path
        return
    for number in range(int(match[1]), int(match[2]) + 1):
        yield path.with_name(path.name.replace(match[0], str(number).zfill(len(match[1])), 1))


def absolute_data_path(source: str | os.PathLike[str]) -> str:
    """Return `PATH[:split]` with its path made absolute."""
    path, split = parse_data_path(source)
    return f"{path}:{split}" if split else str(path)


def _absolute_path(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # Unlike `resolve`, this keeps links.


def looks_like_model(source: str | os.PathLike[str]) -> bool:
    """Return whether a path is a safetensors file, as a model is, or a folder, as a run is."""
    try:
        with Path(source).expanduser().open("rb") as file:
            return file.read(9)[6:] == b"\0\0{"  # A little-endian 64-bit length, and then JSON.
    except (OSError, ValueError):
        return os.path.isdir(os.path.expanduser(source))


@contextmanager
def file_lock(path: StrPath) -> Iterator[None]:
    """Hold the write lock of the file `path`, which need not exist yet.

    A model inside a run folder takes the lock of the run, which its trainer holds.
    """
    real = Path(os.path.realpath(os.path.expanduser(path)))  # Every name for it shares the lock.
    if real.is_dir():
        lock_file = real / LOCK_NAME
    elif run := _enclosing_run_dir(real):
        lock_file, path = run / LOCK_NAME, run
    else:
        lock_file = real.with_name(f".{real.name}{LOCK_NAME}")
    with _hold_lock(lock_file, Path(path)):
        yield


@contextmanager
def dir_lock(folder: StrPath, refusal: str = _IN_USE_MESSAGE) -> Iterator[None]:
    """Hold the write lock of `folder`, which is created if need be and removed if it stays empty.

    `refusal` follows the folder's name in the error that a second writer gets.
    """
    with _hold_lock(Path(os.path.realpath(folder), LOCK_NAME), Path(folder), refusal):
        yield


def _enclosing_run_dir(file: Path) -> Path | None:
    folder = find_run_dir(file)
    return folder if file.suffix == ".sonant" and os.path.isfile(folder / "run.json") else None


@contextmanager
def _hold_lock(lock_file: Path, subject: Path, refusal: str = _IN_USE_MESSAGE) -> Iterator[None]:
    from filelock import FileLock, Timeout  # Imported late, so that --help stays quick.

    new_folders = [folder for folder in lock_file.parents if not os.path.lexists(folder)]
    lock = FileLock(lock_file, thread_local=False)
    with wrap_write_errors(subject):
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise SonantError(f"{subject} {refusal}") from None
    try:
        yield
    finally:
        # Removing the file before releasing it means that it is never another writer's lock.
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
        with suppress(OSError):
            for folder in new_folders:
                folder.rmdir()


@contextmanager
def staged_dir(out: Path, option: str = "--out") -> Iterator[Path]:
    """Yield a hidden folder to fill, whose contents then move into the new or empty folder `out`.

    If the block raises, everything is removed. What a killed command leaves behind is refused as a
    corpus, and is cleared by the next command that writes there.
    """
    if not os.path.isdir(out / STAGING_DIR):
        require_empty_dir(out, option)
    with dir_lock(out):
        require_empty_dir(out, option)
        staging = make_staging_dir(out)
        try:
            yield staging
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        with wrap_write_errors(out):
            move_contents(staging, out)
            staging.rmdir()


def make_staging_dir(folder: Path) -> Path:
    """Create an empty staging folder in `folder`, which counts as unfinished while that exists."""
    staging = folder / STAGING_DIR
    with wrap_write_errors(folder):
        staging.mkdir(exist_ok=True)
        for leftover in staging.iterdir():
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
    return staging


def move_contents(source: Path, target: Path) -> None:
    """Merge one folder into another. Subfolders go first, since tables refer to what they hold."""
    for entry in sorted(source.iterdir(), key=Path.is_file):
        if entry.is_dir() and (target / entry.name).is_dir():
            move_contents(entry, target / entry.name)
            entry.rmdir()
        else:
            entry.replace(target / entry.name)


def partial_path(out: Path) -> Path:
    """Return the hidden path at which the file `out` is kept while it is incomplete."""
    return out.with_name(f".{out.name}{PARTIAL_SUFFIX}")


@contextmanager
def staged_file(out: Path) -> Iterator[Path]:
    """Yield a hidden path to write, which becomes the new file `out` if the block succeeds.

    If the block raises, the hidden file stays until the next attempt, since it may hold hours of
    work. If the block writes nothing, `out` is not created.
    """
    with file_lock(out):
        require_new_path(out)
        partial = partial_path(out)
        with wrap_write_errors(out):
            interrupted_writes = out.parent.glob(f".{glob.escape(partial.name)}.*{PARTIAL_SUFFIX}")
            for leftover in (partial, *interrupted_writes):
                leftover.unlink(missing_ok=True)
        yield partial
        if partial.exists():
            require_new_path(out)
            with wrap_write_errors(out):
                with partial.open("ab") as file:
                    os.fsync(file.fileno())
                partial.replace(out)
