"""Label Studio's JSON, JSON-MIN and CSV exports, with transcripts of whole clips or of regions."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from sonant.audio.sources import FileSource, has_audio_suffix
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats.base import CorpusEntry, CorpusFormat, search_dirs, walk_files
from sonant.corpus.formats.columns import COLUMN_NAMES, RowParser, column_key, is_transcript_heading
from sonant.corpus.formats.manifest import (
    JsonRecord,
    ManifestFormat,
    looks_like_json,
    parse_json,
    read_json_records,
    scalar_fields,
)
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem
from sonant.utils.errors import SonantError
from sonant.utils.spreadsheets import read_rows
from sonant.utils.text_files import peek_text

_FULL_EXPORT = re.compile(r'"annotations"\s*:\s*\[')
_TASK_KEYS = re.compile(r'"(from_name|was_cancelled|file_upload|total_annotations)"\s*:')
_MINIMAL_EXPORT = re.compile(r'"annotation_id"\s*:')
_TABLE_SUFFIXES = (".csv", ".tsv")
_METADATA_KEYS = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_RESERVED_COLUMNS = {key for field in ("audio", "text", "id") for key in COLUMN_NAMES[field]}

_Cells = dict[str, str]


class _TaskRow(NamedTuple):
    """A clip or a region, as a row of a table."""

    where: str
    url: str
    """Of the recording, as Label Studio served it."""
    cells: _Cells


class LabelStudioFormat(CorpusFormat):
    """Of a task's annotations, the ground truth is used, or else the latest. Predictions never
    are, since they are a model's guesses."""

    name = "label-studio"
    options = ("columns",)

    def detect(self, path: Path) -> bool:
        if path.suffix.lower() in _TABLE_SUFFIXES:
            headings = re.findall(r"\w+", peek_text(path).partition("\n")[0])
            return {"annotation_id", "annotator", "lead_time"} <= set(headings)
        if path.suffix.lower() != ".json" or not looks_like_json(start := peek_text(path)):
            return False
        if _FULL_EXPORT.search(start):
            return bool(_TASK_KEYS.search(start))
        return bool(_MINIMAL_EXPORT.search(start)) and '"annotator"' in start

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        if isinstance(reading, ReadingV1):
            yield from ManifestFormat().read(path, reading)
            return
        export = _LabelStudioExport(reading.columns)
        read = _read_csv_records if path.suffix.lower() in _TABLE_SUFFIXES else read_json_records
        for record in read(path, reading.encoding):
            export.add(record)
        rows = export.to_rows()
        yield from export.problems
        if rows:
            yield from _parse_rows(path, rows, export.text_areas, reading)


def _read_csv_records(
    path: Path, encoding: str | None
) -> Iterator[tuple[str, JsonRecord] | Problem]:
    """The rows are JSON-MIN's records, with each list written as JSON in its cell."""
    rows = read_rows(path, encoding)
    _, header = next(rows, ("", list[str]()))
    for where, cells in rows:
        if len(cells) > len(header):
            yield Problem("", where, "it has more cells than the header. Export it again.")
            continue
        record: JsonRecord = dict(zip(header, cells, strict=False))
        for name, cell in record.items():
            with suppress(ValueError, RecursionError):  # Such as a transcript of `[noise]`.
                record[name] = parse_json(cell) if re.match(r'\[?\{"|\["', cell) else cell
        yield where, record


def _parse_rows(
    path: Path, rows: list[_TaskRow], text_areas: set[str], reading: Reading
) -> Iterator[CorpusEntry]:
    uploads = _UploadFinder(path.parent)
    options = {field: name for field, name in reading.columns.items() if field != "audio"}
    columns = RowParser(Reading(columns=options, encoding=reading.encoding), uploads.folders)
    if len(text_areas) == 1 and not re.search("(?i)transl|comment|note", min(text_areas)):
        columns.inferred["text"] = min(text_areas)
    blank = dict.fromkeys(["file_name", *(name for row in rows for name in row.cells)], "")
    if len(blank) > 1000:
        raise SonantError(f"{path} has more than the limit of 1,000 different fields.")
    text = columns.infer_columns(str(path), [blank, *(row.cells for row in rows)]).get("text")
    names = {address: uploads.find(address) for address in {row.url for row in rows}}
    owners: dict[str, set[str]] = {}
    for address, name in names.items():
        owners.setdefault(name, set()).add(address)
    for where, address, cells in rows:
        if text and not cells.get(text):
            yield Problem("", where, f"it has no text in '{text}'.", kind="skipped")
        elif len(owners[name := names[address]]) > 1:
            reason = (
                f"several uploads could be {name}. Copy the recordings from Label Studio's "
                "media/upload folder, whose names tell them apart."
            )
            yield Problem("", where, reason, text=cells.get(text or ""))
        else:
            yield columns.parse_row(where, blank | cells | {"file_name": name})


class _LabelStudioExport:
    """Collects the tasks of an export, and turns each into rows."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._audio_key, self._text_key = options.get("audio"), options.get("text")
        self._tasks: dict[str, list[tuple[str, JsonRecord, JsonRecord]]] = {}
        """By id, the place, the data and the content of each annotation."""
        self.problems: list[Problem] = []
        self.text_areas: set[str] = set()
        """The names of the fields that were typed into, where the export tells."""

    def add(self, item: tuple[str, JsonRecord] | Problem) -> None:
        if isinstance(item, Problem):
            self.problems.append(item)
            return
        where, record = item
        if isinstance(number := record.get("id"), str):
            where = f"{where.partition(', item ')[0]}, task {number}"
        task = self._tasks.setdefault(str(number or where), [])
        if "annotations" not in record:  # JSON-MIN has a record for each annotation.
            task.append((where, record, record))
            return
        data = record["data"] if isinstance(record.get("data"), dict) else {}
        annotations = _as_records(record["annotations"])
        if submitted := [item for item in annotations if item.get("was_cancelled") is not True]:
            task += [(where, data, {"result": []} | annotation) for annotation in submitted]
        else:
            self._skip(where, "the task was skipped, or has not been annotated.")

    def _skip(self, where: str, reason: str) -> None:
        self.problems.append(Problem("", where, reason, kind="skipped"))

    def to_rows(self) -> list[_TaskRow]:
        rows = []
        for annotations in filter(None, self._tasks.values()):
            *others, (where, data, annotation) = sorted(annotations, key=_precedence)
            for other, _, _ in others:
                self._skip(other, "the task has a later annotation, or a ground truth.")
            try:
                key = self._find_audio_key(data)
                shared = {
                    k: v for k, v in scalar_fields(data).items() if k not in (key, *_METADATA_KEYS)
                }
                if annotation is data:
                    parts = _parse_json_min(data, self._text_key)
                else:
                    # What was imported with the task, such as a draft, is not the transcript.
                    shared = {f"data_{k}" if _is_reserved(k) else k: shared[k] for k in shared}
                    parts = self._parse_results(_as_records(annotation["result"]))
                rows += [_TaskRow(where, data[key], shared | cells) for cells in parts or [{}]]
            except ValueError as error:
                self.problems.append(Problem("", where, str(error)))
        return rows

    def _find_audio_key(self, data: JsonRecord) -> str:
        addresses = {key: value for key, value in data.items() if isinstance(value, str)}
        keys = [key for key in addresses if has_audio_suffix(_url_to_path(addresses[key]))]
        if self._audio_key:
            keys = [key for key in addresses if key == self._audio_key]
        elif len(keys) != 1 and "audio" in addresses:
            keys = ["audio"]
        if len(keys) != 1:
            amount = "several recordings" if keys else "no recording"
            raise ValueError(f"the task names {amount}. Say which field with --column audio=NAME.")
        return keys[0]

    def _parse_results(self, results: list[JsonRecord]) -> list[_Cells]:
        """The results that describe one region share its id. Those with no times are the clip's."""
        regions: dict[str, _Cells] = {}
        clip: _Cells = {}
        has_text = False
        for result in results:
            if not isinstance(value := result.get("value"), dict):
                continue  # A relation between regions.
            name, times = str(result.get("from_name")), _region_times(value)
            cells = regions.setdefault(str(result.get("id") or times), times) if times else clip
            if result.get("type") == "textarea":
                cells[name] = _join_text(value.get("text"))
                self.text_areas.add(name)
                has_text = has_text or cells is clip
            else:
                cells |= _region_labels(name, value)
        if has_text or not regions:
            return [clip, *regions.values()]
        return [clip | cells for cells in regions.values()]


def _parse_json_min(record: JsonRecord, text_key: str | None) -> list[_Cells]:
    """JSON-MIN lists a field's values in the order of the regions, and drops the texts' times."""
    lists = {name: value for name, value in record.items() if isinstance(value, list) and value}
    timed = [name for name, items in lists.items() if all(map(_region_times, items))]
    if not timed:
        nested = [name for name, value in record.items() if isinstance(value, dict | list)]
        return [{name: text for name in nested if (text := _join_text(record[name]))}]
    regions = [_region_times(item) | _region_labels(timed[0], item) for item in lists[timed[0]]]
    if not any(map(_join_text, lists.values())):  # A lone text is not written as a list.
        names = [name for name in record if name == text_key or _may_be_transcript(name)]
        lists |= {name: [record[name]] for name in names}
    for name, items in lists.items():
        if not any(texts := [_join_text(item) for item in items]):
            continue
        if len(texts) != len(regions):
            raise ValueError(
                f"its regions and the texts in '{name}' differ in number, and this export does not "
                "say which belong together. Export the project as JSON."
            )
        for cells, text in zip(regions, texts, strict=True):
            cells[name] = text
    return regions


def _precedence(item: tuple[str, JsonRecord, JsonRecord]) -> tuple[bool, str]:
    annotation = item[2]
    return annotation.get("ground_truth") is True, str(annotation.get("updated_at") or "")


def _may_be_transcript(name: str) -> bool:
    return column_key(name) in COLUMN_NAMES["text"] or is_transcript_heading(name)


def _is_reserved(name: str) -> bool:
    return column_key(name) in _RESERVED_COLUMNS


def _as_records(value: Any) -> list[JsonRecord]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _region_times(value: Any) -> _Cells:
    is_timed = isinstance(value, dict) and "start" in value and "end" in value
    return {"start": str(value["start"]), "end": str(value["end"])} if is_timed else {}


def _join_text(value: Any) -> str:
    """The text of a field, which may have been typed as several lines."""
    items = value if isinstance(value, list) else [value]
    items = [item.get("text") if isinstance(item, dict) else item for item in items]
    lines = [line for item in items for line in (item if isinstance(item, list) else [item])]
    return " ".join(line.strip() for line in lines if isinstance(line, str)).strip()


def _region_labels(name: str, value: JsonRecord) -> _Cells:
    """A region's label or choice. In the templates for dialogue, it is the speaker."""
    if not (chosen := _join_text(value.get("labels") or value.get("choices"))):
        return {}
    is_speaker = "speaker" in f"{name} {chosen}".lower()
    return {"speaker" if is_speaker else "region_label" if "labels" in value else name: chosen}


def _url_to_path(address: str) -> str:
    """The path in the address of an upload, of a local file, or of one in cloud storage."""
    if match := re.search(r"/local-files/?\?d=([^&]*)", address):
        return unquote(match[1]).replace("\\", "/")
    return unquote(address.partition("?")[0]).replace("\\", "/")


class _UploadFinder:
    """Finds the recordings that an export names by their addresses. Nothing is downloaded."""

    def __init__(self, root: Path) -> None:
        self._root, self.folders = root, search_dirs(root)

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for file in walk_files(self._root):
            if has_audio_suffix(file.name):
                relative = file.relative_to(self._root).as_posix()
                found.setdefault(_upload_name(file.name), []).append(relative)
        return found

    def find(self, address: str) -> str:
        """A path from the export's folder. Label Studio puts a random prefix on each upload."""
        path = _url_to_path(address)
        if exact := next(
            (name for name in (address, path) if FileSource(name, self.folders).find()), ""
        ):
            return exact
        folder, _, name = path.rpartition("/")
        original = _UPLOAD_PREFIX.sub("", name) if "upload" in folder else name
        for candidate in (name, original):
            files = self._by_name.get(_upload_name(candidate), [])
            files = [file for file in files if len(files) == 1 or path.endswith(f"/{file}")]
            if len(files) == 1:
                return files[0]
        return original if "upload" in folder else path


def _upload_name(name: str) -> str:
    """Uploading turns spaces into underscores and drops punctuation."""
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFC", name).strip().replace(" ", "_"))
