"""Tables as people save them: finding the delimiter, the header and the audio column."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sonant.audio.sources import File, has_audio_suffix
from sonant.corpus.formats.base import Entry, Folders
from sonant.corpus.formats.columns import (
    NAMES,
    SOURCE_TEXT,
    Columns,
    column_key,
    is_audio_heading,
    label_name,
)
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem
from sonant.errors import SonantError
from sonant.textfiles import MAX_LINE_CHARACTERS, numbered_lines

Row = tuple[str, list[str]]
"""A row's place, and its cells."""

TOP_ROWS = 40
"""How far down the header, or the first recording, may be."""
_LINES_IN_A_CELL = 20
_DELIMITERS = "\t,;|"
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_KNOWN = {key for keys in NAMES.values() for key in keys} | {SOURCE_TEXT}


@dataclass(frozen=True)
class Layout:
    header: int | None
    """The index of the header's row."""
    first: int
    """The index of the first row of data."""
    audio: int | None
    """The index of the audio column, where no heading names it."""
    certainty: int


def find_layout(rows: list[list[str]], folders: Folders, reading: Reading) -> Layout | None:
    named = {column_key(name) for name in reading.columns.values() if not name.isdecimal()}
    lone = None
    for index, cells in enumerate(rows):
        keys = {column_key(cell) for cell in cells if cell}
        if any(map(is_audio_heading, cells)) or keys & named:
            has_audio = any(map(is_audio_heading, cells)) or "audio" in reading.columns
            if has_audio and len(keys & (_KNOWN | named)) > 1:
                return Layout(index, index + 1, None, 3)
            lone = Layout(index, index + 1, None, 1) if has_audio else lone
        for column, cell in enumerate(cells):
            is_named = has_audio_suffix(cell) and len(keys) > 1
            if is_named or (cell and _is_recording(File(cell, folders).find())):
                return _layout_above(rows, index, column, lone)
    return lone


def _layout_above(rows: list[list[str]], index: int, column: int, lone: Layout | None) -> Layout:
    """Given the first row that is known to name a recording."""
    cells = rows[index]
    certainty = 2 if sum(map(bool, cells)) > 1 else 1
    for above in (at for at in reversed(range(index)) if any(rows[at])):
        is_titled = any(column_key(cell) in _KNOWN for cell in rows[above])
        is_full = sum(map(bool, rows[above])) > 1
        # Where names have no suffix, an earlier row whose audio is missing looks like a header.
        if is_full and not is_titled and not has_audio_suffix(cells[column]):
            if len(rows[above]) != len(cells):
                break
            index = above
        elif is_full or (lone and lone.header == above):
            return Layout(above, index, column, certainty)
        else:
            break
    return Layout(None, index, column, certainty)


def _is_recording(path: str | None) -> bool:
    return path is not None and has_audio_suffix(path)


def find_delimiter(start: str, folders: Folders, reading: Reading) -> tuple[str, Layout] | None:
    lines = start.split("\n")[:TOP_ROWS]
    best = None
    for delimiter in sorted(_DELIMITERS, key=lambda one: -sum(one in line for line in lines)):
        # Lines are split one by one here, so that a loose quote cannot hide those below it.
        rows = [[_unquote(cell) for cell in _split(line, delimiter)] for line in lines]
        layout = find_layout(rows, folders, reading)
        if layout and (not best or layout.certainty > best[1].certainty):
            best = delimiter, layout
    return best


def _split(line: str, delimiter: str) -> list[str]:
    return re.findall(
        rf'(?:^|[{delimiter}])( *"(?:[^"]|"")*+" *(?=[{delimiter}]|$)|[^{delimiter}]*)', f" {line}"
    )[:200]


def _unquote(cell: str) -> str:
    cell = cell.strip()
    return match[1].replace('""', '"').strip() if (match := _QUOTED.fullmatch(cell)) else cell


def delimited_rows(path: Path, delimiter: str, layout: Layout, reading: Reading) -> Iterator[Row]:
    """The rows from the header, or else the first recording, on."""
    skipped = layout.first if layout.header is None else layout.header
    lines = itertools.islice(numbered_lines(path, reading.encoding), skipped, None)
    top, name = list(itertools.islice(lines, 1)), str(path)
    lines_again = itertools.chain(top, lines)
    first = top[0][1] if top else ""
    # Common Voice and LJSpeech never quote, and their sentences are full of loose quotes.
    is_literal = "client_id\t" in first or (delimiter == "|" and layout.header is None)
    if is_literal and not first.startswith('"'):
        for number, line in lines_again:
            yield f"{name}:{number}", line.split(delimiter)
    elif delimiter in "\t|":
        yield from _leniently_quoted(name, lines_again, delimiter)
    else:
        yield from _strictly_quoted(name, lines_again, delimiter, skipped + 1)


def _leniently_quoted(name: str, lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    """Some of these files quote and some do not, so only a wholly quoted cell is undone."""
    waiting, lines = deque[tuple[int, str]](), iter(lines)
    unclosed = re.compile(rf'(?:^|[{delimiter}])"(?:[^"{delimiter}]|"")*+$')
    while True:
        waiting.extend(itertools.islice(lines, _LINES_IN_A_CELL - len(waiting)))
        if not waiting:
            return
        number, line = waiting.popleft()
        if '"' not in line:
            yield f"{name}:{number}", line.split(delimiter)
            continue
        # A spreadsheet quotes a cell that has line breaks. What follows is then no row of its own.
        for count, (_, more) in enumerate(waiting if unclosed.search(line) else (), start=1):
            inside, quote, _ = more.replace('""', "").partition('"')
            if delimiter in inside:
                break
            if quote:
                line = "\n".join([line, *(waiting.popleft()[1] for _ in range(count))])
                break
        yield f"{name}:{number}", list(map(_unquote, _split(line, delimiter)))


def _strictly_quoted(
    name: str, lines: Iterable[tuple[int, str]], delimiter: str, first: int
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    # A typed file may have spaces between a closing quote and the delimiter.
    loose = re.compile(rf'(?<=") +(?=[{delimiter}]|$)')
    texts = (
        (loose.sub("", line) if '" ' in line and '""' not in line else line) + "\n"
        for _, line in lines
    )
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = first
    try:
        for cells in reader:
            if first + reader.line_num > number + 1 and _has_swallowed_a_row(cells, delimiter):
                raise csv.Error("a quote is never closed")
            yield f"{name}:{number}", cells
            number = first + reader.line_num
    except csv.Error as error:
        raise SonantError(
            f"{name}:{number}: the quoting is broken ({error}). "
            'Put quotes around the whole cell, and write a quote inside it as "".'
        ) from None


def _has_swallowed_a_row(cells: list[str], delimiter: str) -> bool:
    lines = (line for cell in cells for line in cell.split("\n")[1:])
    return any(has_audio_suffix(part) for line in lines for part in line.split(delimiter))


def table_entries(
    rows: Iterator[Row],
    layout: Layout,
    folders: Folders,
    reading: Reading,
    delimiter: str | None = None,
) -> Iterator[Entry]:
    """Read rows that start at the header, if there is one. A workbook has no delimiter."""
    is_ljspeech = delimiter == "|" and layout.header is None
    top = [(where, [*map(str.strip, cells)]) for where, cells in itertools.islice(rows, TOP_ROWS)]
    top = [row for row in top if any(row[1])]
    if not top:
        return
    where, headings = top[0]
    if layout.header is None:
        width = max((at + 1 for at, cell in enumerate(headings) if cell), default=0)
        headings = [str(number + 1) for number in range(len(headings) if is_ljspeech else width)]
    else:
        top, names = top[1:], [label_name(heading) for heading in headings]
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise SonantError(f"{where}: two columns are called '{twice}'. Rename one.")
    columns = Columns(reading, folders)
    if layout.audio is not None and layout.audio < len(headings):
        headings[layout.audio] = headings[layout.audio] or "audio"
        columns.guessed["audio"] = headings[layout.audio]
    if is_ljspeech and len(headings) == 3 and layout.audio == 0 and _agree(top):
        columns.guessed["text"] = "3"  # The normalised text, which has its numbers spelt out.
    columns.settle(
        where, [dict.fromkeys(headings, ""), *(_by_heading(headings, cells) for _, cells in top)]
    )
    width = max((at + 1 for at, heading in enumerate(headings) if heading), default=0)
    for where, cells in itertools.chain(top, rows):
        cells = [*map(str.strip, cells)]
        # A delimiter inside unquoted text pushes a cell past the last heading.
        if len(cells) > width and delimiter and any(cells[width:]):
            reason = "it has more cells than the header. Put quotes around text with a delimiter."
            yield Problem("", where, reason)
        elif any(cells) and cells != headings:  # Joining files repeats the header.
            yield columns.entry(where, _by_heading(headings, cells))


def _by_heading(headings: list[str], cells: list[str]) -> dict[str, str]:
    row = dict(itertools.zip_longest(headings, cells, fillvalue=""))
    row.pop("", None)
    return row


def _agree(rows: list[Row]) -> bool:
    """Whether the second and third cells are two spellings of one text, as in LJSpeech."""
    from rapidfuzz import fuzz

    ratios = [fuzz.ratio(cells[1].lower(), cells[2].lower()) for _, cells in rows if cells[2:]]
    return sum(ratios) > 60 * len(ratios)
