"""How each file in a folder of results was made, so that a rerun knows which to make again.

Where results go, as they come: standard output, one file, or a file for each recording.
"""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from sonant.corpus.utterance import Utterance
from sonant.model.file_format import find_model_file
from sonant.recognition.output.formats import (
    OUTPUT_FORMATS,
    FormatOptions,
    RecognitionResult,
    UtteranceResults,
    recording_name,
)
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.files import (
    UniqueFileNames,
    atomic_write,
    dir_lock,
    file_lock,
    partial_path,
    require_new_path,
    staged_file,
    wrap_write_errors,
)

PROVENANCE_FILE = ".sonant-results"


class Provenance(NamedTuple):
    """Digests of all that a result depends on. They give away no path and no text."""

    model_hash: str
    recording_path: str
    recording_state: str
    segments: str

    @classmethod
    def from_utterances(
        cls, method: str, utterances: Sequence[Utterance], texts: str | None
    ) -> "Provenance":
        """For the utterances of one recording. `texts` names their transcript, if it is used."""
        source = utterances[0].audio.source
        segments = [
            (one.audio.offset, one.audio.duration, one.audio.channel, one.label("speaker"))
            for one in utterances
        ]
        transcripts = [one.transcript(texts) for one in utterances] if texts else []
        path = os.path.realpath(str(source))
        state = _file_state(path) or path
        return cls(method, _hash_json(path), _hash_json(state), _hash_json([segments, transcripts]))

    def is_same_recording(self, other: "Provenance") -> bool:
        """A recording may have been moved, or changed where it lies, but not both."""
        return (
            self.recording_path == other.recording_path
            or self.recording_state == other.recording_state
        )

    def is_same_result(self, other: "Provenance") -> bool:
        return self._replace(recording_path=other.recording_path) == other


def hash_model_and_options(model: str, options: Mapping[str, object]) -> str:
    """A digest of a model's contents, of the options, and of the files that those name."""
    if path := find_model_file(model):
        with suppress(OSError), path.open("rb") as file:  # Loading it reports any error.
            model = hashlib.file_digest(file, "sha256").hexdigest()
    values = [value if isinstance(value, tuple) else (value,) for value in options.values()]
    files = [_file_state(item) for value in values for item in value]
    return _hash_json([model, options, files])


def _file_state(value: object) -> tuple[int, int] | None:
    """The size and modification time of the file or run's model that `value` names, if any."""
    if isinstance(value, str | Path):
        for path in (os.path.expanduser(value), os.path.join(value, "model.sonant")):
            if os.path.isfile(path):
                status = os.stat(path)
                return status.st_size, status.st_mtime_ns
    return None


def _hash_json(value: object) -> str:
    return _hash_bytes(json.dumps(value, default=str, sort_keys=True).encode())


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class ProvenanceLog:
    """A hidden file in the folder, which gets a line of JSON before each result is written."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / PROVENANCE_FILE
        self._entries: dict[str, tuple[str, Provenance]] = {}
        with wrap_write_errors(self._path):
            lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        for line in lines:
            with suppress(ValueError, TypeError, RecursionError):  # A kill may cut a line short.
                name, content, *provenance = map(str, json.loads(line))
                self._entries[name] = content, Provenance(*provenance)

    def files_of_other_models(self, method: str) -> list[str]:
        return [name for name, (_, made) in self._entries.items() if made.model_hash != method]

    def lookup(self, path: Path) -> Provenance | None:
        """`None` unless sonant wrote the file and nobody has changed it since."""
        with suppress(KeyError, OSError):
            content, provenance = self._entries[path.name]
            if not path.is_symlink() and _hash_bytes(path.read_bytes()) == content:
                return provenance
        return None

    def add(self, path: Path, content: bytes, provenance: Provenance) -> None:
        line = json.dumps([path.name, _hash_bytes(content), *provenance])
        with wrap_write_errors(self._path), self._path.open("ab") as file:
            file.write(f"\n{line}".encode())  # The newline first ends any line that was cut short.


def choose_format(given: str | None, out: Path | None, choices: Sequence[str]) -> str:
    """That which was asked for, or which the name of `out` implies, or else the first choice."""
    implied = _format_from_suffix(out)
    if implied and (given or implied) != implied and {given, implied} != {"json", "jsonl"}:
        raise SonantError(f"--out {out} is not a name for --format {given}. Change one of them.")
    if (chosen := given or implied or choices[0]) not in choices:
        raise SonantError(f"--out {out}: the format must be one of {', '.join(choices)}.")
    return chosen


def _format_from_suffix(out: Path | None) -> str | None:
    suffix = out.suffix.lower() if out and not out.is_dir() else ""
    return next(
        (name for name, one in OUTPUT_FORMATS.items() if one.suffix.lower() == suffix), None
    )


class ResultWriter:
    """Enter it before use: it then is the only writer of `out`, and knows what is left to do."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        kind: str,
        out: Path | None,
        style: FormatOptions,
        method: str | None = None,
        transcript: str | None = None,
    ) -> None:
        """An `out` that is not named like a file of this kind is a folder.

        `method` is the digest of the model and its options. It is `None` for live audio, whose
        results cannot be made again, and so are saved as they come and never replaced.
        `transcript` names the utterances' text, if the results depend on it.
        """
        self._format, self._out, self._options = OUTPUT_FORMATS[kind], out, style
        self._model_hash, self._transcript_name = method, transcript
        self._stack = ExitStack()
        self._file: Path | None = None
        self._planned: list[tuple[Path, Provenance]] = []
        self._groups = [[utterance] for utterance in utterances]
        self._is_folder = bool(out and not _format_from_suffix(out))
        if self._is_folder or self._format.per_recording:
            recordings: dict[object, list[Utterance]] = {}
            for utterance in utterances:
                recordings.setdefault(utterance.audio.source, []).append(utterance)
            self._groups = list(recordings.values())
        if not self._is_folder and self._format.per_recording and len(self._groups) > 1:
            raise SonantError(
                f"A file in --format {kind} is about one recording, and there are "
                f"{len(self._groups):,}. Name a folder for them with --out FOLDER."
            )
        if out:
            self._options = replace(style, folder=out if self._is_folder else out.parent)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if (out := self._out) and self._is_folder:
                if os.path.lexists(out) and not out.is_dir():
                    raise SonantError(f"--out {out} is a file. Name a folder, or a new file.")
                stack.enter_context(dir_lock(out))
                self._plan_files(out)
            elif out and self._model_hash is None and self.can_append:
                stack.enter_context(file_lock(out))
                require_new_path(out)
                self._file = out
            elif out:
                self._file = stack.enter_context(staged_file(out))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        if exception[0] and self._file and self._file != self._out and self._file.exists():
            log.warning("%s was not finished. The results so far are in %s", self._out, self._file)
        self._stack.__exit__(*exception)

    def _plan_files(self, folder: Path) -> None:
        """A file is made again only if sonant wrote it, nobody has changed it, and the model, the
        options or the input now differ. So a job that was stopped can simply be run again."""
        self._provenance, names = ProvenanceLog(folder), UniqueFileNames()
        kept, outdated, groups = list[str](), list[Path](), list[list[Utterance]]()
        for group in self._groups:
            path = folder / (names.allocate(recording_name(group[0])) + self._format.suffix)
            wanted = Provenance.from_utterances(
                self._model_hash or "", group, self._transcript_name
            )
            if os.path.lexists(path):
                found = self._provenance.lookup(path) if self._model_hash else None
                if found and not found.is_same_recording(wanted):
                    raise SonantError(
                        f"{path} is the result for another recording of the same name. "
                        "Choose another --out, or remove it."
                    )
                if not found or found.is_same_result(wanted):
                    kept.append(path.name)
                    continue
                outdated.append(path)
            self._planned.append((path, wanted))
            groups.append(group)
        if kept and not groups:
            raise SonantError(
                f"{folder} has {format_first_few(kept)} already. Choose another --out."
            )
        if kept:
            message = "Files that exist, and are not made again (%d): %s"
            log.warning(message, len(kept), format_first_few(kept))
        self._groups, self._outdated = groups, outdated

    def _remove_outdated(self, folder: Path) -> None:
        """All go first, so that a job that stops early leaves no mixture of two models' results."""
        if self._outdated:
            message = "Replacing files that came from another model, other options or other input"
            names = [path.name for path in self._outdated]
            log.warning("%s (%d): %s", message, len(names), format_first_few(names))
        with wrap_write_errors(folder):
            for path in self._outdated:
                path.unlink(missing_ok=True)
        others = (
            self._provenance.files_of_other_models(self._model_hash) if self._model_hash else []
        )
        if others := [name for name in others if self._provenance.lookup(folder / name)]:
            message = "Files outside this job that came from another model or other options"
            log.warning("%s (%d): %s", message, len(others), format_first_few(others))

    @property
    def utterances(self) -> list[Utterance]:
        """Those that are wanted, in the order in which `write` expects their results."""
        return [utterance for group in self._groups for utterance in group]

    @property
    def can_append(self) -> bool:
        """Whether `write` may be called again, with more of the same utterances."""
        return not (self._is_folder or self._format.per_recording)

    def make_folder(self) -> None:
        """A place that cannot be written is found out before any work is done."""
        if self._out:
            with wrap_write_errors(self._out):
                self._options.folder.mkdir(parents=True, exist_ok=True)

    def write(self, results: Iterable[RecognitionResult]) -> None:
        if self._is_folder:
            self._remove_outdated(self._options.folder)
        pairs = zip(self.utterances, results, strict=True)
        for at, group in enumerate(self._groups):
            own = list(itertools.islice(pairs, len(group)))
            failures = sum(isinstance(result, SonantError) for _, result in own)
            if failures == len(own) and not self.can_append:
                continue
            if self._is_folder:
                self._write_in_folder(*self._planned[at], own, is_whole=not failures)
            elif self._file and self._out:
                with wrap_write_errors(self._out), self._file.open("ab") as file:
                    file.write(self._format.render(own, self._options).encode(errors="replace"))
                if failures and not self.can_append:
                    raise SonantError(
                        f"{failures} of the {len(own)} segments failed, so {self._out} was not "
                        "written. Mend them and run the command again."
                    )
            else:
                print(self._format.render(own, self._options), end="", flush=True)
        next(pairs, None)  # Lets whatever makes the results come to its end.

    def _write_in_folder(
        self, path: Path, provenance: Provenance, results: UtteranceResults, is_whole: bool
    ) -> None:
        style = replace(self._options, has_ids=len(results) > 1)
        content = self._format.render(results, style).encode(errors="replace")
        if not is_whole:
            atomic_write(partial := partial_path(path), content)
            log.warning("%s was not written, as segments failed. The rest is in %s", path, partial)
            return
        require_new_path(path)
        if self._model_hash:
            self._provenance.add(path, content, provenance)
        atomic_write(path, content)
        partial_path(path).unlink(missing_ok=True)
