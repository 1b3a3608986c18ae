"""Progress of long steps. The library reports it; the command line decides how it looks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[float], None]
"""A function that reports a further amount of work done."""
Display = Callable[[str, float | None], AbstractContextManager[Advance]]
"""A function that shows a step, given the step's name and its total amount of work, if known."""

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def step(name: str, total: float | None = None) -> AbstractContextManager[Advance]:
    """Return a context manager for one long step. It yields a function to call with each amount done."""
    display = _display.get()
    return display(name, total) if display else nullcontext(lambda amount: None)


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    """Send the steps opened inside this block to `display`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
