import pytest

from ctr.simulate import Simulation, write


@pytest.fixture(scope="package")
def cluster():
    """Four workers in this process, on loopback sockets, so that results are really serialised."""
    distributed = pytest.importorskip("distributed")
    from ctr.cluster import Cluster

    place = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    place["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=4, threads_per_worker=1, processes=False, memory_limit=0, **place
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield Cluster(client)


@pytest.fixture(scope="package")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "log.csv"
    write(Simulation(rows=6000), path)
    return path
