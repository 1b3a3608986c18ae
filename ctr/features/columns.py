"""The blocks of a row's plain columns: its numbers, its categories, and statistics over its ids."""

import numpy as np

from ctr._core.state import State, checked
from ctr.dataset.rows import MISSING_KEY, SLOT, Array, Rows, offsets_of
from ctr.features import target_encoding
from ctr.features.bins import bin_counts, edges_state, find_bins, fit_edges, load_edges
from ctr.features.block import Block, Context, Feature, register_block
from ctr.features.id_block import DenseIdBlock
from ctr.features.tokens import Tokens, column_slots
from ctr.features.vocabulary import NO_SLOT, Ids
from ctr.schema import Schema

WHOLE_ROW = ""
"""The column of a feature that sums up all of a row's ids."""
_RARE_ROWS = 100.0
_SHARE_ROWS = 10_000


def column_names(schema: Schema) -> tuple[str, ...]:
    """The columns that give one token a row: those with keys, then the plain numbers."""
    return tuple(dict.fromkeys((*schema.key_names, *schema.number_names)))


@register_block
class NumbersBlock(Block):
    """Numbers as they are, for the trees."""

    name = "numbers"

    def __init__(self, context: Context, earlier: tuple[Feature, ...]) -> None:
        super().__init__(context, earlier)
        self.features = tuple((name, "value") for name in context.schema.number_names if context.has_matrix)

    def transform(self, rows: Rows, matrix: Array, start: int, counted: bool) -> None:
        matrix[:, start : start + len(self.features)] = rows.numbers


@register_block
class ColumnsBlock(DenseIdBlock):
    """A token for each category or number, and a count and a click rate for each category.

    A number's token is its bin. An id with no slot gets its column's rare token, or if it is an integer
    its bin.
    """

    name = "columns"

    def __init__(self, context: Context, earlier: tuple[Feature, ...]) -> None:
        super().__init__(context, earlier)
        self.token_columns = column_names(context.schema)
        self._name_ids(context.schema.key_names)

    def fit(self, sample: Rows, size: int) -> None:
        self._arrange(fit_edges(sample.numbers, self.context.settings.bins))
        some = sample.take(np.arange(0, len(sample), len(sample) // _SHARE_ROWS + 1))
        pooled = self._tokens(some, np.full(some.keys.shape, NO_SLOT, SLOT)).slot
        self.bin_rows = np.bincount(pooled.ravel(), minlength=self._first_id)
        """How many of a sample's rows would have each pooled slot, if no id had its own."""
        super().fit(sample, size)

    def ids(self, rows: Rows) -> Ids:
        return Ids.dense(rows.keys)

    def coverage(self, rows: Rows) -> dict[str, tuple[int, int]]:
        absent = np.isnan(rows.numbers).sum(axis=0).tolist()
        schema, found = self.context.schema, dict[str, tuple[int, int]]()
        for name, count in zip(schema.number_names, absent, strict=True):
            sources = schema.sources(name)
            if len(sources) == 1:  # the first number of a vector stands for it
                found.setdefault(name if name in schema.key_names else sources[0], (0, count))
        missing = rows.keys == MISSING_KEY
        unseen = ~self.vocabulary.knows(self.ids(rows)).reshape(missing.shape) & ~missing
        counts = zip(unseen.sum(axis=0).tolist(), missing.sum(axis=0).tolist(), strict=True)
        return found | dict(zip(self.id_columns, counts, strict=True))

    def state(self) -> State:
        return super().state() | edges_state(self.edges) | {"bin_rows": self.bin_rows}

    def load(self, state: State) -> None:
        self._arrange(load_edges(state, len(self.context.schema.number_names)))
        self.bin_rows = np.ones(self._first_id, np.int64)  # format version 1 did not count them
        if "bin_rows" in state:
            self.bin_rows = np.maximum(checked(state, "bin_rows", np.int64, self._first_id), 0)
        super().load(state)

    def _pooled_shares(self, start: int, end: int) -> Array:
        rows = self.bin_rows[start:end] + 1e-9
        return rows / rows.sum()

    def _arrange(self, edges: Array) -> None:
        numbers = {name: at for at, name in enumerate(self.context.schema.number_names)}
        number = np.array([numbers.get(name, -1) for name in self.token_columns], np.int64)
        key = np.arange(len(number))
        key[len(self.id_columns) :] = -1
        # At position -1, a column that is no number finds its one rare token.
        self.edges, self.pooled_starts = edges, offsets_of(np.append(bin_counts(edges), 1)[number])
        self._sources = np.column_stack((key, number, self.pooled_starts[:-1]))
        self._first_id = int(self.pooled_starts[-1])

    def _tokens(self, rows: Rows, slots: Array) -> Tokens:
        return Tokens(column_slots(slots, find_bins(rows.numbers, self.edges), self._sources, self._first_id))


@register_block
class RowStatistics(Block):
    """Sums over the counts and click rates just before it. Trees are poor at adding up many weak signals."""

    name = "row_statistics"

    def __init__(self, context: Context, earlier: tuple[Feature, ...]) -> None:
        super().__init__(context, earlier)
        self._width = sum(statistic in target_encoding.ID_STATISTICS for _, statistic in earlier)
        self.features = tuple((WHOLE_ROW, name) for name in target_encoding.ROW_STATISTICS if self._width)
        self.rare_rows = np.array([_RARE_ROWS])

    def transform(self, rows: Rows, matrix: Array, start: int, counted: bool) -> None:
        base_rate, rare = self.context.base_rate, self.rare_rows.item()
        target_encoding.write_row_statistics(matrix, start - self._width, start, base_rate, rare)

    def state(self) -> State:
        return {"rare_rows": self.rare_rows}
