"""Standard input or a named pipe, which cannot be read twice."""

import logging
import os
import select
import time
from collections.abc import Generator
from typing import Any

from ctr.readers.io.files import STDIN
from ctr.streaming.bookmarks import PipeBookmark
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import POLL_SECONDS, MakeParser, Records
from ctr.streaming.sources.text import HEAD_BYTES, READ_BYTES, RecordCutter, TextSource


class Pipe(TextSource):
    """Reads text until the writer closes the pipe. It has no position, so a crash loses unsaved events."""

    bookmark: PipeBookmark
    may_reopen = False

    def __init__(self, path: str, settings: StreamSettings, make_parser: MakeParser) -> None:
        super().__init__(settings, make_parser)
        self.path = path
        self.bookmark = PipeBookmark("standard input")

    def skip_to_end(self) -> None:
        """Do nothing, because a pipe holds no past events."""

    def describe_position(self) -> dict[str, Any]:
        return {}

    def batches(self, size: int) -> Generator[Records | None]:
        if self.bookmark.was_read:
            logging.getLogger("ctr").warning(
                "A pipe has no position to go on from: events that are sent again will be learned again."
            )
        self.bookmark.was_read = True
        # Without O_NONBLOCK, opening a named pipe would wait for its writer, and SIGTERM could not stop it.
        pipe = os.dup(0) if self.path == STDIN else os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield from self._batches(pipe, size)
        finally:
            os.close(pipe)

    def _batches(self, pipe: int, size: int) -> Generator[Records | None]:
        text = b""
        has_ended = False
        while not (has_ended or self._shows_format(text, self.name)):
            yield None
            more, has_ended = _read(pipe)
            text += more
        if not text.strip():
            return
        parser = self.make_parser(text[:HEAD_BYTES], self.name)
        cutter = RecordCutter(parser, 1 + text.count(b"\n", 0, parser.header_bytes))
        text = text[parser.header_bytes :]
        while True:
            self.may_stop = False  # what has been read is gone from the pipe
            yield from (records for records, _ in cutter.batches(text, has_ended, size))
            self.may_stop = True
            if has_ended:
                return
            yield None
            text, has_ended = _read(pipe)


def _read(pipe: int) -> tuple[bytes, bool]:
    """Return what arrives in a short while, and whether the pipe has ended."""
    text = bytearray()
    deadline = time.monotonic() + POLL_SECONDS
    while len(text) < READ_BYTES:
        readable, _, _ = select.select([pipe], [], [], max(deadline - time.monotonic(), 0))
        if not readable:
            break
        more = os.read(pipe, READ_BYTES)
        if not more:
            return bytes(text), True
        text += more
    return bytes(text), False
