"""Parameter mixing: one learner from copies that have each learned other rows.

Averaging the copies wastes all but one copy's worth of steps, and summing their changes diverges. So the
copies take longer steps (Juan et al. 2017), their evidence (squared gradients, or precision) is summed,
and each slot is judged alone. The evidence that a copy added to a slot tells what share of the way to
its optimum the copy has moved it: its reach. The summed changes are scaled by the reach that all the
evidence would have had in one learner, over the sum of the copies' reaches. That sums the changes of a
slot that hardly moved, and averages those of one that has settled.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctr.dataset.rows import NUMBER, Array, Batch
from ctr.members.base import Learner, aligned
from ctr.members.factors import FFM
from ctr.members.ftrl import FTRL
from ctr.members.probit import Probit

Change = dict[str, tuple[Array, Array]]
"""For each part of a state: the ascending slots that changed, and numbers that add up across copies."""

_EVIDENCE, _REACH, _MOVES = range(3)
_MOST_BOOST = 4  # beyond it, a copy's own noise costs more than its longer steps gain
# FFM's factors meet those of one field at a time, so far fewer of them mend the same error.
_FIELD_CROWD = 2.5


@dataclass(frozen=True)
class Mixer:
    """Mixes the copies of one learner."""

    copies: int
    crowd: float
    """The tokens of a row. All move to mend the same error, so each settles that much sooner than alone."""

    @staticmethod
    def fitting(batch: Batch, copies: int) -> "Mixer":
        """A mixer for rows like these."""
        return Mixer(copies, 1 + float(np.square(batch.value).sum(dtype=np.float64)) / len(batch))

    def copy(self, learner: Learner) -> Learner:
        """A learner that predicts the same, and takes longer steps."""
        twin, s, boost = _clone(learner), learner.settings, self._boost(learner)
        if isinstance(learner, FTRL):
            steps = {"alpha": s.alpha * boost, "leaf_alpha": s.leaf_alpha * boost}
            twin.settings = replace(s, l1=s.l1 / boost, l2=s.l2 / boost, **steps)
            for table in twin.state().values():
                table[:, 1] /= boost
        elif not isinstance(learner, Probit):
            twin.settings = replace(s, step=s.step * boost, linear_step=s.linear_step * boost)
        return twin

    def change(self, start: Learner, taught: Learner) -> Change:
        """What a `copy` of `start` has learned."""
        found = {}
        for (name, before), (_, after) in zip(self._parts(start), self._parts(taught), strict=True):
            slots = np.flatnonzero((before.table[:, 0] != after.table[:, 0]) | (before.sums != after.sums))
            evidence = before.evidence(slots)
            added = np.maximum(after.evidence(slots) - evidence, 0)
            moves = after.weights(slots) - before.weights(slots)
            numbers = np.empty((len(slots), _MOVES + moves.shape[1]), NUMBER)
            numbers[:, _EVIDENCE], numbers[:, _REACH] = added, after.reach(slots, evidence, added)
            numbers[:, _MOVES:] = moves
            found[name] = slots, numbers
        return found

    def mixed(self, start: Learner, total: Change) -> Learner:
        """A new learner: `start` after the sum of its copies' changes."""
        learner = _clone(start)
        for name, part in self._parts(learner):
            slots, sums = total[name]
            evidence, added = part.evidence(slots), sums[:, _EVIDENCE]
            gain = np.minimum(part.reach(slots, evidence, added) / sums[:, _REACH], 1 / self._boost(start))
            weights = part.weights(slots) + gain.astype(NUMBER)[:, None] * sums[:, _MOVES:]
            part.write(slots, weights, evidence + added)
        return learner

    def _boost(self, learner: Learner) -> int:
        """A probit's steps follow from its variances, and cannot be chosen."""
        return 1 if isinstance(learner, Probit) else min(self.copies, _MOST_BOOST)

    def _parts(self, learner: Learner) -> Iterator[tuple[str, "_Part"]]:
        s, intercept, crowd = learner.settings, learner.intercept, self.crowd
        if isinstance(learner, Probit):
            yield from ((name, _Belief(table, table[:, 1], crowd)) for name, table in learner.state().items())
            return
        linear = learner.tables["linear"]
        if isinstance(learner, FTRL):
            yield "intercept", _Proximal(intercept, intercept[:, 2], crowd, replace(s, l1=0, l2=0), 0)
            yield "linear", _Proximal(linear, linear[:, 2], crowd, s, learner.layout.leaf_slots)
            return
        for name, table in (("intercept", intercept), ("linear", linear)):
            yield name, _AdaGrad(table[:, :1], table[:, 1], crowd, s.linear_step)
        if isinstance(learner, FFM):
            crowd = _FIELD_CROWD * max(crowd / learner.layout.fields, 1)
        yield "factors", _AdaGrad(learner.tables["factors"], linear[:, 2], crowd, s.step)


def _clone(learner: Learner) -> Learner:
    """Unlike `deepcopy`, this keeps the tables on cache lines."""
    twin = copy.copy(learner)
    twin.intercept = learner.intercept.copy()
    twin.tables = {name: aligned(*table.shape) for name, table in learner.tables.items()}
    for name, table in learner.tables.items():
        twin.tables[name][...] = table
    return twin


@dataclass
class _Part(ABC):
    """Weights that share one measure of evidence a slot, which `sums` holds in some form."""

    table: Array
    sums: Array
    crowd: float

    def reach(self, slots: Array, evidence: Array, added: Array) -> Array:
        share = -np.expm1(-self.crowd * self.travel(slots, evidence, added))
        # A slot that moved with no gain in evidence has more than float32 can add to: it has settled.
        return np.where(added > 0, np.maximum(share, 1e-30), 1)

    @abstractmethod
    def weights(self, slots: Array) -> Array: ...

    @abstractmethod
    def evidence(self, slots: Array) -> Array: ...

    @abstractmethod
    def travel(self, slots: Array, evidence: Array, added: Array) -> Array:
        """The sum of step times curvature over the updates that added this evidence."""

    @abstractmethod
    def write(self, slots: Array, weights: Array, evidence: Array) -> None: ...


@dataclass
class _AdaGrad(_Part):
    """The weights or the factors of a factorization machine."""

    step: float

    def weights(self, slots: Array) -> Array:
        return self.table[slots]

    def evidence(self, slots: Array) -> Array:
        return self.sums[slots].astype(np.float64)

    def travel(self, slots: Array, evidence: Array, added: Array) -> Array:
        return 2 * self.step * added / (np.sqrt(1 + evidence + added) + np.sqrt(1 + evidence))

    def write(self, slots: Array, weights: Array, evidence: Array) -> None:
        self.table[slots], self.sums[slots] = weights, evidence


@dataclass
class _Proximal(_Part):
    """FTRL's (w, z, r). Weights mix as they are before L1, so that copies can lift one off zero together."""

    settings: Any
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


class _Belief(_Part):
    """The probit's mean and variance. Its evidence is precision."""

    def weights(self, slots: Array) -> Array:
        return self.table[slots, :1]

    def evidence(self, slots: Array) -> Array:
        return 1 / self.sums[slots].astype(np.float64)

    def travel(self, slots: Array, evidence: Array, added: Array) -> Array:
        return np.log1p(added / evidence)

    def write(self, slots: Array, weights: Array, evidence: Array) -> None:
        self.table[slots] = np.column_stack((weights, 1 / evidence))
