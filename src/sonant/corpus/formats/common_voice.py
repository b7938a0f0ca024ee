"""Common Voice: `clips/` beside a table for each split."""

from pathlib import Path

from sonant.corpus.formats.manifest import Manifest
from sonant.textfiles import peek

_SPLITS = ("train", "dev", "test")
_ON_REQUEST = ("validated", "other", "invalidated")  # These overlap the splits, or are doubtful.


class CommonVoice(Manifest):
    name = "common-voice"

    def detect(self, path: Path) -> bool:
        tables = (path / f"{name}.tsv" for name in _SPLITS + _ON_REQUEST)
        return any("client_id" in peek(table)[:300] for table in tables if table.is_file())

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        present = [name for name in _SPLITS + _ON_REQUEST if (path / f"{name}.tsv").is_file()]
        names = [name for name in present if name in _SPLITS] or present[:1]
        if split in present:
            names = [split]
        return {path / f"{name}.tsv": name for name in names}
