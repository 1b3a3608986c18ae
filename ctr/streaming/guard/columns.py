"""Sort each column's values into a few buckets, so that clicks can be tallied by column at every step."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import KEY, MISSING_KEY, Array, Rows
from ctr.features.bins import find_bins
from ctr.features.columns import ColumnsBlock
from ctr.model.model import Model

BUCKETS = 1024
_MOST_COLUMNS = 256  # of each kind: ids, numbers and lists
# Without this many low bits, a float32 keeps its sign, its exponent and which quarter of its octave it is in.
_FINE_BITS = 21


class Buckets:
    """Rows with each value replaced by a bucket. The columns are the ids, the numbers, then the lists."""

    def __init__(self, model: Model, rows: Rows) -> None:
        self.model = model
        self.rows = rows
        schema = model.schema
        self.id_columns = min(len(schema.names("category", "integer")), _MOST_COLUMNS)
        # Numbers that are derived from a time's hour, or from two columns, are left out.
        is_direct = [
            len(schema.sources(name)) == 1 and not name.endswith(":hour") for name in schema.number_names
        ]
        self._number_positions = np.flatnonzero(is_direct)[:_MOST_COLUMNS]
        self._list_columns = min(len(schema.item_names), _MOST_COLUMNS)

    def name(self, column: int) -> str:
        """Return the name of the input column behind a column of `codes`."""
        schema = self.model.schema
        numbers = (schema.sources(schema.number_names[position])[0] for position in self._number_positions)
        return (*schema.key_names[: self.id_columns], *numbers, *schema.item_names)[column]

    @cached_property
    def codes(self) -> Array:
        """Shape (rows, columns): each value's bucket, which is 0 only if it is missing.

        A list is bucketed by its length.
        """
        rows = self.rows
        parts = [rows.keys[:, : self.id_columns]]
        block = columns_block(self.model)
        if block is not None and len(self._number_positions):
            # Training's bins are cut again by size, because a column that was always 0 has only one bin.
            numbers = rows.numbers.take(self._number_positions, axis=1)
            bins = find_bins(numbers, block.edges[self._number_positions])
            parts.append(((numbers.view(KEY) >> _FINE_BITS << 8) + bins) * (bins > 0))
        if rows.items:
            row_of_item = np.repeat(np.arange(len(rows)), np.diff(rows.items.offsets))
            cells = row_of_item * self._list_columns + rows.items.column
            is_watched = rows.items.column < self._list_columns
            lengths = np.bincount(cells[is_watched], minlength=len(rows) * self._list_columns)
            parts.append(lengths.reshape(len(rows), -1).astype(KEY))
        values = np.concatenate(parts, axis=1)
        hashed = 1 + (values * KEY(0x9E3779B1) >> 16) % (BUCKETS - 1)
        return (hashed * (values != 0)).astype(np.uint16)

    def tally(self, weight: Array, label: Array) -> Array:
        """Return the weight of the rows, and of their clicks, with shape (2, columns, buckets)."""
        totals = np.zeros((2, self.codes.shape[1], BUCKETS))
        _tally(self.codes, weight, label, totals)
        return totals

    def emptied(self, column: int) -> Rows:
        """Return a copy of the rows in which this column, and all that is derived from it, is missing."""
        name = self.name(column)
        schema = self.model.schema
        keys = self.rows.keys.copy()
        keys[:, [name in schema.sources(key_name) for key_name in schema.key_names]] = MISSING_KEY
        numbers = self.rows.numbers.copy()
        numbers[:, [name in schema.sources(number_name) for number_name in schema.number_names]] = np.nan
        items = self.rows.items
        if items and name in schema.item_names:
            items = replace(items, value=items.value * (items.column != schema.item_names.index(name)))
        return replace(self.rows, keys=keys, numbers=numbers, items=items)


def columns_block(model: Model) -> ColumnsBlock | None:
    """Return the feature block that holds the model's bin edges and id counts, if it has one."""
    block = model.ensembles[0].encoder.blocks.get(ColumnsBlock.name)
    return block if isinstance(block, ColumnsBlock) else None


@kernel
def association(tally: Array, rate: float, purity: float, beyond_chance: float) -> Array:
    """Return two measures of how much each column of a `Buckets.tally` says about the label.

    The first is the chi-squared statistic, less what chance gives. The second is the weight of the rarer
    outcome in pure buckets: those in which it has a share of `purity`, and so much weight that chance would
    give that with a probability of `exp(-beyond_chance)` at most. The shape is (columns, 2).
    """
    measures = np.zeros((tally.shape[1], 2))
    rarer_rate = min(rate, 1 - rate)
    least_weight = beyond_chance / -np.log(rarer_rate)
    for column in range(tally.shape[1]):
        for bucket in range(BUCKETS):
            seen = tally[0, column, bucket]
            clicks = tally[1, column, bucket]
            rare = clicks if rate < 0.5 else seen - clicks
            if seen > 0:
                excess = rare - rarer_rate * seen
                measures[column, 0] += excess * excess / (seen * rate * (1 - rate)) - 1
                measures[column, 1] += rare * (rare >= max(purity * seen, least_weight))
    return measures


@kernel
def _tally(codes: Array, weight: Array, label: Array, totals: Array) -> None:
    for row in range(len(codes)):
        for column in range(codes.shape[1]):
            totals[0, column, codes[row, column]] += weight[row]
            totals[1, column, codes[row, column]] += weight[row] * label[row]
