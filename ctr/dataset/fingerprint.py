"""A small fingerprint of the training rows, which estimates how many of some other rows are among them.

It holds two bottom-k samples, which keep the k smallest hashes seen: one of single rows, and one of runs of
consecutive rows. Single rows are recognised in any order, but only if they are *distinctive*, meaning that
they occur once in the log. Runs also work for a log with a few coarse columns, in which every row repeats.

A new row may equal a training row by chance. The Good-Turing estimate gives that chance from the repeats
among the training rows: it is as likely that a new row equals a row seen once as that a training row belongs
to a pair of equal rows.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ctr._core.state import State, checked, ensure, nest, part
from ctr._core.tails import binomial_tail
from ctr.dataset.hashing import row_hashes, run_hashes
from ctr.dataset.rows import Array, Rows

# Stored fingerprints depend on the next three constants.
_SAMPLE_SIZE = 10_000  # two samples, at 13 bytes for each hash, make 260 KB
_RUN_LENGTH = 32  # even if a row carries only one bit, runs this long are distinct in a log of millions
# The fewest changes from row to row that a run must have. Any two logs that are sorted by a coarse column
# share runs with fewer.
_MIN_CHANGES = 8

# Smaller overlaps are not reported. Logs drift, so new rows can repeat the training rows more often than the
# training rows repeated each other.
_MIN_SHARE_BY_ROWS = 0.05
_MIN_SHARE_BY_RUNS = 0.01
_SIGNIFICANCE = 1e-6
# A log that was given up to this many times over is detected, so its repeats are not put down to chance.
_MAX_COPIES = 4

_NO_TIME = -1e300

Verdict = Literal["none", "some", "most"]


@dataclass(frozen=True)
class Overlap:
    """The estimated overlap of some rows with the training rows. It is 0 if chance explains the matches.

    Attributes:
        share: The share of the compared rows that are training rows.
        coverage: The share of the training rows that are among the compared rows.
    """

    share: float = 0.0
    coverage: float = 0.0

    @property
    def verdict(self) -> Verdict:
        """Whether none, some or most of the compared rows are training rows."""
        if self.share > 0.5:
            return "most"
        return "some" if self.share else "none"


class Fingerprint:
    """A fixed-size summary of the training rows. Add them in file order, in chunks of any size.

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
        self._rows = _HashSampler()
        self._runs = _HashSampler()
        self._run_hasher = _RunHasher()
        self.last_time = _NO_TIME
        """The latest time of any row."""

    def add(self, rows: Rows) -> None:
        """Add the next training rows."""
        hashes = row_hashes(rows)
        self._rows.add(hashes, rows.label)
        self._runs.add(self._run_hasher.hashes(hashes))
        if rows.time is not None:
            self.last_time = float(np.fmax.reduce(rows.time, initial=self.last_time))

    def merge(self, other: "Fingerprint") -> None:
        """Add the rows of another shard's fingerprint. Only the runs that span the two shards are lost."""
        self._rows = _HashSampler(self._rows.sample().merged(other._rows.sample()))
        self._runs = _HashSampler(self._runs.sample().merged(other._runs.sample()))
        self._run_hasher = _RunHasher(other._run_hasher.tail)
        self.last_time = max(self.last_time, other.last_time)

    def recogniser(self) -> "Recogniser":
        """Return a row-by-row test for the rows added so far. It uses runs if few rows are distinctive."""
        rows = self._rows.sample()
        copies = rows.copies()
        distinctive_rows = np.count_nonzero(rows.counts == copies) * copies
        last_time = np.inf if self.last_time == _NO_TIME else self.last_time
        if distinctive_rows >= 0.8 * rows.counts.sum():
            return Recogniser(rows, 1, self._run_hasher.tail, last_time)
        return Recogniser(self._runs.sample(), _RUN_LENGTH, self._run_hasher.tail, last_time)

    def matcher(self) -> "Matcher":
        """Return a `Matcher` that compares other rows with the rows added so far."""
        return Matcher(self._rows.sample(), self._runs.sample())

    def state(self) -> State:
        """Return the fingerprint as named arrays."""
        samples = {"rows": vars(self._rows.sample()), "runs": vars(self._runs.sample())}
        return nest(samples) | {"tail": self._run_hasher.tail, "last_time": np.array([self.last_time])}

    @staticmethod
    def from_state(state: State) -> "Fingerprint":
        """Rebuild a fingerprint from its `state`, or raise a `ModelFileError` if that is damaged."""
        fingerprint = Fingerprint()
        fingerprint._rows = _HashSampler(_SmallestHashes.from_state(part(state, "rows")))
        fingerprint._runs = _HashSampler(_SmallestHashes.from_state(part(state, "runs")))
        tail = checked(state, "tail", np.uint64, None)
        ensure(len(tail) < _RUN_LENGTH, "the fingerprint's tail is too long")
        fingerprint._run_hasher = _RunHasher(tail)
        fingerprint.last_time = checked(state, "last_time", np.float64, 1).item()
        return fingerprint


class Matcher:
    """An estimator of the overlap between other rows and a fingerprint's training rows.

    Add the other rows in file order. They must have the training rows' layout, and need not have labels.
    """

    def __init__(self, rows: "_SmallestHashes", runs: "_SmallestHashes") -> None:
        self._rows = _HitCounter(rows)
        self._runs = _HitCounter(runs)
        self._run_hasher = _RunHasher()

    def add(self, rows: Rows) -> None:
        """Compare the next rows with the training rows."""
        hashes = row_hashes(rows)
        self._rows.add(hashes, rows.label)
        self._runs.add(self._run_hasher.hashes(hashes))

    def merge(self, other: "Matcher") -> None:
        """Add the counts of another matcher of the same fingerprint."""
        self._rows.merge(other._rows)
        self._runs.merge(other._runs)

    def labels_differ(self) -> bool:
        """Return whether the rows that match are further impressions, as their other labels show."""
        return self._rows.labels_differ()

    def overlap(self) -> Overlap:
        """Return the overlap of all rows added so far: the larger of the estimates by rows and by runs."""
        runs = self._runs.overlap(_MIN_SHARE_BY_RUNS)
        rows = Overlap() if self._rows.labels_differ() else self._rows.overlap(_MIN_SHARE_BY_ROWS)
        return Overlap(max(rows.share, runs.share), max(rows.coverage, runs.coverage))


@dataclass(frozen=True)
class Recogniser:
    """A row-by-row test of whether rows are training rows, for a stream that must skip them.

    Each row gets one of four findings. `KNOWN` and `NEW` say that it is or is not a training row. `UNKNOWN`
    says that its hash is outside the sampled range. `LAST` says that it ends the same run of rows that ended
    the training log.

    Attributes:
        sample: The sampled hashes of the training rows, or of their runs.
        run_length: The number of rows behind each hash in `sample`. It is 1 unless rows repeat by chance.
        tail: The hashes of the last training rows.
        last_time: The latest time of any training row, or infinity if they had no times.
    """

    NEW = -1
    UNKNOWN = 0
    KNOWN = 1
    LAST = 2
    LOOKBACK = _RUN_LENGTH - 1

    sample: "_SmallestHashes"
    run_length: int
    tail: Array
    last_time: float

    def probe(self, before: Array, hashes: Array) -> Array:
        """Return a finding for each row in `hashes`. `before` holds up to `LOOKBACK` earlier rows' hashes."""
        findings = np.zeros(len(hashes), np.int8)  # UNKNOWN
        history = np.concatenate([before, hashes])

        def runs_ending_here(length: int) -> Array:
            """Hash the run that ends at each new row. The first rows have none if `before` is short."""
            runs = history if length == 1 else run_hashes(history, length, 0)
            return runs[max(len(runs) - len(hashes), 0) :]

        known = self.sample.hashes
        if len(known):
            runs = runs_ending_here(self.run_length)
            chosen = self.sample.in_range(runs)
            is_known = known[np.searchsorted(known[:-1], runs[chosen])] == runs[chosen]
            findings[chosen + len(hashes) - len(runs)] = np.where(is_known, self.KNOWN, self.NEW)
        if len(self.tail) > 1:
            runs = runs_ending_here(len(self.tail))
            is_last = runs == run_hashes(self.tail, len(self.tail), 0)
            findings[len(hashes) - len(runs) :][is_last] = self.LAST
        return findings


@dataclass
class _RunHasher:
    """A hasher of runs of rows that carries the last rows of each chunk over to the next."""

    tail: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    """The hashes of the last rows, which begin the next runs."""

    def hashes(self, row_hashes: Array) -> Array:
        """Return a hash of each run that ends among these rows and is varied enough to count as evidence."""
        history = np.concatenate([self.tail, row_hashes])
        self.tail = history[1 - _RUN_LENGTH :].copy()
        return run_hashes(history, _RUN_LENGTH, _MIN_CHANGES)


@dataclass(frozen=True)
class _SmallestHashes:
    """A bottom-k sample of hashes.

    It holds the smallest distinct hashes in ascending order, how often each occurred, and whether any of its
    rows was clicked.
    """

    hashes: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    counts: Array = field(default_factory=lambda: np.empty(0, np.uint32))
    clicked: Array = field(default_factory=lambda: np.empty(0, bool))

    def in_range(self, hashes: Array) -> Array:
        """Return the positions of the `hashes` that are small enough to belong in the sample."""
        is_full = len(self.hashes) >= _SAMPLE_SIZE
        return np.flatnonzero(hashes <= self.hashes[-1]) if is_full else np.arange(len(hashes))

    def merged(self, other: "_SmallestHashes") -> "_SmallestHashes":
        """Return the sample of the hashes behind both samples."""
        hashes, place = np.unique(np.concatenate([self.hashes, other.hashes]), return_inverse=True)
        counts = np.bincount(place, np.concatenate([self.counts, other.counts]))[:_SAMPLE_SIZE]
        clicks = np.bincount(place, np.concatenate([self.clicked, other.clicked]))[:_SAMPLE_SIZE]
        counts = np.minimum(counts, np.iinfo(np.uint32).max).astype(np.uint32)
        return _SmallestHashes(hashes[:_SAMPLE_SIZE].copy(), counts, clicks > 0)

    def copies(self) -> int:
        """Return the count of a distinctive hash, which is 1 unless the whole log was given several times."""
        for copies in range(2, _MAX_COPIES + 1):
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


class _HashSampler:
    """A builder of `_SmallestHashes`. To save sorting, it merges in new hashes a sample's worth at a time."""

    def __init__(self, sample: _SmallestHashes | None = None) -> None:
        self._sample = sample or _SmallestHashes()
        self._waiting: list[tuple[Array, Array]] = []  # hashes, and whether each was clicked
        self._waiting_hashes = 0

    def add(self, hashes: Array, label: Array | None = None) -> None:
        chosen = self._sample.in_range(hashes)
        if len(chosen):
            clicked = np.zeros(len(chosen), bool) if label is None else label[chosen] > 0
            self._waiting.append((hashes[chosen], clicked))
            self._waiting_hashes += len(chosen)
        if self._waiting_hashes >= _SAMPLE_SIZE:
            self.sample()

    def sample(self) -> _SmallestHashes:
        """Merge in the waiting hashes, and return the sample of all that have been added."""
        if self._waiting:
            hashes, clicked = map(np.concatenate, zip(*self._waiting, strict=True))
            self._sample = self._sample.merged(
                _SmallestHashes(hashes, np.ones(len(hashes), np.uint32), clicked)
            )
            self._waiting = []
            self._waiting_hashes = 0
        return self._sample


class _HitCounter:
    """A count of *hits*: the times that another row's hash equals a distinctive hash of a sample."""

    def __init__(self, sample: _SmallestHashes) -> None:
        self.sample = sample
        self.copies = sample.copies()
        self.distinctive = sample.counts == self.copies
        self.compared = 0
        """How many of the other hashes were within the sample's range."""
        self.hits = np.zeros(len(sample.hashes), np.int64)
        self.labels = np.zeros((2, 2), np.int64)
        """The hits, indexed by the training row's label and then by the other row's."""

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

    def merge(self, other: "_HitCounter") -> None:
        self.compared += other.compared
        self.hits = self.hits + other.hits
        self.labels = self.labels + other.labels

    def labels_differ(self) -> bool:
        """Return whether the matched rows' labels disagree so often that they are different impressions.

        Labels that are all of one class may be placeholders, so they count as no evidence.
        """
        trained = self.labels.sum(axis=1)
        given = self.labels.sum(axis=0)
        if not (trained.all() and given.all()):
            return False
        disagreements = self.labels[0, 1] + self.labels[1, 0]
        if_independent = trained @ given[::-1] / given.sum()
        # A returning user's labels disagree less often than independent ones, so a quarter of that is enough.
        return bool(disagreements > if_independent / 4)

    def overlap(self, min_share: float) -> Overlap:
        """Return the overlap that explains the hits, or none unless it is significantly above `min_share`."""
        counts = self.sample.counts
        copies = self.copies
        # Cap each hash's hits at its count in training, so that a row that has become common is no proof.
        hits = int(np.minimum(self.hits, copies).sum())
        if not hits:
            return Overlap()
        total = int(counts.sum())
        distinctive = np.count_nonzero(self.distinctive)
        repeated = np.count_nonzero(counts == copies + 1)

        # The chance of a hit for a training row, and for a new row (Good-Turing), with its upper bound.
        if_trained = copies * distinctive / total
        if_new = (copies + 1) * repeated / total
        if_new_bound = (copies + 1) * (repeated + 3 * math.sqrt(repeated) + 3) / total
        if if_trained < 2 * if_new_bound:  # hits cannot tell the two kinds of row apart
            return Overlap()
        null_hit_rate = if_new_bound + min_share * (if_trained - if_new_bound)
        if binomial_tail(hits, self.compared, null_hit_rate) > _SIGNIFICANCE:
            return Overlap()

        share = min((self.hits.sum() / self.compared - if_new) / (if_trained - if_new), 1.0)
        hit_by_chance = (1 - share) * self.compared * if_new / distinctive
        coverage = 1 - (1 - np.count_nonzero(self.hits) / distinctive) / max(1 - hit_by_chance, 0.5)
        return Overlap(float(share), max(float(coverage), 0.0))
