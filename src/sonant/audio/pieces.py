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
_HORIZON_SECONDS = 30.0  # Held beyond two whole pieces. Larger buffers fragment the heap.
_SHORTEST_WHOLE_SECONDS = 4.0
_STEADY_SECONDS = 0.5  # No speech stays at one level for so long.
# These are in steps.
_SURE_PAUSE, _LEAST_PAUSE = 80, 15  # One always parts two pieces, and the other if they are long.
_MARGIN = 20  # Of a pause, kept on either side of speech.
_PAUSE_SHARE = 0.1  # Neither of the last two is more of a piece, as short ones are tightly cut.
_NEARBY, _CLOSE_BY = 150, 50
_VOICE = 200  # Of speech, whose spectrum stands for the speaker and the channel.
_BANDS, _SAME_VOICE_DB, _DB_TO_DOUBLE = 20, 3.0, 1.0
_DIGITAL_SILENCE_DB = -100.0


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
        self, blocks: Iterator[Signal], piece_seconds: float, unmixed: bool = False
    ) -> None:
        """With `unmixed`, the pieces keep their channels."""
        self._unmixed = unmixed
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
        spans = [(0, len(held))]
        if self.seconds > self._whole_seconds:
            spans = self._spans(held, rate)
        elif self.seconds >= _STEADY_SECONDS and _is_steady(held, rate):
            spans = []
        for start, end in spans:
            yield Piece((origin + start) / rate, Audio.of_channels(held[start:end].T, rate))

    def _spans(self, samples: Samples, rate: int) -> list[Span]:
        """In samples."""
        step = round(_STEP_SECONDS * rate)
        level = _level(mixed := Audio.of_channels(samples.T, rate).samples, step)
        usual, longest = (
            round(s / _STEP_SECONDS) for s in (self._piece_seconds, self._whole_seconds)
        )
        least, margin = (min(one, round(_PAUSE_SHARE * usual)) for one in (_LEAST_PAUSE, _MARGIN))
        runs = _runs(is_active := _is_active(level))
        # In short utterances, the speech beside a pause is too little to tell a voice by.
        changes = _changes(mixed, step, is_active, runs) if usual >= 4 * _VOICE else np.zeros(1)
        groups = _grouped(runs, changes, usual, least)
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
    return _power(np.diff(samples, prepend=samples[:1]), step)


def _power(samples: Samples, step: int) -> NDArray[np.float32]:
    steps = np.pad(samples, (0, -len(samples) % step)).reshape(-1, step)
    return 10 * np.log10(np.einsum("ij,ij->i", steps, steps) / step + 1e-12)


def _is_active(level: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Levels are judged only against their surroundings, so a quiet speaker is never a pause."""

    def around(values: NDArray[Any], reach: int) -> NDArray[Any]:
        return sliding_window_view(np.pad(values, reach, mode="edge"), 2 * reach + 1)

    smooth = 10 * np.log10(around(10 ** (level / 10), 2).mean(axis=1))
    floor, peak = around(smooth, _NEARBY).min(axis=1), around(smooth, _NEARBY).max(axis=1)
    stands_out = smooth > floor + np.clip(0.3 * (peak - floor), 3, 12)
    return stands_out & (smooth > around(smooth, _CLOSE_BY).max(axis=1) - 35)


def _is_steady(samples: Samples, rate: int) -> bool:
    """Whether it is all one pause. Normalising would make that as loud as speech."""
    step = round(_STEP_SECONDS * rate)
    whole = samples[: len(samples) - len(samples) % step].T
    if _has_burst(whole[0].reshape(-1, step)):
        return False
    # In hiss, speech stands out only before the differences are taken.
    levels = (one for x in whole for one in (_level(x, step), _power(x - x.mean(), step)))
    return not any(_is_active(level).any() for level in levels)


def _has_burst(steps: Samples) -> bool:
    """A quick sign that `_is_active` would find something: the loudest moment stands well out."""
    steps = steps - steps.mean()
    smooth = np.convolve(np.einsum("ij,ij->i", steps, steps) + 1e-12 * steps.shape[1], [1] * 5)[
        4:-4
    ]
    at = int(smooth.argmax())
    return bool(smooth[at] > 16 * smooth[max(at - _NEARBY, 0) : at + _NEARBY].min())


def _runs(flags: NDArray[np.bool_]) -> list[Span]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _changes(
    samples: Samples, step: int, is_active: NDArray[np.bool_], runs: list[Span]
) -> NDArray[np.float64]:
    """For each pause, by how many dB the spectra of the speech on its two sides differ."""
    steps = np.pad(samples, (0, -len(samples) % step)).reshape(-1, step)[is_active]
    power = np.abs(np.fft.rfft(steps * np.hanning(step).astype(np.float32))) ** 2
    edges = np.unique(np.geomspace(1, step // 2, _BANDS + 1).astype(int))[:-1]
    bands = 10 * np.log10(np.add.reduceat(power, edges, axis=1) + 1e-12)
    sums = np.pad(bands.cumsum(axis=0, dtype=float), ((1, 0), (0, 0)))
    at = np.cumsum([end - start for start, end in runs[:-1]], dtype=int)
    low, high = (at - _VOICE).clip(min=0), (at + _VOICE).clip(max=len(bands))
    before = (sums[at] - sums[low]) / (at - low)[:, None]
    after = (sums[high] - sums[at]) / (high - at)[:, None]
    return np.sqrt(np.square(after - before).mean(axis=1))


def _grouped(
    runs: list[Span], changes: NDArray[np.float64], usual: int, least_pause: int
) -> list[Span]:
    """Join runs of sound, and part them again at the longest pauses until they are short enough.

    A pause counts for more where the voice changes, since a piece is normalised as a whole.
    """
    pauses = np.array([right[0] - left[1] for left, right in itertools.pairwise(runs)])
    merits = pauses * (1.0 + (changes - _SAME_VOICE_DB).clip(min=0) / _DB_TO_DOUBLE)
    merits[pauses < least_pause] = 0
    sure = max(_SURE_PAUSE, _PAUSE_SHARE * usual)  # A model of long utterances has heard pauses.
    groups, waiting = [], [(0, len(runs) - 1)] if runs else []
    while waiting:
        first, last = waiting.pop()
        best = merits[first:last].max(initial=0)
        if best and (best >= sure or runs[last][1] - runs[first][0] > usual):
            at = first + int(merits[first:last].argmax())
            waiting += [(at + 1, last), (first, at)]
        else:
            groups.append((runs[first][0], runs[last][1]))
    return groups


def _windows(start: int, end: int, longest: int) -> list[Span]:
    if end - start <= longest:
        return [(start, end)]
    overlap = min(longest // 2, 600)
    count = -(-(end - start - overlap) // (longest - overlap))
    edges = np.linspace(start, end - overlap, count + 1).round().astype(int).tolist()
    return [(low, high + overlap) for low, high in itertools.pairwise(edges)]
