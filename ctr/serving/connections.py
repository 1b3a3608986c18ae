"""Mends two faults of uvicorn's connections: it keeps slow ones for ever, and drops some requests' bodies."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADERS_SECONDS = 15
BODY_SECONDS = 60
# Longer than the minute for which load balancers keep an idle connection.
IDLE_SECONDS = 75


class Http1Protocol(HttpToolsProtocol):
    """An HTTP connection that declines offers to change protocol, and answers such requests in HTTP/1.1.

    Java's HttpClient and `curl --http2` send `Upgrade: h2c`. The parser takes whatever follows those headers
    for the new protocol, and so skips the body. Such a request is therefore parsed again without the offer.
    """

    _offers_upgrade = False

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
                return
            except httptools.HttpParserUpgrade as upgrade:
                if not self._offers_upgrade:
                    return
                data = self._head_without_offer() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def on_headers_complete(self) -> None:
        # The parser counts CONNECT as an upgrade too, whatever its headers.
        self._offers_upgrade = self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"
        if not self._offers_upgrade:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._offers_upgrade:
            super().on_message_complete()

    def _head_without_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"


class TimedProtocol(Http1Protocol):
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
