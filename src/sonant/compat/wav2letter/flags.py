"""A gflags file, which remembers the flags that have been asked for.

flashlight's chain of sound effects, from its JSON.
"""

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

_T = TypeVar("_T", bool, int, float, str)
_FLAG_LINE = re.compile(r"--?(\w+)(?:\s*=\s*|\s+|$)(.*)")
_BOOLEANS = dict.fromkeys(("", "true", "t", "1", "yes", "y"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "0", "no", "n"), False)
_MAX_INCLUDE_DEPTH = 10


class FlagsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: dict[
            str, tuple[str, str]
        ] = {}  # Each one's place and value. The last counts.
        self._used: set[str] = set()
        self._read(path, 0)

    def _read(self, path: Path, depth: int) -> None:
        for where, line in read_lines(path, UTF8_ONLY):
            if line.startswith("#"):
                continue
            if not (match := _FLAG_LINE.fullmatch(line)):
                raise SonantError(
                    f"{where}: this is not a flag. Write --name=value, or # before it."
                )
            name, value = match[1], re.sub(r"""^(["'])(.*)\1$""", r"\2", match[2])
            if name != "flagsfile":
                self._entries[name] = where, value
            elif depth == _MAX_INCLUDE_DEPTH:
                raise SonantError(f"{where}: the flagsfiles include each other. Remove this line.")
            else:
                self._read(self.resolve_path(value, where), depth + 1)

    def location(self, *names: str) -> str:
        """The place of the first of these that is given."""
        given = (f"{self._entries[name][0]}: --{name}" for name in names if name in self._entries)
        return next(given, str(self.path))

    def get(self, name: str, usual: _T) -> _T:
        """Its value, of the type of `usual`."""
        self._used |= {name, f"no{name}"} if isinstance(usual, bool) else {name}
        if name not in self._entries:
            return False if f"no{name}" in self._entries.keys() & self._used else usual  # type: ignore[return-value]
        value = self._entries[name][1]
        try:
            parsed = _BOOLEANS[value.lower()] if isinstance(usual, bool) else type(usual)(value)
            if isinstance(parsed, str) or not math.isnan(parsed):
                return parsed
        except (KeyError, ValueError, OverflowError):
            pass
        kind = {bool: "true or false", int: "a whole number"}.get(type(usual), "a number")
        raise SonantError(f"{self.location(name)}: this should be {kind}, not '{value[:40]}'.")

    def get_choice(self, name: str, *choices: str) -> str:
        """The first is the usual one."""
        if (value := self.get(name, choices[0])) not in choices:
            hint = f"Choose from: {', '.join(choices)}."
            raise SonantError(
                f"{self.location(name)}: sonant has nothing for '{value[:40]}'. {hint}"
            )
        return value

    def get_path(self, name: str, folder: str = "", usual: str = "") -> Path | None:
        """The file that a flag names, under the folder that another may."""
        value, prefix = self.get(name, usual), folder and self.get(folder, "")
        return (
            self.resolve_path(os.path.join(prefix, value), self.location(name)) if value else None
        )

    def resolve_path(self, name: str, where: str) -> Path:
        """From the working folder, as wav2letter would, or else from the flagsfile's."""
        for path in (Path(os.path.expanduser(name)), self.path.parent / name):
            if os.path.exists(path):
                return path.absolute()
        cure = "Fill in what is in brackets." if re.search(r"\[.*\]", name) else "Check the path."
        raise SonantError(f"{where}: {name} does not exist. {cure}")

    @property
    def unused(self) -> list[str]:
        return [f"--{name}" for name in self._entries if name not in self._used]


_PathResolver = Callable[[str, str], Path]


def read_sound_effects(path: Path, find: _PathResolver) -> list[RawConfig]:
    """Each as settings of ours."""
    try:
        document = json.loads(read_text(path, UTF8_ONLY))
    except (ValueError, RecursionError) as error:
        where = f"{path}:{getattr(error, 'lineno', 1)}"
        raise SonantError(f"{where}: this is not JSON. Check its commas and brackets.") from None
    chain = next(iter(document.values()), None) if isinstance(document, dict) else document
    if not isinstance(chain, list) or not all(isinstance(one, dict) for one in chain):
        raise SonantError(f'{path}: write it as {{"soundEffectChain": [{{"type": …}}, …]}}')
    effects = []
    for number, entry in enumerate(chain, start=1):
        where, fields = f"{path}: effect {number}", RawConfig()
        for key, value in entry.items():  # Its settings are in an object named after its type.
            fields |= value if isinstance(value, dict) else {key: value}
        fields = {key.rstrip("_"): value for key, value in fields.items()}
        effect = _convert_effect(fields, where, find)
        effects.append(effect | {"probability": fields.pop("proba", 1.0)})
        if fields:
            log.warning("%s has settings that mean nothing here: %s", where, ", ".join(fields))
    return effects


def _convert_effect(fields: dict[str, Any], where: str, find: _PathResolver) -> RawConfig:
    """What is used is taken out of `fields`."""

    def span(name: str, least: float, most: float) -> list[Any]:
        low, high = (name.format(end, end.lower()) for end in ("Min", "Max"))
        return [fields.pop(low, least), fields.pop(high, most)]

    match kind := fields.pop("type", None):
        case "AdditiveNoise":
            return {
                "kind": "background",
                "source": str(find(str(fields.pop("listFilePath", "[listFilePath]")), where)),
                "snr_db": span("{1}Snr", 0, 30),
                "clips": span("nClips{0}", 1, 3),
                "share": fields.pop("ratio", 1.0),
            }
        case "Amplify":
            return {"kind": "gain", "factor": span("ratio{0}", 1, 1)}
        case "ClampAmplitude":
            return {"kind": "clamp", "limit": 1}
        case "Normalize":
            return {"kind": "peak", "only_down": fields.pop("normalizeOnlyIfTooHigh", True)}
        case "ReverbEcho":
            wet, seconds = span("initial{0}", 0, 0.3), span("rt60{0}", 0.3, 1.3)
            return {"kind": "reverb", "wet": wet, "rt60_seconds": seconds}
        case "TimeStretch":
            return {"kind": "stretch", "factor": span("{1}Factor", 0.8, 1.25)}
    known = "AdditiveNoise Amplify ClampAmplitude Normalize ReverbEcho TimeStretch".split()
    raise SonantError(f"{where}: there is no type {kind!r}. {suggest(kind, known)}")
