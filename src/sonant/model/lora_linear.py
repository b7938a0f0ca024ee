"""`LoraLinear` is the linear layer of the pretrained encoders.

It has optional LoRA adapters and int8 quantisation, and uses the fastest matrix product that this
CPU has.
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
    """Return whether the processor has any of these features, such as `avx512_f`."""
    return any(map(torch.cpu.get_capabilities().get, features))


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:  # (N, D) → (N, E)
    """Compute `F.linear`, in inference through oneDNN where that is faster: PyTorch's usual routine
    reaches only half the speed of an AMD processor."""
    is_float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_inference = not (torch.is_grad_enabled() or torch.jit.is_tracing())
    if is_float32 and is_inference and cpu_has("avx512_f"):
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class Int8Linear:
    """A linear layer in 8-bit integers, with dynamic quantisation of its input.

    Each row of either matrix has a scale of its own, so one loud frame does not coarsen the others.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        ints, scales = _quantize_rows(weight)
        self._scales = scales.T
        self._bias = torch.zeros(()) if bias is None else bias
        self._int8_weight = ints.to(torch.int8)
        self._packed = None
        if not cpu_has("avx512_vnni"):  # Without that, `_int_mm` is a plain loop.
            if torch.backends.quantized.engine == "none":  # PyTorch chooses none on ARM.
                torch.backends.quantized.engine = "qnnpack"
            with warnings.catch_warnings(action="ignore"):
                quantised = torch.quantize_per_tensor(ints, 1, 0, torch.qint8)
                self._packed = torch.ops.quantized.linear_prepack(quantised, None)

    def __call__(self, x: Tensor) -> Tensor:  # (N, D) → (N, E)
        ints, scales = _quantize_rows(x)
        if self._packed is None:
            product = torch._int_mm(ints.to(torch.int8), self._int8_weight.T) * scales
        else:
            # This routine quantises again, by the range that it finds. An extra row fixes that.
            ints = torch.cat([ints, torch.linspace(-_INT8_MAX, _INT8_MAX, x.size(1))[None]])
            product = torch.ops.quantized.linear_dynamic(ints, self._packed, True)[:-1] * scales
        return torch.addcmul(self._bias, product, self._scales, out=product)


def _quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows scaled and rounded to within ±127, still as floats, and their scales."""
    largest = matrix.amax(dim=1, keepdim=True).maximum(-matrix.amin(dim=1, keepdim=True))
    scales = largest.clamp_(min=1e-20) / _INT8_MAX
    return (matrix / scales).round_(), scales


class LoraLinear(nn.Linear):
    """A linear layer that has, if `rank` is not 0, a low-rank adapter (LoRA; Hu et al., 2021)."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True, rank: int = 0) -> None:
        super().__init__(inputs, outputs, bias)
        self._rank = rank
        self._int8: Int8Linear | None = None
        if rank:  # `up` starts at zero, so that at first the adapter changes nothing.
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
        """Return the weight with any adapter merged into it."""
        return self.weight + (self.adapter["up"] @ self.adapter["down"] if self._rank else 0)

    @torch.no_grad()
    def to_int8(self) -> None:
        """Replace the weight and any adapter by one quantised weight."""
        self._int8 = Int8Linear(self.merged_weight(), self.bias)
        del self.weight


def quantize_int8(model: nn.Module) -> None:
    """Quantise the `LoraLinear` layers in place. The model then cannot be trained or saved."""
    layers = [module for module in model.modules() if isinstance(module, LoraLinear)]
    if not layers:
        raise SonantError("--int8 speeds up only pretrained encoders. Leave it out for this model.")
    if not layers[0].weight.is_cpu:
        raise SonantError("--int8 is for the CPU only. Leave out either --int8 or --device.")
    for layer in layers:
        layer.to_int8()
