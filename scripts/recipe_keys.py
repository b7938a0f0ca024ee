"""Find every recipe key in the settings classes, and build the JSON Schema of a recipe."""

import ast
import inspect
import textwrap
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Union, get_args, get_origin

from pydantic import BeforeValidator, PlainValidator, TypeAdapter
from pydantic_core import PydanticUndefined, to_jsonable_python

from sonant.recognition import decoding  # noqa: F401 (it registers the searches)
from sonant.training.config.schema import ParamGroupSettings, Recipe, Stage, TaskSettings
from sonant.training.config.sections import DataSource
from sonant.training.optim.optimizers import OptimizerSettings
from sonant.utils.schedules import Schedule, UpdateSpan
from sonant.utils.settings import Component, Settings

SPAN = {"type": ["integer", "string"], "minimum": 0, "pattern": r"^\d+(\.\d+)? *(%|epochs?)$"}
NULL = {"type": "null"}
# These fields hold overrides, which are parsed as these types only after they have been merged.
_MERGED = {
    (Stage, "tasks"): dict[str, TaskSettings],
    (ParamGroupSettings, "optimizer"): OptimizerSettings,
    (ParamGroupSettings, "schedule"): Schedule,
}


@dataclass(frozen=True)
class Key:
    """A recipe key, which is a field of a settings class."""

    name: str
    values: dict
    """The JSON Schema of its values."""
    default: object
    """The default, or `...` if the key is required."""
    meaning: str
    owner: type
    """The base class that first declares the key."""


@dataclass(frozen=True)
class Section:
    """A part of a recipe that has a settings class, and perhaps several kinds."""

    path: str
    """The shortest dotted path to the section, which is empty at the top level."""
    settings: type
    kinds: dict[str, type]


def summary(settings):
    """Return the first paragraph of a class's docstring, not counting an inherited one."""
    return " ".join((vars(settings).get("__doc__") or "").split("\n\n")[0].split())


@cache
def _docstrings(settings):
    """Return the docstring of each field that the class itself declares."""
    body = ast.parse(textwrap.dedent(inspect.getsource(settings))).body[0].body
    return {
        field.target.id: " ".join(after.value.value.split())
        for field, after in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _annotations(settings):
    for name, field in settings.model_fields.items():
        hint = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
        if name != "kind":
            yield name, _MERGED.get((settings, name), hint)


def _is_settings(annotation):
    return get_origin(annotation) is None and Settings in getattr(annotation, "__mro__", ())


def _nested_settings(annotation, path):
    """Yield the settings classes that a value of this type may hold, each with its path.

    A schedule that stands in place of a number does not count.
    """
    if _is_settings(annotation):
        yield annotation, path
    elif {*get_args(annotation)} != {float, Schedule}:
        step = {dict: ".NAME", tuple: ".N"}.get(get_origin(annotation), "")
        for member in get_args(annotation):
            yield from _nested_settings(member, path + step)


@cache
def sections():
    """Return every section of a recipe by its settings class, sorted by path."""
    by_class, queue = {}, [(Recipe, "")]
    for settings, path in queue:
        if settings not in by_class:
            kinds = settings.kinds if Component in settings.__bases__ else {}
            built_in = {
                kind: cls
                for kind, cls in sorted(kinds.items())
                if cls.__module__.startswith("sonant.")
            }
            by_class[settings] = Section(path, settings, built_in)
            for cls in built_in.values() or [settings]:
                for name, annotation in _annotations(cls):
                    queue += _nested_settings(annotation, f"{path}.{name}".lstrip("."))
    return dict(sorted(by_class.items(), key=lambda item: item[1].path))


def _values(annotation):
    """Return the JSON Schema of a type."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if _is_settings(annotation):
        return {"$ref": f"#/$defs/{sections()[annotation].path}"}
    if annotation == UpdateSpan:
        return SPAN
    if origin in (Union, UnionType):
        options = [_values(part) for part in parts if part is not NoneType]
        return {"anyOf": options} if options[1:] else options[0]
    if origin is dict:
        return {"type": "object", "additionalProperties": {"anyOf": [_values(parts[1]), NULL]}}
    if origin is tuple and parts[-1] is ...:
        return {"type": "array", "items": _values(parts[0])}
    if origin is Annotated:
        if any(isinstance(part, BeforeValidator) for part in parts):  # A range, or one number.
            return {"anyOf": [{"type": "number"}, _values(parts[0])]}
        if any(isinstance(part, PlainValidator) for part in parts) or any(
            _nested_settings(parts[0], "")
        ):
            return _values(parts[0])
        if get_origin(parts[0]) in (Union, UnionType):
            [inner] = (part for part in get_args(parts[0]) if part is not NoneType)
            return _values(Annotated[inner, *parts[1:]])
    return TypeAdapter(annotation).json_schema()


def keys(settings):
    """Yield the keys of a settings class, except `kind`."""
    for name, annotation in _annotations(settings):
        owners = [cls for cls in settings.__mro__ if name in inspect.get_annotations(cls)]
        meanings = (_docstrings(cls).get(name) for cls in owners)
        default = settings.model_fields[name].get_default(call_default_factory=True)
        if default is PydanticUndefined:
            default = ...
        elif isinstance(default, Settings):
            default = getattr(default, "kind", None)
        else:
            default = None if any(_nested_settings(annotation, "")) else to_jsonable_python(default)
        yield Key(name, _values(annotation), default, next(filter(None, meanings), ""), owners[-1])


def _mapping(settings, **extra_properties):
    """Return the JSON Schema of a settings class.

    No key is required, since it may be inherited. Every key allows `null`, which removes it.
    """
    properties = dict(extra_properties)
    for key in keys(settings):
        schema = properties[key.name] = {"anyOf": [*key.values.get("anyOf", [key.values]), NULL]}
        schema |= {"description": key.meaning} if key.meaning else {}
        schema |= {} if key.default in (None, ...) else {"default": key.default}
    described = {"description": text} if (text := summary(settings)) else {}
    return described | {"type": "object", "properties": properties, "additionalProperties": False}


def _section(section):
    if section.kinds:
        schemas = [_mapping(cls, kind={"const": kind}) for kind, cls in section.kinds.items()]
        return {"anyOf": [{"enum": list(section.kinds)}, *schemas]}
    schema = _mapping(section.settings)
    return (
        {"anyOf": [{"type": "string"}, schema]}
        if issubclass(section.settings, DataSource)
        else schema
    )


def json_schema():
    """Return the JSON Schema of a whole recipe."""
    extends = {"type": ["string", "null"], "description": "A preset, or another .yaml file."}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A sonant recipe",
        **_mapping(Recipe, extends=extends),
        "$defs": {
            section.path: _section(section) for section in sections().values() if section.path
        },
    }
