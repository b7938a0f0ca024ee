"""Locks that let one command at a time write a file or a folder.

The operating system holds each lock, so a command that is killed blocks nobody. A lock is not
re-entrant: a second writer is refused even in the same thread.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sonant.errors import SonantError
from sonant.files import LOCK, Location, explaining_writes, run_folder_of

_IN_USE = (
    "is in use by another sonant command, which is writing it. "
    "Wait for that to finish, stop it, or write somewhere else."
)


@contextmanager
def locked(path: Location) -> Iterator[None]:
    """Be the only writer of the file `path`, which need not exist yet.

    A model inside a run folder takes the lock of the run, which its trainer holds.
    """
    real = Path(os.path.realpath(os.path.expanduser(path)))  # Every name for it shares the lock.
    if real.is_dir():
        lock_file = real / LOCK
    elif run := _run_holding(real):
        lock_file, path = run / LOCK, run
    else:
        lock_file = real.with_name(f".{real.name}{LOCK}")
    with _holding(lock_file, Path(path)):
        yield


@contextmanager
def locked_folder(folder: Location, refusal: str = _IN_USE) -> Iterator[None]:
    """Be the only writer of `folder`. It is made if need be, and taken away if it stays empty.

    `refusal` follows the folder's name in the error that a second writer gets.
    """
    with _holding(Path(os.path.realpath(folder), LOCK), Path(folder), refusal):
        yield


def _run_holding(file: Path) -> Path | None:
    folder = run_folder_of(file)
    return folder if file.suffix == ".sonant" and os.path.isfile(folder / "run.json") else None


@contextmanager
def _holding(lock_file: Path, subject: Path, refusal: str = _IN_USE) -> Iterator[None]:
    new_folders = [folder for folder in lock_file.parents if not os.path.lexists(folder)]
    lock = FileLock(lock_file, thread_local=False)
    with explaining_writes(subject):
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
