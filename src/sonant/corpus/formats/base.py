"""The base class of corpus formats, and the helpers that they share.

The helpers resolve audio paths, parse times, walk folders and classify files by name.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, TypeVar

from sonant.audio import sources
from sonant.audio.sources import AudioSource, FileSource, has_audio_suffix
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, Utterance

CorpusEntry = Utterance | Problem
"""What a reader yields for each entry: an utterance, or the reason why there is none."""
SearchDirs = tuple[str, ...]
"""The folders against which a relative audio path is tried, in order."""
_T = TypeVar("_T")
_K = TypeVar("_K")

TRANSCRIPT_SUFFIXES = (".lab", ".txt")  # The Montreal Forced Aligner prefers the first.
_SUFFIX_START = re.compile(r"\.|[ _-](?=[^\W\d_])")
_README_NAME = re.compile(r"readme|licen[cs]e|copying|notes?$|sources?$", re.IGNORECASE)
_ARK_OFFSET = re.compile(r"(.+):(\d{1,18})")
_CLOCK_TIME = re.compile(r"(?:(\d{1,5}):)?(\d{1,4}):(\d{1,2}(?:\.\d*)?)")
_GROUPED_DIGITS = re.compile(r"\d{1,3}([ ,.'])\d{3}(?!\1)[.,]\d+")  # 1,200.5 or 1.200,5
_ABSOLUTE_PATH = re.compile(r"([A-Za-z]:)?[/\\]")
_SHARD_NUMBER = re.compile(r"[-_.]?\d{3,}(-of-\d+.*)?$")


class CorpusFormat:
    """The base class of readers for one layout on disk. Defining a subclass registers it."""

    registry: ClassVar[list["CorpusFormat"]] = []
    name: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()
    """The options that the format obeys, out of `tiers`, `columns` and `transcript_suffix`."""
    companions: ClassVar[Mapping[str, str]] = {}
    """The files that belong to this format but are not read, as a map from a glob to the reason.

    A file with an empty reason holds no entries, and is not listed. Any other file that may hold
    transcripts and is not read is reported as a problem. The glob `**/name`, in lower case, matches
    a file of that name in any folder.
    """

    def __init_subclass__(cls, register: bool = True) -> None:
        if register:
            CorpusFormat.registry.insert(0, cls())

    def detect(self, path: Path) -> bool:
        """Return whether a file or folder is in this format."""
        raise NotImplementedError

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        """Return the paths to pass to `read`, each with the name of the split that it holds.

        `split` is the split that the user asked for, if any.
        """
        return {path: path.name if path.is_dir() else base_stem(path)}

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        """Yield every entry, without opening any audio.

        An entry that is not used is a `Problem`: it is never dropped, and never raises an error.
        Each entry's `where` starts with the path of its file.
        """
        raise NotImplementedError


def file_problem(file: Path, error: Exception, name: str = "") -> Problem:
    """Turn an error about a file into a `Problem`, keeping any `file:line` that starts it."""
    if match := re.fullmatch(rf"({re.escape(str(file))}(?::\d+)?): (.*)", str(error), re.DOTALL):
        return Problem(name, match[1], match[2])
    return Problem(name, str(file), str(error))


def group_by(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    """Group items by a key, keeping their order."""
    groups: dict[_K, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def base_stem(path: Path) -> str:
    """Return a file's name without its suffixes or shard number: `train` for `train-001.tar.gz`."""
    stem = Path(re.sub(r"\.(gz|xz|bz2|zst)$", "", path.name)).stem
    is_shard = re.search(r"\.(parquet|tar|tgz)", path.name)
    return _SHARD_NUMBER.sub("", stem.removesuffix(".tar")) if is_shard else stem


def search_dirs(*folders: Path) -> SearchDirs:
    """Return `folders` and then the working folder, to which many tools' paths are relative."""
    return tuple(dict.fromkeys(str(folder) for folder in (*folders, Path.cwd())))


def find_stale_prefix(names: Sequence[str], folders: SearchDirs) -> str:
    """Find the prefix to strip from absolute paths that were written on another computer.

    The result is the shortest prefix without which most of the files are found in `folders`, or an
    empty string if there is none. All paths lose the same prefix, so two of them never come to name
    one file.
    """
    paths = [name for name in names if _ABSOLUTE_PATH.match(name) and len(name) < 1000]
    if not paths or any(FileSource(path, folders).find() for path in paths):
        return ""
    corpus_dirs = tuple(path for path in folders if path == folders[0] or path != os.getcwd())
    for slash in re.finditer(r"[/\\]+", paths[0]):
        prefix = paths[0][: slash.end()]
        suffixes = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
        if 2 * sum(bool(FileSource(suffix, corpus_dirs).find()) for suffix in suffixes) > len(
            paths
        ):
            return prefix
    return ""


def parse_audio_source(name: str, folders: SearchDirs) -> AudioSource:
    """Parse the name of an audio file, or of an offset in a Kaldi archive, like `feats.ark:123`."""
    if ":" in name and (match := _ARK_OFFSET.fullmatch(name)):
        return sources.ArchiveSource(FileSource(match[1], folders), int(match[2]))
    return FileSource(name, folders)


def parse_seconds(text: str, what: str) -> float:
    """Parse a number of seconds, perhaps with a decimal comma, or a time such as `1:02:03.5`.

    Anything else raises a `ValueError` that calls the value `what`, such as "start".
    """
    number = (text if text.isascii() else unicodedata.normalize("NFKC", text)).strip()
    if grouped := _GROUPED_DIGITS.fullmatch(number):
        number = number.replace(grouped[1], "")
    number = number.replace(",", ".")
    try:
        seconds = float(number)
    except ValueError:
        clock = _CLOCK_TIME.fullmatch(number)
        seconds = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3]) if clock else -1
    if not 0 <= seconds < 1e9:
        raise ValueError(f"the {what} is {text!r}. Write seconds, such as 62.5 or 1:02.5.")
    return seconds


def checked_duration(start: float, end: float) -> float:
    """Return `end - start`, or raise `ValueError` if that is not positive."""
    if end <= start:
        raise ValueError(f"it runs from {start:g} s to {end:g} s. It must end after it starts.")
    return round(end - start, 9)


def split_first_word(line: str) -> tuple[str, str]:
    """Split a non-blank line into its first word and the rest."""
    key, *rest = line.split(maxsplit=1)
    return key, "".join(rest)


def walk_files(root: Path) -> Iterator[Path]:
    """Yield every file below `root` that `walk_dirs` lists."""
    return (Path(folder, name) for folder, names in walk_dirs(root) for name in names)


def walk_dirs(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder below `root` with its sorted file names, skipping hidden ones and runs."""
    visited = set()
    for folder, children, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited or "run.json" in names:
            children.clear()  # A link that leads back up, or a run that was made in the corpus.
            continue
        visited.add(real)
        children[:] = sorted(name for name in children if not name.startswith((".", "__MACOSX")))
        yield folder, sorted(name for name in names if not name.startswith("."))


def is_audio_file(file: Path) -> bool:
    """Return whether a file is audio, judging by its suffix or, if it has none, its first bytes."""
    if file.suffix or not file.is_file():
        return has_audio_suffix(file.name)
    with file.open("rb") as opened:
        return sources.has_audio_magic(opened.read(12))


def is_transcript_file(file: Path) -> bool:
    """Return whether a file has the suffix of a plain transcript."""
    return file.suffix.lower() in TRANSCRIPT_SUFFIXES


def has_suffix(file: Path, suffix: str) -> bool:
    """Return whether a non-audio file's name ends in `suffix`, such as `.lab` or `_tx.txt`."""
    return file.name.lower().endswith(suffix.lower()) and not has_audio_suffix(file.name)


def suffix_after_recording(name: str, is_recording: Callable[[str], object]) -> str | None:
    """If `name` is a recording's name followed by a suffix, return the shortest such suffix."""
    starts = [match.start() for match in _SUFFIX_START.finditer(name)]
    return next((name[i:] for i in reversed(starts) if is_recording(name[:i])), None)


def is_readme(file: Path) -> bool:
    """Return whether a file looks like documentation, such as a README or a licence."""
    is_prose = file.suffix.lower() in ("", ".txt", ".md", ".rst")
    return is_prose and bool(_README_NAME.match(file.stem)) and file.is_file()
