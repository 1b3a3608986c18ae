import html
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

import ctr
from ctr.serving.calls import MOST_BYTES, MOST_ROWS, MOST_VALUES


def body(*rows):
    return '{"rows": [' + ",".join(row if isinstance(row, str) else json.dumps(row) for row in rows) + "]}"


def post(server, content, **more):
    return server.client.post("/predict", content=content, **more)


def scores(server, *rows):
    answer = post(server, body(*rows))
    assert answer.status_code == 200, answer.text
    return answer.json()["probabilities"]


def metrics(server):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def opened(server, *headers):
    """A connection on which a request's headers have been sent."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall("\r\n".join(["POST /predict HTTP/1.1", "Host: test", *headers, "", ""]).encode())
    return connection


def status(connection):
    with HTTPResponse(connection) as answer:
        answer.begin()
        return answer.status


@pytest.mark.parametrize("count", [0, 1, 7, 2000])
def test_served_scores_are_those_of_the_file(server, published, count):
    np.testing.assert_allclose(scores(server, *published.rows[:count]), published.old[:count], rtol=1e-6)


def test_an_id_sent_as_a_number_keeps_every_digit(server, published):
    row = json.loads(published.rows[0])
    as_numbers = [scores(server, row | {"long_id": id}) for id in published.long_ids]
    assert as_numbers == [scores(server, row | {"long_id": str(id)}) for id in published.long_ids]
    assert as_numbers[0] != as_numbers[1]


def test_order_case_extra_fields_and_a_byte_order_mark_do_not_matter(server, published):
    row = {name.upper(): value for name, value in reversed(json.loads(published.rows[0]).items())}
    answer = post(server, "\ufeff" + body(row | {"extra": {"a": [1]}}))
    assert answer.json()["probabilities"] == scores(server, published.rows[0])


@pytest.mark.parametrize(
    ("field", "value"), [("price", "dear"), ("price", "\ud800"), ("timestamp", "01/02/2024"), ("ad_id", [1])]
)
def test_a_bad_value_is_named_with_its_row(server, published, field, value):
    answer = post(server, body(published.rows[0], json.loads(published.rows[1]) | {field: value}))
    assert answer.status_code == 422
    assert answer.json()["detail"].startswith("row 2: ")
    assert repr(field) in answer.json()["detail"]
    assert "--" not in answer.json()["detail"]


def test_an_absent_field_is_an_error_and_null_is_not(server, published):
    row = json.loads(published.rows[0])
    assert 0 < scores(server, dict.fromkeys(row))[0] < 1
    del row["device"]
    answer = post(server, body(row))
    assert (answer.status_code, "'device'" in answer.text) == (422, True)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", 400),
        (b'{"rows": [', 400),
        (b'{"rows": ["\xff"]}', 400),
        (b'{"rows": [], "rows": []}', 400),
        (b"[]", 422),
        (b'{"price": 1}', 422),
        (b'{"rows": [3]}', 422),
        (b'{"rows": [[], null]}', 422),
        pytest.param(body(*["{}"] * (MOST_ROWS + 1)), 413, id="rows"),
        pytest.param(body('{"a": [' + "1," * MOST_VALUES + "1]}"), 413, id="values"),
        pytest.param(body('{"a": ' + "[" * 40 + "]" * 40 + "}"), 413, id="nesting"),
        pytest.param("[" * 200_000, 413, id="endless nesting"),
    ],
)
def test_a_bad_body_is_refused(server, content, expected):
    answer = post(server, content)
    assert answer.status_code == expected
    assert answer.json()["detail"]


def test_a_compressed_body_is_refused_by_name(server):
    assert post(server, b"x", headers={"Content-Encoding": "gzip"}).status_code == 415


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@given(st.data())
def test_any_values_give_a_probability_or_name_a_row(server, published, data):
    row = json.loads(published.rows[0])
    row |= data.draw(st.dictionaries(st.sampled_from(list(row)), VALUES, max_size=3))
    answer = post(server, body(row))
    if answer.status_code == 200:
        assert 0 < answer.json()["probabilities"][0] < 1
    else:
        assert (answer.status_code, answer.json()["detail"][:6]) == (422, "row 1:")


def test_a_declared_length_is_refused_before_any_of_the_body(server):
    with opened(server, f"Content-Length: {MOST_BYTES + 1}") as connection:
        assert status(connection) == 413


def test_a_chunked_body_is_refused_before_its_end(server):
    with opened(server, "Transfer-Encoding: chunked") as connection:
        connection.sendall(b"%x\r\n%b\r\n" % (MOST_BYTES + 1, b" " * (MOST_BYTES + 1)))
        assert status(connection) == 413


def test_the_page_and_the_document_describe_this_model(server, published):
    document = server.client.get("/openapi.json").json()
    request = document["paths"]["/predict"]["post"]["requestBody"]["content"]["application/json"]
    fields = request["schema"]["properties"]["rows"]["items"]["properties"]
    assert set(fields) == set(json.loads(published.rows[0])) - {"id", "click"}
    assert len(scores(server, *request["example"]["rows"])) == 1
    page = server.client.get("/", follow_redirects=True).text
    assert html.escape(published.odd_name) in page
    assert page.count("<script>") == 1
    assert page.count("</textarea>") == 2


def test_metrics_count_requests_and_hold_no_text_of_a_client(server, published):
    post(server, "{")
    before = metrics(server)
    given = scores(server, *published.rows[:3])
    post(server, "{")
    server.client.get('/nowhere"}')
    after = metrics(server)
    assert after["ctr_rows_total",] - before["ctr_rows_total",] == 3
    assert after["ctr_requests_total", "400"] - before["ctr_requests_total", "400"] == 1
    clicks = after["ctr_expected_clicks_total",] - before["ctr_expected_clicks_total",]
    assert clicks == pytest.approx(sum(given))
    assert "nowhere" not in str(after)


def test_a_port_in_use_is_a_plain_error(server):
    command = [sys.executable, "-m", "ctr", "serve", str(server.path), "--port", str(server.port)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: cannot listen on 127.0.0.1:{server.port}")


def test_a_life_of_swaps_bad_files_and_a_stop_drops_no_request(own_server, published):
    server, done, new = own_server, threading.Event(), (published.folder / "new.ctr").read_bytes()

    def keep_asking():
        answers = []
        while not done.wait(0.005):
            answers.append(scores(server, *published.rows[:2]))
        return [*answers, scores(server, *published.rows[:2])]

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            server.publish(new[:-100])
            health = server.wait_for(lambda health: "truncated" in str(health["reload_error"]))
            assert (health["status"], health["model"]["version"]) == ("ok", 1)
            assert metrics(server)["ctr_model_file_refused",] == 1
            server.path.unlink()
            server.wait_for(lambda health: "No such file" in health["reload_error"])
            server.publish(new)
            health = server.wait_for(lambda health: not health["reload_error"])
            assert (health["model"]["version"], health["model"]["rows_learned"]) == (2, 500)
        finally:
            done.set()
    old, new = (np.isclose(asking.result(), each[:2]).all(axis=1) for each in (published.old, published.new))
    assert old[0]
    assert new[-1]
    assert (old ^ new).all()
    assert np.count_nonzero(np.diff(new)) == 1

    content = body(published.rows[0]).encode()
    with opened(server, f"Content-Length: {len(content)}", "Expect: 100-continue") as connection:
        assert b" 100 " in connection.recv(1024)
        server.process.terminate()
        time.sleep(0.3)
        connection.sendall(content)
        assert status(connection) == 200
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.process.stderr.read()


def ranked(server, context, candidates):
    return server.client.post("/rank", json={"context": context, "candidates": candidates})


@pytest.mark.parametrize("count", [0, 1, 100, 2000])
def test_ranked_candidates_score_as_whole_rows(server, published, count):
    rows = [json.loads(row) for row in published.rows]
    candidates = [{name: row[name] for name in ("ad_id", "price", "long_id")} for row in rows[:count]]
    expected = scores(server, *(rows[0] | candidate for candidate in candidates))
    np.testing.assert_allclose(
        ranked(server, rows[0], candidates).json()["probabilities"], expected, rtol=1e-5
    )


@pytest.mark.parametrize("count", [3, 300, 3000])
@pytest.mark.parametrize("bad", [{"price": "dear"}, {"price": [1]}, {}, {"prise": 2}])
def test_a_bad_candidate_is_named_with_its_field(server, published, count, bad):
    context = json.loads(published.rows[0])
    del context["price"]
    answer = ranked(server, context, [*[{"price": 1.5}] * count, bad])
    assert answer.status_code == 422
    assert answer.json()["detail"].startswith(f"candidate {count + 1}: ")
    assert "'price'" in answer.json()["detail"]


def test_rank_has_limits_and_a_shape(server, published):
    row = json.loads(published.rows[0])
    assert ranked(server, row, [{}] * (MOST_ROWS + 1)).status_code == 413
    assert [ranked(server, each, [{}]).status_code for each in (None, [], {})] == [422] * 3
    repeated = b'{"context": {}, "candidates": [' + b'{"price": 1},' * 300 + b'{"price": 1, "price": 2}]}'
    assert server.client.post("/rank", content=repeated).status_code == 400


def test_metrics_give_each_columns_unseen_and_missing_share(own_server, published):
    rows = [json.loads(row) for row in published.rows[:100]]
    scores(own_server, *(row | {"ad_id": f"new{at}", "price": at % 4 or None} for at, row in enumerate(rows)))
    found = metrics(own_server)
    assert found["ctr_column_unseen_share", "ad_id"] == 1
    assert found["ctr_column_missing_share", "price"] == 0.25
    assert found["ctr_column_unseen_share", "device"] == 0


def test_workers_outlast_an_overwritten_file_an_unfit_model_and_a_kill(own_server, published, tmp_path):
    server, rows = own_server, published.rows[:3]
    before = scores(server, *rows)
    with open(server.path, "r+b") as file:
        file.write(bytes(server.path.stat().st_size))
        file.truncate(100)
    server.wait_for(lambda health: "not a ctr model" in str(health["reload_error"]))
    assert scores(server, *rows) == before

    wider = [json.loads(row) | {"city": f"c{at % 5}"} for at, row in enumerate(published.rows)]
    ctr.save(ctr.train(wider, {"members": ["ftrl"], "search": False}, label="click"), server.path)
    health = server.wait_for(lambda health: "'city'" in str(health["reload_error"]))
    assert (health["model"]["version"], scores(server, *rows)) == (1, before)

    supervisor = psutil.Process(server.process.pid)
    first = supervisor.children()
    for child in first:
        child.kill()
    psutil.wait_procs(first, 60)
    np.testing.assert_allclose(scores(server, *published.rows), published.old, rtol=1e-6)
    second = supervisor.children()
    supervisor.kill()
    for _ in range(600):
        if not (alive := [each for each in second if each.is_running() and each.status() != "zombie"]):
            break
        time.sleep(0.1)
    assert not alive


OFFER = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")


@pytest.mark.parametrize("count", [1, 2000])
@pytest.mark.parametrize("framing", ["with the headers", "after the headers", "in chunks"])
def test_a_caller_that_offers_http2_is_answered_in_http1(server, published, framing, count):
    content = body(*published.rows[:count]).encode()
    length = f"Content-Length: {len(content)}"
    if framing == "in chunks":
        length, content = "Transfer-Encoding: chunked", b"%x\r\n%s\r\n0\r\n\r\n" % (len(content), content)
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        for headers in (OFFER, (), OFFER, ("Connection: close, upgrade", "Upgrade: websocket")):
            head = "\r\n".join(["POST /predict HTTP/1.1", "Host: test", *headers, length, "", ""]).encode()
            if framing == "after the headers":
                connection.sendall(head)
                time.sleep(0.05)
                head = b""
            connection.sendall(head + content)
            with HTTPResponse(connection) as answer:
                answer.begin()
                probabilities = json.load(answer)["probabilities"]
            np.testing.assert_allclose(probabilities, published.old[:count], rtol=1e-6)


def test_cpu_time_is_one_counter_for_all_workers_and_outlasts_them(own_server, published):
    def cpu_seconds():
        with httpx.Client(base_url=own_server.client.base_url, trust_env=False, timeout=60) as client:
            return metrics(SimpleNamespace(client=client))["process_cpu_seconds_total",]

    for _ in range(20):
        scores(own_server, *published.rows)
    time.sleep(1)
    workers = psutil.Process(own_server.process.pid).children()
    readings = [cpu_seconds()]
    # The system counts in ticks of 10 ms, and the server's figure is up to a quarter of a second old.
    assert readings[0] == pytest.approx(sum(sum(worker.cpu_times()[:2]) for worker in workers), abs=0.2)
    for worker in workers:
        worker.kill()
    psutil.wait_procs(workers, timeout=30)
    readings += [cpu_seconds() for _ in range(20)]
    assert readings == sorted(readings)
