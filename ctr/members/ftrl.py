"""FTRL-Proximal logistic regression (McMahan et al. 2013, algorithm 1).

Kernel legend: w weight; z the adjusted sum of gradients; r the root of the sum of squared gradients;
g gradient; x a token's value.
"""

import math

import numpy as np

from ctr._core.jit import fast_kernel, inline
from ctr._core.simd import prefetch
from ctr.dataset.rows import NUMBER, Array, Batch
from ctr.members.base import Layout, Learner
from ctr.model.spec import FTRLSettings

_W, _Z, _R = range(3)
_AHEAD = 48  # tokens


class FTRL(Learner):
    """A linear model with a rate for each coordinate; L1 leaves weights at exactly zero."""

    settings: FTRLSettings
    starts_at_zero = True

    @staticmethod
    def widths(settings: FTRLSettings, layout: Layout) -> dict[str, int]:
        return {"linear": 3}

    @property
    def touched(self) -> Array:
        """Whether each slot has ever had a gradient."""
        return self.tables["linear"][:, _R] > 0

    def reset(self, slots: Array) -> None:
        self.tables["linear"][slots] = 0

    def fade(self, keep: float) -> None:
        table, leaves = self.tables["linear"], self.layout.leaf_slots
        alpha, leaf_alpha = self.settings.alpha, self.settings.leaf_alpha
        for rows, rate in ((table[:leaves], leaf_alpha), (table[leaves:], alpha), (self.intercept, alpha)):
            lost = rows[:, _R] * NUMBER(1 - math.sqrt(keep))
            rows[:, _R] -= lost
            rows[:, _Z] += lost * rows[:, _W] / NUMBER(rate)  # leaves w where it was

    def _new_intercept(self) -> Array:
        return np.zeros((1, 3), NUMBER)

    def _run(self, batch: Batch, label: Array, weight: Array, logits: Array) -> None:
        s = self.settings
        rates = (1 / s.alpha, 1 / s.leaf_alpha, s.beta, s.l1, s.l2)
        _pass(
            batch.offsets, batch.slot, batch.value, label, weight, self.tables["linear"], self.intercept,
            self.layout.base_logit, self.layout.leaf_slots, rates, s.per_coordinate, logits,
        )  # fmt: skip


@inline
def _update(
    table: Array, at: int, g: float, r: float, slow: float, beta: float, l1: float, l2: float
) -> None:
    z = table[at, _Z] + g - (r - table[at, _R]) * slow * table[at, _W]
    table[at, _Z] = z
    table[at, _R] = r
    table[at, _W] = (min(max(z, -l1), l1) - z) / ((beta + r) * slow + l2)


@fast_kernel
def _pass(
    offsets: Array, slot: Array, value: Array, label: Array, weight: Array, table: Array, intercept: Array,
    base: float, leaf_slots: int, rates: tuple[float, ...], per_coordinate: bool, logits: Array,
) -> None:  # fmt: skip
    slow, leaf_slow = NUMBER(rates[0]), NUMBER(rates[1])  # 1 / alpha
    beta, l1, l2, zero = NUMBER(rates[2]), NUMBER(rates[3]), NUMBER(rates[4]), NUMBER(0)
    last = len(slot) - 1
    for row in range(len(logits)):
        first, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        logit = base + intercept[0, _W]
        for t in range(first, end):
            prefetch(table, 3 * np.int64(slot[np.uint64(min(np.int64(t) + _AHEAD, last))]))
            logit += table[np.uint32(slot[t]), _W] * value[t]
        logits[row] = logit
        if len(label) == 0 or weight[row] == 0:
            continue
        error = NUMBER(weight[row] * (1 / (1 + math.exp(min(-logit, 50.0))) - label[row]))
        shared = math.sqrt(intercept[0, _R] ** 2 + error * error)
        _update(intercept, 0, error, shared, slow, beta, zero, zero)
        for t in range(first, end):
            at, g = np.uint32(slot[t]), error * value[t]
            r = math.sqrt(table[at, _R] ** 2 + g * g) if per_coordinate else shared
            _update(table, at, g, r, leaf_slow if at < leaf_slots else slow, beta, l1, l2)
