"""Carries a stream's state over to another model, whose columns may differ."""

import logging
from dataclasses import replace

import numpy as np

from ctr._core.state import nest, part
from ctr.dataset.rows import FIELD, MISSING_KEY, NUMBER, OFFSET, Array, Items, Rows, offsets_of
from ctr.model.model import Model
from ctr.model.store import Attachment
from ctr.readers.rows.column_reader import keys_of_numbers
from ctr.schema import Schema


def handed_over(saved: Attachment, old: Schema, new: Schema) -> Attachment:
    """The position, counts and open windows of `saved`, without what belongs to the old model."""
    notes = {name: note for name, note in saved.notes.items() if name not in ("guard", "refresh")}
    arrays = nest({"joiner": part(saved.arrays, "joiner")})
    if old != new and (pending := part(arrays, "joiner/pending")):
        arrays = {
            name: own
            for name, own in arrays.items()
            if not name.startswith(("joiner/pending", "joiner/content"))
        }
        arrays |= nest({"joiner/pending": laid_out(Rows.from_state(pending), old, new).state()})
    return Attachment(notes, arrays)


def laid_out(rows: Rows, old: Schema, new: Schema) -> Rows:
    """Parsed rows for another schema. What the old one did not read is missing."""
    if old == new:
        return rows
    if lacking := _lacking(old, new):
        logging.getLogger("ctr").warning(
            f"{len(rows):,} rows were read for the old model, so they are learned without "
            f"{', '.join(lacking[:12])}."
        )
    keys = np.pad(rows.keys, ((0, 0), (0, 1)), constant_values=MISSING_KEY)
    numbers = np.pad(rows.numbers, ((0, 0), (0, 1)), constant_values=np.nan)
    items = None
    if new.item_names:
        own = rows.items or Items(
            np.zeros(len(rows) + 1, OFFSET), np.empty(0, FIELD), keys[:0, 0], np.empty(0, NUMBER)
        )
        column = _places(old.item_names, new.item_names).astype(FIELD)[own.column]
        kept = column >= 0
        items = Items(offsets_of(kept)[own.offsets], column[kept], own.key[kept], own.value[kept])
    keys = keys.take(_places(new.key_names, old.key_names), axis=1)
    for name in set(new.names("integer")) & set(old.names("number")):  # a retraining may tip it either way
        values = rows.numbers[:, old.number_names.index(name)].astype(np.float64)
        is_whole = np.isfinite(values) & (values == np.floor(values))
        keys[is_whole, new.key_names.index(name)] = keys_of_numbers(values[is_whole])
    return replace(
        rows,
        keys=keys,
        numbers=numbers.take(_places(new.number_names, old.number_names), axis=1),
        items=items,
        position=rows.position if new.position == old.position else None,
    )


def unlearned_by(model: Model, rows: Rows, old: Schema) -> Rows:
    """Waiting rows for another model. If it cannot recognise them, only those after its training are new."""
    rows, fingerprint = laid_out(rows, old, model.schema), model.fingerprint
    if not (_lacking(old, model.schema) and fingerprint):
        return rows
    return (
        rows.span(0, 0) if rows.time is None else rows.where(rows.time > fingerprint.recogniser().last_time)
    )


def _lacking(old: Schema, new: Schema) -> list[str]:
    had = {*old.key_names, *old.number_names, *old.item_names}
    return [name for name in (*new.key_names, *new.number_names, *new.item_names) if name not in had]


def _places(names: tuple[str, ...], among: tuple[str, ...]) -> Array:
    """-1 for a name that is not there."""
    return np.array([among.index(name) if name in among else -1 for name in names], np.int64)
