"""JSON records, one to a line or all in one array.

A table with a row for each utterance, or a folder that has one.

This covers NeMo, Hugging Face, Coqui, LJSpeech, neural_sp and anything typed into a spreadsheet.

wav2letter's list files: `id path size transcript`.
"""

import itertools
import json
import re
from collections.abc import Iterator
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from sonant.audio.io import AudioSpan
from sonant.audio.sources import FileSource, has_audio_suffix
from sonant.corpus.formats.base import CorpusEntry, CorpusFormat, SearchDirs, search_dirs
from sonant.corpus.formats.columns import RowParser, is_audio_heading
from sonant.corpus.formats.tables import (
    detect_csv_layout,
    is_parquet,
    read_csv_table,
    read_parquet,
    read_workbook,
)
from sonant.corpus.options import Reading
from sonant.corpus.splits import split_role
from sonant.corpus.utterance import Problem, Utterance
from sonant.utils.errors import SonantError
from sonant.utils.spreadsheets import SNIFF_ROWS, is_workbook
from sonant.utils.text_files import MAX_LINE_CHARS, peek_text, read_lines, read_text

JsonRecord = dict[str, Any]

# Numbers stay as they were written: 7.50 may be a transcript, and 1e3 an id.
_JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
parse_json = _JSON_DECODER.decode
_COMMENT = re.compile(r"(#|//|```).*")


def looks_like_json(start: str) -> bool:
    """Comment lines may come first."""
    return bool(re.match(r'\s*((#|//|```).*\s+){0,5}(\[\s*)?\{\s*"', start[:5000]))


def read_json_records(
    path: Path, encoding: str | None, longest: int = MAX_LINE_CHARS
) -> Iterator[tuple[str, JsonRecord] | Problem]:
    start = peek_text(path, encoding).lstrip()
    while comment := _COMMENT.match(start):
        start = start[comment.end() :].lstrip()
    if start.startswith("[") or start.partition("\n")[0].strip() == "{":
        yield from _parse_multiline_json(path, read_text(path, encoding))
        return
    for where, line in read_lines(path, encoding, longest):
        try:
            record, end = _JSON_DECODER.raw_decode(line)
        except (ValueError, RecursionError):
            record, end = None, 0
        yield _check_record(where, record if line[end:] in ("", ",") else None)


def _parse_multiline_json(path: Path, text: str) -> Iterator[tuple[str, JsonRecord] | Problem]:
    """An array of objects, or objects one after another, over any number of lines."""
    position, line, counted, items = 0, 1, 0, 0
    is_one_line = "\n" not in text.strip()
    while position < len(text):
        if text[position] in "[], \t\n":
            position += 1
            continue
        if text[position] != "{" and (comment := _COMMENT.match(text, position)):
            position = comment.end()
            continue
        line, counted = line + text.count("\n", counted, position), position
        try:
            record, position = _JSON_DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            place = f"{error.lineno}:{error.colno}" if isinstance(error, JSONDecodeError) else line
            raise SonantError(
                f"{path}:{place}: this is not valid JSON "
                f"({getattr(error, 'msg', 'it nests too deeply')}). Check its commas and quotes."
            ) from None
        items += 1
        yield _check_record(
            f"{path}:{line}, item {items}" if is_one_line else f"{path}:{line}", record
        )


def _check_record(where: str, record: Any) -> tuple[str, JsonRecord] | Problem:
    if isinstance(record, dict):
        return where, record
    return Problem("", where, "this is not a JSON object. Write one whole object on each line.")


def scalar_fields(record: JsonRecord) -> dict[str, str]:
    """The fields that are plain values, as text."""
    if set(map(type, record.values())) == {str}:
        return record
    return {
        key: value if isinstance(value, str) else str(value).lower()
        for key, value in record.items()
        if isinstance(value, str | bool)
    }


_MANIFEST_NAMES = [
    f"{stem}.{suffix}"
    for stem in ("metadata", "manifest")
    for suffix in ("csv", "tsv", "jsonl", "json", "parquet", "xlsx")
]
_AUDIO_DIRS = ("clips", "wavs", "wav", "audio", "recordings", "audios")
_JSON_PAIR = re.compile(r'"([^"\\]{1,60})"\s*:\s*(?:"([^"]*)")?')


class ManifestFormat(CorpusFormat):
    name = "manifest"
    options = ("columns",)
    companions = dict.fromkeys(["learning/history.json"], "")  # Of a corrections folder.

    def detect(self, path: Path) -> bool:
        if not path.is_file():
            return any((path / name).is_file() for name in _MANIFEST_NAMES)
        if has_audio_suffix(path.name):
            return False
        if looks_like_json(start := peek_text(path)):
            return _find_audio_key(start) is not None
        if not start:
            return is_parquet(path) or is_workbook(path)
        if not (found := detect_csv_layout(start, _audio_search_dirs(path), Reading())):
            return False
        # Notes and word lists can have a line that looks like a header, but no rows below it.
        is_table = bool({".csv", ".tsv"} & set(map(str.lower, path.suffixes)))
        dialect, layout = found
        below = "".join(start.split("\n")[layout.first_data_row :][:2])
        has_rows = not layout.is_uncertain and dialect.delimiter in below
        return is_table or layout.audio is not None or has_rows

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        listed = next(filter(Path.is_file, (path / name for name in _MANIFEST_NAMES)), None)
        if not listed:
            return super().parts(path, split)
        # Tables named for splits take over from the main one, unless it has splits of its own.
        others = (
            []
            if re.search(r"(?i)\bsplit\b", peek_text(listed)[:500])
            else sorted(path.glob(f"[!.]*{listed.suffix}"))
        )
        splits = {one: one.stem for one in others if split_role(one.stem) and self.detect(one)}
        if "train" not in map(split_role, splits.values()):
            splits[listed] = "train" if splits else path.name
        return splits

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        folders, start = _audio_search_dirs(path), peek_text(path, reading.encoding)
        if looks_like_json(start):
            return _read_json_manifest(path, start, folders, reading)
        if not start and is_parquet(path):
            return read_parquet(path, folders, reading)
        if not start and is_workbook(path):
            return read_workbook(path, folders, reading)
        if not (found := detect_csv_layout(start, folders, reading)):
            raise SonantError(
                f"{path}:1: no column names an audio file. Start with the header file_name,text "
                "or say which does with --column audio=NAME."
            )
        return read_csv_table(path, *found, folders, reading)


def _audio_search_dirs(table: Path) -> SearchDirs:
    usual = [table.parent / name for name in _AUDIO_DIRS]
    if table.name.startswith("line_index"):  # OpenSLR's, beside the folders that its archives make.
        usual += sorted([*table.parent.glob("[!.]*/"), *table.parent.glob("[!.]*/wavs/")])
    return search_dirs(table.parent, *filter(Path.is_dir, usual))


def _find_audio_key(start: str) -> str | None:
    pairs = _JSON_PAIR.findall(start)
    named = (key for key, _ in pairs if is_audio_heading(key))
    return next(named, next((key for key, value in pairs if has_audio_suffix(value)), None))


def _read_json_manifest(
    path: Path, start: str, folders: SearchDirs, reading: Reading
) -> Iterator[CorpusEntry]:
    columns = RowParser(reading, folders)
    if (key := _find_audio_key(start)) and not is_audio_heading(key):
        columns.inferred["audio"] = key
    rows = read_json_records(path, reading.encoding)
    top = list(itertools.islice(rows, SNIFF_ROWS))
    samples = [_record_to_cells(row[1]) for row in top if not isinstance(row, Problem)]
    columns.infer_columns(f"{path}:1", samples, is_typed=False)
    for row in itertools.chain(top, rows):
        yield (
            row if isinstance(row, Problem) else columns.parse_row(row[0], _record_to_cells(row[1]))
        )


def _record_to_cells(record: JsonRecord) -> dict[str, str]:
    if isinstance(audio := record.get("audio"), dict):  # As Hugging Face writes it.
        record["audio"] = audio.get("path")
    return scalar_fields(record)


_WAV2LETTER_LINE = re.compile(r"(\S+)[ \t]+(\S+)[ \t]+\d+(?:[.,]\d*)?(?:e\+?\d+)?(?:[ \t]+(.*))?")


class Wav2letterListFormat(CorpusFormat):
    name = "wav2letter"

    def detect(self, path: Path) -> bool:
        lines = [line.strip() for line in peek_text(path).split("\n") if line.strip()][:5]
        matches = [match for line in lines if (match := _WAV2LETTER_LINE.fullmatch(line))]
        if path.suffix == ".lst":
            return bool(matches)
        # A table's header would not match, and the first line must.
        is_audio = [has_audio_suffix(match[2]) for match in matches]
        return bool(matches) and len(matches) == len(lines) and all(is_audio)

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        folders = search_dirs(path.parent, path.parent.parent)
        for where, line in read_lines(path, reading.encoding):
            if match := _WAV2LETTER_LINE.fullmatch(
                line
            ):  # The size only sorts, and its unit varies.
                labels = {"category": category} if (category := match[1].partition("#")[2]) else {}
                audio = AudioSpan(FileSource(match[2], folders))
                yield Utterance(match[1], audio, match[3], labels, where=where)
            else:
                reason = "write it as: id path size transcript. The path cannot hold spaces."
                yield Problem(line.split()[0], where, reason)
