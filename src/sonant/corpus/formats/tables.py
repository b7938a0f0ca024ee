"""The rows of a delimited or JSON Lines file, as text under column names."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from sonant.corpus.utterance import Problem
from sonant.errors import SonantError

Row = tuple[str, dict[str, str]]
"""A row's place, and its cells."""

_DELIMITERS = "\t,;|"
_TITLE_LINES = 10  # How far down the header may be.
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def column_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def json_rows(path: Path, text: str) -> Iterator[Row | Problem]:
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        where = f"{path}:{number}"
        try:
            # Numbers stay as written: 7.50 may be a transcript, and 1e3 an id.
            record = json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            yield Problem("", where, "this is not a JSON object. Write one whole object a line.")
            continue
        yield (
            where,
            {
                column_name(key): value if isinstance(value, str) else json.dumps(value)
                for key, value in record.items()
                if isinstance(value, str | bool)
            },
        )


def find_header(text: str, is_header: Callable[[list[str]], bool]) -> tuple[int, str] | None:
    """The index of the header's line, and the delimiter."""
    for index, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES]):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            if is_header([column_name(cell.strip().strip('"')) for cell in line.split(delimiter)]):
                return index, delimiter
    return None


def delimited_rows(path: Path, text: str, header: int, delimiter: str) -> Iterator[Row | Problem]:
    rows = _cells(path, text, header, delimiter)
    where, headings = next(rows)
    names = [column_name(heading) for heading in headings]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise SonantError(f"{where}: two columns are called '{twice}'. Rename one.")
    for where, cells in rows:
        cells = [cell.strip() for cell in cells]
        if any(cells[len(names) :]):
            reason = f"it has more cells than the header. Quote text that holds {delimiter!r}."
            yield Problem("", where, reason)
        elif any(cells):
            yield where, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _cells(path: Path, text: str, header: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    body = text.split("\n", header)[-1]
    if delimiter in "\t|":
        # These files have loose quotes in their text, so only a whole quoted cell is undone.
        for number, line in enumerate(body.split("\n"), start=header + 1):
            yield f"{path}:{number}", [_unquote(cell) for cell in line.split(delimiter)]
        return
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    number = header + 1
    try:
        for cells in reader:
            yield f"{path}:{number}", cells
            number = header + reader.line_num + 1
    except csv.Error as error:
        raise SonantError(
            f"{path}:{number}: the quoting is broken ({error}). "
            'Put quotes around the whole cell, and write a quote inside it as "".'
        ) from None


def _unquote(cell: str) -> str:
    match = _QUOTED.fullmatch(cell.strip())
    return match[1].replace('""', '"') if match else cell
