"""The parts of wav2vec 2.0, of its relatives, and of Whisper's encoder.

`transformers` has these too, but its versions let padding change the result, cannot start from a
middle layer, and in Whisper take nothing but 30 seconds. The tests hold these to those.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.dense import Dense
from sonant.model.taps import Frames


class PositionFront(nn.Module):
    """A linear map, to which wide grouped convolutions add each frame's place."""

    def __init__(
        self, inputs: int, width: int, kernel: int, groups: int, layers: int, has_norm: bool
    ) -> None:
        super().__init__()
        self.project = nn.Linear(inputs, width)
        self.positions = nn.ModuleList(
            nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=groups)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width) if has_norm else nn.Identity()

    def forward(self, inputs: Frames) -> Frames:
        x = change = self.project(inputs.values)
        for convolution in self.positions:
            change = convolution(Frames(change, inputs.lengths).zeroed().mT).mT[:, : x.size(1)]
            is_deep = len(self.positions) > 1  # As in data2vec.
            change = F.gelu(F.layer_norm(change, x.shape[2:]) if is_deep else change)
        return Frames(self.norm((x + change).to(inputs.values.dtype)), inputs.lengths)


class WhisperFront(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Conv1d(inputs, width, 3, 1, 1),
            nn.Conv1d(width, width, 3, 2, 1),
        )

    def forward(self, inputs: Frames) -> Frames:
        x = Frames(F.gelu(self.first(inputs.zeroed().mT)).mT, inputs.lengths)
        y = F.gelu(self.second(x.zeroed().mT)).mT
        rates = torch.logspace(0, -4, y.size(2) // 2, device=y.device)
        angles = torch.arange(y.size(1), device=y.device)[:, None] * rates
        return Frames(y + torch.cat([angles.sin(), angles.cos()], dim=1), -(-inputs.lengths // 2))


class Distances(nn.Module):
    """WavLM's bias for each head, by distance: exact when near, then logarithmic up to a limit."""

    def __init__(self, heads: int, buckets: int, farthest: int) -> None:
        super().__init__()
        self.embedding, self._half, self._farthest = (
            nn.Embedding(buckets, heads),
            buckets // 2,
            farthest,
        )

    def forward(self, count: int) -> Tensor:  # (H, T, T)
        times, exact = torch.arange(count, device=self.embedding.weight.device), self._half // 2
        apart = (ahead := times - times[:, None]).abs()
        share = (apart.clamp(min=exact) / exact).log() / math.log(self._farthest / exact)
        far = (exact + share * (self._half - exact)).long().clamp(max=self._half - 1)
        return self.embedding(apart.where(apart < exact, far) + self._half * (ahead > 0)).permute(
            2, 0, 1
        )


class Gate(nn.Module):
    """How much of that bias each frame wants."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.project, self.gain = nn.Linear(width // heads, 8), nn.Parameter(torch.ones(heads))

    def forward(self, x: Tensor) -> Tensor:  # (T, D) → (H, T, 1)
        summed = self.project(x.unflatten(1, (len(self.gain), -1))).unflatten(2, (2, 4)).sum(dim=3)
        first, second = summed.sigmoid().unbind(2)
        return (first * (second * self.gain - 1) + 2).T[..., None]


class Layer(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        inner: int,
        *,
        pre_norm: bool,
        dropout: float,
        rank: int,
        has_gate: bool,
        bottleneck: int,
    ) -> None:
        super().__init__()
        self._heads, self._pre_norm, self._dropout = heads, pre_norm, dropout
        self.split, self.join = Dense(width, 3 * width, rank=rank), Dense(width, width, rank=rank)
        self.expand, self.project = Dense(width, inner, rank=rank), Dense(inner, width, rank=rank)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.gate = Gate(width, heads) if has_gate else None
        self.bottleneck = None
        if bottleneck:  # MMS has one for each language.
            narrow, widen = nn.Linear(width, bottleneck), nn.Linear(bottleneck, width)
            self.bottleneck = nn.Sequential(nn.LayerNorm(width), narrow, nn.ReLU(), widen)

    def forward(self, x: Tensor, lengths: list[int], bias: Tensor | None) -> Tensor:
        """The utterances lie end to end: (N, D)."""
        if self._pre_norm:
            x = x + self._attend(self.norm1(x), lengths, bias)
            x = x + self._feed(self.norm2(x))
        else:
            x = self.norm1(x + self._attend(x, lengths, bias))
            x = self.norm2(x + self._feed(x))
        return x + self.bottleneck(x) if self.bottleneck else x

    def _attend(self, x: Tensor, lengths: list[int], bias: Tensor | None) -> Tensor:
        parts = []
        for own, split in zip(x.split(lengths), self.split(x).split(lengths), strict=True):
            query, key, value = split.unflatten(1, (3, 1, self._heads, -1)).permute(1, 2, 3, 0, 4)
            mask = None
            if self.gate and bias is not None:
                mask = self.gate(own) * bias[:, : own.size(0), : own.size(0)]
            attended = F.scaled_dot_product_attention(query, key, value, mask)
            parts.append(attended[0].transpose(0, 1).flatten(1))
        return F.dropout(self.join(torch.cat(parts)), self._dropout, self.training)

    def _feed(self, x: Tensor) -> Tensor:
        return F.dropout(self.project(F.gelu(self.expand(x))), self._dropout, self.training)
