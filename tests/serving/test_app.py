"""What needs a hand on the server's insides: a pool that can be held up, and a model that is no good."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import ctr
from ctr.serving import app
from ctr.serving.description import example_row
from ctr.serving.published import Published
from ctr.serving.scoring import score


def test_waiting_large_requests_hold_up_no_others_and_are_bounded(published, monkeypatch):
    small, large = ('{"rows": [' + ",".join(published.rows[:count]) + "]}" for count in (1, 1000))
    monkeypatch.setattr(app, "MOST_WAITING_BYTES", len(large) + 10)
    release, queued = threading.Event(), asyncio.Event()

    class Busy(ThreadPoolExecutor):
        def submit(self, work):
            queued.set()
            return super().submit(lambda: release.wait(60) and work())

    async def talk(pool):
        transport = httpx.ASGITransport(app.create_app(Published(published.folder / "old.ctr"), pool))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            waiting = asyncio.create_task(client.post("/predict", content=large))
            await asyncio.wait_for(queued.wait(), 60)
            answers = [await client.get("/health")]
            answers += [await client.post("/predict", content=content) for content in (small, large)]
            assert not waiting.done()
            release.set()
            return [*answers, await waiting, await client.post("/predict", content=large)]

    with Busy(1) as pool:
        assert [answer.status_code for answer in asyncio.run(talk(pool))] == [200, 200, 503, 200, 200]


def test_a_model_that_loads_but_cannot_score_is_not_swapped_in(published, tmp_path, monkeypatch):
    path = shutil.copy(published.folder / "old.ctr", tmp_path / "model.ctr")
    served = Published(path)
    model = served.model
    shutil.copy(published.folder / "new.ctr", path)
    monkeypatch.setattr(ctr.Model, "predict_one", lambda *_: np.nan)
    served.refresh()
    assert served.model is model
    assert "not probabilities" in served.problem


def test_a_model_of_sparse_text_takes_mappings(tmp_path):
    random = np.random.default_rng(0)
    lines = [f"{int(random.random() < 0.2 + 0.2 * (at % 3))} {1 + at % 3}:1 7:0.5\n" for at in range(300)]
    (tmp_path / "log.svm").write_text("".join(lines))
    model = ctr.train(tmp_path / "log.svm", {"search": False, "members": ["ftrl"]}, threads=1)
    ctr.save(model, tmp_path / "model.ctr")
    (name,) = example_row(model.schema)
    request = bytearray(b'{"rows": [{"%b": {"1": 1, "7": 0.5}}]}' % name.encode())
    served = score(Published(tmp_path / "model.ctr").model, request)
    assert served == pytest.approx(model.predict(tmp_path / "log.svm")[:1])
