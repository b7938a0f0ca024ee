"""`LoraLinear` is the linear layer of the pretrained encoders.

It has optional LoRA adapters and int8 weights, and uses the fastest matrix product that this CPU
has.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.int8 import (
    NO_PROLOGUE,
    Int8Weight,
    Prologue,
    can_quantize,
    dequantized_linear,
    int8_linear,
    quantize_weight,
)
from sonant.utils.devices import cpu_has
from sonant.utils.errors import SonantError

_INT8_KEYS = "weight", "scales", "factors"  # The buffers that hold an `Int8Weight`.


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:  # (N, D) → (N, E)
    """Compute `F.linear`, in inference through oneDNN where that is faster: PyTorch's usual routine
    reaches only half the speed of an AMD processor."""
    is_float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_inference = not (torch.is_grad_enabled() or torch.jit.is_tracing())
    if is_float32 and is_inference and cpu_has("avx512_f"):
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class LoraLinear(nn.Linear):
    """A linear layer that has, if `rank` is not 0, a low-rank adapter (LoRA; Hu et al., 2021).

    With `int8`, the weight is a quantised buffer, which cannot learn and is zero until it is
    loaded. A layer whose shape the kernels do not take keeps its floats.
    """

    def __init__(
        self, inputs: int, outputs: int, bias: bool = True, rank: int = 0, int8: bool = False
    ) -> None:
        int8 = int8 and can_quantize(inputs, outputs)
        super().__init__(inputs, outputs, bias, device="meta" if int8 else None)
        if int8:
            ints = torch.zeros(outputs, inputs, dtype=torch.int8)
            self.set_int8_weight(Int8Weight(ints, torch.zeros(outputs), torch.zeros(inputs)))
            self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None  # type: ignore[assignment]
        self.quantizes_input = True
        """Whether a quantised weight is multiplied in integers, where that is faster."""
        self._rank = rank
        if rank:  # `up` starts at zero, so that at first the adapter changes nothing.
            self.adapter = nn.ParameterDict(
                {"down": torch.randn(rank, inputs) / inputs**0.5, "up": torch.zeros(outputs, rank)}
            )

    @property
    def is_int8(self) -> bool:
        """Whether the weight is quantised."""
        return self.weight.dtype == torch.int8

    @property
    def uses_kernels(self) -> bool:
        """Whether it may call the compiled int8 kernels. Export turns that off, since they cannot
        be traced."""
        return self.is_int8 and self.quantizes_input

    def forward(self, input: Tensor, before: Prologue = NO_PROLOGUE) -> Tensor:  # (N, D)
        if self._rank or not self.uses_kernels:
            input, before = before(input), NO_PROLOGUE
        if self.uses_kernels:
            output = int8_linear(input, self._int8_weight(), self.bias, before)
        elif self.is_int8:
            output = dequantized_linear(input, self._int8_weight(), self.bias)
        else:
            output = fast_linear(input, self.weight, self.bias)
        if self._rank:
            output = output + F.linear(F.linear(input, self.adapter["down"]), self.adapter["up"])
        return output

    def merged_weight(self) -> Tensor:
        """Return the weight as floats, with any adapter merged into it."""
        weight = self._int8_weight().dequantize() if self.is_int8 else self.weight
        return weight + self.adapter["up"] @ self.adapter["down"] if self._rank else weight

    def set_int8_weight(self, weight: Int8Weight) -> None:
        """Replace the floating-point weight by a quantised one."""
        del self.weight
        for key, tensor in zip(_INT8_KEYS, weight, strict=True):
            self.register_buffer(key, tensor)

    def _int8_weight(self) -> Int8Weight:
        return Int8Weight(*(getattr(self, key) for key in _INT8_KEYS))


def quantize_int8(model: nn.Module) -> None:
    """Quantise the `LoraLinear` layers in place. The model's settings then no longer describe its
    weights, so it is for inference only."""
    layers = [module for module in model.modules() if isinstance(module, LoraLinear)]
    if not layers:
        raise SonantError("--int8 speeds up only pretrained encoders. Leave it out for this model.")
    if not layers[0].weight.is_cpu:
        raise SonantError("--int8 is for the CPU only. Leave out either --int8 or --device.")
    for layer in layers:
        if not layer.is_int8 and can_quantize(layer.in_features, layer.out_features):
            layer.set_int8_weight(quantize_weight(layer.weight))


def multiply_in_floats(model: nn.Module) -> None:
    """Make the quantised `LoraLinear` layers leave their inputs unrounded, as exported ones do."""
    for layer in model.modules():
        if isinstance(layer, LoraLinear):
            layer.quantizes_input = False


def match_quantization(weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Return a state dict with each layer in integers or in floats, as that layer is in `model`."""
    converted = dict(weights)
    for name, layer in model.named_modules():
        keys = [f"{name}.{key}" for key in _INT8_KEYS]
        if not isinstance(layer, LoraLinear) or keys[0] not in weights:
            continue
        weight = weights[keys[0]]
        if weight.dtype == torch.int8 and not layer.is_int8:
            converted[keys[0]] = Int8Weight(*map(converted.pop, keys)).dequantize()
        elif layer.is_int8 and weight.is_floating_point() and weight.shape == layer.weight.shape:
            converted |= zip(keys, quantize_weight(weight), strict=True)
    return converted
