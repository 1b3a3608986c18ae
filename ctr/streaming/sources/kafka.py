"""Kafka topics: `kafka://host:9092,host:9092/TOPIC,TOPIC`."""

import heapq
import logging
import time
from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ctr.errors import CTRError, DataError, SettingError, require
from ctr.streaming.settings import StreamSettings
from ctr.streaming.sources.base import POLL_SECONDS, Broker, MakeParser, Records

_log = logging.getLogger("ctr")
_TIMEOUT_SECONDS = 10
_DISCOVERY_SECONDS = 60
_FETCH_MESSAGES = 10_000
_MOST_BUFFERED = 200_000  # messages, shared among the partitions
_DEFAULTS = {"group.id": "ctr-stream", "log_level": 2}
# Offsets live in the checkpoint alone, and an offset that is gone must not be reset in silence.
_REQUIRED = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
}


@dataclass
class _Partition:
    topic: str
    number: int
    next_fetch: int
    messages: deque[Any] = field(default_factory=deque)
    caught_up: bool = False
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
        self._partitions: dict[tuple[str, int], _Partition] = {}
        self._trouble: Any = None

    def batches(self, size: int) -> Generator[Records | None]:
        try:
            with closing(self._kafka.Consumer(self._config)) as self._consumer:
                yield from self._batches(size)
        except self._kafka.KafkaException as error:
            raise CTRError(f"{self.name}: {error.args[0].str()}") from None

    def _batches(self, size: int) -> Generator[Records | None]:
        self._discover()
        discovered = heard = time.monotonic()
        while True:
            buffered = (message.value() for each in self._partitions.values() for message in each.messages)
            if self._can_begin(filter(None, buffered)) and (merged := self._merge(size)):
                yield self._pass(merged)
                continue
            if not self.settings.follow and all(each.caught_up for each in self._partitions.values()):
                return
            if self._fetch():
                heard, self._trouble = time.monotonic(), None
            elif self._trouble and not self.settings.follow and time.monotonic() - heard > _TIMEOUT_SECONDS:
                raise self._kafka.KafkaException(self._trouble)
            else:
                yield None
            if time.monotonic() - discovered > _DISCOVERY_SECONDS:
                discovered = time.monotonic()
                try:
                    self._discover()
                except self._kafka.KafkaException as error:
                    self._note(error.args[0])

    def _note(self, error: Any) -> None:
        """The client reconnects by itself, so one warning does for each outage."""
        if self._trouble is None:
            _log.warning(f"{self.name}: {error.str()}")
        self._trouble = error

    def _discover(self) -> None:
        """Begin to read any partitions that are new."""
        for topic in self._topics:
            found = self._consumer.list_topics(topic, timeout=_TIMEOUT_SECONDS).topics[topic]
            if found.error:
                raise self._kafka.KafkaException(found.error)
            for number in sorted(found.partitions):
                if (topic, number) not in self._partitions:
                    partition = _Partition(topic, number, 0)
                    saved = self.position.get(partition.key)
                    partition.next_fetch = self._watermarks(partition)[0] if saved is None else saved
                    self._consumer.incremental_assign([self._address(partition)])
                    self._partitions[topic, number] = partition
                    self.position[partition.key] = partition.next_fetch

    def _fetch(self) -> bool:
        """Buffer what the brokers have sent; whether there was anything."""
        share = max(_MOST_BUFFERED // len(self._partitions), 1)
        for each in self._partitions.values():
            if each.paused != (len(each.messages) > (share // 2 if each.paused else share)):
                each.paused = not each.paused
                (self._consumer.pause if each.paused else self._consumer.resume)([self._address(each)])
        messages = self._consumer.consume(_FETCH_MESSAGES, 0) or self._consumer.consume(1, POLL_SECONDS)
        for message in messages:
            partition, error = self._partitions.get((message.topic(), message.partition())), message.error()
            if partition and error is None:
                partition.messages.append(message)
                partition.next_fetch, partition.caught_up = message.offset() + 1, False
            elif partition and error.code() == self._kafka.KafkaError._PARTITION_EOF:
                partition.caught_up = True
            elif partition and error.code() == self._kafka.KafkaError._AUTO_OFFSET_RESET:
                self._find_offset(partition)
            else:
                raise self._kafka.KafkaException(error)
        return bool(messages)

    def _find_offset(self, partition: _Partition) -> None:
        """Go on from a partition's first message, since the one that was due is not there."""
        (first, _), where = self._watermarks(partition), f"{self.name}: {partition.key}"
        if partition.next_fetch < first:
            self._report_lost(first - partition.next_fetch, where)
        elif not self.settings.new_source:
            raise DataError(
                f"{where} ends before offset {partition.next_fetch:,}, up to which it was read. If the topic "
                "has been made anew, use `new_source` to learn from its start"
            )
        partition.next_fetch, partition.caught_up = first, False
        if not partition.messages:
            self.position[partition.key] = first
        self._consumer.incremental_unassign([self._address(partition)])
        self._consumer.incremental_assign([self._address(partition)])

    def _merge(self, size: int) -> list[Any]:
        """The oldest messages, as long as no partition could still bring an older one."""
        partitions = self._partitions
        if not all(each.messages or each.caught_up for each in partitions.values()):
            return []
        heads = sorted((p.messages[0].timestamp()[1], at) for at, p in partitions.items() if p.messages)
        merged: list[Any] = []
        while heads and len(merged) < size:
            at = heapq.heappop(heads)[1]
            waiting = partitions[at].messages
            merged.append(waiting.popleft())
            if waiting:
                heapq.heappush(heads, (waiting[0].timestamp()[1], at))
            elif not partitions[at].caught_up:
                break
        return merged

    def _pass(self, merged: list[Any]) -> Records | None:
        events = [message for message in merged if message.value() is not None]  # not tombstones
        values = [message.value() for message in events]
        records = self._records(values, lambda: list(map(self._place, events))) if events else None
        for at, offset in {(m.topic(), m.partition()): m.offset() for m in merged}.items():
            self.position[self._partitions[at].key] = offset + 1
        return records

    def _place(self, message: Any) -> str:
        return f"topic {message.topic()}, partition {message.partition()}, offset {message.offset()}"

    def _address(self, partition: _Partition) -> Any:
        return self._kafka.TopicPartition(partition.topic, partition.number, partition.next_fetch)

    def _watermarks(self, partition: _Partition) -> tuple[int, int]:
        return self._consumer.get_watermark_offsets(self._address(partition), timeout=_TIMEOUT_SECONDS)


def _properties(path: str) -> dict[str, str]:
    """The `name=value` lines of a client's properties file."""
    lines = (line.partition("=") for line in Path(path).read_text("utf-8-sig").splitlines())
    return {name.strip(): value.strip() for name, _, value in lines if name.strip()[:1] not in ("", "#")}
