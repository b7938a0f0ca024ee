"""A folder of corrections: an ordinary corpus, with what became of each and the models made.

Learning corrections in the background, one after another, and swapping in each new model.
"""

import hashlib
import json
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from sonant.adaptation.adapt import NO_VALIDATION_MESSAGE, AdaptationState, adapt
from sonant.audio.io import Audio, AudioSpan, damage_error, is_silent
from sonant.corpus.utterance import MAX_TRAINING_SECONDS
from sonant.model.file_format import find_model_file
from sonant.recognition.recognizer import Recognizer
from sonant.serve.engine import BatchingEngine
from sonant.serve.guard import ApiError, read_upload_blocks
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import LOCK_NAME, atomic_write, dir_lock, wrap_write_errors
from sonant.utils.spreadsheets import write_csv

_VERSION, _MODELS_KEPT = 1, 5
_FINAL_STATUSES = "learned", "refused"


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


class _HistoryFile(BaseModel):
    version: int = _VERSION
    base: str
    """Tells the model that the first correction was made to."""
    corrections: list[Correction] = []


class CorrectionStore:
    """`learning/history.json` is the truth, and whatever it mentions is written before it."""

    def __init__(self, folder: Path, model: str) -> None:
        self.folder, self._base, self._path = folder, model, folder / "learning/history.json"
        own = {LOCK_NAME, "learning"}
        if folder.exists() and not self._path.exists() and _has_other_files(folder, own):
            raise SonantError(f"{folder} holds something else. Choose another --corrections.")
        base = _model_digest(model)
        refusal = "is in use by another server. Stop it, or choose another --corrections."
        with ExitStack() as stack:
            stack.enter_context(dir_lock(folder, refusal))
            with wrap_write_errors(folder):
                self._path.parent.mkdir(exist_ok=True)
            self._record = self._read(base)
            self.corrections = self._record.corrections
            self.commit()
            self._lock = stack.pop_all()

    def _read(self, base: str) -> _HistoryFile:
        if not self._path.exists():
            return _HistoryFile(base=base)
        try:
            if (given := json.loads(self._path.read_bytes()))["version"] > _VERSION:
                raise SonantError(f"{self._path} is from a newer sonant. Upgrade it.")
            record = _HistoryFile.model_validate(given)
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            raise SonantError(
                f"{self._path} is damaged. Learn its corpus with sonant adapt MODEL {self.folder}, "
                "and choose another --corrections."
            ) from None
        for one in record.corrections:
            has_failed = one.status == "refused" and one.heard_after is None
            is_stale = record.base != base and one.status in _FINAL_STATUSES
            if one.status == "learning" or has_failed or is_stale:
                one.status = "waiting"
        return record.model_copy(update={"base": base})

    def close(self) -> None:
        self._lock.close()

    def add(self, audio: Audio, text: str, name: str) -> Correction:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        new = Correction(id=len(self.corrections) + 1, time=now, name=name, text=text)
        atomic_write(self.folder / new.file_name, audio.encode())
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
            later.status = "waiting" if later.status in _FINAL_STATUSES else later.status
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
    def latest_model(self) -> str:
        """The one with all that is learned."""
        return str(self.model_path_for(self._learned[-1])) if self._learned else self._base

    def model_path_for(self, correction: Correction) -> Path:
        return self._path.with_name(f"{correction.id:05}.sonant")

    def commit(self) -> None:
        while self._learned and not self.model_path_for(last := self._learned[-1]).exists():
            last.status = "waiting"
        atomic_write(self._path, self._record.model_dump_json(indent=1))
        self._write_corpus()
        learning = [one for one in self.corrections if one.status == "learning"]
        wanted = set(map(self.model_path_for, self._learned[-_MODELS_KEPT:] + learning))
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
            write_csv(table, rows)
        elif any(one.status != "undone" for one in self.corrections):
            # With no table, the refused recordings would read as a corpus of unlabelled audio.
            atomic_write(table, "file_name,text,corrected_at\r\n")
        else:
            table.unlink(missing_ok=True)


def _has_other_files(folder: Path, names: set[str]) -> bool:
    return not folder.is_dir() or any(one.name not in names for one in folder.iterdir())


def _model_digest(model: str) -> str:
    if not (path := find_model_file(model)):
        return model
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_MAX_SAMPLE_RATE = 48_000  # FLAC cannot hold every rate above this.
_REPORT_FIELDS = "reason", "heard_before", "heard_after", "valid_wer_before", "valid_wer_after"


class CorrectionLearner:
    def __init__(
        self,
        history: CorrectionStore,
        engine: BatchingEngine,
        load: Callable[[str], Recognizer],
        adapting: Mapping[str, Any] | None = None,
    ) -> None:
        """`adapting` has further arguments for `sonant.adapt`."""
        self._adapt_kwargs = dict(adapting or {})
        is_told = self._adapt_kwargs.get("valid") or self._adapt_kwargs.get("tolerance") == math.inf
        if not (is_told or AdaptationState.from_model(engine.recognizer.model).has_data):
            log.warning("Corrections will be kept, but not learned. %s", NO_VALIDATION_MESSAGE)
        self._history, self._engine, self._load = history, engine, load
        self._lock, self._executor, self._is_closed = threading.Lock(), ThreadPoolExecutor(1), False
        self._served_model = history.latest_model
        self._executor.submit(self._process_queue)

    def list_corrections(self) -> dict[str, Any]:
        with self._lock:
            return {"data": [one.model_dump() for one in self._history.corrections]}

    def submit(self, content: bytes, text: str, name: str) -> dict[str, Any]:
        """It is on the disk when this returns."""
        blocks = list(read_upload_blocks(content, MAX_TRAINING_SECONDS))
        if losses := [loss for block in blocks for loss in block.lost_spans]:
            reason = str(damage_error(AudioSpan.of(content), losses))
            raise ApiError(400, f"The {reason.removeprefix('the ')}", "file")
        rate = min(blocks[0].sample_rate, _MAX_SAMPLE_RATE)
        if is_silent(audio := Audio(np.concatenate([one.resample(rate) for one in blocks]), rate)):
            raise ApiError(400, "The audio is silent. Record it again.", "file")
        if not self._engine.recognizer.model.settings.text.apply(text):
            raise ApiError(400, "The text has no words. Write what was said.", "text")
        with self._lock:
            saved = self._history.add(audio, " ".join(text.split()), name[:200]).model_dump()
        self._executor.submit(self._process_queue)
        return saved

    def undo(self, number: int) -> dict[str, Any]:
        with self._lock:
            if not 1 <= number <= len(self._history.corrections):
                raise ApiError(404, f"There is no correction {number}. List them first.")
            self._history.undo(correction := self._history.corrections[number - 1])
            if (model := self._history.latest_model) != self._served_model:
                self._engine.swap_model(self._load(model))
                self._served_model = model
        self._executor.submit(self._process_queue)
        return correction.model_dump()

    def close(self) -> None:
        """What is being learned is finished. The rest waits for the next start."""
        self._is_closed = True
        self._executor.shutdown()

    def _process_queue(self) -> None:
        while not self._is_closed:
            with self._lock:
                waiting = (one for one in self._history.corrections if one.status == "waiting")
                if not (correction := next(waiting, None)):
                    return
                correction.status, before = "learning", self._history.latest_model
            try:
                self._record_result(correction, before, *self._adapt(correction, before))
            except SonantError as error:
                log.error(
                    "Correction %d will be learned at the next start: %s", correction.id, error
                )

    def _adapt(self, one: Correction, model: str) -> tuple[dict[str, Any], Recognizer | None]:
        """What to report, and the new model unless it is refused."""
        audio, out = self._history.folder / one.file_name, self._history.model_path_for(one)
        try:
            out.unlink(missing_ok=True)
            result = adapt(
                model, audio=audio, text=one.text, out=out, quiet=True, **self._adapt_kwargs
            )
            report = {key: getattr(result, key) for key in _REPORT_FIELDS}
            report["is_right"] = not result.wer_after
            return report, self._load(str(out)) if result.model else None
        except Exception as error:  # The next one may do better.
            log.warning("Correction %d cannot be learned: %s", one.id, error)
            return {"reason": str(error)}, None

    def _record_result(
        self, one: Correction, before: str, report: dict[str, Any], new: Recognizer | None
    ) -> None:
        with self._lock:
            if one.status == "learning" and self._history.latest_model != before:  # One was undone.
                one.status = "waiting"
            elif one.status == "learning":
                vars(one).update(report, status="learned" if new else "refused")
                if new:
                    self._engine.swap_model(new)
                    self._served_model = self._history.latest_model
            self._history.commit()
