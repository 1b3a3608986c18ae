"""What every source of a stream provides, and what the message brokers share."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol, overload

from ctr.dataset.rows import Array, Rows
from ctr.errors import DataError
from ctr.readers import LineParser
from ctr.streaming.bookmarks import AnyBookmark, KafkaBookmark, RedisBookmark
from ctr.streaming.settings import StreamSettings

if TYPE_CHECKING:
    from pyarrow import RecordBatch

    from ctr.readers.rows.stream_batches import BatchParser

_log = logging.getLogger("ctr")

Faults = list[tuple[int, str]]  # the index and reason of each bad record
POLL_SECONDS = 0.2
_HEAD_MESSAGES = 200  # from which a broker's format is worked out
_MOST_STRAYS = 20  # a live input is refused if more than this many first events are of no use
_SKIPPED_AT_ONCE = 100_000


class MakeParser(Protocol):
    """Makes a parser from the first bytes or rows of an input, and the input's name."""

    @overload
    def __call__(self, head: bytes, name: str) -> LineParser: ...
    @overload
    def __call__(self, head: "RecordBatch", name: str) -> "BatchParser": ...


@dataclass(frozen=True)
class Records:
    """A batch of consecutive records, not yet parsed.

    Attributes:
        count: How many records there are.
        parse: Returns the rows of the good records, and the faults of the others. It takes `labelled` and
            `keep`, as `LineParser.parse` does.
        places: Returns where each record came from, for dead letters.
        text_of: Returns the text of the record at an index, for dead letters.
        partitions: Each record's partition, by a number that never changes, if the source has partitions.
        begins_file: Whether these are the first records of a file, which may repeat those of earlier files.
    """

    count: int
    parse: Callable[..., tuple[Rows, Faults]]
    places: Callable[[], list[str]]
    text_of: Callable[[int], bytes]
    partitions: Array | None = None
    begins_file: bool = False

    @staticmethod
    def of_text(records: list[bytes], parser: LineParser, places: Callable[[], list[str]]) -> "Records":
        """Make a batch of text records.

        Args:
            records: The text of each record.
            parser: A parser for their format.
            places: Returns where each record came from.

        Returns:
            The batch.
        """
        return Records(len(records), partial(parser.parse, records), places, records.__getitem__)


class EventSource(ABC):
    """A source of records that can be resumed from a bookmark.

    Args:
        settings: The stream's options.
        make_parser: Makes a parser from the start of an input.

    Attributes:
        bookmark: How far the source has been read. A subclass sets it, and keeps it current in place.
        may_stop: False while the source holds records that a restart could not read again.
        may_reopen: Whether a second source could go on from the bookmark at once.
        lag: How many records have yet to be read, if that is known.
    """

    bookmark: AnyBookmark
    may_stop = True
    may_reopen = True
    lag: int | None = None

    def __init__(self, settings: StreamSettings, make_parser: MakeParser) -> None:
        self.settings = settings
        self.make_parser = make_parser
        self._lost = 0
        self._damaged: list[dict[str, str]] = []
        self._has_warned_of_strays = False

    @property
    def name(self) -> str:
        """Tells one source from another. It holds no password."""
        return self.bookmark.name

    @abstractmethod
    def batches(self, size: int) -> Generator[Records | None]:
        """Read on from the bookmark. At each yield, the bookmark is just past all that has been yielded.

        Args:
            size: The most records in a batch.

        Yields:
            The next batch, or None after each short wait in which nothing came.
        """

    @abstractmethod
    def describe_position(self) -> dict[str, Any]:
        """Describe the position for status.json.

        Returns:
            The position in each file, partition or key, by its name.
        """

    def skip_to_end(self) -> None:
        """Move the bookmark past all that the source holds now."""
        with closing(self.batches(_SKIPPED_AT_ONCE)) as batches:
            for batch in batches:
                if batch is None:
                    break

    def take_damaged(self) -> list[dict[str, str]]:
        """Collect the files that were set aside as damaged since the last call.

        Returns:
            A dead letter for each file.
        """
        damaged = self._damaged
        self._damaged = []
        return damaged

    def take_lost(self) -> int:
        """Collect the count of entries that the source dropped before they were read.

        Returns:
            How many have been found since the last call.
        """
        lost = self._lost
        self._lost = 0
        return lost

    def _is_usable(self, head: bytes, name: str) -> bool:
        """Return whether a parser can be made from the first events of a live input.

        A few useless events may be strays, so the caller should wait for more. Many raise a `DataError`.
        """
        try:
            self.make_parser(head, name)
        except DataError as error:
            if head.count(b"\n") > _MOST_STRAYS:
                raise
            if not self._has_warned_of_strays:
                _log.warning(f"{error}. Waiting for further events.")
            self._has_warned_of_strays = True
            return False
        return True


class Broker(EventSource):
    """A source of messages, each of which is one record."""

    bookmark: KafkaBookmark | RedisBookmark
    _parser: LineParser | None = None

    def _can_begin(self, messages: Iterable[bytes]) -> bool:
        """Return whether the format is settled, or may be settled by these first messages."""
        if self.bookmark.head is not None or not self.settings.follow:
            return True
        head = _as_lines(messages)
        return not head or self._is_usable(head, self.name)

    def _records(self, messages: list[bytes], places: Callable[[], list[str]]) -> Records:
        if self._parser is None:
            # The first messages settle the format for good, so that a restart reads as this run does.
            head = self.bookmark.head or _as_lines(messages).decode("latin-1")
            self._parser = self.make_parser(head.encode("latin-1"), self.name)
            self.bookmark.head = head
        return Records.of_text(messages, self._parser, places)

    def _report_lost(self, count: int, where: str) -> None:
        self._lost += count
        _log.warning(f"{where}: {count:,} entries were trimmed before they were read.")


def _as_lines(messages: Iterable[bytes]) -> bytes:
    """Return the first messages as a text file would hold them, one to a line."""
    return b"".join(
        message.strip().replace(b"\n", b" ") + b"\n" for message in islice(messages, _HEAD_MESSAGES)
    )
