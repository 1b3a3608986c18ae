"""When a stream saves a checkpoint. That follows the wall clock, and changes nothing that is learned."""

import time

# A checkpoint is wanted after this many events, or after so long with an idle or a busy source.
_USUAL_EVENTS = 100_000
_IDLE_SECONDS = 2.0
_BUSY_SECONDS = 60.0
# The wait is also at least this many times as long as the last checkpoint took.
_SECONDS_PER_SAVING_SECOND = 10
# Writes draw on an allowance of bytes, which starts full and refills with time and with events.
_FULL_ALLOWANCE = 100e6
_BYTES_A_SECOND = 1e6
_BYTES_AN_EVENT = 200
# After this long, a checkpoint that is wanted no longer waits for the allowance.
_MOST_SECONDS = 900.0


class Schedule:
    """Decides when a checkpoint is due. With `every`, one is due after so many events, whatever it costs."""

    def __init__(self, every: int | None) -> None:
        self.every = every
        self.unsaved = 0
        """The events since the last checkpoint. The caller adds to it."""
        self._saved_at = time.monotonic()
        self._saving_seconds = 0.0
        self._allowance = _FULL_ALLOWANCE

    def is_due(self, is_idle: bool) -> bool:
        """Return whether to save now. `is_idle` says that the source has nothing more for the moment."""
        if self.every and self.unsaved >= self.every:
            return True
        waited = time.monotonic() - self._saved_at
        least_wait = _IDLE_SECONDS if is_idle else _BUSY_SECONDS
        least_wait = max(least_wait, _SECONDS_PER_SAVING_SECOND * self._saving_seconds)
        is_wanted = waited >= least_wait or (not self.every and self.unsaved >= _USUAL_EVENTS)
        return is_wanted and (self._present_allowance() > 0 or waited >= _MOST_SECONDS)

    def saved(self, started: float, nbytes: int) -> None:
        """Record a checkpoint of `nbytes` that began at the monotonic time `started`."""
        self._allowance = max(self._present_allowance(), 0) - nbytes
        self.unsaved = 0
        self._saved_at = time.monotonic()
        self._saving_seconds = self._saved_at - started

    def _present_allowance(self) -> float:
        refill = _BYTES_A_SECOND * (time.monotonic() - self._saved_at) + _BYTES_AN_EVENT * self.unsaved
        return min(self._allowance + refill, _FULL_ALLOWANCE)
