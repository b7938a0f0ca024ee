"""Adam's step and the gradient norm, over many small tensors that are given by their addresses.

For the biases and gains of a small model, PyTorch spends longer on each tensor than on its numbers.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sonant.kernels import LANES
from sonant.kernels.runtime.jit import Array, compiled
from sonant.kernels.runtime.simd import load, matrix_at, reduce_sum, zeros
from sonant.kernels.runtime.threads import parallel_for


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Return whether the kernels can read these tensors: contiguous float32 ones on the CPU."""
    return all(x.is_cpu and x.dtype is torch.float32 and x.is_contiguous() for x in tensors)


def address_table(*columns: Sequence[Tensor]) -> Array:
    """Return a table whose first row has the sizes of the first list's tensors, and whose other
    rows have the addresses of each list's."""
    addresses = (list(map(Tensor.data_ptr, tensors)) for tensors in columns)
    return np.array([list(map(Tensor.numel, columns[0])), *addresses], np.int64)


def total_norm(tensors: Sequence[Tensor]) -> float:
    """Return the Euclidean norm of all the tensors together."""
    squares = np.empty(len(tensors))
    _sums_of_squares(len(tensors), 1, address_table(tensors), squares)
    return math.sqrt(squares.sum())


@parallel_for
def _sums_of_squares(_thread: int, i: int, _end: int, table: Array, squares: Array) -> None:
    size = table[0, i]
    values, sums, whole = matrix_at(table[1, i], (np.int64(1), size)), zeros(LANES), size // LANES
    for j in range(whole):
        vector = load(values, 0, j * LANES, LANES)
        sums += vector * vector
    squares[i] = reduce_sum(sums)
    for j in range(whole * LANES, size):
        squares[i] += values[0, j] * values[0, j]


@compiled
def adam_step(table: Array, lr: float, beta1: float, beta2: float, eps: float) -> None:
    """Take a step of Adam in place. `table` is the `address_table` of the parameters, their
    gradients, the first and second moments, and the counts of steps."""
    one, first, second = np.int64(1), np.float32(1 - beta1), np.float32(1 - beta2)
    for i in range(table.shape[1]):
        shape = one, table[0, i]
        weights, grads = matrix_at(table[1, i], shape), matrix_at(table[2, i], shape)
        means, squares = matrix_at(table[3, i], shape), matrix_at(table[4, i], shape)
        steps = matrix_at(table[5, i], (one, one))
        steps[0, 0] += 1
        step_size = np.float32(lr / (1 - beta1 ** steps[0, 0]))
        correction = np.float32(1 / math.sqrt(1 - beta2 ** steps[0, 0]))
        for j in range(shape[1]):
            grad = grads[0, j]
            mean = means[0, j] = means[0, j] + first * (grad - means[0, j])
            square = squares[0, j] = squares[0, j] + second * (grad * grad - squares[0, j])
            weights[0, j] -= step_size * mean / (np.sqrt(square) * correction + np.float32(eps))
