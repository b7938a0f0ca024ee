"""A batch's real frames laid end to end, so that no work is spent on padding."""

from functools import cached_property

import torch
from torch import Tensor

from sonant.devices import beside


class Packing:
    def __init__(self, lengths: Tensor, padded: Tensor, time: int = 1) -> None:
        """`time` is the axis of `padded` that the lengths count along."""
        self.lengths, frames = lengths, padded.size(time)  # (B,)
        self.chunk = 0
        """If not 0, no frame may depend on any past the end of its chunk of this many."""
        is_real = torch.arange(frames) < lengths[:, None]
        self.is_real = beside(is_real, padded)  # (B, T)
        self._places = beside(is_real.flatten().nonzero()[:, 0], padded)  # (N,)
        self.rows = self._places // frames  # (N,): the utterance that each frame belongs to

    def pack(self, padded: Tensor) -> Tensor:  # (B, T, …) → (N, …)
        return padded.flatten(0, 1).index_select(0, self._places)

    def unpack(self, packed: Tensor) -> Tensor:  # (N, D) → (B, T, D), zero on padding
        padded = packed.new_zeros(self.is_real.numel(), packed.size(1))
        return padded.index_copy_(0, self._places, packed).unflatten(0, self.is_real.shape)

    @cached_property
    def chunk_lengths(self) -> Tensor:
        """Of every utterance's chunks, in order."""
        starts = torch.arange(0, self.is_real.size(1), self.chunk)
        sizes = (self.lengths[:, None] - starts).clamp(max=self.chunk)
        return sizes[sizes > 0]

    @cached_property
    def spans(self) -> Tensor:  # (N, 4)
        """Where each frame's utterance and chunk start, and where its chunk and utterance end."""

        def bounds(lengths: Tensor) -> tuple[Tensor, Tensor]:
            ends = lengths.cumsum(0)
            return (ends - lengths).repeat_interleave(lengths), ends.repeat_interleave(lengths)

        start, end = whole = bounds(self.lengths)
        return torch.stack([start, *(bounds(self.chunk_lengths) if self.chunk else whole), end], 1)

    def visible(self, history: int) -> Tensor:  # (B, 1, T or 1, T)
        """Which frames each can attend to: those of its chunk, and `history` before that."""
        if not self.chunk:
            return self.is_real[:, None, None]
        times = torch.arange(self.is_real.size(1), device=self.is_real.device)
        places = times - (times - times % self.chunk)[:, None]  # From the start of the chunk.
        is_near = (places >= -history) & (places < self.chunk)
        return (is_near & (self.is_real[:, None] | ~self.is_real[..., None]))[:, None]
