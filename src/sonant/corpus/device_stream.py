"""A stream for a GPU: loaders only read, pad and pin, and the device does the arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sonant.audio.augment import Places, Rereading
from sonant.audio.features import LogMel
from sonant.corpus.batching import pad
from sonant.corpus.cache import Example
from sonant.corpus.stream import Chances, Stream
from sonant.devices import beside, pinned, send


class DeviceStream(Stream):
    """It gives the batches that a `Stream` would. Every augmentation must be a `Rereading`."""

    def __init__(self, device: torch.device, mel: LogMel | None, *given: Any, **more: Any) -> None:
        """With `mel`, the examples have audio, and their features are yet to be made."""
        super().__init__(*given, **more)
        self._device, self._mel = device, mel

    def _gather(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        rows = [
            one.audio().samples[:, None] if self._mel and one.audio else one.features()
            for one in examples
        ]
        inputs, lengths = pad(rows)
        return pinned(inputs, self._device), lengths

    def _finish(
        self,
        examples: Sequence[Example],
        gathered: tuple[Tensor, Tensor],
        chances: Chances,
        rngs: Sequence[np.random.Generator],
    ) -> tuple[Tensor, Tensor]:
        inputs, lengths = send(gathered[0], self._device), gathered[1]
        if self._mel:
            lengths = lengths // self._mel.hop + 1
            is_real = beside(torch.arange(int(lengths.max())) < lengths[:, None], inputs)
            inputs = self._mel.of_batch(inputs[..., 0], is_real[..., None])
        for augmentation, probability in chances:
            assert isinstance(augmentation, Rereading)
            places = []
            for example, length, rng in zip(examples, lengths.tolist(), rngs, strict=True):
                own = Places(np.arange(float(length)), np.arange(float(inputs.size(2))))
                if rng.random() < probability:
                    drawn = augmentation.places((length, inputs.size(2)), self._axes, rng)
                    own = drawn if len(drawn.rows) >= example.min_frames else own
                places.append(own)
            inputs, lengths = reread(inputs, places)
        return inputs, lengths


def reread(inputs: Tensor, places: Sequence[Places]) -> tuple[Tensor, Tensor]:  # (B, T, F), (B,)
    lengths = torch.tensor([len(one.rows) for one in places])
    rows = np.full((len(places), int(lengths.max())), -1.0)
    for row, own in zip(rows, places, strict=True):
        row[: len(own.rows)] = own.rows
    columns = np.stack([one.columns for one in places])
    for axis, wanted in ((1, rows[:, :, None]), (2, columns[:, None, :])):
        below = wanted.clip(min=0).astype(np.int64)
        above, share = (below + 1).clip(max=inputs.size(axis) - 1), (wanted - below).astype("f4")
        lower, upper, weight = (beside(torch.from_numpy(x), inputs) for x in (below, above, share))
        between = inputs.take_along_dim(lower, axis).lerp(
            inputs.take_along_dim(upper, axis), weight
        )
        inputs = between.where(weight >= 0, 0)
    return inputs, lengths
