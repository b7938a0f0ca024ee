"""A Kaldi data folder: `wav.scp`, with optional `text`, `segments`, `utt2*` and `spk2*`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sonant.audio.reading import AudioSpan
from sonant.corpus.formats.base import (
    CorpusFormat,
    Entry,
    locate,
    parse_seconds,
    seconds_between,
    split_key,
)
from sonant.corpus.utterance import Problem, Utterance
from sonant.errors import SonantError
from sonant.files import read_lines

Table = dict[str, tuple[str, str]]
"""Each key's place and value."""

_NOT_LABELS = {"spk2utt", "utt2dur", "utt2num_frames"}


class Kaldi(CorpusFormat):
    name = "kaldi"

    def detect(self, path: Path) -> bool:
        return (path / "wav.scp").is_file()

    def read(self, path: Path) -> Iterator[Entry]:
        recordings, texts = _table(path / "wav.scp"), _table(path / "text")
        is_segmented = (path / "segments").is_file()
        entries = _table(path / "segments") if is_segmented else recordings
        by_utterance, by_speaker = _label_tables(path, "utt2"), _label_tables(path, "spk2")
        # Kaldi runs from the folder above `data/train`; other corpora count from their own root.
        folders = [path.parent, path, path.parent.parent, Path.cwd()]
        for name, (where, value) in entries.items():
            text = texts[name][1] if name in texts else None
            try:
                if is_segmented:
                    audio = _segment(value, recordings, folders)
                else:
                    audio = _recording(value, folders)
            except ValueError as error:
                yield Problem(name, where, str(error), text=text)
                continue
            labels = _look_up(by_utterance, name)
            labels |= _look_up(by_speaker, labels.get("speaker", ""))
            yield Utterance(name, audio, text, labels, where=where)
        listing = "segments" if is_segmented else "wav.scp"
        for name, (where, text) in texts.items():
            if name not in entries:
                yield Problem(name, where, f"it has no line in {listing}. Add one.", text=text)


def _table(path: Path) -> Table:
    table: Table = {}
    for where, line in read_lines(path) if path.is_file() else ():
        key, value = split_key(line)
        first_where, first_value = table.setdefault(key, (where, value))
        if value != first_value:
            raise SonantError(f"{where}: {key} has another value at {first_where}. Remove one.")
    return table


def _label_tables(folder: Path, prefix: str) -> dict[str, Table]:
    return {
        "speaker" if file.name == "utt2spk" else file.name.removeprefix(prefix): _table(file)
        for file in sorted(folder.glob(f"{prefix}*"))
        if file.name not in _NOT_LABELS and not file.suffix
    }


def _look_up(tables: dict[str, Table], key: str) -> dict[str, str]:
    return {label: table[key][1] for label, table in tables.items() if key in table}


def _recording(value: str, folders: list[Path]) -> AudioSpan:
    if value.endswith("|"):
        raise ValueError("its audio is a command, which is never run. Name a file in wav.scp.")
    return AudioSpan(locate(value, folders))


def _segment(value: str, recordings: Table, folders: list[Path]) -> AudioSpan:
    fields = value.split()
    if len(fields) not in (3, 4) or not all(channel.isdecimal() for channel in fields[3:]):
        raise ValueError("write a segment as: id recording start end [channel]")
    if fields[0] not in recordings:
        raise ValueError(f"its recording {fields[0]} has no line in wav.scp. Add one.")
    start = parse_seconds(fields[1], "start")
    to_the_end = re.fullmatch(r"-1(\.0*)?", fields[2])
    return replace(
        _recording(recordings[fields[0]][1], folders),
        offset=start,
        duration=None if to_the_end else seconds_between(start, parse_seconds(fields[2], "end")),
        channel=int(fields[3]) if fields[3:] else None,
    )
