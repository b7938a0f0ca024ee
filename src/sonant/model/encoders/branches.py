"""The residual branches that the lean encoder, the Conformer and the Transformer are made of."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.kernels.depthwise import depthwise_conv
from sonant.model.encoders.packing import Packing


class Branch(nn.Module):
    """x + scale · dropout(transform(norm(x)))"""

    def __init__(self, width: int, dropout: float, scale: float = 1.0) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self._keep, self._scale = 1 - dropout, scale

    def transform(self, x: Tensor, packing: Packing) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, packing: Packing) -> Tensor:  # (N, D)
        change = self.transform(self.norm(x), packing)
        if not self.training or self._keep == 1:
            return x.add(change, alpha=self._scale)
        # Whole channels drop: on a CPU, drawing a mask for every frame costs more than the layer.
        kept = x.new_empty(len(packing.lengths), x.size(1)).bernoulli_(self._keep)  # (B, D)
        return x.addcmul(change, kept.index_select(0, packing.rows), value=self._scale / self._keep)


class FeedForward(Branch):
    def __init__(self, width: int, expansion: int, dropout: float, scale: float = 1.0) -> None:
        super().__init__(width, dropout, scale)
        self.expand = nn.Linear(width, expansion * width)
        self.project = nn.Linear(expansion * width, width)

    def transform(self, x: Tensor, packing: Packing) -> Tensor:
        return self.project(F.silu(self.expand(x)))


class GatedConvolution(Branch):
    def __init__(self, width: int, kernel: int, dropout: float, inner_norm: bool = False) -> None:
        super().__init__(width, dropout)
        self.expand = nn.Linear(width, 2 * width)
        self.kernel = nn.Parameter(torch.empty(kernel, width).uniform_(-1, 1) / kernel**0.5)
        # The Conformer's batch norm would let padding and batch size change a transcript.
        self.inner_norm = nn.LayerNorm(width) if inner_norm else nn.Identity()
        self.project = nn.Linear(width, width)

    def transform(self, x: Tensor, packing: Packing) -> Tensor:
        mixed = depthwise_conv(F.glu(self.expand(x)), self.kernel, packing.lengths)
        return self.project(F.silu(self.inner_norm(mixed)))


class SelfAttention(Branch):
    def __init__(self, width: int, heads: int, dropout: float, rotary: bool = False) -> None:
        super().__init__(width, dropout)
        self._heads, self._rotary = heads, rotary
        self.expand = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)

    def transform(self, x: Tensor, packing: Packing) -> Tensor:
        split = packing.unpack(self.expand(x)).unflatten(
            2, (3, self._heads, -1)
        )  # (B, T, 3, H, D / H)
        query, key, value = (part.transpose(1, 2) for part in split.unbind(2))  # (B, H, T, D / H)
        if self._rotary:
            query, key = rotate(query), rotate(key)
        attended = F.scaled_dot_product_attention(query, key, value, packing.is_real[:, None, None])
        return self.project(packing.pack(attended.transpose(1, 2).flatten(2)))


def check_heads(width: int, heads: int) -> None:
    if width % (2 * heads):
        raise ValueError(
            f"a width of {width} cannot be shared by {heads} attention heads. "
            f"Make it a multiple of {2 * heads}."
        )


def rotate(x: Tensor, first: int = 0) -> Tensor:  # (..., T, D), D even
    """Rotary positions (Su et al., 2021): products then depend on distance, not on place."""
    frames, half = x.size(-2), x.size(-1) // 2
    rates = 10_000 ** -(torch.arange(half, device=x.device, dtype=x.dtype) / half)
    angles = torch.arange(first, first + frames, device=x.device)[:, None] * rates  # (T, D / 2)
    cos, sin = angles.cos(), angles.sin()
    left, right = x.chunk(2, dim=-1)
    return torch.cat([left * cos - right * sin, left * sin + right * cos], dim=-1)
