"""A folder of corrections: an ordinary corpus, with what became of each and the models made."""

import hashlib
import json
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from sonant.audio.reading import Audio
from sonant.errors import SonantError
from sonant.files import LOCK, explaining_writes, write_atomically
from sonant.locking import locked_folder
from sonant.model.files import model_path
from sonant.tables import write_table

_VERSION, _MODELS_KEPT = 1, 5
_SETTLED = "learned", "refused"


class Correction(BaseModel):
    id: int
    time: str
    name: str
    text: str
    status: Literal["waiting", "learning", "learned", "refused", "undone"] = "waiting"
    reason: str | None = None
    heard_before: str | None = None
    heard_after: str | None = None
    is_right: bool | None = None
    valid_wer_before: float | None = None
    valid_wer_after: float | None = None

    @property
    def file_name(self) -> str:
        return f"audio/{self.id:05}.flac"

    @property
    def is_in_corpus(self) -> bool:
        """One that was refused, and so has a `reason`, stays out until a new trial accepts it."""
        is_untried = self.status in ("waiting", "learning") and self.reason is None
        return is_untried or self.status == "learned"


class _Record(BaseModel):
    version: int = _VERSION
    base: str
    """Tells the model that the first correction was made to."""
    corrections: list[Correction] = []


class History:
    """`learning/history.json` is the truth, and whatever it mentions is written before it."""

    def __init__(self, folder: Path, model: str) -> None:
        self.folder, self._base, self._path = folder, model, folder / "learning/history.json"
        own = {LOCK, "learning"}
        if folder.exists() and not self._path.exists() and _holds_more(folder, own):
            raise SonantError(f"{folder} holds something else. Choose another --corrections.")
        base = _identity(model)
        refusal = "is in use by another server. Stop it, or choose another --corrections."
        with ExitStack() as stack:
            stack.enter_context(locked_folder(folder, refusal))
            with explaining_writes(folder):
                self._path.parent.mkdir(exist_ok=True)
            self._record = self._read(base)
            self.corrections = self._record.corrections
            self.commit()
            self._lock = stack.pop_all()

    def _read(self, base: str) -> _Record:
        if not self._path.exists():
            return _Record(base=base)
        try:
            if (given := json.loads(self._path.read_bytes()))["version"] > _VERSION:
                raise SonantError(f"{self._path} is from a newer sonant. Upgrade it.")
            record = _Record.model_validate(given)
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            raise SonantError(
                f"{self._path} is damaged. Learn its corpus with sonant adapt MODEL {self.folder}, "
                "and choose another --corrections."
            ) from None
        for one in record.corrections:
            has_failed = one.status == "refused" and one.heard_after is None
            is_stale = record.base != base and one.status in _SETTLED
            if one.status == "learning" or has_failed or is_stale:
                one.status = "waiting"
        return record.model_copy(update={"base": base})

    def close(self) -> None:
        self._lock.close()

    def add(self, audio: Audio, text: str, name: str) -> Correction:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        new = Correction(id=len(self.corrections) + 1, time=now, name=name, text=text)
        write_atomically(self.folder / new.file_name, audio.encode())
        self.corrections.append(new)
        try:
            self.commit()
        except SonantError:
            self.corrections.pop()
            raise
        return new

    def undo(self, correction: Correction) -> None:
        """Those that were tried on top of it are to be tried again."""
        before = [one.status for one in self.corrections]
        for later in self.corrections[correction.id :] if correction.status == "learned" else ():
            later.status = "waiting" if later.status in _SETTLED else later.status
        correction.status = "undone"
        try:
            self.commit()
        except SonantError:
            for one, status in zip(self.corrections, before, strict=True):
                one.status = status
            raise
        (self.folder / correction.file_name).unlink(missing_ok=True)

    @property
    def _learned(self) -> list[Correction]:
        return [one for one in self.corrections if one.status == "learned"]

    @property
    def model(self) -> str:
        """The one with all that is learned."""
        return str(self.model_after(self._learned[-1])) if self._learned else self._base

    def model_after(self, correction: Correction) -> Path:
        return self._path.with_name(f"{correction.id:05}.sonant")

    def commit(self) -> None:
        while self._learned and not self.model_after(last := self._learned[-1]).exists():
            last.status = "waiting"
        write_atomically(self._path, self._record.model_dump_json(indent=1))
        self._write_corpus()
        learning = [one for one in self.corrections if one.status == "learning"]
        wanted = set(map(self.model_after, self._learned[-_MODELS_KEPT:] + learning))
        for path in set(self._path.parent.glob("[0-9]*.sonant")) - wanted:
            for file in path.parent.glob(f"{path.stem}.sonant*"):  # With its private side file.
                file.unlink(missing_ok=True)

    def _write_corpus(self) -> None:
        """A refused correction is left out. Its recording stays, and the history has its text."""
        table = self.folder / "metadata.csv"
        rows = [
            {"file_name": one.file_name, "text": one.text, "corrected_at": one.time}
            for one in self.corrections
            if one.is_in_corpus
        ]
        if rows:
            write_table(table, rows)
        elif any(one.status != "undone" for one in self.corrections):
            # With no table, the refused recordings would read as a corpus of unlabelled audio.
            write_atomically(table, "file_name,text,corrected_at\r\n")
        else:
            table.unlink(missing_ok=True)


def _holds_more(folder: Path, names: set[str]) -> bool:
    return not folder.is_dir() or any(one.name not in names for one in folder.iterdir())


def _identity(model: str) -> str:
    if not (path := model_path(model)):
        return model
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
