"""What metrics give, as plain frozen records. An undefined number is NaN."""

import math
from dataclasses import dataclass
from typing import Literal

CONFIDENCE = 0.95
MIN_POSITIVES = 10
"""With fewer positives, negatives or clusters than this, no interval is given and nothing is claimed."""
LIFT_DEPTH = 0.1
"""Lift is the click rate in this share of rows with the highest scores, over the overall click rate."""

Verdict = Literal["better", "worse", "tie", "too few"]


@dataclass(frozen=True)
class Estimate:
    """A number and its 95% interval."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


@dataclass(frozen=True)
class Difference(Estimate):
    """This model's metric minus another's, paired on the same rows."""

    p_value: float = math.nan


@dataclass(frozen=True)
class RankingCurve:
    """Taking rows from the highest score down: the shares of all rows, positives and negatives taken."""

    rows: tuple[float, ...]
    positives: tuple[float, ...]
    negatives: tuple[float, ...]


@dataclass(frozen=True)
class Bin:
    """Rows with neighbouring scores: one point of the reliability curve."""

    lowest: float
    highest: float
    rows: int
    positives: int
    predicted: float
    observed: Estimate
