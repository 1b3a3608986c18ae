"""Effects on the logit that are fitted apart from the members, and taken out of the rows that those learn.

The model is `logit = f(row) + effect`. Multiplying the weight of a row's non-clicks by `exp(effect)` takes
the effect out of the odds, just as down-sampling non-clicks puts one in. So every member and every target
encoding learns `f` alone from the reweighted rows. An `Offset` is such an effect that scoring adds back.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import KEY, NUMBER, Array, Rows
from ctr.schema import Schema

LARGEST_EFFECT = 10.0  # in logits, either way


class Offset(Protocol):
    """An effect that goes by one input column, and that scoring adds back."""

    @property
    def base_rate(self) -> float:
        """The click rate of the rows that the effect was taken out of."""

    def of(self, rows: Rows) -> Array:
        """Return each row's effect."""

    def column(self, schema: Schema) -> str:
        """Return the name of the input column that the effects go by."""

    def state(self) -> State: ...


def without_effect(rows: Rows, effect: Array, base_rate: float) -> Rows:
    """Return labelled rows reweighted as if each one's logit lacked its `effect`."""
    odds_ratio = np.exp(effect)
    mass = rows.labels + (1 - rows.labels) * odds_ratio
    # The divisor scales each row's weight to the information that it carries about `f`.
    weight = rows.weights * mass / (1 - base_rate + base_rate * odds_ratio)
    return replace(rows, label=(rows.labels / mass).astype(NUMBER), weight=weight.astype(NUMBER))


def with_effect(rows: Rows, effect: Array, base_rate: float) -> Rows:
    """Return rows as they were before `without_effect`."""
    divisors = (1 - base_rate + base_rate * np.exp(effect)) * (1 - base_rate + base_rate * np.exp(-effect))
    return without_effect(replace(rows, weight=rows.weights * divisors), -effect, base_rate)


def effects_by_key(known_keys: Array, effects: Array, keys: Array) -> Array:
    """Return the effect of each of `keys`, which is 0 unless it is among the ascending `known_keys`."""
    index = known_keys[:-1].searchsorted(keys)
    return np.where(known_keys[index] == keys, effects[index], 0.0)


def checked_effects(state: State, size: int) -> tuple[Array, float]:
    """Return the stored `effects`, of which there must be `size`, and their base rate."""
    effects = checked(state, "effects", np.float64, size)
    base_rate = checked(state, "base_rate", np.float64, 1).item()
    ensure(size and np.abs(effects).max() <= LARGEST_EFFECT and 0 < base_rate < 1, "an effect is impossible")
    return effects, base_rate


@dataclass(frozen=True)
class PeriodOffset:
    """How far each period of a timed log was from the click rate that is expected after it."""

    ends: Array  # (periods,) the last epoch second of each period, ascending
    effects: Array  # (periods,) float64
    base_rate: float

    def of(self, rows: Rows) -> Array:
        """Return each row's effect, which is 0 if it has no time or is later than the log."""
        if rows.time is None:
            return np.zeros(len(rows))
        return np.append(self.effects, 0.0)[self.ends.searchsorted(rows.time)]

    def column(self, schema: Schema) -> str:
        return str(schema.time)

    def state(self) -> State:
        return {"ends": self.ends, "effects": self.effects, "base_rate": np.array([self.base_rate])}


@dataclass(frozen=True)
class IdOffset:
    """In an export of counts with a row for each id, how far each id was from what a new one would score."""

    position: int  # of the ids in `Rows.keys`
    keys: Array  # (ids,) ascending
    effects: Array  # (ids,) float64
    base_rate: float

    def of(self, rows: Rows) -> Array:
        """Return each row's effect, which is 0 for a new id."""
        return effects_by_key(self.keys, self.effects, rows.keys[:, self.position])

    def column(self, schema: Schema) -> str:
        return schema.key_names[self.position]

    def state(self) -> State:
        scalars = {"position": np.array([self.position], np.int64), "base_rate": np.array([self.base_rate])}
        return {"keys": self.keys, "effects": self.effects} | scalars


def without_offsets(rows: Rows, offsets: Iterable[Offset]) -> Rows:
    """Return labelled rows reweighted as if each offset were 0 for all of them."""
    for offset in offsets:
        effect = offset.of(rows)
        rows = without_effect(rows, effect, offset.base_rate) if effect.any() else rows
    return rows


def offset_from_state(state: State, schema: Schema) -> PeriodOffset | IdOffset:
    """Rebuild an offset of either kind from its `state`."""
    if "ends" in state:
        ends = checked(state, "ends", np.float64, None)
        ensure(schema.time in schema.names("time"), "there are periods, but no times")
        return PeriodOffset(ends, *checked_effects(state, len(ends)))
    keys = checked(state, "keys", KEY, None)
    position = checked(state, "position", np.int64, 1).item()
    ensure(0 <= position < len(schema.names("category", "integer")), "the ids of an offset have no column")
    return IdOffset(position, keys, *checked_effects(state, len(keys)))
