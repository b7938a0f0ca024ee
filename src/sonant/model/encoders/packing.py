"""A batch's real frames laid end to end, so that no work is spent on padding."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sonant.devices import beside
from sonant.model.taps import Frames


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
    def edges(self) -> NDArray[np.int64]:  # (B + 1,)
        """Where each utterance starts, and where the last ends."""
        return np.append(0, self.lengths.numpy().cumsum())

    @cached_property
    def spans(self) -> NDArray[np.int64]:  # (N, 4)
        """Where each frame's utterance and chunk start, and where its chunk and utterance end."""
        rows = self.rows.numpy()
        start, end = self.edges[rows], self.edges[rows + 1]
        if not self.chunk:
            return np.stack([start, start, end, end], axis=1)
        own = start + (np.arange(len(rows)) - start) // self.chunk * self.chunk
        return np.stack([start, own, np.minimum(own + self.chunk, end), end], axis=1)

    def visible(self, history: int) -> Tensor:  # (B, 1, T or 1, T)
        """Which frames each can attend to: those of its chunk, and `history` before that."""
        if not self.chunk:
            return self.is_real[:, None, None]
        times = torch.arange(self.is_real.size(1), device=self.is_real.device)
        places = times - (times - times % self.chunk)[:, None]  # From the start of the chunk.
        is_near = (places >= -history) & (places < self.chunk)
        return (is_near & (self.is_real[:, None] | ~self.is_real[..., None]))[:, None]


class PackedFrames(Frames):
    """They are unpacked only if they are read, which most layers' never are."""

    def __init__(self, packed: Tensor, packing: Packing) -> None:
        vars(self).update(lengths=packing.lengths, _packed=packed, _packing=packing)

    _packed: Tensor
    _packing: Packing

    @cached_property
    def values(self) -> Tensor:
        with torch.set_grad_enabled(self._packed.requires_grad):
            return self._packing.unpack(self._packed)
