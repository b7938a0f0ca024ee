"""The `checkpoints` folder: states to resume from, and the models worth keeping."""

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

CHECKPOINT_FORMAT = TensorFileFormat("checkpoint", version=2)
_CHECKPOINTS_KEPT = 2


@dataclass(frozen=True)
class Checkpoint:
    header: RawConfig
    tensors: dict[str, Tensor]

    def tensors_under(self, prefix: str) -> dict[str, Tensor]:
        items = self.tensors.items()
        return {key.removeprefix(prefix): one for key, one in items if key.startswith(prefix)}


def load_latest_checkpoint(run: Run) -> Checkpoint | None:
    """The newest state that can be read."""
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
    """Models are written before the state that mentions them and deleted only after it, so
    whenever a run is killed, every file that its last state counts on is there."""

    def __init__(self, run: Run, settings: CheckpointSettings, history: ValidationHistory) -> None:
        self._run, self._settings, self._history = run, settings, history
        self.folder = run.path / "checkpoints"

    def _path(self, kind: str, update: int) -> Path:
        suffix = "checkpoint" if kind == "state" else "sonant"
        return self.folder / f"{kind}-{update:09}.{suffix}"

    def best_paths(self) -> list[Path]:
        """The best models, best first."""
        paths = [self._path("top", one.update) for one in self._history.ranked()]
        return [path for path in paths if path.exists()][: self._settings.top]

    def periodic_paths(self) -> list[Path]:
        return sorted(self.folder.glob("periodic-*.sonant"))

    def save_periodic(self, model: Model, update: int) -> None:
        save_model(model, self._path("periodic", update))

    def save_if_best(self, model: Model, steering_tags: Sequence[str]) -> None:
        """Save the model just validated under every title that it has earned."""
        latest, ranked = self._history.records[-1], self._history.ranked()
        if latest in ranked[: self._settings.top]:
            save_model(model, self._path("top", latest.update))
        if latest is ranked[0]:
            save_model(model, self._run.model_path)
        for tag in steering_tags:
            for head in latest.metrics[tag]:
                criterion = SelectionMetric(tag, head, self._history.selection_metric.metric)
                if latest is self._history.ranked(criterion)[0]:
                    decoding = head if head in model.settings.text_heads else None
                    save_model(model, self.folder / f"best-{tag}-{head}.sonant", decoding)

    def save_state(self, update: int, header: RawConfig, tensors: Mapping[str, Tensor]) -> None:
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
        """Remove what a killed run wrote after the state that it resumes from."""
        for path in [*self.periodic_paths(), *self.folder.glob("state-*.checkpoint")]:
            if (number := path.stem.rpartition("-")[2]).isdecimal() and int(number) > update:
                path.unlink()


def average_models(model: Model, paths: Sequence[Path]) -> Model:
    """A copy of `model` with the mean of the files' floating tensors, and the first's others."""
    totals: dict[str, Tensor] = {}
    for path in paths:
        stored = MODEL_FORMAT.read(path)[1]  # A file holds more than the weights.
        for name in model.state_dict():
            if (tensor := stored[name]).is_floating_point():
                totals[name] = totals.get(name, 0) + tensor.double() / len(paths)
            else:
                totals.setdefault(name, tensor)
    averaged = copy.deepcopy(model)
    averaged.load_state_dict(totals)
    return averaged
