"""Stops training on a table whose rows do not mean what training would take them to mean."""

import logging
import re
from collections.abc import Iterator

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array
from ctr.errors import DataError
from ctr.readers.inference.sample import CellSample, is_native
from ctr.readers.values.labels import not_labels

_FIRST_ROWS = 1000  # that the quick tests look at
_NEARLY_ALL = 0.9
# A list in brackets, or candidates that each end with their label, such as "N12-0 N7-1".
_LISTED = re.compile(r"\s*(\[.*\]|\S+[-:][01]([ ,;|]+\S+[-:][01])+)\s*", re.DOTALL)
_ITEM = re.compile(r"[^\s,;|'\"\[\]]+")  # Native lists are split too, since their marks count as spaces.

_LEAST_SECOND_ROWS = 10
# If an id is that of a user or a request, a view is about as likely as a click to share it with a view.
_LEAST_RATIO = 10
_LEAST_UNCLICKED = 0.1  # of the views. With fewer, each click was given one sampled negative.
_UNKNOWN_SHARE = 0.05  # the share of a long log that its sample is taken to be

_log = logging.getLogger("ctr")


def check_counts(sample: CellSample, clicks_position: int, impressions_position: int) -> None:
    """Raise `DataError` if clicks and impressions are swapped, and report rows that have more clicks."""
    clicks, impressions = np.nan_to_num(sample.numbers([clicks_position, impressions_position])[0])
    excess = np.count_nonzero(clicks > impressions)
    if clicks.sum() > impressions.sum() and excess > np.count_nonzero(clicks < impressions):
        names = sample.header.names
        raise DataError(
            f"column {names[clicks_position]!r} has more clicks than {names[impressions_position]!r} has "
            f"impressions, in {excess:,} of {sample.rows:,} rows. "
            "Are `columns.label` and `columns.impressions` swapped?"
        )
    if excess:
        _log.info(
            f"{excess:,} of {sample.rows:,} rows have more clicks than impressions. "
            "Such a row counts as one impression for each click."
        )


def check_one_candidate_a_row(sample: CellSample, position: int) -> None:
    """Raise `DataError` if the label, at `position`, lists candidates or names those that were clicked."""
    table, positions = sample.tables[0]
    table = table.take(np.arange(min(len(table), _FIRST_ROWS)))
    cells = table.column(positions[position])
    is_filled = cells.keys()[:, 0] != MISSING_KEY
    rows = np.flatnonzero(is_filled & not_labels(cells.numbers().double[:, 0]))
    if 2 * len(rows) <= is_filled.sum():
        return
    labels = cells.take(rows).texts()

    def lists_the_clicked(other: int) -> bool:
        shown = (set(_ITEM.findall(text)) for text in table.column(other).take(rows).texts())
        among = [set(_ITEM.findall(label)) < items for label, items in zip(labels, shown, strict=True)]
        return bool(np.mean(among) >= _NEARLY_ALL)

    is_list = is_native(cells)[rows] | [bool(_LISTED.fullmatch(label)) for label in labels]
    if is_list.mean() > 0.5 or any(map(lists_the_clicked, positions.tolist())):
        raise DataError(
            f"column {sample.header.names[position]!r} lists candidates, or names those that were clicked, "
            "but training needs one row for each candidate shown, with a label of 0 or 1. "
            "Unnest the lists in a .sql file, as the recipe pipelines/joins/candidates.sql does"
        )


def second_row_fault(
    id_columns: dict[str, Array], labels: Array, sampled_share: float | None
) -> tuple[str, str] | None:
    """Find out whether each click is a second row for its view. If so, return the id column and a message.

    Args:
        id_columns: The keys of each column that may hold ids, in a sample of the log, by name.
        labels: The labels of the same rows.
        sampled_share: The share of the log that the rows are, if that is known. A sample that has a click
            may lack its view.
    """
    is_click = labels > 0
    is_view = labels <= 0
    if min(is_click.sum(), is_view.sum()) < _LEAST_SECOND_ROWS:
        return None
    for name, keys, is_alone in _possible_view_ids(id_columns, np.flatnonzero(is_view)):
        views = np.sort(keys[is_view & (keys != MISSING_KEY)])
        if not len(views):
            continue
        clicks = np.sort(keys[is_click])
        seconds = clicks[views.take(np.searchsorted(views, clicks), mode="clip") == clicks]
        repeated_share = np.count_nonzero(views[1:] == views[:-1]) / len(views)
        least_share = max(0.5 * (sampled_share or _UNKNOWN_SHARE), _LEAST_RATIO * repeated_share)
        if len(seconds) < least_share * len(clicks):
            continue
        if _LEAST_SECOND_ROWS <= len(np.unique(seconds)) <= (1 - _LEAST_UNCLICKED) * len(views):
            shared = repr(name) if is_alone else f"{name!r} and the other ids"
            return name, (
                f"{len(seconds):,} of {len(clicks):,} clicks share their {shared} with a row that is not a "
                "click. If a click is a second row for its view, that view would be learned as not clicked. "
                f"Join them on {shared} in a .sql file that keeps one row for each view, as the recipe "
                "pipelines/joins/events.sql does. If every row is an impression of its own, say so with "
                f"`columns.categorical={[name]!r}`"
            )
    return None


def _possible_view_ids(id_columns: dict[str, Array], views: Array) -> Iterator[tuple[str, Array, bool]]:
    """Yield the name and keys of what may identify a view, and whether that is the one column alone.

    A view may have an id of its own, or be told by a request's id together with the ad and the like.
    """
    distinct = {name: len(np.unique(keys[views[:_FIRST_ROWS]])) for name, keys in id_columns.items()}
    finest_first = sorted(id_columns, key=lambda name: -distinct[name])
    fine = [name for name in finest_first if distinct[name] >= _NEARLY_ALL * len(views[:_FIRST_ROWS])]
    coarse = finest_first[len(fine) :]
    for name in fine:
        yield name, id_columns[name], True
    if coarse:
        together = np.zeros(len(id_columns[coarse[0]]), np.uint64)
        for name in coarse:
            together = (together + id_columns[name]) * np.uint64(0x9E3779B97F4A7C15)
        for name in fine:
            yield name, together + id_columns[name], False
        yield coarse[0], together, False
