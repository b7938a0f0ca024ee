"""Greedy decoding that goes on from where it was, as each chunk of an utterance arrives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from sonant.model.decoders.base import State
from sonant.model.heads.base import TextHead
from sonant.model.taps import Frames, Taps
from sonant.search.base import emissions_of
from sonant.search.emissions import Emissions, Token
from sonant.search.lattices import Lattices
from sonant.search.sequences import Rows, by_attention

if TYPE_CHECKING:
    from sonant.model.heads.sequences import SequenceHead


class FrameFollower:
    def __init__(self, head: TextHead) -> None:
        self._head = head
        self._frames: list[NDArray[np.float32]] = []

    def emissions(self, taps: Taps) -> Emissions:
        """Of this chunk and all before it."""
        [new] = emissions_of(self._head.scorer(taps))
        self._frames = [np.concatenate([*self._frames, new.frames])]
        return replace(new, frames=self._frames[0])

    def __call__(self, taps: Taps) -> Sequence[Token]:
        emissions = self.emissions(taps)
        return emissions.tokens_along(emissions.best_path())


class LatticeFollower:
    def __init__(self, head: TextHead) -> None:
        self._head, self._heard, self._tokens = head, 0, list[Token]()
        self._rows: Rows = ()

    def __call__(self, taps: Taps) -> Sequence[Token]:
        lattices = self._head.scorer(taps)
        assert isinstance(lattices, Lattices)
        self._rows, origin = self._rows or lattices.predictor.start(1), self._heard
        for one in lattices.best_path(self._rows)[0]:
            self._tokens.append(one._replace(start=origin + one.start, end=origin + one.end))
        self._heard += int(lattices.frames[0])
        return self._tokens


class MonotonicFollower:
    """A step whose attention finds nowhere to stop is taken again with the next chunk."""

    def __init__(self, head: "SequenceHead") -> None:
        self._head, self._frames = head, list[torch.Tensor]()
        self._state: State = ()
        self._trail = np.zeros((0, 3))  # Token, peak and probability.
        self._is_over = False

    def __call__(self, taps: Taps) -> Sequence[Token]:
        from sonant.kernels.repeating_loops import looped  # Importing numba takes a while.

        head = self._head
        self._frames = [frames := torch.cat([*self._frames, taps[head.tap].values[0]])]
        start, memory = head.begin(heard := {head.tap: Frames.of(frames)})
        state = head.decoder.lengthened(self._state, len(frames)) if self._state else start
        longest = head.scorer(heard).longest()[0]
        while not self._is_over and len(self._trail) < longest:
            last = int(self._trail[-1, 0]) if len(self._trail) else head.end
            log_probs, decoded = head(torch.tensor([[last]], device=frames.device), state, memory)
            if (alignment := decoded.attention) is None or alignment.sum() < 0.999:
                break
            (best, token), state = log_probs[0, 0].max(dim=0), decoded.state
            trail = np.vstack(
                [self._trail, (int(token), int(alignment.argmax()), float(best.exp()))]
            )
            surplus = looped(trail, len(trail) - 1)
            self._is_over = bool(token == head.end or surplus)
            self._trail = trail[: len(trail) - surplus - self._is_over]
        self._state = state
        return by_attention(self._trail, len(frames))
