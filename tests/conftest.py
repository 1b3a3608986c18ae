import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# No deadline: the first example may wait for a kernel to compile.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def datasets():
    """The folder of real data sets; see data/README.md."""
    folder = os.environ.get("CTR_DATASETS")
    if not folder:
        pytest.skip("CTR_DATASETS is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def ads():
    """A synthetic log: 4,000 rows to train on, and the 6,000 that follow them."""
    from ctr.simulate import Simulation, frame

    return frame(Simulation(rows=4000)), frame(Simulation(rows=6000, start=4000))


@pytest.fixture(scope="session")
def stack_file(ads, tmp_path_factory):
    """A small saved model with every kind of state."""
    import ctr

    settings = {"members": ["gbdt", "ftrl", "fm", "ffm", "probit", "net"], "search": False, "gbdt.trees": 40}
    settings |= {"features.auto_crosses": 3, "half_life": 5000, "net.numbers": True}
    path = tmp_path_factory.mktemp("stack") / "model.ctr"
    ctr.save(ctr.train(ads[0], settings, label="click", threads=1), path)
    return path


@pytest.fixture
def learning_as_released(monkeypatch):
    """Releases 0.1.0 and 0.2.0 learned row by row, and their trees never changed. So must this code, to show
    by its scores that it goes on from the very same state."""
    monkeypatch.setattr("ctr.dataset.rows.Rows.has_requests", False)
    monkeypatch.setattr("ctr.members.trees.correction._STEP", 0)


@pytest.fixture
def threads_for_small_trees(monkeypatch):
    """Trees grow on all the threads that they are given, however few their rows."""
    monkeypatch.setattr("ctr.members.trees.growing._CELLS_PER_THREAD", 1)


@pytest.fixture(scope="module")
def cluster_workers():
    return 4


@pytest.fixture(scope="module")
def cluster(cluster_workers):
    """Workers in this process, on loopback sockets, so that results are really serialised."""
    distributed = pytest.importorskip("distributed")
    import dask

    from ctr.cluster import Cluster

    place = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    place["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        distributed.LocalCluster(
            n_workers=cluster_workers, threads_per_worker=1, processes=False, memory_limit=0, **place
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield Cluster(client)
