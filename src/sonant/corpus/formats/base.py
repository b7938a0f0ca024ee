"""What a corpus format provides, and the pieces that formats share.

The files of a folder, and which recording each transcript or annotation belongs to.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from sonant.audio.sources import (
    ArchiveSource,
    AudioSource,
    FileSource,
    has_audio_magic,
    has_audio_suffix,
)
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, Utterance

CorpusEntry = Utterance | Problem
SearchDirs = tuple[str, ...]

_ARK_OFFSET = re.compile(r"(.+):(\d{1,18})")
_CLOCK_TIME = re.compile(r"(?:(\d{1,5}):)?(\d{1,4}):(\d{1,2}(?:\.\d*)?)")
_GROUPED_DIGITS = re.compile(r"\d{1,3}([ ,.'])\d{3}(?!\1)[.,]\d+")  # 1,200.5 or 1.200,5
_ABSOLUTE_PATH = re.compile(r"([A-Za-z]:)?[/\\]")
_SHARD_NUMBER = re.compile(r"[-_.]?\d{3,}(-of-\d+.*)?$")


class CorpusFormat:
    """A layout on disk. Defining a subclass registers it."""

    registry: ClassVar[list["CorpusFormat"]] = []
    name: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()
    """Which of `tiers`, `columns` and `transcript_suffix` it obeys."""
    companions: ClassVar[Mapping[str, str]] = {}
    """Files that belong to this format but are not read, by a pattern of their names, each with
    the reason. A file with an empty reason holds no entries, and is not listed. Any other file
    that may hold transcripts and is not read is reported as a problem. `**/name`, in lower case,
    is a file of that name in any folder."""

    def __init_subclass__(cls, register: bool = True) -> None:
        if register:
            CorpusFormat.registry.insert(0, cls())

    def detect(self, path: Path) -> bool:
        raise NotImplementedError

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        """What to read, given the split that was asked for, and the name of each piece."""
        return {path: path.name if path.is_dir() else base_stem(path)}

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        """Yield every entry, without opening any audio.

        An entry that is not used is a `Problem`: it is never dropped, and never raises an error.
        Each entry's `where` starts with the path of its file.
        """
        raise NotImplementedError


def file_problem(file: Path, error: Exception, name: str = "") -> Problem:
    """A file that cannot be read. The error's own place is kept, if it starts with one."""
    if match := re.fullmatch(rf"({re.escape(str(file))}(?::\d+)?): (.*)", str(error), re.DOTALL):
        return Problem(name, match[1], match[2])
    return Problem(name, str(file), str(error))


def base_stem(path: Path) -> str:
    """A file's name without its suffixes, nor the number of a shard."""
    stem = Path(re.sub(r"\.(gz|xz|bz2|zst)$", "", path.name)).stem
    is_shard = re.search(r"\.(parquet|tar|tgz)", path.name)
    return _SHARD_NUMBER.sub("", stem.removesuffix(".tar")) if is_shard else stem


def search_dirs(*folders: Path) -> SearchDirs:
    """Where a relative name may count from. Many tools count from the working folder."""
    return tuple(dict.fromkeys(str(folder) for folder in (*folders, Path.cwd())))


def find_stale_prefix(names: Sequence[str], folders: SearchDirs) -> str:
    """If these are absolute paths from another computer, the start that they must lose for most of
    them to be found. All lose the same start, so two paths never come to name one file."""
    paths = [name for name in names if _ABSOLUTE_PATH.match(name) and len(name) < 1000]
    if not paths or any(FileSource(path, folders).find() for path in paths):
        return ""
    near = tuple(folder for folder in folders if folder == folders[0] or folder != os.getcwd())
    for slash in re.finditer(r"[/\\]+", paths[0]):
        start = paths[0][: slash.end()]
        rests = [path.removeprefix(start) for path in paths if path.startswith(start)]
        if 2 * sum(bool(FileSource(rest, near).find()) for rest in rests) > len(paths):
            return start
    return ""


def parse_audio_source(name: str, folders: SearchDirs) -> AudioSource:
    """A file, or as `feats.ark:123`, a place in a Kaldi archive."""
    if ":" in name and (match := _ARK_OFFSET.fullmatch(name)):
        return ArchiveSource(FileSource(match[1], folders), int(match[2]))
    return FileSource(name, folders)


def parse_seconds(text: str, what: str) -> float:
    """A number, perhaps with a decimal comma, or a time such as `1:02:03.5`."""
    plain = text if text.isascii() else unicodedata.normalize("NFKC", text)
    if grouped := _GROUPED_DIGITS.fullmatch(plain := plain.strip()):
        plain = plain.replace(grouped[1], "")
    plain = plain.replace(",", ".")
    try:
        seconds = float(plain)
    except ValueError:
        clock = _CLOCK_TIME.fullmatch(plain)
        seconds = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3]) if clock else -1
    if not 0 <= seconds < 1e9:
        raise ValueError(f"the {what} is {text!r}. Write seconds, such as 62.5 or 1:02.5.")
    return seconds


def checked_duration(start: float, end: float) -> float:
    if end <= start:
        raise ValueError(f"it runs from {start:g} s to {end:g} s. It must end after it starts.")
    return round(end - start, 9)


def split_first_word(line: str) -> tuple[str, str]:
    """The first word of a line that is not blank, and the rest."""
    key, *rest = line.split(maxsplit=1)
    return key, "".join(rest)


TRANSCRIPT_SUFFIXES = (".lab", ".txt")  # The Montreal Forced Aligner prefers the first.
_SUFFIX_START = re.compile(r"\.|[ _-](?=[^\W\d_])")
_README_NAME = re.compile(r"readme|licen[cs]e|copying|notes?$|sources?$", re.IGNORECASE)


def walk_files(root: Path) -> Iterator[Path]:
    return (Path(folder, name) for folder, names in walk_dirs(root) for name in names)


def walk_dirs(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder with the names of its files, leaving out what is hidden."""
    visited = set()
    for folder, children, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited or "run.json" in names:
            children.clear()  # A link that leads back up, or a run that was made in the corpus.
            continue
        visited.add(real)
        children[:] = sorted(name for name in children if not name.startswith((".", "__MACOSX")))
        yield folder, sorted(name for name in names if not name.startswith("."))


def is_audio_file(file: Path) -> bool:
    if file.suffix or not file.is_file():
        return has_audio_suffix(file.name)
    with file.open("rb") as opened:
        return has_audio_magic(opened.read(12))


def is_transcript_file(file: Path) -> bool:
    return file.suffix.lower() in TRANSCRIPT_SUFFIXES


def has_suffix(file: Path, suffix: str) -> bool:
    """The suffix may be any end of the name, such as `.normalized.txt` or `_tx.txt`."""
    return file.name.lower().endswith(suffix.lower()) and not has_audio_suffix(file.name)


def suffix_after_recording(name: str, is_recording: Callable[[str], object]) -> str | None:
    """If a file's name is a recording's and then a suffix, the shortest such suffix."""
    starts = [match.start() for match in _SUFFIX_START.finditer(name)]
    return next((name[at:] for at in reversed(starts) if is_recording(name[:at])), None)


def is_readme(file: Path) -> bool:
    is_prose = file.suffix.lower() in ("", ".txt", ".md", ".rst")
    return is_prose and bool(_README_NAME.match(file.stem)) and file.is_file()
