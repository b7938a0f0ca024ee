"""An encoder's layer as one operation of PyTorch's, made of compiled steps, for a CPU.

The model has the plain versions. The frames are packed, (N, D). Between the steps they are NumPy's
arrays, which cost far less to make. Importing this imports numba, which takes a while.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sonant.kernels import LANES
from sonant.kernels.encoder import fused_loops
from sonant.kernels.encoder import fused_loops as attention_loops
from sonant.kernels.encoder import fused_loops as depthwise_loops
from sonant.kernels.encoder import fused_loops as patch_loops
from sonant.kernels.runtime.jit import Array
from sonant.kernels.runtime.matmul import TILE_ROWS, transpose

_BLOCK_FRAMES = 16 * TILE_ROWS  # Frames.
_MIN_PARALLEL_SIZE = 1 << 16  # NumPy starts sooner than PyTorch, but has only one.


def _empty(*shape: int) -> Array:
    """NumPy's own would not start on a line of the cache, and lanes would straddle two."""
    return torch.empty(shape, dtype=torch.float32).numpy()


def _scratch(*shape: int, number: int = 0) -> Array:
    """For each thread to work in. No loop leaves anything here."""
    return _cached_scratch((threading.get_ident(), number), torch.get_num_threads(), *shape)


@lru_cache(maxsize=64)
def _cached_scratch(_: tuple[int, int], *shape: int) -> Array:
    return _empty(*shape)


@lru_cache(maxsize=8)
def _grad_buffers(
    _: int, threads: int, shapes: tuple[tuple[int, ...], ...]
) -> tuple[Array, list[Array]]:
    """One array for each calling thread, and its parts of these shapes for the loops' threads."""
    ends = np.cumsum([0, *(threads * math.prod(shape) for shape in shapes)])
    parts = np.split(whole := _empty(ends[-1]), ends[1:-1])
    return whole, [one.reshape(threads, *shape) for one, shape in zip(parts, shapes, strict=True)]


def _sum_threads(sums: Array, shape: tuple[int, ...]) -> Tensor:
    if sums.size < _MIN_PARALLEL_SIZE:
        return torch.from_numpy(np.add.reduce(sums).reshape(shape))
    return torch.from_numpy(sums).sum(dim=0).view(shape)


def _transposed(weight: Array) -> Array:
    transpose(weight, out := _empty(*weight.shape[::-1]))
    return out


def _partition(frames: int, most: int = _BLOCK_FRAMES) -> tuple[int, int]:
    """The count, and a size that gives each thread as many blocks."""
    threads = torch.get_num_threads()
    count = threads * -(-frames // (threads * most))
    return frames, TILE_ROWS * -(-frames // (TILE_ROWS * count))


@dataclass
class FusedOp:
    """Both of its methods are also given its parameters, as matrices."""

    parameters: Sequence[Tensor]

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        """Its output, and a note for `backward`."""
        raise NotImplementedError

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        """The gradient of `x`. Each thread adds those of the parameters to its own `sums`."""
        raise NotImplementedError


_NOTHING_SAVED = np.empty(0, np.float32)


class LayerNormOp(FusedOp):
    """layer_norm(x)"""

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        moments, out = _empty(len(x), 2), _empty(*x.shape)
        fused_loops.layer_norm(*_partition(len(x)), x, *own, moments, out)
        return out, moments

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        to_x = _empty(*x.shape)
        fused_loops.layer_norm_backward(*_partition(len(x)), x, own[0], note, to_out, to_x, *sums)
        return to_x


class ExpandOp(FusedOp):
    """linear(layer_norm(x)), which begins a residual branch."""

    residual: list[Array]
    """What goes straight to the branch's end, or comes straight back from it."""

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        (gain, shift, weight, bias), self.residual = own, [x]
        moments, out, room = (
            _empty(len(x), 2),
            _empty(len(x), len(weight)),
            _scratch(_BLOCK_FRAMES, gain.size),
        )
        given = x, gain, shift, _transposed(weight), bias
        fused_loops.expand(*_partition(len(x)), *given, moments, out, room)
        return out, moments

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        given, to_x = (x, *own[:3], note, to_out, self.residual.pop()), _empty(*x.shape)
        fused_loops.expand_backward(*_partition(len(x)), *given, to_x, *sums)
        return to_x


@dataclass
class ProjectOp(FusedOp):
    """bypass + kept[rows] · linear(x), after a SiLU if it activates, which ends the branch."""

    expand_op: ExpandOp
    dropout_scales: Array  # (B, D)
    rows: Array  # (N,)
    has_silu: bool

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        (weight, bias), bypass = own, self.expand_op.residual.pop()
        given = x, _transposed(weight), bias, bypass, self.dropout_scales, self.rows, self.has_silu
        out = _empty(*bypass.shape)
        fused_loops.project(*_partition(len(x)), *given, out, _scratch(_BLOCK_FRAMES, x.shape[1]))
        return out, _NOTHING_SAVED

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        self.expand_op.residual = [to_out]
        given, to_x = (
            (x, own[0], self.dropout_scales, self.rows, self.has_silu, to_out),
            _empty(*x.shape),
        )
        room = _scratch(_BLOCK_FRAMES, sum(own[0].shape))
        fused_loops.project_backward(*_partition(len(x)), *given, to_x, *sums, room)
        return to_x


@dataclass
class DepthwiseConvOp(FusedOp):
    """depthwise_conv(glu(x))"""

    left_context: int
    spans: Array
    """As `Packing` gives them."""

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        size, width = own[0].shape
        given, out = (x, *own, self.spans[:, ::2], self.left_context), _empty(len(x), width)
        depthwise_loops.glu_conv(
            *_partition(len(x)), *given, out, _scratch(_BLOCK_FRAMES + size, width)
        )
        return out, _NOTHING_SAVED

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        (size, width), to_x = own[0].shape, _empty(*x.shape)
        given = x, own[0][::-1].copy(), self.spans[:, 1::2], size - 1 - self.left_context, to_out
        depthwise_loops.glu_conv_backward(
            *_partition(len(x)), *given, to_x, *sums, _scratch(_BLOCK_FRAMES, width)
        )
        return to_x


@dataclass
class AttentionOp(FusedOp):
    """Self-attention, from the queries, keys and values side by side."""

    offsets: Array  # (B + 1,): of the utterances, after a 0
    heads: int
    bounds: Array  # (N, 2): the range of frames that each can see
    rotary_table: Array  # (T or 0, D / H): the cosines and sines of rotary positions

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        out = _empty(len(x), x.shape[1] // 3)
        attention_loops.attention(
            *self._loop_args(x), self._split_heads(out), *self._scratch_buffers(x, 3, 2)
        )
        return out, _NOTHING_SAVED

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        to_x = _empty(*x.shape)
        gradients = self._split_heads(to_out), self._split_heads(to_x, 3)
        attention_loops.attention_backward(
            *self._loop_args(x), *gradients, *self._scratch_buffers(x, 6, 4)
        )
        return to_x

    def _loop_args(self, x: Array) -> tuple[Any, ...]:
        count = (len(self.offsets) - 1) * self.heads
        return count, 1, self._split_heads(x, 3), self.offsets, self.bounds, self.rotary_table

    def _split_heads(self, x: Array, *parts: int) -> Array:
        return x.reshape(len(x), *parts, self.heads, -1)

    def _scratch_buffers(self, x: Array, tall: int, wide: int) -> list[Array]:
        size, frames = x.shape[1] // (3 * self.heads), int(np.diff(self.offsets).max())
        columns = frames + -frames % (2 * LANES) + LANES  # Rows a power of two apart would collide.
        shapes = (tall, frames, size + -size % LANES), (wide, max(size, 8 * TILE_ROWS), columns)
        return [_empty(torch.get_num_threads(), *shape) for shape in shapes]


@dataclass
class PatchEmbedOp(FusedOp):
    """linear(relu(linear(patch)) for each patch of a window). The input gets no gradient."""

    starts: Array  # (N,): the row of the input where each window begins

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        (filters, bias, weight, last_bias), count = own, len(self.starts)
        hidden, out = _empty(count, weight.shape[1]), _empty(count, len(weight))
        given = x, self.starts, _transposed(filters), bias, _transposed(weight), last_bias
        patch_loops.patch_embed(
            *_partition(count, _BLOCK_FRAMES // 2), *given, hidden, out, self._patch_scratch(own)
        )
        return out, hidden

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        given = x, self.starts, own[2], note, to_out, *sums
        rooms = self._patch_scratch(own), _scratch(_BLOCK_FRAMES // 2, note.shape[1], number=1)
        patch_loops.patch_embed_backward(*_partition(len(note), _BLOCK_FRAMES // 2), *given, *rooms)

    def _patch_scratch(self, own: list[Array]) -> Array:
        channels, inputs = own[0].shape
        return _scratch(_BLOCK_FRAMES // 2 * own[2].shape[1] // channels, inputs)


def run_fused(steps: Sequence[FusedOp], x: Tensor) -> Tensor:
    return _FusedFunction.apply(steps, x, *(one for step in steps for one in step.parameters))


def _split_by_op(steps: Sequence[FusedOp], arrays: list[Array]) -> list[list[Array]]:
    left = iter(arrays)
    return [list(islice(left, len(step.parameters))) for step in steps]


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Sequence[FusedOp], x: Tensor, *parameters: Tensor) -> Tensor:
        arrays = [np.ascontiguousarray(one.numpy()) for one in parameters]
        matrices = [one if one.ndim == 2 else one[None] for one in arrays]
        ctx.steps, ctx.own = steps, _split_by_op(steps, matrices)
        ctx.shapes = tuple(one.shape for one in matrices), [one.shape for one in arrays]
        values, kept = np.ascontiguousarray(x.numpy()), list[Array]()
        for step, own in zip(steps, ctx.own, strict=True):
            out, note = step.forward(values, own)
            kept += values, note
            values = out
        # Here `recompute` can drop what is large, and a parameter that changes is noticed.
        ctx.save_for_backward(*parameters, *map(torch.from_numpy, kept))
        return torch.from_numpy(values)

    @staticmethod
    def backward(ctx: Any, to_out: Tensor) -> tuple[Tensor | None, ...]:
        kept, above = list(ctx.saved_tensors), np.ascontiguousarray(to_out.numpy())
        whole, sums = _grad_buffers(threading.get_ident(), torch.get_num_threads(), ctx.shapes[0])
        torch.from_numpy(whole).zero_()
        parts = list(zip(ctx.steps, ctx.own, _split_by_op(ctx.steps, sums), strict=True))
        for step, own, own_sums in reversed(parts):
            note, x = kept.pop().numpy(), kept.pop().numpy()
            above = step.backward(x, own, note, above, *own_sums)
        pairs = zip(sums, ctx.shapes[1], strict=True)
        totals = [_sum_threads(one, shape) for one, shape in pairs]
        return None, None if above is None else torch.from_numpy(above), *totals
