"""Published corpora: FLEURS, OpenSLR, Common Voice, TIMIT, LibriSpeech and CMU Sphinx (AN4)."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath

from sonant.audio.io import AudioSpan
from sonant.audio.sources import FileSource
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats import base
from sonant.corpus.formats.base import CorpusEntry, CorpusFormat, SearchDirs, search_dirs
from sonant.corpus.formats.manifest import ManifestFormat
from sonant.corpus.formats.tables import read_headerless_table
from sonant.corpus.options import Reading
from sonant.corpus.splits import split_role
from sonant.corpus.utterance import Problem, TimedLabel, Utterance
from sonant.utils.errors import SonantError
from sonant.utils.spreadsheets import CsvDialect
from sonant.utils.text_files import peek_text, read_lines

_FLEURS_COLUMNS = "id file_name raw_transcription transcription graphemes num_samples gender"
_FLEURS_ROW = re.compile(r"\s*\d+\t[^\t\n]+\.\w+\t([^\t\n]*\t){3}\d+\t[A-Za-z]*\s*(\n|$)")

_OPENSLR_TABLE = "utt_spk_text.tsv"
_OPENSLR_COLUMNS = ("file_name", "speaker", "text")

_CV_SPLITS = ("train", "dev", "test")
_CV_TABLES = (*_CV_SPLITS, "validated", "other", "invalidated")
"""Common Voice's tables of clips. The last three overlap the splits, or are doubtful."""
_CV_COMPANIONS = dict.fromkeys(("clip_durations.tsv", "reported.tsv", "*_sentences.tsv"), "") | {
    f"{name}.tsv": f"it is read only on request, as DATA:{name}." for name in _CV_TABLES
}
_SPONTANEOUS_TABLE = "ss-corpus-*.tsv"

_TIMIT_PHN_GLOBS = tuple(f"{folders}[!.]*.[pP][hH][nN]" for folders in ("", "*/", "*/*/"))
_TIMIT_SAMPLE_RATE = 16_000

_LIBRISPEECH_GLOBS = ("*.trans.txt", "*/*.trans.txt", "*/*/*.trans.txt")
"""The transcripts, from the folder of a chapter, a speaker or a subset."""

_SPHINX_LINE = re.compile(r"(.*?)(?:(?:^|(?<=[\s>]))\(([^()]*)\))?", re.DOTALL)
_SPHINX_MARKUP = re.compile(r"</?s>|<sil>|\+\+\S+\+\+|(?<=\S)\(\d+\)")
"""Sentence markers, silences, fillers, and the numbers of pronunciations, as in `word(2)`."""


class FleursFormat(CorpusFormat):
    """FLEURS: for each language, `train.tsv`, `dev.tsv` and `test.tsv` beside `audio/SPLIT/`.

    The transcript is the normalised `transcription`, on which the benchmark is scored.
    """

    name = "fleurs"
    options = ("columns",)

    def detect(self, path: Path) -> bool:
        is_tsv = path.suffix.lower() == ".tsv" and path.is_file()
        return is_tsv and bool(_FLEURS_ROW.match(peek_text(path)))

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        if isinstance(reading, ReadingV1):
            return ManifestFormat().read(path, reading)
        audio = path.parent / "audio"
        folders = search_dirs(audio / path.stem, path.parent / path.stem, audio, path.parent)
        headings = _FLEURS_COLUMNS.split()
        return read_headerless_table(path, headings, CsvDialect("\t"), lambda _: folders, reading)


class OpenSlrFormat(CorpusFormat):
    """OpenSLR's crowd-sourced corpora: `utt_spk_text.tsv` beside `data/AB/ABCDEF.flac`.

    A recording lies in the folder that is named after the first two characters of its id.
    """

    name = "openslr"
    options = ("columns",)

    def detect(self, path: Path) -> bool:
        return (path / _OPENSLR_TABLE).is_file() or (path.name == _OPENSLR_TABLE and path.is_file())

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        return {path / _OPENSLR_TABLE: path.name} if path.is_dir() else {path: ""}

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        if isinstance(reading, ReadingV1):
            return ManifestFormat().read(path, reading)
        # The table is also offered alone, and then lies above the folder that the archives make.
        roots = [path.parent / "data", *sorted(path.parent.glob("*/data"))]

        @cache
        def folders_for(prefix: str) -> SearchDirs:
            return search_dirs(*(root / prefix for root in roots), roots[0], path.parent)

        dialect = CsvDialect("\t", is_quoted=False)
        return read_headerless_table(
            path, _OPENSLR_COLUMNS, dialect, lambda name: folders_for(name[:2]), reading
        )


class CommonVoiceFormat(ManifestFormat):
    """Common Voice's scripted speech: a table for each split, and recordings in `clips/`."""

    name = "common-voice"
    companions = _CV_COMPANIONS

    def detect(self, path: Path) -> bool:
        tables = (path / f"{name}.tsv" for name in _CV_TABLES)
        return any("client_id" in peek_text(table)[:300] for table in tables if table.is_file())

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        present = [name for name in _CV_TABLES if (path / f"{name}.tsv").is_file()]
        names = [name for name in present if name in _CV_SPLITS] or present[:1]
        if split in present:
            names = [split]
        return {path / f"{name}.tsv": name for name in names}


class CommonVoiceSpontaneousFormat(ManifestFormat):
    """Common Voice's spontaneous speech: one table of answers, and recordings in `audios/`.

    Answers whose transcripts nobody has reviewed yet are in the split `unassigned`.
    """

    name = "common-voice-spontaneous"
    companions = dict.fromkeys(["*.qa-summary.json"], "")

    def detect(self, path: Path) -> bool:
        return bool(self._find_tables(path))

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        return dict.fromkeys(self._find_tables(path), "")

    def _find_tables(self, path: Path) -> list[Path]:
        if path.is_dir():
            return sorted(filter(Path.is_file, path.glob(_SPONTANEOUS_TABLE)))
        return [path] if path.match(_SPONTANEOUS_TABLE) else []

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        for entry in super().read(path, reading):
            entry = replace(entry, split=entry.split or "unassigned")
            if isinstance(entry, Utterance) and entry.text == "":
                yield entry.problem("nobody has transcribed it yet.", "skipped")
            else:
                yield entry
        # The recordings that listeners reported are in `audios/` too, but have no transcripts.
        reports = path.with_name(path.name.replace("ss-corpus-", "ss-reported-audios-", 1))
        if reports.is_file():
            for where, _ in list(read_lines(reports, reading.encoding))[1:]:
                yield Problem("", where, "a listener reported this recording.", kind="skipped")


class TimitFormat(CorpusFormat):
    """TIMIT: `DIALECT/SPEAKER/SENTENCE.WAV`, with its text and its word and phone alignments."""

    name = "timit"
    companions = dict.fromkeys(
        ["**/prompts.txt", "**/spkrinfo.txt", "**/spkrsent.txt", "**/timitdic.txt"], ""
    )

    def detect(self, path: Path) -> bool:
        return any(_glob_all(path, _TIMIT_PHN_GLOBS))

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        for file in sorted(_glob_all(path, _TIMIT_PHN_GLOBS)):
            speaker, sentence = file.parent.name, file.stem
            name, labels = f"{speaker}_{sentence}", {"speaker": speaker}
            try:
                suffixes = (".phn", ".wrd", ".txt")
                lines = [_read_timit_lines(file, suffix, reading) for suffix in suffixes]
                phones, words, text = map(_parse_timit_segments, lines)
            except SonantError as error:
                yield base.file_problem(file, error, name)
                continue
            except ValueError as error:
                yield Problem(name, *error.args)
                continue
            labels["phones"] = " ".join(phone.label for phone in phones)
            labels["sentence_type"] = sentence[:2].lower()
            if (dialect := file.parent.parent.name.lower()).startswith("dr"):
                labels["dialect"] = dialect
            audio = AudioSpan(FileSource(sentence, (str(file.parent),)))
            transcript = " ".join(segment.label for segment in text or words) or None
            timings = {"phones": phones, "words": words}
            yield Utterance(name, audio, transcript, labels, where=str(file), timings=timings)


def _glob_all(folder: Path, patterns: tuple[str, ...]) -> Iterator[Path]:
    return (file for pattern in patterns for file in folder.glob(pattern))


def _read_timit_lines(phn_file: Path, suffix: str, reading: Reading) -> list[tuple[str, str]]:
    """Read a sentence's file with this suffix, in lower or upper case, if there is one."""
    files = (phn_file.with_suffix(form) for form in (suffix, suffix.upper()))
    file = next(filter(Path.is_file, files), None)
    return list(read_lines(file, reading.encoding)) if file else []


def _parse_timit_segments(lines: list[tuple[str, str]]) -> tuple[TimedLabel, ...]:
    """Parse lines of `start end label`. A bad line raises `ValueError(where, reason)`."""
    segments = []
    for where, line in lines:
        fields = line.split(maxsplit=2)
        if len(fields) < 3 or not all(time.isdecimal() and len(time) < 15 for time in fields[:2]):
            raise ValueError(where, "write it as: start end label, with the times in samples.")
        start, end = (int(time) / _TIMIT_SAMPLE_RATE for time in fields[:2])
        segments.append(TimedLabel(start, end, fields[2]))
    return tuple(segments)


class LibriSpeechFormat(CorpusFormat):
    """LibriSpeech: `SPEAKER/CHAPTER/` folders of audio, each with one `.trans.txt`."""

    name = "librispeech"

    def detect(self, path: Path) -> bool:
        return any(_glob_all(path, _LIBRISPEECH_GLOBS))

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        for listing in sorted(_glob_all(path, _LIBRISPEECH_GLOBS)):
            if listing.name.startswith("."):
                continue
            for where, line in read_lines(listing, reading.encoding):
                name, text = base.split_first_word(line)
                labels = dict(zip(("speaker", "chapter"), name.split("-")[:-1], strict=False))
                audio = AudioSpan(FileSource(name, (str(listing.parent),)))
                yield Utterance(name, audio, text, labels, where=where)


class SphinxFormat(CorpusFormat):
    """CMU Sphinx: `etc/DB_SPLIT.fileids` beside `.transcription`, and audio under `wav/`."""

    name = "sphinx"

    def detect(self, path: Path) -> bool:
        return any(path.glob("etc/*.fileids"))

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        for listing in sorted(path.glob("etc/*.fileids")):
            yield from _read_sphinx_split(listing, path / "wav", reading.encoding)


def _read_sphinx_split(
    listing: Path, audio_folder: Path, encoding: str | None
) -> Iterator[CorpusEntry]:
    """Pair the recordings in a `.fileids` file with the lines of its `.transcription` file."""
    words = listing.stem.split("_")  # The corpus's name, then the split's.
    split_start = next((i for i in range(1, len(words)) if split_role(words[i])), -1)
    split = "_".join(words[split_start:])
    transcription = listing.with_suffix(".transcription")
    files = [(where, PurePosixPath(line)) for where, line in read_lines(listing, encoding)]
    raw_lines = read_lines(transcription, encoding) if transcription.exists() else ()
    lines = [(where, *_parse_sphinx_line(line)) for where, line in raw_lines]
    if not all(name for _, _, name in lines):
        if len(lines) != len(files):
            raise SonantError(
                f"{listing} has {len(files)} lines and {transcription} has {len(lines)}. "
                "Make them pair up, or end each transcript with its (id)."
            )
        pairs = zip(lines, files, strict=True)
        lines = [(where, text, name or file.name) for (where, text, name), (_, file) in pairs]
    # Pairing by id keeps one lost line from shifting every transcript after it.
    unpaired_lines: dict[str, list[tuple[str, str]]] = {}
    for where, text, name in lines:
        unpaired_lines.setdefault(name, []).append((where, text))
    names_are_unique = len({file.name for _, file in files}) == len(files)
    for where, file in files:
        name = file.name if names_are_unique else str(file)
        if not unpaired_lines.get(file.name):
            yield Problem(name, where, f"it has no line in {transcription.name}. Add one.", split)
            continue
        where, text = unpaired_lines[file.name].pop(0)
        labels = {"speaker": file.parent.name} if file.parent.name else {}
        audio = AudioSpan(FileSource(str(file), (str(audio_folder),)))
        yield Utterance(name, audio, text, labels, split, where)
    for name, unpaired in unpaired_lines.items():
        for where, text in unpaired:
            yield Problem(name, where, f"it has no line in {listing.name}. Add one.", split, text)


def _parse_sphinx_line(line: str) -> tuple[str, str]:
    """Return a transcript line's words, and its id or an empty string."""
    match = _SPHINX_LINE.fullmatch(line)
    assert match, "every part of the pattern is optional"
    return " ".join(_SPHINX_MARKUP.sub(" ", match[1]).split()), PurePosixPath(match[2] or "").name
