"""Excel workbooks."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from sonant.audio.sources import MAX_MEMBER_BYTES
from sonant.console import log
from sonant.corpus.formats.base import Entry, Folders
from sonant.corpus.formats.tables import TOP_ROWS, Row, find_layout, table_entries
from sonant.corpus.options import Reading
from sonant.corpus.splits import role_of
from sonant.errors import SonantError


def is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return False


def workbook_entries(path: Path, folders: Folders, reading: Reading) -> Iterator[Entry]:
    """Every sheet that lists recordings. One called `train` or `test` is that split."""
    for title, rows in _sheets(path).items():
        if not (layout := find_layout([cells for _, cells in rows[:TOP_ROWS]], folders, reading)):
            if any(any(cells) for _, cells in rows):
                log.warning("%s: passed over the sheet '%s', which names no audio.", path, title)
            continue
        start = layout.first if layout.header is None else layout.header
        for entry in table_entries(itertools.islice(rows, start, None), layout, folders, reading):
            yield replace(entry, split=title) if role_of(title) and not entry.split else entry


def _sheets(path: Path) -> dict[str, list[Row]]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_MEMBER_BYTES:
            limit = f"{MAX_MEMBER_BYTES >> 20:,} MB"
            raise SonantError(f"{path} unpacks to more than the limit of {limit}. Save it as CSV.")
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions that it skips.
            sheets = {}
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some writers misstate them.
                sheets[sheet.title] = [
                    (f"{path}:{sheet.title}:{number}", [_as_shown(cell) for cell in cells])
                    for number, cells in enumerate(sheet.iter_rows(), start=1)
                ]
            return sheets
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise SonantError(f"{path} is not a whole workbook ({error!r}). Save it again.") from None


def _as_shown(cell: Any) -> str:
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
