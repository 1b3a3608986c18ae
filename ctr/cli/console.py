"""Prints the command line's messages, progress bars and tables. Users' text is never parsed as markup."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from ctr._core import progress
from ctr.cli.flags import with_flags

if TYPE_CHECKING:
    from ctr.model.summary import Summary


class _StderrHandler(logging.Handler):
    """Prints log messages to stderr. In warnings and advice, the names of settings become their flags."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            message = f"warning: {with_flags(message)}"
        elif getattr(record, "names_settings", False):
            message = with_flags(message)
        # Look up sys.stderr each time, because rich replaces it while progress bars are shown.
        print(message, file=sys.stderr)


class _ProgressBars:
    """Shows a progress bar for each running step, and stops the display when none is left."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import Progress

        self.display = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)

    @contextmanager
    def __call__(self, name: str, total: float | None) -> Iterator[progress.Advance]:
        task = self.display.add_task(name, total=total)
        self.display.start()
        try:
            yield lambda amount: self.display.advance(task, amount)
        finally:
            self.display.remove_task(task)
            if not self.display.tasks:
                self.display.stop()


@contextmanager
def reporting() -> Iterator[None]:
    """Send the library's messages to stderr, with progress bars if that is a terminal."""
    log = logging.getLogger("ctr")
    log.setLevel(logging.INFO)
    log.handlers = [_StderrHandler()]
    log.propagate = False
    with ExitStack() as stack:
        if sys.stderr.isatty():
            bars = _ProgressBars()
            stack.enter_context(progress.shown_by(bars))
            stack.callback(bars.display.stop)
        yield


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 5) -> None:
    """Print a plain table to stdout, with numbers aligned right. It is never cut to the terminal's width."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    table = Table(box=None, padding=(0, 0, 0, 2))
    for column, name in enumerate(header):
        numeric = any(isinstance(row[column], int | float) for row in rows)
        table.add_column(Text(_cell(name, digits)), justify="right" if numeric else "left")
    for row in rows:
        table.add_row(*(Text(_cell(value, digits)) for value in row))
    # On a dumb terminal, rich ignores the width and uses 80 columns unless it is given a height too.
    console = Console(width=sys.maxsize, height=1)
    with console.capture() as captured:
        console.print(table)
    print(title, *(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def print_scores(summary: "Summary") -> None:
    """Print what a model was trained on, and the validation scores of its members and its stack."""
    table = summary.closing_table()
    title = f"{table.title}. {table.caption}"
    if table.rows:
        print_table(title, table.header, table.rows)
    else:
        print(title)
    if table.warning:
        print(table.warning)


def _cell(value: Any, digits: int) -> str:
    """Return the text of a table cell, with any control characters escaped."""
    if isinstance(value, float):
        return f"{value:.{digits}f}"
    if isinstance(value, int):
        return f"{value:,}"
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)
