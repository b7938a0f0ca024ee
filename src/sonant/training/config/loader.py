"""Loading a recipe from presets, YAML files and `--set` overrides, as plain data.

`schema.Recipe` validates the result. Nothing here imports PyTorch, so that presets are listed, and
a run's folder is created, without waiting for it.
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
_MAX_VALUES = 100_000  # YAML aliases can make a small file stand for billions of values.
_MAX_DEPTH = 50  # The limit on nested keys and lists, and on recipes that extend each other.
# PyYAML raises the last two for a value that does not fit its tag, such as `!!int x`.
_YAML_ERRORS = yaml.YAMLError, ValueError, LookupError

Overrides = Mapping[str, Any] | Sequence[str]
"""Changes to a recipe: `{"a.b": c}`, or as on the command line, `["a.b=c"]`."""


def list_presets() -> dict[str, str]:
    """Return each preset's description, which is the comment on its first line, by its name."""
    files = sorted(PRESETS_DIR.glob("*.yaml"))
    return {file.stem: read_text(file).partition("\n")[0].lstrip("# ") for file in files}


def preset_path(name: str) -> Path:
    """Return the YAML file of the preset with this name."""
    names = list_presets()
    if name not in names:
        raise SonantError(f"There is no preset '{name}'. {suggest(name, names)}")
    return PRESETS_DIR / f"{name}.yaml"


def to_yaml(document: RawConfig) -> str:
    """Format a recipe as YAML, keeping the order of its keys."""
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=100)


def data_sections(document: RawConfig) -> list[RawConfig]:
    """Return those of the recipe's `data` and `validation.sets` that exist."""
    validation = document.get("validation")
    sets = validation.get("sets") if isinstance(validation, dict) else None
    return [section for section in (document.get("data"), sets) if isinstance(section, dict)]


@dataclass
class RecipeBuilder:
    """Assembles a recipe as plain data, and remembers where each value came from."""

    document: RawConfig = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)
    """For each key that was set, the file and line, or the option, that set it."""

    def add_file(self, path: Path, extended_by: tuple[Path, ...] = ()) -> None:
        """Merge in a recipe file, after first merging in whatever it `extends`."""
        if path.resolve() in extended_by:
            raise SonantError(f"{path} extends itself. Remove an 'extends' line.")
        if len(extended_by) > _MAX_DEPTH:
            raise SonantError(f"{path} is extended through over {_MAX_DEPTH} files. Merge some.")
        document, origins = _read_yaml(path)
        has_heads = isinstance(document.get("model"), dict) and "heads" in document["model"]
        if parent := document.pop("extends", None if has_heads else DEFAULT_PRESET):
            is_file = str(parent).endswith((".yaml", ".yml"))
            try:
                base = path.parent / str(parent) if is_file else preset_path(str(parent))
            except SonantError as error:
                raise SonantError(f"{origins['extends',]}: {error}") from None
            self.add_file(base, (*extended_by, path.resolve()))
        if document.get("budget"):
            self.document.pop("budget", None)  # Minutes replace epochs; they do not join them.
        merged = merge_configs(self.document, _expand_source_paths(document))
        self.document = _expand_source_paths(merged)
        self.origins |= origins

    def add_changes(self, path: Path) -> None:
        """Merge in a recipe file's own keys, without those of the recipe that it `extends`."""
        document, origins = _read_yaml(path)
        self.document = merge_configs(self.document, document | {"extends": None})
        self.origins |= origins

    def set(self, path: KeyPath, value: Any, origin: str) -> None:
        """Merge in one value. An error about it will name `origin`, such as `--seed`."""
        if len(path) == 2 and path[0] == "budget" and path[1] != "max_epochs" and value is not None:
            self.document.pop("budget", None)
        if isinstance(value, str) and path[:-1] in (("data",), ("validation", "sets")):
            value = {"path": value}
        try:
            self.document = _expand_source_paths(_assign(self.document, path, value))
        except SettingError as error:
            raise SonantError(f"{origin}: {'.'.join(map(str, path))}: {error}") from None
        self.origins = {key: old for key, old in self.origins.items() if key[: len(path)] != path}
        self.origins[path] = origin

    def apply_overrides(self, overrides: Overrides) -> None:
        """Apply `--set` options, whose keys are dotted paths in which a number is a list index."""
        if isinstance(overrides, Mapping):
            for key, value in overrides.items():
                check_value_size(value, f"--set {_truncate(key)}")
            pairs = [(key, _to_plain_data(value)) for key, value in overrides.items()]
        else:
            texts = [overrides] if isinstance(overrides, str) else overrides
            pairs = [_parse_assignment(text) for text in texts]
        for key, value in _kinds_first(pairs):
            self.set(_parse_key(key), value, "--set")

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Prefix any `SettingError` with the file and line, or the option, that set its key."""
        try:
            yield
        except SettingError as error:
            path = error.key_path
            children = [self.origins[key] for key in self.origins if key[: len(path)] == path]
            parents = [self.origins.get(path[:depth]) for depth in range(len(path), 0, -1)]
            # An option is likelier to be at fault than the preset that it changed.
            options = [origin for origin in children if origin.startswith("--")]
            origin = next(filter(None, [*options, *parents]), None) if path else None
            raise SonantError(f"{origin}: {error}" if origin else str(error)) from None


def _assign(node: Any, path: KeyPath, value: Any, in_list: bool = False) -> Any:
    """Return a copy of `node` with `value` merged in at `path`.

    `None` removes a key. Inside a list it is kept, since there it removes what a task inherits.
    """
    if not path:
        return value if in_list else merge_configs(node, value)
    key, rest = path[0], path[1:]
    if isinstance(key, int):
        items = list(node) if isinstance(node, list) else []
        if key > len(items):
            reason = f"there is no item {key}. The list has {len(items)}, counted from 0."
            raise SettingError((), reason)
        old_item = items[key] if key < len(items) else None
        items[key : key + 1] = [_assign(old_item, rest, value, in_list=True)]
        return [item for item in items if item is not None]
    if isinstance(node, list):
        raise SettingError((), f"'{key}' is inside a list. Put an item's number first, from 0.")
    if not rest and not in_list:
        return merge_configs(node, {key: value})
    if not isinstance(node, dict):
        node = {"kind": node} if isinstance(node, str) else {}
    return {**node, key: _assign(node.get(key), rest, value, in_list)}


def _expand_source_paths(document: RawConfig) -> RawConfig:
    """Spell out `name: PATH` as `name: {path: PATH}`, so that other keys can be merged into it."""
    for sources in data_sections(document):
        sources |= {name: {"path": path} for name, path in sources.items() if isinstance(path, str)}
    return document


def _parse_assignment(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`, and parse the value as YAML."""
    key, equals, value = text.partition("=")
    origin = f"--set {_truncate(text)}"
    if not equals or not key.strip() or not value.strip():
        raise SonantError(f"{origin}: write KEY=VALUE, such as optimizer.lr=0.01.")
    try:
        check_value_size(yaml.compose(value, _YamlLoader), origin)
        return key.strip(), yaml.load(value, _YamlLoader)
    except RecursionError:
        raise _too_deep_error(origin) from None
    except _YAML_ERRORS:
        raise SonantError(f"{origin}: the value is not YAML. Put text in quotes.") from None


def _parse_key(key: str) -> KeyPath:
    parts = key.split(".")
    if len(parts) > _MAX_DEPTH:
        raise SonantError(f"--set {_truncate(key)}: the key has over {_MAX_DEPTH} parts. Check it.")
    path = tuple(int(part) if re.fullmatch(r"\d{1,9}", part) else part for part in parts)
    # `losses.ctc.smoothing` names one loss, but `losses.ctc.warmup` is a key of a schedule.
    is_schedule_key = any(path[-1] in kind.model_fields for kind in Schedule.kinds.values())
    if path[-3:-2] == ("losses",) and not is_schedule_key:
        return (*path[:-2], f"{path[-2]}.{path[-1]}")
    return path


def _kinds_first(pairs: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Move each `kind` before the other overrides of its section, which a new kind empties."""
    ordered: list[tuple[str, Any]] = []
    for key, value in pairs:
        position = len(ordered)
        if key.endswith(".kind"):
            for index, (other, _) in enumerate(ordered):
                if other.startswith(key.removesuffix("kind")) and other != key:
                    position = min(position, index)
        ordered.insert(position, (key, value))
    return ordered


def _to_plain_data(value: Any) -> Any:
    """Convert the tuples, paths and NumPy numbers of a Python caller to what YAML would give."""
    if isinstance(value, Mapping):
        return {key: _to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_data(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if hasattr(value, "item") else value


def _truncate(text: str) -> str:
    return f"{text[:80]}…" if len(text) > 80 else text


def check_value_size(value: Any, origin: str) -> None:
    """Raise an error if plain data or a YAML node is too deep or too large to be part of a recipe.

    It does not recurse, and it ends even if the value contains itself.
    """
    level, count = [value], 0
    for _ in range(_MAX_DEPTH):
        children: list[Any] = []
        for item in level:
            if isinstance(item, yaml.MappingNode):
                children += itertools.chain.from_iterable(item.value)
            elif isinstance(item, yaml.SequenceNode):
                children += item.value
            elif isinstance(item, Mapping | list | tuple):
                children += item.values() if isinstance(item, Mapping) else item
            if count + len(children) > 2 * _MAX_VALUES:  # A node's keys count too.
                raise SonantError(f"{origin}: the value is too large. Check its aliases.")
        if not children:
            return
        level, count = children, count + len(children)
    raise _too_deep_error(origin)


def _too_deep_error(origin: str) -> SonantError:
    return SonantError(f"{origin}: the value is nested too deeply. Check its brackets and aliases.")


class _YamlLoader(yaml.SafeLoader):
    """Loads only the types that JSON has. A folder called 2024-01-31 is not taken for a date."""


_YamlLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
for _tag in ("binary", "set", "omap", "pairs"):
    del _YamlLoader.yaml_constructors[f"tag:yaml.org,2002:{_tag}"]


def _read_yaml(path: Path) -> tuple[RawConfig, dict[KeyPath, str]]:
    """Return a recipe file's contents, and the `FILE:LINE` of each of its keys."""
    text = read_text(path, UTF8_ONLY)
    origins: dict[KeyPath, str] = {}

    def record_origins(node: yaml.Node | None, parent: KeyPath) -> None:
        children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
        if isinstance(node, yaml.MappingNode):
            children = [(str(key.value), key, value) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(index, item, item) for index, item in enumerate(node.value)]
        for key, key_node, child in children:
            location = f"{path}:{key_node.start_mark.line + 1}"
            if (*parent, key) in origins:
                raise SonantError(f"{location}: '{key}' is written twice. Merge the two.")
            if len(origins) > _MAX_VALUES or len(parent) > _MAX_DEPTH:
                raise SonantError(f"{location}: the recipe is too large. Check its aliases.")
            origins[*parent, key] = location
            record_origins(child, (*parent, key))

    try:
        record_origins(yaml.compose(text, _YamlLoader), ())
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
