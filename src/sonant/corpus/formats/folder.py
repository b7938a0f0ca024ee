"""The `folder` format: recordings with transcripts or annotation files beside them, or with none.

`FolderFormat.read` first gives the annotation files (ELAN, TextGrid, subtitles and others) to
`AnnotatedRecordings`, which cuts their recordings into utterances. Every other recording is one
utterance. `TranscriptMatcher` finds its text, in a file of the same name or in a list of
`name text` lines.
"""

import glob
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from sonant.audio.io import AudioSpan
from sonant.audio.sources import FileSource, has_audio_suffix
from sonant.corpus.annotations.chat_stm_trs import drop_length_marks
from sonant.corpus.annotations.elan import is_oral_annotation
from sonant.corpus.annotations.media import LinkedMedia, MediaFinder
from sonant.corpus.annotations.readers import detect_annotation_format, read_annotations
from sonant.corpus.annotations.tiers import (
    AnnotationDocument,
    Tier,
    choose_corpus_tiers,
    format_tier_names,
    has_text,
)
from sonant.corpus.annotations.to_utterances import count_annotations, tiers_to_utterances
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats import base
from sonant.corpus.formats.base import CorpusEntry, CorpusFormat, has_suffix, is_audio_file
from sonant.corpus.formats.columns import strip_audio_suffix
from sonant.corpus.labels import GENERIC_FOLDERS
from sonant.corpus.options import Reading
from sonant.corpus.splits import find_split_folder, guess_role, look_like_splits, split_role
from sonant.corpus.utterance import Problem, TimedLabel, Utterance
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.text_files import read_lines

NOT_PLAIN_REASON = (
    "holds times or markup, and so is not a plain transcript. Save only its words, or save it as "
    "a table with the header start,end,text."
)
_TIMED_LINE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s+(\d{1,15}(?:\.\d+)?)\s+(\S+)(\s+\S+)*")
_HTK_TICKS_PER_SECOND = 1e7
_MARKUP = re.compile(r'\s*+(?:<\?xml|\{\s*+"[^"\n]*+"\s*+:|\[\s*+\{\s*+")')
_TWO_TIMES = re.compile(
    r'(?:^|[\t,;| ])(?:"?\d++(?::\d\d)*+(?:[.,]\d++|(?<=:\d\d))"?[\t,;| ]){2}'
    r"|^\d++([\t,;|])\d{3,}+\1\S"
)
_SplitFinder = Callable[[tuple[str, ...]], str]
"""A function from the subfolders that a file lies in to its split."""


class RecordingIndex:
    """The recordings of a folder, indexed by their names without the suffix."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self._by_name = base.group_by(files, lambda file: _recording_key(file.name))

    def find(self, name: str, near: Path) -> list[Path]:
        """Return the recordings called `name` that belong to a transcript in the folder `near`.

        Those in `near` itself come first. Failing that, the match must be unique in the corpus, or
        among the folders with the same name as `near`, as for `txt/ana/` and `wav/ana/`.
        """
        matches = self._by_name.get(_recording_key(name), [])
        if beside := [file for file in matches if file.parent == near]:
            return beside
        if len(matches) > 1:
            matches = [file for file in matches if file.parent.name == near.name]
        return matches if len(matches) == 1 else []


def _recording_key(name: str) -> str:
    return unicodedata.normalize("NFC", strip_audio_suffix(name.rpartition("/")[2]))


def has_times_or_markup(text: str) -> bool:
    """Return whether a text is XML, JSON or rows of times, which would be learned as speech."""
    lines = [line[:200] for line in text.split("\n", 5)[:5] if line]
    num_timed = sum(bool(_TWO_TIMES.search(line)) for line in lines)
    return bool(_MARKUP.match(text)) or num_timed >= max(len(lines) - 1, 2)


class TranscriptMatcher:
    """Attaches plain transcripts to whole recordings, and accounts for those that are not used."""

    def __init__(
        self, whole: dict[Path, Utterance], audio: RecordingIndex, suffix: str, reading: Reading
    ) -> None:
        """`whole` has an utterance for each recording that no annotation file cuts up, and is
        changed in place. Given a `suffix`, only the files that end in it are transcripts."""
        self._utterances, self._audio, self._suffix = whole, audio, suffix
        self._encoding = reading.encoding
        self._is_version_1 = isinstance(reading, ReadingV1)
        self._unreadable: set[Path] = set()
        """The recordings whose transcripts could not be read."""
        self._has_sidecar: set[Path] = set()
        """The recordings that have a transcript beside them, which wins over any other."""

    def attach(self, files: list[Path]) -> Iterator[tuple[Path, Problem]]:
        """Read the transcripts among `files`, and yield each problem with the file that has it."""
        transcripts = list(filter(base.is_transcript_file, files))
        if suffix := self._suffix:
            reason = f"only the files that end in {suffix} are taken as transcripts."
            for file in transcripts:
                if not has_suffix(file, suffix) and self._audio.find(file.stem, file.parent):
                    yield file, Problem("", str(file), reason, kind="skipped")
            transcripts = [file for file in files if has_suffix(file, suffix)]
        # Later ones win: a transcript beside its audio over one elsewhere, and .lab over .txt.
        sidecars = set(filter(self._is_sidecar, transcripts))
        transcripts.sort(key=lambda file: (file in sidecars, file.suffix.lower() == ".lab"))
        self._has_sidecar = {audio for file in sidecars for audio in self._recordings_of(file)}
        for file in transcripts:
            yield from ((file, problem) for problem in self._read(file))
        if not self._is_version_1:
            for recording in self._unreadable & self._utterances.keys():
                if self._utterances[recording].text is None:
                    del self._utterances[recording]  # Its transcript's problem accounts for it.

    def _recordings_of(self, file: Path) -> list[Path]:
        """Return the recordings that have the same name as a transcript."""
        stem = file.name[: -len(self._suffix)] if self._suffix else file.stem
        return self._audio.find(stem, file.parent)

    def _is_sidecar(self, file: Path) -> bool:
        return any(audio.parent == file.parent for audio in self._recordings_of(file))

    def _read(self, file: Path) -> Iterator[Problem]:
        """Attach a file's text to the recording of the same name, or else read it as a list."""
        recordings = self._recordings_of(file)
        if not recordings and base.is_readme(file):
            return
        try:
            lines = list(read_lines(file, self._encoding))
        except SonantError as error:
            self._unreadable.update(recordings)
            yield base.file_problem(file, error)
            return
        if not recordings:
            yield from self._read_list(file, lines)
            return
        may_be_timed = file.suffix.lower() != ".txt"
        timed = _parse_timed_labels([line for _, line in lines]) if may_be_timed else ()
        text = " ".join([segment.label for segment in timed] or [line for _, line in lines])
        if self._is_version_1:
            yield from self._assign_text(recordings, text, str(file), timed)
        elif not timed and has_times_or_markup("\n".join(line for _, line in lines[:5])):
            self._unreadable.update(recordings)
            yield Problem("", str(file), f"it {NOT_PLAIN_REASON}")
        else:
            self._check_conflict(file, recordings, text)
            yield from self._assign_text(recordings, text, str(file), timed)

    def _check_conflict(self, file: Path, recordings: list[Path], text: str) -> None:
        """Raise an error if two parallel folders have different transcripts of one recording."""
        earlier = self._utterances.get(recordings[0])
        if not earlier or (earlier.text or text).casefold() == text.casefold():
            return
        if Path(earlier.where).name == file.name and recordings[0] not in self._has_sidecar:
            raise SonantError(
                f"{file} and {earlier.where} have different texts for one recording, and one may "
                "be a translation. Put the right ones beside their recordings, or move the other "
                "folder out of the corpus."
            )

    def _read_list(self, file: Path, lines: list[tuple[str, str]]) -> Iterator[Problem]:
        """Read a file of `name text` lines, if at least half of them name a recording."""
        rows = [(where, *base.split_first_word(line)) for where, line in lines]
        find_recordings = partial(self._audio.find, near=file.parent)
        matches = [find_recordings(name) for _, name, _ in rows]
        if 2 * sum(map(bool, matches)) < len(rows) or not any(text for _, _, text in rows):
            reason = "it has no audio of the same name. Add that, or remove it."
            if suffix := base.suffix_after_recording(file.name, find_recordings):
                reason = (
                    "it has no audio of the same name. If it is the transcript of the recording "
                    f"that its name starts with, pass --transcript-suffix={shlex.quote(suffix)}."
                )
            yield Problem("", str(file), reason)
            return
        for (where, name, text), recordings in zip(rows, matches, strict=True):
            if not recordings:
                yield Problem(name, where, "no one recording has this name. Check it.", text=text)
                continue
            for earlier in filter(None, map(self._utterances.get, recordings)):
                if earlier.text not in (None, text):
                    raise SonantError(
                        f"{where}: {name} has another text at {earlier.where}, and one may be a "
                        "translation. Move one file out of the folder."
                    )
            yield from self._assign_text(recordings, text, where)

    def _assign_text(
        self, recordings: list[Path], text: str, where: str, timed: tuple[TimedLabel, ...] = ()
    ) -> Iterator[Problem]:
        """Set the recordings' transcript, and account for any earlier one that it replaces."""
        uncut = [recording for recording in recordings if recording in self._utterances]
        if not uncut:
            reason = "its recording has an annotation file, which is used instead."
            yield Problem("", where, reason, kind="skipped")
            return
        earlier = self._utterances[uncut[0]]
        if earlier.text is not None:
            reason = "its recording has another transcript, which is used instead."
            yield Problem(earlier.id, earlier.where, reason, kind="skipped")
            if earlier.text.casefold() != text.casefold():
                reason = (
                    f"the transcript at {earlier.where} differs, and is not used. "
                    "Remove one of them, or choose with --transcript-suffix."
                )
                yield Problem(earlier.id, where, reason, kind="warning")
        timings = {"labels": timed} if timed else {}
        for recording in uncut:
            old = self._utterances[recording]
            self._utterances[recording] = replace(old, text=text, where=where, timings=timings)


def _parse_timed_labels(lines: list[str]) -> tuple[TimedLabel, ...]:
    """Parse lines of `start end label`, timed in HTK's ticks or, with decimals, in seconds.

    The result is empty unless every line has that form.
    """
    matches = [match for line in lines if (match := _TIMED_LINE.fullmatch(line))]
    if not matches or len(matches) < len(lines):
        return ()
    unit = 1 if any("." in match[2] for match in matches) else _HTK_TICKS_PER_SECOND
    timed = tuple(TimedLabel(float(row[1]) / unit, float(row[2]) / unit, row[3]) for row in matches)
    return timed if timed[-1].end >= 0.01 else ()  # Or it is a transcript such as `1 2 3`.


class AnnotatedRecordings:
    """The annotation files of a folder, grouped by the recording that they describe."""

    def __init__(self, files: list[Path], audio: RecordingIndex, reading: Reading) -> None:
        self._reading = reading
        self._is_version_1 = isinstance(reading, ReadingV1)
        self._problems: list[tuple[Path, Problem]] = []
        self._files: dict[Path, list[Path]] = {}  # The annotation files of each recording.
        self._tiers: dict[Path, list[Tier]] = {}  # The tiers of each recording.
        self._unused: dict[Path, str] = {}  # Recordings that go with another one, and why.
        linked = list(self._read_files(files, MediaFinder(audio.files)))
        chats = [document for file, document, _ in linked if file.suffix.lower() == ".cha"]
        drop_length_marks([tier for chat in chats for tier in chat.tiers if tier.is_transcript])
        self._add_documents(linked)
        if files:
            reason = "it is one of SayMore's oral annotations, not a source recording."
            self._unused |= dict.fromkeys(filter(is_oral_annotation, audio.files), reason)
        unannotated = set() if self._is_version_1 else set(audio.files) - self._tiers.keys()
        self._unused = {path: why for path, why in self._unused.items() if path in unannotated}

    def __contains__(self, recording: Path) -> bool:
        """Return whether `read_entries` accounts for this recording."""
        return recording in self._tiers or recording in self._unused

    def read_entries(self, root: Path) -> Iterator[tuple[Path, CorpusEntry]]:
        """Yield every utterance and problem, each with the file that it comes from."""
        has_problems = bool(self._problems)
        chosen_tiers = choose_corpus_tiers(self._tiers, self._reading.tiers, root, has_problems)
        unused = dict(self._unused)
        name_counts: Counter[tuple[str, ...]] = Counter()
        for recording, tiers in self._tiers.items():
            name, chosen = _utterance_id(root, recording), chosen_tiers[recording]
            key = (name, *filter(split_role, self._files[recording][0].parent.parts))
            name_counts[key] += 1
            if name_counts[key] > 1:  # As with a.wav and a.mp4. Each split has its own ids anyway.
                name = f"{name}.{name_counts[key]}"
            if not any(map(has_text, chosen)):
                self._reject_without_text(recording, name)
                continue
            for file, entry in tiers_to_utterances(name, tiers, chosen, self._reading):
                if unused and isinstance(entry, Utterance):
                    unused.pop(Path(str(entry.audio)), None)
                yield file, entry
            accounted_for = {tier.file for tier in tiers if count_annotations(tier)}
            accounted_for |= {tier.file for tier in chosen if tier.segments}
            for file in self._files[recording]:
                if file not in accounted_for:
                    yield file, Problem("", str(file), "it has no text.", kind="skipped")
        yield from self._problems
        for path, reason in unused.items():
            yield path, Problem(_utterance_id(root, path), str(path), reason, kind="skipped")

    def _read_files(
        self, files: list[Path], finder: MediaFinder
    ) -> Iterator[tuple[Path, AnnotationDocument, LinkedMedia]]:
        """Parse each annotation file, and find the recording of each document in it."""
        for file in files:
            try:
                documents = read_annotations(file, self._reading.encoding, self._is_version_1)
            except SonantError as error:
                self._problems.append((file, base.file_problem(file, error)))
                continue
            if not documents:
                self._reject(file, [], "it has no text. Add some.")
            for document in documents:
                self._problems += [(file, problem) for problem in document.problems]
                try:
                    yield file, document, finder.find(file, document.media)
                except SonantError as error:
                    self._reject(file, document.tiers, base.file_problem(file, error).reason)

    def _add_documents(self, linked: list[tuple[Path, AnnotationDocument, LinkedMedia]]) -> None:
        """Add each document to its recording, unless the link between them is in doubt."""
        # Files of different formats do not compete for a recording, so the keys have the suffix.
        sidecars = {
            (media.path, file.suffix.lower()): file
            for file, _, media in linked
            if media.path.parent == file.parent
        }
        num_documents = Counter(file for file, _, _ in linked)
        num_links = Counter((media.path, file.suffix.lower()) for file, _, media in linked)
        for file, document, media in linked:
            key = media.path, file.suffix.lower()
            # Recorders give the same names to the recordings of different sessions.
            if media.is_name_match_only and key in sidecars:
                reason = (
                    f"its recording is not beside it, and {media.path} has annotations of its own "
                    f"in {sidecars[key].name}. If it is the same recording, move this file there."
                )
                self._reject(file, document.tiers, reason)
                continue
            # A file that was begun as a copy of another may still link that one's recording.
            if media.unlinked_same_name and num_documents[file] == 1 and not self._is_version_1:
                reason = (
                    f"it links {media.path.name}, although {media.unlinked_same_name.name} has its "
                    f"name. Correct the link, or if that is right, rename {file.name}."
                )
                if num_links[key] > 1:
                    self._reject(file, document.tiers, reason)
                    continue
                self._problems.append((file, Problem("", str(file), reason, kind="warning")))
            self._add(file, document, media)

    def _add(self, file: Path, document: AnnotationDocument, media: LinkedMedia) -> None:
        """Add a document's tiers to its recording, shifted onto that recording's timeline."""
        recordings = tuple(
            AudioSpan(FileSource(str(path)), offset - media.offset)
            for path, offset in ((media.path, media.offset), *media.microphones)
        )
        for tier in document.tiers:
            tier.recordings = recordings
            if shift := media.offset:
                tier.segments = [
                    replace(segment, start=shift + segment.start, end=shift + segment.end)
                    for segment in tier.segments
                ]
        files = self._files.setdefault(media.path, [])
        if file not in files:
            files.append(file)
        tiers = self._tiers.setdefault(media.path, [])
        if self._is_version_1:  # Those runs kept a second file's tiers apart.
            taken = {tier.name for tier in tiers}
            for tier in document.tiers:
                tier.name += f" ({file.name})" if tier.name in taken else ""
        tiers += document.tiers
        for path in media.alternatives:
            self._unused[path] = "another recording of the same event is used in its place."

    def _reject(self, file: Path, tiers: list[Tier], reason: str, name: str = "") -> None:
        """Record one error that accounts for all the annotations on `tiers`."""
        count = max(sum(map(count_annotations, tiers)), 1)
        self._problems.append((file, Problem(name, str(file), reason, count=count)))

    def _reject_without_text(self, recording: Path, name: str) -> None:
        """Reject each file of a recording whose chosen tiers are all empty."""
        for file in self._files[recording]:
            tiers = [tier for tier in self._tiers[recording] if tier.file == file]
            reason = "it has no text. Add some."
            if self._reading.tiers and (with_text := list(filter(has_text, tiers))):
                reason = (
                    f"it has no text in the chosen tiers, only in {format_tier_names(with_text)}. "
                    "Add some, or choose another tier too."
                )
            self._reject(file, tiers, reason, name)


class FolderFormat(CorpusFormat, register=False):
    """A plain folder of recordings. It is tried last, since nearly every corpus is one as well."""

    name = "folder"
    options = ("tiers", "transcript_suffix")

    def detect(self, path: Path) -> bool:
        if path.is_file():
            return is_audio_file(path) or detect_annotation_format(path) is not None
        files = base.walk_files(path)
        return any(is_audio_file(file) or detect_annotation_format(file, False) for file in files)

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        root = path.parent if path.is_file() else path
        files = _with_sidecar_files(path, reading) if path.is_file() else [*base.walk_files(path)]
        audio = RecordingIndex(list(filter(is_audio_file, files)))
        split_of = _make_split_finder(root, audio.files, reading)
        with_split = partial(_assign_split, root=root, split_of=split_of)
        suffix = reading.transcript_suffix or ""
        suffixed = {file for file in files if suffix and has_suffix(file, suffix)}
        if suffix and not suffixed:
            message = "--transcript-suffix has no effect on %s: no file ends in %s."
            log.warning(message, path, suffix)
            suffix = ""

        # The files that the user pointed to are recognised by their content, whatever their names.
        named = {path, *suffixed}
        annotations = [file for file in files if detect_annotation_format(file, file in named)]
        has_transcripts = annotations or suffixed or any(map(base.is_transcript_file, files))
        # Beside other transcripts, tables named after recordings are more often measurements.
        if not has_transcripts and not isinstance(reading, ReadingV1):
            tables = (file for file in files if file.suffix.lower() in (".csv", ".tsv"))
            tables = (file for file in tables if audio.find(file.stem, file.parent))
            annotations = list(filter(detect_annotation_format, tables))
        annotated = AnnotatedRecordings(annotations, audio, reading)
        for file, entry in annotated.read_entries(root):
            yield with_split(entry, file)

        whole = {
            file: Utterance(_utterance_id(root, file), AudioSpan.of(file), where=str(file))
            for file in audio.files
            if file not in annotated
        }
        read_already = set(annotations)
        others = [file for file in files if file not in read_already]
        for file, problem in TranscriptMatcher(whole, audio, suffix, reading).attach(others):
            yield with_split(replace(problem, id=problem.id or _utterance_id(root, file)), file)
        id_counts = Counter(_utterance_id(root, file) for file in audio.files)
        for file, utterance in whole.items():
            if id_counts[utterance.id] > 1:  # As with a.wav and a.mp3.
                utterance = replace(utterance, id=utterance.id + file.suffix)
            yield with_split(utterance, file)


def _with_sidecar_files(file: Path, reading: Reading) -> list[Path]:
    """Return a file that was named alone, and if it is a recording, the transcripts beside it."""
    others = sorted(file.parent.glob(f"{glob.escape(file.stem)}*")) if is_audio_file(file) else []
    suffixes = (*base.TRANSCRIPT_SUFFIXES, (reading.transcript_suffix or "").lower())
    files = [file]
    for other in others:
        ending = other.name[len(file.stem) :].lower().removeprefix(file.suffix.lower())
        if other != file and ending in suffixes and other.is_file():
            files.append(other)
    return files


def _utterance_id(root: Path, file: Path) -> str:
    relative = file.relative_to(root) if file.is_relative_to(root) else Path(file.name)
    is_known = has_audio_suffix(file.name) or base.is_transcript_file(file)
    return (relative.with_suffix("") if is_known else relative).as_posix()


def _parent_dirs(root: Path, file: Path) -> tuple[str, ...]:
    return file.relative_to(root).parts[:-1] if file.is_relative_to(root) else ()


def _make_split_finder(root: Path, recordings: list[Path], reading: Reading) -> _SplitFinder:
    """Return a function that gives the split of a file from its subfolders.

    Folders with unconventional names, such as `tr` and `te`, are splits only if they look like
    splits together.
    """

    def informative(folders: tuple[str, ...]) -> list[str]:
        return [name for name in folders if name.lower() not in GENERIC_FOLDERS]

    one_in_each_folder = {file.parent: file for file in recordings}.values()
    paths = filter(None, (informative(_parent_dirs(root, file)) for file in one_in_each_folder))
    likely_splits = {next(filter(guess_role, path), path[0]) for path in paths}
    if isinstance(reading, ReadingV1) or not look_like_splits(likely_splits):
        likely_splits = set()

    @cache
    def split_of(folders: tuple[str, ...]) -> str:
        named = find_split_folder(informative(folders), reading.splits)
        return named or next(filter(likely_splits.__contains__, folders), "")

    return split_of


def _assign_split(
    entry: CorpusEntry, file: Path, root: Path, split_of: _SplitFinder
) -> CorpusEntry:
    """Set an entry's split from its file's subfolders, and keep them to name speakers later."""
    folders = _parent_dirs(root, file)
    split = split_of(folders)
    if not isinstance(entry, Utterance):
        return replace(entry, split=split)
    if guess_role(split) and not split_role(split):
        folders = tuple(name for name in folders if name != split)
    return replace(entry, split=split, folders=folders)
