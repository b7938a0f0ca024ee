"""What an encoder provides if it can stream: layers that go a chunk at a time, over a front."""

from typing import Any

from torch import Tensor, nn

from sonant.model.encoders.base import Encoder
from sonant.model.encoders.fronts import Front
from sonant.model.taps import Frames

Past = dict[nn.Module, Any]
"""What each part of an encoder keeps of one stream's earlier chunks."""


class ChunkedEncoder(Encoder):
    """A chunk is counted in output frames."""

    front: Front
    future = 0
    """The output frames past its end that a chunk reads."""

    def forward(self, inputs: Frames, chunk: int = 0) -> list[Frames]:
        """With a chunk of 0, every frame can depend on the whole utterance."""
        raise NotImplementedError

    def step(self, fronted: Tensor, chunk: int, past: Past) -> list[Tensor]:
        """Every layer's output (T, D) for the next chunk, from what the front gave for that and for
        its future. Both may be cut short by the end."""
        raise NotImplementedError
