"""A bounded hash table of sums that decay with time, for each id of a few columns.

The values of an id's latest instant are kept apart from its sums, and join them when the id next comes at
another time. So a row never reads what its own instant has added, however the rows are cut into batches.

Legend:
    ids      for each entry: its id, or `MISSING_KEY` if it is free. Entries come in buckets of `_WAYS`
    times    for each entry: when its id first came, the time to which its sums are decayed, and its instant
    sums     for each entry and value: the sum at each half-life, and last the sum of its latest instant
    starts   for each column: its first bucket; then the number of buckets
    clock    the latest instant that is trusted, and the one before; the instant of the last row that was
             added; and how many instants in a row have been far behind the latest
"""

# Inside kernels, numpy's scalar types are casts to machine types.
# mypy: disable-error-code="arg-type, assignment, operator, call-overload, type-var"

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctr._core.jit import inline, kernel
from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import KEY, MISSING_KEY, NUMBER, Array, offsets_of

NEVER = -(2**31)
"""The time of a row that has none, and of a sum that holds nothing. Other times are whole seconds."""
_FIRST, _DECAYED_TO, _INSTANT = range(3)
_LATEST, _BEFORE_LATEST, _LAST_ADDED, _BEHIND = range(4)
_WAYS = 8
_MOST_BEHIND = 256  # after this many instants far behind the clock, it is the clock that was wrong
PLAUSIBLE_GAP = 0.1
"""A lone instant that is this share of the longest half-life after all others may be rightly dated."""


@dataclass(frozen=True)
class Additions:
    """Rows to add: `ids` of shape (rows, columns), int32 `time`, and float32 `values` (rows, values)."""

    ids: Array
    time: Array
    values: Array


@dataclass(frozen=True)
class Readings:
    """What some rows have read. The last three are NaN where there was nothing to read.

    Attributes:
        sums: Shape (rows, columns, values, half-lives), as they stood when the table last had a row added.
        staleness: Shape (rows,): the seconds between each row and that last addition.
        since_first: Shape (rows, columns): the seconds since each id first came.
        since_last: Shape (rows, columns): the seconds since each id last came.
    """

    sums: Array
    staleness: Array
    since_first: Array
    since_last: Array


class Counters:
    """Decayed sums for each id. When a bucket is full, the id that came longest ago makes way."""

    def __init__(self, state: State, columns: int, values: int, half_lives: Array) -> None:
        self.half_lives = half_lives
        self.starts = checked(state, "starts", np.int64, columns + 1)
        ensure(self.starts[0] == 0 and (np.diff(self.starts) > 0).all(), "a counter's buckets are impossible")
        entries = int(self.starts[-1]) * _WAYS
        self.ids = checked(state, "ids", KEY, entries)
        self.times = checked(state, "times", np.int32, entries, 3)
        self.sums = checked(state, "sums", NUMBER, entries, values, len(half_lives) + 1)
        self.clock = checked(state, "clock", np.int32, 4)
        self._no_rows = Additions(
            np.empty((0, columns), KEY), np.empty(0, np.int32), np.empty((0, values), NUMBER)
        )

    @staticmethod
    def empty(sizes: Sequence[int], values: int, half_lives: Array) -> "Counters":
        """Return a table with about `sizes[i]` entries for column i."""
        starts = offsets_of(np.maximum(np.array(sizes, np.int64) // _WAYS, 1))
        entries = int(starts[-1]) * _WAYS
        state: State = {
            "starts": starts,
            "ids": np.zeros(entries, KEY),
            "times": np.zeros((entries, 3), np.int32),
            "sums": np.zeros((entries, values, len(half_lives) + 1), NUMBER),
            "clock": np.array([NEVER, NEVER, NEVER, 0], np.int32),
        }
        return Counters(state, len(sizes), values, half_lives)

    @property
    def sizes(self) -> list[int]:
        """The number of entries of each column."""
        return [int(buckets) * _WAYS for buckets in np.diff(self.starts)]

    @property
    def latest(self) -> int:
        """The time of the latest row that has been added, unless that one looks misdated."""
        latest, last_added = int(self.clock[_LATEST]), int(self.clock[_LAST_ADDED])
        return last_added if 0 < last_added - latest <= PLAUSIBLE_GAP * self.half_lives[-1] else latest

    def state(self) -> State:
        return {name: getattr(self, name) for name in ("starts", "ids", "times", "sums", "clock")}

    def add(self, additions: Additions) -> None:
        """Add rows, in order. Rows with no time, and missing ids, add nothing."""
        self.read(self._no_rows.ids, self._no_rows.time, additions)

    def read(
        self, ids: Array, time: Array, additions: Additions | None = None, added_before: Array | None = None
    ) -> Readings:
        """Read the sums of some rows' ids. With no `additions`, this changes nothing.

        Otherwise all the additions are made too: the first `added_before[i]` of them before row i is read.
        By default that is i of them, so that each row is read and then added.
        """
        added = additions or self._no_rows
        if added_before is None:
            added_before = np.arange(len(ids)) if additions else np.zeros(len(ids), np.int64)
        sums = np.zeros((*ids.shape, self.sums.shape[1], len(self.half_lives)), NUMBER)
        staleness = np.empty(len(ids), NUMBER)
        since = np.empty((2, *ids.shape), NUMBER)
        _read_while_adding(
            self.starts, self.ids, self.times, self.sums, self.clock, self.half_lives,
            added.ids, added.time, added.values, added_before,
            ids, time, sums, staleness, since,
        )  # fmt: skip
        return Readings(sums, staleness, since[0], since[1])


@inline
def _kept(seconds: int, half_life: float) -> float:
    """Return the share of a sum that is left after this many seconds, or all of it if they are negative."""
    return math.exp(-0.6931471805599453 * seconds / half_life) if seconds > 0 else 1.0


@inline
def _advance(clock: Array, now: int, near: float) -> None:
    """Move the clock for a new instant. Late rows never set it back, and a jump needs two that agree."""
    latest = np.int64(clock[_LATEST])
    if min(clock[_LAST_ADDED], now) > latest + near:
        clock[_BEFORE_LATEST] = latest
        latest = min(np.int64(clock[_LAST_ADDED]), now)
    if latest == NEVER or 0 < now - latest <= near:
        clock[_BEFORE_LATEST] = latest
        latest = now
    clock[_BEHIND] = clock[_BEHIND] + 1 if now < latest - near else 0
    if clock[_BEHIND] >= _MOST_BEHIND:
        clock[_BEFORE_LATEST] = clock[_LAST_ADDED]
        latest = now
    clock[_LATEST] = latest
    clock[_LAST_ADDED] = now


@inline
def _find(starts: Array, ids: Array, times: Array, column: int, key: int) -> int:
    """Return the entry that holds this id, or else the one that it should take."""
    buckets = np.uint64(starts[column + 1] - starts[column])
    first = (starts[column] + np.int64(np.uint64(key) * buckets >> np.uint64(32))) * _WAYS
    for entry in range(first, first + _WAYS):
        if ids[entry] == key or ids[entry] == MISSING_KEY:
            return entry
    oldest = first
    for entry in range(first + 1, first + _WAYS):
        if times[entry, _INSTANT] < times[oldest, _INSTANT]:
            oldest = entry
    return oldest


@inline
def _close_instant(times: Array, sums: Array, half_lives: Array, entry: int, now: int) -> None:
    """Move the values of an entry's latest instant into its sums, because its id has come again `now`.

    Wrong clocks must not leave the sums dated in the future, where they would never decay. So an instant
    that is later than `now` counts as `now`, and sums that are far ahead of it are dated afresh.
    """
    instant = min(np.int64(times[entry, _INSTANT]), now)
    decayed_to = np.int64(times[entry, _DECAYED_TO])
    if decayed_to == NEVER or decayed_to > instant + half_lives[-1]:
        decayed_to = instant
    for life in range(len(half_lives)):
        kept = _kept(abs(instant - decayed_to), half_lives[life])
        of_sum, of_instant = (kept, 1.0) if instant >= decayed_to else (1.0, kept)
        for value in range(sums.shape[1]):
            sums[entry, value, life] = of_sum * sums[entry, value, life] + of_instant * sums[entry, value, -1]
    for value in range(sums.shape[1]):
        sums[entry, value, -1] = 0
    times[entry, _FIRST] = min(times[entry, _FIRST], now)
    times[entry, _DECAYED_TO] = max(decayed_to, instant)
    times[entry, _INSTANT] = now


@kernel
def _read_while_adding(
    starts: Array, ids: Array, times: Array, sums: Array, clock: Array, half_lives: Array,
    added_ids: Array, added_time: Array, added_values: Array, added_before: Array,
    row_ids: Array, row_time: Array, row_sums: Array, staleness: Array, since: Array,
) -> None:  # fmt: skip
    """Do what `Counters.read` says. `row_sums` must be zero beforehand."""
    added = 0
    for row in range(len(row_ids) + 1):
        while added < (added_before[row] if row < len(row_ids) else len(added_ids)):
            now = np.int64(added_time[added])
            if now != NEVER and now != clock[_LAST_ADDED]:
                _advance(clock, now, half_lives[0])
            for column in range(len(starts) - 1):
                key = added_ids[added, column]
                if key == MISSING_KEY or now == NEVER:
                    continue
                entry = _find(starts, ids, times, column, key)
                if ids[entry] != key:
                    ids[entry] = key
                    times[entry, _FIRST] = times[entry, _INSTANT] = now
                    times[entry, _DECAYED_TO] = NEVER
                    sums[entry] = 0
                elif times[entry, _INSTANT] != now:
                    _close_instant(times, sums, half_lives, entry, now)
                for value in range(sums.shape[1]):
                    sums[entry, value, -1] += added_values[added, value]
            added += 1
        if row == len(row_ids):
            break

        # A row from before the last addition is as stale as one that is equally long after it. A row with
        # no time is one longest half-life stale.
        now = np.int64(row_time[row])
        last_added = np.int64(clock[_BEFORE_LATEST] if clock[_LATEST] == now else clock[_LATEST])
        if clock[_LATEST] < clock[_LAST_ADDED] < now:  # this row is the second to agree on a jump
            last_added = np.int64(clock[_LAST_ADDED])
        stale = np.int64(half_lives[-1]) if now == NEVER else abs(now - last_added)
        staleness[row] = np.nan if last_added == NEVER else stale
        for column in range(len(starts) - 1):
            since[0, row, column] = since[1, row, column] = np.nan
            key = row_ids[row, column]
            entry = _find(starts, ids, times, column, key)
            if key == MISSING_KEY or ids[entry] != key:
                continue
            decayed_to = np.int64(times[entry, _DECAYED_TO])
            instant = np.int64(times[entry, _INSTANT])
            last_came = decayed_to if instant == now else max(decayed_to, instant)
            if last_came == NEVER:
                continue
            since[0, row, column] = stale + max(last_added - times[entry, _FIRST], 0)
            since[1, row, column] = stale + max(last_added - last_came, 0)
            for life in range(len(half_lives)):
                of_sum = _kept(last_added - decayed_to, half_lives[life])
                of_instant = 0.0 if instant == now else _kept(last_added - instant, half_lives[life])
                for value in range(sums.shape[1]):
                    row_sums[row, column, value, life] = (
                        of_sum * sums[entry, value, life] + of_instant * sums[entry, value, -1]
                    )
