"""Carries a stream's state over to another model, whose columns may differ."""

import logging
from dataclasses import replace

import numpy as np

from ctr._core.state import nest, part
from ctr.dataset.rows import FIELD, MISSING_KEY, NUMBER, OFFSET, Array, Items, Rows, offsets_of
from ctr.model.store import Attachment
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
    had = {*old.key_names, *old.number_names, *old.item_names}
    if lacking := [name for name in (*new.key_names, *new.number_names, *new.item_names) if name not in had]:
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
    return replace(
        rows,
        keys=keys.take(_places(new.key_names, old.key_names), axis=1),
        numbers=numbers.take(_places(new.number_names, old.number_names), axis=1),
        items=items,
        position=rows.position if new.position == old.position else None,
    )


def _places(names: tuple[str, ...], among: tuple[str, ...]) -> Array:
    """-1 for a name that is not there."""
    return np.array([among.index(name) if name in among else -1 for name in names], np.int64)
