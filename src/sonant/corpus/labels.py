"""Labels that follow from where an utterance lies: its folder, its recording and its times.

Keeping the utterances whose labels meet conditions.
"""

import operator
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from pathlib import PurePath

from sonant.corpus.splits import split_role
from sonant.corpus.utterance import Problem, Utterance
from sonant.utils.errors import SonantError, suggest

GENERIC_FOLDERS = ("audio", "clips", "wav", "wavs", "recordings", "data")
"""Names of folders that say nothing about what is in them."""
_MANY_FOLDERS = 5
_NUMBERED_PART = re.compile(
    r"(?i)(audio|batch|chapter|chunk|clip|disc|episode|file|item|part|rec|recording|sample|seg|"
    r"segment|sentence|session|shard|story|take|tape|track|utt|utterance)s?[ _.-]*\d+|"
    r"[\d _.-]+"
)


def label_values(utterances: Sequence[Utterance], label: str, option: str) -> list[str]:
    """Each utterance's value, which is empty if it has none. A label that the corpus gives wins
    over a derived one of the same name. `option` is blamed if there is no such label."""
    if any(values := [utterance.label(label) for utterance in utterances]):
        return values
    if label in _DERIVED_LABELS:
        return _DERIVED_LABELS[label](utterances)
    known = {"id", *_DERIVED_LABELS}.union(*(utterance.labels for utterance in utterances))
    raise SonantError(f"{option}: the data has no label '{label}'. {suggest(label, known)}")


def recording_paths(utterances: Sequence[Utterance]) -> list[str]:
    """The path of each one's recording. A clip that sonant cut belongs to its original."""
    sources = {utterance.audio.source for utterance in utterances}
    names = {source: str(source) for source in sources}
    return [item.labels.get("cut_from") or names[item.audio.source] for item in utterances]


def folder_names(utterances: Sequence[Utterance]) -> list[str]:
    """The folder of each one's recording, counted from the one that holds them all. Where clips
    have a folder each, it is the folder around those."""
    folders = [os.path.dirname(recording) for recording in recording_paths(utterances)]
    paths = {folder: _strip_generic_folders(PurePath(folder).parts) for folder in set(folders)}
    counts = Counter(paths[folder] for folder in folders)
    alone = {path for path, count in counts.items() if count == 1}
    if 2 * len(alone) > len(folders):
        paths |= {
            folder: _strip_generic_folders(path[:-1])
            for folder, path in paths.items()
            if path in alone
        }
    root = _common_depth(paths.values())
    names = {folder: "/".join(path[root:] or path[-1:]) for folder, path in paths.items()}
    return [names[folder] for folder in folders]


def _common_depth(paths: Iterable[tuple[str, ...]]) -> int:
    levels = zip(*paths, strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def _strip_generic_folders(path: tuple[str, ...]) -> tuple[str, ...]:
    while len(path) > 1 and path[-1].lower() in GENERIC_FOLDERS:
        path = path[:-1]
    return path


def _recording_names(utterances: Sequence[Utterance]) -> list[str]:
    """Without their suffixes, and counted from the folder that holds them all."""
    recordings = recording_paths(utterances)
    paths = {name: PurePath(os.path.splitext(name)[0]).parts for name in set(recordings)}
    root = _common_depth(path[:-1] for path in paths.values())
    return ["/".join(paths[recording][root:]) for recording in recordings]


def _time_label(
    time_of: Callable[[float, float], float],
) -> Callable[[Sequence[Utterance]], list[str]]:
    """A label that needs the utterance's length, which a whole file has only in its header."""

    def values(utterances: Sequence[Utterance]) -> list[str]:
        from sonant.corpus.utterance import read_durations

        whole = iter(read_durations([item for item in utterances if item.audio.duration is None]))
        spans = (utterance.audio for utterance in utterances)
        pairs = (
            (span.offset, next(whole) if span.duration is None else span.duration) for span in spans
        )
        return [f"{time_of(*pair):.10g}" for pair in pairs]

    return values


_DERIVED_LABELS: dict[str, Callable[[Sequence[Utterance]], list[str]]] = {
    "folder": folder_names,
    "recording": _recording_names,
    "offset": lambda utterances: [f"{item.audio.offset:.10g}" for item in utterances],
    "end": _time_label(lambda offset, duration: offset + duration),
    "duration": _time_label(lambda offset, duration: duration),
}
_PATH_LABELS = ("folder", "recording")
"""Their values are paths, and a condition may name any part of one."""


@lru_cache(maxsize=4096)
def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).strip(" .") or name


def speaker_key(utterance: Utterance) -> str:
    """Its speaker, in a form that `Ana`, `ANA` and `ana ` share."""
    return _normalize_name(utterance.label("speaker"))


def find_similar_speakers(utterances: Sequence[Utterance]) -> Iterator[Problem]:
    """A warning for each speaker whose name differs from a commoner one only in case or spaces."""
    firsts = {utterance.labels.get("speaker", ""): utterance for utterance in reversed(utterances)}
    counts = Counter(utterance.labels.get("speaker", "") for utterance in utterances)
    usual: dict[str, str] = {}
    for name, _ in counts.most_common():
        if (other := usual.setdefault(_normalize_name(name), name)) != name:
            reason = (
                f"the speakers '{name}' and '{other}' may be one person. They are held out "
                "together, but counted apart. Spell them alike, or make them differ more."
            )
            yield firsts[name].problem(reason, "warning")


def infer_speakers(utterances: list[Utterance], numbered_too: bool = False) -> list[Utterance]:
    """In a corpus that is a bare folder, a subfolder names the speaker, unless it is a split, a
    number or date, a part such as `chapter3`, or one of many numbered folders with a clip each."""
    counts = Counter(utterance.folders for utterance in utterances if utterance.folders)
    if not counts:
        return utterances
    numbered = [path for path in counts if re.search(r"\d", path[-1])]
    clips = {path for path in numbered if counts[path] == 1}
    if numbered_too or len(clips) < max(len(numbered) / 2, _MANY_FOLDERS):
        numbered = []
    outer = {path: path for path in counts} | {path: path[:-1] for path in numbered}
    speakers = {}
    for path, folders in outer.items():
        names = [
            name for name in folders if name.lower() not in GENERIC_FOLDERS and not split_role(name)
        ]
        names = [name for name in names if numbered_too or not _NUMBERED_PART.fullmatch(name)]
        speakers[path] = {"speaker": names[-1]} if names else {}
    return [
        replace(item, labels={**speaker, **item.labels})
        if (speaker := speakers.get(item.folders))
        else item
        for item in utterances
    ]


_CONDITION = re.compile(r"\s*([^=!<>]+?)\s*(!=|<=|>=|=|<|>)\s*(.*?)\s*", re.DOTALL)
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class EmptySelectionError(SonantError):
    pass


def check_label(label: str, utterances: Iterable[Utterance], option: str) -> None:
    known = {"id"}
    for utterance in utterances:
        if utterance.label(label):
            return
        known.update(utterance.labels)
    raise SonantError(f"{option}: the data has no label '{label}'. {suggest(label, known)}")


def filter_utterances(utterances: list[Utterance], conditions: Sequence[str]) -> list[Utterance]:
    kept = list(range(len(utterances)))
    for condition in conditions:
        if not (match := _CONDITION.fullmatch(condition)):
            raise SonantError(f"--where {condition}: write it like speaker=a,b or age>=18.")
        label, relation, wanted = match.groups()
        values = label_values(utterances, label, f"--where {condition}")
        holds = _make_predicate(relation, wanted, condition, is_path=label in _PATH_LABELS)
        passing = set(filter(holds, present := {values[at] for at in kept}))
        if not (kept := [at for at in kept if values[at] in passing]):
            hint = suggest(wanted, filter(None, present))
            raise EmptySelectionError(f"--where {condition} leaves no utterances. {hint}")
    return [utterances[at] for at in kept]


def _make_predicate(
    relation: str, wanted: str, condition: str, is_path: bool
) -> Callable[[str], bool]:
    if relation in ("=", "!="):
        choices = {wanted, *map(str.strip, wanted.split(","))}

        def is_chosen(value: str) -> bool:
            if is_path:
                return any(f"/{choice.strip('/')}/" in f"/{value}/" for choice in choices)
            return value in choices

        return lambda value: is_chosen(value) == (relation == "=")

    def compare(value: str) -> bool:
        try:
            return bool(value) and _COMPARISONS[relation](
                float(value.replace(",", ".")), float(wanted)
            )
        except ValueError:
            raise SonantError(
                f"--where {condition}: '{value}' and '{wanted}' are not both numbers. Use = or !=."
            ) from None

    return compare
