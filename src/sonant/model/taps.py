"""Taps: the named outputs of the frontend and each encoder layer, which heads read."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sonant.utils.devices import beside


@dataclass(frozen=True)
class Tap:
    width: int
    stride: int
    """Frontend frames to each of its own: T of those give ⌈T / stride⌉."""
    is_scores: bool = False
    """Whether it is already a head's outputs, as an architecture file's last layer is."""


@dataclass(frozen=True)
class Frames:
    """What a tap holds for one batch."""

    values: Tensor  # (B, T, D); anything may lie past a length
    lengths: Tensor  # (B,), on the host

    @classmethod
    def from_single(cls, values: Tensor) -> "Frames":  # (T, D)
        """One utterance."""
        return cls(values[None], torch.full([1], values.size(0), dtype=torch.long))

    def is_real(self) -> Tensor:  # (B, T), False on padding
        frames = torch.arange(self.values.size(1), device=self.values.device)
        return frames < beside(self.lengths, self.values)[:, None]

    def map(self, layer: Callable[[Tensor], Tensor]) -> "Frames":
        return Frames(layer(self.values), self.lengths)

    def masked_values(self) -> Tensor:  # (B, T, D), 0 on padding
        return self.values.where(self.is_real()[..., None], 0)


Taps = dict[str, Frames]
