"""Segments on their way to becoming utterances.

Which microphone is each speaker's own, found by comparing the microphones' levels.

A microphone is a channel of a recording, or one of several recordings of the same event. The order
of the tiers is no guide: it is the order in which someone added them.

Putting each speaker's segments on their own linked recording, and on their own channel.

From the tiers of one recording to its utterances, with an account of every other annotation.
"""

import bisect
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sonant.audio.io import Audio, AudioSpan, count_channels, read_signal
from sonant.corpus.annotations.elan import SAYMORE_IGNORE_MARKS
from sonant.corpus.annotations.tiers import (
    ALIGNER_TIER_NAME,
    Segment,
    Tier,
    format_tier_names,
    has_text,
    matching_selectors,
)
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats.base import CorpusEntry
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, TimedLabel, Utterance
from sonant.utils.errors import SonantError

_START_TOLERANCE_SECONDS = 0.01  # A segment may start this far before its recording.


@dataclass(eq=False)
class _PendingUtterance:
    """A segment that is to be an utterance, unless it is given a problem."""

    segment: Segment
    tier: Tier
    timings: dict[str, list[Segment]] = field(default_factory=dict)
    problem: Problem | None = None
    warnings: list[str] = field(default_factory=list)
    recording: AudioSpan = field(init=False)

    def __post_init__(self) -> None:
        self.recording = self.tier.recordings[0]

    def reject(self, reason: str) -> None:
        self.problem = Problem("", self.segment.where, reason, text=self.segment.text)

    def skip(self, reason: str) -> None:
        self.problem = Problem("", self.segment.where, reason, kind="skipped")


def _group_usable(
    pieces: list[_PendingUtterance], key: Callable[[_PendingUtterance], Hashable]
) -> list[list[_PendingUtterance]]:
    """The pieces that have no problem so far, in groups."""
    groups: dict[Hashable, list[_PendingUtterance]] = {}
    for piece in pieces:
        if not piece.problem:
            groups.setdefault(key(piece), []).append(piece)
    return list(groups.values())


def _check_times(piece: _PendingUtterance) -> None:
    offset = piece.recording.offset
    start, end = offset + piece.segment.start, offset + piece.segment.end
    if not start <= end < 1e9:
        piece.reject(f"it runs from {start:g} s to {end:g} s. It must end after it starts.")
    elif start < -_START_TOLERANCE_SECONDS or end < 0:
        piece.reject(
            f"it starts {-start:g} s before its recording does. Correct its time, or the "
            "recording's offset."
        )
    elif start < 0:
        piece.segment = replace(piece.segment, start=0.0 - offset)


_Span = tuple[float, float]
_MAX_PROBES, _MIN_PROBE_SECONDS, _MAX_PROBE_SECONDS = 20, 0.05, 2.0
_MARGIN_DB = 6.0
_SILENCE_POWER = 1e-10


def match_microphones(
    microphones: Sequence[AudioSpan], speakers: Sequence[Sequence[Segment]]
) -> dict[int, int | None]:
    """The microphone of each speaker, by position, or `None` for one who is about as loud on
    several. A speaker is missing from the result if the audio cannot tell."""
    alone = {
        speaker: levels
        for speaker, spans in enumerate(_solo_spans(speakers))
        if (levels := _measure_levels_db(microphones, spans)) is not None
    }
    if not alone:
        return {}
    table = np.array(list(alone.values()))  # (speakers, microphones)
    # Microphones differ in gain, so first ask whose speech each of them picks up best.
    if len(alone) == len(speakers) == len(microphones):
        owners = [_clearly_loudest(column) for column in table.T]
        if set(owners) == set(alone):
            return {speaker: owners.index(speaker) for speaker in alone}
    found = {speaker: _clearly_loudest(levels) for speaker, levels in alone.items()}
    # Someone who only ever speaks over others is on the microphone that then grows louder.
    for speaker in set(range(len(speakers))) - set(alone):
        spans = [(segment.start, segment.end) for segment in speakers[speaker]]
        levels = _measure_levels_db(microphones, spans)
        if levels is not None and (louder := _clearly_loudest(levels - table.max(0))) is not None:
            found[speaker] = louder
    return found


def _pick_microphone(segment: Segment, microphones: Sequence[AudioSpan], usual: int) -> int:
    """The usual microphone, unless the segment is clearly louder on another."""
    levels = _measure_levels_db(microphones, [(segment.start, segment.end)])
    if levels is None or levels.max() - levels[usual] < _MARGIN_DB:
        return usual
    return int(levels.argmax())


def _covers_any(microphone: AudioSpan, segments: Sequence[Segment]) -> bool:
    """Whether it can be read during any of the segments. A recorder may have stopped early."""
    spans = ((segment.start, segment.end) for segment in segments[:_MAX_PROBES])
    return any(_measure_levels_db([microphone], [span]) is not None for span in spans)


def _clearly_loudest(levels: NDArray[np.float64]) -> int | None:
    *_, second, first = np.argsort(levels)
    return int(first) if levels[first] - levels[second] >= _MARGIN_DB else None


def _solo_spans(speakers: Sequence[Sequence[Segment]]) -> list[list[_Span]]:
    """For each speaker, the stretches in which nobody else speaks."""
    events = sorted(
        (time, change, speaker)
        for speaker, segments in enumerate(speakers)
        for segment in segments
        for time, change in ((segment.start, 1), (segment.end, -1))
    )
    spans: list[list[_Span]] = [[] for _ in speakers]
    speaking, last = np.zeros(len(speakers), int), 0.0
    for time, change, speaker in events:
        if time - last >= _MIN_PROBE_SECONDS and np.count_nonzero(speaking) == 1:
            spans[int(speaking.argmax())].append((last, time))
        speaking[speaker] += change
        last = time
    return spans


def _measure_levels_db(
    microphones: Sequence[AudioSpan], spans: list[_Span]
) -> NDArray[np.float64] | None:
    """The level of each microphone in decibels, over the middles of the longest spans. One that
    cannot be read there counts as silent."""
    energy, samples = np.zeros(len(microphones)), np.zeros(len(microphones))
    for start, end in sorted(spans, key=lambda span: span[0] - span[1])[:_MAX_PROBES]:
        seconds = min(end - start, _MAX_PROBE_SECONDS)
        for index, microphone in enumerate(microphones):
            offset = max(microphone.offset + (start + end - seconds) / 2, 0)
            try:
                audio = read_signal(replace(microphone, offset=offset, duration=seconds))
            except SonantError:  # That is reported when the utterance is read.
                continue
            if isinstance(audio, Audio) and audio.seconds:
                energy[index] += audio.samples.var(dtype=float) * len(audio.samples)
                samples[index] += len(audio.samples)
    return 10 * np.log10(energy / samples.clip(1) + _SILENCE_POWER) if samples.any() else None


def _group_by_speaker(
    tiers: Sequence[Tier], pieces: list[_PendingUtterance]
) -> tuple[list[list[_PendingUtterance]], list[list[Segment]]]:
    """The pieces of each speaker or tier, and the segments of everyone who is heard."""
    groups = _group_usable(pieces, lambda piece: (piece.tier.name, piece.segment.speaker))
    voices = [[piece.segment for piece in group] for group in groups]
    if len(groups) == 1:
        # The other speaker may be on a tier that was not chosen. A translation has the same times.
        times = {(segment.start, segment.end) for segment in voices[0]}
        others = (x for tier in tiers if tier is not pieces[0].tier for x in tier.segments)
        voices.append([x for x in others if x.text and (x.start, x.end) not in times])
    return groups, voices


def _assign_recordings(
    tiers: Sequence[Tier], pieces: list[_PendingUtterance], wanted: Sequence[str]
) -> None:
    """Where a file links several sound files, cut each speaker from their own."""
    linked = pieces[0].tier.recordings
    if len(linked) == 1 and not any("recording" in text for text in wanted):
        return
    paths = {recording: Path(str(recording)) for recording in linked}
    present = [linked[0], *(recording for recording in linked[1:] if paths[recording].exists())]
    groups, voices = _group_by_speaker(tiers, pieces)
    is_dialogue = all(voices)
    found = match_microphones(present, voices) if len(present) > 1 else {}
    cure = '--tier "NAME,recording=FILE"'
    for speaker, group in enumerate(groups):
        selectors = [x for x in matching_selectors(group[0].tier, wanted) if x.recording]
        named = [x for x in linked if selectors and selectors[0].matches_recording(paths[x])]
        usual = found.get(speaker)
        may_be_anothers = is_dialogue and not selectors and len(linked) > 1
        missing = [x for x in linked if may_be_anothers and not _covers_any(x, voices[speaker])]
        for piece in group:
            if named:
                piece.recording = named[0]
            elif selectors:
                names = ", ".join(path.name for path in paths.values())
                piece.reject(f"--tier {selectors[0].text} names none of its recordings: {names}.")
            elif usual is not None and is_dialogue:
                piece.recording = present[usual]
            elif len(present) > 1 and speaker not in found and len(groups) > 1:
                piece.reject(
                    "its recording is unknown, because its speaker is never heard alone. Give "
                    f"each tier its recording: {cure}."
                )
            elif len(present) > 1:  # The tier may hold several people's speech.
                piece.recording = present[_pick_microphone(piece.segment, present, usual or 0)]
                if is_dialogue and speaker in found:
                    piece.warnings.append(
                        "its speaker is about as loud in several linked recordings, so it may be "
                        f"cut from another's microphone. To choose, pass {cure}."
                    )
            if missing:
                piece.warnings.append(
                    f"the linked recording {paths[missing[0]].name} is missing, damaged or too "
                    f"short, and may be its speaker's microphone. Restore it, or pass {cure}."
                )
            if not piece.problem:
                _check_times(piece)


def _assign_channels(tiers: Sequence[Tier], pieces: list[_PendingUtterance]) -> None:
    """Where there are several speakers or tiers, put each one's segments on their own channel."""
    groups, voices = _group_by_speaker(tiers, pieces)
    recording, is_single = pieces[0].recording, len(groups) == 1
    unplaced = {piece for piece in pieces if piece.segment.channel is None}
    if max(len(groups), len(tiers)) < 2 or not unplaced:
        return
    if (count := count_channels(AudioSpan(recording.source))) < 2:
        return
    channels = match_microphones([replace(recording, channel=at) for at in range(count)], voices)
    for speaker, group in enumerate(groups):
        for piece in unplaced.intersection(group):
            piece.segment = replace(piece.segment, channel=channels.get(speaker))
            if piece.segment.channel is not None or is_single:
                continue
            if speaker in channels:
                piece.warnings.append(
                    "its speaker is about as loud on each channel, so it is used on each. To "
                    'use one, pass --tier "NAME,channel=0".'
                )
            else:
                piece.reject(
                    "its channel is unknown, because its speaker is never heard alone. Give each "
                    'tier its channel, counted from 0: --tier "NAME,channel=0".'
                )


_SILENCE_LABELS = ("sil", "sp", "<sil>", "<eps>")
_MIN_PAUSE_SECONDS = 0.25
_MAX_JOINED_SECONDS = 20.0
_MIN_OVERLAP_SECONDS = 0.1  # Neighbours that were marked by hand often overlap by less.
_DUPLICATE_IOU = 0.8  # The share of their joint length that two versions of a segment have.


def tiers_to_utterances(
    name: str, tiers: Sequence[Tier], chosen: Sequence[Tier], reading: Reading
) -> Iterator[tuple[Path, CorpusEntry]]:
    """Yield an utterance for each segment of the chosen tiers, numbered in order of time, and a
    problem for everything else. Each comes after the annotation file that it is from."""
    pieces = [piece for tier in chosen for piece in _collect_pending(tier, tiers, reading)]
    pieces.sort(key=lambda piece: piece.segment.start)
    yield from _report_unused(tiers, chosen, pieces)

    is_version_1 = isinstance(reading, ReadingV1)
    for piece in pieces:
        if piece.segment.text.lower() in SAYMORE_IGNORE_MARKS and not is_version_1:
            piece.skip(f"the transcriber marked it {piece.segment.text}.")
        else:
            _check_times(piece)
    if not is_version_1:
        for group in _group_usable(pieces, lambda piece: piece.tier.recordings):
            _assign_recordings(tiers, group, reading.tiers)
    if reading.channel == "each" and not is_version_1:
        for group in _group_usable(pieces, lambda piece: piece.recording):
            _assign_channels(tiers, group)
    copies = set() if is_version_1 else _find_duplicates([x for x in pieces if not x.problem])
    for group in _group_usable(pieces, lambda piece: piece.recording.source):
        _mark_overlaps(group)

    has_several_tiers = len({tier.name for tier in chosen if has_text(tier)}) > 1
    number = 0
    for piece in pieces:
        number += piece not in copies
        utterance_id = "" if piece in copies else f"{name}-{number:04}"
        if piece.problem:
            yield piece.tier.file, replace(piece.problem, id=utterance_id)
            continue
        utterance = _build_utterance(utterance_id, piece, has_several_tiers)
        yield piece.tier.file, utterance
        for warning in dict.fromkeys(piece.warnings):
            yield piece.tier.file, utterance.problem(warning, "warning")


def count_annotations(tier: Tier) -> int:
    """How many of its annotations have text."""
    with_text = sum(bool(segment.text) for segment in tier.segments)
    return with_text + sum(problem.count for problem in tier.problems)


def _is_word_alignment(tier: Tier) -> bool:
    """A tier of single words, whose utterances lie between the pauses."""
    return bool(ALIGNER_TIER_NAME.fullmatch(tier.name)) and not any(
        " " in segment.text for segment in tier.segments
    )


def _collect_pending(
    tier: Tier, tiers: Sequence[Tier], reading: Reading
) -> list[_PendingUtterance]:
    segments = [segment for segment in tier.segments if segment.text]
    for selector in reversed(matching_selectors(tier, reading.tiers)):
        if selector.channel is not None:
            segments = [replace(segment, channel=selector.channel) for segment in segments]
    if not _is_word_alignment(tier):
        return [_PendingUtterance(segment, tier) for segment in segments]
    pieces = [_PendingUtterance(segment, tier) for segment in _join_between_pauses(segments)]
    for unit, other in _sibling_tiers(tier, tiers).items():
        units = sorted((segment for segment in other.segments if segment.text), key=_midpoint)
        for piece in pieces:
            first = bisect.bisect_left(units, piece.segment.start, key=_midpoint)
            last = bisect.bisect_left(units, piece.segment.end, key=_midpoint)
            piece.timings[unit] = units[first:last]
    return pieces


def _midpoint(segment: Segment) -> float:
    return (segment.start + segment.end) / 2


def _sibling_tiers(tier: Tier, tiers: Sequence[Tier]) -> dict[str, Tier]:
    """The same speaker's tiers of `words`, `phones` and `tokens`, with this one among them."""
    speaker = tier.name.rpartition(" - ")[0]
    return {
        f"{match[2].lower()}s": other
        for other in [*tiers, tier]
        if other.file == tier.file
        and (match := ALIGNER_TIER_NAME.fullmatch(other.name))
        and other.name.rpartition(" - ")[0] == speaker
    }


def _join_between_pauses(words: list[Segment]) -> list[Segment]:
    joined: list[Segment] = []
    for word in words:
        if word.text in _SILENCE_LABELS:
            continue
        last = joined[-1] if joined else None
        if (
            last
            and word.start - last.end < _MIN_PAUSE_SECONDS
            and word.end - last.start <= _MAX_JOINED_SECONDS
        ):
            joined[-1] = replace(last, end=word.end, text=f"{last.text} {word.text}")
        else:
            joined.append(word)
    return joined


def _report_unused(
    tiers: Sequence[Tier], chosen: Sequence[Tier], pieces: list[_PendingUtterance]
) -> Iterator[tuple[Path, Problem]]:
    """Account for the annotations that are in no piece."""
    timed = {segment for piece in pieces for units in piece.timings.values() for segment in units}
    not_chosen: dict[Path, list[Tier]] = {}
    for tier in tiers:
        if tier in chosen:
            yield from ((tier.file, problem) for problem in tier.problems)
            silences = ("", *_SILENCE_LABELS) if _is_word_alignment(tier) else ("",)
            reason = "the segment has no text."
            count = sum(segment.text in silences for segment in tier.segments)
        elif timed and (used := sum(segment in timed for segment in tier.segments)):
            reason, count = "it lies between the words.", count_annotations(tier) - used
        else:
            if count_annotations(tier):
                not_chosen.setdefault(tier.file, []).append(tier)
            continue
        if count:
            where = f"{tier.file}, tier {tier.name}"
            yield tier.file, Problem("", where, reason, kind="skipped", count=count)
    for file, others in not_chosen.items():
        form = "the tiers {} were not chosen." if others[1:] else "the tier {} was not chosen."
        reason, count = form.format(format_tier_names(others)), sum(map(count_annotations, others))
        yield file, Problem("", str(file), reason, kind="skipped", count=count)


def _overlap_seconds(first: Segment, second: Segment) -> float:
    if None not in (first.channel, second.channel) and first.channel != second.channel:
        return 0.0
    return min(first.end, second.end) - max(first.start, second.start)


def _find_duplicates(pieces: list[_PendingUtterance]) -> set[_PendingUtterance]:
    """Two files may have the same tier for the same stretch, as a backup or a revision does.
    Return the copies, and reject both versions wherever their texts differ. A row that one file
    has twice is a copy too."""
    copies = set()
    latest: dict[tuple[str, str], dict[Tier, _PendingUtterance]] = {}
    rows: dict[tuple[Tier, Segment], _PendingUtterance] = {}
    for piece in pieces:
        segment = piece.segment
        if rows.setdefault((piece.tier, replace(segment, where="")), piece) is not piece:
            piece.skip("it repeats an annotation of the same tier.")
            copies.add(piece)
            continue
        by_tier = latest.setdefault((piece.tier.name, segment.speaker), {})
        for other in [other for tier, other in by_tier.items() if tier is not piece.tier]:
            joint = max(segment.end, other.segment.end) - other.segment.start
            if _overlap_seconds(segment, other.segment) <= _DUPLICATE_IOU * joint:
                continue
            if segment.text == other.segment.text:
                piece.skip(f"it repeats an annotation of {other.tier.file.name}.")
                copies.add(piece)
                break
            for version, rival in ((piece, other), (other, piece)):
                version.reject(
                    f"{rival.tier.file.name} has another text for the same stretch. Remove the "
                    f'older one, or choose a file: --tier "{piece.tier.name},in=FILE".'
                )
        else:
            by_tier[piece.tier] = piece
    return copies


def _mark_overlaps(pieces: list[_PendingUtterance]) -> None:
    last_to_end: dict[int | None, _PendingUtterance] = {}  # For each channel.
    for piece in pieces:
        for other in last_to_end.values():
            if _overlap_seconds(piece.segment, other.segment) >= _MIN_OVERLAP_SECONDS:
                for overlapping in (piece, other):
                    overlapping.warnings.append(
                        "it overlaps another utterance, whose words are not in its transcript."
                    )
        earlier = last_to_end.setdefault(piece.segment.channel, piece)
        if piece.segment.end > earlier.segment.end:
            last_to_end[piece.segment.channel] = piece


def _build_utterance(name: str, piece: _PendingUtterance, has_several_tiers: bool) -> Utterance:
    segment, start, end = piece.segment, piece.segment.start, piece.segment.end
    timings = {
        unit: tuple(
            TimedLabel(max(part.start - start, 0), min(part.end, end) - start, part.text)
            for part in parts
        )
        for unit, parts in piece.timings.items()
    }
    labels = {
        "speaker": segment.speaker,
        "tier": piece.tier.name if has_several_tiers else "",
        "phones": " ".join(phone.label for phone in timings.get("phones", ())),
    }
    labels = {key: value for key, value in labels.items() if value}
    offset = piece.recording.offset + start
    audio = AudioSpan(piece.recording.source, offset, round(end - start, 9), segment.channel)
    return Utterance(name, audio, segment.text, labels, "", segment.where, timings)
