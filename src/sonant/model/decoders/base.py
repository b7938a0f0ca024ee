"""What a decoder network provides.

It runs N rows on B utterances, where N is a multiple of B and each utterance's rows are together.
So the hypotheses of a search share their utterance's memory, and never copy it.
"""

from typing import ClassVar, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from sonant.model.taps import Frames
from sonant.settings import Component

Memory = tuple[Tensor, ...]
"""What was made of the encoder's frames, each part (B, …). A language model has none."""
State = tuple[Tensor, ...]
"""What was made of the tokens so far, each part (N, …)."""
HIDDEN = -1e30
"""The energy of a frame that cannot be attended to."""


class Decoded(NamedTuple):
    features: Tensor  # (N, U, D), from which each next token is predicted
    state: State
    attention: Tensor | None = None  # (N, U, T)
    carried: Tensor | None = None  # (N, U, S): after each token, what `start` could go on from


class DecoderNetwork(nn.Module):
    embedding: nn.Embedding

    @property
    def state_parts(self) -> int:
        """Of a language model's state."""
        return len(self.start(0, ()))

    def remember(self, frames: Frames) -> Memory:
        raise NotImplementedError

    def start(self, count: int, memory: Memory, carried: Tensor | None = None) -> State:
        """The state of `count` rows, one for each utterance, before their first token."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, state: State, memory: Memory) -> Decoded:  # (N, U)
        """All the tokens at once, or one at a time, give the same."""
        raise NotImplementedError

    def lengthened(self, state: State, frames: int) -> State:
        """If it is monotonic: the same state, for a memory that has grown to this many frames."""
        raise NotImplementedError

    @torch.no_grad()
    def start_as(self, lm: "DecoderNetwork") -> None:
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

    def check_alone(self) -> None:
        """Raise `ValueError` for settings that are idle with no frames to attend to."""

    def shape(self) -> dict[str, object]:
        """The settings that it must share with a language model whose weights it takes."""
        return self.model_dump(exclude={"dropout", "attention"})

    def build(self, tokens: int, frame_width: int | None) -> DecoderNetwork:
        """With no frames to attend to, it is a language model's."""
        raise NotImplementedError


def hide_padding(frames: Frames) -> Tensor:  # (B, 1, 1, T), to add to energies
    is_real = frames.is_real()[:, None, None]
    return frames.values.new_zeros(is_real.shape).masked_fill(~is_real, HIDDEN)


def by_head(x: Tensor, heads: int) -> Tensor:  # (B, T, D) → (B, H, T, D / H)
    return x.unflatten(2, (heads, -1)).transpose(1, 2)
