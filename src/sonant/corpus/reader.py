"""From a `DATA` argument to its utterances.

The files in a corpus's folder that no reader took, and what each of them seems to be.
"""

import gc
import os
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from sonant.audio.io import AudioSpan, count_channels
from sonant.audio.sources import has_audio_suffix
from sonant.corpus.annotations.readers import detect_annotation_format
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.discovery import CorpusLayout, CorpusPart, detect_format, read_best_layout
from sonant.corpus.formats.base import CorpusEntry, suffix_after_recording, walk_dirs
from sonant.corpus.formats.folder import NOT_PLAIN_REASON, has_times_or_markup
from sonant.corpus.labels import filter_utterances, infer_speakers
from sonant.corpus.options import Reading
from sonant.corpus.splits import (
    SplitResolver,
    SplitRole,
    find_split_label,
    guess_role,
    split_role,
    unmatched_patterns,
)
from sonant.corpus.utterance import Problem, Utterance, format_problems
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import parse_data_path
from sonant.utils.text_files import peek_text

_DEFAULT_READING = Reading()


@dataclass(frozen=True)
class Corpus:
    """The utterances that were read from one source, and an account of the other entries."""

    source: str
    path: Path
    format: str
    splits: tuple[str, ...]
    """Every split at the source, whether or not it was picked."""
    utterances: list[Utterance]
    problems: list[Problem]
    """The entries that cannot be used until they are fixed."""
    parts: tuple[CorpusPart, ...]
    """The files and folders that were read."""
    skipped: list[Problem] = field(default_factory=list)
    """The entries that were left out on purpose."""
    warnings: list[Problem] = field(default_factory=list)
    """What deserves a look in the entries that are used."""
    files_read: frozenset[str] = frozenset()
    """Every file that the entries came from, in any split. `corpus.unread` lists the others."""

    @property
    def has_test_data(self) -> bool:
        return "test" in map(split_role, {utterance.split for utterance in self.utterances})


def read_corpus(
    source: str | os.PathLike[str],
    role: SplitRole | None = None,
    reading: Reading | None = None,
) -> Corpus:
    """Read the split that `source` names, or else the splits that suit `role`.

    Every entry at the source is counted in the corpus's `utterances`, `problems` or `skipped`.
    With a `ReadingV1`, the speakers, splits and format are those that a run of format version 1
    took, so that it can be resumed.
    """
    reading, (path, asked) = reading or _DEFAULT_READING, parse_data_path(source)
    as_version_1 = isinstance(reading, ReadingV1)
    with _gc_disabled():
        if not (layout := read_best_layout(path, asked, reading)):
            raise _no_corpus_error(source, path)
        formats = "+".join(dict.fromkeys(part.format.name for part in layout.parts))
        _warn_unused_options(source, formats, layout, reading)
        names = {entry.split for entry in layout.entries if isinstance(entry, Utterance)}
        splits = SplitResolver(path, names, reading.splits, layout.declares_splits, as_version_1)
        for pattern in unmatched_patterns(names, reading.splits):
            log.warning("--split %s names no split of %s.", pattern, source)
        if not names or (not asked and _is_one_split(path, layout.parts, names)):
            role = None
        chosen = splits.choose(asked if names else None, role)
        utterances, listed = _partition_entries(layout.entries, splits, chosen, role, as_version_1)
        utterances = infer_speakers(utterances, as_version_1)
    if not utterances:
        reasons = sorted(listed, key=lambda problem: problem.kind)
        why = format_problems(reasons) or " It has no rows. Add one for each recording."
        raise SonantError(f"{source} has no usable utterances.{why}")
    if reading.where:
        utterances, listed = _apply_where(source, utterances, listed, reading.where)
    may_hide_splits = not (any(names) or as_version_1 or "split" in reading.columns)
    if may_hide_splits and (label := find_split_label(utterances)):
        reason = (
            f"the label '{label}' seems to say which rows are for training. If so, pass "
            f"--column split={label}, or choose with --where. If not, pass --column split="
        )
        if role:
            raise SonantError(f"{source}: {reason}")
        listed.append(Problem("", os.fspath(source), reason, kind="warning"))
    return Corpus(
        source=os.fspath(source),
        path=path,
        format=formats,
        splits=tuple(sorted({splits.renamed.get(name, name) for name in names})),
        utterances=select_channels(utterances, reading),
        problems=[problem for problem in listed if problem.kind == "error"],
        parts=tuple(layout.parts),
        skipped=[problem for problem in listed if problem.kind == "skipped"],
        warnings=[problem for problem in listed if problem.kind == "warning"],
        files_read=frozenset(layout.files_read),
    )


def _no_corpus_error(source: object, path: Path) -> SonantError:
    if path.is_file() and not path.stat().st_size:
        return SonantError(f"{source} is empty. Check the path, or save it again.")
    return SonantError(
        f"{source} holds no audio, and is not in a corpus format that sonant knows. "
        "The simplest is a table with the header file_name,text and a row for each recording."
    )


def _warn_unused_options(
    source: object, formats: str, layout: CorpusLayout, reading: Reading
) -> None:
    options = {"tiers": "--tier", "columns": "--column", "transcript_suffix": "--transcript-suffix"}
    for name, option in options.items():
        if getattr(reading, name) and not any(name in x.format.options for x in layout.parts):
            log.warning("%s has no effect on %s, whose format is %s.", option, source, formats)


def _is_one_split(path: Path, parts: Sequence[CorpusPart], names: set[str]) -> bool:
    """Whether the user named the file or folder of one split, which then serves any role."""
    first = parts[0]
    is_named = first.name in path.name or path == first.path
    return is_named and names == {first.name} == {part.name for part in parts}


def _partition_entries(
    entries: list[CorpusEntry],
    splits: SplitResolver,
    chosen: Sequence[str],
    role: SplitRole | None,
    keep_copies: bool,
) -> tuple[list[Utterance], list[Problem]]:
    """Return the utterances of the chosen splits, and an account of all the other entries."""
    utterances: dict[str, Utterance] = {}
    listed: list[Problem] = []
    others: dict[str, list[CorpusEntry]] = {}
    wanted = set(chosen)
    for entry in entries:
        if entry.split not in wanted:
            others.setdefault(entry.split, []).append(entry)
        elif isinstance(entry, Problem):
            listed.append(entry)
        elif (first := utterances.setdefault(entry.id, entry)) is not entry:
            if not keep_copies and _is_duplicate(entry, first, splits):
                reason = f"it is also in the split '{first.split}', and is used once."
                listed.append(entry.problem(reason, "skipped"))
                continue
            if first.split != entry.split:  # Each split may count its ids from the start.
                entry = replace(entry, id=f"{entry.split}/{entry.id}")
                first = utterances.setdefault(entry.id, entry)
            if first is not entry:
                cure = "Change one, or to ignore a table's ids, pass --column id="
                reason = f"its id is a duplicate of that at {first.where}. {cure}"
                listed.append(entry.problem(reason))
    used = list(utterances.values())
    for name, left_out in others.items():
        listed += _unused_split_problems(name, left_out, splits, role)
    if len(wanted) > 1 and role is None:
        listed += _split_warnings(used, splits)
    if renamed := splits.renamed:
        for entry in list[CorpusEntry]([*used, *listed]):
            entry.split = renamed.get(entry.split, entry.split)
    return used, listed


def _is_duplicate(utterance: Utterance, first: Utterance, splits: SplitResolver) -> bool:
    """Whether two splits of one role overlap here, as `train_10k` is a part of `train`."""
    role = splits.role(first.split)
    if first.split == utterance.split or not role or role != splits.role(utterance.split):
        return False
    return first.text == utterance.text and (
        first.audio == utterance.audio
        or (
            replace(first.audio, source=utterance.audio.source) == utterance.audio
            and str(first.audio.source) == str(utterance.audio.source)
        )
    )


def _unused_split_problems(
    name: str, entries: list[CorpusEntry], splits: SplitResolver, role: SplitRole | None
) -> list[Problem]:
    """List the entries of a split that was not chosen: one by one if they were probably meant to
    be used, and otherwise as a whole."""
    if not name:
        reason = "it is in no split. Give it one, or to train on it, pass --split 'train=*'."
    elif not any(isinstance(x, Utterance) for x in entries) and (
        not role or split_role(name) in (None, role)
    ):
        return [entry for entry in entries if isinstance(entry, Problem)]
    elif role and splits.is_unclear(name) and guess_role(name) == role:
        reason = splits.explain_unclear(name)
    else:
        # What its reader skipped keeps its own reason, so the count is of would-be utterances.
        problems = [entry for entry in entries if isinstance(entry, Problem)]
        count = len(entries) - len(problems) + sum(x.count for x in problems if x.kind == "error")
        whole = [splits.skipped_problem(name, entries[0].where, count)] if count else []
        return whole + [problem for problem in problems if problem.kind == "skipped"]
    return [entry.problem(reason) if isinstance(entry, Utterance) else entry for entry in entries]


def _split_warnings(utterances: list[Utterance], splits: SplitResolver) -> Iterator[Problem]:
    """All of a corpus is read, but training and scoring would leave some of it out."""
    counts = Counter(utterance.split for utterance in utterances)
    places = {utterance.split: utterance.where for utterance in reversed(utterances)}
    for name, count in counts.items():
        if splits.is_unclear(name):
            reason = splits.explain_unclear(name)
        elif not name and any(map(splits.role, counts)):
            reason = (
                "it is in no split, so training leaves it out. Give it one, as the others have."
            )
        else:
            continue
        yield Problem("", places[name], reason, name, kind="warning", count=count)


def _apply_where(
    source: object, utterances: list[Utterance], listed: list[Problem], conditions: Sequence[str]
) -> tuple[list[Utterance], list[Problem]]:
    """Keep the utterances that meet the conditions of `--where`, and count the others."""
    try:
        kept = filter_utterances(utterances, conditions)
    except SonantError as error:
        raise type(error)(f"{source}: {error}") from None
    ids = {utterance.id for utterance in kept}
    dropped = {utterance.id for utterance in utterances} - ids
    listed = [
        replace(problem, text=None)  # Its labels are unknown, so it may not be scored.
        for problem in listed
        if problem.kind != "warning" or problem.id not in dropped
    ]
    if dropped:
        reason = f"these entries do not meet --where {' and '.join(conditions)}."
        listed.append(
            Problem("", str(source), reason, kept[0].split, kind="skipped", count=len(dropped))
        )
    return kept, listed


def select_channels(utterances: list[Utterance], reading: Reading) -> list[Utterance]:
    """An utterance whose corpus names its channel keeps that."""
    if reading.channel == "mix":
        return utterances
    count = cache(lambda source: count_channels(AudioSpan(source)))
    chosen = []
    for one in utterances:
        if one.audio.channel is not None:
            chosen.append(one)
        elif reading.channel != "each":
            chosen.append(replace(one, audio=replace(one.audio, channel=int(reading.channel))))
        elif (channels := count(one.audio.source)) == 1:
            chosen.append(one)
        else:
            for channel in range(channels):
                audio = replace(one.audio, channel=channel)
                chosen.append(replace(one, id=f"{one.id}-{channel}", audio=audio))
    return chosen


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """A listing makes no cycles, and searching it for them again and again is half its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_README_OR_LICENSE = re.compile(r"(?i)(readme|licen[cs]e|copying)(?![^\W\d_])|~\$")
# Preferences, catalogue records, checksums and backups, which programs leave beside recordings.
_SIDECARS = re.compile(
    r"(?i)(\.(pfsx?|meta|imdi|cmdi|session|person|sprj|md5|sha\d*|bak|ini|log|eaf\.\d+)|~)$"
)
_TEXT_SUFFIXES = (".txt", ".lab", ".csv", ".tsv")
_DOCUMENT_SUFFIXES = (".doc", ".docx", ".odt", ".rtf", ".pdf", ".pages")
_SPREADSHEET_SUFFIXES = (".xls", ".ods", ".numbers")
_ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar")
_UNSUPPORTED_SUFFIXES = (
    *(".ass", ".ssa", ".sbv", ".lrc", ".ttml", ".ctm", ".trn", ".mlf", ".phn", ".wrd", ".lab"),
    *(".exb", ".flk", ".fln", ".flextext", ".tbt", ".antx", ".xra", ".par", ".transcription"),
)
_MAX_OPENED = 200  # If so many files of one suffix are all binary, so are the rest.
_LINES_SAMPLED = 20
_WORD_BREAK = re.compile(r"""[\s,;|:"'()\[\]{}<>/\\=]+""")


@dataclass
class UnreadFiles:
    """Every file under a corpus that was not read, except READMEs, licences and binary files."""

    problems: list[Problem] = field(default_factory=list)
    """Files that seem to hold transcripts."""
    skipped: list[Problem] = field(default_factory=list)
    """Files that the corpus's format leaves out on purpose."""
    others: list[str] = field(default_factory=list)
    """Text files, documents and archives that name no recording."""


def find_unread_files(corpus: Corpus) -> UnreadFiles:
    unread = UnreadFiles()
    if not corpus.path.is_dir():
        return unread
    was_read = set(map(os.path.normpath, corpus.files_read))
    files, recordings = [], set()
    for folder, names in walk_dirs(corpus.path):
        for name in names:
            if has_audio_suffix(name):
                recordings.add(_name_key(name.rpartition(".")[0]))
            elif os.path.normpath(file := os.path.join(folder, name)) not in was_read:
                files.append(file)
    owners = [part for part in corpus.parts if part.format.companions]
    opened, is_text = Counter[str](), dict[str, bool]()
    for file in files:
        suffix = os.path.splitext(file)[1].lower()
        if opened[suffix] >= _MAX_OPENED and not is_text[suffix]:
            continue  # Stored features or images, of which there may be millions.
        explanations = (part.skip_reason(file) for part in owners)
        if (reason := next((why for why in explanations if why is not None), None)) is not None:
            unread.skipped += [Problem("", file, reason, kind="skipped")] * bool(reason)
            continue
        path = Path(file)
        is_paperwork = (
            _README_OR_LICENSE.match(path.name) and _name_key(path.stem) not in recordings
        )
        if is_paperwork or _SIDECARS.search(path.name) or not path.is_file():
            continue
        opened[suffix] += 1
        # A text file in an encoding that has to be named looks like a binary one.
        start = peek_text(path) or "?" * (suffix in _TEXT_SUFFIXES and path.stat().st_size > 0)
        reason = _unread_reason(path, start, recordings, corpus.format)
        is_text[suffix] = is_text.get(suffix) or bool(start or reason)
        if reason:
            unread.problems.append(Problem("", file, reason))
        elif start.strip() or suffix in _DOCUMENT_SUFFIXES + _ARCHIVE_SUFFIXES:
            unread.others.append(file)
    return unread


def _name_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _unread_reason(file: Path, start: str, recordings: set[str], corpus_format: str) -> str | None:
    """Why a file that seems to hold transcripts was not read, and what to do about it."""

    def is_recording(name: str) -> bool:
        return _name_key(name.rpartition(".")[0] if has_audio_suffix(name) else name) in recordings

    kind, suffix = file.suffix.lower(), suffix_after_recording(file.name, is_recording)
    if kind in _SPREADSHEET_SUFFIXES:
        return "sonant cannot read this kind of spreadsheet. Save it as .xlsx or CSV."
    if kind in _DOCUMENT_SUFFIXES:
        cure = "If it is the transcript, save it as plain text (.txt)."
        return f"it is named after a recording, but is a formatted document. {cure}" * bool(suffix)
    option = f"--transcript-suffix{'=' if suffix and suffix[0] == '-' else ' '}"
    if detect_annotation_format(file):
        if corpus_format == "folder":
            cause = "it is an annotation file, but files with its suffix are read only on request"
            return f"{cause}. To use such files, pass {option}{shlex.quote(kind or file.name)}."
        return (
            f"it is an annotation file, but the folder is read in the format '{corpus_format}', "
            "which has none. To use it, name it as DATA too."
        )
    if suffix and start.strip() and not start.lstrip().startswith(("<?xml", "{")):
        if has_times_or_markup(start) and kind not in _UNSUPPORTED_SUFFIXES:
            return f"it is named after a recording, but {NOT_PLAIN_REASON}"
        if corpus_format != "folder":
            return (
                f"it is named after a recording, but the folder is read in the format "
                f"'{corpus_format}'. Add its text to that corpus, or to read only such files, "
                f"pass {option}{shlex.quote(suffix)}."
            )
        return (
            "it is named after a recording. If such files are the transcripts, "
            f"pass {option}{shlex.quote(suffix)}."
        )
    if known := detect_format(file):
        return (
            f"it seems to be a corpus of its own, in the format '{known.name}'. "
            "To use it, name it as DATA."
        )
    if start.strip() and (suffix or kind in _UNSUPPORTED_SUFFIXES):
        return "it may hold a transcript, but was not read. Convert it, or move it elsewhere."
    lines = [line for line in start.split("\n") if line.strip()][:_LINES_SAMPLED]
    naming = sum(any(map(is_recording, _WORD_BREAK.split(line[:1000]))) for line in lines)
    if naming and 2 * naming >= len(lines):
        return (
            "it lists recordings, but is no part of the corpus. If it holds transcripts, "
            "save it as a table with the header file_name,text and name that as DATA."
        )
    return None
