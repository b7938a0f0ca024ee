"""The pre-norm Transformer decoder and LM, with rotary positions (RoPE) and a key-value cache."""

from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.decoders import base
from sonant.model.decoders.base import DecoderMemory, DecoderOutput, DecoderState, split_heads
from sonant.model.encoders.blocks import apply_rotary, validate_heads
from sonant.model.taps import Frames


class TransformerDecoderSettings(base.DecoderSettings):
    """A Transformer decoder."""

    kind: str = "transformer"
    layers: PositiveInt = 2
    """The number of layers."""
    heads: PositiveInt = 2
    """The number of attention heads."""
    expansion: PositiveInt = 4
    """The feed-forward width, as a multiple of the width."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if "width" in self.model_fields_set:
            validate_heads(self.width, self.heads)
        return self

    def build(self, vocab_size: int, frame_width: int | None) -> base.DecoderNetwork:
        return TransformerDecoder(self, vocab_size, frame_width)


class CrossAttention(nn.Module):
    """Multi-head attention from the tokens to the encoder's frames."""

    def __init__(self, width: int, heads: int, frame_width: int) -> None:
        super().__init__()
        self._heads, self.norm = heads, nn.LayerNorm(width)
        self.query, self.project = nn.Linear(width, width), nn.Linear(width, width)
        self.expand = nn.Linear(frame_width, 2 * width)

    def project_memory(self, frames: Tensor) -> Tensor:
        """Compute the frames' keys and values, stacked as (B, 2, H, T, D / H)."""
        keys, values = self.expand(frames).chunk(2, 2)
        return torch.stack([split_heads(keys, self._heads), split_heads(values, self._heads)], 1)

    def forward(self, x: Tensor, keys_values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output for `x`, (B · K, U, D), and the weights, (B, H, K · U, T)."""
        keys, values = keys_values.unbind(1)
        queries = self.query(self.norm(x)).view(keys.size(0), -1, x.size(2))  # (B, K · U, D)
        energies = split_heads(queries, self._heads) @ keys.mT
        weights = mask.add(energies, alpha=keys.size(3) ** -0.5).softmax(dim=-1)
        return self.project((weights @ values).transpose(1, 2).reshape(x.shape)), weights


class DecoderBlock(nn.Module):
    """Causal self-attention, cross-attention unless it is in an LM, and a feed-forward layer."""

    def __init__(self, settings: TransformerDecoderSettings, frame_width: int | None) -> None:
        super().__init__()
        width, self._heads = settings.width, settings.heads
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(settings.dropout)
        self.expand, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        # The cross-attention. Model files store its weights under this name.
        self.listening = CrossAttention(width, settings.heads, frame_width) if frame_width else None
        inner = settings.expansion * width
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, inner), nn.SiLU(), nn.Linear(inner, width)
        )

    def forward(
        self, x: Tensor, cache: Tensor, memory: DecoderMemory
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the output for `x`, (N, U, D), the new cache, and any cross-attention weights.

        `cache` holds the keys and values of the earlier tokens, as (N, 2, H, tokens, D / H).
        """
        num_new, num_cached = x.size(1), cache.size(3)
        qkv = self.expand(self.norm(x)).unflatten(2, (3, self._heads, -1)).permute(0, 2, 3, 1, 4)
        query, key = apply_rotary(qkv[:, :2], num_cached).unbind(1)
        cache = torch.cat([cache, torch.stack([key, qkv[:, 2]], dim=1)], dim=3)
        is_visible = x.new_ones(num_new, num_cached + num_new, dtype=torch.bool).tril(num_cached)
        attended = F.scaled_dot_product_attention(query, cache[:, 0], cache[:, 1], is_visible)
        x = x + self.dropout(self.project(attended.transpose(1, 2).flatten(2)))
        weights = None
        if self.listening:
            context, weights = self.listening(x, *memory)
            x = x + self.dropout(context)
        return x + self.dropout(self.feed_forward(x)), cache, weights


class TransformerDecoder(base.DecoderNetwork):
    """A stack of decoder blocks. Its state is their key-value caches."""

    def __init__(
        self, settings: TransformerDecoderSettings, vocab_size: int, frame_width: int | None
    ) -> None:
        super().__init__()
        self._heads, self._width = settings.heads, settings.width
        self.embedding = nn.Embedding(vocab_size, settings.width)
        blocks = [DecoderBlock(settings, frame_width) for _ in range(settings.layers)]
        self.layers, self.norm = nn.ModuleList(blocks), nn.LayerNorm(settings.width)
        self._cross_attentions = [block.listening for block in blocks if block.listening]

    def init_memory(self, frames: Frames) -> DecoderMemory:
        # The encoders have only relative positions, so sinusoidal absolute ones are added here.
        values = frames.masked_values()
        half = values.size(2) // 2
        positions = apply_rotary(F.pad(values.new_ones(values.size(1), half), (0, half)))
        values = values + F.pad(positions, (0, values.size(2) % 2))
        keys_values = [attention.project_memory(values) for attention in self._cross_attentions]
        return *keys_values, base.padding_bias(frames)

    def init_state(
        self, count: int, memory: DecoderMemory, carried: Tensor | None = None
    ) -> DecoderState:
        shape = count, 2, self._heads, 0, self._width // self._heads
        return (self.embedding.weight.new_zeros(shape),) * len(self.layers)

    def forward(self, tokens: Tensor, state: DecoderState, memory: DecoderMemory) -> DecoderOutput:
        x, caches, weights = self.embedding(tokens), [], None
        for i, (block, cache) in enumerate(zip(self.layers, state, strict=True)):
            x, cache, weights = block(x, cache, (memory[i], memory[-1]) if memory else ())
            caches.append(cache)
        attention = None if weights is None else weights.mean(dim=1).view(*tokens.shape, -1)
        return DecoderOutput(self.norm(x), tuple(caches), attention)

    @torch.no_grad()
    def init_from_lm(self, lm: base.DecoderNetwork) -> None:
        """The cross-attention's output starts at zero, so the decoder begins as exactly the LM."""
        super().init_from_lm(lm)
        for attention in self._cross_attentions:
            for param in attention.project.parameters():
                param.zero_()
