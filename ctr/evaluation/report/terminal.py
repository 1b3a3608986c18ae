"""An evaluation as text for a terminal."""

import sys
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from ctr.evaluation.report import wording
from ctr.evaluation.summary import Evaluation

_STYLES = {"good": "green", "bad": "red", "plain": "", "muted": "dim"}
# Short enough for a table of slices to fit 80 columns.
_SHORT = {
    "Normalized entropy": "NE",
    "Calibration": "Calib.",
    "The other model's": "Other NE",
    "Log loss difference": "Loss diff.",
}


def render_terminal(result: Evaluation, windows: bool = True) -> RenderableType:
    """For rich's `Console.print`, with `crop=False`. Bins and curves are left to the JSON and the report."""
    verdict = wording.headline(result)
    parts: list[RenderableType] = [
        _text(verdict.title, f"bold {_STYLES[verdict.tone]}"),
        _text(verdict.reason),
        *(_text(finding.text, _STYLES[finding.tone]) for finding in wording.findings(result)),
        "",
        _text(wording.extent(result), "dim"),
        _UncutTable(_with_last_interval(wording.metric_table(result))),
    ]
    splits = [(column, slices, 20) for column, slices in result.slices.items()]
    for title, slices, limit in splits + [("From (UTC)", result.windows, 40)] * windows:
        telling, thin = wording.by_thinness(slices)
        parts += _with_footnote(wording.slice_table(title, telling, limit)) if telling else []
        parts += [_text(wording.thin_note(title, thin), "dim")] if thin else []
    parts += _with_footnote(wording.member_table(result)) if result.members else []
    parts += _with_footnote(wording.shift_table(result, 8)) if result.shift else []
    return Group(*parts)


def _with_footnote(table: wording.ReportTable) -> list[RenderableType]:
    return ["", _UncutTable(table), *([_text(table.footnote, "dim")] if table.footnote else [])]


def _with_last_interval(table: wording.ReportTable) -> wording.ReportTable:
    """A line has room for one interval: that of the metric or, in a comparison, of the difference."""
    rows = [[*row, wording.Cell(row[-1].interval, tone="muted")] for row in table.rows]
    return wording.ReportTable([*table.header, "95% interval"], rows, ends_in_words=True)


@dataclass(frozen=True)
class _UncutTable:
    """In a narrow terminal the headings wrap. If that is not enough, lines run over: no cell is ever cut."""

    source: wording.ReportTable

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table, unbounded = _table(self.source), options.update_width(sys.maxsize)
        if console.measure(table, options=unbounded).maximum > options.max_width:
            for column in table.columns:
                longest_word = console.measure(column.header, options=unbounded).minimum
                cells = (console.measure(cell, options=unbounded).maximum for cell in column.cells)
                column.width = max([longest_word, *cells])
        return console.render(table, unbounded)


def _table(source: wording.ReportTable) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at, title in enumerate(source.header):
        words = at == 0 or (source.ends_in_words and at == len(source.header) - 1)
        heading = _text(_SHORT.get(title, title) if at else title)
        table.add_column(heading, justify="left" if words else "right")
    for row in source.rows:
        table.add_row(*(Text(wording.printable(cell.text, 40), _STYLES[cell.tone]) for cell in row))
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(wording.printable(text, 500), style)
