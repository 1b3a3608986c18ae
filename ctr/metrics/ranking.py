"""AUC, average precision and lift, each with its influence function, from one sort of the scores."""

import numpy as np

from ctr.metrics.estimates import LIFT_DEPTH, RankingCurve
from ctr.metrics.intervals import Statistic
from ctr.metrics.outcomes import Outcomes

# The shares of rows at which the curves are sampled. The lift chart has a log axis, so the top is denser.
_CURVE_DEPTHS = np.union1d(np.linspace(0, 1, 201), np.geomspace(1e-4, 0.1, 61))


class Ranking:
    """The metrics that depend only on the order of the scores.

    Rows are gathered into cells, from the highest score down. A cell is either all the rows with a score
    that some positive has, or the whole run of negatives between two such scores. The rows of one class in
    a cell all have the same influence, so a metric needs only a table of cells.

    Attributes:
        outcomes: The labels and weights of the rows.
        key: For each row, 2 * cell + label.
        negative_weight: The weight of the negatives in each cell.
        positive_weight: The weight of the positives in each cell.
        negative_total: The weight of all negatives.
        positive_total: The weight of all positives.
        has_both_classes: Whether there are positives and negatives. If not, every metric is undefined.
    """

    def __init__(self, outcomes: Outcomes, score: np.ndarray) -> None:
        self.outcomes = outcomes
        self.key, cell_count = _cell_keys(outcomes.label, score)
        weight_by_key = outcomes.totals(lambda chunk: self.key[chunk], 2 * cell_count)
        self.negative_weight, self.positive_weight = weight_by_key.reshape(-1, 2).T
        self.negative_total = float(self.negative_weight.sum())
        self.positive_total = float(self.positive_weight.sum())
        self.has_both_classes = self.negative_total > 0 and self.positive_total > 0

    def auc(self) -> Statistic:
        """Return the area under the ROC curve. A tie between a positive and a negative counts half."""
        if not self.has_both_classes:
            return Statistic(self.outcomes)
        # For each cell, the share of the negatives that score lower, and of the positives that score higher.
        share_below = 1 - (np.cumsum(self.negative_weight) - self.negative_weight / 2) / self.negative_total
        share_above = (np.cumsum(self.positive_weight) - self.positive_weight / 2) / self.positive_total
        area = float((share_below * self.positive_weight).sum()) / self.positive_total
        share_below -= area
        share_above -= area
        return self._statistic(area, share_above / self.negative_total, share_below / self.positive_total)

    def pr_auc(self) -> Statistic:
        """Return the average precision: the mean, over positives, of the precision at each one's score."""
        if not self.has_both_classes:
            return Statistic(self.outcomes)
        weight_taken = np.cumsum(self.positive_weight + self.negative_weight)
        precision = np.cumsum(self.positive_weight) / weight_taken
        area = float((precision * self.positive_weight).sum()) / self.positive_total
        # A row changes the precision of every positive at or below it. Arrays are reused to save memory.
        sensitivity = np.divide(self.positive_weight, weight_taken, out=weight_taken)
        negative_influence = -_reverse_cumsum(sensitivity * precision) / self.positive_total
        precision += _reverse_cumsum(sensitivity) - area
        return self._statistic(area, negative_influence, precision / self.positive_total + negative_influence)

    def lift(self) -> Statistic:
        """Return the click rate of the top `LIFT_DEPTH` of the rows, divided by the overall click rate."""
        if not self.has_both_classes:
            return Statistic(self.outcomes)
        cell_weight = self.positive_weight + self.negative_weight
        cut = LIFT_DEPTH * self.outcomes.total_weight
        weight_taken = _cumsum_from_zero(cell_weight)
        clicks_before_cut, clicks_at_cut, clicks_after_cut = np.interp(
            cut * np.array([0.75, 1, 1.25]), weight_taken, _cumsum_from_zero(self.positive_weight)
        )
        recall = float(clicks_at_cut) / self.positive_total
        share_above_cut = np.clip((cut - weight_taken[:-1]) / cell_weight, 0, 1)
        # One more row above the cut pushes out a row at the cut, and the clicks expected of that row.
        click_rate_at_cut = (clicks_after_cut - clicks_before_cut) / (cut / 2)
        displaced = click_rate_at_cut * (share_above_cut - LIFT_DEPTH)
        scale = self.positive_total * LIFT_DEPTH
        positive_influence = (share_above_cut - recall - displaced) / scale
        return self._statistic(recall / LIFT_DEPTH, -displaced / scale, positive_influence, 1 / LIFT_DEPTH)

    def curve(self) -> RankingCurve | None:
        """Return the points of the ROC and lift curves, or None if there is only one class."""
        if not self.has_both_classes:
            return None
        depth = _cumsum_from_zero(self.positive_weight + self.negative_weight) / self.outcomes.total_weight
        positives, negatives = (
            tuple((np.interp(_CURVE_DEPTHS, depth, _cumsum_from_zero(weight)) / weight.sum()).tolist())
            for weight in (self.positive_weight, self.negative_weight)
        )
        return RankingCurve(tuple(_CURVE_DEPTHS.tolist()), positives, negatives)

    def _statistic(
        self,
        value: float,
        negative_influence: np.ndarray,
        positive_influence: np.ndarray,
        ceiling: float = 1.0,
    ) -> Statistic:
        """Return a statistic, given the influence of a negative row and of a positive row in each cell."""
        # The lambda must not refer to `self`, or the statistic would keep the cells in memory.
        key = self.key
        total_weight = self.outcomes.total_weight
        # Multiplied by the total weight, an influence fits in float32 whatever the scale of the weights.
        table = np.empty(2 * len(negative_influence), np.float32)
        np.multiply(negative_influence, total_weight, out=table[0::2])
        np.multiply(positive_influence, total_weight, out=table[1::2])
        value = min(max(value, 0.0), ceiling)
        return Statistic(
            self.outcomes, value, lambda chunk: table[key[chunk]] / np.float64(total_weight), ceiling
        )


def run_starts(values: np.ndarray) -> np.ndarray:
    """Return a mask that is true at the first element of each run of equal values."""
    return np.concatenate([[True], values[1:] != values[:-1]])


def _cell_keys(label: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, int]:
    """Return 2 * cell + label for each row, and the number of cells."""
    order = np.argsort(score)[::-1]
    starts = run_starts(score[order])
    sorted_label = label[order]
    dtype = np.int32 if len(label) < 2**30 else np.int64
    score_rank = np.cumsum(starts, dtype=dtype)  # numbers the distinct scores from 1
    has_positive = np.zeros(score_rank[-1] + 1, bool)
    has_positive[score_rank[sorted_label]] = True
    has_positive[0] = True  # so that the highest score starts a cell
    # A score starts a cell if it has a positive, or if the score before it has one.
    starts &= (has_positive | np.roll(has_positive, 1))[score_rank]
    # The keys are computed in place, to save memory. The sum numbers the cells from 1.
    sorted_key: np.ndarray = np.cumsum(starts, dtype=dtype, out=score_rank)
    cell_count = int(sorted_key[-1])
    sorted_key *= 2
    sorted_key -= 2
    sorted_key += sorted_label
    key = np.empty_like(sorted_key)
    key[order] = sorted_key
    return key, cell_count


def _cumsum_from_zero(values: np.ndarray) -> np.ndarray:
    """Return the cumulative sum, with a 0 in front."""
    sums = np.zeros(len(values) + 1)
    np.cumsum(values, out=sums[1:])
    return sums


def _reverse_cumsum(values: np.ndarray) -> np.ndarray:
    """Return the sum from each element to the end."""
    return np.cumsum(values[::-1])[::-1]
