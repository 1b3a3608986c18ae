"""Over the wire against librdkafka's built-in mock cluster, or the broker that CTR_KAFKA names."""

import os
import time
import uuid

import pytest

import ctr
from ctr.errors import CTRError
from tests.streaming.running import assert_outlasts_a_stray, assert_same, following, taught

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
        topic.producer.produce(name, line, timestamp=NOW + at)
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
