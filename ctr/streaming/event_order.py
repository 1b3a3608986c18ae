"""Puts events in order of time, as far as the feed has shown that it needs that.

The feed's *mark* is the latest median time of any block of events, so a stray time cannot move it. A block
that is behind the mark shows disorder, as when two servers' files cover the same hour. Events then wait until
the mark has passed them by twice as much, up to the lateness. The wait shrinks again while the feed is in
order, and events of a feed that has never been out of order pass at once.

Every decision falls at the end of a block, so none depends on how the events fall into batches.
"""

from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

from ctr._core.state import State, ensure, nest, part
from ctr.dataset.rows import Array, Rows
from ctr.streaming.joiner import Events

_BLOCK = 31  # events; odd, so that its median is one of its times
# The wait shrinks by this share of the time that passes, so disorder that recurs keeps it up.
_SHRINKING = 0.25
# However long the wait, an event is passed on after twice this many blocks, or about 5,000,000 events.
_BLOCKS_OF_A_ROUND = 80_000

Timed = TypeVar("Timed", Rows, Events)


class EventOrder(Generic[Timed]):
    """A queue of labelled rows, or of impressions and clicks, that leave in order of time.

    Args:
        kind: `Rows` or `Events`.
        lateness: The longest wait, in seconds.
        state: What `state` has returned, or no arrays for a feed that is taken to be in order.
    """

    def __init__(self, kind: type[Timed], lateness: float, state: State) -> None:
        self._kind: type[Timed] = kind
        self._lateness = lateness
        state = state or new_order_state(0)
        self._block = state["block"]  # the times of the unfinished block
        # Events before the cut have been passed on. It is infinite while they pass at once.
        self._mark, self._wait, self._cut = state["marks"].tolist()
        self._blocks_in_round, self._mark_of_last_round = state["round"].tolist()
        # Each part is sorted by its keys: the events' times, or the cut at which a late one arrived.
        self._parts: list[tuple[Timed, Array]] = []
        if stored := part(state, "waiting"):
            events = kind.from_state(stored)
            ensure(state["keys"].shape == (len(events),), "the events that wait do not match their keys")
            self._parts.append((events, state["keys"]))

    def __len__(self) -> int:
        return sum(len(keys) for _, keys in self._parts)

    def admit(self, events: Timed) -> Iterator[Timed]:
        """Take the next events, which must have times, and yield those that need wait no longer."""
        assert events.time is not None
        times = np.append(self._block, events.time)
        whole = len(times) // _BLOCK * _BLOCK
        medians: list[float] = np.sort(times[:whole].reshape(-1, _BLOCK))[:, _BLOCK // 2].tolist()
        # The cut while each block arrives, and after the last.
        cuts = np.array([self._cut, *map(self._cut_after, medians)])
        cut_of_event = cuts[np.arange(len(self._block), len(times)) // _BLOCK]
        self._block = times[whole:]

        passes = np.isposinf(cut_of_event)
        starts: list[int] = np.flatnonzero(np.diff(passes, prepend=~passes[:1])).tolist()
        for start, stop in zip(starts, [*starts[1:], len(events)], strict=False):
            run = events.span(start, stop)
            if passes[start]:
                yield from self.drain()
                yield run
            else:
                keys = np.fmax(events.time[start:stop], cut_of_event[start:stop])
                self._parts.append(self._merged([(run, keys)]))
        yield from self._release(cuts[-1])

    def drain(self) -> Iterator[Timed]:
        """Yield all the events that wait."""
        return self._release(np.inf)

    def held(self) -> list[Timed]:
        """Return the events that wait, in order, and leave them waiting."""
        if len(self._parts) > 1:
            self._parts = [self._merged(self._parts)]
        return [events for events, _ in self._parts]

    def state(self) -> State:
        """Return the arrays from which the constructor restores this queue."""
        arrays = {"block": self._block, "marks": np.array([self._mark, self._wait, self._cut])}
        arrays["round"] = np.array([self._blocks_in_round, self._mark_of_last_round], np.float64)
        if self.held():
            events, keys = self._parts[0]
            arrays |= nest({"waiting": events.state()}) | {"keys": keys}
        return arrays

    def _cut_after(self, median: float) -> float:
        """Move the marks on by one block, and return the new cut."""
        self._blocks_in_round = (self._blocks_in_round + 1) % _BLOCKS_OF_A_ROUND
        if not self._blocks_in_round:
            self._cut = np.nextafter(max(self._cut, self._mark_of_last_round), np.inf)
            self._mark_of_last_round = self._mark
        behind = self._mark - median
        if behind > self._lateness:  # No wait would merge these, so the feed begins anew.
            self._mark = median
            self._cut = np.inf
            return self._cut
        if behind > 0:
            self._wait = min(max(self._wait, 2 * behind), self._lateness)
        elif behind < 0:  # and so it is not NaN
            # A night without events is no proof of order, so one block counts for only so much.
            self._wait = max(self._wait - _SHRINKING * min(-behind, self._lateness / _BLOCK), 0)
            self._mark = median
        cut = self._mark - self._wait if self._wait else np.inf
        self._cut = cut if self._cut == np.inf else max(self._cut, cut)
        return self._cut

    def _release(self, cut: float) -> Iterator[Timed]:
        """Yield the events whose keys are below the cut. No later event can have so low a key."""
        counts = [int(keys.searchsorted(cut)) for _, keys in self._parts]
        due = [
            (events.span(0, n), keys[:n]) for (events, keys), n in zip(self._parts, counts, strict=True) if n
        ]
        self._parts = [
            (events.span(n, len(keys)), keys[n:])
            for (events, keys), n in zip(self._parts, counts, strict=True)
            if n < len(keys)
        ]
        if due:
            yield self._merged(due)[0]

    def _merged(self, parts: list[tuple[Timed, Array]]) -> tuple[Timed, Array]:
        """Return the parts as one, sorted by key. Equal keys stay in their order of arrival."""
        keys = np.concatenate([keys for _, keys in parts])
        order = np.argsort(keys, kind="stable")
        return self._kind.concat([events for events, _ in parts]).take(order), keys[order]


def new_order_state(wait: float) -> State:
    """Return the state of a queue that has had no events, and whose first ones wait for `wait` seconds."""
    marks = np.array([-np.inf, wait, -np.inf if wait else np.inf])
    return {"block": np.empty(0), "marks": marks, "round": np.array([0, -np.inf])}
