"""Deals the rows of all shards into rounds of lessons, however the input is ordered.

As on one machine, each row gets a rank: its time, or else a random number. A round is a range of ranks,
and its lessons share its rows evenly. So every lesson is a fair sample of its round, even if a file holds
one class only, and no round is earlier than the one before.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from ctr.cluster.shards import cut
from ctr.cluster.spool import Piles, Spool, load
from ctr.cluster.workers import Cluster, Future
from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.errors import DataError
from ctr.model.spec import Spec
from ctr.readers import Skips, Source
from ctr.schema import Schema
from ctr.training.cache import ranks
from ctr.training.schedule import sample_rows
from ctr.training.streamed import tail_share
from ctr.training.tally import Tally

_SHARD_BYTES = 256 << 20
# Rows are shuffled among this many shards, evenly spaced over the input, since a shuffle of all with all
# takes tasks by the square. The last rounds still draw on every shard, for this share of its rows.
_WAVE_SHARDS, _LAST_WAVE = 32, 0.01
_MOST_RANKS = 2048
_LESSON_SHARE = 0.1  # of the memory budget
_LEAST_ROUNDS, _USUAL_ROUNDS, _LEAST_LESSON_ROWS = 8, 24, 300


@dataclass(frozen=True)
class Shuffled:
    """All the rows, on the workers."""

    tally: Tally
    rounds: list[list[Future]]
    """A `Spool` for each lesson."""
    head_rows: float
    """About how many rows the rounds hold."""
    tail: Future
    """The last `Rows` of the training order, which are in no round."""
    sample: Future
    """An even sample of all `Rows`."""
    sampled_share: float


@dataclass(frozen=True)
class _Survey:
    tally: Tally
    ranks: Array  # an even sample
    nbytes: int
    sample_rows: int
    skips: Skips


@dataclass(frozen=True)
class _Shard:
    source: Source
    schema: Schema
    spec: Spec
    number: int
    waves: int

    def rows(self, tally: Tally) -> Iterator[Rows]:
        """The same rows and ranks on every reading. `Rows.time` holds the rank."""
        random = np.random.default_rng((self.spec.seed, self.number, 2))
        for rows in tally.kept(self.source.rows(self.schema, labelled=True), self.number):
            rank = ranks(rows, random)
            if rows.time is None and self.waves > 1:
                rank += np.where(random.random(len(rows)) < _LAST_WAVE, self.waves, self.number % self.waves)
            yield replace(rows, time=rank)

    def survey(self) -> _Survey:
        tally, random = Tally(self.spec), np.random.default_rng((self.spec.seed, self.number, 3))
        drawn, chance, nbytes, affordable = np.empty(0), 1.0, 0, 0
        for rows in self.rows(tally):
            assert rows.time is not None
            drawn = np.append(drawn, rows.time[random.random(len(rows)) < chance])
            while len(drawn) > _MOST_RANKS:
                drawn, chance = drawn[::2], chance / 2
            nbytes, affordable = nbytes + rows.nbytes, affordable or sample_rows(self.spec, rows)
        return _Survey(tally, drawn, nbytes, affordable, self.source.skips)

    def deal(self, surveyed: Tally, bounds: Array, weight_unit: float, sampled_share: float) -> Piles:
        """A pile for each round, then one for the tail and one for the sample."""
        tally, piles = Tally(self.spec), Piles()
        random = np.random.default_rng((self.spec.seed, self.number, 4))

        def chunks() -> Iterator[Rows]:
            for rows in self.rows(tally):
                if rows.weight is not None:
                    rows = replace(rows, weight=rows.weight / NUMBER(weight_unit))
                piles.add(
                    len(bounds) + 1, rows.take(np.flatnonzero(random.random(len(rows)) < sampled_share))
                )
                yield rows

        piles.deal(chunks(), lambda rows: np.searchsorted(bounds, np.asarray(rows.time), side="right"))
        if (tally.rows, tally.positives) != (surveyed.rows, surveyed.positives):
            raise DataError(f"{self.source.parts[0].name}: the data changed during training")
        return piles


def shuffle(cluster: Cluster, source: Source, schema: Schema, spec: Spec, lessons: int) -> Shuffled:
    """Read the input twice: to plan rounds of at most `lessons` lessons, and to deal the rows."""
    sources = cut(cluster, source, lessons, _SHARD_BYTES)
    waves = -(-len(sources) // _WAVE_SHARDS)
    shards = [_Shard(each, schema, spec, number, waves) for number, each in enumerate(sources)]
    surveys = cluster.results(cluster.each(_Shard.survey, zip(shards)), "Reading")
    tally = _total(spec, surveys)
    affordable = next(survey.sample_rows for survey in surveys if survey.sample_rows)
    sampled_share = min(affordable / tally.kept_rows, 1.0)
    rounds = count_rounds(spec, tally.kept_rows, sum(survey.nbytes for survey in surveys), lessons)
    head = 1 - tail_share(tally.kept_rows, affordable)
    bounds = _quantiles(surveys, head * np.arange(1, rounds + 1) / rounds)

    plan = (bounds, tally.weight_unit, sampled_share)
    calls = [(shard, survey.tally, *plan) for shard, survey in zip(shards, surveys, strict=True)]
    pieces = defaultdict(list)
    for piles in _unpack(cluster, cluster.each(_Shard.deal, calls), "Shuffling"):
        for pile, spool in piles.items():
            pieces[pile].append(spool)
    sample = cluster.submit(load, *pieces.pop(rounds + 1))
    tail = cluster.submit(load, *pieces.pop(rounds))
    dealt = cluster.each(_deal_round, ((lessons, *pieces.pop(pile)) for pile in sorted(pieces)))
    taken = [list(piles.values()) for piles in _unpack(cluster, dealt, "Dealing rounds")]
    return Shuffled(tally, taken, head * tally.kept_rows, tail, sample, sampled_share)


def count_rounds(spec: Spec, rows: int, nbytes: float, lessons: int) -> int:
    """Enough rounds to mix well, and as many more as keep a lesson within its share of memory."""
    usual = min(max(rows // (lessons * _LEAST_LESSON_ROWS), _LEAST_ROUNDS), _USUAL_ROUNDS)
    return max(usual, math.ceil(nbytes / lessons / (_LESSON_SHARE * spec.memory_bytes)))


def _total(spec: Spec, surveys: Sequence[_Survey]) -> Tally:
    counts = [name for name in vars(Tally(spec)) if name != "spec"]
    tally = Tally(spec, **{name: sum(getattr(each.tally, name) for each in surveys) for name in counts})
    skips = Skips()
    for survey in surveys:
        skips.add(survey.skips)
    skips.report()
    tally.check()
    return tally


def _quantiles(surveys: Sequence[_Survey], shares: Array) -> Array:
    """The ranks below which these shares of all rows lie. Each is some row's own, so a tail has rows."""
    drawn = np.concatenate([each.ranks for each in surveys])
    stands_for = [
        np.full(len(each.ranks), each.tally.kept_rows / max(len(each.ranks), 1)) for each in surveys
    ]
    return np.quantile(drawn, shares, weights=np.concatenate(stands_for), method="inverted_cdf")


def _deal_round(lessons: int, *pieces: Spool) -> Piles:
    piles = Piles()
    piles.deal(chain(*pieces), lambda rows: np.arange(len(rows)) % lessons)
    return piles


def _unpack(cluster: Cluster, dealt: list[Future], name: str) -> list[dict[int, Future]]:
    """Each pile as a result of its own, made where it lies, so that it can travel alone."""
    cluster.wait(dealt, name)
    holders = cluster.client.who_has(dealt)
    places = [(piles, holders.get(piles.key, ())) for piles in dealt]
    numbers = cluster.results(
        [cluster.submit(Piles.numbers, piles, near=near) for piles, near in places], name
    )
    taken = [
        {pile: cluster.submit(Piles.take, piles, pile, near=near) for pile in own}
        for (piles, near), own in zip(places, numbers, strict=True)
    ]
    cluster.wait([spool for piles in taken for spool in piles.values()], name)
    return taken
