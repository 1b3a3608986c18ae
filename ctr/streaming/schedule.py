"""When a stream saves. That goes by the wall clock, and changes nothing that is learned."""

import time

_USUAL_EVENTS = 100_000
_IDLE_SECONDS, _BUSY_SECONDS, _MOST_SECONDS = 2.0, 60.0, 900.0
_SECONDS_PER_SAVING_SECOND = 10
# What may be written: a first allowance, which is also the most that is saved up, then so much more.
_FIRST_BYTES, _BYTES_A_SECOND, _BYTES_AN_EVENT = 100e6, 1e6, 200


class Schedule:
    """With `every`, a checkpoint is due after that many events, whatever it costs."""

    def __init__(self, every: int | None) -> None:
        self.every, self.unsaved = every, 0
        self._saved_at, self._took, self._allowance = time.monotonic(), 0.0, _FIRST_BYTES

    def is_due(self, is_idle: bool) -> bool:
        if self.every and self.unsaved >= self.every:
            return True
        waited = time.monotonic() - self._saved_at
        wanted = max(_IDLE_SECONDS if is_idle else _BUSY_SECONDS, _SECONDS_PER_SAVING_SECOND * self._took)
        is_wanted = waited >= wanted or (not self.every and self.unsaved >= _USUAL_EVENTS)
        return is_wanted and (self._earned() > 0 or waited >= _MOST_SECONDS)

    def saved(self, started: float, nbytes: int) -> None:
        self._allowance = max(self._earned(), 0) - nbytes
        self.unsaved, self._saved_at = 0, time.monotonic()
        self._took = self._saved_at - started

    def _earned(self) -> float:
        income = _BYTES_A_SECOND * (time.monotonic() - self._saved_at) + _BYTES_AN_EVENT * self.unsaved
        return min(self._allowance + income, _FIRST_BYTES)
