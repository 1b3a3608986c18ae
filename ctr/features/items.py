"""The block of list items and sparse features."""

from dataclasses import replace
from itertools import product

import numpy as np

from ctr._core.state import State
from ctr.dataset.rows import SLOT, Array, Rows
from ctr.features import target_encoding
from ctr.features.block import Context, Feature, register_block
from ctr.features.id_block import IdBlock
from ctr.features.tokens import Tokens, item_values
from ctr.features.vocabulary import NO_SLOT, Ids


@register_block
class ItemsBlock(IdBlock):
    """The block with a token for each list item or sparse feature.

    The trees get a summary of each column's items. The commonest items are also *pinned*: they keep their
    slots for good, and each has a column of the matrix that holds its value.
    """

    name = "items"

    def __init__(self, context: Context, earlier: tuple[Feature, ...]) -> None:
        super().__init__(context, earlier)
        self.id_columns = self.token_columns = context.schema.item_names
        self.pooled_starts = np.arange(len(self.id_columns) + 1)

    def fit(self, sample: Rows, size: int) -> None:
        if self.id_columns:
            super().fit(sample, size)
            self._name_features(np.empty(0, int))

    def ids(self, rows: Rows) -> Ids:
        assert rows.items
        return Ids(rows.items.offsets, rows.items.key, rows.items.column)

    def settle(self, least_count: int) -> None:
        """Pin the commonest items, and add their columns to the matrix."""
        if self.context.has_matrix:
            self.vocabulary.pin(self.context.settings.item_columns, least_count)
            self._name_features(self.vocabulary.pinned_columns())

    def coverage(self, rows: Rows) -> dict[str, tuple[int, int]]:
        """Count rows, not items: a row is unseen in a column if any of its items in that column is."""
        ids = self.ids(rows)
        columns = len(self.id_columns)
        # Number each (row, column) cell, and find the cell of each item.
        cells = np.repeat(np.arange(len(rows)), np.diff(ids.offsets)) * columns + np.asarray(ids.column)
        unseen_cells = cells[~self.vocabulary.knows(ids)]
        filled = np.bincount(np.unique(cells) % columns, minlength=columns)
        unseen = np.bincount(np.unique(unseen_cells) % columns, minlength=columns)
        counts = zip(unseen.tolist(), (len(rows) - filled).tolist(), strict=True)
        return dict(zip(self.id_columns, counts, strict=True))

    def load(self, state: State) -> None:
        super().load(state)
        self._name_features(self.vocabulary.pinned_columns())

    def _name_features(self, pinned_columns: Array) -> None:
        """Name each column's summary features, then a feature for each pinned item, after its column."""
        if self.context.has_matrix:
            summaries = product(self.id_columns, target_encoding.ITEM_STATISTICS)
            pinned = ((self.id_columns[column], "item") for column in pinned_columns)
            self.features = (*summaries, *pinned)

    def _encode(
        self, rows: Rows, slots: Array, statistics: Array, scale: Array, matrix: Array, start: int
    ) -> Tokens:
        items = rows.items
        assert items
        context = self.context
        columns = len(self.id_columns)
        if self.features:
            matrix[:, start : start + len(self.features)] = 0
            target_encoding.write_items(
                items.offsets, items.column, items.value, slots, statistics, scale, context.base_rate,
                context.settings.prior, columns, self.vocabulary.pinned, matrix, start,
            )  # fmt: skip
        # Each column has one pooled slot, its rare token, which has the same number as the column.
        slots = np.where(slots == NO_SLOT, items.column, slots + SLOT(columns))
        return Tokens(slots, replace(items, value=item_values(items, columns)))
