"""Which utterances are for training, validation and testing."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

from sonant.corpus.utterance import Utterance
from sonant.errors import SonantError, suggest
from sonant.seeds import derive_seed

Role = Literal["train", "valid", "test"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "development"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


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
