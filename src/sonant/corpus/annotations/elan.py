"""SayMore's conventions. It keeps `X.wav.annotations.eaf` beside the recording `X.wav`.

Reading ELAN's `.eaf` files.

pympi is not used for this. It loses a whole file over one odd time slot or a missing schema
attribute, names no place in its errors, and cannot be given an encoding. See
tests/corpus/test_annotation_libraries.py.

What ELAN's "Export as Tab-delimited Text" writes, with tabs or as CSV.

By default there is no header, and a row is a tier, a participant, times and an annotation. With
"Separate column for each tier" there is a header, and a row is times and a cell for each tier.
Either may give the begin, the end and the duration, each in up to four formats.
"""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

from sonant.audio.sources import has_audio_suffix
from sonant.corpus.annotations.tiers import (
    AnnotationDocument,
    AnnotationFormat,
    MediaLink,
    Segment,
    Tier,
)
from sonant.corpus.annotations.timed_tables import (
    FULLWIDTH_TO_ASCII,
    NO_AUDIO_NAME,
    TITLE_LINES,
    TITLE_ROW_REASON,
)
from sonant.corpus.formats.base import parse_seconds
from sonant.corpus.utterance import Problem
from sonant.utils.errors import SonantError
from sonant.utils.spreadsheets import (
    SNIFF_ROWS,
    CsvDialect,
    TableRow,
    detect_delimiter,
    parse_csv_rows,
)

SAYMORE_IGNORE_MARKS = ("%ignore%", "%junk%")
"""The text of a segment that the transcriber chose to skip. Early versions wrote the second."""
_SAYMORE_EAF_SUFFIX = ".annotations"
_SAYMORE_WAV_SUFFIX = "_StandardAudio"
_ORAL_ANNOTATION = re.compile(
    r"\.oralAnnotations\.wav$|_Annotations/[^/]*_to_[^/]*_(Careful|Translation)\.wav$"
)


def _is_saymore_transcript(tier: str, path: Path, tiers: Iterable[str]) -> bool:
    """Whether this is the transcript tier of a file that SayMore made."""
    return tier.casefold() == "transcription" and (
        path.stem.lower().endswith(_SAYMORE_EAF_SUFFIX)
        or any(name.casefold() == "phrase free translation" for name in tiers)
    )


def annotated_recording_name(path: Path) -> str:
    """The name of the recording that an annotation file is named after."""
    return path.stem.removesuffix(_SAYMORE_EAF_SUFFIX)


def saymore_source_stem(recording: Path) -> str | None:
    """SayMore annotates a WAV copy of a video or an MP3 file. This is the stem of the original."""
    return (
        recording.stem.removesuffix(_SAYMORE_WAV_SUFFIX)
        if recording.stem.endswith(_SAYMORE_WAV_SUFFIX)
        else None
    )


def is_oral_annotation(recording: Path) -> bool:
    """Whether this is careful respeaking or a spoken translation, recorded in SayMore."""
    return bool(_ORAL_ANNOTATION.search(recording.as_posix()))


_SlotPair = tuple[str, str]
_MILLISECONDS = re.compile(r"\s*[-+]?\d{1,12}(\.\d*)?\s*")
_MAX_TIER_DEPTH = 100


def read_elan(path: Path, text: str, join_same_slots: bool = False) -> list[AnnotationDocument]:
    """With `join_same_slots`, a tier's annotations on the very same time slots are one text."""
    root = _parse_eaf(path, text)
    timeline = _TimeSlots(root)
    elements = {element.get("TIER_ID", ""): element for element in root.iterfind("TIER")}
    tiers = []
    for element in root.iterfind("TIER"):
        name = element.get("TIER_ID", "")
        tier = Tier(
            name,
            type=element.get("LINGUISTIC_TYPE_REF", ""),
            participant=_find_participant(element, elements),
            is_transcript=_is_saymore_transcript(name, path, elements),
        )
        timeline.fill_tier(tier, element, f"{path}, tier {name}", join_same_slots)
        tiers.append(tier)
    by_name = {tier.name: tier for tier in tiers}
    for tier in tiers:
        if parent := by_name.get(elements[tier.name].get("PARENT_REF", "")):
            tier.segments += _empty_segments(tier, parent)
    return [AnnotationDocument(_read_media_links(path, root), tiers)]


def _parse_eaf(path: Path, text: str) -> Element:
    if "<!ENTITY" in text:  # ELAN writes none, and they can make a small file stand for a huge one.
        raise SonantError(f"{path}: it defines XML entities. Open it in ELAN and save it again.")
    text = re.sub(r"^(\s*)<\?xml[^>]*>", r"\1", text)  # It is decoded already.
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        line, column = error.position
        if excerpt := "".join(text.split("\n")[line - 1 : line])[max(column - 10, 0) : column + 10]:
            cause = f"its XML is damaged near {excerpt!r}: {expat.ErrorString(error.code)}"
        else:
            cause = "its XML is cut short"
        raise SonantError(
            f"{path}:{line}: {cause}. Correct it, or save it again from ELAN."
        ) from None
    if root.tag != "ANNOTATION_DOCUMENT":
        raise SonantError(f"{path}: it is XML, but not an ELAN document. Save it again from ELAN.")
    return root


def _read_media_links(path: Path, root: Element) -> list[MediaLink]:
    """The linked recordings, with sound files before videos."""
    links = []
    descriptors = root.findall("HEADER/MEDIA_DESCRIPTOR")
    descriptors.sort(key=lambda element: not element.get("MIME_TYPE", "").startswith("audio"))
    for descriptor in descriptors:
        origin = descriptor.get("TIME_ORIGIN") or "0"
        if not _MILLISECONDS.fullmatch(origin):
            raise SonantError(
                f"{path}: the offset of a linked recording is '{origin[:40]}', which is not a "
                "number of milliseconds. Set it again in ELAN's Linked Files window."
            )
        urls = [descriptor.get("RELATIVE_MEDIA_URL", ""), descriptor.get("MEDIA_URL", "")]
        if names := _urls_to_paths(urls):
            links.append(MediaLink(names, float(origin) / 1000))
    oldest_form = _urls_to_paths(
        [header.get("MEDIA_FILE", "") for header in root.iterfind("HEADER")]
    )
    return links or [MediaLink(oldest_form or (path.stem,))]


def _urls_to_paths(urls: list[str]) -> tuple[str, ...]:
    """ELAN writes a path as it is after `file:`. Other programs write percent escapes."""
    paths = [re.sub(r"^file:(//)?(/(?=[A-Za-z]:))?", "", url) for url in urls if url]
    return tuple(dict.fromkeys(form for path in paths for form in (path, unquote(path))))


def _find_participant(tier: Element, tiers: dict[str, Element]) -> str:
    """A tier that names no participant has its parent's."""
    for _ in range(_MAX_TIER_DEPTH):
        if tier.get("PARTICIPANT") or (parent := tier.get("PARENT_REF")) not in tiers:
            break
        tier = tiers[parent]
    return tier.get("PARTICIPANT", "")


def _empty_segments(tier: Tier, parent: Tier) -> list[Segment]:
    """An empty segment for each of the parent's that has nothing on this tier. ELAN shows such a
    gap as an empty cell, but writes no annotation for it."""
    starts = sorted(segment.start for segment in tier.segments)
    return [
        Segment(segment.start, segment.end, "", segment.where)
        for segment in parent.segments
        if segment.start < segment.end
        and bisect.bisect_left(starts, segment.start) == bisect.bisect_left(starts, segment.end)
    ]


class _TimeSlots:
    """The time slots of a document, and the annotations that refer to them."""

    def __init__(self, root: Element) -> None:
        self._values = {
            slot.get("TIME_SLOT_ID", ""): slot.get("TIME_VALUE")
            for slot in root.iterfind("TIME_ORDER/TIME_SLOT")
        }
        # ELAN takes a negative time for an unaligned one.
        self._seconds = {
            slot: float(value) / 1000
            for slot, value in self._values.items()
            if value and _MILLISECONDS.fullmatch(value) and float(value) >= 0
        }
        self._annotations = {
            element.get("ANNOTATION_ID"): element for element in root.iterfind("TIER/ANNOTATION/*")
        }

    def fill_tier(self, tier: Tier, element: Element, place: str, join_same_slots: bool) -> None:
        """Give the tier a segment or a problem for each of the element's annotations."""

        def add(annotations: list[Element], slots: _SlotPair | None) -> None:
            where = f"{place}, annotation {annotations[0].get('ANNOTATION_ID')}"
            values = (annotation.findtext("ANNOTATION_VALUE", "") for annotation in annotations)
            text = " ".join(" ".join(values).split())
            if slots and slots[0] in self._seconds and slots[1] in self._seconds:
                start, end = self._seconds[slots[0]], self._seconds[slots[1]]
                tier.segments.append(Segment(start, end, text, where, speaker))
            elif text:
                tier.problems.append(Problem("", where, self._untimed_reason(slots), text=text))
            else:
                tier.segments.append(Segment(0, 0, "", where, speaker))

        speaker = element.get("PARTICIPANT", "")
        # Symbolic subdivisions share their parent, and so join into one text.
        groups: dict[tuple[str, str, Element | None], list[Element]] = {}
        for annotation in _order_subdivisions(element.findall("ANNOTATION/*")):
            if (aligned := self._timed_ancestor(annotation)) is None:
                add([annotation], None)
                continue
            start, end = aligned.get("TIME_SLOT_REF1", ""), aligned.get("TIME_SLOT_REF2", "")
            key = start, end, None if join_same_slots else aligned
            groups.setdefault(key, []).append(annotation)
        # Time subdivisions whose inner boundaries were never aligned join up too.
        following = {key[0]: key for key in groups if key[0] not in self._seconds}
        for key in [key for key in groups if key[0] in self._seconds]:
            (start, end, _), annotations = key, groups.pop(key)
            while end in following:
                annotations += groups.pop(next_key := following.pop(end))
                end = next_key[1]
            add(annotations, (start, end))
        for (start, end, _), annotations in groups.items():
            add(annotations, (start, end))

    def _timed_ancestor(self, annotation: Element) -> Element | None:
        """Itself or its nearest ancestor that has time slots, if there is one."""
        for _ in range(_MAX_TIER_DEPTH):
            if (parent := annotation.get("ANNOTATION_REF")) is None:
                return annotation
            if parent not in self._annotations:
                break
            annotation = self._annotations[parent]
        return None

    def _untimed_reason(self, slots: _SlotPair | None) -> str:
        if slots is None:
            return "the annotation that it depends on is missing. Enter it again in ELAN."
        side, slot = ("end", slots[1]) if slots[0] in self._seconds else ("start", slots[0])
        if value := self._values.get(slot):
            return f"its {side} time is '{value[:40]}' ms, which is not a time. Align it in ELAN."
        return f"it has no {side} time. Align it in ELAN."


def _order_subdivisions(annotations: list[Element]) -> list[Element]:
    """Each subdivision names the one before it, which need not come before it in the file."""
    following = {annotation.get("PREVIOUS_ANNOTATION"): annotation for annotation in annotations}
    following.pop(None, None)
    ordered = []
    for annotation in annotations:
        current = None if "PREVIOUS_ANNOTATION" in annotation.attrib else annotation
        while current is not None:
            ordered.append(current)
            current = following.pop(current.get("ANNOTATION_ID"), None)
    return ordered if len(ordered) == len(annotations) else annotations


ELAN = AnnotationFormat(read_elan, (".eaf",), r"[^>]*>?\s*<ANNOTATION_DOCUMENT")


# The words before the dash are in the language of ELAN's menus, and the formats are not.
_TIME_FORMATS = r"(?i:hh:mm:ss\.ms|ss\.msec|msec)|PAL(?:-50(?:fps)?)?|NTSC"
_TIME_HEADING = re.compile(rf"(.+) - ({_TIME_FORMATS})")
_TIME_CELL = r'"?\d[\d:.,]*+(?:[eE][-+]?\d++)?"?'
_MEDIA_LINE = re.compile(r"#(.+) -- offset: (-?\d{1,12})")
_TIMECODE = re.compile(r"(\d+:\d\d:\d\d)[:;](\d\d)")
_MAX_COLUMNS = 1000
_NO_TIMES_REASON = "it lacks a begin or an end time. Export it again from ELAN with both."


@dataclass(frozen=True)
class _TimeColumn:
    """A column of times."""

    index: int
    format: str

    def seconds(self, cells: Sequence[str], what: str) -> float:
        cell, kind = cells[self.index], self.format.lower()
        if kind == "msec":
            return parse_seconds(cell, what) / 1000
        if kind.startswith(("pal", "ntsc")) and (match := _TIMECODE.fullmatch(cell)):
            frame_rate = 30 if kind == "ntsc" else 25 if kind == "pal" else 50
            return parse_seconds(match[1], what) + int(match[2]) / frame_rate
        return parse_seconds(cell, what)


@dataclass
class _ExportColumns:
    """Which cells of a row say what."""

    begin: _TimeColumn
    end: _TimeColumn
    texts: dict[int, str]
    """The columns of annotations, each with the name of its tier unless the row gives that."""
    tier: int | None = None
    participant: int | None = None
    files: list[int] = field(default_factory=list)
    ends_with_duration: bool = False

    def parse_span(self, cells: Sequence[str]) -> tuple[float, float]:
        start, end = self.begin.seconds(cells, "begin time"), self.end.seconds(cells, "end time")
        return start, start + end if self.ends_with_duration else end


def read_elan_export(path: Path, text: str) -> list[AnnotationDocument]:
    rows = list(_read_export_rows(path, text))
    headers = (at for at, (_, row) in enumerate(rows[:SNIFF_ROWS]) if _is_header(row))
    timed = (at for at, (_, row) in enumerate(rows) if any(row[2:]))
    start = next(headers, next(timed, len(rows)))
    table = [(where, cells) for where, cells in rows[start:] if any(cells[1:])]
    if not table or len(table[0][1]) > _MAX_COLUMNS:
        raise SonantError(f"{path} has no rows as ELAN exports them. Export it again.")
    top = [cells for _, cells in table[:SNIFF_ROWS]]
    header = top[0] if _is_header(top[0]) else None
    columns = _columns_from_header(table[0][0], top) if header else _infer_columns(table[0][0], top)
    export = _ElanExport(path, columns)
    for index, (where, cells) in enumerate(rows):
        if index < start or not any(cells[1:]):
            export.add_heading(where, cells[0], is_above=index < start)
        elif cells != header:
            export.add_row(where, cells, len(top[0]), has_header=bool(header))
    return export.to_documents()


def _is_header(cells: list[str]) -> bool:
    return any(map(_TIME_HEADING.fullmatch, cells))


def _read_export_rows(path: Path, text: str) -> Iterator[TableRow]:
    lines = text.split("\n")
    # The text of a row may have more commas than the row has delimiters, and its start has none.
    starts = [re.sub(r'"[^"]*"', "", line)[:80] for line in lines[:SNIFF_ROWS]]
    delimiter = detect_delimiter(starts, "\t;,")
    for where, cells in parse_csv_rows(path, enumerate(lines, start=1), CsvDialect(delimiter)):
        if any(stripped := [cell.strip() for cell in cells]):
            yield where, stripped


def _columns_from_header(where: str, top: list[list[str]]) -> _ExportColumns:
    header, *rows = top
    times: dict[str, list[_TimeColumn]] = {}
    for index, heading in enumerate(header):
        if match := _TIME_HEADING.fullmatch(heading):
            times.setdefault(match[1].lower(), []).append(_TimeColumn(index, match[2]))
    # Timecodes come last, so the first format of each is exact if any is.
    named = {name.split()[0]: formats[0] for name, formats in times.items() if name.strip()}
    order = [formats[0] for formats in times.values()]
    begin = named.get("begin") or (None if "end" in named else order[0])
    later = [time for time in order if time != begin]
    if not begin or not later:
        raise SonantError(f"{where}: {_NO_TIMES_REASON}")
    end = named.get("end") or later[0]
    is_duration = not named.get("end") and len(later) == 1 and _has_durations(rows, begin, end)
    columns = _ExportColumns(
        begin, end, {}, ends_with_duration=is_duration or end == named.get("duration")
    )
    for index, heading in enumerate(header):
        cells = [row[index] for row in rows if row[index:] and row[index]]
        name = heading.lower()
        if _TIME_HEADING.fullmatch(heading) or not (heading or cells):
            continue
        if name in ("file", "file path") or (cells and all(map(_is_file_name, cells))):
            columns.files.append(index)
        elif name in ("tier", "tier name"):
            columns.tier = index
        elif name in ("participant", "speaker"):
            columns.participant = index
        else:
            columns.texts[index] = heading or f"column {index + 1}"
    if not columns.texts:
        raise SonantError(f"{where}: no column holds annotations. Choose a tier when you export.")
    return columns


def _infer_columns(where: str, rows: list[list[str]]) -> _ExportColumns:
    """Try each arrangement that ELAN can write, the one with the most columns of times first."""
    arrangements = itertools.product((4, 3, 2, 1), (3, 2), (2, 1, 0))
    for formats, groups, first in sorted(arrangements, key=lambda way: -way[0] * way[1]):
        text = first + formats * groups
        if not _most_rows_pass(rows, _has_time_groups, first, formats, groups):
            continue
        times = (cell for row in rows for cell in row[first : first + 2 * formats : formats])
        pair = [cell.translate(FULLWIDTH_TO_ASCII) for cell in times]
        if any(map(_TIMECODE.fullmatch, pair)):
            raise SonantError(
                f"{where}: its times count frames, at a rate that it does not give. "
                "Export it again with times in seconds or milliseconds."
            )
        kind = "ss.msec" if any(re.fullmatch(r"\d+[:.,][\d:.,eE+-]+", x) for x in pair) else "msec"
        begin, end = _TimeColumn(first, kind), _TimeColumn(first + formats, kind)
        if groups == 2 and _has_durations(rows, begin, end):
            break
        files = [
            at for at in range(text + 1, text + 4) if any(map(_is_file_name, rows[0][at:][:1]))
        ]
        tier, participant = (0 if first else None), (1 if first == 2 else None)
        return _ExportColumns(begin, end, {text: "annotations"}, tier, participant, files)
    raise SonantError(f"{where}: {_NO_TIMES_REASON}")


def _most_rows_pass(rows: list[list[str]], test: Callable[..., bool], *arguments: object) -> bool:
    def holds(cells: list[str]) -> bool:
        try:
            return test(cells, *arguments)
        except (ValueError, IndexError):
            return False

    return 2 * sum(map(holds, rows)) > len(rows)


def _has_time_groups(cells: list[str], first: int, formats: int, groups: int) -> bool:
    """Whether the row has so many groups of times from `first` on, and a cell after them."""
    if len(cells) <= first + formats * groups:
        return False
    values = []
    for start in range(first, first + formats * groups, formats):
        group = [_TIMECODE.sub(r"\1", cell) for cell in cells[start : start + formats]]
        seconds, *others = (parse_seconds(cell, "time") for cell in group)
        for cell, other in zip(cells[start + 1 : start + formats], others, strict=True):
            if _TIMECODE.fullmatch(cell):  # It has lost its frames, and may follow milliseconds.
                agrees = min(abs(other - seconds), abs(other - seconds / 1000)) <= 1
            else:
                agrees = min(abs(other - seconds), abs(other / 1000 - seconds)) <= 0.002
            if not agrees:
                return False
        values.append(seconds)
    tolerance = 2 if _TIMECODE.fullmatch(cells[first]) else 0.002
    return groups == 2 or abs(values[1] - values[0] - values[2]) <= tolerance


def _has_durations(rows: list[list[str]], begin: _TimeColumn, second: _TimeColumn) -> bool:
    return _most_rows_pass(rows, lambda row: second.seconds(row, "") < begin.seconds(row, ""))


def _is_file_name(cell: str) -> bool:
    return cell.lower().endswith(".eaf") or has_audio_suffix(cell)


class _ElanExport:
    """The annotations of an export, which may cover many ELAN files."""

    def __init__(self, path: Path, columns: _ExportColumns) -> None:
        self._path, self._columns = path, columns
        self._tiers: dict[tuple[MediaLink, ...], dict[str, Tier]] = {}
        self._problems: list[Problem] = []
        # What the lines above the present rows name: ELAN's file, and its linked recordings.
        self._file, self._links = "", list[MediaLink]()
        self._has_rows = False

    def add_heading(self, where: str, line: str, is_above: bool) -> None:
        """Take a row of one cell, which names the file or a recording of the rows below it."""
        match = _MEDIA_LINE.fullmatch(line)
        if not match and not _is_file_name(line):
            reason = "it has no times. If it continues the row above, join the two lines."
            title = Problem("", where, TITLE_ROW_REASON, kind="skipped")
            self._problems.append(title if is_above else Problem("", where, reason))
            return
        if self._has_rows:
            self._file, self._links, self._has_rows = "", [], False
        if not match:
            self._file = line.removeprefix("#")
        elif int(match[2]) and not self._links:
            raise SonantError(
                f"{where}: the recording has an offset, and the export does not say whether its "
                "times include it. Use the .eaf file; or export with 'Add master media time "
                "offset' and without the lines about media."
            )
        elif len(self._links) < 10:
            name = re.sub(r"^file:(//)?", "", match[1])
            self._links.append(MediaLink((name, unquote(name)), int(match[2]) / 1000))

    def add_row(self, where: str, cells: list[str], width: int, has_header: bool) -> None:
        columns, self._has_rows = self._columns, True
        is_too_wide = any(cells[width:]) and has_header
        cells = cells + [""] * (max(width, max(columns.texts) + 1) - len(cells))
        files = [cells[index] for index in columns.files if cells[index]] or [self._file]
        names = [re.sub(r"(?i)\.eaf$", "", name) for name in reversed(files) if name]
        link = MediaLink(tuple(names or [self._path.stem]))
        tiers = self._tiers.setdefault((*self._links, link), {})
        speaker = "" if columns.participant is None else cells[columns.participant]
        filled = [index for index in columns.texts if cells[index]]
        for index in filled or list(columns.texts)[:1]:
            name = columns.texts[index]
            if columns.tier is not None:
                name = cells[columns.tier] + (f" {name}" if len(columns.texts) > 1 else "")
            name = unicodedata.normalize("NFC", name)
            tier = tiers.setdefault(name, Tier(name, participant=speaker))
            try:
                if is_too_wide:
                    raise ValueError("it has more cells than the header. Put quotes around text.")
                segment = Segment(*columns.parse_span(cells), cells[index], where, speaker)
                _append_or_extend(tier, segment, may_be_repeated=len(filled) > 1)
            except ValueError as error:
                tier.problems.append(Problem("", where, str(error), text=cells[index]))

    def to_documents(self) -> list[AnnotationDocument]:
        found = [
            AnnotationDocument([*links], [*tiers.values()]) for links, tiers in self._tiers.items()
        ]
        found = found or [AnnotationDocument([MediaLink((self._path.stem,))])]
        found[0].problems = self._problems
        return found


def _append_or_extend(tier: Tier, segment: Segment, may_be_repeated: bool) -> None:
    """ELAN can repeat a sentence on the row of each word or gloss that it spans."""
    last = tier.segments[-1] if tier.segments else None
    if (
        may_be_repeated
        and last
        and (last.text, last.speaker) == (segment.text, segment.speaker)
        and last.start <= segment.start <= last.end
    ):
        tier.segments[-1] = replace(last, end=max(last.end, segment.end))
    else:
        tier.segments.append(segment)


_EXPORT_HEADER = rf'(?:[^\n]{{0,200}}\n){{0,3}}?[^\n]{{1,200}}? - (?:{_TIME_FORMATS})"? *[\t,;]'
_TABBED_ROW = (
    rf'(?:[^\t\n]*+\t){{1,2}}{_TIME_CELL}\t{_TIME_CELL}\t|"?\d+:\d\d:[\d:.,]++"?\t{_TIME_CELL}\t'
)
# Between commas or semicolons, numbers need the quotes or the decimals that ELAN writes.
_CSV_ROW = (
    r'(?:"[^"\n]*+",){1,2}"?\d[\d:.]*+"?,"?\d[\d:.]*+"?,'
    r"|(?:[^,\n]*+,){1,2}\d[\d:]*+\.\d++,\d[\d:.]*+,"
    r"|(?:[^;\n]*+;){1,2}\d[\d:]*+[.,]\d++;\d[\d:.,]*+;"
)

ELAN_EXPORT = AnnotationFormat(
    read_elan_export,
    signature=rf'(?:"?#[^\n]*+\n)*+{TITLE_LINES}'
    rf"(?:{_EXPORT_HEADER}|{NO_AUDIO_NAME}(?:{_TABBED_ROW}|{_CSV_ROW}))",
    shared_suffixes=(".txt", ".tsv", ".csv"),
)
