"""Where results go, as they come: standard output, one file, or a file for each recording."""

import itertools
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from sonant.console import log, some_of
from sonant.corpus.utterance import Utterance
from sonant.errors import SonantError
from sonant.files import FileNames, explaining_writes, refuse_to_replace, write_atomically
from sonant.locking import locked, locked_folder
from sonant.recognition.layouts import LAYOUTS, Result, Results, Style, recording_name
from sonant.recognition.provenance import Provenance, ResultRecord
from sonant.staging import partial_path, writing_file


def choose_format(given: str | None, out: Path | None, choices: Sequence[str]) -> str:
    """That which was asked for, or which the name of `out` implies, or else the first choice."""
    implied = _format_of(out)
    if implied and (given or implied) != implied and {given, implied} != {"json", "jsonl"}:
        raise SonantError(f"--out {out} is not a name for --format {given}. Change one of them.")
    if (chosen := given or implied or choices[0]) not in choices:
        raise SonantError(f"--out {out}: the format must be one of {', '.join(choices)}.")
    return chosen


def _format_of(out: Path | None) -> str | None:
    suffix = out.suffix.lower() if out and not out.is_dir() else ""
    return next((name for name, one in LAYOUTS.items() if one.suffix.lower() == suffix), None)


class Output:
    """Enter it before use: it then is the only writer of `out`, and knows what is left to do."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        kind: str,
        out: Path | None,
        style: Style,
        method: str | None = None,
        transcript: str | None = None,
    ) -> None:
        """An `out` that is not named like a file of this kind is a folder.

        `method` is the digest of the model and its options. It is `None` for live audio, whose
        results cannot be made again, and so are saved as they come and never replaced.
        `transcript` names the utterances' text, if the results depend on it.
        """
        self._layout, self._out, self._style = LAYOUTS[kind], out, style
        self._method, self._transcript = method, transcript
        self._stack = ExitStack()
        self._file: Path | None = None
        self._planned: list[tuple[Path, Provenance]] = []
        self._groups = [[utterance] for utterance in utterances]
        self._is_folder = bool(out and not _format_of(out))
        if self._is_folder or self._layout.is_document:
            recordings: dict[object, list[Utterance]] = {}
            for utterance in utterances:
                recordings.setdefault(utterance.audio.source, []).append(utterance)
            self._groups = list(recordings.values())
        if not self._is_folder and self._layout.is_document and len(self._groups) > 1:
            raise SonantError(
                f"A file in --format {kind} is about one recording, and there are "
                f"{len(self._groups):,}. Name a folder for them with --out FOLDER."
            )
        if out:
            self._style = replace(style, folder=out if self._is_folder else out.parent)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if (out := self._out) and self._is_folder:
                if os.path.lexists(out) and not out.is_dir():
                    raise SonantError(f"--out {out} is a file. Name a folder, or a new file.")
                stack.enter_context(locked_folder(out))
                self._plan_files(out)
            elif out and self._method is None and self.can_append:
                stack.enter_context(locked(out))
                refuse_to_replace(out)
                self._file = out
            elif out:
                self._file = stack.enter_context(writing_file(out))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        if exception[0] and self._file and self._file != self._out and self._file.exists():
            log.warning("%s was not finished. The results so far are in %s", self._out, self._file)
        self._stack.__exit__(*exception)

    def _plan_files(self, folder: Path) -> None:
        """A file is made again only if sonant wrote it, nobody has changed it, and the model, the
        options or the input now differ. So a job that was stopped can simply be run again."""
        self._record, names = ResultRecord(folder), FileNames()
        kept, outdated, groups = list[str](), list[Path](), list[list[Utterance]]()
        for group in self._groups:
            path = folder / (names.new(recording_name(group[0])) + self._layout.suffix)
            wanted = Provenance.of(self._method or "", group, self._transcript)
            if os.path.lexists(path):
                found = self._record.provenance_of(path) if self._method else None
                if found and not found.has_recording_of(wanted):
                    raise SonantError(
                        f"{path} is the result for another recording of the same name. "
                        "Choose another --out, or remove it."
                    )
                if not found or found.gives_result_of(wanted):
                    kept.append(path.name)
                    continue
                outdated.append(path)
            self._planned.append((path, wanted))
            groups.append(group)
        if kept and not groups:
            raise SonantError(f"{folder} has {some_of(kept)} already. Choose another --out.")
        if kept:
            message = "Files that exist, and are not made again (%d): %s"
            log.warning(message, len(kept), some_of(kept))
        self._groups, self._outdated = groups, outdated

    def _remove_outdated(self, folder: Path) -> None:
        """All go first, so that a job that stops early leaves no mixture of two models' results."""
        if self._outdated:
            message = "Replacing files that came from another model, other options or other input"
            names = [path.name for path in self._outdated]
            log.warning("%s (%d): %s", message, len(names), some_of(names))
        with explaining_writes(folder):
            for path in self._outdated:
                path.unlink(missing_ok=True)
        others = self._record.names_made_otherwise(self._method) if self._method else []
        if others := [name for name in others if self._record.provenance_of(folder / name)]:
            message = "Files outside this job that came from another model or other options"
            log.warning("%s (%d): %s", message, len(others), some_of(others))

    @property
    def utterances(self) -> list[Utterance]:
        """Those that are wanted, in the order in which `write` expects their results."""
        return [utterance for group in self._groups for utterance in group]

    @property
    def can_append(self) -> bool:
        """Whether `write` may be called again, with more of the same utterances."""
        return not (self._is_folder or self._layout.is_document)

    def prepare(self) -> None:
        """A place that cannot be written is found out before any work is done."""
        if self._out:
            with explaining_writes(self._out):
                self._style.folder.mkdir(parents=True, exist_ok=True)

    def write(self, results: Iterable[Result]) -> None:
        if self._is_folder:
            self._remove_outdated(self._style.folder)
        pairs = zip(self.utterances, results, strict=True)
        for at, group in enumerate(self._groups):
            own = list(itertools.islice(pairs, len(group)))
            failures = sum(isinstance(result, SonantError) for _, result in own)
            if failures == len(own) and not self.can_append:
                continue
            if self._is_folder:
                self._write_in_folder(*self._planned[at], own, is_whole=not failures)
            elif self._file and self._out:
                with explaining_writes(self._out), self._file.open("ab") as file:
                    file.write(self._layout.write(own, self._style).encode(errors="replace"))
                if failures and not self.can_append:
                    raise SonantError(
                        f"{failures} of the {len(own)} segments failed, so {self._out} was not "
                        "written. Mend them and run the command again."
                    )
            else:
                print(self._layout.write(own, self._style), end="", flush=True)
        next(pairs, None)  # Lets whatever makes the results come to its end.

    def _write_in_folder(
        self, path: Path, provenance: Provenance, results: Results, is_whole: bool
    ) -> None:
        style = replace(self._style, has_ids=len(results) > 1)
        content = self._layout.write(results, style).encode(errors="replace")
        if not is_whole:
            write_atomically(partial := partial_path(path), content)
            log.warning("%s was not written, as segments failed. The rest is in %s", path, partial)
            return
        refuse_to_replace(path)
        if self._method:
            self._record.add(path, content, provenance)
        write_atomically(path, content)
        partial_path(path).unlink(missing_ok=True)
