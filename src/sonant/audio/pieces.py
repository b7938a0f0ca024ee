"""Cutting a recording of any length into pieces like the utterances that a model learned from."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sonant.audio.activity import STEP_SECONDS
from sonant.audio.reading import Audio, Samples, Signal
from sonant.audio.segmentation import Segmenter

_HORIZON_SECONDS = 30.0  # Held beyond two whole pieces. Larger buffers fragment the heap.
_SHORTEST_WHOLE_SECONDS = 4.0
_STEADY_SECONDS = 0.5  # No speech stays at one level for so long. Less audio is heard as it is.


@dataclass(frozen=True)
class Piece:
    start: float
    """In seconds. Where there was no pause to cut at, it is before the end of the last piece."""
    signal: Signal


def whole_seconds(piece_seconds: float) -> float:
    """The longest that a model takes with ease."""
    return max(2 * piece_seconds, _SHORTEST_WHOLE_SECONDS)


class Cutter:
    """Yields the pieces of the blocks that it is given, and counts their `seconds`."""

    def __init__(
        self,
        blocks: Iterator[Signal],
        piece_seconds: float,
        unmixed: bool = False,
        keep_usual_pauses: bool = False,
    ) -> None:
        """With `unmixed`, the pieces keep their channels. `keep_usual_pauses` is for a model whose
        normalisation counts silence, and so must hear an utterance as it did in training."""
        self._unmixed, self._keep_usual_pauses = unmixed, keep_usual_pauses
        self._blocks, self._piece_seconds = blocks, piece_seconds
        self._whole_seconds = whole_seconds(piece_seconds)
        self.seconds = 0.0

    def __iter__(self) -> Iterator[Piece]:
        held, origin, rate = np.zeros((0, 1), np.float32), 0, 0  # (N, channels)
        for block in self._blocks:
            if not isinstance(block, Audio):  # Stored features and text come whole.
                self.seconds = block.seconds
                yield Piece(0.0, block)
                return
            rate = rate or block.rate
            channels = block.channels() if self._unmixed else [block]
            rows = [one.at_rate(rate) for one in channels]
            new = np.stack(rows, axis=1) if len(rows) > 1 else rows[0][:, None]
            held = np.concatenate([held, new]) if len(held) else new
            self.seconds = (origin + len(held)) / rate
            if len(held) > (_HORIZON_SECONDS + 2 * self._whole_seconds) * rate:
                settled = len(held) - round(self._whole_seconds * rate)
                for start, end in self._spans(held, rate):
                    if end > settled:
                        settled = min(start, settled)
                        break
                    yield Piece((origin + start) / rate, Audio.of_channels(held[start:end].T, rate))
                held, origin = held[settled:], origin + settled
        spans = self._spans(held, rate) if self.seconds >= _STEADY_SECONDS else [(0, len(held))]
        for start, end in spans:
            yield Piece((origin + start) / rate, Audio.of_channels(held[start:end].T, rate))

    def _spans(self, samples: Samples, rate: int) -> list[tuple[int, int]]:
        """In samples. What is left over after the last whole step goes with that step."""
        step, mixed = round(STEP_SECONDS * rate), Audio.of_channels(samples.T, rate).samples
        usual, longest = (
            round(seconds / STEP_SECONDS) for seconds in (self._piece_seconds, self._whole_seconds)
        )
        return [
            (start * step, end * step if end < len(mixed) // step else len(mixed))
            for start, end in Segmenter(
                mixed, step, usual, longest, self._keep_usual_pauses
            ).spans()
        ]
