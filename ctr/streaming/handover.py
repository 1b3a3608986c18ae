"""Carry a stream's state over to another model, whose columns may differ."""

import logging
from dataclasses import replace

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.rows import FIELD, KEY, MISSING_KEY, NUMBER, OFFSET, Array, Items, Rows, offsets_of
from ctr.model.model import Model
from ctr.readers.rows.column_reader import keys_of_numbers
from ctr.schema import Schema
from ctr.streaming.checkpoint import Checkpoint
from ctr.streaming.intake import new_intake_state


def hand_over(checkpoint: Checkpoint, model: Model, counted_until: float) -> Checkpoint:
    """Return a checkpoint from which `model` goes on. It has counted the impressions up to `counted_until`.

    The position, the counts, the open windows and the events that have yet to be joined stay. The guard, the
    challenger and the labelled rows that wait belong to the old model, and are dropped.
    """
    old, new = checkpoint.model.schema, model.schema
    joiner = part(checkpoint.arrays, "joiner")
    pending = part(joiner, "pending")
    intake = new_intake_state(counted_until) if joiner else {}
    if pending:
        # The new model serves the open windows afresh, and counts those that came after its own rows.
        rows = model.serve(_convert_rows(Rows.from_state(pending).as_read(), old, new), counted_until)
        joiner = {name: array for name, array in joiner.items() if not name.startswith("pending/")}
        joiner |= nest({"pending": rows.state()})
    if pending and old != new:
        # The same impression has another hash under the new columns. A hash of 0 stands for an unknown one.
        joiner["content"] = np.zeros_like(joiner["content"])
    pipeline = replace(checkpoint.notes.pipeline, guard=None, refresh=None)
    queues = {name: _convert_queue(part(checkpoint.arrays, name), old, new) for name in ("overlaps", "order")}
    arrays = nest({"joiner": joiner, "intake": intake, **queues})
    return Checkpoint(model, replace(checkpoint.notes, pipeline=pipeline), arrays)


def rows_for_new_model(model: Model, rows: Rows, old: Schema) -> Rows:
    """Return the waiting rows, which were parsed for the schema `old`, as `model` should be fed them.

    A fingerprint cannot recognise rows that lack some of its columns. In that case, only the rows that are
    later than the model's training rows are kept, so that none is learned twice.
    """
    rows = _convert_rows(rows, old, model.schema)
    if not (_added_columns(old, model.schema) and model.fingerprint):
        return rows
    if rows.time is None:
        return rows.span(0, 0)
    return rows.where(rows.time > model.fingerprint.recogniser().last_time)


def _convert_queue(queue: State, old: Schema, new: Schema) -> State:
    """Return the state of a queue with any impressions and clicks in it laid out for the `new` schema."""
    stored = part(queue, "waiting/rows")
    if not stored:
        return queue
    rest = {name: array for name, array in queue.items() if not name.startswith("waiting/rows/")}
    return rest | nest({"waiting/rows": _convert_rows(Rows.from_state(stored), old, new).state()})


def _convert_rows(rows: Rows, old: Schema, new: Schema) -> Rows:
    """Return parsed rows in the layout of another schema. Columns that `old` did not read are missing."""
    if old == new:
        return rows
    if added := _added_columns(old, new):
        logging.getLogger("ctr").warning(
            f"{len(rows):,} rows were read for the old model, so they are learned without "
            f"{', '.join(added[:12])}."
        )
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
    items = rows.items or Items(
        np.zeros(len(rows) + 1, OFFSET), np.empty(0, FIELD), np.empty(0, KEY), np.empty(0, NUMBER)
    )
    column = _positions(old.item_names, new.item_names).astype(FIELD)[items.column]
    kept = column >= 0
    return Items(offsets_of(kept)[items.offsets], column[kept], items.key[kept], items.value[kept])


def _added_columns(old: Schema, new: Schema) -> list[str]:
    known = {*old.key_names, *old.number_names, *old.item_names}
    return [name for name in (*new.key_names, *new.number_names, *new.item_names) if name not in known]


def _positions(names: tuple[str, ...], among: tuple[str, ...]) -> Array:
    """Return the position of each name in `among`, or -1 for a name that is not there."""
    return np.array([among.index(name) if name in among else -1 for name in names], np.int64)
