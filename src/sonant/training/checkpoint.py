"""Checkpoints to resume from, the best and periodic models beside them, and model averaging."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from sonant.model.file_format import MODEL_FORMAT
from sonant.model.io import save_model
from sonant.model.model import Model
from sonant.training.config.sections import CheckpointSettings
from sonant.training.run_dir import Run
from sonant.training.validation import SelectionMetric, ValidationHistory
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import PARTIAL_SUFFIX
from sonant.utils.settings import RawConfig
from sonant.utils.tensor_file import TensorFileFormat

CHECKPOINT_FORMAT = TensorFileFormat("checkpoint", version=3)
_CHECKPOINTS_KEPT = 2  # The older one serves if the newer is damaged.


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a `.checkpoint` file, as `Trainer.save_checkpoint` lays them out."""

    header: RawConfig
    tensors: dict[str, Tensor]

    def tensors_under(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors whose names start with `prefix`, with that removed."""
        keys = [key for key in self.tensors if key.startswith(prefix)]
        return {key.removeprefix(prefix): self.tensors[key] for key in keys}


def load_latest_checkpoint(run: Run) -> Checkpoint | None:
    """Return the run's newest checkpoint that can be read, or `None` if it has none.

    If it has checkpoints and all of them are damaged, that is an error.
    """
    paths = sorted(run.path.glob("checkpoints/state-*.checkpoint"), reverse=True)
    for path in paths:
        try:
            return Checkpoint(*CHECKPOINT_FORMAT.read(path))
        except SonantError as error:
            if path == paths[-1]:
                raise
            log.warning("%s Going back to the checkpoint before it.", error)
    return None


class CheckpointManager:
    """Writes and prunes the files in a run's `checkpoints` folder.

    A model is written before the checkpoint that refers to it, and is deleted only after one that
    does not. So whenever a run is killed, every file that its last checkpoint needs is there.
    """

    def __init__(self, run: Run, settings: CheckpointSettings, history: ValidationHistory) -> None:
        self._run, self._settings, self._history = run, settings, history
        self.folder = run.path / "checkpoints"

    def _path(self, kind: str, update: int) -> Path:
        suffix = "checkpoint" if kind == "state" else "sonant"
        return self.folder / f"{kind}-{update:09}.{suffix}"

    def best_paths(self) -> list[Path]:
        """Return the files of the `checkpoints.top` best models, best first."""
        paths = [self._path("top", record.update) for record in self._history.ranked()]
        return [path for path in paths if path.exists()][: self._settings.top]

    def periodic_paths(self) -> list[Path]:
        """Return the files of the models saved by `checkpoints.every`, oldest first."""
        return sorted(self.folder.glob("periodic-*.sonant"))

    def save_periodic(self, model: Model, update: int) -> None:
        """Save the model for `checkpoints.every`."""
        save_model(model, self._path("periodic", update))

    def save_if_best(self, model: Model, selection_tags: Sequence[str]) -> None:
        """Save the model that was just validated, wherever it ranks well enough.

        It may be one of the top few, the run's best, or the best for one head on one set.
        """
        latest, ranked = self._history.records[-1], self._history.ranked()
        if latest in ranked[: self._settings.top]:
            save_model(model, self._path("top", latest.update))
        if latest is ranked[0]:
            save_model(model, self._run.model_path)
        metric_name = self._history.selection_metric.metric
        for tag in selection_tags:
            for head in latest.metrics[tag]:
                metric = SelectionMetric(tag, head, metric_name, model.settings.heads[head])
                if latest is self._history.ranked(metric)[0]:
                    decoding_head = head if head in model.settings.text_heads else None
                    save_model(model, self.folder / f"best-{tag}-{head}.sonant", decoding_head)

    def save_state(self, update: int, header: RawConfig, tensors: Mapping[str, Tensor]) -> None:
        """Write a checkpoint, and then delete the files that are no longer needed."""
        CHECKPOINT_FORMAT.write(self._path("state", update), header, tensors)
        stale = [
            *sorted(self.folder.glob("state-*.checkpoint"))[:-_CHECKPOINTS_KEPT],
            *set(self.folder.glob("top-*.sonant")).difference(self.best_paths()),
            *(self.periodic_paths()[: -self._settings.keep] if self._settings.keep else ()),
            *self.folder.glob(f".*{PARTIAL_SUFFIX}"),
        ]
        for path in stale:
            path.unlink()

    def delete_after(self, update: int) -> None:
        """Delete what a killed run wrote after the checkpoint that it resumes from."""
        for path in [*self.periodic_paths(), *self.folder.glob("state-*.checkpoint")]:
            number = path.stem.rpartition("-")[2]
            if number.isdecimal() and int(number) > update:
                path.unlink()


def average_models(model: Model, paths: Sequence[Path]) -> Model:
    """Return a copy of `model` with the files' mean weights. Integers come from the first file."""
    totals: dict[str, Tensor] = {}
    for path in paths:
        stored = MODEL_FORMAT.read(path)[1]  # A file holds more than the weights.
        for name in model.state_dict():
            if stored[name].is_floating_point():
                totals[name] = totals.get(name, 0) + stored[name].double() / len(paths)
            else:
                totals.setdefault(name, stored[name])
    averaged = copy.deepcopy(model)
    averaged.load_state_dict(totals)
    return averaged
