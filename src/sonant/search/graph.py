"""A graph of states, and the best path through it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonant.errors import SonantError

Arc = tuple[int, float]
"""The state that it comes from, and its score."""
Band = tuple[NDArray[np.int64], NDArray[np.int64]]
"""For each frame, the first state that it may be in, and one past the last. Neither ever falls."""

NO_FRAME = -1
"""The class of a state that is passed through between two frames."""
MAX_CELLS = 2_000_000_000
"""Frames times the states that each may be in. A cell takes a byte."""


class _Arrays(NamedTuple):
    classes: NDArray[np.int32]
    arcs: NDArray[np.int32]  # Where each state's incoming arcs begin.
    sources: NDArray[np.int32]
    weights: NDArray[np.float32]


class Graph:
    """Paths start in the first state, and end in the last."""

    def __init__(self, transitions: NDArray[np.float32] | None = None) -> None:
        """`transitions[to, from]` adds to every arc between two classes."""
        self._transitions = transitions
        self.classes: list[int] = []
        self._starts = [0]
        self._arcs: list[Arc] = []

    def __len__(self) -> int:
        return len(self.classes)

    def add(self, heard_as: int, arcs: Iterable[Arc], stay: float | None = 0.0) -> int:
        """Add a state with up to 256 incoming arcs. `stay` scores each of its further frames."""
        self._arcs += arcs
        if heard_as != NO_FRAME and stay is not None:
            self._arcs.append((len(self), stay))
        self.classes.append(heard_as)
        self._starts.append(len(self._arcs))
        return len(self) - 1

    def best_path(
        self, frames: NDArray[np.float32], band: Band | None = None
    ) -> tuple[float, NDArray[np.int64]]:
        """Its score, which is -inf if there is none, and each frame's state."""
        from sonant.kernels.viterbi_loops import viterbi  # Importing numba takes a while.

        low, high = band or (np.zeros(len(frames), np.int64), np.full(len(frames), len(self)))
        rows, path = np.append(0, (high - low).cumsum()), np.zeros(len(frames), np.int64)
        if rows[-1] > MAX_CELLS:
            raise SonantError(
                "Too much of this text and recording are unlike each other to be aligned at once. "
                "Check that they belong together and suit the model, or align them in parts."
            )
        sources, weights = np.array(self._arcs).T
        numbers = (np.array(one, np.int32) for one in (self.classes, self._starts, sources))
        if self._transitions is not None:
            classes = np.array(self.classes)
            to, start = classes.repeat(np.diff(self._starts)), classes[sources.astype(int)]
            weights = weights + self._transitions[to, start] * (np.minimum(to, start) != NO_FRAME)
        graph = _Arrays._make([*numbers, weights.astype(np.float32)])
        came_by, columns = np.empty(rows[-1], np.uint8), np.full((2, len(self)), -np.inf)
        return viterbi(np.ascontiguousarray(frames), graph, low, rows, came_by, columns, path), path
