"""FLEURS: for each language, `train.tsv`, `dev.tsv` and `test.tsv` beside `audio/SPLIT/`.

OpenSLR's crowd-sourced corpora: `utt_spk_text.tsv` beside `data/AB/ABCDEF.flac`.

Common Voice: scripted speech in `clips/`, and spontaneous speech in `audios/`.

TIMIT: `DIALECT/SPEAKER/SENTENCE.WAV`, with its text and its word and phone segmentations.

LibriSpeech: `SPEAKER/CHAPTER/` folders of audio, each with one `.trans.txt`.

CMU Sphinx: `etc/DB_SPLIT.fileids` beside `.transcription`, and audio under `wav/`.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath

from sonant.audio.io import AudioSpan
from sonant.audio.sources import FileSource
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats.base import (
    CorpusEntry,
    CorpusFormat,
    SearchDirs,
    file_problem,
    search_dirs,
    split_first_word,
)
from sonant.corpus.formats.manifest import ManifestFormat
from sonant.corpus.formats.tables import read_headerless_table
from sonant.corpus.options import Reading
from sonant.corpus.splits import split_role
from sonant.corpus.utterance import Problem, TimedLabel, Utterance
from sonant.utils.errors import SonantError
from sonant.utils.spreadsheets import CsvDialect
from sonant.utils.text_files import peek_text, read_lines

_FLEURS_COLUMNS = (
    "id file_name raw_transcription transcription graphemes num_samples gender".split()
)
_FLEURS_ROW = re.compile(r"\s*\d+\t[^\t\n]+\.\w+\t([^\t\n]*\t){3}\d+\t[A-Za-z]*\s*(\n|$)")


class FleursFormat(CorpusFormat):
    """The transcript is the normalised `transcription`, on which the benchmark is scored."""

    name = "fleurs"
    options = ("columns",)

    def detect(self, path: Path) -> bool:
        return (
            path.suffix.lower() == ".tsv"
            and path.is_file()
            and bool(_FLEURS_ROW.match(peek_text(path)))
        )

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        if isinstance(reading, ReadingV1):
            return ManifestFormat().read(path, reading)
        audio = path.parent / "audio"
        folders = search_dirs(audio / path.stem, path.parent / path.stem, audio, path.parent)
        return read_headerless_table(
            path, _FLEURS_COLUMNS, CsvDialect("\t"), lambda _: folders, reading
        )


_OPENSLR_TABLE = "utt_spk_text.tsv"
_OPENSLR_COLUMNS = ("file_name", "speaker", "text")


class OpenSlrFormat(CorpusFormat):
    """A recording lies in the folder that is named for the first two characters of its id."""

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


_CV_SPLITS = ("train", "dev", "test")
_CV_EXTRA_SPLITS = (
    "validated",
    "other",
    "invalidated",
)  # These overlap the splits, or are doubtful.
_CV_COMPANIONS = dict.fromkeys(("clip_durations.tsv", "reported.tsv", "*_sentences.tsv"), "") | {
    f"{name}.tsv": f"it is read only on request, as DATA:{name}."
    for name in _CV_SPLITS + _CV_EXTRA_SPLITS
}
_SPONTANEOUS_TABLE = "ss-corpus-*.tsv"
_SPONTANEOUS_COMPANIONS = {"*.qa-summary.json": ""}


class CommonVoiceFormat(ManifestFormat):
    """The scripted corpus, which has a table for each split."""

    name = "common-voice"
    companions = _CV_COMPANIONS

    def detect(self, path: Path) -> bool:
        tables = (path / f"{name}.tsv" for name in _CV_SPLITS + _CV_EXTRA_SPLITS)
        return any("client_id" in peek_text(table)[:300] for table in tables if table.is_file())

    def parts(self, path: Path, split: str | None) -> dict[Path, str]:
        present = [
            name for name in _CV_SPLITS + _CV_EXTRA_SPLITS if (path / f"{name}.tsv").is_file()
        ]
        names = [name for name in present if name in _CV_SPLITS] or present[:1]
        if split in present:
            names = [split]
        return {path / f"{name}.tsv": name for name in names}


class CommonVoiceSpontaneousFormat(ManifestFormat):
    """Answers to questions, in one table. Those whose transcripts nobody has reviewed yet are
    in the split `unassigned`."""

    name = "common-voice-spontaneous"
    companions = _SPONTANEOUS_COMPANIONS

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


_TIMIT_PHN_GLOBS = tuple(f"{folders}[!.]*.[pP][hH][nN]" for folders in ("", "*/", "*/*/"))
_TIMIT_SAMPLE_RATE = 16_000


class TimitFormat(CorpusFormat):
    name = "timit"
    companions = dict.fromkeys(
        ["**/prompts.txt", "**/spkrinfo.txt", "**/spkrsent.txt", "**/timitdic.txt"], ""
    )

    def detect(self, path: Path) -> bool:
        return any(any(path.glob(pattern)) for pattern in _TIMIT_PHN_GLOBS)

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        for file in sorted(file for pattern in _TIMIT_PHN_GLOBS for file in path.glob(pattern)):
            speaker, sentence = file.parent.name, file.stem
            name, labels = f"{speaker}_{sentence}", {"speaker": speaker}
            try:
                lines = [
                    _read_timit_lines(file, suffix, reading) for suffix in (".phn", ".wrd", ".txt")
                ]
                phones, words, text = map(_parse_timit_segments, lines)
            except SonantError as error:
                yield file_problem(file, error, name)
                continue
            except ValueError as error:
                yield Problem(name, *error.args)
                continue
            labels["phones"] = " ".join(phone.label for phone in phones)
            labels["sentence_type"] = sentence[:2].lower()
            if (dialect := file.parent.parent.name.lower()).startswith("dr"):
                labels["dialect"] = dialect
            yield Utterance(
                name,
                AudioSpan(FileSource(sentence, (str(file.parent),))),
                " ".join(one.label for one in text or words) or None,
                labels,
                where=str(file),
                timings={"phones": phones, "words": words},
            )


def _read_timit_lines(beside: Path, suffix: str, reading: Reading) -> list[tuple[str, str]]:
    files = (beside.with_suffix(form) for form in (suffix, suffix.upper()))
    file = next(filter(Path.is_file, files), None)
    return list(read_lines(file, reading.encoding)) if file else []


def _parse_timit_segments(lines: list[tuple[str, str]]) -> tuple[TimedLabel, ...]:
    segments = []
    for where, line in lines:
        fields = line.split(maxsplit=2)
        if len(fields) < 3 or not all(one.isdecimal() and len(one) < 15 for one in fields[:2]):
            raise ValueError(where, "write it as: start end label, with the times in samples.")
        segments.append(
            TimedLabel(
                int(fields[0]) / _TIMIT_SAMPLE_RATE, int(fields[1]) / _TIMIT_SAMPLE_RATE, fields[2]
            )
        )
    return tuple(segments)


_LIBRISPEECH_GLOBS = (
    "*.trans.txt",
    "*/*.trans.txt",
    "*/*/*.trans.txt",
)  # A chapter, speaker or subset.


class LibriSpeechFormat(CorpusFormat):
    name = "librispeech"

    def detect(self, path: Path) -> bool:
        return any(any(path.glob(pattern)) for pattern in _LIBRISPEECH_GLOBS)

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        for listing in sorted(
            file for pattern in _LIBRISPEECH_GLOBS for file in path.glob(pattern)
        ):
            if listing.name.startswith("."):
                continue
            for where, line in read_lines(listing, reading.encoding):
                name, text = split_first_word(line)
                labels = dict(zip(("speaker", "chapter"), name.split("-")[:-1], strict=False))
                audio = AudioSpan(FileSource(name, (str(listing.parent),)))
                yield Utterance(name, audio, text, labels, where=where)


_SPHINX_LINE = re.compile(r"(.*?)(?:(?:^|(?<=[\s>]))\(([^()]*)\))?", re.DOTALL)
_SPHINX_MARKUP = re.compile(
    r"</?s>|<sil>|\+\+\S+\+\+|(?<=\S)\(\d+\)"
)  # Markers, fillers and `word(2)`.


class SphinxFormat(CorpusFormat):
    name = "sphinx"

    def detect(self, path: Path) -> bool:
        return any(path.glob("etc/*.fileids"))

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        for listing in sorted(path.glob("etc/*.fileids")):
            yield from _read_sphinx_split(listing, path / "wav", reading.encoding)


def _read_sphinx_split(
    listing: Path, audio_folder: Path, encoding: str | None
) -> Iterator[CorpusEntry]:
    words = listing.stem.split("_")  # The corpus's name, then the split's.
    split = "_".join(
        words[next((at for at, one in enumerate(words) if at and split_role(one)), -1) :]
    )
    transcription = listing.with_suffix(".transcription")
    files = [(where, PurePosixPath(line)) for where, line in read_lines(listing, encoding)]
    written = read_lines(transcription, encoding) if transcription.exists() else ()
    lines = [(where, *_parse_sphinx_line(line)) for where, line in written]
    if not all(name for _, _, name in lines):
        if len(lines) != len(files):
            raise SonantError(
                f"{listing} has {len(files)} lines and {transcription} has {len(lines)}. "
                "Make them pair up, or end each transcript with its (id)."
            )
        pairs = zip(lines, files, strict=True)
        lines = [(where, text, name or file.name) for (where, text, name), (_, file) in pairs]
    # Pairing by id keeps one lost line from shifting every transcript after it.
    waiting: dict[str, list[tuple[str, str]]] = {}
    for where, text, name in lines:
        waiting.setdefault(name, []).append((where, text))
    names_are_unique = len({file.name for _, file in files}) == len(files)
    for where, file in files:
        name = file.name if names_are_unique else str(file)
        if not waiting.get(file.name):
            yield Problem(name, where, f"it has no line in {transcription.name}. Add one.", split)
            continue
        where, text = waiting[file.name].pop(0)
        labels = {"speaker": file.parent.name} if file.parent.name else {}
        audio = AudioSpan(FileSource(str(file), (str(audio_folder),)))
        yield Utterance(name, audio, text, labels, split, where)
    for name, unpaired in waiting.items():
        for where, text in unpaired:
            yield Problem(name, where, f"it has no line in {listing.name}. Add one.", split, text)


def _parse_sphinx_line(line: str) -> tuple[str, str]:
    """A line's words, and its id if it has one."""
    match = _SPHINX_LINE.fullmatch(line)
    assert match, "every part of the pattern is optional"
    return " ".join(_SPHINX_MARKUP.sub(" ", match[1]).split()), PurePosixPath(match[2] or "").name
