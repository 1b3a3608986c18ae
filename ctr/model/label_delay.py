"""Serves labelled rows as they come, and holds each back until its label would have been known.

A replay and a stream both go through this, so they give a row the same features and the same score.
"""

from collections.abc import Iterator

import numpy as np

from ctr._core.state import State, checked, nest, part
from ctr.dataset.backlog import Backlog
from ctr.dataset.requests import last_request_start, request_starts, step_starts
from ctr.dataset.rows import Array, Rows
from ctr.model.model import Model

SLACK = 0.05
"""A label may be learned late by this share of the delay, so that rows can be processed in batches."""
_MOST_WAITING = 5_000_000  # rows; beyond this, the oldest are learned early


class LabelDelay:
    """A queue of served rows. Labels fall due only between steps, which never split a request.

    Steps depend on the rows alone, so no result depends on how the rows fall into batches. Rows with neither
    times nor requests pass straight through, since `Model.learn_rows` scores each before learning it.
    """

    def __init__(self, model: Model, delay: float, state: State) -> None:
        self.model = model
        self.delay = delay
        self._waiting = Backlog(part(state, "waiting"))
        self._open_slate = Backlog(part(state, "open_slate"))  # more of its rows may come
        self._previous = Rows.from_state(stored) if (stored := part(state, "previous")) else None
        self._rows_in_step = int(checked(state, "rows_in_step", np.int64, 1)[0]) if state else 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._open_slate)

    def admit(self, rows: Rows) -> Iterator[Rows]:
        """Serve the next rows, and yield those that fall due. The caller must learn each before the next."""
        if not rows.has_requests:
            yield from self.drain()
            yield rows
            return
        if self.model.schema.slate and len(rows):
            self._open_slate.append(rows)
            finished = last_request_start(self._open_slate.peek())
            rows = self._open_slate.pop(finished) if finished else rows.span(0, 0)
        yield from self._serve_in_steps(rows)

    def drain(self) -> Iterator[Rows]:
        """Yield all the rows that are held, because no more will come."""
        if self._open_slate:
            yield from self._serve_in_steps(self._open_slate.pop())
        if self._waiting:
            yield self._waiting.pop()

    def held(self) -> list[Rows]:
        """Return the rows that are held, oldest first, and change nothing."""
        return [queue.peek() for queue in (self._waiting, self._open_slate) if queue]

    def state(self) -> State:
        queues = {"waiting": self._waiting.state(), "open_slate": self._open_slate.state()}
        previous = {"previous": self._previous.state()} if self._previous else {}
        return nest(queues | previous) | {"rows_in_step": np.array([self._rows_in_step], np.int64)}

    def _serve_in_steps(self, rows: Rows) -> Iterator[Rows]:
        if not len(rows):
            return
        times = self._times(rows)
        start = 0
        for stop in self._step_starts(rows, times):
            self._waiting.append(self.model.serve(rows.span(start, stop)))
            if due := self._count_due(times[stop + 1], times[stop]):
                yield self._waiting.pop(due)
            self._rows_in_step = 0
            start = stop
        self._waiting.append(self.model.serve(rows.span(start, len(rows))))
        self._rows_in_step += len(rows) - start
        self._previous = rows.take(np.array([len(rows) - 1]))

    def _times(self, rows: Rows) -> Array:
        """Return the time of the row before these, and then theirs. NaN stands for none."""
        previous = self._previous.time if self._previous else None
        own = np.full(len(rows), np.nan) if rows.time is None else rows.time
        return np.append(np.nan if previous is None else previous, own)

    def _step_starts(self, rows: Rows, times: Array) -> list[int]:
        """Return the rows at which steps begin. With a delay, a step lasts for the slack."""
        may_start = request_starts(rows, self._previous)
        if not self.delay or rows.time is None:
            return step_starts(may_start, self._rows_in_step)
        periods = times // (SLACK * self.delay)
        return step_starts(may_start & (periods[1:] != periods[:-1]), self._rows_in_step, 1)

    def _count_due(self, now: float, just_before: float) -> int:
        """Return how many rows fall due at a row of the time `now`, which follows one of `just_before`."""
        if not self.delay:
            return len(self._waiting)

        def is_due(rows: Rows) -> Array:
            # A row with no time must not block the queue, nor one far ahead of both the latest rows.
            time = np.full(len(rows), np.nan) if rows.time is None else rows.time
            is_misdated = np.isnan(time) | (time >= np.maximum(now, just_before) + self.delay)
            return (time <= now - self.delay) | is_misdated

        return max(self._waiting.count_leading(is_due), len(self._waiting) - _MOST_WAITING)
