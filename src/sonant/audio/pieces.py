"""Cutting a recording of any length into pieces like the utterances that a model learned from."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sonant.audio.reading import Audio, Samples, Signal

Span = tuple[int, int]
"""In steps."""

_STEP_SECONDS = 0.01
_HORIZON_SECONDS = 120.0  # How much is held while pauses are looked for.
_SHORTEST_WHOLE_SECONDS = 4.0
# These are in steps.
_SURE_PAUSE, _LEAST_PAUSE = 80, 15  # One always parts two pieces, and the other if they are long.
_MARGIN = 20  # Of a pause, kept on either side of speech.
_PAUSE_SHARE = 0.1  # Neither of the last two is more of a piece, as short ones are tightly cut.
_NEARBY, _CLOSE_BY = 150, 50
_DIGITAL_SILENCE_DB = -100.0


@dataclass(frozen=True)
class Piece:
    start: float
    """In seconds. Where there was no pause to cut at, it is before the end of the last piece."""
    signal: Signal


class Cutter:
    """Yields the pieces of the blocks that it is given, and counts their `seconds`."""

    def __init__(
        self, blocks: Iterator[Signal], piece_seconds: float, unmixed: bool = False
    ) -> None:
        """With `unmixed`, the pieces keep their channels."""
        self._unmixed = unmixed
        self._blocks, self._piece_seconds = blocks, piece_seconds
        self._whole_seconds = max(2 * piece_seconds, _SHORTEST_WHOLE_SECONDS)
        self.seconds = 0.0

    def __iter__(self) -> Iterator[Piece]:
        held, origin, rate = np.zeros((0, 1), np.float32), 0, 0  # (N, channels)
        for block in self._blocks:
            if not isinstance(block, Audio):  # Stored features come whole.
                self.seconds = block.seconds
                yield Piece(0.0, block)
                return
            rate = rate or block.rate
            channels = block.channels() if self._unmixed else [block]
            new = np.stack([one.at_rate(rate) for one in channels], axis=1)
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
        spans = self._spans(held, rate) if self.seconds > self._whole_seconds else [(0, len(held))]
        for start, end in spans:
            yield Piece((origin + start) / rate, Audio.of_channels(held[start:end].T, rate))

    def _spans(self, samples: Samples, rate: int) -> list[Span]:
        """In samples."""
        step = round(_STEP_SECONDS * rate)
        level = _level(Audio.of_channels(samples.T, rate).samples, step)
        usual, longest = (
            round(s / _STEP_SECONDS) for s in (self._piece_seconds, self._whole_seconds)
        )
        least, margin = (min(one, round(_PAUSE_SHARE * usual)) for one in (_LEAST_PAUSE, _MARGIN))
        groups = _grouped(_runs(_is_active(level)), usual, least)
        middles = [(left[1] + right[0]) // 2 for left, right in itertools.pairwise(groups)]
        spans = []
        for at, (start, end) in enumerate(groups):
            low = max(start - margin, middles[at - 1] if at else 0)
            high = min(end + margin, middles[at] if at < len(middles) else len(level))
            # Digital silence is unlike any room, and would skew the features' normalisation.
            sounding = low + np.flatnonzero(level[low:high] > _DIGITAL_SILENCE_DB)
            if len(sounding):
                spans += _windows(int(sounding[0]), int(sounding[-1]) + 1, longest)
        return [(start * step, end * step) for start, end in spans]


def _level(samples: Samples, step: int) -> NDArray[np.float32]:
    """Each step's power in dB. Taking differences leaves out rumble, which is not speech."""
    rise = np.diff(samples, prepend=samples[:1])
    steps = np.pad(rise, (0, -len(rise) % step)).reshape(-1, step)
    return 10 * np.log10(np.einsum("ij,ij->i", steps, steps) / step + 1e-12)


def _is_active(level: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Levels are judged only against their surroundings, so a quiet speaker is never a pause."""

    def around(values: NDArray[Any], reach: int) -> NDArray[Any]:
        return sliding_window_view(np.pad(values, reach, mode="edge"), 2 * reach + 1)

    smooth = 10 * np.log10(around(10 ** (level / 10), 2).mean(axis=1))
    floor, peak = around(smooth, _NEARBY).min(axis=1), around(smooth, _NEARBY).max(axis=1)
    stands_out = smooth > floor + np.clip(0.3 * (peak - floor), 3, 12)
    return stands_out & (smooth > around(smooth, _CLOSE_BY).max(axis=1) - 35)


def _runs(flags: NDArray[np.bool_]) -> list[Span]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _grouped(runs: list[Span], usual: int, least_pause: int) -> list[Span]:
    """Join runs of sound, and part them again at the longest pauses until they are short enough."""
    groups, waiting = [], [runs] if runs else []
    while waiting:
        group = waiting.pop()
        pauses = [right[0] - left[1] for left, right in itertools.pairwise(group)]
        is_long = group[-1][1] - group[0][0] > usual
        if max(pauses, default=0) >= (least_pause if is_long else _SURE_PAUSE):
            at = pauses.index(max(pauses)) + 1
            waiting += [group[at:], group[:at]]
        else:
            groups.append((group[0][0], group[-1][1]))
    return groups


def _windows(start: int, end: int, longest: int) -> list[Span]:
    if end - start <= longest:
        return [(start, end)]
    overlap = min(longest // 2, 600)
    count = -(-(end - start - overlap) // (longest - overlap))
    edges = np.linspace(start, end - overlap, count + 1).round().astype(int).tolist()
    return [(low, high + overlap) for low, high in itertools.pairwise(edges)]
