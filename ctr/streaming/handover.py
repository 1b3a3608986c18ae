"""Carry a stream's state over to another model, whose columns may differ."""

import logging
from dataclasses import replace

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.rows import Rows
from ctr.model.model import Model
from ctr.readers.rows.layouts import added_columns, in_layout_of
from ctr.schema import Schema
from ctr.streaming.checkpoint import Checkpoint
from ctr.streaming.intake import new_intake_state


def hand_over(checkpoint: Checkpoint, model: Model, counted_until: float) -> Checkpoint:
    """Return a checkpoint from which `model` goes on. It has counted the impressions up to `counted_until`.

    The position, the counts, the open windows, the events that have yet to be joined and the rows that wait
    for conversions stay. The guard, the challenger and the labelled rows that wait belong to the old model,
    and are dropped.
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
    conversions = {name: part(checkpoint.arrays, name) for name in ("ripening", "clock")}
    arrays = nest({"joiner": joiner, "intake": intake, **queues, **conversions})
    return Checkpoint(model, replace(checkpoint.notes, pipeline=pipeline), arrays)


def rows_for_new_model(model: Model, rows: Rows, old: Schema) -> Rows:
    """Return the waiting rows, which were parsed for the schema `old`, as `model` should be fed them.

    A fingerprint cannot recognise rows that lack some of its columns. In that case, only the rows that are
    later than the model's training rows are kept, so that none is learned twice.
    """
    rows = _convert_rows(rows, old, model.schema)
    if not (added_columns(old, model.schema) and model.fingerprint):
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
    """Return parsed rows in the layout of another schema, and warn of the columns that they lack."""
    if old == new:
        return rows
    if added := added_columns(old, new):
        logging.getLogger("ctr").warning(
            f"{len(rows):,} rows were read for the old model, so they are learned without "
            f"{', '.join(added[:12])}."
        )
    return in_layout_of(rows, old, new)
