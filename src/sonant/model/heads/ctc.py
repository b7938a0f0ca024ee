"""The CTC head: connectionist temporal classification (Graves et al., 2006)."""

import math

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
    """A linear output layer that is trained with connectionist temporal classification (CTC)."""

    kind: str = "ctc"
    extra_losses = ("smoothing",)

    @property
    def role(self) -> SearchRole:
        return "ctc"

    def num_outputs(self, tokenizer: Tokenizer) -> int:
        return len(tokenizer) + 1

    def build(self, context: HeadContext) -> "CtcHead":
        return CtcHead(self, context)


class CtcHead(FrameHead):
    """Predicts a token or the blank for each frame.

    Its auxiliary `smoothing` loss is each frame's KL divergence from the uniform distribution.
    """

    @property
    def blank(self) -> int:
        """The blank's id, which follows those of the tokens."""
        return len(self.units)

    def init_weights(self) -> None:
        """Start with about half of every frame's probability on the blank.

        All silent frames look alike, so a random output layer favours one token for all of them.
        If that is a letter, training can settle on alignments that write it in the pauses.
        """
        if isinstance(self.output, nn.Linear):
            self.output.bias.data[self.blank] += math.log(max(len(self.units), 1))

    def forward(self, taps: Taps) -> Tensor:
        """Compute the log-probabilities, (B, T, V + 1)."""
        return self.logits(taps).log_softmax(dim=-1)

    def min_frames(self, target: NDArray[np.int32]) -> int:
        """Each token needs a frame, and so does the blank between two equal tokens."""
        return len(target) + int((target[1:] == target[:-1]).sum())

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        log_probs, frames = self(taps), taps[self.tap]
        targets = self.batch_targets(taps, batch)
        target_lengths = torch.tensor([len(target) for target in targets])
        if name == "smoothing":
            divergence = (log_probs.exp() * (log_probs + math.log(self.blank + 1))).sum(dim=-1)
            losses = divergence.masked_fill(~frames.is_real(), 0).sum(dim=1)
        else:
            ids = torch.from_numpy(np.concatenate(targets)).long()
            losses = ctc_loss(log_probs, frames.lengths, ids, target_lengths, self.blank)
        return self.normalize_loss(losses, frames.lengths, target_lengths)

    def scorer(self, taps: Taps) -> FrameScores:
        rows = zip(self(taps).numpy(force=True), taps[self.tap].lengths.tolist(), strict=True)
        return FrameScores([Emissions(log_probs[:length]) for log_probs, length in rows])

    def export(self) -> HeadExport:
        return HeadExport("ctc", "log_probs", self, {"blank": self.blank})

    def heatmap_labels(self) -> tuple[str, list[str]]:
        names = [token.strip() or "(space)" for token in self.units.tokens]
        return "CTC posteriors", [*names, "(blank)"]
