"""Fits the distribution of conversion delays, by the chain ladder method of actuaries.

Delays are cut into bins. A bin's *growth* is the conversions that come in it, over those that came before it.
It is measured only on rows that are old enough to have lived through the bin, so young rows do not make the
delays look short. Only positives are used, so a conversion rate that drifts does no harm. A column changes
the delay if a factor on the growth, for each of its levels and each bin, predicts held-out conversions.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctr.dataset.rows import Array, Rows
from ctr.features.bins import fit_edges
from ctr.model.conversions.delay import ConversionDelay, IdLevels, Levels, NumberLevels, curves_of
from ctr.schema import Schema

# Bins hold equal shares of the conversions, except that the first and the last are halved a few times. The
# shortest delays set the weights of the youngest rows, and the longest are those that all other rows lack.
_EVEN_BINS = 12
_HALVINGS = 5
_LEAST_IN_A_BIN = 5
_MOST_COLUMNS = 3
_MOST_CURVES = 5000
_MOST_IDS = 63
_LEAST_OF_AN_ID = 30  # conversions
_NUMBER_BINS = 5
_MOST_CHOICE_ROWS = 10_000  # the conversions on which columns are chosen
# A level's factor in a bin is shrunk toward 1 as if by this many conversions. Held-out rows choose which.
_PRIORS = (1.0, 10.0)
_SIGNIFICANT = 3.0  # standard errors; a column that changes nothing has a gain below 0


@dataclass(frozen=True)
class _Ladder:
    """Some conversions, and what each tells of each bin. The arrays have the shape (conversions, bins)."""

    came: Array
    """1 for the bin in which the conversion came, and otherwise 0."""
    exposure: Array
    """For the conversion's own bin and the later ones, the share of it that the row has lived through."""
    growth: Array
    """The growth that is expected of its row."""

    @staticmethod
    def of(delay: Array, age: Array, knots: Array) -> "_Ladder":
        own_bin = knots.searchsorted(delay)[:, None] - 1  # -1 for a delay of 0
        bins = np.arange(len(knots) - 1)
        logs = np.log1p(knots)
        lived = np.clip((np.log1p(age)[:, None] - logs[:-1]) / np.diff(logs), 0, 1)
        came = (own_bin == bins).astype(np.float32)
        exposure = (lived * (own_bin <= bins)).astype(np.float32)
        # The 1 keeps the growth finite in a bin that no conversion came before.
        growth = came.sum(axis=0) / np.maximum((exposure * (1 - came)).sum(axis=0), 1)
        return _Ladder(came, exposure, np.tile(growth, (len(delay), 1)))

    def take(self, index: Array | slice) -> "_Ladder":
        return _Ladder(self.came[index], self.exposure[index], self.growth[index])

    def times(self, factors: Array) -> "_Ladder":
        return _Ladder(self.came, self.exposure, self.growth * factors)

    @cached_property
    def odds(self) -> Array:
        """The odds that a conversion came in a bin, given that it came no later."""
        return np.asarray(self.growth * self.exposure)

    @cached_property
    def log_likelihood(self) -> Array:
        """That of each conversion's bin, given its row's age."""
        in_own_bin = np.einsum("ij,ij->i", self.odds, self.came)
        return np.log(np.where(in_own_bin > 0, in_own_bin, 1)) - np.log1p(self.odds).sum(axis=1)

    def totals(self, level: Array, levels: int) -> tuple[Array, Array]:
        """Return the conversions that came and those that were expected, for each level and bin."""
        from scipy.sparse import csc_array

        ones = np.ones(len(level), np.float32)
        by_level = csc_array((ones, level, np.arange(len(level) + 1)), shape=(levels, len(level)))
        return by_level @ self.came, by_level @ (self.odds * (1 - self.came))


def fit_delay(converted: Rows, as_of: float, schema: Schema, unused: tuple[str, ...]) -> ConversionDelay:
    """Fit the delay to rows that had converted by the time `as_of`. No column in `unused` may change it."""
    time = np.asarray(converted.time)
    delay = converted.label_time - time
    knots = _knots(delay)
    ladder = _Ladder.of(delay, as_of - time, knots)
    growth = ladder.growth[:1].astype(np.float64)
    candidates = list(_candidates(converted, schema, unused))
    columns: list[Levels] = []
    while len(columns) < _MOST_COLUMNS:
        affordable = [each for each in candidates if len(growth) * len(each) <= _MOST_CURVES]
        if not (best := _best_column(ladder, converted, affordable)):
            break
        levels, prior = best
        level = levels.of(converted)
        came, expected = ladder.totals(level, len(levels))
        factors = (came + prior) / (expected + prior)
        ladder = ladder.times(factors[level])
        growth = (growth[:, None] * factors).reshape(-1, growth.shape[1])
        columns.append(levels)
        candidates = [each for each in candidates if each is not levels]
    curves = curves_of(growth)
    unshared = ConversionDelay(knots, curves, np.empty(0), tuple(columns))
    curve = unshared.curve_of(converted)
    # A slow curve has more conversions than it has shown so far.
    ripeness = unshared.ripeness(curve, as_of - time)
    shown = np.bincount(curve, minlength=len(curves))
    eventual = shown**2 / np.maximum(np.bincount(curve, ripeness, len(curves)), 1e-9)
    return ConversionDelay(knots, curves, eventual / eventual.sum(), tuple(columns))


def _knots(delay: Array) -> Array:
    halved = 0.5 ** np.arange(1, _HALVINGS + 1) / _EVEN_BINS
    shares = np.concatenate([halved, np.arange(1, _EVEN_BINS) / _EVEN_BINS, 1 - halved])
    shares = shares[np.minimum(shares, 1 - shares) * len(delay) >= _LEAST_IN_A_BIN]
    knots = np.array([0, *np.quantile(delay, shares, method="lower"), max(delay.max(), 1)])
    return np.unique(np.ceil(knots * 1000) / 1000)  # Delays that differ only by rounding share a knot.


def _candidates(converted: Rows, schema: Schema, unused: tuple[str, ...]) -> Iterator[Levels]:
    for position, name in enumerate(schema.key_names):
        ids, counts = np.unique(converted.keys[:, position], return_counts=True)
        common = np.argsort(-counts, kind="stable")[: min(np.sum(counts >= _LEAST_OF_AN_ID), _MOST_IDS)]
        if len(common) and len(ids) > 1 and name not in unused:
            yield IdLevels(position, np.sort(ids[common]))
    for position, name in enumerate(schema.number_names):
        if name not in unused:
            yield NumberLevels(position, fit_edges(converted.numbers[:, [position]], _NUMBER_BINS))


def _best_column(ladder: _Ladder, converted: Rows, candidates: list[Levels]) -> tuple[Levels, float] | None:
    """Return the column and the prior that gain most in two-fold cross-validation, if any gains clearly."""
    stride = 2 * (len(converted) // _MOST_CHOICE_ROWS + 1)
    halves = [np.arange(first, len(converted), stride) for first in (0, 1)]
    ladders = [ladder.take(half) for half in halves]
    rows = [converted.take(half) for half in halves]
    best = None
    best_gain = 0.0
    for levels in candidates:
        level = [levels.of(half) for half in rows]
        totals = [each.totals(own, len(levels)) for each, own in zip(ladders, level, strict=True)]
        for prior in _PRIORS:
            gains = np.concatenate([
                held_out.times(((came + prior) / (expected + prior))[own]).log_likelihood
                - held_out.log_likelihood
                for held_out, own, (came, expected) in zip(ladders, level, reversed(totals), strict=True)
            ])  # fmt: skip
            if gains.sum() > max(best_gain, _SIGNIFICANT * np.sqrt(np.square(gains).sum())):
                best = levels, prior
                best_gain = float(gains.sum())
    return best
