"""A small fingerprint of the training rows, which tells what share of other rows are among them.

It holds two bottom-k samples: of the hashes of single rows, and of runs of consecutive rows. Single rows are
recognised in any order, but only if they are distinctive. Runs also serve a log of a few coarse columns.

New rows may equal training rows by chance. How often is read from the training rows' own repeats (Good and
Turing): a new row equals one that was seen once as often as a training row is one of a pair.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ctr._core.state import State, checked, ensure, nest, part
from ctr._core.tails import binomial_tail
from ctr.dataset.hashing import row_hashes, run_hashes
from ctr.dataset.rows import Array, Rows

# Stored samples depend on these three.
_SAMPLE_SIZE = 10_000  # two samples of 13 bytes a hash make 260 KB
_RUN = 32  # at one bit a row, runs differ in a log of millions
_LEAST_CHANGES = 8  # from row to row within a run; any two logs sorted by a coarse column share duller runs

# Smaller shares are not claimed. Logs drift, so new rows can repeat old ones more than those did each other.
_LEAST_SHARE_OF_ROWS, _LEAST_SHARE_OF_RUNS = 0.05, 0.01
_SIGNIFICANCE = 1e-6
_MOST_COPIES = 4  # of a whole log, which are not taken for chance

_NO_TIME = -1e300

Verdict = Literal["none", "some", "most"]


@dataclass(frozen=True)
class Overlap:
    """How far some rows are training rows. Both figures are estimates, and 0 where chance explains them."""

    share: float = 0.0
    """The share of these rows that are training rows."""
    coverage: float = 0.0
    """The share of the training rows that are among these."""

    @property
    def verdict(self) -> Verdict:
        return "most" if self.share > 0.5 else "some" if self.share else "none"


class Fingerprint:
    """Takes the training rows in file order. How they fall into chunks makes no difference.

    >>> keys = np.arange(2000, dtype=np.uint32).reshape(-1, 1)
    >>> rows = Rows(keys, np.empty((2000, 0), np.float32))
    >>> fingerprint = Fingerprint()
    >>> fingerprint.add(rows.span(0, 1000))
    >>> matcher = fingerprint.matcher()
    >>> matcher.add(rows.span(800, 1800))
    >>> matcher.overlap().verdict, matcher.overlap().share
    ('some', 0.2)
    """

    def __init__(self) -> None:
        self._rows, self._runs, self._run_hasher = _Sampler(), _Sampler(), _RunHasher()
        self.last_time = _NO_TIME
        """The latest time of any row."""

    def add(self, rows: Rows) -> None:
        hashes = row_hashes(rows)
        self._rows.add(hashes, rows.label)
        self._runs.add(self._run_hasher.hashes(hashes))
        if rows.time is not None:
            self.last_time = float(np.fmax.reduce(rows.time, initial=self.last_time))

    def merge(self, other: "Fingerprint") -> None:
        """Take in another shard's rows. Only the runs that span the two are lost."""
        self._rows = _Sampler(self._rows.sample().merged(other._rows.sample()))
        self._runs = _Sampler(self._runs.sample().merged(other._runs.sample()))
        self._run_hasher = _RunHasher(other._run_hasher.tail)
        self.last_time = max(self.last_time, other.last_time)

    def recogniser(self) -> "Recogniser":
        rows = self._rows.sample()
        is_distinctive = (
            np.count_nonzero(rows.counts == rows.copies()) * rows.copies() >= 0.8 * rows.counts.sum()
        )
        last_time = np.inf if self.last_time == _NO_TIME else self.last_time
        sample, run = (rows, 1) if is_distinctive else (self._runs.sample(), _RUN)
        return Recogniser(sample, run, self._run_hasher.tail, last_time)

    def matcher(self) -> "Matcher":
        """Compares other rows with those added so far."""
        return Matcher(self._rows.sample(), self._runs.sample())

    def state(self) -> State:
        samples = {"rows": vars(self._rows.sample()), "runs": vars(self._runs.sample())}
        return nest(samples) | {"tail": self._run_hasher.tail, "last_time": np.array([self.last_time])}

    @staticmethod
    def from_state(state: State) -> "Fingerprint":
        found = Fingerprint()
        found._rows, found._runs = (
            _Sampler(_SmallestHashes.from_state(part(state, n))) for n in ("rows", "runs")
        )
        found._run_hasher = _RunHasher(checked(state, "tail", np.uint64, None))
        ensure(len(found._run_hasher.tail) < _RUN, "the fingerprint's tail is too long")
        found.last_time = checked(state, "last_time", np.float64, 1).item()
        return found


class Matcher:
    """Takes other rows in file order, with or without labels, and laid out as the training rows were."""

    def __init__(self, rows: "_SmallestHashes", runs: "_SmallestHashes") -> None:
        self._rows, self._runs, self._run_hasher = _Matches(rows), _Matches(runs), _RunHasher()

    def add(self, rows: Rows) -> None:
        hashes = row_hashes(rows)
        self._rows.add(hashes, rows.label)
        self._runs.add(self._run_hasher.hashes(hashes))

    def merge(self, other: "Matcher") -> None:
        """Take in what another matcher of the same fingerprint was given."""
        for own, theirs in ((self._rows, other._rows), (self._runs, other._runs)):
            own.compared += theirs.compared
            own.hits, own.labels = own.hits + theirs.hits, own.labels + theirs.labels

    def overlap(self) -> Overlap:
        """The finding on all rows added so far."""
        runs = self._runs.overlap(_LEAST_SHARE_OF_RUNS)
        rows = Overlap() if self._rows.labels_differ() else self._rows.overlap(_LEAST_SHARE_OF_ROWS)
        return Overlap(max(rows.share, runs.share), max(rows.coverage, runs.coverage))


@dataclass(frozen=True)
class Recogniser:
    """Tells of single rows, where the sample can, whether they are training rows."""

    NEW, UNKNOWN, KNOWN, LAST = -1, 0, 1, 2
    LOOKBACK = _RUN - 1

    sample: "_SmallestHashes"
    run: int
    """How many rows each of its hashes is of: one, unless rows repeat by chance."""
    tail: Array
    last_time: float

    def probe(self, before: Array, hashes: Array) -> Array:
        """A finding for each row's hash. `before` has up to `LOOKBACK` earlier ones. LAST ends the log."""
        found, both = np.zeros(len(hashes), np.int8), np.concatenate([before, hashes])

        def runs(length: int) -> Array:
            return (both if length == 1 else run_hashes(both, length, 0))[::-1][: len(hashes)][::-1]

        if len(known := self.sample.hashes):
            own = runs(self.run)
            chosen = self.sample.in_range(own)
            is_known = known[np.searchsorted(known[:-1], own[chosen])] == own[chosen]
            found[chosen + len(hashes) - len(own)] = np.where(is_known, self.KNOWN, self.NEW)
        if len(self.tail) > 1:
            own = runs(len(self.tail))
            found[len(hashes) - len(own) :][own == run_hashes(self.tail, len(self.tail), 0)] = self.LAST
        return found


@dataclass
class _RunHasher:
    tail: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    """The hashes of the last rows, which begin the next runs."""

    def hashes(self, row_hashes: Array) -> Array:
        """A hash for each run of `_RUN` rows that ends among these, and is varied enough to be evidence."""
        runs = np.concatenate([self.tail, row_hashes])
        self.tail = runs[1 - _RUN :].copy()
        return run_hashes(runs, _RUN, _LEAST_CHANGES)


@dataclass(frozen=True)
class _SmallestHashes:
    """The smallest distinct hashes in ascending order, how often each came, and whether with a click."""

    hashes: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    counts: Array = field(default_factory=lambda: np.empty(0, np.uint32))
    clicked: Array = field(default_factory=lambda: np.empty(0, bool))

    def in_range(self, hashes: Array) -> Array:
        """The positions of the hashes that the sample would hold if it had seen them."""
        is_full = len(self.hashes) >= _SAMPLE_SIZE
        return np.flatnonzero(hashes <= self.hashes[-1]) if is_full else np.arange(len(hashes))

    def merged(self, other: "_SmallestHashes") -> "_SmallestHashes":
        hashes, place = np.unique(np.concatenate([self.hashes, other.hashes]), return_inverse=True)
        counts = np.bincount(place, np.concatenate([self.counts, other.counts]))[:_SAMPLE_SIZE]
        clicks = np.bincount(place, np.concatenate([self.clicked, other.clicked]))[:_SAMPLE_SIZE]
        counts = np.minimum(counts, np.iinfo(np.uint32).max).astype(np.uint32)
        return _SmallestHashes(hashes[:_SAMPLE_SIZE].copy(), counts, clicks > 0)

    def copies(self) -> int:
        """How often a distinctive hash came: once, unless the whole log was given several times."""
        for copies in range(2, _MOST_COPIES + 1):
            # Chance never gives nine tenths of the hashes the same count, other than 1.
            if np.count_nonzero(self.counts == copies) > 0.9 * len(self.counts):
                return copies
        return 1

    @staticmethod
    def from_state(state: State) -> "_SmallestHashes":
        hashes = checked(state, "hashes", np.uint64, None)
        counts = checked(state, "counts", np.uint32, len(hashes))
        is_sample = len(hashes) <= _SAMPLE_SIZE and (hashes[1:] > hashes[:-1]).all() and counts.all()
        ensure(is_sample, "the fingerprint is not a sample of distinct hashes in order")
        return _SmallestHashes(hashes, counts, checked(state, "clicked", bool, len(hashes)))


class _Sampler:
    """Gathers hashes for a sample, and sorts them into it only once they are as many as it holds."""

    def __init__(self, sample: _SmallestHashes | None = None) -> None:
        self._sample, self._waiting = sample or _SmallestHashes(), list[tuple[Array, Array]]()
        self._waiting_hashes = 0

    def add(self, hashes: Array, label: Array | None = None) -> None:
        chosen = self._sample.in_range(hashes)
        if len(chosen):
            self._waiting.append(
                (hashes[chosen], np.zeros(len(chosen), bool) if label is None else label[chosen] > 0)
            )
            self._waiting_hashes += len(chosen)
        if self._waiting_hashes >= _SAMPLE_SIZE:
            self._sample, self._waiting, self._waiting_hashes = self.sample(), [], 0

    def sample(self) -> _SmallestHashes:
        if not self._waiting:
            return self._sample
        hashes, clicked = map(np.concatenate, zip(*self._waiting, strict=True))
        return self._sample.merged(_SmallestHashes(hashes, np.ones(len(hashes), np.uint32), clicked))


class _Matches:
    """Counts how often other hashes meet those of a sample."""

    def __init__(self, sample: _SmallestHashes) -> None:
        self.sample, self.copies = sample, sample.copies()
        self.distinctive = sample.counts == self.copies
        self.compared = 0
        self.hits = np.zeros(len(sample.hashes), np.int64)
        self.labels = np.zeros((2, 2), np.int64)
        """Hits on distinctive rows, by the training row's label and then the other's."""

    def add(self, hashes: Array, label: Array | None = None) -> None:
        known = self.sample.hashes
        if not len(known):
            return
        chosen = self.sample.in_range(hashes)
        self.compared += len(chosen)
        place = np.searchsorted(known[:-1], hashes[chosen])
        hit = (known[place] == hashes[chosen]) & self.distinctive[place]
        np.add.at(self.hits, place[hit], 1)
        if label is not None:
            cell = 2 * self.sample.clicked[place[hit]] + (label[chosen[hit]] > 0)
            self.labels += np.bincount(cell, minlength=4).reshape(2, 2)

    def labels_differ(self) -> bool:
        """Whether the equal rows are other impressions, with labels of their own.

        Labels of one class may be stand-ins, and show nothing.
        """
        trained, given = self.labels.sum(axis=1), self.labels.sum(axis=0)
        if not (trained.all() and given.all()):
            return False
        by_chance = trained @ given[::-1] / given.sum()
        # A returning user's labels are alike, so they differ less than chance has it: allow for a quarter.
        return bool(self.labels[0, 1] + self.labels[1, 0] > by_chance / 4)

    def overlap(self, least_share: float) -> Overlap:
        """The share of training rows that explains the hits, if it is surely above `least_share`."""
        counts, copies = self.sample.counts, self.copies
        # One hash counts no more than it did in training, so that a row that has become common is no proof.
        hits = int(np.minimum(self.hits, copies).sum())
        if not hits:
            return Overlap()
        total, distinctive = int(counts.sum()), np.count_nonzero(self.distinctive)
        repeated = np.count_nonzero(counts == copies + 1)
        # The chances that a training row and a new one hit a distinctive hash; the second with its error.
        if_trained, if_new = copies * distinctive / total, (copies + 1) * repeated / total
        at_most = (copies + 1) * (repeated + 3 * math.sqrt(repeated) + 3) / total
        if if_trained < 2 * at_most:
            return Overlap()
        null = at_most + least_share * (if_trained - at_most)
        if binomial_tail(hits, self.compared, null) > _SIGNIFICANCE:
            return Overlap()
        share = min((self.hits.sum() / self.compared - if_new) / (if_trained - if_new), 1.0)
        by_chance = (1 - share) * self.compared * if_new / distinctive
        coverage = 1 - (1 - np.count_nonzero(self.hits) / distinctive) / max(1 - by_chance, 0.5)
        return Overlap(float(share), max(float(coverage), 0.0))
