"""Taps: the named outputs of the frontend and of each encoder layer, which the heads read."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sonant.utils.devices import beside


@dataclass(frozen=True)
class Tap:
    """The shape of one layer's output."""

    width: int
    stride: int
    """The subsampling factor: T frames of features give ⌈T / stride⌉ frames here."""
    is_scores: bool = False
    """Whether it holds a head's logits already, as the last layer of a wav2letter `.arch` does."""


@dataclass(frozen=True)
class Frames:
    """A padded batch of frame sequences, with their lengths."""

    values: Tensor  # (B, T, D); the padding may hold anything, even NaN
    lengths: Tensor  # (B,), always on the CPU

    @classmethod
    def from_single(cls, values: Tensor) -> "Frames":  # (T, D)
        """Make a batch of one utterance."""
        return cls(values[None], torch.full([1], values.size(0), dtype=torch.long))

    def is_real(self) -> Tensor:
        """Return a mask, (B, T), which is True on real frames and False on padding."""
        frames = torch.arange(self.values.size(1), device=self.values.device)
        return frames < beside(self.lengths, self.values)[:, None]

    def map(self, layer: Callable[[Tensor], Tensor]) -> "Frames":
        """Apply a function to the values, and keep the lengths."""
        return Frames(layer(self.values), self.lengths)

    def in_full_precision(self) -> "Frames":
        """Return the frames in float32 if they are in a 16-bit type, and otherwise as they are."""
        return self.map(Tensor.float) if self.values.element_size() == 2 else self

    def masked_values(self) -> Tensor:
        """Return the values, (B, T, D), with zeros in the padding."""
        return self.values.where(self.is_real()[..., None], 0)


Taps = dict[str, Frames]
"""The result of a forward pass, by name: `frontend`, `layerN`, `middle` and `encoder`."""
