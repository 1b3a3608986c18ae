"""What every online learner offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctr._core.state import State, restore
from ctr.dataset.rows import NUMBER, Array, Batch
from ctr.errors import CTRError

_CACHE_LINE = 64
_NOTHING = np.empty(0, NUMBER)


@dataclass(frozen=True)
class Layout:
    """The tokens that a learner will be given. Kernels trust every batch to stay inside it."""

    slots: int
    fields: int = 1
    leaf_slots: int = 0
    """The first slots are leaves, which may learn at a rate of their own."""
    base_logit: float = 0.0
    """The prediction before anything is learned."""


class Learner(ABC):
    """A model whose state is a few tables with one row a slot, and a row for the intercept."""

    starts_at_zero = False

    def __init__(self, settings: Any, layout: Layout, seed: int = 0) -> None:
        self.settings = settings
        self.layout = layout
        self.seed = seed
        self.intercept = self._new_intercept()
        widths = self.widths(settings, layout)
        self.tables = {name: aligned(layout.slots, width) for name, width in widths.items()}
        if not self.starts_at_zero:
            self.reset(np.arange(layout.slots))

    @staticmethod
    @abstractmethod
    def widths(settings: Any, layout: Layout) -> dict[str, int]:
        """The float32 columns of each table."""

    @abstractmethod
    def reset(self, slots: Array) -> None:
        """Forget these slots, so that other ids can take them."""

    @abstractmethod
    def fade(self, keep: float) -> None:
        """Keep this share of the evidence behind each weight, so that new rows move it further."""

    @abstractmethod
    def _new_intercept(self) -> Array: ...

    @abstractmethod
    def _run(self, batch: Batch, label: Array, weight: Array, logits: Array) -> None:
        """Score each row and, unless `label` is empty, learn from it."""

    @property
    def weights(self) -> Array:
        """Each slot's linear weight: the first column of the first table."""
        return next(iter(self.tables.values()))[:, 0]

    def predict(self, batch: Batch) -> Array:
        """One float64 logit a row. Changes nothing."""
        logits = np.empty(len(batch))
        self._run(batch, _NOTHING, _NOTHING, logits)
        return logits

    def learn(self, batch: Batch) -> Array:
        """Learn from each row in turn, and return the logits from before each update."""
        assert batch.label is not None
        logits = np.empty(len(batch))
        weight = np.ones(len(batch), NUMBER) if batch.weight is None else batch.weight
        self._run(batch, batch.label, weight, logits)
        if not np.isfinite(logits).all():
            raise DivergedError(f"{type(self).__name__} diverged; lower its step size")
        return logits

    def state(self) -> State:
        """The live arrays, by name."""
        return {"intercept": self.intercept, **self.tables}

    def load(self, state: State) -> None:
        """Take over the state of a learner with the same settings and layout."""
        restore(self.state(), state)


class DivergedError(CTRError):
    """A learner's weights are no longer finite."""


def aligned(rows: int, width: int) -> Array:
    """A zeroed table that starts on a cache line, so that no vector load straddles two."""
    size = rows * width * NUMBER().itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(NUMBER).reshape(rows, width)
