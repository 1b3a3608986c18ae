"""Lays out rows that were parsed for one schema as another schema would have parsed them."""

from dataclasses import replace

import numpy as np

from ctr.dataset.rows import FIELD, KEY, MISSING_KEY, Array, Items, Rows, offsets_of
from ctr.readers.rows.column_reader import keys_of_numbers
from ctr.schema import Schema


def in_layout_of(rows: Rows, old: Schema, new: Schema) -> Rows:
    """Return parsed rows in the layout of another schema. Columns that `old` did not read are missing."""
    # A last column of missing values, which the position -1 selects.
    keys = np.pad(rows.keys, ((0, 0), (0, 1)), constant_values=MISSING_KEY)
    numbers = np.pad(rows.numbers, ((0, 0), (0, 1)), constant_values=np.nan)
    keys = keys.take(_positions(new.key_names, old.key_names), axis=1)
    numbers = numbers.take(_positions(new.number_names, old.number_names), axis=1)
    # Retraining may infer `integer` for a column that was a `number`. Its keys follow from its values.
    for name in set(new.names("integer")) & set(old.names("number")):
        values = rows.numbers[:, old.number_names.index(name)].astype(np.float64)
        is_whole = np.isfinite(values) & (values == np.floor(values))
        keys[is_whole, new.key_names.index(name)] = keys_of_numbers(values[is_whole])
    return replace(
        rows,
        keys=keys,
        numbers=numbers,
        items=_convert_items(rows, old, new) if new.item_names else None,
        position=rows.position if new.position == old.position else None,
        request=rows.request if new.request == old.request else _no_requests(rows, new),
    )


def _no_requests(rows: Rows, schema: Schema) -> Array | None:
    return np.full(len(rows), MISSING_KEY, KEY) if schema.request else None


def _convert_items(rows: Rows, old: Schema, new: Schema) -> Items:
    """Return the rows' list items with their columns renumbered, less those that `new` does not read."""
    items = rows.items or Items.empty(len(rows))
    column = _positions(old.item_names, new.item_names).astype(FIELD)[items.column]
    kept = column >= 0
    return Items(offsets_of(kept)[items.offsets], column[kept], items.key[kept], items.value[kept])


def added_columns(old: Schema, new: Schema) -> list[str]:
    """Return the columns that `new` reads and `old` does not."""
    known = {*old.key_names, *old.number_names, *old.item_names}
    return [name for name in (*new.key_names, *new.number_names, *new.item_names) if name not in known]


def _positions(names: tuple[str, ...], among: tuple[str, ...]) -> Array:
    """Return the position of each name in `among`, or -1 for a name that is not there."""
    return np.array([among.index(name) if name in among else -1 for name in names], np.int64)
