"""These layers of wav2letter's architecture files work on sequences of vectors.

They are RNNs, position embeddings, and flashlight's Transformer and Conformer layers.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from sonant.compat.wav2letter.arch_layers import ArchLayer, ArchTensor
from sonant.model.taps import Frames
from sonant.utils.errors import SonantError


class ArchSequenceLayer(ArchLayer):
    """A layer that takes the features on axis 0 as (B, T, D) frames."""

    def forward(self, x: ArchTensor) -> ArchTensor:
        return x.map_frames(self.forward_frames)

    def forward_frames(self, frames: Frames) -> Tensor:
        """Return the output (B, T, D), for frames whose padding is zero."""
        raise NotImplementedError


class ArchRnn(ArchSequenceLayer):
    """`RNN`, `GRU` and `LSTM`: a stack of recurrent layers of the class `rnn_type`."""

    def __init__(
        self,
        rnn_type: Any,
        inputs: int,
        hidden: int,
        layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        options = {"bidirectional": bidirectional, "dropout": dropout if layers > 1 else 0}
        self.network = rnn_type(inputs, hidden, layers, batch_first=True, **options)

    def forward_frames(self, frames: Frames) -> Tensor:
        if torch.jit.is_tracing():  # Packed sequences cannot be traced for export.
            rows = zip(frames.values, frames.lengths, strict=True)
            outputs = [self.network(row[None, :length])[0] for row, length in rows]
            count = frames.values.size(1)
            return torch.cat([F.pad(y, (0, 0, 0, count - y.size(1))) for y in outputs])
        packed = pack_padded_sequence(frames.values, frames.lengths, True, enforce_sorted=False)
        return pad_packed_sequence(self.network(packed)[0], True, 0, frames.values.size(1))[0]


class ArchPositionEmbedding(ArchSequenceLayer):
    """`POSEMB`: adds a learned embedding of each frame's position."""

    def __init__(self, width: int, max_frames: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(max_frames, width).uniform_(-0.1, 0.1))
        self.dropout = nn.Dropout(dropout)

    def forward_frames(self, frames: Frames) -> Tensor:
        count = frames.values.size(1)
        if count > len(self.table):
            raise SonantError(
                f"POSEMB has {len(self.table)} positions, and an input has {count} frames. Raise "
                "it, or lower data.train.max_seconds and model.decode.piece_seconds."
            )
        return frames.values + self.dropout(self.table[:count])


class ArchSinusoidalEmbedding(ArchSequenceLayer):
    """`SINPOSEMB`: scales the input, and adds interleaved sines and cosines of the position."""

    def __init__(self, width: int, scale: float = 1.0) -> None:
        super().__init__()
        self._width, self._scale = width, scale

    def forward_frames(self, frames: Frames) -> Tensor:
        x = frames.values
        columns, times = (torch.arange(size).to(x) for size in (self._width, x.size(1)))
        angles = times[:, None] * 10_000 ** -((columns - columns % 2) / self._width)
        return x * self._scale + torch.sin(angles + columns % 2 * torch.pi / 2)


class _RelativeAttention(nn.Module):
    """Self-attention with relative positions: a learned vector for each distance below `span` is
    added to the keys."""

    def __init__(self, width: int, heads: int, span: int, dropout: float, is_causal: bool = False):
        super().__init__()
        if width % heads:
            raise ValueError(f"a width of {width} cannot be shared by {heads} heads")
        self._heads, self._span, self._dropout, self._is_causal = heads, span, dropout, is_causal
        self.expand, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        table = torch.empty(max(2 * span - 1, 0), width // heads).uniform_(-0.1, 0.1)
        self.distances = nn.Parameter(table) if span else None

    def forward(self, x: Tensor, is_real: Tensor) -> Tensor:
        query, key, value = self.expand(x).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        times = torch.arange(x.size(1), device=x.device)
        offsets, bias = times - times[:, None], x.new_zeros(())  # (query, key)
        if self.distances is not None:
            products = F.pad(query @ self.distances.T, (1, 1)) / query.size(-1) ** 0.5
            columns = (offsets + self._span).clamp(0, 2 * self._span)
            bias = products.gather(3, columns.expand(*query.shape[:2], -1, -1))
        is_visible = is_real[:, None, None] & ((offsets <= 0) | (not self._is_causal))
        mask, dropout = bias.where(is_visible, -torch.inf), self._dropout * self.training
        attended = F.scaled_dot_product_attention(query, key, value, mask, dropout)
        return self.project(attended.transpose(1, 2).flatten(2))


def _feed_forward(width: int, inner: int, activation: nn.Module, dropout: float) -> nn.Module:
    layers = nn.Linear(width, inner), activation, nn.Dropout(dropout), nn.Linear(inner, width)
    return nn.Sequential(*layers)


class ArchTransformer(ArchSequenceLayer):
    """`TR`: a Transformer layer with relative positions and LayerDrop, post-norm by default."""

    def __init__(
        self,
        width: int,
        inner: int,
        heads: int,
        span: int,
        dropout: float,
        layer_drop: float = 0.0,
        norm_first: bool = False,
        is_causal: bool = False,
    ) -> None:
        super().__init__()
        self._layer_drop, self._norm_first = layer_drop, norm_first
        self.attention = _RelativeAttention(width, heads, span, dropout, is_causal)
        self.feed_forward = _feed_forward(width, inner, nn.ReLU(), dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward_frames(self, frames: Frames) -> Tensor:
        x = frames.values
        is_kept = not self.training or float(torch.rand(())) >= self._layer_drop
        branches: Any = partial(self.attention, is_real=frames.is_real()), self.feed_forward
        for branch, norm in zip(branches, self.norms, strict=True):
            if self._norm_first:
                x = x + branch(norm(x)) if is_kept else x
            else:
                x = norm(x + branch(x) if is_kept else x)
        return x


class ArchConformer(ArchSequenceLayer):
    """`CFR`: a Conformer layer with relative positions and LayerDrop."""

    def __init__(
        self,
        width: int,
        inner: int,
        heads: int,
        span: int,
        kernel: int,
        dropout: float,
        layer_drop: float = 0.0,
    ) -> None:
        super().__init__()
        self._layer_drop, self.dropout = layer_drop, nn.Dropout(dropout)
        self.before = _feed_forward(width, inner, nn.SiLU(), dropout)
        self.after = _feed_forward(width, inner, nn.SiLU(), dropout)
        self.attention = _RelativeAttention(width, heads, span, dropout)
        self.expand, self.project = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.depthwise = nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(6))

    def forward_frames(self, frames: Frames) -> Tensor:
        x, is_real, norms = frames.values, frames.is_real(), self.norms
        if not self.training or float(torch.rand(())) >= self._layer_drop:
            x = x + self.dropout(self.before(norms[0](x))) / 2
            x = x + self.dropout(self.attention(norms[1](x), is_real))
            gated = F.glu(self.expand(norms[2](x))) * is_real[..., None]
            with torch.autocast("cpu", enabled=False):  # As in `depthwise_conv`, oneDNN could hang.
                mixed = self.depthwise(gated.mT.to(self.depthwise.weight)).mT[:, : x.size(1)]
            x = x + self.dropout(self.project(F.silu(norms[3](mixed))))
            x = x + self.dropout(self.after(norms[4](x))) / 2
        return norms[5](x)
