"""The two processes of a worker: one speaks HTTP, and one of low priority scores its large requests."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import uvicorn

from ctr.serving.app import create_app
from ctr.serving.calls import Refusal
from ctr.serving.connections import IDLE_SECONDS, TimedProtocol
from ctr.serving.service import ScoringService

GRACE_SECONDS = 10
"""How long the requests under way get to finish when the server stops."""
BACKLOG = 4096
# The supervisor's orders, in the sequence of a reload: free the old model's pages, load the new model, and
# then serve it or drop it.
RELEASE = "release"
OFFER = "offer"
SETTLE = "settle"
# Between orders, the sampled calls and the CPU time are counted, and fresh counts looked for, this often.
_COUNT_SECONDS = 0.25
# Python's thread switch interval. Every kernel releases the GIL, so while another thread loads a model, a
# request would otherwise wait the default 5 ms after each kernel.
_SWITCH_SECONDS = 1e-4


def answer_http(
    service: ScoringService, orders: Connection, listener: socket.socket, batches: Connection
) -> None:
    """Serve HTTP until a signal comes or the supervisor has gone, and then finish the requests under way.

    Large requests are sent through `batches`, one at a time, to the process that runs `answer_batches`.
    """
    pool = ThreadPoolExecutor(1)

    def ask_batch_process(route: str, body: bytes) -> bytes:
        try:
            batches.send(route)
            batches.send_bytes(body)
            answer = batches.recv()
        except (EOFError, OSError):
            answer = Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the worker is restarting")
        if isinstance(answer, Refusal):
            raise answer
        return bytes(answer)

    config = uvicorn.Config(
        create_app(
            service, lambda route, body: asyncio.wrap_future(pool.submit(ask_batch_process, route, body))
        ),
        http=TimedProtocol,
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        backlog=BACKLOG,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped. These handlers let the process exit normally.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, server.handle_exit)
    _follow_orders(service, orders, lambda: server.handle_exit(signal.SIGTERM, None))
    server.run([listener])


def answer_batches(service: ScoringService, orders: Connection, batches: Connection) -> None:
    """Score the large requests that arrive on `batches`, at low priority, until the HTTP process has gone."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    _follow_orders(service, orders, lambda: None)
    os.nice(10)
    with suppress(EOFError, OSError):
        while True:
            route = batches.recv()
            body = batches.recv_bytes()
            answer: bytes | Refusal
            try:
                answer = service.answer(route, body)
            except Refusal as refusal:
                answer = refusal
            except Exception:
                logging.getLogger("ctr").exception("a request failed")
                answer = Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "the request failed; see the server's log")
            service.count_samples()
            batches.send(answer)


def _follow_orders(service: ScoringService, orders: Connection, on_end: Callable[[], None]) -> None:
    """Start a thread that carries out the supervisor's orders, and calls `on_end` when their pipe closes."""

    def obey() -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    while not orders.poll(_COUNT_SECONDS):
                        service.count_samples()
                        service.refresh_counts()
                        service.metrics.count_cpu()
                    orders.send(_carry_out(service, orders, *orders.recv()))
        finally:
            on_end()

    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.Thread(target=obey, daemon=True).start()


def _carry_out(service: ScoringService, orders: Connection, order: str, *arguments: Any) -> str | None:
    """Carry out one order, and return the reply: an error message, or None for success."""
    if order == RELEASE:
        service.served.parts[arguments[0]].release()
    elif order == SETTLE:
        service.settle(*arguments)
    else:  # OFFER, which is followed by a handle to the model file
        with open(recv_handle(orders), "rb") as snapshot:
            try:
                service.offer(snapshot, *arguments)
            except Exception as error:  # whatever is wrong with the new model, the old one still works
                return str(error) or type(error).__name__
    return None
