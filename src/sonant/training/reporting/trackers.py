"""Copies of the metrics for TensorBoard and Weights & Biases."""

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
"""Takes an update's number and its named values."""


class Tracker(Component):
    """Where else the metrics and pictures go."""

    required_module: ClassVar[str | None] = None
    """A module from the `track` extra, looked for before any time is spent on the data."""

    def check_installed(self) -> None:
        if self.required_module:
            import_extra(self.required_module, "track")

    def open(
        self, folder: Path, run_id: str, recipe: RawConfig, first_update: int
    ) -> AbstractContextManager[LogFn]:
        raise NotImplementedError


class TensorBoardTracker(Tracker):
    """TensorBoard, in the run folder."""

    kind: str = "tensorboard"
    required_module: ClassVar[str] = "tensorboard"

    @contextmanager
    def open(
        self, folder: Path, run_id: str, recipe: RawConfig, first_update: int
    ) -> Iterator[LogFn]:
        from torch.utils.tensorboard import SummaryWriter

        def record(update: int, values: Mapping[str, float | RgbImage]) -> None:
            for name, value in values.items():
                if isinstance(value, np.ndarray):
                    writer.add_image(name, value, update, dataformats="HWC")
                else:
                    writer.add_scalar(name, value, update)

        # Purging hides what a killed run logged after its last checkpoint.
        with SummaryWriter(
            folder / "tensorboard", purge_step=first_update, flush_secs=10
        ) as writer:
            yield record


class WandbTracker(Tracker):
    """Weights & Biases."""

    kind: str = "wandb"
    required_module: ClassVar[str] = "wandb"
    project: str = "sonant"
    mode: Literal["online", "offline"] | None = None
    """By default, as `WANDB_MODE` says."""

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

        def record(update: int, values: Mapping[str, float | RgbImage]) -> None:
            images = {k: wandb.Image(v) for k, v in values.items() if isinstance(v, np.ndarray)}
            run.log({"update": update, **values, **images})

        with run:
            run.config.update(recipe, allow_val_change=True)
            # Its own step can never go back, as a resumed run's updates do.
            run.define_metric("*", step_metric="update")
            yield record
