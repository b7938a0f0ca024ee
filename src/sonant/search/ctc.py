"""Reading tokens off CTC posteriors."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sonant.search.base import Emissions, Token


@dataclass(frozen=True)
class CtcScorer:
    log_probs: NDArray[np.float32]  # (B, T, V + 1), the blank last
    lengths: NDArray[np.int64]  # (B,)

    def best_path(self) -> list[list[Token]]:
        return [collapse(one.frames) for one in self.emissions()]

    @classmethod
    def of(cls, emissions: Emissions) -> Self:
        """A batch of one."""
        return cls(emissions.frames[None], np.array([len(emissions.frames)]))

    def emissions(self) -> list[Emissions]:
        pairs = zip(self.log_probs, self.lengths, strict=True)
        return [Emissions(log_probs[:length]) for log_probs, length in pairs]


def collapse(log_probs: NDArray[np.float32]) -> list[Token]:
    """Merge runs of the likeliest class and drop blanks. A token's probability is its peak."""
    best = log_probs.argmax(axis=1)
    starts = np.flatnonzero(np.diff(best, prepend=-1))
    ends = np.append(starts[1:], len(best))
    peaks = np.exp(np.maximum.reduceat(log_probs.max(axis=1), starts))
    blank = log_probs.shape[1] - 1
    runs = zip(best[starts].tolist(), starts.tolist(), ends.tolist(), peaks.tolist(), strict=True)
    return [Token(*run) for run in runs if run[0] != blank]
