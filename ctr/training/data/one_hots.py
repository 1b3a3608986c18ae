"""The columns of a plain logistic regression, against which one column's own effect is measured."""

from typing import Any

import numpy as np

from ctr.dataset.base import evenly_spaced_sample
from ctr.dataset.rows import Array, Rows
from ctr.features import FeatureSettings
from ctr.features.bins import find_bins, fit_edges

ID_VARIANCE = 0.3
"""The prior variance of each one-hot's weight, in logits."""
_SAMPLE_BYTES = 16_000_000


def rows_to_regress(sample: Rows) -> Rows:
    """Return as many of a dataset's sampled rows as a regression fits in a few seconds."""
    return evenly_spaced_sample(sample, _SAMPLE_BYTES / sample.nbytes)


def one_hots(rows: Rows) -> list[Any]:
    """Return a sparse matrix for each column of ids or of binned numbers, and one for all the list items."""
    from scipy import sparse

    row = np.arange(len(rows))
    bins = find_bins(rows.numbers, fit_edges(rows.numbers, FeatureSettings.bins))
    blocks = [
        sparse.csr_array((np.ones(len(rows)), (row, _numbered(codes)))) for codes in (*rows.keys.T, *bins.T)
    ]
    if (items := rows.items) and len(items.key):
        codes = _numbered(items.key.astype(np.int64) << 16 | items.column)
        lengths = np.diff(items.offsets)
        blocks.append(sparse.csr_array((np.repeat(lengths, lengths) ** -0.5, codes, items.offsets)))
    return blocks


def _numbered(codes: Array) -> Array:
    return np.unique(codes, return_inverse=True)[1]
