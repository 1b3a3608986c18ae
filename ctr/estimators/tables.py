"""Runs the whole pipeline for an estimator: raw columns go through the library's readers to a `Model`."""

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
from ctr.estimators.inputs import as_frame, checked_matrix
from ctr.model.ensemble import CHUNK_ROWS
from ctr.model.model import Model
from ctr.model.settings import Settings
from ctr.readers import open_source
from ctr.readers.rows.conversions import has_conversions
from ctr.schema import ReadOptions, Schema
from ctr.training.backend import LocalBackend
from ctr.training.checks.leaks import LeakWarning
from ctr.training.data.loading import Log, with_time_limits
from ctr.training.job import Job
from ctr.training.train import train_log


def read_table(estimator: Any, X: Any, reader: "FrameReader | None") -> Any:
    """Return `X` as a frame, an array or a sparse matrix.

    With a fitted `reader`, `X` takes the format of the training data. Without one, `X` is the training data,
    and the estimator records its columns.
    """
    if reader:
        return in_format(estimator, X, reader.columns, reader.is_sparse)
    if (frame := as_frame(X)) is None:
        return checked_matrix(estimator, X, reset=True, dtype=None)
    if frame.empty:
        raise DataError(f"X has the shape {frame.shape}; training needs rows and columns")
    return validate_data(estimator, frame, skip_check_array=True)


def format_of(X: Any) -> tuple[list[Any] | None, bool]:
    """Return the column labels of `X` if it is a frame, and whether it is sparse."""
    columns = list(X.columns) if isinstance(X, pd.DataFrame) else None
    return columns, sparse.issparse(X)


def in_format(estimator: Any, X: Any, columns: list[Any] | None, is_sparse: bool) -> Any:
    """Convert `X` to the format of the training data, for which `format_of` gave the last two arguments."""
    if columns and (frame := as_frame(X)) is not None:
        return frame
    X = checked_matrix(estimator, X, reset=False, dtype=None)
    if is_sparse:
        return sparse.csr_array(X, dtype=np.float64)
    X = X.toarray() if sparse.issparse(X) else X
    return pd.DataFrame(X, columns=columns) if columns else X


@dataclass(frozen=True)
class FrameReader:
    """Reads data in the format of the training data.

    Attributes:
        schema: The schema that was inferred from the training data.
        reading: The options for reading its values.
        columns: Its column labels, if it was a frame.
        is_sparse: Whether it was a sparse matrix.
    """

    schema: Schema
    reading: ReadOptions
    columns: list[Any] | None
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
        columns, is_sparse = format_of(X)
        if columns and roles.label in columns:
            message = f"the column {roles.label!r} is the label, so it is not used as a feature"
            warnings.warn(message, LeakWarning, stacklevel=2)
        schema = open_source(X, settings.reading).infer(roles, labels=target.label)
        return FrameReader(with_time_limits(schema, settings), settings.reading, columns, is_sparse)

    def rows(self, X: Any, target: Target | None = None, threads: int = 1) -> Iterator[Rows]:
        """Yield the rows of `X` in chunks, with the labels and weights of `target` if it is given."""
        source = open_source(X, self.reading)
        chunks = source.rows(self.schema, labelled=bool(target) and self._has_conversions(X), threads=threads)
        return _labelled(chunks, target, self.schema) if target else chunks

    def log(self, X: Any, target: Target) -> Log:
        """Return the labelled rows as a `Log`, which training takes."""
        select = partial(_labelled, target=target, schema=self.schema)
        return Log(open_source(X, self.reading), self.schema, select, labelled=self._has_conversions(X))

    def _has_conversions(self, X: Any) -> bool:
        """Return whether `X` has times of conversions, which are read as labels are."""
        schema = self.schema
        return bool(schema.converted_at) and has_conversions(schema, open_source(X).first_header(schema))


def _labelled(chunks: Iterator[Rows], target: Target, schema: Schema) -> Iterator[Rows]:
    """Yield each chunk with its share of the target's labels and weights."""
    start = 0
    for rows in chunks:
        part = slice(start, start + len(rows))
        start = part.stop
        weight = None if target.weight is None else target.weight[part]
        label = target.label[part]
        if rows.label is not None:  # It comes from the times of conversions, and is 0 beyond the horizon.
            differs = rows.label > label if schema.horizon else rows.label != label
            if differs.any():
                raise DataError(
                    f"row {part.start + differs.argmax() + 1}: y must be positive just where "
                    f"{schema.converted_at!r} has a time"
                )
            label = rows.label
        yield replace(rows, label=label, weight=weight)


@dataclass(frozen=True)
class TableCore:
    """The core of a classifier that was fitted on raw columns: a `Model`, and the reader of its rows."""

    reader: FrameReader
    model: Model

    @staticmethod
    def fit(
        X: Any,
        target: Target,
        job: Job,
        threads: int,
        valid: tuple[Any, Target] | None = None,
        unlabelled: Any = None,
    ) -> "TableCore":
        """Infer the schema and train a model. `valid` is the user's validation rows and their target."""
        reader = FrameReader.infer(X, target, job.settings)
        valid_log = None
        if valid:
            valid_log = replace(reader.log(*valid), schema=replace(reader.schema, group=None))
        log = reader.log(X, target).with_unlabelled(unlabelled, job.settings)
        model = train_log(log, job, LocalBackend(threads), valid_log, warn_of_leaks=True)
        return TableCore(replace(reader, schema=model.schema), model)

    def learn(self, X: Any, target: Target) -> None:
        """Learn from more rows."""
        self.model.learn_chunks(self.model.watched(self.reader.rows(X, target)))

    def logits(self, X: Any, threads: int = 1) -> Array:
        """Return each row's logit."""
        chunks = self.model.with_context(self.model.watched(self.reader.rows(X, threads=threads)))
        pieces = (piece for rows in chunks for piece in rows.chunks(CHUNK_ROWS))
        return np.concatenate([np.empty(0), *ordered_map(self.model.logits, pieces, threads)])

    def uncertainty(self, X: Any) -> Array:
        """Return half the 68% credible interval of each row's probability."""
        chunks = self.model.with_context(self.reader.rows(X))
        return np.concatenate([np.empty(0), *map(self.model.uncertainty_rows, chunks)])


def _label_name(X: Any, target: Target) -> str | None:
    """Return the name of `y`, unless it is that of a column of `X` which is not the label itself.

    A derived label such as `frame["dwell"] > 30` inherits its column's name, yet that column is a feature.
    """
    if isinstance(X, pd.DataFrame) and target.name in X.columns:
        # Both sides number their values in the order of first appearance.
        codes, _ = pd.factorize(X[target.name].astype(str))
        return target.name if np.array_equal(codes, target.label != target.label[0]) else None
    return target.name or None
