"""Standard input or a named pipe, which cannot be read twice."""

import logging
import os
import select
import time
from collections.abc import Generator
from typing import Any

from ctr.readers.io.files import STDIN
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import POLL_SECONDS, MakeParser, Records
from ctr.streaming.sources.text import HEAD_BYTES, READ_BYTES, Cutter, TextSource


class Pipe(TextSource):
    name = "standard input"
    may_reopen = False

    def __init__(self, path: str, settings: StreamSettings, make_parser: MakeParser) -> None:
        super().__init__(settings, make_parser)
        self.path = path

    def skip_to_end(self) -> None:
        """A pipe holds no past."""

    def place(self) -> dict[str, Any]:
        return {}

    def batches(self, size: int) -> Generator[Records | None]:
        if self.position:
            logging.getLogger("ctr").warning(
                "A pipe has no position to go on from: events that are sent again will be learned again."
            )
        self.position = {"used": True}
        # Without O_NONBLOCK, opening a named pipe would wait for its writer, deaf to SIGTERM.
        pipe = os.dup(0) if self.path == STDIN else os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield from self._batches(pipe, size)
        finally:
            os.close(pipe)

    def _batches(self, pipe: int, size: int) -> Generator[Records | None]:
        text, ended = b"", False
        while not (ended or self._shows_format(text, self.name)):
            yield None
            more, ended = _read(pipe)
            text += more
        if not text.strip():
            return
        parser = self.make_parser(text[:HEAD_BYTES], self.name)
        cutter = Cutter(parser, 1 + text.count(b"\n", 0, parser.header_bytes))
        text = text[parser.header_bytes :]
        while True:
            self.may_stop = False  # What has been read is gone from the pipe.
            yield from (records for records, _ in cutter.batches(text, ended, size))
            self.may_stop = True
            if ended:
                return
            yield None
            text, ended = _read(pipe)


def _read(pipe: int) -> tuple[bytes, bool]:
    """What arrives in a short while, and whether the pipe has ended."""
    text, deadline = bytearray(), time.monotonic() + POLL_SECONDS
    while len(text) < READ_BYTES and select.select([pipe], [], [], max(deadline - time.monotonic(), 0))[0]:
        if not (more := os.read(pipe, READ_BYTES)):
            return bytes(text), True
        text += more
    return bytes(text), False
