"""The loops of `depthwise`. Channels are innermost, so they compile to vector instructions."""

from typing import Any

from numba import njit
from numpy.typing import NDArray

Array = NDArray[Any]
_compiled = njit(cache=True, nogil=True, fastmath={"contract"})


@_compiled
def convolve(back: int, inputs: Array, kernel: Array, lengths: Array, outputs: Array) -> None:
    (size, width), start = kernel.shape, 0
    for length in lengths:
        for t in range(length):
            output = outputs[start + t]
            for d in range(width):
                output[d] = 0
            for k in range(max(0, back - t), min(size, length + back - t)):
                row, weights = inputs[start + t + k - back], kernel[k]
                for d in range(width):
                    output[d] += row[d] * weights[d]
        start += length


@_compiled
def correlate(back: int, inputs: Array, gradient: Array, lengths: Array, to_kernel: Array) -> None:
    (size, width), start = to_kernel.shape, 0
    for length in lengths:
        for t in range(length):
            above = gradient[start + t]
            for k in range(max(0, back - t), min(size, length + back - t)):
                row, sums = inputs[start + t + k - back], to_kernel[k]
                for d in range(width):
                    sums[d] += row[d] * above[d]
        start += length
