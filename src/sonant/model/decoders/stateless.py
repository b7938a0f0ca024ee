"""A network that sees only the last few tokens, so has little to overfit (Ghodsi et al., 2020)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from sonant.model.decoders.base import (
    DecoderMemory,
    DecoderNetwork,
    DecoderOutput,
    DecoderSettings,
    DecoderState,
)


class StatelessDecoderSettings(DecoderSettings):
    """For a transducer: it sees only the last few tokens."""

    kind: str = "stateless"
    can_attend: ClassVar[bool] = False
    is_recurrent: ClassVar[bool] = True
    context: int = Field(default=2, ge=1, le=100)
    """How many."""

    def build(self, tokens: int, frame_width: int | None) -> DecoderNetwork:
        return StatelessDecoder(self, tokens)


class StatelessDecoder(DecoderNetwork):
    """Its state is the tokens that it will still see."""

    def __init__(self, settings: StatelessDecoderSettings, tokens: int) -> None:
        super().__init__()
        self._context, width = settings.context, settings.width
        self.embedding, self.layers = nn.Embedding(tokens, width), nn.Sequential()
        for inputs in [settings.context * width] + [width] * (settings.layers - 1):
            self.layers.extend([nn.Dropout(settings.dropout), nn.Linear(inputs, width), nn.ReLU()])

    def init_state(
        self, count: int, memory: DecoderMemory, carried: Tensor | None = None
    ) -> DecoderState:
        weight = self.embedding.weight
        return (weight.new_full((count, self._context - 1), len(weight) - 1, dtype=torch.long),)

    def forward(self, tokens: Tensor, state: DecoderState, memory: DecoderMemory) -> DecoderOutput:
        seen = torch.cat([state[0], tokens], dim=1)
        features = self.layers(self.embedding(seen.unfold(1, self._context, 1)).flatten(2))
        return DecoderOutput(features, (seen[:, tokens.size(1) :],))
