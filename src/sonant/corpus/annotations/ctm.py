"""Segmentations from a CTM file, given to the utterances that they belong to."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sonant.corpus.annotations.chat_stm_trs import parse_nist_channel
from sonant.corpus.formats.base import parse_seconds
from sonant.corpus.formats.columns import strip_audio_suffix
from sonant.corpus.utterance import TimedLabel, Utterance, sanitize_id
from sonant.utils.errors import SonantError
from sonant.utils.text_files import read_lines

_POSITION_SUFFIX = re.compile(r"(?<=.)_[BEIS]$")  # Kaldi marks a phone's place in its word.


class CtmLine(NamedTuple):
    where: str
    name: str
    channel: int | None
    timed: TimedLabel


def read_ctm(path: Path, encoding: str | None = None) -> Iterator[CtmLine]:
    for where, line in read_lines(path, encoding):
        if line.startswith(";;"):
            continue
        try:
            if len(fields := line.split()) < 5:
                raise ValueError("write it as: file channel start duration word")
            start, length = parse_seconds(fields[2], "start"), parse_seconds(fields[3], "duration")
        except ValueError as error:
            raise SonantError(f"{where}: {error}") from None
        timed = TimedLabel(start, start + length, fields[4])
        yield CtmLine(where, fields[0], parse_nist_channel(fields[1]), timed)


def attach_ctm(
    utterances: Sequence[Utterance], name: str, path: Path, encoding: str | None = None
) -> list[Utterance]:
    """A line names an utterance, or else a recording, from whose start its times then count.
    The labels also become the transcript called `name`, unless there is one."""
    lines: dict[str, list[CtmLine]] = {}
    for line in sorted(read_ctm(path, encoding), key=lambda line: line.timed.start):
        lines.setdefault(line.name, []).append(line)
    changed = []
    for one in utterances:
        span, recording = one.audio, strip_audio_suffix(Path(str(one.audio)).name)
        key = next((key for key in (sanitize_id(one.id), recording) if key in lines), "")
        origin = span.offset if key == recording else 0.0
        timings = tuple(
            TimedLabel(
                max(own.start - origin, 0), own.end - origin, _POSITION_SUFFIX.sub("", own.label)
            )
            for *_, channel, own in lines.get(key, ())
            if 0 <= (own.start + own.end) / 2 - origin <= (span.duration or 1e9)
            and (span.channel in (None, channel) or key != recording)
        )
        labels = {name: " ".join(own.label for own in timings), **one.labels}
        changed.append(
            replace(one, labels=labels, timings={**one.timings, name: timings}) if timings else one
        )
    return changed
