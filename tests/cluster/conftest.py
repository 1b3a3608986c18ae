import pytest

from ctr.simulate import Simulation, write


@pytest.fixture(scope="package")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "log.csv"
    write(Simulation(rows=6000), path)
    return path
