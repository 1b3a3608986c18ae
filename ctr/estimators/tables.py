"""Raw columns on their way through the library's readers and its `Model`."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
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
from ctr.model.settings import Settings
from ctr.readers import open_source
from ctr.schema import ReadOptions, Schema
from ctr.training.backend import LocalBackend
from ctr.training.checks.leaks import LeakWarning
from ctr.training.data.loading import Log
from ctr.training.job import Job
from ctr.training.train import train_log


def read_table(estimator: Any, X: Any, table: "FrameReader | None") -> Any:
    """Return `X` as a frame, an array or a sparse matrix: in the form of the fitted `table`, if any."""
    if table:
        return laid_out_like(estimator, X, table.columns, table.is_sparse)
    if (frame := as_frame(X)) is None:
        return checked(estimator, X, reset=True, dtype=None)
    if frame.empty:
        raise DataError(f"X has the shape {frame.shape}; training needs rows and columns")
    return validate_data(estimator, frame, skip_check_array=True)


def layout_of(X: Any) -> tuple[list[Any] | None, bool]:
    """Return the column labels of `X` if it is a frame, and whether it is sparse."""
    return list(X.columns) if isinstance(X, pd.DataFrame) else None, sparse.issparse(X)


def laid_out_like(estimator: Any, X: Any, columns: list[Any] | None, is_sparse: bool) -> Any:
    """Return `X` in the form of training rows that had these column labels, or were sparse."""
    if columns and (frame := as_frame(X)) is not None:
        return frame
    X = checked(estimator, X, reset=False, dtype=None)
    if is_sparse:
        return sparse.csr_array(X, dtype=np.float64)
    X = X.toarray() if sparse.issparse(X) else X
    return pd.DataFrame(X, columns=columns) if columns else X


@dataclass(frozen=True)
class FrameReader:
    """How the training data was laid out, and how to read more of it."""

    schema: Schema
    reading: ReadOptions
    columns: list[Any] | None
    """A frame's column labels."""
    is_sparse: bool

    @staticmethod
    def infer(X: Any, target: Target, settings: Settings) -> "FrameReader":
        """Infer the schema of the training data, and refuse settings that an estimator cannot follow."""
        if settings.columns.weight:
            raise SettingError("columns.weight does not apply to an estimator; give sample_weight to fit")
        if settings.columns.impressions:
            raise SettingError(
                "columns.impressions does not apply to an estimator, whose y is classes; use ctr.train"
            )
        if settings.reading.skip_bad_rows:
            raise SettingError("reading.skip_bad_rows does not apply to an estimator, which keeps every row")
        roles = replace(settings.columns, label=settings.columns.label or _label_name(X, target))
        columns, is_sparse = layout_of(X)
        if columns and roles.label in columns:
            message = f"the column {roles.label!r} is the label, so it is not used as a feature"
            warnings.warn(message, LeakWarning, stacklevel=2)
        schema = open_source(X, settings.reading).infer(roles, labels=target.label)
        return FrameReader(schema, settings.reading, columns, is_sparse)

    def rows(self, X: Any, target: Target | None = None, threads: int = 1) -> Iterator[Rows]:
        chunks = open_source(X, self.reading).rows(self.schema, labelled=False, threads=threads)
        return _labelled(chunks, target) if target else chunks

    def log(self, X: Any, target: Target) -> Log:
        """The rows, as training takes them."""
        source = open_source(X, self.reading)
        return Log(source, self.schema, partial(_labelled, target=target), labelled=False)


def _labelled(chunks: Iterator[Rows], target: Target) -> Iterator[Rows]:
    start = 0
    for rows in chunks:
        part = slice(start, start + len(rows))
        start = part.stop
        weight = None if target.weight is None else target.weight[part]
        yield replace(rows, label=target.label[part], weight=weight)


@dataclass(frozen=True)
class TableCore:
    """A `Model` that takes its labels apart from its features."""

    table: FrameReader
    model: Model

    @staticmethod
    def fit(
        X: Any, target: Target, job: Job, threads: int, valid: tuple[Any, Target] | None = None
    ) -> "TableCore":
        table = FrameReader.infer(X, target, job.settings)
        valid_log = valid and replace(table.log(*valid), schema=replace(table.schema, group=None))
        model = train_log(table.log(X, target), job, LocalBackend(threads), valid_log, warn_of_leaks=True)
        return TableCore(table, model)

    def learn(self, X: Any, target: Target) -> None:
        self.model.learn_chunks(self.model.watched(self.table.rows(X, target)))

    def logits(self, X: Any, threads: int = 1) -> Array:
        chunks = self.model.watched(self.table.rows(X, None, threads))
        pieces = (piece for rows in chunks for piece in rows.chunks(CHUNK_ROWS))
        return np.concatenate([np.empty(0), *ordered_map(self.model.logits, pieces, threads)])

    def uncertainty(self, X: Any) -> Array:
        return np.concatenate([np.empty(0), *map(self.model.uncertainty_rows, self.table.rows(X))])


def _label_name(X: Any, target: Target) -> str | None:
    """The name of `y`, unless it only took that from a feature, as `frame["dwell"] > 30` does."""
    if isinstance(X, pd.DataFrame) and target.name in X.columns:
        codes = pd.factorize(X[target.name].astype(str))[0]
        return target.name if np.array_equal(codes, target.label != target.label[0]) else None
    return target.name or None
