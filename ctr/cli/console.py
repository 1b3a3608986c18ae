"""How messages, progress bars and tables look. Users' text is never read as markup."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

from ctr._core import progress
from ctr.cli.flags import with_flags

if TYPE_CHECKING:
    from ctr.model.summary import Summary


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            message = f"warning: {with_flags(message)}"
        # sys.stderr is looked up each time, since progress bars stand in for it while they show.
        print(message, file=sys.stderr)


class _Bars:
    """One bar for each open step; the display exists only while there is one."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import Progress

        self.bars = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)

    @contextmanager
    def __call__(self, name: str, total: float | None) -> Iterator[progress.Advance]:
        task = self.bars.add_task(name, total=total)
        self.bars.start()
        try:
            yield lambda amount: self.bars.advance(task, amount)
        finally:
            self.bars.remove_task(task)
            if not self.bars.tasks:
                self.bars.stop()


@contextmanager
def reporting() -> Iterator[None]:
    """Send the library's messages to stderr, with progress bars if that is a terminal."""
    log = logging.getLogger("ctr")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [_ToStderr()], False
    with ExitStack() as stack:
        if sys.stderr.isatty():
            bars = _Bars()
            stack.enter_context(progress.shown_by(bars))
            stack.callback(bars.bars.stop)
        yield


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 5) -> None:
    """A plain table on stdout, which is never cut to the terminal's width. Numbers align right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    table = Table(box=None, padding=(0, 0, 0, 2))
    for at, name in enumerate(header):
        numeric = any(isinstance(row[at], int | float) for row in rows)
        table.add_column(Text(_cell(name, digits)), justify="right" if numeric else "left")
    for row in rows:
        table.add_row(*(Text(_cell(value, digits)) for value in row))
    # Given a width alone, rich keeps to 80 columns on a dumb terminal.
    console = Console(width=sys.maxsize, height=1)
    with console.capture() as captured:
        console.print(table)
    print(title, *(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def print_scores(summary: "Summary") -> None:
    title = f"Trained on {summary.rows:,} rows with {summary.positives:,} positives"
    title += f" in {summary.impressions:,} impressions" if summary.impressions else ""
    title += f", less {summary.copies:,} copies" if summary.copies else ""
    if not summary.scores:
        print(f"{title}: too few to hold any out.")
        return
    header = (
        "member",
        "log loss",
        "normalized entropy",
        "AUC",
        "calibration",
        "stack weight",
        "log loss, 95%",
    )
    rows = [(*astuple(score)[:-1], _range(score.log_loss_interval)) for score in summary.scores]
    verdict = "No better than the base rate, within chance, on" if summary.beats_base_rate is False else "On"
    print_table(
        f"{title}. {verdict} {summary.held_out_rows:,} held-out rows ({summary.validation}):", header, rows
    )


def _range(interval: tuple[float, float] | None) -> str | None:
    return None if interval is None else f"{interval[0]:.5f} to {interval[1]:.5f}"


def _cell(value: Any, digits: int) -> str:
    if isinstance(value, float):
        return f"{value:.{digits}f}"
    if isinstance(value, int):
        return f"{value:,}"
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)
