"""Writing results as they come: to standard output, to one file, or to a file for each recording.

A folder of results has a log of how each file was made (its provenance), so that a job that is run
again knows which files to keep and which to make again.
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
from sonant.model.file_format import model_digest
from sonant.recognition.output import formats
from sonant.recognition.output.formats import OUTPUT_FORMATS, FormatOptions, RecognitionResult
from sonant.utils import files
from sonant.utils.console import format_first_few, log, warn_of_items
from sonant.utils.errors import SonantError

PROVENANCE_FILE = ".sonant-results"


def choose_format(requested: str | None, out: Path | None, choices: Sequence[str]) -> str:
    """Return the format that is requested, or that `out`'s suffix implies, or the first choice."""
    implied = _format_from_suffix(out)
    if implied and requested and requested != implied and {requested, implied} != {"json", "jsonl"}:
        raise SonantError(
            f"--out {out} is not a name for --format {requested}. Change one of them."
        )
    kind = requested or implied or choices[0]
    if kind not in choices:
        raise SonantError(f"--out {out}: the format must be one of {', '.join(choices)}.")
    return kind


def _format_from_suffix(out: Path | None) -> str | None:
    kinds = {fmt.suffix.lower(): kind for kind, fmt in OUTPUT_FORMATS.items()}
    return kinds.get(out.suffix.lower()) if out and not out.is_dir() else None


class ResultWriter:
    """Sends the results for some utterances to their destination.

    Use it in a `with` block, which locks the destination and works out what is left to do. Then
    pass `write` a result for each of its `utterances`.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        kind: str,
        out: Path | None,
        options: FormatOptions,
        model_hash: str | None = None,
        transcript_name: str | None = None,
    ) -> None:
        """`kind` names the format. An `out` that does not have a format's suffix is a folder.

        `model_hash` comes from `hash_model_and_options`. It is `None` for live audio, whose results
        cannot be made again, and so are saved as they come and never replaced. `transcript_name`
        says which of the utterances' transcripts the results depend on, if any.
        """
        self._format, self._out, self._options = OUTPUT_FORMATS[kind], out, options
        self._model_hash, self._transcript_name = model_hash, transcript_name
        self._is_folder = bool(out and not _format_from_suffix(out))
        if out:
            self._options = replace(options, folder=out if self._is_folder else out.parent)
        self._file: Path | None = None
        self._planned: list[tuple[Path, Provenance]] = []  # In a folder, a file for each group.
        self._groups = [[utt] for utt in utterances]  # The utterances that are written together.
        if not self.can_append:
            by_recording: dict[object, list[Utterance]] = {}
            for utt in utterances:
                by_recording.setdefault(utt.audio.source, []).append(utt)
            self._groups = list(by_recording.values())
            if not self._is_folder and len(self._groups) > 1:
                raise SonantError(
                    f"A file in --format {kind} is about one recording, and there are "
                    f"{len(self._groups):,}. Name a folder for them with --out FOLDER."
                )

    def __enter__(self) -> Self:
        out = self._out
        with ExitStack() as stack:
            if out and self._is_folder:
                if os.path.lexists(out) and not out.is_dir():
                    raise SonantError(f"--out {out} is a file. Name a folder, or a new file.")
                stack.enter_context(files.dir_lock(out))
                self._plan_files(out)
            elif out and self._model_hash is None and self.can_append:
                stack.enter_context(files.file_lock(out))
                files.require_new_path(out)
                self._file = out
            elif out:
                self._file = stack.enter_context(files.staged_file(out))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        if exception[0] and self._file and self._file != self._out and self._file.exists():
            log.warning("%s was not finished. The results so far are in %s", self._out, self._file)
        self._stack.__exit__(*exception)

    @property
    def utterances(self) -> list[Utterance]:
        """The utterances that still need results, in the order in which `write` expects them."""
        return [utt for group in self._groups for utt in group]

    @property
    def can_append(self) -> bool:
        """Whether `write` may be called again, with more results for the same utterances."""
        return not (self._is_folder or self._format.per_recording)

    def make_folder(self) -> None:
        """Create the output's folder now, so that a failure shows before any work is done."""
        if self._out:
            with files.wrap_write_errors(self._out):
                self._options.folder.mkdir(parents=True, exist_ok=True)

    def write(self, results: Iterable[RecognitionResult]) -> None:
        """Write each line or file as soon as all of its results have come."""
        if self._is_folder:
            self._remove_outdated(self._options.folder)
        remaining = zip(self.utterances, results, strict=True)
        for index, group in enumerate(self._groups):
            pairs = list(itertools.islice(remaining, len(group)))
            num_failed = sum(isinstance(result, SonantError) for _, result in pairs)
            if num_failed == len(pairs) and not self.can_append:
                continue
            if self._is_folder:
                self._write_in_folder(*self._planned[index], pairs, is_complete=not num_failed)
            elif self._file and self._out:
                with files.wrap_write_errors(self._out), self._file.open("ab") as file:
                    file.write(self._format.render(pairs, self._options).encode(errors="replace"))
                if num_failed and not self.can_append:
                    raise SonantError(
                        f"{num_failed} of the {len(pairs)} segments failed, so {self._out} was not "
                        "written. Fix them and run the command again."
                    )
            else:
                print(self._format.render(pairs, self._options), end="", flush=True)
        next(remaining, None)  # This lets the generator of the results run to its end.

    def _plan_files(self, folder: Path) -> None:
        """Decide which of the folder's files to make, so that a stopped job can be run again.

        An existing file is made again only if sonant wrote it, nobody has changed it, and the
        model, the options or the input now differ.
        """
        self._provenance, names = ProvenanceLog(folder), files.UniqueFileNames()
        self._outdated: list[Path] = []
        kept, groups = [], []
        for group in self._groups:
            path = folder / (names.allocate(formats.recording_name(group[0])) + self._format.suffix)
            new = Provenance.from_utterances(self._model_hash or "", group, self._transcript_name)
            if os.path.lexists(path):
                old = self._provenance.lookup(path) if self._model_hash else None
                if old and not old.is_same_recording(new):
                    raise SonantError(
                        f"{path} is the result for another recording of the same name. "
                        "Choose another --out, or remove it."
                    )
                if not old or old.is_same_result(new):
                    kept.append(path.name)
                    continue
                self._outdated.append(path)
            self._planned.append((path, new))
            groups.append(group)
        if kept and not groups:
            listed = format_first_few(kept)
            raise SonantError(f"{folder} has {listed} already. Choose another --out.")
        warn_of_items("Output files that already exist and were kept", kept)
        self._groups = groups

    def _remove_outdated(self, folder: Path) -> None:
        """Remove them all first, so that a job that stops leaves no mixture of models' results."""
        heading = "Replacing files that came from another model, other options or other input"
        warn_of_items(heading, [path.name for path in self._outdated])
        with files.wrap_write_errors(folder):
            for path in self._outdated:
                path.unlink(missing_ok=True)
        if self._model_hash:
            heading = "Files outside this job that came from another model or other options"
            warn_of_items(heading, self._provenance.files_of_other_models(self._model_hash))

    def _write_in_folder(
        self,
        path: Path,
        provenance: "Provenance",
        results: formats.UtteranceResults,
        is_complete: bool,
    ) -> None:
        options = replace(self._options, has_ids=len(results) > 1)
        content = self._format.render(results, options).encode(errors="replace")
        partial = files.partial_path(path)
        if not is_complete:
            files.atomic_write(partial, content)
            log.warning("%s was not written, as segments failed. The rest is in %s", path, partial)
            return
        files.require_new_path(path)
        if self._model_hash:
            self._provenance.add(path, content, provenance)
        files.atomic_write(path, content)
        partial.unlink(missing_ok=True)


class Provenance(NamedTuple):
    """Hashes of all that a result depends on. They give away no path and no text."""

    model_hash: str
    recording_path: str
    recording_state: str
    """The hash of the recording's size and modification time."""
    segments: str
    """The hash of the utterances' times, channels and speakers, and any transcripts used."""

    @classmethod
    def from_utterances(
        cls, model_hash: str, utterances: Sequence[Utterance], transcript_name: str | None
    ) -> "Provenance":
        """Return the provenance of the result for one recording's utterances."""
        segments = [
            (utt.audio.offset, utt.audio.duration, utt.audio.channel, utt.label("speaker"))
            for utt in utterances
        ]
        texts = [utt.transcript(transcript_name) for utt in utterances] if transcript_name else []
        path = os.path.realpath(str(utterances[0].audio.source))
        state = _file_state(path) or path
        return cls(model_hash, _hash_json(path), _hash_json(state), _hash_json([segments, texts]))

    def is_same_recording(self, other: "Provenance") -> bool:
        """Return whether the recording is the same. It may have moved or changed, but not both."""
        is_same_path = self.recording_path == other.recording_path
        return is_same_path or self.recording_state == other.recording_state

    def is_same_result(self, other: "Provenance") -> bool:
        """Return whether nothing differs, except perhaps where the recording is."""
        return self._replace(recording_path=other.recording_path) == other


class ProvenanceLog:
    """A hidden file in a folder of results, which gets a line of JSON before each is written."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / PROVENANCE_FILE
        self._entries: dict[str, tuple[str, Provenance]] = {}
        with files.wrap_write_errors(self._path):
            lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        for line in lines:
            with suppress(ValueError, TypeError, RecursionError):  # A kill may cut a line short.
                name, content_hash, *provenance = map(str, json.loads(line))
                self._entries[name] = content_hash, Provenance(*provenance)

    def add(self, path: Path, content: bytes, provenance: Provenance) -> None:
        """Record that `content` is about to be written to `path`."""
        line = json.dumps([path.name, _hash_bytes(content), *provenance])
        with files.wrap_write_errors(self._path), self._path.open("ab") as file:
            file.write(f"\n{line}".encode())  # The newline first ends any line that was cut short.

    def lookup(self, path: Path) -> Provenance | None:
        """Return a file's provenance, if sonant wrote it and nobody has changed it since."""
        with suppress(KeyError, OSError):
            content_hash, provenance = self._entries[path.name]
            if not path.is_symlink() and _hash_bytes(path.read_bytes()) == content_hash:
                return provenance
        return None

    def files_of_other_models(self, model_hash: str) -> list[str]:
        """Return the names of the unchanged files that another model or other options made."""
        names = [name for name, (_, old) in self._entries.items() if old.model_hash != model_hash]
        return [name for name in names if self.lookup(self._path.parent / name)]


def hash_model_and_options(model: str, options: Mapping[str, object]) -> str:
    """Return a hash of a model's contents, of the options, and of the files that those name."""
    with suppress(OSError):  # Loading the model reports the error.
        model = model_digest(model)
    values = [value if isinstance(value, tuple) else (value,) for value in options.values()]
    states = [_file_state(item) for value in values for item in value]
    return _hash_json([model, options, states])


def _file_state(value: object) -> tuple[int, int] | None:
    """Return the size and modification time of any file or run's model that `value` names."""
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
