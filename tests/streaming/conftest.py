from dataclasses import replace

import pytest

import ctr
from ctr.simulate import frame, write_events
from tests.streaming.running import LIVE, SMALL, run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The file of a small model with the default members."""
    path = tmp_path_factory.mktemp("trained") / "first.ctr"
    ctr.save(ctr.train(frame(replace(LIVE, rows=3000, start=0)), SMALL, label="click", threads=1), path)
    return path


@pytest.fixture(scope="session")
def log():
    return frame(LIVE)


@pytest.fixture(scope="session")
def lines(log):
    """The log as JSON Lines, a line at a time."""
    return log.to_json(orient="records", lines=True).encode().splitlines(keepends=True)


@pytest.fixture(scope="session")
def events(tmp_path_factory):
    """The log as a file of impressions and delayed clicks."""
    path = tmp_path_factory.mktemp("events") / "events.jsonl"
    write_events(LIVE, path, threads=1)
    return path


@pytest.fixture
def stream(trained, tmp_path):
    """Runs a stream from the trained model, by default on the test's own state folder."""

    def start(source, state="state", model=trained, **settings):
        return run(model, source, tmp_path / state, **settings)

    return start


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    """Streams in this process publish as soon as their source is idle."""
    monkeypatch.setattr("ctr.streaming.schedule._IDLE_SECONDS", 0)
    monkeypatch.setattr("ctr.streaming.schedule._SECONDS_PER_SAVING_SECOND", 0)
    monkeypatch.setattr("ctr.streaming.schedule._BYTES_A_SECOND", 1e12)
