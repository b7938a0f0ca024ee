"""Where results go, as they come: standard output, one file, or a file for each recording."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from sonant.console import log, some_of
from sonant.corpus.utterance import Utterance
from sonant.errors import SonantError
from sonant.files import FileNames, explaining_writes, refuse_to_replace, write_atomically
from sonant.recognition.layouts import LAYOUTS, Result, Style, recording_name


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
    def __init__(
        self, utterances: Sequence[Utterance], kind: str, out: Path | None, style: Style
    ) -> None:
        """An `out` that is not named like a file of this kind is a folder."""
        self._layout, self._out, self._style = LAYOUTS[kind], out, style
        self._paths: list[Path] = []
        self._groups = [[utterance] for utterance in utterances]
        is_folder = out and not _format_of(out)
        if is_folder or self._layout.is_document:
            recordings: dict[object, list[Utterance]] = {}
            for utterance in utterances:
                recordings.setdefault(utterance.audio.source, []).append(utterance)
            self._groups = list(recordings.values())
        if out and is_folder:
            self._plan_files(out)
        elif self._layout.is_document and len(self._groups) > 1:
            raise SonantError(
                f"A file in --format {kind} is about one recording, and there are "
                f"{len(self._groups):,}. Name a folder for them with --out FOLDER."
            )
        elif out:
            refuse_to_replace(out)
        if out:
            self._style = replace(style, folder=out if is_folder else out.parent)

    def _plan_files(self, folder: Path) -> None:
        """Files that are there are kept, so a job that was stopped can simply be run again."""
        if os.path.lexists(folder) and not folder.is_dir():
            raise SonantError(f"--out {folder} is a file. Name a folder, or a new file.")
        names, suffix = FileNames(), self._layout.suffix
        plan = {folder / (names.new(recording_name(one[0])) + suffix): one for one in self._groups}
        if done := [path for path in plan if os.path.lexists(path)]:
            there = some_of([path.name for path in done])
            if len(done) == len(plan):
                raise SonantError(f"{folder} has {there} already. Choose another --out.")
            log.warning("Files that exist, and are not made again (%d): %s", len(done), there)
        for path in done:
            del plan[path]
        self._paths, self._groups = list(plan), list(plan.values())

    @property
    def utterances(self) -> list[Utterance]:
        """Those that are wanted, in the order in which `write` expects their results."""
        return [utterance for group in self._groups for utterance in group]

    @property
    def can_append(self) -> bool:
        """Whether `write` may be called again, with more of the same utterances."""
        return not (self._paths or self._layout.is_document)

    def prepare(self) -> None:
        """A place that cannot be written is found out before any work is done."""
        if self._out:
            with explaining_writes(self._out):
                self._style.folder.mkdir(parents=True, exist_ok=True)

    def write(self, results: Iterable[Result]) -> None:
        self.prepare()
        pairs = zip(self.utterances, results, strict=True)
        for at, group in enumerate(self._groups):
            own = list(itertools.islice(pairs, len(group)))
            failures = sum(isinstance(result, SonantError) for _, result in own)
            if failures == len(own) and (self._paths or self._layout.is_document):
                continue
            if self._paths:
                style = replace(self._style, has_ids=len(group) > 1)
                write_atomically(self._paths[at], self._layout.write(own, style))
                if failures:
                    log.warning("%s is incomplete. Delete it before trying again.", self._paths[at])
            elif self._out:
                with explaining_writes(self._out), self._out.open("ab") as file:
                    file.write(self._layout.write(own, self._style).encode(errors="replace"))
            else:
                print(self._layout.write(own, self._style), end="", flush=True)
        next(pairs, None)  # Lets whatever makes the results come to its end.
