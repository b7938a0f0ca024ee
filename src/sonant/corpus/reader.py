"""`read_corpus`: from a `DATA` argument to its utterances, with every other entry accounted for.

`find_unread_files` completes the account, by listing the files in the corpus's folder that no
format read, and saying what each seems to be.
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
from sonant.utils.files import StrPath, parse_data_path
from sonant.utils.text_files import peek_text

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
_MAX_OPENED = 200  # If this many files with one suffix are all binary, the rest are not opened.
_LINES_SAMPLED = 20
_WORD_BREAK = re.compile(r"""[\s,;|:"'()\[\]{}<>/\\=]+""")


@dataclass(frozen=True)
class Corpus:
    """The utterances that were read from one source, and an account of the other entries."""

    source: str
    path: Path
    format: str
    splits: tuple[str, ...]
    """The names of all the splits at the source, including those that were not read."""
    utterances: list[Utterance]
    problems: list[Problem]
    """The entries that cannot be used until they are fixed."""
    parts: tuple[CorpusPart, ...]
    """The files and folders that were read."""
    skipped: list[Problem] = field(default_factory=list)
    """The entries that were left out on purpose."""
    warnings: list[Problem] = field(default_factory=list)
    """Warnings about entries that are used."""
    files_read: frozenset[str] = frozenset()
    """Every file that entries came from, in any split. `find_unread_files` lists the others."""

    @property
    def has_test_data(self) -> bool:
        """Whether any of the utterances is from a test split."""
        return "test" in map(split_role, {utterance.split for utterance in self.utterances})


def read_corpus(
    source: StrPath, role: SplitRole | None = None, reading: Reading | None = None
) -> Corpus:
    """Read the split that `source` names, as in `data:dev`, or else the splits that have `role`.

    No audio is decoded. Every entry at the source is counted in the corpus's `utterances`,
    `problems` or `skipped`.
    """
    path, requested = parse_data_path(source)
    reading = reading or Reading()
    is_v1 = isinstance(reading, ReadingV1)
    with _gc_disabled():
        layout = read_best_layout(path, requested, reading)
        if not layout:
            raise _no_corpus_error(source, path)
        formats = "+".join(dict.fromkeys(part.format.name for part in layout.parts))
        _warn_unused_options(source, formats, layout, reading)
        names = {entry.split for entry in layout.entries if isinstance(entry, Utterance)}
        splits = SplitResolver(path, names, reading.splits, layout.declares_splits, is_v1)
        for pattern in unmatched_patterns(names, reading.splits):
            log.warning("--split %s names no split of %s.", pattern, source)
        if not names or (not requested and _is_one_split(path, layout.parts, names)):
            role = None
        chosen = set(splits.choose(requested if names else None, role))
        utterances, problems = _partition_entries(layout.entries, splits, chosen, role, is_v1)
        utterances = infer_speakers(utterances, is_v1)
    if not utterances:
        reasons = sorted(problems, key=lambda problem: problem.kind)
        why = format_problems(reasons) or " It has no rows. Add one for each recording."
        raise SonantError(f"{source} has no usable utterances.{why}")
    if reading.where:
        utterances, problems = _apply_where(source, utterances, problems, reading.where)
    may_hide_splits = not (any(names) or is_v1 or "split" in reading.columns)
    if may_hide_splits and (label := find_split_label(utterances)):
        reason = (
            f"the label '{label}' seems to say which rows are for training. If so, pass "
            f"--column split={label}, or choose with --where. If not, pass --column split="
        )
        if role:
            raise SonantError(f"{source}: {reason}")
        problems.append(Problem("", os.fspath(source), reason, kind="warning"))
    return Corpus(
        source=os.fspath(source),
        path=path,
        format=formats,
        splits=tuple(sorted({splits.renamed.get(name, name) for name in names})),
        utterances=select_channels(utterances, reading),
        problems=[problem for problem in problems if problem.kind == "error"],
        parts=tuple(layout.parts),
        skipped=[problem for problem in problems if problem.kind == "skipped"],
        warnings=[problem for problem in problems if problem.kind == "warning"],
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
        is_used = any(name in part.format.options for part in layout.parts)
        if getattr(reading, name) and not is_used:
            log.warning("%s has no effect on %s, whose format is %s.", option, source, formats)


def _is_one_split(path: Path, parts: Sequence[CorpusPart], names: set[str]) -> bool:
    """Return whether the user named the file or folder of one split, which then serves any role."""
    first = parts[0]
    is_named = first.name in path.name or path == first.path
    return is_named and names == {first.name} == {part.name for part in parts}


def _partition_entries(
    entries: list[CorpusEntry],
    splits: SplitResolver,
    chosen: set[str],
    role: SplitRole | None,
    keep_duplicates: bool,
) -> tuple[list[Utterance], list[Problem]]:
    """Return the utterances of the chosen splits, and an account of all the other entries."""
    utterances: dict[str, Utterance] = {}
    problems: list[Problem] = []
    others: dict[str, list[CorpusEntry]] = {}
    for entry in entries:
        if entry.split not in chosen:
            others.setdefault(entry.split, []).append(entry)
        elif isinstance(entry, Problem):
            problems.append(entry)
        elif (first := utterances.setdefault(entry.id, entry)) is not entry:
            if not keep_duplicates and _is_duplicate(entry, first, splits):
                reason = f"it is also in the split '{first.split}', and is used once."
                problems.append(entry.problem(reason, "skipped"))
                continue
            if first.split != entry.split:  # Each split may count its ids from the start.
                entry = replace(entry, id=f"{entry.split}/{entry.id}")
                first = utterances.setdefault(entry.id, entry)
            if first is not entry:
                cure = "Change one, or to ignore a table's ids, pass --column id="
                reason = f"its id is a duplicate of that at {first.where}. {cure}"
                problems.append(entry.problem(reason))
    used = list(utterances.values())
    for name, left_out in others.items():
        problems += _unused_split_problems(name, left_out, splits, role)
    if len(chosen) > 1 and role is None:
        problems += _split_warnings(used, splits)
    if renamed := splits.renamed:
        for entry in list[CorpusEntry]([*used, *problems]):
            entry.split = renamed.get(entry.split, entry.split)
    return used, problems


def _is_duplicate(utterance: Utterance, first: Utterance, splits: SplitResolver) -> bool:
    """Return whether two splits of one role both list this utterance, as `train_10k` and `train`
    would."""
    role = splits.role(first.split)
    if first.split == utterance.split or not role or role != splits.role(utterance.split):
        return False
    is_same_audio = first.audio == utterance.audio or (
        replace(first.audio, source=utterance.audio.source) == utterance.audio
        and str(first.audio.source) == str(utterance.audio.source)
    )
    return is_same_audio and first.text == utterance.text


def _unused_split_problems(
    name: str, entries: list[CorpusEntry], splits: SplitResolver, role: SplitRole | None
) -> list[Problem]:
    """Account for the entries of a split that was not chosen.

    They are listed one by one if the user probably meant to use them, and otherwise as a whole.
    """
    problems = [entry for entry in entries if isinstance(entry, Problem)]
    num_utterances = len(entries) - len(problems)
    if not name:
        reason = "it is in no split. Give it one, or to train on it, pass --split 'train=*'."
    elif not num_utterances and (not role or split_role(name) in (None, role)):
        return problems
    elif role and splits.is_unclear(name) and guess_role(name) == role:
        reason = splits.explain_unclear(name)
    else:
        # Entries that the format skipped keep their own reasons, and are not counted again.
        count = num_utterances + sum(item.count for item in problems if item.kind == "error")
        whole = [splits.skipped_problem(name, entries[0].where, count)] if count else []
        return whole + [problem for problem in problems if problem.kind == "skipped"]
    return [entry.problem(reason) if isinstance(entry, Utterance) else entry for entry in entries]


def _split_warnings(utterances: list[Utterance], splits: SplitResolver) -> Iterator[Problem]:
    """Warn of splits that were read, but that training and scoring would leave out."""
    counts = Counter(utterance.split for utterance in utterances)
    first_where = {utterance.split: utterance.where for utterance in reversed(utterances)}
    for name, count in counts.items():
        if splits.is_unclear(name):
            reason = splits.explain_unclear(name)
        elif not name and any(map(splits.role, counts)):
            reason = (
                "it is in no split, so training leaves it out. Give it one, as the others have."
            )
        else:
            continue
        yield Problem("", first_where[name], reason, name, kind="warning", count=count)


def _apply_where(
    source: object, utterances: list[Utterance], problems: list[Problem], conditions: Sequence[str]
) -> tuple[list[Utterance], list[Problem]]:
    """Keep the utterances that meet the conditions of `--where`, and count the others."""
    try:
        kept = filter_utterances(utterances, conditions)
    except SonantError as error:
        raise type(error)(f"{source}: {error}") from None
    ids = {utterance.id for utterance in kept}
    dropped = {utterance.id for utterance in utterances} - ids
    problems = [
        replace(problem, text=None)  # Its labels are unknown, so it may not be scored.
        for problem in problems
        if problem.kind != "warning" or problem.id not in dropped
    ]
    if dropped:
        reason = f"these entries do not meet --where {' and '.join(conditions)}."
        problems.append(
            Problem("", str(source), reason, kept[0].split, kind="skipped", count=len(dropped))
        )
    return kept, problems


def select_channels(utterances: list[Utterance], reading: Reading) -> list[Utterance]:
    """Apply the `--channel` option, except to utterances whose corpus names their channel."""
    if reading.channel == "mix":
        return utterances
    channel_count = cache(lambda source: count_channels(AudioSpan(source)))
    selected = []
    for utt in utterances:
        if utt.audio.channel is not None:
            selected.append(utt)
        elif reading.channel != "each":
            selected.append(replace(utt, audio=replace(utt.audio, channel=int(reading.channel))))
        elif channel_count(utt.audio.source) == 1:
            selected.append(utt)
        else:
            for channel in range(channel_count(utt.audio.source)):
                audio = replace(utt.audio, channel=channel)
                selected.append(replace(utt, id=f"{utt.id}-{channel}", audio=audio))
    return selected


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pause the garbage collector. Reading makes no cycles, and looking takes half of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass
class UnreadFiles:
    """The files under a corpus that were not read, except READMEs, licences and binary files."""

    problems: list[Problem] = field(default_factory=list)
    """Files that seem to hold transcripts."""
    skipped: list[Problem] = field(default_factory=list)
    """Files that the corpus's format leaves out on purpose."""
    others: list[str] = field(default_factory=list)
    """Text files, documents and archives that name no recording."""


def find_unread_files(corpus: Corpus) -> UnreadFiles:
    """List the files in a corpus's folder that were not read, and that might hold transcripts."""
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
    parts = [part for part in corpus.parts if part.format.companions]
    num_opened: Counter[str] = Counter()
    is_text: dict[str, bool] = {}
    for file in files:
        suffix = os.path.splitext(file)[1].lower()
        if num_opened[suffix] >= _MAX_OPENED and not is_text[suffix]:
            continue  # Stored features or images, of which there may be millions.
        skip_reasons = (part.skip_reason(file) for part in parts)
        reason = next((why for why in skip_reasons if why is not None), None)
        if reason is not None:
            if reason:  # An empty reason means that the file holds no entries.
                unread.skipped.append(Problem("", file, reason, kind="skipped"))
            continue
        path = Path(file)
        is_readme = _README_OR_LICENSE.match(path.name) and _name_key(path.stem) not in recordings
        if is_readme or _SIDECARS.search(path.name) or not path.is_file():
            continue
        num_opened[suffix] += 1
        head = peek_text(path)
        if not head and suffix in _TEXT_SUFFIXES and path.stat().st_size:
            head = "?"  # Text in an encoding that the user has to name looks like a binary file.
        reason = _unread_reason(path, head, recordings, corpus.format)
        is_text[suffix] = is_text.get(suffix) or bool(head or reason)
        if reason:
            unread.problems.append(Problem("", file, reason))
        elif head.strip() or suffix in _DOCUMENT_SUFFIXES + _ARCHIVE_SUFFIXES:
            unread.others.append(file)
    return unread


def _name_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _unread_reason(file: Path, head: str, recordings: set[str], corpus_format: str) -> str | None:
    """Say why a file that seems to hold transcripts was not read, and what to do about it.

    `head` is the beginning of its text, and `recordings` has the `_name_key` of each recording.
    """

    def is_recording(name: str) -> bool:
        return _name_key(name.rpartition(".")[0] if has_audio_suffix(name) else name) in recordings

    extension = file.suffix.lower()
    suffix = suffix_after_recording(file.name, is_recording)
    if extension in _SPREADSHEET_SUFFIXES:
        return "sonant cannot read this kind of spreadsheet. Save it as .xlsx or CSV."
    if extension in _DOCUMENT_SUFFIXES:
        cure = "If it is the transcript, save it as plain text (.txt)."
        reason = f"it is named after a recording, but is a formatted document. {cure}"
        return reason if suffix else None
    option = f"--transcript-suffix{'=' if suffix and suffix[0] == '-' else ' '}"
    if detect_annotation_format(file):
        if corpus_format == "folder":
            cause = "it is an annotation file, but files with its suffix are read only on request"
            cure = f"To use such files, pass {option}{shlex.quote(extension or file.name)}."
            return f"{cause}. {cure}"
        return (
            f"it is an annotation file, but the folder is read in the format '{corpus_format}', "
            "which has none. To use it, name it as DATA too."
        )
    if suffix and head.strip() and not head.lstrip().startswith(("<?xml", "{")):
        if has_times_or_markup(head) and extension not in _UNSUPPORTED_SUFFIXES:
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
    if own_format := detect_format(file):
        return (
            f"it seems to be a corpus of its own, in the format '{own_format.name}'. "
            "To use it, name it as DATA."
        )
    if head.strip() and (suffix or extension in _UNSUPPORTED_SUFFIXES):
        return "it may hold a transcript, but was not read. Convert it, or move it elsewhere."
    lines = [line for line in head.split("\n") if line.strip()][:_LINES_SAMPLED]
    num_naming = sum(any(map(is_recording, _WORD_BREAK.split(line[:1000]))) for line in lines)
    if num_naming and 2 * num_naming >= len(lines):
        return (
            "it lists recordings, but is no part of the corpus. If it holds transcripts, "
            "save it as a table with the header file_name,text and name that as DATA."
        )
    return None
