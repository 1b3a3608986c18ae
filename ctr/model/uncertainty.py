"""How unsure a model is of a row, from how often it has seen the row's ids.

The ids of a column have effects on the logit with some variance V. After n rows at a click rate p, the
variance that is left in one id's effect is 1 / (1 / V + n p (1 - p)). A row's is the sum over its columns.
"""

import numpy as np

from ctr.dataset.rows import Array, Rows
from ctr.features import Encoder
from ctr.features.columns import ColumnsBlock
from ctr.features.id_block import IdBlock
from ctr.features.items import ItemsBlock

USUAL_VARIANCE = 0.1
"""V where nothing has measured it. Of the id columns of the real logs, most have 0.01 to 0.3."""


def logit_variance(encoder: Encoder, id_variances: Array, rows: Rows, row_weight: float) -> Array:
    """Return the variance that is left in each row's logit.

    `id_variances` has V for each column of `Rows.keys`. A row that was only counted weighs `row_weight`.
    """
    rows = encoder.without_unused(rows)
    information = encoder.context.base_rate * (1 - encoder.context.base_rate)
    rows_seen = max(block.rows_behind_counts for block in encoder.id_blocks)
    variance = np.full(len(rows), 1 / (1 / USUAL_VARIANCE + rows_seen * row_weight * information))
    if isinstance(block := encoder.blocks.get(ColumnsBlock.name), IdBlock):
        seen = _weight_seen(block, rows, row_weight).reshape(rows.keys.shape)
        variance += (1 / (1 / id_variances + seen * information)).sum(axis=1)
    if isinstance(block := encoder.blocks.get(ItemsBlock.name), IdBlock) and rows.items:
        # A list counts as one id, with the mean variance of its items.
        left = 1 / (1 / USUAL_VARIANCE + _weight_seen(block, rows, row_weight) * information)
        row = np.repeat(np.arange(len(rows)), np.diff(rows.items.offsets))
        _, cell, sizes = np.unique(
            row * len(block.id_columns) + rows.items.column, return_inverse=True, return_counts=True
        )
        variance += np.bincount(row, left / sizes[cell], len(rows))
    return variance


def _weight_seen(block: IdBlock, rows: Rows, row_weight: float) -> Array:
    """Return the total weight of the learned rows that had each of the block's ids in `rows`."""
    vocabulary = block.vocabulary
    if vocabulary.has_sums:
        return vocabulary.look_up(block.ids(rows))[1][:, 1]
    return vocabulary.counts_of(block.ids(rows)) * np.float64(row_weight)
