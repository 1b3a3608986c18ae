"""The supervisor: it opens the socket, forks the workers, and has them all change model together."""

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
from ctr.serving.metrics import Tally, shared_figures
from ctr.serving.published import Mapped, Published
from ctr.serving.scorer import ScoringService

_log = logging.getLogger("ctr")

_POLL_SECONDS = 0.2
_ORDER_SECONDS = 600
_OPEN_FILES = 65_536


def serve(path: StrPath, host: str, port: int, workers: int = 1) -> None:
    """Answer requests until SIGINT or SIGTERM, then finish those under way. Port 0 is any free port."""
    # Bound first, so that a port in use is reported at once; it refuses connections until all is warm.
    with _blaming(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind, protocol) as listener:
        with _blaming(host, port):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        supervisor = _Supervisor(path, listener, workers)
        _allow_many_connections()
        with _blaming(host, port):
            listener.listen(work.BACKLOG)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        supervisor.run(f"Serving {path} at {url} (see {url}/docs)")


@dataclass
class _Child:
    process: BaseProcess
    orders: Connection


class _Supervisor:
    """It has one thread, so that it can fork at any time. Children share its model and compiled kernels."""

    def __init__(self, path: StrPath, listener: socket.socket, workers: int) -> None:
        self.published, self.listener, self.figures = Published(path), listener, shared_figures(2 * workers)
        with blaming_file(path), self.published.snapshot() as snapshot:
            self.served = Mapped.of(snapshot, 1, time.time(), is_verified=False)
        self.problem: str | None = None
        self.pairs: list[list[_Child]] = [[] for _ in range(workers)]
        self.is_stopping = False

    @property
    def children(self) -> list[_Child]:
        return [child for pair in self.pairs for child in pair]

    def run(self, greeting: str) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "is_stopping", True))
        gc.freeze()  # a full collection would pause for every object of numba's, and unshare its page
        try:
            for at in range(len(self.pairs)):
                self._start(at)
            _log.info(greeting)
            while True:
                wait([child.process.sentinel for child in self.children], _POLL_SECONDS)
                if self.is_stopping:
                    break
                for at, pair in enumerate(self.pairs):
                    if not all(child.process.is_alive() for child in pair):
                        _log.warning("a worker has ended; starting another")
                        _stop(pair)
                        time.sleep(_POLL_SECONDS)
                        self._start(at)
                if self.published.is_due(bool(self.problem)):
                    self._reload()
        finally:
            self.listener.close()
            _stop(self.children)

    def _start(self, at: int) -> None:
        asking, answering = multiprocessing.Pipe()
        with asking, answering:
            self.pairs[at] = []
            self._fork(at, work.answer_batches, (answering,), [asking, self.listener])
            self._fork(at, work.answer_http, (self.listener, asking), [answering])

    def _fork(self, at: int, run: Callable[..., None], arguments: tuple[Any, ...], unused: list[Any]) -> None:
        ours, theirs = multiprocessing.Pipe()
        tally = Tally(self.figures, 2 * at + len(self.pairs[at]))

        def begin() -> None:
            # A pipe tells of an end only once every copy of its other side is closed.
            for each in (ours, *unused, *(child.orders for child in self.children)):
                each.close()
            scorer = ScoringService(self.served, tally)
            scorer.problem = self.problem
            del self.served  # or the first model would outlive its replacement
            run(scorer, theirs, *arguments)

        with theirs:
            process = multiprocessing.get_context("fork").Process(target=begin)
            process.start()
        self.pairs[at].append(_Child(process, ours))

    def _reload(self) -> None:
        problem = None
        try:
            with blaming_file(self.published.path), self.published.snapshot() as snapshot:
                self.served.release()
                self._order(work.RELEASE)
                offered = Mapped.of(snapshot, self.served.version + 1, time.time(), is_verified=False)
                if refusal := self._order(work.OFFER, offered.version, offered.loaded_at, file=snapshot):
                    raise ModelFileError(refusal)
            self.served = offered
            _log.info(f"Loaded version {offered.version} of {self.published.path}")
        except Exception as error:  # whatever is wrong with the new model, the old one still works
            if (problem := str(error) or type(error).__name__) != self.problem:
                _log.warning(f"still serving version {self.served.version}: {problem}")
        self.problem = problem
        self._order(work.SETTLE, problem)

    def _order(self, *order: Any, file: BinaryIO | None = None) -> str | None:
        """The first problem that any child has with it. They take turns, since they share the file's
        offset."""
        for child in self.children:
            with suppress(EOFError, OSError):  # one that has ended is replaced soon
                child.orders.send(order)
                if file:
                    send_handle(child.orders, file.fileno(), child.process.pid)
                if not child.orders.poll(_ORDER_SECONDS):
                    child.process.kill()
                elif problem := child.orders.recv():
                    return str(problem)
        return None


def _stop(children: list[_Child]) -> None:
    """A closed pipe tells a child to finish its requests and end."""
    for child in children:
        child.orders.close()
    for child in reversed(children):
        child.process.join(work.GRACE_SECONDS + 2)
        child.process.kill()


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def _blaming(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise CTRError(
            f"cannot listen on {host}:{port}: {reason}; choose another `port` or `host`"
        ) from error
