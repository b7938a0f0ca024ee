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

from sonant.kernels import LANES, attention_loops, depthwise_loops, fused_loops, patch_loops
from sonant.kernels.compiling import Array
from sonant.kernels.product_loops import ROWS, transpose

_BLOCK = 16 * ROWS  # Frames.
_WORTH_THREADS = 1 << 16  # NumPy starts sooner than PyTorch, but has only one.


def _empty(*shape: int) -> Array:
    """NumPy's own would not start on a line of the cache, and lanes would straddle two."""
    return torch.empty(shape, dtype=torch.float32).numpy()


def _room(*shape: int, number: int = 0) -> Array:
    """For each thread to work in. No loop leaves anything here."""
    return _shared((threading.get_ident(), number), torch.get_num_threads(), *shape)


@lru_cache(maxsize=64)
def _shared(_: tuple[int, int], *shape: int) -> Array:
    return _empty(*shape)


@lru_cache(maxsize=8)
def _sums(_: int, threads: int, shapes: tuple[tuple[int, ...], ...]) -> tuple[Array, list[Array]]:
    """One array for each calling thread, and its parts of these shapes for the loops' threads."""
    ends = np.cumsum([0, *(threads * math.prod(shape) for shape in shapes)])
    parts = np.split(whole := _empty(ends[-1]), ends[1:-1])
    return whole, [one.reshape(threads, *shape) for one, shape in zip(parts, shapes, strict=True)]


def _total(sums: Array, shape: tuple[int, ...]) -> Tensor:
    if sums.size < _WORTH_THREADS:
        return torch.from_numpy(np.add.reduce(sums).reshape(shape))
    return torch.from_numpy(sums).sum(dim=0).view(shape)


def _transposed(weight: Array) -> Array:
    transpose(weight, out := _empty(*weight.shape[::-1]))
    return out


def _blocks(frames: int, most: int = _BLOCK) -> tuple[int, int]:
    """The count, and a size that gives each thread as many blocks."""
    threads = torch.get_num_threads()
    count = threads * -(-frames // (threads * most))
    return frames, ROWS * -(-frames // (ROWS * count))


@dataclass
class Step:
    """Both of its methods are also given its parameters, as matrices."""

    parameters: Sequence[Tensor]

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        """Its output, and a note for `backward`."""
        raise NotImplementedError

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        """The gradient of `x`. Each thread adds those of the parameters to its own `sums`."""
        raise NotImplementedError


_NO_NOTE = np.empty(0, np.float32)


class Norm(Step):
    """layer_norm(x)"""

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        moments, out = _empty(len(x), 2), _empty(*x.shape)
        fused_loops.norm(*_blocks(len(x)), x, *own, moments, out)
        return out, moments

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        to_x = _empty(*x.shape)
        fused_loops.norm_back(*_blocks(len(x)), x, own[0], note, to_out, to_x, *sums)
        return to_x


class Expand(Step):
    """linear(layer_norm(x)), which begins a residual branch."""

    bypass: list[Array]
    """What goes straight to the branch's end, or comes straight back from it."""

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        (gain, shift, weight, bias), self.bypass = own, [x]
        moments, out, room = (
            _empty(len(x), 2),
            _empty(len(x), len(weight)),
            _room(_BLOCK, gain.size),
        )
        given = x, gain, shift, _transposed(weight), bias
        fused_loops.expand(*_blocks(len(x)), *given, moments, out, room)
        return out, moments

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        given, to_x = (x, *own[:3], note, to_out, self.bypass.pop()), _empty(*x.shape)
        fused_loops.expand_back(*_blocks(len(x)), *given, to_x, *sums)
        return to_x


@dataclass
class Project(Step):
    """bypass + kept[rows] · linear(x), after a SiLU if it activates, which ends the branch."""

    start: Expand
    kept: Array  # (B, D)
    rows: Array  # (N,)
    activates: bool

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        (weight, bias), bypass = own, self.start.bypass.pop()
        given = x, _transposed(weight), bias, bypass, self.kept, self.rows, self.activates
        out = _empty(*bypass.shape)
        fused_loops.project(*_blocks(len(x)), *given, out, _room(_BLOCK, x.shape[1]))
        return out, _NO_NOTE

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        self.start.bypass = [to_out]
        given, to_x = (x, own[0], self.kept, self.rows, self.activates, to_out), _empty(*x.shape)
        room = _room(_BLOCK, sum(own[0].shape))
        fused_loops.project_back(*_blocks(len(x)), *given, to_x, *sums, room)
        return to_x


@dataclass
class Mix(Step):
    """depthwise_conv(glu(x))"""

    back: int
    spans: Array
    """As `Packing` gives them."""

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        size, width = own[0].shape
        given, out = (x, *own, self.spans[:, ::2], self.back), _empty(len(x), width)
        depthwise_loops.mix(*_blocks(len(x)), *given, out, _room(_BLOCK + size, width))
        return out, _NO_NOTE

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        (size, width), to_x = own[0].shape, _empty(*x.shape)
        given = x, own[0][::-1].copy(), self.spans[:, 1::2], size - 1 - self.back, to_out
        depthwise_loops.mix_back(*_blocks(len(x)), *given, to_x, *sums, _room(_BLOCK, width))
        return to_x


@dataclass
class Attend(Step):
    """Self-attention, from the queries, keys and values side by side."""

    ends: Array  # (B + 1,): of the utterances, after a 0
    heads: int
    bounds: Array  # (N, 2): the range of frames that each can see
    turns: Array  # (T or 0, D / H): the cosines and sines of rotary positions

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        out = _empty(len(x), x.shape[1] // 3)
        attention_loops.attend(*self._given(x), self._by_head(out), *self._rooms(x, 3, 2))
        return out, _NO_NOTE

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        to_x = _empty(*x.shape)
        gradients = self._by_head(to_out), self._by_head(to_x, 3)
        attention_loops.attend_back(*self._given(x), *gradients, *self._rooms(x, 6, 4))
        return to_x

    def _given(self, x: Array) -> tuple[Any, ...]:
        count = (len(self.ends) - 1) * self.heads
        return count, 1, self._by_head(x, 3), self.ends, self.bounds, self.turns

    def _by_head(self, x: Array, *parts: int) -> Array:
        return x.reshape(len(x), *parts, self.heads, -1)

    def _rooms(self, x: Array, tall: int, wide: int) -> list[Array]:
        size, frames = x.shape[1] // (3 * self.heads), int(np.diff(self.ends).max())
        columns = frames + -frames % (2 * LANES) + LANES  # Rows a power of two apart would collide.
        shapes = (tall, frames, size + -size % LANES), (wide, max(size, 8 * ROWS), columns)
        return [_empty(torch.get_num_threads(), *shape) for shape in shapes]


@dataclass
class Patches(Step):
    """linear(relu(linear(patch)) for each patch of a window). The input gets no gradient."""

    starts: Array  # (N,): the row of the input where each window begins

    def forward(self, x: Array, own: list[Array]) -> tuple[Array, Array]:
        (filters, bias, weight, last_bias), count = own, len(self.starts)
        hidden, out = _empty(count, weight.shape[1]), _empty(count, len(weight))
        given = x, self.starts, _transposed(filters), bias, _transposed(weight), last_bias
        patch_loops.patches(*_blocks(count, _BLOCK // 2), *given, hidden, out, self._room(own))
        return out, hidden

    def backward(self, x: Array, own: list[Array], note: Array, to_out: Array, *sums: Array) -> Any:
        given = x, self.starts, own[2], note, to_out, *sums
        rooms = self._room(own), _room(_BLOCK // 2, note.shape[1], number=1)
        patch_loops.patches_back(*_blocks(len(note), _BLOCK // 2), *given, *rooms)

    def _room(self, own: list[Array]) -> Array:
        channels, inputs = own[0].shape
        return _room(_BLOCK // 2 * own[2].shape[1] // channels, inputs)


def through(steps: Sequence[Step], x: Tensor) -> Tensor:
    return _Steps.apply(steps, x, *(one for step in steps for one in step.parameters))


def _each_ones(steps: Sequence[Step], arrays: list[Array]) -> list[list[Array]]:
    left = iter(arrays)
    return [list(islice(left, len(step.parameters))) for step in steps]


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Sequence[Step], x: Tensor, *parameters: Tensor) -> Tensor:
        arrays = [np.ascontiguousarray(one.numpy()) for one in parameters]
        matrices = [one if one.ndim == 2 else one[None] for one in arrays]
        ctx.steps, ctx.own = steps, _each_ones(steps, matrices)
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
        whole, sums = _sums(threading.get_ident(), torch.get_num_threads(), ctx.shapes[0])
        torch.from_numpy(whole).zero_()
        parts = list(zip(ctx.steps, ctx.own, _each_ones(ctx.steps, sums), strict=True))
        for step, own, own_sums in reversed(parts):
            note, x = kept.pop().numpy(), kept.pop().numpy()
            above = step.backward(x, own, note, above, *own_sums)
        pairs = zip(sums, ctx.shapes[1], strict=True)
        totals = [_total(one, shape) for one, shape in pairs]
        return None, None if above is None else torch.from_numpy(above), *totals
