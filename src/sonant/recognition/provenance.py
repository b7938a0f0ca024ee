"""How each file in a folder of results was made, so that a rerun knows which to make again."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sonant.corpus.utterance import Utterance
from sonant.files import explaining_writes
from sonant.model.files import model_path

RECORD = ".sonant-results"


class Provenance(NamedTuple):
    """Digests of all that a result depends on. They give away no path and no text."""

    method: str
    recording_path: str
    recording_state: str
    segments: str

    @classmethod
    def of(cls, method: str, utterances: Sequence[Utterance], texts: str | None) -> "Provenance":
        """For the utterances of one recording. `texts` names their transcript, if it is used."""
        source = utterances[0].audio.source
        segments = [
            (one.audio.offset, one.audio.duration, one.audio.channel, one.label("speaker"))
            for one in utterances
        ]
        transcripts = [one.transcript(texts) for one in utterances] if texts else []
        path = os.path.realpath(str(source))
        state = _file_state(path) or path
        return cls(method, _digest(path), _digest(state), _digest([segments, transcripts]))

    def has_recording_of(self, other: "Provenance") -> bool:
        """A recording may have been moved, or changed where it lies, but not both."""
        return (
            self.recording_path == other.recording_path
            or self.recording_state == other.recording_state
        )

    def gives_result_of(self, other: "Provenance") -> bool:
        return self._replace(recording_path=other.recording_path) == other


def describe_method(model: str, options: Mapping[str, object]) -> str:
    """A digest of a model's contents, of the options, and of the files that those name."""
    if path := model_path(model):
        with suppress(OSError), path.open("rb") as file:  # Loading it reports any error.
            model = hashlib.file_digest(file, "sha256").hexdigest()
    values = [value if isinstance(value, tuple) else (value,) for value in options.values()]
    files = [_file_state(item) for value in values for item in value]
    return _digest([model, options, files])


def _file_state(value: object) -> tuple[int, int] | None:
    """The size and modification time of the file or run's model that `value` names, if any."""
    if isinstance(value, str | Path):
        for path in (os.path.expanduser(value), os.path.join(value, "model.sonant")):
            if os.path.isfile(path):
                status = os.stat(path)
                return status.st_size, status.st_mtime_ns
    return None


def _digest(value: object) -> str:
    return _content_digest(json.dumps(value, default=str, sort_keys=True).encode())


def _content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class ResultRecord:
    """A hidden file in the folder, which gets a line of JSON before each result is written."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / RECORD
        self._entries: dict[str, tuple[str, Provenance]] = {}
        with explaining_writes(self._path):
            lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        for line in lines:
            with suppress(ValueError, TypeError, RecursionError):  # A kill may cut a line short.
                name, content, *provenance = map(str, json.loads(line))
                self._entries[name] = content, Provenance(*provenance)

    def names_made_otherwise(self, method: str) -> list[str]:
        return [name for name, (_, made) in self._entries.items() if made.method != method]

    def provenance_of(self, path: Path) -> Provenance | None:
        """`None` unless sonant wrote the file and nobody has changed it since."""
        with suppress(KeyError, OSError):
            content, provenance = self._entries[path.name]
            if not path.is_symlink() and _content_digest(path.read_bytes()) == content:
                return provenance
        return None

    def add(self, path: Path, content: bytes, provenance: Provenance) -> None:
        line = json.dumps([path.name, _content_digest(content), *provenance])
        with explaining_writes(self._path), self._path.open("ab") as file:
            file.write(f"\n{line}".encode())  # The newline first ends any line that was cut short.
