"""Removes position bias: rows are learned as if every ad had been shown in the same position (its "slot").

The model is `logit = f(row) + effect[position]`. Multiplying the weight of a row's non-clicks by
`exp(effect)` takes the effect out of the odds, just as down-sampling non-clicks puts one in. So every member
and every target encoding learns `f` alone from the reweighted rows, and needs to know nothing of positions.
"""

from dataclasses import dataclass, replace

import numpy as np

from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import KEY, NUMBER, Array, Rows

LARGEST_EFFECT = 10.0  # in logits, either way


@dataclass(frozen=True)
class PositionEffects:
    """The effect of each position on the logit, relative to a position of average effect."""

    keys: Array  # (positions,) the hashed values of the position column, ascending
    effects: Array  # (positions,) float64
    base_rate: float

    def of(self, position: Array) -> Array:
        """Return the effect of each position key, which is 0 for one that training never saw."""
        index = np.minimum(self.keys.searchsorted(position), len(self.keys) - 1)
        return np.where(self.keys[index] == position, self.effects[index], 0.0)

    def debiased(self, rows: Rows) -> Rows:
        """Return labelled rows reweighted as if they had been shown in the average position.

        Rows that carry no positions are returned as they are.
        """
        if rows.position is None:
            return rows
        odds_ratio = np.exp(self.of(rows.position))
        mass = rows.labels + (1 - rows.labels) * odds_ratio
        # The divisor scales each row's weight to the information that it carries about `f`.
        weight = rows.weights * mass / (1 - self.base_rate + self.base_rate * odds_ratio)
        return replace(
            rows, label=(rows.labels / mass).astype(NUMBER), weight=weight.astype(NUMBER), position=None
        )

    def state(self) -> State:
        return {"keys": self.keys, "effects": self.effects, "base_rate": np.array([self.base_rate])}

    @staticmethod
    def from_state(state: State) -> "PositionEffects":
        keys = checked(state, "keys", KEY, None)
        effects = checked(state, "effects", np.float64, len(keys))
        base_rate = checked(state, "base_rate", np.float64, 1).item()
        possible = len(keys) and np.abs(effects).max() <= LARGEST_EFFECT and 0 < base_rate < 1
        ensure(possible, "the effects of positions are impossible")
        return PositionEffects(keys, effects, base_rate)
