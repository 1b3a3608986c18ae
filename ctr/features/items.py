"""The block of list items and sparse features."""

from dataclasses import replace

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
    """A token for each item. The trees get a summary of each column, and the values of the pinned items."""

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
        """Make the commonest items features of the trees."""
        if self.context.has_matrix:
            self.vocabulary.pin(self.context.settings.item_columns, least_count)
            self._name_features(self.vocabulary.pinned_columns())

    def coverage(self, rows: Rows) -> dict[str, tuple[int, int]]:
        """A row counts once: as unseen if any of its items is."""
        ids, columns = self.ids(rows), len(self.id_columns)
        cell = np.repeat(np.arange(len(rows)), np.diff(ids.offsets)) * columns + np.asarray(ids.column)
        filled, unseen = (
            np.bincount(np.unique(cells) % columns, minlength=columns)
            for cells in (cell, cell[~self.vocabulary.knows(ids)])
        )
        counts = zip(unseen.tolist(), (len(rows) - filled).tolist(), strict=True)
        return dict(zip(self.id_columns, counts, strict=True))

    def load(self, state: State) -> None:
        super().load(state)
        self._name_features(self.vocabulary.pinned_columns())

    def _name_features(self, pinned_columns: Array) -> None:
        if self.context.has_matrix:
            self.features = (
                *((name, each) for name in self.id_columns for each in target_encoding.ITEM_STATISTICS),
                *((self.id_columns[at], "item") for at in pinned_columns),
            )

    def _encode(
        self, rows: Rows, slots: Array, statistics: Array, scale: Array, matrix: Array, start: int
    ) -> Tokens:
        items, context, columns = rows.items, self.context, len(self.id_columns)
        assert items
        if self.features:
            matrix[:, start : start + len(self.features)] = 0
            target_encoding.write_items(
                items.offsets, items.column, items.value, slots, statistics, scale, context.base_rate,
                context.settings.prior, columns, self.vocabulary.pinned, matrix, start,
            )  # fmt: skip
        slots = np.where(slots == NO_SLOT, items.column, slots + SLOT(columns))
        return Tokens(slots, replace(items, value=item_values(items, columns)))
