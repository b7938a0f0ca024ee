"""The base of every recipe section: strict, frozen settings with helpful errors."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from sonant.utils.errors import SonantError, suggest

RawConfig = dict[str, Any]
"""Settings as plain data, the way YAML and JSON hold them."""
KeyPath = tuple[str | int, ...]
"""The keys that lead to a value in a document."""


class SettingError(SonantError):
    """A mistake at a known place in a document."""

    def __init__(self, place: KeyPath, reason: str) -> None:
        super().__init__(f"{'.'.join(map(str, place))}: {reason}" if place else reason)
        self.key_path = place
        self.reason = reason


class Settings(BaseModel):
    """One section of a recipe. It lives beside the code that it configures."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        return cls._read(value, handler)

    @classmethod
    def _read(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise _key_error(key, f"there is no such key. {suggest(key, cls.model_fields)}")
            usual = cls.model_fields[key].default
            if isinstance(usual, Component) and isinstance(value[key], dict):
                value = {**value, key: {"kind": usual.kind, **value[key]}}
        return handler(value)

    @classmethod
    def parse(cls, document: Any, place: KeyPath = ()) -> Self:
        """Validate `document`, which lies at `place` in the recipe."""
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            place = (*place, *first["loc"])
            reason = first["msg"].removeprefix("Value error, ")
            if first["type"] == "setting":
                place = (*place, first["ctx"]["key"])
            elif first["type"] == "missing":
                reason = "this key is needed. Add it."
            elif first["type"] in ("model_type", "dict_type"):
                reason = f"this should hold keys and values, not {first['input']!r}."
            elif first["type"] == "tuple_type":
                reason = f"this should be a list, such as [{first['input']}]."
            elif first["type"] != "value_error":
                reason = f"{reason.replace('Input', 'this', 1)}, not {first['input']!r}."
            raise SettingError(place, reason) from None

    def dump(self) -> RawConfig:
        return self.model_dump(mode="json", serialize_as_any=True)


class Component(Settings):
    """Settings of one kind in a family, such as an encoder or an optimiser.

    A direct subclass founds a family. A class below it that gives `kind` a default joins
    that family, and from then on recipes can name it. A bare name stands for `{kind: name}`.
    """

    kinds: ClassVar[dict[str, type[Any]]]
    kind: str

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if Component in cls.__bases__:
            cls.kinds = {}
        elif "kind" in cls.__annotations__:
            kind = cls.model_fields["kind"].default
            taken = cls.kinds.get(kind, cls).__module__
            if taken != cls.__module__ and taken.startswith("sonant."):
                raise SonantError(f"The kind '{kind}' is built in. Give yours another name.")
            cls.kinds[kind] = cls

    @classmethod
    def _read(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(value, str):
            value = {"kind": value}
        if Component not in cls.__bases__ or not isinstance(value, dict):
            return super()._read(value, handler)
        if "kind" not in value:
            raise _key_error("kind", f"this key is needed. {suggest('', cls.kinds)}")
        kind = value["kind"]
        if not isinstance(kind, str) or kind not in cls.kinds:
            raise _key_error(
                "kind",
                f"there is no kind {kind!r}. {suggest(kind, cls.kinds)} "
                "If a plug-in defines it, pass that with --plugin.",
            )
        return cls.kinds[kind].model_validate(value)


def _key_error(key: object, reason: str) -> PydanticCustomError:
    return PydanticCustomError("setting", "{reason}", {"key": str(key), "reason": reason})


def merge_configs(base: Any, changes: Any) -> Any:
    """`base` with `changes` laid over it.

    Mappings merge key by key, and `None` removes a key. Anything else replaces what was
    there, as does a mapping of another `kind`, to which the old keys would mean nothing.
    """
    if not isinstance(changes, Mapping):
        return changes
    if isinstance(base, str):
        base = {"kind": base} if "kind" not in changes else {}
    if not isinstance(base, Mapping):
        base = {}
    if "kind" in base and changes.get("kind", base["kind"]) != base["kind"]:
        base = {}
    merged = dict(base)
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_configs(base.get(key), value)
    return merged
