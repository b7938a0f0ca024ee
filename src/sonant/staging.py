"""Results that take long to write, and that appear only once they are whole."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sonant.files import (
    PARTIAL,
    STAGING,
    explaining_writes,
    need_empty_folder,
    refuse_to_replace,
)
from sonant.locking import locked, locked_folder


@contextmanager
def writing_folder(out: Path, option: str = "--out") -> Iterator[Path]:
    """Yield a hidden folder to fill, whose contents then move into the new or empty folder `out`.

    An error takes all of it away. What a killed command leaves is refused as a corpus, and is
    cleared by the next command that writes there.
    """
    if not os.path.isdir(out / STAGING):
        need_empty_folder(out, option)
    with locked_folder(out):
        need_empty_folder(out, option)
        staging = start_staging(out)
        try:
            yield staging
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        with explaining_writes(out):
            move_contents(staging, out)
            staging.rmdir()


def start_staging(folder: Path) -> Path:
    """An empty staging folder inside `folder`, which counts as unfinished until that is removed."""
    with explaining_writes(folder):
        (staging := folder / STAGING).mkdir(exist_ok=True)
        for leftover in staging.iterdir():
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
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
    """Where the file `out` is kept while it is incomplete."""
    return out.with_name(f".{out.name}{PARTIAL}")


@contextmanager
def writing_file(out: Path) -> Iterator[Path]:
    """Yield a hidden path to write. If no error is raised and it exists, it becomes the new file
    `out`. Otherwise it stays until the next attempt, since it may hold hours of work."""
    with locked(out):
        refuse_to_replace(out)
        partial = partial_path(out)
        with explaining_writes(out):
            interrupted_writes = out.parent.glob(f".{glob.escape(partial.name)}.*{PARTIAL}")
            for leftover in (partial, *interrupted_writes):
                leftover.unlink(missing_ok=True)
        yield partial
        if partial.exists():
            refuse_to_replace(out)
            with explaining_writes(out):
                with partial.open("ab") as file:
                    os.fsync(file.fileno())
                partial.replace(out)
