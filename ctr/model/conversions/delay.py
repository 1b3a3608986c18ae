"""How long conversions take, and how much a row that has not converted yet counts as a negative.

A row's *ripeness* F is the chance that its conversion, if it has one, has come by now. If the row converts
with chance p, it shows as a positive with chance p F (Chapelle 2014). The gradient of that likelihood is the
gradient of the usual log loss, with each negative weighted by

    F (1 - p) / (1 - p F)

So labels stay 0 and 1, and whatever takes weights learns p. The weight is close to F unless p is large, and
a rough estimate of p will do.
"""

from dataclasses import dataclass, replace

import numpy as np

from ctr._core.durations import moment
from ctr._core.state import State, checked, ensure, nest, part
from ctr.dataset.order import uniform
from ctr.dataset.rows import KEY, NUMBER, Array, Rows
from ctr.errors import DataError
from ctr.features.bins import edges_state, find_bins, load_edges
from ctr.schema import Schema

# A gap is odd if it is this many times as long as the log before it, and longer than a usual horizon.
_LONGEST_GAP = 3
_LEAST_ODD_GAP = 90 * 86_400
_LEAST_RIPENESS = 1e-4  # so that no row has a weight of 0, which would leave it out of every count
_SALT = 0xDE1A
LONG_AGO = -1e18
"""A time before all others. It is finite, as every stored time must be."""


@dataclass(frozen=True)
class IdLevels:
    """Divides rows by the commonest ids of a column of `Rows.keys`. All other ids share the last level."""

    position: int
    ids: Array
    """Ascending."""

    def __len__(self) -> int:
        return len(self.ids) + 1

    def of(self, rows: Rows) -> Array:
        keys = rows.keys[:, self.position]
        level = self.ids[:-1].searchsorted(keys)
        return np.where(self.ids[level] == keys, level, len(self.ids))

    def name(self, schema: Schema) -> str:
        return schema.key_names[self.position]

    def state(self) -> State:
        return {"position": np.array([self.position], np.int64), "ids": self.ids}


@dataclass(frozen=True)
class NumberLevels:
    """Divides rows by the bins of a column of `Rows.numbers`. The first level is for missing values."""

    position: int
    edges: Array
    """Shape (1, edges), as `fit_edges` returns them."""

    def __len__(self) -> int:
        return self.edges.size + 2

    def of(self, rows: Rows) -> Array:
        return find_bins(rows.numbers[:, [self.position]], self.edges)[:, 0].astype(np.int64)

    def name(self, schema: Schema) -> str:
        return schema.number_names[self.position]

    def state(self) -> State:
        return {"position": np.array([self.position], np.int64)} | edges_state(self.edges)


Levels = IdLevels | NumberLevels


@dataclass(frozen=True)
class ConversionDelay:
    """The distribution of the time from a row to its conversion, as a curve for each kind of row.

    Attributes:
        knots: Delays in seconds, ascending from 0. The last is the longest that the log showed.
        curves: Shape (curves, knots): the share of conversions that have come by each knot. Between knots,
            it is linear in the logarithm of the delay.
        shares: Shape (curves,): each curve's share of the log's conversions.
        columns: The columns that change the delay. There is a curve for each combination of their levels.
    """

    knots: Array
    curves: Array
    shares: Array
    columns: tuple[Levels, ...] = ()

    @property
    def longest(self) -> float:
        """The seconds after which no conversion is expected."""
        return float(self.knots[-1])

    @property
    def overall(self) -> Array:
        """The share of all conversions that have come by each knot."""
        return self.shares @ self.curves

    def quantile(self, share: float) -> float:
        """Return the seconds within which this `share` of all conversions come."""
        return float(np.expm1(np.interp(share, self.overall, np.log1p(self.knots))))

    def curve_of(self, rows: Rows) -> Array:
        """Return the number of the curve of each of `rows`."""
        curve = np.zeros(len(rows), np.int32)
        for levels in self.columns:
            curve = curve * len(levels) + levels.of(rows).astype(np.int32)
        return curve

    def ripeness(self, curve: Array, age: Array | float) -> Array:
        """Return each row's ripeness, given its `curve` and its `age` in seconds. An age of NaN is old."""
        age = np.log1p(np.maximum(np.nan_to_num(age, nan=self.longest), 0))
        place = np.interp(age, np.log1p(self.knots), np.arange(len(self.knots)))
        lower = np.minimum(place.astype(np.int64), len(self.knots) - 2)
        before, after = self.curves[curve, lower], self.curves[curve, lower + 1]
        return before + (place - lower) * (after - before)

    def age_at(self, curve: Array, ripeness: Array) -> Array:
        """Return the age at which rows of each `curve` reach each `ripeness`. This inverts `ripeness`."""
        # Shifted by twice its number, each curve lies above the one before, so one search serves them all.
        shifted = self.curves + 2 * np.arange(len(self.curves))[:, None]
        ages = np.tile(np.log1p(self.knots), len(self.curves))
        return np.expm1(
            np.interp(np.maximum(ripeness, self.curves[curve, 0]) + 2 * curve, shifted.ravel(), ages)
        )

    def weighted(self, rows: Rows, as_of: Array | float, probability: Array) -> Rows:
        """Weight labelled `rows` for their ages at the time `as_of`, given a rough `probability` of each."""
        ripeness = self.ripeness(self.curve_of(rows), as_of - np.asarray(rows.time))
        weight = rows.weights * label_weights(rows.labels, ripeness, probability)
        return replace(rows, weight=weight.astype(NUMBER), label_time=None)

    def label_times(self, rows: Rows, as_of: float) -> Array:
        """Return a time for the label of each of some ranked `rows`, which is no later than `as_of`.

        A negative's label is dated as its conversion might have been. So the labels that have come by any
        time are a fair sample of both classes, and an encoding that holds only those is unbiased.
        """
        time = np.asarray(rows.time)
        curve = self.curve_of(rows)
        drawn_delay = self.age_at(curve, uniform(rows.ranks, _SALT) * self.ripeness(curve, as_of - time))
        return np.where(rows.labels > 0, np.asarray(rows.label_time), time + drawn_delay)

    def state(self) -> State:
        columns = nest({f"columns/{number}": levels.state() for number, levels in enumerate(self.columns)})
        return {"knots": self.knots, "curves": self.curves, "shares": self.shares} | columns

    @staticmethod
    def from_state(state: State, schema: Schema) -> "ConversionDelay":
        columns: list[Levels] = []
        while stored := part(state, f"columns/{len(columns)}"):
            columns.append(_levels_from_state(stored, schema))
        count = int(np.prod([len(levels) for levels in columns]))
        knots = checked(state, "knots", np.float64, None)
        curves = checked(state, "curves", np.float64, count, len(knots))
        ensure(len(knots) > 1 and knots[0] == 0 and (np.diff(knots) > 0).all(), "the delays are out of order")
        ensure((np.diff(curves, prepend=0, append=1) >= 0).all(), "a delay's curve is impossible")
        return ConversionDelay(knots, curves, checked(state, "shares", np.float64, count), tuple(columns))


def label_weights(label: Array, ripeness: Array, probability: Array) -> Array:
    """Return 1 for each positive, and for each other row the weight that the module's formula gives."""
    ripeness = np.maximum(ripeness, _LEAST_RIPENESS)
    return np.where(label > 0, 1.0, ripeness * chance_of_never(ripeness, probability))


def chance_of_never(ripeness: Array, probability: Array) -> Array:
    """Return the chance that a row which has not converted by this ripeness never will."""
    return (1 - probability) / (1 - probability * ripeness)


def rough_rates(rows: Rows) -> Array:
    """Return the probability that each row was served with. Without one, a negative weighs its ripeness."""
    return np.zeros(len(rows)) if rows.served is None else np.minimum(np.nan_to_num(rows.served), 1 - 1e-9)


def curves_of(growth: Array) -> Array:
    """Return curves from each bin's `growth`: the conversions that come in it, over all that came before."""
    to_come = np.cumprod(1 + growth[:, ::-1], axis=1)[:, ::-1]
    return np.column_stack((1 / to_come, np.ones(len(growth))))


def times_in(rows: Rows) -> Array:
    """Return the times of the rows and of their conversions, where those are known."""
    times = np.concatenate(
        [np.empty(0), *(each for each in (rows.time, rows.label_time) if each is not None)]
    )
    return times[np.isfinite(times)]


def time_taken(times: Array) -> float:
    """Return when a log was taken: the latest of its `times`, or minus infinity if it has none.

    A misdated row, or a date such as 9999-12-31 for no conversion, would make every young row look ripe. So
    a time that is far beyond most others raises a `DataError`.
    """
    times = np.sort(times[np.isfinite(times)])
    later_half = times[len(times) // 2 :]
    is_jump = np.diff(later_half) > np.maximum(_LONGEST_GAP * (later_half[:-1] - times[:1]), _LEAST_ODD_GAP)
    if is_jump.any():
        last, stray = later_half[is_jump.argmax() :][:2]
        raise DataError(
            f"the times jump from {moment(last)} to {moment(stray)}, so it is unclear when the log was "
            "taken. Correct the later times, or give that with `as_of`"
        )
    return float(times.max(initial=-np.inf))


def _levels_from_state(state: State, schema: Schema) -> Levels:
    position = checked(state, "position", np.int64, 1).item()
    if "ids" in state:
        ids = checked(state, "ids", KEY, None)
        ensure(len(ids) and 0 <= position < len(schema.key_names), "the delay's ids have no column")
        return IdLevels(position, ids)
    ensure(0 <= position < len(schema.number_names), "the delay's bins have no column")
    return NumberLevels(position, load_edges(state, 1))
