"""Connectionist temporal classification (Graves et al., 2006)."""

import math
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.corpus.batching import Batch
from sonant.model.heads.base import HeadContext, Loss, Picture, TextHead, TextHeadSettings
from sonant.model.taps import Taps
from sonant.search.ctc import CtcScorer

_ROWS_PICTURED = 24


class CtcSettings(TextHeadSettings):
    kind: str = "ctc"
    losses: ClassVar[tuple[str, ...]] = ("smoothing",)

    def build(self, context: HeadContext) -> "CtcHead":
        return CtcHead(self, context)


class CtcHead(TextHead):
    def __init__(self, settings: CtcSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        width = context.taps[self.tap].width
        self.blank = len(self.units)
        self.norm = nn.Identity() if self.tap == "encoder" else nn.LayerNorm(width)
        self.output = nn.Linear(width, self.blank + 1)

    def forward(self, taps: Taps) -> Tensor:  # (B, T, V + 1) log-probabilities
        return self.output(self.norm(taps[self.tap].values)).log_softmax(dim=-1)

    def min_frames(self, target: NDArray[np.int32]) -> int:
        """A blank must part each pair of equal tokens."""
        return len(target) + int((target[1:] == target[:-1]).sum())

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        log_probs, frames = self(taps), taps[self.tap]
        targets = self.tokens(taps, batch)
        counts = [len(target) for target in targets]
        if name == "smoothing":  # Each frame's divergence from the uniform distribution.
            divergence = (log_probs.exp() * (log_probs + math.log(self.blank + 1))).sum(dim=-1)
            return Loss(divergence.masked_fill(~frames.is_real(), 0).sum(dim=1), sum(counts))
        values = F.ctc_loss(
            log_probs.transpose(0, 1),
            torch.from_numpy(np.concatenate(targets)).to(log_probs.device, torch.long),
            frames.lengths,
            torch.tensor(counts),
            blank=self.blank,
            reduction="none",
        )
        return Loss(values, sum(counts))

    def scorer(self, taps: Taps) -> CtcScorer:
        return CtcScorer(self(taps).numpy(force=True), taps[self.tap].lengths.numpy(force=True))

    def picture(self, taps: Taps) -> Picture:
        probabilities = self(taps)[0].exp().numpy(force=True).T  # (V + 1, T)
        likeliest = np.argsort(-probabilities[:-1].max(axis=1))[:_ROWS_PICTURED]
        shown = [index for index in likeliest if probabilities[index].max() > 0.1]
        shown.sort(key=lambda index: probabilities[index].argmax())
        rows = [self.units.symbols[index].strip() or "(space)" for index in shown]
        return Picture("CTC posteriors", ["(blank)", *rows], probabilities[[self.blank, *shown]])
