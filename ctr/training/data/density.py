"""Recognises a dense log, whose ids recur often enough for their embeddings to be learned."""

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.features.dependence import determined
from ctr.features.id_block import expected_distinct
from ctr.schema import Schema
from ctr.training.data.profile import recurrence
from ctr.training.plan import Thresholds


def dense_ids(schema: Schema, sample: Rows, size: int, limits: Thresholds) -> tuple[str, ...]:
    """Return the unrelated columns of dense ids in `size` rows like `sample`, if there are at least two."""
    names = schema.names("category", "integer")
    keys = np.ascontiguousarray(sample.keys[:, : len(names)].T)
    distinct = np.array([expected_distinct(column, size / len(sample)) for column in keys])
    # In a wide log, a few dense columns among many sparse ones do not repay long embeddings for all.
    if len(schema.columns) > limits.few_columns and size < limits.rows_per_dense_id * distinct.sum():
        return ()
    # Nor do they in a small one. On splits of Amazon's access log they gained nothing, in 1.7 times as long.
    if size < min(limits.least_rows_for_dense_members, limits.rows_per_dense_id / 2 * distinct.sum()):
        return ()
    is_dense = (distinct >= limits.least_dense_ids) & (size >= limits.rows_per_dense_id * distinct)
    is_latest = np.arange(len(sample)) >= (1 - limits.latest_share) * len(sample)
    candidates = [
        column
        for column in np.argsort(-distinct, kind="stable")
        if is_dense[column] and _recurrence(keys[column], is_latest) >= limits.least_dense_recurrence
    ]
    chosen = []
    while candidates:
        chosen.append(candidates.pop(0))
        follows = determined(keys[chosen[-1:]], keys[candidates])
        candidates = [column for column, does in zip(candidates, follows, strict=True) if not does]
    return tuple(names[column] for column in sorted(chosen)) if len(chosen) > 1 else ()


def _recurrence(keys: Array, is_latest: Array) -> float:
    filled = keys != MISSING_KEY
    return recurrence(keys[filled], is_latest[filled]) if filled[is_latest].any() else 0.0
