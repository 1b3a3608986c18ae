"""The click joiner: labels impressions by their clicks, in event time.

Each impression, and each click that has no impression yet, is an entry in one queue, in order of arrival:

    forgotten ... | _OLDEST  closed, but remembered | _OPEN  windows still open | _END  room to grow

Entries with the same hash bucket are chained from newest to oldest. A search stops below _OLDEST, so
nothing is ever deleted from a chain.

The impressions of a partition are one feed, and its clicks another. A window closes when the watermark of
every feed has passed it, or when the impressions are further past it than the lateness allows.
"""

# Inside kernels, numpy's scalar types are casts to machine types.
# mypy: disable-error-code="arg-type, assignment, return-value"

from dataclasses import dataclass, replace

import numpy as np

from ctr._core.jit import inline, kernel
from ctr._core.state import State, nest, part
from ctr.dataset.hashing import row_hashes
from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.streaming.backlog import Backlog

COUNTS = (
    "impressions", "clicks", "duplicate_impressions", "duplicate_clicks", "late_impressions", "late_clicks",
    "orphan_clicks", "misdated_impressions", "overflow_impressions", "ambiguous_impressions",
)  # fmt: skip

# The tally: COUNTS, then the queue's marks.
_IMPRESSIONS, _CLICKS, _TWICE_SHOWN, _TWICE_CLICKED, _LATE_SHOWN, _LATE_CLICKED = range(6)
_ORPHANS, _MISDATED, _OVERFLOW, _AMBIGUOUS = range(6, 10)
_OLDEST, _OPEN, _END = range(10, 13)
# The kinds of entry. A closed impression's verdict is its label, or _SHARED if it is left out.
_UNCLICKED, _CLICKED, _EARLY_CLICK, _CLAIMED_CLICK, _SHARED = range(5)

# A feed's watermark is the middle time of its latest events, so that a few absurd ones do not move it.
_LATEST = 15
_SEEN, _WATERMARK = _LATEST, _LATEST + 1  # a feed's row holds those times, then these
# Lateness closes windows without the clicks, so it goes by the middle time of many more impressions.
_BLOCK = 1001


@dataclass(frozen=True)
class Events:
    """Impressions and clicks, in order of arrival."""

    id: Array  # (events,) uint64 hashes
    time: Array  # (events,) float64 seconds
    is_click: Array  # (events,) bool
    rows: Rows  # one for each event; those of clicks are not used
    partition: Array | None = None  # (events,) integers from 0, which keep their meaning in a stream's life


class Joiner:
    """Emits each impression, clicked or not, when its window closes."""

    def __init__(self, window: float, lateness: float, max_pending: int, state: State) -> None:
        self._limits = (float(window), float(lateness), max_pending)
        self.pending = Backlog(part(state, "pending"))
        self._tally = state.get("tally", np.zeros(_END + 1, np.int64))
        self._feeds = state.get("feeds", np.zeros((0, _WATERMARK + 1)))
        self._block = state.get("block", np.full(_BLOCK + 1, -np.inf))  # its last place holds the clock
        self._id = state.get("id", np.empty(0, np.uint64))
        self._time = state.get("time", np.empty(0))
        self._kind = state.get("kind", np.empty(0, np.uint8))
        self._content = state.get("content", np.zeros(len(self._id), np.uint32))  # 0 where unknown
        self._make_room(0)

    @property
    def counts(self) -> dict[str, int]:
        return dict(zip(COUNTS, self._tally.tolist(), strict=False)) | {"pending": len(self.pending)}

    @property
    def click_lag(self) -> float | None:
        """The seconds by which the slowest feed of clicks is behind the foremost of impressions."""
        shown, clicks = (own[own[:, _SEEN] > 0, _WATERMARK] for own in (self._feeds[::2], self._feeds[1::2]))
        return max(float(shown.max() - clicks.min()), 0.0) if len(shown) and len(clicks) else None

    def join(self, events: Events) -> Rows | None:
        """The labelled rows whose windows these events close."""
        size = len(events.id)
        if self._tally[_END] + size > len(self._id):
            self._make_room(size)
        feed = events.is_click.astype(np.int64) + (0 if events.partition is None else 2 * events.partition)
        self._feeds = np.pad(self._feeds, ((0, max(feed.max(initial=0) + 1 - len(self._feeds), 0)), (0, 0)))
        # A second delivery of an impression may have another time, but not another ad.
        content = np.maximum(row_hashes(replace(events.rows, time=None)).astype(np.uint32), 1)
        queued, verdicts = np.zeros(size, bool), np.empty(len(self.pending) + size, np.uint8)
        closed = _join(
            events.id, events.time, feed, content, self._limits, self._id, self._time, self._kind,
            self._content, self._before, self._newest, self._tally, self._feeds, self._block, queued,
            verdicts,
        )  # fmt: skip
        self.pending.append(events.rows.take(np.flatnonzero(queued)))
        return self._emit(verdicts[:closed])

    def flush(self) -> Rows | None:
        """Close every window now."""
        verdicts, never = np.empty(len(self.pending), np.uint8), (np.inf, np.inf)
        _close(np.inf, never, self._limits, self._time, self._kind, self._tally, verdicts, 0)
        return self._emit(verdicts)

    def state(self) -> State:
        return (
            self._live()
            | {"feeds": self._feeds, "block": self._block}
            | nest({"pending": self.pending.state()})
        )

    def _live(self) -> State:
        """The entries that are not forgotten, and the tally with its marks counted from the first of them."""
        live, tally = slice(self._tally[_OLDEST], self._tally[_END]), self._tally.copy()
        tally[_OLDEST:] -= live.start
        entries = {"id": self._id, "time": self._time, "kind": self._kind, "content": self._content}
        return {name: own[live] for name, own in entries.items()} | {"tally": tally}

    def _make_room(self, events: int) -> None:
        """Drop the forgotten entries, and leave room for as many again as remain."""
        live = self._live()
        self._tally, room = live.pop("tally"), len(live["id"]) + 4 * events
        self._id, self._time, self._kind, self._content = (np.pad(own, (0, room)) for own in live.values())
        self._before, self._newest = np.empty(len(self._id), np.int64), np.full(len(self._id) + 1, -1)
        _chain_all(self._id, self._before, self._newest, self._tally[_END])

    def _emit(self, verdicts: Array) -> Rows | None:
        if not len(verdicts):
            return None
        return replace(self.pending.pop(len(verdicts)), label=verdicts.astype(NUMBER)).where(
            verdicts <= _CLICKED
        )


@inline
def _chain(entry: int, ids: Array, before: Array, newest: Array) -> None:
    bucket = ids[entry] % np.uint64(len(newest))
    before[entry], newest[bucket] = newest[bucket], entry


@kernel
def _chain_all(ids: Array, before: Array, newest: Array, entries: int) -> None:
    for entry in range(entries):
        _chain(entry, ids, before, newest)


@inline
def _advance(feeds: Array, feed: int, time: float) -> None:
    """Take an event's time into its feed's watermark."""
    seen = int(feeds[feed, _SEEN])
    feeds[feed, seen % _LATEST], feeds[feed, _SEEN] = time, seen + 1
    count, middle = min(seen + 1, _LATEST), np.inf
    for one in range(count):
        reached = 0
        for other in range(count):
            reached += feeds[feed, other] <= feeds[feed, one]
        middle = min(middle, feeds[feed, one] if 2 * reached >= count else np.inf)
    feeds[feed, _WATERMARK] = middle


@inline
def _watermarks(feeds: Array) -> tuple[float, tuple[float, float]]:
    """The lowest of all, which waits for both kinds of event; and the highest of each kind."""
    lowest, shown, clicked = np.inf, -np.inf, -np.inf
    for feed in range(len(feeds)):
        if feeds[feed, _SEEN]:
            own = feeds[feed, _WATERMARK]
            lowest = min(lowest, own)
            shown, clicked = (shown, max(clicked, own)) if feed % 2 else (max(shown, own), clicked)
    return min(lowest, shown, clicked), (shown, clicked)


@kernel
def _close(
    passed: float, foremost: tuple[float, float], limits: tuple[float, float, int], times: Array,
    kinds: Array, tally: Array, verdicts: Array, closed: int,
) -> int:  # fmt: skip
    """Close the windows that end before `passed`. Verdicts go on from `closed`, which is returned."""
    window, lateness, most = limits
    while tally[_OPEN] < tally[_END]:
        entry = tally[_OPEN]
        is_click = _EARLY_CLICK <= kinds[entry] <= _CLAIMED_CLICK
        # An entry from the far future would block the queue for good. It is ahead of its own feed, and of
        # most of the entries that came after it.
        later, behind = tally[_END] - entry, 0
        if times[entry] > (foremost[1] if is_click else foremost[0]) + window and later > min(
            2 * _BLOCK, most - 1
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
        verdicts[closed] = _SHARED if misdated else kinds[entry]
        tally[_MISDATED] += misdated and kinds[entry] != _SHARED
        closed += 1
    while tally[_OLDEST] < tally[_OPEN] and (
        times[tally[_OLDEST]] + 2 * window < passed
        or times[tally[_OLDEST]] > foremost[0] + 2 * window + lateness
        or tally[_OPEN] - tally[_OLDEST] > most
    ):
        tally[_OLDEST] += 1
    return closed


@kernel
def _join(
    event_id: Array, event_time: Array, event_feed: Array, event_content: Array,
    limits: tuple[float, float, int], ids: Array, times: Array, kinds: Array, contents: Array, before: Array,
    newest: Array, tally: Array, feeds: Array, block: Array, queued: Array, verdicts: Array,
) -> int:  # fmt: skip
    window, lateness, most = limits
    closed = np.int64(0)
    for event in range(len(event_id)):
        time, is_click = event_time[event], event_feed[event] % 2
        _advance(feeds, event_feed[event], time)
        if not is_click:
            block[tally[_IMPRESSIONS] % _BLOCK] = time
            if (tally[_IMPRESSIONS] + 1) % _BLOCK == 0:
                block[_BLOCK] = np.median(block[:_BLOCK])
        lowest, foremost = _watermarks(feeds)
        passed = max(lowest, min(block[_BLOCK], foremost[0]) - lateness)
        full = tally[_END] - tally[_OPEN] >= most
        found = newest[event_id[event] % np.uint64(len(newest))]
        while found >= tally[_OLDEST] and ids[found] != event_id[event]:
            found = before[found]
        known, kind = found >= tally[_OLDEST], -1
        if is_click:
            tally[_CLICKS] += 1
            if not known:
                tally[_ORPHANS] += full
                kind = -1 if full else _EARLY_CLICK
            elif kinds[found] != _UNCLICKED:
                tally[_TWICE_CLICKED] += kinds[found] != _SHARED
            elif found < tally[_OPEN] or time > times[found] + window:
                tally[_LATE_CLICKED] += 1
            else:
                kinds[found] = _CLICKED
        else:
            tally[_IMPRESSIONS] += 1
            if known and not _EARLY_CLICK <= kinds[found] <= _CLAIMED_CLICK:
                if contents[found] == 0 or contents[found] == event_content[event]:
                    tally[_TWICE_SHOWN] += 1
                else:  # A click could be for either, so both are left out.
                    tally[_AMBIGUOUS] += 1 + (found >= tally[_OPEN] and kinds[found] != _SHARED)
                    kinds[found] = _SHARED
            elif time + window < passed:
                tally[_LATE_SHOWN] += 1
            elif full:  # Turning new ones away leaves the labels unbiased; closing windows early would not.
                tally[_OVERFLOW] += 1
            else:
                queued[event], kind = True, _UNCLICKED
                if known:
                    kind = _CLICKED if times[found] <= time + window else _UNCLICKED
                    tally[_LATE_CLICKED] += kind == _UNCLICKED
                    tally[_ORPHANS] -= found < tally[_OPEN]
                    kinds[found] = _CLAIMED_CLICK
        if kind >= 0:
            entry = tally[_END]
            ids[entry], times[entry], kinds[entry] = event_id[event], time, kind
            contents[entry] = event_content[event]
            _chain(entry, ids, before, newest)
            tally[_END] += 1
        closed = _close(passed, foremost, limits, times, kinds, tally, verdicts, closed)
    return closed
