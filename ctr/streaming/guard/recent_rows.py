"""The rows on which a model is judged before it is published. They are drawn by time, not by their labels."""

import numpy as np

from ctr._core.state import State, nest, part
from ctr.dataset.backlog import Backlog
from ctr.dataset.order import event_times
from ctr.dataset.rows import Rows
from ctr.streaming.guard.faults import LEAST_ALARM_ROWS

# Rows with this many of the rarer outcome show a loss that is 1% higher at about four standard errors.
_OUTCOMES = 1000
_LEAST_ROWS = 8000
_MOST_ROWS = 40_000


class RecentRows:
    """The latest rows of the times that the model has learned, including those that the guard withheld.

    Otherwise a model that had been given only a day's clicks would be judged on nothing but those.

    Args:
        rate: The usual click rate, which sets how many rows are kept.
        state: What `state` has returned, or no arrays.
    """

    def __init__(self, rate: float, state: State) -> None:
        self._size = int(np.clip(_OUTCOMES / max(min(rate, 1 - rate), 1e-9), _LEAST_ROWS, _MOST_ROWS))
        self._pools = {name: Backlog(part(state, name)) for name in ("learned", "withheld")}

    def add_learned(self, rows: Rows) -> None:
        self._add(self._pools["learned"], rows)

    def add_withheld(self, rows: Rows) -> None:
        if rows.time is not None:
            self._add(self._pools["withheld"], rows)

    def clear(self) -> None:
        for pool in self._pools.values():
            pool.clear()

    def rows(self, undecided: list[Rows], is_holding: bool) -> Rows | None:
        """Return the rows in order of time. The guard's `undecided` rows count as withheld during a hold."""
        passed, withheld = ([pool.peek()] if pool else [] for pool in self._pools.values())
        (withheld if is_holding else passed).extend(undecided)
        if not passed:
            return None
        rows = self._latest(Rows.concat(passed))
        if rows.time is None or not withheld:
            return rows
        # A whole hold may lie between two learned rows. Its time is then left out, whatever the labels.
        others = Rows.concat(withheld)
        times, other_times = event_times(rows), event_times(others)
        gap = times.searchsorted(other_times)
        is_among = (np.bincount(gap)[gap] < LEAST_ALARM_ROWS) & (gap > 0) & (gap < len(times))
        return self._latest(Rows.concat([rows, others.where(is_among | np.isin(other_times, times))]))

    def state(self) -> State:
        """Return the arrays from which the constructor restores these rows."""
        for pool in self._pools.values():
            self._trim(pool, self._size)
        return nest({name: pool.state() for name, pool in self._pools.items()})

    def _add(self, pool: Backlog, rows: Rows) -> None:
        pool.append(rows)
        self._trim(pool, 2 * self._size)  # seldom, to save sorting

    def _trim(self, pool: Backlog, beyond: int) -> None:
        if len(pool) > beyond:
            pool.append(self._latest(pool.pop()))

    def _latest(self, rows: Rows) -> Rows:
        if rows.time is None:
            return rows.span(max(len(rows) - self._size, 0), len(rows))
        return rows.take(np.argsort(event_times(rows), kind="stable")[-self._size :])
