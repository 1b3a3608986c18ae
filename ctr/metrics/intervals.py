"""Intervals and paired tests from influence functions.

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
# Scores that went through float32 or text differ by about this share. That is no difference between models.
ROUNDING = 1e-6


@dataclass(frozen=True)
class Statistic:
    """A metric that lies between 0 and `ceiling`, with each row's influence on it."""

    sample: Outcomes
    value: float = math.nan
    influence: PerRow | None = None
    ceiling: float = math.inf

    def estimate(self) -> Estimate:
        """The interval is symmetric on the log or logit scale, which follows the skew of rare clicks."""
        if self.influence is None or self.sample.too_few or not 0 < self.value < self.ceiling * (1 - 1e-12):
            return Estimate(self.value)
        error, freedom = standard_error(self.sample, self.influence)
        reach = np.array([-1, 1]) * _critical(freedom) * error / self.value
        if math.isinf(self.ceiling):
            low, high = self.value * np.exp(reach)
        else:
            share = self.value / self.ceiling
            low, high = self.ceiling * special.expit(special.logit(share) + reach / (1 - share))
        return Estimate(self.value, float(low), float(high))

    def minus(self, other: "Statistic") -> Difference:
        """The paired difference from the same metric of other scores on the same rows."""
        gap, ours, theirs = self.value - other.value, self.influence, other.influence
        if ours is None or theirs is None or self.sample.too_few:
            return Difference(gap)
        error, freedom = standard_error(self.sample, lambda part: ours(part) - theirs(part))
        error = max(error, ROUNDING * abs(self.value), np.finfo(float).tiny.item())
        reach = _critical(freedom) * error
        return Difference(gap, gap - reach, gap + reach, two_sided(gap / error, freedom))


def mean_of(sample: Outcomes, values: PerRow, ceiling: float = math.inf) -> Statistic:
    mean = sample.mean(values)
    return Statistic(sample, mean, lambda part: (values(part) - mean) / sample.mass, ceiling)


def standard_error(sample: Outcomes, influence: PerRow) -> tuple[float, float]:
    """The standard error, and Satterthwaite's degrees of freedom for it.

    When a few clicks or large clusters carry the variance, it is itself uncertain, and the freedom is low.
    """
    units, cluster = sample.units, sample.cluster
    terms: Iterable[tuple[np.ndarray, np.ndarray | None]]  # each with how many observations have it
    if cluster is not None:
        terms = [(sample.totals(lambda part: cluster[part], units, influence), None)]
    elif sample.are_counts and (counts := sample.weight) is not None:
        terms = ((np.asarray(influence(part), np.float64), counts[part]) for part in sample.chunks())
    else:
        terms = ((sample.weighted(influence, part), None) for part in sample.chunks())
    second = fourth = 0.0
    for term, times in terms:
        squares = term * term
        counted = squares if times is None else squares * times
        second += float(counted.sum())
        fourth += float((counted * squares).sum())
    if units < 2 or fourth == 0:
        return 0.0, 1.0
    unevenness = fourth / second**2 - 1 / units
    return math.sqrt(second * units / (units - 1)), 2 / max(unevenness, 2 / (units - 1))


def two_sided(t: float, freedom: float) -> float:
    return float(2 * special.stdtr(freedom, -abs(t)))


def holm(p_values: Sequence[float]) -> np.ndarray:
    """P-values corrected so that the chance of any false claim is `ALPHA`. NaN counts as a test, at 1."""
    plain = np.nan_to_num(np.array(p_values, float), nan=1.0)
    order = np.argsort(plain)
    corrected = np.empty_like(plain)
    corrected[order] = np.maximum.accumulate(plain[order] * np.arange(len(plain), 0, -1))
    return np.minimum(corrected, 1.0)


def verdict_of(loss: Difference, p_value: float) -> Verdict:
    """What a difference in loss shows, given its p-value after any correction."""
    if not loss.has_interval:
        return "too few"
    if p_value >= ALPHA:
        return "tie"
    return "better" if loss.value < 0 else "worse"


def _critical(freedom: float) -> float:
    return float(special.stdtrit(freedom, 1 - ALPHA / 2))
