"""The scorer of a head, or a language model, that predicts each token from those before it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sonant.search.emissions import Token

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Ids = Sequence[int] | NDArray[np.int32]

MAX_RATE = 1000.0
"""Tokens a second."""
RULED_OUT = -1e6
"""In place of a score of -inf, so that a path with no other way can still take this one."""
_SPARE_TOKENS = 10


class Step(NamedTuple):
    log_probs: NDArray[np.float32]  # (B, K, V + 1), the end last
    peaks: Ints  # (B, K, 1), the frame that was listened to most


Steps = Callable[[Ints, Ints, Ints], Step]
"""Takes which of the last call's utterances go on (B,), and for each of their K new hypotheses,
which of that utterance's last ones it extends (B, K) and by what token (B, K). At first each
utterance has one hypothesis, and the token to give it is the end."""


class Sequences:
    def __init__(
        self, size: int, is_backward: bool, frames: Ints, frame_seconds: float, max_rate: float
    ) -> None:
        """`size` is the number of units, and so the token that is the end."""
        self.size, self.is_backward, self.frames = size, is_backward, frames
        self.seconds, self._max_rate = frames * frame_seconds, max_rate

    def steps(self) -> Steps:
        raise NotImplementedError

    def score(self, candidates: Sequence[Sequence[Ids]]) -> list[NDArray[np.float32]]:
        """The log-probability of each of each utterance's sequences, given in reading order."""
        raise NotImplementedError

    def longest(self, max_rate: float | None = None) -> Ints:
        rate = self._max_rate if max_rate is None else max_rate
        return (rate * self.seconds).astype(np.int64) + _SPARE_TOKENS

    def best_path(self) -> list[list[Token]]:
        from sonant.kernels.repeating_loops import looped  # Importing numba takes a while.

        step, longest = self.steps(), self.longest()
        trails = np.zeros((len(longest), longest.max() + 1, 3))  # Token, peak and probability.
        going = owners = np.arange(len(longest))
        tokens, found = np.full((len(going), 1), self.size), {}
        for at in range(longest.max() + 1):
            log_probs, peaks = step(going, np.zeros_like(tokens), tokens)
            tokens = log_probs.argmax(axis=2)
            trails[owners, at] = np.hstack([tokens, peaks[:, 0], np.exp(log_probs.max(axis=2))])
            for row, token in zip(owners.tolist(), tokens[:, 0].tolist(), strict=True):
                surplus = looped(trails[row], at)
                if token == self.size or at == longest[row] or surplus:
                    found[row] = self.timed(row, trails[row, : at - surplus])
            if not len(going := np.flatnonzero([row not in found for row in owners.tolist()])):
                break
            owners, tokens = owners[going], tokens[going]
        return [found[row] for row in range(len(longest))]

    def timed(self, row: int, trail: NDArray[np.float64]) -> list[Token]:
        """Tokens in reading order, from rows of token, peak and probability as written."""
        return by_attention(trail[::-1] if self.is_backward else trail, int(self.frames[row]))


def by_attention(trail: NDArray[np.float64], frames: int) -> list[Token]:
    """Sorting the peaks puts the tokens in order, and a stray peak moves each by only one place."""
    starts = np.sort(trail[:, 1]).astype(int).clip(max=frames - 1)
    columns = trail[:, 0].astype(int), starts, starts + 1, trail[:, 2]
    return list(map(Token, *(column.tolist() for column in columns)))


def with_opinions(
    scores: list[Floats],
    candidates: Sequence[Sequence[Ids]],
    judges: Sequence[tuple[float, Sequences]],
) -> list[Floats]:
    """Each utterance's scores for its candidates, plus each judge's weighted ones."""
    for weight, judge in judges:
        if weight:
            scores = [a + weight * b for a, b in zip(scores, judge.score(candidates), strict=True)]
    return scores


Rows = tuple[NDArray[Any], ...]
"""A predictor's state for N hypotheses. The first part is its prediction."""


class Predictor(Protocol):
    def start(self, count: int) -> Rows: ...

    def advance(self, rows: Rows, tokens: Ints) -> Rows: ...


class NeuralLm(Protocol):
    """In the units of the head that it helps."""

    @property
    def is_backward(self) -> bool: ...

    def sequences(self, count: int) -> Sequences: ...

    def predictor(self) -> Predictor | None:
        """Of log-probabilities, if it reads forwards and its state does not grow."""
