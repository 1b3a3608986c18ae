"""The block of crosses: ids made of two or more columns."""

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

_MOST_PARTS = 4
_UNUSED = -1
_NO_BINS = np.empty((0, 0), KEY)


@register_block
class Crosses(DenseIdBlock):
    """A token, a count and a click rate for each cross. A plain number takes part by its bin."""

    name, is_cross = "crosses", True

    def fit(self, sample: Rows, size: int) -> None:
        schema, settings = self.context.schema, self.context.settings
        padded = [(*_positions(cross, schema), *[_UNUSED] * _MOST_PARTS) for cross in settings.crosses]
        self._arrange(np.array([cross[:_MOST_PARTS] for cross in padded], np.int64).reshape(-1, _MOST_PARTS))
        if self.id_columns:
            self.edges = fit_edges(sample.numbers, settings.bins)
            super().fit(sample, size)

    def ids(self, rows: Rows) -> Ids:
        codes = rows.keys
        if self._has_numbers:
            codes = column_codes(rows, self.edges, self._plain_numbers)
        keys = np.empty((len(rows), len(self.parts)), KEY)
        _cross(codes, self.parts, keys)
        return Ids.dense(keys)

    def sources(self, name: str) -> tuple[str, ...]:
        names = column_names(self.context.schema)
        return tuple(names[at] for at in self.parts[self.id_columns.index(name)] if at != _UNUSED)

    def state(self) -> State:
        return super().state() | edges_state(self.edges) | {"parts": self.parts}

    def load(self, state: State) -> None:
        schema, parts = self.context.schema, checked(state, "parts", np.int64, None, _MOST_PARTS)
        ensure(((parts >= _UNUSED) & (parts < len(column_names(schema)))).all(), "a cross names no column")
        self._arrange(parts)
        self.edges = load_edges(state, len(schema.number_names))
        super().load(state)

    def _arrange(self, parts: Array) -> None:
        """`parts` has a row for each cross: positions in `column_names`, padded with -1."""
        schema = self.context.schema
        names = column_names(schema)
        self.parts, self._plain_numbers = parts, plain_numbers(schema)
        self._has_numbers = bool((parts >= len(schema.key_names)).any())
        self.token_columns = tuple(" x ".join(names[at] for at in cross if at != _UNUSED) for cross in parts)
        self._name_ids(self.token_columns)
        self._sources = np.array([(at, -1, at) for at in range(len(parts))], np.int64).reshape(-1, 3)
        self.pooled_starts = np.arange(len(parts) + 1)

    def _tokens(self, rows: Rows, slots: Array) -> Tokens:
        return Tokens(column_slots(slots, _NO_BINS, self._sources, len(self.parts)))


def plain_numbers(schema: Schema) -> Array:
    """The positions in `Rows.numbers` of the columns that have no key."""
    return np.flatnonzero([name not in schema.key_names for name in schema.number_names])


def column_codes(rows: Rows, edges: Array, plain: Array) -> Array:
    """Shape (rows, len(column_names)): each column's key, or for the `plain` numbers their bin."""
    return np.concatenate((rows.keys, find_bins(rows.numbers, edges).take(plain, axis=1)), axis=1)


def _positions(cross: tuple[str, ...], schema: Schema) -> tuple[int, ...]:
    names = column_names(schema)
    if not 2 <= len(set(cross)) == len(cross) <= _MOST_PARTS:
        raise SettingError(f"a cross joins 2 to {_MOST_PARTS} different columns, not {list(cross)}")
    for name in cross:
        if name not in names:
            raise SettingError(f"{name!r} is not a category or number to cross; {suggest(name, names)}")
    return tuple(names.index(name) for name in cross)


@kernel
def _cross(codes: Array, parts: Array, keys: Array) -> None:
    for row in range(len(codes)):
        for cross in range(len(parts)):
            mixed = np.uint64(0)
            for place in range(_MOST_PARTS):
                if parts[cross, place] == _UNUSED:
                    break
                mixed = (mixed ^ codes[row, np.uint64(parts[cross, place])]) * np.uint64(0x9E3779B97F4A7C15)
                mixed ^= mixed >> np.uint64(29)
            keys[row, cross] = mixed * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(32)
