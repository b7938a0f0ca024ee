"""The rows of a delimited text file or an Excel workbook, as lists of text cells.

Writing a table for people to open.
"""

import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sonant.utils.errors import SonantError
from sonant.utils.files import atomic_write
from sonant.utils.text_files import MAX_LINE_CHARS, peek_text, read_numbered_lines

TableRow = tuple[str, list[str]]
"""A row's place, as `file:line` or `file:sheet:row`, and its cells."""

DELIMITERS = "\t|;,"
"""In order of preference. The later ones are also punctuation, so finding one proves less."""
SNIFF_ROWS = 40
"""How many rows are looked at to decide how a table is laid out."""
MAX_COLUMNS = 16_384  # As in Excel.
MAX_WORKBOOK_BYTES = 1 << 30
MAX_WORKBOOK_CELLS = 50_000_000
_MAX_CELL_LINES = 20  # Where quotes may be literal, a longer cell is taken for a loose quote.
_SNIFF_CHARS = 500
_SEP_DECLARATION = re.compile(r'"?sep=([\t|;,])')  # Excel's way to name the delimiter.


@dataclass(frozen=True)
class CsvDialect:
    """How the lines of a text file are split into cells."""

    delimiter: str
    is_quoted: bool = True
    """If not, a quotation mark is a character like any other."""


def declared_delimiter(first_line: str) -> str | None:
    """The delimiter that a line such as `sep=;` names."""
    return match[1] if (match := _SEP_DECLARATION.match(first_line)) else None


def detect_delimiter(lines: Iterable[str], delimiters: str = DELIMITERS) -> str:
    """The delimiter that `csv.Sniffer` finds in most lines, or in the later ones on a tie.

    It is shown one line at a time, without quotes. On whole samples of transcripts it gives up
    at a title or a ragged row, and it takes glottal stops for quotes. `clevercsv` does that too,
    and prefers the commas of sentences to the tabs between them.
    """
    sniffer = csv.Sniffer()
    sniffer.preferred = list(delimiters)
    votes = Counter[str]()
    for line in reversed(list(lines)):
        sample = re.sub(r'"[^"\t|]*"|["\']', "", line[:_SNIFF_CHARS])
        with suppress(csv.Error):  # The line has no delimiter.
            votes[sniffer.sniff(sample, delimiters).delimiter] += 1
    return max(votes, key=votes.__getitem__, default=",")


def split_line(line: str, dialect: CsvDialect) -> list[str]:
    """The stripped cells of one line, taken alone. Broken quoting is left as it is."""
    cells = (
        _parse_quoted_row([line], dialect.delimiter) if dialect.is_quoted and '"' in line else None
    )
    return [cell.strip() for cell in cells or line.split(dialect.delimiter)]


def parse_csv_rows(
    path: Path,
    lines: Iterable[tuple[int, str]],
    dialect: CsvDialect,
    is_row: Callable[[str], bool] = lambda line: False,
) -> Iterator[TableRow]:
    """Split a file's numbered lines into rows. The cells keep the spaces around them.

    A quoted cell may run over several lines, unless `is_row` says that one is a row of its own.
    Files with tabs or bars are often written with no quoting, so there a line that is not valid
    CSV has literal quotes. With commas or semicolons it is an error.
    """
    name, delimiter, remaining = str(path), dialect.delimiter, iter(lines)
    may_be_literal = delimiter in "\t|"
    waiting = deque[tuple[int, str]]()  # Lines that were read in search of a closing quote.

    def lines_from(first: str) -> Iterator[str]:
        yield first
        for index in range(_MAX_CELL_LINES) if may_be_literal else itertools.count():
            if index == len(waiting):
                waiting.extend(itertools.islice(remaining, 1))
            if index == len(waiting):
                return
            yield waiting[index][1]

    # Most quoted rows are one valid line. One reader for all of those halves the time they take.
    present: list[str] = []
    line_reader = _csv_reader(iter(present.pop, None), delimiter)
    while numbered := (waiting.popleft() if waiting else next(remaining, None)):
        number, line = numbered
        if '"' not in line or not dialect.is_quoted:
            yield f"{name}:{number}", line.split(delimiter)
            continue
        present.append(line)
        cells: list[str] | None
        try:
            cells = next(line_reader)
        except (csv.Error, IndexError):  # It is not valid, or the reader asked for another line.
            cells = _parse_quoted_row(lines_from(line), delimiter)
        else:
            yield f"{name}:{number}", cells
            continue
        continued = [part for cell in cells or () if "\n" in cell for part in cell.split("\n")[1:]]
        if cells and not any(is_row(x) or (may_be_literal and delimiter in x) for x in continued):
            for _ in continued:
                waiting.popleft()
        elif may_be_literal:
            cells = line.split(delimiter)
        else:
            raise SonantError(
                f"{name}:{number}: the quoting is broken: a quote is never closed, or text follows "
                'it. Put quotes around the whole cell, and write a quote inside it as "".'
            )
        yield f"{name}:{number}", cells


def _csv_reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _parse_quoted_row(lines: Iterable[str], delimiter: str) -> list[str] | None:
    """The cells of the row that these lines begin with, or `None` if its quoting is broken."""
    texts = (_strip_quote_padding(line, delimiter) + "\n" for line in lines)
    try:
        return next(_csv_reader(texts, delimiter))
    except csv.Error:
        return None


def _strip_quote_padding(line: str, delimiter: str) -> str:
    """A typed file may have spaces between a closing quote and the delimiter."""
    if '" ' not in line:
        return line
    return re.sub(rf'(?<!")("(?:"")*+) +(?=[{delimiter}]|$)', r"\1", line)


def is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return False


def read_sheets(path: Path) -> dict[str, list[TableRow]]:
    """The rows of each sheet of a workbook that are not empty, with the cells as they are shown."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            limit = f"{MAX_WORKBOOK_BYTES >> 20:,} MB"
            raise SonantError(f"{path} unpacks to more than the limit of {limit}. Save it as CSV.")
    sheets: dict[str, list[TableRow]] = {}
    size = 0
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions that it skips.
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some writers misstate them.
                rows = sheets[sheet.title] = []
                for number, cells in enumerate(sheet.iter_rows(), start=1):
                    # Gaps take no room in the file, but they do here.
                    if (size := size + len(cells) + 1) > MAX_WORKBOOK_CELLS:
                        limit = f"{MAX_WORKBOOK_CELLS:,} cells"
                        raise SonantError(f"{path} is past the limit of {limit}. Save it as CSV.")
                    if any(texts := [_format_cell(cell) for cell in cells]):
                        rows.append((f"{path}:{sheet.title}:{number}", texts))
    except SonantError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise SonantError(f"{path} is not a whole workbook ({error!r}). Save it again.") from None
    return sheets


def _format_cell(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value % 1 == 0:
        # A sheet shows 007 by keeping 7 with the format 000.
        zeros = re.fullmatch("0+", cell.number_format or "")
        return str(int(value)).zfill(len(zeros[0]) if zeros else 0)
    return "" if value is None else str(value).strip()


def read_rows(
    path: Path, encoding: str | None = None, delimiters: str = DELIMITERS
) -> Iterator[TableRow]:
    """Every row that is not empty, with its cells stripped, of a workbook or a text file."""
    if is_workbook(path):
        yield from itertools.chain.from_iterable(read_sheets(path).values())
        return
    top = peek_text(path, encoding).split("\n")[:SNIFF_ROWS]
    declared = declared_delimiter(top[0])
    lines = itertools.islice(read_numbered_lines(path, encoding), 1 if declared else 0, None)
    dialect = CsvDialect(declared or detect_delimiter(top, delimiters))
    for where, cells in parse_csv_rows(path, lines, dialect):
        if any(stripped := [cell.strip() for cell in cells]):
            yield where, stripped


def write_csv(out: Path, records: list[dict[str, Any]]) -> None:
    """A CSV file that a spreadsheet shows as it is: marked as UTF-8, and with no formulas."""

    def as_text(cell: object) -> str:
        return f" {cell}" if str(cell).startswith(("=", "+", "-", "@", "\t", "\r")) else str(cell)

    names = list(dict.fromkeys(name for record in records for name in record))
    table = io.StringIO()
    lines = itertools.chain([names], ([one.get(name, "") for name in names] for one in records))
    csv.writer(table).writerows(map(as_text, line) for line in lines)
    content = table.getvalue()
    atomic_write(out, content if content.isascii() else "\ufeff" + content)
