"""The CTC head: connectionist temporal classification (Graves et al., 2006)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from sonant.corpus.batch import Batch
from sonant.kernels.losses.crf_loss import crf_loss
from sonant.kernels.losses.ctc_loss import ctc_loss
from sonant.model.heads.base import FrameHead, FrameHeadSettings, HeadContext, HeadExport, Loss
from sonant.model.heads.crf import MAX_TOKENS, CrfLayer
from sonant.model.taps import Taps
from sonant.search.scorers import Emissions, FrameScores, SearchRole
from sonant.text.tokenizer import Tokenizer
from sonant.utils.settings import RawConfig


class CtcSettings(FrameHeadSettings):
    """A linear output layer that is trained with connectionist temporal classification (CTC)."""

    kind: str = "ctc"
    extra_losses = ("smoothing",)

    crf_weight: float = Field(default=0.0, ge=0, lt=1)
    """The share of its loss that is CTC-CRF, which trains the scores that are searched with an LM.
    The plan sets it for a main head that is trained from scratch on a large vocabulary."""
    crf_start: float = Field(default=0.0, ge=0, lt=1)
    """The share of the run that passes before the CTC-CRF loss, which is slower, comes in."""

    @property
    def role(self) -> SearchRole:
        return "ctc"

    @property
    def further_roles(self) -> tuple[SearchRole, ...]:
        return ("crf",) if self.crf_weight else ()

    def lm_decoding_defaults(self, num_tokens: int) -> RawConfig:
        # With room to spare, since adapting may add tokens.
        return {"crf_weight": 0.75, "crf_start": 0.3} if num_tokens <= 0.8 * MAX_TOKENS else {}

    def num_outputs(self, tokenizer: Tokenizer) -> int:
        return len(tokenizer) + 1

    def build(self, context: HeadContext) -> "CtcHead":
        return CtcHead(self, context)


class CtcHead(FrameHead):
    """Predicts a token or the blank for each frame.

    Its auxiliary `smoothing` loss is each frame's KL divergence from the uniform distribution.

    With a `crf_weight`, it has a second set of scores, for a search that has an LM. They are
    trained together with a trigram of the tokens (CTC-CRF), and so need not learn which sequences
    of tokens are likely. That is the LM's job, and a head that does it too overfits.
    """

    def __init__(self, settings: CtcSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self._crf_weight, self._crf_start = settings.crf_weight, settings.crf_start
        self.crf = None
        if settings.crf_weight:
            self.crf = CrfLayer(context.taps[self.tap].width, len(self.units), context.name)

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

    def fit_statistics(self, targets: Sequence[NDArray[np.int32]]) -> None:
        if self.crf:
            self.crf.fit(targets)

    def forward(self, taps: Taps) -> Tensor:
        """Compute the log-probabilities, (B, T, V + 1)."""
        return self.logits(taps).log_softmax(dim=-1)

    def min_frames(self, target: NDArray[np.int32]) -> int:
        """Each token needs a frame, and so does the blank between two equal tokens."""
        return len(target) + int((target[1:] == target[:-1]).sum())

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        clock = batch.clocks.run if batch.clocks and self.training and not name else None
        has_crf = clock is not None and clock.update > self._crf_start * clock.total
        (log_probs, crf_log_probs), frames = self._both_log_probs(taps, has_crf), taps[self.tap]
        targets = self.batch_targets(taps, batch)
        target_lengths = torch.tensor([len(target) for target in targets])
        if name == "smoothing":
            divergence = (log_probs.exp() * (log_probs + math.log(self.blank + 1))).sum(dim=-1)
            losses = divergence.masked_fill(~frames.is_real(), 0).sum(dim=1)
        else:
            ids = torch.from_numpy(np.concatenate(targets)).long()
            losses = ctc_loss(log_probs, frames.lengths, ids, target_lengths, self.blank)
            if self.crf and crf_log_probs is not None:
                crf = crf_loss(crf_log_probs, frames.lengths, ids, target_lengths, self.crf.trigram)
                losses = (1 - self._crf_weight) * losses + self._crf_weight * crf
        return self.normalize_loss(losses, frames.lengths, target_lengths)

    def scorer(self, taps: Taps) -> FrameScores:
        plain, crf = (x if x is None else x.numpy(force=True) for x in self._both_log_probs(taps))
        assert plain is not None
        return FrameScores(
            [
                Emissions(plain[row, :length], lm_frames=None if crf is None else crf[row, :length])
                for row, length in enumerate(taps[self.tap].lengths.tolist())
            ]
        )

    def _both_log_probs(self, taps: Taps, with_crf: bool = True) -> tuple[Tensor, Tensor | None]:
        """Compute the log-probabilities of CTC and, if it can and is asked to, of CTC-CRF."""
        if not (self.crf and with_crf):
            return self(taps), None
        hidden = self.norm(taps[self.tap].values)
        logits = self.output(hidden)
        return logits.log_softmax(dim=-1), (logits + self.crf(hidden)).log_softmax(dim=-1)

    def export(self) -> HeadExport:
        return HeadExport("ctc", "log_probs", self, {"blank": self.blank})

    def heatmap_labels(self) -> tuple[str, list[str]]:
        names = [token.strip() or "(space)" for token in self.units.tokens]
        return "CTC posteriors", [*names, "(blank)"]
