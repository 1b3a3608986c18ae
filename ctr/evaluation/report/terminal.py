"""Renders an evaluation as text for a terminal."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from ctr.evaluation.report import policy_wording, wording
from ctr.evaluation.summary import Evaluation, Slice

_STYLES = {"good": "green", "bad": "red", "plain": "", "muted": "dim"}
# With these, a table of slices fits in 80 columns.
_SHORT_HEADINGS = {
    "Normalized entropy": "NE",
    "Calibration": "Calib.",
    "The other model's": "Other NE",
    "Log loss difference": "Loss diff.",
}


def render_terminal(result: Evaluation, windows: bool = True) -> RenderableType:
    """Render an evaluation for a terminal: its verdict, findings and tables.

    Calibration bins and curves are not shown. The HTML report has both.

    Args:
        result: The evaluation to show.
        windows: Whether to include the table of time windows.

    Returns:
        An object for rich's `Console.print`. Print it with `crop=False`, so that wide tables are not cut.
    """
    parts: list[RenderableType] = []
    if policy := result.policy:
        parts += _headline_lines(policy_wording.headline(result, policy))
        parts += _table_section(wording.with_interval_column(policy_wording.table(result, policy)))
        parts += [_text(policy_wording.assumptions(policy), "dim"), ""]
    parts += [
        *_headline_lines(wording.headline(result)),
        *(_text(finding.text, _STYLES[finding.tone]) for finding in wording.findings(result)),
        "",
        _text(wording.data_summary(result), "dim"),
        _UncutTable(wording.with_interval_column(wording.metric_table(result))),
    ]
    for column, slices in result.slices.items():
        parts += _slice_section(column, slices, limit=20)
    if windows:
        parts += _slice_section("From (UTC)", result.windows, limit=40)
    if result.members:
        parts += _table_section(wording.member_table(result))
    if any(shift.change >= wording.NOTABLE_SHIFT for shift in result.shift):
        parts += _table_section(wording.shift_table(result, limit=8))
    return Group(*parts)


def _headline_lines(headline: wording.Headline) -> list[RenderableType]:
    return [_text(headline.title, f"bold {_STYLES[headline.tone]}"), _text(headline.reason)]


def _slice_section(title: str, slices: Sequence[Slice], limit: int) -> list[RenderableType]:
    """Return a table of the informative slices, and a note that counts the others."""
    informative, thin = wording.separate_thin(slices)
    parts = _table_section(wording.slice_table(title, informative, limit)) if informative else []
    if thin:
        parts.append(_text(wording.thin_note(title, thin), "dim"))
    return parts


def _table_section(table: wording.ReportTable) -> list[RenderableType]:
    """Return a blank line, the table, and its footnote if it has one."""
    parts: list[RenderableType] = ["", _UncutTable(table)]
    if table.footnote:
        parts.append(_text(table.footnote, "dim"))
    return parts


@dataclass(frozen=True)
class _UncutTable:
    """A table that never cuts a cell. In a narrow terminal its headings wrap, and then its lines run over."""

    source: wording.ReportTable

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = _rich_table(self.source)
        unbounded = options.update_width(sys.maxsize)
        if console.measure(table, options=unbounded).maximum > options.max_width:
            for column in table.columns:
                longest_word = console.measure(column.header, options=unbounded).minimum
                cell_widths = (console.measure(cell, options=unbounded).maximum for cell in column.cells)
                column.width = max([longest_word, *cell_widths])
        return console.render(table, unbounded)


def _rich_table(source: wording.ReportTable) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    first_title, *titles = source.header
    table.add_column(_text(first_title), justify="left")
    for position, title in enumerate(titles, 1):
        holds_words = source.ends_in_words and position == len(titles)
        table.add_column(_text(_SHORT_HEADINGS.get(title, title)), justify="left" if holds_words else "right")
    for row in source.rows:
        table.add_row(*(Text(wording.printable(cell.text, 40), _STYLES[cell.tone]) for cell in row))
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(wording.printable(text, 500), style)
