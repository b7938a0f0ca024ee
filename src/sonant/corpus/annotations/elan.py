"""Reading ELAN's `.eaf` files, including SayMore's, and ELAN's tab-delimited exports.

pympi is not used for reading. It loses a whole file over one odd time slot or a missing schema
attribute, gives no location in its errors, and cannot be given an encoding. See
tests/corpus/annotations/test_libraries.py.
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
from sonant.corpus.annotations import timed_tables
from sonant.corpus.annotations.tiers import AnnotationDocument, MediaLink, Segment, Tier
from sonant.corpus.annotations.timed_tables import NO_AUDIO_NAME, TITLE_LINES, TITLE_ROW_REASON
from sonant.corpus.formats.base import parse_seconds
from sonant.corpus.utterance import Problem
from sonant.utils import spreadsheets
from sonant.utils.errors import SonantError
from sonant.utils.spreadsheets import SNIFF_ROWS, CsvDialect, TableRow

SAYMORE_IGNORE_MARKS = ("%ignore%", "%junk%")
"""The text of a segment that the transcriber chose to skip. Early versions wrote the second."""
_SAYMORE_EAF_SUFFIX = ".annotations"  # SayMore keeps `X.wav.annotations.eaf` beside `X.wav`.
_SAYMORE_WAV_SUFFIX = "_StandardAudio"
_ORAL_ANNOTATION = re.compile(
    r"\.oralAnnotations\.wav$|_Annotations/[^/]*_to_[^/]*_(Careful|Translation)\.wav$"
)

_SlotPair = tuple[str, str]
"""The ids of the time slots at which an annotation starts and ends."""
_MILLISECONDS = re.compile(r"\s*[-+]?\d{1,12}(\.\d*)?\s*")
_MAX_TIER_DEPTH = 100  # This ends the search for a parent if the references form a cycle.

# In an export's heading, the words before the dash are translated, and the time format is not.
_TIME_FORMATS = r"(?i:hh:mm:ss\.ms|ss\.msec|msec)|PAL(?:-50(?:fps)?)?|NTSC"
_TIME_HEADING = re.compile(rf"(.+) - ({_TIME_FORMATS})")
_TIME_CELL = r'"?\d[\d:.,]*+(?:[eE][-+]?\d++)?"?'
_MEDIA_LINE = re.compile(r"#(.+) -- offset: (-?\d{1,12})")
_TIMECODE = re.compile(r"(\d+:\d\d:\d\d)[:;](\d\d)")
_MAX_COLUMNS = 1000
_NO_TIMES_REASON = "it lacks a begin or an end time. Export it again from ELAN with both."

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

EAF_SIGNATURE = r"[^>]*>?\s*<ANNOTATION_DOCUMENT"
EXPORT_SIGNATURE = (
    rf'(?:"?#[^\n]*+\n)*+{TITLE_LINES}'
    rf"(?:{_EXPORT_HEADER}|{NO_AUDIO_NAME}(?:{_TABBED_ROW}|{_CSV_ROW}))"
)


def _is_saymore_transcript(tier_name: str, path: Path, all_names: Iterable[str]) -> bool:
    """Return whether a tier is the transcript of a file that SayMore made."""
    return tier_name.casefold() == "transcription" and (
        path.stem.lower().endswith(_SAYMORE_EAF_SUFFIX)
        or any(name.casefold() == "phrase free translation" for name in all_names)
    )


def annotated_recording_name(path: Path) -> str:
    """Return the name of the recording that an annotation file is named after."""
    return path.stem.removesuffix(_SAYMORE_EAF_SUFFIX)


def saymore_source_stem(recording: Path) -> str | None:
    """If this is SayMore's WAV copy of a video or an MP3 file, return the original's stem."""
    stem = recording.stem
    return stem.removesuffix(_SAYMORE_WAV_SUFFIX) if stem.endswith(_SAYMORE_WAV_SUFFIX) else None


def is_oral_annotation(recording: Path) -> bool:
    """Return whether a recording is careful respeaking or a spoken translation made in SayMore."""
    return bool(_ORAL_ANNOTATION.search(recording.as_posix()))


def read_elan(path: Path, text: str, join_same_slots: bool = False) -> list[AnnotationDocument]:
    """Parse the text of an `.eaf` file.

    With `join_same_slots`, the annotations of a tier that have the very same time slots are joined
    into one text, as in format version 1.
    """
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
        excerpt = "".join(text.split("\n")[line - 1 : line])[max(column - 10, 0) : column + 10]
        cause = "its XML is cut short"
        if excerpt:
            cause = f"its XML is damaged near {excerpt!r}: {expat.ErrorString(error.code)}"
        cure = "Correct it, or save it again from ELAN."
        raise SonantError(f"{path}:{line}: {cause}. {cure}") from None
    if root.tag != "ANNOTATION_DOCUMENT":
        raise SonantError(f"{path}: it is XML, but not an ELAN document. Save it again from ELAN.")
    return root


def _read_media_links(path: Path, root: Element) -> list[MediaLink]:
    """Return the links to the recordings, with sound files before videos."""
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
    # The oldest versions of ELAN name the recording in the header itself.
    header_urls = [header.get("MEDIA_FILE", "") for header in root.iterfind("HEADER")]
    return links or [MediaLink(_urls_to_paths(header_urls) or (path.stem,))]


def _urls_to_paths(urls: list[str]) -> tuple[str, ...]:
    """Return each URL's path both verbatim, as ELAN writes it, and with percent escapes decoded."""
    paths = [re.sub(r"^file:(//)?(/(?=[A-Za-z]:))?", "", url) for url in urls if url]
    return tuple(dict.fromkeys(form for path in paths for form in (path, unquote(path))))


def _find_participant(tier: Element, tiers: dict[str, Element]) -> str:
    """Return a tier's participant, which it inherits from its parent if it names none."""
    for _ in range(_MAX_TIER_DEPTH):
        parent = tier.get("PARENT_REF")
        if tier.get("PARTICIPANT") or parent not in tiers:
            break
        tier = tiers[parent]
    return tier.get("PARTICIPANT", "")


def _empty_segments(tier: Tier, parent: Tier) -> list[Segment]:
    """Return an empty segment for each segment of `parent` that has nothing on this tier.

    ELAN shows such a gap as an empty cell, but writes no annotation for it.
    """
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

    def fill_tier(self, tier: Tier, element: Element, location: str, join_same_slots: bool) -> None:
        """Add a segment or a problem to `tier` for each annotation of its XML element."""

        def add(annotations: list[Element], slots: _SlotPair | None) -> None:
            where = f"{location}, annotation {annotations[0].get('ANNOTATION_ID')}"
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
        by_start_slot = {key[0]: key for key in groups if key[0] not in self._seconds}
        for key in [key for key in groups if key[0] in self._seconds]:
            (start, end, _), annotations = key, groups.pop(key)
            while end in by_start_slot:
                next_key = by_start_slot.pop(end)
                annotations += groups.pop(next_key)
                end = next_key[1]
            add(annotations, (start, end))
        for (start, end, _), annotations in groups.items():
            add(annotations, (start, end))

    def _timed_ancestor(self, annotation: Element) -> Element | None:
        """Return the annotation or its nearest ancestor that has time slots, if there is one."""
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
    """Sort symbolic subdivisions by their `PREVIOUS_ANNOTATION` links, if those are consistent."""
    following = {annotation.get("PREVIOUS_ANNOTATION"): annotation for annotation in annotations}
    following.pop(None, None)
    ordered = []
    for annotation in annotations:
        current = None if "PREVIOUS_ANNOTATION" in annotation.attrib else annotation
        while current is not None:
            ordered.append(current)
            current = following.pop(current.get("ANNOTATION_ID"), None)
    return ordered if len(ordered) == len(annotations) else annotations


@dataclass(frozen=True)
class _TimeColumn:
    """A column of times in an export, with ELAN's name for their format."""

    index: int
    format: str

    def seconds(self, cells: Sequence[str], what: str) -> float:
        """Parse this column's cell of a row. `what` names the time in an error."""
        cell, kind = cells[self.index], self.format.lower()
        if kind == "msec":
            return parse_seconds(cell, what) / 1000
        if kind.startswith(("pal", "ntsc")) and (match := _TIMECODE.fullmatch(cell)):
            frame_rate = 30 if kind == "ntsc" else 25 if kind == "pal" else 50
            return parse_seconds(match[1], what) + int(match[2]) / frame_rate
        return parse_seconds(cell, what)


@dataclass
class _ExportColumns:
    """The meaning of each column of an export."""

    begin: _TimeColumn
    end: _TimeColumn
    texts: dict[int, str]
    """The columns of annotations, each with the name of its tier unless the row gives that."""
    tier: int | None = None
    participant: int | None = None
    files: list[int] = field(default_factory=list)
    ends_with_duration: bool = False

    def parse_span(self, cells: Sequence[str]) -> tuple[float, float]:
        """Return the start and end of a row, in seconds."""
        start, end = self.begin.seconds(cells, "begin time"), self.end.seconds(cells, "end time")
        return start, start + end if self.ends_with_duration else end


def read_elan_export(path: Path, text: str) -> list[AnnotationDocument]:
    """Parse what ELAN's "Export as Tab-delimited Text" writes, with tabs or as CSV.

    By default there is no header, and a row is a tier, a participant, times and an annotation. With
    "Separate column for each tier" there is a header, and a row is times and a cell for each tier.
    Either may give the begin, the end and the duration, each in up to four formats.
    """
    rows = list(_read_export_rows(path, text))
    header_indices = (i for i, (_, row) in enumerate(rows[:SNIFF_ROWS]) if _is_header(row))
    data_indices = (i for i, (_, row) in enumerate(rows) if any(row[2:]))
    start = next(header_indices, next(data_indices, len(rows)))
    table = [(where, cells) for where, cells in rows[start:] if any(cells[1:])]
    if not table or len(table[0][1]) > _MAX_COLUMNS:
        raise SonantError(f"{path} has no rows as ELAN exports them. Export it again.")
    first_rows = [cells for _, cells in table[:SNIFF_ROWS]]
    header = first_rows[0] if _is_header(first_rows[0]) else None
    find_columns = _columns_from_header if header else _infer_columns
    export = _ElanExport(path, find_columns(table[0][0], first_rows))
    for index, (where, cells) in enumerate(rows):
        if index < start or not any(cells[1:]):
            export.add_heading(where, cells[0], is_above=index < start)
        elif cells != header:
            export.add_row(where, cells, len(first_rows[0]), has_header=bool(header))
    return export.to_documents()


def _is_header(cells: list[str]) -> bool:
    return any(map(_TIME_HEADING.fullmatch, cells))


def _read_export_rows(path: Path, text: str) -> Iterator[TableRow]:
    lines = text.split("\n")
    # The text of a row may have more commas than the row has delimiters, and its start has none.
    starts = [re.sub(r'"[^"]*"', "", line)[:80] for line in lines[:SNIFF_ROWS]]
    delimiter = spreadsheets.detect_delimiter(starts, "\t;,")
    rows = spreadsheets.parse_csv_rows(path, enumerate(lines, start=1), CsvDialect(delimiter))
    return spreadsheets.strip_rows(rows)


def _columns_from_header(where: str, first_rows: list[list[str]]) -> _ExportColumns:
    """Find the columns of an export from its header, which may be in any language."""
    header, *rows = first_rows
    times: dict[str, list[_TimeColumn]] = {}
    for index, heading in enumerate(header):
        if match := _TIME_HEADING.fullmatch(heading):
            times.setdefault(match[1].lower(), []).append(_TimeColumn(index, match[2]))
    # Timecodes come last, so the first format of each is exact if any is.
    named = {name.split()[0]: formats[0] for name, formats in times.items() if name.strip()}
    in_order = [formats[0] for formats in times.values()]
    begin = named.get("begin") or (None if "end" in named else in_order[0])
    others = [time for time in in_order if time != begin]
    if not begin or not others:
        raise SonantError(f"{where}: {_NO_TIMES_REASON}")
    end = named.get("end") or others[0]
    is_duration = not named.get("end") and len(others) == 1 and _has_durations(rows, begin, end)
    is_duration = is_duration or end == named.get("duration")
    columns = _ExportColumns(begin, end, {}, ends_with_duration=is_duration)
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


def _infer_columns(where: str, first_rows: list[list[str]]) -> _ExportColumns:
    """Find the columns of an export without a header, by trying each layout that ELAN can write.

    A layout has up to two columns before the times, and then two or three times (begin, end and
    duration), each in up to four formats. Those with the most columns of times are tried first.
    """
    layouts = sorted(itertools.product((4, 3, 2, 1), (3, 2), (2, 1, 0)), key=lambda n: -n[0] * n[1])
    for num_formats, num_times, first in layouts:
        if not _most_rows_pass(first_rows, _has_time_groups, first, num_formats, num_times):
            continue
        second, text = first + num_formats, first + num_formats * num_times
        cells = (cell for row in first_rows for cell in row[first : second + 1 : num_formats])
        times = [cell.translate(timed_tables.FULLWIDTH_TO_ASCII) for cell in cells]
        if any(map(_TIMECODE.fullmatch, times)):
            raise SonantError(
                f"{where}: its times count frames, at a rate that it does not give. "
                "Export it again with times in seconds or milliseconds."
            )
        in_seconds = any(re.fullmatch(r"\d+[:.,][\d:.,eE+-]+", time) for time in times)
        time_format = "ss.msec" if in_seconds else "msec"
        begin, end = _TimeColumn(first, time_format), _TimeColumn(second, time_format)
        if num_times == 2 and _has_durations(first_rows, begin, end):
            break
        after_text = enumerate(first_rows[0][text + 1 : text + 4], start=text + 1)
        files = [index for index, cell in after_text if _is_file_name(cell)]
        tier = 0 if first else None
        participant = 1 if first == 2 else None
        return _ExportColumns(begin, end, {text: "annotations"}, tier, participant, files)
    raise SonantError(f"{where}: {_NO_TIMES_REASON}")


def _most_rows_pass(rows: list[list[str]], test: Callable[..., bool], *arguments: object) -> bool:
    def holds(cells: list[str]) -> bool:
        try:
            return test(cells, *arguments)
        except (ValueError, IndexError):
            return False

    return 2 * sum(map(holds, rows)) > len(rows)


def _has_time_groups(cells: list[str], first: int, num_formats: int, num_times: int) -> bool:
    """Return whether a row has consistent times from column `first` on, and a cell after them.

    Each time's formats must agree, and a third time must be the duration.
    """
    if len(cells) <= first + num_formats * num_times:
        return False
    values = []
    for start in range(first, first + num_formats * num_times, num_formats):
        group = [_TIMECODE.sub(r"\1", cell) for cell in cells[start : start + num_formats]]
        seconds, *others = (parse_seconds(cell, "time") for cell in group)
        for cell, other in zip(cells[start + 1 : start + num_formats], others, strict=True):
            if _TIMECODE.fullmatch(cell):  # It has lost its frames, and may follow milliseconds.
                agrees = min(abs(other - seconds), abs(other - seconds / 1000)) <= 1
            else:
                agrees = min(abs(other - seconds), abs(other / 1000 - seconds)) <= 0.002
            if not agrees:
                return False
        values.append(seconds)
    tolerance = 2 if _TIMECODE.fullmatch(cells[first]) else 0.002
    return num_times == 2 or abs(values[1] - values[0] - values[2]) <= tolerance


def _has_durations(rows: list[list[str]], begin: _TimeColumn, second: _TimeColumn) -> bool:
    """Return whether the second column is mostly less than the begin, and so is a duration."""
    return _most_rows_pass(rows, lambda row: second.seconds(row, "") < begin.seconds(row, ""))


def _is_file_name(cell: str) -> bool:
    return cell.lower().endswith(".eaf") or has_audio_suffix(cell)


class _ElanExport:
    """The annotations of an export, which may cover many ELAN files."""

    def __init__(self, path: Path, columns: _ExportColumns) -> None:
        self._path, self._columns = path, columns
        self._tiers: dict[tuple[MediaLink, ...], dict[str, Tier]] = {}
        self._problems: list[Problem] = []
        # The `.eaf` file and its linked recordings, as named by the lines above the current rows.
        self._file, self._links = "", list[MediaLink]()
        self._has_rows = False

    def add_heading(self, where: str, line: str, is_above: bool) -> None:
        """Add a row with one cell, which names the file or a recording of the rows below it.

        `is_above` means that it lies above the table, where it may also be a title.
        """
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
        """Add a row's annotations to their tiers. `width` is the number of columns in the table."""
        self._has_rows = True
        columns = self._columns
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
        """Return a document for each file or recording that the export covers."""
        documents = [
            AnnotationDocument([*links], [*tiers.values()]) for links, tiers in self._tiers.items()
        ]
        documents = documents or [AnnotationDocument([MediaLink((self._path.stem,))])]
        documents[0].problems = self._problems
        return documents


def _append_or_extend(tier: Tier, segment: Segment, may_be_repeated: bool) -> None:
    """Append a segment, or extend the last one if this repeats it.

    ELAN can repeat a sentence on the row of each word or gloss that it spans.
    """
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
