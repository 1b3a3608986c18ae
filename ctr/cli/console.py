"""Prints the command line's messages and tables. Users' text is never parsed as markup."""

import logging
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from ctr._core import progress
from ctr.cli.flags import with_flags

if TYPE_CHECKING:
    from ctr.model.summary import Summary


# With these, the closing table fits in 80 columns.
_SHORT_HEADINGS = {
    "normalized entropy": "NE",
    "AUC in requests": "in requests",
    "calibration": "calib.",
    "stack weight": "weight",
}


class _StderrHandler(logging.Handler):
    """Prints log messages to stderr. In warnings and advice, the names of settings become their flags."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            message = f"warning: {with_flags(message)}"
        elif getattr(record, "names_settings", False):
            message = with_flags(message)
        if sys.stderr.isatty():
            message = _wrapped(message)
        # Look up sys.stderr each time, because rich replaces it while a progress bar is shown.
        print(message, file=sys.stderr)


def _wrapped(message: str) -> str:
    """Break lines that are wider than the terminal between words, keeping their indentation."""
    width = shutil.get_terminal_size().columns
    return "\n".join(
        textwrap.fill(
            line,
            width,
            subsequent_indent=" " * (len(line) - len(line.lstrip())),
            break_long_words=False,
            break_on_hyphens=False,
        )
        for line in message.splitlines()
    )


@contextmanager
def reporting() -> Iterator[None]:
    """Send the library's messages to stderr, with a progress bar if that is a terminal."""
    log = logging.getLogger("ctr")
    log.setLevel(logging.INFO)
    log.handlers = [_StderrHandler()]
    log.propagate = False
    with ExitStack() as stack:
        if sys.stderr.isatty():
            from ctr.cli.progress_bar import ProgressBar

            stack.enter_context(progress.shown_by(ProgressBar()))
        yield


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 5) -> None:
    """Print a plain table to stdout, with numbers aligned right. It is never cut to the terminal's width."""
    print(title, *_table_lines(header, rows, digits), sep="\n")


def _table_lines(header: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 5) -> list[str]:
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
    console = Console(width=sys.maxsize, height=1, color_system=None)
    with console.capture() as captured:
        console.print(table)
    return [line.rstrip() for line in captured.get().splitlines()]


def print_scores(summary: "Summary") -> None:
    """Print what a model was trained on, and the validation scores of its members and its stack."""
    table = summary.closing_table()
    title = f"{table.title}. {table.caption}"
    lines = _table_lines(table.header, table.rows) if table.rows else []
    if sys.stdout.isatty():
        title = _wrapped(title)
        width = shutil.get_terminal_size().columns
        short = [_SHORT_HEADINGS.get(heading, heading) for heading in table.header]
        if lines and len(lines[-1]) > width:
            lines = _table_lines(short, table.rows)
        if lines and len(lines[-1]) > width:  # still too wide, so leave out the interval
            lines = _table_lines(short[:-1], [row[:-1] for row in table.rows])
    print(title, *lines, sep="\n")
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
