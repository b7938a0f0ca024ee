"""Utterance labels: deriving them from paths and times, and filtering by them with `--where`.

The derived labels are `folder`, `recording`, `offset`, `end` and `duration`. In a plain folder of
recordings, the speaker is inferred from the subfolders too.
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
from sonant.corpus.utterance import Problem, Utterance, read_durations
from sonant.utils.errors import SonantError, suggest

GENERIC_FOLDERS = ("audio", "clips", "wav", "wavs", "recordings", "data")
"""Names of folders that say nothing about what is in them."""
_PATH_LABELS = ("folder", "recording")
"""The labels whose values are paths, of which a condition may name any part."""
_MANY_FOLDERS = 5  # This many numbered folders with one clip each are clips, and not speakers.
_NUMBERED_PART = re.compile(
    r"(?i)(audio|batch|chapter|chunk|clip|disc|episode|file|item|part|rec|recording|sample|seg|"
    r"segment|sentence|session|shard|story|take|tape|track|utt|utterance)s?[ _.-]*\d+|"
    r"[\d _.-]+"
)
_CONDITION = re.compile(r"\s*([^=!<>]+?)\s*(!=|<=|>=|=|<|>)\s*(.*?)\s*", re.DOTALL)
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class EmptySelectionError(SonantError):
    """A `--where` condition leaves no utterances."""


def label_values(utterances: Sequence[Utterance], label: str, option: str) -> list[str]:
    """Return each utterance's value of a label, or "" where it has none.

    A label that the corpus gives wins over a derived one of the same name. If there is no such
    label, the error names the command-line `option` that asked for it.
    """
    values = [utterance.label(label) for utterance in utterances]
    if any(values):
        return values
    if label in _DERIVED_LABELS:
        return _DERIVED_LABELS[label](utterances)
    known = {"id", *_DERIVED_LABELS}.union(*(utterance.labels for utterance in utterances))
    raise SonantError(f"{option}: the data has no label '{label}'. {suggest(label, known)}")


def recording_paths(utterances: Sequence[Utterance]) -> list[str]:
    """Return the path of each utterance's recording. For a clip that sonant cut, it is the
    original's."""
    sources = {utterance.audio.source for utterance in utterances}
    names = {source: str(source) for source in sources}
    return [utt.labels.get("cut_from") or names[utt.audio.source] for utt in utterances]


def folder_names(utterances: Sequence[Utterance]) -> list[str]:
    """Return the folder of each utterance's recording, relative to the one that holds them all.

    If most clips have a folder to themselves, the folder above that is taken.
    """
    folders = [os.path.dirname(recording) for recording in recording_paths(utterances)]
    paths = {folder: _strip_generic_folders(PurePath(folder).parts) for folder in set(folders)}
    counts = Counter(paths[folder] for folder in folders)
    alone = {path for path, count in counts.items() if count == 1}
    if 2 * len(alone) > len(folders):
        for folder, path in paths.items():
            if path in alone:
                paths[folder] = _strip_generic_folders(path[:-1])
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
    """Return each recording's path without its suffix, relative to the folder that holds all."""
    recordings = recording_paths(utterances)
    paths = {name: PurePath(os.path.splitext(name)[0]).parts for name in set(recordings)}
    root = _common_depth(path[:-1] for path in paths.values())
    return ["/".join(paths[recording][root:]) for recording in recordings]


def _durations(utterances: Sequence[Utterance]) -> list[float]:
    """Return each duration in seconds. For a whole file, it is read from the file's header."""
    measured = iter(read_durations([utt for utt in utterances if utt.audio.duration is None]))
    stated = (utt.audio.duration for utt in utterances)
    return [next(measured) if seconds is None else seconds for seconds in stated]


def _end_times(utterances: Sequence[Utterance]) -> list[str]:
    pairs = zip(utterances, _durations(utterances), strict=True)
    return [f"{utt.audio.offset + seconds:.10g}" for utt, seconds in pairs]


_DERIVED_LABELS: dict[str, Callable[[Sequence[Utterance]], list[str]]] = {
    "folder": folder_names,
    "recording": _recording_names,
    "offset": lambda utterances: [f"{utt.audio.offset:.10g}" for utt in utterances],
    "end": _end_times,
    "duration": lambda utterances: [f"{seconds:.10g}" for seconds in _durations(utterances)],
}


@lru_cache(maxsize=4096)
def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).strip(" .") or name


def speaker_key(utterance: Utterance) -> str:
    """Return the speaker's name in a form that is equal for `Ana`, `ANA` and `ana `."""
    return _normalize_name(utterance.label("speaker"))


def find_similar_speakers(utterances: Sequence[Utterance]) -> Iterator[Problem]:
    """Warn of each speaker whose name differs from a commoner one only in case or spaces."""
    firsts = {utterance.labels.get("speaker", ""): utterance for utterance in reversed(utterances)}
    counts = Counter(utterance.labels.get("speaker", "") for utterance in utterances)
    commonest: dict[str, str] = {}
    for name, _ in counts.most_common():
        other = commonest.setdefault(_normalize_name(name), name)
        if other != name:
            reason = (
                f"the speakers '{name}' and '{other}' may be one person. They are held out "
                "together, but counted apart. Spell them alike, or make them differ more."
            )
            yield firsts[name].problem(reason, "warning")


def infer_speakers(utterances: list[Utterance], numbered_too: bool = False) -> list[Utterance]:
    """Label the utterances of a plain folder with their subfolder as the speaker.

    A subfolder that is named like a split is no speaker. Unless `numbered_too` is set, nor is a
    number or date, a part such as `chapter3`, or one of many numbered folders with a clip each.
    """
    counts = Counter(utterance.folders for utterance in utterances if utterance.folders)
    if not counts:
        return utterances
    numbered = [path for path in counts if re.search(r"\d", path[-1])]
    clips = {path for path in numbered if counts[path] == 1}
    if numbered_too or len(clips) < max(len(numbered) / 2, _MANY_FOLDERS):
        numbered = []
    dropped_last = set(numbered)
    speakers = {}
    for path in counts:
        folders = path[:-1] if path in dropped_last else path
        names = [name for name in folders if name.lower() not in GENERIC_FOLDERS]
        names = [name for name in names if not split_role(name)]
        names = [name for name in names if numbered_too or not _NUMBERED_PART.fullmatch(name)]
        if names:
            speakers[path] = {"speaker": names[-1]}
    return [
        replace(u, labels={**speakers[u.folders], **u.labels}) if u.folders in speakers else u
        for u in utterances
    ]


def check_label(label: str, utterances: Iterable[Utterance], option: str) -> None:
    """Raise an error that names the command-line `option`, unless an utterance has the label."""
    known = {"id"}
    for utterance in utterances:
        if utterance.label(label):
            return
        known.update(utterance.labels)
    raise SonantError(f"{option}: the data has no label '{label}'. {suggest(label, known)}")


def filter_utterances(utterances: list[Utterance], conditions: Sequence[str]) -> list[Utterance]:
    """Keep the utterances that meet all the conditions, such as `speaker=a,b` and `age>=18`."""
    kept = list(range(len(utterances)))
    for condition in conditions:
        if not (match := _CONDITION.fullmatch(condition)):
            raise SonantError(f"--where {condition}: write it like speaker=a,b or age>=18.")
        label, relation, operand = match.groups()
        values = label_values(utterances, label, f"--where {condition}")
        predicate = _make_predicate(relation, operand, condition, is_path=label in _PATH_LABELS)
        present = {values[i] for i in kept}
        passing = set(filter(predicate, present))
        kept = [i for i in kept if values[i] in passing]
        if not kept:
            hint = suggest(operand, filter(None, present))
            raise EmptySelectionError(f"--where {condition} leaves no utterances. {hint}")
    return [utterances[i] for i in kept]


def _make_predicate(
    relation: str, operand: str, condition: str, is_path: bool
) -> Callable[[str], bool]:
    """Return a function that says whether a label's value meets one condition."""
    if relation in ("=", "!="):
        choices = {operand, *map(str.strip, operand.split(","))}

        def is_chosen(value: str) -> bool:
            if is_path:
                return any(f"/{choice.strip('/')}/" in f"/{value}/" for choice in choices)
            return value in choices

        return lambda value: is_chosen(value) == (relation == "=")

    def compare(value: str) -> bool:
        if not value:
            return False
        try:
            return bool(_COMPARISONS[relation](float(value.replace(",", ".")), float(operand)))
        except ValueError:
            reason = f"'{value}' and '{operand}' are not both numbers. Use = or !=."
            raise SonantError(f"--where {condition}: {reason}") from None

    return compare
