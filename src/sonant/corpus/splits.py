"""Which utterances are for training, validation and testing."""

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
    found = set(roles)
    return next((role for role in _ROLE_PRIORITY if role in found), None)


@lru_cache(maxsize=1024)
def split_role(split: str) -> SplitRole | None:
    """`train-clean` is for training. In `train_dev`, the guarded word decides."""
    return _strictest_role(map(_ROLES.get, _name_words(split)))


@lru_cache(maxsize=1024)
def guess_role(split: str) -> SplitRole | None:
    """The role that a name has, or seems to have if it is abbreviated or misspelt."""
    return (
        split_role(split)
        or _compound_role(split)
        or _strictest_role(map(_fuzzy_role, _name_words(split)))
    )


def _compound_role(split: str) -> SplitRole | None:
    """Of a name such as `trainset` or `testdata`."""
    return split_role(re.sub(r"(?i)(set|data)s?(?![a-z])", " ", split))


def _fuzzy_role(word: str) -> SplitRole | None:
    if len(word) < 4 or word in _ABBREVIATIONS:
        return _ABBREVIATIONS.get(word)
    from rapidfuzz.distance import OSA

    near = (name for name in _ROLES if name[0] == word[0] and OSA.distance(name, word) <= 1)
    return _strictest_role(_ROLES[name] for name in near if len(name) > 3)


def _split_patterns(given: Mapping[str, str]) -> list[tuple[SplitRole, str]]:
    pairs = (
        (role, name.strip()) for role in _ROLE_PRIORITY for name in given.get(role, "").split(",")
    )
    return [(role, pattern) for role, pattern in pairs if pattern]


def assigned_role(split: str, given: Mapping[str, str]) -> SplitRole | None:
    """The role that `--split` gives a name. A name beats a wildcard, as does a name that says
    what it is for, so that `--split 'train=*'` never takes in a test split."""
    name, patterns = split.casefold(), _split_patterns(given)
    if named := [role for role, pattern in patterns if name == pattern.casefold()]:
        return named[0]
    matched = (role for role, pattern in patterns if fnmatchcase(name, pattern.casefold()))
    return None if split_role(split) else next(matched, None)


def unmatched_patterns(splits: Collection[str], given: Mapping[str, str]) -> list[str]:
    """The parts of `--split` that name none of these splits."""
    return [
        f"{role}={pattern}"
        for role, pattern in _split_patterns(given)
        if not any(fnmatchcase(name.casefold(), pattern.casefold()) for name in splits)
    ]


def find_split_folder(folders: Sequence[str], given: Mapping[str, str]) -> str:
    """Which of a file's folders is its split, if any. One that `--split` sets aside comes first."""
    roles = {name: assigned_role(name, given) for name in folders} if given else {}
    set_aside = [name for name, role in roles.items() if role in ("valid", "test")]
    return next(iter([*set_aside, *filter(split_role, folders), *filter(roles.get, folders)]), "")


def look_like_splits(names: Collection[str]) -> bool:
    """Whether these files or folders seem to set data aside for validation or testing."""
    guesses = {name: role for name in names if (role := guess_role(name))}
    roles = set(guesses.values())
    # Two letters may be someone's initials, and a misspelling may be a name such as Tess.
    words = _name_words(" ".join(guesses))
    is_spelt_out = any(
        _compound_role(word) or (word[2:] and word in _ABBREVIATIONS) for word in words
    )
    is_likely = is_spelt_out or (len(roles) > 1 and 2 * len(guesses) >= len(names))
    return len(names) > 1 and is_likely and bool(roles - {"train"})


class SplitResolver:
    """The splits of one corpus, and what each is for."""

    def __init__(
        self,
        path: Path,
        names: Iterable[str],
        given: Mapping[str, str],
        are_declared: bool,
        as_version_1: bool = False,
    ) -> None:
        """`given` is the `--split` option. Splits `are_declared` if the rows name them, and not
        if they are only the names of files or folders, which may as well be speakers or places."""
        self._path, self._as_version_1 = path, as_version_1
        self._roles = {
            name: assigned_role(name, given) or split_role(name) for name in sorted(names)
        }
        if not (named := [name for name in self._roles if name]):
            self._roles = dict.fromkeys(self._roles)
        if named and not as_version_1:
            for name in named:  # `not_train` is not for training, and `train_no_dev` is.
                meant = _NEGATED.sub(" ", name)
                is_named = name.casefold() in (x.casefold() for _, x in _split_patterns(given))
                role = self._roles[name] if is_named or meant == name else split_role(meant)
                self._roles[name] = role or _compound_role(meant)
        is_held_out = any(guess_role(name) in ("valid", "test") for name in named)
        are_apart = len(self._roles) > 1 or is_held_out if are_declared else look_like_splits(named)
        self._are_real_splits = any(self._roles.values()) or (are_apart and not as_version_1)

    def choose(self, asked: str | None, role: SplitRole | None) -> list[str]:
        """The splits meant by the name `asked`, or without one, by the use that they are for."""
        if asked is not None:
            if same := [name for name in self._roles if name.casefold() == asked.casefold()]:
                return same
            role = _ROLES.get(asked.lower())
        elif role is None or not self._are_real_splits:
            return list(self._roles)
        if chosen := [name for name, its_role in self._roles.items() if role and its_role == role]:
            exact = [name for name in chosen if name.casefold() == role]
            return exact if exact and self._as_version_1 else chosen
        raise self._no_split_error(asked, role)

    def _no_split_error(self, asked: str | None, role: SplitRole | None) -> SonantError:
        path, named = self._path, [name for name in self._roles if name]
        if not named:
            return SonantError(f"{path} has no splits. Leave out ':{asked}' to use all of it.")
        if role and not any(self._roles.values()):
            return SonantError(
                f"{path} has the splits {format_first_few(named)}, and it is not clear which is for "  # noqa: E501
                f"{_ROLE_NOUNS[role]}. Say which is which, as in: {_example_options(named)}. "
                "To train on all of them, pass --split 'train=*'."
            )
        cure = ""
        if role and not all(self._roles.values()):
            unclear = next(name for name, its_role in self._roles.items() if not its_role)
            option = shlex.quote(f"{role}={'NAME' if unclear else '*'}")
            cure = f", or say what is for {_ROLE_NOUNS[role]} with --split {option}"
        return SonantError(
            f"{path} has no '{asked or role}' split. Name one as {path.name}:SPLIT{cure}. "
            + suggest(asked or "", named)
        )

    def role(self, name: str) -> SplitRole | None:
        return self._roles.get(name)

    @property
    def renamed(self) -> dict[str, str]:
        """A split whose name does not show its role is known by that role from here on."""
        return {
            name: role for name, role in self._roles.items() if role and role != split_role(name)
        }

    def is_unclear(self, name: str) -> bool:
        """Whether no command takes this split unless it is told to."""
        return bool(name) and self._are_real_splits and not self.role(name)

    def explain_unclear(self, name: str) -> str:
        if role := guess_role(name):
            return (
                f"it is not clear that the split '{name}' is for {_ROLE_NOUNS[role]}. "
                f"If it is, correct its name or pass {_example_options([name])}."
            )
        return (
            f"the split '{name}' is not named for training, validation or testing. "
            f"To train on it, pass {_example_options([name])}."
        )

    def skipped_problem(self, name: str, first_place: str, count: int) -> Problem:
        """The account of a whole split that was not chosen."""
        where, reason = str(self._path), f"the split '{name}' was not asked for."
        if role := self.role(name) or (None if self.is_unclear(name) else split_role(name)):
            reason = f"the split '{name}' is for {_ROLE_NOUNS[role]}, and is not used here."
        elif self.is_unclear(name):
            where, reason = first_place, self.explain_unclear(name)
        return Problem("", where, reason, name, kind="skipped", count=count)


def find_split_label(utterances: Sequence[Utterance]) -> str | None:
    """A label whose values are all names of splits, such as a column `usage` of train and test."""
    for label, value in utterances[0].labels.items():
        if split_role(value):
            values = {utterance.labels.get(label, "") for utterance in utterances} - {""}
            roles = {split_role(value) if " " not in value else None for value in values}
            if None not in roles and "train" in roles and len(roles) > 1:
                return label
    return None


def _example_options(names: Sequence[str]) -> str:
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
    """`count` utterances at random, the same ones in every run. More only adds to them."""
    return sorted(utterances, key=lambda utterance: derive_seed("sample", utterance.id))[:count]
