"""A folder of recordings, each with a transcript or an annotation file beside it, or with none."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sonant.audio.reading import AudioSpan
from sonant.audio.sources import File, has_audio_suffix
from sonant.corpus.annotations.tiers import (
    Tiers,
    choose_tiers,
    cut_up,
    describe_tiers,
    read_annotations,
    reader_of,
)
from sonant.corpus.formats.base import CorpusFormat, Entry
from sonant.corpus.options import Reading
from sonant.corpus.splits import role_of
from sonant.corpus.utterance import Problem, Timed, Utterance
from sonant.errors import SonantError
from sonant.textfiles import read_lines

TRANSCRIPT_SUFFIXES = (".lab", ".txt")  # The Montreal Forced Aligner prefers the first.
ABOUT_THE_CORPUS = re.compile(r"readme|licen[cs]e|copying|notes?$|sources?$", re.IGNORECASE)
_NOT_SPEAKERS = ("audio", "clips", "wav", "wavs", "recordings", "data")
_AUDIO_MARKS = (b"RIFF", b"fLaC", b"OggS", b"NIST_1A", b"ID3", b"\x1aE\xdf\xa3")
_HTK_LINE = re.compile(r"(\d{1,15})\s+(\d{5,15})\s+(\S+)(\s+\S+)*")


class Folder(CorpusFormat, register=False):
    """Tried last, since nearly every corpus is also a folder with audio in it."""

    name = "folder"
    options = ("tiers",)

    def detect(self, path: Path) -> bool:
        if path.is_file():
            return reader_of(path) is not None
        return any(_is_audio(file) or reader_of(file, False) for file in _walk(path))

    def read(self, path: Path, reading: Reading) -> Iterator[Entry]:
        root, files = (path.parent, [path]) if path.is_file() else (path, list(_walk(path)))
        annotated = [file for file in files if path.is_file() or reader_of(file, False)]
        recordings: dict[str, tuple[Path, Tiers]] = {}
        for file in annotated:
            yield from _gather(file, recordings, reading)
        yield from _segments(root, recordings, reading)

        texts = {_key(file, file.suffix): file for file in files if _is_transcript(file)}
        paired = set()
        for file in filter(_is_audio, files):
            keys = [
                _key(stem, x) for x in TRANSCRIPT_SUFFIXES for stem in (file, Path(f"{file}.x"))
            ]
            paired.update(keys)
            if os.path.normpath(file) not in recordings:
                transcript = next((texts[key] for key in keys if key in texts), None)
                yield _placed(_whole(root, file, transcript, reading), root, file)
        for key, file in texts.items():
            if key not in paired and not ABOUT_THE_CORPUS.match(file.stem):
                reason = "it has no audio of the same name. Add that, or remove it."
                yield _placed(Problem(_name(root, file), str(file), reason), root, file)


def _walk(root: Path) -> Iterator[Path]:
    visited = set()
    for folder, children, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:  # A link may lead back up.
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(name for name in children if not name.startswith((".", "__MACOSX")))
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _is_audio(file: Path) -> bool:
    if file.suffix or not file.is_file():
        return has_audio_suffix(file.name)
    with file.open("rb") as opened:
        return opened.read(8).startswith(_AUDIO_MARKS)


def _is_transcript(file: Path) -> bool:
    return file.suffix.lower() in TRANSCRIPT_SUFFIXES


def _key(file: Path, suffix: str) -> str:
    return unicodedata.normalize("NFC", f"{file.with_suffix('')}{suffix.lower()}")


def _name(root: Path, file: Path) -> str:
    relative = file.relative_to(root) if file.is_relative_to(root) else Path(file.name)
    is_known = has_audio_suffix(file.name) or _is_transcript(file)
    return (relative.with_suffix("") if is_known else relative).as_posix()


def _placed(entry: Entry, root: Path, file: Path) -> Entry:
    """A folder called `train` or `test` is a split, and any other is taken for a speaker."""
    folders = file.relative_to(root).parts[:-1] if file.is_relative_to(root) else ()
    entry = replace(entry, split=next(filter(role_of, folders), ""))
    speakers = [one for one in folders if not role_of(one) and one.lower() not in _NOT_SPEAKERS]
    if isinstance(entry, Utterance) and speakers:
        return replace(entry, labels={"speaker": speakers[-1], **entry.labels})
    return entry


def _whole(root: Path, file: Path, transcript: Path | None, reading: Reading) -> Entry:
    utterance = Utterance(_name(root, file), AudioSpan.of(file), where=str(transcript or file))
    if transcript is None:
        return utterance
    try:
        lines = [line for _, line in read_lines(transcript, reading.encoding)]
    except SonantError as error:
        return utterance.problem(error)
    matches = [match for line in lines if (match := _HTK_LINE.fullmatch(line))]
    if lines and len(matches) == len(lines) and transcript.suffix.lower() == ".lab":
        timed = tuple(Timed(int(one[1]) / 1e7, int(one[2]) / 1e7, one[3]) for one in matches)
        return replace(
            utterance, text=" ".join(one.label for one in timed), timings={"labels": timed}
        )
    return replace(utterance, text=" ".join(lines))


def _gather(
    file: Path, recordings: dict[str, tuple[Path, Tiers]], reading: Reading
) -> Iterator[Problem]:
    """Add a file's tiers to those of its recordings, which other files may annotate too."""
    try:
        annotations = read_annotations(file, reading.encoding)
    except SonantError as error:
        yield Problem(file.stem, "", str(error))
        return
    folders = (str(file.parent), *(str(file.parent / name) for name in _NOT_SPEAKERS[:4]))
    for annotation in annotations:
        found = (File(name, folders).find() for name in annotation.recording)
        usable = (one for one in found if one and _is_audio(Path(one)))
        recording = os.path.normpath(next(usable, file.parent / annotation.recording[0]))
        _, tiers = recordings.setdefault(recording, (file, {}))
        for name, segments in annotation.tiers.items():
            tiers[f"{name} ({file.name})" if name in tiers else name] = segments
        yield from annotation.problems


def _segments(
    root: Path, recordings: dict[str, tuple[Path, Tiers]], reading: Reading
) -> Iterator[Entry]:
    chosen = {
        recording: choose_tiers(tiers, reading.tiers, file)
        for recording, (file, tiers) in recordings.items()
    }
    every = {name: own for _, tiers in recordings.values() for name, own in tiers.items()}
    for pattern in reading.tiers:
        if not any(choose_tiers(tiers, [pattern], root) for _, tiers in recordings.values()):
            raise SonantError(
                f"--tier {pattern}: no file in {root} has text in such a tier."
                + (f" There are:{describe_tiers(every)}" if every else " Leave the option out.")
            )
    for recording, (file, tiers) in recordings.items():
        name = _name(root, Path(recording))
        if not chosen[recording]:
            reason = f"it has no text{' in the chosen tiers' * bool(reading.tiers)}. Add some."
            yield _placed(Problem(name, str(file), reason), root, file)
        for entry in cut_up(name, File(recording), tiers, chosen[recording]):
            yield _placed(entry, root, file)
