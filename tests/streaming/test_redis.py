"""Against a real Redis server, which each test starts on a free loopback port."""

import json
import shutil
import socket
import subprocess
from contextlib import suppress
from functools import partial

import pytest

import ctr
from ctr.errors import CTRError
from tests.streaming.running import assert_outlasts_a_stray, assert_same, following, taught, wait_for

redis = pytest.importorskip("redis")
pytestmark = pytest.mark.skipif(not shutil.which("redis-server"), reason="redis-server is not installed")
PASSWORD = "open-sesame"


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port, self.folder = free.getsockname()[1], folder
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/clicks"
        self.client = redis.Redis("127.0.0.1", self.port, password=PASSWORD, retry=None)

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", PASSWORD]
        self.process = subprocess.Popen(
            ["redis-server", *options], cwd=self.folder, stdout=subprocess.DEVNULL
        )
        wait_for(self.is_up)

    def is_up(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()

    def stop(self):
        self.process.terminate()  # which saves its data
        self.process.wait()

    def add(self, lines):
        steps = self.client.pipeline()
        for line in lines:
            steps.xadd("clicks", line if isinstance(line, dict) else {"data": line})
        steps.execute()


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    server.start()
    yield server
    server.stop()


def test_each_entry_is_learned_once_in_either_shape(stream, server, trained, log, lines):
    server.add([*lines[:600], b"{oops"])
    stream(server.url, checkpoint_rows=250)
    server.add({k: v for k, v in json.loads(line).items() if v is not None} for line in lines[600:900])
    run = stream(server.url)
    assert_same(run.model, taught(trained, log[:900]))
    assert "/clicks, entry " in run.journal("dead-letters.jsonl")[0]["at"]
    assert not any(PASSWORD.encode() in path.read_bytes() for path in run.state.rglob("*.*"))


def test_entries_trimmed_unread_are_counted(stream, server, lines, caplog):
    for added, kept, lost in [(300, 200, 0), (100, 100, 0), (250, 180, 70), (30, 0, 100), (10, 10, 100)]:
        server.add(lines[:added])
        server.client.xtrim("clicks", kept, approximate=False)
        assert stream(server.url).summary["lost_events"] == lost
    assert "70 entries were trimmed before they were read" in caplog.text


def test_a_stream_made_anew_is_noticed(stream, server, lines):
    server.add(lines[:100])
    stream(server.url)
    server.client.delete("clicks")
    server.add(lines[100:250])
    with pytest.raises(CTRError, match="made anew"):
        stream(server.url)
    assert stream(server.url, new_source=True).summary["rows"] == 250


def test_following_outlasts_a_restart_of_the_server(stream, server, trained, log, lines, tmp_path, caplog):
    with following(stream, server.url, tmp_path / "state") as published:
        published(0)
        server.add(lines[:200])
        published(200)
        server.stop()
        wait_for(lambda: "Trying again" in caplog.text)
        server.start()
        server.add(lines[200:450])
        published(450)
    assert_same(ctr.load(tmp_path / "state/model.ctr"), taught(trained, log[:450]))


def test_mistakes_get_messages(stream, server):
    with pytest.raises(CTRError, match="no such stream"):
        stream(server.url)
    with pytest.raises(CTRError, match="password"):
        stream(server.url.replace(PASSWORD, "wrong"), follow=True)
    with pytest.raises(CTRError, match="is written"):
        stream(f"{server.url}?database=1")
    server.client.set("clicks", "text")
    with pytest.raises(CTRError, match="wrong kind"):
        stream(server.url)


def test_a_stray_first_event_does_not_stop_the_stream(stream, lines, server, tmp_path, caplog):
    assert_outlasts_a_stray(stream, server.url, server.add, lines, tmp_path / "state", caplog)


def test_a_user_who_may_only_read_and_a_full_server(stream, server, lines):
    server.add(lines[:100])
    server.client.execute_command("ACL", "SETUSER", "reader", "on", ">word", "~*", "+@read", "+@connection")
    server.client.config_set("maxmemory", 1)
    assert stream(server.url.replace(f":{PASSWORD}", "reader:word")).summary["rows"] == 100


def test_a_crash_that_loses_the_last_entries_repeats_nothing(stream, server, trained, log, lines, caplog):
    server.add(lines[:100])
    server.client.save()
    server.add(lines[100:200])
    stream(server.url)
    server.process.kill()
    server.process.wait()
    server.start()
    server.add(lines[200:250])
    assert_same(stream(server.url, new_source=True).model, taught(trained, log[:250]))
    assert "has lost entries that were read" in caplog.text


def test_a_stream_may_begin_at_the_end(stream, server, lines):
    for _ in range(2):
        server.add(lines[:100])
        summary = stream(server.url, start="latest").summary
    assert (summary["rows"], summary["lost_events"]) == (100, 0)


@pytest.mark.parametrize(("start", "events"), [("earliest", 150), ("latest", 50)])
def test_a_follower_waits_for_a_server_that_is_down_at_the_start(
    start, events, stream, server, lines, tmp_path, caplog
):
    server.add(lines[:100])
    server.stop()
    with following(partial(stream, start=start), server.url, tmp_path / "state") as published:
        wait_for(lambda: "Trying again" in caplog.text)
        server.start()
        wait_for(lambda: "cmdstat_xrange" in server.client.info("commandstats"))
        server.add(lines[100:150])
        published(events)
    assert stream(server.url).summary["events"] == events


def test_a_follower_waits_for_a_busy_server(stream, server, lines, tmp_path, caplog):
    server.client.config_set("busy-reply-threshold", 50)
    server.add(lines[:100])
    with following(stream, server.url, tmp_path / "state") as published:
        published(100)
        connection = server.client.connection_pool.make_connection()
        connection.send_command("EVAL", "while true do end", 0)
        try:
            wait_for(lambda: "BUSY" in caplog.text, 20)
        finally:
            server.client.script_kill()
        with pytest.raises(redis.ResponseError, match="killed"):
            connection.read_response()
        connection.disconnect()
        server.add(lines[100:150])
        published(150)
    assert caplog.text.count("Trying again") == 1
