"""A batch's real frames laid end to end, so that no work is spent on padding."""

import torch
from torch import Tensor


class Packing:
    def __init__(self, lengths: Tensor, frames: int) -> None:
        self.lengths = lengths  # (B,)
        self.is_real = torch.arange(frames, device=lengths.device) < lengths[:, None]  # (B, T)
        self._places = self.is_real.flatten().nonzero()[:, 0]  # (N,)
        self.rows = self._places // frames  # (N,): the utterance that each frame belongs to

    def pack(self, padded: Tensor) -> Tensor:  # (B, T, …) → (N, …)
        return padded.flatten(0, 1).index_select(0, self._places)

    def unpack(self, packed: Tensor) -> Tensor:  # (N, D) → (B, T, D), zero on padding
        padded = packed.new_zeros(self.is_real.numel(), packed.size(1))
        return padded.index_copy_(0, self._places, packed).unflatten(0, self.is_real.shape)
