"""The matrix products of a large network, as fast as this CPU can do them."""

import warnings
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

_TOP = 127


@cache
def cpu_has(*features: str) -> bool:
    """Whether it has any of these."""
    return any(map(torch.cpu.get_capabilities().get, features))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:  # (N, D) → (N, E)
    """PyTorch's usual routine leaves half the speed of an AMD processor unused."""
    is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_running = not (torch.is_grad_enabled() or torch.jit.is_tracing())
    if is_plain and is_running and cpu_has("avx512_f"):
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class Int8Product:
    """`linear` in 8-bit integers. Each row of either matrix has a scale of its own, which keeps one
    loud frame from coarsening the others."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        whole, scales = _rounded(weight)
        self._scales, self._bias = scales.T, torch.zeros(()) if bias is None else bias
        self._whole = whole.to(torch.int8)
        self._packed = None
        if not cpu_has("avx512_vnni"):  # Without that, `_int_mm` is a plain loop.
            if torch.backends.quantized.engine == "none":  # PyTorch chooses none on ARM.
                torch.backends.quantized.engine = "qnnpack"
            with warnings.catch_warnings(action="ignore"):
                quantised = torch.quantize_per_tensor(whole, 1, 0, torch.qint8)
                self._packed = torch.ops.quantized.linear_prepack(quantised, None)

    def __call__(self, x: Tensor) -> Tensor:  # (N, D) → (N, E)
        whole, scales = _rounded(x)
        if self._packed is None:
            product = torch._int_mm(whole.to(torch.int8), self._whole.T) * scales
        else:
            # It quantises again, by the range that it finds, which this row fixes.
            whole = torch.cat([whole, torch.linspace(-_TOP, _TOP, x.size(1))[None]])
            product = torch.ops.quantized.linear_dynamic(whole, self._packed, True)[:-1] * scales
        return torch.addcmul(self._bias, product, self._scales, out=product)


def _rounded(matrix: Tensor) -> tuple[Tensor, Tensor]:
    largest = matrix.amax(dim=1, keepdim=True).maximum(-matrix.amin(dim=1, keepdim=True))
    scales = largest.clamp_(min=1e-20) / _TOP
    return (matrix / scales).round_(), scales
