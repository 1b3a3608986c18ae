import pytest

from ctr.simulate import Simulation, frame


@pytest.fixture(scope="session")
def log():
    """The features and clicks of a synthetic log."""
    rows = frame(Simulation(rows=3000))
    return rows.drop(columns="click"), rows["click"]
