"""Fused encoder layers for the CPU: a chain of compiled steps, run as one autograd operation.

`model/encoders/fused` builds a chain of `FusedOp`s from a plain PyTorch module, and `run_fused`
runs it. Each op allocates its outputs and calls a kernel of `encoder_loops`. Frames are packed
(N, D), and between the ops they are NumPy arrays, which cost far less to create than tensors.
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
from torch._utils import _unflatten_dense_tensors

from sonant.kernels import LANES
from sonant.kernels import encoder_loops as loops
from sonant.kernels.runtime.buffers import aligned_empty, temporary
from sonant.kernels.runtime.jit import Array
from sonant.kernels.runtime.matmul import TILE_ROWS, mixed_scratch_size

Arrays = list[Array]

_BLOCK_FRAMES = 16 * TILE_ROWS  # The most frames that a thread takes at a time.
_PATCH_BLOCK_FRAMES = _BLOCK_FRAMES // 2
_NOTHING_SAVED = np.empty(0, np.float32)


def run_fused(ops: Sequence["FusedOp"], x: Tensor) -> Tensor:
    """Run `x` through the ops in turn, as one differentiable operation.

    Under autocast, the linear layers multiply in bfloat16 if the processor can. All else, and what
    they return, stays in float32.
    """
    is_mixed = torch.is_autocast_enabled("cpu")
    for op in ops:
        op.is_mixed = is_mixed
    return _FusedFunction.apply(ops, x, *(param for op in ops for param in op.parameters))


@dataclass
class FusedOp:
    """One step of a fused layer. Its methods get `parameters` as 2-D arrays, in `params`."""

    parameters: Sequence[Tensor]
    is_mixed = False
    """Whether its linear layers round their factors to bfloat16."""

    def forward(self, x: Array, params: Arrays) -> tuple[Array, Array]:
        """Return the output, and an array to save for `backward`."""
        raise NotImplementedError

    def backward(self, x: Array, params: Arrays, saved: Array, dy: Array, *grads: Array) -> Any:
        """Return the gradient of `x`, given that of the output, `dy`.

        The gradient of each parameter is added to its array in `grads`, which has a first axis for
        the threads.
        """
        raise NotImplementedError

    def jobs(self, frames: int, utterances: int) -> tuple[int, int]:
        """Return the count and the block size of the last loop of each pass, for such a batch."""
        return _partition(frames)

    def _pairs(self, weight: Array) -> Array:
        """Return the scratch space for the products of a linear layer with this weight."""
        size = mixed_scratch_size(_BLOCK_FRAMES, max(weight.shape)) if self.is_mixed else 0
        return _scratch(size)


class LayerNormOp(FusedOp):
    """Computes layer_norm(x)."""

    def forward(self, x: Array, params: Arrays) -> tuple[Array, Array]:
        moments, y = temporary(len(x), 2), temporary(*x.shape)
        loops.layer_norm(*_partition(len(x)), x, *params, moments, y)
        return y, moments

    def backward(self, x: Array, params: Arrays, saved: Array, dy: Array, *grads: Array) -> Any:
        dx = temporary(*x.shape)
        loops.layer_norm_backward(*_partition(len(x)), x, params[0], saved, dy, dx, *grads)
        return dx


@dataclass
class MeanNormOp(FusedOp):
    """Computes x - gain * mean(x), where the mean is over each utterance's frames."""

    offsets: Array  # (B + 1,), from `Packing.offsets`

    def jobs(self, frames: int, utterances: int) -> tuple[int, int]:
        return utterances, 1

    def forward(self, x: Array, params: Arrays) -> tuple[Array, Array]:
        # This is not contiguous, like a real gradient, so that numba compiles one kernel for both.
        no_grads = np.empty((2, 1, 2 * LANES), np.float32)[..., :LANES]
        return self._subtract(x, params[0], params[0][:0], no_grads)

    def backward(self, x: Array, params: Arrays, saved: Array, dy: Array, *grads: Array) -> Any:
        return self._subtract(dy, params[0], saved, *grads)[0]

    def _subtract(self, x: Array, gain: Array, *for_gradient: Array) -> tuple[Array, Array]:
        y, means = temporary(*x.shape), temporary(len(self.offsets) - 1, x.shape[1])
        loops.mean_norm(len(means), 1, x, self.offsets, gain, means, y, *for_gradient)
        return y, means


class ExpandOp(FusedOp):
    """Computes linear(layer_norm(x)), which begins a residual branch."""

    residual: Arrays
    """The skip connection: `x` on its way to the `ProjectOp`, or its gradient on the way back."""

    def forward(self, x: Array, params: Arrays) -> tuple[Array, Array]:
        gain, shift, weight, bias = params
        self.residual = [x]
        moments, y = temporary(len(x), 2), temporary(len(x), len(weight))
        inputs = x, gain, shift, _transposed(weight), bias
        scratch = _scratch(_BLOCK_FRAMES, gain.size), self._pairs(weight)
        loops.expand(*_partition(len(x)), *inputs, moments, y, *scratch)
        return y, moments

    def backward(self, x: Array, params: Arrays, saved: Array, dy: Array, *grads: Array) -> Any:
        dx = temporary(*x.shape)
        inputs = x, *params[:3], saved, dy, self.residual.pop()
        loops.expand_backward(*_partition(len(x)), *inputs, dx, *grads, self._pairs(params[2]))
        return dx


@dataclass
class ProjectOp(FusedOp):
    """Computes residual + dropout(linear(x)), after any SiLU, which ends a residual branch."""

    expand_op: ExpandOp
    dropout_scales: Array  # (B, D)
    rows: Array  # (N,): the utterance of each frame
    has_silu: bool

    def forward(self, x: Array, params: Arrays) -> tuple[Array, Array]:
        weight, bias = params
        skip = self.expand_op.residual.pop()
        y = temporary(*skip.shape)
        inputs = x, _transposed(weight), bias, skip, self.dropout_scales, self.rows, self.has_silu
        scratch = _scratch(_BLOCK_FRAMES, x.shape[1]), self._pairs(weight)
        loops.project(*_partition(len(x)), *inputs, y, *scratch)
        return y, _NOTHING_SAVED

    def backward(self, x: Array, params: Arrays, saved: Array, dy: Array, *grads: Array) -> Any:
        self.expand_op.residual = [dy]
        dx = temporary(*x.shape)
        scratch = _scratch(_BLOCK_FRAMES, sum(params[0].shape)), self._pairs(params[0])
        inputs = x, params[0], self.dropout_scales, self.rows, self.has_silu, dy
        loops.project_backward(*_partition(len(x)), *inputs, dx, *grads, *scratch)
        return dx


@dataclass
class DepthwiseConvOp(FusedOp):
    """Computes depthwise_conv(glu(x))."""

    left_context: int
    spans: Array  # (N, 4), from `Packing.spans`

    def forward(self, x: Array, params: Arrays) -> tuple[Array, Array]:
        size, width = params[0].shape
        y, scratch = temporary(len(x), width), _scratch(_BLOCK_FRAMES + size, width)
        bounds = self.spans[:, ::2]  # A frame reads from its utterance's start to its chunk's end.
        loops.glu_conv(*_partition(len(x)), x, *params, bounds, self.left_context, y, scratch)
        return y, _NOTHING_SAVED

    def backward(self, x: Array, params: Arrays, saved: Array, dy: Array, *grads: Array) -> Any:
        size, width = params[0].shape
        dx, scratch = temporary(*x.shape), _scratch(_BLOCK_FRAMES, width)
        inputs = x, params[0][::-1], self.spans[:, 1::2], size - 1 - self.left_context, dy
        loops.glu_conv_backward(*_partition(len(x)), *inputs, dx, *grads, scratch)
        return dx


@dataclass
class AttentionOp(FusedOp):
    """Computes self-attention from the queries, keys and values side by side: (N, 3D) → (N, D)."""

    offsets: Array  # (B + 1,), from `Packing.offsets`
    heads: int
    bounds: Array  # (N, 2): the range of keys that each query sees
    rotary_table: Array  # (T, D / H): cosines and then sines. It has no rows without RoPE.

    def jobs(self, frames: int, utterances: int) -> tuple[int, int]:
        return utterances * self.heads, 1

    def forward(self, x: Array, params: Arrays) -> tuple[Array, Array]:
        return self.attend(x, np.empty((0, LANES), np.float32), 0), _NOTHING_SAVED

    def attend(self, x: Array, embeddings: Array, origin: int) -> Array:
        """Attend, with any relative position embeddings (P, D / H) added to the keys. Row `origin`
        is for a distance of 0, and the first and last rows serve for all further distances."""
        y, distances = temporary(len(x), x.shape[1] // 3), embeddings
        if len(embeddings):
            rows = np.arange(1 - LANES, len(embeddings) + LANES + -(len(embeddings) - 1) % LANES)
            distances = embeddings.take(rows, axis=0, mode="clip").T.copy()
        scratch = self._scratch_arrays(x, 3, 3, distances.shape[1])
        relative = distances, origin + LANES - 1
        loops.attention(*self._loop_args(x), *relative, self._split_heads(y), *scratch)
        return y

    def backward(self, x: Array, params: Arrays, saved: Array, dy: Array, *grads: Array) -> Any:
        dx = temporary(*x.shape)
        by_head = self._split_heads(dy), self._split_heads(dx, 3)
        loops.attention_backward(*self._loop_args(x), *by_head, *self._scratch_arrays(x, 6, 4))
        return dx

    def _loop_args(self, x: Array) -> tuple[Any, ...]:
        jobs = self.jobs(len(x), len(self.offsets) - 1)
        return *jobs, self._split_heads(x, 3), self.offsets, self.bounds, self.rotary_table

    def _split_heads(self, x: Array, *parts: int) -> Array:
        return x.reshape(len(x), *parts, self.heads, -1)

    def _scratch_arrays(self, x: Array, num_tall: int, num_wide: int, width: int = 0) -> Arrays:
        """Allocate each thread's tall (a row for each frame) and wide (a column for each, and at
        least `width`) matrices."""
        head_dim, frames = x.shape[1] // (3 * self.heads), int(np.diff(self.offsets).max())
        # Rows that are a power of two apart would collide in the processor's cache.
        columns = max(frames + -frames % (2 * LANES) + LANES, width)
        tall = num_tall, frames, head_dim + -head_dim % LANES
        wide = num_wide, max(head_dim, 8 * TILE_ROWS), columns
        return [temporary(torch.get_num_threads(), *shape) for shape in (tall, wide)]


@dataclass
class PatchEmbedOp(FusedOp):
    """Computes `PatchSubsampling`: a linear layer and a ReLU on each patch of a window, and then a
    linear layer over all of those. The input gets no gradient."""

    starts: Array  # (N,): the row of the input at which each window begins

    def forward(self, x: Array, params: Arrays) -> tuple[Array, Array]:
        filters, bias, weight, out_bias = params
        hidden, y = (
            temporary(len(self.starts), weight.shape[1]),
            temporary(len(self.starts), len(weight)),
        )
        inputs = x, self.starts, _transposed(filters), bias, _transposed(weight), out_bias
        blocks = _partition(len(y), _PATCH_BLOCK_FRAMES)
        scratch = self._patch_scratch(params), self._pairs(weight)
        loops.patch_embed(*blocks, *inputs, hidden, y, *scratch)
        return y, hidden

    def backward(self, x: Array, params: Arrays, saved: Array, dy: Array, *grads: Array) -> Any:
        scratch = self._patch_scratch(params), _scratch(_PATCH_BLOCK_FRAMES, saved.shape[1], slot=1)
        blocks = _partition(len(saved), _PATCH_BLOCK_FRAMES)
        inputs = x, self.starts, params[2], saved, dy
        loops.patch_embed_backward(*blocks, *inputs, *grads, *scratch, self._pairs(params[2]))

    def _patch_scratch(self, params: Arrays) -> Array:
        channels, patch_size = params[0].shape
        return _scratch(_PATCH_BLOCK_FRAMES * params[2].shape[1] // channels, patch_size)


class _FusedFunction(torch.autograd.Function):
    """Runs a chain of `FusedOp`s forward, and then in reverse for the gradients."""

    @staticmethod
    def forward(ctx: Any, ops: Sequence[FusedOp], x: Tensor, *parameters: Tensor) -> Tensor:
        matrices = as_matrices(parameters)
        ctx.ops, ctx.params = ops, split_by_op(ops, matrices)
        ctx.matrix_shapes = tuple(matrix.shape for matrix in matrices)
        values = np.ascontiguousarray(x.numpy())
        activations: Arrays = []
        for op, params in zip(ops, ctx.params, strict=True):
            output, saved = op.forward(values, params)
            activations += values, saved
            values = output
        # Saved in this way, the activations can be dropped by activation checkpointing, and
        # autograd notices a parameter that changes before the backward pass.
        ctx.save_for_backward(*parameters, *map(torch.from_numpy, activations))
        return torch.from_numpy(values)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        tensors = list(ctx.saved_tensors)
        grad = np.ascontiguousarray(grad_output.numpy())
        owner = threading.get_ident()
        buffer, grads = _cached_grad_buffers(owner, torch.get_num_threads(), ctx.matrix_shapes)
        buffer.zero_()
        steps = list(zip(ctx.ops, ctx.params, split_by_op(ctx.ops, grads), strict=True))
        for op, params, op_grads in reversed(steps):
            saved, x = tensors.pop().numpy(), tensors.pop().numpy()
            grad = op.backward(x, params, saved, grad, *op_grads)
        totals = sum_gradients(buffer, tensors)  # Only the parameters are left.
        return None, None if grad is None else torch.from_numpy(grad), *totals


def as_matrices(parameters: Sequence[Tensor]) -> Arrays:
    """Return the parameters as contiguous 2-D arrays, which share their memory if they can."""
    arrays = [np.ascontiguousarray(param.detach().numpy()) for param in parameters]
    return [array if array.ndim == 2 else array[None] for array in arrays]


def split_by_op(ops: Sequence[FusedOp], arrays: Arrays) -> list[Arrays]:
    """Group arrays that stand for all the ops' parameters into a list for each op."""
    remaining = iter(arrays)
    return [list(islice(remaining, len(op.parameters))) for op in ops]


def _partition(frames: int, max_block: int = _BLOCK_FRAMES) -> tuple[int, int]:
    """Return `frames`, and a block size that gives every thread the same number of blocks."""
    threads = torch.get_num_threads()
    num_blocks = threads * math.ceil(frames / (threads * max_block))
    return frames, TILE_ROWS * math.ceil(frames / (TILE_ROWS * num_blocks))


def _transposed(weight: Array) -> Array:
    result = temporary(*weight.shape[::-1])
    loops.transpose_weight(1, 1, weight, result)
    return result


def _scratch(*shape: int, slot: int = 0) -> Array:
    """Return reusable scratch space, with a first axis for the threads. Two arrays that are in use
    at once need different slots."""
    return _cached_scratch((threading.get_ident(), slot), torch.get_num_threads(), *shape)


@lru_cache(maxsize=64)
def _cached_scratch(_owner: tuple[int, int], *shape: int) -> Array:
    return aligned_empty(*shape)


@lru_cache(maxsize=8)
def _cached_grad_buffers(_owner: int, threads: int, shapes: Any) -> tuple[Tensor, Arrays]:
    return grad_buffers(threads, shapes)


def grad_buffers(threads: int, shapes: Sequence[tuple[int, ...]]) -> tuple[Tensor, Arrays]:
    """Return a buffer with a row for each thread, and a view (threads, *shape) for each shape."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    # The views of a single row would be contiguous, and numba would compile anew for those.
    buffer = aligned_empty(max(threads, 2), ends[-1])
    parts = zip(np.split(buffer, ends[:-1], axis=1), shapes, strict=True)
    return torch.from_numpy(buffer[:threads]), [part.reshape(-1, *shape) for part, shape in parts]


def sum_gradients(buffer: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """Add up the threads' rows of a buffer from `grad_buffers`, and cut the sum into gradients."""
    gradients: Sequence[Tensor] = _unflatten_dense_tensors(buffer.sum(dim=0), parameters)
    return gradients
