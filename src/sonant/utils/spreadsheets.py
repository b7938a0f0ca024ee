"""Reading CSV, TSV and Excel files as rows of text cells, and writing CSV files."""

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
"""A row's location, as `file:line` or `file:sheet:row`, and its cells."""

DELIMITERS = "\t|;,"
"""The delimiters in order of preference. The later ones are also punctuation, so prove less."""
SNIFF_ROWS = 40
"""The number of rows that are examined to detect a table's layout."""
MAX_COLUMNS = 16_384  # As in Excel.
MAX_WORKBOOK_BYTES = 1 << 30
MAX_WORKBOOK_CELLS = 50_000_000
_MAX_CELL_LINES = 20  # If quotes may be literal, a longer cell is taken for a stray quote.
_SNIFF_CHARS = 500
_SEP_DECLARATION = re.compile(r'"?sep=([\t|;,])')  # Excel's way to name the delimiter.


@dataclass(frozen=True)
class CsvDialect:
    """The rules by which the lines of a text file are split into cells."""

    delimiter: str
    is_quoted: bool = True
    """Whether cells may be quoted. If not, a quotation mark is an ordinary character."""


def declared_delimiter(first_line: str) -> str | None:
    """Return the delimiter that a first line such as `sep=;` declares, if any."""
    match = _SEP_DECLARATION.match(first_line)
    return match[1] if match else None


def detect_delimiter(lines: Iterable[str], delimiters: str = DELIMITERS) -> str:
    """Return the delimiter that `csv.Sniffer` finds in most lines. Later lines win a tie.

    The sniffer is given one line at a time, without quotes. On whole samples of transcripts it
    gives up at a title or a ragged row, and it takes glottal stops for quotes. `clevercsv` does
    that too, and prefers the commas in sentences to the tabs between them.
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
    """Split a single line into stripped cells. If its quoting is broken, the quotes are kept."""
    has_quotes = dialect.is_quoted and '"' in line
    cells = _parse_quoted_row([line], dialect.delimiter) if has_quotes else None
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
    name, delimiter = str(path), dialect.delimiter
    remaining = iter(lines)
    may_be_literal = delimiter in "\t|"
    lookahead = deque[tuple[int, str]]()  # Lines that were read in search of a closing quote.

    def lines_from(first: str) -> Iterator[str]:
        yield first
        for index in range(_MAX_CELL_LINES) if may_be_literal else itertools.count():
            if index == len(lookahead):
                lookahead.extend(itertools.islice(remaining, 1))
            if index == len(lookahead):
                return
            yield lookahead[index][1]

    # Most quoted rows are one valid line. One reader for all of those halves the time they take.
    current_line: list[str] = []
    line_reader = _csv_reader(iter(current_line.pop, None), delimiter)
    while numbered := (lookahead.popleft() if lookahead else next(remaining, None)):
        number, line = numbered
        where = f"{name}:{number}"
        if '"' not in line or not dialect.is_quoted:
            yield where, line.split(delimiter)
            continue
        current_line.append(line)
        cells: list[str] | None
        try:
            cells = next(line_reader)
        except (csv.Error, IndexError):  # It is not valid, or the reader asked for another line.
            cells = _parse_quoted_row(lines_from(line), delimiter)
        else:
            yield where, cells
            continue
        continued = [part for cell in cells or () if "\n" in cell for part in cell.split("\n")[1:]]
        swallows_row = any(
            is_row(part) or (may_be_literal and delimiter in part) for part in continued
        )
        if cells and not swallows_row:
            for _ in continued:
                lookahead.popleft()
        elif may_be_literal:
            cells = line.split(delimiter)
        else:
            raise SonantError(
                f"{where}: the quoting is broken: a quote is never closed, or text follows "
                'it. Put quotes around the whole cell, and write a quote inside it as "".'
            )
        yield where, cells


def strip_rows(rows: Iterable[TableRow]) -> Iterator[TableRow]:
    """Strip the spaces around each cell, and drop the rows that are then empty."""
    for where, cells in rows:
        stripped = [cell.strip() for cell in cells]
        if any(stripped):
            yield where, stripped


def _csv_reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _parse_quoted_row(lines: Iterable[str], delimiter: str) -> list[str] | None:
    """Return the cells of the row that starts these lines, or `None` if its quoting is broken."""
    texts = (_strip_quote_padding(line, delimiter) + "\n" for line in lines)
    try:
        return next(_csv_reader(texts, delimiter))
    except csv.Error:
        return None


def _strip_quote_padding(line: str, delimiter: str) -> str:
    """Remove spaces between a closing quote and the delimiter, which hand-typed files may have."""
    if '" ' not in line:
        return line
    return re.sub(rf'(?<!")("(?:"")*+) +(?=[{delimiter}]|$)', r"\1", line)


def is_workbook(path: Path) -> bool:
    """Return whether a file is an Excel workbook, whatever its name."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return False


def read_sheets(path: Path) -> dict[str, list[TableRow]]:
    """Read the non-empty rows of each sheet of a workbook, with the cells as Excel shows them."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            limit = f"{MAX_WORKBOOK_BYTES >> 20:,} MB"
            raise SonantError(f"{path} unpacks to more than the limit of {limit}. Save it as CSV.")
    sheets: dict[str, list[TableRow]] = {}
    num_cells = 0
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions that it skips.
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some writers misstate them.
                rows = sheets[sheet.title] = []
                for number, cells in enumerate(sheet.iter_rows(), start=1):
                    num_cells += len(cells) + 1  # Gaps take no room in the file, but do here.
                    if num_cells > MAX_WORKBOOK_CELLS:
                        limit = f"{MAX_WORKBOOK_CELLS:,} cells"
                        raise SonantError(f"{path} is past the limit of {limit}. Save it as CSV.")
                    if any(texts := [_format_cell(cell) for cell in cells]):
                        rows.append((f"{path}:{sheet.title}:{number}", texts))
    except SonantError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise SonantError(f"{path} is a damaged workbook ({error!r}). Save it again.") from None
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
    """Yield each non-empty row of a workbook or a delimited text file, with its cells stripped."""
    if is_workbook(path):
        yield from itertools.chain.from_iterable(read_sheets(path).values())
        return
    first_lines = peek_text(path, encoding).split("\n")[:SNIFF_ROWS]
    declared = declared_delimiter(first_lines[0])
    lines = itertools.islice(read_numbered_lines(path, encoding), 1 if declared else 0, None)
    dialect = CsvDialect(declared or detect_delimiter(first_lines, delimiters))
    yield from strip_rows(parse_csv_rows(path, lines, dialect))


def write_csv(out: Path, records: list[dict[str, Any]]) -> None:
    """Write a CSV file that spreadsheets show verbatim: marked as UTF-8, and with no formulas."""

    def as_text(cell: object) -> str:
        return f" {cell}" if str(cell).startswith(("=", "+", "-", "@", "\t", "\r")) else str(cell)

    names = list(dict.fromkeys(name for record in records for name in record))
    table = io.StringIO()
    rows = ([record.get(name, "") for name in names] for record in records)
    csv.writer(table).writerows(map(as_text, row) for row in itertools.chain([names], rows))
    content = table.getvalue()
    atomic_write(out, content if content.isascii() else "\ufeff" + content)
