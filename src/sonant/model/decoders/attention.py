"""The attention of an LSTM decoder: dot-product, location-aware, or monotonic chunkwise (MoChA).

MoChA (Chiu and Raffel, 2018) never needs future audio, so it can stream. It scans on from where it
stopped for the previous token, and stops at each frame with that frame's probability. It then takes
a softmax over the `window` frames that end there. Probability that scans past the last frame is
lost, and nothing is renormalised.

In shapes, each of B utterances has K hypotheses, N = B · K, and each of H heads has A dimensions.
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


class AttentionSettings(Component):
    """How an LSTM decoder attends to the encoder's frames."""

    is_monotonic: ClassVar[bool] = False
    """Whether it attends only up to a frame that it chooses, and so can stream."""

    heads: PositiveInt = 1
    """The number of attention heads."""
    width: PositiveInt = 32
    """The dimension of each head's queries and keys."""
    temperature: PositiveFloat = 1.0
    """The attention energies are divided by this before the softmax. Below 1, it sharpens them."""

    def build(self, query_width: int, frame_width: int) -> "DecoderAttention":
        """Create the module, for a decoder and an encoder of these widths."""
        raise NotImplementedError


class DecoderAttention(nn.Module):
    """One step of attention over the frames. A subclass implements `energies` or `attend`."""

    def __init__(self, settings: AttentionSettings, query_width: int, frame_width: int) -> None:
        super().__init__()
        self._heads, self._temperature = settings.heads, settings.temperature
        self.query = nn.Linear(query_width, settings.heads * settings.width, bias=False)
        self.key = nn.Linear(frame_width, settings.heads * settings.width)
        self.merge: nn.Module = nn.Identity()
        if settings.heads > 1:
            self.merge = nn.Linear(settings.heads * frame_width, frame_width)

    def init_memory(self, frames: Frames) -> DecoderMemory:
        """Return the keys, (B, H, T, A), the values, (B, T, D), and the additive padding mask."""
        values = frames.masked_values()
        return split_heads(self.key(values), self._heads).contiguous(), values, padding_bias(frames)

    def init_alignment(self, memory: DecoderMemory) -> Tensor:
        """Return the alignment, (B, H, T), before the first token. By default it is uniform."""
        return memory[2][:, 0].softmax(dim=-1).expand(-1, self._heads, -1)

    def energies(
        self,
        queries: Tensor,  # (B, H, K, A)
        keys: Tensor,  # (B, H, T, A)
        previous: Tensor,  # (B · K, H, T)
    ) -> Tensor:  # (B, H, K, T)
        """Compute the attention energies (logits), given the previous token's alignment."""
        raise NotImplementedError

    def attend(
        self, queries: Tensor, keys: Tensor, mask: Tensor, previous: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the next alignment and the frames' weights, both (N, H, T).

        The two differ only in monotonic attention.
        """
        energies = mask.add(self.energies(queries, keys, previous), alpha=1 / self._temperature)
        weights = energies.softmax(dim=-1).transpose(1, 2).reshape(previous.shape)
        return weights, weights

    def forward(
        self, query: Tensor, previous: Tensor, memory: DecoderMemory
    ) -> tuple[Tensor, Tensor]:
        """Return the context vector, (N, D), and the next alignment, (N, H, T)."""
        keys, values, mask = memory
        queries = split_heads(self.query(query).unflatten(0, (keys.size(0), -1)), self._heads)
        alignment, weights = self.attend(queries, keys, mask, previous)
        context = weights.reshape(keys.size(0), -1, keys.size(2)).bmm(values)
        return self.merge(context.view(query.size(0), -1)), alignment


class DotAttentionSettings(AttentionSettings):
    """Scaled dot-product attention."""

    kind: str = "dot"

    def build(self, query_width: int, frame_width: int) -> DecoderAttention:
        return DotAttention(self, query_width, frame_width)


class DotAttention(DecoderAttention):
    """Scaled dot-product attention, which ignores the previous alignment."""

    def energies(self, queries: Tensor, keys: Tensor, previous: Tensor) -> Tensor:
        return (queries * keys.size(-1) ** -0.5) @ keys.mT


class LocationAttentionSettings(AttentionSettings):
    """Location-aware attention, which also sees its previous alignment (Chorowski et al., 2015)."""

    kind: str = "location"
    temperature: PositiveFloat = 0.5
    """The attention energies are divided by this before the softmax. Below 1, it sharpens them."""
    filters: PositiveInt = 10
    """The number of convolution filters over the previous alignment."""
    reach: NonNegativeInt = 15
    """How many frames a filter covers on each side."""

    def build(self, query_width: int, frame_width: int) -> DecoderAttention:
        return LocationAttention(self, query_width, frame_width)


class LocationAttention(DecoderAttention):
    """Additive attention with location features, which `filters` and then `place` compute."""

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
        """Compute v · tanh(query + key + tanh(location)), up to a constant that softmax removes.

        Each tanh(x) is written as 2σ(2x) − 1, which takes a third of the time on a CPU.
        """
        windows = F.pad(previous, (self._reach, self._reach)).unfold(2, 2 * self._reach + 1, 1)
        location = self.place(2 * self.filters(windows.transpose(1, 2).flatten(2))).sigmoid_()
        shifted = (2 * queries - 2)[:, :, :, None].add(keys[:, :, None], alpha=2)  # (B, H, K, T, A)
        summed = shifted.add_(location.unflatten(0, (keys.size(0), 1, -1)), alpha=4)
        return 2 * self.output(summed.sigmoid_()).squeeze(-1)


class MochaSettings(AttentionSettings):
    """Monotonic chunkwise attention (MoChA), which can stream."""

    kind: str = "mocha"
    is_monotonic = True

    width: PositiveInt = 64
    """The dimension of each head's queries and keys."""
    window: int = Field(default=4, ge=1, le=100)
    """The chunk size: how many frames it attends to, ending with the one where it stops."""
    offset: float = Field(default=-4.0, ge=-100, le=100)
    """The initial bias of the logit of stopping at a frame."""
    noise: NonNegativeFloat = 1.0
    """The standard deviation of the training noise on the stop logit, which makes it decisive."""

    def build(self, query_width: int, frame_width: int) -> DecoderAttention:
        return MochaAttention(self, query_width, frame_width)


class MochaAttention(DecoderAttention):
    """MoChA. In training, its alignment is the probability of stopping at each frame.

    At inference the alignment is 1 at the first frame where stopping is more likely than not. If
    there is no such frame, it is 0 everywhere from then on.
    """

    def __init__(self, settings: MochaSettings, query_width: int, frame_width: int) -> None:
        super().__init__(settings, query_width, frame_width)
        self._window, self._noise = settings.window, settings.noise
        self.output = nn.Linear(settings.width, 2)  # The stop logit, and the chunk energy.
        self.output.bias.data[0] = settings.offset

    def init_alignment(self, memory: DecoderMemory) -> Tensor:
        first = torch.zeros_like(super().init_alignment(memory))
        first[..., 0] = 1
        return first

    def attend(
        self, queries: Tensor, keys: Tensor, mask: Tensor, previous: Tensor
    ) -> tuple[Tensor, Tensor]:
        scores = self.output((queries[:, :, :, None] + keys[:, :, None]).relu_()) + mask[..., None]
        logits, energies = scores.transpose(1, 2).flatten(0, 2).unbind(2)  # (N · H, T) each
        energies, last_stop = energies / self._temperature, previous.flatten(0, 1)
        if self.training:
            stop_probs = logits.add(torch.randn_like(logits), alpha=self._noise).sigmoid()
            alignment, weights = expected_alignment(stop_probs, energies, last_stop, self._window)
        else:
            may_stop = (logits >= 0) & (last_stop.cumsum(dim=1) > 0)
            alignment = (may_stop & (may_stop.cumsum(dim=1) == 1)).to(logits)
            weights = chunkwise_weights(alignment, energies, self._window)
        return alignment.view(previous.shape), weights.view(previous.shape)


def expected_alignment(
    stops: Tensor,  # (N, T) the probability of stopping at each frame, if the scan reaches it
    energies: Tensor,  # (N, T) for the softmax within a chunk
    previous: Tensor,  # (N, T) the previous token's alignment
    window: int,
) -> tuple[Tensor, Tensor]:
    """Compute MoChA's expected alignment, and the frames' expected weights, both (N, T)."""
    if stops.requires_grad and stops.is_cpu and stops.dtype in (torch.float32, torch.float64):
        alignment, weights = _MochaFunction.apply(stops, energies, previous, window)
        return alignment, weights
    return expected_alignment_torch(stops, energies, previous, window)


def expected_alignment_torch(
    stops: Tensor, energies: Tensor, previous: Tensor, window: int
) -> tuple[Tensor, Tensor]:
    """Compute `expected_alignment` in plain PyTorch, by a parallel prefix scan.

    The usual formula divides by a cumulative product, which fails on long inputs.
    """
    reached, passing = previous, F.pad(1 - stops, (1, -1))
    for power in range((stops.size(1) - 1).bit_length()):
        shift_right = 1 << power, -(1 << power)
        reached = reached + passing * F.pad(reached, shift_right)
        passing = passing * F.pad(passing, shift_right)
    alignment = stops * reached
    return alignment, chunkwise_weights(alignment, energies, window)


def chunkwise_weights(alignment: Tensor, energies: Tensor, window: int) -> Tensor:  # (N, T) each
    """Spread each frame's stopping probability over the chunk that ends there, by a softmax."""
    windows = F.pad(energies, (window - 1, 0), value=-torch.inf).unfold(1, window, 1)
    shares = (windows.softmax(dim=2) * alignment[..., None]).mT  # (N, window, T)
    return F.fold(shares, (1, alignment.size(1) + window - 1), (1, window))[:, 0, 0, window - 1 :]


class _MochaFunction(torch.autograd.Function):
    """`expected_alignment` through the compiled CPU kernels."""

    @staticmethod
    def forward(
        ctx: Any, stops: Tensor, energies: Tensor, previous: Tensor, window: int
    ) -> tuple[Tensor, Tensor]:
        from sonant.kernels.mocha import mocha_forward

        stop_probs, *other_inputs = _to_numpy(stops, energies, previous)
        reached, alignment, weights = np.zeros((3, *stop_probs.shape), stop_probs.dtype)
        chunk_softmax = np.zeros((*stop_probs.shape, window), stop_probs.dtype)
        mocha_forward(stop_probs, *other_inputs, reached, chunk_softmax, alignment, weights)
        ctx.saved = stop_probs, reached, chunk_softmax
        return torch.from_numpy(alignment), torch.from_numpy(weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        from sonant.kernels.mocha import mocha_backward

        input_grads = np.zeros((3, *ctx.saved[0].shape), ctx.saved[0].dtype)
        mocha_backward(*ctx.saved, *_to_numpy(*gradients), *input_grads)
        return *map(torch.from_numpy, input_grads), None


def _to_numpy(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]
