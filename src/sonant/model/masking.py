"""Hiding spans of the frontend's output behind one learned vector."""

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
"""The tap (B, T, 1), on the host, that says which of the encoder's frames were hidden."""


class MaskingSettings(Settings):
    """Hides spans of the frontend's output, for the contrastive loss."""

    probability: float = Field(default=0.075, gt=0, le=1)
    """The spans for each frame. They may overlap, and with the defaults hide about half."""
    span: int = Field(default=10, ge=1, le=1000)
    """In the encoder's output frames."""


def rand_per_row(
    shape: Sequence[int], seeds: Sequence[int], purpose: str, *sizes: Tensor
) -> Tensor:
    """Uniform numbers. With `seeds`, what a row has within its `sizes` depends on no other row."""
    if not seeds:
        return torch.rand(shape)
    drawn = torch.zeros(shape)
    for row, seed, *own in zip(drawn.numpy(), seeds, *(one.tolist() for one in sizes), strict=True):
        row[tuple(map(slice, own))] = derive_rng(seed, purpose).random(own, "float32")
    return drawn


def sample_span_mask(
    lengths: Tensor, frames: int, probability: float, span: int, seeds: Sequence[int] = ()
) -> Tensor:  # (B, T)
    """⌊probability · length⌋ spans for each row, around different centres, and none on padding."""
    is_real = torch.arange(frames) < lengths[:, None]
    ranks = (
        rand_per_row(is_real.shape, seeds, "spans", lengths).where(is_real, 2).argsort().argsort()
    )
    centres = (ranks < (probability * lengths[:, None] + 1e-4).floor()).float()
    return is_real & F.max_pool1d(F.pad(centres, ((span - 1) // 2, span // 2)), span, 1).bool()


class SpanMasking(nn.Module):
    def __init__(self, settings: MaskingSettings, width: int, stride: int) -> None:
        """`stride` of the frontend's frames make one of the encoder's."""
        super().__init__()
        self._span, self._stride = settings.span, stride
        self.vector = nn.Parameter(torch.rand(width))

    def forward(
        self, features: Frames, probability: float, seeds: Sequence[int] = ()
    ) -> tuple[Frames, Frames]:
        """What the encoder is to read, and the tap."""
        count, lengths = features.values.size(1), -(-features.lengths // self._stride)
        hidden = sample_span_mask(
            lengths, -(-count // self._stride), probability, self._span, seeds
        )[..., None]
        each = hidden.repeat_interleave(self._stride, dim=1)[:, :count]
        masked = torch.where(beside(each, features.values), self.vector, features.values)
        return Frames(masked, features.lengths), Frames(hidden, lengths)
