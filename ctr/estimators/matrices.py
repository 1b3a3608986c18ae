"""Runs one online learner on a numeric matrix. Each column is a slot, and each non-zero value a token."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from ctr.dataset.order import learning_order
from ctr.dataset.rows import FIELD, NUMBER, OFFSET, SLOT, Array, Batch
from ctr.errors import DataError, SettingError
from ctr.estimators.base import Target
from ctr.estimators.scaling import Scaling
from ctr.members import Layout
from ctr.members.inputs import TokenRules
from ctr.model.settings import Settings
from ctr.training.epochs import fit_epoch

# Batches are made this many tokens at a time, so that no pass copies the whole matrix.
_CHUNK_TOKENS = 1 << 17


def as_csr(X: Any) -> sparse.csr_array:
    """Return `X` in CSR form, with sorted indices and no duplicates or stored zeros. `X` is not changed."""
    X = sparse.csr_array(X)
    if not (X.has_canonical_format and X.data.all()):
        X = X.copy()
        X.sum_duplicates()
        X.eliminate_zeros()
    return X


def fields_of(X: sparse.csr_array, given: Any) -> Array:
    """Return each column's field, numbered from 0: those that are `given`, or else a guess."""
    rows, columns = X.shape
    if given is not None:
        if np.shape(given) != (columns,):
            raise SettingError(
                f"fields must have one entry for each of {columns:,} columns, not the shape {np.shape(given)}"
            )
        return np.unique(given, return_inverse=True)[1].astype(FIELD)
    if columns <= TokenRules.most_fields:
        return np.arange(columns, dtype=FIELD)
    # Cut the columns into runs that each hold, on average, one value a row. In a one-hot matrix, these runs
    # are exactly the original columns. A column belongs to the run in which its middle value falls.
    counts = np.ones(rows) @ sparse.csr_array((np.ones(X.nnz, NUMBER), X.indices, X.indptr), X.shape)
    middle = np.minimum(counts.cumsum() - counts / 2, max(X.nnz - 1, 0))
    return (middle // rows % TokenRules.most_fields).astype(FIELD)


@dataclass(frozen=True)
class MatrixInputs:
    """Turns a matrix into a learner's batches.

    Attributes:
        layout: The sizes that the learner's tables need.
        fields: Each column's field, if the learner uses fields.
        scaling: The scaling of the columns, unless `rescale` is off.
        weight_unit: The mean weight of the first fit's rows, by which all weights are divided.
    """

    layout: Layout
    fields: Array | None
    scaling: Scaling | None
    weight_unit: float

    @staticmethod
    def fit(X: sparse.csr_array, target: Target, fields: Array | None, rescale: bool) -> "MatrixInputs":
        """Fit the layout and the scaling to the training rows. Rows of weight 0 do not affect the scaling."""
        field_count = 1 if fields is None else int(fields.max()) + 1
        layout = Layout(slots=X.shape[1], fields=field_count, base_logit=target.base_logit)
        scaling = Scaling.fit(X if target.weights.all() else X[target.weights > 0]) if rescale else None
        return MatrixInputs(layout, fields, scaling, target.weight_unit)

    def values(self, X: sparse.csr_array) -> sparse.csr_array:
        """Return `X` scaled, with only finite values. A missing value becomes its column's centre."""
        assert X.shape[1] == self.layout.slots
        if (X.data == 1).all() and (self.scaling is None or self.scaling.is_identity):
            return X
        step = _chunk_rows(X)
        parts = []
        for start in range(0, X.shape[0], step):
            part = X[start : start + step]
            part = self.scaling.apply(part) if self.scaling else part
            if (np.abs(part.data) > np.finfo(NUMBER).max).any():
                raise DataError("X holds infinity or a value too large for float32; use rescale=True")
            part.data = np.nan_to_num(part.data).astype(NUMBER)
            part.eliminate_zeros()
            parts.append(part)
        return sparse.vstack(parts, format="csr")

    def batch(self, values: sparse.csr_array, rows: Array, target: Target | None = None) -> Batch:
        """Return a batch of these rows of the scaled matrix `values`, in this order."""
        part = values[rows]
        label = weight = None
        if target:
            label = target.label[rows]
            weight = None if target.weight is None else target.weight[rows] / NUMBER(self.weight_unit)
        slot = part.indices.astype(SLOT, copy=False)
        field = np.zeros_like(slot, FIELD) if self.fields is None else self.fields.take(slot)
        return Batch(part.indptr.astype(OFFSET), field, slot, part.data.astype(NUMBER), label, weight)

    def batches(self, values: sparse.csr_array, rows: Array, target: Target | None = None) -> Iterator[Batch]:
        """Yield the same rows as `batch`, a chunk at a time."""
        step = _chunk_rows(values)
        return (self.batch(values, rows[start : start + step], target) for start in range(0, len(rows), step))

    def checked_table_bytes(self, settings: Settings) -> int:
        """Return the size of the learner's tables, or raise a `SettingError` if it is over the limit."""
        (name,) = settings.members
        size = self.layout.slots * settings.kind_of(name).slot_bytes(settings.of_member(name), self.layout)
        if size > settings.memory_bytes:
            raise SettingError(
                f"the tables of {name} would take {size / 2**20:,.0f} MB, and `memory_limit` is "
                f"{settings.memory}; raise it, or use fewer columns, factors or fields"
            )
        return size


@dataclass(frozen=True)
class MatrixCore:
    """The core of a classifier that was fitted on a matrix: a learner, and the maker of its batches."""

    inputs: MatrixInputs
    learner: Any

    def fit_epoch(self, values: sparse.csr_array, rows: Array, target: Target) -> None:
        """Make one pass over these rows of the scaled matrix `values`, in this order."""
        fit_epoch({"": self.learner}, ({"": batch} for batch in self.inputs.batches(values, rows, target)))

    def learn(self, X: sparse.csr_array, target: Target) -> None:
        """Make one pass over more rows, in their order unless they are sorted by label."""
        self.fit_epoch(self.inputs.values(X), learning_order(target.label, self.learner.seed), target)

    def logits(self, X: sparse.csr_array) -> Array:
        """Return each row's logit."""
        return np.concatenate([self.learner.predict(batch) for batch in self._batches(X)])

    def uncertainty(self, X: sparse.csr_array) -> Array:
        """Return half the 68% credible interval of each row's probability."""
        return np.concatenate([self.learner.uncertainty(batch) for batch in self._batches(X)])

    def _batches(self, X: sparse.csr_array) -> Iterator[Batch]:
        return self.inputs.batches(self.inputs.values(X), np.arange(X.shape[0]))


def _chunk_rows(X: sparse.csr_array) -> int:
    """Return the number of rows that hold about `_CHUNK_TOKENS` values."""
    return max(_CHUNK_TOKENS * X.shape[0] // (X.nnz + X.shape[0]), 1)
