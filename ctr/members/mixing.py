"""Parameter mixing: one learner from copies that have each learned other rows.

Averaging the copies wastes all but one copy's worth of steps, and summing their changes diverges. So the
copies take longer steps (Juan et al. 2017), their evidence (squared gradients, or precision) is summed,
and each slot is judged alone. The evidence that a copy added to a slot tells what share of the way to
its optimum the copy has moved it: its reach. The summed changes are scaled by the reach that all the
evidence would have had in one learner, over the sum of the copies' reaches. That sums the changes of a
slot that hardly moved, and averages those of one that has settled.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctr._core.state import State
from ctr.dataset.rows import NUMBER, Array, Batch

Change = dict[str, tuple[Array, Array]]
"""For each part of a state: the ascending rows that changed, and numbers that add up across copies."""

_EVIDENCE, _REACH, _MOVES = range(3)
_MOST_BOOST = 4  # beyond it, a copy's own noise costs more than its longer steps gain


@dataclass(frozen=True)
class Mixing:
    """How the copies of one member are mixed."""

    copies: int
    crowd: float
    """The tokens of a row. All move to mend the same error, so each settles that much sooner than alone."""

    @staticmethod
    def fitting(batch: Batch, copies: int) -> "Mixing":
        """For rows like these."""
        return Mixing(copies, 1 + float(np.square(batch.value).sum(dtype=np.float64)) / len(batch))

    @property
    def boost(self) -> int:
        """How many times as long the copies' steps are."""
        return min(self.copies, _MOST_BOOST)


def mean_change(before: State, after: State) -> Change:
    """For arrays whose copies are simply averaged: a count of one, then the moves."""
    moves = {name: (after[name] - array).ravel() for name, array in before.items()}
    return {name: (np.zeros(1, int), np.append(1.0, move)[None]) for name, move in moves.items()}


def take_mean_change(state: State, total: Change) -> None:
    """Move arrays by the sum of some `mean_change`s, over their count."""
    for name, array in state.items():
        (sums,) = total[name][1]
        array += (sums[1:] / sums[0]).reshape(array.shape).astype(array.dtype)


def sum_changes(changes: Sequence[Change]) -> Change:
    return {name: _sum([change[name] for change in changes]) for name in changes[0]}


def _sum(parts: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Sparse rows, added up."""
    met = np.zeros(max(own.max(initial=0) for own, _ in parts) + 1, bool)
    for own, _ in parts:
        met[own] = True
    index = np.flatnonzero(met)
    sums = np.zeros((len(index), parts[0][1].shape[1]), parts[0][1].dtype)
    for own, values in parts:
        sums[np.searchsorted(index, own)] += values
    return index, sums


@dataclass
class WeightGroup(ABC):
    """Weights that share one measure of evidence a slot, which `sums` holds in some form."""

    table: Array
    sums: Array
    crowd: float

    def change(self, after: "WeightGroup") -> tuple[Array, Array]:
        """The slots in which a copy differs, and for each its added evidence, its reach and its moves."""
        slots = np.flatnonzero((self.table[:, 0] != after.table[:, 0]) | (self.sums != after.sums))
        evidence = self.evidence(slots)
        added = np.maximum(after.evidence(slots) - evidence, 0)
        moves = after.weights(slots) - self.weights(slots)
        numbers = np.empty((len(slots), _MOVES + moves.shape[1]), NUMBER)
        numbers[:, _EVIDENCE], numbers[:, _REACH] = added, after.reach(slots, evidence, added)
        numbers[:, _MOVES:] = moves
        return slots, numbers

    def apply(self, slots: Array, sums: Array, boost: int) -> None:
        """Take over the sum of the copies' changes."""
        evidence, added = self.evidence(slots), sums[:, _EVIDENCE]
        gain = np.minimum(self.reach(slots, evidence, added) / sums[:, _REACH], 1 / boost)
        weights = self.weights(slots) + gain.astype(NUMBER)[:, None] * sums[:, _MOVES:]
        self.write(slots, weights, evidence + added)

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
        """The sum of step times hessian over the updates that added this evidence."""

    @abstractmethod
    def write(self, slots: Array, weights: Array, evidence: Array) -> None: ...
