"""Fused encoder layers whose kernel calls are recorded once, and replayed for each batch.

The ops of `encoder_ops` are run on arrays with room for a large batch, while `threads.Recording`
notes their calls. A kernel works only on the frames or utterances that it is told to, so a replay
for a smaller batch changes nothing but those counts.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sonant.kernels.encoder_ops import (
    Arrays,
    FusedOp,
    as_matrices,
    grad_buffers,
    split_by_op,
    sum_gradients,
)
from sonant.kernels.runtime.buffers import aligned_empty, reusing_temporaries, temporary
from sonant.kernels.runtime.jit import Array
from sonant.kernels.runtime.threads import Recording, run_loops


class RecordedLayers:
    """The forward and backward passes of some layers, each of which is a chain of ops.

    It holds one batch's activations, so it must not be called again while it `is_in_use`. The
    number of threads and the use of autocast must stay as they were when it was made.
    """

    def __init__(self, layers: Sequence[Sequence[FusedOp]], frames: int, width: int) -> None:
        ops = [op for layer in layers for op in layer]
        self.parameters = [param for op in ops for param in op.parameters]
        self._parameter_ends = np.cumsum([sum(len(op.parameters) for op in x) for x in layers])
        matrices = as_matrices(self.parameters)
        self._addresses = [matrix.ctypes.data for matrix in matrices]
        shapes = [matrix.shape for matrix in matrices]
        self._grad_buffer, grads = grad_buffers(torch.get_num_threads(), shapes)
        self._recording = Recording()
        self._rows_by_kind: dict[type, tuple[FusedOp, list[int]]] = {}
        self._outputs = [aligned_empty(frames, width)]  # The input, and then each layer's output.
        self._output_grads: Arrays = []  # Their gradients, in the same order.
        self._backward_starts: list[int] = []  # For each, the first loop that reads its gradient.
        self._views: list[weakref.ref[Array]] = []
        with self._recording.active(), reusing_temporaries():
            self._record(layers, split_by_op(ops, matrices), split_by_op(ops, grads))
        self._loops = np.array(self._recording.loops, np.int64)

    def _record(
        self, layers: Sequence[Sequence[FusedOp]], params: list[Arrays], grads: list[Arrays]
    ) -> None:
        x, saved_by_op = self._outputs[0], list[tuple[Array, Arrays, Array]]()
        for layer in layers:
            for op in layer:
                op.is_mixed, op_params = torch.is_autocast_enabled("cpu"), params[len(saved_by_op)]
                y, saved = op.forward(x, op_params)
                self._note_last_loop(op)
                saved_by_op.append((x, op_params, saved))
                x = y
            self._outputs.append(x)
        grad, remaining = temporary(*x.shape), len(saved_by_op)
        for layer in [*reversed(layers), ()]:
            # This is another array over the same memory, since `grad` must be free to be reused.
            self._output_grads.insert(0, torch.as_tensor(grad.base).numpy())
            self._backward_starts.insert(0, len(self._recording.loops))
            for op in reversed(layer):
                remaining -= 1
                grad = op.backward(*saved_by_op[remaining], grad, *grads[remaining])
                self._note_last_loop(op)

    def _note_last_loop(self, op: FusedOp) -> None:
        self._rows_by_kind.setdefault(type(op), (op, []))[1].append(len(self._recording.loops) - 1)

    @property
    def is_in_use(self) -> bool:
        """Whether the last batch's outputs are still held, or its backward pass may yet be run."""
        return any(view() is not None for view in self._views)

    def have_parameters_moved(self) -> bool:
        """Return whether any parameter is no longer in the memory that the recording reads."""
        return list(map(Tensor.data_ptr, self.parameters)) != self._addresses

    def __call__(self, x: Tensor, utterances: int) -> list[Tensor]:
        """Return each layer's output for the packed frames `x`, as one differentiable operation."""
        for op, rows in self._rows_by_kind.values():
            self._loops[rows, 2:] = op.jobs(len(x), utterances)
        return list(_ReplayFunction.apply(self, x, *self.parameters))

    def forward(self, x: Tensor) -> list[Tensor]:
        """Replay the forward pass, and return views of the input's copy and of the outputs."""
        views = [output[: len(x)] for output in self._outputs]
        self._views = list(map(weakref.ref, views))
        views[0][:] = x.numpy()
        run_loops(self._loops[: self._backward_starts[-1]])
        return list(map(torch.from_numpy, views))

    def backward(self, grad_outputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the gradients of the input and the parameters, given those of the used outputs."""
        given = {n: grad for n, grad in enumerate(grad_outputs, start=1) if grad is not None}
        top, starts = max(given), self._backward_starts
        frames, numbers = len(given[top]), sorted(given, reverse=True)
        self._grad_buffer.zero_()
        self._output_grads[top][:frames] = 0
        for number, lower in zip(numbers, [*numbers[1:], 0], strict=True):
            self._output_grads[number][:frames] += given[number].numpy()
            run_loops(self._loops[starts[number] : starts[lower]])
        grads = sum_gradients(self._grad_buffer, self.parameters)
        reached = self._parameter_ends[top - 1]  # Layers above the highest used output get none.
        dx = torch.from_numpy(self._output_grads[0][:frames]).clone()
        return [dx, *grads[:reached], *[None] * (len(grads) - reached)]


class _ReplayFunction(torch.autograd.Function):
    """Presents a `RecordedLayers` to autograd."""

    @staticmethod
    def forward(ctx: Any, layers: RecordedLayers, x: Tensor, *parameters: Tensor) -> Any:
        ctx.layers, (copy, *outputs) = layers, layers.forward(x)
        ctx.set_materialize_grads(False)
        # The recording is in use for as long as autograd keeps `copy`.
        ctx.save_for_backward(copy, *parameters)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Any:
        assert ctx.saved_tensors  # Reading them checks that no parameter has changed since.
        return None, *ctx.layers.backward(grad_outputs)
