"""Parquet tables: Hugging Face shards that hold their audio, or lists of files."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from sonant.audio.sources import AudioError, File, Made, check_size, shared_spool
from sonant.corpus.formats.base import Entry, Folders
from sonant.corpus.formats.columns import Columns, without_suffix
from sonant.corpus.options import Reading
from sonant.errors import SonantError, import_extra

MAX_ROW_GROUP_BYTES = 1 << 32


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def parquet_entries(path: Path, folders: Folders, reading: Reading) -> Iterator[Entry]:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path) as table:
            yield from _entries(path, table, arrow.types, folders, reading)
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise SonantError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from None


def _entries(
    path: Path, table: Any, types: Any, folders: Folders, reading: Reading
) -> Iterator[Entry]:
    schema, columns = table.schema_arrow, Columns(reading, folders)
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
        recordings = _RowGroup(path, group, str(audio), folders)
        rows = table.read_row_group(group, plain + [f"{audio}.path"] * is_stored).to_pylist()
        texts = [{key: _as_text(row[key]) for key in plain} for row in rows]
        if texts and not number:
            own = {str(audio): ""} if is_stored else {}
            columns.settle(str(path), [cells | own for cells in texts[:40]], is_typed=False)
        for index, (row, cells) in enumerate(zip(rows, texts, strict=True)):
            where = f"{path}:{(number := number + 1)}"
            file = (row[audio] or {}).get("path") or "" if is_stored else ""
            if is_stored:
                source = Made(where, partial(recordings.fetch, index, file))
                name = without_suffix(file) or f"{path.stem}-{number}"
                yield columns.entry(where, cells | {str(audio): file}, source, name)
            else:
                yield columns.entry(where, cells)


def _as_text(value: object) -> str:
    return "" if value is None else str(value)


class _RowGroup:
    """Parquet can only read a whole group of rows, so the first use sets them all aside."""

    def __init__(self, path: Path, group: int, column: str, folders: Folders) -> None:
        self._path, self._group, self._column, self._folders = path, group, column, folders
        self._spool, self._lock = shared_spool(), threading.Lock()
        self._kept: list[Callable[[], bytes] | None] = []

    def fetch(self, index: int, file: str) -> bytes:
        with self._lock:
            self._kept = self._kept or self._set_aside()
        if kept := self._kept[index]:
            return kept()
        with File(file, self._folders).open() as opened:
            return opened.read()

    def _set_aside(self) -> list[Callable[[], bytes] | None]:
        parquet = import_extra("pyarrow.parquet", "parquet")
        try:
            with parquet.ParquetFile(self._path) as table:
                cells = table.read_row_group(self._group, [f"{self._column}.bytes"]).column(0)
        except import_extra("pyarrow", "parquet").ArrowException as error:
            raise AudioError(self._path, f"is damaged ({error}). Copy it again.") from None
        kept = []
        for cell in cells:
            content = (cell.as_py() or {}).get("bytes")
            check_size(len(content or b""), f"A recording in {self._path}")
            kept.append(self._spool.add(content) if content else None)
        return kept
