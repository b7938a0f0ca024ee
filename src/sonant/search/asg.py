"""How units become ASG's labels and states, and how a path of states is read back."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sonant.kernels.asg_states import Ints, States
from sonant.search.emissions import Emissions, Token, Writing


@dataclass(frozen=True)
class Labels:
    """The units, then a gap if they have none of their own, then the replabels."""

    units: int
    gap: int | None = None
    """The label for silence. It is `units` if it is not one of them."""
    replabels: int = 0
    garbage: bool = False
    states: int = 1

    @property
    def _ordinary(self) -> int:
        return self.units + (self.gap == self.units)

    @cached_property
    def layout(self) -> States:
        return States(self._ordinary + self.replabels, self.garbage, self.states)

    def pack(self, ids: Sequence[int]) -> tuple[Ints, Ints]:
        """Labels with no two alike in a row, and for each, the place in `ids` where it begins."""
        labels, places, place = [], [], 0
        for unit, run in itertools.groupby(ids):
            count = len(list(run))
            is_merged = not self.replabels or unit == self.gap
            for start in range(0, 1 if is_merged else count, self.replabels + 1):
                copies = 0 if is_merged else min(count - start - 1, self.replabels)
                labels += [unit, self._ordinary + copies - 1][: 1 + bool(copies)]
                places += [place + start, place + start + 1][: 1 + bool(copies)]
            place += count
        return np.array(labels, np.int64), np.array(places, np.int64)

    @cached_property
    def writing(self) -> Writing:
        ordinary, parts = self._ordinary, self.layout.parts
        units = np.append(np.arange(ordinary), [-1] * self.replabels)
        copies = np.append(np.ones(ordinary), np.arange(1, self.replabels + 1))
        silent = np.zeros((parts - 1) * len(copies))
        return Writing(
            self.units,
            np.tile(units, parts).astype(np.int32),
            np.append(copies, silent).astype(np.int32),
            may_double=not self.replabels,
        )


@dataclass(frozen=True)
class AsgEmissions(Emissions):
    """Its classes are the states of `labels`."""

    moves: NDArray[np.float32]  # (to, from)
    labels: Labels

    @property
    def transitions(self) -> NDArray[np.float32]:
        return self.moves

    @property
    def writing(self) -> Writing:
        return self.labels.writing

    def best_path(self) -> Ints:
        from sonant.kernels.asg_loops import best_path  # Importing numba takes a while.

        if not len(self.frames):
            return np.zeros(0, np.int64)
        return best_path(np.ascontiguousarray(self.frames), self.moves)

    def tokens_along(self, path: Ints, origin: int = 0) -> list[Token]:
        """A label's token lasts through all of its states but its garbage."""
        runs, labels = [], self.labels
        for run in self.runs(path, origin):
            if run.id < labels.layout.labels:
                runs.append(run)
            elif runs and not labels.garbage:
                runs[-1] = runs[-1]._replace(end=run.end)
        return [token for _, token in self.writing.unpack(runs)]
