"""The connection to Dask, and the few shapes of work that we give it.

Every task is a pure function of its arguments, so Dask may repeat it when a worker dies. Where a task
runs is only ever a hint.
"""

import logging
import math
import pickle
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import cycle
from pkgutil import resolve_name
from typing import Any, TypeAlias

from ctr._core import progress
from ctr._core.threads import default_threads
from ctr.errors import CTRError, require

Future: TypeAlias = Any
"""A result that stays on the workers."""

LOCAL = "local"
_CONNECT_SECONDS, _WORKER_SECONDS = 10, 120
_SCHEMES = ("tcp", "tls", "ws", "wss", "ucx", "ucxx")
_FAN_IN = 4
# Where each version is found, and how many of its parts must agree.
_MUST_MATCH = {
    "Python": ("sys:version", 2),
    "ctr-stack": ("ctr:__version__", None),
    "distributed": ("distributed:__version__", None),
    "numpy": ("numpy:__version__", 2),
}
_log = logging.getLogger("ctr")


class Cluster:
    """Runs tasks through a `distributed.Client`. `connect` makes one."""

    def __init__(self, client: Any) -> None:
        from ctr.cluster.plugins import LocalDirectory, Unpin

        for plugin in (Unpin(), LocalDirectory()):
            client.register_plugin(plugin)
        self.client = client
        self._long: dict[str, Future] = {}

    @property
    def threads(self) -> int:
        """How many tasks can run at once."""
        return max(sum(self.client.nthreads().values()), 1)

    def submit(self, function: Callable[..., Any], *arguments: Any, near: Sequence[str] = ()) -> Future:
        """One task, by default on any worker that has no long task."""
        workers = list(near or self._free()) or None
        return self.client.submit(
            function, *arguments, pure=False, workers=workers, allow_other_workers=bool(workers)
        )

    def each(self, function: Callable[..., Any], calls: Iterable[Sequence[Any]]) -> list[Future]:
        """A task for each list of arguments. The nth goes to the same worker every time, with its data."""
        workers, free = sorted(self.client.nthreads()), self._free()

        def home(at: int) -> list[str]:
            usual = workers[at % len(workers) :][:1] if workers else []
            return usual if not free or set(usual) <= set(free) else [free[at % len(free)]]

        return [self.submit(function, *call, near=home(at)) for at, call in enumerate(calls)]

    def at_length(self, function: Callable[..., Any], *arguments: Any) -> Future:
        """A long task that takes `threads` last. It gets a worker's threads, and other tasks go elsewhere."""
        threads = self.client.nthreads()
        near = (self._free() or sorted(threads))[-1:]
        future = self.submit(function, *arguments, min(map(threads.get, near), default=1), near=near)
        self._long |= dict.fromkeys(near, future)
        return future

    def reduce(self, join: Callable[..., Any], futures: Sequence[Future], context: Future) -> Future:
        """Call `join(context, *results)` on the workers, a few results at a time and always in one order."""
        while len(futures) > 1:
            groups = [futures[at : at + _FAN_IN] for at in range(0, len(futures), _FAN_IN)]
            futures = [self.submit(join, context, *group) if len(group) > 1 else group[0] for group in groups]
        return futures[0]

    def relayed(self, future: Future) -> Iterator[Future]:
        """A result for each of many tasks, passed on by a few workers so that one need not send it to all."""
        relays = math.isqrt(len(self._free()))
        return cycle(self.each(_same, [(future,)] * relays) if relays > 1 else [future])

    def share(self, value: Any) -> Future:
        """Send a value once. Unlike scattered data, it outlives the workers that hold it."""
        return self.submit(pickle.loads, pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

    def wait(self, futures: Sequence[Future], name: str | None = None) -> None:
        """Wait for tasks, as a step of this name, and raise the first error as soon as there is one."""
        from distributed import as_completed

        with progress.step(name, len(futures)) if name else nullcontext(lambda _: None) as advance:
            for future in as_completed(futures, loop=self.client.loop):
                if future.status in ("error", "cancelled"):
                    future.result()
                advance(1)

    def once_ready(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Wait for those that are futures, so that their task goes to a worker that is free by then."""
        import distributed

        self.wait([each for each in arguments if isinstance(each, distributed.Future)])
        return arguments

    def results(self, futures: Sequence[Future], name: str) -> list[Any]:
        self.wait(futures, name)
        return self.client.gather(list(futures))

    def result(self, future: Future, name: str) -> Any:
        with progress.step(name):
            return future.result()

    def stream(self, function: Callable[..., Any], calls: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """Results in order, with only a few tasks ahead of the consumer."""
        pending: deque[Future] = deque()
        ahead = 2 * self.threads
        for call in calls:
            pending.append(self.client.submit(function, *call, pure=False))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def run(self, function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> Iterator[Any]:
        """Folds and trials: see `ctr.training.backend.Jobs`. Fewer calls than threads share out the rest."""
        sizes = self.client.nthreads().values()
        threads = max(min(sizes, default=1) // -(-len(calls) // max(len(sizes), 1)), 1)
        return (future.result() for future in self.each(function, ((*call, threads) for call in calls)))

    def _free(self) -> list[str]:
        self._long = {worker: future for worker, future in self._long.items() if not future.done()}
        return sorted(self.client.nthreads().keys() - self._long.keys())


@contextmanager
def connect(address: str, workers: int | None = None) -> Iterator[Cluster]:
    """Join the scheduler at `address`; or, for "local", start one-thread `workers` on loopback."""
    dask = require("distributed", "dask")
    scheme = address.rpartition("://")[0] or "tcp"
    if address != LOCAL and not (re.search(r":\d+/?$", address) and scheme in _SCHEMES):
        raise CTRError(f"the cluster {address!r} is neither {LOCAL} nor an address such as tcp://HOST:8786")
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Sending large graph")  # `share` means to
        warnings.filterwarnings("ignore", category=dask.versions.VersionMismatchWarning)  # checked below
        target = stack.enter_context(_local(dask, workers)) if address == LOCAL else address
        try:
            client = stack.enter_context(dask.Client(target, timeout=_CONNECT_SECONDS, set_as_default=False))
        except (OSError, ValueError) as error:
            raise CTRError(
                f"cannot reach a Dask scheduler at {address} ({error}); start one, or use `cluster={LOCAL!r}`"
            ) from error
        _await_worker(client, address)
        if address != LOCAL:
            _check_versions(client)
        try:
            yield Cluster(client)
        except dask.KilledWorker as error:
            raise CTRError(
                f"one task was running on several workers as they died, last on {error.last_worker.address}; "
                "they probably ran out of memory: lower `memory`, or give them fewer threads"
            ) from error
        except (CancelledError, dask.comm.CommClosedError) as error:
            raise CTRError(f"lost the Dask scheduler at {address} before the work was done") from error


def _check_versions(client: Any) -> None:
    """Refuse a cluster whose software differs from ours. The question needs only the standard library."""
    for package, (name, parts) in _MUST_MATCH.items():
        ours = _release(package, resolve_name(name), parts)
        workers = client.run(resolve_name, name, on_error="return")
        found = {f"the worker {address}": version for address, version in workers.items()}
        try:
            found["the scheduler"] = client.run_on_scheduler(resolve_name, name)
        except ImportError as error:
            found["the scheduler"] = error
        for place, version in found.items():
            if not isinstance(version, OSError) and (theirs := _release(package, version, parts)) != ours:
                raise CTRError(
                    f"version mismatch: {place} has {theirs}, and this machine has {ours}; "
                    "install the same versions everywhere"
                )


def _release(package: str, version: str | Exception, parts: int | None) -> str:
    return (
        f"{package} {'.'.join(version.split('.')[:parts])}" if isinstance(version, str) else f"no {package}"
    )


def _same(value: Any) -> Any:
    return value


def _local(dask: Any, workers: int | None) -> Any:
    return dask.LocalCluster(
        n_workers=workers or default_threads(),
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its health routes would take port 8787
        memory_limit=0,  # `Spec.memory` sizes all that we hold
        # A terminal sends Ctrl-C to the workers too; the client stops them.
        preload=["import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"],
        silence_logs=logging.CRITICAL,
    )


def _await_worker(client: Any, address: str) -> None:
    if client.nthreads():
        return
    _log.info(f"Waiting for a worker to join {address}.")
    try:
        client.wait_for_workers(1, _WORKER_SECONDS)
    except TimeoutError as error:
        raise CTRError(
            f"no worker joined {address} in {_WORKER_SECONDS} seconds; start one with: dask worker {address}"
        ) from error
