"""Finding the recording that an annotation file links, after the files were moved or renamed."""

import itertools
import mimetypes
import operator
import os
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sonant.audio.sources import AUDIO_SUFFIXES, has_audio_suffix
from sonant.corpus.annotations import elan
from sonant.corpus.annotations.tiers import MediaLink
from sonant.corpus.formats.base import group_by, is_audio_file
from sonant.corpus.labels import GENERIC_FOLDERS
from sonant.utils.errors import SonantError

_LinkMatch = tuple[MediaLink, str, Path]  # A link, the name that was looked for, and the file.
_AUDIO_DIRS = GENERIC_FOLDERS[:4]


@dataclass(frozen=True)
class LinkedMedia:
    """The recording that an annotation file describes."""

    path: Path
    """The recording. If none was found, it does not exist, and reading the audio reports that."""
    offset: float
    """The time in the recording, in seconds, at which the annotations' timeline starts."""
    alternatives: tuple[Path, ...] = ()
    """Other recordings of the same event, such as the video beside a WAV file."""
    is_name_match_only: bool = False
    """Whether it lies in an unrelated folder, so that nothing but its name connects the two."""
    microphones: tuple[tuple[Path, float], ...] = ()
    """The other linked sound files with their offsets, whether or not they exist."""
    unlinked_same_name: Path | None = None
    """A recording that has the annotation file's name and lies beside it, but is not linked."""


class MediaFinder:
    """Looks for linked recordings, whatever the case and Unicode form of their names."""

    def __init__(self, recordings: Sequence[Path]) -> None:
        """`recordings` are all the recordings of the corpus."""
        self._recordings = recordings
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, file: Path, links: Sequence[MediaLink]) -> LinkedMedia:
        """Find the recording that the annotation file `file` describes.

        A recording near the file is preferred to one elsewhere. In each place, a linked name is
        preferred to the same name with another suffix, and that to the file's own name.
        """
        linked = [(link, name.replace("\\", "/")) for link in links for name in link.names]
        stem = elan.annotated_recording_name(file)
        stems = [stem, *filter(None, [elan.saymore_source_stem(Path(stem))])]
        namesakes = [(link, name) for name in stems for link in links]
        searches = self._search_nearby, self._search_elsewhere
        for search, names in itertools.product(searches, (linked, namesakes)):
            matches = [(link, name, path) for link, name in names for path in search(file, name)]
            if matches:
                break
        else:
            return LinkedMedia(Path(os.path.normpath(file.parent / linked[0][1])), links[0].offset)

        link, name, path = _best_match(file, matches)
        other_links = [other for other in links if other != link]
        microphones = dict(self._find_microphones(file, other_links, path))
        alternatives = {
            other_path
            for other_link, other_name, other_path in matches
            if other_link != link and _has_name(other_path, other_name)
        }
        alternatives.update(self._search_dir(path.parent, elan.saymore_source_stem(path) or ""))
        alternatives.update(microphones)
        is_elsewhere = search == self._search_elsewhere
        return LinkedMedia(
            path,
            link.offset,
            alternatives=tuple(sorted(alternatives - {path})),
            is_name_match_only=is_elsewhere and not _count_shared_dirs(name, path),
            microphones=tuple(microphones.items()),
            unlinked_same_name=self._find_same_name(file, path, alternatives),
        )

    def _find_microphones(
        self, file: Path, links: list[MediaLink], main: Path
    ) -> Iterator[tuple[Path, float]]:
        """Yield the path and offset of each other linked sound file, as speakers may each wear one.

        A copy of `main` in another format does not count.
        """
        for link in links:
            names = [name.replace("\\", "/") for name in link.names]
            if not has_audio_suffix(names[0]) or _is_video(names[0]) or _is_video(main.name):
                continue
            basenames = [posixpath.basename(name) for name in names]
            paths = [path for name in names for path in self._search_nearby(file, name)]
            paths += [Path(name) for name in names if _is_local_recording(name)]
            paths += [path for name in basenames for path in self._search_dir(main.parent, name)]
            path = paths[0] if paths else main.parent / basenames[0]
            if (path.parent, _stem_key(path.name)) != (main.parent, _stem_key(main.name)):
                yield path, link.offset

    def _find_same_name(self, file: Path, main: Path, others: set[Path]) -> Path | None:
        """Return any nearby recording that has the annotation file's name but is not linked."""
        name = elan.annotated_recording_name(file)
        if _stem_key(name) in {_stem_key(path.name) for path in (main, *others)}:
            return None
        paths = self._search_nearby(file, name)
        return next((path for path in paths if _is_video(path.name) == _is_video(main.name)), None)

    def _search_nearby(self, file: Path, name: str) -> Iterator[Path]:
        """Search where a relative name leads, beside the file, and in folders such as `audio/`."""
        folder, basename = posixpath.split(name)
        linked_dirs = [] if _is_absolute(name) else [folder]
        under_audio_dirs = [posixpath.join(audio, *linked_dirs) for audio in _AUDIO_DIRS]
        for relative in dict.fromkeys([*linked_dirs, *under_audio_dirs, "", *_AUDIO_DIRS]):
            if resolved := self._resolve_dir(file.parent, relative):
                yield from self._search_dir(resolved, basename)

    def _search_elsewhere(self, file: Path, name: str) -> Iterator[Path]:
        """Search at an absolute path, anywhere in the corpus, or in a moved folder of that name."""
        folder, basename = posixpath.split(name)
        if _is_local_recording(name):
            yield Path(os.path.normpath(name))
            return
        paths = self._by_stem.get(_stem_key(basename), [])
        if not paths and (dirname := posixpath.basename(folder)):
            moved_dirs = (self._resolve_dir(file.parent, up + dirname) for up in ("", "../"))
            for moved in filter(None, moved_dirs):
                paths = paths + self._search_dir(moved, basename)
        paths = [path for path in paths if _has_name(path, name)] or paths
        ranks = {
            path: (_count_shared_dirs(name, path), path.parent.name == file.parent.name)
            for path in paths
        }
        best = max(ranks.values(), default=None)
        paths = [path for path in paths if ranks[path] == best]
        if len({path.parent for path in paths}) > 1:
            raise SonantError(
                f"{file}: its recording {basename} is not beside it, and both {paths[0]} and "
                f"{paths[-1]} could be it. Put the file beside its recording."
            )
        yield from sorted(paths, key=lambda path: _preference_key(path.name, basename))

    def _resolve_dir(self, start: Path, relative: str) -> Path | None:
        """Follow a relative path from `start`, ignoring case and Unicode form, if it exists."""
        for part in relative.split("/"):
            if part == "..":
                start = start.parent
            elif part not in ("", "."):
                names = self._list_dir(start).get(_stem_key(part), [])
                names = [name for name in names if _name_key(name) == _name_key(part)]
                if not names:
                    return None
                start = start / (part if part in names else names[0])
        return start

    def _search_dir(self, folder: Path, name: str) -> list[Path]:
        """Return a folder's recordings with this name, whatever their suffix, likeliest first."""
        names = self._list_dir(folder).get(_stem_key(name), [])
        names = sorted(names, key=lambda other: _preference_key(other, name))
        return [folder / other for other in names if _is_recording(folder / other)]

    def _list_dir(self, folder: Path) -> dict[str, list[str]]:
        """Return the names in a folder, grouped by `_stem_key`."""
        if folder not in self._listings:
            self._listings[folder] = {}
            with suppress(OSError):  # A link may lead to a file, or to an unreadable folder.
                self._listings[folder] = group_by(sorted(os.listdir(folder)), _stem_key)
        return self._listings[folder]

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        return group_by(self._recordings, lambda path: _stem_key(path.name))


def _best_match(file: Path, matches: list[_LinkMatch]) -> _LinkMatch:
    """Return the first match whose file has exactly the linked name.

    Failing that, a file with another suffix stands in for a link, which is safe only if it is clear
    which link's offset it has.
    """
    for link, name, path in matches:
        if _has_name(path, name):
            return link, name, path
    path = matches[0][2]
    candidates = [match for match in matches if match[2] == path]
    is_video = _is_video(path.name)
    same_medium = [match for match in candidates if _is_video(match[0].names[0]) == is_video]
    if len({link.offset for link, _, _ in same_medium or candidates}) > 1:
        raise SonantError(
            f"{file}: the recordings that it links are missing, and have different offsets. It is "
            f"not clear which of them {path.name} is. Link that file in ELAN."
        )
    return (same_medium or candidates)[0]


def _name_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _stem_key(name: str) -> str:
    return _name_key(name.rpartition(".")[0] if has_audio_suffix(name) else name)


def _preference_key(name: str, target: str) -> tuple[bool, bool, int]:
    """Return a sort key that prefers the target's suffix, then its case, then audio to video."""
    suffix = os.path.splitext(name)[1].lower()
    rank = AUDIO_SUFFIXES.index(suffix) if suffix in AUDIO_SUFFIXES else -1
    return _name_key(name) != _name_key(target), not name.startswith(target), rank


def _has_name(path: Path, name: str) -> bool:
    return _name_key(path.name) == _name_key(posixpath.basename(name))


def _is_absolute(name: str) -> bool:
    """Return whether a path is absolute on any system, as the file may come from another."""
    return name.startswith("/") or name[1:3] == ":/"


def _is_local_recording(name: str) -> bool:
    """Return whether `name` is the absolute path of a recording on this machine."""
    return _is_absolute(name) and not name.startswith("//") and _is_recording(Path(name))


def _is_recording(path: Path) -> bool:
    return os.path.isfile(path) and is_audio_file(path)


def _is_video(name: str) -> bool:
    return (mimetypes.types_map.get(os.path.splitext(name)[1].lower()) or "").startswith("video")


def _count_shared_dirs(name: str, path: Path) -> int:
    """Count the innermost folders that have the same names in a link and in a path."""
    linked = [_name_key(part) for part in reversed(name.split("/")[:-1])]
    actual = [_name_key(part) for part in reversed(path.parent.parts)]
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, linked, actual)))
