"""Label Studio's JSON, JSON-MIN and CSV exports, with transcripts of whole clips or of regions.

Each clip or region is flattened into a row of cells, which is then parsed like a manifest's.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from sonant.audio.sources import FileSource, has_audio_suffix
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats import manifest
from sonant.corpus.formats.base import CorpusEntry, CorpusFormat, group_by, search_dirs, walk_files
from sonant.corpus.formats.columns import COLUMN_NAMES, RowParser, column_key, is_transcript_heading
from sonant.corpus.formats.manifest import JsonItem, JsonRecord, parse_json, scalar_fields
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
    """The recording's URL, as Label Studio served it."""
    cells: _Cells


class LabelStudioFormat(CorpusFormat):
    """An export from Label Studio.

    Of a task's annotations, the ground truth is used, or else the latest. Predictions are never
    used, since they are a model's output.
    """

    name = "label-studio"
    options = ("columns",)

    def detect(self, path: Path) -> bool:
        if path.suffix.lower() in _TABLE_SUFFIXES:
            headings = re.findall(r"\w+", peek_text(path).partition("\n")[0])
            return {"annotation_id", "annotator", "lead_time"} <= set(headings)
        start = peek_text(path) if path.suffix.lower() == ".json" else ""
        if not manifest.looks_like_json(start):
            return False
        if _FULL_EXPORT.search(start):
            return bool(_TASK_KEYS.search(start))
        return bool(_MINIMAL_EXPORT.search(start)) and '"annotator"' in start

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        if isinstance(reading, ReadingV1):
            yield from manifest.ManifestFormat().read(path, reading)
            return
        export = _LabelStudioExport(reading.columns)
        is_table = path.suffix.lower() in _TABLE_SUFFIXES
        read = _read_csv_records if is_table else manifest.read_json_records
        for record in read(path, reading.encoding):
            export.add(record)
        rows = export.to_rows()
        yield from export.problems
        if rows:
            yield from _parse_rows(path, rows, export.text_areas, reading)


def _read_csv_records(path: Path, encoding: str | None) -> Iterator[JsonItem]:
    """Read a CSV export, whose rows are JSON-MIN's records with each list written as JSON."""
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
    """Find each row's recording and transcript column, and turn the rows into utterances."""
    uploads = _UploadFinder(path.parent)
    options = {field: name for field, name in reading.columns.items() if field != "audio"}
    parser = RowParser(Reading(columns=options, encoding=reading.encoding), uploads.folders)
    if len(text_areas) == 1 and not re.search("(?i)transl|comment|note", min(text_areas)):
        parser.inferred["text"] = min(text_areas)
    blank = dict.fromkeys(["file_name", *(name for row in rows for name in row.cells)], "")
    if len(blank) > 1000:
        raise SonantError(f"{path} has more than the limit of 1,000 different fields.")
    fields = parser.infer_columns(str(path), [blank, *(row.cells for row in rows)])
    text_column = fields.get("text", "")
    files = {url: uploads.find(url) for url in {row.url for row in rows}}
    num_urls = Counter(files.values())
    for where, url, cells in rows:
        if text_column and not cells.get(text_column):
            yield Problem("", where, f"it has no text in '{text_column}'.", kind="skipped")
        elif num_urls[files[url]] > 1:
            reason = (
                f"several uploads could be {files[url]}. Copy the recordings from Label Studio's "
                "media/upload folder, whose names tell them apart."
            )
            yield Problem("", where, reason, text=cells.get(text_column))
        else:
            yield parser.parse_row(where, blank | cells | {"file_name": files[url]})


class _LabelStudioExport:
    """Collects the tasks of an export, and turns each into rows."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._audio_key, self._text_key = options.get("audio"), options.get("text")
        self._tasks: dict[str, list[tuple[str, JsonRecord, JsonRecord]]] = {}
        """For each task's id, the location, task data and content of each of its annotations."""
        self.problems: list[Problem] = []
        self.text_areas: set[str] = set()
        """The names of the text fields that annotators typed into, if the export gives them."""

    def add(self, item: JsonItem) -> None:
        """Add a task of a full export, or one annotation of a JSON-MIN export."""
        if isinstance(item, Problem):
            self.problems.append(item)
            return
        where, record = item
        if isinstance(task_id := record.get("id"), str):
            where = f"{where.partition(', item ')[0]}, task {task_id}"
        task = self._tasks.setdefault(str(task_id or where), [])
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
        """Return the rows of each task's best annotation, and account for the other annotations."""
        rows = []
        for annotations in filter(None, self._tasks.values()):
            *others, (where, data, annotation) = sorted(annotations, key=_precedence)
            for other, _, _ in others:
                self._skip(other, "the task has a later annotation, or a ground truth.")
            try:
                rows += self._annotation_rows(where, data, annotation)
            except ValueError as error:
                self.problems.append(Problem("", where, str(error)))
        return rows

    def _annotation_rows(self, where: str, data: JsonRecord, content: JsonRecord) -> list[_TaskRow]:
        """Return a row for the clip or for each region, with the task's data in each."""
        audio_key = self._find_audio_key(data)
        ignored = (audio_key, *_METADATA_KEYS)
        shared = {key: value for key, value in scalar_fields(data).items() if key not in ignored}
        if content is data:
            parts = _parse_json_min(data, self._text_key)
        else:
            # What was imported with the task, such as a draft, is not the transcript.
            shared = {_avoid_reserved(key): value for key, value in shared.items()}
            parts = self._parse_results(_as_records(content["result"]))
        return [_TaskRow(where, data[audio_key], shared | cells) for cells in parts or [{}]]

    def _find_audio_key(self, data: JsonRecord) -> str:
        urls = {key: value for key, value in data.items() if isinstance(value, str)}
        keys = [key for key in urls if has_audio_suffix(_url_to_path(urls[key]))]
        if self._audio_key:
            keys = [key for key in urls if key == self._audio_key]
        elif len(keys) != 1 and "audio" in urls:
            keys = ["audio"]
        if len(keys) != 1:
            amount = "several recordings" if keys else "no recording"
            raise ValueError(f"the task names {amount}. Say which field with --column audio=NAME.")
        return keys[0]

    def _parse_results(self, results: list[JsonRecord]) -> list[_Cells]:
        """Turn an annotation's results into the cells of its clip or of each region.

        The results that describe one region share its id. Those with no times describe the clip.
        """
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
    """Turn a JSON-MIN record into the cells of its clip or of each region.

    JSON-MIN lists a field's values in the order of the regions, and drops the texts' times.
    """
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
        texts = [_join_text(item) for item in items]
        if not any(texts):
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
    """Return a sort key that puts the ground truth, or else the latest annotation, last."""
    annotation = item[2]
    return annotation.get("ground_truth") is True, str(annotation.get("updated_at") or "")


def _may_be_transcript(name: str) -> bool:
    return column_key(name) in COLUMN_NAMES["text"] or is_transcript_heading(name)


def _avoid_reserved(name: str) -> str:
    """Prefix a field's name if it would be taken for the audio, the transcript or the id."""
    return f"data_{name}" if column_key(name) in _RESERVED_COLUMNS else name


def _as_records(value: Any) -> list[JsonRecord]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _region_times(value: Any) -> _Cells:
    is_timed = isinstance(value, dict) and "start" in value and "end" in value
    return {"start": str(value["start"]), "end": str(value["end"])} if is_timed else {}


def _join_text(value: Any) -> str:
    """Join the text of a field, which may have been typed as several lines."""
    items = value if isinstance(value, list) else [value]
    items = [item.get("text") if isinstance(item, dict) else item for item in items]
    lines = [line for item in items for line in (item if isinstance(item, list) else [item])]
    return " ".join(line.strip() for line in lines if isinstance(line, str)).strip()


def _region_labels(name: str, value: JsonRecord) -> _Cells:
    """Return a region's label or choice as a cell. In dialogue templates, it is the speaker."""
    label = _join_text(value.get("labels") or value.get("choices"))
    if not label:
        return {}
    is_speaker = "speaker" in f"{name} {label}".lower()
    return {"speaker" if is_speaker else "region_label" if "labels" in value else name: label}


def _url_to_path(url: str) -> str:
    """Extract the path from the URL of an upload, a local file, or a file in cloud storage."""
    if match := re.search(r"/local-files/?\?d=([^&]*)", url):
        return unquote(match[1]).replace("\\", "/")
    return unquote(url.partition("?")[0]).replace("\\", "/")


class _UploadFinder:
    """Finds local copies of the recordings that an export names by URL. Nothing is downloaded."""

    def __init__(self, root: Path) -> None:
        self._root, self.folders = root, search_dirs(root)

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        files = (file for file in walk_files(self._root) if has_audio_suffix(file.name))
        paths = (file.relative_to(self._root).as_posix() for file in files)
        return group_by(paths, lambda path: _upload_name(path.rpartition("/")[2]))

    def find(self, url: str) -> str:
        """Return the path of a URL's recording, relative to the export's folder.

        Label Studio puts a random prefix on each upload, which the local copy may lack.
        """
        path = _url_to_path(url)
        for name in (url, path):
            if name and FileSource(name, self.folders).find():
                return name
        folder, _, name = path.rpartition("/")
        original = _UPLOAD_PREFIX.sub("", name) if "upload" in folder else name
        for candidate in (name, original):
            files = self._by_name.get(_upload_name(candidate), [])
            files = [file for file in files if len(files) == 1 or path.endswith(f"/{file}")]
            if len(files) == 1:
                return files[0]
        return original if "upload" in folder else path


def _upload_name(name: str) -> str:
    """Normalise a file name as uploading does: spaces become underscores, and punctuation goes."""
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFC", name).strip().replace(" ", "_"))
