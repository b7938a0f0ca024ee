"""Which utterances are for training, validation and testing."""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from sonant.corpus.utterance import Utterance
from sonant.errors import SonantError, suggest
from sonant.seeds import derive_seed

Role = Literal["train", "valid", "test"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "development"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
USUAL_HOLD_OUT = 0.05
_ENOUGH_SPEAKERS = 10
_ENOUGH_RECORDINGS = 10
_MOST_HELD_OUT = 500


class HeldOut(NamedTuple):
    """The arguments with which `hold_out` parts a corpus the same way again."""

    share: float = USUAL_HOLD_OUT
    label: str | None = None


@lru_cache(maxsize=1024)
def role_of(split: str) -> Role | None:
    """`train-clean` is for training. In `train_dev`, the guarded word decides."""
    roles = {_ROLES.get(word) for word in re.split(r"[^a-z]+", split.lower())}
    guarded_first: tuple[Role, ...] = ("test", "valid", "train")
    return next((role for role in guarded_first if role in roles), None)


def choose_splits(
    splits: Sequence[str], asked: str | None, role: Role | None, path: Path
) -> Sequence[str]:
    """The splits meant by the name `asked`, or without one, by the use that they are for."""
    if asked is not None:
        if same := [split for split in splits if split.casefold() == asked.casefold()]:
            return same
        role = _ROLES.get(asked.lower())
    elif role is None or not any(map(role_of, splits)):
        return splits
    if chosen := [split for split in splits if role and role_of(split) == role]:
        return [split for split in chosen if split.casefold() == role] or chosen
    if not any(splits):
        raise SonantError(f"{path} has no splits. Leave out ':{asked}' to use all of it.")
    raise SonantError(
        f"{path} has no '{asked or role}' split. Name one as {path.name}:SPLIT. "
        + suggest(asked or "", filter(None, splits))
    )


def sample(utterances: Sequence[Utterance], count: int | None) -> list[Utterance]:
    """`count` utterances at random, the same ones in every run. More only adds to them."""
    return sorted(utterances, key=lambda utterance: derive_seed("sample", utterance.id))[:count]


def hold_out(
    utterances: Sequence[Utterance], share: float, label: str | None = None
) -> tuple[list[Utterance], list[Utterance], str]:
    """Training utterances, validation utterances, and what was kept whole in parting them.

    No seed takes part, so all runs on one corpus are validated on the same utterances.
    """
    unit, group_of = _grouping(utterances, label)
    groups: dict[Hashable, list[Utterance]] = {}
    for utterance in utterances:
        groups.setdefault(group_of(utterance), []).append(utterance)
    target = min(share * len(utterances), _MOST_HELD_OUT)
    order = sorted(groups.values(), key=lambda group: derive_seed("hold out", group[0].id))
    held: set[str] = set()
    for group in order[:-1]:
        # A speaker with half the corpus is too dear to validate on.
        if len(held) < target and len(held) + len(group) <= 2 * target:
            held.update(utterance.id for utterance in group)
    held = held or {utterance.id for utterance in min(order, key=len)}
    kept = [utterance for utterance in utterances if utterance.id not in held]
    return kept, [utterance for utterance in utterances if utterance.id in held], unit


def _grouping(
    utterances: Sequence[Utterance], label: str | None
) -> tuple[str, Callable[[Utterance], Hashable]]:
    ways: dict[str, Callable[[Utterance], Hashable]] = {
        "utterance": lambda utterance: utterance.id,
        "recording": lambda utterance: utterance.audio.source,
    }
    for name in {name for utterance in utterances for name in utterance.labels}:
        ways[name] = _label_of(name)

    def count(name: str) -> int:
        return len(set(map(ways[name], utterances))) if name in ways else 0

    if label is None:
        if count("speaker") >= _ENOUGH_SPEAKERS:
            label = "speaker"
        else:
            label = "recording" if count("recording") >= _ENOUGH_RECORDINGS else "utterance"
    elif label not in ways:
        raise SonantError(f"--split-by: the data has no label '{label}'. {suggest(label, ways)}")
    if count(label) < 2:
        raise SonantError(
            f"All the training data has one {label}, so none can be held out. "
            "Choose another --split-by, or give --valid."
        )
    return label, ways[label]


def _label_of(name: str) -> Callable[[Utterance], str]:
    return lambda utterance: utterance.labels.get(name, "")
