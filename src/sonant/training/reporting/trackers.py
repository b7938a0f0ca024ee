"""Experiment trackers: TensorBoard and Weights & Biases."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from sonant.utils.errors import SonantError, import_extra
from sonant.utils.settings import Component, RawConfig

RgbImage = NDArray[np.uint8]  # (height, width, 3)
LogFn = Callable[[int, Mapping[str, float | RgbImage]], None]
"""Logs named scalars or images at an update."""


class Tracker(Component):
    """An experiment tracker, which gets a copy of the metrics and heat maps."""

    required_module: ClassVar[str | None] = None
    """The module that it needs from the `track` extra, if any."""

    def check_installed(self) -> None:
        """Raise `SonantError` if its module is missing, before any time is spent on the data."""
        if self.required_module:
            import_extra(self.required_module, "track")

    def open(
        self, folder: Path, run_id: str, recipe: RawConfig, first_update: int
    ) -> AbstractContextManager[LogFn]:
        """Start or resume tracking the run in `folder`, in a context that gives a `LogFn`."""
        raise NotImplementedError


class TensorBoardTracker(Tracker):
    """Writes TensorBoard event files to `tensorboard` in the run folder."""

    kind: str = "tensorboard"
    required_module: ClassVar[str] = "tensorboard"

    @contextmanager
    def open(
        self, folder: Path, run_id: str, recipe: RawConfig, first_update: int
    ) -> Iterator[LogFn]:
        from torch.utils.tensorboard import SummaryWriter

        def log_values(update: int, values: Mapping[str, float | RgbImage]) -> None:
            for name, value in values.items():
                if isinstance(value, np.ndarray):
                    writer.add_image(name, value, update, dataformats="HWC")
                else:
                    writer.add_scalar(name, value, update)

        # Purging hides what a killed run logged after its last checkpoint.
        log_dir = folder / "tensorboard"
        with SummaryWriter(log_dir, purge_step=first_update, flush_secs=10) as writer:
            yield log_values


class WandbTracker(Tracker):
    """Logs the run to Weights & Biases."""

    kind: str = "wandb"
    required_module: ClassVar[str] = "wandb"
    project: str = "sonant"
    """The name of the W&B project."""
    mode: Literal["online", "offline"] | None = None
    """Whether to upload, or only to write to the run folder. By default, `WANDB_MODE` decides."""

    @contextmanager
    def open(
        self, folder: Path, run_id: str, recipe: RawConfig, first_update: int
    ) -> Iterator[LogFn]:
        wandb = import_extra("wandb", "track")
        try:
            run = wandb.init(
                project=self.project,
                id=run_id,
                resume="allow",
                name=folder.resolve().name,
                dir=folder,
                mode=self.mode,
                settings=wandb.Settings(silent=True, console="off"),
            )
        except wandb.Error as error:
            raise SonantError(
                f"Weights & Biases did not start ({error}). "
                "Run 'wandb login', or set WANDB_MODE=offline."
            ) from None

        def log_values(update: int, values: Mapping[str, float | RgbImage]) -> None:
            images = {k: wandb.Image(v) for k, v in values.items() if isinstance(v, np.ndarray)}
            run.log({"update": update, **values, **images})

        with run:
            run.config.update(recipe, allow_val_change=True)
            # W&B's own step cannot go back, but the update count of a resumed run can.
            run.define_metric("*", step_metric="update")
            yield log_values
