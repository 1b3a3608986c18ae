"""What the online learners over tokens share: tables with one row a slot."""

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
    """A model whose state is a few tables with one row a slot, and a row for the intercept."""

    takes_crosses: ClassVar[bool]
    starts_at_zero = False
    scored_columns: ClassVar[int] = 1
    """How many columns of the first table `predict` reads."""
    scored_factors: ClassVar[str | None] = None
    """The other table that it reads, if any."""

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
        """The float32 columns of each table. The first of the first is the linear weight."""

    @abstractmethod
    def _new_intercept(self) -> Array: ...

    @abstractmethod
    def _parts(self, crowd: float) -> Iterator[tuple[str, WeightGroup]]:
        """Views of the state, as they are mixed."""

    def _lengthen_steps(self, boost: int) -> None:
        """Take steps this many times as long from now on, and predict as before."""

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
        """Learn from the rows, for a caller that has no use for their logits."""
        self.learn(batch)

    def slot_weights(self) -> Array:
        return self.scored_weights()[:, 0]

    def scored_weights(self) -> Array:
        """The columns of the first table that `predict` reads."""
        return next(iter(self.tables.values()))[:, : self.scored_columns]

    def state(self) -> State:
        return {"intercept": self.intercept, **self.tables}

    @classmethod
    def from_state(cls, settings: Any, layout: Layout, seed: int, state: State) -> Self:
        """It takes over the stored tables, which may lie in a mapped file."""
        widths = cls.widths(settings, layout)
        tables = {name: checked(state, name, NUMBER, layout.slots, width) for name, width in widths.items()}
        learner = cls(settings, replace(layout, slots=0), seed)
        restore({name: array for name, array in learner.state().items() if name not in tables}, state)
        learner.layout, learner.tables = layout, {name: as_aligned(table) for name, table in tables.items()}
        return learner

    def scoring_state(self) -> State:
        """The live arrays that `predict` reads, besides the tables."""
        return {"intercept": self.intercept}

    def copy(self) -> Self:
        """Unlike `deepcopy`, this keeps the tables on cache lines."""
        twin = copy.copy(self)
        twin.intercept = self.intercept.copy()
        twin.tables = {name: aligned_copy(table) for name, table in self.tables.items()}
        return twin

    def local_copy(self, mixing: Mixing) -> Self:
        twin = self.copy()
        twin._lengthen_steps(self._boost(mixing))
        return twin

    def change(self, learned: Self, mixing: Mixing) -> Change:
        after = dict(learned._parts(mixing.crowd))
        return {name: before.change(after[name]) for name, before in self._parts(mixing.crowd)}

    def merged(self, total: Change, mixing: Mixing) -> Self:
        learner = self.copy()
        for name, part in learner._parts(mixing.crowd):
            part.apply(*total[name], self._boost(mixing))
        return learner

    def _boost(self, mixing: Mixing) -> int:
        return mixing.boost


class RowByRowLearner(Learner):
    """One whose kernel updates the tables after every row."""

    @abstractmethod
    def _run(self, batch: Batch, label: Array, weight: Array, logits: Array) -> None:
        """Score each row and, unless `label` is empty, learn from it."""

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
    return -(-count // unit) * unit
