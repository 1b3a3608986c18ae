"""A real `dask scheduler` and `dask worker` processes, all on 127.0.0.1."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

import ctr
from ctr import cluster as on
from ctr._core import progress
from ctr.errors import CTRError

pytest.importorskip("distributed")
SETTINGS = {"members": ["gbdt", "ftrl", "fm"], "search": False, "gbdt.trees": 10, "leaves.trees": 5}
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class Dask:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        file = folder / "scheduler.json"
        self.start("scheduler", "--port", "0", "--scheduler-file", file)
        deadline = time.monotonic() + 60
        while not (file.exists() and file.read_text().endswith("}")):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        self.address = json.loads(file.read_text())["address"]

    def start(self, *words, **environment):
        command = [sys.executable, "-m", "dask", *map(str, words), *LOOPBACK]
        # Peers give up on a dead worker after this long.
        environment = os.environ | environment | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s"}
        self.processes.append(
            subprocess.Popen(command, env=environment, cwd=self.folder, stderr=subprocess.DEVNULL)
        )
        return self.processes[-1]

    def worker(self, **environment):
        options = ("--nthreads", 1, "--no-nanny", "--local-directory", self.folder)
        return self.start("worker", self.address, *options, **environment)


@pytest.fixture
def dask(tmp_path):
    started = Dask(tmp_path)
    yield started
    for process in started.processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize("workers", [2, 1], ids=["one of two", "the only one, then replaced"])
def test_a_worker_killed_during_training_changes_nothing(dask, cluster, log, tmp_path, workers):
    (tmp_path / "tmp").mkdir()
    victim, *_ = [dask.worker(TMPDIR=str(tmp_path / "tmp")) for _ in range(workers)]

    class Sabotage:
        """Kills a worker after the third round of learning."""

        reports = 0

        def show(self, step, done):
            self.reports += step.startswith("Learning")
            if step.startswith("Learning") and self.reports == 4:
                victim.kill()
                assert not list((tmp_path / "tmp").glob("*.rows"))
                if workers == 1:
                    dask.worker()

        def hide(self):
            pass

    with on.connect(dask.address) as real, progress.shown_by(Sabotage()):
        real.client.wait_for_workers(workers, 60)
        survived = on.train(real, log, SETTINGS, label="click", shards=2)
        assert real.threads == 1
    ctr.save(survived, tmp_path / "survived.ctr")
    ctr.save(on.train(cluster, log, SETTINGS, label="click", shards=2), tmp_path / "calm.ctr")
    assert survived.summary.rows == 6000
    assert (tmp_path / "survived.ctr").read_bytes() == (tmp_path / "calm.ctr").read_bytes()


def test_a_worker_with_another_version_is_named(dask, tmp_path):
    (tmp_path / "old" / "ctr").mkdir(parents=True)
    (tmp_path / "old" / "ctr" / "__init__.py").write_text("__version__ = '0.0.1'")
    dask.worker(PYTHONPATH=str(tmp_path / "old"))
    with (
        pytest.raises(CTRError, match=r"worker tcp://127.0.0.1:\d+ has ctr-stack 0.0.1"),
        on.connect(dask.address),
    ):
        pass


def test_an_unreachable_scheduler_is_named(monkeypatch):
    monkeypatch.setattr("ctr.cluster.workers._CONNECT_SECONDS", 0.5)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with (
            pytest.raises(CTRError, match=f"cannot reach a Dask scheduler at {address}"),
            on.connect(address),
        ):
            pass


@pytest.mark.parametrize("address", ["", "http://127.0.0.1:8787"])
def test_what_is_no_address_is_refused(address):
    with pytest.raises(CTRError, match="neither local nor an address"), on.connect(address):
        pass


def run(*words):
    return subprocess.run([sys.executable, "-m", "ctr", *map(str, words)], capture_output=True, text=True)


def test_predict_on_a_local_cluster_prints_the_same(stack_file, log):
    command = ("predict", stack_file, log, "--id", "id", "--uncertainty", "--threads", 1)
    here, there = run(*command), run(*command, "--cluster", "local")
    assert there.returncode == 0, there.stderr
    assert there.stdout == here.stdout


def test_shards_need_a_cluster(log, tmp_path):
    refused = run("train", log, "--label", "click", "-o", tmp_path / "m", "--shards", 4)
    assert refused.returncode == 2
    assert "--shards needs --cluster" in refused.stderr
