"""Tokens for the learners: made from slots and bins, and joined into one batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import FIELD, NUMBER, OFFSET, SLOT, Array, Items


@dataclass(slots=True)
class Tokens:
    """The tokens of one block, numbered from 0."""

    slot: Array  # SLOT: (rows, columns) where every row has one token a column; else flat, beside `items`
    items: Items | None = None

    @staticmethod
    def concat(parts: Sequence["Tokens"]) -> "Tokens":
        items = parts[0].items and Items.concat([part.items for part in parts if part.items])
        return Tokens(np.concatenate([part.slot for part in parts]), items)


Parted = tuple[tuple[Tokens, Array | slice] | None, tuple[Tokens, Array | slice]]
"""Two sets of a block's tokens, each with the block's columns that it has."""


@dataclass(frozen=True)
class Placement:
    """Where a block's tokens go in a member's input."""

    first_slot: int
    fields: Array  # the field of each of the block's columns
    value: float = 1.0


def column_slots(id_slots: Array, bins: Array, sources: Array, first_id: int) -> Array:
    """One slot for each column of `sources`: (key column or -1, number column or -1, first own slot).

    An id without a slot falls back on its column's bin, if it is an integer, or on its rare token.
    """
    slots = np.empty((len(id_slots), len(sources)), SLOT)
    _column_slots(id_slots, bins, sources, first_id, slots)
    return slots


def item_values(items: Items, columns: int) -> Array:
    """Values with a bounded effect: large ones grow as a logarithm, and each column has length at most 1."""
    values = np.empty(len(items.value), NUMBER)
    _item_values(items.offsets, items.column, items.value, np.zeros(columns), values)
    return values


def parted(tokens: Tokens, shared: Tokens | None) -> Parted:
    """A block's tokens that all rows have, as one row, and the others. `shared` are the context's items."""
    if tokens.items:
        return (shared, slice(None)) if shared else None, (tokens, slice(None))
    differences = np.zeros(tokens.slot.shape[1], SLOT)
    _add_differences(tokens.slot, differences)
    same, own = np.flatnonzero(differences == 0), np.flatnonzero(differences)
    return (Tokens(tokens.slot[:1].take(same, axis=1)), same), (Tokens(tokens.slot.take(own, axis=1)), own)


def join(
    blocks: Sequence[Tokens], placements: Sequence[Placement], rows: int
) -> tuple[Array, Array, Array, Array]:
    """Each row's tokens from every block, side by side: a `Batch`'s offsets, fields, slots and values."""
    width = sum(block.slot.shape[1] for block in blocks if not block.items)
    offsets = np.arange(rows + 1, dtype=OFFSET) * width
    for block in blocks:
        if block.items:
            offsets += block.items.offsets
    size = offsets[-1]
    field, slot, value = np.empty(size, FIELD), np.empty(size, SLOT), np.empty(size, NUMBER)
    ends = offsets[:-1].copy()
    for block, place in zip(blocks, placements, strict=True):
        target = (place.first_slot, place.fields, place.value, ends, field, slot, value)
        if block.items:
            _append_ragged(block.items.offsets, block.items.column, block.slot, block.items.value, *target)
        else:
            _append_dense(block.slot, *target)
    return offsets, field, slot, value


@kernel
def _column_slots(id_slots: Array, bins: Array, sources: Array, first_id: int, slots: Array) -> None:
    for start in range(0, len(slots), 64):
        rows = range(np.uint64(start), np.uint64(min(start + 64, len(slots))))
        for column in range(len(sources)):
            key, number, own = sources[column, 0], sources[column, 1], sources[column, 2]
            for row in rows:
                pooled = own + (np.int64(bins[row, np.uint64(number)]) if number >= 0 else 0)
                found = id_slots[row, np.uint64(key)] if key >= 0 else -1
                slots[row, column] = pooled + (found >= 0) * (first_id + found - pooled)


@kernel
def _add_differences(slots: Array, differences: Array) -> None:
    for row in range(len(slots)):
        for column in range(slots.shape[1]):
            differences[column] |= slots[row, column] ^ slots[0, column]


@kernel
def _item_values(offsets: Array, column: Array, value: Array, squares: Array, values: Array) -> None:
    for row in range(len(offsets) - 1):
        for t in range(offsets[row], offsets[row + 1]):
            size = abs(value[t])
            values[t] = value[t] if size <= 1 else math.copysign(1 + min(math.log(size), 100.0), value[t])
            squares[column[t]] += values[t] ** 2
        for t in range(offsets[row], offsets[row + 1]):
            values[t] /= math.sqrt(max(squares[column[t]], 1.0))
        for t in range(offsets[row], offsets[row + 1]):
            squares[column[t]] = 0


@kernel
def _append_dense(
    source: Array, first_slot: int, fields: Array, scale: float, ends: Array, field: Array, slot: Array,
    value: Array,
) -> None:  # fmt: skip
    width = np.uint64(source.shape[1])
    for row in range(len(source)):
        start = np.uint64(ends[row])
        for column in range(width):
            field[start + column] = fields[column]
            slot[start + column] = source[row, column] + first_slot
            value[start + column] = scale
        ends[row] += source.shape[1]


@kernel
def _append_ragged(
    offsets: Array, column: Array, source: Array, size: Array, first_slot: int, fields: Array, scale: float,
    ends: Array, field: Array, slot: Array, value: Array,
) -> None:  # fmt: skip
    for row in range(len(ends)):
        for t in range(offsets[row], offsets[row + 1]):
            at = ends[row]
            field[at], slot[at], value[at] = fields[column[t]], source[t] + first_slot, size[t] * scale
            ends[row] += 1
