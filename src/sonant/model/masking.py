"""Span masking hides parts of the input from the encoder, as in wav2vec 2.0.

Spans of the frontend's output are replaced by one learned vector, for a contrastive loss to
predict.
"""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.taps import Frames
from sonant.utils.devices import beside
from sonant.utils.seeds import derive_rng
from sonant.utils.settings import Settings

MASK_TAP = "masked"
"""The name of the tap (B, T, 1), on the CPU, that is True for the encoder's masked frames."""


class MaskingSettings(Settings):
    """Masks spans of the frontend's output, as wav2vec 2.0 does, for the contrastive loss."""

    probability: float = Field(default=0.075, gt=0, le=1)
    """The number of spans per frame. Spans may overlap, and the defaults mask about half of all
    frames."""
    span: int = Field(default=10, ge=1, le=1000)
    """The length of each span, in the encoder's output frames."""


def rand_per_row(
    shape: Sequence[int], seeds: Sequence[int], purpose: str, *sizes: Tensor
) -> Tensor:
    """Return uniform random numbers of this shape.

    With `seeds`, each row is drawn from its own seed and `purpose`, so that it does not depend on
    the rest of the batch. Each of `sizes` (B,) then has the rows' real extent along a further axis,
    beyond which they are zero.
    """
    if not seeds:
        return torch.rand(shape)
    values = torch.zeros(shape)
    rows = zip(values.numpy(), seeds, *(size.tolist() for size in sizes), strict=True)
    for row, seed, *extents in rows:
        row[tuple(map(slice, extents))] = derive_rng(seed, purpose).random(extents, "float32")
    return values


def sample_span_mask(
    lengths: Tensor, frames: int, probability: float, span: int, seeds: Sequence[int] = ()
) -> Tensor:  # (B, T)
    """Return a mask that is True in ⌊probability · length⌋ spans of each row. The spans have
    different centres, and never cover padding."""
    is_real = torch.arange(frames) < lengths[:, None]
    draws = rand_per_row(is_real.shape, seeds, "spans", lengths)
    ranks = draws.where(is_real, 2).argsort().argsort()  # Padding ranks last.
    centres = (ranks < (probability * lengths[:, None] + 1e-4).floor()).float()
    return is_real & F.max_pool1d(F.pad(centres, ((span - 1) // 2, span // 2)), span, 1).bool()


class SpanMasking(nn.Module):
    """Replaces random spans of frames by a learned vector. `stride` is that of the encoder."""

    def __init__(self, settings: MaskingSettings, width: int, stride: int) -> None:
        super().__init__()
        self._span, self._stride = settings.span, stride
        self.vector = nn.Parameter(torch.rand(width))

    def forward(
        self, features: Frames, probability: float, seeds: Sequence[int] = ()
    ) -> tuple[Frames, Frames]:
        """Return the masked features, and the mask at the encoder's frame rate, for `MASK_TAP`."""
        num_frames, stride = features.values.size(1), self._stride
        lengths = -(-features.lengths // stride)
        mask = sample_span_mask(lengths, -(-num_frames // stride), probability, self._span, seeds)
        frame_mask = mask.repeat_interleave(stride, dim=1)[:, :num_frames, None]
        masked = torch.where(beside(frame_mask, features.values), self.vector, features.values)
        return Frames(masked, features.lengths), Frames(mask[..., None], lengths)
