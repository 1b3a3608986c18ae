"""The click joiner, which labels impressions by their clicks, in event time.

Each impression, and each click that has no impression yet, is an entry in one queue, in order of arrival.
Three marks divide the queue:

    forgotten ... | _OLDEST  closed, but remembered | _OPEN  windows still open | _END  room to grow

Entries whose ids have the same hash bucket are chained from newest to oldest. A search stops below _OLDEST,
so nothing is ever deleted from a chain.

A feed is the impressions of one partition, or its clicks. Its watermark is how far in time it has come. A
window closes when the watermark of every feed has passed its end, or when the impressions are further past
its end than the lateness allows.

The kernels' arrays:

    ids, times, kinds, contents   for each entry: its id's hash, its time, its kind, and its features' hash
    before                        for each entry: the next older entry in its chain, or -1
    newest                        for each hash bucket: its newest entry, or -1
    tally                         the COUNTS, and then the three marks
    feeds                         a row for each feed: 2p for partition p's impressions, 2p + 1 for its clicks
    block                         the times of the latest impressions; last, the median of the last full block
    verdicts                      for each impression whose window closes: its label, or _LEFT_OUT
"""

# Inside kernels, numpy's scalar types are casts to machine types.
# mypy: disable-error-code="arg-type, assignment, return-value"

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctr._core.jit import inline, kernel
from ctr._core.state import State, ensure, nest, part
from ctr.dataset.backlog import Backlog
from ctr.dataset.hashing import row_hashes
from ctr.dataset.rows import NUMBER, Array, Rows

ANOMALY_COUNTS = (
    "duplicate_impressions", "duplicate_clicks", "late_impressions", "late_clicks", "orphan_clicks",
    "misdated_impressions", "overflow_impressions", "ambiguous_impressions",
)  # fmt: skip
COUNTS = ("impressions", "clicks", *ANOMALY_COUNTS)

# Places in the tally.
_IMPRESSIONS, _CLICKS, _TWICE_SHOWN, _TWICE_CLICKED, _LATE_SHOWN, _LATE_CLICKED = range(6)
_ORPHANS, _MISDATED, _OVERFLOW, _AMBIGUOUS = range(6, 10)
_OLDEST, _OPEN, _END = range(10, 13)
# The kinds of entry. The first two are impressions, and equal their labels. An early click has no impression
# yet, and a claimed click has since met its impression. An impression that is left out is not learned.
_UNCLICKED, _CLICKED, _EARLY_CLICK, _CLAIMED_CLICK, _LEFT_OUT = range(5)

# A feed's watermark is the median time of this many latest events, so that a few absurd ones do not move it.
_LATEST = 15
# A feed's row holds those times, then its number of events, and then its watermark.
_SEEN = _LATEST
_WATERMARK = _LATEST + 1
# Lateness closes windows without their clicks, so it goes by the median time of many more impressions.
_BLOCK = 1001


@dataclass(frozen=True)
class Events:
    """Impressions and clicks, in order of arrival."""

    id: Array  # (events,) uint64 hashes
    time: Array  # (events,) float64 seconds
    is_click: Array  # (events,) bool
    rows: Rows  # one for each event; those of clicks are not used
    partition: Array | None = None  # (events,) integers from 0, which keep their meaning in a stream's life

    def __len__(self) -> int:
        return len(self.id)

    def span(self, start: int, stop: int) -> "Events":
        """Return a view of the events from `start` up to `stop`."""
        arrays = {name: array[start:stop] for name, array in self._arrays().items()}
        return Events(rows=self.rows.span(start, stop), **arrays)

    def take(self, index: Array) -> "Events":
        """Return a copy of the events at these indices."""
        return Events(
            rows=self.rows.take(index), **{name: array[index] for name, array in self._arrays().items()}
        )

    @staticmethod
    def concat(parts: Sequence["Events"]) -> "Events":
        """Return the events of all the parts, end to end."""
        by_part = [events._arrays() for events in parts]
        arrays = {name: np.concatenate([each[name] for each in by_part]) for name in by_part[0]}
        return Events(rows=Rows.concat([events.rows for events in parts]), **arrays)

    def state(self) -> State:
        return self._arrays() | nest({"rows": self.rows.state()})

    @staticmethod
    def from_state(state: State) -> "Events":
        rows = Rows.from_state(part(state, "rows"))
        return Events(state["id"], state["time"], state["is_click"], rows, state["partition"])

    def _arrays(self) -> dict[str, Any]:
        partition = (
            np.zeros(len(self), np.int64) if self.partition is None else self.partition.astype(np.int64)
        )
        return {"id": self.id, "time": self.time, "is_click": self.is_click, "partition": partition}


class Joiner:
    """Emits each impression, clicked or not, when its window closes. An empty `state` starts a new one."""

    def __init__(self, window: float, lateness: float, max_pending: int, state: State) -> None:
        self._limits = (float(window), float(lateness), max_pending)
        state = state or _empty_state()
        self.pending = Backlog(part(state, "pending"))
        """The rows of the impressions whose windows are open."""
        self._tally = state["tally"]
        self._feeds = state["feeds"]
        self._block = state["block"]
        self._id = state["id"]
        self._time = state["time"]
        self._kind = state["kind"]
        self._content = state["content"]  # 0 where it is unknown
        self._check_state(state)
        self._make_room(0)

    @property
    def counts(self) -> dict[str, int]:
        """The `COUNTS` by name, and the number of open windows as `pending`."""
        return dict(zip(COUNTS, self._tally.tolist(), strict=False)) | {"pending": len(self.pending)}

    @property
    def click_lag(self) -> float | None:
        """The seconds by which the slowest feed of clicks is behind the foremost feed of impressions."""
        impressions = _active_watermarks(self._feeds[::2])
        clicks = _active_watermarks(self._feeds[1::2])
        if not (len(impressions) and len(clicks)):
            return None
        return max(float(impressions.max() - clicks.min()), 0.0)

    def join(self, events: Events, serve: Callable[[Rows], Rows]) -> Rows | None:
        """Take the next events, and return the labelled rows whose windows they close.

        The impressions that open a window go through `serve`, so it meets no second delivery of any.
        """
        size = len(events.id)
        if self._tally[_END] + size > len(self._id):
            self._make_room(size)
        feed = events.is_click.astype(np.int64) + (0 if events.partition is None else 2 * events.partition)
        new_feeds = max(feed.max(initial=0) + 1 - len(self._feeds), 0)
        self._feeds = np.pad(self._feeds, ((0, new_feeds), (0, 0)))
        # A second delivery of an impression may have another time, but not another ad.
        content = np.maximum(row_hashes(replace(events.rows, time=None)).astype(np.uint32), 1)
        queued = np.zeros(size, bool)
        verdicts = np.empty(len(self.pending) + size, np.uint8)
        closed = _join(
            events.id, events.time, feed, content, self._limits, self._id, self._time, self._kind,
            self._content, self._before, self._newest, self._tally, self._feeds, self._block, queued,
            verdicts,
        )  # fmt: skip
        self.pending.append(serve(events.rows.take(np.flatnonzero(queued))))
        return self._emit(verdicts[:closed])

    def flush(self) -> Rows | None:
        """Close every window now, and return the labelled rows."""
        verdicts = np.empty(len(self.pending), np.uint8)
        _close(np.inf, (np.inf, np.inf), self._limits, self._time, self._kind, self._tally, verdicts, 0)
        return self._emit(verdicts)

    def state(self) -> State:
        """Return the arrays from which the constructor restores this joiner."""
        watermarks = {"feeds": self._feeds, "block": self._block}
        return self._remembered() | watermarks | nest({"pending": self.pending.state()})

    def _check_state(self, state: State) -> None:
        """Refuse stored arrays that the kernels, which check no bounds, could not run on."""
        entries = len(self._id)
        for name, empty in _empty_state().items():
            array = state[name]
            length = {"tally": _END + 1, "block": _BLOCK + 1, "feeds": len(array)}.get(name, entries)
            fits = array.dtype == empty.dtype and array.shape == (length, *empty.shape[1:])
            ensure(fits, f"the joiner's array {name!r} has the wrong type or shape")
        oldest, first_open, end = self._tally[_OLDEST:]
        ensure(0 <= oldest <= first_open <= end <= entries, "the joiner's queue is out of order")
        is_click = np.isin(self._kind[first_open:end], (_EARLY_CLICK, _CLAIMED_CLICK))
        ensure(np.count_nonzero(~is_click) == len(self.pending), "the open windows do not match their rows")

    def _remembered(self) -> State:
        """Return the entries that are not forgotten, and the tally with its marks counted from the first."""
        remembered = slice(self._tally[_OLDEST], self._tally[_END])
        tally = self._tally.copy()
        tally[_OLDEST:] -= remembered.start
        entries = {"id": self._id, "time": self._time, "kind": self._kind, "content": self._content}
        return {name: array[remembered] for name, array in entries.items()} | {"tally": tally}

    def _make_room(self, events: int) -> None:
        """Drop the forgotten entries, and make room for as many as remain plus four times `events`."""
        remembered = self._remembered()
        room = (0, len(remembered["id"]) + 4 * events)
        self._tally = remembered["tally"]
        self._id = np.pad(remembered["id"], room)
        self._time = np.pad(remembered["time"], room)
        self._kind = np.pad(remembered["kind"], room)
        self._content = np.pad(remembered["content"], room)
        self._before = np.empty(len(self._id), np.int64)
        self._newest = np.full(len(self._id) + 1, -1)
        _chain_all(self._id, self._before, self._newest, self._tally[_END])

    def _emit(self, verdicts: Array) -> Rows | None:
        """Remove the oldest pending rows, one for each verdict, and return those that have a label."""
        if not len(verdicts):
            return None
        rows = replace(self.pending.pop(len(verdicts)), label=verdicts.astype(NUMBER))
        return rows.where(verdicts <= _CLICKED)


def _empty_state() -> State:
    return {
        "tally": np.zeros(_END + 1, np.int64),
        "feeds": np.zeros((0, _WATERMARK + 1)),
        "block": np.full(_BLOCK + 1, -np.inf),
        "id": np.empty(0, np.uint64),
        "time": np.empty(0),
        "kind": np.empty(0, np.uint8),
        "content": np.empty(0, np.uint32),
    }


def _active_watermarks(feeds: Array) -> Array:
    """Return the watermarks of the feeds that have had an event."""
    return feeds[feeds[:, _SEEN] > 0, _WATERMARK]


@inline
def _chain(entry: int, ids: Array, before: Array, newest: Array) -> None:
    """Put an entry at the head of its bucket's chain."""
    bucket = ids[entry] % np.uint64(len(newest))
    before[entry] = newest[bucket]
    newest[bucket] = entry


@kernel
def _chain_all(ids: Array, before: Array, newest: Array, entries: int) -> None:
    for entry in range(entries):
        _chain(entry, ids, before, newest)


@inline
def _advance_watermark(feeds: Array, feed: int, time: float) -> None:
    """Record an event's time, and set its feed's watermark to the lower median of the latest times."""
    seen = int(feeds[feed, _SEEN])
    feeds[feed, seen % _LATEST] = time
    feeds[feed, _SEEN] = seen + 1
    count = min(seen + 1, _LATEST)
    median = np.inf
    for candidate in range(count):
        rank = 0
        for other in range(count):
            rank += feeds[feed, other] <= feeds[feed, candidate]
        median = min(median, feeds[feed, candidate] if 2 * rank >= count else np.inf)
    feeds[feed, _WATERMARK] = median


@inline
def _watermarks(feeds: Array) -> tuple[float, tuple[float, float]]:
    """Return the lowest watermark of all, and the highest of impressions and of clicks.

    The lowest is minus infinity until both kinds of event have come.
    """
    lowest = np.inf
    shown = -np.inf
    clicked = -np.inf
    for feed in range(len(feeds)):
        if feeds[feed, _SEEN]:
            watermark = feeds[feed, _WATERMARK]
            lowest = min(lowest, watermark)
            shown, clicked = (
                (shown, max(clicked, watermark)) if feed % 2 else (max(shown, watermark), clicked)
            )
    return min(lowest, shown, clicked), (shown, clicked)


@kernel
def _close(
    passed: float, foremost: tuple[float, float], limits: tuple[float, float, int], times: Array,
    kinds: Array, tally: Array, verdicts: Array, closed: int,
) -> int:  # fmt: skip
    """Close the windows that end before the time `passed`, and forget old entries.

    `foremost` has the highest watermarks of impressions and of clicks. `closed` is the number of verdicts so
    far, and the new number is returned.
    """
    window, lateness, max_pending = limits
    while tally[_OPEN] < tally[_END]:
        entry = tally[_OPEN]
        is_click = _EARLY_CLICK <= kinds[entry] <= _CLAIMED_CLICK
        # An entry from the far future would block the queue for good. Such an entry is ahead of its own
        # feed, and of most of five entries sampled from those that came after it.
        later = tally[_END] - entry
        behind = 0
        if times[entry] > (foremost[1] if is_click else foremost[0]) + window and later > min(
            2 * _BLOCK, max_pending - 1
        ):
            for fifth in range(1, 6):
                behind += times[entry + (later - 1) * fifth // 5] + window < times[entry]
        misdated = behind > 2
        if not (misdated or times[entry] + window < passed):
            break
        tally[_OPEN] += 1
        if is_click:
            tally[_ORPHANS] += kinds[entry] == _EARLY_CLICK
            continue
        verdicts[closed] = _LEFT_OUT if misdated else kinds[entry]
        tally[_MISDATED] += misdated and kinds[entry] != _LEFT_OUT
        closed += 1
    # Forget a closed entry after two windows, or if it is misdated, or if too many are remembered.
    while tally[_OLDEST] < tally[_OPEN] and (
        times[tally[_OLDEST]] + 2 * window < passed
        or times[tally[_OLDEST]] > foremost[0] + 2 * window + lateness
        or tally[_OPEN] - tally[_OLDEST] > max_pending
    ):
        tally[_OLDEST] += 1
    return closed


@kernel
def _join(
    event_id: Array, event_time: Array, event_feed: Array, event_content: Array,
    limits: tuple[float, float, int], ids: Array, times: Array, kinds: Array, contents: Array, before: Array,
    newest: Array, tally: Array, feeds: Array, block: Array, queued: Array, verdicts: Array,
) -> int:  # fmt: skip
    """Take events in order. Mark in `queued` those that open a window, and return the number of verdicts."""
    window, lateness, max_pending = limits
    closed = np.int64(0)
    for event in range(len(event_id)):
        time = event_time[event]
        is_click = event_feed[event] % 2
        _advance_watermark(feeds, event_feed[event], time)
        if not is_click:
            block[tally[_IMPRESSIONS] % _BLOCK] = time
            if (tally[_IMPRESSIONS] + 1) % _BLOCK == 0:
                block[_BLOCK] = np.median(block[:_BLOCK])
        lowest, foremost = _watermarks(feeds)
        passed = max(lowest, min(block[_BLOCK], foremost[0]) - lateness)
        is_full = tally[_END] - tally[_OPEN] >= max_pending

        # Find the newest entry with this event's id.
        earlier = newest[event_id[event] % np.uint64(len(newest))]
        while earlier >= tally[_OLDEST] and ids[earlier] != event_id[event]:
            earlier = before[earlier]
        is_known = earlier >= tally[_OLDEST]
        kind = -1  # of the entry to add, if any
        if is_click:
            tally[_CLICKS] += 1
            if not is_known:
                tally[_ORPHANS] += is_full
                kind = -1 if is_full else _EARLY_CLICK
            elif kinds[earlier] != _UNCLICKED:
                tally[_TWICE_CLICKED] += kinds[earlier] != _LEFT_OUT
            elif earlier < tally[_OPEN] or time > times[earlier] + window:
                tally[_LATE_CLICKED] += 1
            else:
                kinds[earlier] = _CLICKED
        else:
            tally[_IMPRESSIONS] += 1
            if is_known and not _EARLY_CLICK <= kinds[earlier] <= _CLAIMED_CLICK:
                if contents[earlier] == 0 or contents[earlier] == event_content[event]:
                    tally[_TWICE_SHOWN] += 1
                else:
                    # Two impressions share an id. A click could be for either, so both are left out.
                    tally[_AMBIGUOUS] += 1 + (earlier >= tally[_OPEN] and kinds[earlier] != _LEFT_OUT)
                    kinds[earlier] = _LEFT_OUT
            elif time + window < passed:
                tally[_LATE_SHOWN] += 1
            elif is_full:
                # Turning new impressions away leaves the labels unbiased; closing windows early would not.
                tally[_OVERFLOW] += 1
            else:
                queued[event] = True
                kind = _UNCLICKED
                if is_known:  # its click came first
                    kind = _CLICKED if times[earlier] <= time + window else _UNCLICKED
                    tally[_LATE_CLICKED] += kind == _UNCLICKED
                    tally[_ORPHANS] -= earlier < tally[_OPEN]
                    kinds[earlier] = _CLAIMED_CLICK
        if kind >= 0:
            entry = tally[_END]
            ids[entry] = event_id[event]
            times[entry] = time
            kinds[entry] = kind
            contents[entry] = event_content[event]
            _chain(entry, ids, before, newest)
            tally[_END] += 1
        closed = _close(passed, foremost, limits, times, kinds, tally, verdicts, closed)
    return closed
