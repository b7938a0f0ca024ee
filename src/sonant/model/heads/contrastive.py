"""Telling each hidden frame from other hidden frames of its utterance (Talnikar et al., 2021)."""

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

_NUM_EXCLUDED = 3  # A frame, and its two neighbours among the hidden ones.
_COLLAPSE_COSINE, _COLLAPSE_PATIENCE = (
    0.995,
    50,
)  # A mean cosine, and the batches in a row that must have it.
_IDLE_PATIENCE = 10


class ContrastiveSettings(HeadSettings):
    """Tells each hidden frame from the others of its utterance, with no transcript."""

    kind: str = "contrastive"
    extra_losses: ClassVar[tuple[str, ...]] = ("penalty",)
    extra_metrics: ClassVar = {"accuracy": ACCURACY}
    needs_masks: ClassVar[bool] = True

    width: PositiveInt = 256
    """In which the context and the frontend's frames are compared."""
    negatives: int = Field(default=100, ge=1, le=10_000)
    """The most frames that each is told from."""
    temperature: PositiveFloat = 0.1

    def build(self, context: HeadContext) -> Head:
        if (
            context.taps[self.tap].stride != context.taps["encoder"].stride
            or self.tap == "frontend"
        ):
            reason = "it must be a layer with the encoder's frames. Name a higher one."
            raise SettingError(("model", "heads", context.name, "tap"), reason)
        return ContrastiveHead(self, context)


def sample_negatives(
    counts: Tensor, most: int, seeds: Sequence[int] = ()
) -> tuple[Tensor, Tensor]:  # (B, M, K) each
    """For each of each row's hidden frames: places among those, drawn with replacement, and whether
    each counts. A row has no more negatives than hidden frames."""
    own = torch.arange(max(int(counts.max()), 1))[:, None]
    shape = len(counts), len(own), (size := min(most, len(own)))
    shares = rand_per_row(shape, seeds, "negatives", counts, counts.clamp(max=most))
    counts = counts[:, None, None]
    low = (own - 1).clamp(min=0)
    gap = (own + 2).minimum(counts) - low
    drawn = (shares * (counts - gap)).long()
    is_used = (own < counts) & (counts > _NUM_EXCLUDED) & (own[:size, 0] < counts)
    return (drawn + gap * (drawn >= low)).where(is_used, 0), is_used


class ContrastiveHead(Head):
    def __init__(self, settings: ContrastiveSettings, context: HeadContext) -> None:
        super().__init__(settings, context)
        self._settings, self._collapsed_batches, self._idle_batches = settings, 0, 0
        tap, frontend = context.taps[self.tap], context.taps["frontend"]
        self._stack_factor = tap.stride // frontend.stride
        self.norm = nn.Identity() if self.tap == "encoder" else nn.LayerNorm(tap.width)
        self.context = nn.Linear(tap.width, settings.width)
        self.targets = nn.Linear(self._stack_factor * frontend.width, settings.width)

    def loss(self, name: str, taps: Taps, batch: Batch) -> Loss:
        if name != "penalty":
            return self._loss_and_accuracy(taps, batch)[0]
        if not isinstance(frames := taps["frontend"], LearnedFrames):
            reason = "it is for the convolutional frontend. Use that, or leave this out."
            raise SettingError(("losses", f"{self.name}.penalty"), reason)
        counts = taps[MASK_TAP].values.sum(dim=(1, 2))
        return Loss(frames.mean_square * beside(counts, frames.mean_square), int(counts.sum()))

    def metrics(self, taps: Taps, batch: Batch) -> dict[str, Loss]:
        return {"accuracy": self._loss_and_accuracy(taps, batch)[1]}

    def _loss_and_accuracy(self, taps: Taps, batch: Batch) -> tuple[Loss, Loss]:
        """The loss, and the percentage of frames that beat all their negatives."""
        hidden = taps[MASK_TAP].values[..., 0]
        places, is_used = sample_negatives(hidden.sum(dim=1), self._settings.negatives, batch.seeds)
        order = (~hidden).argsort(dim=1, stable=True)[:, : places.size(1), None]
        count, values = int(is_used[..., 0].sum()), taps[self.tap].values
        places, is_used, order = (beside(one, values) for one in (places, is_used, order))

        def chosen(frames: Frames) -> Tensor:  # (B, M, D): the hidden frames come first
            return frames.masked_values().take_along_dim(order, dim=1)

        context = F.normalize(self.context(self.norm(chosen(taps[self.tap]))), dim=2)
        targets = F.normalize(
            self.targets(chosen(stack_frames(taps["frontend"], self._stack_factor))), dim=2
        )
        logits = context @ targets.mT / self._settings.temperature
        own, others = logits.diagonal(dim1=1, dim2=2), logits.gather(2, places)
        others, counted = others.where(is_used, -torch.inf), is_used[..., 0]
        values = torch.cat([own[..., None], others], dim=2).logsumexp(dim=2) - own
        right = Loss(100.0 * (counted & (own > others.amax(dim=2))).sum(dim=1), count)
        likeness = torch.maximum(
            *(_mean_cosine(one.detach(), counted) for one in (context, targets))
        )
        figures: dict[str, float | Tensor] = {
            "accuracy": right.mean(),
            "likeness": likeness,
            "frames": float(count),
        }
        return Loss(values.sum(dim=1), right.count, figures), right

    def after_update(self, figures: Mapping[str, float]) -> None:
        likeness, frames = figures["likeness"], figures["frames"]
        self._collapsed_batches = self._collapsed_batches + 1 if likeness > _COLLAPSE_COSINE else 0
        self._idle_batches = 0 if frames else self._idle_batches + 1
        if self._idle_batches == _IDLE_PATIENCE:
            log.warning(
                "'%s' learns nothing, as too few frames of each utterance are hidden. Raise "
                "model.masking.probability, or use longer recordings.",
                self.name,
            )
        if self._collapsed_batches == _COLLAPSE_PATIENCE:
            log.warning(
                "The representations of '%s' have collapsed: all the frames of an utterance look "
                "alike, so it learns nothing. Lower that task's rate or lengthen its warm-up, and "
                "check that the audio holds speech.",
                self.name,
            )


def _mean_cosine(vectors: Tensor, counted: Tensor) -> Tensor:
    """The mean cosine between two counted frames of one utterance."""
    counts, sums = counted.sum(dim=1), (vectors * counted[..., None]).sum(dim=1)
    return (sums.square().sum() - counts.sum()) / (counts * (counts - 1)).sum().clamp(min=1)
