"""Parsing wav2letter's gflags files, and flashlight's JSON files of sound effects."""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sonant.utils.console import log
from sonant.utils.errors import SonantError, suggest
from sonant.utils.settings import RawConfig
from sonant.utils.text_files import UTF8_ONLY, read_lines, read_text

_FLAG_LINE = re.compile(r"--?(\w+)(?:\s*=\s*|\s+|$)(.*)")
_BOOLEANS = dict.fromkeys(("", "true", "t", "1", "yes", "y"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "0", "no", "n"), False)
_MAX_INCLUDE_DEPTH = 10
_EFFECT_TYPES = "AdditiveNoise Amplify ClampAmplitude Normalize ReverbEcho TimeStretch".split()

_T = TypeVar("_T", bool, int, float, str)
_PathResolver = Callable[[str, str], Path]


class FlagsFile:
    """A parsed gflags file, with any that it includes. It remembers which flags have been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: dict[str, tuple[str, str]] = {}  # Each flag's last location and value.
        self._used: set[str] = set()
        self._read(path, depth=0)

    def _read(self, path: Path, depth: int) -> None:
        for where, line in read_lines(path, UTF8_ONLY):
            if line.startswith("#"):
                continue
            match = _FLAG_LINE.fullmatch(line)
            if not match:
                cure = "Write --name=value, or # before it."
                raise SonantError(f"{where}: this is not a flag. {cure}")
            name, value = match[1], re.sub(r"""^(["'])(.*)\1$""", r"\2", match[2])
            if name != "flagsfile":
                self._entries[name] = where, value
            elif depth == _MAX_INCLUDE_DEPTH:
                raise SonantError(f"{where}: the flagsfiles include each other. Remove this line.")
            else:
                self._read(self.resolve_path(value, where), depth + 1)

    def location(self, *names: str) -> str:
        """Return `FILE:LINE: --NAME` for the first of these flags that is set, or else the file."""
        for name in names:
            if name in self._entries:
                return f"{self._entries[name][0]}: --{name}"
        return str(self.path)

    def get(self, name: str, default: _T) -> _T:
        """Return a flag's value, parsed as the type of `default`. `--noNAME` makes a bool false."""
        self._used |= {name, f"no{name}"} if isinstance(default, bool) else {name}
        if name not in self._entries:
            is_negated = f"no{name}" in self._entries.keys() & self._used
            return False if is_negated else default  # type: ignore[return-value]
        value = self._entries[name][1]
        try:
            parsed = _BOOLEANS[value.lower()] if isinstance(default, bool) else type(default)(value)
            if isinstance(parsed, str) or not math.isnan(parsed):
                return parsed
        except (KeyError, ValueError, OverflowError):
            pass
        kind = {bool: "true or false", int: "a whole number"}.get(type(default), "a number")
        raise SonantError(f"{self.location(name)}: this should be {kind}, not '{value[:40]}'.")

    def get_choice(self, name: str, *choices: str, default: str = "") -> str:
        """Return a flag's value, which must be one of `choices`. The first is the usual default."""
        value = self.get(name, default or choices[0])
        if value not in choices:
            reason = f"sonant has nothing for '{value[:40]}'. Choose from: {', '.join(choices)}."
            raise SonantError(f"{self.location(name)}: {reason}")
        return value

    def get_path(self, name: str, folder_flag: str = "", default: str = "") -> Path | None:
        """Return the file that a flag names, within the folder that `folder_flag` may name."""
        value, folder = self.get(name, default), folder_flag and self.get(folder_flag, "")
        if not value:
            return None
        return self.resolve_path(os.path.join(folder, value), self.location(name))

    def resolve_path(self, name: str, where: str) -> Path:
        """Find a file from the working folder, as wav2letter does, or else from the flagsfile's."""
        for path in (Path(os.path.expanduser(name)), self.path.parent / name):
            if os.path.exists(path):
                return path.absolute()
        cure = "Fill in what is in brackets." if re.search(r"\[.*\]", name) else "Check the path."
        raise SonantError(f"{where}: {name} does not exist. {cure}")

    @property
    def unused(self) -> list[str]:
        """The flags that are set, but have never been read."""
        return [f"--{name}" for name in self._entries if name not in self._used]


def read_sound_effects(path: Path, resolve_path: _PathResolver) -> list[RawConfig]:
    """Convert flashlight's chain of sound effects to the settings of sonant's augmentations."""
    try:
        document = json.loads(read_text(path, UTF8_ONLY))
    except (ValueError, RecursionError) as error:
        where = f"{path}:{getattr(error, 'lineno', 1)}"
        raise SonantError(f"{where}: this is not JSON. Check its commas and brackets.") from None
    chain = next(iter(document.values()), None) if isinstance(document, dict) else document
    if not isinstance(chain, list) or not all(isinstance(entry, dict) for entry in chain):
        raise SonantError(f'{path}: write it as {{"soundEffectChain": [{{"type": …}}, …]}}')
    effects = []
    for number, entry in enumerate(chain, start=1):
        where, fields = f"{path}: effect {number}", RawConfig()
        for key, value in entry.items():  # Its settings are in an object named after its type.
            fields |= value if isinstance(value, dict) else {key: value}
        fields = {key.rstrip("_"): value for key, value in fields.items()}
        effect = _convert_effect(fields, where, resolve_path)
        effects.append(effect | {"probability": fields.pop("proba", 1.0)})
        if fields:
            log.warning("%s has settings that mean nothing here: %s", where, ", ".join(fields))
    return effects


def _convert_effect(fields: dict[str, Any], where: str, resolve_path: _PathResolver) -> RawConfig:
    """Convert one effect, and remove from `fields` those that are used."""
    pop = fields.pop
    match effect_type := pop("type", None):
        case "AdditiveNoise":
            return {
                "kind": "background",
                "source": str(resolve_path(str(pop("listFilePath", "[listFilePath]")), where)),
                "snr_db": [pop("minSnr", 0), pop("maxSnr", 30)],
                "clips": [pop("nClipsMin", 1), pop("nClipsMax", 3)],
                "share": pop("ratio", 1.0),
            }
        case "Amplify":
            return {"kind": "gain", "factor": [pop("ratioMin", 1), pop("ratioMax", 1)]}
        case "ClampAmplitude":
            return {"kind": "clamp", "limit": 1}
        case "Normalize":
            return {"kind": "peak", "only_down": pop("normalizeOnlyIfTooHigh", True)}
        case "ReverbEcho":
            wet = [pop("initialMin", 0), pop("initialMax", 0.3)]
            rt60 = [pop("rt60Min", 0.3), pop("rt60Max", 1.3)]
            return {"kind": "reverb", "wet": wet, "rt60_seconds": rt60}
        case "TimeStretch":
            return {"kind": "stretch", "factor": [pop("minFactor", 0.8), pop("maxFactor", 1.25)]}
    hint = suggest(effect_type, _EFFECT_TYPES)
    raise SonantError(f"{where}: there is no type {effect_type!r}. {hint}")
