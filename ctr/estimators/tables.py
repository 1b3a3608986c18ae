"""Raw columns on their way through the library's readers and its `Model`."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.validation import validate_data

from ctr._core.threads import ordered_map
from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError, SettingError
from ctr.estimators.base import Target
from ctr.estimators.inputs import as_frame, checked
from ctr.model.model import CHUNK_ROWS, Model
from ctr.model.spec import Spec
from ctr.readers import open_source
from ctr.schema import ReadOptions, Schema
from ctr.training.leaks import LeakWarning
from ctr.training.schedule import fit


def read_table(estimator: Any, X: Any, table: "Table | None") -> Any:
    """`X` as a frame, an array or a sparse matrix: whichever the fitted `table` was, if there is one."""
    frame = as_frame(X)
    if frame is not None and table is None:
        if frame.empty:
            raise DataError(f"X has the shape {frame.shape}; training needs rows and columns")
        return validate_data(estimator, frame, skip_check_array=True)
    if frame is not None and table and table.columns:
        return frame
    X = checked(estimator, X, reset=table is None, dtype=None)
    if table is None:
        return X
    if table.is_sparse:
        return sparse.csr_array(X, dtype=np.float64)
    X = X.toarray() if sparse.issparse(X) else X
    return pd.DataFrame(X, columns=table.columns) if table.columns else X


@dataclass(frozen=True)
class Table:
    """How the training data was laid out, and how to read more of it."""

    schema: Schema
    reading: ReadOptions
    columns: list[Any] | None
    """A frame's column labels."""
    is_sparse: bool

    @staticmethod
    def infer(X: Any, target: Target, spec: Spec) -> "Table":
        if spec.columns.weight:
            raise SettingError("columns.weight does not apply to an estimator; give sample_weight to fit")
        if spec.reading.skip_bad_rows:
            raise SettingError("reading.skip_bad_rows does not apply to an estimator, which keeps every row")
        roles = replace(spec.columns, label=spec.columns.label or _label_name(X, target))
        columns = list(X.columns) if isinstance(X, pd.DataFrame) else None
        if columns and roles.label in columns:
            message = f"the column {roles.label!r} is the label, so it is not used as a feature"
            warnings.warn(message, LeakWarning, stacklevel=2)
        schema = open_source(X, spec.reading).infer(roles, labels=target.label)
        return Table(schema, spec.reading, columns, sparse.issparse(X))

    def rows(self, X: Any, target: Target | None = None, threads: int = 1) -> Iterator[Rows]:
        start = 0
        for rows in open_source(X, self.reading).rows(self.schema, labelled=False, threads=threads):
            part = slice(start, start := start + len(rows))
            if target:
                weight = None if target.weight is None else target.weight[part]
                rows = replace(rows, label=target.label[part], weight=weight)
            yield rows


@dataclass(frozen=True)
class TableCore:
    """A `Model` that takes its labels apart from its features."""

    table: Table
    model: Model

    @staticmethod
    def fit(X: Any, target: Target, spec: Spec, threads: int) -> "TableCore":
        table = Table.infer(X, target, spec)
        model = fit(table.schema, spec, table.rows(X, target, threads), threads, warn_of_leaks=True)
        return TableCore(table, model)

    def learn(self, X: Any, target: Target) -> None:
        # All rows are read first, so that a bad one leaves the model as it was.
        for rows in list(self.table.rows(X, target)):
            self.model.learn_rows(rows)

    def logits(self, X: Any, threads: int = 1) -> Array:
        pieces = (piece for rows in self.table.rows(X, None, threads) for piece in rows.chunks(CHUNK_ROWS))
        return np.concatenate([np.empty(0), *ordered_map(self.model.logits, pieces, threads)])

    def uncertainty(self, X: Any) -> Array:
        return np.concatenate([np.empty(0), *map(self.model.uncertainty_rows, self.table.rows(X))])


def _label_name(X: Any, target: Target) -> str | None:
    """The name of `y`, unless it only took that from a feature, as `frame["dwell"] > 30` does."""
    if isinstance(X, pd.DataFrame) and target.name in X.columns:
        codes = pd.factorize(X[target.name].astype(str))[0]
        return target.name if np.array_equal(codes, target.label != target.label[0]) else None
    return target.name or None
