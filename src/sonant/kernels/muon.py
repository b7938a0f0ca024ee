"""The Muon optimiser's step, with its Newton-Schulz orthogonalisation. `training/optim` has the
PyTorch version.

Every Newton-Schulz step multiplies the matrix by a polynomial of its Gram matrix, so here the steps
are taken on the Gram matrix alone. Those products are all symmetric, which saves nearly half of
each.
"""

import numpy as np

from sonant.kernels import LANES
from sonant.kernels.runtime.jit import Array, compiled, inlined
from sonant.kernels.runtime.matmul import matmul, symmetric_matmul, transpose
from sonant.kernels.runtime.simd import load, matrix_at, store
from sonant.kernels.runtime.threads import parallel_for


@compiled
def _axpby(x: Array, a: float, y: Array, b: float, out: Array) -> None:
    """Compute out = a * x + b * y."""
    for i in range(len(out)):
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, load(x, i, j, LANES) * a + load(y, i, j, LANES) * b)


@inlined
def _newton_schulz_gram(squares: Array, coefficients: Array, scale: float) -> None:
    """Replace the Gram matrix in `squares[0]` by the factor that takes its matrix to `scale` times
    the orthogonalised matrix. The other three squares are scratch space."""
    gram, factor, product, spare = squares[0], squares[1], squares[2], squares[3]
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
            symmetric_matmul(product, factor, spare)
            product, spare = spare, product
        else:
            _axpby(factor, 1.0, factor, 0.0, product)
        if step + 1 < len(coefficients):
            symmetric_matmul(factor, gram, spare)
            symmetric_matmul(spare, factor, gram)
    _axpby(product, scale / np.sqrt(trace), product, 0.0, gram)


@parallel_for
def muon_step(
    thread: int, i: int, _: int, matrices: Array, momentum: float, lr: float, decay: float,
    coefficients: Array, scratch: Array,
) -> None:  # fmt: skip
    """Update one weight matrix in place, after multiplying it by `decay`.

    A row of `matrices` has the matrix's shape, and the addresses of the weight, its gradient and
    its momentum buffer. `coefficients` has the linear, cubic and quintic coefficients of each step.
    """
    rows, columns = shape = matrices[i, 0], matrices[i, 1]
    weight, gradient = matrix_at(matrices[i, 2], shape), matrix_at(matrices[i, 3], shape)
    average, work = matrix_at(matrices[i, 4], shape), scratch[thread]
    short, size = min(rows, columns), rows * columns
    direction = work[:size].reshape(rows, columns)
    transposed = work[size:][:size].reshape(columns, rows)
    squares = work[2 * size :][: 4 * short * short].reshape(4, short, short)
    _axpby(average, momentum, gradient, 1 - momentum, average)
    _axpby(average, momentum, gradient, 1 - momentum, direction)  # Nesterov momentum.
    if rows >= columns:
        symmetric_matmul(direction.T, direction, squares[0])
    else:
        transpose(direction, transposed)
        symmetric_matmul(direction, transposed, squares[0])
    _newton_schulz_gram(squares, coefficients, -lr * np.sqrt(max(1, rows / columns)))
    _axpby(weight, decay, weight, 0.0, weight)
    if rows >= columns:
        matmul(direction, squares[0], weight, weight)
    else:
        matmul(squares[0], direction, weight, weight)
