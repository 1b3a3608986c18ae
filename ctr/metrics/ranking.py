"""Metrics of the order of scores, each with its influence function, from one sort."""

import numpy as np

from ctr.metrics.estimates import LIFT_DEPTH, RankingCurve
from ctr.metrics.intervals import Statistic
from ctr.metrics.outcomes import Outcomes

_CURVE_DEPTHS = np.union1d(np.linspace(0, 1, 201), np.geomspace(1e-4, 0.1, 61))


class Ranking:
    """Rows gathered into cells, from the highest score down.

    A cell is one score that a positive has, or the whole run of negatives between two such scores. All
    rows of one class in a cell have the same influence, so a metric needs only a table of cells.
    """

    def __init__(self, sample: Outcomes, score: np.ndarray) -> None:
        self.sample = sample
        self.key, cells = _keys(sample.label, score)
        self.negative, self.positive = sample.totals(lambda part: self.key[part], 2 * cells).reshape(-1, 2).T
        self.negatives, self.positives = float(self.negative.sum()), float(self.positive.sum())
        self.has_both = self.negatives > 0 and self.positives > 0

    def auc(self) -> Statistic:
        if not self.has_both:
            return Statistic(self.sample)
        beats = 1 - (np.cumsum(self.negative) - self.negative / 2) / self.negatives
        beaten = (np.cumsum(self.positive) - self.positive / 2) / self.positives
        area = float((beats * self.positive).sum()) / self.positives
        beats -= area
        beaten -= area
        return self._statistic(area, beaten / self.negatives, beats / self.positives)

    def pr_auc(self) -> Statistic:
        """Average precision: the mean, over positives, of the precision down to each one."""
        if not self.has_both:
            return Statistic(self.sample)
        taken = np.cumsum(self.positive + self.negative)
        precision = np.cumsum(self.positive) / taken
        area = float((precision * self.positive).sum()) / self.positives
        # A row moves the precision of every positive at or below it.
        pull = np.divide(self.positive, taken, out=taken)
        on_negative = -_from_below(pull * precision) / self.positives
        precision += _from_below(pull) - area
        return self._statistic(area, on_negative, precision / self.positives + on_negative)

    def lift(self) -> Statistic:
        if not self.has_both:
            return Statistic(self.sample)
        mass, cut = self.positive + self.negative, LIFT_DEPTH * self.sample.mass
        taken = _running(mass)
        near, found, far = np.interp(cut * np.array([0.75, 1, 1.25]), taken, _running(self.positive))
        recall = float(found) / self.positives
        inside = np.clip((cut - taken[:-1]) / mass, 0, 1)
        # One more row above the cut pushes out a row at the cut, and the clicks expected of that row.
        displaced = (far - near) / (cut / 2) * (inside - LIFT_DEPTH)
        scale = self.positives * LIFT_DEPTH
        on_positive = (inside - recall - displaced) / scale
        return self._statistic(recall / LIFT_DEPTH, -displaced / scale, on_positive, 1 / LIFT_DEPTH)

    def curve(self) -> RankingCurve | None:
        if not self.has_both:
            return None
        taken = _running(self.positive + self.negative) / self.sample.mass
        positives, negatives = (
            tuple((np.interp(_CURVE_DEPTHS, taken, _running(mass)) / mass.sum()).tolist())
            for mass in (self.positive, self.negative)
        )
        return RankingCurve(tuple(_CURVE_DEPTHS.tolist()), positives, negatives)

    def _statistic(
        self, value: float, on_negative: np.ndarray, on_positive: np.ndarray, ceiling: float = 1.0
    ) -> Statistic:
        key, mass = self.key, self.sample.mass  # the statistic must not keep the cells alive
        # Times the total weight, an influence fits float32 whatever the scale of the weights.
        table = np.empty(2 * len(on_negative), np.float32)
        np.multiply(on_negative, mass, out=table[0::2])
        np.multiply(on_positive, mass, out=table[1::2])
        value = min(max(value, 0.0), ceiling)
        return Statistic(self.sample, value, lambda part: table[key[part]] / np.float64(mass), ceiling)


def changes(values: np.ndarray) -> np.ndarray:
    """Marks the first of each run of equal values."""
    return np.concatenate([[True], values[1:] != values[:-1]])


def _keys(label: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, int]:
    """Each row's 2 * cell + label, and the number of cells."""
    order = np.argsort(score)[::-1]
    opens = changes(score[order])
    ranked = label[order]
    kind = np.int32 if len(label) < 2**30 else np.int64
    level = np.cumsum(opens, dtype=kind)
    clicked = np.zeros(level[-1] + 1, bool)
    clicked[level[ranked]] = True
    clicked[0] = True  # stands before the first score, so that this opens a cell
    opens &= (clicked | np.roll(clicked, 1))[level]
    cell: np.ndarray = np.cumsum(opens, dtype=kind, out=level)
    cells = int(cell[-1])
    cell *= 2
    cell -= 2
    cell += ranked
    key = np.empty_like(cell)
    key[order] = cell
    return key, cells


def _running(mass: np.ndarray) -> np.ndarray:
    running = np.zeros(len(mass) + 1)
    np.cumsum(mass, out=running[1:])
    return running


def _from_below(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values[::-1])[::-1]
