"""Bayesian online probit regression (Graepel et al. 2010), with a Gaussian belief about each weight.

The noise that is added to a row's score has variance 1.

Legend:
    t       a token's index in the batch
    x       a token's value
    m, s2   the mean and the variance of a row's score
    y       the label, as -1 or 1
    v, w    the paper's corrections to the mean and to the variance
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from ctr._core.checking import between
from ctr._core.jit import inline, kernel
from ctr.dataset.rows import NUMBER, Array, Batch
from ctr.members.learner import INPUTS, LearnerSettings, LearnerTuning, RowByRowLearner
from ctr.members.member import Layout, register_member
from ctr.members.mixing import Mixing, WeightGroup
from ctr.members.parts import Explainer, Parts, linear_explainer, through_link
from ctr.members.tuning import Dimension

_MEAN, _VARIANCE = range(2)
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True)
class ProbitSettings(LearnerSettings):
    """The settings of a `probit` member.

    Attributes:
        kind, inputs, epochs: See `LearnerSettings`.
        variance: The variance of the prior on each weight. A larger one gives larger steps.
        leaf_variance: The variance of the prior on the weights of leaf tokens, in place of `variance`.

    Raises:
        SettingError: If a setting is out of range.
    """

    kind: str = "probit"
    variance: float = between(0.006, 1e-9)
    leaf_variance: float = between(0.0001, 1e-9)


class _ProbitTuning(LearnerTuning):
    search_space = (
        Dimension("variance", 3e-4, 0.3, factor=3),
        Dimension("leaf_variance", 1e-5, 0.01, factor=3),
        INPUTS,
    )
    second_start: Mapping[str, Any] = {"inputs": "raw", "variance": 0.08}
    leaf_settings = ("leaf_variance",)
    suits_one_pass = True


@register_member
class Probit(RowByRowLearner):
    """A linear model with a mean and a variance for each weight, which give credible intervals."""

    settings: ProbitSettings
    defaults = ProbitSettings()
    tuning = _ProbitTuning()
    takes_crosses = True
    scored_columns = 2

    @classmethod
    def widths(cls, settings: ProbitSettings, layout: Layout) -> dict[str, int]:
        return {"belief": 2}

    def uncertainty(self, batch: Batch) -> Array:
        """Return half the 68% credible interval of each probability."""
        intervals = np.empty((len(batch), 2))
        nothing = np.empty(0, NUMBER)
        self._pass(batch, nothing, nothing, np.empty(len(batch)), intervals)
        probabilities = np.exp(-np.logaddexp(0, -intervals))
        return np.diff(probabilities)[:, 0] / 2

    def explainer(self, usual: Batch) -> Explainer:
        """Return an explainer that splits the mean score, and rescales the parts to add up to the logit."""
        from scipy.special import log_ndtr

        explain_score = linear_explainer(self.slot_weights(), self.intercept[0, _MEAN], usual)
        variance = self.intercept[0, _VARIANCE] + self.tables["belief"][usual.slot, _VARIANCE] @ usual.value
        scale = math.sqrt(1 + variance)

        def logit(mean: Array | float) -> Array:
            return log_ndtr(mean / scale) - log_ndtr(-mean / scale)

        def explain(batch: Batch, column: Array) -> Parts:
            parts = explain_score(batch, column)
            assert parts.tokens is not None
            return Parts(float(logit(parts.base)), through_link(parts.tokens, parts.base, logit))

        return explain

    def reset(self, slots: Array) -> None:
        self.tables["belief"][slots, _MEAN] = 0
        self.tables["belief"][slots, _VARIANCE] = self._prior_variance(slots)

    def decay(self, keep: float) -> None:
        belief = self.tables["belief"]
        for rows, prior in (
            (belief, self._prior_variance(np.arange(len(belief)))),
            (self.intercept, self._prior_variance(None)),
        ):
            rows[:, _VARIANCE] = 1 / (keep / rows[:, _VARIANCE] + (1 - keep) / prior)

    def _step_factor(self, mixing: Mixing) -> int:
        """Return 1: the step sizes follow from the variances, and cannot be lengthened."""
        return 1

    def _weight_groups(self, tokens_per_row: float) -> Iterator[tuple[str, WeightGroup]]:
        for name, table in self.state().items():
            yield name, _Belief(table, table[:, _VARIANCE], tokens_per_row)

    def _prior_variance(self, slots: Array | None) -> Array:
        """Return the prior variance of these slots, or for `None` that of the intercept."""
        is_leaf = False if slots is None else slots < self.layout.leaf_slots
        return np.where(is_leaf, self.settings.leaf_variance, self.settings.variance)

    def _new_intercept(self) -> Array:
        rate = 1 / (1 + math.exp(-self.layout.base_logit))
        return np.array([[NormalDist().inv_cdf(rate), self.settings.variance]], NUMBER)

    def _run(self, batch: Batch, label: Array, weight: Array, logits: Array) -> None:
        self._pass(batch, label, weight, logits, np.empty((0, 2)))

    def _pass(self, batch: Batch, label: Array, weight: Array, logits: Array, intervals: Array) -> None:
        belief = self.tables["belief"]
        _pass(
            batch.offsets, batch.slot, batch.value, label, weight, belief, self.intercept, logits, intervals
        )


class _Belief(WeightGroup):
    """The rule for mixing Gaussian beliefs, whose evidence is their precision (1 / variance)."""

    def weights(self, slots: Array) -> Array:
        return self.table[slots, :1]

    def evidence(self, slots: Array) -> Array:
        return 1 / self.sums[slots].astype(np.float64)

    def summed_steps(self, slots: Array, evidence: Array, added: Array) -> Array:
        return np.log1p(added / evidence)

    def write(self, slots: Array, weights: Array, evidence: Array) -> None:
        self.table[slots] = np.column_stack((weights, 1 / evidence))


@kernel
def _log_cdf(z: float) -> float:
    """Return the logarithm of the standard normal distribution function."""
    if z > -30:
        return math.log(0.5 * math.erfc(-z / math.sqrt(2)))
    # Far in the tail erfc underflows, so use the asymptotic expansion.
    return -0.5 * z * z - _LOG_ROOT_TWO_PI - math.log(-z - 1 / z)


@inline
def _update(belief: Array, slot: int, x: float, move: float, shrink: float) -> None:
    """Move one slot's mean and shrink its variance."""
    variance = belief[slot, _VARIANCE]
    belief[slot, _MEAN] += x * variance * move
    belief[slot, _VARIANCE] = variance * max(1 - x * x * variance * shrink, 1e-6)


@kernel
def _pass(
    offsets: Array, slot: Array, value: Array, label: Array, weight: Array, belief: Array, intercept: Array,
    logits: Array, intervals: Array,
) -> None:  # fmt: skip
    """Write each row's logit to `logits` and then, unless `label` is empty, learn from the row.

    If `intervals` has rows, it receives the logits of the scores one standard deviation below and above m.
    """
    for row in range(len(logits)):
        m, s2 = np.float64(intercept[0, _MEAN]), np.float64(intercept[0, _VARIANCE])
        for t in range(offsets[row], offsets[row + 1]):
            m += value[t] * belief[slot[t], _MEAN]
            s2 += value[t] * value[t] * belief[slot[t], _VARIANCE]
        scale = math.sqrt(1 + s2)
        log_click, log_other = _log_cdf(m / scale), _log_cdf(-m / scale)
        logits[row] = log_click - log_other
        if len(intervals):
            for side in range(2):
                end = m + (2 * side - 1) * math.sqrt(s2)
                intervals[row, side] = _log_cdf(end) - _log_cdf(-end)
        if len(label) == 0 or weight[row] == 0:
            continue
        # A label that is a click rate counts partly as a click, and partly as a non-click.
        signed_v = w = 0.0
        for y, share in ((1.0, label[row] + 0.0), (-1.0, 1.0 - label[row])):
            if share > 0:
                margin = y * m / scale
                v = math.exp(-0.5 * margin * margin - _LOG_ROOT_TWO_PI - (log_click if y > 0 else log_other))
                signed_v += share * y * v
                w += share * min(max(v * (v + margin), 0.0), 1.0)
        # The row's Gaussian message is raised to the power of its weight. At weight 1 the gain is 1.
        gain = weight[row] / (1 + (weight[row] - 1) * w * s2 / (1 + s2))
        move = gain * signed_v / scale
        shrink = gain * w / (1 + s2)
        _update(intercept, 0, 1.0, move, shrink)
        for t in range(offsets[row], offsets[row + 1]):
            _update(belief, slot[t], value[t], move, shrink)
