"""Where the header and the recordings are in a table, which may have a title or no header.

From the rows of a table to utterances, with a problem for each row whose cells have shifted.

Excel workbooks, in which each sheet may be a table of recordings.

Parquet tables: Hugging Face shards that hold their audio, or lists of files.
"""

import itertools
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from sonant.audio.sources import (
    AudioError,
    FileSource,
    LazySource,
    check_byte_limit,
    has_audio_suffix,
    shared_spool,
)
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats.base import CorpusEntry, SearchDirs
from sonant.corpus.formats.columns import (
    COLUMN_NAMES,
    SOURCE_TEXT_COLUMN,
    RowParser,
    column_key,
    is_audio_heading,
    is_numeric,
    label_name,
    strip_audio_suffix,
)
from sonant.corpus.options import Reading
from sonant.corpus.splits import split_role
from sonant.corpus.utterance import Problem
from sonant.utils.errors import SonantError, import_extra
from sonant.utils.spreadsheets import (
    DELIMITERS,
    MAX_COLUMNS,
    SNIFF_ROWS,
    CsvDialect,
    TableRow,
    declared_delimiter,
    detect_delimiter,
    parse_csv_rows,
    read_sheets,
    split_line,
)
from sonant.utils.text_files import read_numbered_lines

_KNOWN_COLUMNS = {key for keys in COLUMN_NAMES.values() for key in keys} | {SOURCE_TEXT_COLUMN}
_CELL = re.compile(rf"([^{DELIMITERS}]+).?")
_SNIFF_COLUMNS = 200
_MAX_PATH_CHARS = 4096


@dataclass(frozen=True)
class TableLayout:
    """The positions of a table's parts, among its first rows."""

    header: int | None
    """The index of the header's row."""
    first_data_row: int
    """The index of the first row of data."""
    audio: int | None = None
    """The index of the audio column, where the recordings in it gave the layout away."""
    is_uncertain: bool = False
    """Whether only one heading speaks for it, as might happen in any text."""

    @property
    def start(self) -> int:
        """The index of the first row below the title."""
        return self.first_data_row if self.header is None else self.header


def detect_csv_layout(
    start: str, folders: SearchDirs, reading: Reading
) -> tuple[CsvDialect, TableLayout] | None:
    """How to read a text file that begins with `start`, if it is a table of recordings."""
    lines = start.split("\n")[:SNIFF_ROWS]
    # What follows a recording's name may be prose, with more commas than the row has delimiters.
    telling = [part for line in lines if (part := _cut_after_audio_cell(line))]
    telling = [part for part in telling if any(mark in part for mark in DELIMITERS)]
    delimiter = declared_delimiter(lines[0]) or detect_delimiter(telling or lines)
    # Lines are split one by one here, so that a loose quote cannot hide those below it.
    rows = [split_line(line, CsvDialect(delimiter))[:_SNIFF_COLUMNS] for line in lines]
    if not (layout := _detect_layout(rows, folders, reading)):
        return None
    # Common Voice and LJSpeech never quote, and their sentences are full of loose quotes.
    first = lines[layout.start]
    is_literal = "client_id\t" in first or (delimiter == "|" and layout.header is None)
    return CsvDialect(delimiter, is_quoted=first.startswith('"') or not is_literal), layout


def _cut_after_audio_cell(line: str) -> str:
    """The line up to the delimiter after its first recording or audio heading, if it has one."""
    for piece in _CELL.finditer(line[:_MAX_PATH_CHARS]):
        cell = piece[1].strip().strip('"').strip()
        if has_audio_suffix(cell) or is_audio_heading(cell):
            return line[: piece.end()]
    return ""


def _detect_layout(
    rows: list[list[str]], folders: SearchDirs, reading: Reading
) -> TableLayout | None:
    """Look for a row of known headings, or else for the first recording."""
    named = {column_key(name) for name in reading.columns.values() if not name.isdecimal()} - {""}
    doubtful = None
    for index, cells in enumerate(rows):
        keys = {column_key(cell) for cell in cells if cell}
        if any(map(is_audio_heading, cells)) or ("audio" in reading.columns and keys & named):
            if len(keys & (_KNOWN_COLUMNS | named)) > 1:
                return TableLayout(index, index + 1)
            doubtful = TableLayout(index, index + 1, is_uncertain=True)
        for column, cell in enumerate(cells):
            if (has_audio_suffix(cell) and len(keys) > 1) or _is_recording(cell, folders):
                return _find_header_above(rows, index, column, doubtful)
    return doubtful


def _is_recording(cell: str, folders: SearchDirs) -> bool:
    return 0 < len(cell) < _MAX_PATH_CHARS and has_audio_suffix(
        FileSource(cell, folders).find() or ""
    )


def _find_header_above(
    rows: list[list[str]], index: int, column: int, doubtful: TableLayout | None
) -> TableLayout:
    """Given the first row that is known to name a recording, find its header."""
    cells = rows[index]
    if doubtful and doubtful.start < index:
        headings = rows[doubtful.start]
        is_as_wide = len(headings) == len(cells)
        if is_as_wide and sum(map(bool, headings)) > 1 and is_audio_heading(headings[column]):
            return TableLayout(doubtful.start, doubtful.first_data_row, column)
    for above in (at for at in reversed(range(index)) if any(rows[at])):
        is_titled = any(column_key(cell) in _KNOWN_COLUMNS for cell in rows[above])
        is_full = sum(map(bool, rows[above])) > 1
        # Where names have no suffix, an earlier row whose audio is missing looks like a header.
        if is_full and not is_titled and not has_audio_suffix(cells[column]):
            if len(rows[above]) != len(cells):
                break
            index = above
        elif is_full or (doubtful and doubtful.header == above):
            return TableLayout(above, index, column)
        else:
            break
    return TableLayout(None, index, column)


_DELIMITER_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}
_FORMULA_SIGNS = ("=", "+", "-", "@")  # Our own exports put a space before these.


def read_csv_table(
    path: Path, dialect: CsvDialect, layout: TableLayout, folders: SearchDirs, reading: Reading
) -> Iterator[CorpusEntry]:
    """Read a delimited text file."""

    def names_a_recording(line: str) -> bool:
        return any(map(has_audio_suffix, line.split(dialect.delimiter)))

    lines = read_numbered_lines(path, reading.encoding)
    above = [
        (f"{path}:{number}", line.split(dialect.delimiter))
        for number, line in itertools.islice(lines, layout.start)
    ]
    rows = parse_csv_rows(path, lines, dialect, names_a_recording)
    return _parse_table(above, rows, layout, folders, reading, dialect.delimiter)


def _parse_table(
    above: Sequence[TableRow],
    rows: Iterator[TableRow],
    layout: TableLayout,
    folders: SearchDirs,
    reading: Reading,
    delimiter: str | None = None,
) -> Iterator[CorpusEntry]:
    """Read the rows from `layout.start` on. A workbook has no delimiter."""
    rows = (row for row in rows if any(map(str.strip, row[1])))
    if not (top := list(itertools.islice(rows, SNIFF_ROWS))):
        return
    where, first_cells = top[0]
    headings = [cell.strip() for cell in first_cells]
    is_ljspeech = delimiter == "|" and layout.header is None
    if layout.header is None:
        width = len(headings) if is_ljspeech else _row_width(headings)
        headings = [str(number + 1) for number in range(width)]
    else:
        top, names = top[1:], Counter(label_name(heading) for heading in headings if heading)
        if twice := next((name for name, count in names.items() if count > 1), None):
            raise SonantError(f"{where}: two columns are called '{twice}'. Rename one.")
    if len(headings) > MAX_COLUMNS:
        raise SonantError(f"{where}: it has more than the limit of {MAX_COLUMNS:,} columns.")
    columns = RowParser(reading, folders)
    if layout.audio is not None and layout.audio < len(headings):
        yield from _report_title_rows(above, _row_width(headings))
        headings[layout.audio] = headings[layout.audio] or "audio"
        columns.inferred["audio"] = headings[layout.audio]
    if is_ljspeech and len(headings) == 3 and layout.audio == 0 and _is_ljspeech_text_pair(top):
        columns.inferred["text"] = "3"  # The normalised text, which has its numbers spelt out.
    samples = [_row_to_dict(headings, [cell.strip() for cell in cells]) for _, cells in top]
    fields = columns.infer_columns(where, [_row_to_dict(headings, []), *samples])
    header = None if layout.header is None else first_cells
    shifts = _CellShiftDetector(delimiter, headings, header, top, fields) if delimiter else None
    if shifts and isinstance(reading, ReadingV1):
        shifts.check_overflow_only()
    for where, written in itertools.chain(top, rows):
        cells = [*map(str.strip, written)]
        if cells == headings:  # Joining files repeats the header.
            continue
        if shifts and (reason := shifts.diagnose(written, cells)):
            yield Problem("", where, reason)
        else:
            yield columns.parse_row(where, _row_to_dict(headings, cells))


def read_headerless_table(
    path: Path,
    headings: Sequence[str],
    dialect: CsvDialect,
    folders_of: Callable[[str], SearchDirs],
    reading: Reading,
) -> Iterator[CorpusEntry]:
    """Read a table that has no header because its format fixes the columns.
    `folders_of` says where the recording in the column `file_name` may be."""
    readers: dict[SearchDirs, RowParser] = {}
    for where, cells in parse_csv_rows(path, read_numbered_lines(path, reading.encoding), dialect):
        if not any(cells := [cell.strip() for cell in cells]):
            continue
        if len(cells) < len(headings) or any(cells[len(headings) :]):
            reason = f"it does not have {len(headings)} cells. Check its tabs."
            yield Problem("", where, reason)
            continue
        row = dict(zip(headings, cells, strict=False))
        if (folders := folders_of(row["file_name"])) not in readers:
            readers[folders] = RowParser(reading, folders)
        yield readers[folders].parse_row(where, row)


def _row_width(cells: Sequence[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)


def _report_title_rows(above: Sequence[TableRow], width: int) -> Iterator[Problem]:
    """Where no headings show the table's start, a row above it may be data and not a title."""
    for where, cells in above:
        if _row_width(cells) >= width > 1:
            reason = "it names no recording and lies above the table, so it was taken for a title."
            yield Problem("", where, reason, kind="skipped")


class _CellShiftDetector:
    """Notices a delimiter in unquoted text, which pushes the cells after it one column on.

    The row then has a cell too many, though that may be empty. If its writer left out the empty
    cells at the end, the only sign is the space that follows a comma in a sentence.
    """

    def __init__(
        self,
        delimiter: str,
        headings: list[str],
        header: list[str] | None,
        top: Sequence[TableRow],
        fields: dict[str, str],
    ) -> None:
        self._delimiter_name, self._headings = _DELIMITER_NAMES[delimiter], headings
        self._width = _row_width(headings)
        shortest = min((len(cells) for _, cells in top), default=0)
        # Some programs end every row, but not the header, with a delimiter.
        self._max_cells = max(len(headings), shortest if len(top) > 1 else 0)
        text = headings.index(fields["text"]) if fields.get("text") else self._width
        if text == self._width - 1 == 1:
            self._max_cells = sys.maxsize  # With two columns, empty cells have shifted nothing.
        is_spaced = any(cell.startswith(" ") for cell in (header or [])[1:])
        suspects = range(1, self._width) if shortest < self._width else [text + 1]
        self._column_values = {
            at: _common_values(top, at, headings[at] in fields.values())
            for at in suspects
            if at < self._width and headings[at] != fields.get("audio")
            if delimiter in ",;" and not is_spaced
        }
        """The usual values of each column that the rest of a sentence might land in."""
        self._speakers = set[str]()
        """Those of the rows that have no notes, if the notes follow the speaker and the text."""
        notes = self._notes_column = text + 2
        if headings[text + 1 : notes] == [fields.get("speaker")] and (
            re.search("(?i)note|comment|remark", "".join(headings[notes:][:1]))
        ):
            plain = (cells[text + 1 :] for _, cells in top if not any(cells[notes:]))
            self._speakers = {rest[0].strip() for rest in plain if rest} - {""}

    def check_overflow_only(self) -> None:
        """Notice only text that lies beyond the last column."""
        self._max_cells, self._column_values, self._speakers = sys.maxsize, {}, set()

    def diagnose(self, written: list[str], cells: list[str]) -> str | None:
        """Why the row cannot be trusted, given its cells with and without their spaces."""
        if len(cells) > self._width and (any(cells[self._width :]) or len(cells) > self._max_cells):
            return (
                "it has more cells than the table has columns. Put quotes around text that has a "
                f"{self._delimiter_name}, or remove the spare {self._delimiter_name}."
            )
        for at, seen in self._column_values.items():
            if (
                at < len(cells)
                and written[at][:1] == " "
                and self._is_continuation(written, at, seen)
            ):
                return (
                    f"its '{self._headings[at]}' cell begins with a space, so it may be the rest "
                    f"of the text before it. Put quotes around text that has a {self._delimiter_name}, or "  # noqa: E501
                    "remove the space."
                )
        if (
            self._speakers
            and len(cells) > self._notes_column
            and cells[self._notes_column] in self._speakers
        ):
            return self._explain_speaker_in_notes(cells[self._notes_column - 1])
        return None

    def _explain_speaker_in_notes(self, speaker: str) -> str | None:
        if not speaker or speaker in self._speakers:
            return None
        return (
            f"its '{self._headings[self._notes_column]}' cell has a speaker's name, so its cells may have "  # noqa: E501
            f"shifted. Put quotes around text that has a {self._delimiter_name}, or reword that cell."  # noqa: E501
        )

    @staticmethod
    def _is_continuation(written: list[str], at: int, seen: set[str]) -> bool:
        cell, before = written[at].strip(), written[at - 1]
        is_row_spaced = len(written) > 2 and all(other[:1] in ("", " ") for other in written[1:])
        is_padded = is_row_spaced or before[-1:] in ("", " ")
        is_value = cell in seen or cell.startswith(_FORMULA_SIGNS) or is_numeric(cell)
        is_prose_before = not has_audio_suffix(before)
        return bool(cell) and is_prose_before and not is_padded and not is_value


def _common_values(top: Sequence[TableRow], at: int, is_field: bool) -> set[str]:
    """Any speaker or split. Elsewhere, as in a translation, a single match may be chance."""
    counts = Counter(cells[at] for _, cells in top if at < len(cells))
    return {value for value, count in counts.items() if is_field or count > 1}


def _row_to_dict(headings: list[str], cells: list[str]) -> dict[str, str]:
    row = dict(itertools.zip_longest(headings, cells, fillvalue=""))
    row.pop("", None)
    return row


def _is_ljspeech_text_pair(rows: list[TableRow]) -> bool:
    """Whether the second and third cells are two spellings of one text, as in LJSpeech."""
    from rapidfuzz import fuzz

    ratios = [fuzz.ratio(cells[1].lower(), cells[2].lower()) for _, cells in rows if cells[2:]]
    return sum(ratios) > 60 * len(ratios)


def read_workbook(path: Path, folders: SearchDirs, reading: Reading) -> Iterator[CorpusEntry]:
    """Every sheet that lists recordings. One called `train` or `test` is that split."""
    for title, rows in read_sheets(path).items():
        if layout := _detect_layout([cells for _, cells in rows[:SNIFF_ROWS]], folders, reading):
            above, below = rows[: layout.start], iter(rows[layout.start :])
            for entry in _parse_table(above, below, layout, folders, reading):
                yield (
                    replace(entry, split=title) if split_role(title) and not entry.split else entry
                )
        elif rows:
            reason = "this sheet names no recordings. If it does, pass --column audio=NAME."
            yield Problem("", f"{path}:{title}", reason, kind="skipped", count=len(rows))


MAX_ROW_GROUP_BYTES = 1 << 32


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def read_parquet(path: Path, folders: SearchDirs, reading: Reading) -> Iterator[CorpusEntry]:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path) as table:
            yield from _parse_parquet(path, table, arrow.types, folders, reading)
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise SonantError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from None


def _parse_parquet(
    path: Path, table: Any, types: Any, folders: SearchDirs, reading: Reading
) -> Iterator[CorpusEntry]:
    schema, columns = table.schema_arrow, RowParser(reading, folders)
    stored = [
        field.name
        for field in schema
        if types.is_struct(field.type) and {"bytes", "path"} <= {part.name for part in field.type}
    ]
    audio = reading.columns.get("audio") or (stored[0] if len(stored) == 1 else None)
    if len(stored) > 1 and audio not in stored:
        raise SonantError(
            f"{path} has audio in the columns {', '.join(stored)}. Choose with --column audio=NAME."
        )
    plain = [
        field.name
        for field in schema
        if not (types.is_nested(field.type) or "binary" in str(field.type))
    ]
    is_stored = audio in stored
    number = 0
    for group in range(table.num_row_groups):
        if table.metadata.row_group(group).total_byte_size > MAX_ROW_GROUP_BYTES:
            limit = f"{MAX_ROW_GROUP_BYTES >> 30} GB"
            raise SonantError(
                f"{path} has a row group past the limit of {limit}. Use smaller ones."
            )
        recordings = _RowGroupAudio(path, group, str(audio), folders)
        rows = table.read_row_group(group, plain + [f"{audio}.path"] * is_stored).to_pylist()
        texts = [{key: _as_text(row[key]) for key in plain} for row in rows]
        if texts and not number:
            own = {str(audio): ""} if is_stored else {}
            columns.infer_columns(str(path), [cells | own for cells in texts[:40]], is_typed=False)
        for index, (row, cells) in enumerate(zip(rows, texts, strict=True)):
            where = f"{path}:{(number := number + 1)}"
            file = (row[audio] or {}).get("path") or "" if is_stored else ""
            if is_stored:
                source = LazySource(where, partial(recordings.fetch, index, file))
                name = strip_audio_suffix(file) or f"{path.stem}-{number}"
                yield columns.parse_row(where, cells | {str(audio): file}, source, name)
            else:
                yield columns.parse_row(where, cells)


def _as_text(value: object) -> str:
    return "" if value is None else str(value)


class _RowGroupAudio:
    """Parquet can only read a whole group of rows, so the first use sets them all aside."""

    def __init__(self, path: Path, group: int, column: str, folders: SearchDirs) -> None:
        self._path, self._group, self._column, self._folders = path, group, column, folders
        self._spool, self._lock = shared_spool(), threading.Lock()
        self._loaders: list[Callable[[], bytes] | None] = []

    def fetch(self, index: int, file: str) -> bytes:
        with self._lock:
            self._loaders = self._loaders or self._spool_all()
        if kept := self._loaders[index]:
            return kept()
        with FileSource(file, self._folders).open() as opened:
            return opened.read()

    def _spool_all(self) -> list[Callable[[], bytes] | None]:
        parquet = import_extra("pyarrow.parquet", "parquet")
        try:
            with parquet.ParquetFile(self._path) as table:
                cells = table.read_row_group(self._group, [f"{self._column}.bytes"]).column(0)
        except import_extra("pyarrow", "parquet").ArrowException as error:
            raise AudioError(self._path, f"is damaged ({error}). Copy it again.") from None
        kept = []
        for cell in cells:
            content = (cell.as_py() or {}).get("bytes")
            check_byte_limit(len(content or b""), f"A recording in {self._path}")
            kept.append(self._spool.add(content) if content else None)
        return kept
