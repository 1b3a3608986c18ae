"""The base classes of the online learners, which keep their weights in tables with a row for each slot."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from ctr._core.checking import between
from ctr._core.memory import aligned, aligned_copy, as_aligned
from ctr._core.state import State, checked, restore
from ctr.dataset.rows import NUMBER, Array, Batch
from ctr.members.member import DivergedError, Inputs, Layout, Member, MemberSettings
from ctr.members.mixing import Change, Mixing, WeightGroup
from ctr.members.tuning import Changes, Dimension, OnlineTuning, Search

INPUTS = Dimension("inputs", choices=("raw", "both"))
_NOTHING = np.empty(0, NUMBER)


@dataclass(frozen=True)
class LearnerSettings(MemberSettings):
    """The settings that all the built-in online learners have.

    Attributes:
        kind: The name under which the member's class is registered.
        inputs: The tokens that it takes: those of the columns ("raw"), the trees' leaves, or both.
        epochs: The number of passes over the training rows.

    Raises:
        SettingError: If a setting is out of range.
    """

    inputs: Literal["raw", "leaves", "both"] = "both"
    epochs: int = between(1, 1, 10_000)


class LearnerTuning(OnlineTuning):
    """The tuning of a learner, which may take raw tokens, leaves or both."""

    def search(self, search: Search) -> None:
        super().search(search)
        if INPUTS in self.search_space:
            search.try_changes({"inputs": "raw" if search.best.inputs == "both" else "both"})

    def without_leaves(self, settings: Any, searched: bool) -> Changes:
        return {"inputs": "raw"}


class Learner(Member):
    """An online member whose state is an intercept, and a few tables with a row for each slot.

    Attributes:
        takes_crosses: Whether its raw tokens include those of the crosses.
        starts_at_zero: Whether new tables are all zeros. If not, `reset` fills them.
        scored_columns: How many columns of the first table `predict` reads.
        scored_factors: The name of the table of embeddings that `predict` reads, if there is one.
        intercept: The intercept and its optimiser state, as a table of one row.
        tables: The tables by name. Each is aligned to a cache line.
    """

    takes_crosses: ClassVar[bool]
    starts_at_zero = False
    scored_columns: ClassVar[int] = 1
    scored_factors: ClassVar[str | None] = None

    def __init__(self, settings: Any, layout: Layout, seed: int = 0) -> None:
        super().__init__(settings, layout, seed)
        self.intercept = self._new_intercept()
        widths = self.widths(settings, layout)
        self.tables = {name: aligned((layout.slots, width)) for name, width in widths.items()}
        if not self.starts_at_zero:
            self.reset(np.arange(layout.slots))

    @classmethod
    @abstractmethod
    def widths(cls, settings: Any, layout: Layout) -> dict[str, int]:
        """Return the number of float32 columns of each table. The first table starts with the weight."""

    @abstractmethod
    def _new_intercept(self) -> Array:
        """Return the intercept's row as it is before anything is learned."""

    @abstractmethod
    def _weight_groups(self, tokens_per_row: float) -> Iterator[tuple[str, WeightGroup]]:
        """Yield named views of the state, one for each group of weights that is mixed as a unit."""

    def _lengthen_steps(self, factor: int) -> None:
        """Multiply the step sizes by `factor`, without changing the current predictions."""

    @classmethod
    def inputs(cls, settings: Any) -> Inputs:
        raw = settings.inputs != "leaves"
        return Inputs(tokens=raw, crosses=raw and cls.takes_crosses, leaves=settings.inputs != "raw")

    @classmethod
    def slot_bytes(cls, settings: Any, layout: Layout) -> int:
        return sum(cls.widths(settings, layout).values()) * NUMBER().itemsize

    @abstractmethod
    def learn(self, batch: Batch) -> Array:
        """Learn from each row in turn, and return the logit that each had before its update."""

    def update(self, batch: Batch) -> None:
        """Learn as `learn` does, but return no logits, which lets a subclass skip computing them."""
        self.learn(batch)

    def slot_weights(self) -> Array:
        """Return each slot's linear weight."""
        return self.scored_weights()[:, 0]

    def scored_weights(self) -> Array:
        """Return the columns of the first table that `predict` reads."""
        return next(iter(self.tables.values()))[:, : self.scored_columns]

    def state(self) -> State:
        return {"intercept": self.intercept, **self.tables}

    @classmethod
    def from_state(cls, settings: Any, layout: Layout, seed: int, state: State) -> Self:
        """Restore a learner. Aligned tables are not copied, so they can stay in a memory-mapped file."""
        widths = cls.widths(settings, layout)
        tables = {name: checked(state, name, NUMBER, layout.slots, width) for name, width in widths.items()}
        learner = cls(settings, replace(layout, slots=0), seed)
        restore({name: array for name, array in learner.state().items() if name not in tables}, state)
        learner.layout = layout
        learner.tables = {name: as_aligned(table) for name, table in tables.items()}
        return learner

    def scoring_state(self) -> State:
        """Return the arrays besides the tables that `predict` reads: the arrays themselves, not copies."""
        return {"intercept": self.intercept}

    def copy(self) -> Self:
        """Return an independent copy. Unlike `deepcopy`, this keeps the tables aligned to cache lines."""
        learner = copy.copy(self)
        learner.intercept = self.intercept.copy()
        learner.tables = {name: aligned_copy(table) for name, table in self.tables.items()}
        return learner

    def local_copy(self, mixing: Mixing) -> Self:
        """Return a copy that predicts the same but takes longer steps, to learn from one shard."""
        learner = self.copy()
        learner._lengthen_steps(self._step_factor(mixing))
        return learner

    def change(self, learned: Self, mixing: Mixing) -> Change:
        """Return what `learned`, a `local_copy` of this learner, has learned."""
        before = dict(self._weight_groups(mixing.tokens_per_row))
        after = dict(learned._weight_groups(mixing.tokens_per_row))
        return {name: group.change(after[name]) for name, group in before.items()}

    def merged(self, total: Change, mixing: Mixing) -> Self:
        """Return a new learner: this one after `total`, the sum of its copies' changes."""
        learner = self.copy()
        for name, group in learner._weight_groups(mixing.tokens_per_row):
            group.apply(*total[name], self._step_factor(mixing))
        return learner

    def _step_factor(self, mixing: Mixing) -> int:
        """Return the factor by which a `local_copy` lengthens its steps."""
        return mixing.step_factor


class RowByRowLearner(Learner):
    """A learner with one kernel that both scores and learns, updating the tables after every row."""

    @abstractmethod
    def _run(self, batch: Batch, label: Array, weight: Array, logits: Array) -> None:
        """Write each row's logit to `logits` and then, unless `label` is empty, learn from the row."""

    def predict(self, batch: Batch) -> Array:
        logits = np.empty(len(batch))
        self._run(batch, _NOTHING, _NOTHING, logits)
        return logits

    def learn(self, batch: Batch) -> Array:
        assert batch.label is not None
        logits = np.empty(len(batch))
        self._run(batch, batch.label, batch.weights, logits)
        if not np.isfinite(logits).all():
            raise DivergedError(f"{type(self).__name__} diverged; lower its step size")
        return logits


def round_up(count: int, unit: int) -> int:
    """Round `count` up to a multiple of `unit`."""
    return -(-count // unit) * unit
