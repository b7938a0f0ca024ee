"""Standard output that cannot be written, as when it goes to a full disk.

The `sonant` command.
"""

import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from cyclopts import App, CycloptsError, Parameter

import sonant
from sonant.cli import adapt, data, evaluate, lm, model_file, serve, train, transcribe
from sonant.cli import data as augmenting
from sonant.cli import data as checking
from sonant.utils.console import console_logging, log
from sonant.utils.errors import SonantError


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SonantError(
            f"Cannot write to standard output: {error.strerror or error}. "
            "The output is incomplete. Free some space, or send it somewhere else."
        ) from None


class _CheckedStdout:
    """A text stream whose failures are errors for the user."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with _translate_write_errors():
            return self._stream.write(text)

    def flush(self) -> None:
        with _translate_write_errors():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _checked_stdout() -> Iterator[None]:
    """Raise `SonantError` if anything printed in the block cannot be written by the end of it."""
    if sys.stdout is None:  # The user closed it.
        yield
        return
    with redirect_stdout(_CheckedStdout(sys.stdout)) as stream:
        yield
        stream.flush()


def _discard_unwritten() -> None:
    """Python flushes both standard streams as it exits, and would complain of a failure again."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


app = App(
    name="sonant",
    help="Turn recordings and transcripts into a speech recogniser.",
    version=sonant.__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(train.train, sort_key=0)
app.command(train.resume, sort_key=1)
app.command(evaluate.evaluate, name="eval", sort_key=2)
app.command(transcribe.transcribe, sort_key=3)
app.command(transcribe.align, sort_key=4)
app.command(model_file.tune, sort_key=5)
app.command(adapt.adapt, sort_key=5)
app.command(adapt.kshot, sort_key=5)
app.command(serve.serve, sort_key=5)
app.command(model_file.export, sort_key=5)
app.command(model_file.info, sort_key=5)
data_app = App(
    name="data",
    help="Check, convert, download and make corpora, lexicons and examples.",
    sort_key=6,
)
for command in (
    checking.check,
    data.export,
    data.get,
    data.synth,
    transcribe.label,
    data.lexicon,
    augmenting.augment,
):
    data_app.command(command)
app.command(data_app)
lm_app = App(name="lm", help="Train and score language models.", sort_key=7)
lm_app.command(lm.train)
lm_app.command(lm.score)
app.command(lm_app)
app.command(train.demo, sort_key=8)
app.command(train.presets, sort_key=9)


def run(arguments: Sequence[str]) -> int:
    """Carry out one command line, and return its exit status."""
    with console_logging():
        try:
            with _checked_stdout():
                app(list(arguments), exit_on_error=False, print_error=False)
        except CycloptsError as error:
            log.error(
                "%s See: sonant %s", error, " ".join([*(error.command_chain or ()), "--help"])
            )
            return 2
        except SonantError as error:
            log.error("%s", error)
            return error.exit_code
        except KeyboardInterrupt as interrupt:
            log.warning("Interrupted. %s", interrupt)
            return getattr(interrupt, "exit_code", 130)
        except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
            return 141
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            cure = "Check the path, its permissions and the free space."
            log.error("%s%s. %s", place, error.strerror or error, cure)
            return SonantError.exit_code
    return 0


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    logging.raiseExceptions = False  # A log on a full disk would print a traceback for each line.
    status = run(sys.argv[1:])
    _discard_unwritten()
    sys.exit(status)
