"""Connects to Dask, and submits tasks to it.

Every task is a pure function of its arguments, so Dask may repeat it when a worker dies. The choice of
worker for a task is only ever a preference.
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
"""A `distributed.Future`: a handle on a result that stays on the workers."""

LOCAL = "local"
_CONNECT_SECONDS = 10  # how long to wait for the scheduler
_WORKER_SECONDS = 120  # how long to wait for the first worker
_SCHEMES = ("tcp", "tls", "ws", "wss", "ucx", "ucxx")
_FAN_IN = 4  # the number of results that each task of `Cluster.reduce` joins
# Where each package's version is found, and how many of its leading parts must agree (None for all).
_MUST_MATCH = {
    "Python": ("sys:version", 2),
    "ctr-stack": ("ctr:__version__", None),
    "distributed": ("distributed:__version__", None),
    "numpy": ("numpy:__version__", 2),
}
_log = logging.getLogger("ctr")


class Cluster:
    """A Dask cluster that the library can train and score on.

    Get one from `connect`, or wrap a client of your own, and pass it to the functions of `ctr.cluster`.
    Wrapping a client installs two small plug-ins on its cluster. Unlike `connect`, it does not check that
    the workers' software matches this machine's.

    Args:
        client: A connected `distributed.Client`. The caller remains responsible for closing it.

    Attributes:
        client: The Dask client.
    """

    def __init__(self, client: Any) -> None:
        from ctr.cluster.plugins import LocalDirectory, Unpin

        for plugin in (Unpin(), LocalDirectory()):
            client.register_plugin(plugin)
        self.client = client
        self._long_tasks: dict[str, Future] = {}  # by the address of the worker that each occupies

    @property
    def threads(self) -> int:
        """The number of tasks that can run at once: the workers' threads in total, and at least 1."""
        return max(sum(self.client.nthreads().values()), 1)

    def submit(self, function: Callable[..., Any], *arguments: Any, near: Sequence[str] = ()) -> Future:
        """Start one task.

        Args:
            function: The function to call on a worker.
            *arguments: Its arguments. Dask replaces each future with its result.
            near: The addresses of the preferred workers. By default, all that have no long task.

        Returns:
            The future of the result.
        """
        workers = list(near or self._free_workers()) or None
        return self.client.submit(
            function, *arguments, pure=False, workers=workers, allow_other_workers=bool(workers)
        )

    def submit_each(self, function: Callable[..., Any], calls: Iterable[Sequence[Any]]) -> list[Future]:
        """Start a task for each list of arguments.

        The nth task prefers the same worker on every call, so that it runs where its data already is. If
        that worker has a long task, another stands in.

        Args:
            function: The function to call on the workers.
            calls: The arguments of each task.

        Returns:
            The future of each result, in the order of `calls`.
        """
        workers = sorted(self.client.nthreads())
        free = self._free_workers()

        def preferred(index: int) -> list[str]:
            if not workers:
                return []
            usual = workers[index % len(workers)]
            if free and usual not in free:
                return [free[index % len(free)]]
            return [usual]

        return [self.submit(function, *call, near=preferred(index)) for index, call in enumerate(calls)]

    def submit_long(self, function: Callable[..., Any], *arguments: Any) -> Future:
        """Start a long task that may use all of one worker's threads. Later tasks avoid that worker.

        Args:
            function: The function to call, as `function(*arguments, threads)`.
            *arguments: Its arguments, without the number of threads.

        Returns:
            The future of the result.
        """
        worker_threads = self.client.nthreads()
        near = (self._free_workers() or sorted(worker_threads))[-1:]
        threads = min(map(worker_threads.get, near), default=1)
        future = self.submit(function, *arguments, threads, near=near)
        self._long_tasks |= dict.fromkeys(near, future)
        return future

    def reduce(self, join: Callable[..., Any], futures: Sequence[Future], context: Future) -> Future:
        """Join results into one on the workers, a few at a time.

        The tree of joins depends only on the number of results, so the rounding is repeatable.

        Args:
            join: The function that joins some results, called as `join(context, *results)`.
            futures: The results to join. There must be at least one.
            context: The first argument of every call.

        Returns:
            The future of the joined result.
        """
        while len(futures) > 1:
            groups = [futures[start : start + _FAN_IN] for start in range(0, len(futures), _FAN_IN)]
            futures = [self.submit(join, context, *group) if len(group) > 1 else group[0] for group in groups]
        return futures[0]

    def relayed(self, future: Future) -> Iterator[Future]:
        """Copy a result to a few workers, so that its holder need not send it to all the tasks that use it.

        Args:
            future: The result that many tasks need.

        Returns:
            An endless iterator over futures of the same value. Give the next one to each task.
        """
        relays = math.isqrt(len(self._free_workers()))
        return cycle(self.submit_each(_identity, [(future,)] * relays) if relays > 1 else [future])

    def share(self, value: Any) -> Future:
        """Send a value to the cluster once, for many tasks to use.

        Unlike data from `Client.scatter`, it survives the death of the workers that hold it.

        Args:
            value: Anything that can be pickled.

        Returns:
            The future of the value.
        """
        return self.submit(pickle.loads, pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

    def wait(self, futures: Sequence[Future], name: str | None = None) -> None:
        """Wait for tasks to finish. If one fails, raise its error at once.

        Args:
            futures: The tasks.
            name: The name of a progress step that counts them. By default no progress is shown.
        """
        from distributed import as_completed

        with progress.step(name, len(futures)) if name else nullcontext(lambda _: None) as advance:
            for future in as_completed(futures, loop=self.client.loop):
                if future.status in ("error", "cancelled"):
                    future.result()
                advance(1)

    def wait_for_arguments(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Wait for a task's arguments, so that the task can go to a worker that is free when they are ready.

        Args:
            arguments: Any values. Only the futures among them are waited for.

        Returns:
            `arguments`, unchanged.
        """
        import distributed

        self.wait([argument for argument in arguments if isinstance(argument, distributed.Future)])
        return arguments

    def results(self, futures: Sequence[Future], name: str) -> list[Any]:
        """Wait for tasks, and fetch their results.

        Args:
            futures: The tasks.
            name: The name of the progress step.

        Returns:
            The results, in the order of `futures`.
        """
        self.wait(futures, name)
        return self.client.gather(list(futures))

    def result(self, future: Future, name: str) -> Any:
        """Wait for one task, and fetch its result.

        Args:
            future: The task.
            name: The name of the progress step.

        Returns:
            The result.
        """
        with progress.step(name):
            return future.result()

    def stream(self, function: Callable[..., Any], calls: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """Run a task for each list of arguments, keeping only a few tasks ahead of the caller.

        Args:
            function: The function to call on the workers.
            calls: The arguments of each task, which are consumed as they are needed.

        Yields:
            Each result, in the order of `calls`.
        """
        pending: deque[Future] = deque()
        ahead = 2 * self.threads
        for call in calls:
            pending.append(self.client.submit(function, *call, pure=False))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def run(self, function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> Iterator[Any]:
        """Run independent jobs, such as folds or tuning trials. The jobs on a worker share its threads.

        Args:
            function: The function to call, as `function(*call, threads)`.
            calls: The arguments of each job, without the number of threads.

        Returns:
            An iterator over the results, in the order of `calls`.
        """
        worker_threads = self.client.nthreads().values()
        jobs_per_worker = -(-len(calls) // max(len(worker_threads), 1))
        threads = max(min(worker_threads, default=1) // jobs_per_worker, 1)
        return (
            future.result() for future in self.submit_each(function, ((*call, threads) for call in calls))
        )

    def _free_workers(self) -> list[str]:
        """Return the addresses of the workers that have no unfinished long task."""
        self._long_tasks = {worker: task for worker, task in self._long_tasks.items() if not task.done()}
        return sorted(self.client.nthreads().keys() - self._long_tasks.keys())


@contextmanager
def connect(address: str, workers: int | None = None) -> Iterator[Cluster]:
    """Connect to a Dask cluster, or start one on this machine, for the length of a `with` block.

    Args:
        address: A scheduler's address, such as "tcp://HOST:8786"; or "local", to start a scheduler and
            workers that listen only on loopback and are stopped at the end of the block.
        workers: For "local", the number of workers, each a process with one thread. By default, as many
            as the library would use threads on this machine.

    Yields:
        The cluster, once it has at least one worker.

    Raises:
        CTRError: If Dask is not installed, the address is malformed or unreachable, no worker joins within
            two minutes, or the cluster has other versions of Python, ctr-stack, Dask or NumPy. Also if,
            within the block, the scheduler is lost or a task keeps killing its workers.
    """
    dask = require("distributed", "dask")
    scheme = address.rpartition("://")[0] or "tcp"
    if address != LOCAL and not (re.search(r":\d+/?$", address) and scheme in _SCHEMES):
        raise CTRError(f"the cluster {address!r} is neither {LOCAL} nor an address such as tcp://HOST:8786")
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Sending large graph")  # `share` does so on purpose
        warnings.filterwarnings("ignore", category=dask.versions.VersionMismatchWarning)  # checked below
        target = address
        if address == LOCAL:
            target = stack.enter_context(_start_local_cluster(dask, workers))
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
    """Refuse a cluster whose software differs from this machine's.

    The workers are asked through a standard library function, which works even if they lack this package.
    """
    for package, (name, parts) in _MUST_MATCH.items():
        ours = _describe_version(package, resolve_name(name), parts)
        workers = client.run(resolve_name, name, on_error="return")
        versions = {f"the worker {address}": version for address, version in workers.items()}
        try:
            versions["the scheduler"] = client.run_on_scheduler(resolve_name, name)
        except ImportError as error:
            versions["the scheduler"] = error
        for place, version in versions.items():
            if isinstance(version, OSError):  # a worker that could not be reached
                continue
            theirs = _describe_version(package, version, parts)
            if theirs != ours:
                raise CTRError(
                    f"version mismatch: {place} has {theirs}, and this machine has {ours}; "
                    "install the same versions everywhere"
                )


def _describe_version(package: str, version: str | Exception, parts: int | None) -> str:
    """Return text such as "numpy 2.1", or "no numpy" if asking for the version raised an error."""
    if not isinstance(version, str):
        return f"no {package}"
    return f"{package} {'.'.join(version.split('.')[:parts])}"


def _identity(value: Any) -> Any:
    return value


def _start_local_cluster(dask: Any, workers: int | None) -> Any:
    return dask.LocalCluster(
        n_workers=workers or default_threads(),
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its health routes would take port 8787
        memory_limit=0,  # the `memory` setting already bounds what the tasks hold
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
