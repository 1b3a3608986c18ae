"""Closes connections that are slow or idle, which uvicorn would keep for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADERS_SECONDS, BODY_SECONDS = 15, 60
# Longer than the minute for which load balancers keep an idle connection.
IDLE_SECONDS = 75


class TimedProtocol(HttpToolsProtocol):
    """One timer a connection, which looks again when its deadline has moved."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._allow(HEADERS_SECONDS)

    def connection_lost(self, error: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(error)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._allow(HEADERS_SECONDS)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._allow(BODY_SECONDS)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._allow(BODY_SECONDS + IDLE_SECONDS)  # to be scored, and for the client to take the answer

    def _allow(self, seconds: float) -> None:
        self._deadline = self.loop.time() + seconds
        if self._timer is None:
            self._look()

    def _look(self) -> None:
        if (left := self._deadline - self.loop.time()) > 0:
            self._timer = self.loop.call_later(min(left, HEADERS_SECONDS), self._look)
        else:
            self.transport.abort()
