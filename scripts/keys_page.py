"""Generate docs/keys.md from the settings classes."""

import json

from scripts.markdown import anchor, code, table
from scripts.recipe_keys import NULL, SPAN, keys, sections, summary

_INTRODUCTION = """# Recipe keys

`make reference` generates this page from the code. [Recipes](recipes.md) explains how keys combine.
A default applies unless a preset or [the plan](training.md#length-and-the-plan) sets the key.
A *span* is a length of training, such as `500` (updates), `10%` or `2 epochs`. In a heading, `NAME`
stands for a name that you choose, and `N` for a position in a list, counted from 0."""
_TYPES = {"integer": "integer", "number": "number", "string": "text", "boolean": "true or false"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def _link(path):
    return f"[`{path}`](#{anchor(path)})" if path else "[the top level](#top-level-keys)"


def _described(values):
    """Describe in words the values that a JSON Schema allows."""
    if values == SPAN:
        return "span"
    if "$ref" in values:
        return _link(values["$ref"].rpartition("/")[2])
    if "anyOf" in values:
        return " or ".join(_described(option) for option in values["anyOf"] if option != NULL)
    if values.keys() & {"enum", "const"}:
        return code(values.get("enum") or [values["const"]])
    if "prefixItems" in values:
        return "a pair"
    if inner := values.get("items") or values.get("additionalProperties"):
        text = _described(inner)
        container = "list" if "items" in values else "names"
        return text if text.startswith("[") else f"{container}: {text}"
    bounds = (f"{sign} {values[key]:.10g}" for key, sign in _BOUNDS.items() if key in values)
    return f"{_TYPES[values['type']]} {', '.join(bounds)}".strip()


def _default(key):
    if key.default is ...:
        return "Needed"
    if key.default in (None, "", [], {}):
        return ""
    return code([json.dumps(key.default).replace('"', "")])


def _plain(section, shown):
    """Yield the table of a section without kinds. Keys of an earlier section are only named."""
    rows, earlier = [], {}
    for key in keys(section.settings):
        if (first := shown.setdefault((key.owner, key.name), section.path)) == section.path:
            rows.append([code([key.name]), _described(key.values), _default(key), key.meaning])
        else:
            earlier.setdefault(first, []).append(key.name)
    yield table(["Key", "Values", "Default", "Meaning"], rows)
    for path, names in earlier.items():
        yield f"It also takes {code(names)}, as {_link(path)} does."


def _family(section):
    """Yield the table of a section's kinds, and the table of their keys."""
    kinds, kinds_by_row = section.kinds, {}
    yield table(
        ["`kind`", "Meaning"], [[code([kind]), summary(cls)] for kind, cls in kinds.items()]
    )
    for kind, settings in kinds.items():
        for key in keys(settings):
            cells = code([key.name]), _described(key.values), _default(key), key.meaning
            kinds_by_row.setdefault(cells, []).append(kind)
    names = [cells[0] for cells in kinds_by_row]
    rows = [
        [name, "All" if len(row_kinds) == len(kinds) else code(row_kinds), *rest]
        for (name, *rest), row_kinds in kinds_by_row.items()
    ]
    if rows:
        rows.sort(key=lambda row: (row[1] != "All", names.index(row[0])))
        yield table(["Key", "Kinds", "Values", "Default", "Meaning"], rows)


def page():
    """Return the page, with a heading for each section of a recipe."""
    parts, shown = [_INTRODUCTION], {}
    for section in sections().values():
        parts += (
            f"## `{section.path}`" if section.path else "## Top-level keys",
            summary(section.settings),
        )
        parts += _family(section) if section.kinds else _plain(section, shown)
    return "\n\n".join(filter(None, parts)) + "\n"
