"""How an LSTM decoder chooses the frames to listen to."""

from typing import ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.decoders.base import Memory, by_head, hide_padding
from sonant.model.taps import Frames
from sonant.settings import Component


class AttentionSettings(Component):
    """How an LSTM decoder attends to the frames."""

    is_monotonic: ClassVar[bool] = False

    heads: PositiveInt = 1
    width: PositiveInt = 32
    """Of each head's keys."""
    temperature: PositiveFloat = 1.0
    """Divides the energies."""

    def build(self, query_width: int, frame_width: int) -> "Attention":
        raise NotImplementedError


class Attention(nn.Module):
    def __init__(self, settings: AttentionSettings, query_width: int, frame_width: int) -> None:
        super().__init__()
        self._heads, self._temperature = settings.heads, settings.temperature
        self.query = nn.Linear(query_width, settings.heads * settings.width, bias=False)
        self.key = nn.Linear(frame_width, settings.heads * settings.width)
        is_one = settings.heads == 1
        self.merge = (
            nn.Identity() if is_one else nn.Linear(settings.heads * frame_width, frame_width)
        )

    def remember(self, frames: Frames) -> Memory:
        values = frames.zeroed()
        return by_head(self.key(values), self._heads).contiguous(), values, hide_padding(frames)

    def start(self, memory: Memory) -> Tensor:  # (B, H, T), uniform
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

    def forward(self, query: Tensor, previous: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """The context (N, D), and the alignment (N, H, T)."""
        keys, values, hidden = memory
        queries = by_head(self.query(query).unflatten(0, (keys.size(0), -1)), self._heads)
        alignment, weights = self.attend(queries, keys, hidden, previous)
        heard = weights.reshape(keys.size(0), -1, keys.size(2)).bmm(values)
        return self.merge(heard.view(query.size(0), -1)), alignment


class DotSettings(AttentionSettings):
    """Scaled dot products."""

    kind: str = "dot"

    def build(self, query_width: int, frame_width: int) -> Attention:
        return Dot(self, query_width, frame_width)


class Dot(Attention):
    def energies(self, queries: Tensor, keys: Tensor, previous: Tensor) -> Tensor:
        return (queries * keys.size(-1) ** -0.5) @ keys.mT


class LocationSettings(AttentionSettings):
    """Additive attention that sees where it was a token ago (Chorowski et al., 2015)."""

    kind: str = "location"
    temperature: PositiveFloat = 0.5
    filters: PositiveInt = 10
    """Over the last weights."""
    reach: NonNegativeInt = 15
    """The frames to each side that a filter covers."""

    def build(self, query_width: int, frame_width: int) -> Attention:
        return Location(self, query_width, frame_width)


class Location(Attention):
    def __init__(self, settings: LocationSettings, query_width: int, frame_width: int) -> None:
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
