"""Recognises a dense log, whose ids recur often enough for their embeddings to be learned."""

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.features.crosses import plain_numbers
from ctr.features.dependence import determined
from ctr.features.id_block import expected_distinct
from ctr.members.search_space import Density
from ctr.schema import Schema
from ctr.training.profile import recurrence

_LEAST_IDS, _LEAST_ROWS_AN_ID = 100, 8
# Ids that pass with their session or their day are of no use to later rows, however many rows they have.
_LAST_SHARE, _LEAST_RECURRENCE = 0.15, 0.6
# In a wider log, a few dense columns among many sparse ones do not repay long embeddings for all.
_FEW_COLUMNS = 16
# Nor do they in a small one. On splits of Amazon's access log they gained nothing, in 1.7 times as long.
_FEW_ROWS, _LEAST_ROWS_AN_ID_IF_FEW = 50_000, 4


def density_of(schema: Schema, sample: Rows, size: int) -> Density | None:
    """For a log of `size` rows like `sample`. `None` unless it has two unrelated columns of dense ids."""
    names = schema.names("category", "integer")
    keys = np.ascontiguousarray(sample.keys[:, : len(names)].T)
    distinct = np.array([expected_distinct(column, size / len(sample)) for column in keys])
    if len(schema.columns) > _FEW_COLUMNS and size < _LEAST_ROWS_AN_ID * distinct.sum():
        return None
    if size < min(_FEW_ROWS, _LEAST_ROWS_AN_ID_IF_FEW * distinct.sum()):
        return None
    is_dense = (distinct >= _LEAST_IDS) & (size >= _LEAST_ROWS_AN_ID * distinct)
    left = [at for at in np.argsort(-distinct, kind="stable") if is_dense[at]]
    is_last = np.arange(len(sample)) >= (1 - _LAST_SHARE) * len(sample)
    left = [at for at in left if _lasts(keys[at], is_last)]
    ids = []
    while left:
        ids.append(left.pop(0))
        follows = determined(keys[ids[-1:]], keys[left])
        left = [at for at, is_determined in zip(left, follows, strict=True) if not is_determined]
    if len(ids) < 2:
        return None
    return Density(tuple(names[at] for at in sorted(ids)), bool(len(plain_numbers(schema))))


def _lasts(keys: Array, is_last: Array) -> bool:
    filled = keys != MISSING_KEY
    return bool(filled[is_last].any()) and recurrence(keys[filled], is_last[filled]) >= _LEAST_RECURRENCE
