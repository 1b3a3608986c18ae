"""The effect of an ad's slot, and how rows are learned as if they had all been shown in the same one.

The model is `logit = f(row) + effect[slot]`. Weighing a row's two classes against each other by `exp(effect)`
takes that effect out of the odds, just as down-sampling puts one in. So every member, and every target
encoding, learns `f` alone from the reweighted rows, and needs to know nothing of slots.
"""

from dataclasses import dataclass, replace

import numpy as np

from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import KEY, NUMBER, Array, Rows

LARGEST_EFFECT = 10.0


@dataclass(frozen=True)
class PositionEffects:
    """In logits, against the slot of average effect. A slot that training never saw has none."""

    keys: Array  # (slots,) KEY, ascending
    effects: Array  # (slots,) float64
    base_rate: float

    def of(self, position: Array) -> Array:
        at = np.minimum(self.keys.searchsorted(position), len(self.keys) - 1)
        return np.where(self.keys[at] == position, self.effects[at], 0.0)

    def removed(self, rows: Rows) -> Rows:
        """Labelled rows as if shown in the average slot. Those that have no position already are."""
        if rows.position is None:
            return rows
        odds = np.exp(self.of(rows.position))
        share = rows.labels + (1 - rows.labels) * odds
        # With this scale, a row weighs as much as it tells about `f`.
        weight = rows.weights * share / (1 - self.base_rate + self.base_rate * odds)
        return replace(
            rows, label=(rows.labels / share).astype(NUMBER), weight=weight.astype(NUMBER), position=None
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
