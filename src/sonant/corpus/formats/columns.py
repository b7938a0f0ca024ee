"""The meaning of a manifest's columns, and the parsing of its rows into utterances.

A column is either a field of the utterance (audio, text, id, offset and so on) or a label. Fields
are recognised by their headings, or named with `--column`. Where the headings leave a real doubt,
the reader raises an error that asks the user, and does not guess.
"""

import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache

from sonant.audio.io import AudioSpan, measure_seconds
from sonant.audio.sources import AudioSource, FileSource, TextSource, has_audio_suffix
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats import base
from sonant.corpus.formats.base import CorpusEntry, SearchDirs, checked_duration, parse_seconds
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, Utterance
from sonant.utils.console import log
from sonant.utils.errors import SonantError, suggest
from sonant.utils.spreadsheets import SNIFF_ROWS
from sonant.utils.text_files import read_text

# The units that may end the heading of a time. ELAN writes `ss.msec` and `hh:mm:ss.ms` for seconds.
_SECOND_UNITS = ("", "s", "sec", "seconds", "secs", "ssmsec", "hhmmssms")
_MS_UNITS = ("ms", "msec", "msecs", "millis", "milliseconds")


def _with_units(names: str) -> list[str]:
    return [name + unit for name in names.split() for unit in (*_SECOND_UNITS, *_MS_UNITS)]


COLUMN_NAMES = {
    "audio": (
        "audiofilepath audiofilename audiofile audiopath filename wavfilename wavpath wavfile "
        "featpath audio filepath path file wav soundfile recording clip"
    ).split(),
    "text": (
        "text transcription transcript sentence normalizedtext normalisedtext txt wrd targettext"
    ).split(),
    "id": "id uttid utteranceid".split(),
    "speaker": "speaker speakerid speakername spkid spk clientid".split(),
    "split": "split subset set partition".split(),
    "offset": _with_units("offset start starttime begin begintime onset tmin"),
    "end": _with_units("end endtime stop stoptime tmax"),
    "duration": _with_units("duration"),
    "channel": ["channel"],
}
"""The headings of each field, as `column_key` normalises them, best first. Others are labels."""
SOURCE_TEXT_COLUMN = "sourcetext"
"""The heading of the model's input in a table that names no audio. Beside audio, it is a label."""
_AMBIGUOUS_TEXT_COLUMNS = COLUMN_NAMES["text"][:4]
"""If a table has two of these, no convention says which is the transcript."""
_LIKELY_TRANSCRIPTS = re.compile(
    "labels?|words?|phrases?|utterances?|normali[sz]ed|orthograph(y|ic)|ortho|tx|annotation|"
    "(raw|ground|true|gold|reference|target|clean|spoken)?(text|truth|sentence|reference)s?|"
    "(raw)?trans[ck]ri[pbzçct]\\w*|satz|texte|texto|testo|te[kc]st|teks|frase|oraci[oó]n|zin|"
    "текст|предложение|транскрипция|文本|テキスト|텍스트|النص|متن"
)
"""Headings that name the transcript only if no other column could be it."""
_OVERRIDE_HINT = "If that is wrong, pass --column text=NAME."
_FLEURS_KEYS = {"id", "rawtranscription", "numsamples"}
_LABEL_ALIASES = {"accents": "accent"}
_TEXT_PATH_COLUMN = "text_filepath"
_DERIVED_COLUMNS = set("wav_filesize xlen xdim ylen ydim token_id prev_utt text_filepath".split())
"""Columns that only repeat what the audio or the text says, and so are not kept as labels."""
_NOT_TRANSCRIPTS = re.compile(
    "transl|gloss|english|note|comment|remark|gender|sex|^age$|accent|dialect|lang|locale|date"
)
_NUMERIC = re.compile(r"[\d\s.,:/%+-]*")
_SPAN_FIELDS = ("offset", "end", "duration", "channel")
_MAX_CACHED = 10_000


@lru_cache(maxsize=4096)
def column_key(heading: str) -> str:
    """Normalise a heading: `File Name` and `file_name` give `filename`, and `Start (s)` `start`."""
    return re.sub(r"\((s|secs?|seconds)\)|[\W_]", "", heading.casefold())


def label_name(heading: str) -> str:
    """Return the name of the label that a column with this heading becomes."""
    name = re.sub(r"[\s-]+", "_", heading.strip().lower())
    return _LABEL_ALIASES.get(name, name)


def is_audio_heading(heading: str) -> bool:
    """Return whether a heading names the model's input, which is usually audio but may be text."""
    is_known = column_key(heading) in (*COLUMN_NAMES["audio"], SOURCE_TEXT_COLUMN)
    return is_known or heading.endswith("_file_name")


def is_transcript_heading(heading: str) -> bool:
    """Return whether a heading is a likely word for a transcript, in one of several languages."""
    return bool(_LIKELY_TRANSCRIPTS.fullmatch(column_key(heading)))


def is_numeric(cell: str) -> bool:
    """Return whether a cell is empty, or could be a number, a time or a date."""
    return bool(_NUMERIC.fullmatch(cell))


class _ColumnMapping:
    """The meaning of one set of headings, worked out once so that each row is quick to parse."""

    def __init__(self, fields: dict[str, str], labels: dict[str, str], use_nfc: bool) -> None:
        """`fields` and `labels` map each name to its heading. With `use_nfc`, labels are normalised
        to Unicode NFC, so that a speaker's name that was typed in two ways stays one speaker."""
        self.fields, self.labels = fields, labels
        self._use_nfc = use_nfc
        self.audio, self.text = fields.get("audio", ""), fields.get("text", "")
        self.id, self.split = fields.get("id", ""), fields.get("split", "")
        self.is_text_input = column_key(self.audio) == SOURCE_TEXT_COLUMN
        self.span_columns = {field: fields[field] for field in _SPAN_FIELDS if fields.get(field)}
        self.is_whole_file = self.span_columns.keys() <= {"duration"}
        self._label_cache: dict[tuple[str, ...], Mapping[str, str]] = {}

    def parse_labels(self, cells: Mapping[str, str]) -> Mapping[str, str]:
        """Return a row's labels. Rows with equal labels share one mapping, to save memory."""
        values = tuple(map(cells.__getitem__, self.labels.values()))
        if (labels := self._label_cache.get(values)) is None:
            if len(self._label_cache) > _MAX_CACHED:
                self._label_cache.clear()
            pairs = zip(self.labels, values, strict=True)
            labels = self._label_cache[values] = {
                label: unicodedata.normalize("NFC", value) if self._use_nfc else value
                for label, value in pairs
                if value
            }
        return labels


class RowParser:
    """Turns the rows of one table, each a mapping from heading to cell, into utterances."""

    def __init__(self, reading: Reading, folders: SearchDirs) -> None:
        self._reading, self._folders = reading, folders
        self._is_version_1 = isinstance(reading, ReadingV1)
        self._mappings: dict[tuple[str, ...], _ColumnMapping] = {}
        self._stale_prefix = ""
        """The prefix to strip from absolute paths, if the table was written on another computer."""
        self.inferred: dict[str, str] = {}
        """The headings of the fields that were inferred from the cells, not from their names."""

    def infer_columns(
        self, where: str, rows: Sequence[Mapping[str, str]], is_hand_written: bool = True
    ) -> dict[str, str]:
        """Infer from a table's first rows what its headings leave open, or ask the user.

        The result maps each field to its heading. A table that a program wrote may well have labels
        and no transcript, so unless it `is_hand_written`, a column with an unknown name raises no
        question.
        """
        headings = tuple(dict.fromkeys(heading for row in rows for heading in row))
        mapping = self._map_columns(where, headings, is_first=True)
        fields = mapping.fields
        unassigned = [name for name in mapping.labels.values() if name not in fields.values()]
        cells = {name: [row[name] for row in rows if row.get(name)] for name in unassigned}
        filled = [heading for heading in unassigned if cells[heading]]
        numeric = [heading for heading in filled if all(map(is_numeric, cells[heading]))]
        if numeric:
            _check_both_ends_named(where, fields, numeric[0])
        files = [file for row in rows[:SNIFF_ROWS] if (file := row.get(mapping.audio))]
        if not (mapping.is_text_input or self._is_version_1):
            if prefix := base.find_stale_prefix(files, self._folders):
                log.info("%s: reading the files of %s from the table's folder.", where, prefix)
                self._stale_prefix = prefix
            if not fields.keys() & {"offset", "end"}:
                self._check_unnamed_times(where, rows, numeric, mapping.audio)
        if "text" not in fields and _TEXT_PATH_COLUMN not in headings:
            with_words = [name for name in filled if name not in numeric or len(headings) == 2]
            examples = {heading: cells[heading][0] for heading in with_words}
            if heading := self._find_text_column(where, examples, is_hand_written):
                fields["text"] = self.inferred["text"] = heading
                if len(headings) > 2 and not is_transcript_heading(heading):
                    message = "%s: took column %s as the transcript. %s"
                    log.warning(message, where, heading, _OVERRIDE_HINT)
        return fields

    def _check_unnamed_times(
        self, where: str, rows: Sequence[Mapping[str, str]], numeric: list[str], audio: str
    ) -> None:
        """Ask the user if two numeric columns may be a start and an end in an unknown language."""
        for first, second in itertools.pairwise(numeric[:SNIFF_ROWS]):
            spans = [
                (self._audio_source(row[audio]), row[first], row[second])
                for row in rows[:SNIFF_ROWS]
                if row.get(audio) and row.get(first) and row.get(second)
            ]
            if unit := _infer_time_unit(spans):
                cure = f'pass --column "start={first}" --column "end={second}"'
                cure = cure if unit == 1 else "rename them start_ms and end_ms"
                raise SonantError(
                    f"{where}: the columns '{first}' and '{second}' could be where each segment "
                    f"starts and ends. If they are, {cure}. If not, pass --column start="
                )

    def _audio_source(self, file: str) -> AudioSource:
        return base.parse_audio_source(file.removeprefix(self._stale_prefix), self._folders)

    def _find_text_column(
        self, where: str, examples: dict[str, str], is_hand_written: bool
    ) -> str | None:
        """Return the only column that can be the transcript, or ask the user if that is in doubt.

        `examples` has one cell from each column that holds words.
        """
        candidates = [name for name in examples if not _NOT_TRANSCRIPTS.search(column_key(name))]
        candidates = [name for name in candidates if is_hand_written or is_transcript_heading(name)]
        if not candidates:
            if examples:
                names = ", ".join(examples)
                log.warning("%s: took none of %s as a transcript. %s", where, names, _OVERRIDE_HINT)
            return None
        if len(candidates) > 1:
            raise SonantError(
                f"{where}: the transcript could be in any of the columns {', '.join(candidates)}. "
                "Say which with --column text=NAME, or pass --column text= if there is none."
            )
        [heading] = candidates
        is_numbered = heading.isdecimal()  # The table has no header, so nothing says otherwise.
        if not (is_numbered or is_transcript_heading(heading) or self._is_version_1):
            raise SonantError(
                f"{where}: no column is named as a transcript, and '{heading}' (as in "
                f"'{examples[heading][:40]}') could be one or a label. If it is the transcript, "
                f'pass --column "text={heading}". If there is none, pass --column text='
            )
        return heading

    def _map_columns(self, where: str, headings: tuple[str, ...], is_first: bool) -> _ColumnMapping:
        """Assign headings to fields: first by `--column`, and then by their names.

        `is_first` marks a table's first row, which must have every column that `--column` names.
        JSON records may differ in their keys.
        """
        by_key = {column_key(heading): heading for heading in reversed(headings)}
        fields = dict(self.inferred)
        for field, name in self._reading.columns.items():
            is_number = name.isdecimal() and 0 < int(name[:9]) <= len(headings)
            heading = by_key.get(column_key(name), headings[int(name) - 1] if is_number else None)
            if name and heading is None and is_first:
                hint = suggest(name, headings)
                raise SonantError(f"{where}: there is no column '{name}'. {hint}")
            fields[field] = (heading or "") if name else ""
        # In FLEURS, however it is stored, all readings of a sentence have the same id.
        is_fleurs = by_key.keys() >= _FLEURS_KEYS and not self._is_version_1
        renamed = {by_key.pop("id"): "sentence_id"} if is_fleurs else {}
        text_columns = [by_key[key] for key in _AMBIGUOUS_TEXT_COLUMNS if key in by_key]
        if len(text_columns) > 1 and "text" not in fields:
            first, second = text_columns[:2]
            raise SonantError(
                f"{where}: either '{first}' or '{second}' could be the transcript. "
                f"Say which, as in: --column text={first}"
            )
        has_times = fields.keys() & {"offset", "end"} or self._is_version_1
        if by_key.keys() >= {"onset", "offset"} and not has_times:  # An offset is then an end.
            fields |= {"offset": by_key["onset"], "end": by_key["offset"]}
        for field, keys in COLUMN_NAMES.items():
            matches = (by_key[key] for key in keys if key in by_key)
            if heading := next((name for name in matches if name not in fields.values()), None):
                fields.setdefault(field, heading)
        if inputs := list(filter(is_audio_heading, headings)):
            inputs.sort(key=lambda name: column_key(name) == SOURCE_TEXT_COLUMN)  # Audio first.
            fields.setdefault("audio", inputs[0])
        unassigned = [heading for heading in headings if heading not in fields.values()]
        labels = [(renamed.get(heading) or label_name(heading), heading) for heading in unassigned]
        if fields.get("speaker"):
            labels.append(("speaker", fields["speaker"]))
        derived = _DERIVED_COLUMNS | {"graphemes", "num_samples"} if is_fleurs else _DERIVED_COLUMNS
        kept = {label: heading for label, heading in labels if label and label not in derived}
        return _ColumnMapping(fields, kept, use_nfc=not self._is_version_1)

    def parse_row(
        self,
        where: str,
        cells: Mapping[str, str],
        source: AudioSource | None = None,
        name: str = "",
        text: str | None = None,
    ) -> CorpusEntry:
        """Turn one row into an utterance, or into a problem that says why it cannot be used.

        `source`, `name` and `text` are for formats that hold their recordings themselves, such as
        Parquet and tar shards.
        """
        headings = tuple(cells)
        if (mapping := self._mappings.get(headings)) is None:
            mapping = self._map_columns(where, headings, is_first=not self._mappings)
            if len(self._mappings) < _MAX_CACHED:
                self._mappings[headings] = mapping
        file, split = cells.get(mapping.audio, ""), cells.get(mapping.split, "")
        text = cells.get(mapping.text) if text is None else text
        row_id = cells.get(mapping.id)
        if mapping.is_text_input and not source:
            source, name = TextSource(file), re.sub(r".*[:/\\ ]", "", where)  # Its row's number.
        name = row_id or name or strip_audio_suffix(file.replace("\\", "/"))
        try:
            if not (file or source):
                raise ValueError("it names no audio file. Add one.")
            if text == "" and not source and self._is_not_audio(file):  # As in a row of totals.
                raise ValueError("it has no transcript, and names no recording. Remove the row.")
            if text is None and cells.get(_TEXT_PATH_COLUMN):
                text_path = FileSource(cells[_TEXT_PATH_COLUMN], self._folders).path
                text = " ".join(read_text(text_path, self._reading.encoding).split())
            if source or mapping.is_whole_file:  # A stored recording has been cut already.
                audio = AudioSpan(source or self._audio_source(file))
            else:
                audio = _parse_span(self._audio_source(file), cells, mapping.span_columns)
                if not row_id:
                    name += f"@{audio.offset:.3f}" if audio.offset else ""
                    name += f"-{audio.channel}" if audio.channel is not None else ""
        except (ValueError, SonantError) as error:
            return Problem(name, where, str(error), split, text)
        return Utterance(name, audio, text, mapping.parse_labels(cells), split, where)

    def _is_not_audio(self, name: str) -> bool:
        source = self._audio_source(name)
        return isinstance(source, FileSource) and not has_audio_suffix(name) and not source.find()


def _check_both_ends_named(where: str, fields: dict[str, str], candidate: str) -> None:
    """Ask the user if only a start or an end is named, and `candidate` may be the other one."""
    if fields.get("offset") and not fields.keys() & {"end", "duration"}:
        missing = "end"
    elif fields.get("end") and "offset" not in fields:
        missing = "offset"
    else:
        return
    cure = f'--column "{missing}={candidate}"'
    if missing == "end" and column_key(candidate) in COLUMN_NAMES["offset"]:
        cure = f'--column "start={candidate}" --column "end={fields["offset"]}"'
    raise SonantError(
        f"{where}: only one end of each segment is named, and '{candidate}' may be the "
        f"other. Pass {cure}, or if not, --column {missing}="
    )


def _infer_time_unit(spans: list[tuple[AudioSource, str, str]]) -> int | None:
    """Return the units per second, 1 or 1000, if each start and end fits inside its recording."""
    try:
        times = [(parse_seconds(start, ""), parse_seconds(end, "")) for _, start, end in spans]
    except ValueError:
        return None
    is_constant = len(times) > 1 and len({end for _, end in times}) == 1
    if is_constant or any(start >= end for start, end in times):
        return None
    lengths = [measure_seconds(AudioSpan(source)) for source, _, _ in spans]
    pairs = zip(times, lengths, strict=True)
    relative_ends = [end / (length + 0.5) for (_, end), length in pairs if length]
    if not relative_ends or max(relative_ends) <= 1:
        return 1 if relative_ends else None
    # A row's number or someone's age is too small to be a start in milliseconds.
    return 1000 if max(relative_ends) <= 1000 and max(times)[0] >= 200 else None


def strip_audio_suffix(file: str) -> str:
    """Remove a file name's suffix if it is that of an audio format."""
    return file.rpartition(".")[0] if has_audio_suffix(file) else file


@lru_cache(maxsize=64)
def units_per_second(heading: str) -> int:
    """Return 1000 if a heading says that its times are in milliseconds, and otherwise 1."""
    is_seconds = re.search(r"(?i)(?<![a-z])ss\W?ms(ec)?\W*$", heading)
    return 1000 if column_key(heading).endswith(_MS_UNITS) and not is_seconds else 1


def _parse_span(
    source: AudioSource, cells: Mapping[str, str], columns: Mapping[str, str]
) -> AudioSpan:
    """Parse the part of a recording that a row describes.

    A duration with no offset is ignored, since it describes the whole file and is often stale.
    """

    def seconds(field: str, what: str) -> float:
        heading = columns[field]
        return parse_seconds(cells[heading], what) / units_per_second(heading)

    start, end, length, channel = [cells.get(columns.get(field, "")) for field in _SPAN_FIELDS]
    # An empty start beside an end is a gap in the table. With no such column, it is 0.
    offset = seconds("offset", "start") if start or (end and start == "") else 0.0
    duration = None
    if end:
        duration = checked_duration(offset, seconds("end", "end"))
    elif start and length:
        duration = checked_duration(0, seconds("duration", "duration"))
    if channel and not (channel.isdecimal() and len(channel) < 4):
        raise ValueError(
            f"the channel is {channel!r}. Write a number from 0, or pass --column channel= "
            "if that column means something else."
        )
    return AudioSpan(source, offset, duration, int(channel) if channel else None)
