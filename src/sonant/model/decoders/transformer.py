"""The pre-norm Transformer decoder, with rotary positions. Its state is its keys and values."""

from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.decoders.base import (
    DecoderMemory,
    DecoderNetwork,
    DecoderOutput,
    DecoderSettings,
    DecoderState,
    padding_bias,
    split_heads,
)
from sonant.model.encoders.blocks import apply_rotary, validate_heads
from sonant.model.taps import Frames


class TransformerDecoderSettings(DecoderSettings):
    """Transformer layers."""

    kind: str = "transformer"
    layers: PositiveInt = 2
    heads: PositiveInt = 2
    expansion: PositiveInt = 4
    """The feed-forward width, as a multiple of the width."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if "width" in self.model_fields_set:
            validate_heads(self.width, self.heads)
        return self

    def build(self, tokens: int, frame_width: int | None) -> DecoderNetwork:
        return TransformerDecoder(self, tokens, frame_width)


class CrossAttention(nn.Module):
    """Attention to the frames."""

    def __init__(self, width: int, heads: int, frame_width: int) -> None:
        super().__init__()
        self._heads, self.norm = heads, nn.LayerNorm(width)
        self.query, self.project = nn.Linear(width, width), nn.Linear(width, width)
        self.expand = nn.Linear(frame_width, 2 * width)

    def project_memory(
        self, frames: Tensor
    ) -> Tensor:  # (B, 2, H, T, D / H), the keys and the values
        return torch.stack(
            [split_heads(one, self._heads) for one in self.expand(frames).chunk(2, 2)], 1
        )

    def forward(self, x: Tensor, remembered: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = remembered.unbind(1)
        together = self.query(self.norm(x)).view(keys.size(0), -1, x.size(2))  # (B, K · U, D)
        energies = split_heads(together, self._heads) @ keys.mT
        weights = hidden.add(energies, alpha=keys.size(3) ** -0.5).softmax(dim=-1)
        return self.project((weights @ values).transpose(1, 2).reshape(x.shape)), weights


class DecoderBlock(nn.Module):
    def __init__(self, settings: TransformerDecoderSettings, frame_width: int | None) -> None:
        super().__init__()
        width, self._heads = settings.width, settings.heads
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(settings.dropout)
        self.expand, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.listening = CrossAttention(width, settings.heads, frame_width) if frame_width else None
        inner = settings.expansion * width
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, inner), nn.SiLU(), nn.Linear(inner, width)
        )

    def forward(
        self, x: Tensor, cache: Tensor, memory: DecoderMemory
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`cache` is (N, 2, H, tokens so far, D / H). Also gives the new one, and the attention."""
        count, seen, weights = x.size(1), cache.size(3), None
        split = self.expand(self.norm(x)).unflatten(2, (3, self._heads, -1)).permute(0, 2, 3, 1, 4)
        query, key = apply_rotary(split[:, :2], seen).unbind(1)
        cache = torch.cat([cache, torch.stack([key, split[:, 2]], dim=1)], dim=3)
        is_earlier = x.new_ones(count, seen + count, dtype=torch.bool).tril(seen)
        attended = F.scaled_dot_product_attention(query, cache[:, 0], cache[:, 1], is_earlier)
        x = x + self.dropout(self.project(attended.transpose(1, 2).flatten(2)))
        if self.listening:
            heard, weights = self.listening(x, *memory)
            x = x + self.dropout(heard)
        return x + self.dropout(self.feed_forward(x)), cache, weights


class TransformerDecoder(DecoderNetwork):
    def __init__(
        self, settings: TransformerDecoderSettings, tokens: int, frame_width: int | None
    ) -> None:
        super().__init__()
        self._heads, self._width = settings.heads, settings.width
        self.embedding = nn.Embedding(tokens, settings.width)
        blocks = [DecoderBlock(settings, frame_width) for _ in range(settings.layers)]
        self.layers, self.norm = nn.ModuleList(blocks), nn.LayerNorm(settings.width)
        self._cross_attentions = [block.listening for block in blocks if block.listening]

    def init_memory(self, frames: Frames) -> DecoderMemory:
        # Our encoders know only distances, and the decoder has to tell frames' order.
        values = frames.masked_values()
        half = values.size(2) // 2
        waves = apply_rotary(F.pad(values.new_ones(values.size(1), half), (0, half)))
        values = values + F.pad(waves, (0, values.size(2) % 2))
        return *(one.project_memory(values) for one in self._cross_attentions), padding_bias(frames)

    def init_state(
        self, count: int, memory: DecoderMemory, carried: Tensor | None = None
    ) -> DecoderState:
        shape = count, 2, self._heads, 0, self._width // self._heads
        return (self.embedding.weight.new_zeros(shape),) * len(self.layers)

    def forward(self, tokens: Tensor, state: DecoderState, memory: DecoderMemory) -> DecoderOutput:
        x, caches, weights = self.embedding(tokens), [], None
        for at, (block, cache) in enumerate(zip(self.layers, state, strict=True)):
            x, cache, weights = block(x, cache, memory and (memory[at], memory[-1]))
            caches.append(cache)
        attention = None if weights is None else weights.mean(dim=1).view(*tokens.shape, -1)
        return DecoderOutput(self.norm(x), tuple(caches), attention)

    @torch.no_grad()
    def init_from_lm(self, lm: DecoderNetwork) -> None:
        super().init_from_lm(lm)
        for listening in self._cross_attentions:
            for parameter in listening.project.parameters():
                parameter.zero_()
