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
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import POLL_SECONDS, Broker, MakeParser, Records

_log = logging.getLogger("ctr")

_TIMEOUT_SECONDS, _CHECK_SECONDS = 10, 1
_DISCOVERY_SECONDS = 5
_FETCH_MESSAGES = 10_000
_MOST_BUFFERED = 200_000  # messages, shared among the partitions
_MOST_MARKS = 16
_REGISTRY_BYTES = 5  # a zero, and the id of the schema
_DEFAULTS = {"group.id": "ctr-stream", "log_level": 2}
# Offsets live in the checkpoint alone, and an offset that is gone must not be reset in silence.
_REQUIRED = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
}


@dataclass
class _KafkaPartition:
    topic: str
    number: int
    next_fetch: int = 0
    messages: deque[Any] = field(default_factory=deque)
    end: int | None = None
    """Where it ended, if no message has come since."""
    is_assigned: bool = False
    is_away: bool = False
    """Whether its broker has not answered since something went wrong."""
    paused: bool = False

    @property
    def key(self) -> str:
        return f"{self.topic}, partition {self.number}"


class Kafka(Broker):
    """Merges all partitions by their messages' timestamps. Taken as they come, a backlog's partitions
    would be hours apart, and clicks would miss their impressions."""

    def __init__(self, url: str, settings: StreamSettings, make_parser: MakeParser) -> None:
        super().__init__(settings, make_parser)
        self._kafka = require("confluent_kafka", "kafka")
        servers, _, topics = url.removeprefix("kafka://").partition("/")
        if not (servers and all(topics.split(","))) or "@" in url or "?" in url:
            raise SettingError("a Kafka source is written kafka://HOST:PORT/TOPIC; see also `kafka_config`")
        self.name, self._topics = url, sorted(set(topics.split(",")))
        own = _properties(settings.kafka_config) if settings.kafka_config else {}
        self._config = _DEFAULTS | own | _REQUIRED | {"bootstrap.servers": servers, "error_cb": self._note}
        self._partitions: dict[tuple[str, int], _KafkaPartition] = {}
        self._trouble: Any = None
        self._is_unsure = False
        """Whether something has gone wrong since the partitions were last asked."""

    def batches(self, size: int) -> Generator[Records | None]:
        with self._connected():
            yield from self._batches(size)

    def skip_to_end(self) -> None:
        with self._connected():
            for partition in self._listed():
                self.position[partition.key] = self._watermarks(partition, _TIMEOUT_SECONDS)[1]
        self._partitions.clear()

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            with closing(self._kafka.Consumer(self._config)) as self._consumer:
                yield
        except self._kafka.KafkaException as error:
            raise CTRError(f"{self.name}: {error.args[0].str()}") from None

    def _batches(self, size: int) -> Generator[Records | None]:
        checked, heard = -np.inf, time.monotonic()
        while True:
            is_unsure = (
                self._is_unsure or not self._partitions or any(p.is_away for p in self._partitions.values())
            )
            if time.monotonic() - checked > (_CHECK_SECONDS if is_unsure else _DISCOVERY_SECONDS):
                self._discover()
                checked = time.monotonic()
            partitions = self._partitions.values()
            buffered = (_payload(message.value()) for each in partitions for message in each.messages)
            if (
                not self._is_unsure
                and self._can_begin(filter(None, buffered))
                and (merged := self._merge(size))
            ):
                yield self._pass(merged)
                continue
            is_read = partitions and all(each.end is not None and not each.is_away for each in partitions)
            if is_read and not (self.settings.follow or self._is_unsure):
                return
            if self._fetch():
                heard = time.monotonic()
            elif self._trouble and not self.settings.follow and time.monotonic() - heard > _TIMEOUT_SECONDS:
                raise self._kafka.KafkaException(self._trouble)
            else:
                yield None

    def _note(self, error: Any) -> None:
        """The client reconnects by itself, so one warning does for each outage."""
        if error.fatal():
            raise self._kafka.KafkaException(error)
        if self._trouble is None:
            _log.warning(f"{self.name}: {error.str()}")
        self._trouble, self._is_unsure = error, True

    def _listed(self) -> list[_KafkaPartition]:
        for topic in self._topics:
            found = self._consumer.list_topics(topic, timeout=_TIMEOUT_SECONDS).topics[topic]
            if found.error:
                raise self._kafka.KafkaException(found.error)
            for number in sorted(found.partitions):
                self._partitions.setdefault((topic, number), _KafkaPartition(topic, number))
        return list(self._partitions.values())

    def _discover(self) -> None:
        """Begin to read any partitions that are new, and find out which can be reached.

        An end that a partition reported does not lapse when its broker goes away, so each is asked again.
        """
        try:
            self._listed()
        except self._kafka.KafkaException as error:
            if not (self._partitions or self.settings.follow):
                raise
            self._note(error.args[0])
        self._is_unsure, lag = False, 0
        for partition in self._partitions.values():
            try:
                low, high = self._watermarks(
                    partition, _CHECK_SECONDS if partition.is_assigned else _TIMEOUT_SECONDS
                )
                if not partition.is_assigned:
                    partition.next_fetch = self.position.get(partition.key, low)
                    self._assign(partition, low, high)
            except self._kafka.KafkaException as error:
                if not partition.is_away:
                    _log.warning(f"{self.name}: {partition.key} cannot be reached: {error.args[0].str()}")
                partition.is_away, self._trouble = True, error.args[0]
                continue
            if partition.is_away and partition.end is not None and high > partition.end:
                partition.end = None
            partition.is_away, lag = False, lag + max(high - self.position[partition.key], 0)
        if self._partitions and not any(each.is_away for each in self._partitions.values()):
            self._trouble, self.lag = None, lag

    def _fetch(self) -> bool:
        """Buffer what the brokers have sent; whether there was anything."""
        share = max(_MOST_BUFFERED // max(len(self._partitions), 1), 1)
        for each in self._partitions.values():
            if each.paused != (len(each.messages) > (share // 2 if each.paused else share)):
                each.paused = not each.paused
                (self._consumer.pause if each.paused else self._consumer.resume)([self._address(each)])
        messages = self._consumer.consume(_FETCH_MESSAGES, 0) or self._consumer.consume(1, POLL_SECONDS)
        codes, heard = self._kafka.KafkaError, False
        for message in messages:
            partition, error = self._partitions.get((message.topic(), message.partition())), message.error()
            if partition and error is None:
                partition.messages.append(message)
                partition.next_fetch, partition.end, heard = message.offset() + 1, None, True
            elif partition and error.code() == codes._PARTITION_EOF:
                partition.end, heard = message.offset(), True
            elif partition and error.code() == codes._AUTO_OFFSET_RESET:
                self._consumer.incremental_unassign([self._address(partition)])
                partition.messages.clear()
                partition.is_assigned, partition.end, partition.paused, self._is_unsure = (
                    False,
                    None,
                    False,
                    True,
                )
            elif error is not None:
                self._note(error)
        return heard

    def _assign(self, partition: _KafkaPartition, low: int, high: int) -> None:
        """Go on where the partition was left, if it still holds the messages that were read."""
        where, marks = f"{self.name}: {partition.key}", self.notes.get("marks", {}).get(partition.key, [])
        held = [mark for mark in marks if low <= mark[0] < high]
        matching = next(
            (mark for mark in reversed(held) if self._checksum_at(partition, mark[0]) in (mark[1], None)),
            None,
        )
        if partition.next_fetch < low:
            self._report_lost(low - partition.next_fetch, where)
            partition.next_fetch = low
        elif partition.next_fetch > high or (held and matching != held[-1]):
            if matching:
                _log.warning(f"{where} has lost messages that were read. Going on from its end.")
            elif not self.settings.new_source:
                raise DataError(
                    f"{where} no longer holds the messages that were read. If the topic has been made anew, "
                    "and holds only new events, use `new_source` to learn from its start"
                )
            partition.next_fetch = high if matching else low
            marks[:] = [mark for mark in marks if matching and mark <= matching]
        self._consumer.incremental_assign([self._address(partition)])
        self.position[partition.key], partition.is_assigned = partition.next_fetch, True

    def _checksum_at(self, partition: _KafkaPartition, offset: int) -> int | None:
        """`None` if compaction has removed that message."""
        config = {name: value for name, value in self._config.items() if name != "error_cb"}
        with closing(self._kafka.Consumer(config | {"fetch.wait.max.ms": 10})) as consumer:
            consumer.assign([self._address(replace(partition, next_fetch=offset))])
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while time.monotonic() < deadline:
                if (message := consumer.poll(POLL_SECONDS)) is not None and not message.error():
                    return _checksum(message) if message.offset() == offset else None
                if message is not None and message.error().code() == self._kafka.KafkaError._PARTITION_EOF:
                    return None
        raise self._kafka.KafkaException(self._kafka.KafkaError(self._kafka.KafkaError._TIMED_OUT))

    def _may_bring_more(self, partition: _KafkaPartition) -> bool:
        """Joining waits for a partition that is away, since it may hold the clicks of the others'
        impressions."""
        return bool(self.settings.window) if partition.is_away else partition.end is None

    def _merge(self, size: int) -> list[Any]:
        """The oldest messages, as long as no partition could still bring an older one."""
        partitions = self._partitions
        if any(not each.messages and self._may_bring_more(each) for each in partitions.values()):
            return []
        heads = sorted((p.messages[0].timestamp()[1], at) for at, p in partitions.items() if p.messages)
        merged: list[Any] = []
        while heads and len(merged) < size:
            at = heapq.heappop(heads)[1]
            waiting = partitions[at].messages
            merged.append(waiting.popleft())
            if waiting:
                heapq.heappush(heads, (waiting[0].timestamp()[1], at))
            elif self._may_bring_more(partitions[at]):
                break
        return merged

    def _pass(self, merged: list[Any]) -> Records | None:
        events = [message for message in merged if message.value() is not None]  # not tombstones
        values = [_payload(message.value()) for message in events]
        if values and "head" not in self.position and all(value[:1] == b"\0" for value in values):
            raise DataError(
                f"{self.name}: its messages are Avro or Protobuf, by a schema registry. Only JSON and "
                "delimited "
                "text are read, so have them converted to JSON"
            )
        records = self._records(values, lambda: list(map(self._place, events))) if events else None
        places, marks = [(m.topic(), m.partition()) for m in merged], self.notes.setdefault("marks", {})
        firsts, numbers = dict(zip(places[::-1], merged[::-1], strict=True)), {}
        for at, last in dict(zip(places, merged, strict=True)).items():
            key = self._partitions[at].key
            self.position[key], own = last.offset() + 1, marks.setdefault(key, [])
            own += [[each.offset(), _checksum(each)] for each in ([last] if own else [firsts[at], last])]
            if len(own) > _MOST_MARKS:  # older marks grow sparser
                del own[
                    min(
                        range(1, len(own) - 1),
                        key=lambda n: (own[n + 1][0] - own[n - 1][0]) / (1 + own[-1][0] - own[n][0]),
                    )
                ]
            numbers[at] = list(marks).index(key)
        partitions = [numbers[at] for at, m in zip(places, merged, strict=True) if m.value() is not None]
        return records and replace(records, partitions=np.array(partitions))

    def _place(self, message: Any) -> str:
        return f"topic {message.topic()}, partition {message.partition()}, offset {message.offset()}"

    def _address(self, partition: _KafkaPartition) -> Any:
        return self._kafka.TopicPartition(partition.topic, partition.number, partition.next_fetch)

    def _watermarks(self, partition: _KafkaPartition, timeout: float) -> tuple[int, int]:
        found = self._consumer.get_watermark_offsets(self._address(partition), timeout=timeout)
        if found is None:
            raise self._kafka.KafkaException(self._kafka.KafkaError(self._kafka.KafkaError._TIMED_OUT))
        return found


def _payload(value: bytes | None) -> Any:
    """A message without the prefix of a schema registry, if JSON follows that."""
    return (
        value[_REGISTRY_BYTES:]
        if value and value[0] == 0 and value.startswith((b'{"', b"{ ", b"{\n"), _REGISTRY_BYTES)
        else value
    )


def _checksum(message: Any) -> int:
    return zlib.crc32(message.value() or b"", message.timestamp()[1] & 0xFFFFFFFF)


def _properties(path: str) -> dict[str, str]:
    """The `name=value` lines of a client's properties file."""
    lines = (line.partition("=") for line in Path(path).read_text("utf-8-sig").splitlines())
    return {name.strip(): value.strip() for name, _, value in lines if name.strip()[:1] not in ("", "#")}
