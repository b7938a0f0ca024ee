"""Lhotse's manifests: cuts, or recordings with supervisions."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from sonant.audio.io import AudioSpan
from sonant.audio.sources import FileSource
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats import base, manifest
from sonant.corpus.formats.base import CorpusEntry, CorpusFormat, parse_seconds, search_dirs
from sonant.corpus.formats.kaldi import PipeResolver
from sonant.corpus.formats.manifest import JsonRecord, read_json_records, scalar_fields
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, TimedLabel, Utterance
from sonant.utils.errors import SonantError
from sonant.utils.text_files import peek_text

# Each kind of manifest, the most complete first, and the keys that mark it.
_MANIFEST_KINDS = {
    "cuts": r'"(supervisions|tracks)"\s*:\s*\[',
    "supervisions": r'(?s)^(?!.*"(?:audio\w*|file_name|path)"\s*:).*"recording_id"\s*:',
    "recordings": r'"sources"\s*:\s*\[',
}
_LABEL_FIELDS = ("speaker", "language", "gender")
_HARMLESS_TRANSFORMS = ("Resample", "Volume")  # Audio is resampled and levelled anyway.
_MALFORMED_ERRORS = (KeyError, TypeError, IndexError, AttributeError, RecursionError)


def _detect_kind(path: Path) -> str | None:
    """Return the kind of Lhotse manifest that a file is, if any."""
    start = peek_text(path) if path.is_file() else ""
    if not manifest.looks_like_json(start):
        return None
    return next((kind for kind, mark in _MANIFEST_KINDS.items() if re.search(mark, start)), None)


def _find_manifests(folder: Path) -> dict[Path, str]:
    files = sorted(folder.glob("[!.]*.json*"))[:1000]
    return {file: kind for file in files if (kind := _detect_kind(file))}


def _split_from_name(path: Path) -> str:
    """Return a manifest's split: `train` for both `corpus_cuts_train` and `train_cuts`."""
    before, *after = re.split("|".join(_MANIFEST_KINDS), base.base_stem(path), maxsplit=1)
    return "".join(after).strip("_-.") or before.strip("_-.") or path.parent.name


class LhotseFormat(CorpusFormat):
    """A Lhotse manifest, or a folder of them. Each supervision is an utterance."""

    name = "lhotse"
    companions = dict.fromkeys(
        ("*supervisions*.json*", "*recordings*.json*"), "its split is read from its cuts instead."
    )

    def detect(self, path: Path) -> bool:
        return bool(_detect_kind(path) or _find_manifests(path))

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        manifests = _find_manifests(path) or {path: ""}
        parts: dict[str, list[Path]] = {}
        for preferred_kind in (
            *_MANIFEST_KINDS,
            "",
        ):  # Read each split from its most complete kind.
            taken = set(parts)
            for file, kind in manifests.items():
                if kind == preferred_kind and _split_from_name(file) not in taken:
                    parts.setdefault(_split_from_name(file), []).append(file)
        return {file: name for name, files in parts.items() for file in files}

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        kind, parser = _detect_kind(path), _LhotseParser(path, reading)
        recordings = _load_recordings(path, reading.encoding) if kind == "supervisions" else {}
        for item in read_json_records(path, reading.encoding):
            if isinstance(item, Problem):
                yield item
                continue
            where, record = item
            entries: list[CorpusEntry]
            try:
                if kind == "supervisions":
                    if (recording := recordings.get(record["recording_id"])) is None:
                        raise ValueError("its recording is not among the recordings. Add it.")
                    entries = [parser.parse_supervision(record, recording, 0.0, where)]
                elif kind == "recordings":
                    name = str(record["id"])
                    entries = [Utterance(name, parser.parse_recording(record, None), where=where)]
                else:
                    entries = parser.parse_cut(record, where)
            except (ValueError, *_MALFORMED_ERRORS) as error:
                yield _record_problem(record, where, error)
            else:
                yield from entries


def _record_problem(record: JsonRecord, where: str, error: Exception) -> Problem:
    """Return the problem of a record that cannot be parsed. It counts for all its supervisions."""
    fields = scalar_fields(record)
    malformed = f"it is not as Lhotse writes it ({error!r}). Write it again."
    reason = str(error) if isinstance(error, ValueError) else malformed
    count = _count_supervisions(record) or 1
    return Problem(fields.get("id", ""), where, reason, text=fields.get("text"), count=count)


def _count_supervisions(cut: JsonRecord) -> int:
    try:
        tracks = [track["cut"] for track in cut.get("tracks", ())]
        return len(cut.get("supervisions") or ()) + sum(map(_count_supervisions, tracks))
    except _MALFORMED_ERRORS:
        return 0


def _load_recordings(path: Path, encoding: str | None) -> dict[str, JsonRecord]:
    """Load the recordings that a supervisions manifest refers to, by id."""
    files = [file for file, kind in _find_manifests(path.parent).items() if kind == "recordings"]
    if not files:
        raise SonantError(f"{path} has no recordings manifest in its folder. Put that beside it.")
    same_split = [file for file in files if _split_from_name(file) == _split_from_name(path)]
    items = (item for file in same_split or files for item in read_json_records(file, encoding))
    return {str(item[1].get("id")): item[1] for item in items if not isinstance(item, Problem)}


class _LhotseParser:
    """Turns the records of one manifest into utterances."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self._folders = search_dirs(path.parent, path.parent.parent, path.parent.parent.parent)
        self._pipes = PipeResolver(self._folders, reading.allow_commands)
        self._is_version_1 = isinstance(reading, ReadingV1)

    def parse_cut(self, cut: JsonRecord, where: str) -> list[CorpusEntry]:
        """Return an entry for each supervision of a cut, or else one unlabelled utterance."""
        if "tracks" in cut:  # Padding a cut makes a mix of it and silence.
            cuts = [track["cut"] for track in cut["tracks"] if not _is_padding(track)]
            if len(cuts) != 1:
                raise ValueError("it mixes several cuts. Store it with Lhotse's save_audios first.")
            return self.parse_cut(cuts[0], where)
        if "recording" not in cut:
            raise ValueError("it has no recording. Write the cuts with their recordings attached.")
        start, recording = parse_seconds(cut["start"], "start"), cut["recording"]
        entries: list[CorpusEntry] = []
        for supervision in cut.get("supervisions") or ():
            try:
                entries.append(self.parse_supervision(supervision, recording, start, where))
            except (ValueError, *_MALFORMED_ERRORS) as error:
                if self._is_version_1:  # Version 1 dropped the whole cut, and its runs still must.
                    raise
                entries.append(_record_problem(supervision, where, error))
        if entries:
            return entries
        return [Utterance(str(cut["id"]), self._parse_span(recording, cut, start), where=where)]

    def parse_supervision(
        self, supervision: JsonRecord, recording: JsonRecord, cut_start: float, where: str
    ) -> Utterance:
        """Turn a supervision into an utterance.

        Its start is relative to `cut_start`, and is negative if it began before its cut did.
        """
        start = parse_seconds(f"{max(cut_start + float(supervision['start']), 0):.9f}", "start")
        fields = scalar_fields(supervision)
        labels = {key: value for key, value in fields.items() if key in _LABEL_FIELDS}
        labels = scalar_fields(supervision.get("custom") or {}) | labels
        timings = {
            f"{unit}s": tuple(_parse_alignment_item(item, start) for item in items)
            for unit, items in (supervision.get("alignment") or {}).items()
        }
        audio = self._parse_span(recording, supervision, start)
        name, text = str(supervision["id"]), fields.get("text")
        return Utterance(name, audio, text, labels, where=where, timings=timings)

    def _parse_span(self, recording: JsonRecord, part: JsonRecord, start: float) -> AudioSpan:
        whole = self.parse_recording(recording, part.get("channel"))
        duration = parse_seconds(part["duration"], "duration")
        return replace(whole, offset=whole.offset + start, duration=duration)

    def parse_recording(self, recording: JsonRecord, channel: str | list[str] | None) -> AudioSpan:
        """Return the audio of a recording on `channel`, with any speed perturbation applied."""
        sources = recording["sources"]
        channels = [channel] if isinstance(channel, str) else channel or sources[0]["channels"]
        source = next((source for source in sources if channels[0] in source["channels"]), None)
        if source is None:
            raise ValueError(f"its recording has no channel {channels[0]}. Correct the manifest.")
        if source["type"] == "file":
            span = AudioSpan(FileSource(str(source["source"]), self._folders))
        elif source["type"] == "command":
            span = self._pipes.resolve(str(source["source"]))
        else:
            raise ValueError(f"its audio is of type '{source['type']}'. Save it as a file first.")
        if len(channels) == 1 < len(source["channels"]):
            span = replace(span, channel=source["channels"].index(channels[0]))
        for transform in recording.get("transforms") or ():
            name = transform["name"]
            if name == "Speed" and 0.25 <= float(transform["kwargs"]["factor"]) <= 4:
                span = replace(span, speed=span.speed * float(transform["kwargs"]["factor"]))
            elif name not in _HARMLESS_TRANSFORMS:
                raise ValueError(f"it needs Lhotse's {name}. Store it with save_audios first.")
        return span


def _parse_alignment_item(item: Any, utterance_start: float) -> TimedLabel:
    """Parse a `(symbol, start, duration)` item, whose start is relative to the recording."""
    row = list(item.values()) if isinstance(item, dict) else item
    start = float(row[1]) - utterance_start
    return TimedLabel(start, start + float(row[2]), str(row[0]))


def _is_padding(track: JsonRecord) -> bool:
    return "PaddingCut" in (track.get("type"), track["cut"].get("type"))
