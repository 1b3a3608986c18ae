"""Tests that need access to the server's internals: time limits, delayed batches, and an unusable model."""

import asyncio
import json
import socket

import httpx
import numpy as np
import pytest
import uvicorn

import ctr
from ctr.errors import DataError
from ctr.serving import app, calls, connections, uploads
from ctr.serving.calls import Call, Refusal, parse
from ctr.serving.description import example_row
from ctr.serving.metrics import ServerMetrics, shared_records
from ctr.serving.published import MappedModel, PublishedFile, ServedModels, warm_up
from ctr.serving.service import ScoringService


@pytest.fixture(scope="module")
def service(published):
    path = published.folder / "old.ctr"
    with PublishedFile(path).snapshot() as snapshot:
        served = ServedModels((MappedModel.of(snapshot, 1, 0, is_verified=False),))
        return ScoringService(served, ServerMetrics(shared_records(1), 0), [path])


def request(published, count):
    return ('{"rows": [' + ",".join(published.rows[:count]) + "]}").encode()


def client_of(service, answer_large):
    transport = httpx.ASGITransport(app.create_app(service, answer_large))
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")


def test_waiting_large_requests_hold_up_no_others_and_are_bounded(published, service, monkeypatch):
    small, large = request(published, 1), request(published, 2000) + b" " * uploads.SMALL_BYTES
    monkeypatch.setattr(uploads, "MOST_WAITING_BYTES", len(large) + 10)
    release, queued = asyncio.Event(), asyncio.Event()

    async def busy(route, body):
        queued.set()
        await release.wait()
        return service.answer(route, body)

    async def talk():
        async with client_of(service, busy) as client:
            waiting = asyncio.create_task(client.post("/predict", content=large))
            await asyncio.wait_for(queued.wait(), 60)
            answers = [await client.get("/health")]
            answers += [await client.post("/predict", content=content) for content in (small, large)]
            assert not waiting.done()
            release.set()
            return [*answers, await waiting, await client.post("/predict", content=large)]

    assert [answer.status_code for answer in asyncio.run(talk())] == [200, 200, 503, 200, 200]


def test_a_stalled_upload_gives_way_to_a_live_one_or_times_out(published, service, monkeypatch):
    large = request(published, 2000) + b" " * uploads.SMALL_BYTES
    monkeypatch.setattr(uploads, "MOST_WAITING_BYTES", 2 * len(large))
    monkeypatch.setattr(uploads, "SILENT_SECONDS", 3)

    async def stalling(sent):
        yield large[:-1]
        sent.set()
        await asyncio.Event().wait()

    async def at_once(route, body):
        return service.answer(route, body)

    async def talk():
        async with client_of(service, at_once) as client:
            stalled = []
            for sent in (asyncio.Event(), asyncio.Event()):
                stalled.append(asyncio.create_task(client.post("/predict", content=stalling(sent))))
                await sent.wait()
            return [await client.post("/predict", content=large), *await asyncio.gather(*stalled)]

    assert [answer.status_code for answer in asyncio.run(talk())] == [200, 503, 408]


@pytest.mark.parametrize(
    "sent", [b"", b"POST /pre", b"GET /health HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n1"]
)
def test_a_connection_that_never_finishes_its_request_is_closed(service, monkeypatch, sent):
    monkeypatch.setattr(connections, "HEADERS_SECONDS", 0.2)
    monkeypatch.setattr(connections, "BODY_SECONDS", 0.2)
    config = uvicorn.Config(
        app.create_app(service, None), http=connections.TimedProtocol, timeout_keep_alive=600, log_config=None
    )

    async def talk(listener):
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(sent)
        await asyncio.wait_for(reader.read(), 30)
        writer.close()
        server.should_exit = True
        await serving
        return reader.at_eof()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert asyncio.run(talk(listener))


def test_a_model_that_loads_but_cannot_score_is_refused(service, monkeypatch):
    monkeypatch.setattr(ctr.Model, "logits", lambda *_: np.array([np.nan]))
    with pytest.raises(ctr.ModelFileError, match="not probabilities"):
        warm_up(service.served.main.model)


def test_a_model_of_sparse_text_takes_mappings(tmp_path):
    random = np.random.default_rng(0)
    lines = [f"{int(random.random() < 0.2 + 0.2 * (at % 3))} {1 + at % 3}:1 7:0.5\n" for at in range(300)]
    (tmp_path / "log.svm").write_text("".join(lines))
    model = ctr.train(tmp_path / "log.svm", {"search": False, "members": ["ftrl"]}, threads=1)
    warm_up(model)
    (name,) = example_row(model.schema)
    served = parse("predict", json.dumps({"rows": [{name: {"1": 1, "7": 0.5}}]}).encode()).score(model)
    assert served.probabilities == pytest.approx(model.predict(tmp_path / "log.svm")[:1])


@pytest.mark.parametrize(
    "advice",
    ["; see `columns.categorical` and `reading.decimal`", ": give `reading.date_order` dmy or mdy", ""],
)
def test_a_client_is_told_of_no_setting(service, monkeypatch, advice):
    fault = "row 1: column 'price': 'a; see `b`' cannot be read"

    def from_records(*_, **__):
        raise DataError(fault + advice)

    monkeypatch.setattr(calls, "from_records", from_records)
    with pytest.raises(Refusal) as refusal:
        Call([example_row(*service.served.schemas)]).score(service.served.main.model)
    assert str(refusal.value) == fault
