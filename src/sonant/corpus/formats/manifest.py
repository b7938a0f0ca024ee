"""Manifests, which have a row for each utterance, and the parsing of JSON and JSON Lines.

`ManifestFormat` reads CSV, TSV, JSON, Excel and Parquet. That covers NeMo, Hugging Face, Coqui,
LJSpeech, neural_sp and anything typed into a spreadsheet. `Wav2letterListFormat` reads wav2letter's
`.lst` files.
"""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sonant.audio.io import AudioSpan
from sonant.audio.sources import FileSource, has_audio_suffix
from sonant.corpus.formats import tables
from sonant.corpus.formats.base import CorpusEntry, CorpusFormat, SearchDirs, search_dirs
from sonant.corpus.formats.columns import RowParser, is_audio_heading
from sonant.corpus.options import Reading
from sonant.corpus.splits import split_role
from sonant.corpus.utterance import Problem, Utterance
from sonant.utils.errors import SonantError
from sonant.utils.spreadsheets import SNIFF_ROWS, is_workbook
from sonant.utils.text_files import MAX_LINE_CHARS, peek_text, read_lines, read_text

JsonRecord = dict[str, Any]
JsonItem = tuple[str, JsonRecord] | Problem
"""A record with its location, or the problem of an item that is not a JSON object."""

_MANIFEST_NAMES = [
    f"{stem}.{suffix}"
    for stem in ("metadata", "manifest")
    for suffix in ("csv", "tsv", "jsonl", "json", "parquet", "xlsx")
]
_AUDIO_DIRS = ("clips", "wavs", "wav", "audio", "recordings", "audios")
_JSON_PAIR = re.compile(r'"([^"\\]{1,60})"\s*:\s*(?:"([^"]*)")?')
_WAV2LETTER_LINE = re.compile(r"(\S+)[ \t]+(\S+)[ \t]+\d+(?:[.,]\d*)?(?:e\+?\d+)?(?:[ \t]+(.*))?")
# Numbers stay as they were written: 7.50 may be a transcript, and 1e3 an id.
_JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
parse_json = _JSON_DECODER.decode
_COMMENT = re.compile(r"(#|//|```).*")


def looks_like_json(start: str) -> bool:
    """Return whether a file's start is a JSON object or an array of them, after any comments."""
    return bool(re.match(r'\s*((#|//|```).*\s+){0,5}(\[\s*)?\{\s*"', start[:5000]))


def read_json_records(
    path: Path, encoding: str | None, max_chars: int = MAX_LINE_CHARS
) -> Iterator[JsonItem]:
    """Yield the objects of a JSON Lines file or a JSON array. Numbers are left as strings."""
    start = peek_text(path, encoding).lstrip()
    while comment := _COMMENT.match(start):
        start = start[comment.end() :].lstrip()
    if start.startswith("[") or start.partition("\n")[0].strip() == "{":
        yield from _parse_multiline_json(path, read_text(path, encoding))
        return
    for where, line in read_lines(path, encoding, max_chars):
        try:
            record, end = _JSON_DECODER.raw_decode(line)
        except (ValueError, RecursionError):
            record, end = None, 0
        yield _check_record(where, record if line[end:] in ("", ",") else None)


def _parse_multiline_json(path: Path, text: str) -> Iterator[JsonItem]:
    """Parse an array of objects, or objects one after another, over any number of lines."""
    position = num_items = 0
    line, counted_to = 1, 0  # `line` is the line number at the position `counted_to`.
    is_one_line = "\n" not in text.strip()
    while position < len(text):
        if text[position] in "[], \t\n":
            position += 1
            continue
        if text[position] != "{" and (comment := _COMMENT.match(text, position)):
            position = comment.end()
            continue
        line += text.count("\n", counted_to, position)
        counted_to = position
        try:
            record, position = _JSON_DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            where, cause = f"{path}:{line}", "it nests too deeply"
            if isinstance(error, json.JSONDecodeError):
                where, cause = f"{path}:{error.lineno}:{error.colno}", error.msg
            cure = "Check its commas and quotes."
            raise SonantError(f"{where}: this is not valid JSON ({cause}). {cure}") from None
        num_items += 1
        where = f"{path}:{line}, item {num_items}" if is_one_line else f"{path}:{line}"
        yield _check_record(where, record)


def _check_record(where: str, record: Any) -> JsonItem:
    if isinstance(record, dict):
        return where, record
    return Problem("", where, "this is not a JSON object. Write one whole object on each line.")


def scalar_fields(record: JsonRecord) -> dict[str, str]:
    """Return the fields of a record that are strings, numbers or booleans, as strings."""
    if set(map(type, record.values())) == {str}:
        return record
    return {
        key: value if isinstance(value, str) else str(value).lower()
        for key, value in record.items()
        if isinstance(value, str | bool)
    }


class ManifestFormat(CorpusFormat):
    """A table with a row for each utterance, or a folder with a `metadata` or `manifest` table."""

    name = "manifest"
    options = ("columns",)
    companions = dict.fromkeys(["learning/history.json"], "")  # Of a corrections folder.

    def detect(self, path: Path) -> bool:
        if not path.is_file():
            return any((path / name).is_file() for name in _MANIFEST_NAMES)
        if has_audio_suffix(path.name):
            return False
        start = peek_text(path)
        if looks_like_json(start):
            return _find_audio_key(start) is not None
        if not start:
            return tables.is_parquet(path) or is_workbook(path)
        detected = tables.detect_csv_layout(start, _audio_search_dirs(path), Reading())
        if not detected:
            return False
        # Notes and word lists can have a line that looks like a header, but no rows below it.
        is_table = bool({".csv", ".tsv"} & set(map(str.lower, path.suffixes)))
        dialect, layout = detected
        below = "".join(start.split("\n")[layout.first_data_row :][:2])
        has_rows = not layout.is_uncertain and dialect.delimiter in below
        return is_table or layout.audio is not None or has_rows

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        main = next(filter(Path.is_file, (path / name for name in _MANIFEST_NAMES)), None)
        if not main:
            return super().parts(path, split)
        # Tables named for splits take over from the main one, unless it has splits of its own.
        has_split_column = re.search(r"(?i)\bsplit\b", peek_text(main)[:500])
        files = [] if has_split_column else sorted(path.glob(f"[!.]*{main.suffix}"))
        splits = {file: file.stem for file in files if split_role(file.stem) and self.detect(file)}
        if "train" not in map(split_role, splits.values()):
            splits[main] = "train" if splits else path.name
        return splits

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        folders, start = _audio_search_dirs(path), peek_text(path, reading.encoding)
        if looks_like_json(start):
            return _read_json_manifest(path, start, folders, reading)
        if not start and tables.is_parquet(path):
            return tables.read_parquet(path, folders, reading)
        if not start and is_workbook(path):
            return tables.read_workbook(path, folders, reading)
        detected = tables.detect_csv_layout(start, folders, reading)
        if not detected:
            raise SonantError(
                f"{path}:1: no column names an audio file. Start with the header file_name,text "
                "or say which does with --column audio=NAME."
            )
        return tables.read_csv_table(path, *detected, folders, reading)


def _audio_search_dirs(table: Path) -> SearchDirs:
    """Return the folders in which to look for the recordings that a manifest names."""
    folders = [table.parent / name for name in _AUDIO_DIRS]
    if table.name.startswith("line_index"):  # OpenSLR's, beside the folders that its archives make.
        folders += sorted([*table.parent.glob("[!.]*/"), *table.parent.glob("[!.]*/wavs/")])
    return search_dirs(table.parent, *filter(Path.is_dir, folders))


def _find_audio_key(start: str) -> str | None:
    """Return the JSON key that names the audio, judging by the keys or else by their values."""
    pairs = _JSON_PAIR.findall(start)
    named = (key for key, _ in pairs if is_audio_heading(key))
    return next(named, next((key for key, value in pairs if has_audio_suffix(value)), None))


def _read_json_manifest(
    path: Path, start: str, folders: SearchDirs, reading: Reading
) -> Iterator[CorpusEntry]:
    parser = RowParser(reading, folders)
    if (key := _find_audio_key(start)) and not is_audio_heading(key):
        parser.inferred["audio"] = key
    items = read_json_records(path, reading.encoding)
    first_items = list(itertools.islice(items, SNIFF_ROWS))
    samples = [_record_to_cells(item[1]) for item in first_items if not isinstance(item, Problem)]
    parser.infer_columns(f"{path}:1", samples, is_hand_written=False)
    for item in itertools.chain(first_items, items):
        if isinstance(item, Problem):
            yield item
        else:
            yield parser.parse_row(item[0], _record_to_cells(item[1]))


def _record_to_cells(record: JsonRecord) -> dict[str, str]:
    if isinstance(audio := record.get("audio"), dict):  # As Hugging Face writes it.
        record["audio"] = audio.get("path")
    return scalar_fields(record)


class Wav2letterListFormat(CorpusFormat):
    """A wav2letter list file, with `id path size transcript` on each line.

    The size is ignored, since it only serves for sorting and its unit varies.
    """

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
            if match := _WAV2LETTER_LINE.fullmatch(line):
                category = match[1].partition("#")[2]
                labels = {"category": category} if category else {}
                audio = AudioSpan(FileSource(match[2], folders))
                yield Utterance(match[1], audio, match[3], labels, where=where)
            else:
                reason = "write it as: id path size transcript. The path cannot hold spaces."
                yield Problem(line.split()[0], where, reason)
