"""docs/keys.md."""

import json

from scripts.markdown import anchor, code, table
from scripts.recipe_keys import NULL, SPAN, keys, sections, summary

_INTRODUCTION = """# Recipe keys

`make reference` writes this page from the code. [Recipes](recipes.md) says how keys combine.
A default holds unless a preset or [the plan](training.md#length-and-the-plan) sets the key.
A *span* is `500` (updates), `10%` or `2 epochs`. `NAME` is any name, and `N` counts from 0."""
_TYPES = {"integer": "integer", "number": "number", "string": "text", "boolean": "true or false"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def _link(path):
    return f"[`{path}`](#{anchor(path)})" if path else "[the top](#the-top)"


def _described(values):
    if values == SPAN:
        return "span"
    if "$ref" in values:
        return _link(values["$ref"].rpartition("/")[2])
    if "anyOf" in values:
        return " or ".join(_described(one) for one in values["anyOf"] if one != NULL)
    if values.keys() & {"enum", "const"}:
        return code(values.get("enum") or [values["const"]])
    if "prefixItems" in values:
        return "a pair"
    if inner := values.get("items") or values.get("additionalProperties"):
        text = _described(inner)
        return (
            text if text.startswith("[") else f"{'list' if 'items' in values else 'names'}: {text}"
        )
    bounds = (f"{sign} {values[key]:.10g}" for key, sign in _BOUNDS.items() if key in values)
    return f"{_TYPES[values['type']]} {', '.join(bounds)}".strip()


def _default(key):
    if key.default is ...:
        return "Needed"
    if key.default in (None, [], {}):
        return ""
    return code([json.dumps(key.default).replace('"', "")])


def _plain(section, shown):
    """Keys that an earlier section has too are only named."""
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
    kinds, having = section.kinds, {}
    yield table(["`kind`", "Is"], [[code([kind]), summary(one)] for kind, one in kinds.items()])
    for kind, settings in kinds.items():
        for key in keys(settings):
            cells = code([key.name]), _described(key.values), _default(key), key.meaning
            having.setdefault(cells, []).append(kind)
    names = [cells[0] for cells in having]
    rows = [
        [name, "All" if len(own) == len(kinds) else code(own), *rest]
        for (name, *rest), own in having.items()
    ]
    if rows:
        rows.sort(key=lambda row: (row[1] != "All", names.index(row[0])))
        yield table(["Key", "Kinds", "Values", "Default", "Meaning"], rows)


def page():
    parts, shown = [_INTRODUCTION], {}
    for section in sections().values():
        parts += f"## `{section.path}`" if section.path else "## The top", summary(section.settings)
        parts += _family(section) if section.kinds else _plain(section, shown)
    return "\n\n".join(filter(None, parts)) + "\n"
