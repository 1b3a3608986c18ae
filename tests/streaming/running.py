"""Running streams in tests, and comparing what they learn."""

import json
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread

import numpy as np

import ctr
from ctr.model import container, store
from ctr.simulate import Simulation
from ctr.streaming import StreamSettings, stream

LIVE = Simulation(rows=8000, start=3000, drift=1.0)
SMALL = {"search": False, "gbdt.trees": 20, "leaves.trees": 8, "memory": "64MB"}
COMMAND = [sys.executable, "-m", "ctr", "stream"]


@dataclass
class Run:
    state: Path
    summary: dict

    @property
    def model(self):
        return ctr.load(self.state / "model.ctr")

    def journal(self, name):
        return [json.loads(line) for line in (self.state / name).read_text().splitlines()]

    def reports(self, *events):
        journal = self.journal("metrics.jsonl") if (self.state / "metrics.jsonl").exists() else []
        return [report for report in journal if report["event"] in events]


def run(model, source, state, reading=None, stop=None, **settings):
    summary = stream(model, source, state, StreamSettings(**settings), reading, threads=1, stop=stop)
    return Run(state, summary.figures)


def taught(path, *data):
    """The model in a file, after `Model.learn` on these data."""
    model = ctr.load(path)
    for part in data:
        model.learn(part)
    return model


def assert_same(one, other):
    for mine, theirs in zip(one.ensembles, other.ensembles, strict=True):
        assert mine.rows_learned == theirs.rows_learned, (mine.rows_learned, theirs.rows_learned)
        states = mine.state(), theirs.state()
        assert [name for name in states[0] if not np.array_equal(states[0][name], states[1][name])] == []


def status(state):
    path = state / "status.json"
    return json.loads(path.read_text()) if path.exists() else {}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


@contextmanager
def following(start, source, state, **settings):
    """Follow a source on a thread. Yields a function that waits until so many events are published."""
    stop, errors = Event(), []

    def work():
        try:
            start(source, follow=True, stop=stop, **settings)
        except Exception as error:
            errors.append(error)

    thread = Thread(target=work)
    thread.start()
    try:
        yield lambda events: wait_for(lambda: errors or status(state).get("events") == events)
    finally:
        stop.set()
        thread.join()
    if errors:
        raise errors[0]


def assert_outlasts_a_stray(stream, source, send, lines, state, caplog):
    """A live source whose very first event is of no use sets that aside, once good ones follow."""
    send([b'{"ping": 1}\n'])
    with following(stream, source, state) as published:
        wait_for(lambda: "Waiting for further events" in caplog.text)
        send(lines[:150])
        published(151)
    assert (status(state)["bad_events"], status(state)["rows"] + status(state)["waiting"]) == (1, 150)


def load_with_attachment(path):
    """A file's model, and the stream's state as it was stored, with its notes not migrated."""
    with open(path, "rb") as file:
        return store.from_contents(container.read(file), scoring_only=False)
