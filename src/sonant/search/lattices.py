"""The scorer of a transducer, whose frames depend on what was written before them."""

import numpy as np
from numpy.typing import NDArray

from sonant.search.emissions import Token
from sonant.search.sequences import Ints, Predictor, Rows

USUAL_MAX_TOKENS = 4
"""In one frame. It is what training allows, with the usual band."""
_FRAMES_AT_ONCE = 8


class Lattices:
    def __init__(self, size: int, frames: Ints, predictor: Predictor) -> None:
        """`size` is the number of units, and so the class that is the blank."""
        self.size, self.frames, self.predictor = size, frames, predictor

    def log_probs(
        self,
        owners: Ints,  # (N,) the utterances
        frames: Ints,  # (N, W) some frames of each
        predicted: NDArray[np.float32],  # (N, D) from the predictor
    ) -> NDArray[np.float32]:  # (N, W, V + 1)
        raise NotImplementedError

    def best_path(self, rows: Rows = ()) -> list[list[Token]]:
        """Each utterance goes at its own pace, and passes over several blanks in a step. If the
        predictor's `rows` are given, it goes on from those, and changes them."""
        count, ahead = len(self.frames), np.arange(_FRAMES_AT_ONCE)
        rows, found = rows or self.predictor.start(count), [list[Token]() for _ in range(count)]
        times, written = np.zeros((2, count), np.int64)  # The latter, in the frame that it is at.
        while len(owners := np.flatnonzero(times < self.frames)):
            frames, last = times[owners, None] + ahead, self.frames[owners, None] - 1
            log_probs = self.log_probs(owners, np.minimum(frames, last), rows[0][owners])
            is_token = (log_probs.argmax(axis=2) != self.size) & (frames <= last)
            is_token[:, 0] &= written[owners] < USUAL_MAX_TOKENS
            writes = is_token.any(axis=1)
            waits = np.where(writes, is_token.argmax(axis=1), _FRAMES_AT_ONCE)
            times[owners] += waits
            written[owners] = np.where(waits, 0, written[owners]) + writes
            if len(writers := owners[writes]):
                chosen = log_probs[writes, waits[writes]]
                tokens, sureness = chosen.argmax(axis=1), np.exp(chosen.max(axis=1))
                columns = writers, tokens, times[writers], sureness
                for row, token, at, sure in zip(*(one.tolist() for one in columns), strict=True):
                    found[row].append(Token(token, at, at + 1, sure))
                moved = self.predictor.advance(tuple(part[writers] for part in rows), tokens)
                for part, new in zip(rows, moved, strict=True):
                    part[writers] = new
        return found
