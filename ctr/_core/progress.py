"""Progress of long work, as one share that falls only if a job starts again.

The library marks its long steps, and the command line decides how they look. Inside a `job` they share one
bar, and each takes a part of what is left of it, since which steps will follow is not known. A step that is
opened while another runs, on any thread, is part of that one: it counts towards it if they have the same
name, and is otherwise not shown.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol

Advance = Callable[[float], None]
"""A function that reports a further amount of work done."""

# Of what is left of a job. This is the usual size of training's short steps, and of a pass of a race.
_USUAL_SHARE = 0.035


class Display(Protocol):
    """Shows progress."""

    def show(self, step: str, done: float | None) -> None:
        """Show the running step's name, and the share of all the work that is done, if that is known."""

    def hide(self) -> None:
        """Remove the display, because the work has ended."""


@dataclass
class _Step:
    """A running step, which takes the bar from `start` to `end`."""

    name: str
    total: float | None
    start: float
    end: float
    amount: float = 0.0

    @property
    def done(self) -> float:
        share = min(self.amount / self.total, 1) if self.total else 0
        return self.start + share * (self.end - self.start)


class _Tracker:
    """Turns steps into calls of a display."""

    def __init__(self, display: Display) -> None:
        self.display = display
        self.lock = threading.RLock()
        self.running: _Step | None = None
        self.is_in_job = False
        self.done = 0.0
        self.next_share = _USUAL_SHARE

    @contextmanager
    def step(self, name: str, total: float | None) -> Iterator[Advance]:
        with self.lock:
            is_outermost = self.running is None
            running = self.running or self._begin(name, total)
        try:
            yield lambda amount: self._advance(running, amount) if running.name == name else None
            if is_outermost and self.is_in_job:
                self.done = running.end
                self.display.show(name, self.done)
        except Exception:
            if is_outermost:  # a job that goes on after a failed step is starting again
                self.done = 0.0
                self.display.hide()
            raise
        finally:
            if is_outermost:
                self.running = None
                if not self.is_in_job:
                    self.finish()

    def finish(self) -> None:
        self.is_in_job = False
        self.done = 0.0
        self.display.hide()

    def _begin(self, name: str, total: float | None) -> _Step:
        share = self.next_share if self.is_in_job else 1
        self.next_share = _USUAL_SHARE
        self.running = _Step(name, total, self.done, self.done + share * (1 - self.done))
        self._advance(self.running, 0)
        return self.running

    def _advance(self, step: _Step, amount: float) -> None:
        with self.lock:
            if step is self.running:
                step.amount += amount
                self.done = step.done
                self.display.show(step.name, self.done if step.total or self.is_in_job else None)


# A global, because a command does one job, and any of its threads may report.
_tracker: _Tracker | None = None


def step(name: str, total: float | None = None) -> AbstractContextManager[Advance]:
    """Return a context manager for one long step. It yields a function to call with each amount done."""
    return _tracker.step(name, total) if _tracker else nullcontext(lambda amount: None)


def next_step_takes(share: float) -> None:
    """Say that the next step is expected to take this share of the time that the job has left."""
    if _tracker and not _tracker.running:
        _tracker.next_share = share


@contextmanager
def job() -> Iterator[None]:
    """Show all the steps inside this block on one bar."""
    tracker = _tracker
    if tracker:
        tracker.is_in_job = True
    try:
        yield
    finally:
        if tracker:
            tracker.finish()


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    """Send the progress of the work inside this block to `display`."""
    global _tracker
    previous, _tracker = _tracker, _Tracker(display)
    try:
        yield
    finally:
        _tracker = previous
        display.hide()
