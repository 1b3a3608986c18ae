"""Turns a frame whose columns are not all numbers into the matrix that `LeafEncoder`'s trees split."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.errors import DataError
from ctr.estimators.base import Target
from ctr.estimators.inputs import as_frame, select_columns, text_columns
from ctr.estimators.tables import FrameReader
from ctr.features import Encoder
from ctr.model.settings import Settings
from ctr.training.data.loading import click_rate
from ctr.training.data.profile import Profile
from ctr.training.encoding import fit_encoder
from ctr.training.schedule import matrix_in_given_order
from ctr.training.tuning.lag import possible_lags


@dataclass(frozen=True)
class TargetEncoding:
    """The pipeline's features for trees: numbers as they are, and each category's count and rate."""

    reader: FrameReader
    encoder: Encoder

    @staticmethod
    def fit(
        frame: pd.DataFrame, y: Array, objective: str, weight: Array | None, seed: int
    ) -> tuple["TargetEncoding", Array]:
        """Return the fitted encoding and the frame's matrix, in which no row's rates include its own label.

        Target encoding needs binary labels. For several classes, it uses whether a row is of the commonest
        one. For any other objective, it uses whether the label is above the mean.
        """
        event = y == np.bincount(y).argmax() if objective == "multiclass" else y > y.mean()
        settings = Settings(members=("gbdt",))
        unscaled = Target(event.astype(NUMBER), weight)
        target = Target(unscaled.label, unscaled.weights / NUMBER(unscaled.weight_unit))
        reader = FrameReader.infer(frame, target, settings)
        rows = Rows.concat(list(reader.log(frame, target).rows()))
        profile = Profile.of(reader.schema, rows, click_rate(rows), ())
        longest_lag = possible_lags(profile)[0]
        encoder = fit_encoder(profile, settings.changed({"features.lag": longest_lag}), rows)
        return TargetEncoding(reader, encoder), matrix_in_given_order(encoder, rows, profile, seed)

    def matrix(self, X: Any) -> Array:
        """Return the matrix of new rows."""
        empty = np.empty((0, len(self.encoder.features)), NUMBER)
        return np.concatenate([empty, *(self.encoder.transform(rows).matrix for rows in self.reader.rows(X))])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the encoder as bytes: joblib would map its arrays read-only, which kernels cannot take."""
        return _unpickled, (self.reader, pickle.dumps(self.encoder, protocol=4))


def _unpickled(reader: FrameReader, encoder: bytes) -> TargetEncoding:
    return TargetEncoding(reader, pickle.loads(encoder))


@dataclass(frozen=True)
class EnsembleColumns:
    """Arranges a frame's columns as a user's own ensemble expects them.

    Attributes:
        names: The columns in the ensemble's order, or `None` if the encoder was not fitted on a frame.
        categories: For LightGBM, the values of each categorical column, in the order of their codes.
    """

    names: list[Any] | None
    categories: dict[Any, list[Any]]

    @staticmethod
    def of(ensemble: Any, frame: pd.DataFrame | None) -> "EnsembleColumns":
        """Match a frame's columns to the ensemble's. An array is taken as it is, as LightGBM takes it."""
        if frame is None:
            return EnsembleColumns(None, {})
        booster = getattr(ensemble, "booster_", ensemble)
        if not hasattr(booster, "pandas_categorical"):
            return EnsembleColumns(list(getattr(ensemble, "feature_names_in_", frame.columns)), {})
        names = booster.feature_name()
        if names == [f"Column_{index}" for index in range(len(names))]:  # it was fitted without names
            names = list(frame.columns)
        # LightGBM replaces the spaces in names with underscores.
        original_names = {str(name).replace(" ", "_"): name for name in frame.columns}
        frame = select_columns(frame, [original_names.get(name, name) for name in names])
        categorical = text_columns(frame)
        categories = booster.pandas_categorical or []
        if len(categorical) != len(categories):
            raise DataError(
                f"the LightGBM model was fitted on {len(categories)} columns of pandas categories, "
                f"but X has {len(categorical)} of categories or text, {categorical}; "
                "give the columns the types that they had"
            )
        return EnsembleColumns(list(frame.columns), dict(zip(categorical, categories, strict=True)))

    def matrix(self, X: Any) -> Any:
        """Return a frame's columns in order, with categories as codes. An unknown category becomes NaN."""
        frame = as_frame(X)
        if frame is None or self.names is None:
            return X
        frame = select_columns(frame, self.names).copy(deep=False)
        for name, known in self.categories.items():
            codes = pd.Index(known).get_indexer(frame[name].astype(object))
            frame[name] = np.where(codes < 0, np.nan, codes)
        return frame
