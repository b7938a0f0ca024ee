"""Finding the corpus at a path: its formats, and the files and folders to read.

Reading a corpus's files into entries, in the layout that best explains what is in its folder.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

from sonant.audio.sources import AudioSource, FileSource, has_audio_suffix
from sonant.corpus.annotations.readers import detect_annotation_format
from sonant.corpus.annotations.timed_tables import TIMED_TABLE
from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.formats.base import (
    TRANSCRIPT_SUFFIXES,
    CorpusEntry,
    CorpusFormat,
    file_problem,
    has_suffix,
    is_readme,
    is_transcript_file,
    walk_dirs,
    walk_files,
)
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
_MAX_TEXT_FILES = 20  # More than this in a folder are transcripts, not lists.

_FormatByPath = dict[Path, CorpusFormat]


@dataclass(frozen=True)
class CorpusPart:
    """A file or folder that one format reads."""

    path: Path
    format: CorpusFormat
    name: str
    """The split that it is, unless its entries say."""

    def skip_reason(self, file: str) -> str | None:
        """If the file is one of its format's `companions`, the reason why it is not read."""
        if not self.format.companions:
            return None
        if (anywhere := f"**/{os.path.basename(file).lower()}") in self.format.companions:
            return self.format.companions[anywhere]
        folder = os.path.join(self.path if self.path.is_dir() else self.path.parent, "")
        name = file.removeprefix(folder) if file.startswith(folder) else ""
        reasons = self.format.companions.items()
        return next((why for pattern, why in reasons if name and fnmatch(name, pattern)), None)


def find_parts(path: Path, split: str | None, reading: Reading) -> list[CorpusPart]:
    """The parts of the likeliest layout, or none if there is no corpus at `path`."""
    return next(find_layouts(path, split, reading), [])


def find_layouts(path: Path, split: str | None, reading: Reading) -> Iterator[list[CorpusPart]]:
    """Each way in which `path` could be read, the likeliest first.

    A format is told by a few files, which may be strays, so a folder can have several layouts.
    Each is looked for only when it is asked for.
    """
    try:
        earlier: list[CorpusPart] = []
        for found in _candidate_layouts(path, reading, earlier):
            parts = [
                CorpusPart(part, corpus_format, _split_name(name, part, path))
                for place, corpus_format in found.items()
                for part, name in corpus_format.parts(place, split).items()
            ]
            earlier += parts
            yield parts
    except OSError as error:
        raise SonantError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _candidate_layouts(
    path: Path, reading: Reading, earlier: list[CorpusPart]
) -> Iterator[_FormatByPath]:
    """The caller adds to `earlier` the parts of each candidate, which no later one may use."""
    places = list(expand_shard_range(path))
    for place in places:
        if not place.exists():
            raise SonantError(f"{place} does not exist. Check the range in {path.name}.")
        if _is_unfinished(place):
            raise SonantError(
                f"{place} is incomplete: the command that writes it was stopped, or is still "
                "running. Wait for that command, or run it again."
            )
    if not path.is_dir():
        if found := _detect_named_files(path, places, reading):
            yield found
        return
    bare: _FormatByPath = {path: FolderFormat()}
    suffix = reading.transcript_suffix
    if suffix and any(has_suffix(file, suffix) for file in walk_files(path)):
        yield bare
        return
    yield from ({path: known} for known in CorpusFormat.registry if known.detect(path))
    tried: set[Path] = set()
    while found := _search_folder(path, tried, earlier):
        if bare and not reading.columns and _may_be_strays(found, path):
            yield bare
            bare = {}
        yield found
        tried.update(found)
    if bare and FolderFormat().detect(path):
        yield bare


def _detect_named_files(path: Path, places: list[Path], reading: Reading) -> _FormatByPath:
    """The format of a file that the user named, or of each file or folder of a range."""
    found: _FormatByPath = {}
    for place in places:
        if not (place.is_file() and detect_annotation_format(place)):
            known = detect_format(place)
            found |= {place: known} if known else _search_folder(place, set(), [])
    if found or not path.is_file():
        return found
    # ELAN's export is a table too, and a table of segments may have a column of recordings.
    if (
        reading.columns or detect_annotation_format(path) is TIMED_TABLE
    ) and ManifestFormat().detect(path):
        return {path: ManifestFormat()}
    if FolderFormat().detect(path):
        return {path: FolderFormat()}
    return {path: ManifestFormat()} if "audio" in reading.columns else {}


def _is_unfinished(path: Path) -> bool:
    return os.path.isdir(path / STAGING_DIR)


def _split_name(name: str, part: Path, root: Path) -> str:
    """A part that is not named like a split may lie in a folder that is."""
    folders = [folder.name for folder in part.parents if root in folder.parents]
    # The folder that the user named is a split if it is `test-clean`, but not `my_test_corpus`.
    is_split = root.is_dir() and split_role(root.name) and _PLAIN_SPLIT.fullmatch(root.name)
    if name == root.name and root.is_dir() and not is_split:
        name = ""
    return next(
        filter(split_role, [name, *folders]),
        root.name if is_split and not split_role(name) else name,
    )


def _may_be_strays(found: _FormatByPath, root: Path) -> bool:
    """Whether these are only loose files, among recordings that have their own transcripts."""
    if not all(place.is_file() and not split_role(place.stem) for place in found):
        return False
    return any(
        (is_transcript_file(file) or detect_annotation_format(file, False)) and _has_recording(file)
        for file in walk_files(root)
    )


def _search_folder(root: Path, tried: set[Path], earlier: list[CorpusPart]) -> _FormatByPath:
    """The nearest files and folders inside `root` that are in a known format."""
    taken = tried | {part.path for part in earlier}
    owners = [part for part in earlier if part.format.companions]
    found: _FormatByPath = {}
    level = [root] if root.is_dir() else []
    for _ in range(_MAX_SEARCH_DEPTH):
        children = [child for folder in level for child in _possible_corpora(folder, not taken)]
        here = {
            child: known
            for child in children
            if child not in taken
            and all(part.skip_reason(str(child)) is None for part in owners)
            and (known := detect_format(child))
        }
        level = [child for child in children if child.is_dir() and child not in here]
        if found:  # Below a corpus lie its working files, unless they are named as splits.
            here = {at: here[at] for at in here if split_role(_split_name(at.name, at, root))}
        found |= here
    return found


def _possible_corpora(folder: Path, is_first_search: bool) -> list[Path]:
    """What could be a corpus. Recordings and the files that go with them cannot."""
    if (folder / "run.json").exists():  # A run folder that was made inside the corpus.
        return []
    with os.scandir(folder) as entries:
        names = sorted(one.name for one in entries if not one.name.startswith((".", "~$", "__")))
    paths = [folder / name for name in names if not has_audio_suffix(name)]
    texts = [path for path in paths if path.suffix.lower() in (*TRANSCRIPT_SUFFIXES, ".json")]
    if len(texts) <= _MAX_TEXT_FILES:
        texts = [path for path in texts if _has_recording(path)]
    skipped = {*texts, *(path for path in paths if is_readme(path))}
    for path in filter(_is_unfinished, paths):
        if is_first_search:
            log.warning("Left out %s, because the command that writes it has not finished.", path)
        skipped.add(path)
    return [
        path for path in paths if path not in skipped and not detect_annotation_format(path, False)
    ]


def _has_recording(text: Path) -> bool:
    return has_audio_suffix(FileSource(text.stem, (str(text.parent),)).find() or "")


def detect_format(path: Path) -> CorpusFormat | None:
    if not (path.is_file() or path.is_dir()):
        return None
    return next((known for known in CorpusFormat.registry if known.detect(path)), None)


_MIN_SURE_RECORDINGS = 20  # Recordings. A file that transcribes so many is there on purpose.
_MAX_COUNTED = 1000  # Recordings. Looking for every one would slow a long listing.
_PATH_END = re.compile(r"[:,]| \(|$")


@dataclass
class CorpusLayout:
    """One way to read a corpus, and what came of it."""

    parts: list[CorpusPart]
    entries: list[CorpusEntry] = field(default_factory=list)
    files_read: set[str] = field(default_factory=set)
    declares_splits: bool = False
    """Whether the entries name their own splits, as a table's `split` column does."""
    error: SonantError | None = None
    """Why it could not be read."""

    @property
    def is_bare_folder(self) -> bool:
        return isinstance(self.parts[0].format, FolderFormat)


def read_best_layout(path: Path, split: str | None, reading: Reading) -> CorpusLayout | None:
    """Read the likeliest layout, unless it rests on a stray file.

    It does if it transcribes few of the folder's recordings, and another layout transcribes more
    than twice as many. The other layouts are read only when there is that doubt.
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
    """How many recordings that exist get a transcript from it."""
    if layout.error and layout.is_bare_folder:  # It may only be waiting for --tier.
        files = walk_files(layout.parts[0].path)
        return sum(
            1 for file in files if is_transcript_file(file) or detect_annotation_format(file, False)
        )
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
    if not layout.is_bare_folder:
        roles = {split_role(part.name) for part in layout.parts}
        if count >= _MIN_SURE_RECORDINGS or (
            count and "train" in roles and len(roles - {None}) > 1
        ):
            return True
        if count and layout.declares_splits:  # Another layout would train on its test rows.
            return True
    return count > 0 and _covers_half(count, root)


def _may_replace(
    rival: CorpusLayout, count: int, best: CorpusLayout, root: Path, reading: Reading
) -> bool:
    """Whether a layout that transcribes more recordings is not itself the stray."""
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
    """Whether it is a stray among untranscribed recordings. A list whose paths are all wrong is
    none: it has about as many entries as there are recordings. Nor is an empty `metadata.csv`,
    by which a corrections folder says that none of its recordings may be used."""
    if not layout.entries and layout.parts[0].path.name == "metadata.csv":
        return False
    if layout.error or _covers_half(len(layout.entries), root):
        return False
    return _count_recordings(layout.entries, only_transcribed=False) <= 1


def _covers_half(count: int, root: Path) -> bool:
    recordings = (name for _, names in walk_dirs(root) for name in names if has_audio_suffix(name))
    return next(itertools.islice(recordings, 2 * count, None), None) is None


def _read_layout(
    parts: list[CorpusPart], root: Path, asked: str | None, reading: Reading
) -> CorpusLayout:
    read: dict[CorpusPart, list[CorpusEntry]] = {}
    errors: dict[CorpusPart, SonantError] = {}
    files: dict[CorpusPart, set[str]] = {}
    for part in parts:
        with track_files_read() as files[part]:
            try:
                read[part] = list(part.format.read(part.path, reading))
            except SonantError as error:
                errors[part] = error
    if root.is_dir() and not isinstance(reading, ReadingV1):
        for stray in _find_stray_parts(parts, read):
            read.pop(stray, None)
            errors.pop(stray, None)
            del files[stray]
    # A loose file that cannot be read costs only itself. A split or a shard costs the corpus.
    names = {part.name for part in read}
    for part, failure in errors.items():
        is_loose = part.path.parent == root and not (guess_role(part.name) or part.name in names)
        if not (read and is_loose and part.path.is_file()) or part.name == asked:
            return CorpusLayout(parts, error=failure)

    files_read = {str(part.path) for part in files}.union(*files.values())
    layout = CorpusLayout(list(read), files_read=files_read)
    for part, entries in read.items():
        if part.path.is_dir():
            _add_source_files(layout.files_read, (entry.where for entry in entries))
        if any(entry.split for entry in entries):
            layout.declares_splits |= any(isinstance(x, Utterance) and x.split for x in entries)
        elif len(names) > 1 or split_role(part.name) or part.name == asked:
            for entry in entries:
                entry.split = part.name
        elif splits := _splits_in_paths(entries, reading):
            for entry, split in zip(entries, splits, strict=True):
                entry.split = split
    layout.entries = _merge_entries(read, root)
    layout.entries += [file_problem(part.path, error) for part, error in errors.items()]
    return layout


def _find_stray_parts(
    parts: list[CorpusPart], read: Mapping[CorpusPart, list[CorpusEntry]]
) -> list[CorpusPart]:
    """The parts whose format transcribes no recording, where another format transcribes some."""
    if len({part.format.name for part in parts}) == 1:
        return []
    formats = {part.format.name for part in read if _count_recordings(read[part], True)}
    others = [part for part in parts if formats and part.format.name not in formats]
    return [part for part in others if not guess_role(part.name)]


def _add_source_files(files: set[str], places: Iterable[str]) -> None:
    """A format that opens its files by its own means still names them in its entries' places."""
    for place in places:
        if place not in files and place.rpartition(":")[0] not in files:
            starts = (place[: match.start()] for match in _PATH_END.finditer(place))
            files.add(next((x for x in starts if x in files or os.path.isfile(x)), ""))


def _splits_in_paths(entries: list[CorpusEntry], reading: Reading) -> list[str]:
    """A table with no splits has them if it lists `train/a.wav` and `test/b.wav`."""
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


def _merge_entries(read: Mapping[CorpusPart, list[CorpusEntry]], root: Path) -> list[CorpusEntry]:
    """Parts in different folders may each count their ids from the start."""
    if len({part.path.parent for part in read}) > 1:
        taken: dict[tuple[str, str], Path] = {}
        for part, entries in read.items():
            folder = part.path if part.path.is_dir() else part.path.parent
            for at, entry in enumerate(entries):
                if entry.id and taken.setdefault((entry.split, entry.id), folder) != folder:
                    entries[at] = replace(entry, id=f"{os.path.relpath(folder, root)}/{entry.id}")
    return list(itertools.chain.from_iterable(read.values()))
