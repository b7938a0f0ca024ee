"""The linear layer of large networks, which can have a low-rank adapter or go to 8 bits."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.errors import SonantError
from sonant.kernels.products import Int8Product, linear


class Dense(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = True, rank: int = 0) -> None:
        super().__init__(inputs, outputs, bias)
        self._rank = rank
        self._int8: Int8Product | None = None
        if rank:  # As in LoRA (Hu et al., 2021), it starts by changing nothing.
            self.adapter = nn.ParameterDict(
                {"down": torch.randn(rank, inputs) / inputs**0.5, "up": torch.zeros(outputs, rank)}
            )

    def forward(self, input: Tensor) -> Tensor:  # (N, D)
        if self._int8:
            return self._int8(input)
        output = linear(input, self.weight, self.bias)
        if self._rank:
            output = output + F.linear(F.linear(input, self.adapter["down"]), self.adapter["up"])
        return output

    def merged(self) -> Tensor:
        """The weight with its adapter."""
        return self.weight + (self.adapter["up"] @ self.adapter["down"] if self._rank else 0)

    @torch.no_grad()
    def to_int8(self) -> None:
        self._int8 = Int8Product(self.merged(), self.bias)
        del self.weight


def to_int8(model: nn.Module) -> None:
    """For good: it can then be neither trained nor saved."""
    if not (layers := [one for one in model.modules() if isinstance(one, Dense)]):
        raise SonantError("--int8 speeds up only pretrained encoders. Leave it out for this model.")
    if not layers[0].weight.is_cpu:
        raise SonantError("--int8 is for the CPU. Leave out it, or --device.")
    for layer in layers:
        layer.to_int8()
