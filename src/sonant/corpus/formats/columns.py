"""What a table's columns mean, and the utterance that a row describes."""

import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache

from sonant.audio.io import AudioSpan, measure_seconds
from sonant.audio.sources import AudioSource, FileSource, TextSource, has_audio_suffix
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats.base import (
    CorpusEntry,
    SearchDirs,
    checked_duration,
    find_stale_prefix,
    parse_audio_source,
    parse_seconds,
)
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Problem, Utterance
from sonant.utils.console import log
from sonant.utils.errors import SonantError, suggest
from sonant.utils.spreadsheets import SNIFF_ROWS
from sonant.utils.text_files import read_text

# Units as they end a heading's key. ELAN writes `ss.msec` and `hh:mm:ss.ms` for seconds.
_SECOND_UNITS = ("", "s", "sec", "seconds", "secs", "ssmsec", "hhmmssms")
_MS_UNITS = ("ms", "msec", "msecs", "millis", "milliseconds")


def _with_units(names: str) -> list[str]:
    return [name + unit for name in names.split() for unit in (*_SECOND_UNITS, *_MS_UNITS)]


# Each field's column names, best first, as `column_key` gives them. Any other column is a label.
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
SOURCE_TEXT_COLUMN = "sourcetext"
"""The input of a table that names no audio. Beside audio, it is a label."""
_AMBIGUOUS_TEXT_COLUMNS = COLUMN_NAMES["text"][
    :4
]  # No convention says which of these is the transcript.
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
# Columns that only repeat what the audio or the text says, and so are not kept as labels.
_DERIVED_COLUMNS = {
    "wav_filesize",
    "xlen",
    "xdim",
    "ylen",
    "ydim",
    "token_id",
    "prev_utt",
    _TEXT_PATH_COLUMN,
}
_NOT_TRANSCRIPTS = re.compile(
    "transl|gloss|english|note|comment|remark|gender|sex|^age$|accent|dialect|lang|locale|date"
)
_NUMERIC = re.compile(r"[\d\s.,:/%+-]*")
_SPAN_FIELDS = ("offset", "end", "duration", "channel")
_MAX_CACHED = 10_000


@lru_cache(maxsize=4096)
def column_key(heading: str) -> str:
    """`File Name`, `file_name` and `Start (s)` as `filename` and `start`."""
    return re.sub(r"\((s|secs?|seconds)\)|[\W_]", "", heading.casefold())


def label_name(heading: str) -> str:
    name = re.sub(r"[\s-]+", "_", heading.strip().lower())
    return _LABEL_ALIASES.get(name, name)


def is_audio_heading(heading: str) -> bool:
    """Whether it names the model's input, which may also be text."""
    return column_key(heading) in (*COLUMN_NAMES["audio"], SOURCE_TEXT_COLUMN) or heading.endswith(
        "_file_name"
    )


def is_transcript_heading(heading: str) -> bool:
    return bool(_LIKELY_TRANSCRIPTS.fullmatch(column_key(heading)))


def is_numeric(cell: str) -> bool:
    """Whether it is empty, or could be a number, a time or a date."""
    return bool(_NUMERIC.fullmatch(cell))


class _ColumnMapping:
    """Of one set of headings. All that can be is worked out here, and not for each row."""

    def __init__(self, fields: dict[str, str], labels: dict[str, str], composes: bool) -> None:
        self.fields, self.labels = fields, labels
        """The heading of each field, and of each label."""
        self._use_nfc = composes
        """Whether to compose accents, so that a speaker typed in two ways stays one speaker."""
        self.audio, self.text, self.id, self.split = (
            fields.get(field, "") for field in ("audio", "text", "id", "split")
        )
        self.is_text_input = column_key(self.audio) == SOURCE_TEXT_COLUMN
        self.span_columns = {field: fields[field] for field in _SPAN_FIELDS if fields.get(field)}
        self.is_whole_file = self.span_columns.keys() <= {"duration"}
        self._label_cache: dict[tuple[str, ...], Mapping[str, str]] = {}

    def parse_labels(self, cells: Mapping[str, str]) -> Mapping[str, str]:
        """Rows with the same labels share one mapping, which counts in a million of them."""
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
    """Reads the rows of one table."""

    def __init__(self, reading: Reading, folders: SearchDirs) -> None:
        self._reading, self._folders = reading, folders
        self._is_version_1 = isinstance(reading, ReadingV1)
        self._mappings: dict[tuple[str, ...], _ColumnMapping] = {}
        self._stale_prefix = ""
        """The start of the table's absolute paths, if its folder is no longer there."""
        self.inferred: dict[str, str] = {}
        """Fields that were told from the cells, for a table whose headings do not say."""

    def infer_columns(
        self, where: str, rows: Sequence[Mapping[str, str]], is_typed: bool = True
    ) -> dict[str, str]:
        """Decide, from the first rows, what the headings leave open; or ask. Returns the heading
        of each field. A table that a program wrote may well have labels and no transcript, so
        there a column with an unknown name raises no question."""
        headings = tuple(dict.fromkeys(heading for row in rows for heading in row))
        meaning = self._map_columns(where, headings, True)
        fields = meaning.fields
        spare = [heading for heading in meaning.labels.values() if heading not in fields.values()]
        cells = {heading: [row[heading] for row in rows if row.get(heading)] for heading in spare}
        filled = [heading for heading in spare if cells[heading]]
        numeric = [heading for heading in filled if all(map(is_numeric, cells[heading]))]
        has_start, has_end = bool(fields.get("offset")), bool({"end", "duration"} & fields.keys())
        lacks_start = fields.get("end") and "offset" not in fields
        if numeric and (lacks_start or (has_start and not has_end)):
            lacking, other = "end" if has_start else "offset", numeric[0]
            cure = f'--column "{lacking}={other}"'
            if has_start and column_key(other) in COLUMN_NAMES["offset"]:
                cure = f'--column "start={other}" --column "end={fields["offset"]}"'
            raise SonantError(
                f"{where}: only one end of each segment is named, and '{other}' may be the "
                f"other. Pass {cure}, or if not, --column {lacking}="
            )
        files = [file for row in rows[:SNIFF_ROWS] if (file := row.get(meaning.audio))]
        if not (meaning.is_text_input or self._is_version_1):
            if moved := find_stale_prefix(files, self._folders):
                log.info("%s: reading the files of %s from the table's folder.", where, moved)
                self._stale_prefix = moved
            if not fields.keys() & {"offset", "end"}:
                self._check_unnamed_times(where, rows, numeric, meaning.audio)
        if "text" not in fields and _TEXT_PATH_COLUMN not in headings:
            worded = [name for name in filled if name not in numeric or len(headings) == 2]
            examples = {heading: cells[heading][0] for heading in worded}
            if heading := self._find_text_column(where, examples, is_typed):
                fields["text"] = self.inferred["text"] = heading
                if len(headings) > 2 and not is_transcript_heading(heading):
                    log.warning(
                        "%s: took column %s as the transcript. %s", where, heading, _OVERRIDE_HINT
                    )
        return fields

    def _check_unnamed_times(
        self, where: str, rows: Sequence[Mapping[str, str]], numeric: list[str], audio: str
    ) -> None:
        """Two columns of numbers may be a start and an end in a language that sonant lacks."""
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
        return parse_audio_source(file.removeprefix(self._stale_prefix), self._folders)

    def _find_text_column(self, where: str, examples: dict[str, str], is_typed: bool) -> str | None:
        """The one column that can be the transcript, given a cell of each that holds words."""
        possible = [name for name in examples if not _NOT_TRANSCRIPTS.search(column_key(name))]
        possible = [name for name in possible if is_typed or is_transcript_heading(name)]
        if not possible:
            if examples:
                names = ", ".join(examples)
                log.warning("%s: took none of %s as a transcript. %s", where, names, _OVERRIDE_HINT)
            return None
        if len(possible) > 1:
            raise SonantError(
                f"{where}: the transcript could be in any of the columns {', '.join(possible)}. "
                "Say which with --column text=NAME, or pass --column text= if there is none."
            )
        [heading] = possible
        is_numbered = heading.isdecimal()  # The table has no header, so nothing says otherwise.
        if not (is_numbered or is_transcript_heading(heading) or self._is_version_1):
            raise SonantError(
                f"{where}: no column is named as a transcript, and '{heading}' (as in "
                f"'{examples[heading][:40]}') could be one or a label. If it is the transcript, "
                f'pass --column "text={heading}". If there is none, pass --column text='
            )
        return heading

    def _map_columns(self, where: str, headings: tuple[str, ...], is_first: bool) -> _ColumnMapping:
        by_key = {column_key(heading): heading for heading in reversed(headings)}
        fields = dict(self.inferred)
        for field, name in self._reading.columns.items():
            is_number = name.isdecimal() and 0 < int(name[:9]) <= len(headings)
            heading = by_key.get(column_key(name), headings[int(name) - 1] if is_number else None)
            if name and heading is None and is_first:
                raise SonantError(
                    f"{where}: there is no column '{name}'. {suggest(name, headings)}"
                )
            fields[field] = (heading or "") if name else ""
        # In FLEURS, however it is stored, all readings of a sentence have the same id.
        is_fleurs = by_key.keys() >= _FLEURS_KEYS and not self._is_version_1
        renamed = {by_key.pop("id"): "sentence_id"} if is_fleurs else {}
        rivals = [by_key[key] for key in _AMBIGUOUS_TEXT_COLUMNS if key in by_key]
        if len(rivals) > 1 and "text" not in fields:
            raise SonantError(
                f"{where}: either '{rivals[0]}' or '{rivals[1]}' could be the transcript. "
                f"Say which, as in: --column text={rivals[0]}"
            )
        is_placed = fields.keys() & {"offset", "end"} or self._is_version_1
        if by_key.keys() >= {"onset", "offset"} and not is_placed:  # An offset is then an end.
            fields |= {"offset": by_key["onset"], "end": by_key["offset"]}
        for field, keys in COLUMN_NAMES.items():
            free = (by_key[key] for key in keys if key in by_key)
            if heading := next((one for one in free if one not in fields.values()), None):
                fields.setdefault(field, heading)
        if inputs := list(filter(is_audio_heading, headings)):
            fields.setdefault(
                "audio", min(inputs, key=lambda one: column_key(one) == SOURCE_TEXT_COLUMN)
            )
        spare = [heading for heading in headings if heading not in fields.values()]
        labels = [(renamed.get(heading) or label_name(heading), heading) for heading in spare]
        if fields.get("speaker"):
            labels.append(("speaker", fields["speaker"]))
        derived = _DERIVED_COLUMNS | {"graphemes", "num_samples"} if is_fleurs else _DERIVED_COLUMNS
        kept = {label: heading for label, heading in labels if label and label not in derived}
        return _ColumnMapping(fields, kept, composes=not self._is_version_1)

    def parse_row(
        self,
        where: str,
        cells: Mapping[str, str],
        source: AudioSource | None = None,
        name: str = "",
        text: str | None = None,
    ) -> CorpusEntry:
        """`source`, `name` and `text` are for a table that holds its recordings itself."""
        if (meaning := self._mappings.get(headings := tuple(cells))) is None:
            meaning = self._map_columns(where, headings, is_first=not self._mappings)
            if len(self._mappings) < _MAX_CACHED:
                self._mappings[headings] = meaning
        file, split = cells.get(meaning.audio, ""), cells.get(meaning.split, "")
        text, own_name = cells.get(meaning.text) if text is None else text, cells.get(meaning.id)
        if meaning.is_text_input and not source:
            source, name = TextSource(file), re.sub(r".*[:/\\ ]", "", where)  # Its row's number.
        name = own_name or name or strip_audio_suffix(file.replace("\\", "/"))
        try:
            if not (file or source):
                raise ValueError("it names no audio file. Add one.")
            if text == "" and not source and self._is_not_audio(file):  # As in a row of totals.
                raise ValueError("it has no transcript, and names no recording. Remove the row.")
            if text is None and cells.get(_TEXT_PATH_COLUMN):
                text = self._read_text_file(cells[_TEXT_PATH_COLUMN])
            if source or meaning.is_whole_file:  # A stored recording has been cut already.
                audio = AudioSpan(source or self._audio_source(file))
            else:
                audio = _parse_span(self._audio_source(file), cells, meaning.span_columns)
                if not own_name:
                    name += f"@{audio.offset:.3f}" if audio.offset else ""
                    name += f"-{audio.channel}" if audio.channel is not None else ""
        except (ValueError, SonantError) as error:
            return Problem(name, where, str(error), split, text)
        return Utterance(name, audio, text, meaning.parse_labels(cells), split, where)

    def _is_not_audio(self, name: str) -> bool:
        source = self._audio_source(name)
        return isinstance(source, FileSource) and not has_audio_suffix(name) and not source.find()

    def _read_text_file(self, name: str) -> str:
        return " ".join(
            read_text(FileSource(name, self._folders).path, self._reading.encoding).split()
        )


def _infer_time_unit(spans: list[tuple[AudioSource, str, str]]) -> int | None:
    """The units in a second, 1 or 1000, if each pair of cells fits inside its recording."""
    try:
        times = [(parse_seconds(start, ""), parse_seconds(end, "")) for _, start, end in spans]
    except ValueError:
        return None
    is_constant = len(times) > 1 and len({end for _, end in times}) == 1
    if is_constant or any(start >= end for start, end in times):
        return None
    lengths = [measure_seconds(AudioSpan(source)) for source, _, _ in spans]
    ends = [end / (length + 0.5) for (_, end), length in zip(times, lengths, strict=True) if length]
    if not ends or max(ends) <= 1:
        return 1 if ends else None
    # A row's number or someone's age is too small to be a start in milliseconds.
    return 1000 if max(ends) <= 1000 and max(times)[0] >= 200 else None


def strip_audio_suffix(file: str) -> str:
    return file.rpartition(".")[0] if has_audio_suffix(file) else file


@lru_cache(maxsize=64)
def units_per_second(heading: str) -> int:
    is_seconds = re.search(r"(?i)(?<![a-z])ss\W?ms(ec)?\W*$", heading)
    return 1000 if column_key(heading).endswith(_MS_UNITS) and not is_seconds else 1


def _parse_span(
    source: AudioSource, cells: Mapping[str, str], placing: Mapping[str, str]
) -> AudioSpan:
    """A duration with no offset describes the whole file, and is often stale."""

    def seconds(field: str, what: str) -> float:
        heading = placing[field]
        return parse_seconds(cells[heading], what) / units_per_second(heading)

    start, end, length, channel = [cells.get(placing.get(field, "")) for field in _SPAN_FIELDS]
    # An empty start beside an end is a gap in the table. With no such column, it is 0.
    offset, duration = seconds("offset", "start") if start or (end and start == "") else 0.0, None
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
