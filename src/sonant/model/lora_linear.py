"""The matrix products of a large network, as fast as this CPU can do them.

The linear layer of large networks, which can have a low-rank adapter or go to 8 bits.
"""

import warnings
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.utils.errors import SonantError

_INT8_MAX = 127


@cache
def cpu_has(*features: str) -> bool:
    """Whether it has any of these."""
    return any(map(torch.cpu.get_capabilities().get, features))


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:  # (N, D) → (N, E)
    """PyTorch's usual routine leaves half the speed of an AMD processor unused."""
    is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_running = not (torch.is_grad_enabled() or torch.jit.is_tracing())
    if is_plain and is_running and cpu_has("avx512_f"):
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class Int8Linear:
    """`linear` in 8-bit integers. Each row of either matrix has a scale of its own, which keeps one
    loud frame from coarsening the others."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        whole, scales = _quantize_rows(weight)
        self._scales, self._bias = scales.T, torch.zeros(()) if bias is None else bias
        self._int8_weight = whole.to(torch.int8)
        self._packed = None
        if not cpu_has("avx512_vnni"):  # Without that, `_int_mm` is a plain loop.
            if torch.backends.quantized.engine == "none":  # PyTorch chooses none on ARM.
                torch.backends.quantized.engine = "qnnpack"
            with warnings.catch_warnings(action="ignore"):
                quantised = torch.quantize_per_tensor(whole, 1, 0, torch.qint8)
                self._packed = torch.ops.quantized.linear_prepack(quantised, None)

    def __call__(self, x: Tensor) -> Tensor:  # (N, D) → (N, E)
        whole, scales = _quantize_rows(x)
        if self._packed is None:
            product = torch._int_mm(whole.to(torch.int8), self._int8_weight.T) * scales
        else:
            # It quantises again, by the range that it finds, which this row fixes.
            whole = torch.cat([whole, torch.linspace(-_INT8_MAX, _INT8_MAX, x.size(1))[None]])
            product = torch.ops.quantized.linear_dynamic(whole, self._packed, True)[:-1] * scales
        return torch.addcmul(self._bias, product, self._scales, out=product)


def _quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    largest = matrix.amax(dim=1, keepdim=True).maximum(-matrix.amin(dim=1, keepdim=True))
    scales = largest.clamp_(min=1e-20) / _INT8_MAX
    return (matrix / scales).round_(), scales


class LoraLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = True, rank: int = 0) -> None:
        super().__init__(inputs, outputs, bias)
        self._rank = rank
        self._int8: Int8Linear | None = None
        if rank:  # As in LoRA (Hu et al., 2021), it starts by changing nothing.
            self.adapter = nn.ParameterDict(
                {"down": torch.randn(rank, inputs) / inputs**0.5, "up": torch.zeros(outputs, rank)}
            )

    def forward(self, input: Tensor) -> Tensor:  # (N, D)
        if self._int8:
            return self._int8(input)
        output = fast_linear(input, self.weight, self.bias)
        if self._rank:
            output = output + F.linear(F.linear(input, self.adapter["down"]), self.adapter["up"])
        return output

    def merged_weight(self) -> Tensor:
        """The weight with its adapter."""
        return self.weight + (self.adapter["up"] @ self.adapter["down"] if self._rank else 0)

    @torch.no_grad()
    def to_int8(self) -> None:
        self._int8 = Int8Linear(self.merged_weight(), self.bias)
        del self.weight


def quantize_int8(model: nn.Module) -> None:
    """For good: it can then be neither trained nor saved."""
    if not (layers := [one for one in model.modules() if isinstance(one, LoraLinear)]):
        raise SonantError("--int8 speeds up only pretrained encoders. Leave it out for this model.")
    if not layers[0].weight.is_cpu:
        raise SonantError("--int8 is for the CPU. Leave out it, or --device.")
    for layer in layers:
        layer.to_int8()
