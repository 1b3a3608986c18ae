"""Bayesian online probit regression (Graepel et al. 2010), with a Gaussian belief about each weight.

Kernel legend: m and s2 the mean and variance of a row's score; y the label as -1 or 1; x a token's
value; v and w the paper's corrections to the mean and the variance. The noise has variance 1.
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
    """A linear model that knows how sure it is of each prediction."""

    settings: ProbitSettings
    defaults = ProbitSettings()
    tuning = _ProbitTuning()
    takes_crosses = True
    scored_columns = 2

    @classmethod
    def widths(cls, settings: ProbitSettings, layout: Layout) -> dict[str, int]:
        return {"belief": 2}

    def uncertainty(self, batch: Batch, shift: float = 0.0) -> Array:
        ends, nothing = np.empty((len(batch), 2)), np.empty(0, NUMBER)
        self._pass(batch, nothing, nothing, np.empty(len(batch)), ends)
        return np.diff(np.exp(-np.logaddexp(0, -ends - shift)))[:, 0] / 2

    def explainer(self, usual: Batch) -> Explainer:
        """The parts of the mean score, stretched as the link stretches their sum."""
        from scipy.special import log_ndtr

        linear = linear_explainer(self.slot_weights(), self.intercept[0, _MEAN], usual)
        variance = self.intercept[0, _VARIANCE] + self.tables["belief"][usual.slot, _VARIANCE] @ usual.value

        def logit(mean: Array | float) -> Array:
            return log_ndtr(mean / math.sqrt(1 + variance)) - log_ndtr(-mean / math.sqrt(1 + variance))

        def explain(batch: Batch, column: Array) -> Parts:
            own = linear(batch, column)
            assert own.tokens is not None
            return Parts(float(logit(own.base)), through_link(own.tokens, own.base, logit))

        return explain

    def reset(self, slots: Array) -> None:
        self.tables["belief"][slots, _MEAN] = 0
        self.tables["belief"][slots, _VARIANCE] = self._prior(slots)

    def decay(self, keep: float) -> None:
        belief = self.tables["belief"]
        for rows, prior in (
            (belief, self._prior(np.arange(len(belief)))),
            (self.intercept, self._prior(None)),
        ):
            rows[:, _VARIANCE] = 1 / (keep / rows[:, _VARIANCE] + (1 - keep) / prior)

    def _boost(self, mixing: Mixing) -> int:
        """The steps follow from the variances, and cannot be chosen."""
        return 1

    def _parts(self, crowd: float) -> Iterator[tuple[str, WeightGroup]]:
        return ((name, _Belief(table, table[:, _VARIANCE], crowd)) for name, table in self.state().items())

    def _prior(self, slots: Array | None) -> Array:
        is_leaf = False if slots is None else slots < self.layout.leaf_slots
        return np.where(is_leaf, self.settings.leaf_variance, self.settings.variance)

    def _new_intercept(self) -> Array:
        rate = 1 / (1 + math.exp(-self.layout.base_logit))
        return np.array([[NormalDist().inv_cdf(rate), self.settings.variance]], NUMBER)

    def _run(self, batch: Batch, label: Array, weight: Array, logits: Array) -> None:
        self._pass(batch, label, weight, logits, np.empty((0, 2)))

    def _pass(self, batch: Batch, label: Array, weight: Array, logits: Array, ends: Array) -> None:
        belief = self.tables["belief"]
        _pass(batch.offsets, batch.slot, batch.value, label, weight, belief, self.intercept, logits, ends)


class _Belief(WeightGroup):
    """The probit's mean and variance. Its evidence is precision."""

    def weights(self, slots: Array) -> Array:
        return self.table[slots, :1]

    def evidence(self, slots: Array) -> Array:
        return 1 / self.sums[slots].astype(np.float64)

    def travel(self, slots: Array, evidence: Array, added: Array) -> Array:
        return np.log1p(added / evidence)

    def write(self, slots: Array, weights: Array, evidence: Array) -> None:
        self.table[slots] = np.column_stack((weights, 1 / evidence))


@kernel
def _log_cdf(t: float) -> float:
    if t > -30:
        return math.log(0.5 * math.erfc(-t / math.sqrt(2)))
    return -0.5 * t * t - _LOG_ROOT_TWO_PI - math.log(-t - 1 / t)  # the tail, where erfc underflows


@inline
def _update(belief: Array, at: int, x: float, move: float, shrink: float) -> None:
    variance = belief[at, _VARIANCE]
    belief[at, _MEAN] += x * variance * move
    belief[at, _VARIANCE] = variance * max(1 - x * x * variance * shrink, 1e-6)


@kernel
def _pass(
    offsets: Array, slot: Array, value: Array, label: Array, weight: Array, belief: Array, intercept: Array,
    logits: Array, ends: Array,
) -> None:  # fmt: skip
    for row in range(len(logits)):
        m, s2 = np.float64(intercept[0, _MEAN]), np.float64(intercept[0, _VARIANCE])
        for t in range(offsets[row], offsets[row + 1]):
            m += value[t] * belief[slot[t], _MEAN]
            s2 += value[t] * value[t] * belief[slot[t], _VARIANCE]
        scale = math.sqrt(1 + s2)
        log_click, log_other = _log_cdf(m / scale), _log_cdf(-m / scale)
        logits[row] = log_click - log_other
        if len(ends):
            for side in range(2):
                end = m + (2 * side - 1) * math.sqrt(s2)
                ends[row, side] = _log_cdf(end) - _log_cdf(-end)
        if len(label) == 0 or weight[row] == 0:
            continue
        pull = w = 0.0
        for y, share in ((1.0, label[row] + 0.0), (-1.0, 1.0 - label[row])):  # a click rate has both
            if share > 0:
                margin = y * m / scale
                v = math.exp(-0.5 * margin * margin - _LOG_ROOT_TWO_PI - (log_click if y > 0 else log_other))
                pull, w = pull + share * y * v, w + share * min(max(v * (v + margin), 0.0), 1.0)
        # A weight raises the row's Gaussian message to that power; at weight 1 the gain is 1.
        gain = weight[row] / (1 + (weight[row] - 1) * w * s2 / (1 + s2))
        move, shrink = gain * pull / scale, gain * w / (1 + s2)
        _update(intercept, 0, 1.0, move, shrink)
        for t in range(offsets[row], offsets[row + 1]):
            _update(belief, slot[t], value[t], move, shrink)
