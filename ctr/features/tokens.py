"""The learners' tokens: how a block makes them from slots and bins, and how blocks are joined in a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import FIELD, NUMBER, OFFSET, SLOT, Array, Items


@dataclass(slots=True)
class Tokens:
    """The tokens that one block gives for some rows.

    Tokens are dense if every row has one for each of the block's `token_columns`, and otherwise ragged.

    Attributes:
        slot: Each token's slot, as int32, from 0 up to the block's `slots`. Dense tokens have shape
            (rows, token columns). Ragged tokens have shape (items,), in the order of `items`.
        items: For ragged tokens, the rows' offsets and each token's column and value. None for dense tokens.
    """

    slot: Array
    items: Items | None = None

    @staticmethod
    def concat(parts: Sequence["Tokens"]) -> "Tokens":
        """Join tokens end to end.

        Args:
            parts: One or more sets of tokens from the same block.

        Returns:
            A copy of the tokens of all the parts' rows.
        """
        items = parts[0].items and Items.concat([part.items for part in parts if part.items])
        return Tokens(np.concatenate([part.slot for part in parts]), items)


SplitTokens = tuple[tuple[Tokens, Array | slice] | None, tuple[Tokens, Array | slice]]
"""A block's shared tokens, if any, and its other tokens. Each comes with an index of the columns it holds."""


@dataclass(frozen=True)
class Placement:
    """Where a block's tokens go in a member's input.

    Attributes:
        first_slot: The row of the member's table at which the block's slots begin.
        fields: The field of each of the block's token columns.
        value: The factor by which the tokens' values are multiplied. A dense token's own value is 1.
    """

    first_slot: int
    fields: Array
    value: float = 1.0


def column_slots(id_slots: Array, bins: Array, binned_columns: Array, pooled_starts: Array) -> Array:
    """Return the slots of a block's dense tokens, of shape (rows, token columns).

    An id that has a slot in the vocabulary keeps it. Any other value gets a pooled slot: its bin if the
    column has bins, and otherwise the column's rare token.

    Args:
        id_slots: The vocabulary's slots for the first token columns, which are those of ids.
        bins: Shape (rows, binned columns): each number's bin.
        binned_columns: The token column that each column of `bins` belongs to.
        pooled_starts: Where each token column's pooled slots begin, and then where the vocabulary's do.
    """
    slots = np.empty((len(id_slots), len(pooled_starts) - 1), SLOT)
    _column_slots(id_slots, bins, binned_columns, pooled_starts, slots)
    return slots


def item_values(items: Items, columns: int) -> Array:
    """Return the items' values, compressed so that their effect on a learner is bounded.

    A size beyond 1 becomes `1 + log(size)`. Then each column of each row is scaled to a length of at most 1.
    """
    values = np.empty(len(items.value), NUMBER)
    _item_values(items.offsets, items.column, items.value, np.zeros(columns), values)
    return values


def split_shared(tokens: Tokens, shared: Tokens | None) -> SplitTokens:
    """Split a block's tokens into one row of those that all rows share, and the rest.

    Dense tokens are shared in the columns where every row has the same slot. For ragged tokens, the shared
    ones are given as `shared`: the tokens of the context's items, if it has any.
    """
    if tokens.items:
        every_column = slice(None)
        shared_part = (shared, every_column) if shared else None
        return shared_part, (tokens, every_column)
    differences = np.zeros(tokens.slot.shape[1], SLOT)
    _add_differences(tokens.slot, differences)
    constant = np.flatnonzero(differences == 0)
    varying = np.flatnonzero(differences)
    constant_tokens = Tokens(tokens.slot[:1].take(constant, axis=1))
    varying_tokens = Tokens(tokens.slot.take(varying, axis=1))
    return (constant_tokens, constant), (varying_tokens, varying)


def join(
    blocks: Sequence[Tokens], placements: Sequence[Placement], rows: int
) -> tuple[Array, Array, Array, Array]:
    """Join each row's tokens from all blocks, and return a `Batch`'s offsets, fields, slots and values."""
    width = sum(block.slot.shape[1] for block in blocks if not block.items)
    offsets = np.arange(rows + 1, dtype=OFFSET) * width
    for block in blocks:
        if block.items:
            offsets += block.items.offsets
    size = offsets[-1]
    field = np.empty(size, FIELD)
    slot = np.empty(size, SLOT)
    value = np.empty(size, NUMBER)
    ends = offsets[:-1].copy()  # where each row's next token goes; the kernels advance it
    for block, place in zip(blocks, placements, strict=True):
        target = (place.first_slot, place.fields, place.value, ends, field, slot, value)
        if block.items:
            _append_ragged(block.items.offsets, block.items.column, block.slot, block.items.value, *target)
        else:
            _append_dense(block.slot, *target)
    return offsets, field, slot, value


@kernel
def _column_slots(
    id_slots: Array, bins: Array, binned_columns: Array, pooled_starts: Array, slots: Array
) -> None:
    first_id_slot = pooled_starts[-1]
    for row in range(len(slots)):
        for column in range(slots.shape[1]):
            slots[row, column] = pooled_starts[column]
        for number in range(bins.shape[1]):
            slots[row, np.uint64(binned_columns[number])] += bins[row, number]
    for row in range(len(slots)):
        for column in range(id_slots.shape[1]):
            id_slot = id_slots[row, column]
            pooled = slots[row, column]
            slots[row, column] = pooled + (id_slot >= 0) * (first_id_slot + id_slot - pooled)


@kernel
def _add_differences(slots: Array, differences: Array) -> None:
    """Make `differences` non-zero for each column in which any row's slot differs from the first row's."""
    for row in range(len(slots)):
        for column in range(slots.shape[1]):
            differences[column] |= slots[row, column] ^ slots[0, column]


@kernel
def _item_values(offsets: Array, column: Array, value: Array, squares: Array, values: Array) -> None:
    for row in range(len(offsets) - 1):
        for t in range(offsets[row], offsets[row + 1]):
            size = abs(value[t])
            values[t] = value[t] if size <= 1 else math.copysign(1 + min(math.log(size), 100.0), value[t])
            squares[column[t]] += values[t] * values[t]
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
    offsets: Array, column: Array, source: Array, item_value: Array, first_slot: int, fields: Array,
    scale: float, ends: Array, field: Array, slot: Array, value: Array,
) -> None:  # fmt: skip
    for row in range(len(ends)):
        for t in range(offsets[row], offsets[row + 1]):
            place = ends[row]
            field[place] = fields[column[t]]
            slot[place] = source[t] + first_slot
            value[place] = item_value[t] * scale
            ends[row] += 1
