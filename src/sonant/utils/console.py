"""Logging and progress bars on standard error, and the formatting of values for messages."""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self

from rich import progress
from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.table import Column
from rich.text import Text

log = logging.getLogger("sonant")
log.setLevel(logging.INFO)
_console = Console(stderr=True, markup=False, highlight=False, emoji=False)

LOG_INTERVAL_SECONDS = 15.0
_MAX_ITEMS_SHOWN = 10


def escape_control_chars(text: str) -> str:
    """Replace control characters with escapes, so that a user's text cannot steer the terminal."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text
    )


def _escape_message(record: logging.LogRecord) -> bool:
    """Make a message safe for every handler, including files and those of the calling program."""
    record.msg, record.args = escape_control_chars(record.getMessage()), None
    return True


log.addFilter(_escape_message)


def format_clock(seconds: float) -> str:
    """Format a time as `M:SS`, or as `H:MM:SS` from one hour up."""
    minutes, seconds = divmod(round(max(seconds, 0)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def format_duration(seconds: float) -> str:
    """Format an amount of audio in seconds, minutes or hours, whichever suits it."""
    if seconds >= 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.1f} s"


def format_interval(interval: tuple[float, float], sign: str = "") -> str:
    """Format an interval with one decimal, or as many more as it takes for its ends to differ."""
    low, high = interval
    digits = next((n for n in range(1, 6) if round(low, n) != round(high, n)), 6)
    return f"{low:{sign}.{digits}f} to {high:{sign}.{digits}f}"


def format_first_few(items: Sequence[str], separator: str = ", ") -> str:
    """Join the first few items for a message, with an ellipsis if there are more."""
    shown = [item[:60] for item in items[:_MAX_ITEMS_SHOWN]]
    return separator.join([*shown, "…"] if len(items) > _MAX_ITEMS_SHOWN else shown)


def warn_of_items(heading: str, items: Sequence[str]) -> None:
    """If there are any items, log a warning with their number and the first few of them."""
    if items:
        log.warning("%s (%d): %s", heading, len(items), format_first_few(items))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format rows as an indented table, with the first column aligned left and the others right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for first, *others in rows:
        cells = [first + " " * (widths[0] - cell_len(first))]
        cells += [cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True)]
        lines.append("  " + "  ".join(cells))
    return "\n".join(lines)


class _ConsoleHandler(logging.Handler):
    """A logging handler that prints to standard error, with warnings and errors in colour."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = {
            logging.WARNING: ("Warning: ", "yellow"),
            logging.ERROR: ("Error: ", "red"),
        }.get(record.levelno, ("", None))
        with suppress(OSError):  # Messages that go to a full disk must not stop the work.
            _console.print(prefix + record.getMessage(), style=style, soft_wrap=True)


_handler = _ConsoleHandler()


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Send sonant's log to `handler` as well, inside the block."""
    added = handler not in log.handlers
    log.addHandler(handler)
    try:
        yield
    finally:
        if added:
            log.removeHandler(handler)


@contextmanager
def console_logging(quiet: bool = False) -> Iterator[None]:
    """Show messages and progress inside the block. If `quiet`, show only warnings and errors."""
    level = _handler.level
    _handler.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        with logging_to(_handler):
            yield
    finally:
        _handler.setLevel(level)


@contextmanager
def errors_only() -> Iterator[None]:
    """Drop every log message but errors inside the block, and show those on the console."""
    log.setLevel(logging.ERROR)
    try:
        with console_logging(quiet=True):
            yield
    finally:
        log.setLevel(logging.INFO)


class PartialTextDisplay:
    """Shows a partial streaming result on a terminal, and erases it afterwards."""

    def __init__(self, enabled: bool) -> None:
        self._is_enabled = enabled and _console.is_terminal
        self._live: Live | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.show("")

    def show(self, text: str) -> None:
        """Replace the text that is shown. An empty string erases it."""
        if text and self._is_enabled:
            self._live = self._live or Live(
                console=_console, transient=True, auto_refresh=False, redirect_stdout=False
            )
            self._live.start()
            self._live.update(Text(escape_control_chars(text), style="dim"), refresh=True)
        elif self._live:
            self._live.stop()
            self._live = None


class ProgressBar:
    """Shows a job's progress and remaining time: a bar on a terminal, and log lines elsewhere."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._start_time = self._last_log_time = time.monotonic()
        self._bar: progress.Progress | None = None
        if _console.is_terminal and _handler in log.handlers and _handler.level <= logging.INFO:
            self._bar = progress.Progress(
                progress.TextColumn(title, markup=False),
                progress.BarColumn(bar_width=16),
                progress.TextColumn(
                    "{task.description}", markup=False, table_column=Column(no_wrap=True)
                ),
                console=_console,
                transient=True,
                refresh_per_second=2,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", total=1.0)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, fraction: float, *details: str, seconds_left: float | None = None) -> None:
        """Report the fraction that is done. By default, the time left is extrapolated from it."""
        now = time.monotonic()
        if seconds_left is None:
            seconds_left = (now - self._start_time) * (1 - fraction) / max(fraction, 1e-9)
        text = ", ".join([f"{fraction:.0%}", f"{format_clock(seconds_left)} left", *details])
        if self._bar:
            self._bar.update(self._task, completed=fraction, description=text)
        elif now - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            log.info("%s: %s", self._title, text)
