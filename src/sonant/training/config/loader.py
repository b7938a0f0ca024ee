"""Putting a recipe's document together from presets, files and overrides.

Nothing here needs PyTorch, so presets list at once and a run's folder exists at once.
"""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from sonant.utils.errors import SonantError, suggest
from sonant.utils.schedules import Schedule
from sonant.utils.settings import KeyPath, RawConfig, SettingError, merge_configs
from sonant.utils.text_files import UTF8_ONLY, read_text

PRESETS_DIR = Path(__file__).parents[2] / "presets"
SCHEMA_PATH = PRESETS_DIR.with_name("recipe.schema.json")
DEFAULT_PRESET = "ctc"
_MAX_VALUES = 100_000  # Aliases can make a small file stand for billions.
_MAX_DEPTH = 50  # Of keys and lists inside each other, and of recipes that extend each other.
# PyYAML lets the others out for a value that does not fit its tag, such as `!!int x`.
_YAML_ERRORS = yaml.YAMLError, ValueError, LookupError

Overrides = Mapping[str, Any] | Sequence[str]
"""`{"a.b": c}`, or as on the command line, `["a.b=c"]`."""


def preset_path(name: str) -> Path:
    if name not in (names := list_presets()):
        raise SonantError(f"There is no preset '{name}'. {suggest(name, names)}")
    return PRESETS_DIR / f"{name}.yaml"


def list_presets() -> dict[str, str]:
    """Each preset's name, and the comment on its first line."""
    files = sorted(PRESETS_DIR.glob("*.yaml"))
    return {file.stem: read_text(file).partition("\n")[0].lstrip("# ") for file in files}


def to_yaml(document: RawConfig) -> str:
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=100)


@dataclass
class RecipeBuilder:
    """A recipe as plain data, which remembers where each value was written."""

    document: RawConfig = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)

    def add_file(self, path: Path, within: tuple[Path, ...] = ()) -> None:
        """Lay a recipe file over the draft, after whatever it extends."""
        if path.resolve() in within:
            raise SonantError(f"{path} extends itself. Remove an 'extends' line.")
        if len(within) > _MAX_DEPTH:
            raise SonantError(f"{path} is extended through over {_MAX_DEPTH} files. Merge some.")
        document, origins = _read_yaml(path)
        has_heads = isinstance(document.get("model"), dict) and "heads" in document["model"]
        if parent := document.pop("extends", None if has_heads else DEFAULT_PRESET):
            is_file = str(parent).endswith((".yaml", ".yml"))
            try:
                base = path.parent / str(parent) if is_file else preset_path(str(parent))
            except SonantError as error:
                raise SonantError(f"{origins['extends',]}: {error}") from None
            self.add_file(base, (*within, path.resolve()))
        if document.get("budget"):
            self.document.pop("budget", None)  # Minutes replace epochs; they do not join them.
        self.document = _expand_source_paths(
            merge_configs(self.document, _expand_source_paths(document))
        )
        self.origins |= origins

    def set(self, place: KeyPath, value: Any, origin: str) -> None:
        if len(place) == 2 and place[0] == "budget" and value is not None:
            self.document.pop("budget", None)
        if isinstance(value, str) and place[:-1] in (("data",), ("validation", "sets")):
            value = {"path": value}
        try:
            self.document = _expand_source_paths(_assign(self.document, place, value))
        except SettingError as error:
            raise SonantError(f"{origin}: {'.'.join(map(str, place))}: {error}") from None
        self.origins = {at: by for at, by in self.origins.items() if at[: len(place)] != place}
        self.origins[place] = origin

    def apply_overrides(self, overrides: Overrides) -> None:
        if isinstance(overrides, Mapping):
            for key, value in overrides.items():
                check_value_size(value, f"--set {_truncate(key)}")
            pairs = [(key, _to_plain_data(value)) for key, value in overrides.items()]
        else:
            pairs = [
                _parse_assignment(text)
                for text in ([overrides] if isinstance(overrides, str) else overrides)
            ]
        for key, value in _kinds_first(pairs):
            if len(parts := key.split(".")) > _MAX_DEPTH:
                raise SonantError(
                    f"--set {_truncate(key)}: the key has over {_MAX_DEPTH} parts. Check it."
                )
            place = tuple(int(part) if re.fullmatch(r"\d{1,9}", part) else part for part in parts)
            # `losses.ctc.smoothing` is one loss, but `losses.ctc.warmup` is a key of a schedule.
            if place[-3:-2] == ("losses",) and not _is_schedule_key(place[-1]):
                place = (*place[:-2], f"{place[-2]}.{place[-1]}")
            self.set(place, value, "--set")

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Add the file and line, or the option, to a setting's error."""
        try:
            yield
        except SettingError as error:
            place = error.key_path
            below = [by for at, by in self.origins.items() if at[: len(place)] == place]
            above = [self.origins.get(place[:depth]) for depth in range(len(place), 0, -1)]
            # An option is likelier to be at fault than the preset that it changed.
            suspects = [*(by for by in below if by.startswith("--")), *above]
            origin = next(filter(None, suspects), None) if place else None
            raise SonantError(f"{origin}: {error}" if origin else str(error)) from None


def _kinds_first(pairs: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """A new kind empties its section, so it goes before the keys that were set there."""
    ordered: list[tuple[str, Any]] = []
    for key, value in pairs:
        section, at = key.removesuffix("kind"), len(ordered)
        if key.endswith(".kind"):
            keys = enumerate(other for other, _ in ordered)
            at = next((n for n, one in keys if one.startswith(section) and one != key), at)
        ordered.insert(at, (key, value))
    return ordered


def _is_schedule_key(key: str | int) -> bool:
    return any(key in kind.model_fields for kind in Schedule.kinds.values())


def _to_plain_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_data(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if hasattr(value, "item") else value  # NumPy's numbers.


def _truncate(text: str) -> str:
    return text[:80] + "…" * (len(text) > 80)


def check_value_size(value: Any, origin: str) -> None:
    """Refuse plain data or YAML nodes that are too deep or too many to be part of a recipe.

    It does not recurse, and comes to an end even if the value contains itself.
    """
    level, count = [value], 0
    for _ in range(_MAX_DEPTH):
        below: list[Any] = []
        for item in level:
            if isinstance(item, yaml.MappingNode):
                below += itertools.chain.from_iterable(item.value)
            elif isinstance(item, yaml.SequenceNode):
                below += item.value
            elif isinstance(item, Mapping | list | tuple):
                below += item.values() if isinstance(item, Mapping) else item
            if count + len(below) > 2 * _MAX_VALUES:  # A node's keys count too.
                raise SonantError(f"{origin}: the value is too large. Check its aliases.")
        if not below:
            return
        level, count = below, count + len(below)
    raise _too_deep_error(origin)


def _too_deep_error(origin: str) -> SonantError:
    return SonantError(f"{origin}: the value is nested too deeply. Check its brackets and aliases.")


def _parse_assignment(text: str) -> tuple[str, Any]:
    (key, equals, value), origin = text.partition("="), f"--set {_truncate(text)}"
    if not equals or not key.strip() or not value.strip():
        raise SonantError(f"{origin}: write KEY=VALUE, such as optimizer.lr=0.01.")
    try:
        check_value_size(yaml.compose(value, _YamlLoader), origin)
        return key.strip(), yaml.load(value, _YamlLoader)
    except RecursionError:
        raise _too_deep_error(origin) from None
    except _YAML_ERRORS:
        raise SonantError(f"{origin}: the value is not YAML. Put text in quotes.") from None


def _assign(node: Any, place: KeyPath, value: Any, in_list: bool = False) -> Any:
    """Inside a list, `None` is kept, because there it removes a key that a task inherits."""
    if not place:
        return value if in_list else merge_configs(node, value)
    key, rest = place[0], place[1:]
    if isinstance(key, int):
        items = list(node) if isinstance(node, list) else []
        if key > len(items):
            raise SettingError((), f"there is no item {key}. The list has {len(items)}, from 0.")
        items[key : key + 1] = [_assign(items[key] if items[key:] else None, rest, value, True)]
        return [item for item in items if item is not None]
    if isinstance(node, list):
        raise SettingError((), f"'{key}' is inside a list. Put an item's number first, from 0.")
    if not rest and not in_list:
        return merge_configs(node, {key: value})
    node = node if isinstance(node, dict) else {"kind": node} if isinstance(node, str) else {}
    return {**node, key: _assign(node.get(key), rest, value, in_list)}


def data_sections(document: RawConfig) -> list[RawConfig]:
    """The mappings of names to data: those for training and those for validation."""
    validation = document.get("validation")
    found = [document.get("data"), validation.get("sets") if isinstance(validation, dict) else None]
    return [sources for sources in found if isinstance(sources, dict)]


def _expand_source_paths(document: RawConfig) -> RawConfig:
    """Spell out `name: PATH` as `name: {path: PATH}`, so that limits can be merged into it."""
    for sources in data_sections(document):
        sources |= {name: {"path": one} for name, one in sources.items() if isinstance(one, str)}
    return document


class _YamlLoader(yaml.SafeLoader):
    """Plain data only. A folder called 2024-01-31 is not a date."""


_YamlLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
for _tag in ("binary", "set", "omap", "pairs"):
    del _YamlLoader.yaml_constructors[f"tag:yaml.org,2002:{_tag}"]


def _read_yaml(path: Path) -> tuple[RawConfig, dict[KeyPath, str]]:
    text = read_text(path, UTF8_ONLY)
    origins: dict[KeyPath, str] = {}

    def walk(node: yaml.Node | None, place: KeyPath) -> None:
        children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
        if isinstance(node, yaml.MappingNode):
            children = [(str(key.value), key, value) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(index, item, item) for index, item in enumerate(node.value)]
        for key, marked, child in children:
            where = f"{path}:{marked.start_mark.line + 1}"
            if (*place, key) in origins:
                raise SonantError(f"{where}: '{key}' is written twice. Merge the two.")
            if len(origins) > _MAX_VALUES or len(place) > _MAX_DEPTH:
                raise SonantError(f"{where}: the recipe is too large. Check its aliases.")
            origins[*place, key] = where
            walk(child, (*place, key))

    try:
        walk(yaml.compose(text, _YamlLoader), ())
        document = yaml.load(text, _YamlLoader) or {}
    except RecursionError:
        raise _too_deep_error(str(path)) from None
    except _YAML_ERRORS as error:
        mark = getattr(error, "problem_mark", None)
        raise SonantError(
            f"{path}:{mark.line + 1 if mark else 1}: this is not valid YAML "
            f"({getattr(error, 'problem', error)}). Check its indentation and brackets."
        ) from None
    if not isinstance(document, dict):
        raise SonantError(f"{path}:1: a recipe holds keys and values. See: sonant presets ctc")
    return document, origins
