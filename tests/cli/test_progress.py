"""A job has one bar, which never goes back."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest

import ctr
from ctr._core import progress
from ctr.cli.progress_bar import time_left
from ctr.training.tune import tune

SMALL = {"gbdt.trees": 20, "columns.label": "click"}
FTRL = {"members": ["ftrl"], "columns.label": "click"}


class Recorder:
    def __init__(self):
        self.bars = [[]]

    def show(self, step, done):
        self.bars[-1].append((step, done))

    def hide(self):
        self.bars.append([])


def only_bar(work):
    recorder = Recorder()
    with progress.shown_by(recorder), progress.job():
        work()
    (bar,) = filter(None, recorder.bars)
    return bar


@pytest.mark.parametrize(
    "work",
    [
        lambda log: ctr.train(log, SMALL),
        lambda log: ctr.train(log, FTRL | {"ftrl.epochs": 3}),
        lambda log: ctr.train(log[:3000], SMALL | {"search": False}, valid=log[3000:]),
        lambda log: ctr.train_folds(log, SMALL | {"search": False}, folds=2, by="time"),
        lambda log: tune(log, FTRL, trials=3),
    ],
    ids=["default", "no trees", "own validation rows", "folds", "tuning"],
)
def test_training_moves_one_bar_from_start_to_end(ads, work):
    shares = [done for _, done in only_bar(lambda: work(ads[0]))]
    assert shares == sorted(shares)
    assert shares[0] == 0
    assert 0.9 < shares[-1] <= 1
    assert len(set(shares)) > 4


def test_steps_of_one_name_add_up_across_threads_and_others_are_hidden():
    def part(name):
        with progress.step(name, 10) as advance:
            advance(10)

    def work():
        progress.next_step_takes(0.5)
        with progress.step("trees", 40), ThreadPoolExecutor(2) as pool:
            list(pool.map(part, ["trees", "other", "trees"]))

    assert only_bar(work) == [("trees", 0), ("trees", 0.125), ("trees", 0.25), ("trees", 0.5)]


def test_a_job_that_starts_again_after_a_failed_step_gets_a_whole_bar():
    recorder = Recorder()
    with progress.shown_by(recorder), progress.job():
        progress.next_step_takes(1)
        with pytest.raises(KeyError), progress.step("one pass", 4) as advance:
            raise KeyError(advance(4))
        with progress.step("reading"):
            pass
    assert [bar[0] for bar in recorder.bars if bar] == [("one pass", 0), ("reading", 0)]


def test_tuning_for_a_time_moves_with_the_clock(ads, monkeypatch):
    monkeypatch.setattr("ctr.training.tune.time", SimpleNamespace(monotonic=count(0, 15).__next__))
    bar = only_bar(lambda: tune(ads[0], FTRL, trials=None, timeout="1m"))
    start, *shares = [done for step, done in bar if step == "Trying settings"]
    assert [(done - start) / (1 - start) for done in shares] == pytest.approx([0.25, 0.5, 0.75, 1])


@pytest.mark.parametrize(
    ("elapsed", "done", "moved_at", "text"),
    [
        (0.2, 0.5, 0.2, ""),
        (300, 0.035, 2, ""),
        (10, 0.25, 9, "about 30 s left"),
        (600, 0.5, 590, "about 10 min left"),
    ],
)
def test_the_time_left_follows_from_the_pace_so_far(elapsed, done, moved_at, text):
    assert time_left(elapsed, done, moved_at) == text
