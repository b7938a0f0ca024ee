"""Every key of a recipe, found from the settings classes, and the JSON Schema that they make."""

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
# These hold differences, and are parsed only once they have been merged.
_MERGED = {
    (Stage, "tasks"): dict[str, TaskSettings],
    (ParamGroupSettings, "optimizer"): OptimizerSettings,
    (ParamGroupSettings, "schedule"): Schedule,
}


@dataclass(frozen=True)
class Key:
    name: str
    values: dict
    """A JSON Schema."""
    default: object
    """`...` if it must be given."""
    meaning: str
    owner: type
    """The class that first has it."""


@dataclass(frozen=True)
class Section:
    path: str
    """The shortest way to it, which is empty for the top."""
    settings: type
    kinds: dict[str, type]


def summary(settings):
    return " ".join((vars(settings).get("__doc__") or "").split("\n\n")[0].split())


@cache
def _docstrings(settings):
    body = ast.parse(textwrap.dedent(inspect.getsource(settings))).body[0].body
    return {
        field.target.id: " ".join(after.value.value.split())
        for field, after in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _annotations(settings):
    for name, field in settings.model_fields.items():
        own = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
        if name != "kind":
            yield name, _MERGED.get((settings, name), own)


def _is_settings(annotation):
    return get_origin(annotation) is None and Settings in getattr(annotation, "__mro__", ())


def _held(annotation, path):
    """The sections that a value may hold. A schedule in place of a number is no way to one."""
    if _is_settings(annotation):
        yield annotation, path
    elif {*get_args(annotation)} != {float, Schedule}:
        step = {dict: ".NAME", tuple: ".N"}.get(get_origin(annotation), "")
        for one in get_args(annotation):
            yield from _held(one, path + step)


@cache
def sections():
    found, waiting = {}, [(Recipe, "")]
    for settings, path in waiting:
        if settings not in found:
            kinds = settings.kinds if Component in settings.__bases__ else {}
            own = {k: v for k, v in sorted(kinds.items()) if v.__module__.startswith("sonant.")}
            found[settings] = Section(path, settings, own)
            for name, annotation in (
                x for one in own.values() or [settings] for x in _annotations(one)
            ):
                waiting += _held(annotation, f"{path}.{name}".lstrip("."))
    return {one.settings: one for one in sorted(found.values(), key=lambda one: one.path)}


def _values(annotation):
    origin, parts = get_origin(annotation), get_args(annotation)
    if _is_settings(annotation):
        return {"$ref": f"#/$defs/{sections()[annotation].path}"}
    if annotation == UpdateSpan:
        return SPAN
    if origin in (Union, UnionType):
        options = [_values(one) for one in parts if one is not NoneType]
        return {"anyOf": options} if options[1:] else options[0]
    if origin is dict:
        return {"type": "object", "additionalProperties": {"anyOf": [_values(parts[1]), NULL]}}
    if origin is tuple and parts[-1] is ...:
        return {"type": "array", "items": _values(parts[0])}
    if origin is Annotated:
        if any(isinstance(one, BeforeValidator) for one in parts):  # A range, or one number.
            return {"anyOf": [{"type": "number"}, _values(parts[0])]}
        if any(isinstance(one, PlainValidator) for one in parts) or any(_held(parts[0], "")):
            return _values(parts[0])
        if get_origin(parts[0]) in (Union, UnionType):
            [inner] = (one for one in get_args(parts[0]) if one is not NoneType)
            return _values(Annotated[inner, *parts[1:]])
    return TypeAdapter(annotation).json_schema()


def keys(settings):
    for name, annotation in _annotations(settings):
        owners = [one for one in settings.__mro__ if name in inspect.get_annotations(one)]
        meanings = (_docstrings(one).get(name) for one in owners)
        default = settings.model_fields[name].get_default(call_default_factory=True)
        if default is PydanticUndefined:
            default = ...
        elif isinstance(default, Settings):
            default = getattr(default, "kind", None)
        else:
            default = None if any(_held(annotation, "")) else to_jsonable_python(default)
        yield Key(name, _values(annotation), default, next(filter(None, meanings), ""), owners[-1])


def _mapping(settings, **more):
    """No key is required, as it may be inherited, and `null` removes any."""
    properties = dict(more)
    for key in keys(settings):
        own = properties[key.name] = {"anyOf": [*key.values.get("anyOf", [key.values]), NULL]}
        own |= {"description": key.meaning} if key.meaning else {}
        own |= {} if key.default in (None, ...) else {"default": key.default}
    described = {"description": text} if (text := summary(settings)) else {}
    return described | {"type": "object", "properties": properties, "additionalProperties": False}


def _section(section):
    if section.kinds:
        each = [_mapping(one, kind={"const": kind}) for kind, one in section.kinds.items()]
        return {"anyOf": [{"enum": list(section.kinds)}, *each]}
    own = _mapping(section.settings)
    return {"anyOf": [{"type": "string"}, own]} if issubclass(section.settings, DataSource) else own


def json_schema():
    extends = {"type": ["string", "null"], "description": "A preset, or another .yaml file."}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A sonant recipe",
        **_mapping(Recipe, extends=extends),
        "$defs": {one.path: _section(one) for one in sections().values() if one.path},
    }
