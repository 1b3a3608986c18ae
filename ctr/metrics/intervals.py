"""Confidence intervals and paired tests from influence functions.

A row's influence is the derivative of a metric with respect to that row's weight. To first order, the
metric's error is the sum of weight times influence over independent rows or clusters, so the squares of
those terms sum to its variance. For AUC this is DeLong's method.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from ctr.metrics.estimates import CONFIDENCE, Difference, Estimate, Verdict
from ctr.metrics.outcomes import Outcomes, PerRow

ALPHA = 1 - CONFIDENCE
Z = float(special.ndtri(1 - ALPHA / 2))
# Scores that were stored as float32 or as text have about this relative error. It is a floor on the standard
# error of a difference, so that rounding is never reported as a difference between models.
ROUNDING = 1e-6


@dataclass(frozen=True)
class Statistic:
    """A metric's value on some outcomes, with each row's influence on that value.

    The metric lies between 0 and `ceiling`. `Statistic(outcomes)` stands for an undefined metric.
    """

    outcomes: Outcomes
    value: float = math.nan
    influence: PerRow | None = None
    ceiling: float = math.inf

    def estimate(self) -> Estimate:
        """Return the value with its confidence interval, if there is enough data for one.

        The interval is symmetric on the log scale, or on the logit scale if the metric has a ceiling.
        That follows the skew that metrics have when clicks are rare.
        """
        if self.influence is None or self.outcomes.too_few:
            return Estimate(self.value)
        if not 0 < self.value < self.ceiling * (1 - 1e-12):  # the scale is infinite at either bound
            return Estimate(self.value)
        error, degrees_of_freedom = standard_error(self.outcomes, self.influence)
        log_margins = np.array([-1, 1]) * _critical_t(degrees_of_freedom) * error / self.value
        if math.isinf(self.ceiling):
            low, high = self.value * np.exp(log_margins)
        else:
            share = self.value / self.ceiling
            low, high = self.ceiling * special.expit(special.logit(share) + log_margins / (1 - share))
        return Estimate(self.value, float(low), float(high))

    def minus(self, other: "Statistic") -> Difference:
        """Return the paired difference from `other`, the same metric of other scores on the same rows."""
        difference = self.value - other.value
        ours, theirs = self.influence, other.influence
        if ours is None or theirs is None or self.outcomes.too_few:
            return Difference(difference)
        error, degrees_of_freedom = standard_error(self.outcomes, lambda chunk: ours(chunk) - theirs(chunk))
        error = max(error, ROUNDING * abs(self.value), np.finfo(float).tiny.item())
        margin = _critical_t(degrees_of_freedom) * error
        p_value = two_sided_p_value(difference / error, degrees_of_freedom)
        return Difference(difference, difference - margin, difference + margin, p_value)


def mean_of(outcomes: Outcomes, values: PerRow, ceiling: float = math.inf) -> Statistic:
    """Return the weighted mean of a per-row quantity as a statistic."""
    mean = outcomes.mean(values)
    return Statistic(outcomes, mean, lambda chunk: (values(chunk) - mean) / outcomes.total_weight, ceiling)


def standard_error(outcomes: Outcomes, influence: PerRow) -> tuple[float, float]:
    """Return a statistic's standard error, and Satterthwaite's degrees of freedom for that error.

    When a few clicks or large clusters account for most of the variance, the variance is itself uncertain,
    and there are few degrees of freedom.
    """
    units = outcomes.units
    cluster = outcomes.cluster
    weight = outcomes.weight
    # Pairs of arrays: terms of the error, and how many observations have each term (None for one each).
    terms: Iterable[tuple[np.ndarray, np.ndarray | None]]
    if cluster is not None:
        terms = [(outcomes.totals(lambda chunk: cluster[chunk], units, influence), None)]
    elif outcomes.are_counts and weight is not None:
        terms = ((np.asarray(influence(chunk), np.float64), weight[chunk]) for chunk in outcomes.chunks())
    else:
        terms = ((outcomes.weighted(influence, chunk), None) for chunk in outcomes.chunks())
    sum_of_squares = 0.0
    sum_of_fourth_powers = 0.0
    for term, repeats in terms:
        squares = term * term
        repeated_squares = squares if repeats is None else squares * repeats
        sum_of_squares += float(repeated_squares.sum())
        sum_of_fourth_powers += float((repeated_squares * squares).sum())
    if units < 2 or sum_of_fourth_powers == 0:
        return 0.0, 1.0
    unevenness = sum_of_fourth_powers / sum_of_squares**2 - 1 / units
    return math.sqrt(sum_of_squares * units / (units - 1)), 2 / max(unevenness, 2 / (units - 1))


def two_sided_p_value(t: float, degrees_of_freedom: float) -> float:
    """Return the two-sided p-value of Student's t statistic."""
    return float(2 * special.stdtr(degrees_of_freedom, -abs(t)))


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Return p-values with Holm's correction for multiple tests. NaN counts as a test with a p-value of 1."""
    uncorrected = np.nan_to_num(np.array(p_values, float), nan=1.0)
    order = np.argsort(uncorrected)
    corrected = np.empty_like(uncorrected)
    corrected[order] = np.maximum.accumulate(uncorrected[order] * np.arange(len(uncorrected), 0, -1))
    return np.minimum(corrected, 1.0)


def verdict_of(loss: Difference, p_value: float) -> Verdict:
    """Return the verdict on a difference in loss, given its p-value after any correction."""
    if not loss.has_interval:
        return "too few"
    if p_value >= ALPHA:
        return "tie"
    return "better" if loss.value < 0 else "worse"


def _critical_t(degrees_of_freedom: float) -> float:
    return float(special.stdtrit(degrees_of_freedom, 1 - ALPHA / 2))
