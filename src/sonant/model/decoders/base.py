"""What a decoder network provides.

It runs N rows on B utterances, where N is a multiple of B and each utterance's rows are together.
So the hypotheses of a search share their utterance's memory, and never copy it.

A decoder network for a search whose hypotheses have written different numbers of tokens.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from sonant.model.taps import Frames
from sonant.search.scorers import IntArray, PredictorState
from sonant.utils.settings import Component

DecoderMemory = tuple[Tensor, ...]
"""What was made of the encoder's frames, each part (B, …). A language model has none."""
DecoderState = tuple[Tensor, ...]
"""What was made of the tokens so far, each part (N, …)."""
MASKED_ENERGY = -1e30
"""The energy of a frame that cannot be attended to."""


class DecoderOutput(NamedTuple):
    features: Tensor  # (N, U, D), from which each next token is predicted
    state: DecoderState
    attention: Tensor | None = None  # (N, U, T)
    carryover: Tensor | None = None  # (N, U, S): after each token, what `start` could go on from


class DecoderNetwork(nn.Module):
    embedding: nn.Embedding

    @property
    def num_state_tensors(self) -> int:
        """Of a language model's state."""
        return len(self.init_state(0, ()))

    def init_memory(self, frames: Frames) -> DecoderMemory:
        raise NotImplementedError

    def init_state(
        self, count: int, memory: DecoderMemory, carried: Tensor | None = None
    ) -> DecoderState:
        """The state of `count` rows, one for each utterance, before their first token."""
        raise NotImplementedError

    def forward(
        self, tokens: Tensor, state: DecoderState, memory: DecoderMemory
    ) -> DecoderOutput:  # (N, U)
        """All the tokens at once, or one at a time, give the same."""
        raise NotImplementedError

    def extend_state(self, state: DecoderState, frames: int) -> DecoderState:
        """If it is monotonic: the same state, for a memory that has grown to this many frames."""
        raise NotImplementedError

    @torch.no_grad()
    def init_from_lm(self, lm: "DecoderNetwork") -> None:
        """Take the weights of a language model with the same tokens."""
        for name, theirs in lm.named_parameters():
            # A weight that also reads the frames has further columns.
            self.get_parameter(name).zero_()[..., : theirs.size(-1)] = theirs


class DecoderSettings(Component):
    """The network that reads the tokens so far."""

    can_attend: ClassVar[bool] = True
    is_recurrent: ClassVar[bool] = False
    """Whether its state has one size, however many tokens it has read."""

    width: PositiveInt = 96
    """The plan sets it."""
    layers: PositiveInt = 1
    dropout: float = Field(default=0.1, ge=0, lt=1)

    @property
    def is_monotonic(self) -> bool:
        """Whether it attends only up to a frame that it chooses, and so can stream."""
        return False

    def check_no_attention(self) -> None:
        """Raise `ValueError` for settings that are idle with no frames to attend to."""

    def architecture(self) -> dict[str, object]:
        """The settings that it must share with a language model whose weights it takes."""
        return self.model_dump(exclude={"dropout", "attention"})

    def build(self, tokens: int, frame_width: int | None) -> DecoderNetwork:
        """With no frames to attend to, it is a language model's."""
        raise NotImplementedError


def padding_bias(frames: Frames) -> Tensor:  # (B, 1, 1, T), to add to energies
    is_real = frames.is_real()[:, None, None]
    return frames.values.new_zeros(is_real.shape).masked_fill(~is_real, MASKED_ENERGY)


def split_heads(x: Tensor, heads: int) -> Tensor:  # (B, T, D) → (B, H, T, D / H)
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


class NetworkPredictor:
    def __init__(self, network: DecoderNetwork, finish: Callable[[Tensor], Tensor]) -> None:
        """`finish` makes the prediction from the network's features."""
        self._network, self._project = network, finish

    def start(self, count: int) -> PredictorState:
        state = (part.numpy(force=True) for part in self._network.init_state(count, ()))
        first = np.full(count, self._network.embedding.num_embeddings - 1)
        return self.advance((first, *state), first)

    @torch.no_grad()
    def advance(self, rows: PredictorState, tokens: IntArray) -> PredictorState:
        device = self._network.embedding.weight.device
        read, *state = (torch.from_numpy(one).to(device) for one in (tokens[:, None], *rows[1:]))
        decoded = self._network(read, tuple(state), ())
        parts = self._project(decoded.features[:, 0]), *decoded.state
        return tuple(part.numpy(force=True) for part in parts)
