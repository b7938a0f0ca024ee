"""The self-supervised contrastive (InfoNCE) loss of masked CPC and wav2vec 2.0.

The encoder's output at each masked frame must pick out that frame's unmasked features, among those
of other masked frames of the same utterance (Talnikar et al., 2021).
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.corpus.batch import Batch
from sonant.model.encoders.subsampling import stack_frames
from sonant.model.frontends.waveform import LearnedFrames
from sonant.model.heads.base import ACCURACY, Head, HeadContext, HeadSettings, Loss
from sonant.model.masking import MASK_TAP, rand_per_row
from sonant.model.taps import Frames, Taps
from sonant.utils.console import log
from sonant.utils.devices import beside
from sonant.utils.settings import SettingError

_NUM_EXCLUDED = 3  # A frame and the masked frames before and after it are never its negatives.
_COLLAPSE_COSINE = 0.995  # Above this mean cosine similarity, the representations have collapsed.
_COLLAPSE_PATIENCE = 50  # The collapsed batches in a row that bring a warning.
_IDLE_PATIENCE = 10  # The batches in a row without a usable masked frame that bring a warning.


class ContrastiveSettings(HeadSettings):
    """Self-supervised contrastive learning on masked frames, which needs no transcripts."""

    kind: str = "contrastive"
    extra_losses = ("penalty",)
    extra_metrics: ClassVar = {"accuracy": ACCURACY}
    needs_masks = True

    width: PositiveInt = 256
    """The dimension in which the encoder's outputs are compared with the frontend's."""
    negatives: int = Field(default=100, ge=1, le=10_000)
    """The most negative samples (distractors) for each masked frame."""
    temperature: PositiveFloat = 0.1
    """The cosine similarities are divided by this before the softmax."""

    def build(self, context: HeadContext) -> Head:
        taps = context.taps
        if self.tap == "frontend" or taps[self.tap].stride != taps["encoder"].stride:
            reason = "it must be a layer with the encoder's frame rate. Name a higher one."
            raise SettingError(("model", "heads", context.name, "tap"), reason)
        return ContrastiveHead(self, context)


def sample_negatives(
    num_masked: Tensor, max_negatives: int, seeds: Sequence[int] = ()
) -> tuple[Tensor, Tensor]:
    """Draw K negatives, with replacement, for each of an utterance's M masked frames.

    Return their indices among the masked frames, and whether each is used, both (B, M, K).
    An utterance uses no more negatives than it has masked frames, which `num_masked` (B,) counts.
    """
    positives = torch.arange(max(int(num_masked.max()), 1))[:, None]  # (M, 1)
    num_negatives = min(max_negatives, len(positives))
    shape = len(num_masked), len(positives), num_negatives
    uniform = rand_per_row(
        shape, seeds, "negatives", num_masked, num_masked.clamp(max=max_negatives)
    )
    count = num_masked[:, None, None]
    gap_start = (positives - 1).clamp(min=0)  # The draw skips the frame and its neighbours.
    gap_size = (positives + 2).minimum(count) - gap_start
    drawn = (uniform * (count - gap_size)).long()
    is_used = (positives < count) & (count > _NUM_EXCLUDED) & (torch.arange(num_negatives) < count)
    return (drawn + gap_size * (drawn >= gap_start)).where(is_used, 0), is_used


class ContrastiveHead(Head):
    """Computes the contrastive loss, and warns if it collapses or has nothing to learn from.

    Its auxiliary `penalty` loss is wav2vec 2.0's L2 penalty on a convolutional frontend's output.
    """

    def __init__(self, settings: ContrastiveSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self._settings = settings
        self._collapsed_batches = self._idle_batches = 0
        tap, frontend = context.taps[self.tap], context.taps["frontend"]
        self._stack_factor = tap.stride // frontend.stride
        self.norm = nn.Identity() if self.tap == "encoder" else nn.LayerNorm(tap.width)
        self.context = nn.Linear(tap.width, settings.width)
        self.targets = nn.Linear(self._stack_factor * frontend.width, settings.width)

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        if name != "penalty":
            return self._loss_and_accuracy(taps, batch)[0]
        frames = taps["frontend"]
        if not isinstance(frames, LearnedFrames):
            reason = "it is for the convolutional frontend. Use that, or leave this out."
            raise SettingError(("losses", f"{self.name}.penalty"), reason)
        counts = taps[MASK_TAP].values.sum(dim=(1, 2))
        return Loss(frames.mean_square * beside(counts, frames.mean_square), int(counts.sum()))

    def metrics(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        return {"accuracy": self._loss_and_accuracy(taps, batch)[1]}

    def _loss_and_accuracy(self, taps: Taps, batch: Batch) -> tuple[Loss, Loss]:
        """Compute the loss, and the percentage of masked frames that beat all their negatives."""
        encoded, is_masked = taps[self.tap], taps[MASK_TAP].values[..., 0]
        num_masked = is_masked.sum(dim=1)
        negatives, is_used = sample_negatives(num_masked, self._settings.negatives, batch.seeds)
        masked_first = (~is_masked).argsort(dim=1, stable=True)[:, : negatives.size(1), None]
        count = int(is_used[..., 0].sum())
        negatives, is_used = beside(negatives, encoded.values), beside(is_used, encoded.values)
        masked_first, is_counted = beside(masked_first, encoded.values), is_used[..., 0]

        def masked_frames(frames: Frames) -> Tensor:  # (B, M, D)
            return frames.masked_values().take_along_dim(masked_first, dim=1)

        context = F.normalize(self.context(self.norm(masked_frames(encoded))), dim=2)
        features = stack_frames(taps["frontend"], self._stack_factor)
        targets = F.normalize(self.targets(masked_frames(features)), dim=2)
        logits = context @ targets.mT / self._settings.temperature  # (B, M, M)
        positive = logits.diagonal(dim1=1, dim2=2)
        negative = logits.gather(2, negatives).where(is_used, -torch.inf)
        losses = torch.cat([positive[..., None], negative], dim=2).logsumexp(dim=2) - positive
        accuracy = Loss(100.0 * (is_counted & (positive > negative.amax(dim=2))).sum(dim=1), count)
        cosines = (_mean_cosine(vectors.detach(), is_counted) for vectors in (context, targets))
        figures = {"accuracy": accuracy.mean(), "likeness": torch.maximum(*cosines)}
        return Loss(losses.sum(dim=1), count, {**figures, "frames": float(count)}), accuracy

    def after_update(self, figures: Mapping[str, float]) -> None:
        likeness, frames = figures["likeness"], figures["frames"]
        self._collapsed_batches = self._collapsed_batches + 1 if likeness > _COLLAPSE_COSINE else 0
        self._idle_batches = 0 if frames else self._idle_batches + 1
        if self._idle_batches == _IDLE_PATIENCE:
            log.warning(
                "'%s' learns nothing, as too few frames of each utterance are masked. Raise "
                "model.masking.probability, or use longer recordings.",
                self.name,
            )
        if self._collapsed_batches == _COLLAPSE_PATIENCE:
            log.warning(
                "The representations of '%s' have collapsed: all the frames of an utterance look "
                "alike, so it learns nothing. Lower that task's learning rate or lengthen its "
                "warm-up, and check that the audio holds speech.",
                self.name,
            )


def _mean_cosine(vectors: Tensor, is_counted: Tensor) -> Tensor:
    """Return the mean cosine between two counted unit vectors, (B, M, D), of one utterance."""
    counts, sums = is_counted.sum(dim=1), (vectors * is_counted[..., None]).sum(dim=1)
    return (sums.square().sum() - counts.sum()) / (counts * (counts - 1)).sum().clamp(min=1)
