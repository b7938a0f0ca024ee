"""The base class of decoder networks, and the adapter that a transducer search runs one through.

A decoder runs N sequences on B utterances. N is a multiple of B, and each utterance's sequences are
adjacent. So the hypotheses of a search share their utterance's encoder memory without copying it.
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
"""What a decoder precomputes from the encoder's output, each tensor (B, …). An LM has none."""
DecoderState = tuple[Tensor, ...]
"""A decoder's state after the tokens so far, each tensor (N, …)."""
MASKED_ENERGY = -1e30
"""The attention energy (logit) of a frame that must not be attended to."""


class DecoderOutput(NamedTuple):
    """The result of running a decoder on U tokens."""

    features: Tensor  # (N, U, D), from which each next token is predicted
    state: DecoderState
    attention: Tensor | None = None  # (N, U, T)
    carryover: Tensor | None = None  # (N, U, S), after each token, for `init_state` to start from


class DecoderNetwork(nn.Module):
    """A network that reads the tokens so far, and may attend to the encoder's frames."""

    embedding: nn.Embedding

    @property
    def num_state_tensors(self) -> int:
        """The number of tensors in its state, when it serves as a language model."""
        return len(self.init_state(0, ()))

    def init_memory(self, frames: Frames) -> DecoderMemory:
        """Precompute what attention needs from the frames, such as their keys and values."""
        raise NotImplementedError

    def init_state(
        self, count: int, memory: DecoderMemory, carried: Tensor | None = None
    ) -> DecoderState:
        """Return the state of `count` utterances before their first token.

        `carried` (B, S) continues from the previous utterance of each one's conversation.
        """
        raise NotImplementedError

    def forward(self, tokens: Tensor, state: DecoderState, memory: DecoderMemory) -> DecoderOutput:
        """Read the tokens, (N, U). Reading them all at once or one at a time gives the same."""
        raise NotImplementedError

    def extend_state(self, state: DecoderState, num_frames: int) -> DecoderState:
        """Adapt a monotonic decoder's state to a memory that has grown to `num_frames`."""
        raise NotImplementedError

    @torch.no_grad()
    def init_from_lm(self, lm: "DecoderNetwork") -> None:
        """Copy the weights of a language model with the same vocabulary and architecture."""
        for name, lm_param in lm.named_parameters():
            # A weight that also reads the attention context has more columns, which start at zero.
            self.get_parameter(name).zero_()[..., : lm_param.size(-1)] = lm_param


class DecoderSettings(Component):
    """A decoder network, which predicts the next token from the tokens so far."""

    can_attend: ClassVar[bool] = True
    """Whether it can attend to the encoder's frames."""
    is_recurrent: ClassVar[bool] = False
    """Whether its state has a fixed size, however many tokens it has read."""

    width: PositiveInt = 96
    """The hidden size. If it is left out, it is chosen to suit the data and the budget."""
    layers: PositiveInt = 1
    """The number of layers."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """The dropout probability."""

    @property
    def is_monotonic(self) -> bool:
        """Whether it attends only up to a frame that it chooses, and so can stream."""
        return False

    def describe(self) -> str:
        """Return the kind and the size, such as `lstm 96 × 1`."""
        return f"{self.kind} {self.width} × {self.layers}"

    def check_no_attention(self) -> None:
        """Raise `ValueError` if attention is configured, since there will be no frames for it."""

    def architecture(self) -> dict[str, object]:
        """Return the settings that must match those of an LM whose weights it takes."""
        return self.model_dump(exclude={"dropout", "attention"})

    def build(self, vocab_size: int, frame_width: int | None) -> DecoderNetwork:
        """Create the network. Without `frame_width` it has no attention, as in an LM."""
        raise NotImplementedError


def padding_bias(frames: Frames) -> Tensor:
    """Return a mask, (B, 1, 1, T), that hides the padding when added to attention energies."""
    is_real = frames.is_real()[:, None, None]
    return frames.values.new_zeros(is_real.shape).masked_fill(~is_real, MASKED_ENERGY)


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    """Reshape (B, T, D) to (B, H, T, D / H), for multi-head attention."""
    return x.unflatten(2, (num_heads, -1)).transpose(1, 2)


class NetworkPredictor:
    """A recurrent decoder as a search's `Predictor`, whose hypotheses may differ in length."""

    def __init__(self, network: DecoderNetwork, project: Callable[[Tensor], Tensor]) -> None:
        """`project` turns the network's features into the predictor's output."""
        self._network, self._project = network, project

    def start(self, count: int) -> PredictorState:
        """Return the state of `count` hypotheses that have read only the start token."""
        state = (part.numpy(force=True) for part in self._network.init_state(count, ()))
        start_tokens = np.full(count, self._network.embedding.num_embeddings - 1)
        return self.advance((np.empty(0), *state), start_tokens)  # There is no output yet.

    @torch.no_grad()
    def advance(self, state: PredictorState, tokens: IntArray) -> PredictorState:
        """Return the state after each hypothesis has read one more token."""
        device = self._network.embedding.weight.device
        network_state = tuple(torch.from_numpy(part).to(device) for part in state[1:])
        decoded = self._network(torch.from_numpy(tokens[:, None]).to(device), network_state, ())
        parts = self._project(decoded.features[:, 0]), *decoded.state
        return tuple(part.numpy(force=True) for part in parts)
