"""What every source of a stream provides."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from ctr.readers import LineParser
from ctr.streaming.settings import StreamSettings

MakeParser = Callable[[bytes, str], LineParser]  # from the first bytes of an input, and its name
POLL_SECONDS = 0.2
_HEAD_MESSAGES = 200


@dataclass(frozen=True)
class Records:
    """Consecutive records, and the parser for them."""

    records: list[bytes]
    parser: LineParser
    places: Callable[[], list[str]]
    """Where each record came from, for dead letters."""


class Source(ABC):
    """`name` tells one source from another, and holds no password. `position` is plain data."""

    name: str
    may_stop = True
    """False while it holds records that a restart could not read again."""

    def __init__(self, settings: StreamSettings, make_parser: MakeParser) -> None:
        self.settings, self.make_parser = settings, make_parser
        self.position: dict[str, Any] = {}
        self._lost = 0

    @abstractmethod
    def batches(self, size: int) -> Generator[Records | None]:
        """At most `size` records at a time; `None` after each short wait in vain.

        Whenever it yields, `position` is just past all that it has yielded.
        """

    def bookmark(self) -> dict[str, Any]:
        return {"name": self.name, "kind": type(self).__name__, "position": self.position}

    def take_lost(self) -> int:
        """How many entries were found to be trimmed unread, since the last call."""
        lost, self._lost = self._lost, 0
        return lost


class Broker(Source):
    """A source of messages, each of which is one record."""

    _parser: LineParser | None = None

    def _records(self, messages: list[bytes], places: Callable[[], list[str]]) -> Records:
        if self._parser is None:
            lines = (message.strip().replace(b"\n", b" ") + b"\n" for message in messages[:_HEAD_MESSAGES])
            # The first messages settle the format for good, so that a restart reads as this run does.
            head = self.position.get("head") or b"".join(lines).decode("latin-1")
            self._parser = self.make_parser(head.encode("latin-1"), self.name)
            self.position["head"] = head
        return Records(messages, self._parser, places)

    def _report_lost(self, count: int, where: str) -> None:
        self._lost += count
        logging.getLogger("ctr").warning(f"{where}: {count:,} entries were trimmed before they were read.")
