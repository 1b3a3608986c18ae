"""How a frame whose columns are not all numbers becomes the matrix that trees split."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.errors import DataError
from ctr.estimators.base import Target
from ctr.estimators.inputs import as_frame, by_name, text_columns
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

    table: FrameReader
    encoder: Encoder

    @staticmethod
    def fit(
        frame: pd.DataFrame, y: Array, objective: str, weight: Array | None, seed: int
    ) -> tuple["TargetEncoding", Array]:
        """Return the encoding, and the frame's own matrix, in which no row's rates include its label.

        Rates are of an event. Of several classes, that is the commonest; of amounts, one above the mean.
        """
        event = y == np.bincount(y).argmax() if objective == "multiclass" else y > y.mean()
        settings = Settings(members=("gbdt",))
        target = Target(event.astype(NUMBER), weight)
        target = Target(target.label, target.weights / NUMBER(target.weight_unit))
        table = FrameReader.infer(frame, target, settings)
        rows = Rows.concat(list(table.log(frame, target).rows()))
        profile = Profile.of(table.schema, rows, click_rate(rows), ())
        encoder = fit_encoder(profile, settings.changed({"features.lag": possible_lags(profile)[0]}), rows)
        return TargetEncoding(table, encoder), matrix_in_given_order(encoder, rows, profile, seed)

    def matrix(self, X: Any) -> Array:
        empty = np.empty((0, len(self.encoder.features)), NUMBER)
        return np.concatenate([empty, *(self.encoder.transform(rows).matrix for rows in self.table.rows(X))])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the encoder as bytes: joblib would map its arrays read-only, which kernels cannot take."""
        return _unpickled, (self.table, pickle.dumps(self.encoder, protocol=4))


def _unpickled(table: FrameReader, encoder: bytes) -> TargetEncoding:
    return TargetEncoding(table, pickle.loads(encoder))


@dataclass(frozen=True)
class EnsembleColumns:
    """The columns of a user's ensemble, in its order, and the categories whose codes LightGBM split on."""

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
        if names == [f"Column_{at}" for at in range(len(names))]:
            names = list(frame.columns)
        spelt = {str(name).replace(" ", "_"): name for name in frame.columns}
        frame = by_name(frame, [spelt.get(name, name) for name in names])
        coded = text_columns(frame)
        known = booster.pandas_categorical or []
        if len(coded) != len(known):
            raise DataError(
                f"the LightGBM model was fitted on {len(known)} columns of pandas categories, but X has "
                f"{len(coded)} of categories or text, {coded}; give the columns the types that they had"
            )
        return EnsembleColumns(list(frame.columns), dict(zip(coded, known, strict=True)))

    def matrix(self, X: Any) -> Any:
        frame = as_frame(X)
        if frame is None or self.names is None:
            return X
        frame = by_name(frame, self.names).copy(deep=False)
        for name, known in self.categories.items():
            codes = pd.Index(known).get_indexer(frame[name].astype(object))
            frame[name] = np.where(codes < 0, np.nan, codes)
        return frame
