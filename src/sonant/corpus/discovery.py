"""Detecting the format of the corpus at a path, and reading its files into entries.

A *part* is a file or folder that one format reads, and a *layout* is a list of parts that together
might be the corpus. A *stray* is a file that looks like a corpus but only happens to lie in the
folder. `find_layouts` proposes layouts, and `read_best_layout` chooses the one that explains most.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

from sonant.audio.sources import AudioSource, FileSource, has_audio_suffix
from sonant.corpus.annotations.readers import TIMED_TABLE, detect_annotation_format
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats import base
from sonant.corpus.formats.base import CorpusEntry, CorpusFormat, is_transcript_file, walk_files
from sonant.corpus.formats.folder import FolderFormat
from sonant.corpus.formats.manifest import ManifestFormat
from sonant.corpus.labels import GENERIC_FOLDERS
from sonant.corpus.options import Reading
from sonant.corpus.splits import (
    assigned_role,
    find_split_folder,
    guess_role,
    look_like_splits,
    split_role,
)
from sonant.corpus.utterance import Utterance
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import STAGING_DIR, expand_shard_range
from sonant.utils.text_files import track_files_read

_PLAIN_SPLIT = re.compile(r"(?i)[a-z]+([-_.]?(clean|other|set|\d+))*")
_MAX_SEARCH_DEPTH = 3  # How many folders down a corpus is looked for.
_MAX_TEXT_FILES = 20  # If a folder has more text files, they are transcripts and not lists.
_MIN_SURE_RECORDINGS = 20  # A file that transcribes this many recordings is no stray.
_MAX_COUNTED = 1000  # Recordings. Checking that every one exists would slow a large corpus.
_PATH_END = re.compile(r"[:,]| \(|$")  # What may follow the path in an entry's `where`.

_FormatByPath = dict[Path, CorpusFormat]
_EntriesByPart = dict["CorpusPart", list[CorpusEntry]]


@dataclass(frozen=True)
class CorpusPart:
    """A file or folder that one format reads."""

    path: Path
    format: CorpusFormat
    name: str
    """The name of its split, which applies unless its entries name their own."""

    def skip_reason(self, file: str) -> str | None:
        """Return why a file is not read, if it is one of the format's `companions`."""
        companions = self.format.companions
        if not companions:
            return None
        anywhere = f"**/{os.path.basename(file).lower()}"
        if anywhere in companions:
            return companions[anywhere]
        folder = os.path.join(self.path if self.path.is_dir() else self.path.parent, "")
        name = file.removeprefix(folder) if file.startswith(folder) else ""
        return next((companions[glob] for glob in companions if name and fnmatch(name, glob)), None)


@dataclass
class CorpusLayout:
    """One way to read a corpus, with the entries that it gave."""

    parts: list[CorpusPart]
    entries: list[CorpusEntry] = field(default_factory=list)
    files_read: set[str] = field(default_factory=set)
    declares_splits: bool = False
    """Whether the entries name their own splits, as a table's `split` column does."""
    error: SonantError | None = None
    """The reason why it could not be read, if it could not."""

    @property
    def is_bare_folder(self) -> bool:
        """Whether it is a plain folder of recordings, with any transcripts beside them."""
        return isinstance(self.parts[0].format, FolderFormat)


def detect_format(path: Path) -> CorpusFormat | None:
    """Return the first registered format that recognises a file or folder, if any does."""
    if not (path.is_file() or path.is_dir()):
        return None
    return next((fmt for fmt in CorpusFormat.registry if fmt.detect(path)), None)


def find_parts(path: Path, split: str | None, reading: Reading) -> list[CorpusPart]:
    """Return the parts of the likeliest layout, or none if there is no corpus at `path`."""
    return next(find_layouts(path, split, reading), [])


def find_layouts(path: Path, split: str | None, reading: Reading) -> Iterator[list[CorpusPart]]:
    """Yield each way in which `path` could be read, the likeliest first.

    Formats are detected from a few files, which may be strays, so a folder can have several
    layouts. Each is searched for only when the caller asks for it.
    """
    try:
        earlier: list[CorpusPart] = []
        for formats in _candidate_layouts(path, reading, earlier):
            parts = [
                CorpusPart(part, fmt, _split_name(name, part, path))
                for candidate, fmt in formats.items()
                for part, name in fmt.parts(candidate, split).items()
            ]
            earlier += parts
            yield parts
    except OSError as error:
        raise SonantError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _candidate_layouts(
    path: Path, reading: Reading, earlier: list[CorpusPart]
) -> Iterator[_FormatByPath]:
    """Yield the format of each path in each layout.

    The caller adds each layout's parts to `earlier`, so that no later layout uses them again.
    """
    shards = list(expand_shard_range(path))
    for shard in shards:
        if not shard.exists():
            raise SonantError(f"{shard} does not exist. Check the range in {path.name}.")
        if _is_unfinished(shard):
            raise SonantError(
                f"{shard} is incomplete: the command that writes it was stopped, or is still "
                "running. Wait for that command, or run it again."
            )
    if not path.is_dir():
        if formats := _detect_named_files(path, shards, reading):
            yield formats
        return
    plain_folder: _FormatByPath = {path: FolderFormat()}
    suffix = reading.transcript_suffix
    if suffix and any(base.has_suffix(file, suffix) for file in walk_files(path)):
        yield plain_folder
        return
    yield from ({path: fmt} for fmt in CorpusFormat.registry if fmt.detect(path))
    tried: set[Path] = set()
    while formats := _search_folder(path, tried, earlier):
        if plain_folder and not reading.columns and _may_be_strays(formats, path):
            yield plain_folder
            plain_folder = {}
        yield formats
        tried.update(formats)
    if plain_folder and FolderFormat().detect(path):
        yield plain_folder


def _detect_named_files(path: Path, shards: list[Path], reading: Reading) -> _FormatByPath:
    """Detect the format of a file that the user named, or of each shard in a range."""
    formats: _FormatByPath = {}
    for shard in shards:
        if not (shard.is_file() and detect_annotation_format(shard)):
            fmt = detect_format(shard)
            formats |= {shard: fmt} if fmt else _search_folder(shard, set(), [])
    if formats or not path.is_file():
        return formats
    # ELAN's export is a table too, and a table of segments may have a column of recordings.
    may_be_table = reading.columns or detect_annotation_format(path) is TIMED_TABLE
    if may_be_table and ManifestFormat().detect(path):
        return {path: ManifestFormat()}
    if FolderFormat().detect(path):
        return {path: FolderFormat()}
    return {path: ManifestFormat()} if "audio" in reading.columns else {}


def _is_unfinished(path: Path) -> bool:
    return os.path.isdir(path / STAGING_DIR)


def _split_name(name: str, part: Path, root: Path) -> str:
    """Return a part's split name: its own, or that of a folder above it that states a role."""
    folders = [folder.name for folder in part.parents if root in folder.parents]
    # The folder that the user named is a split if it is `test-clean`, but not `my_test_corpus`.
    is_split = root.is_dir() and split_role(root.name) and _PLAIN_SPLIT.fullmatch(root.name)
    if name == root.name and root.is_dir() and not is_split:
        name = ""
    fallback = root.name if is_split and not split_role(name) else name
    return next(filter(split_role, [name, *folders]), fallback)


def _may_be_strays(formats: _FormatByPath, root: Path) -> bool:
    """Return whether these are only loose files, among recordings with their own transcripts."""
    if not all(path.is_file() and not split_role(path.stem) for path in formats):
        return False
    return any(_is_transcription(file) and _has_recording(file) for file in walk_files(root))


def _is_transcription(file: Path) -> bool:
    return is_transcript_file(file) or bool(detect_annotation_format(file, False))


def _search_folder(root: Path, tried: set[Path], earlier: list[CorpusPart]) -> _FormatByPath:
    """Search breadth first for the files and folders under `root` that are in a known format."""
    taken = tried | {part.path for part in earlier}
    with_companions = [part for part in earlier if part.format.companions]
    formats: _FormatByPath = {}
    level = [root] if root.is_dir() else []
    for _ in range(_MAX_SEARCH_DEPTH):
        children = [child for folder in level for child in _possible_corpora(folder, not taken)]
        detected = {
            child: fmt
            for child in children
            if child not in taken
            and all(part.skip_reason(str(child)) is None for part in with_companions)
            and (fmt := detect_format(child))
        }
        level = [child for child in children if child.is_dir() and child not in detected]
        if formats:  # Below a corpus lie its working files, unless they are named as splits.
            detected = {
                p: detected[p] for p in detected if split_role(_split_name(p.name, p, root))
            }
        formats |= detected
    return formats


def _possible_corpora(folder: Path, is_first_search: bool) -> list[Path]:
    """List a folder's children that could be corpora. Recordings and their transcripts cannot."""
    if (folder / "run.json").exists():  # A run folder that was made inside the corpus.
        return []
    with os.scandir(folder) as entries:
        names = sorted(item.name for item in entries if not item.name.startswith((".", "~$", "__")))
    paths = [folder / name for name in names if not has_audio_suffix(name)]
    texts = [path for path in paths if path.suffix.lower() in (*base.TRANSCRIPT_SUFFIXES, ".json")]
    if len(texts) <= _MAX_TEXT_FILES:
        texts = [path for path in texts if _has_recording(path)]
    skipped = {*texts, *(path for path in paths if base.is_readme(path))}
    for path in filter(_is_unfinished, paths):
        if is_first_search:
            log.warning("Left out %s, because the command that writes it has not finished.", path)
        skipped.add(path)
    return [
        path for path in paths if path not in skipped and not detect_annotation_format(path, False)
    ]


def _has_recording(text: Path) -> bool:
    return has_audio_suffix(FileSource(text.stem, (str(text.parent),)).find() or "")


def read_best_layout(path: Path, split: str | None, reading: Reading) -> CorpusLayout | None:
    """Read the likeliest layout, unless it rests on a stray file.

    It is taken to do so if it transcribes few of the folder's recordings, and another layout
    transcribes more than twice as many. Other layouts are read only when there is that doubt.
    """
    best, best_count = None, 0
    for parts in find_layouts(path, split, reading):
        layout = _read_layout(parts, path, split, reading)
        if not path.is_dir() or isinstance(reading, ReadingV1):
            best = layout
            break
        count = _count_transcribed(layout)
        if (
            not best
            or (count > 2 * best_count and _may_replace(layout, count, best, path, reading))
            or (layout.is_bare_folder and not best_count and _is_nearly_empty(best, path))
        ):
            best, best_count = layout, count
            if _is_conclusive(layout, count, path):
                break
    if best and best.error:
        raise best.error
    return best


def _count_transcribed(layout: CorpusLayout) -> int:
    """Count the existing recordings to which a layout gives a transcript."""
    if layout.error and layout.is_bare_folder:  # It may only be waiting for --tier.
        return sum(map(_is_transcription, walk_files(layout.parts[0].path)))
    return _count_recordings(layout.entries, only_transcribed=True)


def _count_recordings(entries: Iterable[CorpusEntry], only_transcribed: bool) -> int:
    sources: set[AudioSource] = set()
    for entry in entries:
        if isinstance(entry, Utterance) and (entry.text or entry.timings or not only_transcribed):
            sources.add(entry.audio.source)
            if len(sources) == _MAX_COUNTED:
                break
    return sum(1 for source in sources if not isinstance(source, FileSource) or source.find())


def _is_conclusive(layout: CorpusLayout, count: int, root: Path) -> bool:
    """Return whether a layout that transcribes `count` recordings is surely the corpus."""
    if not layout.is_bare_folder:
        roles = {split_role(part.name) for part in layout.parts}
        has_train_and_held_out = "train" in roles and len(roles - {None}) > 1
        if count >= _MIN_SURE_RECORDINGS or (count and has_train_and_held_out):
            return True
        if count and layout.declares_splits:  # Another layout would train on its test rows.
            return True
    return count > 0 and _covers_half(count, root)


def _may_replace(
    rival: CorpusLayout, count: int, best: CorpusLayout, root: Path, reading: Reading
) -> bool:
    """Return whether `rival`, which transcribes more recordings, is not itself the stray."""
    if best.is_bare_folder or (rival.is_bare_folder and reading.tiers):
        return True
    if reading.columns and "columns" in best.parts[0].format.options and not best.error:
        return False
    # A corpus that cannot be read is still the corpus, and its error says what to do. It is taken
    # for something else, such as a catalogue, only if another format beside it transcribes most.
    if best.error and all(detect_format(part.path) for part in best.parts):
        first = rival.parts[0]
        is_beside = first.path == root or (first.path.parent == root and first.path.is_file())
        is_other = not isinstance(best.parts[0].format, type(first.format))
        return is_beside and is_other and _covers_half(count, root)
    return count > 1 or _covers_half(count, root)


def _is_nearly_empty(layout: CorpusLayout, root: Path) -> bool:
    """Return whether a layout is a stray among untranscribed recordings.

    A list whose paths are all wrong is not one: it has about as many entries as there are
    recordings. Nor is an empty `metadata.csv`, by which a corrections folder says that none of its
    recordings may be used.
    """
    if not layout.entries and layout.parts[0].path.name == "metadata.csv":
        return False
    if layout.error or _covers_half(len(layout.entries), root):
        return False
    return _count_recordings(layout.entries, only_transcribed=False) <= 1


def _covers_half(count: int, root: Path) -> bool:
    """Return whether `count` is at least half the number of recordings under `root`."""
    names = (name for _, names in base.walk_dirs(root) for name in names)
    recordings = filter(has_audio_suffix, names)
    return next(itertools.islice(recordings, 2 * count, None), None) is None


def _read_layout(
    parts: list[CorpusPart], root: Path, requested: str | None, reading: Reading
) -> CorpusLayout:
    """Read the entries of each part, and give them splits where the corpus implies any."""
    by_part: _EntriesByPart = {}
    errors: dict[CorpusPart, SonantError] = {}
    files: dict[CorpusPart, set[str]] = {}
    for part in parts:
        with track_files_read() as files[part]:
            try:
                by_part[part] = list(part.format.read(part.path, reading))
            except SonantError as error:
                errors[part] = error
    if root.is_dir() and not isinstance(reading, ReadingV1):
        for stray in _find_stray_parts(parts, by_part):
            by_part.pop(stray, None)
            errors.pop(stray, None)
            del files[stray]
    # A loose file that cannot be read is only reported. An unreadable split or shard is fatal.
    names = {part.name for part in by_part}
    for part, failure in errors.items():
        is_loose = part.path.parent == root and not (guess_role(part.name) or part.name in names)
        if not (by_part and is_loose and part.path.is_file()) or part.name == requested:
            return CorpusLayout(parts, error=failure)

    files_read = {str(part.path) for part in files}.union(*files.values())
    layout = CorpusLayout(list(by_part), files_read=files_read)
    for part, entries in by_part.items():
        if part.path.is_dir():
            _add_source_files(layout.files_read, (entry.where for entry in entries))
        if any(entry.split for entry in entries):
            layout.declares_splits |= any(isinstance(e, Utterance) and e.split for e in entries)
        elif len(names) > 1 or split_role(part.name) or part.name == requested:
            for entry in entries:
                entry.split = part.name
        elif splits := _splits_in_paths(entries, reading):
            for entry, split in zip(entries, splits, strict=True):
                entry.split = split
    layout.entries = _merge_entries(by_part, root)
    layout.entries += [base.file_problem(part.path, error) for part, error in errors.items()]
    return layout


def _find_stray_parts(parts: list[CorpusPart], by_part: _EntriesByPart) -> list[CorpusPart]:
    """Find the parts whose format transcribes no recording, while another format does."""
    if len({part.format.name for part in parts}) == 1:
        return []
    formats = {part.format.name for part in by_part if _count_recordings(by_part[part], True)}
    others = [part for part in parts if formats and part.format.name not in formats]
    return [part for part in others if not guess_role(part.name)]


def _add_source_files(files: set[str], locations: Iterable[str]) -> None:
    """Add the files that the entries' `where` name, for formats whose reading is not tracked."""
    for where in locations:
        if where not in files and where.rpartition(":")[0] not in files:
            paths = (where[: match.start()] for match in _PATH_END.finditer(where))
            files.add(next((path for path in paths if path in files or os.path.isfile(path)), ""))


def _splits_in_paths(entries: list[CorpusEntry], reading: Reading) -> list[str]:
    """Infer each entry's split from paths such as `train/a.wav` and `test/b.wav`, or return []."""
    splits, by_folder = [], dict[str, str]()
    for entry in entries:
        source = entry.audio.source if isinstance(entry, Utterance) else None
        name = source.name if isinstance(source, FileSource) and source.search_dirs else ""
        folder = "" if os.path.isabs(name) else name.replace("\\", "/").rpartition("/")[0]
        if folder not in by_folder:
            by_folder[folder] = _split_of_folder(folder, reading)
        splits.append(by_folder[folder])
        if source and not splits[-1]:
            return []
    names = set(splits) - {""}
    roles = {assigned_role(name, reading.splits) or split_role(name) for name in names}
    are_splits = look_like_splits(names) if None in roles else len(roles) > 1
    return splits if are_splits else []


def _split_of_folder(folder: str, reading: Reading) -> str:
    names = [name for name in folder.split("/") if name and name.lower() not in GENERIC_FOLDERS]
    likely = () if isinstance(reading, ReadingV1) else filter(guess_role, names)
    return find_split_folder(names, reading.splits) or next(iter(likely), "")


def _merge_entries(by_part: _EntriesByPart, root: Path) -> list[CorpusEntry]:
    """Join the parts' entries. An id that recurs in another folder is prefixed with that folder."""
    if len({part.path.parent for part in by_part}) > 1:
        taken: dict[tuple[str, str], Path] = {}
        for part, entries in by_part.items():
            folder = part.path if part.path.is_dir() else part.path.parent
            for i, entry in enumerate(entries):
                if entry.id and taken.setdefault((entry.split, entry.id), folder) != folder:
                    entries[i] = replace(entry, id=f"{os.path.relpath(folder, root)}/{entry.id}")
    return list(itertools.chain.from_iterable(by_part.values()))
