"""The entry point of `sonant`, which registers the commands and turns errors into exit codes."""

import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from cyclopts import App, CycloptsError, Parameter

import sonant
from sonant.cli import (
    adapt,
    data,
    demo,
    distill,
    evaluate,
    lm,
    model_file,
    serve,
    train,
    transcribe,
)
from sonant.utils.console import console_logging, log
from sonant.utils.errors import SonantError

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
app.command(distill.distill, sort_key=5)
app.command(adapt.kshot, sort_key=5)
app.command(serve.serve, sort_key=5)
app.command(model_file.export, sort_key=5)
app.command(model_file.info, sort_key=5)
data_app = App(name="data", help="Check, convert, download and create training data.", sort_key=6)
data_app.command(data.check)
data_app.command(data.export)
data_app.command(data.get)
data_app.command(data.synth)
data_app.command(transcribe.label)
data_app.command(data.lexicon)
data_app.command(data.augment)
app.command(data_app)
lm_app = App(name="lm", help="Train and evaluate language models.", sort_key=7)
lm_app.command(lm.train)
lm_app.command(lm.score)
app.command(lm_app)
app.command(demo.demo, sort_key=8)
app.command(train.presets, sort_key=9)


def main() -> None:
    """Run the command line in `sys.argv`, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    logging.raiseExceptions = False  # A log on a full disk would print a traceback for each line.
    status = run(sys.argv[1:])
    _discard_unwritten()
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    with console_logging():
        try:
            with _checked_stdout():
                app(list(arguments), exit_on_error=False, print_error=False)
        except CycloptsError as error:
            help_command = " ".join([*(error.command_chain or ()), "--help"])
            log.error("%s See: sonant %s", error, help_command)
            return 2
        except SonantError as error:
            log.error("%s", error)
            return error.exit_code
        except KeyboardInterrupt as interrupt:
            log.warning("Interrupted. %s", interrupt)
            return getattr(interrupt, "exit_code", 130)
        except BrokenPipeError:  # The reading program, such as `head`, closed the pipe.
            return 141
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            advice = "Check the path, its permissions and the free space."
            log.error("%s%s. %s", prefix, error.strerror or error, advice)
            return SonantError.exit_code
    return 0


@contextmanager
def _checked_stdout() -> Iterator[None]:
    """Raise `SonantError` if anything printed inside the block cannot be written."""
    if sys.stdout is None:  # The user closed it.
        yield
        return
    with redirect_stdout(_CheckedStdout(sys.stdout)) as stream:
        yield
        stream.flush()


class _CheckedStdout:
    """A wrapper of standard output that reports a failed write, as on a full disk, to the user."""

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


def _discard_unwritten() -> None:
    """Redirect each standard stream that cannot be flushed to the null device.

    Python flushes both streams as it exits, and would otherwise report the failure a second time.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
