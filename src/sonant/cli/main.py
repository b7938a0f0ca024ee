"""The `sonant` command."""

import io
import logging
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

import sonant
from sonant.cli import (
    adapting,
    augmenting,
    checking,
    data,
    demo,
    exporting,
    info,
    lm,
    recognition,
    scoring,
    serving,
    training,
    tuning,
)
from sonant.cli.standard_output import discard_unwritten, explaining_output
from sonant.console import log, speaking
from sonant.errors import SonantError

app = App(
    name="sonant",
    help="Turn recordings and transcripts into a speech recogniser.",
    version=sonant.__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(training.train, sort_key=0)
app.command(training.resume, sort_key=1)
app.command(scoring.evaluate, name="eval", sort_key=2)
app.command(recognition.transcribe, sort_key=3)
app.command(recognition.align, sort_key=4)
app.command(tuning.tune, sort_key=5)
app.command(adapting.adapt, sort_key=5)
app.command(adapting.kshot, sort_key=5)
app.command(serving.serve, sort_key=5)
app.command(exporting.export, sort_key=5)
app.command(info.info, sort_key=5)
corpora = App(
    name="data",
    help="Check, convert, download and make corpora, lexicons and examples.",
    sort_key=6,
)
for command in (
    checking.check,
    data.export,
    data.get,
    data.synth,
    recognition.label,
    data.lexicon,
    augmenting.augment,
):
    corpora.command(command)
app.command(corpora)
language = App(name="lm", help="Train and score language models.", sort_key=7)
language.command(lm.train)
language.command(lm.score)
app.command(language)
app.command(demo.demo, sort_key=8)
app.command(training.presets, sort_key=9)


def run(arguments: Sequence[str]) -> int:
    """Carry out one command line, and return its exit status."""
    with speaking():
        try:
            with explaining_output():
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
    discard_unwritten()
    sys.exit(status)
