"""The stateless prediction network of a transducer (Ghodsi et al., 2020).

It sees only the last few tokens, so it has little to overfit.
"""

import torch
from pydantic import Field
from torch import Tensor, nn

from sonant.model.decoders import base
from sonant.model.decoders.base import DecoderMemory, DecoderNetwork, DecoderOutput, DecoderState


class StatelessDecoderSettings(base.DecoderSettings):
    """A feed-forward prediction network for a transducer, which sees only the last few tokens."""

    kind: str = "stateless"
    can_attend = False
    is_recurrent = True

    context: int = Field(default=2, ge=1, le=100)
    """How many previous tokens the prediction network sees."""

    def build(self, vocab_size: int, frame_width: int | None) -> DecoderNetwork:
        return StatelessDecoder(self, vocab_size)


class StatelessDecoder(DecoderNetwork):
    """An MLP over the embeddings of the last tokens. Its state is the last `context - 1` ids."""

    def __init__(self, settings: StatelessDecoderSettings, vocab_size: int) -> None:
        super().__init__()
        self._context, width = settings.context, settings.width
        self.embedding, self.layers = nn.Embedding(vocab_size, width), nn.Sequential()
        for inputs in [settings.context * width] + [width] * (settings.layers - 1):
            self.layers.extend([nn.Dropout(settings.dropout), nn.Linear(inputs, width), nn.ReLU()])

    def init_state(
        self, count: int, memory: DecoderMemory, carried: Tensor | None = None
    ) -> DecoderState:
        shape, start_id = (count, self._context - 1), self.embedding.num_embeddings - 1
        return (self.embedding.weight.new_full(shape, start_id, dtype=torch.long),)

    def forward(self, tokens: Tensor, state: DecoderState, memory: DecoderMemory) -> DecoderOutput:
        history = torch.cat([state[0], tokens], dim=1)
        features = self.layers(self.embedding(history.unfold(1, self._context, 1)).flatten(2))
        return DecoderOutput(features, (history[:, tokens.size(1) :],))
