"""What a flagsfile asks for: a recipe, data and a folder."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from sonant.console import log
from sonant.errors import SonantError
from sonant.settings import Document
from sonant.training.documents import Draft
from sonant.training.wav2letter.flags import Flags
from sonant.training.wav2letter.joint import JointRecipe
from sonant.training.wav2letter.recipes import FOR_EVER, FlagRecipe


class Translation(NamedTuple):
    draft: Draft
    train: list[Path]
    valid: dict[str, Path]
    limits: Document
    """On each training utterance."""
    out: Path | None


def translate(path: Path, needs_train: bool, needs_valid: bool, needs_out: bool) -> Translation:
    """The command line wins, so flags that it replaces are not looked into."""
    flags = Flags(path)
    recipe = (JointRecipe if flags.get("criterion", "") == "cpc" else FlagRecipe)(flags)
    train = [file for _, file in _lists(flags, recipe.lists)] if needs_train else []
    if any("unsupervised" in one["tasks"] for one in recipe.draft.document.get("stages", ())):
        for at, (_, file) in enumerate(_lists(flags, "train")):
            source = {"path": str(file), "mix_into": "unlabelled" if at else None}
            recipe.draft.set(("data", f"unlabelled{at or ''}"), source, flags.where("train"))
    valid: dict[str, Path] = {}
    for tag, file in _lists(flags, "valid") if needs_valid else ():
        valid[f"{tag}{len(valid) + 1}" if tag in valid else tag] = file
    folder, name = flags.get("rundir", ""), flags.get("runname", "")
    out = Path(folder, name).expanduser() if needs_out and (folder or name) else None
    if out and re.search(r"\[.*\]", str(out)):
        raise SonantError(f"{flags.where('rundir')}: fill in what is in brackets, or pass --out.")
    limits = {
        ours: value * scale
        for theirs, ours, scale in (
            ("minisz", "min_seconds", 0.001),
            ("maxisz", "max_seconds", 0.001),
            ("mintsz", "min_characters", 1),
            ("maxtsz", "max_characters", 1),
        )
        if 0 < (value := flags.get(theirs, 0)) < FOR_EVER
    }
    for replaced in ("train", recipe.lists, "valid", "datadir"):
        flags.get(replaced, "")
    if flags.unused:
        log.warning("%s: flags that mean nothing here: %s", path, " ".join(flags.unused))
    return Translation(recipe.draft, train, valid, limits, out)


def _lists(flags: Flags, name: str) -> list[tuple[str, Path]]:
    """Each list file, with its tag."""
    lists = []
    for entry in filter(None, map(str.strip, flags.get(name, "").split(","))):
        tagged = re.fullmatch(r"([^:/\\]{2,}):(.+)", entry)
        tag, file = tagged.groups() if tagged else (Path(entry).stem, entry)
        path = flags.find(os.path.join(flags.get("datadir", ""), file), flags.where(name))
        lists.append((re.sub(r"^(-|(?=train$))|[^\w-]", "_", tag)[:50], path))
    return lists
