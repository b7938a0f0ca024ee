"""The loops of `orthogonal`. Each thread takes whole matrices.

Every step multiplies a matrix by a polynomial of its Gram matrix, so the steps are taken on that
alone. Those products are all symmetric, which spares nearly half of each.
"""

import numpy as np

from sonant.kernels import LANES
from sonant.kernels.runtime.jit import Array, compiled, inlined
from sonant.kernels.runtime.matmul import matmul, symmetric_matmul, transpose
from sonant.kernels.runtime.simd import load, matrix_at, store
from sonant.kernels.runtime.threads import parallel_for


@compiled
def _axpby(first: Array, share: float, second: Array, other: float, out: Array) -> None:
    for i in range(len(out)):
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, load(first, i, j, LANES) * share + load(second, i, j, LANES) * other)


@inlined
def _newton_schulz_gram(squares: Array, coefficients: Array, length: float) -> None:
    """Turns the Gram matrix, in the first of four squares, into what takes the matrix to `length`
    times its orthogonal version."""
    gram, factor, whole, spare = squares[0], squares[1], squares[2], squares[3]
    trace = 1e-14
    for i in range(len(gram)):
        trace += gram[i, i]
    _axpby(gram, 1 / trace, gram, 0.0, gram)
    for step in range(len(coefficients)):
        symmetric_matmul(gram, gram, factor)
        _axpby(gram, coefficients[step, 1], factor, coefficients[step, 2], factor)
        for i in range(len(gram)):
            factor[i, i] += coefficients[step, 0]
        if step:
            symmetric_matmul(whole, factor, spare)
            whole, spare = spare, whole
        else:
            _axpby(factor, 1.0, factor, 0.0, whole)
        if step + 1 < len(coefficients):
            symmetric_matmul(factor, gram, spare)
            symmetric_matmul(spare, factor, gram)
    _axpby(whole, length / np.sqrt(trace), whole, 0.0, gram)


@parallel_for
def muon_step(
    thread: int, at: int, _: int, matrices: Array, momentum: float, rate: float, kept: float,
    coefficients: Array, room: Array,
) -> None:  # fmt: skip
    """A row of `matrices` has a shape, and the addresses of a `Moving`'s three."""
    rows, columns = shape = matrices[at, 0], matrices[at, 1]
    weight, gradient = matrix_at(matrices[at, 2], shape), matrix_at(matrices[at, 3], shape)
    average, own = matrix_at(matrices[at, 4], shape), room[thread]
    short, size = min(rows, columns), rows * columns
    direction, turned = own[:size].reshape(rows, columns), own[size:][:size].reshape(columns, rows)
    squares = own[2 * size :][: 4 * short * short].reshape(4, short, short)
    _axpby(average, momentum, gradient, 1 - momentum, average)
    _axpby(average, momentum, gradient, 1 - momentum, direction)
    if rows >= columns:
        symmetric_matmul(direction.T, direction, squares[0])
    else:
        transpose(direction, turned)
        symmetric_matmul(direction, turned, squares[0])
    _newton_schulz_gram(squares, coefficients, -rate * np.sqrt(max(1, rows / columns)))
    _axpby(weight, kept, weight, 0.0, weight)
    if rows >= columns:
        matmul(direction, squares[0], weight, weight)
    else:
        matmul(squares[0], direction, weight, weight)
