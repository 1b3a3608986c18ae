import pytest

import ctr
from tests.conversions.logs import TIMED, censored, clicks


@pytest.fixture(scope="session")
def conversion_file(tmp_path_factory):
    """A saved model of four days of clicks, about a quarter of whose conversions were yet to come."""
    path = tmp_path_factory.mktemp("conversions") / "model.ctr"
    ctr.save(ctr.train(censored(clicks()), TIMED, threads=1), path)
    return path


@pytest.fixture
def conversion_model(conversion_file):
    return ctr.load(conversion_file)


@pytest.fixture(scope="session")
def later():
    """The two days of clicks that follow, with their true chances."""
    return clicks(10_000, start=20_000, truth=True)
