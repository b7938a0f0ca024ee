"""wav2letter's head: no blank, learned transitions, and a loss for each of its stages."""

import itertools
from functools import partial
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sonant.corpus.batching import Batch
from sonant.corpus.utterance import Utterance
from sonant.errors import SonantError
from sonant.kernels.asg_states import Ints, States
from sonant.model.asg import AsgLoss, Join
from sonant.model.heads.asg_targets import Target, Targets
from sonant.model.heads.base import HeadContext, Loss
from sonant.model.heads.frames import FrameHead, FrameHeadSettings
from sonant.model.taps import Taps
from sonant.search.asg import AsgEmissions, Labels
from sonant.search.emissions import FrameScores
from sonant.text.units import Units

MAX_STATES = 4000
"""A frame costs the square of their number."""


class AsgSettings(FrameHeadSettings):
    """wav2letter's auto segmentation criterion, with learned transitions and no blank."""

    kind: str = "asg"
    losses: ClassVar[tuple[str, ...]] = ("linseg", "zeronet", "aligned", "segmented")

    replabels: int = Field(default=2, ge=0, le=10)
    """Labels that each stand for so many more copies of the unit before. With 0, copies merge."""
    surround: bool | str = True
    """Whether a target starts and ends with silence, or the unit that it does with."""
    garbage: bool = False
    """One more output, which follows every label."""
    states: int = Field(default=1, ge=1, le=10)
    """Outputs in a row for each label."""
    forced: Join = "logadd"
    """How the paths that spell the target are joined."""
    full: Join = "logadd"
    """How all paths are joined."""
    diagonal: float = 0.0
    """Where the transitions' diagonal starts."""
    segmentation: str | None = None
    """The name of the corpus's timings to take the targets from, such as `words` or `phones`."""

    @model_validator(mode="after")
    def _check_states(self) -> Self:
        States(1, self.garbage, self.states)
        return self

    def check_loss(self, name: str) -> str | None:
        if name == "segmented" and not self.segmentation:
            return "it needs the head's segmentation. Name one, such as segmentation: phones."
        return None

    def labels(self, units: Units) -> Labels:
        gap = units.symbols.index(" ") if " " in units.symbols else len(units)
        return Labels(len(units), gap, self.replabels, self.garbage, self.states)

    def outputs(self, units: Units) -> int:
        return self.labels(units).layout.outputs

    def build(self, context: HeadContext) -> "AsgHead":
        return AsgHead(self, context)


class AsgHead(FrameHead):
    def __init__(self, settings: AsgSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self._settings, self.labels = settings, settings.labels(self.units)
        layout = self.labels.layout
        if layout.labels * layout.parts > MAX_STATES:
            reason = f"ASG takes at most {MAX_STATES:,} states. Use fewer units, or a CTC head."
            raise SonantError(f"The head '{self.name}' has {len(self.units):,} units. {reason}")
        options = settings.model_dump(include={"garbage", "states", "forced", "full", "diagonal"})
        self.criterion = AsgLoss(layout.labels, reduction="none", **options)
        self._targets = Targets(self.spelling, self.labels, settings.surround)

    def spell(self, text: str, rng: np.random.Generator | None = None) -> Target:
        return self._targets.of_text(text, partial(super().spell, rng=rng))

    def target(self, utterance: Utterance) -> Target:
        name = self._settings.segmentation
        return self._targets.of_segmentation(utterance, name) if name else super().target(utterance)

    def min_frames(self, target: Target) -> int:
        return len(target.labels) * self.labels.layout.parts

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        emissions, lengths, criterion = self.scores(taps), taps[self.tap].lengths, self.criterion
        is_timed = self._settings.segmentation
        targets = batch.targets(self.name) if is_timed else self.tokens(taps, batch)
        counts = torch.tensor([len(target.labels) for target in targets])
        labels = _padded([target.labels for target in targets])
        if not name:
            values = criterion(emissions, labels, lengths, counts)
        elif name == "aligned":
            frames, moves = (
                criterion._frames(emissions.log_softmax(-1), lengths),
                criterion._moves(),
            )
            values = -criterion._force_align(frames, lengths, moves.detach(), labels, counts)
        else:
            even = map(self._targets.even_path, targets, lengths.tolist())
            paths = _padded(self._given_paths(batch, lengths) if name == "segmented" else [*even])
            emissions = torch.zeros_like(emissions) if name == "zeronet" else emissions
            values = criterion._against(emissions[:, : paths.size(1)], lengths, paths.to(labels))
        return self.normalised(values, lengths, counts)

    def _given_paths(self, batch: Batch, lengths: Tensor) -> list[Ints]:
        seconds = [example.seconds for example in batch.examples]
        return [*map(self._targets.given_path, batch.targets(self.name), lengths.tolist(), seconds)]

    def measures(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        if not self._settings.segmentation:
            return {}
        lengths, labels = taps[self.tap].lengths, self.labels.layout.labels
        pairs = zip(self.scorer(taps).emissions, self._given_paths(batch, lengths), strict=True)
        wrong = [np.count_nonzero((one.best_path() - given) % labels) for one, given in pairs]
        return {"fer": Loss(100 * torch.tensor(wrong), int(lengths.sum()))}

    def moves(self) -> NDArray[np.float32]:  # (to, from)
        return self.criterion._moves().numpy(force=True)

    def scorer(self, taps: Taps) -> FrameScores:
        """Normalising each frame changes no path's rank, and makes the scores confidences."""
        lengths, moves = taps[self.tap].lengths, self.moves()
        frames = self.criterion._frames(self.scores(taps).log_softmax(dim=-1), lengths)
        rows = zip(frames.numpy(force=True), lengths.tolist(), strict=True)
        return FrameScores([AsgEmissions(own[:length], moves, self.labels) for own, length in rows])

    def pictured(self) -> tuple[str, list[str]]:
        names = [*map(str.strip, self.units.symbols), *[""] * (self.labels.gap == len(self.units))]
        names += [f"<{count}>" for count in range(1, self._settings.replabels + 1)]
        parts = itertools.product(range(self._settings.states), names)
        rows = [(name or "(space)") + "′" * part for part, name in parts]
        return "ASG emissions", rows + ["(garbage)"] * self._settings.garbage


def _padded(rows: list[Ints]) -> Tensor:
    return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)
