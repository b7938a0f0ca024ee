"""Monotonic chunkwise attention (Chiu and Raffel, 2018), which never needs audio to come."""

from typing import ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from sonant.kernels.monotonic import expected_alignment, spread
from sonant.model.decoders.attending import Attention, AttentionSettings
from sonant.model.decoders.base import Memory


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

    def build(self, query_width: int, frame_width: int) -> Attention:
        return Mocha(self, query_width, frame_width)


class Mocha(Attention):
    """Its alignment is the chance of stopping at each frame. Outside training that is 1 at the
    first frame where stopping is the likelier, or if there is none, 0 from then on."""

    def __init__(self, settings: MochaSettings, query_width: int, frame_width: int) -> None:
        super().__init__(settings, query_width, frame_width)
        self._window, self._noise = settings.window, settings.noise
        self.output = nn.Linear(settings.width, 2)  # For stopping, and within the window.
        self.output.bias.data[0] = settings.offset

    def start(self, memory: Memory) -> Tensor:
        first = torch.zeros_like(super().start(memory))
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
            weights = spread(alignment, energies, self._window)
        return alignment.view(previous.shape), weights.view(previous.shape)
