"""Closes connections that are slow or idle, which uvicorn would keep for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADERS_SECONDS = 15
BODY_SECONDS = 60
# Longer than the minute for which load balancers keep an idle connection.
IDLE_SECONDS = 75


class TimedProtocol(HttpToolsProtocol):
    """An HTTP connection that is aborted when any stage of a request overruns its deadline.

    Each stage only moves the deadline. A single timer checks it, and sets itself again if there is time left.
    """

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._set_deadline(HEADERS_SECONDS)

    def connection_lost(self, error: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(error)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._set_deadline(HEADERS_SECONDS)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._set_deadline(BODY_SECONDS)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        # This allows for scoring the request, and for the client to take the answer.
        self._set_deadline(BODY_SECONDS + IDLE_SECONDS)

    def _set_deadline(self, seconds: float) -> None:
        self._deadline = self.loop.time() + seconds
        if self._timer is None:
            self._check_deadline()

    def _check_deadline(self) -> None:
        seconds_left = self._deadline - self.loop.time()
        if seconds_left > 0:
            # The deadline may move closer, so never wait longer than the shortest allowance.
            self._timer = self.loop.call_later(min(seconds_left, HEADERS_SECONDS), self._check_deadline)
        else:
            self.transport.abort()
