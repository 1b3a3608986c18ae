"""The block of crosses: ids made of two or more columns."""

from collections.abc import Sequence

import numpy as np

from ctr._core.jit import kernel
from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import KEY, Array, Rows
from ctr.errors import SettingError, suggest
from ctr.features.bins import edges_state, find_bins, fit_edges, load_edges
from ctr.features.block import register_block
from ctr.features.columns import column_names
from ctr.features.id_block import DenseIdBlock
from ctr.features.tokens import Tokens, column_slots
from ctr.features.vocabulary import Ids
from ctr.schema import Schema

MAX_PARTS = 4  # the most columns in one cross
_UNUSED = -1  # pads the columns of a shorter cross
_NO_COLUMNS = np.empty(0, np.int64)
_NO_BINS = np.empty((0, 0), KEY)


@register_block
class Crosses(DenseIdBlock):
    """The block with a token, a count and a click rate for each cross.

    A cross is an id made by hashing its columns' keys together. A number with no key contributes its bin.

    Attributes:
        parts: Shape (crosses, 4): the positions of each cross's columns in `column_names`, padded with -1.
        edges: The bin edges of each number column.
    """

    name = "crosses"
    is_cross = True

    def fit(self, sample: Rows, size: int) -> None:
        settings = self.context.settings
        self._set_parts(padded_parts([_positions(cross, self.context.schema) for cross in settings.crosses]))
        if self.id_columns:
            self.edges = fit_edges(sample.numbers, settings.bins)
            super().fit(sample, size)

    def ids(self, rows: Rows) -> Ids:
        codes = rows.keys
        if self._has_numbers:
            codes = column_codes(rows, self.edges, self._plain_numbers)
        keys = np.empty((len(rows), len(self.parts)), KEY)
        hash_crosses(codes, self.parts, keys)
        return Ids.dense(keys)

    def sources(self, name: str) -> tuple[str, ...]:
        return _part_names(self.parts[self.id_columns.index(name)], column_names(self.context.schema))

    def state(self) -> State:
        return super().state() | edges_state(self.edges) | {"parts": self.parts}

    def load(self, state: State) -> None:
        schema = self.context.schema
        parts = checked(state, "parts", np.int64, None, MAX_PARTS)
        ensure(((parts >= _UNUSED) & (parts < len(column_names(schema)))).all(), "a cross names no column")
        self._set_parts(parts)
        self.edges = load_edges(state, len(schema.number_names))
        super().load(state)

    def _set_parts(self, parts: Array) -> None:
        """Set `parts`, and the names and slots that follow from it. Each cross has one pooled slot."""
        schema = self.context.schema
        names = column_names(schema)
        self.parts = parts
        self._plain_numbers = plain_numbers(schema)
        self._has_numbers = bool((parts >= len(schema.key_names)).any())
        self.token_columns = tuple(" x ".join(_part_names(cross, names)) for cross in parts)
        self._name_ids(self.token_columns)
        self.pooled_starts = np.arange(len(parts) + 1)

    def _tokens(self, rows: Rows, slots: Array) -> Tokens:
        return Tokens(column_slots(slots, _NO_BINS, _NO_COLUMNS, self.pooled_starts))


def padded_parts(crosses: Sequence[tuple[int, ...]]) -> Array:
    """Return the positions of some crosses' columns as `hash_crosses` takes them."""
    parts = np.full((len(crosses), MAX_PARTS), _UNUSED, np.int64)
    for index, cross in enumerate(crosses):
        parts[index, : len(cross)] = cross
    return parts


def plain_numbers(schema: Schema) -> Array:
    """Return the positions in `Rows.numbers` of the columns that have no key."""
    return np.flatnonzero([name not in schema.key_names for name in schema.number_names])


def column_codes(rows: Rows, edges: Array, plain: Array) -> Array:
    """Return the values that crosses are made of, of shape (rows, len(column_names)).

    Each is a column's key or, for the number columns at the positions `plain`, its bin.
    """
    return np.concatenate((rows.keys, find_bins(rows.numbers, edges).take(plain, axis=1)), axis=1)


def _part_names(cross: Array, names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names of the columns in one row of `Crosses.parts`."""
    return tuple(names[position] for position in cross if position != _UNUSED)


def _positions(cross: tuple[str, ...], schema: Schema) -> tuple[int, ...]:
    """Check a cross from the settings, and return the positions of its columns in `column_names`."""
    names = column_names(schema)
    if not 2 <= len(set(cross)) == len(cross) <= MAX_PARTS:
        raise SettingError(f"a cross joins 2 to {MAX_PARTS} different columns, not {list(cross)}")
    for name in cross:
        if name not in names:
            raise SettingError(f"{name!r} is not a category or number to cross; {suggest(name, names)}")
    return tuple(names.index(name) for name in cross)


@kernel
def hash_crosses(codes: Array, parts: Array, keys: Array) -> None:
    """Fill `keys` with each row's key for each cross. The model file's version fixes this hash."""
    for row in range(len(codes)):
        for cross in range(len(parts)):
            mixed = np.uint64(0)
            for place in range(MAX_PARTS):
                if parts[cross, place] == _UNUSED:
                    break
                mixed = (mixed ^ codes[row, np.uint64(parts[cross, place])]) * np.uint64(0x9E3779B97F4A7C15)
                mixed ^= mixed >> np.uint64(29)
            keys[row, cross] = mixed * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(32)
