"""Ordered work on threads. Kernels release the GIL, and no result depends on the thread count."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each thread holds a chunk or two in flight, so more would cost memory for little gain.
_MOST_BY_DEFAULT = 16
# One event for each pool that this thread works for, set when its results are no longer wanted.
_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())


def stop_if_abandoned() -> None:
    """Long jobs call this often, so that Ctrl-C or an error elsewhere need not wait for them."""
    if any(stop.is_set() for stop in _stops.get()):
        raise CancelledError


def default_threads() -> int:
    """The cores that this process may use, within a container's quota."""
    from joblib import cpu_count

    return min(cpu_count(), _MOST_BY_DEFAULT)


def ordered_map(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int | None = None
) -> Iterator[Result]:
    """Like `map`, on `threads` threads, at most `ahead` items ahead of the consumer (two a thread)."""
    if threads <= 1:
        yield from map(work, items)
        return
    stop = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=_stops.set, initargs=((*_stops.get(), stop),))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > (ahead or 2 * threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def share_threads(
    work: Callable[[Item, int], Result], items: Iterable[Item], count: int, threads: int
) -> list[Result]:
    """Run `count` jobs side by side, telling each how many threads are its share."""
    each = max(threads // count, 1)
    return list(ordered_map(lambda item: work(item, each), items, min(threads, count)))


def in_background(items: Iterable[Item], threads: int) -> Iterator[Item]:
    """Produce the next item on another thread while the consumer works on this one."""
    if threads <= 1:
        yield from items
        return
    source = iter(items)
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(next, source, None)
        while (item := upcoming.result()) is not None:
            upcoming = pool.submit(next, source, None)
            yield item
