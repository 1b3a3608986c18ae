"""The click joiner: labels impressions by their clicks, in event time.

Each impression, and each click that has no impression yet, is an entry in one queue, in order of arrival:

    forgotten ... | _OLDEST  closed, but remembered | _OPEN  windows still open | _END  room to grow

Entries with the same hash bucket are chained from newest to oldest. A search stops below _OLDEST, so
nothing is ever deleted from a chain.
"""

# Inside kernels, numpy's scalar types are casts to machine types.
# mypy: disable-error-code="arg-type, assignment, return-value"

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ctr._core.jit import inline, kernel
from ctr._core.state import State, nest, part
from ctr.dataset.rows import NUMBER, Array, Rows
from ctr.streaming.backlog import Backlog
from ctr.streaming.reports import Report

COUNTS = (
    "impressions", "clicks", "duplicate_impressions", "duplicate_clicks", "late_impressions", "late_clicks",
    "orphan_clicks", "misdated_impressions", "overflow_impressions", "stalled_impressions",
)  # fmt: skip
# The tally: COUNTS, then the queue's marks, then what the clock and the stall check keep.
_IMPRESSIONS, _CLICKS, _TWICE_SHOWN, _TWICE_CLICKED, _LATE_SHOWN, _LATE_CLICKED = range(6)
_ORPHANS, _MISDATED, _OVERFLOW, _STALLED = range(6, 10)
_OLDEST, _OPEN, _END, _VOID_UNTIL, _LEAP_EVENTS, _SILENT_IMPRESSIONS, _HOLDING = range(10, 17)
_CLOCK, _LAST_CLICK = range(2)
# The first four are kinds of entry. A closed impression's verdict is its label, _DROPPED or _VOID.
_UNCLICKED, _CLICKED, _EARLY_CLICK, _CLAIMED_CLICK, _DROPPED, _VOID = range(6)

_CLOCK_EVENTS = 15  # the clock follows the median time of this many events
_LEAP_PROOF = 1000  # events that must agree before the clock moves by more than a window
_STALL_CLICKS = 40


@dataclass(frozen=True)
class Events:
    """Impressions and clicks, in order of arrival."""

    id: Array  # (events,) uint64 hashes
    time: Array  # (events,) float64 seconds
    is_click: Array  # (events,) bool
    rows: Rows  # one for each event; those of clicks are not used


class Joiner:
    """Emits each impression, clicked or not, when its window closes. With `guarded`, it withholds those
    whose windows overlap a silence of the click feed, which their labels would show only gradually."""

    def __init__(self, window: float, max_pending: int, guarded: bool, state: State) -> None:
        self._limits = (float(window), max_pending, guarded)
        self._pending = Backlog(part(state, "pending"))
        self._tally = state.get("tally", np.zeros(_HOLDING + 1, np.int64))
        self._clocks = state.get("clocks", np.full(2, -np.inf))
        self._latest = state.get("latest", np.full(_CLOCK_EVENTS, -np.inf))
        self._id = state.get("id", np.empty(0, np.uint64))
        self._time = state.get("time", np.empty(0))
        self._kind = state.get("kind", np.empty(0, np.uint8))
        self._make_room(0)

    @property
    def counts(self) -> dict[str, int]:
        return dict(zip(COUNTS, self._tally.tolist(), strict=False)) | {"pending": len(self._pending)}

    @property
    def reason(self) -> str | None:
        """Why impressions are being withheld, if they are."""
        if not self._tally[_HOLDING]:
            return None
        return (
            "Clicks have stalled: none came for half a window. The guard keeps the last good model, and "
            "learns nothing from the impressions that may have lost theirs."
        )

    def join(self, events: Events) -> Iterator[Rows | Report]:
        """The labelled rows whose windows these events close, with a report where a stall begins or ends."""
        size = len(events.id)
        if self._tally[_END] + size > len(self._id):
            self._make_room(size)
        queued, verdicts = np.zeros(size, bool), np.empty(len(self._pending) + size, np.uint8)
        closed = _join(
            events.id, events.time, events.is_click, self._medians(events.time), self._limits, self._id,
            self._time, self._kind, self._before, self._newest, self._tally, self._clocks, queued, verdicts,
        )  # fmt: skip
        self._pending.append(events.rows.take(np.flatnonzero(queued)))
        return self._emit(verdicts[:closed])

    def flush(self) -> Iterator[Rows | Report]:
        """Close every window now."""
        verdicts = np.empty(len(self._pending), np.uint8)
        _close(True, self._limits, self._time, self._kind, self._tally, self._clocks, verdicts, 0)
        return self._emit(verdicts)

    def state(self) -> State:
        marks = {"clocks": self._clocks, "latest": self._latest}
        return self._live() | marks | nest({"pending": self._pending.state()})

    def _live(self) -> State:
        """The entries that are not forgotten, and the tally with its marks counted from the first of them."""
        live, tally = slice(self._tally[_OLDEST], self._tally[_END]), self._tally.copy()
        tally[_OLDEST : _VOID_UNTIL + 1] = np.maximum(tally[_OLDEST : _VOID_UNTIL + 1] - live.start, 0)
        return {"id": self._id[live], "time": self._time[live], "kind": self._kind[live], "tally": tally}

    def _make_room(self, events: int) -> None:
        """Drop the forgotten entries, and leave room for as many again as remain."""
        live = self._live()
        self._tally, room = live["tally"], len(live["id"]) + 4 * events
        self._id, self._time, self._kind = (np.pad(live[name], (0, room)) for name in ("id", "time", "kind"))
        self._before, self._newest = np.empty(len(self._id), np.int64), np.full(len(self._id) + 1, -1)
        _chain_all(self._id, self._before, self._newest, self._tally[_END])

    def _medians(self, times: Array) -> Array:
        """For each event, the median time of the latest few; minus infinity until there are enough."""
        times = np.concatenate([self._latest, times])
        self._latest = times[-_CLOCK_EVENTS:].copy()
        return np.sort(sliding_window_view(times, _CLOCK_EVENTS)[1:])[:, _CLOCK_EVENTS // 2].copy()

    def _emit(self, verdicts: Array) -> Iterator[Rows | Report]:
        void = verdicts == _VOID
        edges = [0, *(np.flatnonzero(np.diff(void)) + 1).tolist(), len(void)] if len(void) else []
        for start, stop in pairwise(edges):
            rows, labels = self._pending.pop(stop - start), verdicts[start:stop]
            if void[start] != self._tally[_HOLDING]:
                self._tally[_HOLDING] = void[start]
                yield Report("hold", self.reason) if self.reason else Report("resume", "Clicks are back.")
            if len(labelled := np.flatnonzero(labels <= _CLICKED)):
                yield replace(rows, label=labels.astype(NUMBER)).take(labelled)


@inline
def _chain(entry: int, ids: Array, before: Array, newest: Array) -> None:
    bucket = ids[entry] % np.uint64(len(newest))
    before[entry], newest[bucket] = newest[bucket], entry


@kernel
def _chain_all(ids: Array, before: Array, newest: Array, entries: int) -> None:
    for entry in range(entries):
        _chain(entry, ids, before, newest)


@inline
def _advance_clock(median: float, window: float, tally: Array, clocks: Array) -> None:
    """A leap ahead takes as many events as it would flush, or _LEAP_PROOF. A leap back takes both."""
    if abs(median - clocks[_CLOCK]) <= window:
        clocks[_CLOCK], tally[_LEAP_EVENTS] = max(clocks[_CLOCK], median), 0
        return
    tally[_LEAP_EVENTS] += 1
    outvoted, proven = (
        2 * tally[_LEAP_EVENTS] >= tally[_END] - tally[_OPEN],
        tally[_LEAP_EVENTS] >= _LEAP_PROOF,
    )
    if clocks[_CLOCK] == -np.inf or (
        (outvoted or proven) if median > clocks[_CLOCK] else outvoted and proven
    ):
        clocks[_CLOCK], tally[_LEAP_EVENTS] = median, 0
        clocks[_LAST_CLICK] = min(clocks[_LAST_CLICK], median)


@kernel
def _close(
    everything: bool, limits: tuple[float, int, bool], times: Array, kinds: Array, tally: Array,
    clocks: Array, verdicts: Array, closed: int,
) -> int:  # fmt: skip
    """Close the windows that the clock has passed. Verdicts go on from `closed`, which is returned."""
    window, most, guarded = limits
    clock = clocks[_CLOCK]
    missing = tally[_SILENT_IMPRESSIONS] * tally[_CLICKS] / max(tally[_IMPRESSIONS], 1)
    stalled = guarded and missing >= _STALL_CLICKS and clock - clocks[_LAST_CLICK] > window / 2
    while tally[_OPEN] < tally[_END]:
        entry = tally[_OPEN]
        # An entry from the far future would block the queue for good.
        misdated = times[entry] > clock + window and tally[_END] - entry > min(2 * _LEAP_PROOF, most - 1)
        if not (everything or misdated or times[entry] + window < clock):
            break
        tally[_OPEN] += 1
        if stalled:
            tally[_VOID_UNTIL] = tally[_END]
        if kinds[entry] > _CLICKED:
            tally[_ORPHANS] += kinds[entry] == _EARLY_CLICK
            continue
        verdicts[closed] = _VOID if entry < tally[_VOID_UNTIL] else _DROPPED if misdated else kinds[entry]
        tally[_STALLED] += verdicts[closed] == _VOID
        tally[_MISDATED] += verdicts[closed] == _DROPPED
        closed += 1
    while tally[_OLDEST] < tally[_OPEN] and (
        abs(clock - times[tally[_OLDEST]]) > 2 * window or tally[_OPEN] - tally[_OLDEST] > most
    ):
        tally[_OLDEST] += 1
    return closed


@kernel
def _join(
    event_id: Array, event_time: Array, is_click: Array, median: Array, limits: tuple[float, int, bool],
    ids: Array, times: Array, kinds: Array, before: Array, newest: Array, tally: Array, clocks: Array,
    queued: Array, verdicts: Array,
) -> int:  # fmt: skip
    window, most, _ = limits
    closed = np.int64(0)
    for event in range(len(event_id)):
        time, full = event_time[event], tally[_END] - tally[_OPEN] >= most
        found = newest[event_id[event] % np.uint64(len(newest))]
        while found >= tally[_OLDEST] and ids[found] != event_id[event]:
            found = before[found]
        known, kind = found >= tally[_OLDEST], -1
        if is_click[event]:
            tally[_CLICKS] += 1
            tally[_SILENT_IMPRESSIONS], clocks[_LAST_CLICK] = 0, clocks[_CLOCK]
            if not known:
                tally[_ORPHANS] += full
                kind = -1 if full else _EARLY_CLICK
            elif kinds[found] != _UNCLICKED:
                tally[_TWICE_CLICKED] += 1
            elif found < tally[_OPEN] or time > times[found] + window:
                tally[_LATE_CLICKED] += 1
            else:
                kinds[found] = _CLICKED
        else:
            tally[_IMPRESSIONS] += 1
            tally[_SILENT_IMPRESSIONS] += 1
            if known and kinds[found] <= _CLICKED:
                tally[_TWICE_SHOWN] += 1
            elif time + window < clocks[_CLOCK]:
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
            _chain(entry, ids, before, newest)
            tally[_END] += 1
        if median[event] > -np.inf:
            _advance_clock(median[event], window, tally, clocks)
            closed = _close(np.bool_(False), limits, times, kinds, tally, clocks, verdicts, closed)
    return closed
