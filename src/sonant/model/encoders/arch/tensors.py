"""What flows between an architecture's layers.

The files count axes in column-major order, so their axis 0 is a tensor's last. The axes of time
and batch are followed through every change of shape, so that padding can be kept out of the sums.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sonant.devices import beside
from sonant.model.taps import Frames

_SOME_TIME, _SOME_BATCH = 1_000_003, 1_000_033  # Primes, which no product of other sizes equals.


@dataclass(frozen=True)
class Flow:
    values: Tensor  # Four axes.
    lengths: Tensor  # (B,)
    time: int = 0
    batch: int = 3

    @property
    def sizes(self) -> list[int]:
        return list(self.values.shape[::-1])

    def holding(self, values: Tensor) -> "Flow":
        return replace(self, values=values)

    def is_real(self) -> Tensor:
        """False on padding. It broadcasts against the values."""
        shape = [[1] * 4, [1] * 4]
        shape[0][~self.time] = shape[1][~self.batch] = -1
        frames = torch.arange(self.sizes[self.time], device=self.values.device)
        return frames.view(shape[0]) < beside(self.lengths, frames).view(shape[1])

    def filled(self, value: float = 0.0) -> Tensor:
        return self.values.where(self.is_real(), value)

    def need_features(self, *axes: int) -> None:
        if self.batch in axes or self.time in axes:
            raise ValueError("it acts on an axis that holds time or the batch. Put an RO before it")

    def reordered(self, order: Sequence[int]) -> "Flow":
        values = self.values.permute([3 - axis for axis in reversed(order)])
        return Flow(values, self.lengths, order.index(self.time), order.index(self.batch))

    def viewed(self, wanted: Sequence[int]) -> "Flow":
        """-1 is inferred, and 0 keeps a size."""
        real = {_SOME_TIME: self.sizes[self.time], _SOME_BATCH: self.sizes[self.batch]}
        old = list(map(int, self.sizes))  # In a trace, they are tensors.
        old[self.time], old[self.batch] = real
        new = [size or before for size, before in zip(wanted, old, strict=True)]
        new = [math.prod(old) // -math.prod(new) if size < 0 else size for size in new]
        if math.prod(new) != math.prod(old) or not all(
            one in new and math.prod(new[: new.index(one)]) == math.prod(old[: old.index(one)])
            for one in real
        ):
            raise ValueError("it does not fit, or mixes time or the batch with another axis")
        values = self.values.reshape([real.get(size, size) for size in reversed(new)])
        return Flow(values, self.lengths, *map(new.index, real))

    def frames(self) -> Frames:
        """With every other axis as features."""
        values = self.values.movedim((3 - self.batch, 3 - self.time), (0, 1))
        return Frames(values.flatten(2), self.lengths)

    def through(self, layer: Callable[[Frames], Tensor]) -> "Flow":
        """Apply a layer that reads sequences of the features on axis 0."""
        self.need_features(0)
        if (frames := self.frames()).values.size(2) != self.sizes[0]:
            raise ValueError("it needs all its features on axis 0. Put a V or RO before it")
        frames = replace(frames, values=frames.zeroed())
        return self.holding(
            layer(frames)[:, :, None].movedim((0, 1), (3 - self.batch, 3 - self.time))
        )
