"""Standard output that cannot be written, as when it goes to a full disk."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from sonant.errors import SonantError


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SonantError(
            f"Cannot write to standard output: {error.strerror or error}. "
            "The output is incomplete. Free some space, or send it somewhere else."
        ) from None


class _ExplainingStream:
    """A text stream whose failures are errors for the user."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with _explaining():
            return self._stream.write(text)

    def flush(self) -> None:
        with _explaining():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def explaining_output() -> Iterator[None]:
    """Raise `SonantError` if anything printed in the block cannot be written by the end of it."""
    if sys.stdout is None:  # The user closed it.
        yield
        return
    with redirect_stdout(_ExplainingStream(sys.stdout)) as stream:
        yield
        stream.flush()


def discard_unwritten() -> None:
    """Python flushes both standard streams as it exits, and would complain of a failure again."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
