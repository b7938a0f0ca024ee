"""Checkpoints to resume from, the best and periodic models beside them, and model averaging."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from sonant.model.file_format import MODEL_FORMAT
from sonant.model.frozen_file import FROZEN_FILES, FrozenWeights, MissingFrozenWeightsError
from sonant.model.io import save_model
from sonant.model.model import Model
from sonant.model.weights import changeable_weights, copy_sharing_weights, unshare_weights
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
    frozen: FrozenWeights | None = None
    """The weights that the file only refers to."""

    def weights(self) -> dict[str, Tensor]:
        """Return the model's whole state dict."""
        return {**(self.frozen.tensors if self.frozen else {}), **self.tensors_under("model/")}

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
            header, tensors = CHECKPOINT_FORMAT.read(path)
        except SonantError as error:
            if path == paths[-1]:
                raise
            log.warning("%s Going back to the checkpoint before it.", error)
        else:
            return Checkpoint(header, tensors, _find_frozen_weights(run, header, path))
    return None


def _find_frozen_weights(run: Run, header: RawConfig, path: Path) -> FrozenWeights | None:
    try:
        return FrozenWeights.find(header, path)
    except MissingFrozenWeightsError as error:
        raise SonantError(
            f"{run.path} cannot be resumed, because its frozen weights are missing or damaged. Put "
            f"back in that folder its {error.file_name}, or if it had no such file, its own "
            "model.sonant."
        ) from None


class CheckpointManager:
    """Writes and prunes the files in a run's `checkpoints` folder.

    A model is written before the checkpoint that refers to it, and is deleted only after one that
    does not. So whenever a run is killed, every file that its last checkpoint needs is there.

    Large frozen weights are written to a file of their own when training starts, and the other
    files refer to them. When it stops they move into `model.sonant`, which until then does so too.
    """

    def __init__(self, run: Run, settings: CheckpointSettings, history: ValidationHistory) -> None:
        self._run, self._settings, self._history = run, settings, history
        self.folder = run.path / "checkpoints"
        self.frozen: FrozenWeights | None = None
        """The weights that are stored once, if there are any."""

    def store_frozen(self, frozen: FrozenWeights | None) -> None:
        """Write the frozen weights, unless they are there, and leave them out of later files."""
        for name in (FROZEN_FILES, self._run.model_path.name):  # What a killed run was writing.
            for path in self._run.path.glob(f".{name}.*{PARTIAL_SUFFIX}"):
                path.unlink()
        if frozen and not frozen.is_stored_in(frozen.path_in(self._run.path)):
            frozen.write(self._run.path)
        self.frozen = frozen

    def complete_run_model(self) -> None:
        """Leave `model.sonant` self-contained, and with the only copy of the frozen weights.

        No model may be saved in its place after this.
        """
        if self.frozen and self._run.model_path.exists():
            self.frozen.merge_into(self._run.model_path)

    def save_model(self, model: Model, path: Path, head: str | None = None) -> None:
        """Save a model in the run folder, without the weights that are stored once."""
        save_model(model, path, head, frozen=self.frozen)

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
        self.save_model(model, self._path("periodic", update))

    def save_if_best(self, model: Model, selection_tags: Sequence[str]) -> None:
        """Save the model that was just validated, wherever it ranks well enough.

        It may be one of the top few, the run's best, or the best for one head on one set.
        """
        latest, ranked = self._history.records[-1], self._history.ranked()
        if latest in ranked[: self._settings.top]:
            self.save_model(model, self._path("top", latest.update))
        if latest is ranked[0]:
            self.save_model(model, self._run.model_path)
        metric_name = self._history.selection_metric.metric
        for tag in selection_tags:
            for head in latest.metrics[tag]:
                metric = SelectionMetric(tag, head, metric_name, model.settings.heads[head])
                if latest is self._history.ranked(metric)[0]:
                    decoding_head = head if head in model.settings.text_heads else None
                    self.save_model(model, self.folder / f"best-{tag}-{head}.sonant", decoding_head)

    def save_state(
        self, update: int, model: Model, header: RawConfig, tensors: Mapping[str, Tensor]
    ) -> None:
        """Write a checkpoint, and then delete the files that are no longer needed."""
        weights = changeable_weights(model, self.frozen.tensors if self.frozen else ())
        tensors = {**{f"model/{name}": tensor for name, tensor in weights.items()}, **tensors}
        header = header | self.frozen.reference() if self.frozen else header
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


def average_models(model: Model, paths: Sequence[Path], frozen: Collection[str] = ()) -> Model:
    """Return a copy of `model` with the files' mean weights. Integers come from the first file.

    The copy shares the weights named in `frozen` with `model`, and the files need not have them.
    """
    totals: dict[str, Tensor] = {}
    for path in paths:
        stored = MODEL_FORMAT.read(path)[1]  # A file holds more than the weights.
        for name in changeable_weights(model, frozen):
            if stored[name].is_floating_point():
                totals[name] = totals.get(name, 0) + stored[name].double() / len(paths)
            else:
                totals.setdefault(name, stored[name])
    averaged = copy_sharing_weights(model)
    unshare_weights(averaged, frozen)
    averaged.load_state_dict(totals, strict=False)
    return averaged
