"""Metrics that need scores to be probabilities, each with its influence function."""

import math

import numpy as np

from ctr.metrics.entropy import entropy, row_losses
from ctr.metrics.intervals import Statistic, mean_of
from ctr.metrics.outcomes import Outcomes


def log_loss(outcomes: Outcomes, score: np.ndarray) -> Statistic:
    """Return the mean negative log likelihood, in nats."""
    return mean_of(outcomes, lambda chunk: row_losses(outcomes.label[chunk], score[chunk]))


def normalized_entropy(loss: Statistic) -> Statistic:
    """Return a log loss divided by the entropy of the same rows' click rate.

    The influence includes each row's effect on that click rate, which cancels most of the loss's noise.
    """
    outcomes = loss.outcomes
    loss_influence = loss.influence
    rate = outcomes.click_rate
    if loss_influence is None or not 0 < rate < 1:
        return Statistic(outcomes)
    base_loss = entropy(rate)
    ratio = loss.value / base_loss
    slope = ratio * math.log((1 - rate) / rate) / outcomes.total_weight

    def influence(chunk: slice) -> np.ndarray:
        return (loss_influence(chunk) - slope * (outcomes.label[chunk] - rate)) / base_loss

    return Statistic(outcomes, ratio, influence)


def brier(outcomes: Outcomes, score: np.ndarray) -> Statistic:
    """Return the Brier score: the mean squared error of the probabilities."""
    return mean_of(outcomes, lambda chunk: residuals(outcomes, score, chunk) ** 2, ceiling=1.0)


def calibration(outcomes: Outcomes, score: np.ndarray) -> Statistic:
    """Return the ratio of predicted clicks to observed clicks."""
    if not outcomes.positives:
        return Statistic(outcomes)
    ratio = outcomes.mean(lambda chunk: score[chunk]) / outcomes.click_rate
    clicks = outcomes.total_weight * outcomes.click_rate
    return Statistic(outcomes, ratio, lambda chunk: (score[chunk] - ratio * outcomes.label[chunk]) / clicks)


def residuals(outcomes: Outcomes, score: np.ndarray, chunk: slice) -> np.ndarray:
    """Return label minus score for each row of a chunk."""
    return np.subtract(outcomes.label[chunk], score[chunk], dtype=np.float64)
