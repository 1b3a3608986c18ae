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
    """The last rows that the model has learned, and those of the same times that the guard withheld.

    Otherwise a model that had been given only a day's clicks would be judged on nothing but those.

    Args:
        rate: The usual click rate, which sets how many rows are kept.
        state: What `state` has returned, or no arrays.
    """

    def __init__(self, rate: float, state: State) -> None:
        self._size = int(np.clip(_OUTCOMES / max(min(rate, 1 - rate), 1e-9), _LEAST_ROWS, _MOST_ROWS))
        # Rows that are later than all those learned are kept apart, or a long hold would fill the pool.
        self._pools = {name: Backlog(part(state, name)) for name in ("learned", "withheld", "withheld later")}

    def add_learned(self, rows: Rows) -> None:
        self._add(self._pools["learned"], rows)

    def add_withheld(self, rows: Rows) -> None:
        if rows.time is not None:
            learned = self._pools["learned"]
            is_later = event_times(rows) > (event_times(learned.peek()).max() if learned else -np.inf)
            self._add(self._pools["withheld"], rows.where(~is_later))
            self._add(self._pools["withheld later"], rows.where(is_later))

    def clear(self) -> None:
        for pool in self._pools.values():
            pool.clear()

    def rows(self, undecided: list[Rows], is_holding: bool) -> Rows | None:
        """Return the rows, oldest first. The guard's `undecided` rows count as withheld during a hold."""
        passed, withheld, later = ([pool.peek()] if pool else [] for pool in self._pools.values())
        withheld += later
        (withheld if is_holding else passed).extend(undecided)
        if not passed:
            return None
        rows = self._last(Rows.concat(passed))
        if rows.time is None or not withheld:
            return rows
        # A whole hold may lie between two learned rows. Its time is then left out, whatever the labels.
        others = Rows.concat(withheld)
        times = np.sort(event_times(rows))
        other_times = event_times(others)
        gap = times.searchsorted(other_times)
        is_among = (np.bincount(gap)[gap] < LEAST_ALARM_ROWS) & (gap > 0) & (gap < len(times))
        others = others.where(is_among | np.isin(other_times, times))
        if not others:
            return rows
        rows = Rows.concat([rows, others])
        return self._last(rows.take(np.argsort(event_times(rows), kind="stable")))

    def state(self) -> State:
        """Return the arrays from which the constructor restores these rows."""
        return nest({name: pool.state() for name, pool in self._pools.items()})

    def _add(self, pool: Backlog, rows: Rows) -> None:
        pool.append(rows)
        if len(pool) > self._size:
            pool.pop(len(pool) - self._size)

    def _last(self, rows: Rows) -> Rows:
        return rows.span(max(len(rows) - self._size, 0), len(rows))
