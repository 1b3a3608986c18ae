"""Finds a column that alone gives the label away, such as the time of the click."""

import numpy as np

from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError
from ctr.evaluation.metrics import auc
from ctr.features.bins import find_bins, fit_edges
from ctr.schema import Roles, Schema

_GIVES_AWAY = 0.99  # AUC; the best honest columns of real click logs reach about 0.8
_LEAST_OF_A_CLASS, _MOST_OF_A_CLASS = 10, 2000


class LeakError(DataError):
    """A column predicts the label too well to have been known before it."""


class LeakWarning(UserWarning):
    """The same, where training goes on."""


def check_leaks(schema: Schema, roles: Roles, rows: Rows) -> None:
    """Raise `LeakError` for the first such column whose type the user has not declared."""
    classes = [np.flatnonzero(rows.labels == label) for label in (0, 1)]
    if min(map(len, classes)) < _LEAST_OF_A_CLASS:
        return
    rows = rows.take(np.concatenate([each[:: len(each) // _MOST_OF_A_CLASS + 1] for each in classes]))
    declared = {
        name.strip().casefold()
        for name in (*roles.categorical, *roles.numeric, *roles.lists, roles.time or "")
    }
    for name, scores in _single_column_scores(schema, rows):
        column = next(
            c.name for c in schema.columns if name in (c.name, f"{c.name}:hour", f"{c.name}:weekday")
        )
        if column.casefold() not in declared and (found := auc(rows.labels, scores)) >= _GIVES_AWAY:
            raise LeakError(
                f"the column {column!r} alone gives the label away (AUC {found:.3f} on held-out rows), "
                f"so it was probably recorded after the click. Leave it out with --ignore {column}; "
                "if it is known in time, declare it with --categorical, --numeric, --list or --time"
            )


def _single_column_scores(schema: Schema, rows: Rows) -> list[tuple[str, Array]]:
    bins = find_bins(rows.numbers, fit_edges(rows.numbers, 32))
    coded = [*zip(schema.key_names, rows.keys.T, strict=True), *zip(schema.number_names, bins.T, strict=True)]
    if items := rows.items:
        row = np.repeat(np.arange(len(rows)), np.diff(items.offsets))
        # The only namespace of a sparse format is the whole row, which may well predict the label.
        for name in schema.item_names if len(schema.columns) > 1 else schema.names("list"):
            mine = items.column == schema.item_names.index(name)
            filled = np.bincount(row[mine], minlength=len(rows)) > 0
            coded += [(name, filled), (name, np.bincount(row[mine], items.key[mine], len(rows)))]
    return [(name, _held_out_rates(codes, rows.labels)) for name, codes in coded]


def _held_out_rates(codes: Array, label: Array) -> Array:
    """Each row's score: the click rate of its code among the other half of the rows."""
    distinct, code = np.unique(codes, return_inverse=True)
    half = np.arange(len(code)) % 2
    seen, clicks = (
        np.bincount(2 * code + half, w, 2 * len(distinct))[2 * code + 1 - half] for w in (None, label)
    )
    return (clicks + label.mean()) / (seen + 1)
