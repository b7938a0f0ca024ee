"""Reading manifests that are tables: CSV and TSV files, Excel workbooks and Parquet files.

A hand-made table may have a title above it or no header, so `detect_csv_layout` first finds its
parts. Rows whose cells have shifted, because of an unquoted delimiter, are reported as problems.
`columns` decides what each column means.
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

from sonant.audio import sources
from sonant.audio.sources import AudioError, FileSource, LazySource, has_audio_suffix
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats import columns
from sonant.corpus.formats.base import CorpusEntry, SearchDirs
from sonant.corpus.formats.columns import RowParser, column_key, is_audio_heading
from sonant.corpus.options import Reading
from sonant.corpus.splits import split_role
from sonant.corpus.utterance import Problem
from sonant.utils import spreadsheets
from sonant.utils.errors import SonantError, import_extra
from sonant.utils.spreadsheets import DELIMITERS, MAX_COLUMNS, SNIFF_ROWS, CsvDialect, TableRow
from sonant.utils.text_files import read_numbered_lines

MAX_ROW_GROUP_BYTES = 1 << 32
"""The limit for a Parquet row group, which has to be read into memory whole."""
_KNOWN_COLUMNS = {*itertools.chain(*columns.COLUMN_NAMES.values()), columns.SOURCE_TEXT_COLUMN}
_DELIMITER_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}
_FORMULA_SIGNS = ("=", "+", "-", "@")  # sonant's own exports put a space before these.
_CELL = re.compile(rf"([^{DELIMITERS}]+).?")
_SNIFF_COLUMNS = 200
_MAX_PATH_CHARS = 4096


@dataclass(frozen=True)
class TableLayout:
    """The positions of a table's header, first data row and audio column."""

    header: int | None
    """The index of the header row, or `None` if there is none."""
    first_data_row: int
    """The index of the first row of data."""
    audio: int | None = None
    """The index of the audio column, if the layout was found from the recordings named in it."""
    is_uncertain: bool = False
    """Whether the only evidence is a single heading, which might occur in any text."""

    @property
    def start(self) -> int:
        """The index of the first row below the title."""
        return self.first_data_row if self.header is None else self.header


def detect_csv_layout(
    start: str, folders: SearchDirs, reading: Reading
) -> tuple[CsvDialect, TableLayout] | None:
    """Detect a text file's dialect and layout from its start, if it is a table of recordings."""
    lines = start.split("\n")[:SNIFF_ROWS]
    # What follows a recording's name may be prose, with more commas than the row has delimiters.
    prefixes = map(_cut_after_audio_cell, lines)
    prefixes_with_marks = [part for part in prefixes if any(mark in part for mark in DELIMITERS)]
    declared = spreadsheets.declared_delimiter(lines[0])
    delimiter = declared or spreadsheets.detect_delimiter(prefixes_with_marks or lines)
    # Lines are split one by one here, so that a stray quote cannot hide those below it.
    rows = [spreadsheets.split_line(line, CsvDialect(delimiter))[:_SNIFF_COLUMNS] for line in lines]
    layout = _detect_layout(rows, folders, reading)
    if not layout:
        return None
    # Common Voice and LJSpeech never quote, and their sentences are full of stray quotes.
    first = lines[layout.start]
    is_literal = "client_id\t" in first or (delimiter == "|" and layout.header is None)
    return CsvDialect(delimiter, is_quoted=first.startswith('"') or not is_literal), layout


def _cut_after_audio_cell(line: str) -> str:
    """Cut a line after the delimiter that follows its first recording or audio heading.

    The result is empty if the line has neither.
    """
    for match in _CELL.finditer(line[:_MAX_PATH_CHARS]):
        cell = match[1].strip().strip('"').strip()
        if has_audio_suffix(cell) or is_audio_heading(cell):
            return line[: match.end()]
    return ""


def _detect_layout(
    rows: list[list[str]], folders: SearchDirs, reading: Reading
) -> TableLayout | None:
    """Find the layout from a row of known headings, or else from the first recording."""
    named = {column_key(name) for name in reading.columns.values() if not name.isdecimal()} - {""}
    uncertain = None
    for index, cells in enumerate(rows):
        keys = {column_key(cell) for cell in cells if cell}
        if any(map(is_audio_heading, cells)) or ("audio" in reading.columns and keys & named):
            if len(keys & (_KNOWN_COLUMNS | named)) > 1:
                return TableLayout(index, index + 1)
            uncertain = TableLayout(index, index + 1, is_uncertain=True)
        for column, cell in enumerate(cells):
            if (has_audio_suffix(cell) and len(keys) > 1) or _is_recording(cell, folders):
                return _find_header_above(rows, index, column, uncertain)
    return uncertain


def _is_recording(cell: str, folders: SearchDirs) -> bool:
    path = FileSource(cell, folders).find() if 0 < len(cell) < _MAX_PATH_CHARS else None
    return has_audio_suffix(path or "")


def _find_header_above(
    rows: list[list[str]], index: int, column: int, uncertain: TableLayout | None
) -> TableLayout:
    """Return the layout, given that the first known recording is in `rows[index][column]`.

    `uncertain` is the layout that a single heading suggested, if any.
    """
    cells = rows[index]
    if uncertain and uncertain.start < index:
        headings = rows[uncertain.start]
        is_as_wide = len(headings) == len(cells)
        if is_as_wide and sum(map(bool, headings)) > 1 and is_audio_heading(headings[column]):
            return TableLayout(uncertain.start, uncertain.first_data_row, column)
    for above in (i for i in reversed(range(index)) if any(rows[i])):
        has_known_heading = any(column_key(cell) in _KNOWN_COLUMNS for cell in rows[above])
        is_full = sum(map(bool, rows[above])) > 1
        # Where names have no suffix, an earlier row whose audio is missing looks like a header.
        if is_full and not has_known_heading and not has_audio_suffix(cells[column]):
            if len(rows[above]) != len(cells):
                break
            index = above
        elif is_full or (uncertain and uncertain.header == above):
            return TableLayout(above, index, column)
        else:
            break
    return TableLayout(None, index, column)


def read_csv_table(
    path: Path, dialect: CsvDialect, layout: TableLayout, folders: SearchDirs, reading: Reading
) -> Iterator[CorpusEntry]:
    """Read a delimited text file whose dialect and layout have been detected."""

    def names_a_recording(line: str) -> bool:
        return any(map(has_audio_suffix, line.split(dialect.delimiter)))

    lines = read_numbered_lines(path, reading.encoding)
    title_rows = [
        (f"{path}:{number}", line.split(dialect.delimiter))
        for number, line in itertools.islice(lines, layout.start)
    ]
    rows = spreadsheets.parse_csv_rows(path, lines, dialect, names_a_recording)
    return _parse_table(title_rows, rows, layout, folders, reading, dialect.delimiter)


def _parse_table(
    title_rows: Sequence[TableRow],
    rows: Iterator[TableRow],
    layout: TableLayout,
    folders: SearchDirs,
    reading: Reading,
    delimiter: str | None = None,
) -> Iterator[CorpusEntry]:
    """Parse the rows from `layout.start` on. `delimiter` is `None` for a workbook."""
    rows = (row for row in rows if any(map(str.strip, row[1])))
    first_rows = list(itertools.islice(rows, SNIFF_ROWS))
    if not first_rows:
        return
    where, first_cells = first_rows[0]
    headings = [cell.strip() for cell in first_cells]
    is_ljspeech = delimiter == "|" and layout.header is None
    if layout.header is None:
        width = len(headings) if is_ljspeech else _row_width(headings)
        headings = [str(number + 1) for number in range(width)]
    else:
        first_rows = first_rows[1:]
        names = Counter(columns.label_name(heading) for heading in headings if heading)
        if repeated := next((name for name, count in names.items() if count > 1), None):
            raise SonantError(f"{where}: two columns are called '{repeated}'. Rename one.")
    if len(headings) > MAX_COLUMNS:
        raise SonantError(f"{where}: it has more than the limit of {MAX_COLUMNS:,} columns.")
    parser = RowParser(reading, folders)
    if layout.audio is not None and layout.audio < len(headings):
        yield from _report_title_rows(title_rows, _row_width(headings))
        headings[layout.audio] = headings[layout.audio] or "audio"
        parser.inferred["audio"] = headings[layout.audio]
    if is_ljspeech and len(headings) == 3 and layout.audio == 0 and _is_text_pair(first_rows):
        parser.inferred["text"] = "3"  # The normalised text, which has its numbers spelt out.
    samples = [_row_to_dict(headings, [cell.strip() for cell in cells]) for _, cells in first_rows]
    fields = parser.infer_columns(where, [_row_to_dict(headings, []), *samples])
    header = None if layout.header is None else first_cells
    shift_detector = None
    if delimiter:
        shift_detector = _CellShiftDetector(delimiter, headings, header, first_rows, fields)
        if isinstance(reading, ReadingV1):
            shift_detector.check_overflow_only()
    for where, raw_cells in itertools.chain(first_rows, rows):
        cells = [*map(str.strip, raw_cells)]
        if cells == headings:  # Joining files repeats the header.
            continue
        if shift_detector and (reason := shift_detector.diagnose(raw_cells, cells)):
            yield Problem("", where, reason)
        else:
            yield parser.parse_row(where, _row_to_dict(headings, cells))


def read_headerless_table(
    path: Path,
    headings: Sequence[str],
    dialect: CsvDialect,
    folders_of: Callable[[str], SearchDirs],
    reading: Reading,
) -> Iterator[CorpusEntry]:
    """Read a table that has no header because its format fixes the columns.

    `folders_of` maps the cell in the column `file_name` to the folders in which that recording may
    be.
    """
    parsers: dict[SearchDirs, RowParser] = {}
    rows = spreadsheets.parse_csv_rows(path, read_numbered_lines(path, reading.encoding), dialect)
    for where, cells in spreadsheets.strip_rows(rows):
        if len(cells) < len(headings) or any(cells[len(headings) :]):
            reason = f"it does not have {len(headings)} cells. Check its tabs."
            yield Problem("", where, reason)
            continue
        row = dict(zip(headings, cells, strict=False))
        folders = folders_of(row["file_name"])
        if folders not in parsers:
            parsers[folders] = RowParser(reading, folders)
        yield parsers[folders].parse_row(where, row)


def _row_width(cells: Sequence[str]) -> int:
    """Count the cells of a row, without the empty ones at its end."""
    return max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)


def _report_title_rows(title_rows: Sequence[TableRow], width: int) -> Iterator[Problem]:
    """Report the rows above a table that are as wide as it, as they may be data, not a title."""
    for where, cells in title_rows:
        if _row_width(cells) >= width > 1:
            reason = "it names no recording and lies above the table, so it was taken for a title."
            yield Problem("", where, reason, kind="skipped")


class _CellShiftDetector:
    """Detects a delimiter in unquoted text, which shifts the later cells one column to the right.

    The row then has a cell too many, though that may be empty. If its writer left out the empty
    cells at the end, the only sign is the space that follows a comma in a sentence.
    """

    def __init__(
        self,
        delimiter: str,
        headings: list[str],
        header: list[str] | None,
        first_rows: Sequence[TableRow],
        fields: dict[str, str],
    ) -> None:
        """`header` is the unstripped header row, and `fields` maps each field to its heading."""
        self._delimiter_name = _DELIMITER_NAMES[delimiter]
        self._headings = headings
        self._width = _row_width(headings)
        shortest = min((len(cells) for _, cells in first_rows), default=0)
        # Some programs end every row, but not the header, with a delimiter.
        self._max_cells = max(len(headings), shortest if len(first_rows) > 1 else 0)
        text_column = headings.index(fields["text"]) if fields.get("text") else self._width
        if text_column == self._width - 1 == 1:
            self._max_cells = sys.maxsize  # With two columns, empty cells have shifted nothing.

        is_spaced = any(cell.startswith(" ") for cell in (header or [])[1:])
        suspects = range(1, self._width) if shortest < self._width else [text_column + 1]
        self._column_values = {
            column: _common_values(first_rows, column, headings[column] in fields.values())
            for column in suspects
            if column < self._width and headings[column] != fields.get("audio")
            if delimiter in ",;" and not is_spaced
        }
        """The usual values of each column in which the rest of a sentence might land."""

        self._speakers = set[str]()
        """The known speakers, if the text is followed by a speaker column and then by notes."""
        notes = self._notes_column = text_column + 2
        has_notes = notes < len(headings) and re.search("(?i)note|comment|remark", headings[notes])
        if has_notes and headings[notes - 1] == fields.get("speaker"):
            without_notes = [cells for _, cells in first_rows if not any(cells[notes:])]
            speakers = (cells[notes - 1] for cells in without_notes if len(cells) >= notes)
            self._speakers = set(map(str.strip, speakers)) - {""}

    def check_overflow_only(self) -> None:
        """Detect only text that lies beyond the last column, as format version 1 did."""
        self._max_cells, self._column_values, self._speakers = sys.maxsize, {}, set()

    def diagnose(self, raw_cells: list[str], cells: list[str]) -> str | None:
        """Return why a row seems shifted, if it does, given its unstripped and stripped cells."""
        cure = f"Put quotes around text that has a {self._delimiter_name}, or"
        if len(cells) > self._width and (any(cells[self._width :]) or len(cells) > self._max_cells):
            cause = "it has more cells than the table has columns"
            return f"{cause}. {cure} remove the spare {self._delimiter_name}."
        for column, values in self._column_values.items():
            if column < len(cells) and _continues_sentence(raw_cells, column, values):
                return (
                    f"its '{self._headings[column]}' cell begins with a space, so it may be the "
                    f"rest of the text before it. {cure} remove the space."
                )
        notes = self._notes_column
        if self._speakers and len(cells) > notes and cells[notes] in self._speakers:
            speaker = cells[notes - 1]
            if speaker and speaker not in self._speakers:
                return (
                    f"its '{self._headings[notes]}' cell has a speaker's name, so its cells may "
                    f"have shifted. {cure} reword that cell."
                )
        return None


def _continues_sentence(raw_cells: list[str], column: int, usual_values: set[str]) -> bool:
    """Return whether a cell looks like the rest of a sentence that began in the cell before."""
    if not raw_cells[column].startswith(" "):
        return False
    cell, previous = raw_cells[column].strip(), raw_cells[column - 1]
    is_row_spaced = len(raw_cells) > 2 and all(other[:1] in ("", " ") for other in raw_cells[1:])
    is_padded = is_row_spaced or previous[-1:] in ("", " ")
    is_value = cell in usual_values or cell.startswith(_FORMULA_SIGNS) or columns.is_numeric(cell)
    return bool(cell) and not has_audio_suffix(previous) and not is_padded and not is_value


def _common_values(first_rows: Sequence[TableRow], column: int, is_field: bool) -> set[str]:
    """Return the values that are normal for a column.

    In a field, such as the speaker or the split, that is any value. Elsewhere, as in a translation,
    it must occur twice, since a single match may be chance.
    """
    counts = Counter(cells[column] for _, cells in first_rows if column < len(cells))
    return {value for value, count in counts.items() if is_field or count > 1}


def _row_to_dict(headings: list[str], cells: list[str]) -> dict[str, str]:
    row = dict(itertools.zip_longest(headings, cells, fillvalue=""))
    row.pop("", None)
    return row


def _is_text_pair(rows: list[TableRow]) -> bool:
    """Return whether the second and third cells are two spellings of one text, as in LJSpeech."""
    from rapidfuzz import fuzz

    ratios = [fuzz.ratio(cells[1].lower(), cells[2].lower()) for _, cells in rows if cells[2:]]
    return sum(ratios) > 60 * len(ratios)  # On average, they are more than 60% alike.


def read_workbook(path: Path, folders: SearchDirs, reading: Reading) -> Iterator[CorpusEntry]:
    """Read every sheet that lists recordings. A sheet called `train` or `test` is that split."""
    for title, rows in spreadsheets.read_sheets(path).items():
        if layout := _detect_layout([cells for _, cells in rows[:SNIFF_ROWS]], folders, reading):
            title_rows, table_rows = rows[: layout.start], iter(rows[layout.start :])
            for entry in _parse_table(title_rows, table_rows, layout, folders, reading):
                if split_role(title) and not entry.split:
                    entry = replace(entry, split=title)
                yield entry
        elif rows:
            reason = "this sheet names no recordings. If it does, pass --column audio=NAME."
            yield Problem("", f"{path}:{title}", reason, kind="skipped", count=len(rows))


def is_parquet(path: Path) -> bool:
    """Return whether a file starts with Parquet's magic number."""
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def read_parquet(path: Path, folders: SearchDirs, reading: Reading) -> Iterator[CorpusEntry]:
    """Read a Parquet file: a Hugging Face shard that holds its audio, or a list of audio files."""
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path) as table:
            yield from _parse_parquet(path, table, arrow.types, folders, reading)
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise SonantError(f"{path} is a damaged Parquet file ({error}). Copy it again.") from None


def _parse_parquet(
    path: Path, table: Any, types: Any, folders: SearchDirs, reading: Reading
) -> Iterator[CorpusEntry]:
    """Parse a Parquet file one row group at a time, without reading any embedded audio yet."""
    schema, parser = table.schema_arrow, RowParser(reading, folders)
    audio_columns = [
        field.name
        for field in schema
        if types.is_struct(field.type) and {"bytes", "path"} <= {part.name for part in field.type}
    ]
    audio = reading.columns.get("audio") or (audio_columns[0] if len(audio_columns) == 1 else None)
    if len(audio_columns) > 1 and audio not in audio_columns:
        names = ", ".join(audio_columns)
        cure = "Choose with --column audio=NAME."
        raise SonantError(f"{path} has audio in the columns {names}. {cure}")
    scalar_columns = [
        field.name
        for field in schema
        if not (types.is_nested(field.type) or "binary" in str(field.type))
    ]
    is_embedded = audio in audio_columns
    columns_to_read = [*scalar_columns, f"{audio}.path"] if is_embedded else scalar_columns
    number = 0
    for group in range(table.num_row_groups):
        if table.metadata.row_group(group).total_byte_size > MAX_ROW_GROUP_BYTES:
            limit = f"the limit of {MAX_ROW_GROUP_BYTES >> 30} GB"
            raise SonantError(f"{path} has a row group past {limit}. Use smaller ones.")
        recordings = _RowGroupAudio(path, group, str(audio), folders)
        rows = table.read_row_group(group, columns_to_read).to_pylist()
        texts = [{key: _as_text(row[key]) for key in scalar_columns} for row in rows]
        if texts and not number:
            audio_cell = {str(audio): ""} if is_embedded else {}
            samples = [cells | audio_cell for cells in texts[:SNIFF_ROWS]]
            parser.infer_columns(str(path), samples, is_hand_written=False)
        for index, (row, cells) in enumerate(zip(rows, texts, strict=True)):
            number += 1
            where = f"{path}:{number}"
            if is_embedded:
                file = (row[audio] or {}).get("path") or ""
                source = LazySource(where, partial(recordings.fetch, index, file))
                name = columns.strip_audio_suffix(file) or f"{path.stem}-{number}"
                yield parser.parse_row(where, cells | {str(audio): file}, source, name)
            else:
                yield parser.parse_row(where, cells)


def _as_text(value: object) -> str:
    return "" if value is None else str(value)


class _RowGroupAudio:
    """The embedded recordings of one Parquet row group.

    Parquet can only read a whole group, so the first fetch copies all of them to a temporary spool.
    """

    def __init__(self, path: Path, group: int, column: str, folders: SearchDirs) -> None:
        self._path, self._group, self._column, self._folders = path, group, column, folders
        self._spool, self._lock = sources.shared_spool(), threading.Lock()
        self._loaders: list[Callable[[], bytes] | None] = []

    def fetch(self, index: int, file: str) -> bytes:
        """Return the bytes of a row's recording, or of `file` if the row embeds none."""
        with self._lock:
            self._loaders = self._loaders or self._spool_all()
        if load := self._loaders[index]:
            return load()
        with FileSource(file, self._folders).open() as opened:
            return opened.read()

    def _spool_all(self) -> list[Callable[[], bytes] | None]:
        parquet = import_extra("pyarrow.parquet", "parquet")
        try:
            with parquet.ParquetFile(self._path) as table:
                cells = table.read_row_group(self._group, [f"{self._column}.bytes"]).column(0)
        except import_extra("pyarrow", "parquet").ArrowException as error:
            raise AudioError(self._path, f"is damaged ({error}). Copy it again.") from None
        loaders = []
        for cell in cells:
            content = (cell.as_py() or {}).get("bytes")
            sources.check_byte_limit(len(content or b""), f"A recording in {self._path}")
            loaders.append(self._spool.add(content) if content else None)
        return loaders
