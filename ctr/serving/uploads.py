"""Receives request bodies, with limits on their size, on pauses in them, and on their total memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request

from ctr.serving.calls import MOST_BYTES, Refusal, too_large

MOST_WAITING_BYTES = 16 * MOST_BYTES
"""The most that one worker holds of bodies that are arriving or waiting to be scored."""
SILENT_SECONDS = 10
"""An upload times out if nothing arrives for this long."""
SMALL_BYTES = 384 << 10
"""A body up to this size is accepted even when the total is over `MOST_WAITING_BYTES`."""


@dataclass(eq=False)
class _Upload:
    """The part of one body that has arrived so far."""

    deadline: asyncio.Timeout
    chunks: list[bytes] = field(default_factory=list)
    size: int = 0
    is_evicted: bool = False


class Uploads:
    """The request bodies that one worker holds.

    When their total is over the limit, unfinished uploads are evicted, starting with the longest silent.
    """

    def __init__(self) -> None:
        self._held_bytes = 0
        self._unfinished: dict[_Upload, None] = {}  # an ordered set, with the longest silent first

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """Receive a request's body, or raise `Refusal`. Its size counts in the total until the block ends."""
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "send the body without compression")
        _check_size(int(request.headers.get("content-length", 0)))
        upload = _Upload(asyncio.timeout(SILENT_SECONDS))
        try:
            await self._receive(request, upload)
            body = b"".join(upload.chunks)
            upload.chunks = []
            yield body
        finally:
            self._held_bytes -= upload.size

    async def _receive(self, request: Request, upload: _Upload) -> None:
        try:
            async with upload.deadline:
                async for chunk in request.stream():
                    if chunk and not upload.is_evicted:
                        self._add(upload, chunk)
        except ClientDisconnect:
            raise Refusal(HTTPStatus.BAD_REQUEST, "the body is incomplete") from None
        except TimeoutError:
            if not upload.is_evicted:
                reason = f"nothing of the body came for {SILENT_SECONDS} seconds"
                raise Refusal(HTTPStatus.REQUEST_TIMEOUT, reason) from None
        finally:
            self._unfinished.pop(upload, None)
        if upload.is_evicted:
            raise _no_room()

    def _add(self, upload: _Upload, chunk: bytes) -> None:
        """Store a chunk, extend its upload's deadline, and evict other uploads if memory is short."""
        loop = asyncio.get_running_loop()
        upload.chunks.append(chunk)
        upload.size += len(chunk)
        self._held_bytes += len(chunk)
        _check_size(upload.size)
        if len(upload.chunks) > 1:
            upload.deadline.reschedule(loop.time() + SILENT_SECONDS)
        self._unfinished.pop(upload, None)
        while self._held_bytes > MOST_WAITING_BYTES and self._unfinished:
            self._evict(next(iter(self._unfinished)), loop.time())
        if self._held_bytes > MOST_WAITING_BYTES and upload.size > SMALL_BYTES:
            raise _no_room()
        self._unfinished[upload] = None

    def _evict(self, upload: _Upload, now: float) -> None:
        """Free an unfinished upload's memory, and end its wait so that its request is refused."""
        del self._unfinished[upload]
        self._held_bytes -= upload.size
        upload.chunks = []
        upload.size = 0
        upload.is_evicted = True
        if not upload.deadline.expired():
            upload.deadline.reschedule(now)


def _no_room() -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "too many large requests are waiting")


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise too_large(f"{MOST_BYTES:,} bytes")
