"""Annotation files that are plain tables of times: Audacity's labels, and tables with a header.

Such a file describes one recording, and is named after it. The module also holds the parts of
signatures that ELAN's export shares.
"""

import itertools
import re
from pathlib import Path

from sonant.audio.sources import AUDIO_SUFFIXES
from sonant.corpus.annotations.tiers import AnnotationDocument, MediaLink, Segment, Tier
from sonant.corpus.formats import columns
from sonant.corpus.formats.base import parse_seconds
from sonant.corpus.formats.columns import COLUMN_NAMES, column_key, is_numeric
from sonant.corpus.utterance import Problem
from sonant.utils import spreadsheets
from sonant.utils.errors import SonantError
from sonant.utils.spreadsheets import SNIFF_ROWS, CsvDialect, TableRow, split_line

NO_AUDIO_NAME = rf"(?![^\n]*(?i:{'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b)"
"""Part of a signature: the line names no recording, as it would then be a row of a manifest."""
TITLE_LINES = r"(?:[^\t,;\n]*+(?:[\t,;][^\t,;\n]*+)?[\t,; ]*+\n){0,8}?"
"""Part of a signature: up to eight lines of one or two cells, which may lie above the rows."""
FULLWIDTH_TO_ASCII = str.maketrans("．：", ".:")
"""A translation table for full-width points and colons. Patterns match such digits anyway."""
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

_TABLE_COLUMNS = {
    "end": [*COLUMN_NAMES["end"], "offset"],  # Beside an onset.
    "start": [key for key in COLUMN_NAMES["offset"] if key != "offset"],
    "duration": COLUMN_NAMES["duration"],
    "speaker": [*COLUMN_NAMES["speaker"], "participant"],
    "tier": ["tier", "tiername"],
}
_MAX_COLUMNS = 100


def _heading_lookahead(words: str) -> str:
    """Return a lookahead for a cell that is one of these words, perhaps with a unit after it."""
    heading = rf"(?i:(?:{words})(?:[ _(-]*+(?:time|m?s\w*+|milli\w++))*+)\)?"
    return rf'(?=(?:[^\n]*[\t,;|])?[ "]*+{heading}[ "]*+[\t,;|\n])'


_TABLE_HEADER = (
    _heading_lookahead("start|begin|onset|tmin")
    + _heading_lookahead("end|stop|offset|tmax|duration")
    + r"(?![^\n]*(?i:file|audio|path|wav|recording|clip))[^\n]*+\n"
)

AUDACITY_SIGNATURE = rf"\s*+{TITLE_LINES}{_AUDACITY_HEADER}{NO_AUDIO_NAME}{_AUDACITY_LABEL}"
# A row with a number must follow, since "start, stop" may also be what someone said.
TABLE_SIGNATURE = rf"{TITLE_LINES}{_TABLE_HEADER}[\s,;|]*+{NO_AUDIO_NAME}(?:[^\n]*+\n)??[^\n\d]*+\d"


def read_audacity(path: Path, text: str) -> list[AnnotationDocument]:
    """Parse Audacity's exported labels: a start, an end and a text on each line, between tabs."""
    segments: list[Segment] = []
    problems = []
    first_label = re.search(f"(?m)^{_AUDACITY_LABEL}", text.translate(FULLWIDTH_TO_ASCII))
    delimiter = next(filter(None, first_label.groups())) if first_label else "\t"
    for number, line in enumerate(text.split("\n"), start=1):
        # After a label, a line that begins with a backslash gives its range of frequencies.
        if not line.strip(" \t,;") or line.startswith("\\"):
            continue
        where = f"{path}:{number}"
        first, second, label = _split_label_line(line.strip(), delimiter)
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
    tracks = _split_tracks(segments)
    if len(tracks) == 1:
        return [AnnotationDocument(media, [Tier("labels", segments, problems, is_transcript=True)])]
    tiers = [Tier(f"track {number}", track) for number, track in enumerate(tracks, start=1)]
    return [AnnotationDocument(media, tiers, problems)]


def _split_label_line(line: str, delimiter: str) -> tuple[str, str, str]:
    """Split a line into its start, end and label.

    Audacity never quotes, but a spreadsheet that saved the file again may have.
    """
    if delimiter == " ":
        cells = line.split()
    else:
        is_quoted = delimiter != "\t" or line.startswith('"')
        cells = split_line(line, CsvDialect(delimiter, is_quoted))
    first, second, *rest = [*cells, ""]
    return first, second, " ".join(f"{delimiter} ".join(filter(None, rest)).split())


def _split_tracks(segments: list[Segment]) -> list[list[Segment]]:
    """Split labels into Audacity's tracks, which it writes one after another with no separator.

    A new track starts where time goes back. The tracks are kept apart only if their labels cover
    the same audio, since one may then be a translation.
    """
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


def read_timed_table(path: Path, text: str) -> list[AnnotationDocument]:
    """Parse a table with a header, and with a start, an end and a text in each row.

    Praat's "Down to Table" writes one, and so do people and other recognisers. Each column of words
    is a tier, or one tier for each value in the column `tier`.
    """
    lines = text.split("\n")
    is_header = [bool(re.match(_TABLE_HEADER, f"{line}\n")) for line in lines[:SNIFF_ROWS]]
    header_index = is_header.index(True) if any(is_header) else 0
    titles = [
        Problem("", f"{path}:{number}", TITLE_ROW_REASON, kind="skipped")
        for number, line in enumerate(lines[:header_index], start=1)
        if line.strip(" \t,;|")
    ]
    dialect = CsvDialect(spreadsheets.detect_delimiter([lines[header_index]]))
    numbered = enumerate(lines[header_index:], start=header_index + 1)
    rows = list(spreadsheets.strip_rows(spreadsheets.parse_csv_rows(path, numbered, dialect)))
    header = rows.pop(0)[1] if rows else []
    fields, text_columns = _find_table_columns(f"{path}:{header_index + 1}", header, rows)

    def seconds(cells: list[str], field: str) -> float:
        index = fields[field]
        return parse_seconds(cells[index], field) / columns.units_per_second(header[index])

    transcripts = [i for i in text_columns if column_key(header[i]) in COLUMN_NAMES["text"]]
    if not transcripts:
        transcripts = [i for i in text_columns if columns.is_transcript_heading(header[i])]
    tiers: dict[str, Tier] = {}
    for where, row in rows:
        cells = row + [""] * (len(header) - len(row))
        speaker = cells[fields["speaker"]] if "speaker" in fields else ""
        row_tier = cells[fields["tier"]] if "tier" in fields else ""
        for index in text_columns:
            name = f"{row_tier} {header[index]}".strip()
            if row_tier and len(text_columns) == 1:
                name = row_tier
            is_transcript = transcripts == [index] and not row_tier
            tier = tiers.setdefault(name, Tier(name, is_transcript=is_transcript))
            try:
                if len(cells) > len(header):
                    raise ValueError("it has more cells than the header. Put quotes around text.")
                start = seconds(cells, "start")
                has_end = "end" in fields
                end = seconds(cells, "end") if has_end else start + seconds(cells, "duration")
                tier.segments.append(Segment(start, end, cells[index], where, speaker))
            except ValueError as error:
                tier.problems.append(Problem("", where, str(error), text=cells[index]))
    return [AnnotationDocument([MediaLink((path.stem,))], [*tiers.values()], titles)]


def _find_table_columns(
    where: str, header: list[str], rows: list[TableRow]
) -> tuple[dict[str, int], list[int]]:
    """Return the column of each field in `_TABLE_COLUMNS`, and the columns that hold words."""
    if len(header) > _MAX_COLUMNS:
        raise SonantError(f"{where}: it has more than the limit of {_MAX_COLUMNS} columns.")
    keys = [column_key(heading) for heading in header]
    fields = {
        field: keys.index(key)
        for field, names in _TABLE_COLUMNS.items()
        for key in reversed(names)  # The best name comes last, and so wins.
        if key in keys
    }
    text_columns = [
        index
        for index, key in enumerate(keys)
        if index not in fields.values() and key not in COLUMN_NAMES["id"]
        if key in COLUMN_NAMES["text"]
        or not all(is_numeric(row[index]) for _, row in rows if index < len(row))
    ]
    if not (text_columns and "start" in fields and fields.keys() & {"end", "duration"}):
        raise SonantError(f"{where}: name its columns start, end and text.")
    return fields, text_columns
