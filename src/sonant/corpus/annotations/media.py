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
from sonant.corpus.formats.base import is_audio_file
from sonant.corpus.labels import GENERIC_FOLDERS
from sonant.utils.errors import SonantError

_LinkMatch = tuple[MediaLink, str, Path]  # A link, the name that was looked for, and the file.


@dataclass(frozen=True)
class LinkedMedia:
    """The recording that an annotation file describes."""

    path: Path
    """It does not exist if nothing was found. That is reported when the audio is read."""
    offset: float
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
        """`recordings` are all those of the corpus."""
        self._recordings = recordings
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, file: Path, links: Sequence[MediaLink]) -> LinkedMedia:
        """A recording near the file is preferred to one elsewhere. In each place, a linked name
        is preferred to the same name with another suffix, and that to the file's own name."""
        linked = [(link, name.replace("\\", "/")) for link in links for name in link.names]
        own_name = elan.annotated_recording_name(file)
        own_names = [own_name, *filter(None, [elan.saymore_source_stem(Path(own_name))])]
        namesakes = [(link, name) for name in own_names for link in links]
        for search in (self._search_nearby, self._search_elsewhere):
            for names in (linked, namesakes):
                matches = [
                    (link, name, path) for link, name in names for path in search(file, name)
                ]
                if matches:
                    link, name, path = _best_match(file, matches)
                    rivals = [rival for rival in links if rival != link]
                    microphones = dict(self._find_microphones(file, rivals, path))
                    others = {
                        other
                        for rival, known_as, other in matches
                        if rival != link and _has_name(other, known_as)
                    }
                    others.update(
                        self._search_dir(path.parent, elan.saymore_source_stem(path) or "")
                    )
                    others.update(microphones)
                    return LinkedMedia(
                        path,
                        link.offset,
                        tuple(sorted(others - {path})),
                        search == self._search_elsewhere and not _count_shared_dirs(name, path),
                        tuple(microphones.items()),
                        self._find_same_name(file, path, others),
                    )
        return LinkedMedia(Path(os.path.normpath(file.parent / linked[0][1])), links[0].offset)

    def _find_microphones(
        self, file: Path, links: list[MediaLink], main: Path
    ) -> Iterator[tuple[Path, float]]:
        """Each speaker may have worn one. A copy of `main` in another format is none."""
        for link in links:
            names = [name.replace("\\", "/") for name in link.names]
            if not has_audio_suffix(names[0]) or _is_video(names[0]) or _is_video(main.name):
                continue
            bases = [posixpath.basename(name) for name in names]
            paths = [path for name in names for path in self._search_nearby(file, name)]
            paths += [Path(name) for name in names if _is_local_recording(name)]
            paths += [path for base in bases for path in self._search_dir(main.parent, base)]
            path = paths[0] if paths else main.parent / bases[0]
            if (path.parent, _stem_key(path.name)) != (main.parent, _stem_key(main.name)):
                yield path, link.offset

    def _find_same_name(self, file: Path, main: Path, others: set[Path]) -> Path | None:
        name = elan.annotated_recording_name(file)
        if _stem_key(name) in {_stem_key(path.name) for path in (main, *others)}:
            return None
        alike = (
            x for x in self._search_nearby(file, name) if _is_video(x.name) == _is_video(main.name)
        )
        return next(alike, None)

    def _search_nearby(self, file: Path, name: str) -> Iterator[Path]:
        """Where a relative name leads, or beside the file, or in a folder such as `audio/`."""
        folder, base = posixpath.split(name)
        given = [] if _is_absolute(name) else [folder]
        usual = [posixpath.join(audio, *given) for audio in GENERIC_FOLDERS[:4]]
        for relative in dict.fromkeys([*given, *usual, "", *GENERIC_FOLDERS[:4]]):
            if place := self._resolve_dir(file.parent, relative):
                yield from self._search_dir(place, base)

    def _search_elsewhere(self, file: Path, name: str) -> Iterator[Path]:
        """At an absolute path, or anywhere in the corpus, or in a moved folder of the same name."""
        folder, base = posixpath.split(name)
        if _is_local_recording(name):
            yield Path(os.path.normpath(name))
            return
        found = self._by_stem.get(_stem_key(base), [])
        if not found and (last := posixpath.basename(folder)):
            places = filter(None, (self._resolve_dir(file.parent, up + last) for up in ("", "../")))
            found = [path for place in places for path in self._search_dir(place, base)]
        found = [path for path in found if _has_name(path, name)] or found
        ranks = {
            path: (_count_shared_dirs(name, path), path.parent.name == file.parent.name)
            for path in found
        }
        best = max(ranks.values(), default=None)
        found = [path for path in found if ranks[path] == best]
        if len({path.parent for path in found}) > 1:
            raise SonantError(
                f"{file}: its recording {base} is not beside it, and both {found[0]} and "
                f"{found[-1]} could be it. Put the file beside its recording."
            )
        yield from sorted(found, key=lambda path: _preference_key(path.name, base))

    def _resolve_dir(self, start: Path, relative: str) -> Path | None:
        for part in relative.split("/"):
            if part == "..":
                start = start.parent
            elif part not in ("", "."):
                names = self._list_dir(start).get(_stem_key(part), [])
                if not (names := [name for name in names if _name_key(name) == _name_key(part)]):
                    return None
                start = start / (part if part in names else names[0])
        return start

    def _search_dir(self, folder: Path, name: str) -> list[Path]:
        """The recordings with this name, whatever their suffix, likeliest first."""
        names = self._list_dir(folder).get(_stem_key(name), [])
        paths = (
            folder / other
            for other in sorted(names, key=lambda other: _preference_key(other, name))
        )
        return list(filter(_is_recording, paths))

    def _list_dir(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            with suppress(OSError):  # A link may lead to a file, or to a folder that is closed.
                for name in sorted(os.listdir(folder)):
                    listing.setdefault(_stem_key(name), []).append(name)
        return self._listings[folder]

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        by_stem: dict[str, list[Path]] = {}
        for path in self._recordings:
            by_stem.setdefault(_stem_key(path.name), []).append(path)
        return by_stem


def _best_match(file: Path, matches: list[_LinkMatch]) -> _LinkMatch:
    """The first link whose own file was found. Failing that, a file stands in for a link, which
    is safe only if it is clear whose offset it has."""
    for link, name, path in matches:
        if _has_name(path, name):
            return link, name, path
    path = matches[0][2]
    rivals = [match for match in matches if match[2] == path]
    alike = [match for match in rivals if _is_video(match[0].names[0]) == _is_video(path.name)]
    if len({link.offset for link, _, _ in alike or rivals}) > 1:
        raise SonantError(
            f"{file}: the recordings that it links are missing, and have different offsets. It is "
            f"not clear which of them {path.name} is. Link that file in ELAN."
        )
    return (alike or rivals)[0]


def _name_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _stem_key(name: str) -> str:
    return _name_key(name.rpartition(".")[0] if has_audio_suffix(name) else name)


def _preference_key(name: str, wanted: str) -> tuple[bool, bool, int]:
    """Prefer the wanted suffix, then the wanted letter case, and then sound files to videos."""
    suffix = os.path.splitext(name)[1].lower()
    place = AUDIO_SUFFIXES.index(suffix) if suffix in AUDIO_SUFFIXES else -1
    return _name_key(name) != _name_key(wanted), not name.startswith(wanted), place


def _has_name(path: Path, name: str) -> bool:
    return _name_key(path.name) == _name_key(posixpath.basename(name))


def _is_absolute(name: str) -> bool:
    """On any system, since the file may have been made on another."""
    return name.startswith("/") or name[1:3] == ":/"


def _is_local_recording(name: str) -> bool:
    """Whether it is the absolute path of a recording on this machine."""
    return _is_absolute(name) and not name.startswith("//") and _is_recording(Path(name))


def _is_recording(path: Path) -> bool:
    return os.path.isfile(path) and is_audio_file(path)


def _is_video(name: str) -> bool:
    return (mimetypes.types_map.get(os.path.splitext(name)[1].lower()) or "").startswith("video")


def _count_shared_dirs(name: str, path: Path) -> int:
    """How many of the innermost folders have the same names in a link and in a path."""
    linked = [_name_key(part) for part in reversed(name.split("/")[:-1])]
    actual = [_name_key(part) for part in reversed(path.parent.parts)]
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, linked, actual)))
