"""Serves labelled rows as they come, and holds each back until its label would have been known.

A replay and a stream both go through this, so they give a row the same features and the same score.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from ctr._core.jit import kernel
from ctr._core.state import State, checked, nest, part
from ctr.dataset.backlog import Backlog
from ctr.dataset.requests import last_request_start, request_starts, step_starts
from ctr.dataset.rows import Array, Rows
from ctr.model.interleaving import serve_while_learning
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

    def serve_and_learn(self, rows: Rows) -> Array:
        """Serve whole requests that have times, and return their probabilities.

        The result is that of `admit` with a caller that learns every row that falls due, but the cost does
        not grow with the number of steps. A queue must be used in only one of the two ways.
        """
        starts, due = self._schedule(rows)
        due_at_row = np.zeros(len(rows), np.int64)
        due_at_row[starts] = due
        return serve_while_learning(self.model, rows, self._waiting, due_at_row.cumsum())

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
        start = 0
        for stop, due in zip(*(array.tolist() for array in self._schedule(rows)), strict=True):
            self._waiting.append(self.model.serve(rows.span(start, stop)))
            if due:
                yield self._waiting.pop(due)
            start = stop
        self._waiting.append(self.model.serve(rows.span(start, len(rows))))

    def _schedule(self, rows: Rows) -> tuple[Array, Array]:
        """Return the rows at which steps begin, and how many waiting rows fall due at each.

        Call this once for each batch, before its rows join the queue.
        """
        times = np.append(_times(self._previous)[-1] if self._previous else np.nan, _times(rows))
        starts = np.array(self._step_starts(rows, times), np.int64)
        self._rows_in_step = len(rows) - int(starts[-1]) if len(starts) else self._rows_in_step + len(rows)
        self._previous = rows.take(np.array([len(rows) - 1]))
        served = len(self._waiting) + starts
        if not self.delay:
            return starts, np.diff(served, prepend=0)
        now, just_before = times[starts + 1], times[starts]
        # A row that is far ahead of both the latest rows is misdated, and must not block the queue.
        limits = now - self.delay, np.maximum(now, just_before) + self.delay
        due = np.zeros(len(starts), np.int64)
        step = position = 0
        for piece in chain(self._waiting.parts(), [rows]):
            if step == len(starts):
                break
            step = _count_due(_times(piece), position, step, served, *limits, _MOST_WAITING, due)
            position += len(piece)
        return starts, due

    def _step_starts(self, rows: Rows, times: Array) -> list[int]:
        """Return the rows at which steps begin. With a delay, a step lasts for the slack.

        `times` has the time of the row before these, and then theirs.
        """
        may_start = request_starts(rows, self._previous)
        if not self.delay or rows.time is None:
            return step_starts(may_start, self._rows_in_step)
        periods = times // (SLACK * self.delay)
        return step_starts(may_start & (periods[1:] != periods[:-1]), self._rows_in_step, 1)


def _times(rows: Rows) -> Array:
    return np.full(len(rows), np.nan) if rows.time is None else rows.time


@kernel
def _count_due(
    times: Array, first_position: int, step: int, served: Array, latest_due: Array, earliest_misdated: Array,
    most_waiting: int, due: Array,
) -> int:  # fmt: skip
    """Add each of some consecutive rows of the queue to the count of the step at which it falls `due`.

    No row falls due before the one ahead of it. The search starts at `step`, and returns where it ended.
    `served` has the number of rows that have joined the queue by each step. A row with no time never waits.
    """
    for row, time in enumerate(times):
        while step < len(due):
            waiting = served[step] - (first_position + row)  # this row and those behind it
            is_due = np.isnan(time) or time <= latest_due[step] or time >= earliest_misdated[step]
            if waiting > 0 and (is_due or waiting > most_waiting):
                break
            step += 1
        if step == len(due):
            break
        due[step] += 1
    return step
