"""The records that metrics return. An undefined number is NaN."""

import math
from dataclasses import dataclass
from typing import Literal

CONFIDENCE = 0.95
MIN_POSITIVES = 10
"""With fewer positives, negatives or clusters than this, there is no interval and no verdict."""
HARDLY_RANKS = 0.6
"""Below this AUC within requests, a model is said to hardly rank. Guessing scores 0.5."""
LIFT_DEPTH = 0.1
"""Lift is the click rate of this top-scored share of the rows, divided by the overall click rate."""

Verdict = Literal["better", "worse", "tie", "too few"]


@dataclass(frozen=True)
class Estimate:
    """A number and its 95% confidence interval.

    Attributes:
        value: The point estimate, or NaN if it is undefined.
        low: The lower end of the interval, or NaN if there is no interval.
        high: The upper end of the interval, or NaN if there is no interval.
    """

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def has_interval(self) -> bool:
        """Whether both ends of the interval are finite."""
        return math.isfinite(self.low) and math.isfinite(self.high)


@dataclass(frozen=True)
class Difference(Estimate):
    """One model's metric minus another's, paired on the same rows.

    Attributes:
        value: The difference, or NaN if the metric is undefined.
        low: The lower end of the 95% confidence interval, or NaN if there is no interval.
        high: The upper end of the interval, or NaN if there is no interval.
        p_value: The two-sided p-value of the hypothesis that the difference is 0, with no correction
            for multiple tests. NaN if there is no interval.
    """

    p_value: float = math.nan


@dataclass(frozen=True)
class RankingCurve:
    """The points of the ROC and lift curves, found by taking rows from the highest score down.

    Attributes:
        rows: The share of all rows taken at each point.
        positives: The share of the positives taken at each point: the true positive rate.
        negatives: The share of the negatives taken at each point: the false positive rate.
    """

    rows: tuple[float, ...]
    positives: tuple[float, ...]
    negatives: tuple[float, ...]


@dataclass(frozen=True)
class CalibrationBin:
    """A set of rows with similar scores: one point of the reliability curve.

    Attributes:
        lowest: The lowest score in the bin.
        highest: The highest score in the bin.
        rows: The number of rows.
        positives: The number of positive rows.
        predicted: The weighted mean score.
        observed: The weighted click rate, with its interval.
    """

    lowest: float
    highest: float
    rows: int
    positives: int
    predicted: float
    observed: Estimate
