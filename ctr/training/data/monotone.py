"""Fits the curve of each monotone number, and takes the curves out of the training rows."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ctr._core.threads import one_blas_thread
from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError, SettingError
from ctr.features.encoder import unused_positions, with_columns_emptied
from ctr.metrics.entropy import log_odds, logit_losses
from ctr.model.monotone import MonotoneCurve
from ctr.model.offsets import LARGEST_EFFECT, without_offsets
from ctr.model.settings import Settings
from ctr.model.stacker import sigmoid
from ctr.schema import Decision, Schema
from ctr.training.data.loading import Loaded, click_rate
from ctr.training.data.one_hots import ID_VARIANCE, one_hots, rows_to_regress

# The quantiles at which a curve may bend. More are at the ends, where a long tail has most of its range.
_KNOT_SHARES = np.union1d(np.linspace(0, 1, 25), (0.002, 0.01, 0.99, 0.998))
# Prior variances in logits: of the rise from one knot to the next, which is wide so that no id is credited
# with it; and of the difference between neighbouring rises, which keeps the curve of a small log smooth.
_RISE_VARIANCE = 4.0
_BEND_VARIANCE = 0.02
# Each round of the regression makes at most so many steps, and then estimates how much ids differ.
_ROUNDS = 5
_MOST_STEPS = 100


def without_monotone_effects(loaded: Loaded, settings: Settings) -> Loaded:
    """Fit the curves, report them, and reweight the rows to take them out."""
    schema = loaded.schema
    named = {name for cross in settings.features.crosses for name in cross}
    for name in schema.monotone_names:
        if name in named or name in (settings.features.compared or ()) or name == schema.time:
            raise SettingError(f"{name!r} is monotone, so it cannot be crossed, compared or the rows' time")
    curves = fit_curves(rows_to_regress(loaded.data.sample), schema, loaded.base_rate)
    loaded = loaded.with_rows(loaded.data.reordered(partial(without_offsets, offsets=curves)))
    for curve in curves:
        loaded = loaded.with_decision(_decision(curve, schema))
    return replace(loaded, curves=curves)


@dataclass(frozen=True)
class _Ramps:
    """A number as one ramp between each two knots. A sum of ramps with weights from 0 up is monotone."""

    position: int
    sign: int
    knots: Array

    @staticmethod
    def of(rows: Rows, schema: Schema, name: str, sign: int) -> "_Ramps":
        position = schema.number_names.index(name)
        values = rows.numbers[:, position].astype(np.float64)
        if not np.isfinite(values).any():
            raise DataError(f"the monotone column {name!r} has no numbers")
        knots = np.quantile(values[np.isfinite(values)], _KNOT_SHARES, method="nearest")
        return _Ramps(position, sign, np.unique(knots))

    def columns(self, rows: Rows) -> Array:
        """Return the signed ramps, and last whether the number is missing, each with a mean of 0."""
        values = rows.numbers[:, [self.position]]
        is_missing = np.isnan(values)
        ramps = self.sign * np.clip((values - self.knots[:-1]) / np.diff(self.knots), 0, 1)
        ramps = np.where(is_missing, 0, ramps - np.nanmean(ramps, axis=0))
        return np.column_stack((ramps, is_missing - is_missing.mean()))

    def precision(self) -> Array:
        """Return the precision of the prior on the weights of `columns`."""
        bends = np.diff(np.eye(len(self.knots))[:-1], axis=0)
        return np.eye(len(self.knots)) / _RISE_VARIANCE + bends.T @ bends / _BEND_VARIANCE

    def curve(self, weights: Array, rows: Rows, base_rate: float) -> MonotoneCurve:
        """Return the curve that these weights of `columns` make. Its mean over the filled rows is 0."""
        levels = self.sign * np.append(0, np.cumsum(weights[:-1]))
        levels -= np.nanmean(np.interp(rows.numbers[:, self.position], self.knots, levels))
        effects = np.clip(np.append(levels, weights[-1]), -LARGEST_EFFECT, LARGEST_EFFECT)
        return MonotoneCurve(self.position, self.knots, effects.round(6), base_rate)


def fit_curves(rows: Rows, schema: Schema, base_rate: float) -> tuple[MonotoneCurve, ...]:
    """Fit the curves by one logistic regression on them and every other column.

    A number's own click rates could even slope the wrong way, as when dearer products are better ones.
    """
    from scipy import linalg

    all_ramps = [_Ramps.of(rows, schema, name, sign) for name, sign in schema.monotone]
    others = one_hots(with_columns_emptied(rows, *unused_positions(schema, schema.monotone_names)))
    weights = _bounded_regression(
        rows,
        np.hstack([ramps.columns(rows) for ramps in all_ramps]),
        linalg.block_diag(*(ramps.precision() for ramps in all_ramps)),
        np.concatenate([np.append(np.zeros(len(ramps.knots) - 1), -np.inf) for ramps in all_ramps]),
        others,
    )
    by_number = np.split(weights, np.cumsum([len(ramps.knots) for ramps in all_ramps]))
    return tuple(ramps.curve(own, rows, base_rate) for ramps, own in zip(all_ramps, by_number, strict=False))


def _bounded_regression(
    rows: Rows, ramps: Array, precision: Array, lowest: Array, blocks: list[Any]
) -> Array:
    """Return the most probable weights of `ramps`, given their prior's `precision` and `lowest` values.

    Each of the other columns' `blocks` has its prior variance estimated, by MacKay's rule. Were that too
    small, the ramps would take over some of the effects of the ids that go with high or low numbers.
    """
    from scipy import optimize, sparse

    others = sparse.hstack(blocks, "csr")
    block = np.repeat(np.arange(len(blocks)), [each.shape[1] for each in blocks])
    label, weight = rows.labels.astype(np.float64), rows.weights.astype(np.float64)
    rate = click_rate(rows)
    size = ramps.shape[1]
    information = weight * rate * (1 - rate)
    id_information = information @ others**2
    ramp_precision = information @ ramps**2 + precision.diagonal()

    def loss_and_gradient(scaled: Array, unit: Array, variance: Array) -> tuple[float, Array]:
        own, rest = np.split(scaled * unit, [size])
        logit = log_odds(rate) + ramps @ own + others @ rest
        error = weight * (sigmoid(logit) - label)
        pull = np.append(precision @ own, rest / variance)
        loss = weight @ logit_losses(label, logit) + (scaled * unit) @ pull / 2
        return loss, (np.append(error @ ramps, error @ others) + pull) * unit

    bounds = optimize.Bounds(np.append(lowest, np.full(len(block), -np.inf)), np.inf)
    weights = np.zeros(size + len(block))
    variance = np.full(len(block), ID_VARIANCE)
    with one_blas_thread():
        for _ in range(_ROUNDS):
            # The optimiser works in units of each weight's standard error, or rare ids would slow it.
            unit = np.append(ramp_precision, id_information + 1 / variance) ** -0.5
            weights = unit * optimize.minimize(
                loss_and_gradient, weights / unit, (unit, variance), jac=True, bounds=bounds,
                options={"maxiter": _MOST_STEPS},
            ).x  # fmt: skip
            well_measured = np.bincount(block, id_information / (id_information + 1 / variance))
            variance = ((np.bincount(block, weights[size:] ** 2) + ID_VARIANCE) / (well_measured + 1))[block]
    return weights[:size]


def _decision(curve: MonotoneCurve, schema: Schema) -> Decision:
    name = curve.column(schema)
    ratio = math.exp(curve.effects[-2] - curve.effects[0])
    if ratio == 1:
        return Decision("monotone", f"{name} has no effect in the direction that was given")
    span = f"from {curve.knots[0]:g} to {curve.knots[-1]:g}"
    return Decision("monotone", f"{name} {span} multiplies the odds by {ratio:.3g}")
