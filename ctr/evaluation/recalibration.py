"""Fits and applies a correction of probabilities, by Platt scaling or isotonic regression.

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
from ctr.metrics.reliability import GRID_SIZE, grid_points, logits

Knots = tuple[np.ndarray, np.ndarray]
Method = Literal["platt", "isotonic"]

# The x of the first and last knots, which lie beyond the logit of any clipped probability.
_END_LOGITS = np.array([-40.0, 40.0])
# The lower bound on Platt's slope, which keeps the map strictly increasing.
_MIN_SLOPE = 1e-3


def fit_recalibration(
    labels: ArrayLike,
    scores: ArrayLike,
    method: Method = "platt",
    *,
    weight: ArrayLike | None = None,
    are_counts: bool = False,
) -> Knots:
    """Fit a correction that maps a model's probabilities to observed click rates.

    Use rows that the model has not learned from.

    Args:
        labels: The outcome of each row: 0/1, -1/1, true/false or yes/no.
        scores: The model's probability for each row.
        method: "platt" fits a straight line in logits. "isotonic" fits any increasing shape, and needs more
            clicks.
        weight: Each row's weight. Rows of weight 0 are left out.
        are_counts: Whether each weight is a number of impressions rather than a sampling weight.

    Returns:
        The knots `(x, y)` of an increasing map from logit to logit, for `apply_recalibration`.

    Raises:
        DataError: If the arrays differ in length or hold a bad value, or a class has fewer than 10 rows.
        SettingError: If `method` is unknown.

    >>> x, y = fit_recalibration([1] * 100 + [0] * 900, [0.2] * 1000)
    >>> apply_recalibration([0.2], (x, y)).round(2)
    array([0.1])
    """
    fitters = {"platt": _fit_platt, "isotonic": _fit_isotonic}
    if method not in fitters:
        raise SettingError(f"no recalibration method {method!r}; {suggest(str(method), fitters)}")
    label = inputs.labels(labels)
    score = inputs.probabilities(scores, "scores", len(label))
    weights = inputs.weights(weight, len(label))
    outcomes = Outcomes(label, weights, are_counts=are_counts)
    if weights is not None:
        outcomes = outcomes.take(weights > 0)
        score = score[weights > 0]
    if outcomes.too_few:
        raise DataError(
            f"recalibration needs at least {MIN_POSITIVES} rows of each class; "
            f"there are {outcomes.positives:,} positives in {outcomes.impressions:,} rows"
        )
    return fitters[method](outcomes, score)


def apply_recalibration(scores: ArrayLike, knots: Knots) -> np.ndarray:
    """Return probabilities after a fitted correction.

    Args:
        scores: A one-dimensional array of probabilities.
        knots: The result of `fit_recalibration`.

    Returns:
        The corrected probabilities, as float64 strictly between 0 and 1.

    Raises:
        DataError: If `scores` is empty or holds anything but probabilities.
    """
    corrected = np.interp(logits(inputs.probabilities(scores, "scores")), *knots)
    return np.clip(special.expit(corrected), EPSILON, 1 - EPSILON)


def _grid_totals(outcomes: Outcomes, score: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weight, the clicks and the predicted clicks at each occupied point of the logit grid."""
    points = grid_points(outcomes, score)
    clipped = np.clip(score, EPSILON, 1 - EPSILON, dtype=np.float64)
    weight = outcomes.totals(lambda chunk: points[chunk], GRID_SIZE)
    clicks = outcomes.totals(lambda chunk: points[chunk], GRID_SIZE, lambda chunk: outcomes.label[chunk])
    predicted = outcomes.totals(lambda chunk: points[chunk], GRID_SIZE, lambda chunk: clipped[chunk])
    occupied = weight > 0
    return weight[occupied], clicks[occupied], predicted[occupied]


def _fit_platt(outcomes: Outcomes, score: np.ndarray) -> Knots:
    """Fit a logistic regression of the labels on the logits of the scores."""
    weight, clicks, predicted = _grid_totals(outcomes, score)
    positives = outcomes.positives
    negatives = outcomes.impressions - positives
    # Platt's softened labels keep the slope finite when the classes separate.
    target = clicks * (positives + 1) / (positives + 2) + (weight - clicks) / (negatives + 2)
    logit = logits(predicted / weight)
    centre = np.average(logit, weights=weight)
    design = np.stack([logit - centre, np.ones(len(logit))])
    rate = outcomes.click_rate
    scale = outcomes.total_weight * rate * (1 - rate)  # gives the loss the same curvature at any click rate

    def loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        fitted = coefficients @ design
        loss = weight @ np.logaddexp(0, fitted) - target @ fitted
        return loss / scale, design @ (weight * special.expit(fitted) - target) / scale

    start = [1.0, special.logit(rate)]
    bounds = [(_MIN_SLOPE, None), (None, None)]
    slope, intercept = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds, tol=1e-12).x
    if slope <= _MIN_SLOPE:
        logging.getLogger("ctr").warning(
            "Higher scores do not click more on these rows, so the recalibrated scores are nearly constant."
        )
    return _END_LOGITS.copy(), slope * (_END_LOGITS - centre) + intercept


def _fit_isotonic(outcomes: Outcomes, score: np.ndarray) -> Knots:
    """Fit a centred isotonic regression, which joins the steps at their centres so that no scores tie."""
    weight, clicks, predicted = _grid_totals(outcomes, score)
    starts = optimize.isotonic_regression(clicks / weight, weights=weight).blocks[:-1]
    # The outer steps often hold only one class, which would predict a rate of 0 or 1. Merge steps until the
    # lowest has the weight of enough clicks, and the highest that of enough non-clicks.
    non_clicks = weight - clicks
    negatives = outcomes.impressions - outcomes.positives
    min_clicks = (MIN_POSITIVES - 0.5) * clicks.sum() / outcomes.positives
    min_non_clicks = (MIN_POSITIVES - 0.5) * non_clicks.sum() / negatives
    enough_below = np.cumsum(clicks) >= min_clicks
    enough_above = np.cumsum(non_clicks[::-1])[::-1] >= min_non_clicks
    starts = starts[(starts == 0) | (enough_below[starts - 1] & enough_above[starts])]
    weight, clicks, predicted = (np.add.reduceat(total, starts) for total in (weight, clicks, predicted))
    x = logits(predicted / weight)
    y = logits(clicks / weight)
    increasing = np.concatenate([[True], (np.diff(x) > 1e-9) & (np.diff(y) > 1e-9)])
    x, y = x[increasing], y[increasing]
    # Beyond the outer steps, logits are shifted by as much as at the nearest step.
    low, high = _END_LOGITS + (y - x)[[0, -1]]
    return np.concatenate([_END_LOGITS[:1], x, _END_LOGITS[1:]]), np.concatenate([[low], y, [high]])
