"""What a corpus format provides, and the pieces that formats share."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from sonant.audio.reading import AUDIO_SUFFIXES
from sonant.corpus.utterance import Problem, Utterance

Entry = Utterance | Problem


class CorpusFormat:
    """A layout on disk. Defining a subclass registers it."""

    known: ClassVar[list["CorpusFormat"]] = []
    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        CorpusFormat.known.insert(0, cls())

    def detect(self, path: Path) -> bool:
        raise NotImplementedError

    def read(self, path: Path) -> Iterator[Entry]:
        """Every entry, without opening any audio. A bad line is a `Problem`, not an error."""
        raise NotImplementedError


def locate(name: str, folders: Sequence[Path]) -> Path:
    """The audio file that a corpus calls `name`, which may lack its suffix.

    If there is none, the likeliest path is returned, to be reported when it is read.
    """
    for suffix in ("", *AUDIO_SUFFIXES, ".WAV"):
        for folder in folders:
            for spelling in dict.fromkeys([name, name.replace("\\", "/")]):
                # Unlike Path.is_file, this never raises on a name that is too long.
                if os.path.isfile(path := folder / (spelling + suffix)):  # noqa: PTH113
                    return path
    return folders[0] / name


def parse_seconds(text: str, what: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise ValueError(f"the {what} is {text!r}. Write a number of seconds, such as 1.5.")
    return seconds


def seconds_between(start: float, end: float) -> float:
    if end <= start:
        raise ValueError(f"it runs from {start:g} s to {end:g} s. It must end after it starts.")
    return end - start


def split_key(line: str) -> tuple[str, str]:
    """The first word of a line that is not blank, and the rest."""
    key, *rest = line.split(maxsplit=1)
    return key, "".join(rest)
