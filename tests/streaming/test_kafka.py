"""Over the wire against librdkafka's built-in mock cluster, or the broker that CTR_KAFKA names."""

import ctypes
import os
import re
import sys
import time
import uuid
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest

import ctr
from ctr.errors import CTRError
from ctr.streaming import StreamSettings
from ctr.streaming.sources.kafka import Kafka
from tests.streaming.running import assert_outlasts_a_stray, assert_same, following, status, taught, wait_for

kafka = pytest.importorskip("confluent_kafka")
REAL = os.environ.get("CTR_KAFKA")
NOW = int(time.time() * 1000)


class Topic:
    def __init__(self):
        config = {"bootstrap.servers": REAL} if REAL else {"test.mock.num.brokers": 1}
        self.producer, self.name = kafka.Producer(config | {"log_level": 2}), f"ctr-test-{uuid.uuid4().hex}"
        self.sent = 0
        self.send([None], partitions=1)  # a tombstone, which also creates the topic
        found = self.producer.list_topics(self.name, timeout=10)
        self.partitions = len(found.topics[self.name].partitions)
        self.servers = REAL or ",".join(f"{broker.host}:{broker.port}" for broker in found.brokers.values())
        self.url = f"kafka://{self.servers}/{self.name}"

    def send(self, values, partitions=None, suffix=""):
        for value in values:
            self.sent += 1
            partition = self.sent % (partitions or self.partitions)
            self.producer.produce(self.name + suffix, value, partition=partition, timestamp=NOW + self.sent)
        assert self.producer.flush(30) == 0


@pytest.fixture
def topic():
    return Topic()


def test_partitions_are_merged_in_order_and_learned_once(stream, topic, trained, log, lines, monkeypatch):
    monkeypatch.setattr("ctr.streaming.sources.kafka._MOST_BUFFERED", 1000)  # so that partitions are paused
    monkeypatch.setattr("ctr.streaming.sources.kafka._FETCH_MESSAGES", 200)
    topic.send([*lines[:2000], b"", None])
    stream(topic.url, checkpoint_rows=700)
    topic.send(lines[2000:2500])
    run = stream(topic.url)
    assert_same(run.model, taught(trained, log[:2500]))
    (letter,) = run.journal("dead-letters.jsonl")
    assert letter["at"].startswith(f"topic {topic.name}, partition ")


def test_impressions_and_clicks_may_have_topics_of_their_own(stream, topic, events, tmp_path):
    head = events.read_bytes().splitlines(keepends=True)[:600]
    (tmp_path / "head.jsonl").write_bytes(b"".join(head))
    for at, line in enumerate(head, 10):
        name = topic.name + "-clicks" * (b'"click"' in line)
        topic.producer.produce(name, line, partition=0, timestamp=NOW + at)
    topic.producer.flush(30)
    (tmp_path / "client.properties").write_text("# Credentials go here.\nclient.id = tests\n")
    run = stream(
        f"{topic.url},{topic.name}-clicks", window=600, kafka_config=str(tmp_path / "client.properties")
    )
    assert_same(run.model, stream(tmp_path / "head.jsonl", "file", window=600).model)


def test_following(stream, topic, trained, log, lines, tmp_path):
    with following(stream, topic.url, tmp_path / "state") as published:
        for end in (150, 300):
            topic.send(lines[end - 150 : end], partitions=1)
            published(end)
    assert_same(ctr.load(tmp_path / "state/model.ctr"), taught(trained, log[:300]))


@pytest.mark.skipif(REAL, reason="relies on the mock, which keeps about 5 MB a partition")
def test_messages_trimmed_unread_are_counted(stream, topic, lines):
    topic.send(lines[:10], partitions=1)
    stream(topic.url)
    topic.send([line + b" " * 100_000 for line in lines[10:90]], partitions=1)
    summary = stream(topic.url).summary
    assert summary["lost_events"] == 90 - summary["rows"] > 0


@pytest.mark.skipif(REAL, reason="needs a second cluster")
def test_a_topic_made_anew_is_noticed(stream, topic, lines):
    topic.send(lines[:50], partitions=1)
    stream(topic.url)
    other = Topic()
    other.name = topic.name
    other.send(lines[50:60], partitions=1)
    url = f"kafka://{other.servers}/{topic.name}"
    with pytest.raises(CTRError, match="`new_source`"):
        stream(url)
    assert stream(url, new_source=True).summary["rows"] == 60


def test_mistakes_get_messages(stream, topic, tmp_path):
    with pytest.raises(CTRError, match="kafka://HOST:PORT/TOPIC"):
        stream(f"kafka://{topic.servers}")
    (tmp_path / "client.properties").write_text("sasl.passwort=x\n")
    with pytest.raises(CTRError, match=r"sasl\.passwort"):
        stream(topic.url, kafka_config=str(tmp_path / "client.properties"))


def test_a_stray_first_event_does_not_stop_the_stream(stream, lines, topic, tmp_path, caplog):
    assert_outlasts_a_stray(stream, topic.url, topic.send, lines, tmp_path / "state", caplog)


class Mock(Topic):
    """A topic on two mock brokers, whose faults are set through librdkafka's own interface."""

    def __init__(self):
        self.producer, self.name = kafka.Producer({"test.mock.num.brokers": 2, "log_level": 0}), "faulty"
        maps = Path("/proc/self/maps").read_text()
        self.library = ctypes.CDLL(re.search(r"/\S*librdkafka\S*", maps)[0])
        handle = ctypes.c_void_p.from_address(id(self.producer) + object.__basicsize__)
        self.library.rd_kafka_handle_mock_cluster.restype = ctypes.c_void_p
        self.cluster = ctypes.c_void_p(self.library.rd_kafka_handle_mock_cluster(handle))
        self.sent, self.partitions = 0, 2
        self.do("topic_create", b"faulty", 2, 1)
        for partition in range(2):
            self.do("partition_set_leader", b"faulty", partition, partition + 1)
        brokers = self.producer.list_topics(timeout=10).brokers.values()
        self.url = f"kafka://{','.join(f'{broker.host}:{broker.port}' for broker in brokers)}/faulty"

    def do(self, action, *arguments):
        getattr(self.library, f"rd_kafka_mock_{action}")(self.cluster, *arguments)

    def fail_fetches(self, *codes):
        self.do(
            "push_request_errors_array", 1, ctypes.c_size_t(len(codes)), (ctypes.c_int * len(codes))(*codes)
        )


@pytest.fixture
def mock():
    if REAL or sys.platform != "linux":
        pytest.skip("finds the mock's library through /proc")
    return Mock()


def test_a_follower_outlasts_outages_and_says_which_partition_is_away(stream, mock, lines, tmp_path, caplog):
    mock.send(lines[:100])
    for broker in (1, 2):
        mock.do("broker_set_down", broker)
    with following(stream, mock.url, tmp_path / "state") as published:
        wait_for(lambda: caplog.messages)
        mock.do("broker_set_up", 1)
        published(50)
        assert "partition 1 cannot be reached" in caplog.text
        mock.fail_fetches(kafka.KafkaError.REQUEST_TIMED_OUT, kafka.KafkaError.OFFSET_OUT_OF_RANGE)
        mock.do("broker_set_up", 2)
        mock.send(lines[100:200])
        published(200)
    assert stream(mock.url).summary["rows"] == 200


def test_joining_waits_for_a_broker_that_is_away(stream, mock, events, tmp_path, caplog):
    lines = events.read_bytes().splitlines()[:3000]
    mock.send(lines)
    mock.do("broker_set_down", 2)
    with following(stream, mock.url, tmp_path / "state", window=600, lateness=0) as published:
        wait_for(lambda: "cannot be reached" in caplog.text)
        mock.do("broker_set_up", 2)
        published(3000)
    assert status(tmp_path / "state")["late_impressions"] == 0


@pytest.mark.skipif(REAL, reason="needs a second cluster")
@pytest.mark.parametrize(("kept", "rows"), [(0, 130), (20, 50)])
def test_a_topic_that_has_grown_past_its_offset_is_told_by_its_messages(kept, rows, stream, topic, lines):
    topic.send(lines[:50], partitions=1)
    stream(topic.url)
    other = Topic()
    other.name = topic.name
    other.producer.produce(other.name, None, partition=0, timestamp=NOW + (1 if kept else 2))
    other.send([*lines[:kept], *lines[100 : 180 - kept]], partitions=1)
    assert stream(f"kafka://{other.servers}/{topic.name}", new_source=True).summary["rows"] == rows


def test_a_schema_registrys_json_is_read_and_its_avro_is_refused(stream, topic, lines):
    topic.send([b"\0\0\0\0\x07" + line for line in lines[:50]])
    assert stream(topic.url).summary["rows"] == 50
    topic.send([b"\0\0\0\0\x07\x02\x06abc"] * 5, suffix="-avro")
    with pytest.raises(CTRError, match="Avro or Protobuf"):
        stream(f"{topic.url}-avro", "avro")


def test_a_stream_may_begin_at_the_end(stream, topic, lines):
    for _ in range(2):
        topic.send(lines[:100])
        summary = stream(topic.url, start="latest").summary
    assert summary["rows"] == 100


def test_a_follower_that_begins_at_the_end_waits_for_its_brokers(mock, lines, monkeypatch):
    monkeypatch.setattr("ctr.streaming.sources.kafka._TIMEOUT_SECONDS", 1)
    mock.send(lines[:100])
    for broker in (1, 2):
        mock.do("broker_set_down", broker)
    source = Kafka(mock.url, StreamSettings(follow=True), lambda head, name: Unparsed)
    source.skip_to_end()
    restarted = Kafka(mock.url, source.settings, source.make_parser)
    restarted.bookmark = source.bookmark
    for broker in (1, 2):
        mock.do("broker_set_up", broker)
    with closing(restarted.batches(1000)) as batches:
        wait_for(lambda: next(batches) is None and restarted.lag == 0, 60)
        mock.send(lines[100:101])
        records = next(filter(None, batches))
    assert (records.count, records.text_of(0)) == (1, lines[100])


class Unparsed:
    """Stands in for a parser, where a test looks only at the messages."""

    parse = staticmethod(list)


def test_quiet_partitions_cause_no_pause(mock, lines, monkeypatch):
    monkeypatch.setattr("ctr.streaming.sources.kafka._DISCOVERY_SECONDS", 0.5)
    mock.do("topic_create", b"faulty-wide", 48, 1)
    mock.send(lines[:1], suffix="-wide")
    source = Kafka(f"{mock.url}-wide", StreamSettings(follow=True), lambda head, name: Unparsed)
    times = [time.monotonic()]
    count = 0
    with closing(source.batches(1000)) as batches:
        while times[-1] - times[0] < 4:
            count += getattr(next(batches), "count", 0)
            times.append(time.monotonic())
    assert (count, len(source.describe_position())) == (1, 48)
    # One question for each partition, each behind an idle fetch of half a second, would take 24 s.
    assert max(later - earlier for earlier, later in pairwise(times)) < 3
