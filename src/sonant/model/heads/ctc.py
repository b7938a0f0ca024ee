"""Connectionist temporal classification (Graves et al., 2006)."""

import math
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sonant.corpus.batch import Batch
from sonant.kernels.losses.ctc_loss import ctc_loss
from sonant.model.heads.base import FrameHead, FrameHeadSettings, HeadContext, HeadExport, Loss
from sonant.model.taps import Taps
from sonant.search.scorers import Emissions, FrameScores, SearchRole
from sonant.text.tokenizer import Tokenizer


class CtcSettings(FrameHeadSettings):
    """Connectionist temporal classification."""

    kind: str = "ctc"
    extra_losses: ClassVar[tuple[str, ...]] = ("smoothing",)

    @property
    def role(self) -> SearchRole:
        return "ctc"

    def num_outputs(self, units: Tokenizer) -> int:
        return len(units) + 1

    def build(self, context: HeadContext) -> "CtcHead":
        return CtcHead(self, context)


class CtcHead(FrameHead):
    @property
    def blank(self) -> int:
        return len(self.tokenizer)

    def init_weights(self) -> None:
        """Start with about half of every frame's probability on the blank.

        All silent frames look alike, so a random output layer favours one token for all of them.
        If that is a letter, training can settle on alignments that write it in the pauses.
        """
        if isinstance(self.output, nn.Linear):
            self.output.bias.data[self.blank] += math.log(max(len(self.tokenizer), 1))

    def forward(self, taps: Taps) -> Tensor:  # (B, T, V + 1) log-probabilities
        return self.logits(taps).log_softmax(dim=-1)

    def min_frames(self, target: NDArray[np.int32]) -> int:
        """A blank must part each pair of equal tokens."""
        return len(target) + int((target[1:] == target[:-1]).sum())

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        log_probs, frames = self(taps), taps[self.tap]
        targets = self.batch_targets(taps, batch)
        counts = torch.tensor([len(target) for target in targets])
        if name == "smoothing":  # Each frame's divergence from the uniform distribution.
            divergence = (log_probs.exp() * (log_probs + math.log(self.blank + 1))).sum(dim=-1)
            values = divergence.masked_fill(~frames.is_real(), 0).sum(dim=1)
        else:
            ids = torch.from_numpy(np.concatenate(targets)).long()
            values = ctc_loss(log_probs, frames.lengths, ids, counts, self.blank)
        return self.normalize_loss(values, frames.lengths, counts)

    def scorer(self, taps: Taps) -> FrameScores:
        rows = zip(self(taps).numpy(force=True), taps[self.tap].lengths.tolist(), strict=True)
        return FrameScores([Emissions(log_probs[:length]) for log_probs, length in rows])

    def export(self) -> HeadExport:
        return HeadExport("ctc", "log_probs", self, {"blank": self.blank})

    def heatmap_labels(self) -> tuple[str, list[str]]:
        names = [symbol.strip() or "(space)" for symbol in self.tokenizer.tokens]
        return "CTC posteriors", [*names, "(blank)"]
