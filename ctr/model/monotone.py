"""The effect of a number that the score must never fall with, or never rise with.

The members do not see such a number. Its whole effect is one curve, an offset as in `ctr.model.offsets`. So
nothing that the members learn, in training or in a stream, and no rounding of them can break the order.
"""

from dataclasses import dataclass

import numpy as np

from ctr._core.state import State, checked, ensure, part
from ctr.dataset.rows import Array, Rows
from ctr.model.offsets import checked_effects
from ctr.schema import Schema


@dataclass(frozen=True)
class MonotoneCurve:
    """A piecewise linear effect on the logit, which is level beyond its first and last knots."""

    position: int  # of the number in `Rows.numbers`
    knots: Array  # (knots,) ascending values of the number
    effects: Array  # (knots + 1,) float64: the effect at each knot, and last that of a missing value
    base_rate: float

    def of(self, rows: Rows) -> Array:
        values = rows.numbers[:, self.position]
        return np.where(np.isnan(values), self.effects[-1], np.interp(values, self.knots, self.effects[:-1]))

    def column(self, schema: Schema) -> str:
        return schema.number_names[self.position]

    def state(self) -> State:
        return {"knots": self.knots, "effects": self.effects, "base_rate": np.array([self.base_rate])}


def curves_from_state(state: State, schema: Schema) -> tuple[MonotoneCurve, ...]:
    """Rebuild the curve of each of `Schema.monotone`. `state` has each under its number."""
    curves = []
    for number, (name, sign) in enumerate(schema.monotone):
        stored = part(state, str(number))
        knots = checked(stored, "knots", np.float64, None)
        effects, base_rate = checked_effects(stored, len(knots) + 1)
        is_in_order = len(knots) and (np.diff(knots) > 0).all() and (sign * np.diff(effects[:-1]) >= 0).all()
        ensure(is_in_order, "a monotone curve is out of order")
        curves.append(MonotoneCurve(schema.number_names.index(name), knots, effects, base_rate))
    return tuple(curves)
