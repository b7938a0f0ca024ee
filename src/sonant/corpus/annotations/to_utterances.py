"""Turning the tiers of one recording into utterances, and accounting for every other annotation.

`tiers_to_utterances` lists the steps. One of them finds each speaker's microphone, which is a
channel of the recording or one of several linked recordings of the same event. It does so by
comparing levels. The order of the tiers is no guide, since it is only the order in which someone
added them.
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
from sonant.corpus.formats.base import CorpusEntry, group_by
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, TimedLabel, Utterance
from sonant.utils.errors import SonantError

_START_TOLERANCE_SECONDS = 0.01  # A segment may start this far before its recording.
_MIN_OVERLAP_SECONDS = 0.1  # Neighbours that were marked by hand often overlap by less.
_DUPLICATE_IOU = 0.8  # Two versions of a segment have more intersection over union than this.

_SILENCE_LABELS = ("sil", "sp", "<sil>", "<eps>")
_MIN_PAUSE_SECONDS = 0.25
"""A forced aligner's words are joined into one utterance until there is a pause of this length."""
_MAX_JOINED_SECONDS = 20.0

_Span = tuple[float, float]
_MAX_PROBES, _MIN_PROBE_SECONDS, _MAX_PROBE_SECONDS = 20, 0.05, 2.0
"""A probe is an excerpt of a speaker's audio on which the microphones' levels are measured."""
_MARGIN_DB = 6.0  # A microphone counts as the louder one only by this margin.
_SILENCE_POWER = 1e-10  # This floor keeps the level of digital silence finite.


@dataclass(eq=False)
class _PendingUtterance:
    """A segment that will become an utterance, unless it is rejected or skipped first."""

    segment: Segment
    tier: Tier
    timings: dict[str, list[Segment]] = field(default_factory=dict)
    problem: Problem | None = None
    warnings: list[str] = field(default_factory=list)
    recording: AudioSpan = field(init=False)

    def __post_init__(self) -> None:
        self.recording = self.tier.recordings[0]

    def reject(self, reason: str) -> None:
        """Mark the segment as an error that the user should fix."""
        self.problem = Problem("", self.segment.where, reason, text=self.segment.text)

    def skip(self, reason: str) -> None:
        """Mark the segment as left out on purpose."""
        self.problem = Problem("", self.segment.where, reason, kind="skipped")


def tiers_to_utterances(
    name: str, tiers: Sequence[Tier], chosen: Sequence[Tier], reading: Reading
) -> Iterator[tuple[Path, CorpusEntry]]:
    """Yield an utterance for each segment of the `chosen` tiers, and a problem for everything else.

    The ids are `name` and a number, in order of time. Each entry comes with the annotation file
    that it is from.
    """
    pending = [utt for tier in chosen for utt in _collect_pending(tier, tiers, reading)]
    pending.sort(key=lambda utt: utt.segment.start)
    yield from _report_unused(tiers, chosen, pending)

    is_version_1 = isinstance(reading, ReadingV1)
    for utt in pending:
        if utt.segment.text.lower() in SAYMORE_IGNORE_MARKS and not is_version_1:
            utt.skip(f"the transcriber marked it {utt.segment.text}.")
        else:
            _check_times(utt)
    copies = set()
    if not is_version_1:
        for group in _group_usable(pending, lambda utt: utt.tier.recordings):
            _assign_recordings(tiers, group, reading.tiers)
        if reading.channel == "each":
            for group in _group_usable(pending, lambda utt: utt.recording):
                _assign_channels(tiers, group)
        copies = _find_duplicates([utt for utt in pending if not utt.problem])
    for group in _group_usable(pending, lambda utt: utt.recording.source):
        _mark_overlaps(group)

    has_several_tiers = len({tier.name for tier in chosen if has_text(tier)}) > 1
    number = 0
    for utt in pending:
        utterance_id = ""
        if utt not in copies:  # A backup file does not change the ids.
            number += 1
            utterance_id = f"{name}-{number:04}"
        if utt.problem:
            yield utt.tier.file, replace(utt.problem, id=utterance_id)
            continue
        utterance = _build_utterance(utterance_id, utt, has_several_tiers)
        yield utt.tier.file, utterance
        for warning in dict.fromkeys(utt.warnings):
            yield utt.tier.file, utterance.problem(warning, "warning")


def count_annotations(tier: Tier) -> int:
    """Count a tier's segments that have text, and its annotations that have problems."""
    with_text = sum(bool(segment.text) for segment in tier.segments)
    return with_text + sum(problem.count for problem in tier.problems)


def _is_word_alignment(tier: Tier) -> bool:
    """Return whether this is a forced aligner's tier, with a single word or phone per segment."""
    is_aligner_tier = bool(ALIGNER_TIER_NAME.fullmatch(tier.name))
    return is_aligner_tier and not any(" " in segment.text for segment in tier.segments)


def _collect_pending(
    tier: Tier, tiers: Sequence[Tier], reading: Reading
) -> list[_PendingUtterance]:
    """Return a tier's pending utterances.

    A forced aligner's words are joined between pauses, and take their timings from its tiers of
    words and phones.
    """
    segments = [segment for segment in tier.segments if segment.text]
    for selector in reversed(matching_selectors(tier, reading.tiers)):
        if selector.channel is not None:
            segments = [replace(segment, channel=selector.channel) for segment in segments]
    if not _is_word_alignment(tier):
        return [_PendingUtterance(segment, tier) for segment in segments]
    pending = [_PendingUtterance(segment, tier) for segment in _join_between_pauses(segments)]
    for unit, other in _sibling_tiers(tier, tiers).items():
        units = sorted((segment for segment in other.segments if segment.text), key=_midpoint)
        for utt in pending:
            first = bisect.bisect_left(units, utt.segment.start, key=_midpoint)
            last = bisect.bisect_left(units, utt.segment.end, key=_midpoint)
            utt.timings[unit] = units[first:last]
    return pending


def _midpoint(segment: Segment) -> float:
    return (segment.start + segment.end) / 2


def _sibling_tiers(tier: Tier, tiers: Sequence[Tier]) -> dict[str, Tier]:
    """Return the same speaker's tiers of `words`, `phones` and `tokens`, including this one."""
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
    tiers: Sequence[Tier], chosen: Sequence[Tier], pending: list[_PendingUtterance]
) -> Iterator[tuple[Path, Problem]]:
    """Account for the annotations that are part of no pending utterance."""
    timed = {segment for utt in pending for units in utt.timings.values() for segment in units}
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
    for file, unchosen in not_chosen.items():
        subject = "the tiers {} were" if len(unchosen) > 1 else "the tier {} was"
        reason = f"{subject.format(format_tier_names(unchosen))} not chosen."
        count = sum(map(count_annotations, unchosen))
        yield file, Problem("", str(file), reason, kind="skipped", count=count)


def _group_usable(
    pending: list[_PendingUtterance], key: Callable[[_PendingUtterance], Hashable]
) -> list[list[_PendingUtterance]]:
    """Group the pending utterances that have no problem so far."""
    return list(group_by((utt for utt in pending if not utt.problem), key).values())


def _check_times(utt: _PendingUtterance) -> None:
    """Reject a segment with impossible times, or trim one that starts just before its recording."""
    offset = utt.recording.offset
    start, end = offset + utt.segment.start, offset + utt.segment.end
    if not start <= end < 1e9:
        utt.reject(f"it runs from {start:g} s to {end:g} s. It must end after it starts.")
    elif start < -_START_TOLERANCE_SECONDS or end < 0:
        utt.reject(
            f"it starts {-start:g} s before its recording does. Correct its time, or the "
            "recording's offset."
        )
    elif start < 0:
        utt.segment = replace(utt.segment, start=0.0 - offset)


def _overlap_seconds(first: Segment, second: Segment) -> float:
    if None not in (first.channel, second.channel) and first.channel != second.channel:
        return 0.0
    return min(first.end, second.end) - max(first.start, second.start)


def _find_duplicates(pending: list[_PendingUtterance]) -> set[_PendingUtterance]:
    """Skip the utterances that are copies of others, and return them.

    Two files may have the same tier for the same stretch, as a backup or a revision does. Where
    their texts differ, both versions are rejected. A row that one file has twice is a copy too.
    """
    copies = set()
    latest: dict[tuple[str, str], dict[Tier, _PendingUtterance]] = {}
    rows: dict[tuple[Tier, Segment], _PendingUtterance] = {}
    for utt in pending:
        segment = utt.segment
        if rows.setdefault((utt.tier, replace(segment, where="")), utt) is not utt:
            utt.skip("it repeats an annotation of the same tier.")
            copies.add(utt)
            continue
        by_tier = latest.setdefault((utt.tier.name, segment.speaker), {})
        for other in [other for tier, other in by_tier.items() if tier is not utt.tier]:
            union = max(segment.end, other.segment.end) - other.segment.start
            if _overlap_seconds(segment, other.segment) <= _DUPLICATE_IOU * union:
                continue
            if segment.text == other.segment.text:
                utt.skip(f"it repeats an annotation of {other.tier.file.name}.")
                copies.add(utt)
                break
            for version, rival in ((utt, other), (other, utt)):
                version.reject(
                    f"{rival.tier.file.name} has another text for the same stretch. Remove the "
                    f'older one, or choose a file: --tier "{utt.tier.name},in=FILE".'
                )
        else:
            by_tier[utt.tier] = utt
    return copies


def _mark_overlaps(pending: list[_PendingUtterance]) -> None:
    """Warn about the utterances that overlap another on the same channel."""
    last_to_end: dict[int | None, _PendingUtterance] = {}  # For each channel.
    for utt in pending:
        for other in last_to_end.values():
            if _overlap_seconds(utt.segment, other.segment) >= _MIN_OVERLAP_SECONDS:
                for overlapping in (utt, other):
                    overlapping.warnings.append(
                        "it overlaps another utterance, whose words are not in its transcript."
                    )
        earlier = last_to_end.setdefault(utt.segment.channel, utt)
        if utt.segment.end > earlier.segment.end:
            last_to_end[utt.segment.channel] = utt


def _build_utterance(name: str, utt: _PendingUtterance, has_several_tiers: bool) -> Utterance:
    segment = utt.segment
    start, end = segment.start, segment.end
    timings = {
        unit: tuple(
            TimedLabel(max(part.start - start, 0), min(part.end, end) - start, part.text)
            for part in parts
        )
        for unit, parts in utt.timings.items()
    }
    labels = {
        "speaker": segment.speaker,
        "tier": utt.tier.name if has_several_tiers else "",
        "phones": " ".join(phone.label for phone in timings.get("phones", ())),
    }
    labels = {key: value for key, value in labels.items() if value}
    offset = utt.recording.offset + start
    audio = AudioSpan(utt.recording.source, offset, round(end - start, 9), segment.channel)
    return Utterance(name, audio, segment.text, labels, "", segment.where, timings)


def _assign_recordings(
    tiers: Sequence[Tier], pending: list[_PendingUtterance], tier_options: Sequence[str]
) -> None:
    """If a file links several sound files, assign each speaker's segments to their own."""
    linked = pending[0].tier.recordings
    if len(linked) == 1 and not any("recording" in text for text in tier_options):
        return
    paths = {recording: Path(str(recording)) for recording in linked}
    present = [linked[0], *(recording for recording in linked[1:] if paths[recording].exists())]
    groups, speech = _group_by_speaker(tiers, pending)
    is_dialogue = all(speech)
    microphones = match_microphones(present, speech) if len(present) > 1 else {}
    cure = '--tier "NAME,recording=FILE"'
    for speaker, group in enumerate(groups):
        selectors = matching_selectors(group[0].tier, tier_options)
        selector = next((selector for selector in selectors if selector.recording), None)
        named = [span for span in linked if selector and selector.matches_recording(paths[span])]
        microphone = microphones.get(speaker)
        missing = []
        if is_dialogue and not selector and len(linked) > 1:
            missing = [span for span in linked if not _covers_any(span, speech[speaker])]
        for utt in group:
            if named:
                utt.recording = named[0]
            elif selector:
                names = ", ".join(path.name for path in paths.values())
                utt.reject(f"--tier {selector.text} names none of its recordings: {names}.")
            elif microphone is not None and is_dialogue:
                utt.recording = present[microphone]
            elif len(present) > 1 and speaker not in microphones and len(groups) > 1:
                utt.reject(
                    "its recording is unknown, because its speaker is never heard alone. Give "
                    f"each tier its recording: {cure}."
                )
            elif len(present) > 1:  # The tier may hold several people's speech.
                utt.recording = present[_pick_microphone(utt.segment, present, microphone or 0)]
                if is_dialogue and speaker in microphones:
                    utt.warnings.append(
                        "its speaker is about as loud in several linked recordings, so it may be "
                        f"cut from another's microphone. To choose, pass {cure}."
                    )
            if missing:
                utt.warnings.append(
                    f"the linked recording {paths[missing[0]].name} is missing, damaged or too "
                    f"short, and may be its speaker's microphone. Restore it, or pass {cure}."
                )
            if not utt.problem:
                _check_times(utt)


def _assign_channels(tiers: Sequence[Tier], pending: list[_PendingUtterance]) -> None:
    """If there are several speakers or tiers, assign each one's segments to their own channel."""
    groups, speech = _group_by_speaker(tiers, pending)
    recording = pending[0].recording
    unassigned = {utt for utt in pending if utt.segment.channel is None}
    if max(len(groups), len(tiers)) < 2 or not unassigned:
        return
    num_channels = count_channels(AudioSpan(recording.source))
    if num_channels < 2:
        return
    microphones = [replace(recording, channel=channel) for channel in range(num_channels)]
    channels = match_microphones(microphones, speech)
    for speaker, group in enumerate(groups):
        for utt in unassigned.intersection(group):
            utt.segment = replace(utt.segment, channel=channels.get(speaker))
            if utt.segment.channel is not None or len(groups) == 1:
                continue
            if speaker in channels:
                utt.warnings.append(
                    "its speaker is about as loud on each channel, so it is used on each. To "
                    'use one, pass --tier "NAME,channel=0".'
                )
            else:
                utt.reject(
                    "its channel is unknown, because its speaker is never heard alone. Give each "
                    'tier its channel, counted from 0: --tier "NAME,channel=0".'
                )


def _group_by_speaker(
    tiers: Sequence[Tier], pending: list[_PendingUtterance]
) -> tuple[list[list[_PendingUtterance]], list[list[Segment]]]:
    """Group the pending utterances by tier and speaker, and list the segments of each speaker.

    If there is one group, the speech on all the other tiers is listed as a second speaker's.
    """
    groups = _group_usable(pending, lambda utt: (utt.tier.name, utt.segment.speaker))
    speech = [[utt.segment for utt in group] for group in groups]
    if len(groups) == 1:
        # The other speaker may be on a tier that was not chosen. A translation has the same times.
        times = {(segment.start, segment.end) for segment in speech[0]}
        others = (seg for tier in tiers if tier is not pending[0].tier for seg in tier.segments)
        speech.append([seg for seg in others if seg.text and (seg.start, seg.end) not in times])
    return groups, speech


def match_microphones(
    microphones: Sequence[AudioSpan], speakers: Sequence[Sequence[Segment]]
) -> dict[int, int | None]:
    """Map each speaker's index to the index of their microphone.

    A speaker who is about as loud on several microphones maps to `None`. A speaker is missing from
    the result if the audio gives no evidence.
    """
    solo_levels = {
        speaker: levels
        for speaker, spans in enumerate(_solo_spans(speakers))
        if (levels := _measure_levels_db(microphones, spans)) is not None
    }
    if not solo_levels:
        return {}
    level_matrix = np.array(list(solo_levels.values()))  # (speakers, microphones)
    # Microphones differ in gain, so first ask whose speech each of them picks up best.
    if len(solo_levels) == len(speakers) == len(microphones):
        owners = [_clearly_loudest(column) for column in level_matrix.T]
        if set(owners) == set(solo_levels):
            return {speaker: owners.index(speaker) for speaker in solo_levels}
    matches = {speaker: _clearly_loudest(levels) for speaker, levels in solo_levels.items()}
    # Someone who only ever speaks over others is on the microphone that then grows louder.
    for speaker in set(range(len(speakers))) - set(solo_levels):
        spans = [(segment.start, segment.end) for segment in speakers[speaker]]
        levels = _measure_levels_db(microphones, spans)
        louder = None if levels is None else _clearly_loudest(levels - level_matrix.max(0))
        if louder is not None:
            matches[speaker] = louder
    return matches


def _pick_microphone(segment: Segment, microphones: Sequence[AudioSpan], default: int) -> int:
    """Return the `default` microphone, unless the segment is clearly louder on another."""
    levels = _measure_levels_db(microphones, [(segment.start, segment.end)])
    if levels is None or levels.max() - levels[default] < _MARGIN_DB:
        return default
    return int(levels.argmax())


def _covers_any(microphone: AudioSpan, segments: Sequence[Segment]) -> bool:
    """Return whether a microphone has audio for any of the segments. It may have stopped early."""
    spans = ((segment.start, segment.end) for segment in segments[:_MAX_PROBES])
    return any(_measure_levels_db([microphone], [span]) is not None for span in spans)


def _clearly_loudest(levels: NDArray[np.float64]) -> int | None:
    """Return the index of the highest level, if it exceeds all the others by the margin."""
    *_, second, first = np.argsort(levels)
    return int(first) if levels[first] - levels[second] >= _MARGIN_DB else None


def _solo_spans(speakers: Sequence[Sequence[Segment]]) -> list[list[_Span]]:
    """Return, for each speaker, the spans in which nobody else speaks."""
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
    """Measure each microphone's level in decibels, over the middles of the longest spans.

    A microphone that cannot be read there counts as silent. If none can, the result is `None`.
    """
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
