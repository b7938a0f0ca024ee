"""VAD segmentation, which cuts a recording of any length into utterance-like segments.

1. Long pauses divide the audio into passages. This removes the silence around an utterance, so that
   it is recognised as it would be alone.
2. A passage that is too long for the model is cut at its best pauses.
3. A segment is also cut at a speaker turn where the loudness changes greatly. Features are
   normalised per segment, so the quiet speaker would otherwise pass for background.

Lengths are in the VAD's steps of 10 ms, unless a name gives another unit.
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

_BUFFER_SECONDS = 30.0
"""The audio that is buffered beyond two full segments. Larger buffers fragment the heap."""
_MIN_LIMIT_SECONDS = 4.0
"""The limit on a segment's length is never below this."""
_MIN_VAD_SECONDS = 0.5
"""No speech stays at one level for this long. Shorter audio is passed on as it is."""

_LONG_PAUSE, _LONG_DIGITAL_SILENCE = 150, 50
"""Gaps of these lengths separate passages, since utterances seldom contain longer ones."""
_VERY_LONG_PAUSE = 200
"""With `keep_usual_pauses`, short audio is cut only if it has a pause this long."""
_SPLIT_PAUSE = 80
"""In a passage that is too long, a pause of this length always separates two segments."""
_MIN_PAUSE = 15
"""The shortest pause at which a segment that is too long may be cut."""
_MARGIN, _PASSAGE_MARGIN = 20, 40
"""How much of a pause is kept on each side of a segment, and of a passage."""
_PAUSE_FRACTION = 0.1
"""`_MIN_PAUSE` and the margins are at most this fraction of the target length of a segment.

A model that was trained on short utterances is used to tightly cut audio.
"""
_FLOOR_CHANGE_DB = 6.0
"""A rise of this much in the noise floor means a different background."""

_VOICE_STEPS = 200
"""The amount of speech whose average spectrum represents a speaker and a channel."""
_NUM_BANDS = 20
"""The number of log-spaced bands in that spectrum."""
_SAME_VOICE_DB = 3.0
"""Spectra that differ by less than this are taken to be the same voice."""
_DB_TO_DOUBLE = 1.0
"""A spectral change of this much more than `_SAME_VOICE_DB` doubles the score of a pause."""

_SPEECH_SNR_DB = 12.0
"""A step whose low band is this far above the noise floor counts as speech."""
_LOUDNESS_CONTEXT = 150
"""How far the loudness is measured on each side of a pause."""
_MIN_TURN = 80
"""The shortest quiet turn that is measured separately between two loud ones."""
_ONSET = 25
"""The louder voice must begin this soon after the pause."""
_TURN_RULES = (40, 11.0, 21), (20, 16.0, 30), (5, 16.0, 54)
"""Rows of (pause length, loudness difference in dB, voiced steps of the quieter speaker).

A turn needs at least the values of one row. A brief pause may lie inside a word, so it needs more.
"""
_CLICK_STEPS, _CLICK_SPREAD = 3, 8
"""The greatest length of a click, before and after the levels are smoothed."""
_CLICK_SNR_DB = 15.0
"""A click rises more than this above the noise floor."""


@dataclass(frozen=True)
class AudioSegment:
    """A part of a recording that the model decodes as one utterance."""

    start: float
    """The start time in seconds. If there was no pause to cut at, it overlaps the one before."""
    signal: Signal


def max_segment_seconds(piece_seconds: float) -> float:
    """Return the longest segment that a model handles well, given its usual length."""
    return max(2 * piece_seconds, _MIN_LIMIT_SECONDS)


class VadSegmenter:
    """Iterates over the segments of a recording that is read in blocks.

    `seconds` is the duration of the audio that has been read so far.
    """

    def __init__(
        self,
        blocks: Iterator[Signal],
        piece_seconds: float,
        keep_channels: bool = False,
        keep_usual_pauses: bool = False,
    ) -> None:
        """Segments are to last about `piece_seconds`. With `keep_channels`, they are not mixed.

        `keep_usual_pauses` is for a model whose normalisation counts silence, and which therefore
        needs an utterance's pauses to be as they were in training.
        """
        self._keep_channels, self._keep_usual_pauses = keep_channels, keep_usual_pauses
        self._blocks, self._target_seconds = blocks, piece_seconds
        self._max_seconds = max_segment_seconds(piece_seconds)
        self.seconds = 0.0

    def __iter__(self) -> Iterator[AudioSegment]:
        buffer = np.zeros((0, 1), np.float32)  # (N, channels)
        origin = sample_rate = 0  # `origin` is the position of the buffer in the recording.

        def segment(start: int, end: int) -> AudioSegment:
            audio = Audio.from_channels(buffer[start:end].T, sample_rate)
            return AudioSegment((origin + start) / sample_rate, audio)

        for block in self._blocks:
            if not isinstance(block, Audio):  # Stored features and text are never cut.
                self.seconds = block.seconds
                yield AudioSegment(0.0, block)
                return
            sample_rate = sample_rate or block.sample_rate
            channels = block.split_channels() if self._keep_channels else [block]
            rows = [channel.resample(sample_rate) for channel in channels]
            new = np.stack(rows, axis=1) if len(rows) > 1 else rows[0][:, None]
            buffer = np.concatenate([buffer, new]) if len(buffer) else new
            self.seconds = (origin + len(buffer)) / sample_rate
            if len(buffer) > (_BUFFER_SECONDS + 2 * self._max_seconds) * sample_rate:
                # Boundaries near the end of the buffer could still change with more audio.
                settled = len(buffer) - round(self._max_seconds * sample_rate)
                for start, end in self._find_spans(buffer, sample_rate):
                    if end > settled:
                        settled = min(start, settled)
                        break
                    yield segment(start, end)
                buffer, origin = buffer[settled:], origin + settled
        if self.seconds < _MIN_VAD_SECONDS:
            yield segment(0, len(buffer))
        else:
            yield from itertools.starmap(segment, self._find_spans(buffer, sample_rate))

    def _find_spans(self, samples: Samples, sample_rate: int) -> list[tuple[int, int]]:
        """Return the segments in samples. A final partial step joins the step before it."""
        step = round(STEP_SECONDS * sample_rate)
        mono = Audio.from_channels(samples.T, sample_rate).samples
        target = round(self._target_seconds / STEP_SECONDS)
        limit = round(self._max_seconds / STEP_SECONDS)
        spans = _BoundaryFinder(mono, step, target, limit, self._keep_usual_pauses).find_spans()
        return [
            (start * step, end * step if end < len(mono) // step else len(mono))
            for start, end in spans
        ]


class _BoundaryFinder:
    """Finds the segment boundaries in one buffer of audio, by the module's three rules."""

    def __init__(
        self, samples: Samples, step: int, target: int, limit: int, keep_usual_pauses: bool
    ) -> None:
        """Segments are to have about `target` steps of `step` samples, and at most `limit`.

        With `keep_usual_pauses`, audio within the limit loses only its unusually long pauses.
        """
        self._samples, self._step = samples, step
        self._target_steps, self._max_steps = target, limit
        self._keep_usual_pauses = keep_usual_pauses
        self._vad = EnergyVad.from_samples(samples, step)
        self._is_digital_silence = self._vad.is_digital_silence()
        self._is_speech = self._vad.snr_db[1] > _SPEECH_SNR_DB

    def find_spans(self) -> list[StepSpan]:
        """Return the segments in order. They overlap where there was no pause to cut at."""
        spans = []
        first = self._vad.edge_noise_steps(1)
        last = len(self._is_speech) - self._vad.edge_noise_steps(-1)
        for low, high in self._find_passages():
            start, end = max(low, first), min(high, last)
            if start >= end:
                continue
            fits = end - start <= self._max_steps
            pieces = [(start, end)] if fits else self._split_at_pauses(start, end)
            for piece in pieces:
                for turn in self._split_at_turns(*piece):
                    if not self._is_click(*turn):
                        spans += _overlapping_windows(*turn, self._max_steps)
        return spans

    def _cap_pause(self, steps: int) -> int:
        return min(steps, round(_PAUSE_FRACTION * self._target_steps))

    def _find_passages(self) -> list[StepSpan]:
        """Return the spans of sound between long pauses, with their margins."""
        count = len(self._is_speech)
        has_pause = _long_runs(min(_LONG_PAUSE, count), ~self._is_speech)
        if not (has_pause or self._is_digital_silence.any()):
            return [(0, count)]  # Most utterances need no closer look.
        may_keep = self._keep_usual_pauses and count <= self._max_steps and self._is_sound.any()
        if may_keep and not _long_runs(_VERY_LONG_PAUSE, ~self._is_sound):
            return [(0, count)]
        passages = []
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
        """Widen a span towards `low` and `high`.

        It stops at digital silence or a louder background, which would skew the normalisation of
        the features.
        """
        background, levels = self._vad.noise_floor, self._vad.step_levels

        def margin(edge: int, steps: slice, direction: int) -> int:
            # Smoothing spreads a background by two steps; the unsmoothed levels undo that.
            neighbours = np.minimum(background[:, steps], levels[:, steps])
            is_louder = neighbours > background[:, [edge]] + _FLOOR_CHANGE_DB
            is_blocked = is_louder.any(axis=0) | self._is_digital_silence[steps]
            return int(np.append(is_blocked[::direction], True).argmax())

        before = margin(start, slice(low, start), -1) if low < start else 0
        after = margin(end - 1, slice(end, high), 1) if end < high else 0
        return start - before, end + after

    def _split_at_pauses(self, start: int, end: int) -> list[StepSpan]:
        """Cut a passage that is too long at its best pauses."""
        is_active = self._is_active[start:end]
        runs = find_runs(is_active)
        if not runs:
            return [(start, end)]
        changes = np.zeros(1)
        if self._target_steps >= 4 * _VOICE_STEPS:  # Less speech cannot identify a voice.
            steps = self._samples[start * self._step : end * self._step].reshape(-1, self._step)
            changes = _voice_changes(steps[is_active], runs)
        groups = _group_runs(runs, changes, self._target_steps, self._cap_pause(_MIN_PAUSE))
        pairs = itertools.pairwise(groups)
        cuts = [self._cut_point(start + left[1], start + right[0]) for left, right in pairs]
        return self._trim_pauses([start, *cuts, end])

    def _cut_point(self, start: int, end: int) -> int:
        """Return the middle of a gap's longest silent part, or else of the whole gap."""
        quiet = find_runs(~self._is_sound[start:end]) or [(0, end - start)]
        return start + sum(max(quiet, key=lambda run: run[1] - run[0])) // 2

    def _trim_pauses(self, cuts: list[int]) -> list[StepSpan]:
        """Return the spans between `cuts`, keeping only a margin of the pause at each end."""
        spans, margin = [], self._cap_pause(_MARGIN)
        for low, high in itertools.pairwise(cuts):
            sounds = low + np.flatnonzero(self._is_sound[low:high])
            if len(sounds):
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
        """Return the step at which to cut `pause` if it is a speaker turn, as a list of 0 or 1.

        `before` and `after` are the steps on its two sides, each ordered away from the pause.
        """
        level = self._vad.levels[1]
        before, after = _trim_at_loud(before, after, level), _trim_at_loud(after, before, level)
        peaks = [np.sort(_slice_levels(side, level))[-_CLICK_SPREAD] for side in (before, after)]
        _, min_db, min_voiced = next(rule for rule in _TURN_RULES if len(pause) >= rule[0])
        if abs(peaks[0] - peaks[1]) < min_db:
            return []
        quiet, loud = before, after
        if peaks[0] >= peaks[1]:
            quiet, loud, pause = after, before, pause[::-1]
        # The louder voice, or a louder background, must begin here and not at another pause.
        floor = level[pause].min() + _FLOOR_CHANGE_DB
        if level[loud[:_ONSET]].max() < sum(peaks) / 2 and level[loud].min() < floor + min_db / 2:
            return []
        sounds = np.array(quiet)[self._is_speech[quiet]]
        if len(sounds) < min_voiced or self._count_voiced(sounds) < min_voiced:
            return []  # Breaths are just as quiet, but have no pitch.
        # Keep any background that came with the loud voice out of the quiet voice's segment.
        last = np.flatnonzero(level[pause] < floor)[-1]
        return [pause[min(int(last), max(len(pause) // 2, len(pause) - _MARGIN))]]

    def _count_voiced(self, steps: _StepIndices) -> int:
        """Estimate how many `steps` are voiced, from every third, since their windows overlap."""
        return 3 * int(is_voiced(self._samples, self._step, steps[::3]).sum())

    def _is_click(self, start: int, end: int) -> bool:
        """Return whether a part of a longer recording is only a burst too brief for a syllable."""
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
        """The number of speech steps before each step."""
        return [0, *self._is_speech.cumsum().tolist()]

    @cached_property
    def _is_sound(self) -> Mask:
        return self._vad.is_sound()

    @cached_property
    def _is_active(self) -> Mask:
        return self._vad.is_prominent() & ~self._vad.is_tail()


def _slice_levels(steps: range, level: Levels) -> Levels:
    """Return `level[steps]` as a view, without the cost of a copy."""
    return level[steps.start :: steps.step][: len(steps)]


def _trim_at_loud(side: range, other_side: range, level: Levels) -> range:
    """Cut one side of a pause short where the loud voice returns after a brief quiet turn."""
    if len(side) <= _MIN_TURN:
        return side
    loud = _slice_levels(other_side[:_MIN_TURN], level).max() - _FLOOR_CHANGE_DB
    first = int((_slice_levels(side, level) > loud).argmax())
    return side[: first - _CLICK_SPREAD] if first >= _MIN_TURN else side


def _long_runs(min_steps: int, mask: Mask, offset: int = 0) -> list[StepSpan]:
    runs = find_runs(mask)
    return [(offset + start, offset + end) for start, end in runs if end - start >= min_steps]


def _complement(gaps: list[StepSpan], start: int, end: int) -> list[StepSpan]:
    """Return the spans from `start` to `end` that lie between `gaps`."""
    edges = [start, *itertools.chain(*gaps), end]
    return [(low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high]


def _voice_changes(active_steps: Samples, runs: list[StepSpan]) -> NDArray[np.float64]:
    """Return, for each pause, the RMS difference in dB between the spectra on its two sides."""
    step = active_steps.shape[1]
    power = np.abs(np.fft.rfft(active_steps * np.hanning(step).astype(np.float32))) ** 2
    edges = np.unique(np.geomspace(1, step // 2, _NUM_BANDS + 1).astype(int))[:-1]
    bands = 10 * np.log10(np.add.reduceat(power, edges, axis=1) + 1e-12)
    sums = np.pad(bands.cumsum(axis=0, dtype=float), ((1, 0), (0, 0)))
    cuts = np.cumsum([end - start for start, end in runs[:-1]], dtype=int)
    low, high = (cuts - _VOICE_STEPS).clip(min=0), (cuts + _VOICE_STEPS).clip(max=len(bands))
    before = (sums[cuts] - sums[low]) / (cuts - low)[:, None]
    after = (sums[high] - sums[cuts]) / (high - cuts)[:, None]
    return np.sqrt(np.square(after - before).mean(axis=1))


def _group_runs(
    runs: list[StepSpan], changes: NDArray[np.float64], target_steps: int, min_pause: int
) -> list[StepSpan]:
    """Group runs of sound into segments, by splitting recursively at the best pause.

    Splitting goes on until each group is short enough. A pause scores higher where the voice
    changes, since a segment is normalised as a whole.
    """
    pauses = np.array([right[0] - left[1] for left, right in itertools.pairwise(runs)])
    scores = pauses * (1.0 + (changes - _SAME_VOICE_DB).clip(min=0) / _DB_TO_DOUBLE)
    scores[pauses < min_pause] = 0
    # A model that was trained on long utterances is used to longer pauses.
    always_split = max(_SPLIT_PAUSE, _PAUSE_FRACTION * target_steps)
    groups = []
    stack = [(0, len(runs) - 1)] if runs else []
    while stack:
        first, last = stack.pop()
        best = scores[first:last].max(initial=0)
        if best and (best >= always_split or runs[last][1] - runs[first][0] > target_steps):
            cut = first + int(scores[first:last].argmax())
            stack += [(cut + 1, last), (first, cut)]
        else:
            groups.append((runs[first][0], runs[last][1]))
    return groups


def _overlapping_windows(start: int, end: int, max_steps: int) -> list[StepSpan]:
    """Cover a span that has no pauses with equal windows, which overlap by up to 6 seconds."""
    if end - start <= max_steps:
        return [(start, end)]
    overlap = min(max_steps // 2, 600)
    count = -(-(end - start - overlap) // (max_steps - overlap))
    edges = np.linspace(start, end - overlap, count + 1).round().astype(int).tolist()
    return [(low, high + overlap) for low, high in itertools.pairwise(edges)]
