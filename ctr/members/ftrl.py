"""FTRL-Proximal logistic regression (McMahan et al. 2013, algorithm 1).

Kernel legend: w weight; z the adjusted sum of gradients; r the root of the sum of squared gradients;
g gradient; x a token's value.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctr._core.checking import between
from ctr._core.jit import fast_kernel, inline
from ctr._core.simd import prefetch
from ctr.dataset.rows import NUMBER, Array, Batch
from ctr.members.learner import INPUTS, LearnerSettings, LearnerTuning, RowByRowLearner
from ctr.members.member import Layout, register_member
from ctr.members.mixing import WeightGroup
from ctr.members.parts import Explainer, linear_explainer
from ctr.members.tuning import Changes, Dimension

_W, _Z, _R = range(3)
_AHEAD = 48  # tokens
# With no leaves to lean on and no search, FTRL needs larger steps than it takes in the stack.
_LONE_ALPHA = 0.08


@dataclass(frozen=True)
class FTRLSettings(LearnerSettings):
    kind: str = "ftrl"
    alpha: float = between(0.03, 1e-9)
    leaf_alpha: float = between(0.003, 1e-9)
    beta: float = between(1.0, 1e-9)
    l1: float = between(0.1, 0)
    l2: float = between(1.0, 0)
    per_coordinate: bool = True


class _FTRLTuning(LearnerTuning):
    search_space = (
        Dimension("alpha", 3e-3, 1.0, factor=2),
        Dimension("leaf_alpha", 3e-4, 0.05, factor=3),
        Dimension("l2", 0.1, 50.0, factor=8),
        Dimension("l1", 0.01, 3.0, factor=5),
        INPUTS,
    )
    second_start: Mapping[str, Any] = {"inputs": "raw", "alpha": 0.25}
    leaf_settings = ("leaf_alpha",)
    suits_one_pass = True

    def without_leaves(self, settings: FTRLSettings, searched: bool) -> Changes:
        alpha = {} if searched else {"alpha": _LONE_ALPHA / settings.epochs**0.5}
        return super().without_leaves(settings, searched) | alpha


@register_member
class FTRL(RowByRowLearner):
    """A linear model with a rate for each coordinate; L1 leaves weights at exactly zero."""

    settings: FTRLSettings
    defaults = FTRLSettings()
    tuning = _FTRLTuning()
    takes_crosses = True
    starts_at_zero = True

    @classmethod
    def widths(cls, settings: FTRLSettings, layout: Layout) -> dict[str, int]:
        return {"linear": 3}

    def rank(self, shared: Batch, own: Batch) -> Array:
        return self.predict(own) + self.slot_weights()[shared.slot].astype(np.float64) @ shared.value

    def explainer(self, usual: Batch) -> Explainer:
        return linear_explainer(self.slot_weights(), self.layout.base_logit + self.intercept[0, _W], usual)

    def sparsity(self) -> tuple[int, int]:
        touched = self.tables["linear"][:, _R] > 0
        return int(touched.sum()), int((touched & (self.slot_weights() == 0)).sum())

    def reset(self, slots: Array) -> None:
        self.tables["linear"][slots] = 0

    def decay(self, keep: float) -> None:
        table, leaves = self.tables["linear"], self.layout.leaf_slots
        alpha, leaf_alpha = self.settings.alpha, self.settings.leaf_alpha
        for rows, rate in ((table[:leaves], leaf_alpha), (table[leaves:], alpha), (self.intercept, alpha)):
            lost = rows[:, _R] * NUMBER(1 - math.sqrt(keep))
            rows[:, _R] -= lost
            rows[:, _Z] += lost * rows[:, _W] / NUMBER(rate)  # leaves w where it was

    def _lengthen_steps(self, boost: int) -> None:
        s = self.settings
        steps = {"alpha": s.alpha * boost, "leaf_alpha": s.leaf_alpha * boost}
        self.settings = replace(s, l1=s.l1 / boost, l2=s.l2 / boost, **steps)
        for table in self.state().values():
            table[:, _Z] /= boost

    def _parts(self, crowd: float) -> Iterator[tuple[str, WeightGroup]]:
        intercept, linear, unpenalised = (
            self.intercept,
            self.tables["linear"],
            replace(self.settings, l1=0, l2=0),
        )
        yield "intercept", _Proximal(intercept, intercept[:, _R], crowd, unpenalised, 0)
        yield "linear", _Proximal(linear, linear[:, _R], crowd, self.settings, self.layout.leaf_slots)

    def _new_intercept(self) -> Array:
        return np.zeros((1, 3), NUMBER)

    def _run(self, batch: Batch, label: Array, weight: Array, logits: Array) -> None:
        s = self.settings
        rates = (1 / s.alpha, 1 / s.leaf_alpha, s.beta, s.l1, s.l2)
        _pass(
            batch.offsets, batch.slot, batch.value, label, weight, self.tables["linear"], self.intercept,
            self.layout.base_logit, self.layout.leaf_slots, rates, s.per_coordinate, logits,
        )  # fmt: skip


@dataclass
class _Proximal(WeightGroup):
    """FTRL's (w, z, r). Weights mix as they are before L1, so that copies can lift one off zero together."""

    settings: FTRLSettings
    leaf_slots: int

    def weights(self, slots: Array) -> Array:
        return (-self.table[slots, 1] / self._stiffness(slots, self.evidence(slots)))[:, None]

    def evidence(self, slots: Array) -> Array:
        return self.sums[slots].astype(np.float64) ** 2

    def travel(self, slots: Array, evidence: Array, added: Array) -> Array:
        return 2 * added / (self._stiffness(slots, evidence) + self._stiffness(slots, evidence + added))

    def write(self, slots: Array, weights: Array, evidence: Array) -> None:
        stiffness, l1 = self._stiffness(slots, evidence), self.settings.l1
        z = -weights[:, 0] * stiffness
        self.table[slots] = np.column_stack(((np.clip(z, -l1, l1) - z) / stiffness, z, np.sqrt(evidence)))

    def _stiffness(self, slots: Array, evidence: Array) -> Array:
        alpha = np.where(slots < self.leaf_slots, self.settings.leaf_alpha, self.settings.alpha)
        return (self.settings.beta + np.sqrt(evidence)) / alpha + self.settings.l2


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
