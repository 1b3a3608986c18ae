"""Metrics of the probabilities themselves, each with its influence function."""

import math

import numpy as np

from ctr.metrics.entropy import entropy, row_losses
from ctr.metrics.intervals import Statistic, mean_of
from ctr.metrics.outcomes import Outcomes


def log_loss(sample: Outcomes, score: np.ndarray) -> Statistic:
    return mean_of(sample, lambda part: row_losses(sample.label[part], score[part]))


def normalized_entropy(loss: Statistic) -> Statistic:
    """The click rate in the divisor comes from the same rows, and cancels most of the loss's noise."""
    sample, on_loss, rate = loss.sample, loss.influence, loss.sample.click_rate
    if on_loss is None or not 0 < rate < 1:
        return Statistic(sample)
    base = entropy(rate)
    ratio = loss.value / base
    slope = ratio * math.log((1 - rate) / rate) / sample.mass
    return Statistic(sample, ratio, lambda part: (on_loss(part) - slope * (sample.label[part] - rate)) / base)


def brier(sample: Outcomes, score: np.ndarray) -> Statistic:
    return mean_of(sample, lambda part: residuals(sample, score, part) ** 2, ceiling=1.0)


def calibration(sample: Outcomes, score: np.ndarray) -> Statistic:
    if not sample.positives:
        return Statistic(sample)
    ratio = sample.mean(lambda part: score[part]) / sample.click_rate
    clicks = sample.mass * sample.click_rate
    return Statistic(sample, ratio, lambda part: (score[part] - ratio * sample.label[part]) / clicks)


def residuals(sample: Outcomes, score: np.ndarray, part: slice) -> np.ndarray:
    return np.subtract(sample.label[part], score[part], dtype=np.float64)
