"""Removes position bias: rows are learned as if every ad had been shown in the same position (its "slot").

The effect of a position is taken out of the rows as `ctr.model.offsets` describes, and is never added back.
"""

from dataclasses import dataclass, replace

import numpy as np

from ctr._core.state import State, checked
from ctr.dataset.rows import KEY, Array, Rows
from ctr.model.offsets import checked_effects, effects_by_key, without_effect


@dataclass(frozen=True)
class PositionEffects:
    """The effect of each position on the logit, relative to a position of average effect."""

    keys: Array  # (positions,) the hashed values of the position column, ascending
    effects: Array  # (positions,) float64
    base_rate: float

    def of(self, position: Array) -> Array:
        """Return the effect of each position key, which is 0 for one that training never saw."""
        return effects_by_key(self.keys, self.effects, position)

    def debiased(self, rows: Rows) -> Rows:
        """Return labelled rows reweighted as if they had been shown in the average position.

        Rows that carry no positions are returned as they are.
        """
        if rows.position is None:
            return rows
        return replace(without_effect(rows, self.of(rows.position), self.base_rate), position=None)

    def state(self) -> State:
        return {"keys": self.keys, "effects": self.effects, "base_rate": np.array([self.base_rate])}

    @staticmethod
    def from_state(state: State) -> "PositionEffects":
        keys = checked(state, "keys", KEY, None)
        return PositionEffects(keys, *checked_effects(state, len(keys)))
