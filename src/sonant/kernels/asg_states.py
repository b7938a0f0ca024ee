"""The states that ASG's labels are made of, and the moves between them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class States:
    """State `part · labels + label`. A label's garbage is its second part."""

    labels: int
    garbage: bool = False
    states: int = 1

    def __post_init__(self) -> None:
        if self.labels < 1 or self.states < 1:
            raise ValueError("there must be at least one label, and one state to each.")
        if self.garbage and self.states > 1:
            raise ValueError("a label has either garbage or several states. Drop one.")

    @property
    def parts(self) -> int:
        return 2 if self.garbage else self.states

    @property
    def outputs(self) -> int:
        """How many scores the network gives for a frame."""
        return self.labels * self.states + self.garbage

    @cached_property
    def _places(self) -> tuple[Ints, Ints]:
        return np.divmod(np.arange(self.parts * self.labels), self.labels)

    @property
    def columns(self) -> Ints:
        """For each state, the output that it emits. All garbage shares the last."""
        return np.arange(self.parts * self.labels).clip(max=self.outputs - 1)

    @property
    def rows(self) -> Ints:
        """For each state, its row and column of the transitions. Garbage has its label's."""
        return self._places[1] if self.garbage else self.columns

    @property
    def may_start(self) -> NDArray[np.bool_]:
        return self._places[0] == 0

    @property
    def may_end(self) -> NDArray[np.bool_]:
        return (self._places[0] == self.parts - 1) | self.garbage

    @property
    def may_move(self) -> NDArray[np.bool_]:  # (to, from)
        part, label = self._places
        is_same, rise = label[:, None] == label, part[:, None] - part
        goes_on = (part[:, None] == 0) & (part == self.parts - 1) & (~is_same | self.garbage)
        return (is_same & ((rise == 0) | (rise == 1))) | goes_on

    def chain(self, labels: Ints) -> Ints:
        """The states that a path goes through to spell these labels."""
        return (labels[:, None] + self.labels * np.arange(self.parts)).reshape(-1)
