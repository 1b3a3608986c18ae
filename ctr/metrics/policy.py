"""Estimates of a policy's click rate from a log that another policy made (Dudík, Langford and Li 2011).

A row's *importance* is the new policy's chance of the logged action, divided by the logged propensity.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from ctr.metrics.estimates import MIN_POSITIVES, Estimate
from ctr.metrics.intervals import ALPHA, Statistic, mean_of, standard_error
from ctr.metrics.outcomes import Outcomes

# A mean that should be 0 counts as another number if it is further off than this many standard errors, which
# is 3 logs in 1,000, and this share of its terms' own mean.
_MEAN_ERRORS = 3
_MEAN_SLACK = 0.02


def logged_rate(outcomes: Outcomes) -> Statistic:
    """Return the click rate of the log itself."""
    return mean_of(outcomes, lambda chunk: outcomes.label[chunk], ceiling=1.0)


@dataclass(frozen=True)
class Policy:
    """A policy, as a log shows it.

    Attributes:
        outcomes: What happened in each row.
        importance: Each row's importance.
        logged_reward: A reward model's probability of a click on the logged action.
        chosen_reward: Its probability of a click on the action that the policy would choose.
    """

    outcomes: Outcomes
    importance: np.ndarray
    logged_reward: np.ndarray
    chosen_reward: np.ndarray

    def inverse_propensity(self) -> Statistic:
        """Return the mean of importance times label."""
        return mean_of(self.outcomes, lambda chunk: self.importance[chunk] * self.outcomes.label[chunk])

    def self_normalised(self) -> Statistic:
        """Return `inverse_propensity` divided by the mean importance."""
        if not self.mean_importance:
            return Statistic(self.outcomes)
        value = self.inverse_propensity().value / self.mean_importance
        total = self.mean_importance * self.outcomes.total_weight
        label = self.outcomes.label
        return Statistic(
            self.outcomes, value, lambda chunk: self.importance[chunk] * (label[chunk] - value) / total, 1.0
        )

    def doubly_robust(self) -> Statistic:
        """Return the reward model's estimate, corrected by its errors on the logged actions."""

        def terms(chunk: slice) -> np.ndarray:
            error = self.outcomes.label[chunk] - self.logged_reward[chunk]
            return np.asarray(self.chosen_reward[chunk] + self.importance[chunk] * error)

        return mean_of(self.outcomes, terms)

    @cached_property
    def mean_importance(self) -> float:
        return self.outcomes.mean(lambda chunk: self.importance[chunk])

    @cached_property
    def effective_rows(self) -> float:
        """Kish's effective sample size: how many rows of the policy's own log would tell as much."""
        outcomes = self.outcomes
        weight = np.ones(len(outcomes)) if outcomes.weight is None else outcomes.weight
        squares = self.importance**2 * (weight if outcomes.are_counts else weight**2)
        return float((self.importance * weight).sum() ** 2 / squares.sum()) if squares.any() else 0.0

    @property
    def rows_needed(self) -> float:
        """The effective rows in which the log's click rate would give enough of each class for a verdict."""
        rarer_share = min(self.outcomes.click_rate, 1 - self.outcomes.click_rate)
        return MIN_POSITIVES / rarer_share if rarer_share else np.inf

    @property
    def is_covered(self) -> bool:
        """Whether the mean importance is 1, as it is if the log could have shown all the policy's choices."""
        return self._have_equal_means(self.importance, np.ones(len(self.outcomes)))

    @property
    def is_consistent(self) -> bool:
        """Whether importance weighting finds the reward model's own estimate, which needs no labels.

        It does not if what the model sees of a candidate depends on which action was logged.
        """
        return self._have_equal_means(self.importance * self.logged_reward, self.chosen_reward)

    def _have_equal_means(self, weighted: np.ndarray, expected: np.ndarray) -> bool:
        gap = mean_of(self.outcomes, lambda chunk: weighted[chunk] - expected[chunk])
        assert gap.influence
        error, _ = standard_error(self.outcomes, gap.influence)
        slack = _MEAN_SLACK * self.outcomes.mean(lambda chunk: expected[chunk])
        return abs(gap.value) <= _MEAN_ERRORS * error + slack

    def estimate(self, statistic: Statistic) -> Estimate:
        """Return one of the estimates with its interval.

        With few clicks to go by, a standard error is far too small. The interval is then the exact one of a
        share among the effective rows (Korn and Graubard 1998).
        """
        usual = statistic.estimate()
        if np.isnan(usual.value) or (usual.has_interval and self.effective_rows >= self.rows_needed):
            return usual
        clicks = np.clip(usual.value, 0, 1) * self.effective_rows
        others = self.effective_rows - clicks
        low = special.betaincinv(clicks, others + 1, ALPHA / 2) if clicks else 0.0
        high = special.betaincinv(clicks + 1, others, 1 - ALPHA / 2) if others else 1.0
        return Estimate(usual.value, min(float(low), usual.value), max(float(high), usual.value))
