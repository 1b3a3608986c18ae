"""Reads a log on the workers, twice: to plan its rounds, and to deal its rows into them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ctr.cluster.shards import cut_into_shards
from ctr.cluster.shuffle import ShufflePlan, deal
from ctr.cluster.workers import Cluster
from ctr.dataset.order import ranked, uniform
from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError
from ctr.model.settings import Settings
from ctr.readers import Skips
from ctr.training.data.loading import LabelStatistics, Loaded, Log, in_weight_units, sample_size
from ctr.training.job import Job

_LAST_WAVE_SHARE = 0.01
_MOST_RANKS = 2048  # that a survey keeps
_LEAST_SHARD_ROWS = 300


@dataclass(frozen=True)
class RoundLimits:
    """The sizes by which a log is cut into ranges of its input, and dealt into rounds."""

    range_bytes: int = 256 << 20
    ranges_per_wave: int = 32
    """Rows are shuffled only within a wave of this many ranges, evenly spaced over the input, since the tasks
    of a shuffle grow with the square of its ranges. A last wave draws a few rows from every range."""
    shard_share: float = 0.1
    """The share of the memory budget that one shard of a round may take."""
    least_rounds: int = 8
    usual_rounds: int = 24


@dataclass(frozen=True)
class _Survey:
    """What the first reading of one range has found."""

    statistics: LabelStatistics
    ranks: Array  # an even sample
    nbytes: int
    sample_size: int
    skips: Skips


@dataclass(frozen=True)
class _InputRange:
    """A part of the input, which one task reads."""

    log: Log
    job: Job
    number: int
    waves: int

    def rows(self, statistics: LabelStatistics) -> Iterator[Rows]:
        """Yield the same rows, with the same ranks, on every reading."""
        seed = self.job.settings.seed
        random = np.random.default_rng((seed, self.number, 2))
        for rows in statistics.kept(self.log.rows(), self.job, self.number):
            rows = ranked(rows, random.random(len(rows)), seed)
            if rows.time is None and rows.group is None and self.waves > 1:
                wave = np.where(uniform(rows.ranks) < _LAST_WAVE_SHARE, self.waves, self.number % self.waves)
                rows = replace(rows, rank=rows.ranks + wave)
            yield rows

    def survey(self) -> _Survey:
        statistics = LabelStatistics()
        random = np.random.default_rng((self.job.settings.seed, self.number, 3))
        ranks = np.empty(0)
        chance = 1.0
        nbytes = affordable = 0
        for rows in self.rows(statistics):
            ranks = np.append(ranks, rows.ranks[random.random(len(rows)) < chance])
            while len(ranks) > _MOST_RANKS:
                ranks = ranks[::2]
                chance /= 2
            nbytes += rows.nbytes
            affordable = affordable or sample_size(self.job, rows)
        return _Survey(statistics, ranks, nbytes, affordable, self.log.source.skips)

    def read_again(self, surveyed: tuple[int, int], weight_unit: float) -> Iterator[Rows]:
        """Yield the rows again, and check that they have the rows and positives that were `surveyed`."""
        statistics = LabelStatistics()
        yield from (in_weight_units(rows, weight_unit) for rows in self.rows(statistics))
        if (statistics.rows, statistics.positives) != surveyed:
            raise DataError(f"{self.log.source.parts[0].name}: the data changed during training")


def load(cluster: Cluster, log: Log, job: Job, shards: int, limits: RoundLimits) -> Loaded:
    """Read a log into rounds of this many shards, on the workers' disks."""
    sources = cut_into_shards(cluster, log.source, shards, limits.range_bytes)
    waves = math.ceil(len(sources) / limits.ranges_per_wave)
    ranges = [
        _InputRange(replace(log, source=source), job, number, waves) for number, source in enumerate(sources)
    ]
    surveys = cluster.results(cluster.submit_each(_InputRange.survey, zip(ranges)), "Reading")
    statistics = LabelStatistics()
    skips = Skips()
    for survey in surveys:
        statistics.add(survey.statistics)
        skips.add(survey.skips)
    skips.report()
    statistics.check()
    affordable = next(survey.sample_size for survey in surveys if survey.sample_size)
    nbytes = sum(survey.nbytes for survey in surveys)
    rounds = count_rounds(job.settings, statistics.kept_rows, nbytes, shards, limits)
    bounds = _quantiles(surveys, np.arange(1, rounds) / rounds)
    shuffle = ShufflePlan(bounds, shards, min(affordable / statistics.kept_rows, 1.0))
    calls = [
        (part, (survey.statistics.rows, survey.statistics.positives), statistics.weight_unit)
        for part, survey in zip(ranges, surveys, strict=True)
    ]
    data = deal(cluster, shuffle, _InputRange.read_again, calls)
    return Loaded(log.schema, data, statistics, statistics.base_rate, job.settings.features.crosses)


def count_rounds(settings: Settings, rows: int, nbytes: float, shards: int, limits: RoundLimits) -> int:
    """Return enough rounds to mix well, and as many more as keep a shard within its share of memory."""
    usual = min(max(rows // (shards * _LEAST_SHARD_ROWS), limits.least_rounds), limits.usual_rounds)
    return max(usual, math.ceil(nbytes / shards / (limits.shard_share * settings.memory_bytes)))


def _quantiles(surveys: Sequence[_Survey], shares: Array) -> Array:
    """Return the ranks below which these shares of all rows lie."""
    ranks = np.concatenate([survey.ranks for survey in surveys])
    weights = [
        np.full(len(survey.ranks), survey.statistics.kept_rows / max(len(survey.ranks), 1))
        for survey in surveys
    ]
    return np.quantile(ranks, shares, weights=np.concatenate(weights), method="inverted_cdf")
