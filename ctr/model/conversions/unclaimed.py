"""The conversions that a stream has read, and that their rows have not yet come to collect."""

import numpy as np

from ctr._core.state import State, checked, ensure
from ctr.dataset.rows import Array

_MOST_CONVERSIONS = 5_000_000  # as many as the joiner's open windows by default; 80 MB


class Unclaimed:
    """The time of each id's first conversion. An empty `state` starts with none.

    A round of visits begins with `gather`, and ends with `release`.
    """

    def __init__(self, state: State) -> None:
        self._ids = checked(state, "ids", np.uint64, None) if state else np.empty(0, np.uint64)
        self._times = checked(state, "times", np.float64, len(self._ids)) if state else np.empty(0)
        ensure((self._ids[1:] > self._ids[:-1]).all(), "the unclaimed conversions are out of order")
        self._is_claimed = np.zeros(len(self._ids), bool)
        self._arrivals: list[tuple[Array, Array]] = []

    def add(self, ids: Array, times: Array) -> None:
        """Take conversions in any order."""
        if len(ids):
            self._arrivals.append((ids, times))

    def gather(self) -> None:
        """Sort the new conversions in among the others."""
        if not self._arrivals:
            return
        ids, times = map(np.concatenate, zip((self._ids, self._times), *self._arrivals, strict=True))
        order = np.argsort(ids, kind="stable")  # quick, since most are in order
        ids = ids[order]
        firsts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
        self._ids = ids[firsts]
        self._times = np.minimum.reduceat(times[order], firsts)
        self._is_claimed = np.zeros(len(firsts), bool)
        self._arrivals = []

    def claim(self, ids: Array, earliest: Array, latest: Array) -> Array:
        """Return whether each of these ids has converted between its two times. Those are then claimed."""
        if not len(self._ids):
            return np.zeros(len(ids), bool)
        place = self._ids[:-1].searchsorted(ids)
        time = self._times[place]
        has_converted = (self._ids[place] == ids) & (earliest <= time) & (time <= latest)
        self._is_claimed[place[has_converted]] = True
        return np.asarray(has_converted)

    def release(self, expired_before: float, now: float) -> int:
        """Forget the claimed conversions and the expired ones, and return how many no row has claimed.

        If too many remain, those furthest from `now` expire too.
        """
        is_kept = ~self._is_claimed & (self._times >= expired_before)
        if np.count_nonzero(is_kept) > _MOST_CONVERSIONS:
            distance = np.where(is_kept, abs(self._times - now), np.inf)
            is_kept = distance < np.partition(distance, _MOST_CONVERSIONS)[_MOST_CONVERSIONS]
        orphans = np.count_nonzero(~is_kept & ~self._is_claimed)
        self._ids = self._ids[is_kept]
        self._times = self._times[is_kept]
        self._is_claimed = np.zeros(len(self._ids), bool)
        return int(orphans)

    def state(self) -> State:
        self.gather()
        return {"ids": self._ids, "times": self._times}
