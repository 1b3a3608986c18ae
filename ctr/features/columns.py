"""The blocks for a row's plain columns: its numbers, its categories, and statistics over all of its ids."""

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
"""What stands for the input column in the name of a feature that summarises all of a row's ids."""
_RARE_ROWS = 100.0  # an id with a lower count contributes to the "rare ids' evidence" feature
_MAX_BIN_COUNT_ROWS = 10_000  # the most rows that are sampled to count `ColumnsBlock.bin_rows`


def column_names(schema: Schema) -> tuple[str, ...]:
    """Return the columns that give one token in each row: those with keys, then the remaining numbers."""
    return tuple(dict.fromkeys((*schema.key_names, *schema.number_names)))


@register_block
class NumbersBlock(Block):
    """The block that copies a row's numbers into the trees' matrix unchanged."""

    name = "numbers"

    def __init__(self, context: Context, earlier: tuple[Feature, ...]) -> None:
        super().__init__(context, earlier)
        self.features = tuple((name, "value") for name in context.schema.number_names if context.has_matrix)

    def transform(self, rows: Rows, matrix: Array, start: int, counted: bool) -> None:
        matrix[:, start : start + len(self.features)] = rows.numbers


@register_block
class ColumnsBlock(DenseIdBlock):
    """The block with a token for each category or number, and a count and a click rate for each category.

    A number's token is its bin. An id with no slot gets its column's rare token or, in an `integer` column,
    its bin.

    Attributes:
        edges: The bin edges of each number column.
        bin_rows: For each pooled slot, how many rows of a sample would have it if no id had its own slot.
    """

    name = "columns"

    def __init__(self, context: Context, earlier: tuple[Feature, ...]) -> None:
        super().__init__(context, earlier)
        self.token_columns = column_names(context.schema)
        self._name_ids(context.schema.key_names)

    def fit(self, sample: Rows, size: int) -> None:
        self._lay_out_slots(fit_edges(sample.numbers, self.context.settings.bins))
        subsample = sample.take(np.arange(0, len(sample), len(sample) // _MAX_BIN_COUNT_ROWS + 1))
        pooled = self._tokens(subsample, np.full(subsample.keys.shape, NO_SLOT, SLOT)).slot
        self.bin_rows = np.bincount(pooled.ravel(), minlength=self._first_id_slot)
        super().fit(sample, size)

    def ids(self, rows: Rows) -> Ids:
        return Ids.dense(rows.keys)

    def coverage(self, rows: Rows) -> dict[str, tuple[int, int]]:
        schema = self.context.schema
        number_coverage: dict[str, tuple[int, int]] = {}
        missing_numbers = np.isnan(rows.numbers).sum(axis=0).tolist()
        for name, count in zip(schema.number_names, missing_numbers, strict=True):
            sources = schema.sources(name)
            if len(sources) == 1:  # a vector is reported once, by its first number
                number_coverage.setdefault(name if name in schema.key_names else sources[0], (0, count))
        missing = rows.keys == MISSING_KEY
        unseen = ~self.vocabulary.knows(self.ids(rows)).reshape(missing.shape) & ~missing
        counts = zip(unseen.sum(axis=0).tolist(), missing.sum(axis=0).tolist(), strict=True)
        return number_coverage | dict(zip(self.id_columns, counts, strict=True))

    def state(self) -> State:
        return super().state() | edges_state(self.edges) | {"bin_rows": self.bin_rows}

    def load(self, state: State) -> None:
        self._lay_out_slots(load_edges(state, len(self.context.schema.number_names)))
        if "bin_rows" in state:
            self.bin_rows = np.maximum(checked(state, "bin_rows", np.int64, self._first_id_slot), 0)
        else:  # the array is optional; without it, all bins count as equally common
            self.bin_rows = np.ones(self._first_id_slot, np.int64)
        super().load(state)

    def pooled_shares(self, start: int, end: int) -> Array:
        rows = self.bin_rows[start:end] + 1e-9
        return rows / rows.sum()

    def _lay_out_slots(self, edges: Array) -> None:
        """Give each column its pooled slots: one for each bin if it is a number, and else one rare token."""
        self.edges = edges
        positions = {name: position for position, name in enumerate(self.token_columns)}
        number_names = self.context.schema.number_names
        self._binned_columns = np.array([positions[name] for name in number_names], np.int64)
        pooled_slots = np.ones(len(self.token_columns), np.int64)
        pooled_slots[self._binned_columns] = bin_counts(edges)
        self.pooled_starts = offsets_of(pooled_slots)
        self._first_id_slot = int(self.pooled_starts[-1])

    def _tokens(self, rows: Rows, slots: Array) -> Tokens:
        bins = find_bins(rows.numbers, self.edges)
        return Tokens(column_slots(slots, bins, self._binned_columns, self.pooled_starts))


@register_block
class RowStatistics(Block):
    """The block that summarises the counts and click rates of all of a row's ids.

    Trees are poor at adding up many weak signals, so these features do it for them. The block reads the
    columns of the matrix just before its own, so it must follow the blocks that write them.
    """

    name = "row_statistics"

    def __init__(self, context: Context, earlier: tuple[Feature, ...]) -> None:
        super().__init__(context, earlier)
        self._width = sum(statistic in target_encoding.ID_STATISTICS for _, statistic in earlier)
        self.features = tuple((WHOLE_ROW, name) for name in target_encoding.ROW_STATISTICS if self._width)
        self.rare_rows = np.array([_RARE_ROWS])

    def transform(self, rows: Rows, matrix: Array, start: int, counted: bool) -> None:
        target_encoding.write_row_statistics(
            matrix, start - self._width, start, self.context.base_rate, self.rare_rows.item()
        )

    def state(self) -> State:
        return {"rare_rows": self.rare_rows}
