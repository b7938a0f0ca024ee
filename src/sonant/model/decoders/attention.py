"""One token's expected alignment under monotonic chunkwise attention (Chiu and Raffel, 2018).

The attention scans on from where it stopped for the last token, and stops at each frame with that
frame's probability. It then takes a softmax over the `window` frames that end there. What scans
past the last frame is lost, so nothing is ever renormalised.

How an LSTM decoder chooses the frames to listen to.

Monotonic chunkwise attention (Chiu and Raffel, 2018), which never needs audio to come.
"""

from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.decoders.base import DecoderMemory, padding_bias, split_heads
from sonant.model.taps import Frames
from sonant.utils.settings import Component


def expected_alignment(
    stops: Tensor,  # (N, T) probabilities
    energies: Tensor,  # (N, T) for the softmax
    previous: Tensor,  # (N, T) the last token's alignment
    window: int,
) -> tuple[Tensor, Tensor]:
    """The chance of stopping at each frame, and the frames' expected weights, both (N, T)."""
    if stops.requires_grad and stops.is_cpu and stops.dtype in (torch.float32, torch.float64):
        alignment, weights = _MochaFunction.apply(stops, energies, previous, window)
        return alignment, weights
    return expected_alignment_torch(stops, energies, previous, window)


def expected_alignment_torch(
    stops: Tensor, energies: Tensor, previous: Tensor, window: int
) -> tuple[Tensor, Tensor]:
    # A scan by doubling. The usual division by a cumulative product fails on long inputs.
    reached, passing = previous, F.pad(1 - stops, (1, -1))
    for power in range((stops.size(1) - 1).bit_length()):
        later = 1 << power, -(1 << power)
        reached, passing = (
            reached + passing * F.pad(reached, later),
            passing * F.pad(passing, later),
        )
    return (alignment := stops * reached), chunkwise_weights(alignment, energies, window)


def chunkwise_weights(alignment: Tensor, energies: Tensor, window: int) -> Tensor:  # (N, T) each
    """Each stop's chance, shared among its window."""
    windows = F.pad(energies, (window - 1, 0), value=-torch.inf).unfold(1, window, 1)
    shares = (windows.softmax(dim=2) * alignment[..., None]).mT  # (N, window, T)
    return F.fold(shares, (1, alignment.size(1) + window - 1), (1, window))[:, 0, 0, window - 1 :]


class _MochaFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stops: Tensor, energies: Tensor, previous: Tensor, window: int
    ) -> tuple[Tensor, Tensor]:
        from sonant.kernels.mocha import mocha_forward

        own, *given = _to_numpy(stops, energies, previous)
        reached, alignment, weights = np.zeros((3, *own.shape), own.dtype)
        shares = np.zeros((*own.shape, window), own.dtype)
        mocha_forward(own, *given, reached, shares, alignment, weights)
        ctx.kept = own, reached, shares
        return torch.from_numpy(alignment), torch.from_numpy(weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        from sonant.kernels.mocha import mocha_backward

        results = np.zeros((3, *ctx.kept[0].shape), ctx.kept[0].dtype)
        mocha_backward(*ctx.kept, *_to_numpy(*gradients), *results)
        return *map(torch.from_numpy, results), None


def _to_numpy(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


class AttentionSettings(Component):
    """How an LSTM decoder attends to the frames."""

    is_monotonic: ClassVar[bool] = False

    heads: PositiveInt = 1
    width: PositiveInt = 32
    """Of each head's keys."""
    temperature: PositiveFloat = 1.0
    """Divides the energies."""

    def build(self, query_width: int, frame_width: int) -> "DecoderAttention":
        raise NotImplementedError


class DecoderAttention(nn.Module):
    def __init__(self, settings: AttentionSettings, query_width: int, frame_width: int) -> None:
        super().__init__()
        self._heads, self._temperature = settings.heads, settings.temperature
        self.query = nn.Linear(query_width, settings.heads * settings.width, bias=False)
        self.key = nn.Linear(frame_width, settings.heads * settings.width)
        is_one = settings.heads == 1
        self.merge = (
            nn.Identity() if is_one else nn.Linear(settings.heads * frame_width, frame_width)
        )

    def init_memory(self, frames: Frames) -> DecoderMemory:
        values = frames.masked_values()
        return split_heads(self.key(values), self._heads).contiguous(), values, padding_bias(frames)

    def init_alignment(self, memory: DecoderMemory) -> Tensor:  # (B, H, T), uniform
        return memory[2][:, 0].softmax(dim=-1).expand(-1, self._heads, -1)

    def energies(
        self,
        queries: Tensor,  # (B, H, K, A)
        keys: Tensor,  # (B, H, T, A)
        previous: Tensor,  # (B · K, H, T)
    ) -> Tensor:  # (B, H, K, T)
        raise NotImplementedError

    def attend(
        self, queries: Tensor, keys: Tensor, hidden: Tensor, previous: Tensor
    ) -> tuple[Tensor, Tensor]:  # (B · K, H, T) each
        """The alignment that follows the `previous` one, and the weights of the frames."""
        energies = hidden.add(self.energies(queries, keys, previous), alpha=1 / self._temperature)
        weights = energies.softmax(dim=-1).transpose(1, 2).reshape(previous.shape)
        return weights, weights

    def forward(
        self, query: Tensor, previous: Tensor, memory: DecoderMemory
    ) -> tuple[Tensor, Tensor]:
        """The context (N, D), and the alignment (N, H, T)."""
        keys, values, hidden = memory
        queries = split_heads(self.query(query).unflatten(0, (keys.size(0), -1)), self._heads)
        alignment, weights = self.attend(queries, keys, hidden, previous)
        heard = weights.reshape(keys.size(0), -1, keys.size(2)).bmm(values)
        return self.merge(heard.view(query.size(0), -1)), alignment


class DotAttentionSettings(AttentionSettings):
    """Scaled dot products."""

    kind: str = "dot"

    def build(self, query_width: int, frame_width: int) -> DecoderAttention:
        return DotAttention(self, query_width, frame_width)


class DotAttention(DecoderAttention):
    def energies(self, queries: Tensor, keys: Tensor, previous: Tensor) -> Tensor:
        return (queries * keys.size(-1) ** -0.5) @ keys.mT


class LocationAttentionSettings(AttentionSettings):
    """Additive attention that sees where it was a token ago (Chorowski et al., 2015)."""

    kind: str = "location"
    temperature: PositiveFloat = 0.5
    filters: PositiveInt = 10
    """Over the last weights."""
    reach: NonNegativeInt = 15
    """The frames to each side that a filter covers."""

    def build(self, query_width: int, frame_width: int) -> DecoderAttention:
        return LocationAttention(self, query_width, frame_width)


class LocationAttention(DecoderAttention):
    def __init__(
        self, settings: LocationAttentionSettings, query_width: int, frame_width: int
    ) -> None:
        super().__init__(settings, query_width, frame_width)
        self._reach = settings.reach
        inputs = settings.heads * (2 * settings.reach + 1)
        self.filters = nn.Linear(inputs, settings.filters, bias=False)  # Quicker than a Conv1d.
        self.place = nn.Linear(settings.filters, settings.width, bias=False)
        self.output = nn.Linear(settings.width, 1, bias=False)

    def energies(self, queries: Tensor, keys: Tensor, previous: Tensor) -> Tensor:
        """v · tanh(query + key + tanh(place)), less a constant that the softmax would remove.
        Each tanh(x) is written as 2σ(2x) − 1, which takes a third of the time on a CPU."""
        windows = F.pad(previous, (self._reach, self._reach)).unfold(2, 2 * self._reach + 1, 1)
        place = self.place(2 * self.filters(windows.transpose(1, 2).flatten(2))).sigmoid_()
        shifted = (2 * queries - 2)[:, :, :, None].add(keys[:, :, None], alpha=2)  # (B, H, K, T, A)
        summed = shifted.add_(place.unflatten(0, (keys.size(0), 1, -1)), alpha=4)
        return 2 * self.output(summed.sigmoid_()).squeeze(-1)


class MochaSettings(AttentionSettings):
    """Monotonic chunkwise attention, which can stream."""

    kind: str = "mocha"
    is_monotonic: ClassVar[bool] = True
    width: PositiveInt = 64
    window: int = Field(default=4, ge=1, le=100)
    """The frames that it listens to, which end where it stops."""
    offset: float = Field(default=-4.0, ge=-100, le=100)
    """What the logit of stopping starts at."""
    noise: NonNegativeFloat = 1.0
    """Added to that in training, so that it learns to be sure."""

    def build(self, query_width: int, frame_width: int) -> DecoderAttention:
        return MochaAttention(self, query_width, frame_width)


class MochaAttention(DecoderAttention):
    """Its alignment is the chance of stopping at each frame. Outside training that is 1 at the
    first frame where stopping is the likelier, or if there is none, 0 from then on."""

    def __init__(self, settings: MochaSettings, query_width: int, frame_width: int) -> None:
        super().__init__(settings, query_width, frame_width)
        self._window, self._noise = settings.window, settings.noise
        self.output = nn.Linear(settings.width, 2)  # For stopping, and within the window.
        self.output.bias.data[0] = settings.offset

    def init_alignment(self, memory: DecoderMemory) -> Tensor:
        first = torch.zeros_like(super().init_alignment(memory))
        first[..., 0] = 1
        return first

    def attend(
        self, queries: Tensor, keys: Tensor, hidden: Tensor, previous: Tensor
    ) -> tuple[Tensor, Tensor]:
        both = self.output((queries[:, :, :, None] + keys[:, :, None]).relu_()) + hidden[..., None]
        logits, energies = both.transpose(1, 2).flatten(0, 2).unbind(2)  # (B · K · H, T) each
        energies, before = energies / self._temperature, previous.flatten(0, 1)
        if self.training:
            stops = logits.add(torch.randn_like(logits), alpha=self._noise).sigmoid()
            alignment, weights = expected_alignment(stops, energies, before, self._window)
        else:
            may_stop = (logits >= 0) & (before.cumsum(dim=1) > 0)
            alignment = (may_stop & (may_stop.cumsum(dim=1) == 1)).to(logits)
            weights = chunkwise_weights(alignment, energies, self._window)
        return alignment.view(previous.shape), weights.view(previous.shape)
