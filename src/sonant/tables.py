"""Writing a table for people to open."""

import csv
import io
import itertools
from pathlib import Path
from typing import Any

from sonant.files import write_atomically


def write_table(out: Path, records: list[dict[str, Any]]) -> None:
    """A CSV file that a spreadsheet shows as it is: marked as UTF-8, and with no formulas."""

    def as_text(cell: object) -> str:
        return f" {cell}" if str(cell).startswith(("=", "+", "-", "@", "\t", "\r")) else str(cell)

    names = list(dict.fromkeys(name for record in records for name in record))
    table = io.StringIO()
    lines = itertools.chain([names], ([one.get(name, "") for name in names] for one in records))
    csv.writer(table).writerows(map(as_text, line) for line in lines)
    content = table.getvalue()
    write_atomically(out, content if content.isascii() else "\ufeff" + content)
