"""Thread pools that return results in order, so that no result depends on the number of threads.

Kernels release the GIL, so these threads do run in parallel.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import chain, islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each thread holds a chunk or two in flight, so more would cost memory for little gain.
_MAX_DEFAULT_THREADS = 16
# One event for each pool that this thread works for, set when its results are no longer wanted.
_stop_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())
_blas_limit = threading.Lock()
PIPELINE_DEPTH = 3
"""Items between two stages of a pipeline. With 1, the stages of a pass waited a sixth of the time."""


def stop_if_abandoned() -> None:
    """Raise `CancelledError` if the results of the current thread's pool are no longer wanted.

    Long jobs call this often, so that Ctrl-C or an error elsewhere need not wait for them to finish.
    """
    if any(stop.is_set() for stop in _stop_events.get()):
        raise CancelledError


@cache  # Reading the quota takes as long as scoring a row.
def default_threads() -> int:
    """Return the number of cores that this process may use, within a container's quota and our own cap."""
    from joblib import cpu_count

    return min(cpu_count(), _MAX_DEFAULT_THREADS)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS to one thread inside this block, since it may round differently for each number of them.

    The limit is the whole process's, so callers that run side by side, as folds do, take turns.
    """
    from threadpoolctl import threadpool_limits

    with _blas_limit, threadpool_limits(1):
        yield


def ordered_map(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int | None = None
) -> Iterator[Result]:
    """Yield `work(item)` for each item in order, computed on `threads` threads.

    The work runs at most `ahead` items ahead of the consumer; by default, two for each thread. A lone item
    is done on the caller's thread, since starting another can take longer than scoring a few rows.
    """
    items = iter(items)
    first_two = deque(islice(items, 2 if threads > 1 else 0))
    is_parallel = len(first_two) == 2
    # Taking them out of the queue lets go of them, and they may be large.
    items = chain((first_two.popleft() for _ in range(len(first_two))), items)
    if not is_parallel:
        yield from map(work, items)
        return
    stop = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=_stop_events.set, initargs=((*_stop_events.get(), stop),))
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


def on_new_thread(work: Callable[[], Result]) -> Result:
    """Return `work()`, computed with the caller's context variables on a thread that ends with it."""
    stop = threading.Event()
    context = copy_context()
    context.run(_stop_events.set, (*_stop_events.get(), stop))
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(context.run, work).result()
        finally:
            stop.set()


def share_threads(
    work: Callable[[Item, int], Result], items: Iterable[Item], count: int, threads: int
) -> list[Result]:
    """Run `work(item, its share of the threads)` on `count` items side by side, and list the results."""
    threads_per_job = max(threads // count, 1)
    return list(ordered_map(lambda item: work(item, threads_per_job), items, min(threads, count)))


def in_background(items: Iterable[Item], threads: int, ahead: int = 1) -> Iterator[Item]:
    """Yield `items`, producing up to `ahead` more on another thread while the consumer uses the current one.

    No item may be `None`, which marks the end.
    """
    if threads <= 1:
        yield from items
        return
    source = iter(items)
    pool = ThreadPoolExecutor(1)
    try:
        upcoming = deque(pool.submit(next, source, None) for _ in range(ahead))
        while (item := upcoming.popleft().result()) is not None:
            upcoming.append(pool.submit(next, source, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
