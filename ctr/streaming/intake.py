"""Serves impressions as they arrive, and passes each on when the joiner has given it a label."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ctr._core.state import State, checked, nest, part
from ctr.dataset.backlog import Backlog
from ctr.dataset.requests import MOST_REQUEST_ROWS, last_request_start, request_starts, step_starts
from ctr.dataset.rows import Array, Rows
from ctr.model.conversions.ripening import Ripening
from ctr.model.model import Model
from ctr.streaming.joiner import Events, Joiner

_STEP_EVENTS = 256  # fewer would spend more time in Python than in the kernels


class ImpressionIntake:
    """What `LabelDelay` is for labelled rows, for impressions and clicks.

    Rows whose windows have closed are passed on only between steps, which depend on the events alone. So the
    model that serves an impression does not depend on how the events fall into batches. With a `ripening`,
    that is told of every click too, since it counts those that come after their windows.
    """

    def __init__(self, model: Model, joiner: Joiner, ripening: Ripening | None, state: State) -> None:
        self.model = model
        self.joiner = joiner
        self._ripening = ripening
        self._closed = Backlog(part(state, "closed"))
        # The events from the first impression of a slate of which more may come.
        self._open_slate = Events.from_state(stored) if (stored := part(state, "open_slate")) else None
        marks = checked(state or new_intake_state(model.last_shown), "marks", np.float64, 2).tolist()
        self._events_in_step = int(marks[0])
        self.counted_until: float = marks[1]
        """The model came with the impressions up to this time, so they are not counted again."""

    def __len__(self) -> int:
        return len(self._closed)

    def admit(self, events: Events) -> Iterator[Rows]:
        """Take the next events, and yield labelled rows. The caller must learn each batch before the next."""
        if self._open_slate:
            events = Events.concat([self._open_slate, events])
        self._open_slate = None
        if self.model.schema.slate:
            impressions = np.append(np.flatnonzero(~events.is_click), len(events))
            start = int(impressions[last_request_start(events.rows.take(impressions[:-1]))])
            if len(events) - start <= 2 * MOST_REQUEST_ROWS:  # clicks alone must not pile up for ever
                self._open_slate = events.span(start, len(events))
                events = events.span(0, start)
        yield from self._join_in_steps(events)

    def drain(self) -> Iterator[Rows]:
        """Yield the rows whose windows have closed, because no more events will come."""
        events, self._open_slate = self._open_slate, None
        if events:
            yield from self._join_in_steps(events)
        if self._closed:
            yield self._closed.pop()

    def held(self) -> list[Rows]:
        """Return the labelled rows that are held, and change nothing."""
        return [self._closed.peek()] if self._closed else []

    def state(self) -> State:
        parts = {
            "closed": self._closed.state(),
            "open_slate": self._open_slate.state() if self._open_slate else {},
        }
        return nest(parts) | {"marks": np.array([self._events_in_step, self.counted_until], np.float64)}

    def _join_in_steps(self, events: Events) -> Iterator[Rows]:
        may_start = _slate_starts(events) if self.model.schema.slate else np.ones(len(events), bool)
        start = 0
        for stop in step_starts(may_start, self._events_in_step, _STEP_EVENTS):
            self._join(events.span(start, stop))
            if self._closed:
                yield self._closed.pop()
            self._events_in_step = 0
            start = stop
        self._join(events.span(start, len(events)))
        self._events_in_step += len(events) - start

    def _join(self, events: Events) -> None:
        if self._ripening:
            self._ripening.add_conversions(events.id[events.is_click], events.time[events.is_click])
            events = replace(events, rows=replace(events.rows, join_id=events.id))
        serve = partial(self.model.serve, counted_until=self.counted_until)
        if len(events) and (closed := self.joiner.join(events, serve)):
            self._closed.append(closed)


def new_intake_state(counted_until: float) -> State:
    """Return the state of an intake that has served nothing, for a model with the impressions up to then."""
    return {"marks": np.array([0, counted_until], np.float64)}


def _slate_starts(events: Events) -> Array:
    """Return whether each event is an impression that begins a request."""
    starts = np.zeros(len(events), bool)
    starts[~events.is_click] = request_starts(events.rows.where(~events.is_click))
    return starts
