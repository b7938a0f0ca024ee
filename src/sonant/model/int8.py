"""Linear layers in 8-bit integers, which take a quarter of the memory and about half the time.

Each row of the weights, and each frame of the input, is rounded at a scale of its own. Pretrained
encoders have a few channels that are far larger than the rest, and would leave those few levels. So
both sides are first rotated by a randomised Hadamard matrix, which keeps their product and spreads
every channel over all the others (Ashkboos et al., 2024, "QuaRot").
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.kernels import INT8_CHUNK, LANES
from sonant.utils.devices import cpu_has

# The largest integer, and the largest norm of the integers in one of the kernel's 16-bit sums. The
# product of the two norms is below 2^15, as is that of a weight and two unsigned inputs.
_WEIGHT_LIMITS, _INPUT_LIMITS = (63.0, 170.0), (127.0, 192.0)
_ROW_PADDING = 64  # Rows that are a power of two apart would compete for the same cache lines.
_QUANTIZE_ROWS = 16  # A thread quantises this many rows at a time.


class Int8Weight(NamedTuple):
    """A quantised matrix (E, D), which stands for `scales * hadamard(ints) * factors`."""

    ints: Tensor  # (E, D)
    scales: Tensor  # (E,)
    factors: Tensor  # (D,)
    """What the input is multiplied by before it is rotated."""

    def dequantize(self) -> Tensor:
        """Return the matrix as floats."""
        return hadamard(self.ints * self.scales[:, None]) * self.factors


class Prologue(NamedTuple):
    """An optional layer norm and then an optional SiLU, applied to a linear layer's input. The
    kernels fuse both into the quantisation of that input."""

    norm: nn.LayerNorm | None = None
    silu: bool = False

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        """The gain and the shift of any layer norm."""
        return (self.norm.weight, self.norm.bias) if self.norm else ()

    def __call__(self, x: Tensor) -> Tensor:
        x = self.norm(x) if self.norm else x
        return F.silu(x) if self.silu else x


NO_PROLOGUE = Prologue()


def can_quantize(inputs: int, outputs: int) -> bool:
    """Return whether a layer has a shape that the kernels take, as in every published encoder."""
    return inputs % INT8_CHUNK == 0 and outputs % LANES == 0


def quantize_weight(weight: Tensor) -> Int8Weight:
    """Quantise a linear layer's weight (E, D), on the CPU."""
    width = weight.size(1)
    # Without random signs, the mean of the channels would all go to one of the rotated ones.
    signs = torch.from_numpy(np.random.default_rng(width).choice([-1, 1], width))
    factors = (signs / _hadamard_size(width) ** 0.5).float()
    ints = torch.empty(weight.shape, dtype=torch.int8)
    scales = _quantize_rows(weight.detach().cpu().float(), factors, _WEIGHT_LIMITS, 0, ints)
    return Int8Weight(ints, scales, factors)


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Return whether autograd must follow what is computed from these tensors."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def int8_linear(
    x: Tensor, weight: Int8Weight, bias: Tensor | None, before: Prologue = NO_PROLOGUE
) -> Tensor:  # (N, D) → (N, E)
    """Apply a quantised layer. The input is quantised too, if the processor gains by that and no
    gradient is needed."""
    multiplies_integers = x.is_cpu and cpu_has("avx2", "avx512_vnni")
    if needs_gradient(x, bias, *before.parameters) or not (multiplies_integers and len(x)):
        return dequantized_linear(before(x), weight, bias)
    bias = torch.zeros_like(weight.scales) if bias is None else bias.detach()
    multiply = _multiply_vnni if cpu_has("avx512_vnni") else _multiply_avx2
    return multiply(x.detach().float(), weight, bias, before)


def dequantized_linear(x: Tensor, weight: Int8Weight, bias: Tensor | None) -> Tensor:
    """Apply a quantised layer to (N, D) in floating point, without quantising the input."""
    rotated = hadamard(x * weight.factors)
    if torch.jit.is_tracing():
        return F.linear(rotated, _OnnxDequantize.apply(weight.ints, weight.scales), bias)
    output = F.linear(rotated, weight.ints.to(rotated.dtype)) * weight.scales
    return output if bias is None else output + bias


class _OnnxDequantize(torch.autograd.Function):
    """Scales the rows of integers by an ONNX operator that is not folded into a float constant."""

    @staticmethod
    def forward(context: Any, ints: Tensor, scales: Tensor) -> Tensor:
        return ints * scales[:, None]

    @staticmethod
    def symbolic(graph: Any, ints: Any, scales: Any) -> Any:
        return graph.op("DequantizeLinear", ints, scales, axis_i=0)


def hadamard(x: Tensor) -> Tensor:  # (N, D) → (N, D)
    """Apply the unnormalised Walsh-Hadamard transform, in the largest blocks that divide D."""
    width = int(x.size(1))
    # A Hadamard matrix is the Kronecker product of two smaller ones, which are cheaper to apply.
    groups = _hadamard_size(width) // INT8_CHUNK
    outer, inner = (_hadamard_matrix(size).to(x) for size in (groups, INT8_CHUNK))
    return (outer @ (x.reshape(-1, groups, INT8_CHUNK) @ inner)).reshape(-1, width)


def _hadamard_size(width: int) -> int:
    return width & -width


@cache
def _hadamard_matrix(size: int) -> Tensor:
    indices = np.arange(size)
    with torch.inference_mode(False):  # It is kept, and may later be needed for a gradient.
        return torch.from_numpy((-1.0) ** np.bitwise_count(indices[:, None] & indices)).float()


def _quantize_rows(
    x: Tensor,
    factors: Tensor,
    limits: tuple[float, float],
    offset: int,
    ints: Tensor,
    before: Prologue = NO_PROLOGUE,
) -> Tensor:
    """Rotate and quantise the rows of `x` into `ints`, and return their scales."""
    from sonant.kernels import int8 as kernels

    scales, scratch = torch.empty(len(x)), _scratch(x.size(1))
    factor_row = factors.numpy()[None]
    norm = [parameter.detach().numpy()[None] for parameter in before.parameters]
    gain, shift = norm or (factor_row[:0], factor_row[:0])  # Empty arrays mean no layer norm.
    arrays = x.contiguous().numpy(), gain, shift, before.silu, factor_row
    outputs = ints.numpy(), scales.numpy()
    kernels.quantize(len(x), _QUANTIZE_ROWS, *arrays, *limits, offset, *outputs, scratch)
    return scales


def _multiply_vnni(x: Tensor, weight: Int8Weight, bias: Tensor, before: Prologue) -> Tensor:
    """Multiply through oneDNN, which uses AVX-512's or AMX's instructions for bytes."""
    from sonant.kernels import int8 as kernels

    ints = torch.empty(x.shape, dtype=torch.int8)
    scales = _quantize_rows(x, weight.factors, _INPUT_LIMITS, 0, ints, before)
    out = torch._int_mm(ints, weight.ints.T).view(torch.float32)
    columns = weight.scales.numpy()[None], bias.numpy()[None]
    kernels.rescale(len(x), _QUANTIZE_ROWS, out.numpy(), scales.numpy(), *columns)
    return out


def _multiply_avx2(x: Tensor, weight: Int8Weight, bias: Tensor, before: Prologue) -> Tensor:
    from sonant.kernels import int8 as kernels

    (rows, width), outputs = x.shape, len(weight.ints)
    ints = torch.empty(rows + -rows % kernels.TILE_ROWS, width + _ROW_PADDING, dtype=torch.int8)
    scales = _quantize_rows(x, weight.factors, _INPUT_LIMITS, kernels.INPUT_OFFSET, ints, before)
    out = torch.empty(rows, outputs)
    scratch = _scratch(width // 4 + width // INT8_CHUNK + kernels.TILE_ROWS, LANES)
    left = ints.numpy(), scales.numpy()
    right = weight.ints.view(torch.float32).numpy(), weight.scales.numpy()[None]
    arrays = *left, *right, bias.numpy()[None], out.numpy(), scratch
    groups = outputs // LANES  # Each thread takes an equal share of these groups of columns.
    kernels.matmul(groups, -(-groups // torch.get_num_threads()), *arrays)
    return out


def _scratch(*shape: int) -> Any:
    """Return an array of this shape for each thread. PyTorch aligns it to a cache line."""
    return torch.empty(torch.get_num_threads(), *shape).numpy()
