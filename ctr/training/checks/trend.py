"""Forecasts the click rate after a timed log, and reweights every period of the log to that rate.

Left alone, the members would take the rate of the last rows for the future's, though those rows may be an
evening or a weekend. The log is cut into periods of equally many rows. A period's *level* is its logit beyond
what the rows' features and any repeated daily or weekly cycle explain. The forecast is the mean level of the
last week, carried forward by a steady trend or a lasting step if the levels show one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctr.dataset.base import evenly_spaced_sample
from ctr.dataset.rows import Array, Rows
from ctr.features.encoder import unused_positions, with_columns_emptied
from ctr.model.offsets import LARGEST_EFFECT, PeriodOffset, without_offsets
from ctr.model.settings import Settings
from ctr.model.stacker import sigmoid
from ctr.schema import Decision
from ctr.training.data.loading import Loaded
from ctr.training.encoding import linear_logits

_PERIODS = 28
_MOST_ROWS = 100_000
_STRAY = 0.001  # the share of the latest rows whose times may be wrong, and that belong to no period
_DAY = 86_400
_WEEK = 7 * _DAY
_LASTING = 3 * _DAY  # longer than a weekend
# Variances of the priors, in logits. Two weeks of a steady trend fit a step plus a sawtooth of weekdays just
# as well, so the prior must say that working days are alike.
_CYCLE_VARIANCE = 0.1  # of each hour, and of the weekend
_WEEKDAY_VARIANCE = 0.002
_WIDE_VARIANCE = 25.0  # only keeps the level of a period with no clicks finite
_NEWTON_STEPS = 5
_SIGNIFICANT_SHAPE = 14  # chi-squared; chance gives one shape as much once in 5,000 logs
_SIGNIFICANT = 4  # standard deviations


@dataclass(frozen=True)
class _Shape:
    """One way in which the level may change from period to period."""

    values: Array
    """A value for each period. If the shape lasts, it is 0 at the end of the log."""
    prior: float
    """How likely the shape is beforehand, relative to the others."""
    why_it_lasts: str = ""
    """Empty if the change is taken to pass, as a weekend does."""


@dataclass(frozen=True)
class _Levels:
    """A Gaussian approximation to the likelihood of the periods' levels."""

    estimate: Array
    precision: Array

    def fitted(self, shape: Array) -> tuple[Array, float]:
        """Return the levels that fit best as a constant plus a multiple of `shape`, and that constant."""
        design = np.column_stack((np.ones(len(shape)), shape))
        weighted = design.T @ self.precision
        coefficients = np.linalg.lstsq(weighted @ design, weighted @ self.estimate)[0]
        return design @ coefficients, coefficients[0]

    def chi_squared(self, levels: Array) -> float:
        return float((self.estimate - levels) @ self.precision @ (self.estimate - levels))

    def shrunk_toward(self, levels: Array) -> Array:
        """Return the posterior mean, under a prior about `levels` with the variance that is beyond chance."""
        variance = max(self.chi_squared(levels) - len(levels), 0) / np.trace(self.precision)
        weighted = variance * self.precision
        return levels + np.linalg.solve(weighted + np.eye(len(levels)), weighted @ (self.estimate - levels))


def at_expected_rate(loaded: Loaded, settings: Settings) -> Loaded:
    """Reweight a timed log to the click rate that is expected after it, if its rate changes over time."""
    sample = loaded.data.sample
    rows = evenly_spaced_sample(sample, _MOST_ROWS / len(sample))
    rows = rows.where(np.isfinite(np.asarray(rows.time)))
    if not rows:
        return loaded
    if not loaded.schema.impressions:  # Unequal weights carry less evidence than their sum.
        rows = replace(rows, weight=rows.weights * (rows.weights.sum() / np.square(rows.weights).sum()))
    shares = np.linspace(0, 1 - _STRAY, _PERIODS + 1)[1:]
    ends = np.unique(np.quantile(np.asarray(rows.time), shares, method="lower"))
    rows = rows.where(rows.time <= ends[-1])
    time = np.asarray(rows.time)
    if len(ends) < 2:
        return loaded
    period = ends.searchsorted(time)
    middles = np.array([np.median(time[period == number]) for number in range(len(ends))])
    forecast = _forecast(_measured_levels(loaded, settings, rows, period), middles, ends, np.bincount(period))
    if forecast is None:
        return loaded
    effects, evidence = forecast
    offset = PeriodOffset(ends, effects.clip(-LARGEST_EFFECT, LARGEST_EFFECT).round(6), loaded.base_rate)
    reweighted = loaded.with_rows(loaded.data.reordered(partial(without_offsets, offsets=[offset])))
    value = f"clicks are expected at {reweighted.base_rate / loaded.base_rate:.2f} times the log's rate"
    schema = loaded.schema
    # A time that only orders the rows may be absent in scoring, where it must then make no difference.
    # And in a log of a week or less, the periods are only its weekdays and hours, which it has not repeated.
    is_scored = schema.time in schema.names("time") and ends[-1] - middles[0] > _WEEK
    reweighted = replace(reweighted, offset=offset if is_scored else None)
    return reweighted.with_decision(Decision("trend", value, evidence, "`trend=False`"))


def _shapes(middles: Array, ends: Array) -> Iterator[_Shape]:
    """Yield the ways in which the level may change: a line, the weekend, and a step after any period."""
    days_from_end = (middles - ends[-1]) / _DAY
    yield _Shape(days_from_end, 1, "the rate has a steady trend, which is followed to the log's end")
    yield _Shape(_weekday(middles) // 5, 1)
    for end in ends[:-1]:
        lasts = min(end - middles[0], ends[-1] - end) >= _LASTING
        evidence = "the rate has moved to a new level, and stayed there for days" if lasts else ""
        yield _Shape((ends <= end).astype(float), 1 / (len(ends) - 1), evidence)


def _forecast(measured: _Levels, middles: Array, ends: Array, sizes: Array) -> tuple[Array, str] | None:
    """Return each period's level less the forecast, and the evidence; or None if the levels are all alike."""
    count = len(ends)
    flat, _ = measured.fitted(np.zeros(count))
    variation = measured.chi_squared(flat)
    shapes = list(_shapes(middles, ends))
    fits, at_end = map(np.array, zip(*(measured.fitted(shape.values) for shape in shapes), strict=True))
    explained = variation - np.array([measured.chi_squared(fit) for fit in fits])
    has_shape = explained.max() > _SIGNIFICANT_SHAPE
    if not has_shape and variation < count + _SIGNIFICANT * np.sqrt(2 * count):
        return None
    posterior = np.exp((explained - explained.max()) / 2) * [shape.prior for shape in shapes]
    posterior /= posterior.sum()
    levels = measured.shrunk_toward(posterior @ fits if has_shape else flat)

    explains_most = has_shape & (explained > (variation - count) / 2)
    followed = posterior * explains_most * [bool(shape.why_it_lasts) for shape in shapes]
    carried_forward = levels + followed @ (at_end[:, None] - fits)
    is_recent = middles >= min(ends[-1] - _WEEK, middles[-1])
    forecast = np.log(np.average(np.exp(carried_forward[is_recent]), weights=sizes[is_recent]))
    if followed.sum() > 0.5:
        return levels - forecast, shapes[int(np.argmax(followed))].why_it_lasts
    return levels - forecast, "the rate varies with no steady trend, so the mean of up to a week is taken"


def _measured_levels(loaded: Loaded, settings: Settings, rows: Rows, period: Array) -> _Levels:
    """Fit the levels and the cycles that training uses together, on top of a linear model of all else."""
    from scipy import sparse

    schema = loaded.schema
    parts = [name for name in schema.key_names if schema.sources(name) == (schema.time,)]
    # In a random order, the linear model cannot follow the rate itself.
    order = np.random.default_rng(settings.seed).permutation(len(rows))
    timeless = with_columns_emptied(rows.take(order), *unused_positions(schema, parts))
    logits = linear_logits(loaded.profile, Settings(memory=settings.memory), timeless, counts_first=True)
    logits = logits[np.argsort(order)]

    factors = [(period, _WIDE_VARIANCE), *_cycles(loaded, np.asarray(rows.time))]
    one_hots = [sparse.eye_array(codes.max() + 1, format="csr")[codes] for codes, _ in factors]
    design = sparse.hstack(one_hots, "csr")
    prior = np.diag(np.concatenate([np.full(codes.max() + 1, 1 / variance) for codes, variance in factors]))
    effects = np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        p = sigmoid(logits + design @ effects)
        hessian = (design.T @ (design * (rows.weights * p * (1 - p))[:, None])).toarray() + prior
        step = np.linalg.solve(hessian, design.T @ (rows.weights * (rows.labels - p)) - prior @ effects)
        effects += step / max(np.abs(step).max(), 1)  # A longer step may overshoot.
    count = int(period.max()) + 1
    return _Levels(effects[:count], np.linalg.inv(np.linalg.inv(hessian)[:count, :count]))


def _cycles(loaded: Loaded, time: Array) -> Iterator[tuple[Array, float]]:
    """Yield each row's place in each cycle that the members will learn, with a place's prior variance."""
    used = set(loaded.schema.key_names) - set(loaded.profile.unused)
    if f"{loaded.schema.time}:hour" in used:
        yield (time % _DAY // 3600).astype(int), _CYCLE_VARIANCE
    if f"{loaded.schema.time}:weekday" in used:
        yield _weekday(time), _WEEKDAY_VARIANCE
        yield _weekday(time) // 5, _CYCLE_VARIANCE


def _weekday(time: Array) -> Array:
    """Return the day of the week in UTC, from 0 for Monday. 1 January 1970 was a Thursday."""
    return ((time // _DAY + 3) % 7).astype(int)
