"""Choosing where to cut a stretch of audio, and which pauses to leave out.

1. Long pauses part the audio into passages. Silence around an utterance is thus removed, and the
   utterance is heard as it would be alone.
2. A passage that is too long for the model is cut at its best pauses.
3. Any piece is cut where a much quieter or louder voice takes over, since it is normalised as a
   whole, and the quiet one would pass for background.

Cutting a recording of any length into pieces like the utterances that a model learned from.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sonant.audio.io import Audio, Samples, Signal
from sonant.audio.vad import STEP_SECONDS, EnergyVad, Levels, Mask, StepSpan, find_runs, is_voiced

_StepIndices = NDArray[np.intp]

# These are in steps of 10 ms.
_LONG_PAUSE, _LONG_DIGITAL_SILENCE = 150, 50  # Utterances seldom hold a longer one.
_VERY_LONG_PAUSE = 200
_SPLIT_PAUSE, _MIN_PAUSE = 80, 15  # One always parts two pieces, and the other if they are long.
_MARGIN, _PASSAGE_MARGIN = 20, 40  # Of a pause, kept on either side of speech.
_PAUSE_FRACTION = 0.1  # None of the last three is more of a piece, as short ones are tightly cut.
_VOICE_STEPS = 200  # Of speech, whose spectrum stands for the speaker and the channel.
_NUM_BANDS, _SAME_VOICE_DB, _DB_TO_DOUBLE = 20, 3.0, 1.0
_FLOOR_CHANGE_DB = 6.0
_LOUDNESS_CONTEXT, _MIN_TURN, _ONSET, _SPEECH_SNR_DB = 150, 80, 25, 12.0
# For a pause of at least so many steps to part two voices, by how many dB they must differ, and for
# how many steps the quieter must have a pitch. A brief pause may lie inside a word, and needs more.
_TURN_RULES = (40, 11.0, 21), (20, 16.0, 30), (5, 16.0, 54)
_CLICK_STEPS, _CLICK_SPREAD, _CLICK_SNR_DB = 3, 8, 15.0  # Its steps, before and after smoothing.


class _BoundaryFinder:
    def __init__(
        self, samples: Samples, step: int, usual: int, longest: int, keep_usual_pauses: bool
    ) -> None:
        """Pieces are to have about `usual` steps of `step` samples, and at most `longest`. With
        `keep_usual_pauses`, audio that fits loses only its unusually long pauses."""
        self._keep_usual_pauses = keep_usual_pauses
        self._samples, self._step, self._target_steps, self._max_steps = (
            samples,
            step,
            usual,
            longest,
        )
        self._vad = EnergyVad.from_samples(samples, step)
        self._is_digital_silence = self._vad.is_digital_silence()
        self._is_speech = self._vad.snr_db[1] > _SPEECH_SNR_DB

    def find_spans(self) -> list[StepSpan]:
        spans = []
        first = self._vad.edge_noise_steps(1)
        last = len(self._is_speech) - self._vad.edge_noise_steps(-1)
        for low, high in self._find_passages():
            if (start := max(low, first)) >= (end := min(high, last)):
                continue
            pieces = (
                [(start, end)]
                if end - start <= self._max_steps
                else self._split_at_pauses(start, end)
            )
            for piece in pieces:
                for turn in self._split_at_turns(*piece):
                    spans += (
                        []
                        if self._is_click(*turn)
                        else _overlapping_windows(*turn, self._max_steps)
                    )
        return spans

    def _cap_pause(self, steps: int) -> int:
        return min(steps, round(_PAUSE_FRACTION * self._target_steps))

    def _find_passages(self) -> list[StepSpan]:
        count, passages = len(self._is_speech), []
        has_pause = _long_runs(min(_LONG_PAUSE, count), ~self._is_speech)
        if not (
            has_pause or self._is_digital_silence.any()
        ):  # Most utterances need no closer look.
            return [(0, count)]
        may_keep = self._keep_usual_pauses and count <= self._max_steps and self._is_sound.any()
        if may_keep and not _long_runs(_VERY_LONG_PAUSE, ~self._is_sound):
            return [(0, count)]
        silences = _long_runs(_LONG_DIGITAL_SILENCE, self._is_digital_silence)
        for low, high in _complement(silences, 0, count):
            pauses = _long_runs(_LONG_PAUSE, ~self._is_sound[low:high], low)
            for start, end in _complement(pauses, low, high):
                if self._is_sound[start:end].any():
                    margin = self._cap_pause(_PASSAGE_MARGIN)
                    limits = max(start - margin, low), min(end + margin, high)
                    passages.append(self._add_margins(start, end, *limits))
        return passages

    def _add_margins(self, start: int, end: int, low: int, high: int) -> StepSpan:
        """Widened towards `low` and `high`, but not into digital silence or a louder background,
        which would skew the normalisation of the features."""
        background, levels = self._vad.noise_floor, self._vad.step_levels

        def reach(edge: int, steps: slice, direction: int) -> int:
            # Smoothing spreads a background by two steps, which the steps' own levels undo.
            beside = np.minimum(background[:, steps], levels[:, steps])
            is_louder = beside > background[:, [edge]] + _FLOOR_CHANGE_DB
            is_barred = is_louder.any(axis=0) | self._is_digital_silence[steps]
            return int(np.append(is_barred[::direction], True).argmax())

        before = reach(start, slice(low, start), -1) if low < start else 0
        return start - before, end + (reach(end - 1, slice(end, high), 1) if end < high else 0)

    def _split_at_pauses(self, start: int, end: int) -> list[StepSpan]:
        is_active = self._is_active[start:end]
        if not (runs := find_runs(is_active)):
            return [(start, end)]
        changes = np.zeros(1)
        if (
            self._target_steps >= 4 * _VOICE_STEPS
        ):  # With less, there is too little speech to tell a voice by.
            steps = self._samples[start * self._step : end * self._step].reshape(-1, self._step)
            changes = _voice_changes(steps[is_active], runs)
        groups = _group_runs(runs, changes, self._target_steps, self._cap_pause(_MIN_PAUSE))
        pairs = itertools.pairwise(groups)
        cuts = [self._cut_point(start + left[1], start + right[0]) for left, right in pairs]
        return self._trim_pauses([start, *cuts, end])

    def _cut_point(self, start: int, end: int) -> int:
        """The middle of a gap, or of its longest stretch with not even a faint sound."""
        quiet = find_runs(~self._is_sound[start:end]) or [(0, end - start)]
        return start + sum(max(quiet, key=lambda run: run[1] - run[0])) // 2

    def _trim_pauses(self, cuts: list[int]) -> list[StepSpan]:
        """The stretches between the cuts, with only a margin of the pause at each."""
        spans, margin = [], self._cap_pause(_MARGIN)
        for low, high in itertools.pairwise(cuts):
            if len(sounds := low + np.flatnonzero(self._is_sound[low:high])):
                start, end = int(sounds[0]), int(sounds[-1]) + 1
                limits = max(start - margin, low), min(end + margin, high)
                spans.append(self._add_margins(start, end, *limits))
        return spans

    def _split_at_turns(self, start: int, end: int) -> list[StepSpan]:
        """Cut at the pauses that have speech of very different loudness on their two sides."""
        cuts, counts = [start], self._speech_cumsum
        for low, high in _long_runs(_TURN_RULES[-1][0], ~self._is_speech[start:end], start):
            first, last = max(low - _LOUDNESS_CONTEXT, cuts[-1]), min(high + _LOUDNESS_CONTEXT, end)
            speech = min(counts[low] - counts[first], counts[last] - counts[high])
            if speech >= _TURN_RULES[0][2]:
                before, after = range(low - 1, first - 1, -1), range(high, last)
                cuts += self._find_turn(range(low, high), before, after)
        return self._trim_pauses([*cuts, end]) if len(cuts) > 1 else [(start, end)]

    def _find_turn(self, pause: range, before: range, after: range) -> list[int]:
        """Where to cut the pause, if at all. The steps of each side lead away from it."""
        level = self._vad.levels[1]
        before, after = _trim_at_loud(before, after, level), _trim_at_loud(after, before, level)
        peaks = [np.sort(_slice_levels(side, level))[-_CLICK_SPREAD] for side in (before, after)]
        _, needed, voiced = next(turn for turn in _TURN_RULES if len(pause) >= turn[0])
        if abs(peaks[0] - peaks[1]) < needed:
            return []
        quiet, loud, pause = (
            (before, after, pause) if peaks[0] < peaks[1] else (after, before, pause[::-1])
        )
        # The louder voice, or a louder background, must begin here and not at another pause.
        floor = level[pause].min() + _FLOOR_CHANGE_DB
        if level[loud[:_ONSET]].max() < sum(peaks) / 2 and level[loud].min() < floor + needed / 2:
            return []
        sounds = np.array(quiet)[self._is_speech[quiet]]
        if len(sounds) < voiced or self._count_voiced(sounds) < voiced:
            return []  # Breaths are just as quiet, but have no pitch.
        # The quiet voice is spared any background that came with the loud one.
        last = np.flatnonzero(level[pause] < floor)[-1]
        return [pause[min(int(last), max(len(pause) // 2, len(pause) - _MARGIN))]]

    def _count_voiced(self, steps: _StepIndices) -> int:
        """From every third step, since their windows overlap."""
        return 3 * int(is_voiced(self._samples, self._step, steps[::3]).sum())

    def _is_click(self, start: int, end: int) -> bool:
        """Whether all its sound is one burst, too brief for any syllable, in a longer recording."""
        if end - start == len(self._is_speech):
            return False
        sounds = np.flatnonzero(self._is_sound[start:end])
        if not len(sounds) or sounds[-1] - sounds[0] >= _MIN_PAUSE:
            return False
        levels = self._vad.step_levels[:, start:end]
        is_loud = levels > levels.max(axis=1, keepdims=True) - _CLICK_SNR_DB
        is_above = levels > self._vad.noise_floor[:, start:end] + _FLOOR_CHANGE_DB
        is_strong = self._vad.snr_db[:, start:end].max() > _CLICK_SNR_DB
        return bool(is_strong and (is_loud & is_above).any(axis=0).sum() <= _CLICK_STEPS)

    @cached_property
    def _speech_cumsum(self) -> list[int]:
        """How many steps of speech come before each step."""
        return [0, *self._is_speech.cumsum().tolist()]

    @cached_property
    def _is_sound(self) -> Mask:
        return self._vad.is_sound()

    @cached_property
    def _is_active(self) -> Mask:
        return self._vad.is_prominent() & ~self._vad.is_tail()


def _slice_levels(steps: range, level: Levels) -> Levels:
    """`level[steps]`, without the cost of a copy."""
    return level[steps.start :: steps.step][: len(steps)]


def _trim_at_loud(side: range, other_side: range, level: Levels) -> range:
    """One side of a pause, up to where the loud voice comes back after a brief quiet turn."""
    if len(side) <= _MIN_TURN:
        return side
    loud = _slice_levels(other_side[:_MIN_TURN], level).max() - _FLOOR_CHANGE_DB
    first = int((_slice_levels(side, level) > loud).argmax())
    return side[: first - _CLICK_SPREAD] if first >= _MIN_TURN else side


def _long_runs(steps: int, flags: Mask, offset: int = 0) -> list[StepSpan]:
    return [
        (offset + start, offset + end) for start, end in find_runs(flags) if end - start >= steps
    ]


def _complement(gaps: list[StepSpan], start: int, end: int) -> list[StepSpan]:
    edges = [start, *itertools.chain(*gaps), end]
    return [(low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high]


def _voice_changes(active_steps: Samples, runs: list[StepSpan]) -> NDArray[np.float64]:
    """For each pause, by how many dB the spectra of the speech on its two sides differ."""
    step = active_steps.shape[1]
    power = np.abs(np.fft.rfft(active_steps * np.hanning(step).astype(np.float32))) ** 2
    edges = np.unique(np.geomspace(1, step // 2, _NUM_BANDS + 1).astype(int))[:-1]
    bands = 10 * np.log10(np.add.reduceat(power, edges, axis=1) + 1e-12)
    sums = np.pad(bands.cumsum(axis=0, dtype=float), ((1, 0), (0, 0)))
    at = np.cumsum([end - start for start, end in runs[:-1]], dtype=int)
    low, high = (at - _VOICE_STEPS).clip(min=0), (at + _VOICE_STEPS).clip(max=len(bands))
    before = (sums[at] - sums[low]) / (at - low)[:, None]
    after = (sums[high] - sums[at]) / (high - at)[:, None]
    return np.sqrt(np.square(after - before).mean(axis=1))


def _group_runs(
    runs: list[StepSpan], changes: NDArray[np.float64], usual: int, least_pause: int
) -> list[StepSpan]:
    """Join runs of sound, and part them again at the longest pauses until they are short enough.

    A pause counts for more where the voice changes, since a piece is normalised as a whole.
    """
    pauses = np.array([right[0] - left[1] for left, right in itertools.pairwise(runs)])
    merits = pauses * (1.0 + (changes - _SAME_VOICE_DB).clip(min=0) / _DB_TO_DOUBLE)
    merits[pauses < least_pause] = 0
    sure = max(
        _SPLIT_PAUSE, _PAUSE_FRACTION * usual
    )  # A model of long utterances has heard pauses.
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


def _overlapping_windows(start: int, end: int, longest: int) -> list[StepSpan]:
    if end - start <= longest:
        return [(start, end)]
    overlap = min(longest // 2, 600)
    count = -(-(end - start - overlap) // (longest - overlap))
    edges = np.linspace(start, end - overlap, count + 1).round().astype(int).tolist()
    return [(low, high + overlap) for low, high in itertools.pairwise(edges)]


_BUFFER_SECONDS = 30.0  # Held beyond two whole pieces. Larger buffers fragment the heap.
_MIN_LIMIT_SECONDS = 4.0
_MIN_VAD_SECONDS = 0.5  # No speech stays at one level for so long. Less audio is heard as it is.


@dataclass(frozen=True)
class AudioSegment:
    start: float
    """In seconds. Where there was no pause to cut at, it is before the end of the last piece."""
    signal: Signal


def max_segment_seconds(piece_seconds: float) -> float:
    """The longest that a model takes with ease."""
    return max(2 * piece_seconds, _MIN_LIMIT_SECONDS)


class VadSegmenter:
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
        self._keep_channels, self._keep_usual_pauses = unmixed, keep_usual_pauses
        self._blocks, self._target_seconds = blocks, piece_seconds
        self._max_seconds = max_segment_seconds(piece_seconds)
        self.seconds = 0.0

    def __iter__(self) -> Iterator[AudioSegment]:
        held, origin, rate = np.zeros((0, 1), np.float32), 0, 0  # (N, channels)
        for block in self._blocks:
            if not isinstance(block, Audio):  # Stored features and text come whole.
                self.seconds = block.seconds
                yield AudioSegment(0.0, block)
                return
            rate = rate or block.sample_rate
            channels = block.split_channels() if self._keep_channels else [block]
            rows = [one.resample(rate) for one in channels]
            new = np.stack(rows, axis=1) if len(rows) > 1 else rows[0][:, None]
            held = np.concatenate([held, new]) if len(held) else new
            self.seconds = (origin + len(held)) / rate
            if len(held) > (_BUFFER_SECONDS + 2 * self._max_seconds) * rate:
                settled = len(held) - round(self._max_seconds * rate)
                for start, end in self._find_spans(held, rate):
                    if end > settled:
                        settled = min(start, settled)
                        break
                    yield AudioSegment(
                        (origin + start) / rate, Audio.from_channels(held[start:end].T, rate)
                    )
                held, origin = held[settled:], origin + settled
        spans = (
            self._find_spans(held, rate) if self.seconds >= _MIN_VAD_SECONDS else [(0, len(held))]
        )
        for start, end in spans:
            yield AudioSegment(
                (origin + start) / rate, Audio.from_channels(held[start:end].T, rate)
            )

    def _find_spans(self, samples: Samples, rate: int) -> list[tuple[int, int]]:
        """In samples. What is left over after the last whole step goes with that step."""
        step, mixed = round(STEP_SECONDS * rate), Audio.from_channels(samples.T, rate).samples
        usual, longest = (
            round(seconds / STEP_SECONDS) for seconds in (self._target_seconds, self._max_seconds)
        )
        return [
            (start * step, end * step if end < len(mixed) // step else len(mixed))
            for start, end in _BoundaryFinder(
                mixed, step, usual, longest, self._keep_usual_pauses
            ).find_spans()
        ]
