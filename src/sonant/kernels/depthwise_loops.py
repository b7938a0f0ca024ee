"""The loops of `depthwise`. Channels are innermost, so they compile to vector instructions."""

from typing import Any

from numba import njit
from numpy.typing import NDArray

Array = NDArray[Any]
_compiled = njit(cache=True, nogil=True, fastmath={"contract"})


@_compiled
def convolve(inputs: Array, kernel: Array, lengths: Array, outputs: Array) -> None:
    size, width = kernel.shape
    half = size // 2
    for b in range(len(inputs)):
        for t in range(inputs.shape[1]):
            for d in range(width):
                outputs[b, t, d] = 0
            if t < lengths[b]:
                for k in range(max(0, half - t), min(size, lengths[b] + half - t)):
                    for d in range(width):
                        outputs[b, t, d] += inputs[b, t + k - half, d] * kernel[k, d]


@_compiled
def correlate(inputs: Array, gradient: Array, lengths: Array, to_kernel: Array) -> None:
    size, width = to_kernel.shape
    half = size // 2
    for b in range(len(inputs)):
        for t in range(lengths[b]):
            for k in range(max(0, half - t), min(size, lengths[b] + half - t)):
                for d in range(width):
                    to_kernel[k, d] += inputs[b, t + k - half, d] * gradient[b, t, d]
