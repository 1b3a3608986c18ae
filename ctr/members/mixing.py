"""Parameter mixing: merges copies of a learner that have each learned from a different shard of the rows.

Averaging the copies wastes all but one copy's worth of steps, and summing their changes diverges. So the
copies take longer steps (Juan et al. 2017), and each slot gets its own compromise between the two.

A slot's *evidence* is its sum of squared gradients, or its precision. From the evidence that a copy added,
we estimate its *progress*: the share of the way to the slot's optimum that it has covered. The copies'
evidence is summed. Their summed changes are multiplied by the progress that a single learner would have
made with all that evidence, divided by the sum of the copies' progress. In effect, the changes are summed
for a slot that has hardly moved, and averaged for one that has converged.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctr._core.state import State
from ctr.dataset.rows import NUMBER, Array, Batch

Change = dict[str, tuple[Array, Array]]
"""For each part of a state: the sorted indices of the rows that changed, and a row of numbers for each.

The numbers of several copies can be added up.
"""

# The columns of a `WeightGroup`'s change. The weights' moves take all the columns from `_MOVES` on.
_EVIDENCE, _PROGRESS, _MOVES = range(3)
# With still longer steps, a copy's noise costs more than the steps gain.
_MOST_STEP_FACTOR = 4


@dataclass(frozen=True)
class Mixing:
    """How the copies of one member are mixed.

    Attributes:
        copies: The number of copies.
        tokens_per_row: The mean sum of a row's squared token values, plus 1 for the intercept. All of a
            row's weights move to correct the same error, so each converges this much sooner than alone.
    """

    copies: int
    tokens_per_row: float

    @staticmethod
    def for_batch(batch: Batch, copies: int) -> "Mixing":
        """Return the mixing of this many copies that learn from rows like those of `batch`."""
        return Mixing(copies, 1 + float(np.square(batch.value).sum(dtype=np.float64)) / len(batch))

    @property
    def step_factor(self) -> int:
        """The factor by which the copies' step sizes are multiplied."""
        return min(self.copies, _MOST_STEP_FACTOR)


def mean_change(before: State, after: State) -> Change:
    """Return the change of arrays whose copies are simply averaged.

    Each array's change is a single row: a 1, which counts the copies when summed, and then the differences.
    """
    moves = {name: (after[name] - array).ravel() for name, array in before.items()}
    return {name: (np.zeros(1, int), np.append(1.0, move)[None]) for name, move in moves.items()}


def apply_mean_change(state: State, total: Change) -> None:
    """Add the copies' mean difference to each array, in place. `total` is the sum of their `mean_change`s."""
    for name, array in state.items():
        _, (sums,) = total[name]
        copies, moves = sums[0], sums[1:]
        array += (moves / copies).reshape(array.shape).astype(array.dtype)


def sum_changes(changes: Sequence[Change]) -> Change:
    """Add up the changes of several copies."""
    return {name: _sum_sparse_rows([change[name] for change in changes]) for name in changes[0]}


def _sum_sparse_rows(parts: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Add up sparse tables, each given as (row indices, values), and return the sum in the same form."""
    is_present = np.zeros(max(rows.max(initial=0) for rows, _ in parts) + 1, bool)
    for rows, _ in parts:
        is_present[rows] = True
    all_rows = np.flatnonzero(is_present)
    _, first_values = parts[0]
    sums = np.zeros((len(all_rows), first_values.shape[1]), first_values.dtype)
    for rows, values in parts:
        sums[np.searchsorted(all_rows, rows)] += values
    return all_rows, sums


@dataclass
class WeightGroup(ABC):
    """A view of some of a learner's weights, with one measure of evidence for each slot.

    Attributes:
        table: The weights, with a row for each slot.
        sums: Each slot's evidence, in the form in which the learner stores it.
        tokens_per_row: How many of a row's tokens move to correct the same error; see `Mixing`.
    """

    table: Array
    sums: Array
    tokens_per_row: float

    def change(self, after: "WeightGroup") -> tuple[Array, Array]:
        """Return the slots in which a copy differs, and for each its added evidence, progress and moves."""
        slots = np.flatnonzero((self.table[:, 0] != after.table[:, 0]) | (self.sums != after.sums))
        evidence = self.evidence(slots)
        added = np.maximum(after.evidence(slots) - evidence, 0)
        moves = after.weights(slots) - self.weights(slots)
        numbers = np.empty((len(slots), _MOVES + moves.shape[1]), NUMBER)
        numbers[:, _EVIDENCE] = added
        numbers[:, _PROGRESS] = after.progress(slots, evidence, added)
        numbers[:, _MOVES:] = moves
        return slots, numbers

    def apply(self, slots: Array, sums: Array, step_factor: int) -> None:
        """Update the weights and their evidence in place, given the sum of the copies' changes."""
        evidence = self.evidence(slots)
        added = sums[:, _EVIDENCE]
        gain = np.minimum(self.progress(slots, evidence, added) / sums[:, _PROGRESS], 1 / step_factor)
        weights = self.weights(slots) + gain.astype(NUMBER)[:, None] * sums[:, _MOVES:]
        self.write(slots, weights, evidence + added)

    def progress(self, slots: Array, evidence: Array, added: Array) -> Array:
        """Return the share of the way to its optimum that each slot covers as its evidence grows."""
        share = -np.expm1(-self.tokens_per_row * self.summed_steps(slots, evidence, added))
        # If a slot moved but gained no evidence, its sum is too large for float32 to add to. It has
        # converged.
        return np.where(added > 0, np.maximum(share, 1e-30), 1)

    @abstractmethod
    def weights(self, slots: Array) -> Array:
        """Return the weights of these slots, of shape (slots, weights of a slot)."""

    @abstractmethod
    def evidence(self, slots: Array) -> Array:
        """Return the evidence of these slots, as float64."""

    @abstractmethod
    def summed_steps(self, slots: Array, evidence: Array, added: Array) -> Array:
        """Return the sum of learning rate times Hessian over the updates that add `added` to `evidence`."""

    @abstractmethod
    def write(self, slots: Array, weights: Array, evidence: Array) -> None:
        """Store new weights and evidence for these slots."""
