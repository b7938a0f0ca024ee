"""Encoder modules for one chunk of a stream, where PyTorch's overhead would be most of the work.

Each public function takes the chunk's frames (T, D) and the parameters of a module of
`model/encoders/blocks`, and returns what that module adds to the frames.
"""

import math
from collections.abc import Sequence

import numpy as np
from numba import njit

from sonant.kernels.runtime.jit import Array, with_cache

_fastmath = with_cache(njit, fastmath={"contract", "reassoc"}, error_model="numpy")
_ONE = np.float32(1)


def feed_forward(x: Array, params: Sequence[Array]) -> Array:
    """Compute the residual branch of a `FeedForward`."""
    gain, shift, expand, bias, project, out_bias = params
    return _bias_silu(_layer_norm(x, gain, shift) @ expand.T, bias) @ project.T + out_bias


def conv_module(x: Array, params: Sequence[Array], past: Array) -> Array:
    """Compute the residual branch of a `ConvModule`. `past` (left context, D) holds the GLU's
    outputs for the frames before this chunk, and is updated in place."""
    kernel, gain, shift, expand, bias, *inner_norm, project, out_bias = params
    mixed = _glu_conv(_layer_norm(x, gain, shift) @ expand.T, bias, kernel, past)
    mixed = _layer_norm(mixed, *inner_norm) if inner_norm else mixed
    return _bias_silu(mixed, np.zeros_like(shift)) @ project.T + out_bias


@_fastmath
def _layer_norm(x: Array, gain: Array, shift: Array) -> Array:
    y = np.empty_like(x)
    for t in range(len(x)):
        mean, scale = x[t].mean(), 1 / math.sqrt(x[t].var() + 1e-5)
        for d in range(len(gain)):
            y[t, d] = (x[t, d] - mean) * scale * gain[d] + shift[d]
    return y


@_fastmath
def _bias_silu(x: Array, bias: Array) -> Array:
    for t in range(len(x)):
        for d in range(len(bias)):
            value = x[t, d] + bias[d]
            x[t, d] = value / (_ONE + math.exp(-value))
    return x


@_fastmath
def _glu_conv(x: Array, bias: Array, kernel: Array, past: Array) -> Array:
    left_context, width = past.shape
    length = len(x)
    gated = np.empty((left_context + length, width), x.dtype)
    y = np.zeros((length, width), x.dtype)
    for t in range(left_context):
        for d in range(width):
            gated[t, d] = past[t, d]
    for t in range(length):
        for d in range(width):
            gate = x[t, width + d] + bias[width + d]
            gated[left_context + t, d] = (x[t, d] + bias[d]) / (_ONE + math.exp(-gate))
    for t in range(length):
        for k in range(min(len(kernel), len(gated) - t)):
            output, row, weights = y[t], gated[t + k], kernel[k]
            for d in range(width):
                output[d] += row[d] * weights[d]
    for t in range(left_context):
        for d in range(width):
            past[t, d] = gated[length + t, d]
    return y
