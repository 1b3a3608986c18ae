"""FTRL-Proximal logistic regression (McMahan et al. 2013, algorithm 1).

Legend:
    t   a token's index in the batch
    w   a slot's weight
    g   the gradient of the row's loss with respect to w
    z   the slot's sum of gradients, adjusted for the changes in its learning rate
    r   the square root of the slot's sum of squared gradients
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
_AHEAD = 48  # how many tokens ahead to prefetch
# `alpha` for one pass with no search and no leaf tokens, without which FTRL needs larger steps.
_ALPHA_WITHOUT_LEAVES = 0.08


@dataclass(frozen=True)
class FTRLSettings(LearnerSettings):
    """The settings of an `ftrl` member.

    Attributes:
        kind, inputs, epochs: See `LearnerSettings`.
        alpha: The step size. A weight's learning rate is alpha / (beta + the square root of its sum of
            squared gradients).
        leaf_alpha: The step size of leaf tokens, in place of `alpha`.
        beta: The smoothing term of the learning rate, which limits a weight's first steps.
        l1: The L1 penalty, relative to the summed loss. It holds weights at exactly zero.
        l2: The L2 penalty, relative to the summed loss.
        per_coordinate: Whether each weight has its own sum of squared gradients. If not, all use the
            intercept's, and so follow one schedule.

    Raises:
        SettingError: If a setting is out of range.
    """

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
        alpha = {} if searched else {"alpha": _ALPHA_WITHOUT_LEAVES / settings.epochs**0.5}
        return super().without_leaves(settings, searched) | alpha


@register_member
class FTRL(RowByRowLearner):
    """Logistic regression with a learning rate for each weight, and L1 and L2 penalties."""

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
        """Return an exact explainer: a column's part is its weighted sum, less the mean of that sum."""
        return linear_explainer(self.slot_weights(), self.layout.base_logit + self.intercept[0, _W], usual)

    def sparsity(self) -> tuple[int, int]:
        """Return how many weights have had a gradient, and how many of those are exactly zero."""
        touched = self.tables["linear"][:, _R] > 0
        return int(touched.sum()), int((touched & (self.slot_weights() == 0)).sum())

    def reset(self, slots: Array) -> None:
        self.tables["linear"][slots] = 0

    def decay(self, keep: float) -> None:
        table = self.tables["linear"]
        leaf_slots = self.layout.leaf_slots
        for rows, alpha in (
            (table[:leaf_slots], self.settings.leaf_alpha),
            (table[leaf_slots:], self.settings.alpha),
            (self.intercept, self.settings.alpha),
        ):
            lost = rows[:, _R] * NUMBER(1 - math.sqrt(keep))
            rows[:, _R] -= lost
            rows[:, _Z] += lost * rows[:, _W] / NUMBER(alpha)  # so that z and r still give the same w

    def _lengthen_steps(self, factor: int) -> None:
        settings = self.settings
        self.settings = replace(
            settings,
            alpha=settings.alpha * factor,
            leaf_alpha=settings.leaf_alpha * factor,
            l1=settings.l1 / factor,
            l2=settings.l2 / factor,
        )
        for table in self.state().values():
            table[:, _Z] /= factor

    def _weight_groups(self, tokens_per_row: float) -> Iterator[tuple[str, WeightGroup]]:
        unpenalised = replace(self.settings, l1=0, l2=0)
        yield "intercept", _Proximal(self.intercept, self.intercept[:, _R], tokens_per_row, unpenalised, 0)
        table = self.tables["linear"]
        yield "linear", _Proximal(table, table[:, _R], tokens_per_row, self.settings, self.layout.leaf_slots)

    def _new_intercept(self) -> Array:
        return np.zeros((1, 3), NUMBER)

    def _run(self, batch: Batch, label: Array, weight: Array, logits: Array) -> None:
        settings = self.settings
        rates = (1 / settings.alpha, 1 / settings.leaf_alpha, settings.beta, settings.l1, settings.l2)
        _pass(
            batch.offsets, batch.slot, batch.value, label, weight, self.tables["linear"], self.intercept,
            self.layout.base_logit, self.layout.leaf_slots, rates, settings.per_coordinate, logits,
        )  # fmt: skip


@dataclass
class _Proximal(WeightGroup):
    """The rule for mixing FTRL's (w, z, r).

    It mixes the weights from before the L1 threshold, so that the copies together can move a weight away
    from zero even if none of them did alone.
    """

    settings: FTRLSettings
    leaf_slots: int

    def weights(self, slots: Array) -> Array:
        return (-self.table[slots, _Z] / self._inverse_learning_rate(slots, self.evidence(slots)))[:, None]

    def evidence(self, slots: Array) -> Array:
        return self.sums[slots].astype(np.float64) ** 2

    def summed_steps(self, slots: Array, evidence: Array, added: Array) -> Array:
        before = self._inverse_learning_rate(slots, evidence)
        after = self._inverse_learning_rate(slots, evidence + added)
        return 2 * added / (before + after)

    def write(self, slots: Array, weights: Array, evidence: Array) -> None:
        inverse_rate = self._inverse_learning_rate(slots, evidence)
        z = -weights[:, 0] * inverse_rate
        w = (np.clip(z, -self.settings.l1, self.settings.l1) - z) / inverse_rate
        self.table[slots] = np.column_stack((w, z, np.sqrt(evidence)))

    def _inverse_learning_rate(self, slots: Array, evidence: Array) -> Array:
        alpha = np.where(slots < self.leaf_slots, self.settings.leaf_alpha, self.settings.alpha)
        return (self.settings.beta + np.sqrt(evidence)) / alpha + self.settings.l2


@inline
def _update(
    table: Array, slot: int, g: float, r: float, inverse_alpha: float, beta: float, l1: float, l2: float
) -> None:
    """Update one slot, given its gradient and its new r."""
    z = table[slot, _Z] + g - (r - table[slot, _R]) * inverse_alpha * table[slot, _W]
    table[slot, _Z] = z
    table[slot, _R] = r
    table[slot, _W] = (min(max(z, -l1), l1) - z) / ((beta + r) * inverse_alpha + l2)


@fast_kernel
def _pass(
    offsets: Array, slot: Array, value: Array, label: Array, weight: Array, table: Array, intercept: Array,
    base: float, leaf_slots: int, rates: tuple[float, ...], per_coordinate: bool, logits: Array,
) -> None:  # fmt: skip
    """Write each row's logit to `logits` and then, unless `label` is empty, learn from the row."""
    inverse_alpha, inverse_leaf_alpha = NUMBER(rates[0]), NUMBER(rates[1])
    beta, l1, l2 = NUMBER(rates[2]), NUMBER(rates[3]), NUMBER(rates[4])
    no_penalty = NUMBER(0)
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
        intercept_r = math.sqrt(intercept[0, _R] * intercept[0, _R] + error * error)
        _update(intercept, 0, error, intercept_r, inverse_alpha, beta, no_penalty, no_penalty)
        for t in range(first, end):
            token_slot = np.uint32(slot[t])
            g = error * value[t]
            old_r = table[token_slot, _R]
            r = math.sqrt(old_r * old_r + g * g) if per_coordinate else intercept_r
            token_inverse_alpha = inverse_leaf_alpha if token_slot < leaf_slots else inverse_alpha
            _update(table, token_slot, g, r, token_inverse_alpha, beta, l1, l2)
