"""Reads a log on the workers, twice: to plan its rounds, and to deal its rows into them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ctr.cluster.shards import cut
from ctr.cluster.shuffle import ShufflePlan, deal
from ctr.cluster.workers import Cluster
from ctr.dataset.order import ranked, uniform
from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError
from ctr.model.spec import Spec
from ctr.readers import Skips
from ctr.training.loading import LabelStatistics, Loaded, Log, in_weight_units, sample_rows

_STRETCH_BYTES = 256 << 20
# Rows are shuffled among this many stretches, evenly spaced over the input, since a shuffle of all with all
# takes tasks by the square. The last rounds still draw on every stretch, for this share of its rows.
_WAVE_STRETCHES, _LAST_WAVE = 32, 0.01
_MOST_RANKS = 2048
_SHARD_SHARE = 0.1  # of the memory budget
_LEAST_ROUNDS, _USUAL_ROUNDS, _LEAST_SHARD_ROWS = 8, 24, 300


@dataclass(frozen=True)
class _Survey:
    statistics: LabelStatistics
    ranks: Array  # an even sample
    nbytes: int
    sample_rows: int
    skips: Skips


@dataclass(frozen=True)
class _InputRange:
    """A part of the input, which one task reads."""

    log: Log
    spec: Spec
    number: int
    waves: int

    def rows(self, statistics: LabelStatistics) -> Iterator[Rows]:
        """The same rows and ranks on every reading."""
        random = np.random.default_rng((self.spec.seed, self.number, 2))
        for rows in statistics.kept(self.log.rows(), self.spec, self.number):
            rows = ranked(rows, random.random(len(rows)), self.spec.seed)
            if rows.time is None and rows.group is None and self.waves > 1:
                wave = np.where(uniform(rows.ranks) < _LAST_WAVE, self.waves, self.number % self.waves)
                rows = replace(rows, rank=rows.ranks + wave)
            yield rows

    def survey(self) -> _Survey:
        statistics, random = LabelStatistics(), np.random.default_rng((self.spec.seed, self.number, 3))
        drawn, chance, nbytes, affordable = np.empty(0), 1.0, 0, 0
        for rows in self.rows(statistics):
            drawn = np.append(drawn, rows.ranks[random.random(len(rows)) < chance])
            while len(drawn) > _MOST_RANKS:
                drawn, chance = drawn[::2], chance / 2
            nbytes, affordable = nbytes + rows.nbytes, affordable or sample_rows(self.spec, rows)
        return _Survey(statistics, drawn, nbytes, affordable, self.log.source.skips)

    def read_again(self, surveyed: tuple[int, int], weight_unit: float) -> Iterator[Rows]:
        """`surveyed` are the rows and positives of the first reading."""
        statistics = LabelStatistics()
        yield from (in_weight_units(rows, weight_unit) for rows in self.rows(statistics))
        if (statistics.rows, statistics.positives) != surveyed:
            raise DataError(f"{self.log.source.parts[0].name}: the data changed during training")


def load(cluster: Cluster, log: Log, spec: Spec, shards: int) -> Loaded:
    sources = cut(cluster, log.source, shards, _STRETCH_BYTES)
    waves = -(-len(sources) // _WAVE_STRETCHES)
    stretches = [_InputRange(replace(log, source=each), spec, at, waves) for at, each in enumerate(sources)]
    surveys = cluster.results(cluster.each(_InputRange.survey, zip(stretches)), "Reading")
    statistics, skips = LabelStatistics(), Skips()
    for survey in surveys:
        statistics.add(survey.statistics)
        skips.add(survey.skips)
    skips.report()
    statistics.check()
    affordable = next(survey.sample_rows for survey in surveys if survey.sample_rows)
    rounds = count_rounds(spec, statistics.kept_rows, sum(survey.nbytes for survey in surveys), shards)
    bounds = _quantiles(surveys, np.arange(1, rounds) / rounds)
    plan = ShufflePlan(bounds, shards, min(affordable / statistics.kept_rows, 1.0))
    calls = [
        (stretch, (survey.statistics.rows, survey.statistics.positives), statistics.weight_unit)
        for stretch, survey in zip(stretches, surveys, strict=True)
    ]
    return Loaded(
        log.schema, deal(cluster, plan, _InputRange.read_again, calls), statistics, statistics.base_rate
    )


def count_rounds(spec: Spec, rows: int, nbytes: float, shards: int) -> int:
    """Enough rounds to mix well, and as many more as keep a shard within its share of memory."""
    usual = min(max(rows // (shards * _LEAST_SHARD_ROWS), _LEAST_ROUNDS), _USUAL_ROUNDS)
    return max(usual, math.ceil(nbytes / shards / (_SHARD_SHARE * spec.memory_bytes)))


def _quantiles(surveys: Sequence[_Survey], shares: Array) -> Array:
    """The ranks below which these shares of all rows lie."""
    drawn = np.concatenate([each.ranks for each in surveys])
    stands_for = [
        np.full(len(each.ranks), each.statistics.kept_rows / max(len(each.ranks), 1)) for each in surveys
    ]
    return np.quantile(drawn, shares, weights=np.concatenate(stands_for), method="inverted_cdf")
