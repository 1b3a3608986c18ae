"""Drops the events that a file repeats from earlier files, as rolling exports do.

Two servers may log equal events by chance, so only a run of known events counts as a repeat.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import numpy as np

from ctr._core.state import State, ensure, nest, part
from ctr.dataset.hashing import row_hashes
from ctr.dataset.order import NO_TIME
from ctr.dataset.rows import Array, Rows
from ctr.streaming.event_order import Timed

_MOST_REMEMBERED = 2_000_000  # events, at 8 bytes each in memory and in a checkpoint
_LEAST_RUN = 8
# A file is not remembered if more of its own rows than this are equal, since runs would then match by chance.
_MOST_EQUAL = 0.2


class _File(NamedTuple):
    """The hashes of a file's events, and the times that they span."""

    hashes: Array
    first_time: float
    last_time: float


class Overlaps(Generic[Timed]):
    """A filter of labelled rows, or of impressions and clicks, which must have times.

    Args:
        kind: `Rows` or `Events`.
        has_counts: Whether a row counts impressions, so that rows with other counts are other rows.
        state: What `state` has returned, or no arrays.

    Attributes:
        skipped: How many events have been dropped.
    """

    def __init__(self, kind: type[Timed], has_counts: bool, state: State) -> None:
        self._kind: type[Timed] = kind
        self._has_counts: bool = has_counts
        state = state or {
            "hashes": np.empty(0, np.uint64),
            "files": np.array([[0, np.inf, -np.inf]]),
            "marks": np.zeros(2, np.int64),
        }
        sizes, *spans = state["files"].T
        ensure(sizes.sum() == len(state["hashes"]), "the hashes of earlier files do not match their sizes")
        hashes = np.split(state["hashes"], np.cumsum(sizes[:-1], dtype=np.int64))
        *self._earlier, present = map(_File._make, zip(hashes, *spans, strict=True))  # with sorted hashes
        self._present = [present]  # the parts of the file that is being read
        # The length of the run of known events that ends the input. They wait while it is too short.
        self._run, self.skipped = state["marks"].tolist()
        self._waiting: Timed | None = kind.from_state(stored) if (stored := part(state, "waiting")) else None

    def __len__(self) -> int:
        return len(self._waiting or ())

    def admit(self, events: Timed, begins_file: bool) -> Iterator[Timed]:
        """Take the next events, and yield those that are no repeats."""
        if begins_file:
            yield from self.drain()
            self._end_file()
        dropped_run = 0 if self._waiting else self._run
        if self._waiting:
            events = self._kind.concat([self._waiting, events])
        if not len(events):
            return
        batch = self._as_file(events)
        is_known = self._are_known(batch)
        # Each new event begins another run, so `lengths` counts the known events that follow it.
        run = np.cumsum(~is_known)
        lengths = np.bincount(run, is_known).astype(np.int64)
        lengths[0] += dropped_run
        is_repeat = is_known & (lengths[run] >= _LEAST_RUN)
        self._run = int(lengths[-1])
        stop = len(events) - (self._run if self._run < _LEAST_RUN else 0)
        self._waiting = events.span(stop, len(events)) if stop < len(events) else None
        self.skipped += int(is_repeat.sum())
        self._remember(batch._replace(hashes=batch.hashes[~is_known]))
        if is_known.any():
            events = events.take(np.flatnonzero(~is_repeat[:stop]))
        if len(events):
            yield events

    def drain(self) -> Iterator[Timed]:
        """Yield the few events that wait, because their run has ended."""
        waiting, self._waiting = self._waiting, None
        self._run = 0
        if waiting:
            yield waiting

    def state(self) -> State:
        """Return the arrays from which the constructor restores this filter."""
        files = [*self._earlier, self._joined_present()]
        return {
            "hashes": np.concatenate([file.hashes for file in files]),
            "files": np.array([(len(file.hashes), file.first_time, file.last_time) for file in files]),
            "marks": np.array([self._run, self.skipped], np.int64),
        } | nest({"waiting": self._waiting.state() if self._waiting else {}})

    def _as_file(self, events: Timed) -> _File:
        assert events.time is not None
        times = np.nan_to_num(events.time, nan=NO_TIME)
        if not isinstance(events, Rows):
            hashes = (events.id ^ times.view(np.uint64)) + events.is_click
        elif self._has_counts:
            counts = np.column_stack((events.labels, events.weights))
            hashes = row_hashes(events) ^ counts.view(np.uint64)[:, 0]
        else:
            hashes = row_hashes(events)
        return _File(hashes, times.min(), times.max())

    def _are_known(self, batch: _File) -> Array:
        is_known = np.zeros(len(batch.hashes), bool)
        for hashes, first_time, last_time in self._earlier:
            if last_time >= batch.first_time and first_time <= batch.last_time:
                is_known |= hashes[hashes[:-1].searchsorted(batch.hashes)] == batch.hashes
        return is_known

    def _remember(self, batch: _File) -> None:
        self._present.append(batch)
        if sum(len(each.hashes) for each in self._present) > 2 * _MOST_REMEMBERED:
            self._joined_present()

    def _joined_present(self) -> _File:
        """Join the parts of the present file into one, with only as many hashes as are remembered."""
        hashes, first_times, last_times = zip(*self._present, strict=True)
        self._present = [_File(np.concatenate(hashes)[-_MOST_REMEMBERED:], min(first_times), max(last_times))]
        return self._present[0]

    def _end_file(self) -> None:
        file = self._joined_present()
        self._present = [_File(file.hashes[:0], np.inf, -np.inf)]
        distinct = np.unique(file.hashes)
        if len(distinct) > (1 - _MOST_EQUAL) * len(file.hashes):
            self._earlier.append(file._replace(hashes=distinct))
        remembered = sum(len(each.hashes) for each in self._earlier)
        while remembered > _MOST_REMEMBERED:
            remembered -= len(self._earlier.pop(0).hashes)
