"""A CSV, TSV or JSON Lines file with a row for each utterance, or a folder with one."""

from collections.abc import Iterator
from pathlib import Path

from sonant.audio.reading import AUDIO_SUFFIXES, AudioSpan
from sonant.corpus.formats.base import CorpusFormat, Entry, locate, parse_seconds, seconds_between
from sonant.corpus.formats.tables import delimited_rows, find_header, json_rows
from sonant.corpus.utterance import Problem, Utterance
from sonant.errors import SonantError
from sonant.files import read_text

# Each field's column names, best first. Any other column becomes a label.
COLUMNS = {
    "audio": (
        *("audio_filepath", "audio_filename", "audio_file", "audio_path", "file_name"),
        *("wav_filename", "filename", "file_path", "filepath", "path", "file", "audio", "wav"),
        "recording",
    ),
    "text": ("text", "transcription", "transcript", "sentence", "normalized_text", "wrd", "words"),
    "id": ("id", "utt_id", "utterance_id"),
    "speaker": ("speaker", "speaker_id", "spk_id", "client_id"),
    "split": ("split", "subset"),
    "offset": ("offset", "start", "start_time"),
    "end": ("end", "end_time"),
    "duration": ("duration",),
}
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")
_PEEK_BYTES = 1 << 16


class Manifest(CorpusFormat):
    name = "manifest"

    def detect(self, path: Path) -> bool:
        if not (file := _manifest_at(path)):
            return False
        try:
            with file.open("rb") as opened:
                # Dropping zero bytes makes a UTF-16 header legible too.
                start = opened.read(_PEEK_BYTES).replace(b"\0", b"").decode("ascii", "ignore")
        except OSError:
            return True  # Reading it will say what is wrong.
        if start.lstrip().startswith("{"):
            return any(f'"{name}"' in start.lower() for name in COLUMNS["audio"])
        return find_header(start.replace("\r", "\n"), _is_header) is not None

    def read(self, path: Path) -> Iterator[Entry]:
        file = _manifest_at(path) or path
        text = read_text(file)
        if text.lstrip().startswith("{"):
            rows = json_rows(file, text)
        elif header := find_header(text, _is_header):
            rows = delimited_rows(file, text, *header)
        else:
            raise SonantError(f"{file}:1: there is no header. Start with: file_name,text")
        folders = [file.parent, file.parent / "clips", file.parent / "wavs", Path.cwd()]
        for row in rows:
            yield row if isinstance(row, Problem) else _entry(*row, folders)


def _is_header(names: list[str]) -> bool:
    return any(name in COLUMNS["audio"] for name in names)


def _manifest_at(path: Path) -> Path | None:
    if path.is_file():
        return None if path.suffix.lower() in AUDIO_SUFFIXES else path
    named = (path / f"{stem}{suffix}" for stem in ("metadata", "manifest") for suffix in _SUFFIXES)
    return next((file for file in named if file.is_file()), None)


def _entry(where: str, cells: dict[str, str], folders: list[Path]) -> Entry:
    fields = {}
    for field, names in COLUMNS.items():
        if present := next((name for name in names if name in cells), None):
            fields[field] = cells.pop(present)
    file, split, text = fields.get("audio", ""), fields.get("split", ""), fields.get("text")
    name = fields.get("id") or _without_suffix(file.replace("\\", "/"))
    if not file:
        return Problem(name, where, "it names no audio file. Add one.", split, text)
    try:
        offset, duration = _times(fields)
    except ValueError as error:
        return Problem(name, where, str(error), split, text)
    if offset and not fields.get("id"):
        name += f"@{offset:.3f}"
    labels = {key: value for key, value in cells.items() if value}
    if fields.get("speaker"):
        labels["speaker"] = fields["speaker"]
    audio = AudioSpan(locate(file, folders), offset, duration)
    return Utterance(name, audio, text, labels, split, where)


def _without_suffix(file: str) -> str:
    stem, dot, suffix = file.rpartition(".")
    return stem if (dot + suffix).lower() in AUDIO_SUFFIXES else file


def _times(fields: dict[str, str]) -> tuple[float, float | None]:
    """Offset and duration. A duration with no offset describes the file, and is often stale."""
    if not fields.get("offset") and not fields.get("end"):
        return 0.0, None
    times = {
        field: parse_seconds(fields[field].replace(",", "."), field)
        for field in ("offset", "end", "duration")
        if fields.get(field)
    }
    offset = times.get("offset", 0.0)
    if "end" in times:
        return offset, seconds_between(offset, times["end"])
    if "duration" in times:
        seconds_between(offset, offset + times["duration"])
    return offset, times.get("duration")
