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
from ctr.serving.scorer import ScoringService

GRACE_SECONDS, BACKLOG = 10, 4096
RELEASE, OFFER, SETTLE = "release", "offer", "settle"
_TICK_SECONDS = 0.25
# Each kernel gives up the GIL. While a model loads, a call would otherwise wait the usual 5 ms after each.
_SWITCH_SECONDS = 1e-4


def answer_http(
    scorer: ScoringService, orders: Connection, listener: socket.socket, batches: Connection
) -> None:
    """Until SIGTERM, or until the supervisor has gone; then finish the requests under way."""
    pool = ThreadPoolExecutor(1)

    def ask(route: str, body: bytes) -> bytes:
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
        create_app(scorer, lambda route, body: asyncio.wrap_future(pool.submit(ask, route, body))),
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
    # uvicorn passes each signal on once it has stopped; for a server, that is a normal end.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    _follow(scorer, orders, lambda: server.handle_exit(signal.SIGTERM, None))
    server.run([listener])


def answer_batches(scorer: ScoringService, orders: Connection, batches: Connection) -> None:
    """Until the process that asks has gone."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _follow(scorer, orders, lambda: None)
    os.nice(10)
    with suppress(EOFError, OSError):
        while True:
            route, body = batches.recv(), batches.recv_bytes()
            answer: bytes | Refusal
            try:
                answer = scorer.answer(route, body)
            except Refusal as refusal:
                answer = refusal
            except Exception:
                logging.getLogger("ctr").exception("a request failed")
                answer = Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "the request failed; see the server's log")
            scorer.tick()
            batches.send(answer)


def _follow(scorer: ScoringService, orders: Connection, on_end: Callable[[], None]) -> None:
    """Carry out the supervisor's orders on another thread. Each is answered with a problem, or `None`."""

    def obey() -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    while not orders.poll(_TICK_SECONDS):
                        scorer.tick()
                    orders.send(_carry_out(scorer, orders, *orders.recv()))
        finally:
            on_end()

    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.Thread(target=obey, daemon=True).start()


def _carry_out(scorer: ScoringService, orders: Connection, order: str, *arguments: Any) -> str | None:
    if order == RELEASE:
        scorer.served.release()
    elif order == SETTLE:
        scorer.settle(*arguments)
    else:
        with open(recv_handle(orders), "rb") as snapshot:
            try:
                scorer.offer(snapshot, *arguments)
            except Exception as error:  # whatever is wrong with the new model, the old one still works
                return str(error) or type(error).__name__
    return None
