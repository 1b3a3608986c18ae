"""The stored form of the rows that a model's members have learned, and its encoder has not yet."""

from dataclasses import replace

import numpy as np

from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import FIELD, KEY, NUMBER, OFFSET, Array, Items, Rows
from ctr.schema import Schema


def kept_rows(rows: Rows, member_logits: Array) -> Rows:
    """Return a copy of what the end of a step needs, with the same fields whatever the rows came from."""
    time = np.full(len(rows), np.nan) if rows.time is None else rows.time
    request = np.zeros(len(rows), KEY) if rows.request is None else rows.request
    needed = Rows(rows.keys, rows.numbers, rows.items, rows.labels, rows.weights, time, request=request)
    return replace(needed, member_logits=member_logits).take(np.arange(len(rows)))


def rows_state(rows: Rows) -> State:
    """Return `kept_rows` as arrays. Floats that may be missing or infinite are stored as their bits."""
    state = rows.state()
    for name, bits in (("numbers", np.uint32), ("time", np.uint64), ("items.value", np.uint32)):
        if name in state:
            state[name] = np.where(np.isnan(state[name]), np.nan, state[name]).view(bits)
    return state


def rows_from_state(state: State, schema: Schema, members: int) -> Rows:
    """Return the rows of `rows_state`, after checking all that kernels rely on."""
    keys = checked(state, "keys", KEY, None, len(schema.key_names))
    size = len(keys)
    return Rows(
        keys,
        checked(state, "numbers", np.uint32, size, len(schema.number_names)).view(NUMBER),
        _items(state, size, len(schema.item_names)) if schema.item_names else None,
        label=checked(state, "label", NUMBER, size),
        weight=checked(state, "weight", NUMBER, size),
        time=checked(state, "time", np.uint64, size).view(np.float64),
        request=checked(state, "request", KEY, size),
        member_logits=checked(state, "member_logits", np.float64, size, members),
    )


def _items(state: State, rows: int, columns: int) -> Items:
    offsets = checked(state, "items.offsets", OFFSET, rows + 1)
    size = int(offsets[-1])
    column = checked(state, "items.column", FIELD, size)
    ensure(offsets[0] == 0 and (np.diff(offsets) >= 0).all(), "the items of waiting rows are out of order")
    ensure(((column >= 0) & (column < columns)).all(), "an item of a waiting row has no column")
    value = checked(state, "items.value", np.uint32, size).view(NUMBER)
    return Items(offsets, column, checked(state, "items.key", KEY, size), value)
