"""Receives the bodies of requests, within limits on their size, their silence and their total."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request

from ctr.serving.calls import MOST_BYTES, Refusal, too_large

MOST_WAITING_BYTES = 16 * MOST_BYTES
SILENT_SECONDS = 10
SMALL_BYTES = 384 << 10
"""A body up to this size is never refused for want of room."""


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    chunks: list[bytes] = field(default_factory=list)
    size: int = 0
    is_evicted: bool = False


class Uploads:
    """When room runs out, the upload that has been silent for longest gives up its own."""

    def __init__(self) -> None:
        self._held = 0
        self._unfinished: dict[_Upload, None] = {}  # the longest silent first

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """It counts as waiting until the block ends."""
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "send the body without compression")
        _check_size(int(request.headers.get("content-length", 0)))
        upload = _Upload(asyncio.timeout(SILENT_SECONDS))
        try:
            await self._receive(request, upload)
            body, upload.chunks = b"".join(upload.chunks), []
            yield body
        finally:
            self._held -= upload.size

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
        loop = asyncio.get_running_loop()
        upload.chunks.append(chunk)
        upload.size, self._held = upload.size + len(chunk), self._held + len(chunk)
        _check_size(upload.size)
        if len(upload.chunks) > 1:
            upload.deadline.reschedule(loop.time() + SILENT_SECONDS)
        self._unfinished.pop(upload, None)
        while self._held > MOST_WAITING_BYTES and self._unfinished:
            del self._unfinished[silent := next(iter(self._unfinished))]
            self._held -= silent.size
            silent.chunks, silent.size, silent.is_evicted = [], 0, True
            if not silent.deadline.expired():
                silent.deadline.reschedule(loop.time())
        if self._held > MOST_WAITING_BYTES and upload.size > SMALL_BYTES:
            raise _no_room()
        self._unfinished[upload] = None


def _no_room() -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "too many large requests are waiting")


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise too_large(f"{MOST_BYTES:,} bytes")
