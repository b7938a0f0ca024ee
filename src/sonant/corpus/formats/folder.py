"""The files of a folder, and which recording each transcript or annotation belongs to.

Plain transcripts in a folder: a file for each recording, or lists of `name text` lines.

The recordings of a folder that have annotation files, cut into utterances.

A folder of recordings, each with a transcript or an annotation file beside it, or with none.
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
    applicable_selectors,
    check_tier_names_agree,
    choose_tiers,
    describe_tiers,
    format_tier_names,
    has_text,
    parse_selector,
)
from sonant.corpus.annotations.to_utterances import count_annotations, tiers_to_utterances
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats.base import (
    TRANSCRIPT_SUFFIXES,
    CorpusEntry,
    CorpusFormat,
    file_problem,
    has_suffix,
    is_audio_file,
    is_readme,
    is_transcript_file,
    split_first_word,
    suffix_after_recording,
    walk_files,
)
from sonant.corpus.formats.columns import strip_audio_suffix
from sonant.corpus.labels import GENERIC_FOLDERS
from sonant.corpus.options import Reading
from sonant.corpus.splits import find_split_folder, guess_role, look_like_splits, split_role
from sonant.corpus.utterance import Problem, TimedLabel, Utterance
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.text_files import read_lines


class RecordingIndex:
    """A folder's recordings, by name."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self._by_name: dict[str, list[Path]] = {}
        for file in files:
            self._by_name.setdefault(_recording_key(file.name), []).append(file)

    def find(self, name: str, near: Path) -> list[Path]:
        """The recordings of this name in the folder `near`; or else the only one that there is,
        or the only one in a folder of the same name, as when `txt/` lies beside `wav/`."""
        found = self._by_name.get(_recording_key(name), [])
        if beside := [file for file in found if file.parent == near]:
            return beside
        found = found if len(found) == 1 else [one for one in found if one.parent.name == near.name]
        return found if len(found) == 1 else []


def _recording_key(name: str) -> str:
    return unicodedata.normalize("NFC", strip_audio_suffix(name.rpartition("/")[2]))


NOT_PLAIN_REASON = (
    "holds times or markup, and so is not a plain transcript. Save only its words, or save it as "
    "a table with the header start,end,text."
)
_TIMED_LINE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s+(\d{1,15}(?:\.\d+)?)\s+(\S+)(\s+\S+)*")
_HTK_TICKS_PER_SECOND = 1e7  # To a second.
_MARKUP = re.compile(r'\s*+(?:<\?xml|\{\s*+"[^"\n]*+"\s*+:|\[\s*+\{\s*+")')
_TWO_TIMES = re.compile(
    r'(?:^|[\t,;| ])(?:"?\d++(?::\d\d)*+(?:[.,]\d++|(?<=:\d\d))"?[\t,;| ]){2}'
    r"|^\d++([\t,;|])\d{3,}+\1\S"
)


def has_times_or_markup(text: str) -> bool:
    """Whether this is XML, JSON or rows of times, all of which would be learned as speech."""
    lines = [line[:200] for line in text.split("\n", 5)[:5] if line]
    timed = sum(bool(_TWO_TIMES.search(line)) for line in lines)
    return bool(_MARKUP.match(text)) or timed >= max(len(lines) - 1, 2)


class TranscriptMatcher:
    """Gives whole recordings their text, and accounts for each transcript that is not used."""

    def __init__(
        self,
        whole: dict[Path, Utterance],
        audio: RecordingIndex,
        suffix: str | None,
        reading: Reading,
    ) -> None:
        """`whole` has the recordings that no annotation file cuts up, and is changed in place.
        With a `suffix`, only the files that end in it are transcripts."""
        self._utterances, self._audio, self._suffix = whole, audio, suffix
        self._encoding, self._is_version_1 = reading.encoding, isinstance(reading, ReadingV1)
        self._unreadable: set[Path] = set()
        """The recordings of the transcripts that could not be read."""
        self._has_sidecar: set[Path] = set()
        """The recordings that have a transcript beside them, which wins over any other."""

    def attach(self, files: list[Path]) -> Iterator[tuple[Path, Problem]]:
        """Read the transcripts among `files`, and yield each problem after its file."""
        texts = list(filter(is_transcript_file, files))
        if suffix := self._suffix:
            reason = f"only the files that end in {suffix} are taken as transcripts."
            for file in texts:
                if not has_suffix(file, suffix) and self._find_recordings(file.stem, file):
                    yield file, Problem("", str(file), reason, kind="skipped")
            texts = [file for file in files if has_suffix(file, suffix)]
        # Later ones win: a transcript beside its audio over one elsewhere, and .lab over .txt.
        beside = set(filter(self._is_sidecar, texts))
        texts.sort(key=lambda file: (file in beside, file.suffix.lower() == ".lab"))
        self._has_sidecar = {
            audio for file in beside for audio in self._find_recordings(self._stem(file), file)
        }
        for file in texts:
            yield from ((file, problem) for problem in self._read(file))
        for recording in () if self._is_version_1 else self._unreadable & self._utterances.keys():
            if self._utterances[recording].text is None:  # Its transcript's problem stands for it.
                del self._utterances[recording]

    def _stem(self, file: Path) -> str:
        return file.name[: -len(self._suffix)] if self._suffix else file.stem

    def _find_recordings(self, name: str, file: Path) -> list[Path]:
        return self._audio.find(name, file.parent)

    def _is_sidecar(self, file: Path) -> bool:
        return any(
            audio.parent == file.parent for audio in self._find_recordings(self._stem(file), file)
        )

    def _read(self, file: Path) -> Iterator[Problem]:
        """Give a file's text to the recording of its name, or each line to the one it names."""
        if not (recordings := self._find_recordings(self._stem(file), file)) and is_readme(file):
            return
        try:
            lines = list(read_lines(file, self._encoding))
        except SonantError as error:
            self._unreadable.update(recordings)
            yield file_problem(file, error)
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
        """Nothing says which of two parallel folders has the transcripts."""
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
        rows = [(where, *split_first_word(line)) for where, line in lines]
        found = [self._find_recordings(name, file) for _, name, _ in rows]
        if 2 * sum(map(bool, found)) < len(rows) or not any(text for _, _, text in rows):
            reason = "it has no audio of the same name. Add that, or remove it."
            if suffix := suffix_after_recording(
                file.name, lambda name: self._find_recordings(name, file)
            ):
                reason = (
                    "it has no audio of the same name. If it is the transcript of the recording "
                    f"that its name starts with, pass --transcript-suffix={shlex.quote(suffix)}."
                )
            yield Problem("", str(file), reason)
            return
        for (where, name, text), recordings in zip(rows, found, strict=True):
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
        if not (whole := [recording for recording in recordings if recording in self._utterances]):
            reason = "its recording has an annotation file, which is used instead."
            yield Problem("", where, reason, kind="skipped")
            return
        if (earlier := self._utterances[whole[0]]).text is not None:
            reason = "its recording has another transcript, which is used instead."
            yield Problem(earlier.id, earlier.where, reason, kind="skipped")
            if earlier.text.casefold() != text.casefold():
                reason = (
                    f"the transcript at {earlier.where} differs, and is not used. "
                    "Remove one of them, or choose with --transcript-suffix."
                )
                yield Problem(earlier.id, where, reason, kind="warning")
        timings = {"labels": timed} if timed else {}
        for recording in whole:
            utterance = self._utterances[recording]
            self._utterances[recording] = replace(
                utterance, text=text, where=where, timings=timings
            )


def _parse_timed_labels(lines: list[str]) -> tuple[TimedLabel, ...]:
    """Lines of `start end label`, in HTK's units or, with decimals, in seconds."""
    matches = [match for line in lines if (match := _TIMED_LINE.fullmatch(line))]
    if not matches or len(matches) < len(lines):
        return ()
    unit = 1 if any("." in match[2] for match in matches) else _HTK_TICKS_PER_SECOND
    timed = tuple(TimedLabel(float(row[1]) / unit, float(row[2]) / unit, row[3]) for row in matches)
    return timed if timed[-1].end >= 0.01 else ()  # Or it is a transcript such as `1 2 3`.


class AnnotatedRecordings:
    """A folder's annotation files, grouped by the recording that they describe."""

    def __init__(self, files: list[Path], audio: RecordingIndex, reading: Reading) -> None:
        self._reading = reading
        self._is_version_1 = isinstance(reading, ReadingV1)
        self._problems: list[tuple[Path, Problem]] = []
        self._files: dict[Path, list[Path]] = {}
        self._tiers: dict[Path, list[Tier]] = {}
        self._unused: dict[Path, str] = {}  # Recordings that go with another one, and why.
        linked = list(self._read_files(files, MediaFinder(audio.files)))
        chats = [annotation for file, annotation, _ in linked if file.suffix.lower() == ".cha"]
        drop_length_marks([tier for chat in chats for tier in chat.tiers if tier.is_transcript])
        beside = {
            (found.path, file.suffix.lower()): file
            for file, _, found in linked
            if found.path.parent == file.parent
        }
        annotations_in = Counter(file for file, _, _ in linked)
        links_to = Counter((found.path, file.suffix.lower()) for file, _, found in linked)
        for file, annotation, found in linked:
            # Recorders give the same names to the recordings of different sessions.
            if found.is_name_match_only and (
                owner := beside.get((found.path, file.suffix.lower()))
            ):
                reason = (
                    f"its recording is not beside it, and {found.path} has annotations of its "
                    f"own in {owner.name}. If it is the same recording, move this file there."
                )
                self._reject(file, annotation.tiers, reason)
                continue
            # A file that was begun as a copy of another may still link that one's recording.
            if found.unlinked_same_name and annotations_in[file] == 1 and not self._is_version_1:
                reason = (
                    f"it links {found.path.name}, although {found.unlinked_same_name.name} has its name. "  # noqa: E501
                    f"Correct the link, or if that is right, rename {file.name}."
                )
                if links_to[found.path, file.suffix.lower()] > 1:
                    self._reject(file, annotation.tiers, reason)
                    continue
                self._problems.append((file, Problem("", str(file), reason, kind="warning")))
            self._add(file, annotation, found)
        for path in filter(is_oral_annotation, audio.files if files else ()):
            self._unused[path] = "it is one of SayMore's oral annotations, not a source recording."
        in_corpus = set() if self._is_version_1 else set(audio.files) - self._tiers.keys()
        self._unused = {path: why for path, why in self._unused.items() if path in in_corpus}

    def __contains__(self, recording: Path) -> bool:
        """Whether `entries` accounts for this recording."""
        return recording in self._tiers or recording in self._unused

    def read_entries(
        self, root: Path, name_of: Callable[[Path], str]
    ) -> Iterator[tuple[Path, CorpusEntry]]:
        """Yield every utterance and problem, after the file that it comes from."""
        chosen, unused = self._select_tiers(root), dict(self._unused)
        uses: Counter[tuple[str, ...]] = Counter()
        for recording, tiers in self._tiers.items():
            file, name = self._files[recording][0], name_of(recording)
            uses[key := (name, *filter(split_role, file.parent.parts))] += 1
            if uses[key] > 1:  # As with a.wav and a.mp4. Each split has its own ids anyway.
                name = f"{name}.{uses[key]}"
            if any(map(has_text, chosen[recording])):
                for file, entry in tiers_to_utterances(
                    name, tiers, chosen[recording], self._reading
                ):
                    if unused and isinstance(entry, Utterance):
                        unused.pop(Path(str(entry.audio)), None)
                    yield file, entry
                listed = {tier.file for tier in tiers if count_annotations(tier)}
                listed |= {tier.file for tier in chosen[recording] if tier.segments}
                for file in self._files[recording]:
                    if file not in listed:
                        yield file, Problem("", str(file), "it has no text.", kind="skipped")
                continue
            for file in self._files[recording]:
                in_file = [tier for tier in tiers if tier.file == file]
                reason = "it has no text. Add some."
                if self._reading.tiers and (filled := list(filter(has_text, in_file))):
                    reason = (
                        f"it has no text in the chosen tiers, only in {format_tier_names(filled)}. "
                        "Add some, or choose another tier too."
                    )
                self._reject(file, in_file, reason, name)
        yield from self._problems
        for path, reason in unused.items():
            yield path, Problem(name_of(path), str(path), reason, kind="skipped")

    def _read_files(
        self, files: list[Path], finder: MediaFinder
    ) -> Iterator[tuple[Path, AnnotationDocument, LinkedMedia]]:
        for file in files:
            try:
                annotations = read_annotations(file, self._reading.encoding, self._is_version_1)
            except SonantError as error:
                self._problems.append((file, file_problem(file, error)))
                continue
            if not annotations:
                self._reject(file, [], "it has no text. Add some.")
            for annotation in annotations:
                self._problems += [(file, problem) for problem in annotation.problems]
                try:
                    yield file, annotation, finder.find(file, annotation.media)
                except SonantError as error:
                    self._reject(file, annotation.tiers, file_problem(file, error).reason)

    def _add(self, file: Path, annotation: AnnotationDocument, found: LinkedMedia) -> None:
        recordings = tuple(
            AudioSpan(FileSource(str(path)), offset - found.offset)
            for path, offset in ((found.path, found.offset), *found.microphones)
        )
        for tier in annotation.tiers:
            tier.recordings = recordings
        for tier in annotation.tiers if found.offset else ():
            tier.segments = [
                replace(segment, start=found.offset + segment.start, end=found.offset + segment.end)
                for segment in tier.segments
            ]
        if file not in (files := self._files.setdefault(found.path, [])):
            files.append(file)
        tiers = self._tiers.setdefault(found.path, [])
        if self._is_version_1:  # Those runs kept a second file's tiers apart.
            taken = {tier.name for tier in tiers}
            for tier in annotation.tiers:
                tier.name += f" ({file.name})" if tier.name in taken else ""
        tiers += annotation.tiers
        for path in found.alternatives:
            self._unused[path] = "another recording of the same event is used in its place."

    def _reject(self, file: Path, tiers: list[Tier], reason: str, name: str = "") -> None:
        count = max(sum(map(count_annotations, tiers)), 1)
        self._problems.append((file, Problem(name, str(file), reason, count=count)))

    def _select_tiers(self, root: Path) -> dict[Path, list[Tier]]:
        every_tier = [tier for tiers in self._tiers.values() for tier in tiers]
        wanted = applicable_selectors(every_tier, self._reading.tiers)
        if self._reading.tiers and not wanted:
            log.warning("--tier has no effect on %s.", root)
        chosen = {
            recording: choose_tiers(tiers, wanted, self._files[recording][0])
            for recording, tiers in self._tiers.items()
        }
        if not wanted:
            check_tier_names_agree([tier for tiers in chosen.values() for tier in tiers], root)
        filled = list(filter(has_text, every_tier))
        unmatched = [text for text in wanted if not any(map(parse_selector(text).matches, filled))]
        # If no file could be read, their problems say more than the option's would.
        if wanted and len(unmatched) == len(wanted) and (filled or not self._problems):
            raise SonantError(
                f"--tier {' --tier '.join(wanted)}: no file in {root} has text in such a tier."
                + (f" There are:{describe_tiers(filled)}" if filled else " Leave the option out.")
            )
        for text in unmatched if filled else ():
            log.warning(
                "--tier %s matches no tier with text in %s. If it is meant for another corpus, "
                'write "%s,in=FOLDER".',
                *(text, root, text),
            )
        return chosen


_SplitFinder = Callable[[tuple[str, ...]], str]


class FolderFormat(CorpusFormat, register=False):
    """Tried last, since nearly every corpus is also a folder with audio in it."""

    name = "folder"
    options = ("tiers", "transcript_suffix")

    def detect(self, path: Path) -> bool:
        if path.is_file():
            return is_audio_file(path) or detect_annotation_format(path) is not None
        return any(
            is_audio_file(file) or detect_annotation_format(file, False)
            for file in walk_files(path)
        )

    def read(self, path: Path, reading: Reading) -> Iterator[CorpusEntry]:
        root = path.parent if path.is_file() else path
        files = _with_sidecar_files(path, reading) if path.is_file() else list(walk_files(path))
        audio = RecordingIndex(list(filter(is_audio_file, files)))
        place = partial(
            _assign_split, root=root, split_of=_make_split_finder(root, audio.files, reading)
        )
        suffix = reading.transcript_suffix
        named = {file for file in files if has_suffix(file, suffix)} if suffix else set()
        if suffix and not named:
            log.warning(
                "--transcript-suffix has no effect on %s: no file ends in %s.", path, suffix
            )
        annotations = [
            file for file in files if detect_annotation_format(file, file == path or file in named)
        ]
        is_version_1 = isinstance(reading, ReadingV1)
        if not (annotations or named or is_version_1 or any(map(is_transcript_file, files))):
            # Beside other transcripts, such tables are more often measurements or exports.
            tables = (file for file in files if file.suffix.lower() in (".csv", ".tsv"))
            annotations = [
                x for x in tables if audio.find(x.stem, x.parent) and detect_annotation_format(x)
            ]
        annotated = AnnotatedRecordings(annotations, audio, reading)
        for file, entry in annotated.read_entries(root, partial(_utterance_id, root)):
            yield place(entry, file)

        whole = {
            file: Utterance(_utterance_id(root, file), AudioSpan.of(file), where=str(file))
            for file in audio.files
            if file not in annotated
        }
        read_already = set(annotations)
        others = [file for file in files if file not in read_already]
        transcripts = TranscriptMatcher(whole, audio, suffix if named else None, reading)
        for file, problem in transcripts.attach(others):
            yield place(replace(problem, id=problem.id or _utterance_id(root, file)), file)
        uses = Counter(_utterance_id(root, file) for file in audio.files)
        for file, utterance in whole.items():
            if uses[utterance.id] > 1:  # As with a.wav and a.mp3.
                utterance = replace(utterance, id=utterance.id + file.suffix)
            yield place(utterance, file)


def _with_sidecar_files(file: Path, reading: Reading) -> list[Path]:
    """A recording that is named alone still has its transcript."""
    others = sorted(file.parent.glob(f"{glob.escape(file.stem)}*")) if is_audio_file(file) else []
    suffixes = (*TRANSCRIPT_SUFFIXES, (reading.transcript_suffix or "").lower())
    ends = {other: other.name[len(file.stem) :].lower() for other in others if other != file}
    own = [
        other for other, end in ends.items() if end.removeprefix(file.suffix.lower()) in suffixes
    ]
    return [file, *filter(Path.is_file, own)]


def _utterance_id(root: Path, file: Path) -> str:
    relative = file.relative_to(root) if file.is_relative_to(root) else Path(file.name)
    is_known = has_audio_suffix(file.name) or is_transcript_file(file)
    return (relative.with_suffix("") if is_known else relative).as_posix()


def _parent_dirs(root: Path, file: Path) -> tuple[str, ...]:
    return file.relative_to(root).parts[:-1] if file.is_relative_to(root) else ()


def _make_split_finder(root: Path, recordings: list[Path], reading: Reading) -> _SplitFinder:
    """Folders that do not say what they are for, such as `tr` and `te`, are splits only if they
    look like splits together."""

    def telling(folders: tuple[str, ...]) -> list[str]:
        return [name for name in folders if name.lower() not in GENERIC_FOLDERS]

    one_in_each_folder = {file.parent: file for file in recordings}.values()
    paths = filter(None, (telling(_parent_dirs(root, file)) for file in one_in_each_folder))
    likely = {next(filter(guess_role, path), path[0]) for path in paths}
    if isinstance(reading, ReadingV1) or not look_like_splits(likely):
        likely = set()

    @cache
    def split_of(folders: tuple[str, ...]) -> str:
        named = find_split_folder(telling(folders), reading.splits)
        return named or next(filter(likely.__contains__, folders), "")

    return split_of


def _assign_split(
    entry: CorpusEntry, file: Path, root: Path, split_of: _SplitFinder
) -> CorpusEntry:
    """A folder called `train` or `test` is a split, and the others may name the speaker."""
    split = split_of(folders := _parent_dirs(root, file))
    if not isinstance(entry, Utterance):
        return replace(entry, split=split)
    if guess_role(split) and not split_role(split):
        folders = tuple(name for name in folders if name != split)
    return replace(entry, split=split, folders=folders)
