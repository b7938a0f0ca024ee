"""Scores for every frame, and how a path through them is read as tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Path = NDArray[np.int64]
"""A class for each frame."""


class Token(NamedTuple):
    id: int
    start: int
    """Its first frame."""
    end: int
    """One past its last frame."""
    probability: float


class Writing(NamedTuple):
    """What a path writes as it enters each class."""

    size: int
    """The number of units, which is also the unit that stands for nothing."""
    units: NDArray[np.int32]
    """The unit that the class belongs to, or -1 if it repeats that of the class before."""
    copies: NDArray[np.int32]
    may_double: bool = False
    """Whether one stay in a class can be its unit twice."""

    def unpack(self, runs: Sequence[Token]) -> Iterator[tuple[int, Token]]:
        """The tokens that runs of classes write, each after its run's place."""
        units, copies, last = self.units.tolist(), self.copies.tolist(), self.size
        for place, (entered, start, end, probability) in enumerate(runs):
            unit, count = (units[entered] if units[entered] >= 0 else last), copies[entered]
            last = unit if units[entered] >= 0 else self.size
            for copy in range(count if unit < self.size else 0):
                edges = (start + (end - start) * at // count for at in (copy, copy + 1))
                yield place, Token(unit, next(edges), next(edges), probability)


@dataclass(frozen=True)
class Emissions:
    """One utterance's log-probabilities under CTC."""

    frames: NDArray[np.float32]  # (T, V + 1), the blank last

    @property
    def transitions(self) -> NDArray[np.float32] | None:  # (to, from)
        """What a criterion may have in place of a blank."""
        return None

    @property
    def writing(self) -> Writing:
        return ctc_writing(self.frames.shape[1] - 1)

    def best_path(self) -> Path:
        return self.frames.argmax(axis=1)

    def tokens_along(self, path: Path, origin: int = 0) -> list[Token]:
        """For a path that starts at the frame `origin`."""
        blank = self.frames.shape[1] - 1
        return [run for run in self.runs(path, origin) if run.id != blank]

    def runs(self, path: Path, origin: int) -> list[Token]:
        """Each stay in one class, with its highest probability."""
        starts = np.flatnonzero(np.diff(path, prepend=-1))
        scores = self.frames[origin + np.arange(len(path)), path]
        peaks = np.exp(np.maximum.reduceat(scores, starts))
        columns = path[starts], origin + starts, origin + np.append(starts[1:], len(path)), peaks
        return list(map(Token, *(column.tolist() for column in columns)))


@cache
def ctc_writing(size: int) -> Writing:
    units = np.arange(size + 1, dtype=np.int32)
    return Writing(size, units, (units < size).astype(np.int32))


@dataclass(frozen=True)
class FrameScores:
    """The scorer of a head whose frames do not depend on what was written before them."""

    emissions: Sequence[Emissions]

    def best_path(self) -> list[list[Token]]:
        return [one.tokens_along(one.best_path()) for one in self.emissions]
