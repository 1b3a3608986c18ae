"""Each column of some rows on its own, coarsely enough to be tallied at every step of a stream."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ctr._core.jit import kernel
from ctr.dataset.rows import KEY, MISSING_KEY, Array, Rows
from ctr.features.bins import find_bins
from ctr.features.columns import ColumnsBlock
from ctr.model.model import Model

BUCKETS = 1024
_MOST_COLUMNS = 256  # of each kind
_OCTAVE_QUARTERS = 21  # the bits of a float32 below these


class Buckets:
    """`codes` has shape (rows, columns): a bucket of the value, which is 0 just where that is missing."""

    def __init__(self, model: Model, rows: Rows) -> None:
        self.model, self.rows, schema = model, rows, model.schema
        self.keys = min(len(schema.names("category", "integer")), _MOST_COLUMNS)
        is_own = [
            len(schema.sources(name)) == 1 and not name.endswith(":hour") for name in schema.number_names
        ]
        self._numbers = np.flatnonzero(is_own)[:_MOST_COLUMNS]
        self._lists = min(len(schema.item_names), _MOST_COLUMNS)

    def name(self, column: int) -> str:
        schema = self.model.schema
        numbers = (schema.sources(schema.number_names[at])[0] for at in self._numbers)
        return (*schema.key_names[: self.keys], *numbers, *schema.item_names)[column]

    @cached_property
    def codes(self) -> Array:
        rows, block = self.rows, self.model.ensembles[0].encoder.blocks.get(ColumnsBlock.name)
        parts = [rows.keys[:, : self.keys]]
        if isinstance(block, ColumnsBlock) and len(self._numbers):
            # Training's bins, cut again by size: a column that was always 0 has only one.
            numbers = rows.numbers.take(self._numbers, axis=1)
            bins = find_bins(numbers, block.edges[self._numbers])
            parts.append(((numbers.view(KEY) >> _OCTAVE_QUARTERS << 8) + bins) * (bins > 0))
        if rows.items:
            cells = (
                np.repeat(np.arange(len(rows)), np.diff(rows.items.offsets)) * self._lists + rows.items.column
            )
            lengths = np.bincount(cells[rows.items.column < self._lists], minlength=len(rows) * self._lists)
            parts.append(lengths.reshape(len(rows), -1).astype(KEY))
        values = np.concatenate(parts, axis=1)
        return ((1 + (values * KEY(0x9E3779B1) >> 16) % (BUCKETS - 1)) * (values != 0)).astype(np.uint16)

    def tally(self, weight: Array, label: Array) -> Array:
        """Shape (2, columns, buckets): the weight of the rows, and of their clicks."""
        totals = np.zeros((2, self.codes.shape[1], BUCKETS))
        _tally(self.codes, weight, label, totals)
        return totals

    def emptied(self, column: int) -> Rows:
        """The rows with no value in this column."""
        name, rows, schema = self.name(column), self.rows, self.model.schema
        keys, numbers, items = rows.keys.copy(), rows.numbers.copy(), rows.items
        keys[:, [own == name for own in schema.key_names]] = MISSING_KEY
        numbers[:, [name in schema.sources(own) for own in schema.number_names]] = np.nan
        if items and name in schema.item_names:
            items = replace(items, value=items.value * (items.column != schema.item_names.index(name)))
        return replace(rows, keys=keys, numbers=numbers, items=items)


@kernel
def association(tally: Array, rate: float, purity: float, beyond_chance: float) -> Array:
    """For each column of a `tally`: its chi-squared statistic less what chance gives, and the weight of the
    rarer outcome in buckets that hold little else."""
    found, rarer = np.zeros((tally.shape[1], 2)), min(rate, 1 - rate)
    least = beyond_chance / -np.log(rarer)
    for column in range(tally.shape[1]):
        for bucket in range(BUCKETS):
            seen, clicks = tally[0, column, bucket], tally[1, column, bucket]
            rare = clicks if rate < 0.5 else seen - clicks
            if seen > 0:
                found[column, 0] += (rare - rarer * seen) ** 2 / (seen * rate * (1 - rate)) - 1
                found[column, 1] += rare * (rare >= max(purity * seen, least))
    return found


@kernel
def _tally(codes: Array, weight: Array, label: Array, totals: Array) -> None:
    for row in range(len(codes)):
        for column in range(codes.shape[1]):
            totals[0, column, codes[row, column]] += weight[row]
            totals[1, column, codes[row, column]] += weight[row] * label[row]
