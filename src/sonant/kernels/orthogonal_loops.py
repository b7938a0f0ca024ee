"""The loops of `orthogonal`. Each thread takes whole matrices."""

import math

import numpy as np
from numba import prange

from sonant.kernels import LANES
from sonant.kernels.compiling import Array, compiled, whole
from sonant.kernels.lanes import load, store, total, zeros
from sonant.kernels.product_loops import product
from sonant.kernels.threads import in_parallel

Coefficients = tuple[float, float, float]


@compiled
def _copy(source: Array, target: Array) -> None:
    """Transposed, if their shapes differ."""
    if len(source) == len(target):
        for i in range(len(source)):
            for j in range(0, source.shape[1], LANES):
                store(target, i, j, load(source, i, j, LANES))
        return
    for first in range(0, len(source), LANES):
        for j in range(len(target)):
            for i in range(first, min(first + LANES, len(source))):
                target[j, np.uint64(i)] = source[np.uint64(i), j]


@compiled
def _iterate(
    matrix: Array, coefficients: Coefficients, steps: int, out: Array, room: Array
) -> None:
    (linear, cubic, quintic), short, long = coefficients, min(matrix.shape), max(matrix.shape)
    x, following, gram, factor = room[0, :long], room[1, :long], room[0, long:], room[1, long:]
    _copy(matrix, x)
    squares = zeros(LANES)
    for i in range(long):
        for j in range(0, short, LANES):
            squares += load(x, i, j, LANES) * load(x, i, j, LANES)
    scale = 1 / max(math.sqrt(total(squares)), 1e-7)
    for i in range(long):
        for j in range(0, short, LANES):
            store(x, i, j, load(x, i, j, LANES) * scale)
    for _ in range(steps):
        product(x.T, x, gram[:0], gram)
        product(gram, gram, gram[:0], factor)
        for i in range(short):
            for j in range(0, short, LANES):
                values = cubic * load(gram, i, j, LANES) + quintic * load(factor, i, j, LANES)
                store(factor, i, j, values)
            factor[i, i] += linear
        product(x, factor, gram[:0], following)
        x, following = following, x
    _copy(x, out)


@in_parallel
def iterate(
    matrices: Array, coefficients: Coefficients, steps: int, out: Array, room: Array
) -> None:
    for part in prange(len(room)):
        for at in range(whole(part), len(matrices), len(room)):
            _iterate(matrices[at], coefficients, steps, out[at], room[part])
