"""What the readers of annotation files that are plain tables have in common.

Audacity's exported labels: a start, an end and a text on each line, between tabs.

A table of one recording's segments, named after that recording: a header, and rows of a start,
an end and a text. Praat's "Down to Table" writes one, and so do people and other recognisers.
"""

import itertools
import re
from pathlib import Path

from sonant.audio.sources import AUDIO_SUFFIXES
from sonant.corpus.annotations.tiers import (
    AnnotationDocument,
    AnnotationFormat,
    MediaLink,
    Segment,
    Tier,
)
from sonant.corpus.formats.base import parse_seconds
from sonant.corpus.formats.columns import (
    COLUMN_NAMES,
    column_key,
    is_numeric,
    is_transcript_heading,
    units_per_second,
)
from sonant.corpus.utterance import Problem
from sonant.utils.errors import SonantError
from sonant.utils.spreadsheets import (
    SNIFF_ROWS,
    CsvDialect,
    detect_delimiter,
    parse_csv_rows,
    split_line,
)

NO_AUDIO_NAME = rf"(?![^\n]*(?i:{'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b)"
"""For a signature: a line that names a recording is a row of an ordinary table."""
TITLE_LINES = r"(?:[^\t,;\n]*+(?:[\t,;][^\t,;\n]*+)?[\t,; ]*+\n){0,8}?"
"""For a signature: lines of one or two cells, which may lie above the rows."""
FULLWIDTH_TO_ASCII = str.maketrans("．：", ".:")
"""Patterns match full-width digits anyway, but not the marks that are typed between them."""
TITLE_ROW_REASON = "it has no times and lies above the first row, so it was taken for a title."


_AUDACITY_TIME = r"-?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?"
# Each alternative captures the delimiter. Other than with tabs, only decimals are proof enough.
_AUDACITY_LABEL = (
    rf' *"?(?:{_AUDACITY_TIME}"? *(\t) *"?{_AUDACITY_TIME}"? *(?:\t|\n|$)'
    rf'|\d+[.,]\d+"?(;)"?{_AUDACITY_TIME}"?;'
    r'|\d+\.\d+"?(,)"?\d+(?:\.\d+)?"?,'
    r"|\d+\.\d{3,}( ) *\d+\.\d{3,} )"
)
_LABELS_SUFFIX = re.compile(r"[ ._-]+labels?$", re.IGNORECASE)
_MAX_TRACKS = 20
_AUDACITY_HEADER = r"(?i:\W?start[\w ()]*+\W{1,3}(?:end|stop)[\w ()]*+\W{1,3}(?:label|text)\W?\n)?"


def read_audacity(path: Path, text: str) -> list[AnnotationDocument]:
    segments: list[Segment] = []
    problems = []
    first_label = re.search(f"(?m)^{_AUDACITY_LABEL}", text.translate(FULLWIDTH_TO_ASCII))
    delimiter = next(filter(None, first_label.groups())) if first_label else "\t"
    for number, line in enumerate(text.split("\n"), start=1):
        # After a label, a line that begins with a backslash gives its range of frequencies.
        if not line.strip(" \t,;") or line.startswith("\\"):
            continue
        where, (first, second, label) = (
            f"{path}:{number}",
            _split_label_line(line.strip(), delimiter),
        )
        if not segments and not re.match(_AUDACITY_TIME, first):
            problems.append(Problem("", where, TITLE_ROW_REASON, kind="skipped"))
            continue
        try:
            if not second:
                raise ValueError("write a label as its start, end and text, with tabs between.")
            start, end = parse_seconds(first, "start"), parse_seconds(second, "end")
            if label and start == end:
                raise ValueError("it labels a point. In Audacity, stretch it over its speech.")
            segments.append(Segment(start, end, label, where))
        except ValueError as error:
            problems.append(Problem("", where, str(error), text=label))
    media = [MediaLink((path.stem, _LABELS_SUFFIX.sub("", path.stem)))]
    if len(tracks := _split_tracks(segments)) == 1:
        return [AnnotationDocument(media, [Tier("labels", segments, problems, is_transcript=True)])]
    tiers = [Tier(f"track {number}", track) for number, track in enumerate(tracks, start=1)]
    return [AnnotationDocument(media, tiers, problems)]


def _split_label_line(line: str, delimiter: str) -> tuple[str, str, str]:
    """Audacity never quotes, but a spreadsheet that saved the file again may have."""
    if delimiter == " ":
        cells = line.split()
    else:
        is_quoted = delimiter != "\t" or line.startswith('"')
        cells = split_line(line, CsvDialect(delimiter, is_quoted))
    first, second, *rest = [*cells, ""]
    return first, second, " ".join(f"{delimiter} ".join(filter(None, rest)).split())


def _split_tracks(segments: list[Segment]) -> list[list[Segment]]:
    """Audacity writes its label tracks one after another, with nothing between them. Where time
    starts again and labels cover the same audio, the second track may be a translation."""
    tracks: list[list[Segment]] = [[]]
    for segment in segments:
        last = tracks[-1][-1] if tracks[-1] else None
        if last and segment.start <= last.start and _segment_key(segment) != _segment_key(last):
            tracks.append([])
        tracks[-1].append(segment)
    in_order = sorted(
        (_segment_key(segment), number) for number, track in enumerate(tracks) for segment in track
    )
    overlaps = any(
        later[0] < earlier[1] and later != earlier and track != other
        for (earlier, track), (later, other) in itertools.pairwise(in_order)
    )
    return tracks if overlaps and len(tracks) <= _MAX_TRACKS else [segments]


def _segment_key(segment: Segment) -> tuple[float, float, str]:
    return segment.start, segment.end, segment.text


AUDACITY = AnnotationFormat(
    read_audacity,
    signature=rf"\s*+{TITLE_LINES}{_AUDACITY_HEADER}{NO_AUDIO_NAME}{_AUDACITY_LABEL}",
    shared_suffixes=(".txt",),
)


_TABLE_COLUMNS = {
    "end": [*COLUMN_NAMES["end"], "offset"],  # Beside an onset.
    "start": [key for key in COLUMN_NAMES["offset"] if key != "offset"],
    "duration": COLUMN_NAMES["duration"],
    "speaker": [*COLUMN_NAMES["speaker"], "participant"],
    "tier": ["tier", "tiername"],
}
_MAX_COLUMNS = 100


def read_timed_table(path: Path, text: str) -> list[AnnotationDocument]:
    """Each column of words is a tier, or one for each value in the column `tier`."""
    lines = text.split("\n")
    top = next(
        (at for at, line in enumerate(lines[:SNIFF_ROWS]) if re.match(_TABLE_HEADER, f"{line}\n")),
        0,
    )
    titles = [
        Problem("", f"{path}:{number}", TITLE_ROW_REASON, kind="skipped")
        for number, line in enumerate(lines[:top], start=1)
        if line.strip(" \t,;|")
    ]
    dialect = CsvDialect(detect_delimiter([lines[top]]))
    rows = [
        (where, stripped)
        for where, cells in parse_csv_rows(path, enumerate(lines[top:], start=top + 1), dialect)
        if any(stripped := [cell.strip() for cell in cells])
    ]
    header = rows.pop(0)[1] if rows else []
    keys = [*map(column_key, header)]
    columns = {
        field: keys.index(key)
        for field, names in _TABLE_COLUMNS.items()
        for key in reversed(names)
        if key in keys
    }
    if len(header) > _MAX_COLUMNS:
        raise SonantError(
            f"{path}:{top + 1}: it has more than the limit of {_MAX_COLUMNS} columns."
        )
    texts = [
        index
        for index, key in enumerate(keys)
        if index not in columns.values() and key not in COLUMN_NAMES["id"]
        if key in COLUMN_NAMES["text"]
        or not all(is_numeric("".join(row[index:][:1])) for _, row in rows)
    ]
    if not (texts and "start" in columns and columns.keys() & {"end", "duration"}):
        raise SonantError(f"{path}:{top + 1}: name its columns start, end and text.")

    def seconds(cells: list[str], field: str) -> float:
        index = columns[field]
        return parse_seconds(cells[index], field) / units_per_second(header[index])

    named = [index for index in texts if keys[index] in COLUMN_NAMES["text"]]
    named = named or [index for index in texts if is_transcript_heading(header[index])]
    tiers: dict[str, Tier] = {}
    for where, row in rows:
        cells = row + [""] * (len(header) - len(row))
        speaker, layer = (cells[columns[x]] if x in columns else "" for x in ("speaker", "tier"))
        for index in texts:
            name = layer if layer and len(texts) == 1 else f"{layer} {header[index]}".strip()
            tier = tiers.setdefault(name, Tier(name, is_transcript=named == [index] and not layer))
            try:
                if len(cells) > len(header):
                    raise ValueError("it has more cells than the header. Put quotes around text.")
                start = seconds(cells, "start")
                is_ended = "end" in columns
                end = seconds(cells, "end") if is_ended else start + seconds(cells, "duration")
                tier.segments.append(Segment(start, end, cells[index], where, speaker))
            except ValueError as error:
                tier.problems.append(Problem("", where, str(error), text=cells[index]))
    return [AnnotationDocument([MediaLink((path.stem,))], [*tiers.values()], titles)]


def _heading_lookahead(words: str) -> str:
    """For the signature: a cell of the first line is one of these words, perhaps with a unit."""
    heading = rf"(?i:(?:{words})(?:[ _(-]*+(?:time|m?s\w*+|milli\w++))*+)\)?"
    return rf'(?=(?:[^\n]*[\t,;|])?[ "]*+{heading}[ "]*+[\t,;|\n])'


_TABLE_HEADER = (
    _heading_lookahead("start|begin|onset|tmin")
    + _heading_lookahead("end|stop|offset|tmax|duration")
    + r"(?![^\n]*(?i:file|audio|path|wav|recording|clip))[^\n]*+\n"
)
TIMED_TABLE = AnnotationFormat(
    read_timed_table,
    # A row with a number must follow, since "start, stop" may also be what someone said.
    signature=rf"{TITLE_LINES}{_TABLE_HEADER}[\s,;|]*+{NO_AUDIO_NAME}(?:[^\n]*+\n)??[^\n\d]*+\d",
    shared_suffixes=(".txt", ".table"),
)
