"""How wav2vec 2.0, Whisper and WavLM tell their Transformer layers where each frame is."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.taps import Frames


class ConvPositionEmbedding(nn.Module):
    """wav2vec 2.0's feature projection, and its position embedding by wide grouped convolutions."""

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
        """Project the frames to the encoder's width, and add their position embeddings."""
        x = y = self.project(inputs.values)
        for conv in self.positions:
            y = conv(Frames(y, inputs.lengths).masked_values().mT).mT[:, : x.size(1)]
            if len(self.positions) > 1:  # As in data2vec.
                y = F.layer_norm(y, x.shape[2:])
            y = F.gelu(y)
        return Frames(self.norm((x + y).to(inputs.values.dtype)), inputs.lengths)


class WhisperStem(nn.Module):
    """Whisper's two input convolutions, and its position embedding.

    A checkpoint's embeddings are rounded sinusoids, which fine-tuning may have changed further.
    """

    positions: Tensor | None

    def __init__(self, inputs: int, width: int, stored_positions: int) -> None:
        super().__init__()
        self.first = nn.Conv1d(inputs, width, 3, padding=1)
        self.second = nn.Conv1d(width, width, 3, stride=2, padding=1)
        stored = _sinusoids(torch.arange(stored_positions), width) if stored_positions else None
        self.register_buffer("positions", stored)

    def forward(self, inputs: Frames) -> Frames:
        """Embed log-mel frames (B, T, F) at half their frame rate."""
        x = Frames(F.gelu(self.first(inputs.masked_values().mT)).mT, inputs.lengths)
        y = F.gelu(self.second(x.masked_values().mT)).mT
        times = torch.arange(y.size(1), device=y.device)
        positions = _sinusoids(times, y.size(2))
        if self.positions is not None:
            last = len(self.positions) - 1
            positions = self.positions[times.clamp(max=last)].where(
                times[:, None] <= last, positions
            )
        return Frames(y + positions, -(-inputs.lengths // 2))


def _sinusoids(times: Tensor, width: int) -> Tensor:  # (T,) → (T, D)
    angles = times[:, None] * torch.logspace(0, -4, width // 2, device=times.device)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class RelativePositionBias(nn.Module):
    """WavLM's attention bias for each head and bucket of distances. Half of the buckets are for
    each direction: one for each short distance, and then logarithmically wider up to a limit."""

    def __init__(self, buckets: int, heads: int, max_distance: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(buckets, heads)
        self._half, self._max_distance = buckets // 2, max_distance

    def forward(self, num_frames: int) -> Tensor:  # (H, T, T)
        """Return the bias of each query for each key."""
        times = torch.arange(num_frames, device=self.embedding.weight.device)
        offsets = times - times[:, None]
        distances, exact = offsets.abs(), self._half // 2
        scaled = (distances.clamp(min=exact) / exact).log() / math.log(self._max_distance / exact)
        far = (exact + scaled * (self._half - exact)).long().clamp(max=self._half - 1)
        buckets = distances.where(distances < exact, far) + self._half * (offsets > 0)
        return self.embedding(buckets).permute(2, 0, 1)


class PositionBiasGate(nn.Module):
    """WavLM's gate, by which the content of each query frame scales its relative position bias."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.project = nn.Linear(width // heads, 8)  # Four values for each of two gates.
        self.gain = nn.Parameter(torch.ones(heads))

    def forward(self, x: Tensor) -> Tensor:  # (T, D) → (H, T, 1)
        """Return the factor for each head and frame."""
        logits = self.project(x.unflatten(1, (len(self.gain), -1))).unflatten(2, (2, 4)).sum(dim=3)
        first, second = logits.sigmoid().unbind(2)
        return (first * (second * self.gain - 1) + 2).T[..., None]
