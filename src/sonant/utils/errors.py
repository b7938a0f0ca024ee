"""Errors that are shown to the user as a message, never as a traceback."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class SonantError(Exception):
    """An error that the user can fix. Its message names the place, the cause and the cure."""

    exit_code = 2


class TrainingError(SonantError):
    """The input was acceptable, but training could not go on."""

    exit_code = 1


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped training, after its state was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal


def suggest(name: object, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices` to a wrong name, or lists them."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(str(name), known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    if not known:
        return "There are none to choose from."
    return f"Choose from: {', '.join(known[:20])}{', …' if len(known) > 20 else '.'}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the extra to install."""
    try:
        return import_module(module)
    except ImportError as error:
        cure = f'Run: pip install "sonant[{extra}]"'
        raise SonantError(f"This needs the '{extra}' extra ({error}). {cure}") from None
