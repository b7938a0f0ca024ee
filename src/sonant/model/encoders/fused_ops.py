"""Translating encoder layers into the ops of `kernels/encoder_ops`, to be run or recorded.

The kernels are imported only when they are used, since importing numba takes a while.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sonant.corpus.batch import Indices
from sonant.model.encoders import blocks
from sonant.model.encoders.base import Packing

if TYPE_CHECKING:
    from sonant.kernels.encoder_ops import FusedOp


@dataclass
class BatchArrays:
    """The layout of a packed batch, as the kernels read it. `Packing` describes the arrays."""

    offsets: Indices  # (B + 1,)
    rows: Indices  # (N,): the utterance of each frame
    spans: Indices  # (N, 4)
    longest: int
    """The number of frames in the longest utterance."""

    @classmethod
    def of(cls, packing: Packing) -> Self:
        """Return the arrays of a packing."""
        rows = packing.batch_index.numpy()
        return cls(packing.offsets, rows, packing.spans, packing.is_real.size(1))

    @classmethod
    def with_room(cls, frames: int, utterances: int, longest: int) -> Self:
        """Return arrays that any batch up to these `sizes` can be copied into."""
        offsets = np.append(0, np.full(utterances, longest))
        return cls(offsets, np.zeros(frames, np.int64), np.zeros((frames, 4), np.int64), longest)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The numbers of frames and of utterances, and the frames of the longest utterance."""
        return len(self.rows), len(self.offsets) - 1, self.longest

    def key_bounds(self, left_context: int) -> Indices:  # (N, 2)
        """Return the range of frames that each frame may attend to."""
        start, chunk_start, chunk_end, _ = self.spans.T
        return np.stack([np.maximum(start, chunk_start - left_context), chunk_end], axis=1)


def block_ops(
    block: blocks.EncoderBlock, batch: BatchArrays, scales: Sequence[NDArray[np.float32]]
) -> list["FusedOp"]:
    """Return the chain of ops that computes a layer. `scales` has each branch's dropout factors."""
    from sonant.kernels import encoder_ops as ops

    def norm_ops(norm: nn.Module) -> list[ops.FusedOp]:
        is_norm = isinstance(norm, nn.LayerNorm)
        return [ops.LayerNormOp(list(norm.parameters()))] if is_norm else []

    chain: list[ops.FusedOp] = []
    if block.mean_norm:
        chain.append(ops.MeanNormOp([block.mean_norm.gain], batch.offsets))
    for branch, factors in zip(block.branches, scales, strict=True):
        norm, first, last = branch.norm, branch.expand, branch.project
        expand = ops.ExpandOp([norm.weight, norm.bias, first.weight, first.bias])
        chain.append(expand)
        if isinstance(branch, blocks.ConvModule):
            conv = ops.DepthwiseConvOp([branch.kernel], branch.left_context, batch.spans)
            chain += [conv, *norm_ops(branch.inner_norm)]
        elif isinstance(branch, blocks.SelfAttention):
            num_positions = batch.longest if branch.rotary else 0
            table = _rotary_table(num_positions, last.out_features // branch.heads)
            bounds = batch.key_bounds(branch.left_context)
            chain.append(ops.AttentionOp([], batch.offsets, branch.heads, bounds, table))
        parameters = [last.weight, last.bias]
        chain.append(ops.ProjectOp(parameters, expand, factors, batch.rows, branch.has_silu))
    return chain + norm_ops(block.norm)


class RecordedBlocks:
    """A recording of some layers' kernel calls, with the arrays that tell it about each batch."""

    def __init__(self, layers: Sequence[blocks.EncoderBlock], width: int, *room: int) -> None:
        """`room` is the largest `BatchArrays.sizes` that it can run."""
        from sonant.kernels.encoder_ops import AttentionOp
        from sonant.kernels.encoder_recording import RecordedLayers

        self.room, self._batch = room, BatchArrays.with_room(*room)
        self._branches = [branch for block in layers for branch in block.branches]
        self._conditions = self._current_conditions()
        shape = self._batch.sizes[1], width
        self._scales = {b: np.full(shape, b.scale, np.float32) for b in self._branches}
        chains = [block_ops(x, self._batch, [self._scales[b] for b in x.branches]) for x in layers]
        self._layers = RecordedLayers(chains, room[0], width)

        attending = [b for b in self._branches if isinstance(b, blocks.SelfAttention)]
        bounds = [op.bounds for chain in chains for op in chain if isinstance(op, AttentionOp)]
        self._key_bounds = list(zip(attending, bounds, strict=True))
        modules = [module for block in layers for module in block.modules()]
        owners = [module._parameters for module in modules]
        places = {id(owner[name]): (owner, name) for owner in owners for name in owner}
        self._parameter_places = [places[id(param)] for param in self._layers.parameters]

    @property
    def is_in_use(self) -> bool:
        """Whether it still holds the activations of an earlier batch."""
        return self._layers.is_in_use

    def suits(self, batch: BatchArrays) -> bool:
        """Return whether the batch fits, and nothing that was recorded has changed since."""
        parameters = [owner[name] for owner, name in self._parameter_places]
        return (
            all(map(operator.le, batch.sizes, self.room))
            and self._conditions == self._current_conditions()
            and all(map(operator.is_, parameters, self._layers.parameters))
            and not self._layers.have_parameters_moved()
        )

    def __call__(self, x: Tensor, packing: Packing, batch: BatchArrays) -> list[Tensor]:
        """Return the output of every layer."""
        frames, utterances, _ = batch.sizes
        self._batch.offsets[: utterances + 1] = batch.offsets
        self._batch.rows[:frames], self._batch.spans[:frames] = batch.rows, batch.spans
        for attention, bounds in self._key_bounds:
            bounds[:frames] = batch.key_bounds(attention.left_context)
        for branch, scales in self._scales.items():
            if branch.is_dropping:
                scales[:utterances] = branch.dropout_scales(x, packing).numpy()
        return self._layers(x, utterances)

    def _current_conditions(self) -> tuple[object, ...]:
        is_dropping = [branch.is_dropping for branch in self._branches]
        return torch.get_num_threads(), torch.is_autocast_enabled("cpu"), is_dropping


@lru_cache(maxsize=1)
def _rotary_table(num_positions: int, head_dim: int) -> NDArray[np.float32]:
    angles = blocks.rotary_angles(torch.arange(num_positions), head_dim, torch.float32)
    return torch.cat([angles.cos(), angles.sin()], dim=1).numpy()
