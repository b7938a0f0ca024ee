"""Finding the corpus at a path: its formats, and the files and folders to read."""

import os
from dataclasses import dataclass
from pathlib import Path

from sonant.audio.sources import File, has_audio_suffix
from sonant.corpus.annotations.tiers import reader_of
from sonant.corpus.formats.base import CorpusFormat
from sonant.corpus.formats.folder import ABOUT_THE_CORPUS, TRANSCRIPT_SUFFIXES, Folder
from sonant.corpus.formats.manifest import Manifest
from sonant.corpus.options import Reading
from sonant.errors import SonantError
from sonant.files import expand_range

_DEPTH = 3  # How many folders down a corpus is looked for.
_MOST_TEXT_FILES = 20  # More than this in a folder are transcripts, not lists.


@dataclass(frozen=True)
class Part:
    path: Path
    format: CorpusFormat
    name: str
    """The split that it is, unless its entries say."""


def find_parts(path: Path, split: str | None, reading: Reading) -> list[Part]:
    """`path` if it is in a known format, or else the nearest things inside it that are."""
    try:
        found: dict[Path, CorpusFormat] = {}
        for one in expand_range(path):
            if not one.exists():
                raise SonantError(f"{one} does not exist. Check the range in {path.name}.")
            found |= _search(one, _DEPTH)
        if not found and Folder().detect(path):
            found = {path: Folder()}
        elif not found and path.is_file() and "audio" in reading.columns:
            found = {path: Manifest()}
        return [
            Part(part, layout, name)
            for one, layout in found.items()
            for part, name in layout.parts(one, split).items()
        ]
    except OSError as error:
        raise SonantError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _search(path: Path, depth: int) -> dict[Path, CorpusFormat]:
    if path.is_file() and reader_of(path):
        return {}
    if layout := _detect(path):
        return {path: layout}
    level = [path] if path.is_dir() else []
    for _ in range(depth):
        children = [child for folder in level for child in _candidates(folder)]
        if found := {child: layout for child in children if (layout := _detect(child))}:
            return found
        level = [child for child in children if child.is_dir()]
    return {}


def _candidates(folder: Path) -> list[Path]:
    """What could be a corpus. Recordings and the files that go with them cannot."""
    with os.scandir(folder) as entries:
        names = sorted(one.name for one in entries if not one.name.startswith((".", "~$", "__")))
    paths = [folder / name for name in names if not has_audio_suffix(name)]
    if (folder / "run.json").exists():  # A run folder that was made inside the corpus.
        return []
    texts = [path for path in paths if path.suffix.lower() in (*TRANSCRIPT_SUFFIXES, ".json")]
    if len(texts) <= _MOST_TEXT_FILES:
        texts = [path for path in texts if _has_recording(path)]
    skipped = {*texts, *(path for path in paths if _is_about_the_corpus(path))}
    return [path for path in paths if path not in skipped and not reader_of(path, False)]


def _is_about_the_corpus(path: Path) -> bool:
    """A README may well show an example of a table."""
    is_prose = path.suffix.lower() in ("", ".txt", ".md", ".rst")
    return is_prose and bool(ABOUT_THE_CORPUS.match(path.stem)) and path.is_file()


def _has_recording(text: Path) -> bool:
    return has_audio_suffix(File(text.stem, (str(text.parent),)).find() or "")


def _detect(path: Path) -> CorpusFormat | None:
    if not (path.is_file() or path.is_dir()):
        return None
    return next((layout for layout in CorpusFormat.known if layout.detect(path)), None)
