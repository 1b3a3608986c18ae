"""The supervisor process, which opens the socket, forks the workers, and has them change model together."""

import gc
import logging
import multiprocessing
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import send_handle
from typing import Any, BinaryIO

from ctr._core.output import StrPath
from ctr.errors import CTRError, ModelFileError
from ctr.model.store import blaming_file
from ctr.serving import workers as work
from ctr.serving.metrics import ServerMetrics, shared_records
from ctr.serving.published import MappedModel, PublishedFile, ServedModels
from ctr.serving.service import ScoringService

_log = logging.getLogger("ctr")

_POLL_SECONDS = 0.2
# A child that takes longer than this to answer an order is killed.
_ORDER_SECONDS = 600
_OPEN_FILES = 65_536


def serve(path: StrPath, host: str, port: int, workers: int = 1, times: StrPath | None = None) -> None:
    """Serve a model over HTTP until SIGINT or SIGTERM, then finish the requests under way and return.

    The file is reloaded whenever it changes. If a new file cannot be used, the old model goes on being
    served. Call this from the main thread, because it installs signal handlers and forks.

    Args:
        path: The model file.
        host: The address to listen on. There is no authentication or TLS.
        port: The port to listen on, or 0 for any free port. The URL is logged once the server is ready.
        workers: The number of workers, which share the port and one copy of the model. Each is a pair of
            processes, and uses about one core.
        times: A second model file, such as one of conversions, whose probabilities multiply the first's. It
            is reloaded in the same way.

    Raises:
        CTRError: If the server cannot listen on this host and port.
        ModelFileError: If the model file is absent, damaged or unusable at the start.
    """
    # Bind before loading the model, so that a port in use is reported at once. Listen only afterwards,
    # so that connections are refused until the model is warm.
    with _blaming_address(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind, protocol) as listener:
        with _blaming_address(host, port):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        supervisor = _Supervisor([path, times] if times else [path], listener, workers)
        _allow_many_connections()
        with _blaming_address(host, port):
            listener.listen(work.BACKLOG)
        url_host = f"[{host}]" if ":" in host else host  # an IPv6 address needs brackets
        url = f"http://{url_host}:{listener.getsockname()[1]}"
        served = f"{path} times {times}" if times else path
        supervisor.run(f"Serving {served} at {url} (see {url}/docs)")


@dataclass
class _Child:
    """A forked process, and the pipe on which the supervisor sends it orders."""

    process: BaseProcess
    orders: Connection


class _Supervisor:
    """Starts the workers, replaces any that end, and coordinates reloads of the model.

    It has only one thread, so it can fork at any time. Its children inherit its model and compiled kernels.
    """

    def __init__(self, paths: list[StrPath], listener: socket.socket, workers: int) -> None:
        self.files = list(map(PublishedFile, paths))
        self.listener = listener
        self.records = shared_records(2 * workers)
        self.served = ServedModels(tuple(map(_first_model, self.files)))
        self.pairs: list[list[_Child]] = [[] for _ in range(workers)]  # the two processes of each worker
        self.is_stopping = False

    @property
    def children(self) -> list[_Child]:
        return [child for pair in self.pairs for child in pair]

    @property
    def reload_error(self) -> str | None:
        return "; ".join(file.reload_error for file in self.files if file.reload_error) or None

    def run(self, greeting: str) -> None:
        """Start the workers, log `greeting`, and supervise until a signal says to stop."""
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: setattr(self, "is_stopping", True))
        # A full collection would visit all of numba's objects, pausing a child and copying shared pages.
        gc.freeze()
        try:
            for worker in range(len(self.pairs)):
                self._start_worker(worker)
            _log.info(greeting)
            while True:
                wait([child.process.sentinel for child in self.children], _POLL_SECONDS)
                if self.is_stopping:
                    break
                for worker, pair in enumerate(self.pairs):
                    if not all(child.process.is_alive() for child in pair):
                        _log.warning("a worker has ended; starting another")
                        _stop(pair)
                        time.sleep(_POLL_SECONDS)
                        self._start_worker(worker)
                for index, file in enumerate(self.files):
                    if file.should_reload():
                        self._reload(index)
        finally:
            self.listener.close()
            _stop(self.children)

    def _start_worker(self, worker: int) -> None:
        """Fork a worker's two processes, with a pipe between them for large requests."""
        http_end, batch_end = multiprocessing.Pipe()
        with http_end, batch_end:
            self.pairs[worker] = []
            self._fork(worker, work.answer_batches, (batch_end,), [http_end, self.listener])
            self._fork(worker, work.answer_http, (self.listener, http_end), [batch_end])

    def _fork(
        self, worker: int, run: Callable[..., None], arguments: tuple[Any, ...], unused: list[Any]
    ) -> None:
        """Fork a child that closes the inherited `unused` connections, and then calls `run`."""
        supervisor_end, child_end = multiprocessing.Pipe()
        metrics = ServerMetrics(self.records, 2 * worker + len(self.pairs[worker]))

        def run_child() -> None:
            # A pipe reports end of file only once every copy of its other end is closed.
            for connection in (supervisor_end, *unused, *(child.orders for child in self.children)):
                connection.close()
            service = ScoringService(self.served, metrics, [file.path for file in self.files])
            service.reload_error = self.reload_error
            del self.served  # this reference would keep the model in memory after it is replaced
            run(service, child_end, *arguments)

        with child_end:
            process = multiprocessing.get_context("fork").Process(target=run_child)
            process.start()
        self.pairs[worker].append(_Child(process, supervisor_end))

    def _reload(self, index: int) -> None:
        """Load one of the model files, and have either all children change to the new model or none."""
        file = self.files[index]
        old = self.served.parts[index]
        reload_error = None
        try:
            with blaming_file(file.path), file.snapshot() as snapshot:
                old.release()
                self._send_order(work.RELEASE, index)
                offered = MappedModel.of(snapshot, old.version + 1, time.time(), is_verified=False)
                refusal = self._send_order(
                    work.OFFER, index, offered.version, offered.loaded_at, file=snapshot
                )
                if refusal:
                    raise ModelFileError(refusal)
            self.served = self.served.with_part(index, offered)
            _log.info(f"Loaded version {offered.version} of {file.path}")
        except Exception as error:  # whatever is wrong with the new model, the old one still works
            reload_error = str(error) or type(error).__name__
            if reload_error != file.reload_error:
                _log.warning(f"still serving version {old.version}: {reload_error}")
        file.reload_error = reload_error
        self._send_order(work.SETTLE, not reload_error, self.reload_error)

    def _send_order(self, *order: Any, file: BinaryIO | None = None) -> str | None:
        """Send an order to each child in turn, and stop at the first error, which is returned.

        The children must take turns, because their handles to `file` share one offset.
        """
        for child in self.children:
            with suppress(EOFError, OSError):  # a child that has ended is replaced soon
                child.orders.send(order)
                if file:
                    send_handle(child.orders, file.fileno(), child.process.pid)
                if not child.orders.poll(_ORDER_SECONDS):
                    child.process.kill()
                elif error := child.orders.recv():
                    return str(error)
        return None


def _first_model(file: PublishedFile) -> MappedModel:
    with blaming_file(file.path), file.snapshot() as snapshot:
        return MappedModel.of(snapshot, 1, time.time(), is_verified=False)


def _stop(children: list[_Child]) -> None:
    """Close the children's pipes, which tells them to finish their requests. Kill any that take too long."""
    for child in children:
        child.orders.close()
    for child in reversed(children):
        child.process.join(work.GRACE_SECONDS + 2)
        child.process.kill()


def _allow_many_connections() -> None:
    """Raise the limit on open files towards `_OPEN_FILES`, as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def _blaming_address(host: str, port: int) -> Iterator[None]:
    """Turn an error in setting up the socket into a `CTRError` that names the address."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise CTRError(
            f"cannot listen on {host}:{port}: {reason}; choose another `port` or `host`"
        ) from error
