"""Kafka topics: `kafka://host:9092,host:9092/TOPIC,TOPIC`."""

import heapq
import logging
import time
import zlib
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ctr.errors import CTRError, DataError, SettingError, require
from ctr.streaming.bookmarks import KafkaBookmark
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import POLL_SECONDS, Broker, MakeParser, Records

_log = logging.getLogger("ctr")

_TIMEOUT_SECONDS = 10
# How often the partitions are listed and checked: while all is well, and after something has gone wrong.
_DISCOVERY_SECONDS = 5
_CHECK_SECONDS = 1
_FETCH_MESSAGES = 10_000
_MOST_BUFFERED = 200_000  # messages, shared among the partitions
_MOST_CHECKSUMS = 16  # of each partition
_REGISTRY_BYTES = 5  # a schema registry's prefix: a zero, and the id of the schema
# Kafka's codes for a partition's ends. In a bookmark, _END is wherever the end is when a broker first
# answers, and stands under a topic's own name until its partitions are known.
_START = -2
_END = -1
_DEFAULTS = {"group.id": "ctr-stream", "log_level": 2}
# Offsets live in the checkpoint alone, and an offset that is gone must not be reset in silence.
_REQUIRED = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
}


@dataclass(eq=False)
class _KafkaPartition:
    """What this run knows of one partition, and the messages that it has fetched but not yet passed on."""

    topic: str
    number: int
    leader: int = -1
    """The id of the broker that serves it."""
    next_fetch: int = 0
    messages: deque[Any] = field(default_factory=deque)
    end: int | None = None
    """The offset at which it reported its end, if no message has come since."""
    is_assigned: bool = False
    is_unreachable: bool = False
    is_paused: bool = False

    @property
    def key(self) -> str:
        """Its name in the bookmark and in messages."""
        return f"{self.topic}, partition {self.number}"


class Kafka(Broker):
    """Reads every partition of some topics, merged by the messages' timestamps.

    If messages were taken as they came, a backlog's partitions would be hours apart, and clicks would miss
    their impressions.
    """

    bookmark: KafkaBookmark

    def __init__(self, url: str, settings: StreamSettings, make_parser: MakeParser) -> None:
        super().__init__(settings, make_parser)
        self._kafka = require("confluent_kafka", "kafka")
        servers, _, topics = url.removeprefix("kafka://").partition("/")
        if not (servers and all(topics.split(","))) or "@" in url or "?" in url:
            raise SettingError("a Kafka source is written kafka://HOST:PORT/TOPIC; see also `kafka_config`")
        self.bookmark = KafkaBookmark(url)
        self._topics = sorted(set(topics.split(",")))
        properties = _read_properties(settings.kafka_config) if settings.kafka_config else {}
        connection = {"bootstrap.servers": servers, "error_cb": self._on_error}
        self._config = _DEFAULTS | properties | _REQUIRED | connection
        self._partitions: dict[tuple[str, int], _KafkaPartition] = {}
        self._outage: Any = None
        """The client's latest error, until every partition answers again."""
        self._needs_check = False
        """Whether something has gone wrong since the partitions were last checked."""

    def batches(self, size: int) -> Generator[Records | None]:
        with self._connected():
            yield from self._batches(size)

    def describe_position(self) -> dict[str, Any]:
        return dict(self.bookmark.offsets)

    def skip_to_end(self) -> None:
        self.bookmark.offsets.update(dict.fromkeys(self._topics, _END))
        with self._connected():
            try:
                self._list_partitions()
                for partitions in self._by_leader():
                    for partition, high in self._offsets_at(_END, partitions).items():
                        self.bookmark.offsets[partition.key] = high
            except self._kafka.KafkaException as error:
                if not self.settings.follow:
                    raise
                self._on_error(error.args[0])
        self._partitions.clear()

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Keep two clients open, and turn their errors into ours.

        `_consumer` fetches messages, and `_inspector` asks about partitions. A broker answers a connection's
        requests in turn, so a question from `_consumer` would wait behind each fetch of a quiet partition.
        """
        try:
            with (
                closing(self._kafka.Consumer(self._config)) as self._consumer,
                closing(self._kafka.Consumer(self._config)) as self._inspector,
            ):
                yield
        except self._kafka.KafkaException as error:
            raise CTRError(f"{self.name}: {error.args[0].str()}") from None

    def _batches(self, size: int) -> Generator[Records | None]:
        checked_at = -np.inf
        heard_at = time.monotonic()
        while True:
            is_healthy = not self._needs_check and self._all_reachable()
            if time.monotonic() - checked_at > (_DISCOVERY_SECONDS if is_healthy else _CHECK_SECONDS):
                self._check_partitions()
                checked_at = time.monotonic()
            if not self._needs_check and self._can_begin(self._buffered_payloads()):
                merged = self._merge(size)
                if merged:
                    yield self._consume(merged)
                    continue
            is_at_end = all(partition.end is not None for partition in self._partitions.values())
            if is_at_end and self._all_reachable() and not (self.settings.follow or self._needs_check):
                return
            if self._fetch():
                heard_at = time.monotonic()
            elif self._outage and not self.settings.follow and time.monotonic() - heard_at > _TIMEOUT_SECONDS:
                raise self._kafka.KafkaException(self._outage)
            else:
                yield None

    def _all_reachable(self) -> bool:
        """Return whether any partitions are known, and each answered when it was last checked."""
        partitions = self._partitions.values()
        return bool(partitions) and not any(partition.is_unreachable for partition in partitions)

    def _buffered_payloads(self) -> Iterator[bytes]:
        for partition in self._partitions.values():
            for message in partition.messages:
                if payload := _payload(message.value()):
                    yield payload

    def _on_error(self, error: Any) -> None:
        """Note a client error. The client reconnects by itself, so each outage gets one warning."""
        if error.fatal():
            raise self._kafka.KafkaException(error)
        if self._outage is None:
            _log.warning(f"{self.name}: {error.str()}")
        self._outage = error
        self._needs_check = True

    def _list_partitions(self) -> None:
        """Ask the brokers for the topics' partitions and their leaders, and add any that are new."""
        for topic in self._topics:
            metadata = self._inspector.list_topics(topic, timeout=_TIMEOUT_SECONDS).topics[topic]
            if metadata.error:
                raise self._kafka.KafkaException(metadata.error)
            starts_at_end = self.bookmark.offsets.pop(topic, None) == _END
            for number in sorted(metadata.partitions):
                partition = self._partitions.setdefault((topic, number), _KafkaPartition(topic, number))
                partition.leader = metadata.partitions[number].leader
                if starts_at_end:
                    self.bookmark.offsets[partition.key] = _END

    def _by_leader(self) -> list[list[_KafkaPartition]]:
        """Group the partitions by broker, so that each broker is asked once, and waited for once if down."""
        groups: dict[int, list[_KafkaPartition]] = {}
        for partition in self._partitions.values():
            groups.setdefault(partition.leader, []).append(partition)
        return list(groups.values())

    def _check_partitions(self) -> None:
        """Begin to read any partitions that are new, find out which can be reached, and measure the lag.

        An end that a partition reported does not lapse when its broker goes away, so each is asked again.
        """
        try:
            self._list_partitions()
        except self._kafka.KafkaException as error:
            if not (self._partitions or self.settings.follow):
                raise
            self._on_error(error.args[0])
        self._inspector.poll(0)  # delivers its errors
        self._needs_check = False
        lag = 0
        for partitions in self._by_leader():
            try:
                lag += self._check_broker(partitions)
            except self._kafka.KafkaException as error:
                for partition in partitions:
                    if not partition.is_unreachable:
                        _log.warning(f"{self.name}: {partition.key} cannot be reached: {error.args[0].str()}")
                    partition.is_unreachable = True
                self._outage = error.args[0]
        if self._all_reachable():
            self._outage = None
            self.lag = lag

    def _check_broker(self, partitions: list[_KafkaPartition]) -> int:
        """Check the partitions of one broker, and return how many of their messages have yet to be read."""
        lows = self._offsets_at(_START, [partition for partition in partitions if not partition.is_assigned])
        lag = 0
        for partition, high in self._offsets_at(_END, partitions).items():
            if not partition.is_assigned:
                self._assign(partition, lows[partition], high)
            if partition.is_unreachable and partition.end is not None and high > partition.end:
                partition.end = None
            partition.is_unreachable = False
            lag += max(high - self.bookmark.offsets[partition.key], 0)
        return lag

    def _fetch(self) -> bool:
        """Buffer what the brokers have sent, and return whether there was anything."""
        self._pause_full_partitions()
        messages = self._consumer.consume(_FETCH_MESSAGES, 0) or self._consumer.consume(1, POLL_SECONDS)
        codes = self._kafka.KafkaError
        has_heard = False
        for message in messages:
            partition = self._partitions.get((message.topic(), message.partition()))
            error = message.error()
            if partition and error is None:
                partition.messages.append(message)
                partition.next_fetch = message.offset() + 1
                partition.end = None
                has_heard = True
            elif partition and error.code() == codes._PARTITION_EOF:
                partition.end = message.offset()
                has_heard = True
            elif partition and error.code() == codes._AUTO_OFFSET_RESET:
                self._unassign(partition)
            elif error is not None:
                self._on_error(error)
        return has_heard

    def _pause_full_partitions(self) -> None:
        """Pause each partition that has filled its share of the buffer, until half of that is free again."""
        share = max(_MOST_BUFFERED // max(len(self._partitions), 1), 1)
        for partition in self._partitions.values():
            if partition.is_paused and len(partition.messages) <= share // 2:
                partition.is_paused = False
                self._consumer.resume([self._address(partition)])
            elif not partition.is_paused and len(partition.messages) > share:
                partition.is_paused = True
                self._consumer.pause([self._address(partition)])

    def _assign(self, partition: _KafkaPartition, low: int, high: int) -> None:
        """Begin to fetch a partition from its bookmark, if it still holds the messages that were read.

        It now holds the offsets from `low` up to `high`.
        """
        where = f"{self.name}: {partition.key}"
        partition.next_fetch = self.bookmark.offsets.get(partition.key, low)
        if partition.next_fetch == _END:
            partition.next_fetch = high
        checksums = self.bookmark.checksums.get(partition.key, [])
        in_range = [(offset, checksum) for offset, checksum in checksums if low <= offset < high]
        last_match = None
        for offset, checksum in reversed(in_range):
            if self._checksum_at(partition, offset) in (checksum, None):
                last_match = (offset, checksum)
                break
        if partition.next_fetch < low:
            self._report_lost(low - partition.next_fetch, where)
            partition.next_fetch = low
        elif partition.next_fetch > high or (in_range and last_match != in_range[-1]):
            if last_match:
                _log.warning(f"{where} has lost messages that were read. Going on from its end.")
                partition.next_fetch = high
                checksums[:] = [entry for entry in checksums if entry <= last_match]
            elif self.settings.new_source:
                partition.next_fetch = low
                checksums.clear()
            else:
                raise DataError(
                    f"{where} no longer holds the messages that were read. If the topic has been made anew, "
                    "and holds only new events, use `new_source` to learn from its start"
                )
        self._consumer.incremental_assign([self._address(partition)])
        self.bookmark.offsets[partition.key] = partition.next_fetch
        partition.is_assigned = True

    def _unassign(self, partition: _KafkaPartition) -> None:
        """Stop fetching a partition whose next offset is gone, so that the next check assigns it afresh."""
        self._consumer.incremental_unassign([self._address(partition)])
        partition.messages.clear()
        partition.is_assigned = False
        partition.end = None
        partition.is_paused = False
        self._needs_check = True

    def _checksum_at(self, partition: _KafkaPartition, offset: int) -> int | None:
        """Fetch one message and return its checksum, or None if compaction has removed it."""
        config = {name: value for name, value in self._config.items() if name != "error_cb"}
        with closing(self._kafka.Consumer(config | {"fetch.wait.max.ms": 10})) as consumer:
            consumer.assign([self._address(replace(partition, next_fetch=offset))])
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while time.monotonic() < deadline:
                message = consumer.poll(POLL_SECONDS)
                if message is None:
                    continue
                if not message.error():
                    return _checksum(message) if message.offset() == offset else None
                if message.error().code() == self._kafka.KafkaError._PARTITION_EOF:
                    return None
        raise self._timed_out()

    def _may_bring_more(self, partition: _KafkaPartition) -> bool:
        """Return whether the merge must wait for a partition whose buffer is empty."""
        if partition.is_unreachable:
            # A join waits, since this partition may hold the clicks of the others' impressions.
            return bool(self.settings.window)
        return partition.end is None

    def _merge(self, size: int) -> list[Any]:
        """Take the oldest buffered messages, as long as no partition could still bring an older one."""
        partitions = self._partitions
        if any(
            not partition.messages and self._may_bring_more(partition) for partition in partitions.values()
        ):
            return []
        # A heap of each partition's next timestamp. A sorted list is a valid heap.
        heap = sorted(
            (partition.messages[0].timestamp()[1], address)
            for address, partition in partitions.items()
            if partition.messages
        )
        merged: list[Any] = []
        while heap and len(merged) < size:
            _, address = heapq.heappop(heap)
            buffered = partitions[address].messages
            merged.append(buffered.popleft())
            if buffered:
                heapq.heappush(heap, (buffered[0].timestamp()[1], address))
            elif self._may_bring_more(partitions[address]):
                break
        return merged

    def _consume(self, merged: list[Any]) -> Records | None:
        """Move the bookmark past these messages. Return their records, or None if all are tombstones."""
        events = [message for message in merged if message.value() is not None]
        payloads = [_payload(message.value()) for message in events]
        if payloads and self.bookmark.head is None and all(payload[:1] == b"\0" for payload in payloads):
            raise DataError(
                f"{self.name}: its messages are Avro or Protobuf, by a schema registry. "
                "Only JSON and delimited text are read, so have them converted to JSON"
            )
        records = self._records(payloads, lambda: list(map(_place, events))) if events else None

        addresses = [(message.topic(), message.partition()) for message in merged]
        firsts = dict(zip(addresses[::-1], merged[::-1], strict=True))
        lasts = dict(zip(addresses, merged, strict=True))
        numbers = {}
        for address, last in lasts.items():
            key = self._partitions[address].key
            self._advance(key, firsts[address], last)
            numbers[address] = list(self.bookmark.checksums).index(key)
        if records is None:
            return None
        partitions = [
            numbers[address]
            for address, message in zip(addresses, merged, strict=True)
            if message.value() is not None
        ]
        return replace(records, partitions=np.array(partitions))

    def _advance(self, key: str, first: Any, last: Any) -> None:
        """Move one partition's bookmark past a run of messages, from `first` to `last`."""
        self.bookmark.offsets[key] = last.offset() + 1
        checksums = self.bookmark.checksums.setdefault(key, [])
        if not checksums:
            checksums.append((first.offset(), _checksum(first)))
        checksums.append((last.offset(), _checksum(last)))
        if len(checksums) > _MOST_CHECKSUMS:
            _drop_one(checksums)

    def _address(self, partition: _KafkaPartition) -> Any:
        return self._kafka.TopicPartition(partition.topic, partition.number, partition.next_fetch)

    def _offsets_at(self, end: int, partitions: list[_KafkaPartition]) -> dict[_KafkaPartition, int]:
        """Ask for each partition's first offset (`_START`), or the offset after its last message (`_END`)."""
        if not partitions:
            return {}
        is_known = all(partition.is_assigned for partition in partitions)
        asked = [self._address(replace(partition, next_fetch=end)) for partition in partitions]
        offsets = {}
        for answer in self._inspector.offsets_for_times(
            asked, _CHECK_SECONDS if is_known else _TIMEOUT_SECONDS
        ):
            if answer.error:
                raise self._kafka.KafkaException(answer.error)
            if answer.offset < 0:  # the question came back unanswered
                raise self._timed_out()
            offsets[self._partitions[answer.topic, answer.partition]] = answer.offset
        return offsets

    def _timed_out(self) -> Exception:
        return self._kafka.KafkaException(self._kafka.KafkaError(self._kafka.KafkaError._TIMED_OUT))


def _drop_one(checksums: list[tuple[int, int]]) -> None:
    """Drop the inner checksum that leaves the smallest gap for its age, so that older ones grow sparser."""
    offsets = [offset for offset, _ in checksums]

    def gap_for_age(index: int) -> float:
        return (offsets[index + 1] - offsets[index - 1]) / (1 + offsets[-1] - offsets[index])

    del checksums[min(range(1, len(checksums) - 1), key=gap_for_age)]


def _place(message: Any) -> str:
    return f"topic {message.topic()}, partition {message.partition()}, offset {message.offset()}"


def _payload(value: bytes | None) -> Any:
    """Return a message's value, without the prefix of a schema registry if JSON follows that."""
    if value and value[0] == 0 and value.startswith((b'{"', b"{ ", b"{\n"), _REGISTRY_BYTES):
        return value[_REGISTRY_BYTES:]
    return value


def _checksum(message: Any) -> int:
    """Return a checksum of a message's value and timestamp."""
    return zlib.crc32(message.value() or b"", message.timestamp()[1] & 0xFFFFFFFF)


def _read_properties(path: str) -> dict[str, str]:
    """Return the `name=value` lines of a client's properties file, less blank lines and comments."""
    lines = (line.partition("=") for line in Path(path).read_text("utf-8-sig").splitlines())
    return {name.strip(): value.strip() for name, _, value in lines if name.strip()[:1] not in ("", "#")}
