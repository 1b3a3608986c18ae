"""What every source of a stream provides."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any, Protocol, overload

from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError
from ctr.readers import LineParser
from ctr.streaming.settings import StreamSettings

if TYPE_CHECKING:
    from pyarrow import RecordBatch

    from ctr.readers.rows.stream_batches import BatchParser

Faults = list[tuple[int, str]]  # the index and reason of each bad record
POLL_SECONDS = 0.2
_HEAD_MESSAGES = 200
_MOST_STRAYS = 20
_SKIPPED_AT_ONCE = 100_000


class MakeParser(Protocol):
    """Makes a parser from the first bytes or rows of an input, and its name."""

    @overload
    def __call__(self, head: bytes, name: str) -> LineParser: ...
    @overload
    def __call__(self, head: "RecordBatch", name: str) -> "BatchParser": ...


@dataclass(frozen=True)
class Records:
    """Consecutive records, not yet parsed."""

    count: int
    parse: Callable[..., tuple[Rows, Faults]]
    """Takes `labelled` and `keep`, as `LineParser.parse` does."""
    places: Callable[[], list[str]]
    """Where each record came from, for dead letters."""
    written: Callable[[int], bytes]
    """The text of one record, for dead letters."""
    partitions: Array | None = None
    """Each record's partition, if the source has several, by a number that never changes."""

    @staticmethod
    def of_text(records: list[bytes], parser: LineParser, places: Callable[[], list[str]]) -> "Records":
        return Records(len(records), partial(parser.parse, records), places, records.__getitem__)


class EventSource(ABC):
    """`name` tells one source from another, and holds no password. `position` is plain data."""

    name: str
    may_stop = True
    """False while it holds records that a restart could not read again."""
    may_reopen = True
    """Whether another source could go on from `position` at once."""
    lag: int | None = None
    """How many records have yet to be read, if that is known."""

    def __init__(self, settings: StreamSettings, make_parser: MakeParser) -> None:
        self.settings, self.make_parser = settings, make_parser
        self.position: dict[str, Any] = {}
        self.notes: dict[str, Any] = {}
        """What else it must remember, as plain data."""
        self._lost, self._doubted, self._damaged = 0, False, list[dict[str, str]]()

    @abstractmethod
    def batches(self, size: int) -> Generator[Records | None]:
        """At most `size` records at a time; `None` after each short wait in vain.

        Whenever it yields, `position` is just past all that it has yielded.
        """

    def bookmark(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": type(self).__name__,
            "position": self.position,
            "notes": self.notes,
        }

    def place(self) -> dict[str, Any]:
        """The position, for people to read."""
        return {name: own for name, own in self.position.items() if name != "head"}

    def skip_to_end(self) -> None:
        """Pass over all that the source holds now."""
        with closing(self.batches(_SKIPPED_AT_ONCE)) as batches:
            for _ in takewhile(lambda batch: batch is not None, batches):
                pass

    def take_damaged(self) -> list[dict[str, str]]:
        """A dead letter for each file that was set aside, since the last call."""
        damaged, self._damaged = self._damaged, []
        return damaged

    def take_lost(self) -> int:
        """How many entries were found to be trimmed unread, since the last call."""
        lost, self._lost = self._lost, 0
        return lost

    def _is_usable(self, head: bytes, name: str) -> bool:
        """Whether a live input can be read by its first events. A few bad ones may be strays, so it waits."""
        try:
            self.make_parser(head, name)
        except DataError as error:
            if head.count(b"\n") > _MOST_STRAYS:
                raise
            if not self._doubted:
                logging.getLogger("ctr").warning(f"{error}. Waiting for further events.")
            self._doubted = True
            return False
        return True


class Broker(EventSource):
    """A source of messages, each of which is one record."""

    _parser: LineParser | None = None

    def _can_begin(self, messages: Iterable[bytes]) -> bool:
        """Whether the format is settled, or these first messages would settle it."""
        settled = "head" in self.position or not self.settings.follow
        return settled or not (head := _head(messages)) or self._is_usable(head, self.name)

    def _records(self, messages: list[bytes], places: Callable[[], list[str]]) -> Records:
        if self._parser is None:
            # The first messages settle the format for good, so that a restart reads as this run does.
            head = self.position.get("head") or _head(messages).decode("latin-1")
            self._parser = self.make_parser(head.encode("latin-1"), self.name)
            self.position["head"] = head
        return Records.of_text(messages, self._parser, places)

    def _report_lost(self, count: int, where: str) -> None:
        self._lost += count
        logging.getLogger("ctr").warning(f"{where}: {count:,} entries were trimmed before they were read.")


def _head(messages: Iterable[bytes]) -> bytes:
    return b"".join(
        message.strip().replace(b"\n", b" ") + b"\n" for message in islice(messages, _HEAD_MESSAGES)
    )
