"""Fits a correction of scores on fresh rows.

A correction is two float64 arrays (x, y): the knots of a strictly increasing, piecewise-linear map from
logit to logit, to apply as `np.interp(logit, x, y)`. It keeps the order of scores, and so their AUC.
"""

import logging
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from ctr.errors import DataError, SettingError, suggest
from ctr.evaluation import inputs
from ctr.metrics.entropy import EPSILON
from ctr.metrics.estimates import MIN_POSITIVES
from ctr.metrics.outcomes import Outcomes
from ctr.metrics.reliability import GRID, grid_points, logits

Knots = tuple[np.ndarray, np.ndarray]
Method = Literal["platt", "isotonic"]

_ENDS = np.array([-40.0, 40.0])
_MIN_SLOPE = 1e-3


def fit_recalibration(
    labels: ArrayLike,
    scores: ArrayLike,
    method: Method = "platt",
    *,
    weight: ArrayLike | None = None,
    are_counts: bool = False,
) -> Knots:
    """Fit on rows that the model has not learned from.

    Platt's method is a straight line in logits. Isotonic follows any rising shape, and needs more clicks.
    `are_counts` says that each weight is a number of impressions.

    >>> x, y = fit_recalibration([1] * 100 + [0] * 900, [0.2] * 1000)
    >>> apply_recalibration([0.2], (x, y)).round(2)
    array([0.1])
    """
    fits = {"platt": _platt, "isotonic": _isotonic}
    if method not in fits:
        raise SettingError(f"no recalibration method {method!r}; {suggest(str(method), fits)}")
    label = inputs.labels(labels)
    score, weights = inputs.probabilities(scores, "scores", len(label)), inputs.weights(weight, len(label))
    sample = Outcomes(label, weights, are_counts=are_counts)
    if weights is not None:
        sample, score = sample.take(weights > 0), score[weights > 0]
    if sample.too_few:
        raise DataError(
            f"recalibration needs at least {MIN_POSITIVES} rows of each class; "
            f"there are {sample.positives:,} positives in {sample.impressions:,} rows"
        )
    return fits[method](sample, score)


def apply_recalibration(scores: ArrayLike, knots: Knots) -> np.ndarray:
    """Corrected probabilities."""
    corrected = np.interp(logits(inputs.probabilities(scores, "scores")), *knots)
    return np.clip(special.expit(corrected), EPSILON, 1 - EPSILON)


def _tally(sample: Outcomes, score: np.ndarray) -> list[np.ndarray]:
    """The weight, clicks and predicted clicks at each occupied point of the logit grid."""
    points = grid_points(sample, score)
    clipped = np.clip(score, EPSILON, 1 - EPSILON, dtype=np.float64)
    columns = (None, lambda part: sample.label[part], lambda part: clipped[part])
    totals = [sample.totals(lambda part: points[part], GRID, values) for values in columns]
    return [total[totals[0] > 0] for total in totals]


def _platt(sample: Outcomes, score: np.ndarray) -> Knots:
    mass, clicks, predicted = _tally(sample, score)
    # Platt's softened labels keep the slope finite when the classes separate.
    positives, negatives = sample.positives, sample.impressions - sample.positives
    target = clicks * (positives + 1) / (positives + 2) + (mass - clicks) / (negatives + 2)
    logit, rate = logits(predicted / mass), sample.click_rate
    centre = np.average(logit, weights=mass)
    design = np.stack([logit - centre, np.ones(len(logit))])
    scale = sample.mass * rate * (1 - rate)  # gives the loss the same curvature at any click rate

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        fitted = line @ design
        value = mass @ np.logaddexp(0, fitted) - target @ fitted
        return value / scale, design @ (mass * special.expit(fitted) - target) / scale

    start, bounds = [1.0, special.logit(rate)], [(_MIN_SLOPE, None), (None, None)]
    slope, level = optimize.minimize(loss, start, jac=True, bounds=bounds, tol=1e-12).x
    if slope <= _MIN_SLOPE:
        logging.getLogger("ctr").warning(
            "Higher scores do not click more on these rows, so the recalibrated scores are nearly constant."
        )
    return _ENDS.copy(), slope * (_ENDS - centre) + level


def _isotonic(sample: Outcomes, score: np.ndarray) -> Knots:
    """Centred isotonic regression: join the steps at their centres, so that no two scores become tied."""
    mass, clicks, predicted = _tally(sample, score)
    starts = optimize.isotonic_regression(clicks / mass, weights=mass).blocks[:-1]
    # The outer steps are often pure, which would promise a rate of 0 or 1: pool them until they are not.
    skips = mass - clicks
    enough_clicks = np.cumsum(clicks) >= (MIN_POSITIVES - 0.5) * clicks.sum() / sample.positives
    skips_above = np.cumsum(skips[::-1])[::-1]
    enough_skips = skips_above >= (MIN_POSITIVES - 0.5) * skips.sum() / (
        sample.impressions - sample.positives
    )
    starts = starts[(starts == 0) | (enough_clicks[starts - 1] & enough_skips[starts])]
    mass, clicks, predicted = (np.add.reduceat(total, starts) for total in (mass, clicks, predicted))
    x, y = logits(predicted / mass), logits(clicks / mass)
    rising = np.concatenate([[True], (np.diff(x) > 1e-9) & (np.diff(y) > 1e-9)])
    x, y = x[rising], y[rising]
    # Beyond the outer steps, odds keep the correction of the nearest one.
    low, high = _ENDS + (y - x)[[0, -1]]
    return np.concatenate([_ENDS[:1], x, _ENDS[1:]]), np.concatenate([[low], y, [high]])
