"""Reading CTM files, and attaching their word or phone alignments to utterances."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sonant.corpus.annotations.chat_stm_trs import parse_nist_channel
from sonant.corpus.formats.base import group_by, parse_seconds
from sonant.corpus.formats.columns import strip_audio_suffix
from sonant.corpus.utterance import TimedLabel, Utterance, sanitize_id
from sonant.utils.errors import SonantError
from sonant.utils.text_files import read_lines

_POSITION_SUFFIX = re.compile(r"(?<=.)_[BEIS]$")  # Kaldi marks a phone's place in its word.


class CtmLine(NamedTuple):
    """One line of a CTM file. `name` is that of an utterance or a recording."""

    where: str
    name: str
    channel: int | None
    timed: TimedLabel


def read_ctm(path: Path, encoding: str | None = None) -> Iterator[CtmLine]:
    """Yield the lines of a CTM file, each of which is `file channel start duration word`."""
    for where, line in read_lines(path, encoding):
        if line.startswith(";;"):
            continue
        fields = line.split()
        try:
            if len(fields) < 5:
                raise ValueError("write it as: file channel start duration word")
            start, length = parse_seconds(fields[2], "start"), parse_seconds(fields[3], "duration")
        except ValueError as error:
            raise SonantError(f"{where}: {error}") from None
        timed = TimedLabel(start, start + length, fields[4])
        yield CtmLine(where, fields[0], parse_nist_channel(fields[1]), timed)


def attach_ctm(
    utterances: Sequence[Utterance], name: str, path: Path, encoding: str | None = None
) -> list[Utterance]:
    """Return the utterances with a CTM file's alignments as their timings called `name`.

    The aligned words or phones also become the label called `name`, unless there is one.
    """
    lines = sorted(read_ctm(path, encoding), key=lambda line: line.timed.start)
    lines_by_name = group_by(lines, lambda line: line.name)
    result = []
    for utt in utterances:
        if timings := tuple(_find_timings(utt, lines_by_name)):
            labels = {name: " ".join(timed.label for timed in timings), **utt.labels}
            utt = replace(utt, labels=labels, timings={**utt.timings, name: timings})
        result.append(utt)
    return result


def _find_timings(utt: Utterance, lines_by_name: dict[str, list[CtmLine]]) -> Iterator[TimedLabel]:
    """Yield the labels whose midpoints lie in an utterance, timed from its start.

    A line names the utterance, or else its recording, from whose start the line's times then count.
    """
    span = utt.audio
    recording = strip_audio_suffix(Path(str(span)).name)
    key = next((key for key in (sanitize_id(utt.id), recording) if key in lines_by_name), "")
    origin = span.offset if key == recording else 0.0
    for _, _, channel, timed in lines_by_name.get(key, ()):
        is_inside = 0 <= (timed.start + timed.end) / 2 - origin <= (span.duration or 1e9)
        if is_inside and (span.channel in (None, channel) or key != recording):
            label = _POSITION_SUFFIX.sub("", timed.label)
            yield TimedLabel(max(timed.start - origin, 0), timed.end - origin, label)
