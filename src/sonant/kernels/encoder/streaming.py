"""The encoder's branches on one chunk of a stream, where PyTorch's overhead is most of the work.

Each takes (T, D) frames and the branch's parameters, and gives the change to those frames.
"""

import math
from collections.abc import Sequence

import numpy as np
from numba import njit

from sonant.kernels.runtime.jit import Array, with_cache

_fastmath = with_cache(njit, fastmath={"contract", "reassoc"}, error_model="numpy")
_ONE = np.float32(1)


def feed_forward(x: Array, parameters: Sequence[Array]) -> Array:
    gain, shift, expand, bias, project, last_bias = parameters
    return _bias_silu(_layer_norm(x, gain, shift) @ expand.T, bias) @ project.T + last_bias


def gated_convolution(x: Array, parameters: Sequence[Array], behind: Array) -> Array:
    """`behind` has the gated frames before these, and is moved on."""
    kernel, gain, shift, expand, bias, *inner_norm, project, last_bias = parameters
    mixed = _glu_conv(_layer_norm(x, gain, shift) @ expand.T, bias, kernel, behind)
    mixed = _layer_norm(mixed, *inner_norm) if inner_norm else mixed
    return _bias_silu(mixed, np.zeros_like(shift)) @ project.T + last_bias


@_fastmath
def _layer_norm(x: Array, gain: Array, shift: Array) -> Array:
    outputs = np.empty_like(x)
    for t in range(len(x)):
        mean, scale = x[t].mean(), 1 / math.sqrt(x[t].var() + 1e-5)
        for d in range(len(gain)):
            outputs[t, d] = (x[t, d] - mean) * scale * gain[d] + shift[d]
    return outputs


@_fastmath
def _bias_silu(x: Array, bias: Array) -> Array:
    for t in range(len(x)):
        for d in range(len(bias)):
            value = x[t, d] + bias[d]
            x[t, d] = value / (_ONE + math.exp(-value))
    return x


@_fastmath
def _glu_conv(x: Array, bias: Array, kernel: Array, behind: Array) -> Array:
    (back, width), count = behind.shape, len(x)
    known = np.empty((back + count, width), x.dtype)
    outputs = np.zeros((count, width), x.dtype)
    for t in range(back):
        for d in range(width):
            known[t, d] = behind[t, d]
    for t in range(count):
        for d in range(width):
            gate = x[t, width + d] + bias[width + d]
            known[back + t, d] = (x[t, d] + bias[d]) / (_ONE + math.exp(-gate))
    for t in range(count):
        for k in range(min(len(kernel), len(known) - t)):
            output, row, weights = outputs[t], known[t + k], kernel[k]
            for d in range(width):
                output[d] += row[d] * weights[d]
    for t in range(back):
        for d in range(width):
            behind[t, d] = known[count + t, d]
    return outputs
