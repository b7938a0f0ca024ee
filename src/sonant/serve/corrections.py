"""Online learning from users' corrections.

`CorrectionStore` keeps the corrections in a folder, as an ordinary corpus with a history and the
adapted models. `CorrectionLearner` adapts to them one at a time in the background, and swaps each
new model into the server.
"""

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
from sonant.model.file_format import model_digest
from sonant.model.frozen_file import delete_unused_frozen_files
from sonant.recognition.recognizer import Recognizer
from sonant.serve.engine import BatchingEngine
from sonant.serve.guard import ApiError, read_upload_blocks
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import LOCK_NAME, PARTIAL_SUFFIX, atomic_write, dir_lock, wrap_write_errors
from sonant.utils.spreadsheets import write_csv

_VERSION = 1
"""The format version of `history.json`."""
_MODELS_KEPT = 5
"""How many of the latest adapted models are kept, so that undoing a correction is quick."""
_FINAL_STATUSES = "learned", "refused"
_MAX_SAMPLE_RATE = 48_000
"""FLAC cannot store every sample rate above this."""
_REPORT_FIELDS = "reason", "heard_before", "heard_after", "valid_wer_before", "valid_wer_after"
"""The fields of an `Adaptation` that are copied into its `Correction`."""


class Correction(BaseModel):
    """A recording's corrected transcript, and the result of adapting to it.

    `reason` says why it was refused. `heard_before` and `heard_after` are the model's hypotheses
    before and after adapting, and `is_right` says whether the second one matches `text`.
    """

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
        """The path of the recording, relative to the corrections folder."""
        return f"audio/{self.id:05}.flac"

    @property
    def is_in_corpus(self) -> bool:
        """Whether it belongs in `metadata.csv`.

        One that was refused, and so has a `reason`, stays out until a later attempt accepts it.
        """
        is_untried = self.status in ("waiting", "learning") and self.reason is None
        return is_untried or self.status == "learned"


class _HistoryFile(BaseModel):
    """The content of `history.json`."""

    version: int = _VERSION
    base: str
    """The digest of the model that the first correction was applied to."""
    corrections: list[Correction] = []


class CorrectionStore:
    """A folder of corrections, which is locked for as long as the store is open.

    `learning/history.json` is the source of truth. Every file that it mentions is written before
    it, so the folder is consistent after a crash. Its models store large frozen weights once.
    """

    def __init__(self, folder: Path, model: str) -> None:
        self.folder, self._base, self._path = folder, model, folder / "learning/history.json"
        own_names = {LOCK_NAME, "learning"}
        if folder.exists() and not self._path.exists() and _has_other_files(folder, own_names):
            raise SonantError(f"{folder} holds something else. Choose another --corrections.")
        base = model_digest(model)
        in_use_message = "is in use by another server. Stop it, or choose another --corrections."
        with ExitStack() as stack:
            stack.enter_context(dir_lock(folder, in_use_message))
            with wrap_write_errors(folder):
                self._path.parent.mkdir(exist_ok=True)
                for leftover in self._path.parent.glob(f".*{PARTIAL_SUFFIX}"):  # From a crash.
                    leftover.unlink()
            self._record = self._read(base)
            self.corrections = self._record.corrections
            self.commit()
            self._lock = stack.pop_all()

    def _read(self, base: str) -> _HistoryFile:
        """Read the history, and requeue the corrections that were interrupted or failed.

        If the base model has changed, all the corrections are requeued.
        """
        if not self._path.exists():
            return _HistoryFile(base=base)
        try:
            content = json.loads(self._path.read_bytes())
            if content["version"] > _VERSION:
                raise SonantError(f"{self._path} is from a newer sonant. Upgrade it.")
            record = _HistoryFile.model_validate(content)
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            raise SonantError(
                f"{self._path} is damaged. Learn its corpus with sonant adapt MODEL {self.folder}, "
                "and choose another --corrections."
            ) from None
        for correction in record.corrections:
            has_failed = correction.status == "refused" and correction.heard_after is None
            is_stale = record.base != base and correction.status in _FINAL_STATUSES
            if correction.status == "learning" or has_failed or is_stale:
                correction.status = "waiting"
        return record.model_copy(update={"base": base})

    def close(self) -> None:
        """Release the lock on the folder."""
        self._lock.close()

    def add(self, audio: Audio, text: str, name: str) -> Correction:
        """Save a new correction. `name` is the name of the uploaded file."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        correction = Correction(id=len(self.corrections) + 1, time=now, name=name, text=text)
        atomic_write(self.folder / correction.file_name, audio.encode())
        self.corrections.append(correction)
        try:
            self.commit()
        except SonantError:
            self.corrections.pop()
            raise
        return correction

    def undo(self, correction: Correction) -> None:
        """Undo a correction and delete its recording.

        Requeue those that were tried on top of it.
        """
        old_statuses = [other.status for other in self.corrections]
        if correction.status == "learned":
            for later in self.corrections[correction.id :]:
                if later.status in _FINAL_STATUSES:
                    later.status = "waiting"
        correction.status = "undone"
        try:
            self.commit()
        except SonantError:
            for other, status in zip(self.corrections, old_statuses, strict=True):
                other.status = status
            raise
        (self.folder / correction.file_name).unlink(missing_ok=True)

    @property
    def _learned(self) -> list[Correction]:
        return [correction for correction in self.corrections if correction.status == "learned"]

    @property
    def latest_model(self) -> str:
        """The model that includes all the learned corrections."""
        return str(self.model_path_for(self._learned[-1])) if self._learned else self._base

    def model_path_for(self, correction: Correction) -> Path:
        """Return the path of the model that was adapted up to and including `correction`."""
        return self._path.with_name(f"{correction.id:05}.sonant")

    def commit(self) -> None:
        """Write the history and the corpus, and delete the models that are no longer needed."""
        # If the latest model is no longer kept, its correction has to be learned again.
        while self._learned and not self.model_path_for(self._learned[-1]).exists():
            self._learned[-1].status = "waiting"
        atomic_write(self._path, self._record.model_dump_json(indent=1))
        self._write_corpus()
        learning = [item for item in self.corrections if item.status == "learning"]
        kept = set(map(self.model_path_for, self._learned[-_MODELS_KEPT:] + learning))
        for path in set(self._path.parent.glob("[0-9]*.sonant")) - kept:
            for file in path.parent.glob(f"{path.stem}.sonant*"):  # With its private side file.
                file.unlink(missing_ok=True)
        if not learning:  # Otherwise a model that needs them may be about to be written.
            delete_unused_frozen_files(self._path.parent)

    def _write_corpus(self) -> None:
        """Write `metadata.csv`. A refused correction stays only in `audio/` and in the history."""
        table = self.folder / "metadata.csv"
        rows = [
            {
                "file_name": correction.file_name,
                "text": correction.text,
                "corrected_at": correction.time,
            }
            for correction in self.corrections
            if correction.is_in_corpus
        ]
        if rows:
            write_csv(table, rows)
        elif any(correction.status != "undone" for correction in self.corrections):
            # With no table, the refused recordings would read as a corpus of unlabelled audio.
            atomic_write(table, "file_name,text,corrected_at\r\n")
        else:
            table.unlink(missing_ok=True)


def _has_other_files(folder: Path, names: set[str]) -> bool:
    return not folder.is_dir() or any(path.name not in names for path in folder.iterdir())


class CorrectionLearner:
    """Adapts the served model to each correction in turn, on a background thread."""

    def __init__(
        self,
        history: CorrectionStore,
        engine: BatchingEngine,
        load: Callable[[str], Recognizer],
        adapting: Mapping[str, Any] | None = None,
    ) -> None:
        """`load` opens a model by its path, and `adapting` holds arguments for `sonant.adapt`."""
        self._adapt_kwargs = kwargs = dict(adapting or {})
        can_validate = kwargs.get("valid") or kwargs.get("tolerance") == math.inf
        if not (can_validate or AdaptationState.from_model(engine.recognizer.model).has_data):
            log.warning("Corrections will be kept, but not learned. %s", NO_VALIDATION_MESSAGE)
        self._history, self._engine, self._load = history, engine, load
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1)
        self._is_closed = False
        self._served_model = history.latest_model
        self._executor.submit(self._process_queue)

    def list_corrections(self) -> dict[str, Any]:
        """Return all the corrections, as the body of `GET /v1/corrections`."""
        with self._lock:
            return {"data": [correction.model_dump() for correction in self._history.corrections]}

    def submit(self, content: bytes, text: str, name: str) -> dict[str, Any]:
        """Validate a correction, save it to disk, queue it for learning, and return its JSON."""
        blocks = list(read_upload_blocks(content, MAX_TRAINING_SECONDS))
        lost_spans = [lost for block in blocks for lost in block.lost_spans]
        if lost_spans:
            reason = str(damage_error(AudioSpan.of(content), lost_spans))
            raise ApiError(400, f"The {reason.removeprefix('the ')}", "file")
        sample_rate = min(blocks[0].sample_rate, _MAX_SAMPLE_RATE)
        samples = np.concatenate([block.resample(sample_rate) for block in blocks])
        audio = Audio(samples, sample_rate)
        if is_silent(audio):
            raise ApiError(400, "The audio is silent. Record it again.", "file")
        if not self._engine.recognizer.model.settings.text.apply(text):
            raise ApiError(400, "The text has no words. Write what was said.", "text")
        with self._lock:
            saved = self._history.add(audio, " ".join(text.split()), name[:200]).model_dump()
        self._executor.submit(self._process_queue)
        return saved

    def undo(self, number: int) -> dict[str, Any]:
        """Undo the correction whose id is `number`, restore the earlier model, and return it."""
        with self._lock:
            if not 1 <= number <= len(self._history.corrections):
                raise ApiError(404, f"There is no correction {number}. List them first.")
            correction = self._history.corrections[number - 1]
            self._history.undo(correction)
            model = self._history.latest_model
            if model != self._served_model:
                self._engine.swap_model(self._load(model))
                self._served_model = model
        self._executor.submit(self._process_queue)
        return correction.model_dump()

    def close(self) -> None:
        """Finish the correction that is being learned. The rest wait for the next start."""
        self._is_closed = True
        self._executor.shutdown()

    def _process_queue(self) -> None:
        while not self._is_closed:
            with self._lock:
                waiting = (item for item in self._history.corrections if item.status == "waiting")
                correction = next(waiting, None)
                if not correction:
                    return
                correction.status = "learning"
                start_model = self._history.latest_model
            try:
                report, recognizer = self._adapt(correction, start_model)
                self._record_result(correction, start_model, report, recognizer)
            except SonantError as error:
                log.error(
                    "Correction %d will be learned at the next start: %s", correction.id, error
                )

    def _adapt(
        self, correction: Correction, model: str
    ) -> tuple[dict[str, Any], Recognizer | None]:
        """Adapt `model`, and return the report and the new recognizer, or `None` if refused."""
        audio = self._history.folder / correction.file_name
        out = self._history.model_path_for(correction)
        try:
            out.unlink(missing_ok=True)
            options = {"quiet": True, "self_contained": False, **self._adapt_kwargs}
            result = adapt(model, audio=audio, text=correction.text, out=out, **options)
            report = {key: getattr(result, key) for key in _REPORT_FIELDS}
            report["is_right"] = not result.wer_after
            return report, self._load(str(out)) if result.model else None
        except Exception as error:  # One failure must not stop the later corrections.
            log.warning("Correction %d cannot be learned: %s", correction.id, error)
            return {"reason": str(error)}, None

    def _record_result(
        self,
        correction: Correction,
        start_model: str,
        report: dict[str, Any],
        recognizer: Recognizer | None,
    ) -> None:
        """Store the result of adapting `start_model`, and serve the new model if there is one."""
        with self._lock:
            if correction.status == "learning" and self._history.latest_model != start_model:
                correction.status = "waiting"  # An earlier correction was undone in the meantime.
            elif correction.status == "learning":
                vars(correction).update(report, status="learned" if recognizer else "refused")
                if recognizer:
                    self._engine.swap_model(recognizer)
                    self._served_model = self._history.latest_model
            self._history.commit()
