"""The base classes of recipe settings: frozen pydantic models, and the registry of `kind`s."""

import importlib
from collections import UserDict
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
"""Settings as plain data, as YAML and JSON hold them."""
KeyPath = tuple[str | int, ...]
"""The keys and indices that lead to a value in a recipe."""


class SettingError(SonantError):
    """An invalid setting, with the path of its key in the recipe."""

    def __init__(self, key_path: KeyPath, reason: str) -> None:
        super().__init__(f"{'.'.join(map(str, key_path))}: {reason}" if key_path else reason)
        self.key_path = key_path
        self.reason = reason


class Settings(BaseModel):
    """The base class of a recipe section. Unknown keys are refused, with a suggestion.

    Each subclass is defined beside the code that it configures.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        return cls._read(value, handler)

    @classmethod
    def _read(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Check the keys, and give a nested component that names no `kind` its default's kind."""
        if not isinstance(value, dict):
            return handler(value)
        for key in value:
            if key not in cls.model_fields:
                raise _key_error(key, f"there is no such key. {suggest(key, cls.model_fields)}")
            default = cls.model_fields[key].default
            if isinstance(default, Component) and isinstance(value[key], dict):
                value = {**value, key: {"kind": default.kind, **value[key]}}
        return handler(value)

    @classmethod
    def parse(cls, config: Any, key_path: KeyPath = ()) -> Self:
        """Validate `config`, which lies at `key_path` in the recipe, or raise a `SettingError`."""
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            detail = error.errors()[0]
            key_path = (*key_path, *detail["loc"])
            reason = detail["msg"].removeprefix("Value error, ")
            if detail["type"] == "setting":
                key_path = (*key_path, detail["ctx"]["key"])
            elif detail["type"] == "missing":
                reason = "this key is needed. Add it."
            elif detail["type"] in ("model_type", "dict_type"):
                reason = f"this should hold keys and values, not {detail['input']!r}."
            elif detail["type"] == "tuple_type":
                reason = f"this should be a list, such as [{detail['input']}]."
            elif detail["type"] != "value_error":
                reason = f"{reason.replace('Input', 'this', 1)}, not {detail['input']!r}."
            raise SettingError(key_path, reason) from None

    def dump(self) -> RawConfig:
        """Return the settings as plain data, which `parse` reads back."""
        return self.model_dump(mode="json", serialize_as_any=True)


class KindRegistry(UserDict[str, Any]):
    """The settings class of each kind in a family. A lazy kind is imported when it is looked up."""

    def add_lazy(self, module: str, *kinds: str) -> None:
        """Register kinds by the name of the module that defines them, without importing it."""
        self.data.update(dict.fromkeys(kinds, module))

    def module_of(self, kind: str) -> str:
        """Return the name of the module that defines a registered kind."""
        entry = self.data[kind]
        return entry if isinstance(entry, str) else entry.__module__

    def __getitem__(self, kind: str) -> Any:
        if isinstance(self.data[kind], str):
            importlib.import_module(self.data[kind])  # Its classes register themselves.
        return self.data[kind]


class Component(Settings):
    """The settings of one kind in a family of components, such as encoders or optimisers.

    A direct subclass starts a family. A class below it that gives `kind` a default is registered in
    that family's `kinds`, and recipes can then name it. In a recipe, a bare name is short for
    `{kind: name}`.
    """

    kinds: ClassVar[KindRegistry]
    kind: str

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if Component in cls.__bases__:
            cls.kinds = KindRegistry()
        elif "kind" in cls.__annotations__:
            kind = cls.model_fields["kind"].default
            defining_module = cls.kinds.module_of(kind) if kind in cls.kinds else cls.__module__
            if defining_module != cls.__module__ and defining_module.startswith("sonant."):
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


def merge_configs(base: Any, overrides: Any) -> Any:
    """Return `base` with `overrides` applied recursively.

    Mappings merge key by key, and `None` removes a key. Any other value replaces the old one. So
    does a mapping with a different `kind`, to which the old keys would mean nothing.
    """
    if not isinstance(overrides, Mapping):
        return overrides
    if isinstance(base, str):
        base = {"kind": base} if "kind" not in overrides else {}
    if not isinstance(base, Mapping):
        base = {}
    if "kind" in base and overrides.get("kind", base["kind"]) != base["kind"]:
        base = {}
    merged = dict(base)
    for key, value in overrides.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_configs(base.get(key), value)
    return merged
