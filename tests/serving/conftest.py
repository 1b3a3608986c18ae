import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import ctr
from ctr.simulate import Simulation, frame

ODD_NAME = '</textarea><script>alert("$x")</script>'
# Neighbours, which a double cannot tell apart.
LONG_IDS = (18446744073709551615, 18446744073709551614)


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A log, a model of it, and the same model after further learning."""
    folder = tmp_path_factory.mktemp("serving")
    log = frame(Simulation(rows=2000)).rename(columns={"site": ODD_NAME})
    log["long_id"] = [str(LONG_IDS[click ^ (at % 3 == 0)]) for at, click in enumerate(log["click"])]
    log.to_csv(folder / "log.csv", index=False)
    model = ctr.train(folder / "log.csv", {"search": False}, label="click", threads=1)
    ctr.save(model, folder / "old.ctr")
    old = model.predict(folder / "log.csv")
    model.learn_rows(next(model.read(log.head(500), labelled=True)))
    ctr.save(model, folder / "new.ctr")
    rows = log.to_json(orient="records", lines=True, date_format="iso").splitlines()
    new = model.predict(folder / "log.csv")
    return SimpleNamespace(folder=folder, rows=rows, old=old, new=new, odd_name=ODD_NAME, long_ids=LONG_IDS)


def _wait_for(client, condition):
    for _ in range(1200):
        if condition(health := client.get("/health").json()):
            return health
        time.sleep(0.05)
    pytest.fail(f"still {health}")


@contextmanager
def _running(published, folder, *options):
    path = folder / "model.ctr"
    shutil.copy(published.folder / "old.ctr", path)

    def publish(content):
        (folder / "next").write_bytes(content)
        os.replace(folder / "next", path)

    command = [sys.executable, "-m", "ctr", "serve", str(path), "--port", "0", *options]
    root = Path(ctr.__file__).parents[1]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=root) as process:
        try:
            said = next(line for line in process.stderr if "Compiling" not in line)
            url, port = re.search(r"(http://127\.0\.0\.1:(\d+)) ", said).groups()
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield SimpleNamespace(
                    process=process,
                    client=client,
                    port=int(port),
                    path=path,
                    publish=publish,
                    wait_for=partial(_wait_for, client),
                )
        finally:
            process.kill()


@pytest.fixture(scope="session")
def server(published, tmp_path_factory):
    """A real server that the tests share, and leave as they found it."""
    with _running(published, tmp_path_factory.mktemp("shared")) as running:
        yield running


@pytest.fixture
def own_server(published, tmp_path):
    with _running(published, tmp_path, "--workers", "2") as running:
        yield running


@pytest.fixture
def times_server(published, tmp_path):
    times = Path(shutil.copy(published.folder / "new.ctr", tmp_path / "times.ctr"))
    with _running(published, tmp_path, "--times", str(times)) as running:
        running.times = times
        yield running
