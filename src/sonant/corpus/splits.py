"""Deciding which of a corpus's splits are for training, validation and testing.

A split's *name* is whatever the corpus calls it, such as `dev-clean`. Its *role* is `train`,
`valid` or `test`. The role follows from the name, unless the `--split` option assigns one. That
option is passed around as `assignments`, which maps a role to comma-separated names or wildcards.
"""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Literal

from sonant.corpus.utterance import Problem, Utterance
from sonant.utils.console import format_first_few
from sonant.utils.errors import SonantError, suggest
from sonant.utils.seeds import derive_seed

SplitRole = Literal["train", "valid", "test"]

_ROLE_PRIORITY: tuple[SplitRole, ...] = ("test", "valid", "train")
"""A name with several roles takes the first of these, so held-out data is never trained on."""
_ROLES: dict[str, SplitRole] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "development"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# These are only ever suggested: `tr` and `te` are also the codes of Turkish and Telugu.
_ABBREVIATIONS: dict[str, SplitRole] = {
    **dict.fromkeys(("tr", "trn", "tra"), "train"),
    **dict.fromkeys(("va", "vl", "cv", "dv", "dt", "vld", "devel"), "valid"),
    **dict.fromkeys(("te", "ts", "tt", "et", "ev", "tst", "held", "heldout", "holdout"), "test"),
}
_NEGATED = re.compile(r"(?i)(?<![a-z])(not?|non|without|except|minus)[\W_]+(for[\W_]+)?[a-z]+")
_ROLE_NOUNS: dict[SplitRole, str] = {"train": "training", "valid": "validation", "test": "testing"}


def _name_words(split: str) -> list[str]:
    return re.findall(r"[a-z]+", split.lower())


def _strictest_role(roles: Iterable[SplitRole | None]) -> SplitRole | None:
    present = set(roles)
    return next((role for role in _ROLE_PRIORITY if role in present), None)


@lru_cache(maxsize=1024)
def split_role(split: str) -> SplitRole | None:
    """Return the role that a name states: `train` for `train-clean`, `valid` for `train_dev`."""
    return _strictest_role(map(_ROLES.get, _name_words(split)))


@lru_cache(maxsize=1024)
def guess_role(split: str) -> SplitRole | None:
    """Return the role that a name states, or seems to have if it is abbreviated or misspelt."""
    role = split_role(split) or _compound_role(split)
    return role or _strictest_role(map(_fuzzy_role, _name_words(split)))


def _compound_role(split: str) -> SplitRole | None:
    """Return the role of a name such as `trainset` or `testdata`."""
    return split_role(re.sub(r"(?i)(set|data)s?(?![a-z])", " ", split))


def _fuzzy_role(word: str) -> SplitRole | None:
    """Return the role of an abbreviation, or of a word that is one typo from a role's name."""
    if len(word) < 4 or word in _ABBREVIATIONS:
        return _ABBREVIATIONS.get(word)
    from rapidfuzz.distance import OSA

    near = (name for name in _ROLES if name[0] == word[0] and OSA.distance(name, word) <= 1)
    return _strictest_role(_ROLES[name] for name in near if len(name) > 3)


def _split_patterns(assignments: Mapping[str, str]) -> list[tuple[SplitRole, str]]:
    return [
        (role, pattern)
        for role in _ROLE_PRIORITY
        for pattern in map(str.strip, assignments.get(role, "").split(","))
        if pattern
    ]


def assigned_role(split: str, assignments: Mapping[str, str]) -> SplitRole | None:
    """Return the role that `--split` assigns to a split, if any.

    An exact name beats a wildcard. A wildcard never applies to a name that states its own role, so
    that `--split 'train=*'` never takes in a test split.
    """
    name, patterns = split.casefold(), _split_patterns(assignments)
    if named := [role for role, pattern in patterns if name == pattern.casefold()]:
        return named[0]
    matched = (role for role, pattern in patterns if fnmatchcase(name, pattern.casefold()))
    return None if split_role(split) else next(matched, None)


def unmatched_patterns(splits: Collection[str], assignments: Mapping[str, str]) -> list[str]:
    """Return the `--split` assignments that match none of these splits."""
    return [
        f"{role}={pattern}"
        for role, pattern in _split_patterns(assignments)
        if not any(fnmatchcase(name.casefold(), pattern.casefold()) for name in splits)
    ]


def find_split_folder(folders: Sequence[str], assignments: Mapping[str, str]) -> str:
    """Return the folder on a file's path that names its split, or "" if none does.

    A folder that `--split` assigns to validation or testing takes precedence.
    """
    roles = {name: assigned_role(name, assignments) for name in folders} if assignments else {}
    set_aside = [name for name, role in roles.items() if role in ("valid", "test")]
    return next(iter([*set_aside, *filter(split_role, folders), *filter(roles.get, folders)]), "")


def look_like_splits(names: Collection[str]) -> bool:
    """Return whether these file or folder names seem to include a validation or test split."""
    guesses = {name: role for name in names if (role := guess_role(name))}
    roles = set(guesses.values())
    # Two letters may be someone's initials, and a misspelling may be a name such as Tess.
    words = _name_words(" ".join(guesses))
    is_spelt_out = any(_compound_role(w) or (len(w) > 2 and w in _ABBREVIATIONS) for w in words)
    is_likely = is_spelt_out or (len(roles) > 1 and 2 * len(guesses) >= len(names))
    return len(names) > 1 and is_likely and bool(roles - {"train"})


class SplitResolver:
    """Assigns roles to the splits of one corpus, and chooses the splits that a command reads.

    `are_declared` is true if the corpus's rows name their splits. It is false if the names are only
    those of files or folders, which might as well be speakers or places.
    """

    def __init__(
        self,
        path: Path,
        names: Iterable[str],
        assignments: Mapping[str, str],
        are_declared: bool,
        is_v1: bool = False,
    ) -> None:
        self._path, self._is_v1 = path, is_v1
        self._roles = {
            name: assigned_role(name, assignments) or split_role(name) for name in sorted(names)
        }
        named = [name for name in self._roles if name]
        if not named:
            self._roles = dict.fromkeys(self._roles)
        if not is_v1:
            assigned = {pattern.casefold() for _, pattern in _split_patterns(assignments)}
            for name in named:  # `not_train` is not for training, but `train_no_dev` is.
                positive = _NEGATED.sub(" ", name)
                if positive != name and name.casefold() not in assigned:
                    self._roles[name] = split_role(positive)
                self._roles[name] = self._roles[name] or _compound_role(positive)
        if are_declared:
            has_held_out = any(guess_role(name) in ("valid", "test") for name in named)
            seem_real = len(self._roles) > 1 or has_held_out
        else:
            seem_real = look_like_splits(named)
        self._are_real_splits = any(self._roles.values()) or (seem_real and not is_v1)

    def choose(self, requested: str | None, role: SplitRole | None) -> list[str]:
        """Return the splits that the user `requested` by name, or else those that have `role`."""
        if requested is not None:
            if same := [name for name in self._roles if name.casefold() == requested.casefold()]:
                return same
            role = _ROLES.get(requested.lower())
        elif role is None or not self._are_real_splits:
            return list(self._roles)
        if chosen := [name for name, its_role in self._roles.items() if role and its_role == role]:
            exact = [name for name in chosen if name.casefold() == role]
            return exact if exact and self._is_v1 else chosen
        raise self._no_split_error(requested, role)

    def _no_split_error(self, requested: str | None, role: SplitRole | None) -> SonantError:
        path, named = self._path, [name for name in self._roles if name]
        if not named:
            return SonantError(f"{path} has no splits. Leave out ':{requested}' to use all of it.")
        if role and not any(self._roles.values()):
            return SonantError(
                f"{path} has the splits {format_first_few(named)}, and it is not clear which is "
                f"for {_ROLE_NOUNS[role]}. Say which is which, as in: {_example_options(named)}. "
                "To train on all of them, pass --split 'train=*'."
            )
        cure = ""
        if role and not all(self._roles.values()):
            unclear = next(name for name, its_role in self._roles.items() if not its_role)
            option = shlex.quote(f"{role}={'NAME' if unclear else '*'}")
            cure = f", or say what is for {_ROLE_NOUNS[role]} with --split {option}"
        return SonantError(
            f"{path} has no '{requested or role}' split. Name one as {path.name}:SPLIT{cure}. "
            + suggest(requested or "", named)
        )

    def role(self, name: str) -> SplitRole | None:
        """Return the role of a split, or `None` if it has none."""
        return self._roles.get(name)

    @property
    def renamed(self) -> dict[str, str]:
        """The new name of each split whose own name does not state its role: the role itself."""
        return {
            name: role for name, role in self._roles.items() if role and role != split_role(name)
        }

    def is_unclear(self, name: str) -> bool:
        """Return whether a split has no role, so that commands use it only when told to."""
        return bool(name) and self._are_real_splits and not self.role(name)

    def explain_unclear(self, name: str) -> str:
        """Say why a split with no role is not used, and which option would give it one."""
        if role := guess_role(name):
            return (
                f"it is not clear that the split '{name}' is for {_ROLE_NOUNS[role]}. "
                f"If it is, correct its name or pass {_example_options([name])}."
            )
        return (
            f"the split '{name}' is not named for training, validation or testing. "
            f"To train on it, pass {_example_options([name])}."
        )

    def skipped_problem(self, name: str, first_where: str, count: int) -> Problem:
        """Return the one `Problem` that accounts for all the entries of an unused split."""
        where, reason = str(self._path), f"the split '{name}' was not asked for."
        if role := self.role(name) or (None if self.is_unclear(name) else split_role(name)):
            reason = f"the split '{name}' is for {_ROLE_NOUNS[role]}, and is not used here."
        elif self.is_unclear(name):
            where, reason = first_where, self.explain_unclear(name)
        return Problem("", where, reason, name, kind="skipped", count=count)


def find_split_label(utterances: Sequence[Utterance]) -> str | None:
    """Find a label whose values are all split names, such as a column `usage` of train and test."""
    for label, value in utterances[0].labels.items():
        if split_role(value):
            values = {utterance.labels.get(label, "") for utterance in utterances} - {""}
            roles = {split_role(value) if " " not in value else None for value in values}
            if None not in roles and "train" in roles and len(roles) > 1:
                return label
    return None


def _example_options(names: Sequence[str]) -> str:
    """Suggest `--split` options for these names, to show in a message."""
    by_role: dict[SplitRole, list[str]] = {}
    for name in names[:10]:
        if role := guess_role(name):
            by_role.setdefault(role, []).append(name)
    if not by_role:
        by_role = {"train": [names[0]], "test": list(names[1:2])}
    return " ".join(
        f"--split {shlex.quote(role + '=' + ','.join(by_role[role]))}"
        for role in _ROLE_NOUNS
        if by_role.get(role)
    )


def sample_utterances(utterances: Sequence[Utterance], count: int | None) -> list[Utterance]:
    """Return a random sample that is the same in every run. A larger `count` only adds to it."""
    return sorted(utterances, key=lambda utterance: derive_seed("sample", utterance.id))[:count]
